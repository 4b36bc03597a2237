import pytest
from support.rewrite_cases import is_left_alone, optimized

INPUTS = "x: float32<?, 9>; a: float32<3, 9>; b: float32<3, 9>; i: int32<9>; j: int32<9>; u: float32; c: complex64<9>; "
REWRITTEN = {
    "y = Mul(1.0, u)": "u",
    "y = Mul(x, float32[1, 9]{1.0})": "x",
    "y = RealDiv(x, 1.0)": "x",
    "y = Sub(x, 0.0)": "x",
    "y = AddV2(-0.0, x)": "x",
    "y = AddV2(i, 0)": "i",
    "y = FloorDiv(i, 1)": "i",
    "y = Pow(i, 1)": "i",
    "s = Square(x); y = AddV2(s, 0.0)": "Square(x)",
    "f = Cast(i, DstT=float32); y = AddV2(f, 0.0)": "Cast(i, DstT=float32)",
    "y = AddN(x)": "x",
    "y = Maximum(x, x)": "x",
    "y = RealDiv(x, -8.0)": "Mul(x, -0.125)",
    "f = Fill([3, 9], 2.0); y = Sub(f, a)": "Sub(2.0, a)",
    "o = OnesLike(x); y = Mul(x, o)": "x",
    "r: float32<9>; w = BroadcastTo(r, [3, 9]); y = Less(a, w)": "Less(a, r)",
    "r: float32<3, 1>; w = Tile(r, [1, 9]); y = Mul(a, w)": "Mul(a, r)",
    "n = Neg(x); y = Neg(n)": "x",
    "n = Invert(i); y = Invert(n)": "i",
    "n = Neg(b); y = AddV2(n, a)": "Sub(a, b)",
    "n = Neg(b); y = Sub(a, n)": "AddV2(a, b)",
    "m = Neg(a); n = Neg(b); y = RealDiv(m, n)": "RealDiv(a, b)",
    "n = Neg(b); p = Mul(n, a); y = AddV2(p, b)": "Sub(b, Mul(b, a))",
    "n = Neg(x); y = Mul(3.0, n)": "Mul(x, -3.0)",
    "p = RealDiv(x, 3.0); y = Neg(p)": "RealDiv(x, -3.0)",
    "n = Neg(x); y = Abs(n)": "Abs(x)",
    "n = Abs(i); y = Square(n)": "Square(i)",
    "d = Sub(i, j); y = Neg(d)": "Sub(j, i)",
    "d = Sub(a, b); y = Square(d)": "SquaredDifference(a, b)",
    "d = Sub(i, j); y = Mul(d, d)": "SquaredDifference(i, j)",
    "r = Relu(x); y = Minimum(r, 6.0)": "Relu6(x)",
    "r = Relu(x); y = Minimum(6.0, r)": "Relu6(x)",
    "m = Minimum(x, 6.0); y = Relu(m)": "Relu6(x)",
    "m = Mul(0.25, x); y = Maximum(m, x)": "LeakyRelu(x, alpha=0.25)",
    "m = Mul(x, 0.25); y = Maximum(x, m)": "LeakyRelu(x, alpha=0.25)",
    "r = Relu(x); y = Relu(r)": "Relu(x)",
    "r = Relu(x); y = Relu6(r)": "Relu6(x)",
    "r = Relu6(x); y = Relu(r)": "Relu6(x)",
    "r = Sigmoid(x); y = Relu6(r)": "Sigmoid(x)",
    "r = Exp(x); y = Abs(r)": "Exp(x)",
    "r = Ceil(x); y = Floor(r)": "Ceil(x)",
    "r = Round(x); y = Rint(r)": "Round(x)",
    "r = Sign(x); y = Sign(r)": "Sign(x)",
    "y = Mul(i, 0)": "ZerosLike(i)",
    "y = Sub(i, i)": "ZerosLike(i)",
    "s = Sub(i, 5); y = AddV2(2, s)": "AddV2(i, -3)",
    "s = AddV2(i, 5); y = Sub(s, 2)": "AddV2(i, 3)",
    "s = Sub(i, 5); y = Sub(s, 2)": "Sub(i, 7)",
    "s = Mul(i, 65537); y = Mul(s, 65536)": "Mul(i, 65536)",
    "s = AddV2(j, i); y = Sub(s, j)": "i",
    "r: float32<?>; e = ExpandDims(r, 0); v: float32<3, ?>; y = Sub(e, v)": "Sub(r, v)",
    "f = Reshape(x, [-1]); y = Sum(f, 0)": "Sum(x, [0, 1])",
    "t = Greater(x, 0.0); m = Mul(x, 0.25); y = Select(t, x, m)": "LeakyRelu(x, alpha=0.25)",
}
LEFT_ALONE = [
    "r: float32<9>; e = ExpandDims(r, 0); y = Sub(e, r)",
    "r: float32<3>; e = ExpandDims(r, 1); y = Sub(e, a)",
    "r: float32<?>; e = Reshape(r, [1, 9]); y = Sub(e, a)",
    "f = Reshape(x, [-1]); y = Sum(f, 0, keep_dims=true)",
    "f = Reshape(x, [36]); y = Sum(f, 0)",
    "t = Greater(x, 1.0); m = Mul(x, 0.25); y = Select(t, x, m)",
    "y = AddV2(x, 0.0)",
    "y = Sub(x, -0.0)",
    "y = Sub(0.0, x)",
    "y = RealDiv(1.0, x)",
    "y = Mul(x, 0.0)",
    "y = Sub(x, x)",
    "y = FloorDiv(x, 1.0)",
    "y = Mul(x, float32[4, 9]{1.0})",
    "y = Mul(u, float32[1]{1.0})",
    "y = Mul(i, int32[2, 9]{0})",
    "y = Mul(c, complex64[]{1})",
    "r = Relu(x); y = AddV2(r, 0.0)",
    "h: float16<2>; f = Cast(h, DstT=float32); y = AddV2(f, 0.0)",
    "y = AddN(a, b)",
    "y = Maximum(a, b)",
    "y = RealDiv(x, 41.0)",
    "y = RealDiv(x, 1.7014118346046923e38)",
    "f = Fill([3, 9], 2.0); y = Sub(f, x)",
    "r: float32<3, 3>; w = Tile(r, [1, 3]); y = Mul(a, w)",
    "r = Reciprocal(x); y = Reciprocal(r)",
    "n = Neg(a); y = Sub(n, b)",
    "n = Neg(b); p = Mul(n, a); y = AddV2(p, b); z = Tanh(p)",
    "n = Neg(i); y = FloorDiv(n, 2)",
    "n = Neg(c); y = Square(n)",
    "d = Sub(a, b); y = Neg(d)",
    "d = Sub(a, b); y = Square(d); z = Tanh(d)",
    "d = Sub(c, c); y = Square(d)",
    "r = Relu(x); y = Minimum(r, 5.0)",
    "m = Mul(x, 2.0); y = Maximum(x, m)",
    "m = Mul(x, 0.0); y = Maximum(x, m)",
    "r = Relu(x); y = Abs(r)",
    "r = Exp(x); y = Relu6(r)",
    "s = AddV2(x, 5.0); y = AddV2(s, 2.0)",
    "s = Sub(5, i); y = Sub(s, 2)",
    "s = Mul(i, 2); y = AddV2(s, 2)",
    "k: int32<2, 9>; s = AddV2(k, i); y = Sub(s, k)",
    "s = AddV2(a, b); y = Sub(s, b)",
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "simplify_arithmetic") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "simplify_arithmetic")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "int16", "int64"])
def test_other_types_have_kernels_that_agree(dtype):
    case = f"a: {dtype}<5, 7>; b: {dtype}<7>; n = Neg(b); s = AddV2(a, n); d = Sub(s, n); r = Relu(d); "
    expected = "Relu6(AddV2(Sub(a, b), b))" if "float" in dtype else "Minimum(Relu(a), 6)"
    assert optimized(case + f"y = Minimum(r, {dtype}[]{{6}})", "simplify_arithmetic") == expected


def test_a_fed_constant_is_not_neutral():
    assert is_left_alone(
        "x: float32<2>; one = Const(float32[]{1.0}); y = Mul(x, one)", "simplify_arithmetic", inputs=["x", "one"]
    )

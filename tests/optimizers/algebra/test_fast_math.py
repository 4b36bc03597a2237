import pytest
from support.rewrite_cases import is_left_alone, optimized

import optihost

INPUTS = "x: float32<?, 8>; a: float32<3, 5>; b: float32<3, 5>; k: float32<3, 5>; i: int32<4>; "
REWRITTEN = {
    "y = AddV2(x, 0.0)": "x",
    "y = Sub(0.0, x)": "Neg(x)",
    "y = RealDiv(1.0, x)": "Reciprocal(x)",
    "y = Mul(x, 0.0)": "ZerosLike(x)",
    "y = RealDiv(x, x)": "OnesLike(x)",
    "y = RealDiv(x, 0.1)": "Mul(x, 10.0)",
    "s = Sub(x, 1.5); y = AddV2(4.0, s)": "AddV2(x, 2.5)",
    "s = Mul(3.0, x); y = Mul(s, 5.0)": "Mul(x, 15.0)",
    "p = Mul(k, a); q = Mul(b, k); y = Sub(p, q)": "Mul(Sub(a, b), k)",
    "p = RealDiv(a, k); q = RealDiv(b, k); y = AddV2(p, q)": "RealDiv(AddV2(a, b), k)",
    "s = AddV2(a, b); y = Sub(s, a)": "b",
    "s = Sub(a, b); y = Neg(s)": "Sub(b, a)",
    "s = AddV2(a, b); y = AddV2(k, s)": "AddN(k, a, b)",
    "s = AddV2(1.0, x); y = Log(s)": "Log1p(x)",
    "e = Exp(x); y = Sub(e, 1.0)": "Expm1(x)",
    "n = Neg(x); e = Exp(n); s = AddV2(1.0, e); y = RealDiv(1.0, s)": "Sigmoid(x)",
    "s = Softmax(x); y = Log(s)": "LogSoftmax(x)",
    "y = Pow(x, 0.0)": "OnesLike(x)",
    "y = Pow(x, 1.0)": "x",
    "y = Pow(x, 2.0)": "Square(x)",
    "y = Pow(x, -0.5)": "Rsqrt(x)",
    "r = Reciprocal(x); y = Reciprocal(r)": "x",
    "e = Exp(x); y = Log(e)": "x",
    "s = Square(x); y = Sqrt(s)": "Abs(x)",
    "s = Sqrt(x); y = Reciprocal(s)": "Rsqrt(x)",
    "s = Sqrt(b); y = RealDiv(a, s)": "Mul(a, Rsqrt(b))",
    "r = Reciprocal(b); y = Mul(r, a)": "RealDiv(a, b)",
    "y = Maximum(x, 0.0)": "Relu(x)",
    "t = Less(a, b); y = LogicalNot(t)": "GreaterEqual(a, b)",
    "f = Log(x); y = ArgMax(f, 1, output_type=int32)": "ArgMax(x, 1, output_type=int32)",
    "f = Rsqrt(x); y = ArgMax(f, 1)": "ArgMin(x, 1)",
    "f = Softmax(x); y = ArgMax(f, -1)": "ArgMax(x, -1)",
    "f = Neg(x); y = Max(f, [1], keep_dims=true)": "Neg(Min(x, [1], keep_dims=true))",
}
LEFT_ALONE = [
    "y = AddV2(x, float32[4, 8]{0.0})",
    "y = Sub(float32[4, 8]{0.0}, x)",
    "y = Mul(x, float32[2, 1, 8]{0.0})",
    "y = Div(i, 3)",
    "y = Div(i, i)",
    "y = RealDiv(x, 0.0)",
    "s = Mul(1e30, x); y = Mul(s, 1e30)",
    "p = Mul(k, a); q = Mul(b, k); y = Sub(p, q); z = Tanh(p)",
    "p = RealDiv(k, a); q = RealDiv(k, b); y = AddV2(p, q)",
    "r: float32<5>; s = AddV2(a, r); y = Sub(s, a)",
    "r: float32<5>; s = AddV2(a, r); y = AddV2(k, s)",
    "s = AddV2(2.0, x); y = Log(s)",
    "e = Exp(x); y = Sub(1.0, e)",
    "y = Pow(x, 3.0)",
    "y = Pow(x, float32[4, 8]{1.0})",
    "s = Sqrt(b); y = RealDiv(a, s); z = Tanh(s)",
    "y = Maximum(x, 1.0)",
    "f = Relu(x); y = ArgMin(f, 1)",
    "f = Softmax(x); y = ArgMax(f, 0)",
    "f = Tanh(x); y = Max(f, [0])",
    "z = Tanh(x); y = Max(z, [1])",
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "fast_math", tolerance=1e-5, target="tensorflow") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "fast_math")


@pytest.mark.parametrize("fast_math", [False, True])
def test_runs_only_when_asked_for(fast_math):
    result = optihost.optimize(optihost.Graph.parse("x: float32<2>; y = AddV2(x, 0.0)").to_bytes(), fast_math=fast_math)
    assert result.graph["y"].op == ("Identity" if fast_math else "AddV2")

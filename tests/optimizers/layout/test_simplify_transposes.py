import pytest
from support.rewrite_cases import is_left_alone, optimized

INPUTS = (
    "x: float32<2, 3, 4>; w: float32<2, 3, 4>; a: float32<3, 4>; b: float32<3, 4>; c: complex64<3, 4>; u: float32; "
)
THERE, BACK = "t = Transpose(x, [2, 0, 1]); ", "; y = Transpose(m, [1, 2, 0])"
REWRITTEN = {
    "y = Transpose(x, [0, 1, 2])": "x",
    "v: float32<1, ?, 1>; y = Transpose(v, [2, 1, 0])": "v",
    THERE + "y = Transpose(t, [1, 2, 0])": "x",
    THERE + "y = Transpose(t, [0, 2, 1])": "Transpose(x, [2, 1, 0])",
    "t = ConjugateTranspose(c, [1, 0]); y = ConjugateTranspose(t, [1, 0])": "c",
    "t = ConjugateTranspose(c, [1, 0]); y = Transpose(t, [1, 0])": "ConjugateTranspose(c, [0, 1])",
    "k = Conj(c); y = Transpose(k, [1, 0])": "ConjugateTranspose(c, [1, 0])",
    "v: float32<?, 1, 5>; t = Transpose(v, [1, 0, 2]); y = Reshape(t, [-1])": "Reshape(v, [-1])",
    "r = Reshape(x, [1, 24]); y = Transpose(r, [1, 0])": "Reshape(x, [24, 1])",
    "t = Transpose(b, [1, 0]); y = MatMul(a, t)": "MatMul(a, b, transpose_b=true)",
    "t = Transpose(c, [1, 0]); y = MatMul(t, t, transpose_a=true)": "MatMul(c, c, transpose_b=true)",
    "t = Transpose(x, [0, 2, 1]); y = BatchMatMulV2(t, w)": "BatchMatMulV2(x, w, adj_x=true)",
    "t = ConjugateTranspose(c, [1, 0]); y = BatchMatMulV2(t, c)": "BatchMatMulV2(c, c, adj_x=true)",
    "m = MatMul(a, b, transpose_a=true); y = Transpose(m, [1, 0])": "MatMul(b, a, transpose_a=true)",
    THERE + 'y = Einsum(t, a, equation="kij,jk->ik")': 'Einsum(x, a, equation="ijk,jk->ik")',
    'm = Einsum(x, a, equation="ijk,jl->ikl")' + BACK: 'Einsum(x, a, equation="ijk,jl->kli")',
    THERE + "r = Abs(t); m = Mul(r, 2.0)" + BACK: "Mul(Abs(x), 2.0)",
    THERE + "m = Sub([1.0, 2.0, 3.0], t)" + BACK: "Sub([[[1.0], [2.0], [3.0]]], x)",
    THERE + "s = Transpose(w, [2, 0, 1]); y = AddV2(t, s)": "Transpose(AddV2(x, w), [2, 0, 1])",
    THERE + "v: float32<4, 2, 3>; m = Sub(t, v)" + BACK: "Sub(x, Transpose(v, [1, 2, 0]))",
    THERE + "m = Pad(t, [[1, 2], [0, 0], [3, 0]])" + BACK: "Pad(x, [[0, 0], [3, 0], [1, 2]])",
    THERE + "r = Relu(t); m = ConcatV2(t, r, -3)" + BACK: "ConcatV2(x, Relu(x), 2)",
    THERE + "m = Relu(t); z = Softmax(m)" + BACK: "Relu(x)",
    'e = Einsum(x, a, equation="ijk,jl->ikl"); m = AddV2(e, [1.0, 2.0, 3.0, 4.0])' + BACK: (
        'AddV2(Einsum(x, a, equation="ijk,jl->kli"), [[[1.0], [2.0], [3.0], [4.0]]])'
    ),
}
LEFT_ALONE = [
    "y = Transpose(u, [0, 1])",
    "y = Transpose(x, [0, 1])",
    "v: float32<1, 3>; y = Transpose(v, [1, 0])",
    "y = ConjugateTranspose(c, [0, 1])",
    THERE + "y = Transpose(t, [0, 0, 1])",
    THERE + "y = Reshape(t, [-1])",
    "r = Reshape(x, [2, 12]); y = Transpose(r, [1, 0])",
    "t = ConjugateTranspose(c, [1, 0]); y = MatMul(t, c)",
    "t = Transpose(c, [1, 0]); y = BatchMatMulV2(t, c)",
    "t = Transpose(x, [1, 0, 2]); y = BatchMatMulV2(t, t, adj_x=true)",
    "m = MatMul(a, float32[4, 2]{2.0}); y = Transpose(m, [1, 0])",
    THERE + 'y = Einsum(t, equation="...j->j")',
    "v: float32<2, 2, 2, 2, 2, 2, 2>; t = Transpose(v, [0, 2, 4, 6, 1, 3, 5]); "
    f"m = Pad(t, {[[1, 0]] * 4 + [[0, 0]] * 3}); y = Transpose(m, [0, 4, 1, 5, 2, 6, 3])",
    "v: float32<?, ?, 1>; s = Squeeze(v, squeeze_dims=[0]); y = Transpose(s, [1, 0])",
    THERE + "y = Relu(t)",
    THERE + "m = Softmax(t)" + BACK,
    THERE + "v: float32<3>; m = Mul(t, v)" + BACK,
    THERE + f"k = Const(float32[4, 2, 3]{set(range(24))}); z = Neg(k); m = Mul(t, k)" + BACK,
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "simplify_transposes", tolerance=1e-6, target="tensorflow") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "simplify_transposes")


def test_the_users_of_one_transpose_all_move_in_one_round():
    branches = "".join(f"m{i} = Mul(t, {i + 2}.0); u{i} = Transpose(m{i}, [1, 2, 0]); " for i in range(20))
    case = INPUTS + THERE + branches + f"y = AddN({', '.join(f'u{i}' for i in range(20))})"
    assert "Transpose" not in optimized(case, "simplify_transposes", tolerance=1e-6)

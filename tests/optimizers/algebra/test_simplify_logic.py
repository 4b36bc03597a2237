import pytest
from support.rewrite_cases import is_left_alone, optimized

INPUTS = "p: bool<3, 9>; q: bool<3, 9>; a: float32<3, 9>; b: float32<3, 9>; r: float32<9>; i: int32<9>; j: int32<9>; "
REWRITTEN = {
    "n = LogicalNot(p); y = LogicalNot(n)": "p",
    "y = LogicalOr(p, p)": "p",
    "y = LogicalAnd(true, p)": "p",
    "y = LogicalOr(p, false)": "p",
    "s: bool<>; y = LogicalOr(s, true)": "True",
    "m = LogicalNot(p); n = LogicalNot(q); y = LogicalAnd(m, n)": "LogicalNot(LogicalOr(p, q))",
    "t = Less(i, j); y = LogicalNot(t)": "GreaterEqual(i, j)",
    "t = GreaterEqual(i, j); y = LogicalNot(t)": "Less(i, j)",
    "t = Equal(a, b); y = LogicalNot(t)": "NotEqual(a, b)",
    "t = NotEqual(a, b, incompatible_shape_error=false); y = LogicalNot(t)": "Equal(a, b, incompatible_shape_error=false)",
    "f = Cast(p, DstT=float32); y = Greater(f, 0.0)": "p",
    "f = Cast(p, DstT=int32); y = Equal(f, 0)": "LogicalNot(p)",
    "y = NotEqual(p, false)": "p",
    "y = Select(true, a, b)": "a",
    "y = Select(bool[3]{false}, a, b)": "b",
    "y = SelectV2(true, a, r)": "a",
    "y = SelectV2(p, a, a)": "a",
    "n = LogicalNot(p); y = Select(n, a, b)": "Select(p, b, a)",
    "y = SelectV2(p, 1.0, 0.0)": "Cast(p, DstT=float32)",
}
LEFT_ALONE = [
    "y = LogicalAnd(p, false)",
    "y = LogicalAnd(p, bool[2, 3, 9]{true})",
    "m = LogicalNot(p); n = LogicalNot(q); y = LogicalAnd(m, n); z = Identity(m)",
    "t = Less(a, b); y = LogicalNot(t)",
    "f = Cast(p, DstT=float32); y = Greater(0.0, f)",
    "f = Cast(p, DstT=int32); y = Equal(f, 2)",
    "y = SelectV2(false, a, r)",
    "y = Select(true, a, r)",
    "y = Select([true, false, true], a, b)",
    "y = SelectV2(p, r, r)",
    "y = SelectV2(p, 1.0, -0.0)",
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "simplify_logic") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "simplify_logic")

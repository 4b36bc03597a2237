import itertools

import pytest
from support import check
from support.rewrite_cases import feeds_for, is_left_alone, optimized

from optihost import Graph

INPUTS = "x: float32<3, 9>; i: int32<9>; "
REWRITTEN = {
    "y = Cast(x, DstT=float32)": "x",
    "y = Bitcast(x, type=float32)": "x",
    "w = Cast(x, DstT=float64); y = Cast(w, DstT=float32)": "x",
    "w = Cast(i, DstT=int64); y = Cast(w, DstT=int8)": "Cast(i, DstT=int8)",
    "w = Bitcast(x, type=int32); y = Bitcast(w, type=float32)": "x",
    "a: float32<1, 1>; m = ArgMax(a, 1); y = Cast(m, DstT=int32)": "ArgMax(a, 1, output_type=int32)",
}
LEFT_ALONE = [
    "w = Cast(x, DstT=float16); y = Cast(w, DstT=float32)",
    "w = Cast(x, DstT=int32); y = Cast(w, DstT=float32)",
    "w = Cast(i, DstT=float32); y = Cast(w, DstT=int32)",
    "w = Cast(i, DstT=uint32); y = Cast(w, DstT=int64)",
    "w = Cast(i, DstT=float64); y = Cast(w, DstT=int8)",
    "w = Cast(x, DstT=float64); y = Cast(w, DstT=bfloat16, Truncate=true)",
    "w = Bitcast(x, type=uint8); y = Bitcast(w, type=int8)",
    "a: float32<?>; m = ArgMax(a, 0); y = Cast(m, DstT=int32)",
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "simplify_casts") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "simplify_casts")


def test_every_pair_of_casts_keeps_its_values():
    types = ["bool", "int8", "uint8", "int16", "uint32", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    parts = [f"{a}: {a}<27>" for a in types]
    parts += [f"{a}_{b} = Cast({a}, DstT={b})" for a, b in itertools.product(types, repeat=2)]
    casts = {f"{a}_{b}_{c}": f"Cast({a}_{b}, DstT={c})" for a, b, c in itertools.product(types, repeat=3)}
    graph = Graph.parse("; ".join([*parts, *(f"{name} = {cast}" for name, cast in casts.items())]))
    result = check(graph, feeds_for(graph), list(casts), passes=["simplify_casts"])
    assert result["uint8_float16_int32"].inputs == [result["uint8"].output]
    assert result["int16_float16_int32"].inputs == [result["int16_float16"].output]

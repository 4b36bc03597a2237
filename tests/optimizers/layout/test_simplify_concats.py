import pytest
from support import check
from support.rewrite_cases import feeds_for, is_left_alone, optimized

from optihost import Graph

INPUTS = "a: float32<2, 4>; b: float32<2, 4>; e: float32<2, 0>; x: float32<?, ?>; "
REWRITTEN = {
    "c = ConcatV2(a, b, -1); y = ConcatV2(b, c, a, 1)": "ConcatV2(b, a, b, a, 1)",
    "c = Concat(0, a, b); y = Concat(0, c, a)": "ConcatV2(a, b, a, 0)",
    "c = Concat(0, a, b); d = Concat(0, c, a); f = Concat(0, b, d); y = Concat(0, f, b)": "ConcatV2(b, a, b, a, b, 0)",
    "y = ConcatV2(e, a, 1)": "a",
    "y = ConcatV2(a, e, b, 1)": "ConcatV2(a, b, 1)",
    "y = ConcatV2(e, e, 1)": "e",
    "v: int32<1>; y = ConcatV2([1], [2, 3], v, [4], 0)": "ConcatV2([1, 2, 3], v, [4], 0)",
    "s = Split(1, a, num_split=2); y = ConcatV2(s, s:1, -1)": "a",
    "s = SplitV(a, [1, -1], 1, num_split=2); y = ConcatV2(b, s, s:1, 1)": "ConcatV2(b, a, 1)",
    "p = ExpandDims(a, -1); q = ExpandDims(b, 2); y = ConcatV2(p, q, 2)": "Pack(a, b, axis=2)",
    "u = Unpack(a, num=2, axis=-2); y = Pack(u, u:1)": "a",
    "p = Abs(a); q = Abs(b); y = ConcatV2(p, q, 0)": "Abs(ConcatV2(a, b, 0))",
    "p = Neg(a); q = Neg(b); y = Pack(p, q, axis=1)": "Neg(Pack(a, b, axis=1))",
}
LEFT_ALONE = [
    "c = ConcatV2(a, b, 0); y = ConcatV2(c, c, 1)",
    "c = ConcatV2(a, b, 0); y = ConcatV2(c, a, 0); z = Neg(c)",
    "y = ConcatV2(e, x, 1)",
    "y = ConcatV2(e, a, 0)",
    "v: int32<1>; y = ConcatV2([1], v, [4], 0)",
    "v: float32<1>; y = ConcatV2(float32[9000]{1.0}, float32[9000]{2.0}, v, 0)",
    "s = Split(1, a, num_split=2); y = ConcatV2(s:1, s, 1)",
    "s = Split(1, a, num_split=2); y = ConcatV2(s, s:1, 0)",
    "s = Split(1, x, num_split=2); y = ConcatV2(s, s:1, 1)",
    "p = ExpandDims(a, 0); q = ExpandDims(b, 0); y = ConcatV2(p, q, 1)",
    "u = Unpack(a, num=2); y = Pack(u, u:1, axis=1)",
    "u = Unpack(a, num=2); y = Pack(u:1, u)",
    "u = Unpack(x, num=2); y = Pack(u, u:1)",
    "p = LeakyRelu(a, alpha=0.5); q = LeakyRelu(b); y = ConcatV2(p, q, 0)",
    "p = Abs(a); q = Abs(b); y = ConcatV2(p, q, 0); z = Neg(q)",
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "simplify_concats") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "simplify_concats")


@pytest.mark.parametrize(("target", "count"), [("portable", 1), ("tflite", 2)])
def test_for_a_runtime_an_activation_stays_with_a_layer_that_can_fuse_it(target, count):
    graph = Graph.parse(INPUTS + "m = BiasAdd(a, float32[4]{1.0}); p = Relu(m); q = Relu(b); y = ConcatV2(p, q, 0)")
    assert check(graph, feeds_for(graph, tame=True), target=target).op_counts()["Relu"] == count

import pytest
from support.rewrite_cases import is_left_alone, optimized

INPUTS = "a: float32<2, 4>; b: float32<2, 4>; x: float32<?, 4>; u: float32; "
PACK, CONCAT = "p = Pack(a, b, axis=1); ", "c = ConcatV2(a, b, 1); "
REWRITTEN = {
    "y = Slice(x, [0, 0], [-1, 4])": "x",
    "s = Shape(x); y = Slice(x, [0, 0], s)": "x",
    "y = StridedSlice(x, [3, 0], [0, 9], [1, 1], begin_mask=1, end_mask=1)": "x",
    "y = StridedSlice(x, [0, -4], [0, 4], [1, 1], ellipsis_mask=1)": "x",
    "y = Split(0, x, num_split=1)": "x",
    "y = SplitV(x, [4], 1, num_split=1)": "x",
    "y = Tile(x, [1, 1])": "x",
    'y = MirrorPad(x, [[0, 0], [0, 0]], mode="REFLECT")': "x",
    "y = PadV2(x, [[0, 0], [0, 0]], 3.0)": "x",
    "p = Pad(x, [[1, 0], [0, 2]]); y = Pad(p, [[1, 1], [0, 0]])": "Pad(x, [[2, 1], [0, 2]])",
    "v: float32<?, 1>; y = ReverseV2(v, [-1])": "v",
    "r = ReverseV2(x, [1]); y = ReverseV2(r, [-1])": "x",
    "r = ReverseV2(x, [1]); y = ReverseV2(r, [0, 1])": "ReverseV2(x, [0])",
    "s = Shape(x); y = BroadcastTo(x, s)": "x",
    "y = GatherV2(x, [0, 1, 2, 3], 1)": "x",
    PACK + "y = StridedSlice(p, [0, -1], [0, 0], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)": "b",
    PACK + "y = GatherV2(p, 1, -2)": "b",
    PACK + "s = Unpack(p, num=2, axis=1); y = Sub(s:1, s)": "Sub(b, a)",
    CONCAT + "y = Slice(c, [0, 4], [-1, -1])": "b",
    CONCAT + "y = StridedSlice(c, [0, 0], [0, -4], [1, 1], ellipsis_mask=1)": "a",
    CONCAT + "s = Split(-1, c, num_split=2); y = Sub(s:1, s)": "Sub(b, a)",
    "f: bool<9>; i = Cast(f, DstT=int32); q = Unique(i); g = GatherV2(a, q, 0); y = GatherV2(g, q:1, 0)": (
        "GatherV2(a, Cast(f, DstT=int32), 0)"
    ),
    "l = Slice(x, [0, 0], [-1, 2]); r = Slice(x, [0, 2], [-1, 2]); y = Sub(r, l)": (
        "Sub(Split(1, x, num_split=2):1, Split(1, x, num_split=2))"
    ),
    "l = Slice(x, [0, 0], [-1, 1]); m = Slice(x, [0, 1], [-1, 1]); r = Slice(x, [0, 2], [-1, 2]); "
    "z = Sub(l, m); y = Neg(r)": ("Neg(SplitV(x, [1, 1, 2], 1, num_split=3):2)"),
    "l = StridedSlice(a, [0], [1], [1], shrink_axis_mask=1); r = StridedSlice(a, [-1], [0], [1], shrink_axis_mask=1); "
    "y = Sub(r, l)": "Sub(Unpack(a, num=2):1, Unpack(a, num=2))",
}
LEFT_ALONE = [
    "l = Slice(x, [0, 0], [-1, 3]); r = Slice(x, [0, 1], [-1, 3]); y = Sub(r, l)",
    "l = Slice(x, [0, 0], [-1, 1]); r = Slice(x, [0, 1], [-1, 1]); y = Sub(r, l)",
    "l = Slice(x, [0, 0], [-1, 2]); n = Neg(l); r = Slice(x, [0, 2], [-1, 2], ^n); y = Sub(r, l)",
    "y = Slice(x, [0, 0], [4, 4])",
    "y = Slice(a, [0, 0], [2, 5])",
    "y = Slice(u, [0], [-1])",
    "y = StridedSlice(x, [0], [0], [-1], begin_mask=1, end_mask=1)",
    "y = StridedSlice(x, [0], [0], [1], new_axis_mask=1)",
    "y = StridedSlice(x, [0], [-1], [1])",
    "v: float32<1>; y = StridedSlice(v, [0], [1], [1], shrink_axis_mask=1)",
    "y = SplitV(x, [4], 0, num_split=1)",
    "y = Tile(x, [1, 2])",
    "y = Tile(x, [1])",
    "y = Pad(x, [[0, 0], [0, 1]])",
    "p = Pad(x, [[1, 0], [0, 2]]); y = Pad(p, [[-1, 0], [0, 0]])",
    # The kernel takes either of these paddings of seven axes, and not their sum.
    f"v: float32<2, 1, 2, 1, 2, 1, 2>; p = Pad(v, {[[1, 0]] * 3 + [[0, 0]] * 4}); y = Pad(p, {[[0, 0]] * 4 + [[0, 1]] * 3})",
    "y = ReverseV2(x, [0])",
    "r = ReverseV2(x, [1, 1]); y = ReverseV2(r, [1])",
    "y = BroadcastTo(x, [4, 4])",
    "y = GatherV2(x, [0, 2, 1, 3], 1)",
    "y = GatherV2(x, [0, 1, 2, 3], 0)",
    PACK + "y = StridedSlice(p, [1], [2], [1], shrink_axis_mask=1)",
    PACK + "y = StridedSlice(p, [0, 1], [0, 2], [1, 1], begin_mask=1, end_mask=1)",
    PACK + "y = GatherV2(p, -1, 1)",
    PACK + "y = Unpack(p, num=2)",
    "p = Pack(a, x); y = GatherV2(p, 0, 0)",
    CONCAT + "y = Slice(c, [0, 3], [-1, 4])",
    CONCAT + "y = SplitV(c, [3, 5], 1, num_split=2)",
    "i: int32<9>; q = Unique(i); g = GatherV2(a, q, 0); y = GatherV2(g, q:1, 1)",
]


@pytest.mark.parametrize(("case", "expected"), REWRITTEN.items())
def test_rewrites(case, expected):
    assert optimized(INPUTS + case, "simplify_slices") == expected


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert is_left_alone(INPUTS + case, "simplify_slices")

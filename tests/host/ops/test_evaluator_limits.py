"""What evaluators refuse, and what they keep small."""

import numpy as np
import pytest
from ops.inputs import f32, i32, ints
from ops.oracle import OpCase

from optihost.io.formats.dtypes import DType
from optihost.ops.guards import compact

SIDE = 1 << 17
HUGE = np.broadcast_to(f32(2), (SIDE, SIDE))
ROW = np.arange(SIDE, dtype=np.float32)


def evaluate(op, *arguments, **attrs):
    return OpCase.of(op, arguments, attrs).evaluate()


@pytest.mark.parametrize(
    ("op", "arguments", "attrs", "element"),
    [
        ("Fill", [ints(SIDE, SIDE), f32(2)], {}, 2),
        ("BroadcastTo", [f32([2]), ints(SIDE, SIDE)], {}, 2),
        ("Tile", [f32([[2]]), ints(SIDE, SIDE)], {}, 2),
        ("ZerosLike", [HUGE], {}, 0),
        ("Mul", [HUGE, f32(3)], {}, 6),
        ("AddN", [[HUGE, HUGE]], {}, 4),
        ("Exp", [HUGE], {}, np.float32(np.exp(2.0))),
        ("Cast", [HUGE], {"DstT": DType.int64}, 2),
        ("SelectV2", [np.array(True), HUGE, f32(1)], {}, 2),
        ("Reshape", [HUGE, ints(2, -1, 4)], {}, 2),
        ("Transpose", [HUGE, ints(1, 0)], {}, 2),
        ("ConcatV2", [[HUGE, HUGE], i32(0)], {}, 2),
        ("Pack", [[HUGE, HUGE]], {}, 2),
        ("PadV2", [HUGE, i32([[1, 1], [0, 0]]), f32(2)], {}, 2),
        ("GatherV2", [HUGE, np.arange(SIDE, dtype=np.int32), i32(0)], {}, 2),
    ],
)
def test_a_huge_uniform_tensor_stays_one_value(op, arguments, attrs, element):
    (result,) = evaluate(op, *arguments, **attrs)
    assert result.size >= SIDE**2
    assert compact(result).ravel().tolist() == [element]


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("AddV2", [ROW, ROW[:, None]]),
        ("Mul", [HUGE, ROW]),
        ("BroadcastTo", [ROW, ints(SIDE, SIDE)]),
        ("Tile", [ROW, ints(SIDE)]),
        ("Pad", [HUGE, i32([[1, 1], [0, 0]])]),
        ("ConcatV2", [[HUGE, ROW[None]], i32(0)]),
        ("GatherV2", [ROW[None], np.zeros(SIDE, np.int32), i32(0)]),
        ("MatMul", [ROW[:, None], ROW[None]]),
        ("Range", [i32(0), i32(2**30), i32(1)]),
        ("OneHot", [np.zeros(SIDE, np.int32), i32(SIDE), f32(1), f32(0)]),
        ("Sum", [HUGE, i32(0)]),
        ("Cumsum", [HUGE, i32(0)]),
        ("Softmax", [HUGE]),
        ("Where", [HUGE]),
    ],
)
def test_a_huge_result_is_refused(op, arguments):
    assert evaluate(op, *arguments) is None


@pytest.mark.parametrize(
    ("op", "arguments", "attrs"),
    [
        ("FloorDiv", [i32(1), i32(0)], {}),
        ("Div", [i32(-(2**31)), i32(-1)], {}),
        ("Pow", [i32(2), i32(-1)], {}),
        ("GatherV2", [ROW, i32(-1), i32(0)], {}),
        ("Cast", [f32(2**31)], {"DstT": DType.int32}),
        ("Cast", [f32(np.nan)], {"DstT": DType.int32}),
        ("Cast", [f32(-1)], {"DstT": DType.uint8}),
        ("Cast", [f32(1.1)], {"DstT": DType.bfloat16, "Truncate": True}),
        ("Mul", [f32([1, 1e-30]), f32(1e-10)], {}),
        ("Greater", [f32(1e-40), f32(0)], {}),
        ("Maximum", [f32(0), f32(-0.0)], {}),
        ("Relu", [f32(-0.0)], {}),
        ("Sum", [f32([3e38, 3e38, -3e38]), i32(0)], {}),
        ("Mean", [ints(2**31 - 1, 1), i32(0)], {}),
        ("AddV2", [np.ones((2, 1) * 3, np.float32), np.ones((1, 2) * 3, np.float32)], {}),
    ],
)
def test_what_fails_or_depends_on_the_machine_is_refused(op, arguments, attrs):
    assert evaluate(op, *arguments, **attrs) is None

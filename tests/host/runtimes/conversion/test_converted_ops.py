"""The ops that a converter gets wrong come out right, or are refused. scripts/probe_converters.py tries all the others."""

import numpy as np
import pytest
from ops import converted_calls
from ops.inputs import f32, i32
from ops.oracle import OpCase

import optihost
from optihost import InputError, OptihostWarning

pytest.importorskip("tf2onnx")
pytest.importorskip("onnxruntime")

ROWS, IMAGE = f32([[1, -2], [3, -4], [5, -6]]), f32(np.random.default_rng(0).normal(size=(1, 5, 7, 2)))
BOXES = f32([[1, 1, 1, 3], [0, 0, 2, 2], [0, 0, 2, 2.1]])
SMALL = f32([1e-8, -1e-5, 0.1, -0.2, 3])
FOR_BOTH = [
    *((op, [i32([-7, -1, 7, 6, -6]), i32([2, 3, -2, -3, 3])], {}) for op in ("FloorDiv", "FloorMod")),
    ("FloorMod", [f32([1, -1, 2**24 + 2]), f32([0.1, 0.3, -2.1])], {}),
    ("TruncateDiv", [f32([7, -7]), f32([2, 2])], {}),
    ("OneHot", [i32([-1, 1, 3]), i32(3), f32(1), f32(0)], {"axis": 0}),
    ("SelectV2", [np.array([True, False]), f32([1, np.nan]), f32([-np.inf, 2])], {}),
    ("Expm1", [SMALL], {}),
    ("Log1p", [SMALL], {}),
    ("Softplus", [f32([-100, 0, 1, 100])], {}),
    ("ScatterNd", [i32([[1], [0], [1]]), ROWS, i32([3, 2])], {}),
    ("TensorScatterUpdate", [ROWS, i32([[2, 1], [0, 1], [2, 1]]), f32([7, 8, 9])], {}),
    ("SelectV2", [np.array(True), f32([1]), f32(2)], {}),
    ("DivNoNan", [f32(3), f32([2])], {}),
    ("MatrixDiag", [ROWS[:, None]], {}),
    ("UnsortedSegmentMax", [ROWS, i32([2, -1, 2]), i32(3)], {}),
    (
        "StridedSlice",
        [ROWS, i32([2, 1]), i32([0, 0]), i32([1, 2])],
        {"new_axis_mask": 1, "begin_mask": 2, "end_mask": 2},
    ),
]
CASES = {
    "onnx": [
        *FOR_BOTH,
        ("StridedSlice", [ROWS, i32([0, 0]), i32([0, 0]), i32([-1, 1])], {"ellipsis_mask": 1, "new_axis_mask": 2}),
        ("ResizeArea", [IMAGE, i32([2, 3])], {}),
        ("ResizeBicubic", [IMAGE, i32([8, 3])], {}),
        ("ResizeBicubic", [IMAGE, i32([8, 3])], {"half_pixel_centers": True}),
        ("BiasAdd", [IMAGE[:, :2], f32([1, 2])], {"data_format": "NCHW"}),
        *((op, [ROWS, i32([0, 2, 2])], {}) for op in ("SegmentMax", "SegmentMean")),
        ("SparseSegmentSqrtN", [ROWS, i32([2, 1, 0]), i32([0, 2, 2])], {}),
    ],
    "tflite": [
        *FOR_BOTH,
        *(
            ("NonMaxSuppressionV4", [BOXES, f32([3, 2, 1]), i32(4), f32(0.5), f32(0)], {"pad_to_max_output_size": pads})
            for pads in (False, True)
        ),
    ],
}


@pytest.mark.parametrize("target", CASES)
def test_repaired_ops_have_the_values_of_tensorflow(target, tmp_path):
    calls = [converted_calls.Call.of(OpCase.of(*each)) for each in CASES[target]]
    answers = converted_calls.answers(target, calls, tmp_path)
    assert [
        f"{call}: {why}"
        for call, got in zip(calls, answers, strict=True)
        if (why := converted_calls.mistake(call, got))
    ] == []


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("onnx", "x: float32<1, ?, ?, 1>; y = ResizeArea(x, [2, 2])"),
        ("onnx", "x: float32<2>; y = Cast(x, DstT=bfloat16)"),
        ("tflite", "x: float32<2>; y = QuantizeAndDequantizeV4(x, -1.0, 2.0, range_given=true)"),
        ("tflite", "x: float32<*>; c: bool<>; y = SelectV2(c, x, 0.0)"),
        ("onnx", "x: float32<2>; y = AsString(x)"),
        ("onnx", 'x: float32<2>; y = Einsum(x, equation="a->aa")'),
        ("onnx", "x: float32<2>; i: int32<2>; y = DynamicStitch(i, x)"),
        ("onnx", "x: float32<2, 4>; s: float32<2>; y = NonMaxSuppressionV5(x, s, 2, 0.5, 0.0, 0.5)"),
        ("onnx", 'x: float32<1, 4, 4, 2>; y = MaxPool(x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID")'),
    ],
)
def test_what_cannot_be_repaired_is_refused_or_draws_a_warning(target, case):
    with pytest.raises(InputError, match=r"gets \w+ wrong"):
        optihost.optimize(optihost.Graph.parse(case), outputs="y", target=target, convert=True, verify=False)
    with pytest.warns(OptihostWarning, match=r"gets '\w+' wrong"):
        optihost.optimize(optihost.Graph.parse(case), outputs="y", target=target)

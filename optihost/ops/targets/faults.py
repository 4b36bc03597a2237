"""What each converter takes without an error and then gets wrong. scripts/probe_converters.py finds these.

The target's optimizer rewrites such a node where that is exact. A model that still has one is not converted.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.ops.equations import Equation

Node: TypeAlias = Any
"""A node of a graph, whose package lies above this one."""

_FAULTS: dict[str, dict[str, list[tuple[str, Callable[[Node], object]]]]] = {"onnx": {}, "tflite": {}}
"""For each target and op: when it goes wrong, and a test of whether that may happen to a node."""


def ops_of(target: str) -> Collection[str]:
    """The ops for which `reason` may have an answer."""
    return _FAULTS.get(target, {}).keys()


def reason(target: str, node: Node) -> str | None:
    return next((when for when, test in _FAULTS.get(target, {}).get(node.op, ()) if test(node)), None)


def _wrong(target: str, ops: str, when: str, test: Callable[[Node], object] = lambda node: True) -> None:
    for op in ops.split():
        _FAULTS[target].setdefault(op, []).append((when, test))


def _may_be_negative(value: Any) -> bool:
    """Of integers. An element that is a size never is."""
    if value.constant is not None:
        return bool((value.constant < 0).any())
    elements = value.fact.elements or [None]
    is_signed = value.dtype.numpy.kind == "i"
    return is_signed and any(each is None or (isinstance(each, int) and each < 0) for each in elements)


def _divides_negatives(node: Node) -> bool:
    return node.attrs["T"].is_integer and any(map(_may_be_negative, node.inputs))


def _may_repeat_or_skip(stitch: Node) -> bool:
    indices = stitch.inputs[: stitch.attrs["N"]]
    if all(each.constant is not None for each in indices):
        places = np.sort(np.concatenate([each.constant.ravel() for each in indices]))
        return bool((places != np.arange(places.size)).any())
    source = indices[0].node
    return not (source.op == "DynamicPartition" and source.outputs == indices and source.inputs[0].node.op == "Range")


def _repeats_a_label(einsum: Node) -> bool:
    return any(len(set(result)) < len(result) for result in Equation.of(einsum.attrs)[-1:])


def _counts_from_the_end(gather: Node) -> bool:
    batch = gather.attrs["batch_dims"]
    return bool(batch < 0 or (batch and _may_be_negative(gather.inputs[2])))


def _window(pool: Node) -> list[tuple[int, int]]:
    """The size and the stride along each axis, as far as they are known."""
    if "ksize" in pool.attrs:
        return list(zip(pool.attrs["ksize"], pool.attrs["strides"], strict=False))
    return list(zip(*(each.fact.ints or () for each in pool.inputs[1:]), strict=False))


def _pools_channels(pool: Node) -> bool:
    axis = 1 if pool.attrs.get("data_format", "").startswith("NC") else -1
    return bool(_window(pool)) and _window(pool)[axis] != (1, 1)


def _starts_late(conv: Node) -> bool:
    """Where SAME padding comes out as -2 or less, TensorFlow's Conv3D skips the first places, unlike its documentation."""
    if conv.attrs["padding"] != "SAME":
        return False
    first = 2 if conv.attrs["data_format"].startswith("NC") else 1
    image, kernel = (each.shape or (None,) * 5 for each in conv.inputs)
    for size, window, stride in zip(image[first:], kernel[:3], conv.attrs["strides"][first:], strict=False):
        last = (size - 1) % stride + 1 if isinstance(size, int) else stride
        if last - (window if isinstance(window, int) else 1) > 1:
            return True
    return False


def _has_open_image(node: Node) -> bool:
    shape = node.inputs[2].shape or (None,) * 4
    sizes = shape[2:] if node.attrs["data_format"].startswith("NC") else shape[1:-1]
    return not all(isinstance(size, int) for size in sizes)


def _formats_otherwise(node: Node) -> bool:
    return not node.attrs["T"].is_integer or node.attrs["width"] > 0


def _has_bfloat16(node: Node) -> bool:
    return any(each.dtype is DType.bfloat16 for each in (*node.inputs, *node.outputs))


def _has_lopsided_range(node: Node) -> bool:
    low, high = (each.constant for each in node.inputs[1:])
    if not node.attrs["range_given"] or low is None or high is None:
        return True
    return bool(np.any(low != -high * node.attrs["signed_input"]))


def _has_ignored_mask(node: Node) -> bool:
    begin, shrunk = node.inputs[1].fact, node.attrs["shrink_axis_mask"]
    starts = begin.elements or [None] * (begin.static_shape or [32])[0]
    masked = (start for at, start in enumerate(starts) if (shrunk & node.attrs["begin_mask"]) >> at & 1)
    return bool(shrunk >> len(starts)) or any(start != 0 for start in masked)


_POOLS = "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax"

for _target in _FAULTS:
    _wrong(_target, "Conv3D", "with SAME padding and a stride that is much longer than its window", _starts_late)

_wrong("onnx", "AdjustSaturation", "for negative colours")
_wrong("onnx", "AsString", "except for integers with no width", _formats_otherwise)
_wrong("onnx", "Atan2", "for scalars", lambda node: node.output.shape == ())
_wrong(
    "onnx",
    "BiasAdd",
    "with channels first, unless the bias is a constant",
    lambda node: node.attrs["data_format"] == "NCHW" and node.inputs[1].constant is None,
)
_wrong("onnx", "Cast Placeholder", "in bfloat16, for which it writes float16", _has_bfloat16)
_wrong(
    "onnx",
    "Conv2DBackpropInput Conv3DBackpropInputV2",
    "if the result's height and width are fixed and the input's are open",
    lambda node: node.attrs["padding"] == "SAME" and node.inputs[0].fact.ints and _has_open_image(node),
)
_wrong("onnx", "DynamicStitch ParallelDynamicStitch", "if an index is repeated or left out", _may_repeat_or_skip)
_wrong("onnx", "Einsum", "if its result has a label twice", _repeats_a_label)
_wrong("onnx", "Einsum", "with more than 26 labels", lambda node: sum(map(str.isalpha, {*node.attrs["equation"]})) > 26)
_wrong("onnx", "RightShift", "for negative int8", lambda node: node.attrs["T"] is DType.int8)
_wrong("onnx", "FloorDiv FloorMod", "for negative integers", _divides_negatives)
_wrong("onnx", "GatherV2", "with batch axes, if it counts from the end", _counts_from_the_end)
_wrong("onnx", "MatrixDiag MatrixDiagV2 MatrixDiagV3", "for axes of size 1")
_wrong("onnx", _POOLS, "across channels", _pools_channels)
_wrong(
    "onnx",
    _POOLS,
    "with SAME padding and a stride that is much longer than its window",
    lambda node: node.attrs["padding"] == "SAME" and any(stride > size + 1 for size, stride in _window(node)),
)
_wrong("onnx", _POOLS, "for integers above 2**24", lambda node: node.attrs["T"] in (DType.int32, DType.int64))
_wrong(
    "onnx",
    "MirrorPad Pad PadV2",
    "for unsigned integers above 2**24",
    lambda node: node.attrs["T"] in (DType.uint32, DType.uint64),
)
_wrong("onnx", "NonMaxSuppressionV5", "with soft suppression", lambda node: node.inputs[5].number != 0)
_wrong("onnx", "OneHot", "for negative indices", lambda node: _may_be_negative(node.inputs[0]))
_wrong("onnx", "RaggedRange", "for an empty range")
_wrong("onnx", "ResizeArea ResizeBicubic", "unless the image's height and width are fixed")
_wrong(
    "onnx",
    "TensorListSetItem TensorArrayWriteV3",
    "unless a loop fills its list in order and to the end",
    lambda node: node.attrs.get("_may_be_out_of_order"),
)
_wrong("onnx", "ScatterNd", "if an index is repeated")
_wrong("onnx", "SegmentMax SegmentMin SegmentMean SparseSegmentMean SparseSegmentSqrtN", "for an empty segment")
_wrong(
    "onnx",
    "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
    "for a negative id or an empty segment",
    lambda node: not node.attrs.get("_has_sound_segments"),
)
_wrong("onnx", "TruncateDiv", "for floats", lambda node: node.attrs["T"].is_float)

_wrong("tflite", "NonMaxSuppressionV5", "with soft suppression", lambda node: node.inputs[5].number != 0)
_wrong(
    "tflite",
    "NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5",
    "for a box with no area",
    lambda node: not node.attrs.get("_has_sound_boxes"),
)
_ROUNDS = "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4"
_wrong("tflite", _ROUNDS, "unless it is given a symmetric range", _has_lopsided_range)
_wrong("tflite", _ROUNDS, "with other than 8 bits", lambda node: node.attrs["num_bits"] != 8)
_wrong("tflite", "StridedSlice", "with a mask that TensorFlow ignores", _has_ignored_mask)
_wrong("tflite", "Mean", "for 8-bit integers", lambda node: node.attrs["T"].name in ("uint8", "int8"))
_wrong(
    "tflite",
    "RFFT RFFT2D",
    "for a length of 1",
    lambda node: (lengths := node.inputs[1].constant) is not None and lengths.ravel()[-1:].tolist() == [1],
)
_wrong("tflite", "TensorScatterUpdate", "if an index is repeated")
_wrong(
    "tflite",
    "SelectV2 DivNoNan MulNoNan Xdivy Xlogy Xlog1py",
    "for one element, unless its rank is known",
    lambda node: node.output.shape is None and node.function is None,
)

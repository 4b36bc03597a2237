"""Nodes that scale or shift a tensor by constants, each read as `x * scale + shift`."""

from typing import NamedTuple

import numpy as np

from optihost import Array, DType, Node, Trait, Value, ops_with

SCALES = ("Mul", "RealDiv", "Div")
BIAS_ADDS = ("BiasAdd", "BiasAddV1")
SHIFTS = ("Add", "AddV2", "Sub")
BATCH_NORMS = ops_with(Trait.BATCH_NORM)
STEP_OPS = frozenset((*SCALES, *BIAS_ADDS, *SHIFTS, *BATCH_NORMS))

_MAX_ELEMENTS = 1 << 20


class Step(NamedTuple):
    node: Node
    source: Value
    constants: tuple[Value, ...] = ()
    """A step without any does no arithmetic that could be folded: it is a reshape or a Relu on the way."""
    shape: tuple[int, ...] = ()
    """The shape that the constants broadcast as. `scale` and `shift` have a 1 in it wherever they are uniform."""
    scale: Array | None = None
    shift: Array | None = None
    axis: int | None = None
    """For an op that does not broadcast: the axis, counted from the end, that must be as long as the constants."""

    def after(self, scale: Array | None, shift: Array | None) -> tuple[Array | None, Array | None]:
        """The one scale and the one shift that an earlier pair and this step come to."""
        if self.scale is not None:
            scale = self.scale if scale is None else np.asarray(scale * self.scale)
            shift = None if shift is None else np.asarray(shift * self.scale)
        if self.shift is not None:
            shift = self.shift if shift is None else np.asarray(shift + self.shift)
        return scale, shift


def read_step(node: Node, rank: int | None) -> Step | None:
    """What a node does to its one variable input, of this rank, in float64."""
    op = node.op
    if op not in STEP_OPS or not node.is_pure or not node.output.dtype.is_float:
        return None
    inputs = node.inputs
    if len(inputs) != 2:
        return _batch_norm(node, inputs, rank) if op in BATCH_NORMS and len(inputs) == 5 else None
    is_swapped = (array := inputs[1].constant) is None
    source, constant = inputs[::-1] if is_swapped else inputs
    array = constant.constant if is_swapped else array
    if array is None or (values := _widened(array)) is None:
        return None
    if op in BIAS_ADDS:
        is_channels_first = node.attrs.get("data_format") == "NCHW"
        if is_swapped or array.ndim != 1 or rank is None or rank < 2 + is_channels_first:
            return None
        tail = (1,) * (rank - 2) * is_channels_first
        return Step(node, source, (constant,), array.shape + tail, None, values.reshape(-1, *tail), -1 - len(tail))
    scale, shift = (values, None) if op == "Mul" else (None, values)
    if op == "Sub":
        scale, shift = (np.array(-1.0), values) if is_swapped else (None, np.asarray(-values))
    elif op != "Mul" and op in SCALES:
        if is_swapped or (np.abs(values) < np.finfo(np.float64).tiny).any():
            return None
        scale, shift = np.asarray(1 / values), None
    return Step(node, source, (constant,), array.shape, scale, shift)


def _batch_norm(node: Node, inputs: list[Value], rank: int | None) -> Step | None:
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta`."""
    attrs, layout = node.attrs, node.attrs.get("data_format", "NHWC")
    if attrs.get("is_training") or len(layout) != rank or "C" not in layout:
        return None
    if (node.use_count > 1 or not node.output.users) and any(v.is_fetched or v.users for v in node.outputs[1:]):
        return None
    arrays = [array for value in inputs[1:] if (array := value.constant) is not None]
    vectors = [vector for array in arrays if (vector := _widened(array)) is not None]
    if len(vectors) != 4 or any(array.shape != (arrays[0].size,) for array in arrays):
        return None
    if node.op == "BatchNormWithGlobalNormalization":
        mean, variance, beta, gamma = vectors
        gamma, epsilon = gamma if attrs["scale_after_normalization"] else np.ones(1), attrs["variance_epsilon"]
    else:
        (gamma, beta, mean, variance), epsilon = vectors, attrs["epsilon"]
    if not (variance + epsilon >= np.finfo(np.float32).tiny).all():
        return None
    scale, tail = gamma / np.sqrt(variance + epsilon), (1,) * (len(layout) - 1 - layout.index("C"))
    scale, shift = scale.reshape(-1, *tail), (beta - mean * scale).reshape(-1, *tail)
    return Step(node, inputs[0], tuple(inputs[1:]), arrays[0].shape + tail, scale, shift, -1 - len(tail))


def compact(array: Array) -> Array:
    """One element along each axis that only repeats it, so that a uniform constant is never spread out."""
    return array if all(array.strides) else array[tuple(slice(None) if step else slice(1) for step in array.strides)]


def _widened(array: Array) -> Array | None:
    values = compact(array)
    return narrowed(values, DType.float64) if 0 < values.size <= _MAX_ELEMENTS else None


def narrowed(values: Array, dtype: DType) -> Array | None:
    """The values in a type, if they stay finite. A half type has no digits to spare, so there they must stay exact."""
    result = values.astype(dtype.numpy)
    is_kept = result.astype(values.dtype) == values if result.itemsize == 2 else np.isfinite(result)
    return result if np.count_nonzero(is_kept) == result.size else None  # for a vector, much faster than `all`

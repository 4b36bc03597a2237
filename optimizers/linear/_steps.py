"""Nodes that scale or shift a tensor by constants, each read as `x * scale + shift`."""

from typing import NamedTuple

import numpy as np

from optihost import Array, Graph, Node, Value
from optihost.kernels import FIRST_INPUT, INPUTS, NONE, SOURCE, TENSOR

SCALES = ("Mul", "RealDiv", "Div")
BIAS_ADDS = ("BiasAdd", "BiasAddV1")
SHIFTS = ("Add", "AddV2", "Sub")
BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "BatchNormWithGlobalNormalization")
STEP_OPS = (*SCALES, *BIAS_ADDS, *SHIFTS, *BATCH_NORMS)

_MAX_ELEMENTS = 1 << 20


class Step(NamedTuple):
    node: Node
    source: Value
    constants: list[Value]
    shape: tuple[int, ...]
    """The shape that the constants broadcast as. `scale` and `shift` have a 1 in it wherever they are uniform."""
    scale: Array | None
    shift: Array | None
    axis: int | None = None
    """For an op that does not broadcast: the axis, counted from the end, that must be as long as the constants."""


def read_step(node: Node, rank: int | None) -> Step | None:
    """What a node does to its one variable input, of this rank, in float64."""
    op = node.op
    if op not in STEP_OPS or node.is_opaque or not node.is_pure or not node.output.dtype.is_float:
        return None
    inputs = node.inputs
    if op in BATCH_NORMS:
        return _batch_norm(node, inputs, rank) if len(inputs) == 5 else None
    if len(inputs) != 2:
        return None
    is_swapped = inputs[1].tensor is None
    source, constant = inputs[::-1] if is_swapped else inputs
    array = constant.constant
    if array is None or (values := _widened(array)) is None:
        return None
    if op in BIAS_ADDS:
        is_channels_first = node.attrs.get("data_format") == "NCHW"
        axis = rank and 1 - rank if is_channels_first else -1
        if is_swapped or array.ndim != 1 or not axis or (rank or 0) < (3 if is_channels_first else 2):
            return None
        tail = (1,) * (-1 - axis)
        return Step(node, source, [constant], array.shape + tail, None, values.reshape(-1, *tail), axis)
    scale, shift = None, None
    if op == "Mul":
        scale = values
    elif op in SCALES:
        if is_swapped or (np.abs(values) < np.finfo(np.float64).tiny).any():
            return None
        scale = np.asarray(1 / values)
    elif op == "Sub":
        scale, shift = (np.array(-1.0), values) if is_swapped else (None, np.asarray(-values))
    else:
        shift = values
    return Step(node, source, [constant], array.shape, scale, shift)


def _batch_norm(node: Node, inputs: list[Value], rank: int | None) -> Step | None:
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
    scale = gamma / np.sqrt(variance + epsilon)
    axis = layout.index("C") - len(layout)
    tail = (1,) * (-1 - axis)
    shift = (beta - mean * scale).reshape(-1, *tail)
    return Step(node, inputs[0], inputs[1:], arrays[0].shape + tail, scale.reshape(-1, *tail), shift, axis)


def compact(array: Array) -> Array:
    """One element along each axis that only repeats it, so that a uniform constant is never spread out."""
    return array if all(array.strides) else array[tuple(slice(None) if step else slice(1) for step in array.strides)]


def _widened(array: Array) -> Array | None:
    values = compact(array)
    if not 0 < values.size <= _MAX_ELEMENTS:
        return None
    values = values.astype(np.float64)
    return values if _is_finite(values) else None


def combine(steps: list[Step]) -> tuple[Array | None, Array | None]:
    """The one scale and the one shift that the steps come to."""
    scale, shift = None, None
    for step in steps:
        if step.scale is not None:
            scale = step.scale if scale is None else np.asarray(scale * step.scale)
            shift = None if shift is None else np.asarray(shift * step.scale)
        if step.shift is not None:
            shift = step.shift if shift is None else np.asarray(shift + step.shift)
    return scale, shift


def narrowed(values: Array, dtype: np.dtype[np.generic]) -> Array | None:
    """The values in a tensor's own type, if they stay finite."""
    result = values.astype(dtype)
    return result if _is_finite(result) else None


def _is_finite(array: Array) -> bool:
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)  # several times as fast as `all` for a vector


def stored_bytes(value: Value) -> int:
    tensor = value.tensor
    return 0 if tensor is None else tensor.stored_bytes


def sole_user(node: Node) -> Node | None:
    """The one node that reads this one, provided that nobody else can see its value."""
    return node.users[0] if node.use_count == 1 and not node.is_preserved else None


def with_constant_operand(graph: Graph, *ops: str) -> tuple[Array, Array]:
    """The rows of these ops that have one Const among their first two inputs, and the rows that give the other."""
    rows = graph.rows(*ops)
    nodes, edges = graph.tables.nodes, graph.tables.edges
    rows = rows[nodes[rows, INPUTS] >= 2]
    first, second = (edges[nodes[rows, FIRST_INPUT] + index, SOURCE] for index in (0, 1))
    is_first, is_second = nodes[first, TENSOR] != NONE, nodes[second, TENSOR] != NONE
    keep = is_first != is_second
    return rows[keep], np.where(is_first, second, first)[keep]

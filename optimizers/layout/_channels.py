"""Computes one node with its channels at the other end, and transposes its result back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optihost import Builder, DType, Node, Trait, Value, op_info, shapes

from ._permutations import (
    Permutation,
    compose,
    ignores_axis_order,
    invert,
    is_identity,
    operands,
    other_inputs,
    plain_permutation,
    untransposed,
)

FORMATS = {(True, 4): "NHWC", (True, 5): "NDHWC", (False, 4): "NCHW", (False, 5): "NCDHW"}


def way_back(rank: int, to_last: bool) -> Permutation:
    """The transpose that leads from the new layout back to the old one."""
    return (0, rank - 1, *range(1, rank - 1)) if to_last else (0, *range(2, rank), 1)


def _reordered(build: Builder, vector: Value, perm: Permutation) -> Value:
    """A vector with an element for each axis, for the new layout."""
    order, array = list(invert(perm)), vector.constant
    return build.GatherV2(vector, order, 0) if array is None else build.constant(array[order])


def _sums_in_half(node: Node) -> bool:
    """Whether a CPU may add its terms in a half type. In float16, such a sum of ones stops at 2048."""
    return node.has(Trait.REDUCTION | Trait.POOL | Trait.CONVOLUTION) and (
        node.outputs[0].dtype in op_info(node.op).imprecise_types and node.op != "MaxPoolV2"
    )


def converted(build: Builder, node: Node, to_last: bool, on_cpu: bool) -> list[Value] | None:
    """The outputs of an op with a `data_format`, computed in the other layout."""
    old, inputs = node.attrs["data_format"], node.inputs
    data = 2 if node.has(Trait.TRANSPOSED_CONVOLUTION) else 0
    rank = inputs[data].fact.rank if node.op == "BiasAdd" else inputs[data].fact.rank or len(old)
    if rank not in (4, 5) or old not in (FORMATS[not to_last, 4], FORMATS[not to_last, 5]):
        return None
    perm = way_back(rank, to_last)
    attrs: dict[str, Any] = {"data_format": FORMATS[to_last, len(old)]}
    for name in ("strides", "ksize", "dilations", "explicit_paddings"):
        if len(set(sizes := node.attrs.get(name, ()))) > 1:
            if len(sizes) != rank * (2 if name == "explicit_paddings" else 1):
                return None
            attrs[name] = np.reshape(sizes, (rank, -1))[list(invert(perm))].ravel().tolist()
    if not to_last and (node.op == "MaxPoolV2" or node.attrs.get("ksize", (1,))[-1] != 1):
        return None  # it may pool across channels, which it can do only when they come last
    for index in (0,) if data else (1, 2) if node.op == "MaxPoolV2" else ():
        if inputs[index].shape == (rank,):
            inputs[index] = _reordered(build, inputs[index], perm)
        elif inputs[index].shape != (2,):  # a height and a width alone are the same in either layout
            return None
    inputs[data] = untransposed(build, inputs[data], perm)
    if to_last and on_cpu and _sums_in_half(node):
        wide = build.copy(node, [build.Cast(x, DstT=DType.float32) for x in inputs], **attrs, T=DType.float32)
        return [build.Transpose(build.Cast(wide.output, DstT=node.output.dtype), list(perm))]
    result, *others = build.copy(node, inputs, **attrs).outputs
    return [build.Transpose(result, list(perm)), *others]


def _broadcast_operand(build: Builder, value: Value, perm: Permutation) -> Value:
    """The same as `untransposed` for an operand that may have fewer axes. A vector for the channels needs no transpose."""
    if value.constant is not None or value.shape == () or plain_permutation(value.node, len(perm)):
        return untransposed(build, value, perm)
    shape = (1,) * (len(perm) - len(value.shape or ())) + (value.shape or ())
    if sum(size != 1 for size in shape) <= 1:
        return build.Reshape(value, [shape[axis] if isinstance(shape[axis], int) else -1 for axis in invert(perm)])
    for _ in range(len(perm) - len(value.shape or ())):
        value = build.ExpandDims(value, 0)
    return untransposed(build, value, perm)


def _without_axes(build: Builder, value: Value, perm: Permutation, dropped: Sequence[int | None]) -> Value:
    """A result in the old layout, given one in the new layout that has lost these axes of the old."""
    left = [source for axis, source in enumerate(perm) if axis not in dropped]
    order = tuple(sorted(left).index(source) for source in left)
    return value if is_identity(order) else build.Transpose(value, list(order))


def _sliced(build: Builder, node: Node, x: Value, perm: Permutation) -> Value | None:
    rank, vectors = len(perm), node.inputs[1:]
    if node.attrs.get("ellipsis_mask") or node.attrs.get("new_axis_mask") or node.attrs.get("shrink_axis_mask"):
        return None
    if any(vector.shape != (rank,) for vector in vectors):
        return None
    masks: dict[str, Any] = {
        name: sum(1 << perm[axis] for axis in range(rank) if node.attrs[name] >> axis & 1)
        for name in ("begin_mask", "end_mask")
        if name in node.attrs
    }
    moved = build.copy(node, [x, *(_reordered(build, vector, perm) for vector in vectors)], **masks)
    return build.Transpose(moved.output, list(perm))


def followed(build: Builder, node: Node, perm: Permutation) -> Value | list[Value] | None:
    """The outputs of a node that reads a transpose by `perm`, computed from what comes before that transpose."""
    rank, inputs = len(perm), node.inputs
    if ignores_axis_order(node, rank):
        if any(value.shape is None for value in operands(node)):
            return None
        moved = {value: _broadcast_operand(build, value, perm) for value in dict.fromkeys(operands(node))}
        return build.Transpose(
            build.copy(node, [*map(moved.get, operands(node)), *other_inputs(node, perm)]).output, list(perm)
        )
    data = inputs[node.op == "Split"]
    if plain_permutation(data.node, rank) != perm:
        return None
    x = data.node.inputs[0]
    if (after := plain_permutation(node, rank)) is not None:
        order = compose(perm, after)
        return x if is_identity(order) and x.fact.rank == rank else build.Transpose(x, list(order))
    if node.has(Trait.IDENTITY) or node.op in ("ZerosLike", "OnesLike"):
        return build.Transpose(build.copy(node, [x]).output, list(perm))
    if node.op == "Shape":
        return build.GatherV2(build.copy(node, [x]).output, list(perm), 0)
    if node.has(Trait.SLICE):
        return _sliced(build, node, x, perm)
    if node.has(Trait.SPLIT):
        if (axis := shapes.axis(inputs[0 if node.op == "Split" else 2], rank)) is None:
            return None
        split = build.copy(node, [perm[axis], x] if node.op == "Split" else [x, inputs[1], perm[axis]])
        return [build.Transpose(piece, list(perm)) for piece in split.outputs]
    given = (
        inputs[1].fact.ints
        if node.has(Trait.REDUCTION)
        else node.attrs["squeeze_dims"]
        if node.op == "Squeeze"
        else None
    )
    axes = [shapes.axis(axis, rank) for axis in given or ()]
    if not axes or None in axes or _sums_in_half(node):
        return None
    new = [perm[axis] for axis in axes if axis is not None]
    result = build.copy(node, [x], squeeze_dims=new) if node.op == "Squeeze" else build.copy(node, [x, new])
    return _without_axes(build, result.output, perm, () if node.attrs.get("keep_dims") else axes)

"""Move convolutions, pools, batch norms and biases between channels first and channels last, in 2-D and 3-D.

TensorFlow has no CPU kernel for most of them with channels first, so this lets a model that was trained that way run at all.
The elementwise ops, pads, concats, splits, slices and reductions between them move too, which leaves transposes only
at the model's ends and before an op that depends on the order of elements, such as a Reshape. Inputs and outputs keep
their layout.

Before:
    x = Placeholder(dtype=float32, shape=<?, 3, 8, 8>)
    pool = MaxPool(x, ksize=[1, 1, 2, 2], strides=[1, 1, 2, 2], padding="VALID", data_format="NCHW")
    gate = Sigmoid(pool)
    y = Mul(pool, gate)
After:
    x = Placeholder(dtype=float32, shape=<?, 3, 8, 8>)
    last = Transpose(x, [0, 2, 3, 1])
    pool = MaxPool(last, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID", data_format="NHWC")
    gate = Sigmoid(pool)
    product = Mul(pool, gate)
    y = Transpose(product, [0, 3, 1, 2])
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from optihost import Builder, Graph, Item, Node, Trait, Value, ops_with, shapes

from ..schedule import scheduled
from ._permutations import (
    Permutation,
    compose,
    invert,
    is_identity,
    is_movable,
    operands,
    permutation,
    plain_permutation,
    settings,
    untransposed,
)

_UPSAMPLERS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
"""These take the shape of their result first, and their data third."""
_FORMATS = {(True, 4): "NHWC", (True, 5): "NDHWC", (False, 4): "NCHW", (False, 5): "NCDHW"}


@dataclass(frozen=True)
class Options:
    to: Literal["channels_last", "channels_first"] | None = None
    """The layout for all such ops. By default those on a CPU get their channels last, and the others stay."""


optihost_describe = scheduled(__name__, targets=("tensorflow",), options=Options)


def _order(rank: int, to_last: bool) -> Permutation:
    """The transpose that leads from the new layout back to the old one."""
    return (0, rank - 1, *range(1, rank - 1)) if to_last else (0, *range(2, rank), 1)


def _reordered(build: Builder, vector: Value, perm: Permutation) -> Value:
    """A vector with an element for each axis, for the new layout."""
    order, array = list(invert(perm)), vector.constant
    return build.GatherV2(vector, order, 0) if array is None else build.constant(array[order])


def _converted(build: Builder, node: Node, to_last: bool) -> list[Value] | None:
    """The outputs of an op with a `data_format`, computed in the other layout."""
    old, inputs = node.attrs["data_format"], node.inputs
    data = 2 if node.op in _UPSAMPLERS else 0
    rank = inputs[data].fact.rank if node.op == "BiasAdd" else inputs[data].fact.rank or len(old)
    if rank not in (4, 5) or old not in (_FORMATS[not to_last, 4], _FORMATS[not to_last, 5]):
        return None
    perm = _order(rank, to_last)
    attrs: dict[str, Any] = {"data_format": _FORMATS[to_last, len(old)]}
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


def _followed(build: Builder, node: Node, perm: Permutation) -> Value | list[Value] | None:
    """The outputs of a node that reads a transpose by `perm`, computed from what comes before that transpose."""
    rank, inputs = len(perm), node.inputs
    if is_movable(node, rank):
        if any(value.shape is None for value in operands(node)):
            return None
        moved = {value: _broadcast_operand(build, value, perm) for value in dict.fromkeys(operands(node))}
        return build.Transpose(
            build.copy(node, [*map(moved.get, operands(node)), *settings(node, perm)]).output, list(perm)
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
    if node.op in ("Slice", "StridedSlice"):
        return _sliced(build, node, x, perm)
    if node.op in ("Split", "SplitV"):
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
    if not axes or None in axes:
        return None
    new = [perm[axis] for axis in axes if axis is not None]
    result = build.copy(node, [x], squeeze_dims=new) if node.op == "Squeeze" else build.copy(node, [x, new])
    return _without_axes(build, result.output, perm, () if node.attrs.get("keep_dims") else axes)


def _awaited_transpose(node: Node, to_last: bool) -> Permutation | None:
    """The permutation of an input that comes straight from the new layout, if there is one."""
    orders = (permutation(value.node) for value in node.inputs if value.node.op == "Transpose")
    return next(
        (order for order in orders if order and len(order) in (4, 5) and order == _order(len(order), to_last)), None
    )


def _needs_channels_last(node: Node, item: Item) -> bool:
    """tf-keras writes a layer norm as a batch norm of a reshaped tensor. That runs on a CPU as it is."""
    is_layer_norm = node.has(Trait.BATCH_NORM) and node.attrs["is_training"] and node.inputs[0].node.op == "Reshape"
    return item.device_type_of(node) == "CPU" and not is_layer_norm


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    to_last = options.to != "channels_first"
    ops = {*ops_with(Trait.CONVOLUTION | Trait.POOL | Trait.BATCH_NORM), *_UPSAMPLERS, "DepthToSpace", "SpaceToDepth"}
    old = (_FORMATS[not to_last, 4], _FORMATS[not to_last, 5])
    # A bias runs anywhere in either layout, so by default it moves only with the op before it.
    layers = {
        node
        for node in graph.nodes(*ops, *["BiasAdd"] * (options.to is not None))
        if node.attrs.get("data_format") in old and (options.to or _needs_channels_last(node, item))
    }
    for node in sorted(graph.downstream(layers), key=lambda node: node.position):
        if not (node.is_alive and node.is_pure):
            continue
        build, perm = graph.builder(node), _awaited_transpose(node, to_last)
        if node in layers or (perm and node.op == "BiasAdd"):
            if outputs := _converted(build, node, to_last):
                graph.replace(node, outputs, rule="convert_layer")
        elif perm and (result := _followed(build, node, perm)):
            graph.replace(node, result, rule="follow_layout")
        build.discard()
    if stuck := [node.name for node in layers if node.is_alive and node.attrs.get("data_format") in old]:
        item.warn(
            f"convert_layout could not convert {min(stuck)!r}: it is fed or preserved, or reads a v1 variable directly"
        )

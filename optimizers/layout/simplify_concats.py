"""Flatten concats, drop their empty parts, join their constants, and remove those that put a split back together.

Before:
    x = Placeholder(dtype=float32, shape=<4, 2>)
    z = Placeholder(dtype=float32, shape=<4, 2>)
    halves = Split(1, x, num_split=2)
    inner = ConcatV2(halves:1, z, 1)
    y = ConcatV2(halves, inner, 1)
After:
    x = Placeholder(dtype=float32, shape=<4, 2>)
    z = Placeholder(dtype=float32, shape=<4, 2>)
    y = ConcatV2(x, z, 1)
"""

import itertools

import numpy as np

from optihost import Builder, Item, Node, Preference, Value
from optihost.patterns import op, rest, rule, rules, var

from ..algebra._elementwise import EXACT_UNARY, LINEAR
from ..algebra._operands import SMALL, axis_of, is_plain, is_private, is_replaceable, needs_gradient
from ..schedule import scheduled
from ._joins import CONCATS, SPLITS, joined, lines_up, split_up

_MAX_PARTS = 1024


optihost_describe = scheduled(__name__)


def _flattened(parts: list[Value], axis: int) -> list[Value]:
    flat = []
    for part in parts:
        node = part.node
        inner = joined(node) if is_plain(node, *CONCATS) and node.use_count == 1 else None
        fits = inner is not None and inner[1] == axis and len(inner[0]) + len(parts) <= _MAX_PARTS
        flat += inner[0] if inner and fits else [part]
    return flat


def _without_splits(parts: list[Value], axis: int) -> list[Value]:
    """Each run of all the pieces of a split, in order, is what was split."""
    result, index = [], 0
    while index < len(parts):
        node = parts[index].node
        split = split_up(node) if parts[index].port == 0 and is_plain(node, *SPLITS) else None
        if split is not None and split[1] == axis and parts[index : index + len(node.outputs)] == node.outputs:
            result.append(split[0])
            index += len(node.outputs)
        else:
            result.append(parts[index])
            index += 1
    return result


def _without_empty(parts: list[Value], axis: int, item: Item) -> list[Value]:
    """Even an empty part must agree with the others in its other sizes, or TensorFlow raises."""
    shapes = [part.shape for part in parts]
    is_empty = [shape is not None and shape[axis : axis + 1] == (0,) for shape in shapes]
    model = is_empty.index(False) if False in is_empty else 0
    return [
        part
        for index, part in enumerate(parts)
        if index == model
        or not (is_empty[index] and lines_up([part, parts[model]], axis))
        or (needs_gradient(item, part) and part.tensor is None)
    ]


def _with_constants_joined(build: Builder, parts: list[Value], axis: int) -> list[Value]:
    def is_stored(part: Value) -> bool:
        """A large constant that is stored as one value would have to be written out."""
        tensor, array = part.tensor, part.constant if is_replaceable(part) else None
        if tensor is None or array is None:
            return False
        return array.size <= SMALL or tensor.stored_bytes >= array.nbytes

    result = []
    for are_constants, group in itertools.groupby(parts, is_stored):
        run = list(group)
        if are_constants and len(run) > 1 and any(part.node.use_count == 1 for part in run) and lines_up(run, axis):
            arrays = [array for part in run if (array := part.constant) is not None]
            run = [build.constant(np.concatenate(arrays, axis), run[0].dtype)]
        result += run
    return result


@rule(op(*CONCATS)(...))
def simplify_parts(build: Builder, root: Node, item: Item) -> Value | None:
    if (found := joined(root)) is None:
        return None
    old, axis = found
    parts = _without_empty(_without_splits(_flattened(old, axis), axis), axis, item)
    parts = _with_constants_joined(build, parts, axis)
    if len(parts) == 1:
        return parts[0]
    return None if parts == old else build.ConcatV2(parts, root.inputs[0 if root.op == "Concat" else -1])


@rule(op.ConcatV2(op.ExpandDims(...).shared(), ...))
def concat_of_expanded(build: Builder, root: Node) -> Value | None:
    if (found := joined(root)) is None:
        return None
    parts, axis = found
    rank = root.output.fact.rank
    if not all(is_plain(part.node, "ExpandDims") and axis_of(part.node.inputs[1], rank) == axis for part in parts):
        return None
    return build.Pack([part.node.inputs[0] for part in parts], axis=axis)


@rule(op.Pack(op.Unpack(var.x).shared().named("unpack"), ...))
def pack_of_unpack(root: Node, unpack: Node, x: Value) -> Value | None:
    shape, axis = x.shape, axis_of(unpack.attrs["axis"], x.fact.rank)
    if shape is None or axis is None or axis != axis_of(root.attrs["axis"], len(shape)):
        return None
    return x if root.inputs == unpack.outputs and shape[axis] == len(root.inputs) else None


_unary = op(*sorted(EXACT_UNARY - {"Cast"}))(var._).named("first")


@rule(op.ConcatV2(_unary, rest.others, var.axis) | op.Pack(_unary, rest.others))
def common_unary(
    build: Builder, root: Node, item: Item, first: Node, others: list[Value], axis: Value | None
) -> Node | None:
    """One op after the join replaces one before it for each part. For a runtime, it stays with a layer that can fuse it."""
    nodes = [first, *(part.node for part in others)]
    if not others or not all(is_plain(node, first.op) and is_private(node) for node in nodes):
        return None
    parts = [node.inputs[0] for node in nodes]
    if any(node.attrs != first.attrs or node.device != root.device for node in nodes) or len(set(nodes)) == 1:
        return None
    may_fuse = item.profile.wants(Preference.FUSIBLE_LAYERS) and any(
        part.node.op in (*LINEAR, "Add", "AddV2") for part in parts
    )
    if parts[0].dtype is not first.output.dtype or may_fuse:
        return None
    return build.copy(first, [build.copy(root, parts if axis is None else [*parts, axis]).output])


optihost_optimize = rules(simplify_parts, concat_of_expanded, pack_of_unpack, common_unary)

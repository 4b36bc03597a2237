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

from optihost import Builder, Item, Node, Preference, Trait, Value, ops_with, shapes
from optihost.patterns import op, rest, rule, rules, var

from ..reading.operands import SMALL, is_replaceable, sole_user
from ._joins import carries_gradient, joined, lines_up, split_up


def _inner_parts(part: Value, axis: int) -> list[Value] | None:
    """The parts of a part that is itself a concat along this axis, and that nothing else uses."""
    node = part.node
    inner = joined(node) if node.has(Trait.CONCAT) and node.is_pure and node.use_count == 1 else None
    return inner[0] if inner and inner[1] == axis else None


def _flattened(parts: list[Value], axis: int) -> list[Value]:
    flat, pending = [], parts[::-1]
    while pending:
        inner = _inner_parts(part := pending.pop(), axis)
        pending += reversed(inner or ())
        flat += [] if inner else [part]
    return flat


def _is_flattened_later(concat: Node, axis: int) -> bool:
    """Flattening each link of a chain in turn would copy the parts again and again, so only the last one does."""
    user = sole_user(concat)
    if user is None or not user.has(Trait.CONCAT) or not user.is_pure or not user.use_count:
        return False
    return user.attrs["N"] <= SMALL * concat.attrs["N"] and (found := joined(user)) is not None and found[1] == axis


def _without_splits(parts: list[Value], axis: int) -> list[Value]:
    """Each run of all the pieces of a split, in order, is what was split."""
    result, index = [], 0
    while index < len(parts):
        node = parts[index].node
        split = split_up(node) if parts[index].port == 0 and node.has(Trait.SPLIT) and node.is_pure else None
        if split is not None and split[1] == axis and parts[index : index + len(node.outputs)] == node.outputs:
            result.append(split[0])
            index += len(node.outputs)
        else:
            result.append(parts[index])
            index += 1
    return result


def _without_empty(parts: list[Value], axis: int, item: Item) -> list[Value]:
    """Even an empty part must agree with the others in its other sizes, or TensorFlow raises."""
    is_empty = [(part.shape or ())[axis : axis + 1] == (0,) for part in parts]
    model = is_empty.index(False) if False in is_empty else 0
    return [
        part
        for index, part in enumerate(parts)
        if index == model
        or not (is_empty[index] and lines_up([part, parts[model]], axis))
        or (carries_gradient(item, part) and part.tensor is None)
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


def _may_go(part: Value) -> bool:
    node = part.node
    is_undone = node.has(Trait.SPLIT) or (node.has(Trait.CONCAT) and node.use_count == 1)
    return is_undone or part.tensor is not None or 0 in (part.shape or ())


@rule(op(Trait.CONCAT)(...))
def simplify_parts(build: Builder, root: Node, item: Item) -> Value | None:
    given = root.inputs[1:] if root.op == "Concat" else root.inputs[:-1]
    if len(given) > 1 and not any(map(_may_go, given)):
        return None
    if (found := joined(root)) is None or _is_flattened_later(root, found[1]):
        return None
    old, axis = found
    parts = _without_empty(_without_splits(_flattened(old, axis), axis), axis, item)
    parts = _with_constants_joined(build, parts, axis)
    if len(parts) == 1:
        return parts[0]
    return None if parts == old else build.ConcatV2(parts, root.inputs[0 if root.op == "Concat" else -1])


@rule(op.ConcatV2(op.ExpandDims(...).shared(), ...))
def concat_of_expanded(build: Builder, root: Node) -> Value | None:
    parts, axis = joined(root) or ([], 0)
    nodes, rank = [part.node for part in parts], root.output.fact.rank
    fit = [node.op == "ExpandDims" and node.is_pure and shapes.axis(node.inputs[1], rank) == axis for node in nodes]
    return build.Pack([node.inputs[0] for node in nodes], axis=axis) if fit and all(fit) else None


@rule(op.Pack(op.Unpack(var.x).shared().named("unpack"), ...))
def pack_of_unpack(root: Node, unpack: Node, x: Value) -> Value | None:
    shape, axis = x.shape, shapes.axis(unpack.attrs["axis"], x.fact.rank)
    if shape is None or axis is None or joined(root) != (unpack.outputs, axis):
        return None
    return x if shape[axis] == root.attrs["N"] else None


_unary = op(*ops_with(Trait.UNARY, Trait.EXACT) - {"Cast"})(var._).named("first")


@rule(op.ConcatV2(_unary, rest.others, var.axis) | op.Pack(_unary, rest.others))
def common_unary(
    build: Builder, root: Node, item: Item, first: Node, others: list[Value], axis: Value | None
) -> Node | None:
    """One op after the join replaces one before it for each part. For a runtime, it stays with a layer that can fuse it."""
    nodes, like = [first, *(part.node for part in others)], (first.op, first.attrs, root.device)
    if len(set(nodes)) == 1 or not all((n.op, n.attrs, n.device) == like and n.is_pure and n.is_private for n in nodes):
        return None
    parts = [node.inputs[0] for node in nodes]
    ends_layer = any(part.node.has(Trait.LINEAR | Trait.BATCH_NORM | Trait.ADD) for part in parts)
    if parts[0].dtype is not first.output.dtype or (ends_layer and item.profile.wants(Preference.FUSIBLE_LAYERS)):
        return None
    return build.copy(first, [build.copy(root, parts if axis is None else [*parts, axis]).output])


optihost_optimize = rules(simplify_parts, concat_of_expanded, pack_of_unpack, common_unary)

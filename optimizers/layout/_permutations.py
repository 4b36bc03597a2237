"""Reads transposes, and computes a node that does not care about the order of axes in another order."""

from typing import TypeAlias

import numpy as np

from optihost import Array, Builder, Node, Trait, Value, op_info, shapes

Permutation: TypeAlias = tuple[int, ...]


def permutation(node: Node) -> Permutation | None:
    """The permutation of a Transpose or a ConjugateTranspose, if it is constant and valid."""
    perm = node.inputs[1].constant if node.has(Trait.TRANSPOSE) and node.is_pure else None
    if perm is None or perm.ndim != 1 or sorted(order := perm.tolist()) != list(range(len(perm))):
        return None
    return tuple(order)


def plain_permutation(node: Node, rank: int) -> Permutation | None:
    perm = permutation(node) if node.op == "Transpose" else None
    return perm if perm is not None and len(perm) == rank else None


def compose(first: Permutation, second: Permutation) -> Permutation:
    return tuple(first[axis] for axis in second)


def is_identity(perm: Permutation) -> bool:
    return perm == tuple(range(len(perm)))


def invert(perm: Permutation) -> Permutation:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def operands(node: Node) -> list[Value]:
    """For a node that ignores the order of axes, the inputs that are laid out like its result."""
    return node.inputs[: 1 if node.has(Trait.PAD) else -1 if node.op == "ConcatV2" else None]


def has_no_layout(value: Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def ignores_axis_order(node: Node, rank: int) -> bool:
    """Whether it is an elementwise op, a pad or a concat of this rank, with a kernel for any order of its axes."""
    if not (node.has(Trait.ELEMENTWISE | Trait.PAD) or node.op == "ConcatV2") or not node.is_pure or not node.use_count:
        return False
    if node.output.fact.rank != rank or not op_info(node.op).runs_on_cpu(rank):
        return False
    if node.has(Trait.PAD):
        return (paddings := node.inputs[1].constant) is not None and paddings.shape == (rank, 2)
    if node.op == "ConcatV2":
        return shapes.axis(node.inputs[-1], rank) is not None and all(part.fact.rank == rank for part in operands(node))
    return bool(node.attrs.get("incompatible_shape_error", True))


def untransposed(build: Builder, value: Value, perm: Permutation) -> Value:
    """What gives `value` when it is transposed by `perm`."""
    rank, order = len(perm), invert(perm)
    if has_no_layout(value):
        return value
    if (array := value.constant) is not None:
        return build.constant(array.reshape((1,) * (rank - array.ndim) + array.shape).transpose(order), value.dtype)
    if (before := plain_permutation(value.node, rank)) is not None:
        value, order = value.node.inputs[0], compose(before, order)
    return value if is_identity(order) and value.fact.rank == rank else build.Transpose(value, list(order))


def other_inputs(node: Node, perm: Permutation) -> list[Value | Array]:
    """The inputs that are no `operands`, such as paddings, for operands that have yet to be transposed by `perm`."""
    others: list[Value | Array] = [*node.inputs[len(operands(node)) :]]
    if others and (setting := node.inputs[-len(others)].constant) is not None:
        others[0] = setting[list(invert(perm))] if node.has(Trait.PAD) else np.array(perm[int(setting)], setting.dtype)
    return others

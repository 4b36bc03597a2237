"""What the arithmetic and data movement rules ask about an operand: its value, its shape, and what it costs to change."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from optihost import Item, Node, Size, Value

Shape: TypeAlias = Sequence[int | Size | None] | None

SMALL = 16
"""The most elements of a constant that a rule may copy while the original stays. Removing one node pays for that."""


def is_real(value: Value) -> bool:
    """Whether it holds floats or integers. Few identities hold for complex numbers, where inf * 1 has a NaN part."""
    return value.dtype.is_float or value.dtype.is_integer


def number(value: Value) -> Any:
    """The real number or bool that every element of a constant is, as a Python object, or None."""
    tensor = value.tensor
    if tensor is None or value.constant is None or (single := tensor.single_value()) is None:
        return None
    if tensor.dtype.is_float:
        return float(single)
    return single.item() if tensor.dtype.is_integer or tensor.dtype.name == "bool" else None


def fits(shape: Shape, into: Shape) -> bool:
    """Whether broadcasting `shape` against `into` is sure to succeed and to give `into`."""
    if shape is None or into is None:
        return shape == ()
    pairs = zip(reversed(shape), reversed(into), strict=False)
    return len(shape) <= len(into) and all(size == 1 or (size is not None and size == other) for size, other in pairs)


def keeps_shape(x: Value, other: Value) -> bool:
    """Whether an elementwise op on `x` and `other` is sure to succeed and to have the shape of `x`."""
    shape = other.shape if other.tensor is None else other.tensor.shape
    return shape == () or x == other or fits(shape, x.shape)


def same_shape(one: Shape, other: Shape) -> bool:
    return one is not None and other is not None and None not in one and tuple(one) == tuple(other)


def axis_of(axis: Any, rank: int | None) -> int | None:
    """An axis, given as a number or a scalar constant, counted from the front. None if it may be out of range."""
    if isinstance(axis, Value):
        axis = axis.constant
    if axis is None or rank is None or np.ndim(axis) or not -rank <= int(axis) < rank:
        return None
    return int(axis) % rank


def is_replaceable(constant: Value) -> bool:
    """Whether a changed copy of a constant leaves the file no larger."""
    return constant.tensor is not None and (constant.node.use_count == 1 or constant.tensor.size <= SMALL)


def is_plain(node: Node, *ops: str) -> bool:
    """Whether it has one of these ops and its value follows from its inputs, as a pattern asks of an inner node."""
    return node.op in ops and not node.is_opaque and node.is_pure


def is_private(node: Node) -> bool:
    """Whether it goes away with its one user."""
    return node.use_count == 1 or (not node.is_preserved and len(node.users) == 1)


def needs_gradient(item: Item, value: Value) -> bool:
    """Whether a gradient may flow through it. A path that is cut then turns a gradient of zeros into none at all."""
    return item.trainable and not value.dtype.is_integer and value.dtype.name not in ("bool", "string")

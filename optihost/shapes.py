"""What a rule asks about shapes. Each answer holds in every run, so "no" may also mean that too little is known."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from optihost.ir.graph.handles import Value
from optihost.ops.facts import Size

__all__ = ["axis", "fits", "same"]

Shaped: TypeAlias = Value | Sequence[int | Size | None] | None
"""A value, or a shape. None is a shape of unknown rank."""


def _shape(shaped: Shaped) -> Sequence[int | Size | None] | None:
    if not isinstance(shaped, Value):
        return shaped
    tensor = shaped.tensor  # a constant's shape needs no inference
    return shaped.shape if tensor is None else tensor.shape


def fits(small: Shaped, into: Shaped) -> bool:
    """Whether broadcasting `small` against `into` is sure to succeed, and to give the shape of `into`."""
    if (isinstance(small, Value) and small == into) or (sizes := _shape(small)) == ():
        return True
    if sizes is None or (others := _shape(into)) is None or len(sizes) > len(others):
        return False
    pairs = zip(reversed(sizes), reversed(others), strict=False)
    return all(size == 1 or (size is not None and size == other) for size, other in pairs)


def same(one: Shaped, other: Shaped) -> bool:
    """Whether two shapes are sure to be equal."""
    if isinstance(one, Value) and one == other:
        return True
    sizes, others = _shape(one), _shape(other)
    return sizes is not None and others is not None and None not in sizes and tuple(sizes) == tuple(others)


def axis(given: Any, rank: int | None) -> int | None:
    """An axis, given as a number or a scalar constant, counted from the front. None if it may be out of range."""
    if isinstance(given, Value):
        given = given.constant
    if given is None or rank is None or np.ndim(given) or not -rank <= int(given) < rank:
        return None
    return int(given) % rank

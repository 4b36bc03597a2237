"""Carries the partly known elements of small tensors, such as shape vectors, through ops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops.facts import MAX_ELEMENTS, Dim, Fact, Shape, is_tracked
from optihost.ops.registry import Unfoldable


def is_small(shape: Shape) -> bool:
    return is_tracked(DType.int32, shape)


def boxed(fact: Fact) -> Array:
    """A small tensor as an array of numbers, sizes and Nones, which an evaluator that only moves data can take."""
    shape = fact.static_shape
    if shape is None or math.prod(shape) > MAX_ELEMENTS:
        raise Unfoldable
    array = np.empty(math.prod(shape), object)
    if fact.elements:
        array[:] = fact.elements
    return array.reshape(shape)


def known(fact: Fact) -> Array:
    """A tensor that must be fully known, such as an axis."""
    array = fact.numpy()
    if array is None:
        raise Unfoldable
    return array


def moved(shape: Shape, source: Fact, move: Callable[[Array], Any]) -> Fact | Shape:
    """The fact for a result of this shape, with whatever elements `move` takes over from the boxed source."""
    if source.elements is None or not is_small(shape):
        return shape
    try:
        return Fact(source.dtype, shape, tuple(np.asarray(move(boxed(source)), object).ravel().tolist()))
    except Unfoldable:
        return shape


def combined(shape: Shape, combine: Callable[..., Dim], *inputs: Fact) -> Fact | Shape:
    """The fact for the result of a broadcasting op that applies `combine` to each set of elements."""
    if all(fact.elements is None for fact in inputs) or not is_small(shape):
        return shape
    sizes = Fact(shape=shape).static_shape or ()
    count = math.prod(sizes)
    columns = []
    for fact in inputs:
        elements = fact.elements or (None,)
        if len(elements) == 1:
            elements *= count
        elif len(elements) != count:
            elements = tuple(np.broadcast_to(boxed(fact), sizes).ravel().tolist())
        columns.append(elements)
    return Fact(inputs[-1].dtype, shape, tuple(map(combine, *columns)))

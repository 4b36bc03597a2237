"""Ops that keep every element and change the shape or the order."""

import math
from collections.abc import Sequence

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import known, moved
from optihost.ops.facts import Dim, Fact, Shape, Size, derived, product, quotient
from optihost.ops.guards import PLAIN, afford, is_uniform, require, uniform, vector
from optihost.ops.registry import Attrs, cannot_raise, declare, evaluator, keeps_shape, shape_rule
from optihost.ops.sizes import axis_of, listed, single, unknown
from optihost.ops.traits import Trait

declare(Trait.MOVES_DATA, "Transpose")
declare(Trait.TRANSPOSE, "Transpose", "ConjugateTranspose")


def _reshaped(x: Fact, shape: tuple[Dim, ...]) -> Fact | Shape:
    if x.elements is None:
        return shape
    count = product(shape)
    require(count == len(x.elements) or not isinstance(count, int))
    return Fact(x.dtype, shape, x.elements)


def _missing_size(source: tuple[Dim, ...], given: Sequence[Dim]) -> Dim:
    """What Reshape puts for -1. If a given size is 0, it leaves out the zeros on both sides and rounds down."""
    if None in source or None in given:
        return None
    symbolic = [dim for dim in given if isinstance(dim, Size)]
    part = math.prod(dim for dim in given if isinstance(dim, int) and dim)
    if not symbolic and 0 not in given:
        return sizes.divide(product(source), part)
    if not symbolic and all(isinstance(dim, int) for dim in source):
        return sizes.divide(product(filter(None, source)), part)
    rest = list(source)
    for dim in symbolic:
        if dim in rest:
            rest.remove(dim)
    if len(rest) + len(symbolic) == len(source) and 0 not in rest and 0 not in given:
        others = frozenset(symbolic)
        rest = [sizes.one_if_empty(dim, others) if isinstance(dim, Size) else dim for dim in rest]
        return sizes.divide(product(rest), part)
    return derived("reshape", source, *given)


@shape_rule("Reshape", traits=Trait.RESHAPE)
def _reshape_shape(attrs: Attrs, x: Fact, shape: Fact) -> Fact | Shape:
    target = listed(shape)
    if target is None:
        return None
    # An unknown element is -1 or the size itself, and the count settles both unless another size may be 0.
    open_axes = [axis for axis, dim in enumerate(target) if dim is None or dim == -1]
    if len(open_axes) == 1 and x.shape is not None:
        (axis,) = open_axes
        given = sizes.replaced(target, axis)
        if target[axis] == -1:
            return _reshaped(x, sizes.replaced(target, axis, _missing_size(x.shape, given)))
        if isinstance(part := product(given), int):
            return _reshaped(x, sizes.replaced(target, axis, quotient(product(x.shape), part)))
    return _reshaped(x, tuple([None if dim == -1 else dim for dim in target]))


@evaluator("Reshape")
def _reshape(attrs: Attrs, x: Array, shape: Array) -> Array:
    target = vector(shape)
    require(min(target, default=0) >= -1)
    if not x.size and target.count(-1) == 1:
        axis = target.index(-1)
        target[axis] = _missing_size(x.shape, sizes.replaced(target, axis))
    if x.size > 1 << 20 and not is_uniform(x):
        afford(x.shape, x.itemsize, x)
    return x.reshape(target)


@shape_rule("ExpandDims", traits=Trait.RESHAPE)
def _expand_shape(attrs: Attrs, x: Fact, axis: Fact) -> Fact | Shape:
    at = single(axis)
    if x.shape is None or not isinstance(at, int):
        return None if x.shape is None else unknown(len(x.shape) + 1)
    at = axis_of(at, len(x.shape) + 1)
    return _reshaped(x, (*x.shape[:at], 1, *x.shape[at:]))


@evaluator("ExpandDims")
def _expand(attrs: Attrs, x: Array, axis: Array) -> Array:
    at = axis_of(axis.item(), x.ndim + 1)
    return x.reshape((*x.shape[:at], 1, *x.shape[at:]))


def _squeezed(attrs: Attrs, shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    axes = {axis_of(axis, len(shape)) for axis in attrs["squeeze_dims"]}
    if not axes:
        require(all(isinstance(dim, int) or (dim is not None and dim.factor > 1) for dim in shape))
        return tuple([dim for dim in shape if dim != 1])
    require(all(shape[axis] == 1 or not isinstance(shape[axis], int) for axis in axes))
    return tuple([dim for axis, dim in enumerate(shape) if axis not in axes])


@shape_rule("Squeeze", traits=Trait.RESHAPE)
def _squeeze_shape(attrs: Attrs, x: Fact) -> Fact | Shape:
    return None if x.shape is None else _reshaped(x, _squeezed(attrs, x.shape))


@evaluator("Squeeze")
def _squeeze(attrs: Attrs, x: Array) -> Array:
    return x.reshape(_squeezed(attrs, x.shape))  # type: ignore[arg-type]


@shape_rule("Transpose", "ConjugateTranspose")
def _transpose_shape(attrs: Attrs, x: Fact, permutation: Fact) -> Fact | Shape:
    order = listed(permutation)
    if x.shape is None or order is None:
        return unknown(len(x.shape)) if x.shape is not None else None if order is None else unknown(len(order))
    require(len(order) == len(x.shape))
    shape = tuple([x.shape[axis] if isinstance(axis, int) else None for axis in order])
    return moved(shape, x, lambda boxed: _transpose(attrs, boxed, known(permutation)))


@evaluator("Transpose")
def _transpose(attrs: Attrs, x: Array, permutation: Array) -> Array:
    order = vector(permutation)
    require(min(order, default=0) >= 0 and len(order) == x.ndim)
    return x.transpose(order)


@shape_rule("ReverseV2", traits=Trait.MOVES_DATA)
def _reverse_shape(attrs: Attrs, x: Fact, axes: Fact) -> Fact | Shape:
    return x.shape and moved(x.shape, x, lambda boxed: _reverse(attrs, boxed, known(axes)))


@evaluator("ReverseV2")
def _reverse(attrs: Attrs, x: Array, axes: Array) -> Array:
    require(attrs["T"] in PLAIN and x.ndim <= 8)
    flipped = tuple(vector(axes))
    return np.flip(x, flipped) if flipped else x


keeps_shape("Reverse", "ReverseSequence", "Roll", traits=Trait.MOVES_DATA)


@shape_rule("BroadcastTo", traits=Trait.MOVES_DATA)
def _broadcast_to_shape(attrs: Attrs, x: Fact, shape: Fact) -> Fact | Shape:
    return moved(listed(shape), x, lambda boxed: _broadcast_to(attrs, boxed, known(shape)))


@evaluator("BroadcastTo")
def _broadcast_to(attrs: Attrs, x: Array, shape: Array) -> Array:
    result = np.broadcast_to(x, vector(shape))
    require(attrs["T"] in PLAIN and (result.ndim <= 5 or x.size == 1))
    if not is_uniform(x):
        afford(result.shape, x.itemsize, x)
    return result


@shape_rule("Tile", traits=Trait.MOVES_DATA)
def _tile_shape(attrs: Attrs, x: Fact, multiples: Fact) -> Fact | Shape:
    counts = listed(multiples) if x.shape is None else sizes.listed_exactly(multiples, len(x.shape))
    if counts is None:
        return None
    shape = tuple([product(pair) for pair in zip(sizes.ranked(x, len(counts)), counts, strict=True)])
    return moved(shape, x, lambda boxed: _tile(attrs, boxed, known(multiples)))


@evaluator("Tile")
def _tile(attrs: Attrs, x: Array, multiples: Array) -> Array:
    counts = vector(multiples)
    require(attrs["T"] in PLAIN and attrs["T"] is not DType.uint16 and min(counts, default=0) >= 0 and x.ndim <= 7)
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    if is_uniform(x):
        return uniform(x, shape)
    afford(shape, x.itemsize, x)
    return np.tile(x, counts) if math.prod(shape) else np.empty(shape, x.dtype)


@shape_rule("QuantizedReshape")
def _quantized_reshape_shapes(attrs: Attrs, x: Fact, shape: Fact, *limits: Fact) -> list[Fact | Shape]:
    return [_reshape_shape(attrs, x, shape), (), ()]


@cannot_raise("Reshape")
def _count_fits(attrs: Attrs, x: Fact, shape: Fact) -> bool:
    target = listed(shape)
    if x.shape is None or target is None or shape.rank != 1 or None in target or (count := product(x.shape)) is None:
        return False
    given = [dim for dim in target if dim != -1]
    if any(isinstance(dim, int) and dim < 0 for dim in given) or len(target) - len(given) > 1:
        return False
    if len(given) == len(target):
        return product(given) == count
    return isinstance(part := product(given), int) and quotient(count, part) is not None


@cannot_raise("ExpandDims")
def _new_axis_fits(attrs: Attrs, x: Fact, axis: Fact) -> bool:
    return x.rank is not None and len(axis.ints or ()) == 1 and sizes.are_axes(axis, x.rank + 1)


@cannot_raise("Squeeze")
def _axes_are_ones(attrs: Attrs, x: Fact) -> bool:
    return all(x.shape is not None and x.shape[axis] == 1 for axis in attrs["squeeze_dims"])


@cannot_raise("Transpose")
def _is_permutation(attrs: Attrs, x: Fact, permutation: Fact) -> bool:
    order = permutation.ints
    return order is not None and x.rank is not None and permutation.rank == 1 and sorted(order) == list(range(x.rank))

"""Ops that combine or rank the elements along some axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import INTEGERS, DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import boxed
from optihost.ops.facts import Dim, Fact, Shape, Size, product
from optihost.ops.guards import INDICES, REALS, WIDE_FLOATS, afford, compact, finite, normal, ordered, require, scalar
from optihost.ops.registry import Attrs, Dims, cannot_raise, declare, evaluator, flops_rule, keeps_shape, shape_rule
from optihost.ops.sizes import axis_of, listed, single, unknown
from optihost.ops.traits import Trait

_MAX_FACTOR = 1 << 24
"""A product of sizes is taken not to overflow, unless it has a larger factor."""

declare(Trait.REDUCTION, "All", "Any", "Max", "Mean", "Min", "Prod", "Sum")


def _axes(given: Sequence[int], rank: int) -> tuple[int, ...]:
    axes = tuple([axis_of(axis, rank) for axis in given])
    require(len(set(axes)) == len(axes))
    return axes


def _reduced(attrs: Attrs, shape: Sequence[Any], axes: tuple[int, ...]) -> tuple[Any, ...]:
    if attrs["keep_dims"]:
        return tuple([1 if axis in axes else dim for axis, dim in enumerate(shape)])
    return tuple([dim for axis, dim in enumerate(shape) if axis not in axes])


@shape_rule("EuclideanNorm", "Mean", "ReduceJoin")
def _reduction_shape(attrs: Attrs, x: Fact, axes: Fact) -> Shape:
    if x.shape is None:
        return None
    if axes.ints is not None:
        return _reduced(attrs, x.shape, _axes(axes.ints, len(x.shape)))
    if attrs["keep_dims"]:
        return tuple([1 if dim == 1 else None for dim in x.shape])
    elements = listed(axes)
    return None if elements is None else unknown(len(x.shape) - len(elements))


def _follow(op: str, combine: Callable[[Sequence[Dim]], Dim]) -> None:
    @shape_rule(op)
    def rule(attrs: Attrs, x: Fact, axes: Fact) -> Fact | Shape:
        shape = _reduction_shape(attrs, x, axes)
        if not x.elements or axes.ints is None or x.shape is None or x.ints is not None:
            return shape
        along = _axes(axes.ints, len(x.shape))
        if len(along) == len(x.shape):
            return Fact(shape=shape, elements=(combine(x.elements),))
        array = boxed(x)
        rows = np.moveaxis(array, along, range(len(along))).reshape(math.prod(array.shape[a] for a in along), -1).T
        return Fact(shape=shape, elements=tuple(map(combine, rows.tolist())))


def _modest(dim: Dim) -> Dim:
    number = dim.factor if isinstance(dim, Size) else dim
    return dim if number is not None and abs(number) <= _MAX_FACTOR else None


def _total(dims: Sequence[Dim]) -> Dim:
    return sizes.add(dims) if all(not isinstance(dim, int) or 0 <= dim <= _MAX_FACTOR for dim in dims) else None


_follow("Prod", lambda dims: _modest(product(dims)))
_follow("Sum", lambda dims: _modest(_total(dims)))
_follow("Max", lambda dims: functools.reduce(sizes.maximum, dims))
_follow("Min", lambda dims: functools.reduce(sizes.minimum, dims))
_follow("All", lambda dims: False if False in dims else None if None in dims else True)
_follow("Any", lambda dims: True if True in dims else None if None in dims else False)


def _define(op: str, types: frozenset[DType], reduce: Callable[[Array, tuple[int, ...]], Any]) -> None:
    @evaluator(op)
    def evaluate(attrs: Attrs, x: Array, axes: Array) -> Array:
        require(attrs.get("T", DType.bool) in types and axes.ndim <= 1 and axes.size <= x.ndim)
        along = _axes(axes.ravel().tolist(), x.ndim)
        if not along:
            return x
        shape = _reduced(attrs, x.shape, along)
        afford(x.shape, x.itemsize, x)
        afford(shape, 8, x)
        return normal(np.asarray(reduce(normal(x), along)).astype(x.dtype).reshape(shape))


def _sum(x: Array, axes: tuple[int, ...]) -> Any:
    if x.dtype.kind != "f":
        return x.sum(axes, x.dtype)
    # Whether a partial sum overflows depends on the order, and so does the sign of a sum of negative zeros.
    require(np.abs(compact(x)).max(initial=0) * np.float64(x.size) < np.finfo(x.dtype).max)
    total = x.sum(axes, np.float64)
    require(total.all() or not np.signbit(compact(x)[compact(x) == 0]).any())
    return total


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    count = math.prod([x.shape[axis] for axis in axes])
    require(count)
    if x.dtype.kind == "f":
        return _sum(x, axes) / count
    require(max(int(x.max(initial=0)), -int(x.min(initial=0))) * count <= np.iinfo(x.dtype).max)
    total = x.sum(axes, np.int64)
    return (total - np.fmod(total, count)) // count


def _product(x: Array, axes: tuple[int, ...]) -> Any:
    if x.dtype.kind != "f":
        return x.prod(axes, x.dtype)
    # No order of multiplying may overflow or underflow on the way.
    magnitudes, limits = np.abs(finite(x)), np.finfo(x.dtype)
    require((np.maximum(magnitudes, 1).prod(axes, np.float64) < limits.max).all())
    require((np.where(x == 0, 1, np.minimum(magnitudes, 1)).prod(axes, np.float64) > limits.tiny).all())
    return x.prod(axes, np.float64)


_define("Sum", WIDE_FLOATS | INTEGERS, _sum)
_define("Mean", WIDE_FLOATS | INDICES, _mean)
_define("Prod", WIDE_FLOATS | INTEGERS, _product)
_define("Max", REALS, lambda x, axes: ordered(x).max(axes))
_define("Min", REALS, lambda x, axes: ordered(x).min(axes))
_define("All", frozenset({DType.bool}), np.all)
_define("Any", frozenset({DType.bool}), np.any)


@shape_rule("ArgMax", "ArgMin")
def _position_shape(attrs: Attrs, x: Fact, along: Fact) -> Shape:
    axis = single(along)
    if x.shape is None or not isinstance(axis, int):
        return None if x.shape is None else unknown(len(x.shape) - 1)
    return sizes.replaced(x.shape, axis_of(axis, len(x.shape)))


def _define_position(op: str, find: Callable[[Array, int], Any]) -> None:
    @evaluator(op)
    def evaluate(attrs: Attrs, x: Array, along: Array) -> Array:
        require(attrs["T"] in WIDE_FLOATS | INDICES and attrs["output_type"] in INDICES and x.ndim <= 7)
        afford(x.shape, 8, x)
        axis = axis_of(scalar(along), x.ndim)
        return np.asarray(find(finite(normal(x)), axis), attrs["output_type"].numpy)


_define_position("ArgMax", np.argmax)
_define_position("ArgMin", np.argmin)


keeps_shape("Cumprod", "Cumsum", "CumulativeLogsumexp")


def _define_scan(op: str, function: np.ufunc) -> None:
    @evaluator(op)
    def evaluate(attrs: Attrs, x: Array, along: Array) -> Array:
        require(attrs["T"] in WIDE_FLOATS | INDICES)
        afford(x.shape, x.itemsize, x)
        axis = axis_of(scalar(along), x.ndim)
        rows = np.moveaxis(normal(x), axis, 0)[:: -1 if attrs["reverse"] else 1]
        start = np.full((1, *rows.shape[1:]), function.identity, x.dtype)
        totals = normal(function.accumulate(np.concatenate([start, rows]), 0, x.dtype))
        totals = totals[:-1] if attrs["exclusive"] else totals[1:]
        return np.moveaxis(totals[:: -1 if attrs["reverse"] else 1], 0, axis)


_define_scan("Cumsum", np.add)
_define_scan("Cumprod", np.multiply)


@shape_rule("TopKV2")
def _top_shapes(attrs: Attrs, x: Fact, count: Fact) -> list[Shape]:
    return [] if x.shape is None else [(*x.shape[:-1], single(count))] * 2


@evaluator("TopKV2")
def _top(attrs: Attrs, x: Array, count: Array) -> list[Array]:
    require(attrs["T"] in WIDE_FLOATS | INDICES and attrs["sorted"] and 0 <= scalar(count) <= x.shape[-1])
    require(attrs["index_type"] in INDICES)
    afford(x.shape, 8, x)
    keys = ~x if x.dtype.kind == "i" else -ordered(normal(x))
    order = np.argsort(keys, axis=-1, kind="stable")[..., : count.item()]
    return [np.take_along_axis(x, order, -1), order.astype(attrs["index_type"].numpy)]


@shape_rule("L2Loss")
def _scalar_shape(attrs: Attrs, x: Fact) -> Shape:
    return ()


@cannot_raise("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
def _axes_exist(attrs: Attrs, x: Fact, axes: Fact) -> bool:
    return sizes.are_axes(axes, x.rank)


@flops_rule("All", "Any", "ArgMax", "ArgMin", "Max", "Min", "Prod", "Sum")
def _combinations(attrs: Attrs, result: Dims, x: Dims, axes: Dims) -> int:
    return math.prod(x) - math.prod(result)


@flops_rule("Cumprod", "Cumsum", "Mean", "TopKV2")
def _one_for_each_input(attrs: Attrs, result: Dims, x: Dims, other: Dims) -> int:
    return math.prod(x)

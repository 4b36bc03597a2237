"""Ops that measure a tensor or compute with shape vectors."""

import itertools
from collections.abc import Sequence

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.facts import Dim, Fact, Shape, product
from optihost.ops.guards import INDICES, require, scalar, vector
from optihost.ops.registry import Attrs, evaluator, keeps_shape, shape_rule
from optihost.ops.sizes import axis_of, listed
from optihost.ops.traits import Trait


def _vector_of(elements: Sequence[Dim] | None) -> Fact:
    return Fact(shape=(None,)) if elements is None else Fact(shape=(len(elements),), elements=tuple(elements))


def _fitting(attrs: Attrs, dims: Sequence[Dim] | None) -> Sequence[Dim] | None:
    limit = 2 ** (8 * attrs["out_type"].numpy.itemsize - 1)
    require(not any(isinstance(dim, int) and dim >= limit for dim in dims or ()))
    return dims


@shape_rule("Shape", "ShapeN", traits=Trait.MEASURES)
def _shape_facts(attrs: Attrs, *inputs: Fact) -> list[Fact]:
    return [_vector_of(_fitting(attrs, x.shape)) for x in inputs]


@evaluator("Shape", "ShapeN")
def _shape(attrs: Attrs, *inputs: Array) -> list[Array]:
    require(attrs["out_type"] in INDICES)
    return [np.array(x.shape, attrs["out_type"].numpy) for x in inputs]


@shape_rule("Size", traits=Trait.MEASURES)
def _size_fact(attrs: Attrs, x: Fact) -> Fact:
    count = None if x.shape is None else product(x.shape)
    _fitting(attrs, [count])
    return Fact(shape=(), elements=(count,))


@evaluator("Size")
def _size(attrs: Attrs, x: Array) -> Array:
    require(attrs["out_type"] in INDICES)
    return np.array(x.size, attrs["out_type"].numpy)


@shape_rule("Rank", traits=Trait.MEASURES)
def _rank_fact(attrs: Attrs, x: Fact) -> Fact:
    return Fact(shape=(), elements=(x.rank,))


@evaluator("Rank")
def _rank(attrs: Attrs, x: Array) -> Array:
    return np.array(x.ndim, np.int32)


@shape_rule("BroadcastArgs")
def _broadcast_args_fact(attrs: Attrs, one: Fact, other: Fact) -> Fact:
    shape = sizes.broadcast_shapes(listed(one), listed(other))
    return _vector_of(shape)


@evaluator("BroadcastArgs")
def _broadcast_args(attrs: Attrs, one: Array, other: Array) -> Array:
    left, right = vector(one), vector(other)
    require(min(left + right, default=0) >= 0)
    return np.array(sizes.broadcast_shapes(tuple(left), tuple(right)), one.dtype)


def _reduced_axes(one: Sequence[Dim], other: Sequence[Dim]) -> list[list[int] | None]:
    """For each of two shapes, the axes that its gradient is summed over, or None if they depend on a symbol.

    TensorFlow lists every axis of size 1, counting missing leading ones, unless the shapes are equal.
    """
    if tuple(one) == tuple(other) and None not in one:
        return [[], []]
    rank = max(len(one), len(other))
    left, right = ((1,) * (rank - len(shape)) + tuple(shape) for shape in (one, other))
    sizes.broadcast_shapes(left, right)
    may_be_equal = len(one) == len(other) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(one, other, strict=True)
    )
    answers: list[list[int] | None] = []
    for shape in (left, right):
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
        may_be_one = any(dim is None or (not isinstance(dim, int) and dim.factor == 1) for dim in shape)
        answers.append(None if may_be_one or (axes and may_be_equal) else axes)
    return answers


@shape_rule("BroadcastGradientArgs")
def _gradient_args_facts(attrs: Attrs, one: Fact, other: Fact) -> list[Fact]:
    left, right = listed(one), listed(other)
    if left is None or right is None:
        return [_vector_of(None)] * 2
    return [_vector_of(axes) for axes in _reduced_axes(left, right)]


@evaluator("BroadcastGradientArgs")
def _gradient_args(attrs: Attrs, one: Array, other: Array) -> list[Array]:
    left, right = vector(one), vector(other)
    require(min(left + right, default=0) >= 0)
    return [np.array(axes, one.dtype) for axes in _reduced_axes(left, right)]


def _offsets(axis: int, shapes: Sequence[Sequence[Dim]]) -> list[tuple[Dim, ...]]:
    rank = len(shapes[0])
    axis = axis_of(axis, rank)
    require(all(len(shape) == rank for shape in shapes))
    sizes.agree_shapes([sizes.replaced(shape, axis) for shape in shapes])
    require(not any(isinstance(dim := shape[axis], int) and dim < 0 for shape in shapes))
    starts = itertools.accumulate([0, *(shape[axis] for shape in shapes[:-1])], lambda a, b: sizes.add([a, b]))
    return [sizes.replaced((0,) * rank, axis, start) for start in starts]


@shape_rule("ConcatOffset")
def _concat_offset_facts(attrs: Attrs, axis: Fact, *inputs: Fact) -> list[Fact] | list[Shape]:
    along, shapes = sizes.single(axis), [shape for x in inputs if (shape := listed(x)) is not None]
    if not isinstance(along, int) or len(shapes) < len(inputs):
        return [x.shape for x in inputs]
    return [_vector_of(offset) for offset in _offsets(along, shapes)]


@evaluator("ConcatOffset")
def _concat_offset(attrs: Attrs, axis: Array, *inputs: Array) -> list[Array]:
    return [np.array(offset, inputs[0].dtype) for offset in _offsets(scalar(axis), [vector(x) for x in inputs])]


@shape_rule("InvertPermutation")
def _permutation_shape(attrs: Attrs, x: Fact) -> Shape:
    return sizes.ranked(x, 1)


@evaluator("InvertPermutation")
def _invert_permutation(attrs: Attrs, x: Array) -> Array:
    require(sorted(vector(x)) == list(range(x.size)))
    return np.argsort(x).astype(x.dtype)


@shape_rule("ListDiff")
def _list_diff_facts(attrs: Attrs, x: Fact, y: Fact) -> list[Fact]:
    left, right = x.numpy(), y.numpy()
    if left is None or right is None:
        return [_vector_of(None)] * 2
    return [Fact.of(result) for result in _list_diff(attrs, left, right)]


@evaluator("ListDiff")
def _list_diff(attrs: Attrs, x: Array, y: Array) -> list[Array]:
    require(attrs["T"] in INDICES)
    dropped = set(vector(y))
    kept = np.array([index for index, value in enumerate(vector(x)) if value not in dropped], attrs["out_idx"].numpy)
    return [x[kept], kept]


keeps_shape("DataFormatDimMap", "DataFormatVecPermute")


def _format_order(source: str, target: str) -> list[int]:
    require(len(source) in (4, 5) and sorted(source) == sorted(set(target)) and len(target) == len(source))
    return [source.index(letter) for letter in target]


@evaluator("DataFormatVecPermute")
def _permute_vector(attrs: Attrs, x: Array) -> Array:
    order = _format_order(attrs["src_format"], attrs["dst_format"])
    require(x.shape in ((len(order),), (len(order), 2)))
    return x[order]


@evaluator("DataFormatDimMap")
def _map_axes(attrs: Attrs, x: Array) -> Array:
    order = _format_order(attrs["dst_format"], attrs["src_format"])
    require(x.size <= 1 << 20)
    return np.asarray(np.array(order, x.dtype)[x])

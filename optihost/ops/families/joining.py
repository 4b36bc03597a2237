"""Ops that join tensors, take them apart, or pad them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from optihost.io.formats.dtypes import QUANTIZED, DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import boxed, is_small, moved
from optihost.ops.facts import Dim, Fact, Shape, quotient
from optihost.ops.guards import PLAIN, REALS, afford, compact, is_uniform, require, scalar, uniform, vector, zero
from optihost.ops.registry import Attrs, cannot_raise, evaluator, shape_rule
from optihost.ops.sizes import agree_shapes, axis_of, replaced, single, unknown
from optihost.ops.traits import Trait

_MAX_PARTS = 1 << 20


def _one_value(inputs: Sequence[Array]) -> bool:
    """Whether all are uniform, with the same bits."""
    return all(map(is_uniform, inputs)) and len({compact(x).tobytes() for x in inputs}) == 1


def _join(inputs: Sequence[Array], axis: int) -> Array:
    first = inputs[0]
    rest = first.shape[:axis] + first.shape[axis + 1 :]
    for x in inputs:
        require(x.ndim == first.ndim and x.dtype == first.dtype and x.shape[:axis] + x.shape[axis + 1 :] == rest)
    if len(inputs) == 1:
        return first
    shape = (*rest[:axis], sum([x.shape[axis] for x in inputs]), *rest[axis:])
    if math.prod(shape) > 64:
        if _one_value(inputs):
            return uniform(first, shape)
        afford(shape, first.itemsize, *inputs)
    return np.concatenate(inputs, axis)


def _joined(shape: tuple[Dim, ...], inputs: Sequence[Fact], axis: int, stack: bool) -> Fact | Shape:
    if all(x.elements is None for x in inputs) or not is_small(shape) or any(x.static_shape is None for x in inputs):
        return shape
    if axis == 0:
        return Fact(shape=shape, elements=tuple([element for x in inputs for element in sizes.listed(x) or ()]))
    arrays = [boxed(x) for x in inputs]
    result = np.stack(arrays, axis) if stack else np.concatenate(arrays, axis)
    return Fact(shape=shape, elements=tuple(result.ravel().tolist()))


@shape_rule("Pack", traits=Trait.MOVES_DATA)
def _pack_shape(attrs: Attrs, *inputs: Fact) -> Fact | Shape:
    shape = agree_shapes([x.shape for x in inputs])
    if shape is None:
        return None
    axis = axis_of(attrs["axis"], len(shape) + 1)
    # An input whose rank is unknown has the shape of the others.
    alike = [x if x.shape == shape else Fact(x.dtype, shape) for x in inputs]
    return _joined((*shape[:axis], len(inputs), *shape[axis:]), alike, axis, stack=True)


@evaluator("Pack")
def _pack(attrs: Attrs, *inputs: Array) -> Array:
    require(attrs["T"] in PLAIN)
    axis = axis_of(attrs["axis"], inputs[0].ndim + 1)
    index = (slice(None),) * axis + (None,)
    return _join([x[index] for x in inputs], axis)


@shape_rule("ConcatV2", traits=Trait.MOVES_DATA | Trait.CONCAT)
def _concat_shape(attrs: Attrs, *arguments: Fact) -> Fact | Shape:
    inputs, axis = arguments[:-1], single(arguments[-1])
    rank = next((len(x.shape) for x in inputs if x.shape is not None), None)
    if rank is None or not isinstance(axis, int):
        return None if rank is None else unknown(rank)
    require(rank)
    axis = axis_of(axis, rank)
    shapes = [sizes.ranked(x, rank) for x in inputs]
    rest = agree_shapes([replaced(shape, axis) for shape in shapes]) or ()
    shape = (*rest[:axis], sizes.add([shape[axis] for shape in shapes]), *rest[axis:])
    return _joined(shape, inputs, axis, stack=False)


@shape_rule("Concat", traits=Trait.MOVES_DATA | Trait.CONCAT)
def _old_concat_shape(attrs: Attrs, axis: Fact, *inputs: Fact) -> Fact | Shape:
    return _concat_shape(attrs, *inputs, axis)


@evaluator("ConcatV2")
def _concat(attrs: Attrs, *arguments: Array) -> Array:
    require(attrs["T"] in PLAIN or attrs["T"] in QUANTIZED)
    return _join(arguments[:-1], axis_of(scalar(arguments[-1]), arguments[0].ndim))


@evaluator("Concat")
def _old_concat(attrs: Attrs, axis: Array, *inputs: Array) -> Array:
    return _concat(attrs, *inputs, axis)


@shape_rule("Unpack", traits=Trait.MOVES_DATA)
def _unpack_shapes(attrs: Attrs, x: Fact) -> list[Fact | Shape]:
    if x.shape is None:
        return []
    axis, count = axis_of(attrs["axis"], len(x.shape)), attrs["num"]
    require(count <= _MAX_PARTS)
    sizes.agree(x.shape[axis], count)
    shape = replaced(x.shape, axis)
    if x.elements is None:
        return [shape] * count
    return [Fact(x.dtype, shape, tuple(part.ravel().tolist())) for part in _unpack(attrs, boxed(x))]


@evaluator("Unpack")
def _unpack(attrs: Attrs, x: Array) -> list[Array]:
    axis = axis_of(attrs["axis"], x.ndim)
    require(attrs["T"] in PLAIN and x.shape[axis] == attrs["num"] <= _MAX_PARTS)
    return [x[(slice(None),) * axis + (index, ...)] for index in range(attrs["num"])]


def _cut(x: Array, axis: int, lengths: Sequence[int]) -> list[Array]:
    require(sum(lengths) == x.shape[axis] and min(lengths) >= 0)
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x[(slice(None),) * axis + (slice(start, end),)] for start, end in ends]


def _parts(x: Fact, shape: tuple[Dim, ...], axis: int, lengths: Sequence[Dim]) -> list[Fact | Shape]:
    numbers = [length for length in lengths if isinstance(length, int)]
    if x.elements is None or len(numbers) < len(lengths):
        return [replaced(shape, axis, length) for length in lengths]
    return [Fact(x.dtype, part.shape, tuple(part.ravel().tolist())) for part in _cut(boxed(x), axis, numbers)]


@shape_rule("Split", traits=Trait.MOVES_DATA | Trait.SPLIT)
def _split_shapes(attrs: Attrs, along: Fact, x: Fact) -> list[Fact | Shape]:
    axis, count = single(along), attrs["num_split"]
    require(count <= _MAX_PARTS)
    if x.shape is None or not isinstance(axis, int):
        return [] if x.shape is None else [unknown(len(x.shape))] * count
    axis = axis_of(axis, len(x.shape))
    return _parts(x, x.shape, axis, [sizes.divide(x.shape[axis], count)] * count)


@evaluator("Split")
def _split(attrs: Attrs, along: Array, x: Array) -> list[Array]:
    axis, count = axis_of(scalar(along), x.ndim), attrs["num_split"]
    require(attrs["T"] in PLAIN and count <= _MAX_PARTS)
    return _cut(x, axis, [x.shape[axis] // count] * count)


@shape_rule("SplitV", traits=Trait.MOVES_DATA | Trait.SPLIT)
def _split_v_shapes(attrs: Attrs, x: Fact, splits: Fact, along: Fact) -> list[Fact | Shape]:
    axis, count = single(along), attrs["num_split"]
    require(count <= _MAX_PARTS)
    if x.shape is None or not isinstance(axis, int):
        return [] if x.shape is None else [unknown(len(x.shape))] * count
    axis = axis_of(axis, len(x.shape))
    lengths = list(splits.elements or (None,) * count)
    require(len(lengths) == count)
    open_parts = [index for index, length in enumerate(lengths) if length is None or length == -1]
    for index in open_parts:
        lengths[index] = sizes.add([x.shape[axis]], replaced(lengths, index)) if len(open_parts) == 1 else None
    return _parts(x, x.shape, axis, lengths)


@evaluator("SplitV")
def _split_v(attrs: Attrs, x: Array, splits: Array, along: Array) -> list[Array]:
    axis, lengths = axis_of(scalar(along), x.ndim), vector(splits)
    require(attrs["T"] in PLAIN and len(lengths) == attrs["num_split"])
    if -1 in lengths:
        require(len(lengths) > 1)
        lengths[lengths.index(-1)] = x.shape[axis] - sum(lengths) - 1
    return _cut(x, axis, lengths)


@shape_rule("Pad", "PadV2", "MirrorPad", traits=Trait.PAD)
def _pad_shape(attrs: Attrs, x: Fact, paddings: Fact, *value: Fact) -> Fact | Shape:
    rank = x.rank if x.shape is not None else sizes.ranked(paddings, 2)[0]
    if not isinstance(rank, int):
        return None
    amounts = sizes.listed_exactly(paddings, 2 * rank)
    triples = zip(sizes.ranked(x, rank), amounts[::2], amounts[1::2], strict=True)
    shape = tuple(
        [sizes.add([dim, before, after]) if before != 0 or after != 0 else dim for dim, before, after in triples]
    )
    widths = paddings.numpy()
    if "mode" in attrs or widths is None:
        return shape
    filler = single(value[0]) if value else False if x.dtype is DType.bool else 0
    return moved(shape, x, lambda array: _padded(array, widths, np.array(filler, object)))


def _widths(x: Array, paddings: Array) -> tuple[list[list[int]], list[int]]:
    require(paddings.shape == (x.ndim, 2) and x.ndim <= 6 and paddings.min(initial=0) >= 0)
    widths = paddings.tolist()
    return widths, [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]


def _padded(x: Array, paddings: Array, value: Array) -> Array:
    widths, shape = _widths(x, paddings)
    if _one_value([x, value]):
        return uniform(x, shape)
    if not x.ndim:
        return x
    afford(shape, x.itemsize, x)
    result = np.full(shape, value, x.dtype)
    result[tuple([slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)])] = x
    return result


@evaluator("Pad", "PadV2")
def _pad(attrs: Attrs, x: Array, paddings: Array, value: Array | None = None) -> Array:
    require(attrs["T"] in PLAIN and (value is None or value.ndim == 0))
    return _padded(x, paddings, zero(x.dtype) if value is None else value)


@evaluator("MirrorPad")
def _mirror_pad(attrs: Attrs, x: Array, paddings: Array) -> Array:
    widths, shape = _widths(x, paddings)
    edge = {"REFLECT": 1, "SYMMETRIC": 0}[attrs["mode"]]
    require(attrs["T"] in REALS and 0 < x.ndim <= 5)
    require(all(max(pair) <= size - edge for size, pair in zip(x.shape, widths, strict=True)))
    afford(shape, x.itemsize, x)
    return np.pad(x, widths, "reflect") if edge else np.pad(x, widths, "symmetric")


@cannot_raise("Pack")
def _parts_are_alike(attrs: Attrs, *inputs: Fact) -> bool:
    rank = inputs[0].rank or 0
    return sizes.surely_equal([x.shape for x in inputs]) and -rank - 1 <= attrs["axis"] <= rank


@cannot_raise("ConcatV2")
def _parts_fit(attrs: Attrs, *arguments: Fact) -> bool:
    *inputs, along = arguments
    rank, axis = inputs[0].rank, single(along)
    if rank is None or not isinstance(axis, int) or along.rank != 0 or any(x.rank != rank for x in inputs):
        return False
    return sizes.surely_equal([replaced(x.shape or (), axis_of(axis, rank)) for x in inputs])


@cannot_raise("Unpack")
def _count_is_known(attrs: Attrs, x: Fact) -> bool:
    return x.shape is not None and bool(x.shape[attrs["axis"]] == attrs["num"])


@cannot_raise("Split")
def _splits_evenly(attrs: Attrs, along: Fact, x: Fact) -> bool:
    axis = single(along)
    if x.shape is None or not isinstance(axis, int) or along.rank != 0:
        return False
    return quotient(x.shape[axis], attrs["num_split"]) is not None

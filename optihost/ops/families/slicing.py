"""Slice and StridedSlice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import known, moved
from optihost.ops.facts import Dim, Fact, Shape, Size, derived
from optihost.ops.guards import PLAIN, require, vector
from optihost.ops.registry import Attrs, cannot_raise, evaluator, keeps_shape, shape_rule
from optihost.ops.sizes import listed, listed_exactly
from optihost.ops.traits import Trait

_MASKED = "masked"


class _Cut(NamedTuple):
    """What a StridedSlice does to one axis of its input. An end that a mask leaves open is _MASKED."""

    begin: Any = _MASKED
    end: Any = _MASKED
    stride: Any = 1
    shrinks: bool = False


def _cuts(
    attrs: Attrs, rank: int, begin: Sequence[Dim], end: Sequence[Dim], strides: Sequence[Dim]
) -> list[_Cut | None]:
    """A cut for each axis of the input, in order, with None wherever a new axis goes."""
    ellipsis, new, shrink = attrs["ellipsis_mask"], attrs["new_axis_mask"], attrs["shrink_axis_mask"]
    open_begin, open_end = attrs["begin_mask"], attrs["end_mask"]
    count = len(strides)
    require(len(begin) == len(end) == count < 32 and not ellipsis & (ellipsis - 1) and ellipsis >> count == 0)
    cuts: list[_Cut | None] = []
    gap, used = count, 0
    for index in range(count):
        bit = 1 << index
        if ellipsis & bit:
            gap = index
        elif new & bit:
            cuts.append(None)
        else:
            used += 1
            stride = strides[index]
            require(stride != 0)
            if shrink & bit:
                require(not isinstance(stride, int) or stride > 0)
                cuts.append(_Cut(begin[index], None, stride, True))
            else:
                first, last = _MASKED if open_begin & bit else begin[index], _MASKED if open_end & bit else end[index]
                cuts.append(_Cut(first, last, stride))
    require(used <= rank)
    cuts[gap:gap] = [_Cut()] * (rank - used)
    return cuts


def _as_slice(cut: _Cut) -> slice:
    return slice(None if cut.begin is _MASKED else cut.begin, None if cut.end is _MASKED else cut.end, cut.stride)


def _length(dim: Dim, cut: _Cut) -> Dim:
    begin, end, stride, _ = cut
    if begin is _MASKED and end is _MASKED and stride in (1, -1):
        return dim
    if None in (dim, begin, end, stride):
        return None
    if isinstance(dim, int) and not any(isinstance(part, Size) for part in cut):
        return len(range(dim)[_as_slice(cut)])
    if stride == 1 and begin in (0, _MASKED):
        if end is _MASKED:
            return dim
        if isinstance(end, Size) or end >= 0:
            return sizes.minimum(dim, end)
    return derived("slice", dim, begin, end, stride)


@shape_rule("StridedSlice", traits=Trait.MOVES_DATA | Trait.SLICE)
def _strided_slice_shape(attrs: Attrs, x: Fact, *bounds: Fact) -> Fact | Shape:
    count = next((len(elements) for bound in bounds if (elements := listed(bound)) is not None), None)
    if x.shape is None or count is None:
        return None
    begin, end, strides = (listed_exactly(bound, count) for bound in bounds)
    cuts = _cuts(attrs, len(x.shape), begin, end, strides)
    dims = iter(x.shape)
    shape: list[Dim] = []
    for cut in cuts:
        if cut is None:
            shape.append(1)
        elif cut.shrinks:
            next(dims)
        else:
            shape.append(_length(next(dims), cut))
    return moved(tuple(shape), x, lambda boxed: _strided_slice(attrs, boxed, *map(known, bounds)))


@evaluator("StridedSlice")
def _strided_slice(attrs: Attrs, x: Array, begin: Array, end: Array, strides: Array) -> Array:
    require(attrs["T"] in PLAIN and x.ndim <= 8)
    cuts = _cuts(attrs, x.ndim, vector(begin), vector(end), vector(strides))
    index: list[Any] = [cut and (cut.begin if cut.shrinks else _as_slice(cut)) for cut in cuts]
    return x[(*index, ...)]


@shape_rule("Slice", traits=Trait.MOVES_DATA | Trait.SLICE)
def _slice_shape(attrs: Attrs, x: Fact, begin: Fact, size: Fact) -> Fact | Shape:
    lengths = listed(size) if x.shape is None else listed_exactly(size, len(x.shape))
    if lengths is None:
        return None
    triples = zip(sizes.ranked(x, len(lengths)), listed_exactly(begin, len(lengths)), lengths, strict=True)
    shape = tuple([sizes.add([dim], [start]) if length == -1 else length for dim, start, length in triples])
    return moved(shape, x, lambda boxed: _slice(attrs, boxed, known(begin), known(size)))


@evaluator("Slice")
def _slice(attrs: Attrs, x: Array, begin: Array, size: Array) -> Array:
    require(attrs["T"] in PLAIN and x.ndim <= 8)
    index: list[Any] = []
    for dim, start, length in zip(x.shape, vector(begin), vector(size), strict=True):
        end = dim if length == -1 else start + length
        require(0 <= start <= end <= dim)
        index.append(slice(start, end))
    return x[(*index, ...)]


@shape_rule("StridedSliceGrad")
def _gradient_shape(attrs: Attrs, shape: Fact, *_: Fact) -> Shape:
    return listed(shape)


keeps_shape("TensorStridedSliceUpdate")


@cannot_raise("Slice")
def _part_is_inside(attrs: Attrs, x: Fact, begin: Fact, size: Fact) -> bool:
    if x.static_shape is None or begin.ints is None or size.ints is None or not begin.rank == size.rank == 1:
        return False
    parts = zip(x.static_shape, begin.ints, size.ints, strict=True)
    return all(0 <= first <= dim and -1 <= length <= dim - first for dim, first, length in parts)


@cannot_raise("StridedSlice")
def _cuts_are_inside(attrs: Attrs, x: Fact, begin: Fact, end: Fact, strides: Fact) -> bool:
    if x.shape is None or len(x.shape) > 8 or strides.ints is None or not begin.shape == end.shape == strides.shape:
        return False
    count = len(strides.ints)
    cuts = _cuts(attrs, len(x.shape), listed_exactly(begin, count), listed_exactly(end, count), strides.ints)
    # A range is clamped, but an index is checked.
    indices = [(dim, cut.begin) for dim, cut in zip(x.shape, filter(None, cuts), strict=True) if cut.shrinks]
    return strides.rank == 1 and all(isinstance(d, int) and isinstance(at, int) and -d <= at < d for d, at in indices)

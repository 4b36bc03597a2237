"""How the ops that join, cut, repeat and reorder tensors treat a changed axis."""

from typing import NamedTuple

import numpy as np

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Value
from optihost.models.surgery.resizing.change import (
    Axes,
    Doubt,
    Layout,
    elements_of,
    layout,
    new_size,
    old_size,
    outline,
    parts_of,
)
from optihost.models.surgery.resizing.counts import constant_of
from optihost.models.surgery.resizing.reshapes import set_elements
from optihost.models.surgery.resizing.step import Step, rule
from optihost.ops.traits import Trait

_MARGIN, _STRIDE = 1, 2
"""The largest offset and stride that mean the same at any size. A larger one may be a share of the old size."""


def _put(axes: Axes, axis: int, *layouts: Layout) -> Axes:
    return (*axes[:axis], *layouts, *axes[axis + 1 :])


def _outermost(factors: Layout) -> tuple[int, Layout]:
    """The fixed size outside the parts, and the rest."""
    return (factors[0], factors[1:]) if factors and isinstance(factors[0], int) else (1, factors)


@rule(Trait.TRANSPOSE)
def _transpose(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    return tuple(axes[axis] for axis in step.listed_axes(step.inputs[1], len(axes)))


@rule("Pack")
def _pack(step: Step) -> Axes:
    rank = len(step.old(step.node.output)) - 1
    met, at = step.meet([(x, range(rank)) for x in step.inputs], broadcasts=False), step.attrs["axis"] % (rank + 1)
    axes = tuple(met[axis] for axis in range(rank))
    return (*axes[:at], (), *axes[at:])


@rule("Unpack")
def _unpack(step: Step) -> list[Axes]:
    axes = step.axes(step.inputs[0])
    [at] = step.listed_axes([step.attrs["axis"]], len(axes))
    step.needs_fixed(axes[at])
    return [_put(axes, at)] * step.attrs["num"]


@rule(Trait.CONCAT)
def _concat(step: Step) -> Axes:
    pieces = list(step.inputs)
    rank = len(step.old(step.node.output))
    [at] = step.listed_axes(pieces.pop(0 if step.node.op == "Concat" else -1), rank)
    labelled = [(x, [(index, axis) if axis == at else axis for axis in range(rank)]) for index, x in enumerate(pieces)]
    met = step.meet(labelled, broadcasts=False)
    joined = [met[index, at] for index in range(len(pieces))]
    counts, rests = zip(*map(_outermost, joined), strict=True)
    is_stack = step.is_batch and len(set(map(outline, rests))) == 1
    if is_stack or not any(joined):
        along = layout([sum(counts), *rests[0]])
    else:
        fillers = [x for x, factors in zip(pieces, joined, strict=True) if not factors and _is_filler(x)]
        along = _padded(step, step.resized(at, *joined), sum(step.old(x)[at] for x in fillers))
    return tuple(along if axis == at else met[axis] for axis in range(rank))


def _is_filler(value: Value) -> bool:
    """Whether it is one number all over, so that joining it is padding."""
    array = constant_of(value)
    return value.node.op in ("Fill", "ZerosLike") or (array is not None and len(np.unique(array)) == 1)


@rule(Trait.SPLIT, sizes=(1,))
def _split(step: Step) -> list[Axes]:
    is_even, ports = step.node.op == "Split", range(step.attrs["num_split"])
    axes = step.axes(step.inputs[is_even])
    [at] = step.listed_axes(step.inputs[0 if is_even else 2], len(axes))
    count, rest = _outermost(axes[at])
    if not is_even and step.followed(step.inputs[1]):
        return [_put(axes, at, step.resized(at, port=port)) for port in ports]
    if not is_even or count % len(ports):
        step.needs_fixed(axes[at])
    return [_put(axes, at, layout([count // len(ports), *rest]))] * len(ports)


@rule(Trait.PAD, sizes=(1,))
def _pad(step: Step) -> Axes:
    amounts, followed = step.numbers(step.inputs[1]), step.followed(step.inputs[1])
    axes = []
    for axis, factors in enumerate(step.axes(step.inputs[0])):
        ends = (2 * axis, 2 * axis + 1)
        if any(amounts[at] or at in followed for at in ends):
            stored = 0 if followed & set(ends) else sum(amounts[at] for at in ends)
            factors = _padded(step, step.resized(axis, factors), stored)
        axes.append(factors)
    return tuple(axes)


def _padded(step: Step, factors: Layout, stored: int) -> Layout:
    for part in parts_of(factors) if stored else ():
        part.padding = step.node, stored
    return factors


@rule("Roll")
def _roll(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    along = [axes[axis] for axis in step.listed_axes(step.inputs[2], len(axes))]
    step.acts_along(*along)
    for index, (factors, shift) in enumerate(zip(along, step.numbers(step.inputs[1]), strict=True)):
        if index not in step.followed(step.inputs[1]) and abs(shift) > _MARGIN:
            step.needs_fixed(factors)
    return axes


@rule("Tile", sizes=(1,))
def _tile(step: Step) -> Axes:
    x, multiples = step.inputs
    axes, followed = [], step.followed(multiples)
    for axis, (factors, count) in enumerate(zip(step.axes(x), step.numbers(multiples), strict=True)):
        if axis not in followed:
            axes.append(layout([count, *factors]))
        else:
            axes.append(step.resized(axis, factors) if factors else step.filled(axis))
    return tuple(axes)


@rule("Gather", "GatherV2", "ResourceGather")
def _gather(step: Step) -> Axes:
    table, indices = step.inputs[:2]
    index_axes, rank = step.axes(indices), len(step.old(step.node.output))
    shared = step.attrs.get("batch_dims", 0)
    shared += len(index_axes) if shared < 0 else 0
    axes = step.trace(table).axes or ((),) * (rank + 1 + shared - len(index_axes))
    [at] = step.listed_axes(step.inputs[2], len(axes)) if step.inputs[2:] else [shared]
    step.acts_along(axes[at])
    if axes[at] and (len(axes[at]) > 1 or _holds_old_places(step, indices)):
        step.needs_fixed(axes[at])
    labels = [*range(shared), *(("index", axis) for axis in range(shared, len(index_axes)))]
    met = step.meet([(table, range(len(axes))), (indices, labels)], broadcasts=False)
    return tuple(met[label] for label in (*range(at), *labels[shared:], *range(at + 1, len(axes))))


def _holds_old_places(step: Step, indices: Value) -> bool:
    """Whether indices may have been listed or counted for the old size. The first place is there at any size."""
    if (array := constant_of(indices)) is not None:
        return bool(array.any())
    return not (step.trace(indices).axes or step.trace(indices).is_measured or _comes_from_input(indices))


def _comes_from_input(value: Value) -> bool:
    function = value.node.function
    sources = closure([value], lambda each: () if each.node.loop_depth else each.node.inputs)
    if function is None:
        return any(each.node.has(Trait.PLACEHOLDER) for each in sources)
    calls = [node.call for node in value.node.graph.call_graph.callers(function.name)]
    return any(
        all(call and call.kind != "while" and _comes_from_input(call.arguments[index]) for call in calls)
        for index, argument in enumerate(function.arguments)
        if argument in sources
    )


@rule("GatherNd")
def _gather_nd(step: Step) -> Axes:
    (table, indices), depth = map(step.axes, step.inputs), step.old(step.inputs[1])[-1]
    step.acts_along(*table[:depth])
    step.needs_fixed(indices[-1], *(table[:depth] if _holds_old_places(step, step.inputs[1]) else ()))
    return (*indices[:-1], *table[depth:])


class _Cut(NamedTuple):
    """What a slice takes along one axis. An end that is left open is None."""

    begin: int | None
    end: int | None
    stride: int = 1
    has_followed: bool = False
    """A bound is computed from the changed size."""


def _ends_at_old_size(step: Step, factors: Layout, cut: _Cut) -> bool:
    if not factors or cut.has_followed or cut.end is None or cut.stride < 0:
        return False
    return cut.end >= old_size(factors) if step.is_batch else cut.end == old_size(factors)


def _sliced(step: Step, factors: Layout, cut: _Cut, axis: int) -> Layout:
    """What is left of an axis, which is `axis` in the output."""
    begin, end, stride, has_followed = cut
    if has_followed:
        kept = step.old(step.node.output)[axis], step.new(step.node.output)[axis]
        is_whole = factors and stride == 1 and not begin and kept == (old_size(factors), new_size(factors))
        step.acts_along(() if is_whole else factors)
        return factors if is_whole else step.resized(axis)
    if not factors or (not begin, end, stride) == (True, None, 1):
        return factors
    step.acts_along(factors)
    if (begin, end, stride) == (None, None, -1):
        return factors
    if stride > 0 and (begin or 0, end) in ((0, 1), (-1, None)):
        return ()  # the first place or the last
    if not (0 < stride <= _STRIDE and 0 <= (begin or 0) <= _MARGIN and end in (None, -_MARGIN)):
        step.needs_fixed(factors)
    return step.resized(axis, factors)


@rule("Slice", sizes=(1, 2))
def _slice(step: Step) -> Axes:
    x, begin, size = step.inputs
    axes, followed, opened = [], step.followed(begin) | step.followed(size), {}
    for axis, (factors, start, length) in enumerate(zip(step.axes(x), *map(step.numbers, (begin, size)), strict=True)):
        cut = _Cut(start, None if length == -1 else start + length, 1, axis in followed)
        if _ends_at_old_size(step, factors, cut):
            cut, opened[axis] = cut._replace(end=None), -1
            set_elements(step, 2, opened)
        axes.append(_sliced(step, factors, cut, axis))
    return tuple(axes)


@rule("StridedSlice", sizes=(1, 2, 3))
def _strided_slice(step: Step) -> Axes:
    x, *bounds = step.inputs
    if not step.trace(x).axes and not any(step.trace(bound).is_measured for bound in bounds):
        return ()
    begins, ends, strides = (elements_of(bound) or (None,) * step.old(bound)[0] for bound in bounds)
    rest, result, count = list(step.axes(x)), list[Layout](), len(strides)
    for index in range(count):
        ellipsis, is_new, shrinks, no_begin, no_end = (
            step.attrs[f"{name}_mask"] >> index & 1 for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        if ellipsis:
            later = sum(not step.attrs["new_axis_mask"] >> each & 1 for each in range(index + 1, count))
            result, rest = result + rest[: len(rest) - later], rest[len(rest) - later :]
            continue
        factors = () if is_new else rest.pop(0)
        used = [(bounds[0], begins)] * (shrinks or not no_begin) + [(bounds[1], ends)] * (not shrinks and not no_end)
        if factors and None in (strides[index], *(given[index] for _, given in used)):
            raise Doubt(step.node, "has bounds that are not known")
        has_followed = not is_new and any(index in step.followed(bound) for bound, _ in [*used, (bounds[2], strides)])
        if shrinks and not is_new:
            step.acts_along(factors)
            if not has_followed and begins[index] not in (None, 0, -1):
                step.needs_fixed(factors)
            if has_followed and step.is_batch:
                raise Doubt(step.node, "computes with the size of the batch")
            continue
        cut = _Cut(
            None if no_begin else begins[index], None if no_end else ends[index], strides[index] or 1, has_followed
        )
        if _ends_at_old_size(step, factors, cut):
            cut = cut._replace(end=None)
            step.node.graph.update(step.node, attrs={"end_mask": step.node.attrs["end_mask"] | 1 << index})
        result.append(_sliced(step, factors, cut, len(result)))
    return (*result, *rest)

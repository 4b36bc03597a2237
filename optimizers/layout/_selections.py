"""Reads a slice or a gather as a choice of places along one axis, which can be made in an earlier tensor too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from optihost import Builder, Node, Value


@dataclass(frozen=True)
class Selection:
    axis: int
    count: int | None
    """How many places it keeps, if that is the same in every run that does not raise."""
    take: Callable[[Builder, Value, int], Value]
    """Makes the same choice along an axis of another tensor, and keeps that axis."""
    finish: Callable[[Builder, Value], Value]
    """Gives the node's own result, from a tensor in which the choice has been made."""
    is_end: bool = False
    """It keeps the first place or the last, which an axis of size one has too."""
    by_example: bool = False
    """The choice differs for each place along the first axis."""


def selections(node: Node) -> Iterator[Selection]:
    """One for each axis of which a node keeps only a small part."""
    shape = node.inputs[0].shape
    read = {"StridedSlice": _of_strided_slice, "Slice": _of_slice, "GatherV2": _of_gather}[node.op]
    for each in read(node, len(shape)) if shape else ():
        size = (shape or ())[each.axis]
        if not isinstance(size, int) or (each.count is not None and 0 < 2 * each.count <= size):
            yield each


def _vectors(node: Node) -> list[list[int]]:
    """The inputs after the first, if they are known vectors of one length."""
    vectors = [list(value.fact.ints or ()) if value.fact.rank == 1 else [] for value in node.inputs[1:]]
    return vectors if all(vectors) and len(set(map(len, vectors))) == 1 else []


def _of_strided_slice(node: Node, rank: int) -> Iterator[Selection]:
    vectors, masks, axis = _vectors(node), node.attrs, 0
    count = len(vectors[0]) if vectors else 0
    if masks["new_axis_mask"] or masks["ellipsis_mask"].bit_count() > 1 or node.output.shape is None:
        return
    for index in range(count):
        if masks["ellipsis_mask"] >> index & 1:
            axis += rank - count + 1
            continue
        if vectors[2][index] == 1 and (found := _of_entry(node, vectors, index, axis)):
            yield found
        axis += 1


def _of_entry(node: Node, vectors: list[list[int]], index: int, axis: int) -> Selection | None:
    """One entry of a StridedSlice: `[start]`, or `[start:stop]` where that has a bounded length."""
    no_begin, no_end, shrinks = (node.attrs[f"{name}_mask"] >> index & 1 for name in ("begin", "end", "shrink_axis"))
    start, stop = 0 if no_begin else vectors[0][index], None if no_end else vectors[1][index]
    is_bounded = start < 0 if stop is None else (start < 0) == (stop < 0)
    if (no_begin if shrinks else not is_bounded) or max(abs(start), abs(stop or 0)) >= 2**31:
        return None

    def take(build: Builder, x: Value, along: int) -> Value:
        bit, zeros = 1 << along, [0] * along
        if shrinks:  # x[:, start, None] raises when x[:, start] does
            bounds = [*zeros, start, 0], [*zeros, start + 1, 0], [1] * (along + 2)
            return build.StridedSlice(
                x, *bounds, begin_mask=bit - 1, end_mask=bit - 1, shrink_axis_mask=bit, new_axis_mask=2 * bit
            )
        bounds = [*zeros, start], [*zeros, stop or 0], [1] * (along + 1)
        return build.StridedSlice(x, *bounds, begin_mask=bit - 1, end_mask=bit - 1 + no_end * bit)

    def finish(build: Builder, x: Value) -> Value:
        begin, end, _ = map(list, vectors)
        begin[index], end[index] = 0, 1
        opened = {} if shrinks else {name: node.attrs[name] | 1 << index for name in ("begin_mask", "end_mask")}
        bounds = (np.array(each, node.inputs[1].dtype.numpy) for each in (begin, end))
        return build.copy(node, [x, *bounds, node.inputs[3]], **opened).output

    size = (node.inputs[0].shape or ())[axis]
    count = 1 if shrinks else len(range(size)[start:stop]) if isinstance(size, int) else None
    is_end = start in (0, -1) if shrinks else (start, stop) in ((0, 1), (-1, None))
    return Selection(axis, count, take, finish, is_end)


def _of_slice(node: Node, rank: int) -> Iterator[Selection]:
    begin, sizes = _vectors(node) or ([], [])

    def along_axis(axis: int) -> Selection:
        def take(build: Builder, x: Value, along: int) -> Value:
            is_cut = np.arange(len(x.shape or ())) == along
            return build.Slice(x, np.where(is_cut, begin[axis], 0), np.where(is_cut, sizes[axis], -1))

        def finish(build: Builder, x: Value) -> Value:
            moved = np.array([*begin[:axis], 0, *begin[axis + 1 :]], node.inputs[1].dtype.numpy)
            return build.copy(node, [x, moved, node.inputs[2]]).output

        return Selection(axis, sizes[axis], take, finish, is_end=(begin[axis], sizes[axis]) == (0, 1))

    return (along_axis(axis) for axis in range(rank) if len(sizes) == rank and sizes[axis] > 0)


def _of_gather(node: Node, rank: int) -> Iterator[Selection]:
    _, indices, given_axis = node.inputs
    batch_dims, shape, axes = node.attrs["batch_dims"], indices.shape, given_axis.fact.ints
    if shape is None or not axes or not -rank <= axes[0] < rank or batch_dims not in (0, 1):
        return
    axis, is_one = axes[0] % rank, len(shape) == batch_dims
    count = 1 if is_one else shape[-1] if len(shape) == batch_dims + 1 else None
    # More indices than places would be more work, so against an unknown size only one is trusted to be less.
    if not isinstance(count, int) or axis < batch_dims:
        return
    if count != 1 and not isinstance((node.inputs[0].shape or ())[axis], int):
        return

    def take(build: Builder, x: Value, along: int) -> Value:
        return build.GatherV2(x, build.ExpandDims(indices, -1) if is_one else indices, along, batch_dims=batch_dims)

    def finish(build: Builder, x: Value) -> Value:
        return build.Squeeze(x, squeeze_dims=[axis]) if is_one else x

    yield Selection(axis, count, take, finish, not batch_dims and indices.fact.ints == (0,), bool(batch_dims))

"""Rewrites the constants that spell out an input's old size, so that they take the size from the tensor at hand."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.differences import Differences, Misfit, dims_of

_STAND_IN = 1009
"""A prime, for a size that was open all along."""


def rewrite(node: Node, differences: Differences) -> bool:
    """Returns whether the node needs no further check. Raises Misfit if it has a size that cannot be placed."""
    if node.op == "Reshape":
        return _reshape(node, differences)
    if node.op in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
        _transposed_convolution(node, differences)
    elif node.op == "Slice":
        _slice(node, differences)
    elif node.op == "StridedSlice":
        _strided_slice(node, differences)
    return False


def _fixed(value: Value, differences: Differences) -> list[int] | None:
    """The elements of a list of sizes, if they have not followed the change."""
    ints = value.fact.ints
    sizes = None if ints is None else list(ints)
    return sizes if ints == differences.elements(value) else None


def _set_input(node: Node, index: int, value: Value) -> None:
    inputs = node.inputs
    node.graph.update(node, inputs=[*inputs[:index], value, *inputs[index + 1 :]])


def _size(build: Builder, x: Value, axis: int, like: Value) -> Value:
    return build.StridedSlice(build.Shape(x, out_type=like.dtype), [axis], [axis + 1], [1], shrink_axis_mask=1)


def _reshape(node: Node, differences: Differences) -> bool:
    x, shape = node.inputs
    target, old = _fixed(shape, differences), differences.old(x)
    if x in differences.untracked:
        if target is not None and (-1 not in target or target[:1] == [1]):
            raise Misfit(node, "may have the old size in its shape, and its input's shape is not known")
        return False
    if old is None:
        return False
    before = [_STAND_IN if size is None else size for size in old]
    if target is None:
        return _computed_reshape(node, before, differences)
    rest = math.prod(size for size in target if size != -1)
    after = [math.prod(before) // max(rest, 1) if size == -1 else size for size in target]
    if (places := _places(x, before, after, differences)) is None:
        raise Misfit(node, "has a shape in which it is not clear where the changed size belongs")
    moved = set(places.values())
    if len(moved) == 1 and (None not in old or -1 not in target or target[min(moved)] == -1):
        sizes = [-1 if place in moved else size for place, size in enumerate(after)]
        if sizes != target:
            _set_input(node, 1, node.graph.builder(node).constant(sizes, shape.dtype))
    else:
        build, parts = node.graph.builder(node), list[Any](target)
        for place in sorted(moved - {target.index(-1) if -1 in target else None}):
            axes = [axis for axis in places if places[axis] == place]
            common = math.gcd(after[place], whole := math.prod(before[axis] for axis in axes))
            size = functools.reduce(build.Mul, [_size(build, x, axis, shape) for axis in axes])
            size = size if after[place] == common else build.Mul(size, after[place] // common)
            parts[place] = size if whole == common else build.FloorDiv(size, whole // common)
        _set_input(node, 1, build.Pack(parts, T=shape.dtype))
    _note_merges(node, before, after, places, differences)
    return True


def _computed_reshape(node: Node, before: list[int], differences: Differences) -> bool:
    """Its shape follows from other tensors, so it has only to fit."""
    x, given, made = node.inputs[0], dims_of(node.inputs[0]), dims_of(node.output)
    counts = [math.prod(size or 0 for size in dims or (0,)) for dims in (given, made)]
    if all(counts) and counts[0] != counts[1]:
        raise Misfit(node, "has the old size in its shape")
    after = [_STAND_IN if size is None else size for size in differences.old(node.output) or ()]
    _note_merges(node, before, after, _places(x, before, after, differences) or {}, differences)
    return all(counts) or bool(differences.axes(node.output))


def _span(x: Value, axis: int, before: Sequence[int], differences: Differences) -> tuple[int, int] | None:
    """How many elements lie outside a changed size, and how many inside it, in the order of memory."""
    factors = differences.factors(x, axis, (1, 1))
    return factors and (math.prod(before[:axis]) * factors[0], math.prod(before[axis + 1 :]) * factors[1])


def _places(x: Value, before: list[int], after: list[int], differences: Differences) -> dict[int, int] | None:
    """For each changed axis of a reshape's input, the axis of its output that holds all of it."""
    places = {}
    bounds = [(math.prod(after[:place]), math.prod(after[place + 1 :])) for place in range(len(after))]
    for axis in differences.axes(x) if math.prod(before) == math.prod(after) > 0 else ():
        if (span := _span(x, axis, before, differences)) is None:
            return None
        found = [place for place, bound in enumerate(bounds) if bound == span]
        # An op such as SpaceToBatchND may have put another factor into the leading axis, at a place that is not known.
        if not found and (axis or differences.factors(x, axis, None)):
            found = [place for place, (out, within) in enumerate(bounds) if not (span[0] % out or span[1] % within)]
        # A size of 1 fits in several places. A leading one is a batch, and stays in front.
        if not found or (len(found) > 1 and (axis or span[0] > 1)):
            return None
        places[axis] = found[0]
    return places or None


def _note_merges(
    node: Node, before: list[int], after: list[int], places: dict[int, int], differences: Differences
) -> None:
    x, y = node.inputs[0], node.output
    for place in differences.axes(y):
        spans = [_span(x, axis, before, differences) for axis in places if places[axis] == place]
        factors = None
        if spans and spans[0] and spans[-1]:
            factors = spans[0][0] // math.prod(after[:place]), spans[-1][1] // math.prod(after[place + 1 :])
        differences.note_merge(differences.size(y, place), (dims_of(y) or ())[place], factors)


def _transposed_convolution(node: Node, differences: Differences) -> None:
    shape, _, x = node.inputs
    sizes = _fixed(shape, differences)
    if sizes and len(sizes) > 2 and differences.axes(x) == [0]:
        build = node.graph.builder(node)
        _set_input(node, 0, build.Pack([_size(build, x, 0, shape), *sizes[1:]]))


def _slice(node: Node, differences: Differences) -> None:
    """A slice that took all of an axis goes on taking all of it."""
    x, begin, size = node.inputs
    starts, lengths = _fixed(begin, differences), _fixed(size, differences)
    if starts and lengths:
        whole = [
            axis for axis in differences.axes(x) if (starts[axis], lengths[axis]) == (0, differences.size(x, axis))
        ]
        if whole:
            sizes = [-1 if axis in whole else length for axis, length in enumerate(lengths)]
            _set_input(node, 2, node.graph.builder(node).constant(sizes, size.dtype))


def _plain_indices(node: Node, differences: Differences) -> list[tuple[int, int, int]]:
    """The begin, end and stride for each axis of a StridedSlice, if they are constant and stand at their axes."""
    lists = [_fixed(value, differences) or [] for value in node.inputs[1:]]
    is_plain = not node.attrs["ellipsis_mask"] and not node.attrs["new_axis_mask"]
    return list(zip(*lists, strict=False)) if is_plain else []


def _strided_slice(node: Node, differences: Differences) -> None:
    x, indices, attrs = node.inputs[0], _plain_indices(node, differences), node.attrs
    whole = [
        axis
        for axis in differences.axes(x)
        if indices[axis : axis + 1] == [(0, differences.size(x, axis), 1)] and not attrs["shrink_axis_mask"] >> axis & 1
    ]
    if whole:
        node.graph.update(node, attrs={"end_mask": attrs["end_mask"] | sum(1 << axis for axis in whole)})


def picks_an_end(node: Node, differences: Differences) -> bool:
    """Whether a StridedSlice loses changed axes only by taking their first or last element, as one of several."""
    x, indices, shrunk = node.inputs[0], _plain_indices(node, differences), node.attrs["shrink_axis_mask"]
    picked = [
        axis
        for axis in differences.axes(x)
        if shrunk >> axis & 1 and axis < len(indices) and indices[axis][0] in (0, -1) and differences.size(x, axis) != 1
    ]
    return len(picked) + len(differences.axes(node.output)) == len(differences.axes(x))

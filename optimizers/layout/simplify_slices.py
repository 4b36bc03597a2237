"""Remove slices, splits, tiles, pads, reversals and gathers that do nothing, or that take back a part of a join.

Slices that between them cover an axis become one Split, SplitV or Unpack.

Before:
    a = Placeholder(dtype=float32, shape=<2, 3>)
    b = Placeholder(dtype=float32, shape=<2, 3>)
    both = Pack(a, b)
    second = StridedSlice(both, [1], [2], [1], shrink_axis_mask=1)
    whole = Slice(second, [0, 0], [-1, 3])
    y = Tanh(whole)
After:
    b = Placeholder(dtype=float32, shape=<2, 3>)
    y = Tanh(b)
"""

import functools

import numpy as np

from optihost import Array, Builder, Graph, Item, Node, Trait, Value, op_info, ops_with, shapes
from optihost.kernels import FIRST_INPUT, SOURCE
from optihost.patterns import const, op, rule, rules, var

from ._cuts import Cut, cuts_of, merge_into_splits
from ._joins import carries_gradient, joined, lines_up, split_up

slicing = op(Trait.SLICE)


@rule(slicing(var.x, ...), local="shapes")
def whole_slice(root: Node, x: Value) -> Value | None:
    return x if cuts_of(root) == [] else None


@rule(op(Trait.SPLIT)(..., num_split=1))
def split_in_one(root: Node) -> Value | None:
    found = split_up(root)
    return None if found is None else found[0]


@rule(op.Tile(var.x, const.multiples), local="shapes")
def tile_once(x: Value, multiples: Array) -> Value | None:
    return x if multiples.shape == (x.fact.rank,) and (multiples == 1).all() else None


@rule(op("Pad", "MirrorPad")(var.x, const.paddings) | op.PadV2(var.x, const.paddings, var.filler), local="shapes")
def empty_padding(x: Value, paddings: Array, filler: Value | None) -> Value | None:
    if paddings.any() or paddings.shape != (x.fact.rank, 2) or (filler is not None and filler.shape != ()):
        return None
    return x


@rule(op.Pad(op.Pad(var.x, const.inner), const.outer))
def merge_paddings(build: Builder, x: Value, inner: Array, outer: Array) -> Value | None:
    """The kernel takes any number of axes if few are padded, so the sum may be too much for it."""
    if inner.shape != outer.shape or not all(((each >= 0) & (each < 2**30)).all() for each in (inner, outer)):
        return None
    return build.Pad(x, inner + outer) if op_info("Pad").runs_on_cpu(inner.size // 2) else None


def _reversed_axes(x: Value, axes: Array) -> set[int] | None:
    """The axes that a reversal changes, if it is sure to succeed."""
    shape = x.shape
    found = {shapes.axis(axis, x.fact.rank) for axis in axes.ravel().tolist()}
    if shape is None or axes.ndim != 1 or None in found or len(found) != len(axes):
        return None
    return {axis for axis in found if axis is not None and shape[axis] != 1}


@rule(op.ReverseV2(var.x, const.axes), local="shapes")
def empty_reversal(x: Value, axes: Array) -> Value | None:
    return x if _reversed_axes(x, axes) == set() else None


@rule(op.ReverseV2(op.ReverseV2(var.x, const.inner), const.outer))
def merge_reversals(build: Builder, x: Value, inner: Array, outer: Array) -> Value | None:
    first, second = _reversed_axes(x, inner), _reversed_axes(x, outer)
    if first is None or second is None:
        return None
    return x if first == second else build.ReverseV2(x, sorted(first ^ second))


@rule(op.BroadcastTo(var.x, var.shape), local="shapes")
def broadcast_to_own_shape(x: Value, shape: Value) -> Value | None:
    return x if shape.fact.rank == 1 and shapes.same(shape.fact.elements, x.shape) else None


@rule(op.GatherV2(var.x, const.indices, const.axis, batch_dims=0), local="shapes")
def gather_of_everything(x: Value, indices: Array, axis: Array) -> Value | None:
    shape, index = x.shape, shapes.axis(axis, x.fact.rank)
    if shape is None or index is None or indices.shape != (shape[index],):
        return None
    return x if indices[:1].sum() == 0 and np.array_equal(indices, np.arange(len(indices))) else None


_unique = op.Unique(var.ids).shared().named("unique")


@rule(op.GatherV2(op.GatherV2(var.table, _unique, const.axis, batch_dims=0), _unique[1], const.axis, batch_dims=0))
def gather_of_unique(build: Builder, root: Node, item: Item, table: Value, ids: Value, axis: Array) -> Value | None:
    """Looking up each distinct id and spreading the rows out again is looking up the ids."""
    if axis.shape != () or axis != 0 or ids.fact.rank != 1 or item.trainable:
        return None
    return build.GatherV2(table, ids, root.inputs[2])


# A part of a join


def _parts(join: Node, item: Item) -> tuple[list[Value], int] | None:
    """The parts and the axis of a concat or a Pack, if it is sure to succeed and may be skipped."""
    found = joined(join)
    if found is None or (len(found[0]) > 1 and carries_gradient(item, join.output)):
        return None
    is_sound = all(shapes.same(part, found[0][0]) for part in found[0]) if join.op == "Pack" else lines_up(*found)
    return found if is_sound else None


_pack = op.Pack(...).shared().named("join")
_concat = op(Trait.CONCAT)(...).shared().named("join")


@rule(op.Unpack(_pack))
def unpack_of_pack(root: Node, item: Item, join: Node) -> list[Value] | None:
    parts, axis = _parts(join, item) or ([], -1)
    return (
        parts
        if (len(parts), axis) == (root.attrs["num"], shapes.axis(root.attrs["axis"], join.output.fact.rank))
        else None
    )


@rule(op.Split(var._, _concat) | op.SplitV(_concat, ...))
def split_of_concat(root: Node, item: Item, join: Node) -> list[Value] | None:
    parts, axis = (root.attrs["num_split"] == join.attrs["N"] and _parts(join, item)) or ([], -1)
    return parts if split_up(root) == (join.output, axis) and all(map(shapes.same, parts, root.outputs)) else None


def _parts_by_cut(join: Node, item: Item) -> dict[Cut, Value]:
    """Each part, by the cut that takes it out again."""
    (parts, axis), start, cuts = _parts(join, item) or ([], 0), 0, {}
    for part in parts:
        if not isinstance(size := 1 if join.op == "Pack" else (part.shape or ())[axis], int):
            break
        cuts[Cut(axis, start, start + size, shrinks=join.op == "Pack")] = part
        start += size
    return cuts


_cut_of_join = slicing(_pack | _concat, ...) | op.GatherV2(_pack, const.index, const.axis, batch_dims=0)


def _take_parts(graph: Graph, item: Item) -> None:
    """A join may have thousands of parts with a slice for each, so it is read once for all of them."""
    parts_of = functools.cache(lambda join: _parts_by_cut(join, item))
    for match in _cut_of_join.find(graph):
        node, join, index = match.root, match["join"], match["index"]
        if index is None:
            cuts = cuts_of(node) if node.is_alive else None
        else:
            axis = shapes.axis(match["axis"], join.output.fact.rank)
            cuts = None if index.ndim or axis is None else [Cut(axis, int(index), int(index) + 1, shrinks=True)]
        if cuts and len(cuts) == 1 and join.is_alive and (part := parts_of(join).get(cuts[0])) and part.node.is_alive:
            graph.replace(node, part, rule="part_of_join")


_apply_rules = rules(
    *(whole_slice, split_in_one, tile_once, empty_padding, merge_paddings, empty_reversal, merge_reversals),
    *(broadcast_to_own_shape, gather_of_everything, gather_of_unique, unpack_of_pack, split_of_concat),
)


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    _take_parts(graph, item)
    rows, tables = graph.rows(*ops_with(Trait.SLICE)), graph.tables
    sources = tables.edges[tables.nodes[rows, FIRST_INPUT], SOURCE]
    shared = rows[np.bincount(sources)[sources] > 1]
    merge_into_splits(graph, list(dict.fromkeys(graph.node(row).inputs[0] for row in shared.tolist())))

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

import numpy as np

from optihost import Array, Builder, Graph, Item, Node, Value
from optihost.kernels import FIRST_INPUT, SOURCE
from optihost.patterns import const, op, rule, rules, var

from ..algebra._operands import axis_of, needs_gradient, same_shape
from ..schedule import scheduled
from ._cuts import Cut, cuts_of, merge_into_splits
from ._joins import CONCATS, SPLITS, joined, lines_up, split_up

slicing = op("Slice", "StridedSlice")


optihost_describe = scheduled(__name__)


@rule(slicing(var.x, ...), local=True)
def whole_slice(root: Node, x: Value) -> Value | None:
    return x if cuts_of(root) == [] else None


@rule(op(*SPLITS)(..., num_split=1))
def split_in_one(root: Node) -> Value | None:
    found = split_up(root)
    return None if found is None else found[0]


@rule(op.Tile(var.x, const.multiples), local=True)
def tile_once(x: Value, multiples: Array) -> Value | None:
    return x if multiples.shape == (x.fact.rank,) and (multiples == 1).all() else None


@rule(op("Pad", "MirrorPad")(var.x, const.paddings) | op.PadV2(var.x, const.paddings, var.filler), local=True)
def empty_padding(root: Node, x: Value, paddings: Array, filler: Value | None) -> Value | None:
    if paddings.any() or paddings.shape != (x.fact.rank, 2) or (filler is not None and filler.shape != ()):
        return None
    return x


@rule(op.Pad(op.Pad(var.x, const.inner), const.outer))
def merge_paddings(build: Builder, x: Value, inner: Array, outer: Array) -> Value | None:
    if inner.shape != outer.shape or not all(((each >= 0) & (each < 2**30)).all() for each in (inner, outer)):
        return None
    return build.Pad(x, inner + outer)


def _reversed_axes(x: Value, axes: Array) -> set[int] | None:
    """The axes that a reversal changes, if it is sure to succeed."""
    shape = x.shape
    found = {axis_of(axis, x.fact.rank) for axis in axes.ravel().tolist()}
    if shape is None or axes.ndim != 1 or None in found or len(found) != len(axes):
        return None
    return {axis for axis in found if axis is not None and shape[axis] != 1}


@rule(op.ReverseV2(var.x, const.axes), local=True)
def empty_reversal(x: Value, axes: Array) -> Value | None:
    return x if _reversed_axes(x, axes) == set() else None


@rule(op.ReverseV2(op.ReverseV2(var.x, const.inner), const.outer))
def merge_reversals(build: Builder, x: Value, inner: Array, outer: Array) -> Value | None:
    first, second = _reversed_axes(x, inner), _reversed_axes(x, outer)
    if first is None or second is None:
        return None
    return x if first == second else build.ReverseV2(x, sorted(first ^ second))


@rule(op.BroadcastTo(var.x, var.shape), local=True)
def broadcast_to_own_shape(x: Value, shape: Value) -> Value | None:
    return x if shape.fact.rank == 1 and same_shape(shape.fact.elements, x.shape) else None


@rule(op.GatherV2(var.x, const.indices, const.axis, batch_dims=0), local=True)
def gather_of_everything(x: Value, indices: Array, axis: Array) -> Value | None:
    shape, index = x.shape, axis_of(axis, x.fact.rank)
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


def _packed(pack: Node, axis: int | None, item: Item) -> list[Value] | None:
    """The parts of a Pack along this axis, if it is sure to succeed and may be skipped."""
    parts = pack.inputs
    if axis is None or axis != axis_of(pack.attrs["axis"], pack.output.fact.rank):
        return None
    if len(parts) > 1 and needs_gradient(item, parts[0]):
        return None
    shape = parts[0].shape
    return parts if all(part == parts[0] or same_shape(part.shape, shape) for part in parts) else None


_pack = op.Pack(...).shared().named("pack")
_concat = op(*CONCATS)(...).shared().named("concat")


@rule(op.StridedSlice(_pack, ...))
def slice_of_pack(root: Node, item: Item, pack: Node) -> Value | None:
    cuts = cuts_of(root)
    if cuts is None or len(cuts) != 1 or not cuts[0].shrinks:
        return None
    parts = _packed(pack, cuts[0].axis, item)
    return None if parts is None else parts[cuts[0].start]


@rule(op.GatherV2(_pack, const.index, const.axis, batch_dims=0))
def gather_of_pack(item: Item, pack: Node, index: Array, axis: Array) -> Value | None:
    parts = None if index.ndim else _packed(pack, axis_of(axis, pack.output.fact.rank), item)
    return parts[int(index)] if parts and 0 <= index < len(parts) else None


@rule(op.Unpack(_pack))
def unpack_of_pack(root: Node, item: Item, pack: Node) -> list[Value] | None:
    parts = _packed(pack, axis_of(root.attrs["axis"], pack.output.fact.rank), item)
    return parts if parts and len(parts) == root.attrs["num"] else None


@rule(slicing(_concat, ...))
def slice_of_concat(root: Node, item: Item, concat: Node) -> Value | None:
    cuts, found = cuts_of(root), joined(concat)
    if cuts is None or len(cuts) != 1 or found is None or needs_gradient(item, root.output):
        return None
    (parts, axis), start = found, 0
    for part in parts if lines_up(parts, axis) else ():
        size = (part.shape or ())[axis]
        if not isinstance(size, int):
            break
        if cuts[0] == Cut(axis, start, start + size):
            return part
        start += size
    return None


@rule(op.Split(var._, _concat) | op.SplitV(_concat, ...))
def split_of_concat(root: Node, item: Item, concat: Node) -> list[Value] | None:
    split, found = split_up(root), joined(concat)
    if split is None or found is None or split[1] != found[1] or len(found[0]) != len(root.outputs):
        return None
    if needs_gradient(item, root.output) or not lines_up(*found):
        return None
    pairs = zip(found[0], root.outputs, strict=True)
    return found[0] if all(same_shape(part.shape, piece.shape) for part, piece in pairs) else None


_apply_rules = rules(
    whole_slice,
    split_in_one,
    tile_once,
    empty_padding,
    merge_paddings,
    empty_reversal,
    merge_reversals,
    broadcast_to_own_shape,
    gather_of_everything,
    gather_of_unique,
    slice_of_pack,
    gather_of_pack,
    unpack_of_pack,
    slice_of_concat,
    split_of_concat,
)


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    rows, tables = graph.rows("Slice", "StridedSlice"), graph.tables
    sources = tables.edges[tables.nodes[rows, FIRST_INPUT], SOURCE]
    shared = rows[np.bincount(sources)[sources] > 1]
    merge_into_splits(graph, list(dict.fromkeys(graph.node(row).inputs[0] for row in shared.tolist())))

"""Join the sparse features that are parsed from one batch of examples, and work on all of their entries at once.

Features that are filled to a fixed width become one dense tensor, which `batch_chains` can then take. Lists that are
embedded at one width get one segment sum or mean of a joined table, and the elementwise ops that lead to their ids run
once. Lookups in different hash tables stay apart.

A feature with too many values still raises, and so does an id outside its own table. Features are joined only if the
same outputs need them.

Flags: --set batch_parsed.min_saving=-20
Before:
    x = Placeholder(dtype=string, shape=<?>)
    none = Const(string[0]{})
    one = Const(string[]{"a"})
    two = Const(string[]{"b"})
    p = ParseExample(x, none, one, two, Nsparse=2, sparse_types=[int64, int64], Tdense=[], dense_shapes=[])
    batch = Size(x, out_type=int64)
    shape = Pack(batch, int64[]{1})
    a = SparseToDense(p, shape, p:2, int64[]{0})
    b = SparseToDense(p:1, shape, p:3, int64[]{0})
    y = Sub(a, b)
After:
    x = Placeholder(dtype=string, shape=<?>)
    none = Const(string[0]{})
    one = Const(string[]{"a"})
    two = Const(string[]{"b"})
    p = ParseExample(x, none, one, two, Nsparse=2, sparse_types=[int64, int64], Tdense=[], dense_shapes=[])
    at = ConcatV2(p, p:1, int32[]{0})
    each = ShapeN(p, p:1, out_type=int64)
    both = Pack(each, each:1)
    counts = StridedSlice(both, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
    ends = Cumsum(counts, int32[]{0})
    e = ExpandDims(ends, int32[]{0})
    rows = StridedSlice(at, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
    total = Size(rows, out_type=int64)
    places = Range(int64[]{0}, total, int64[]{1})
    q = ExpandDims(places, int32[]{0})
    found = UpperBound(e, q, out_type=int64)
    lanes = Reshape(found, int32[1]{-1})
    column = ExpandDims(lanes, int32[]{1})
    batch = Size(x, out_type=int64)
    step = Pack(batch, int64[]{0})
    moves = Mul(column, step)
    moved = AddV2(at, moves)
    height = Mul(batch, int64[]{2})
    shape = Pack(height, int64[]{1})
    values = ConcatV2(p:2, p:3, int32[]{0})
    dense = SparseToDense(moved, shape, values, int64[]{0})
    sizes = Pack(int64[]{2}, batch, int64[]{1})
    stacked = Reshape(dense, sizes)
    parts = Unpack(stacked, num=2)
    a = Identity(parts)
    b = Identity(parts:1)
    y = Sub(a, b)
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optihost import Builder, DType, Graph, Item, Node, Size, Trait, Value, closure, ops_with, shapes
from optihost.patterns import Pattern, op, var

from ..reading.cpu import CpuKernels
from ._bounds import bounds
from ._entries import COMBINERS, PARSERS, first_column, first_column_of, parsed_parts, run_numbers
from ._plan import is_elementwise, with_joined_tables

_MAX_WIDTH = 256
_SLOW_OP = 2
"""SparseToDense and the segment ops take as long as this many small ops."""


@dataclass(frozen=True)
class Options:
    min_saving: int = 2
    """Join features only where that saves at least the time of this many small ops."""


class _Feature(NamedTuple):
    root: Node
    """The op that makes it dense."""
    indices: Value
    values: Value
    kind: Hashable
    """Equal for the features that one such op could serve."""
    drops_negatives: bool = False


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if not len(graph.rows(*PARSERS)):
        return
    for group in _groups(graph, item, [*_filled(graph), *_embedded(graph)]):
        runs = [list(range(len(group)))]
        if group[0].root.op != "SparseToDense":
            runs = with_joined_tables({place: each.root for place, each in enumerate(group)})
        for run in runs:
            if len(run) > 1:
                _join([group[place] for place in run], options)


def _is_whole(indices: Value, values: Value, rows: Sequence[int | Size | None]) -> bool:
    """Whether there is a value for each parsed entry, and a row for each example."""
    parts = parsed_parts(indices)
    return bool(parts and shapes.same(values, parts[0]) and shapes.same(rows, indices.node.inputs[0]))


def _filled(graph: Graph) -> Iterator[_Feature]:
    for node in graph.nodes("SparseToDense"):
        indices, shape, values, default = node.inputs
        sizes = shape.fact.elements
        if sizes is None or len(sizes) != 2 or not isinstance(sizes[1], int) or not 0 < sizes[1] <= _MAX_WIDTH:
            continue
        if node.is_pure and default.tensor is not None and _is_whole(indices, values, sizes[:1]):
            yield _Feature(node, indices, values, (sizes[1], default.tensor))


def _bag() -> Pattern:
    """An embedded list, as `simplify_features` leaves it."""
    combine = op(*(f"{name}WithNumSegments" for name in COMBINERS))
    kept = op.Reshape(op.Where(var.ids >= 0), [-1]).named("kept")
    ids, indices = (op.GatherV2(each, kept, 0, batch_dims=0) for each in (var.ids, var.indices))
    pruned = combine(var.table, ids, first_column_of(indices), var.count)
    return pruned | combine(var.table, var.ids, first_column_of(var.indices), var.count)


def _embedded(graph: Graph) -> Iterator[_Feature]:
    for match in _bag().find(graph, shared=True):
        table, ids, indices = match["table"], match["ids"], match["indices"]
        sizes = table.fact.static_shape
        if table.tensor is None or sizes is None or len(sizes) != 2 or not 0 < sizes[1] <= _MAX_WIDTH:
            continue
        if match.root.inputs[2].dtype in (DType.int32, DType.int64) and _is_whole(
            indices, ids, match["count"].fact.elements or ()
        ):
            prunes = match["kept"] is not None
            yield _Feature(match.root, indices, ids, (sizes[1], ids.dtype, prunes), prunes)


def _groups(graph: Graph, item: Item, features: list[_Feature]) -> list[list[_Feature]]:
    """The features of one kind that run in the same requests."""
    if len(features) < 2:
        return []
    branches = graph.branches if len(graph.rows(*ops_with(Trait.SWITCH))) else None
    kernels, groups = CpuKernels(graph, item), dict[Hashable, list[_Feature]]()
    needs = {}
    for function in {each.root.function for each in features}:
        ends = function.result_nodes if function else [graph[name] for name in item.nodes_to_preserve]
        needs[function] = [graph.reachable(np.array([end.row]), past_feeds=False) for end in ends]
    for each in features:
        root, parser = each.root, each.indices.node
        if not kernels.run(root):
            continue
        if branches is None or branches.context(root) == branches.context(parser):
            needed_by = tuple(bool(mask[root.row]) for mask in needs[root.function])
            key = (parser, root.op, root.output.dtype, root.placement, each.kind, needed_by)
            groups.setdefault(key, []).append(each)
    return list(groups.values())


def _only_serving(roots: list[Node]) -> dict[Node, None]:
    """The roots, and the pure nodes that have no other use."""
    found = dict.fromkeys(roots)
    pending = [each.node for root in roots for each in root.inputs]
    for node in pending:
        if node in found or not node.is_pure or node.is_preserved or node.control_users or node.op in PARSERS:
            continue
        if all(user in found for user in node.users):
            found[node] = None
            pending += [each.node for each in node.inputs]
    return found


class _Joined:
    """Builds ops on the entries of all features, which stand one feature after another."""

    def __init__(self, build: Builder, features: list[_Feature], private: dict[Node, None]) -> None:
        self._build, self._private, indices = build, private, [each.indices for each in features]
        self.batch = build.Size(indices[0].node.inputs[0], out_type=DType.int64)
        self.indices = build.ConcatV2(indices, 0)
        counts = first_column(build, build.Pack(build.node("ShapeN", indices, out_type=DType.int64).outputs))
        self.lanes = run_numbers(build, build.Cumsum(counts, 0), first_column(build, self.indices))
        """For each entry, the number of its feature."""
        self.read: list[Node] = []
        """The old nodes that the new ones read."""
        self._built: dict[tuple[Value, ...], Value] = {}

    def values(self, values: tuple[Value, ...]) -> Value:
        if values not in self._built:
            if self._run_as_one(values):
                columns = zip(*(each.node.inputs for each in values), strict=True)
                inputs = [self._scalars(each) if each[0].shape == () else self.values(each) for each in columns]
                self._built[values] = self._build.copy(values[0].node, inputs).output
            else:
                self.read += [each.node for each in values]
                self._built[values] = self._build.ConcatV2(values, 0)
        return self._built[values]

    def _scalars(self, values: tuple[Value, ...]) -> Value:
        self.read += [each.node for each in values]
        if len({each.tensor or each for each in values}) == 1:
            return values[0]
        return self._build.GatherV2(self._build.Pack(values), self.lanes, 0)

    def _run_as_one(self, values: tuple[Value, ...]) -> bool:
        first = values[0].node
        scalars = [each.shape == () for each in first.inputs]
        for value in values:
            node = value.node
            if node not in self._private or not is_elementwise(node) or node.control_inputs or value.dtype.is_float:
                return False
            if (node.op, node.attrs, node.placement) != (first.op, first.attrs, first.placement):
                return False
            for each, is_scalar in zip(node.inputs, scalars, strict=True):
                if not shapes.same(each, () if is_scalar else value):
                    return False
        return True


def _join(features: list[_Feature], options: Options) -> None:
    roots = [each.root for each in features]
    graph, private = roots[0].graph, _only_serving(roots)
    with graph.edit("filled_features" if roots[0].op == "SparseToDense" else "embedded_lists", roots[0]) as edit:
        build = edit.build
        joined = _Joined(build, features, private)
        wide, width = (_fill if roots[0].op == "SparseToDense" else _embed)(build, features, joined)
        stacked = build.Reshape(wide, build.Pack([build.constant(len(roots), DType.int64), joined.batch, width]))
        unpacked = build.node("Unpack", stacked, num=len(roots))
        kept, first_row = graph.upstream(joined.read), joined.batch.node.row
        built = closure([unpacked], lambda node: [each.node for each in node.inputs if each.node.row >= first_row])
        dropped = [node for node in private if node not in kept]
        saving = _work(dropped) - _work(list(built)) + (_SLOW_OP - 1) * (len(roots) - 1)
        if saving >= options.min_saving and not any(root in kept for root in roots):
            for root, value in zip(roots, unpacked.outputs, strict=True):
                edit.forward(root, value, instead_of=dropped)


def _work(nodes: list[Node]) -> int:
    return sum(node.op != "Const" for node in nodes)


def _fill(build: Builder, features: list[_Feature], joined: _Joined) -> tuple[Value, int]:
    _, shape, _, default = features[0].root.inputs
    width = (shape.fact.elements or ())[1]
    assert isinstance(width, int)
    moves = build.ExpandDims(joined.lanes, 1) * build.Pack([joined.batch, 0])
    size = build.Pack([joined.batch * len(features), width])
    values = joined.values(tuple(each.values for each in features))
    return build.SparseToDense(joined.indices + moves, size, values, default.tensor), width


def _embed(build: Builder, features: list[_Feature], joined: _Joined) -> tuple[Value, int]:
    first, tables = features[0], [each.root.inputs[0] for each in features]
    arrays = {table: np.asarray(table.constant) for table in tables}
    table, ids = tables[0], joined.values(tuple(each.values for each in features))
    ids = places = ids if ids.dtype is DType.int64 else build.Cast(ids, DstT=DType.int64)
    rows = first_column(build, joined.indices) + joined.lanes * joined.batch
    if len(arrays) > 1:
        starts = dict(zip(arrays, np.cumsum([0, *map(len, arrays.values())]).tolist(), strict=False))
        table = build.constant(np.concatenate(list(arrays.values())), table.dtype)
        # An id outside its own table must not land in a neighbour's.
        is_inside = ids < build.GatherV2(np.array([len(arrays[each]) for each in tables], np.int64), joined.lanes, 0)
        if not first.drops_negatives and any(bounds(each.values)[0] < 0 for each in features):
            is_inside &= ids >= 0
        moves = build.GatherV2(np.array([starts[each] for each in tables], np.int64), joined.lanes, 0)
        places = build.SelectV2(is_inside, ids + moves, -1)
    if first.drops_negatives:
        kept = build.Reshape(build.Where(ids >= 0), [-1])
        places, rows = build.GatherV2(places, kept, 0), build.GatherV2(rows, kept, 0)
    wide = build.node(first.root.op, table, places, rows, joined.batch * len(features)).output
    return wide, arrays[tables[0]].shape[1]

"""Spare feature columns and embeddings the ops that guard against what cannot happen.

An embedding column fills empty rows, drops negative ids and looks for unique ones, in over twenty ops. Where the entries
are known to be in order, it becomes one segment sum or mean. Where the feature is dense with one value to a row, it
becomes a plain lookup, and an indicator column loses its sparse tensor too, so that `batch_chains` can take them. A test
for negative ids goes where they are hashes or buckets. So do a choice whose condition is the same for all elements, the
arithmetic for a bincount's size where that is fixed, and a sparse reshape that changes nothing. A search in constant
boundaries becomes Bucketize.

Before:
    words = Placeholder(dtype=string, shape=<?, 1>)
    present = NotEqual(words, string[]{""})
    places = Where(present)
    values = GatherNd(words, places)
    ids = StringToHashBucketFast(values, num_buckets=10)
    shape = Shape(words, out_type=int64)
    y = SparseToDense(places, shape, ids, int64[]{-1})
After:
    words = Placeholder(dtype=string, shape=<?, 1>)
    present = NotEqual(words, string[]{""})
    ids = StringToHashBucketFast(words, num_buckets=10)
    chosen = SelectV2(present, ids, int64[]{-1})
    y = Identity(chosen)
"""

from typing import NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Edit, Graph, Item, Node, Trait, Value, closure, shapes
from optihost.patterns import Pattern, const, op, rule, rules, var

from ..reading.operands import raises_for_some_values
from ._bounds import bounds
from ._entries import COMBINERS, first_column, first_column_of, parsed_parts
from ._plan import is_sorted, only_computes

_MAX_STEPS = 12
_MAX_DEPTH = 4


def _wrapped_negatives() -> Pattern:
    """How Keras 3 lets an index count from the end."""
    return op.SelectV2(var.ids < 0, var.ids + const.size, var.ids)


def _embedding() -> Pattern:
    """`tf.nn.safe_embedding_lookup_sparse` without weights, from where it fills the empty rows."""
    filled = op.SparseFillEmptyRows(var.indices, var.ids, var.shape, 0).named("fill")
    unique = op.Unique(filled[1]).named("unique")
    vectors = op.GatherV2(var.table, unique, 0, batch_dims=0) | op.Gather(var.table, unique)
    combine, rows = op(*COMBINERS), first_column_of(filled)
    combined = combine(vectors, unique[1], rows) | combine(var.table, filled[1], rows)
    is_empty = op.Tile(op.Reshape(filled[2], [-1, 1]), const._.where(lambda multiples: multiples.flat[0] == 1))
    return op.Select(is_empty.optional(), op.ZerosLike(var.combined), combined.named("combiner"))


@rule(op.Minimum(var.limit, op.Maximum(var.least, var.x)).where(lambda node: node.output.dtype.is_integer))
def fixed_size(limit: Value, least: Value, x: Value) -> Value | None:
    """`tf.math.bincount` clips the size that it works out, even if both limits are the same."""
    is_fixed = limit == least or (limit.tensor is not None and limit.tensor == least.tensor)
    return limit if is_fixed and shapes.fits(x, limit) else None


@rule(op(Trait.SELECT)(var.condition, var.chosen, var.other))
def uniform_choice(root: Node, condition: Value, chosen: Value, other: Value) -> Value | None:
    """tf.Transform spreads one test of a constant over a whole feature, and then chooses by it."""
    answer = _uniform(condition, _MAX_DEPTH)
    if answer is None or not shapes.same(chosen, other) or not shapes.same(condition, chosen):
        return None
    return chosen if answer else other


def _uniform(value: Value, depth: int) -> Array | None:
    """The one number that all elements of a value are."""
    node = value.node
    if value.constant is not None:
        return value.constant if value.shape == () else None
    if not node.is_pure or not depth or value.dtype is DType.string:
        return None
    if node.op in ("ZerosLike", "OnesLike"):
        return np.array(node.op == "OnesLike", value.dtype.numpy) if value.dtype.is_float else None
    if node.op != "Cast" and not node.has(Trait.ADD):
        return None
    inputs = []
    for each in node.inputs:
        if (number := _uniform(each, depth - 1)) is None:
            return None
        inputs.append(number)
    outputs = node.graph.evaluate(node, inputs)
    return outputs[0] if outputs else None


@rule(op.Reshape(op.UpperBound(const.boundaries, op.Reshape(var.x, [1, -1]).shared()), var.shape))
def search_as_buckets(build: Builder, root: Node, boundaries: Array, x: Value, shape: Value) -> Value | None:
    """`tf.searchsorted` from the right is what Bucketize does, which needs no reshapes and can be batched."""
    if x.dtype is not DType.float32 or boundaries.ndim != 2 or len(boundaries) != 1 or not is_sorted(boundaries[0]):
        return None
    found = build.Bucketize(x, boundaries=boundaries[0].tolist())
    return build.Reshape(found if root.output.dtype is DType.int32 else build.Cast(found, DstT=DType.int64), shape)


_apply_rules = rules(fixed_size, uniform_choice, search_as_buckets)


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    if len(graph.rows("SelectV2")) and len(graph.rows("Less")):
        for match in _wrapped_negatives().find(graph, shared=True):
            ids = match["ids"]
            if ids.dtype.is_integer and bounds(ids)[0] >= 0 and shapes.same(ids, match.root.output):
                graph.replace(match.root, ids, rule="never_negative")
    for node in graph.nodes("SparseReshape"):
        _keep_sparse_shape(node)
    replacements: dict[Node, Node] = {}
    if len(graph.rows("SparseFillEmptyRows")):
        for match in _embedding().find(graph, shared=True):
            if match["combined"] == match["combiner"].output:
                _shorten_embedding(match.root, match["combiner"], match["fill"], match["table"], replacements)
    for node in graph.nodes("SparseToDense"):
        _keep_dense(node, replacements)
    # All at once, because one node may have control edges from the lookups of every feature.
    if replacements := {
        old: new for old, new in replacements.items() if new.is_alive and (old.control_users or old.is_preserved)
    }:
        with graph.edit("feature_controls", next(iter(replacements))) as edit:
            edit.move_control_users(replacements)


def _keep_sparse_shape(node: Node) -> None:
    """A matrix that keeps its number of rows keeps its entries where they are."""
    if not node.is_alive or not _inputs(node.output, "SparseReshape"):
        return
    indices, shape, new = node.inputs
    before, after = shape.fact.elements or (), new.fact.elements or ()
    if len(before) != 2 or len(after) != 2 or not shapes.same(before[:1], after[:1]):
        return
    copied = op.Pack(var._, op.GatherV2(var.shape, 1, 0)).match(new, shared=True)
    if after[1] == -1 or shapes.same(before, after) or (copied is not None and copied["shape"] == shape):
        with node.graph.edit("same_sparse_shape", node) as edit:
            for old, value in zip(node.outputs, (indices, shape), strict=True):
                if old.users:
                    edit.reroute(old, value)


class _Sparse(NamedTuple):
    """A sparse matrix whose entries are in the order of their rows."""

    indices: Value
    ids: Value
    shape: Value
    drops_negatives: bool = False


def _inputs(value: Value, name: str, port: int = 0) -> list[Value]:
    node = value.node
    return node.inputs if node.op == name and value.port == port and node.is_pure and not node.control_inputs else []


def _mask(places: Value) -> Value | None:
    """The booleans whose true places these are. Where also takes numbers, which SelectV2 does not."""
    return next((each for each in _inputs(places, "Where") if each.dtype is DType.bool), None)


def _as_given(indices: Value, ids: Value, shape: Value) -> _Sparse | None:
    """The matrix before its negative ids were dropped and it was reshaped to the shape that it had."""
    drops_negatives = False
    match _inputs(indices, "GatherV2"), _inputs(ids, "GatherV2"):
        case [all_indices, kept, axis], [all_ids, same, other] if kept == same and axis.number == other.number == 0:
            [places, _] = _inputs(kept, "Reshape") or [kept, kept]
            [test] = _inputs(places, "Where") or [places]
            compared = _inputs(test, "GreaterEqual")
            if compared[:1] != [all_ids] or compared[1].number != 0 or not shapes.same(kept, (places.shape or ())[:1]):
                return None
            indices, ids, drops_negatives = all_indices, all_ids, True
    while reshaped := _inputs(indices, "SparseReshape"):
        old, new = (each.fact.elements or () for each in reshaped[1:])
        if shape != indices.node.outputs[1] or len(old) != 2 or len(new) != 2 or not shapes.same(old[:1], new[:1]):
            return None
        indices, shape = reshaped[:2]
    if parts := parsed_parts(indices):
        is_whole = shape == parts[1] and shapes.same(ids, parts[0])
    else:
        mask = _mask(indices)
        is_whole = mask is not None and shapes.same(mask, shape.fact.elements)
        is_whole = is_whole and shapes.same(ids, (indices.shape or ())[:1])
    return (
        _Sparse(indices, ids, shape, drops_negatives and bounds(ids)[0] < 0)
        if is_whole and shape.shape == (2,)
        else None
    )


def _shorten_embedding(root: Node, combiner: Node, fill: Node, table: Value, replacements: dict[Node, Node]) -> None:
    graph, sizes = root.graph, table.fact.static_shape
    dropped = closure([root], lambda node: [] if node == fill else [e.node for e in node.inputs if e != table])
    if not sizes or len(sizes) != 2 or not sizes[0] or not fill.inputs[1].dtype.is_integer:
        return
    # Folding a shape leaves a control edge from the op that had it. Any other control edge must stay.
    if any(other not in dropped for node in dropped for other in node.control_inputs):
        return
    sparse = _as_given(*fill.inputs[:3])
    if sparse is None:
        return
    with graph.edit("short_embedding", root) as edit:
        build, source = edit.build, sparse.indices.node.inputs[0]
        is_masked = sparse.indices.node.op == "Where"
        is_single = is_masked and (source.shape or ())[1] == 1
        ids = _dense(build, sparse.ids, sparse.indices, replacements) if is_single else None
        if ids is not None:
            present = build.LogicalAnd(source, build.GreaterEqual(ids, 0)) if sparse.drops_negatives else source
            found = build.GatherV2(table, build.SelectV2(present, ids, 0), 0)
            result = build.SelectV2(present, build.Reshape(found, [-1, sizes[1]]), 0)
        else:
            indices, ids = fill.inputs[:2] if sparse.drops_negatives else sparse[:2]
            rows = first_column(build, indices)
            # Counting the examples gives one node for all parsed features.
            count = build.GatherV2(sparse.shape, 0, 0) if is_masked else build.Size(source)
            found = result = build.node(f"{combiner.op}WithNumSegments", table, ids, rows, count).output
        replacements |= {node: found.node for node in dropped if node != root and node.op != "Const"}
        _replace(edit, root, result)


def _replace(edit: Edit, root: Node, result: Value) -> None:
    """The new ops do the work of all the old ones that only compute, table lookups included."""

    def guarded_inputs(node: Node) -> list[Node]:
        return [each.node for each in node.inputs if each.node.is_guarded]

    kept = closure([result.node], guarded_inputs)
    dropped = closure([root], lambda node: [n for n in guarded_inputs(node) if n not in kept and only_computes(n)])
    edit.forward(root, result, instead_of=dropped)


def _keep_dense(node: Node, replacements: dict[Node, Node]) -> None:
    """Making a dense tensor of the entries that a mask picks from one is a choice for each element."""
    if not _inputs(node.output, "SparseToDense"):
        return
    indices, shape, values, default = node.inputs
    mask = _mask(indices)
    if mask is None or not shapes.same(mask, shape.fact.elements) or default.shape != () or not _steps(values, indices):
        return
    with node.graph.edit("dense_feature", node) as edit:
        _replace(edit, node, edit.build.SelectV2(mask, _dense(edit.build, values, indices, replacements), default))


def _steps(values: Value, places: Value) -> list[Node]:
    """The nodes that compute these entry by entry from dense tensors' entries. Empty unless any entry would do."""

    def entries(node: Node) -> list[Node]:
        if node.op == "LookupTableFindV2":
            return [node.inputs[1].node]
        return (
            [] if node.op == "GatherNd" else [each.node for each in node.inputs if _as_scalar(each, values).shape != ()]
        )

    nodes: list[Node] = []
    for node in closure([values.node], lambda node: entries(node) if _never_raises(node) else []):
        if _inputs(node.output, "GatherNd"):
            is_fine = node.inputs[1] == places and shapes.same(node.inputs[0], places.node.inputs[0])
        else:
            is_fine = _never_raises(node) and bool(entries(node))
        if not is_fine or len(nodes) > _MAX_STEPS or (node.is_preserved and not node.function):
            return []
        nodes.append(node)
    return sorted(nodes, key=lambda node: node.position)


def _as_scalar(value: Value, entries: Value) -> Value:
    """The one number of a tensor that is filled with it for each entry. Any other value is returned as it is."""
    filled = _inputs(value, "Fill")
    return filled[1] if filled and shapes.same(value, entries) else value


def _never_raises(node: Node) -> bool:
    if node.op == "LookupTableFindV2":
        return only_computes(node) and shapes.same(node.output, node.inputs[1])
    is_elementwise = node.op == "SelectV2" or node.has(Trait.UNARY | Trait.COMPARISON | Trait.COMMUTATIVE)
    return node.is_pure and is_elementwise and not raises_for_some_values(node)


def _dense(build: Builder, values: Value, places: Value, replacements: dict[Node, Node]) -> Value | None:
    """The same computation on all elements, and not only on those at these places."""
    made: dict[Value, Value] = {}
    for node in _steps(values, places):
        if node.op == "GatherNd":
            made[node.output] = node.inputs[0]
        else:
            inputs = [made.get(each) or _as_scalar(each, values) for each in node.inputs]
            made[node.output] = build.copy(node, inputs, after=node.control_inputs).output
            replacements[node] = made[node.output].node
    return made.get(values)

"""Run parallel chains of small ops, such as one for each feature, as one wide chain.

The chains must end in one Concat, Pack or AddN, which is what shows that they have the same batch, and have narrow rows
of a fixed shape. Further chains on the same features may end in a long sum. They may stand in any order and differ in
their constants. Elementwise ops, hashes, bucketizing, one-hot codes, reductions within a row and small products are
batched, and so are lookups in one hash table. Embedding tables of one width are joined. Lookups in different hash
tables stay apart, and the ops around them are batched.

An index outside its own table still raises, though the message then gives it as -1. Inputs of different batches still
fail. A node that an output needs without the join is left alone.

Flags: --set batch_chains.min_saving=0
Before:
    a = Placeholder(dtype=string, shape=<?, 1>)
    b = Placeholder(dtype=string, shape=<?, 1>)
    c = Placeholder(dtype=string, shape=<?, 1>)
    d = Placeholder(dtype=string, shape=<?, 1>)
    a1 = StringToHashBucketFast(a, num_buckets=2)
    b1 = StringToHashBucketFast(b, num_buckets=2)
    c1 = StringToHashBucketFast(c, num_buckets=2)
    d1 = StringToHashBucketFast(d, num_buckets=2)
    a2 = Gather(float32[2]{1.0, 2.0}, a1)
    b2 = Gather(float32[2]{3.0, 4.0}, b1)
    c2 = Gather(float32[2]{5.0, 6.0}, c1)
    d2 = Gather(float32[2]{7.0, 8.0}, d1)
    y = ConcatV2(a2, b2, c2, d2, int32[]{1})
After:
    a = Placeholder(dtype=string, shape=<?, 1>)
    b = Placeholder(dtype=string, shape=<?, 1>)
    c = Placeholder(dtype=string, shape=<?, 1>)
    d = Placeholder(dtype=string, shape=<?, 1>)
    all = Pack(a, b, c, d)
    hashed = StringToHashBucketFast(all, num_buckets=2)
    moved = AddV2(hashed, int64[4, 1, 1]{0, 2, 4, 6})
    indices = Transpose(moved, int32[3]{1, 0, 2})
    rows = GatherV2(float32[8]{1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0}, indices, int32[]{0})
    flat = Reshape(rows, int32[2]{-1, 4})
    y = Identity(flat)
"""

from collections.abc import Container, Hashable
from dataclasses import dataclass

from optihost import Function, Graph, Item, Node, Trait, Value, ops_with, shapes

from ..reading.cpu import CpuKernels
from ._joining import Plan, rewrite
from ._plan import JOINS, Bundle, Planner, copying_cost, only_computes, row_shape, shares_batch

Terms = dict[tuple[Function | None, Hashable], dict[Value, None]]

_MIN_LANES = 3
_MAX_LEVELS = 6
_MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class Options:
    min_saving: float = 2.0
    """Batch only where that saves at least the time of this many small ops, net of its copying."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    joins = [node for node in graph.nodes(*JOINS) if len(_lanes(node)) >= _MIN_LANES]
    joins = list(filter(CpuKernels(graph, item).run, joins))
    has_branches = bool(joins) and len(graph.rows(*ops_with(Trait.SWITCH))) > 0
    if has_branches:
        branches = graph.branches
        joins = [node for node in joins if not branches.context(node)]
    terms = _terms_by_batch(graph) if joins and not has_branches else {}
    # The last comes first, since its chains may hold the others. Where packed lanes have chains, those are next.
    while joins:
        join = joins.pop()
        if join.is_alive and (plan := _safe_plan(join, terms, item, options)):
            with graph.edit("parallel_chains", join) as edit:
                packs = rewrite(edit, join, plan)
            joins += packs if edit.done else []


def _lanes(join: Node) -> list[Value]:
    """The inputs of a join that fails unless they have one batch."""
    if join.op not in JOINS or not join.is_pure or len(inputs := join.inputs) < _MIN_LANES:
        return []
    if join.op == "ConcatV2" and not shapes.axis(inputs.pop(), len(join.output.shape or ())):
        return []
    return [each for each in dict.fromkeys(inputs) if each.node.op != "Const" and row_shape(each) is not None]


def _terms_by_batch(graph: Graph) -> Terms:
    """A long sum broadcasts, so it does not show that its terms have one batch. A join of the same features does."""
    terms: Terms = {}
    for node in graph.nodes(*ops_with(Trait.ADD)):
        inner = [each.node for each in node.inputs if each.node.has(Trait.ADD)]
        for term in (each for add in (node, *inner) for each in add.inputs if inner and not each.node.has(Trait.ADD)):
            if term.tensor is None and row_shape(term) is not None:
                terms.setdefault((node.function, (term.shape or ())[0]), {})[term] = None
    return terms


def _safe_plan(join: Node, terms: Terms, item: Item, options: Options) -> Plan | None:
    """A plan that makes no cycle, and that leaves no output in need of an input that it could do without."""
    graph, excluded, lanes = join.graph, set[Node](), _lanes(join)
    batches = dict.fromkeys((each.shape or ())[0] for each in lanes)
    summed = [each for batch in batches for each in terms.pop((join.function, batch), ()) if each.node.is_alive]
    if summed:
        # Whatever needs the join comes to need all that is batched with its lanes.
        for end in _ends(join, item, after=True):
            needed = graph.upstream([end])
            summed = [each for each in summed if each.node in needed]
    lanes = list(dict.fromkeys(lanes + summed))
    for attempt in range(_MAX_ATTEMPTS):
        plan = Plan(_bundles(lanes, excluded, options))
        if not plan.roots:
            return None
        if not attempt:
            excluded.update(graph.upstream(_ends(join, item, after=False)))
        excluded.update(node for node in graph.upstream(plan.sources) if node in plan.nodes)
        if excluded.isdisjoint(plan.nodes):
            return plan
    return None


def _ends(join: Node, item: Item, *, after: bool) -> list[Node]:
    """The outputs that need the join, or else those that do not."""
    graph = join.graph
    later = graph.downstream([join])
    ends = join.function.result_nodes if join.function else [graph[name] for name in item.nodes_to_preserve]
    return [end for end in ends if (end in later) == after]


def _bundles(lanes: list[Value], excluded: Container[Node], options: Options) -> list[Bundle]:
    """The groups of lanes that are worth batching: at the join, or before the ops that are not."""
    found, seen, taken = [], set[Value](), set[Node]()
    for _ in range(_MAX_LEVELS):
        seen.update(lanes)
        planner, groups, left = Planner(excluded), dict[Hashable, list[Value]](), []
        for lane in lanes:
            groups.setdefault(planner.kind(lane), []).append(lane)
        for kind, alike in groups.items():
            group = [lane for lane in alike if lane.node not in taken]  # a sum's term may lie inside another chain
            bundle = planner.bundle(tuple(group)) if kind and len(group) >= _MIN_LANES else None
            is_batched = bundle is not None and bool(bundle.reshapes or any(p.operands for p in bundle.parts))
            if bundle and is_batched and bundle.saving - 1 - copying_cost(group) / 2 >= options.min_saving:
                found.append(bundle)
                taken.update(Plan([bundle]).nodes)
            else:
                left += group
        earlier = (
            each for lane in left if only_computes(lane.node) for each in lane.node.inputs if shares_batch(each, lane)
        )
        lanes = [each for each in dict.fromkeys(earlier) if each not in seen]
        if len(lanes) < _MIN_LANES:
            break
    return found

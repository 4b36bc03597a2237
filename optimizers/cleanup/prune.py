"""Remove the nodes and functions that no output needs, cutting the graph at fed tensors.

Flags: --outputs y
Before:
    raw = Placeholder(dtype=float32)
    x = Sqrt(raw)  # fed
    unused = Exp(x)
    y = Tanh(x)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

import numpy as np

from optihost import Array, Edit, Effect, Graph, Item, Node, ShapeAttr, Value
from optihost.kernels import ARGUMENT, CALLS, FED, FLAGS, FORM, KEPT, RESULT, SCOPE, TRAITS


def optihost_optimize(graph: Graph, item: Item) -> None:
    _cut_at_feeds(graph, item)
    _remove_unused_functions(graph)
    order = graph.order
    dead = order[~graph.reachable(_roots(graph))[order]]
    if len(dead):
        graph.delete(dead, rule="dead_node")
        _remove_unused_functions(graph)


def _roots(graph: Graph) -> Array:
    """What is preserved, each function's ends, and what a function does besides: TensorFlow runs that in any case."""
    order, tables = graph.order, graph.tables
    flags = tables.nodes[order, FLAGS]
    needed = flags & (KEPT | ARGUMENT | RESULT) != 0
    if graph.functions:
        effects = graph.effects
        needed |= (tables.nodes[order, SCOPE] != 0) & (effects.levels[order] == Effect.ACTS)
        # Asking what a function does takes time, so only calls that nothing else needs are asked about.
        calls = needed & (flags & KEPT == 0) & (tables.forms[tables.nodes[order, FORM], TRAITS] & CALLS != 0)
        if calls.any() and (calls := calls & ~graph.reachable(order[needed & ~calls])[order]).any():
            needed[calls] = [effects.of(graph.node(row)) == Effect.ACTS for row in order[calls].tolist()]
    roots: Array = order[needed]
    return roots


def _cut_at_feeds(graph: Graph, item: Item) -> None:
    """A node whose every needed output is fed never runs, so placeholders can stand in for all that is behind it."""
    cuttable = [node for node in map(graph.__getitem__, item.feed) if _has_upstream(node)]
    if not cuttable:
        return
    only_fed = [
        node.row
        for node in cuttable
        if all(value.is_fed for value in node.outputs if value.is_fetched) and all(v.dtype for v in _through_fed(node))
    ]
    roots = _roots(graph)
    runs = graph.reachable(roots[~np.isin(roots, only_fed)], past_feeds=False)
    idle = [node for node in cuttable if not runs[node.row]]
    if not idle:
        return
    # A node that may or may not be fed stays, with all that it needs.
    order, cut = graph.order, set(idle)
    fed = map(graph.node, order[(graph.tables.nodes[order, FED] != 0) & ~runs[order]])
    unsure = (node for node in fed if node not in cut and any(runs[user.row] for user in node.users))
    runs[[node.row for node in (*idle, *graph.upstream(unsure, lambda node: node not in cut))]] = True
    # The nodes' other outputs may have users that never run, so the cuts and the removals are one edit.
    with graph.edit("cut_at_feed", idle[0]) as edit:
        edit.remove(map(graph.node, order[~runs[order]]))
        for node in idle:
            _cut(edit, node)


def _has_upstream(node: Node) -> bool:
    if node.op == "PlaceholderWithDefault" or node.tensor is not None or node.gives_reference:
        return False  # a default is part of the interface, and a placeholder cannot be assigned to
    if node.op == "IdentityN" and not node.control_inputs:
        return any(value.node.op != "Placeholder" for value in node.inputs)
    return bool(node.inputs or node.control_inputs)


def _through_fed(node: Node) -> list[Value]:
    """The outputs up to the last one that is fed."""
    outputs = node.outputs
    return outputs[: max(index for index, value in enumerate(outputs) if value.is_fed) + 1]


def _cut(edit: Edit, node: Node) -> None:
    values = _through_fed(node)
    if len(values) == 1:
        op, inputs, attrs = "Placeholder", [], {"dtype": values[0].dtype, "shape": ShapeAttr(values[0].declared_shape)}
    else:
        # Only an op with several outputs can keep names such as "x:1".
        build = node.graph.builder(node)
        inputs = [build.Placeholder(dtype=value.dtype, shape=value.declared_shape) for value in values]
        op, attrs = "IdentityN", {"T": [value.dtype for value in values]}
    edit.change(node, op=op, inputs=inputs, control_inputs=[], attrs=attrs, keep_attrs=False)


def _remove_unused_functions(graph: Graph) -> None:
    if library := graph.functions:
        library.remove(library.keys() - graph.call_graph.reachable([""], companions=True), rule="unused_function")

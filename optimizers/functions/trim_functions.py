"""Drop the arguments and results that internal functions do not need, unused reads, and unused or repeated calls.

The branches of an If or a Case are trimmed together. A function that is called from outside the graph keeps its
signature. A call goes only if its function has no side effect, and merges with another only if it reads no state either.

Before:
    x = Placeholder(dtype=float32)
    e = Exp(x)
    y = PartitionedCall(x, e, f=&f)
    z = Neg(y)
    def f(a: float32, b: float32):
        r = Tanh(a)
        s = Sin(b)
        return r, s
After:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&f)
    z = Neg(y)
    def f(a: float32):
        r = Tanh(a)
        return r
"""

from collections.abc import Hashable

import numpy as np

from optihost import Effect, Effects, Family, Function, Graph, Node, Trait
from optihost.kernels import FLAGS, FORM, KEPT, RESULT, ROUTES, SCOPE, TRAITS

from ..reading.trimming import unused_ends, used_results


def optihost_optimize(graph: Graph) -> None:
    if not graph.functions:
        return
    _trim_control_results(graph)
    _remove_reads(graph)
    _remove_calls(graph)
    families, effects = [family for family in graph.call_graph.families() if not family.conditions], graph.effects
    # Unused results spread from callers to callees, and unused arguments back again.
    changed = [_trim(graph, family, effects) for family in families]
    if any(changed):
        for family in reversed(families):
            _trim(graph, family, effects)


def _trim(graph: Graph, family: Family, effects: Effects) -> bool:
    arguments, results = unused_ends(family, effects, used_results(family))
    if not arguments and not results:
        return False
    return graph.change_signature(family, drop_arguments=arguments, drop_results=results, rule="unused_ends")


def _trim_control_results(graph: Graph) -> None:
    """A control result that does nothing itself gives way to the nodes that it depends on."""
    order, tables = graph.order, graph.tables
    flags, scopes = tables.nodes[order, FLAGS], tables.nodes[order, SCOPE]
    routed = scopes[tables.forms[tables.nodes[order, FORM], TRAITS] & ROUTES != 0]
    listed = order[(flags & KEPT != 0) & (scopes != 0) & ~np.isin(scopes, routed)]
    if not len(listed):
        return
    acts = graph.effects.levels == Effect.ACTS
    # A read that a result needs stays listed: a write after the call must depend on it.
    needed = graph.reachable(order[acts[order] | (flags & RESULT != 0)])

    def gives_way(node: Node) -> bool:
        if node.is_pure and any(value.node.called_functions for value in node.inputs):
            return False  # depending on a call is not depending on its result
        is_idle = node.is_pure and (not node.is_guarded or node.has(Trait.IDENTITY) or node.op == "NoOp")
        return not acts[node.row] and (is_idle or not needed[node.row])

    by_function: dict[Function, list[Node]] = {}
    for node in filter(gives_way, map(graph.node, listed.tolist())):
        assert node.function is not None
        by_function.setdefault(node.function, []).append(node)
    for function, nodes in by_function.items():
        passed = graph.upstream(nodes, lambda node: node.is_guarded and gives_way(node))
        controls = [each for node in passed for each in node.predecessors if each.is_guarded and each not in passed]
        with graph.edit("idle_control_result", nodes[0]) as edit:
            edit.move_control_results(function, nodes, controls)


def _remove_reads(graph: Graph) -> None:
    """A traced function has its results wait for every read, also for one that a rewrite has left without a user."""
    for read in graph.nodes("ReadVariableOp"):
        if read.use_count == read.is_preserved and read.is_alive and read.function and not read.function.is_unit:
            graph.become(read, "NoOp", rule="unused_read")


def _remove_calls(graph: Graph) -> None:
    effects, firsts = graph.effects, dict[Hashable, Node]()
    for call in graph.call_graph.nodes:
        if not call.is_alive:
            continue
        if not call.users and not any(value.is_fetched for value in call.outputs):
            if effects.of(call) < Effect.ACTS and not (call.function and call.function.is_unit):
                graph.become(call, "NoOp", rule="unused_call")
            continue
        key = (call.function, call.op, call.called_functions, call.device, tuple(call.inputs), *call.control_inputs)
        first = firsts.setdefault(key, call)
        if first == call or call.is_preserved or _settings(first) != _settings(call):
            continue
        if first.is_alive and effects.of(first) == effects.of(call) == Effect.NONE:
            values = [new if old.users else None for old, new in zip(call.outputs, first.outputs, strict=True)]
            graph.replace(call, values, rule="repeated_call")


def _settings(call: Node) -> object:
    # Each call that tf.function writes has a name of its own for the same gradient.
    return call.colocation, {name: value for name, value in call.attrs.items() if name != "_gradient_op_type"}

"""Drop the arguments and results that internal functions do not need, and calls that are unused or repeated.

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

from optihost import Array, Function, Graph, Node
from optihost.kernels import ENTRY, FALLIBLE, FLAGS, FORM, HARMLESS, KEPT, OPAQUE, PURE, RESULT, ROUTES, SCOPE, TRAITS

from ..schedule import scheduled
from ._calls import WHILES, callers_first, calling_nodes, is_unit, users_by_function, waits_for
from ._purity import Purity
from ._trimming import Family, Needs, families, trim_call, used_results

optihost_describe = scheduled(__name__)


def optihost_optimize(graph: Graph) -> None:
    if graph.functions:
        _trim_control_results(graph)
        _remove_calls(graph)
        _trim_signatures(graph)


def _trim_control_results(graph: Graph) -> None:
    """A control result that does nothing itself gives way to the nodes that it waits for."""
    order, tables = graph.order, graph.tables
    rows = order[tables.nodes[order, SCOPE] != 0]
    flags, traits = tables.nodes[rows, FLAGS], tables.forms[tables.nodes[rows, FORM], TRAITS]
    is_quiet = (traits & (PURE | HARMLESS | ENTRY) != 0) & (flags & OPAQUE == 0)
    is_quiet &= (traits & FALLIBLE == 0) | (flags & KEPT == 0)
    listed = rows[is_quiet & (flags & KEPT != 0)]
    if not len(listed):
        return
    idle = np.zeros(len(tables.nodes), bool)
    idle[rows[is_quiet]] = True
    idle[rows] &= ~graph.reachable(rows[~is_quiet | (flags & RESULT != 0)])[rows]
    # A read that a result needs stays listed: a write after the call must wait for it.
    listed = listed[idle[listed] | (tables.forms[tables.nodes[listed, FORM], TRAITS] & PURE != 0)]
    routed = set(tables.nodes[rows[traits & ROUTES != 0], SCOPE].tolist())
    by_function: dict[Function, list[Node]] = {}
    for node in map(graph.node, listed.tolist()):
        if node.function and node.function.scope not in routed and _gives_way(node, idle):
            by_function.setdefault(node.function, []).append(node)
    for function, nodes in by_function.items():
        with graph.rewrite("idle_control_result", nodes[0]) as allowed:
            if allowed:
                function.trim(control_results={node.name for node in nodes})
                for node in _awaited(nodes, idle):
                    function.add_control_result(node)


def _gives_way(node: Node, idle: Array) -> bool:
    return bool(idle[node.row]) or (node.is_pure and (not node.is_guarded or node.op in ("Identity", "NoOp")))


def _awaited(nodes: list[Node], idle: Array) -> list[Node]:
    seen, pending, found = set(nodes), list(nodes), list[Node]()
    for node in pending:
        for source in (*(value.node for value in node.inputs), *node.control_inputs):
            if source not in seen and source.is_guarded:
                seen.add(source)
                (pending if _gives_way(source, idle) else found).append(source)
    return found


def _remove_calls(graph: Graph) -> None:
    unused, repeated = [], []
    firsts: dict[Hashable, Node] = {}
    for call in calling_nodes(graph):
        if call.is_opaque:
            continue
        if not call.users and not any(value.is_fetched for value in call.outputs):
            unused.append(call)
            continue
        key = (call.function, call.op, call.called_functions, call.device, tuple(call.inputs), *call.control_inputs)
        first = firsts.setdefault(key, call)
        if first != call and _settings(first) == _settings(call) and first.colocation == call.colocation:
            repeated.append((call, first))
    if not unused and not repeated:
        return
    purity = Purity(graph)
    for call, first in repeated:
        if purity.is_pure(call) and not call.is_preserved:
            values = [new if old.users else None for old, new in zip(call.outputs, first.outputs, strict=True)]
            graph.replace(call, values, rule="repeated_call")
    for call in unused:
        if not purity.has_effects(call) and not (call.function and is_unit(call.function)):
            with graph.rewrite("unused_call", call) as allowed:
                if allowed:
                    after, attrs = waits_for(call, call.inputs), dict.fromkeys(call.stored_attrs)
                    graph.update(call, op="NoOp", inputs=[], control_inputs=after, attrs=attrs, same_values=True)


def _settings(call: Node) -> dict[str, object]:
    # Each call that tf.function writes has a name of its own for the same gradient.
    return {name: value for name, value in call.attrs.items() if name != "_gradient_op_type"}


def _trim_signatures(graph: Graph) -> None:
    names, recursive = callers_first(graph.functions.calls())
    found = [
        family
        for family in families(graph, users_by_function(graph), names)
        if not any(call.op in WHILES for call in family.callers)
        and not any(function.name in recursive for function in family.functions)
    ]
    bodies = {function: function.nodes() for family in found for function in family.functions}
    # Unused results spread from callers to callees, and unused arguments back again.
    changed = [_trim(graph, family, bodies) for family in found]
    if any(changed):
        for family in reversed(found):
            _trim(graph, family, bodies)


def _trim(graph: Graph, family: Family, bodies: dict[Function, list[Node]]) -> bool:
    functions, callers = family
    first = functions[0]
    needs = [Needs(function, [node for node in bodies[function] if node.is_alive]) for function in functions]
    used = used_results(callers).union(*(need.results for need in needs))
    for need in needs:
        returned = need.function.results
        need.add(returned[index].node for index in used)
    output_count = len(first.results)
    results = set(range(output_count)) - used
    arguments = set(range(len(first.arguments))).difference(*(need.arguments for need in needs))
    if not arguments and not results:
        return False
    with graph.rewrite("unused_ends", callers[0]) as allowed:
        if allowed:
            for need in needs:
                need.trim(arguments, results)
            for call in callers:
                trim_call(call, arguments, results, output_count)
    return allowed

"""Keep one of the internal functions that differ only in the names of their nodes and arguments.

Functions stay apart if a kernel in them remembers something between calls, as a seeded random op does. This runs
after simplification, which knows more about a function's arguments while it has fewer callers.

Before:
    x = Placeholder(dtype=float32)
    first = PartitionedCall(x, f=&f)
    y = PartitionedCall(first, f=&g)
    def f(a: float32):
        r = Tanh(a)
        return r
    def g(b: float32):
        s = Tanh(b)
        return s
After:
    x = Placeholder(dtype=float32)
    first = PartitionedCall(x, f=&f)
    y = PartitionedCall(first, f=&f)
    def f(a: float32):
        r = Tanh(a)
        return r
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import Any

from optihost import Function, FunctionRef, Graph, Item, Node, Preference
from optihost.kernels import CANONICAL, FORM, HINTS

from ..schedule import scheduled
from ._calls import PLAIN_CALLS, callees, callers_first, has_memory, is_unit, users_by_function

optihost_describe = scheduled(__name__)


def optihost_optimize(graph: Graph, item: Item) -> None:
    library = graph.functions
    if len(library) < 2:
        return
    users, external = users_by_function(graph), library.external()
    names, recursive = callers_first(library.calls())
    outlines = {
        function: (function.size, function.outline)
        for function in (library[name] for name in reversed(names) if name not in external and name not in recursive)
        if users[function.name] and not is_unit(function) and all(_may_share(n, item) for n in users[function.name])
    }
    counts = Counter(outlines.values())
    bodies = {function: function.nodes() for function, outline in outlines.items() if counts[outline] > 1}
    if not bodies:
        return
    # The kernel's columns as they are before any edit, since asking for them later would sort the graph each time.
    tables = graph.tables
    forms, hints = tables.forms[tables.nodes[:, FORM], CANONICAL], tables.nodes[:, HINTS].copy()
    firsts: dict[Hashable, Function] = {}
    merged = []
    # Callees come first, so that callers which differed only in them are seen to be equal.
    for function, nodes in bodies.items():
        if any(node.is_opaque or (not node.is_pure and has_memory(node)) for node in nodes):
            continue
        kinds = [(_call_kind(node) if node.called_functions else forms[node.row], hints[node.row]) for node in nodes]
        first = firsts.setdefault((outlines[function], *kinds, *_wiring(function, nodes)), function)
        if first != function:
            with graph.rewrite("equal_function", users[function.name][0]) as allowed:
                if allowed:
                    for node in users[function.name]:
                        _redirect(graph, node, function.name, first.name)
                    merged.append(function.name)
    library.remove(merged, rule="merged_function")


def _may_share(node: Node, item: Item) -> bool:
    # tf2onnx rewrites the function of a branch or a loop in place, once for each node that names it.
    is_call = node.op in PLAIN_CALLS or node.op in node.graph.functions
    return bool(callees(node)) and (is_call or not item.profile.wants(Preference.UNSHARED_BODIES))


def _call_kind(node: Node) -> Hashable:
    stored = node.stored_attrs
    names = sorted(name for name in stored if name != "_gradient_op_type" or node.op not in PLAIN_CALLS)
    return (node.op, *((name, stored[name].SerializeToString(deterministic=True)) for name in names))


def _wiring(function: Function, nodes: list[Node]) -> list[Hashable]:
    """A body's constants, devices and edges, with positions for names."""
    places = {node: place for place, node in enumerate((*(value.node for value in function.arguments), *nodes))}
    return [
        (
            node.tensor,
            node.device,
            node.is_preserved,
            tuple((places[value.node], value.port) for value in node.inputs),
            frozenset(places[other] for other in node.control_inputs),
            frozenset(places[other] for other in node.colocation),
        )
        for node in (*nodes, *function.result_nodes)
    ]


def _redirect(graph: Graph, node: Node, old: str, new: str) -> None:
    def renamed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(renamed, value))
        return dataclasses.replace(value, name=new) if isinstance(value, FunctionRef) and value.name == old else value

    changes = {name: after for name, value in node.attrs.items() if (after := renamed(value)) != value}
    graph.update(node, op=new if node.op == old else None, attrs=changes)

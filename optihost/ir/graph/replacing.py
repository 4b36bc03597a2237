"""`Graph.replace` and `Graph.become`: the editor's edits, held to what the running optimizer is allowed and claims."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from optihost.ir.analysis import gradients
from optihost.ir.graph import updates, wiring
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

Replacement: TypeAlias = Value | Node | Sequence[Value | None]


def replace(graph: "Graph", node: Node, by: Replacement, effects: Sequence[Node], rule: str, same_values: bool) -> bool:
    values = [by] if isinstance(by, Value) else by.outputs if isinstance(by, Node) else by
    ports = [0] if graph._store.form_of(node.row).output_count == 1 else [value.port for value in node.outputs]
    pairs = [(port, (value.node.row, value.port)) for port, value in zip(ports, values, strict=False) if value]
    if needs_disallowed(graph, [row for _, (row, _) in pairs]):
        return False
    if same_values and _changes_gradients(graph, node, pairs):
        return False
    clash = _shape_clash(graph, node, pairs) if same_values and graph._counter.warn else None
    if not graph._counter.allowance() or not graph._editor.replace(node.row, pairs, [effect.row for effect in effects]):
        return False
    if clash and graph._counter.warn:
        graph._counter.warn(f"rule {rule!r} claims the same values, but {clash}. Give it same_values=False.")
        graph._counter.untrusted.add(rule)
    same_values = same_values and rule not in graph._counter.untrusted
    if not same_values:
        graph._counter.has_changed_values = True
        for row in (node.row, *(value.node.row for value in values if value)):
            updates.void_hints(graph._store, row)
    graph._count(rule, [node.row])
    return True


def become(
    graph: "Graph",
    node: Node,
    op: str,
    inputs: Sequence[Any],
    after: Sequence[Node],
    rule: str,
    same_values: bool,
    attrs: dict[str, Any],
) -> bool:
    if not node.is_alive or node.is_opaque or not graph._counter.allowance():
        return False
    build, store = graph.builder(node), graph._store
    form, values, tensor = build._describe(op, inputs, attrs)
    sources = [(value.node.row, value.port) for value in values]
    is_allowed = build._is_allowed(form) and not needs_disallowed(graph, [row for row, _ in sources])
    if changed := is_allowed and graph._editor.become(node.row, form, sources, [other.row for other in after]):
        store.view.nodes[node.row, c.TENSOR] = tensor
        if not same_values:
            updates.void_hints(store, node.row)
        graph._count(rule, [node.row])
    build.discard()
    return changed


def needs_disallowed(graph: "Graph", rows: list[int]) -> bool:
    """Whether these nodes are, or are built from, new nodes that the target's profile does not allow."""
    if not graph._counter.disallowed:
        return False
    graph._counter.disallowed = disallowed = {row for row in graph._counter.disallowed if Node(graph, row).is_alive}
    return bool(disallowed) and not disallowed.isdisjoint(graph._editor.built_for(rows, min(disallowed)))


def _shape_clash(graph: "Graph", node: Node, pairs: Sequence[tuple[int, wiring.Output]]) -> str | None:
    """How a replacement is sure to have another shape. After one that changed values, asking would take a sweep each."""
    for port, (row, heir_port) in pairs if node.is_alive and not graph._counter.has_changed_values else ():
        old, new = Value(node, port).shape, Value(Node(graph, row), heir_port).shape
        if old is None or new is None:
            continue
        if len(old) != len(new) or any(type(a) is type(b) is int and a != b for a, b in zip(old, new, strict=True)):
            return f"changes the shape of {node.name!r} from {old} to {new}"
    return None


def _changes_gradients(graph: "Graph", node: Node, values: Sequence[tuple[int, tuple[int, int]]]) -> bool:
    """Whether, in a model that can still be trained, a gradient would become None or stop being None."""
    if not graph._counter.keeps_gradients or not node.is_pure:
        return False
    return not all(gradients.same_sources(graph._store, (node.row, port), value) for port, value in values)

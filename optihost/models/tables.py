"""Finds what fills the lookup tables of a GraphDef, which has no collection or signature to say so."""

from collections.abc import Iterable

from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import Interface, split_name

_FILLS = ("InitializeTable", "LookupTableImport")


def table_nodes(graph: Graph) -> list[Node]:
    """The nodes that make or open a lookup table."""
    ops = [op for op in graph.op_counts() if "HashTable" in op]
    return graph.nodes(*ops) if ops else []


def table_initializers(graph: Graph, interface: Interface) -> list[str]:
    """The nodes to run before the outputs can be: those that fill their tables, and the NoOps that group only such."""
    if not (opened := table_nodes(graph)):
        return []
    fed = set(_present(graph, interface.inputs))
    ends = [node for node in _present(graph, (*interface.outputs, *interface.preserve)) if node not in fed]
    needed = graph.upstream(ends, lambda node: node not in fed)
    tables = [node for node in opened if node.function is None]
    # Several nodes may open one table, also inside functions.
    inner = graph.call_graph.reachable(name for node in needed for name in node.called_functions)
    used = [node for node in opened if node in needed or (node.function and node.function.name in inner)]
    shared = {node.attrs.get("shared_name") for node in used} - {"", None}
    fills = {user: table for table in tables for user in table.users if user not in needed and _fills(user)}
    wanted = [user for user, table in fills.items() if table in needed or table.attrs.get("shared_name") in shared]
    groups = set(fills)
    found = list(wanted)
    for node in sorted(graph.downstream(fills, lambda node: node.op == "NoOp"), key=lambda node: node.position):
        if node not in groups and groups.issuperset(node.control_inputs):
            groups.add(node)
            found += [node] if not set(found).isdisjoint(node.control_inputs) else []
    return [node.name for node in found if set(found).isdisjoint(node.control_users)]


def _present(graph: Graph, names: Iterable[str]) -> list[Node]:
    return [graph[name] for name, _ in map(split_name, names) if name in graph]


def _fills(node: Node) -> bool:
    """Whether it initializes a table, itself or in a function. Restoring one needs a checkpoint, and does not count."""
    graph = node.graph
    bodies = [graph.functions[name].nodes() for name in graph.call_graph.reachable(node.called_functions)]
    own = [node, *(each for body in bodies for each in body)]
    return any(each.op.startswith(_FILLS) for each in own) and not any(
        each.op.startswith("Restore") for each in (*own, *graph.upstream([node]))
    )

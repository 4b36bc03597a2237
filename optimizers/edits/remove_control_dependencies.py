"""Remove the top level's control edges, so that the checks and updates that they force no longer run.

The edges that put a node in a branch or a loop of v1 control flow stay.

Before:
    x = Placeholder(dtype=float32)
    checked = CheckNumerics(x, message="x")
    y = Tanh(x, ^checked)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

from collections.abc import Hashable

import numpy as np

from optihost import DType, Graph, Item, Node, Trait, Value, ops_with
from optihost.kernels import CONTROL, NONE, PORT, SCOPE, SOURCE, TARGET


def optihost_optimize(graph: Graph, item: Item) -> None:
    structural = _structural_controls(graph) if len(graph.rows(*ops_with(Trait.SWITCH))) else set()
    tables = graph.tables
    live = np.zeros(len(tables.nodes), bool)
    live[graph.order] = tables.nodes[graph.order, SCOPE] == 0
    edges = np.flatnonzero((tables.edges[:, PORT] == CONTROL) & (tables.edges[:, SOURCE] != NONE))
    edges = edges[live[tables.edges[edges, TARGET]]]
    ends = map(tuple, tables.edges[edges][:, [SOURCE, TARGET]].tolist())
    edges = edges[np.array([pair not in structural for pair in ends], bool)]
    forced = graph.order[graph.reachable(tables.edges[edges, SOURCE])[graph.order]]
    if effect := next((node for node in map(graph.node, forced) if _touches_state(node)), None):
        item.warn(
            f"without control edges, {effect.name!r} ({effect.op}) may run in another order or not at all, "
            "which may change the results"
        )
    graph.drop_controls(edges, rule="control")
    if structural:
        item.note(f"remove_control_dependencies left {len(structural):,} edges that v1 branches and loops need")


def _touches_state(node: Node) -> bool:
    return any(value.dtype is DType.resource or value.node.gives_reference for value in node.inputs)


def _structural_controls(graph: Graph) -> set[tuple[int, int]]:
    """The control edges, as pairs of rows, that put a node under a condition or in a loop that its inputs do not.

    `graph.branches` cannot tell this. It does not see that a Merge ends its branches if they depend on another branch, or
    if their Switches read copies of the predicate, and every edge after such a Merge would then have to stay.
    """
    found, conditions = set(), dict[Node, frozenset[Hashable]]()

    def of(value: Value) -> frozenset[Hashable]:
        node = value.node
        taken = [(node.inputs[-1], value.port)] if node.has(Trait.SWITCH) else []
        return conditions[node].union(taken)

    for node in graph.nodes(top_level=True):
        given = [of(value) for value in node.inputs if value.node in conditions]  # all but a loop's back edge
        if node.has(Trait.MERGE) and given:
            conditions[node] = frozenset.intersection(*given)
            continue
        own = frozenset[Hashable]().union(*given)
        for source in node.control_inputs:
            if not conditions.get(source, own) <= own:
                own |= conditions[source]
                found.add((source.row, node.row))
        if node.has(Trait.ENTER):
            own |= {node.loop_depth}
        elif node.has(Trait.EXIT):
            own -= {node.loop_depth + 1, *((each.node.inputs[-1], 0) for each in node.inputs if each.node.inputs)}
        conditions[node] = own
    return found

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

import numpy as np

from optihost import DType, Graph, Item, Node, Trait, Value, ops_with
from optihost.kernels import CONTROL, NONE, PORT, SCOPE, SOURCE, TARGET

from ..schedule import scheduled

optihost_describe = scheduled(__name__, default=False)


def optihost_optimize(graph: Graph, item: Item) -> None:
    structural = _structural_controls(graph) if len(graph.rows(*ops_with(Trait.SWITCH))) else set()
    tables = graph.tables
    live = np.zeros(len(tables.nodes), bool)
    live[graph.order] = tables.nodes[graph.order, SCOPE] == 0
    edges = np.flatnonzero((tables.edges[:, PORT] == CONTROL) & (tables.edges[:, SOURCE] != NONE))
    edges = edges[live[tables.edges[edges, TARGET]]]
    ends = map(tuple, tables.edges[edges][:, [SOURCE, TARGET]].tolist())
    edges = edges[np.array([pair not in structural for pair in ends], bool)]
    awaited = graph.order[graph.reachable(tables.edges[edges, SOURCE])[graph.order]]
    if effect := next((node for node in map(graph.node, awaited) if _touches_state(node)), None):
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
    """The control edges, as pairs of rows, that put a node under a condition or in a loop that its inputs do not."""
    branches, found = graph.branches, set()
    for node in graph.nodes(top_level=True):
        given: list[Node | Value] = [*node.inputs]
        for source in () if node.has(Trait.MERGE) else node.control_inputs:
            is_implied = any(
                branches.implies(each, branches.context(source)) for each in (0, *map(branches.context, given))
            )
            depth = max(
                (each.node.loop_depth if isinstance(each, Value) else each.loop_depth for each in given), default=0
            )
            if not is_implied or source.loop_depth > depth:
                given.append(source)
                found.add((source.row, node.row))
    return found

"""Remove control edges that other edges already imply, and those from constants and placeholders.

Before:
    x = Placeholder(dtype=float32)
    checked = CheckNumerics(x, message="x")
    t = Tanh(checked)
    y = Exp(t, ^checked)
After:
    x = Placeholder(dtype=float32)
    checked = CheckNumerics(x, message="x")
    t = Tanh(checked)
    y = Exp(t)
"""

import numpy as np

from optihost import Graph, Trait, ops_with
from optihost.kernels import (
    ARGUMENT,
    CALLS,
    CONTROL,
    DEPTH,
    FIRST_CONTROL,
    FIRST_INPUT,
    FIRST_USE,
    FLAGS,
    INPUTS,
    KEPT,
    MERGE,
    NEXT,
    NEXT_USE,
    NONE,
    OPAQUE,
    PORT,
    ROUTES,
    SEALED,
    SEARCH_EDGES,
    SOURCE,
    SPECIAL,
    SWITCH,
    TARGET,
    TENSOR,
    UNKNOWN,
    Ints,
    Tables,
    begin_search,
    covers,
    expect,
    first_wait,
    helper,
    kernel,
    matters,
    next_wait,
    note,
    search,
    traits_of,
)


@kernel
def find_redundant(t: Tables, rows: Ints, redundant: Ints) -> int:
    """List in `redundant` the control edges into `rows` that order nothing. Returns how many."""
    nodes, edges = t.nodes, t.edges
    count = 0
    for node in rows:
        traits = traits_of(t, node)
        if traits & (MERGE | SPECIAL) or nodes[node, FLAGS] & SEALED:
            continue  # a Merge needs only one of its data inputs
        begin_search(t)
        first, edge_count = nodes[node, FIRST_INPUT], nodes[node, INPUTS]
        # TensorFlow may inline a call, and then only its control inputs hold all of it back.
        for edge in range(first, first + (0 if traits & CALLS else edge_count)):
            note(t, edges[edge, SOURCE], edges[edge, PORT])
        edge = nodes[node, FIRST_CONTROL]
        while edge != NONE:
            expect(t, edges[edge, SOURCE])
            edge_count += 1
            edge = edges[edge, NEXT]
        if traits & SWITCH or not traits & ROUTES:
            search(t, SEARCH_EDGES + 4 * edge_count)
        edge = nodes[node, FIRST_CONTROL]
        while edge != NONE:
            source = edges[edge, SOURCE]
            if not matters(t, edge) or nodes[source, FLAGS] & ARGUMENT or covers(t, source, CONTROL):
                redundant[count] = edge
                count += 1
            else:
                note(t, source, CONTROL)
            edge = edges[edge, NEXT]
    return count


@helper
def _user_implies(t: Tables, user: int, source: int) -> bool:
    """Whether a user's inputs imply `source`. Its constants do not count, since they may lose their control inputs."""
    if traits_of(t, user) & ROUTES or t.nodes[user, FLAGS] & OPAQUE or t.nodes[user, INPUTS] > SEARCH_EDGES:
        return False
    if traits_of(t, user) & (CALLS | UNKNOWN):
        return False  # part of it may run before its other inputs are there
    begin_search(t)
    edge = first_wait(t, user)
    while edge != NONE:
        if t.nodes[t.edges[edge, SOURCE], TENSOR] == NONE:
            note(t, t.edges[edge, SOURCE], t.edges[edge, PORT])
        edge = next_wait(t, user, edge)
    search(t, SEARCH_EDGES)
    return covers(t, source, CONTROL)


@kernel
def find_needless_on_constants(t: Tables, rows: Ints, needless: Ints) -> int:
    """List the control edges into constants whose every user depends on the same node anyway. Returns how many."""
    nodes, edges = t.nodes, t.edges
    count = 0
    for node in rows:
        if nodes[node, TENSOR] == NONE or nodes[node, DEPTH] or nodes[node, FLAGS] & (KEPT | OPAQUE):
            continue  # inside a v1 loop, the edge is what puts the constant in the loop
        edge = nodes[node, FIRST_CONTROL]
        while edge != NONE:
            use = nodes[node, FIRST_USE]
            while use != NONE and _user_implies(t, edges[use, TARGET], edges[edge, SOURCE]):
                use = edges[use, NEXT_USE]
            if use == NONE:
                needless[count] = edge
                count += 1
            edge = edges[edge, NEXT]
    return count


def optihost_optimize(graph: Graph) -> None:
    # One after the other, because each kind of edge could be the reason why one of the other kind may go.
    for find, rule in ((find_redundant, "redundant_control"), (find_needless_on_constants, "control_on_constant")):
        order, tables = graph.order, graph.tables
        controlled = order[tables.nodes[order, FIRST_CONTROL] != NONE]
        if len(controlled):
            found = np.empty(len(tables.edges), np.int32)
            found = found[: find(tables, controlled, found)]
            sources = tables.edges[found, SOURCE]
            if (tables.nodes[sources, FLAGS] & ARGUMENT).any() and find is find_redundant:
                found = found[~np.isin(sources, _checked_variables(graph))]
            graph.drop_controls(found, rule=rule, guarded=True)


def _checked_variables(graph: Graph) -> list[int]:
    """The variables of loops whose control edges may be the only reason to compute something that can raise."""
    rows = []
    for call in filter(None, (node.call for node in graph.nodes(*ops_with(Trait.WHILE)))):
        if call.condition is not None:
            body = call.callees[0]
            columns = zip(call.arguments, call.condition.arguments, body.arguments, body.results, strict=False)
            for initial, tested, current, following in columns:
                controls = [each.node for each in (tested, current) if each.node.control_users]
                if controls and not tested.users:
                    before = [node for node in graph.upstream([initial.node, following.node]) if node != current.node]
                    if any(node.op == "_Arg" or (node.inputs and node.can_raise) for node in before):
                        rows += [node.row for node in controls]
    return rows

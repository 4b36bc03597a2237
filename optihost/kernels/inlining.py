"""Inlining, in one batch, the calls whose boundary stands for nothing. graph/inlining.py has all the other cases."""

from optihost.kernels.copying import NEW, NEW_PORT, OLD, SUFFIX_BYTES, copy_into, edges_to_copy, find_substitution
from optihost.kernels.editing import count_uses, disconnect, regroup
from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import attach, detach, is_fed
from optihost.kernels.tables import *

# The columns of a call. Its body is a stretch of the order, and its arguments and then its results are a stretch of ends.
CALL, BODY_START, BODY_END, FIRST_END, ARGUMENTS, RESULTS = range(6)

ALL_INLINED, NOT_PLAIN, NEEDS_ROOM = range(3)


@helper
def _is_plain(t: Tables, call: int, rows: Ints, arguments: Ints, is_used: Ints) -> bool:
    """Whether a call can start at once, has nothing to hand on but its results, and has a user for each of those."""
    nodes, edges = t.nodes, t.edges
    if nodes[call, FLAGS] & KEPT or nodes[call, DEVICE] != EMPTY:
        return False
    if nodes[call, FIRST_CONTROL] != NONE or nodes[call, FIRST_COLOCATION] != NONE:
        return False
    for index in range(len(arguments)):
        edge = nodes[call, FIRST_INPUT] + index
        if nodes[edges[edge, SOURCE], FLAGS] & GUARDED and not is_fed(t, edges[edge, SOURCE], edges[edge, PORT]):
            return False
        is_sorted = index == 0 or arguments[index - 1] < arguments[index]  # as substitutions must be
        if not is_sorted or count_uses(t, arguments[index], CONTROL, 1):
            return False
    for node in rows:
        if nodes[node, FIRST_CONTROL] != NONE:
            return False
    for port in range(len(is_used)):
        is_used[port] = 0
    unused, edge = len(is_used), nodes[call, FIRST_USE]
    while edge != NONE:
        port = edges[edge, PORT]
        if port == CONTROL:
            return False
        if port >= 0 and not is_used[port]:
            is_used[port] = 1
            unused -= 1
        edge = edges[edge, NEXT_USE]
    return unused == 0


@helper
def _hand_over_results(t: Tables, call: int, results: Ints, substitutions: Ints) -> None:
    """Move the call's users to the copies of what its function returns."""
    nodes, edges = t.nodes, t.edges
    edge = nodes[call, FIRST_USE]
    while edge != NONE:
        following = edges[edge, NEXT_USE]
        if edges[edge, PORT] >= 0:
            returned = nodes[results[edges[edge, PORT]], FIRST_INPUT]
            source, port = edges[returned, SOURCE], edges[returned, PORT]
            index = find_substitution(substitutions, source, port)
            detach(t, edge)
            if index == NONE:
                attach(t, edge, nodes[source, VIA], port)
            else:
                attach(t, edge, substitutions[index, NEW], substitutions[index, NEW_PORT])
        edge = following


@kernel
def inline_calls(
    t: Tables, calls: Ints, order: Ints, ends: Ints, substitutions: Ints, is_used: Ints, text: Ints
) -> tuple[int, int, int]:
    """Replace calls by copies of their bodies, which are pure, have no devices and have no unused node.

    `substitutions` is zeros, with a row for each argument of any call. `is_used` is scratch for any call's results, and
    `text` for a name. Returns how it ended and at which call. For NEEDS_ROOM, then comes a number of rows and bytes that
    is enough for that call in every table, and in `text`.
    """
    nodes, edges, counts = t.nodes, t.edges, t.counts
    for index in range(len(calls)):
        call, rows = calls[index, CALL], order[calls[index, BODY_START] : calls[index, BODY_END]]
        middle = calls[index, FIRST_END] + calls[index, ARGUMENTS]
        arguments, results = ends[calls[index, FIRST_END] : middle], ends[middle : middle + calls[index, RESULTS]]
        if not _is_plain(t, call, rows, arguments, is_used[: len(results)]):
            return NOT_PLAIN, index, 0
        size, new_edges = 0, edges_to_copy(t, rows, call, 0)
        for node in rows:
            size += t.strings[nodes[node, NAME], SIZE] + SUFFIX_BYTES
        if (
            counts[NODE_COUNT] + len(rows) > len(nodes)
            or counts[STRING_COUNT] + len(rows) > len(t.strings)
            or counts[EDGE_COUNT] + new_edges > len(edges)
            or counts[POOL_COUNT] + size > len(t.pool)
            or size > len(text)
        ):
            return NEEDS_ROOM, index, max(size, new_edges)
        given = substitutions[: len(arguments)]
        for place in range(len(arguments)):
            edge = nodes[call, FIRST_INPUT] + place
            given[place, OLD] = arguments[place]
            given[place, NEW], given[place, NEW_PORT] = edges[edge, SOURCE], edges[edge, PORT]
        copy_into(t, rows, nodes[call, SCOPE], call, given, ends[:0], False, text)
        _hand_over_results(t, call, results, given)
        disconnect(t, call)
        regroup(t, call, NONE)
    return ALL_INLINED, len(calls), 0

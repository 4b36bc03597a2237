"""Topological order, reachability, validation, and the flags that follow from a node's inputs."""

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import first_wait, is_fed, next_wait, output_type, traits_of
from optihost.kernels.tables import *

SOUND, CYCLE, BROKEN_EDGE, MISSING_OUTPUT = range(4)

_ON_PATH, _PLACED = 1, 2


@helper
def is_back_edge(t: Tables, source: int, target: int) -> bool:
    """The one kind of edge that may close a cycle: from a v1 loop's body to its next iteration."""
    return traits_of(t, source) & NEXT_ITERATION != 0 and traits_of(t, target) & MERGE != 0


@kernel
def sort_nodes(t: Tables, rows: Ints, state: Ints, path: Ints, cursors: Ints, order: Ints) -> tuple[int, int]:
    """Write `rows` into `order` so that inputs come first, moving as little as needed, and check every edge.

    `state` is zero for every node. `path` and `cursors` are scratch as long as `rows`.
    Returns SOUND and the count, or a fault and its edge.
    """
    nodes, edges = t.nodes, t.edges
    count = 0
    for root in rows:
        if state[root]:
            continue
        depth = 0
        path[0], cursors[0], state[root] = root, first_wait(t, root), _ON_PATH
        while depth >= 0:
            node, edge = path[depth], cursors[depth]
            if edge == NONE:
                state[node] = _PLACED
                order[count] = node
                count += 1
                depth -= 1
                continue
            cursors[depth] = next_wait(t, node, edge)
            source = edges[edge, SOURCE]
            if source == NONE or nodes[source, FLAGS] & DEAD or nodes[source, SCOPE] != nodes[node, SCOPE]:
                return BROKEN_EDGE, edge
            if 0 <= t.forms[nodes[source, FORM], OUTPUT_COUNT] <= edges[edge, PORT] < LABELLED:
                return MISSING_OUTPUT, edge
            if state[source] == _PLACED or is_back_edge(t, source, node):
                continue
            if state[source] == _ON_PATH:
                return CYCLE, edge
            depth += 1
            path[depth], cursors[depth], state[source] = source, first_wait(t, source), _ON_PATH
    return SOUND, count


@helper
def derive(t: Tables, node: int) -> None:
    """Set a node's DEPTH and its MALFORMED, OPAQUE and GUARDED flags from those of its inputs."""
    nodes, edges, forms, runs = t.nodes, t.edges, t.forms, t.runs
    form = nodes[node, FORM]
    traits = forms[form, TRAITS]
    flags = nodes[node, FLAGS] & ~(MALFORMED | OPAQUE | GUARDED)
    inputs = nodes[node, INPUTS]
    typed = forms[form, INPUT_COUNT] == inputs
    if not typed and forms[form, INPUT_COUNT] != NONE:
        flags |= MALFORMED
    if not traits & (PURE | ENTRY) or traits & SPECIAL:
        flags |= GUARDED
    depth = index = 0
    run = forms[form, FIRST_INPUT_RUN]
    first = nodes[node, FIRST_INPUT]
    for edge in range(first, first + inputs):
        source, port = edges[edge, SOURCE], edges[edge, PORT]
        if typed:
            if index == runs[run, LENGTH]:
                run, index = run + 1, 0
            index += 1
            given = output_type(t, source, port)
            if given != runs[run, DTYPE] and given != 0 and runs[run, DTYPE] != 0:
                flags |= MALFORMED
        if nodes[source, FED] and is_fed(t, source, port):
            continue
        if traits & MERGE and is_back_edge(t, source, node):
            continue
        flags |= nodes[source, FLAGS] & (GUARDED | STALE)
        depth = max(depth, nodes[source, DEPTH])
        if forms[nodes[source, FORM], TRAITS] & REFERENCE:
            flags |= OPAQUE | GUARDED  # what it sees depends on when it runs
    edge = nodes[node, FIRST_CONTROL]
    while edge != NONE:
        flags |= GUARDED
        if not is_back_edge(t, edges[edge, SOURCE], node):
            depth = max(depth, nodes[edges[edge, SOURCE], DEPTH])
        edge = edges[edge, NEXT]
    is_held = flags & MEETS_WRITE or flags & (KEPT | FETCHED) == KEPT
    if flags & (MALFORMED | SEALED) or is_held or nodes[node, FED] or traits & (SPECIAL | OWN_GRADIENT):
        flags |= OPAQUE
    if traits & ENTER:
        depth += 1
    elif traits & EXIT:
        depth = max(depth - 1, 0)
    nodes[node, DEPTH] = depth
    nodes[node, FLAGS] = flags


@helper
def _mark_before_writes(t: Tables, order: Ints) -> None:
    """Set BEFORE_WRITE, and make opaque the nodes whose outputs an in-place op overwrites, so that none is shared."""
    nodes, edges = t.nodes, t.edges
    for rank in range(len(order) - 1, -1, -1):
        node = order[rank]
        traits, flags = traits_of(t, node), nodes[node, FLAGS]
        edge = first_wait(t, node) if traits & WRITES or flags & BEFORE_WRITE else NONE
        while edge != NONE:
            source = edges[edge, SOURCE]
            nodes[source, FLAGS] |= BEFORE_WRITE
            is_target = traits & IN_PLACE and edge == nodes[node, FIRST_INPUT]
            if edges[edge, PORT] >= 0 and (is_target or (flags & MUTABLE and traits & SHARES)):
                nodes[source, FLAGS] |= MUTABLE | MEETS_WRITE | OPAQUE
            edge = next_wait(t, node, edge)


@helper
def _mark_readers(t: Tables, order: Ints) -> None:
    """Make opaque the nodes that read overwritten memory at a set time, since a rewrite may read it earlier or later.

    An Identity of a v1 variable is no copy, so `read * 1` before an assignment is not `read`.
    """
    nodes, edges = t.nodes, t.edges
    for node in order:
        traits, reads = traits_of(t, node), False
        edge = first_wait(t, node)
        while edge != NONE:
            source = edges[edge, SOURCE]
            if traits_of(t, source) & WRITES or nodes[source, FLAGS] & AFTER_WRITE:
                nodes[node, FLAGS] |= AFTER_WRITE
            reads = reads or (edges[edge, PORT] >= 0 and nodes[source, FLAGS] & MUTABLE != 0)
            edge = next_wait(t, node, edge)
        if traits & (REFERENCE | IN_PLACE) or (reads and traits & SHARES):
            nodes[node, FLAGS] |= MUTABLE
        is_timed = nodes[node, FLAGS] & (BEFORE_WRITE | AFTER_WRITE) != 0
        if reads and is_timed and traits & (PURE | IGNORES_ELEMENTS) == PURE:
            nodes[node, FLAGS] |= MEETS_WRITE | OPAQUE


@kernel
def derive_all(t: Tables, order: Ints) -> None:
    """Bring every node's derived columns up to date, and drop the shape hints that an edit has voided."""
    nodes = t.nodes
    writes = False
    for rank in range(len(order)):
        node = order[rank]
        nodes[node, FLAGS] &= ~(MEETS_WRITE | MUTABLE | BEFORE_WRITE | AFTER_WRITE)
        writes = writes or traits_of(t, node) & WRITES != 0
        derive(t, node)
        nodes[node, RANK] = rank
        nodes[node, FORWARD] = NONE
        if nodes[node, FLAGS] & STALE:
            nodes[node, HINTS] = EMPTY
    if writes:
        _mark_before_writes(t, order)
        _mark_readers(t, order)


@helper
def is_placed(t: Tables, node: int) -> bool:
    """Whether being colocated with this node says anything about where to run."""
    edge = t.nodes[node, FIRST_COLOCATION]
    while edge != NONE and t.edges[edge, SOURCE] == node:
        edge = t.edges[edge, NEXT]
    return bool(edge != NONE or t.nodes[node, DEVICE] != EMPTY)


@kernel
def reach(t: Tables, roots: Ints, past_feeds: bool, reached: Ints, stack: Ints) -> None:
    """Set `reached` for `roots` and all that they need: inputs, control inputs, and placed nodes to be colocated with.

    `reached` and `stack` have an element for each node. A fed tensor needs nothing unless `past_feeds`.
    """
    nodes, edges = t.nodes, t.edges
    depth = 0
    for root in roots:
        if not reached[root]:
            reached[root], stack[depth] = 1, root
            depth += 1
    while depth:
        depth -= 1
        node = stack[depth]
        edge = first_wait(t, node)
        while edge != NONE:
            source = edges[edge, SOURCE]
            if not reached[source] and (past_feeds or not is_fed(t, source, edges[edge, PORT])):
                reached[source], stack[depth] = 1, source
                depth += 1
            edge = next_wait(t, node, edge)
        edge = nodes[node, FIRST_COLOCATION]
        while edge != NONE:
            source = edges[edge, SOURCE]
            if source != NONE and not reached[source] and is_placed(t, source):
                reached[source], stack[depth] = 1, source
                depth += 1
            edge = edges[edge, NEXT]

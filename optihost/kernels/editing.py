"""The editor's safety rules, for one edit and for arrays of them. graph/editor.py adds the cases that need a new node."""

from optihost.kernels.dependencies import begin_search, list_dependencies
from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import (
    attach,
    detach,
    drop_edge,
    is_fed,
    is_pure,
    new_edge,
    output_type,
    traits_of,
)
from optihost.kernels.order import is_placed
from optihost.kernels.tables import *

# How one edit ends. NEEDS_NODE: it is safe only with an Identity left in the old node's place.
REFUSED, DONE, NEEDS_NODE, WRONG_TYPE, NEEDS_EDGES = range(5)

MAX_CONTROLS = 64
"""The most control inputs that are handed on in one edit. Without a limit, a chain of them takes quadratic time."""


@helper
def device_of(t: Tables, node: int) -> int:
    """The device that a node asks for, itself or through a node that it is colocated with."""
    device: int = t.nodes[node, DEVICE]
    edge = t.nodes[node, FIRST_COLOCATION]
    while device == EMPTY and edge != NONE:
        if t.edges[edge, SOURCE] != NONE:
            device = t.nodes[t.edges[edge, SOURCE], DEVICE]
        edge = t.edges[edge, NEXT]
    return device


@helper
def count_uses(t: Tables, node: int, port: int, most: int) -> int:
    """How many edges of one port, CONTROL or COLOCATION lead from this node to others. It stops counting at `most`."""
    count, edge = 0, t.nodes[node, FIRST_USE]
    while edge != NONE and count < most:
        if t.edges[edge, PORT] == port and t.edges[edge, TARGET] != node:
            count += 1
        edge = t.edges[edge, NEXT_USE]
    return count


@helper
def release(t: Tables, node: int) -> None:
    """Have `collect` look at a node that has lost a user."""
    nodes = t.nodes
    if node != NONE and nodes[node, USES] == 0 and not nodes[node, FLAGS] & (QUEUED | DEAD):
        nodes[node, FLAGS] |= QUEUED
        nodes[node, NEXT_WORK] = t.counts[WORK]
        t.counts[WORK] = node


@helper
def clear_inputs(t: Tables, node: int) -> None:
    first = t.nodes[node, FIRST_INPUT]
    for edge in range(first, first + t.nodes[node, INPUTS]):
        source = t.edges[edge, SOURCE]
        detach(t, edge)
        release(t, source)
    t.nodes[node, INPUTS] = 0


@helper
def clear_list(t: Tables, node: int, head: int) -> None:
    """Drop all of a node's control inputs, or all of its colocations."""
    while t.nodes[node, head] != NONE:
        source = t.edges[t.nodes[node, head], SOURCE]
        drop_edge(t, t.nodes[node, head])
        if source != node:
            release(t, source)


@helper
def disconnect(t: Tables, node: int) -> None:
    t.nodes[node, FLAGS] |= DEAD
    clear_inputs(t, node)
    clear_list(t, node, FIRST_CONTROL)
    clear_list(t, node, FIRST_COLOCATION)


@helper
def regroup(t: Tables, node: int, leader: int) -> None:
    """Keep together the nodes that are colocated with one that goes: under `leader`, or else under one of them."""
    edges = t.edges
    elected = leader == NONE
    edge = t.nodes[node, FIRST_USE]
    while elected and edge != NONE:
        member = edges[edge, TARGET]
        if edges[edge, PORT] == COLOCATION and (leader == NONE or t.nodes[member, RANK] > t.nodes[leader, RANK]):
            leader = member
        edge = edges[edge, NEXT_USE]
    edge = t.nodes[node, FIRST_USE]
    while edge != NONE:
        following = edges[edge, NEXT_USE]
        if edges[edge, PORT] == COLOCATION:
            if edges[edge, TARGET] == leader:
                drop_edge(t, edge)
            else:
                detach(t, edge)
                attach(t, edge, leader, COLOCATION)
        edge = following


@helper
def add_control(t: Tables, node: int, source: int) -> None:
    """Give `node` the control input `source`, unless it is among its first few already."""
    edge = t.nodes[node, FIRST_CONTROL]
    for _ in range(8):
        if edge == NONE:
            break
        if t.edges[edge, SOURCE] == source:
            return
        edge = t.edges[edge, NEXT]
    attach(t, new_edge(t, node, CONTROL, NONE), source, CONTROL)
    t.nodes[node, FLAGS] |= GUARDED


@helper
def _can_hand_on(t: Tables, control_edges: Ints, count: int) -> bool:
    """A control edge cannot say which branch of a Switch it means, and does not depend on the results of a call."""
    if count > len(control_edges):
        return False
    for index in range(count):
        edge = control_edges[index]
        if t.edges[edge, PORT] >= 0 and traits_of(t, t.edges[edge, SOURCE]) & (SWITCH | CALLS):
            return False
    return True


@helper
def _hand_on(t: Tables, user: int, control_edges: Ints, count: int) -> None:
    for index in range(count - 1, -1, -1):
        add_control(t, user, t.edges[control_edges[index], SOURCE])


@helper
def loses_last_use(t: Tables, node: int) -> bool:
    """Count one more use of a node as lost, since `begin_search`. True if it would now go and leave no control edge."""
    if t.nodes[node, MARK] != t.counts[STAMP]:
        t.nodes[node, MARK], t.nodes[node, VIA] = t.counts[STAMP], 0
        # A function's result does not count, because it goes if no caller uses it.
        edge = t.nodes[node, FIRST_USE] if t.nodes[node, SCOPE] and t.nodes[node, USES] <= MAX_CONTROLS else NONE
        while edge != NONE:
            if t.edges[edge, PORT] >= 0 and t.nodes[t.edges[edge, TARGET], FLAGS] & RESULT:
                t.nodes[node, VIA] += 1
            edge = t.edges[edge, NEXT_USE]
    t.nodes[node, VIA] += 1
    return bool(t.nodes[node, VIA] == t.nodes[node, USES] and not t.nodes[node, FLAGS] & (GUARDED | KEPT))


@helper
def _may_be_check(t: Tables, node: int) -> bool:
    """Whether the op of a node, or of one that would go with it, can raise. A search that gets too long says yes."""
    begin_search(t)
    t.queue[0], position, length = node, 0, 1
    while position < length:
        current = t.queue[position]
        position += 1
        first, inputs = t.nodes[current, FIRST_INPUT], t.nodes[current, INPUTS]
        if traits_of(t, current) & FALLIBLE or length + inputs > len(t.queue):
            return True
        for edge in range(first, first + inputs):
            if loses_last_use(t, t.edges[edge, SOURCE]):
                t.queue[length] = t.edges[edge, SOURCE]
                length += 1
    return False


@helper
def dissolve(t: Tables, node: int, most_users: int, control_edges: Ints, cannot_raise: bool) -> int:
    """Remove a pure node whose values nobody uses. Its control users take over its dependencies.

    A node that has control users and may raise is a check, and stays unless the caller knows that it `cannot_raise`.
    """
    nodes, edges = t.nodes, t.edges
    if nodes[node, USES] or nodes[node, FLAGS] & (DEAD | KEPT | RESULT):
        return REFUSED
    users = count_uses(t, node, CONTROL, most_users + 1)
    replaced = nodes[node, FORWARD] != NONE and users == 0
    if not (is_pure(t, node) or replaced) or users > most_users:
        return REFUSED
    if is_placed(t, node) and count_uses(t, node, COLOCATION, 1):
        return REFUSED
    if users:
        if not cannot_raise and _may_be_check(t, node):
            return REFUSED
        count = list_dependencies(t, node, NONE, CONTROL, control_edges)
        if users * count > users + count or not _can_hand_on(t, control_edges, count):
            return REFUSED
        if t.counts[EDGE_COUNT] + users * count > len(edges):
            return NEEDS_EDGES
        edge = nodes[node, FIRST_USE]
        while edge != NONE:
            following = edges[edge, NEXT_USE]
            if edges[edge, PORT] == CONTROL:
                drop_edge(t, edge)
                _hand_on(t, edges[edge, TARGET], control_edges, count)
            edge = following
    disconnect(t, node)
    regroup(t, node, NONE)
    return DONE


@kernel
def collect(t: Tables, control_edges: Ints) -> int:
    """Dissolve the released nodes, and what that frees in turn."""
    return collect_released(t, control_edges)


@helper
def collect_released(t: Tables, control_edges: Ints) -> int:
    while t.counts[WORK] != NONE:
        node = t.counts[WORK]
        t.counts[WORK] = t.nodes[node, NEXT_WORK]
        t.nodes[node, FLAGS] &= ~QUEUED
        if dissolve(t, node, MAX_CONTROLS, control_edges, False) == NEEDS_EDGES:
            release(t, node)
            return NEEDS_EDGES
    return DONE


@helper
def _check_bypass(t: Tables, node: int, replacement: int, port: int) -> int:
    nodes = t.nodes
    flags, form = nodes[node, FLAGS], nodes[node, FORM]
    if (flags | nodes[replacement, FLAGS]) & (DEAD | RESULT) or flags & OPAQUE or node == replacement:
        return REFUSED
    if nodes[node, SCOPE] != nodes[replacement, SCOPE] or nodes[node, FORWARD] != NONE:
        return REFUSED
    if port == ALL_PORTS:
        if t.forms[form, CANONICAL] != t.forms[nodes[replacement, FORM], CANONICAL]:
            return WRONG_TYPE
        if flags & KEPT or not t.forms[form, TRAITS] & MERGEABLE or nodes[replacement, FLAGS] & OPAQUE:
            return REFUSED
    else:
        if not t.forms[form, TRAITS] & PURE or nodes[node, USES] != count_uses(t, node, 0, nodes[node, USES]):
            return REFUSED
        old_type, new_type = output_type(t, node, 0), output_type(t, replacement, port)
        if old_type != new_type and old_type != 0 and new_type != 0:
            return WRONG_TYPE
        if flags & KEPT:
            return NEEDS_NODE
        if nodes[node, USES] == 0:
            return REFUSED
        # The node takes a snapshot of a variable, or tells its control users which branch is live.
        if traits_of(t, replacement) & (REFERENCE | UNKNOWN) and not is_fed(t, replacement, port):
            return NEEDS_NODE
        if traits_of(t, replacement) & SWITCH and count_uses(t, node, CONTROL, 1):
            return NEEDS_NODE
    device = device_of(t, node)
    if nodes[node, DEPTH] != nodes[replacement, DEPTH] or (device != EMPTY and device != device_of(t, replacement)):
        return NEEDS_NODE
    return DONE


@helper
def _may_free_input(t: Tables, node: int, control_edges: Ints, count: int) -> bool:
    """Whether one of these edges is from an input that may go with the node. A control edge would keep that running."""
    for index in range(count):
        edge = control_edges[index]
        source = t.edges[edge, SOURCE]
        is_own = t.edges[edge, PORT] >= 0 and t.nodes[source, USES] <= t.nodes[node, INPUTS]
        if is_own and traits_of(t, source) & (PURE | HARMLESS):
            return True
    return False


@helper
def bypass(t: Tables, node: int, replacement: int, port: int, control_edges: Ints) -> int:
    """Give the users of a node's first output another value, or with ALL_PORTS all of its users an equal node."""
    nodes, edges = t.nodes, t.edges
    while nodes[replacement, FORWARD] != NONE:
        if nodes[replacement, FORWARD_PORT] != ALL_PORTS:
            if port != 0:
                return REFUSED
            port = nodes[replacement, FORWARD_PORT]
        replacement = nodes[replacement, FORWARD]
    verdict = _check_bypass(t, node, replacement, port)
    if verdict != DONE:
        return verdict
    count = list_dependencies(t, node, replacement, CONTROL if port == ALL_PORTS else port, control_edges)
    if count:
        uses = nodes[node, USES]
        if (
            port == ALL_PORTS
            or not _can_hand_on(t, control_edges, count)
            or (count > 1 and uses * count > MAX_CONTROLS)
            or _may_free_input(t, node, control_edges, count)
        ):
            return NEEDS_NODE
        edge = nodes[node, FIRST_USE]
        while edge != NONE:
            user = edges[edge, TARGET]
            # A control input does not stop a Merge, and a function's result cannot have one.
            if edges[edge, PORT] >= 0 and (traits_of(t, user) & ROUTES or nodes[user, FLAGS] & RESULT):
                return NEEDS_NODE
            edge = edges[edge, NEXT_USE]
        if t.counts[EDGE_COUNT] + uses * count > len(edges):
            return NEEDS_EDGES
    edge = nodes[node, FIRST_USE]
    while edge != NONE:
        following, old_port = edges[edge, NEXT_USE], edges[edge, PORT]
        if old_port >= 0 or (old_port == CONTROL and port == ALL_PORTS):
            detach(t, edge)
            attach(t, edge, replacement, old_port if port == ALL_PORTS else port)
            _hand_on(t, edges[edge, TARGET], control_edges, count)
        edge = following
    if device_of(t, node) != EMPTY:
        regroup(t, node, replacement)
    nodes[node, FORWARD], nodes[node, FORWARD_PORT] = replacement, port
    release(t, node)
    return DONE


@kernel
def bypass_all(
    t: Tables, rows: Ints, replacements: Ints, ports: Ints, first: int, control_edges: Ints, verdicts: Ints
) -> int:
    """Bypass each of `rows` from `first` on, noting each verdict. Returns where it stopped for want of edges."""
    for index in range(first, len(rows)):
        verdicts[index] = bypass(t, rows[index], replacements[index], ports[index], control_edges)
        if verdicts[index] == NEEDS_EDGES:
            return index
    return len(rows)


@kernel
def dissolve_all(t: Tables, rows: Ints, first: int, control_edges: Ints, verdicts: Ints) -> int:
    """Dissolve each of `rows` from `first` on, noting each verdict. Returns where it stopped for want of edges."""
    for index in range(first, len(rows)):
        verdicts[index] = dissolve(t, rows[index], len(t.edges), control_edges, False)
        if verdicts[index] == NEEDS_EDGES:
            return index
    return len(rows)


@kernel
def delete_all(t: Tables, rows: Ints) -> int:
    """Delete nodes that only each other use. If another node uses one, returns that edge and changes nothing."""
    nodes, edges = t.nodes, t.edges
    t.counts[STAMP] += 1
    for node in rows:
        nodes[node, MARK] = t.counts[STAMP]
    for node in rows:
        edge: int = nodes[node, FIRST_USE]
        while edge != NONE:
            if edges[edge, PORT] != COLOCATION and nodes[edges[edge, TARGET], MARK] != t.counts[STAMP]:
                return edge
            edge = edges[edge, NEXT_USE]
    for node in rows:
        disconnect(t, node)
    for node in rows:
        regroup(t, node, NONE)
    return NONE


@kernel
def drop_controls(t: Tables, controls: Ints) -> None:
    """Take these control edges out."""
    for edge in controls:
        source = t.edges[edge, SOURCE]
        if source != NONE:
            drop_edge(t, edge)
            release(t, source)

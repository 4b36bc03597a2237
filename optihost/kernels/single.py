"""The steps of a single edit. They take only the tables and integers, so a store binds each of them once.

What does not fit in an integer lies in the tables' spare room: bytes at the end of the pool, and inputs in the SOURCE and
PORT of the next free edges.
"""

from optihost.kernels.editing import bypass, clear_inputs, disconnect, dissolve
from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import attach, named, new_edge, new_node
from optihost.kernels.order import derive
from optihost.kernels.strings import intern
from optihost.kernels.tables import *

NAME_TAKEN, UNUSABLE_INPUT = -1, -2


@helper
def _are_usable(t: Tables, scope: int, count: int) -> bool:
    for edge in range(t.counts[EDGE_COUNT], t.counts[EDGE_COUNT] + count):
        source = t.edges[edge, SOURCE]
        if t.nodes[source, FLAGS] & DEAD or t.nodes[source, SCOPE] != scope:
            return False
    return True


@helper
def _take_inputs(t: Tables, node: int, count: int) -> None:
    first = t.counts[EDGE_COUNT]
    t.nodes[node, FIRST_INPUT], t.nodes[node, INPUTS] = first, count
    for edge in range(first, first + count):
        source, port = t.edges[edge, SOURCE], t.edges[edge, PORT]
        attach(t, new_edge(t, node, port, NONE), source, port)


@kernel
def intern_spare(t: Tables, size: int, kind: int) -> int:
    """The row of the string that lies at the end of the pool."""
    return intern(t, t.pool, t.counts[POOL_COUNT], t.counts[POOL_COUNT] + size, kind)


@kernel
def add_node(t: Tables, size: int, form: int, scope: int, count: int, like: int) -> int:
    """Add a node with the spare name and inputs, on the device of `like` or NONE. Returns its row or a fault."""
    if not _are_usable(t, scope, count):
        return UNUSABLE_INPUT
    name = intern(t, t.pool, t.counts[POOL_COUNT], t.counts[POOL_COUNT] + size, scope)
    if named(t, name) != NONE:
        return NAME_TAKEN
    node = new_node(t, name, form, scope)
    if count:
        _take_inputs(t, node, count)
    if like != NONE:
        t.nodes[node, DEVICE] = t.nodes[like, DEVICE]
    derive(t, node)
    return node


@kernel
def set_inputs(t: Tables, node: int, count: int) -> bool:
    """Give a node the inputs that lie in the spare room, if it can use them all."""
    if not _are_usable(t, t.nodes[node, SCOPE], count):
        return False
    clear_inputs(t, node)
    _take_inputs(t, node, count)
    return True


@kernel
def bypass_node(t: Tables, control_edges: Ints, node: int, replacement: int, port: int) -> int:
    return bypass(t, node, replacement, port, control_edges)


@kernel
def dissolve_node(t: Tables, control_edges: Ints, node: int, most_users: int) -> int:
    """Dissolve a node that is known not to be a check."""
    return dissolve(t, node, most_users, control_edges, True)


@kernel
def derive_node(t: Tables, node: int) -> None:
    derive(t, node)


@kernel
def remove_node(t: Tables, node: int) -> None:
    disconnect(t, node)

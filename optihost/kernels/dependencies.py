"""Which nodes have certainly run by the time that a node runs.

A search stamps what it finds a short way upstream, and `covers` then answers for any edge. The search is bounded, so a
"no" may be wrong. That costs a redundant control edge, never a result.
"""

from optihost.kernels.jit import helper
from optihost.kernels.links import first_wait, is_fed, next_wait, traits_of
from optihost.kernels.tables import *

SEARCH_EDGES = 64
"""The usual budget of `search`."""


@helper
def begin_search(t: Tables) -> None:
    """Forget the last search. Then say what is known with `note` and `expect`, call `search`, and ask `covers`."""
    t.counts[STAMP] += 1
    t.queue[0] = 0  # the length of the queue, which follows


@helper
def expect(t: Tables, node: int) -> None:
    """Have `search` look at this node's inputs, if its running proves that they ran."""
    traits = traits_of(t, node)
    # TensorFlow may inline a call, a Merge needs one input only, and the others cross into another frame or iteration.
    proves = traits & SWITCH or not traits & (ROUTES | CALLS | UNKNOWN)
    if proves and not t.nodes[node, FLAGS] & OPAQUE and t.queue[0] + 1 < len(t.queue):
        t.queue[0] += 1
        t.queue[t.queue[0]] = node


@helper
def note(t: Tables, node: int, port: int) -> None:
    """Record that an output of `node`, or for CONTROL the node itself, is sure to be done."""
    nodes = t.nodes
    if nodes[node, MARK] != t.counts[STAMP]:
        nodes[node, MARK], nodes[node, VIA] = t.counts[STAMP], port
        expect(t, node)
    elif (port >= 0) == (traits_of(t, node) & SWITCH != 0):
        nodes[node, VIA] = port  # keep whichever says more


@helper
def search(t: Tables, budget: int) -> None:
    """Note the inputs of the expected nodes, nearest first, until `budget` edges have been looked at."""
    position = 1
    while position <= t.queue[0] and budget > 0:
        node = t.queue[position]
        position += 1
        edge = first_wait(t, node)
        while edge != NONE and budget > 0:
            note(t, t.edges[edge, SOURCE], t.edges[edge, PORT])
            budget -= 1
            edge = next_wait(t, node, edge)


@helper
def covers(t: Tables, node: int, port: int) -> bool:
    """Whether the last search makes an edge from this output, or for CONTROL from this node, needless for the order."""
    nodes = t.nodes
    if nodes[node, MARK] != t.counts[STAMP]:
        return False
    via, traits = nodes[node, VIA], traits_of(t, node)
    if via == port:
        return True
    if traits & SWITCH:
        return port == CONTROL and not nodes[node, FLAGS] & OPAQUE  # only one of its outputs is live
    if traits & CALLS:
        return (
            False  # once TensorFlow has lowered it, its results and its control edges depend on different parts of it
        )
    if traits & UNKNOWN or nodes[node, FLAGS] & OPAQUE:
        return bool(via == CONTROL)  # one result may be ready, or fed, before the node has done all its work
    return True


@helper
def matters(t: Tables, edge: int) -> bool:
    """Whether anyone could tell if the target of this edge stopped depending on it."""
    source, port = t.edges[edge, SOURCE], t.edges[edge, PORT]
    if port == CONTROL:
        is_plain_source = first_wait(t, source) == NONE and not t.nodes[source, FLAGS] & (GUARDED | ARGUMENT)
        return not is_plain_source
    return t.nodes[source, FLAGS] & GUARDED != 0 and not is_fed(t, source, port)


@helper
def list_dependencies(t: Tables, node: int, replacement: int, new_port: int, control_edges: Ints) -> int:
    """Write into `control_edges` the edges of `node` that matter and that reading `replacement` does not imply.

    `replacement` may be NONE. Returns their number, which may be more than fitted.
    """
    if not t.nodes[node, FLAGS] & GUARDED:
        return 0
    begin_search(t)
    if replacement != NONE:
        note(t, replacement, new_port)
    searched, count = replacement == NONE, 0
    edge = first_wait(t, node)
    while edge != NONE:
        source, port = t.edges[edge, SOURCE], t.edges[edge, PORT]
        if matters(t, edge) and not covers(t, source, port):
            if not searched:
                search(t, SEARCH_EDGES + 2 * t.nodes[node, INPUTS])
                searched = True
                continue
            if count < len(control_edges):
                control_edges[count] = edge
            count += 1
            note(t, source, port)
        edge = next_wait(t, node, edge)
    return count

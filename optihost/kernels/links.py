"""Rows and edges at the lowest level. These keep the lists consistent, and know nothing of what is safe."""

from optihost.kernels.jit import helper
from optihost.kernels.tables import *


@helper
def new_node(t: Tables, name: int, form: int, scope: int) -> int:
    nodes = t.nodes
    node: int = t.counts[NODE_COUNT]
    t.counts[NODE_COUNT] = node + 1
    # Spare rows are zero, which is right for every other column.
    nodes[node, NAME] = name
    nodes[node, FORM] = form
    nodes[node, SCOPE] = scope
    nodes[node, RANK] = node
    nodes[node, FIRST_CONTROL] = nodes[node, FIRST_COLOCATION] = nodes[node, FIRST_USE] = NONE
    nodes[node, TENSOR] = nodes[node, FORWARD] = NONE
    t.strings[name, OWNER] = node
    return node


@helper
def named(t: Tables, name: int) -> int:
    """The live node that has this name, or NONE."""
    node: int = t.strings[name, OWNER]
    if node == NONE or t.nodes[node, FLAGS] & DEAD or t.nodes[node, NAME] != name:
        return NONE
    return node


@helper
def traits_of(t: Tables, node: int) -> int:
    """The TRAITS bits of a node's form."""
    traits: int = t.forms[t.nodes[node, FORM], TRAITS]
    return traits


@helper
def is_pure(t: Tables, node: int) -> bool:
    """Whether a node's outputs follow from its op, attributes and inputs, and it does nothing else."""
    return traits_of(t, node) & PURE != 0 and t.nodes[node, FLAGS] & OPAQUE == 0


@helper
def is_fed(t: Tables, node: int, port: int) -> bool:
    """Whether this output is fed."""
    return port >= 0 and bool((t.nodes[node, FED] >> min(port, LAST_FED_BIT)) & 1)


@helper
def output_run(t: Tables, form: int, port: int) -> int:
    """The run that has this output, which must exist."""
    low: int = t.forms[form, FIRST_OUTPUT_RUN]
    high = low + t.forms[form, OUTPUT_RUNS]
    while high - low > 1:
        middle = (low + high) // 2
        if t.runs[middle, FIRST_PORT] <= port:
            low = middle
        else:
            high = middle
    return low


@helper
def output_type(t: Tables, node: int, port: int) -> int:
    """An output's DataType number, or 0 where that is not known."""
    form = t.nodes[node, FORM]
    if port >= t.forms[form, OUTPUT_COUNT]:
        return 0
    dtype: int = t.runs[output_run(t, form, port), DTYPE]
    return dtype


@helper
def attach(t: Tables, edge: int, source: int, port: int) -> None:
    """Give a detached edge its source."""
    edges, nodes = t.edges, t.nodes
    first = nodes[source, FIRST_USE]
    edges[edge, SOURCE] = source
    edges[edge, PORT] = port
    edges[edge, NEXT_USE] = first
    edges[edge, PREVIOUS_USE] = NONE
    if first != NONE:
        edges[first, PREVIOUS_USE] = edge
    nodes[source, FIRST_USE] = edge
    nodes[source, ATTACHED] = (nodes[source, ATTACHED] + 1) & 0x7FFFFFFF
    if port >= 0:
        nodes[source, USES] += 1


@helper
def detach(t: Tables, edge: int) -> None:
    edges, nodes = t.edges, t.nodes
    source = edges[edge, SOURCE]
    if source == NONE:
        return
    before, after = edges[edge, PREVIOUS_USE], edges[edge, NEXT_USE]
    if before == NONE:
        nodes[source, FIRST_USE] = after
    else:
        edges[before, NEXT_USE] = after
    if after != NONE:
        edges[after, PREVIOUS_USE] = before
    if edges[edge, PORT] >= 0:
        nodes[source, USES] -= 1
    edges[edge, SOURCE] = NONE
    edges[edge, LOOSE_NAME] = EMPTY


@helper
def new_edge(t: Tables, target: int, port: int, after: int) -> int:
    """An edge without a source yet. A control or colocation edge joins its list behind `after`, or first for NONE."""
    edges = t.edges
    edge: int = t.counts[EDGE_COUNT]
    t.counts[EDGE_COUNT] = edge + 1
    edges[edge, SOURCE] = NONE
    edges[edge, PORT] = port
    edges[edge, TARGET] = target
    if port < 0:
        head = FIRST_CONTROL if port == CONTROL else FIRST_COLOCATION
        following = t.nodes[target, head] if after == NONE else edges[after, NEXT]
        edges[edge, PREVIOUS] = after
        edges[edge, NEXT] = following
        if following != NONE:
            edges[following, PREVIOUS] = edge
        if after == NONE:
            t.nodes[target, head] = edge
        else:
            edges[after, NEXT] = edge
    return edge


@helper
def drop_edge(t: Tables, edge: int) -> None:
    """Take a control or colocation edge out of the graph."""
    edges = t.edges
    detach(t, edge)
    before, after = edges[edge, PREVIOUS], edges[edge, NEXT]
    if before == NONE:
        t.nodes[edges[edge, TARGET], FIRST_CONTROL if edges[edge, PORT] == CONTROL else FIRST_COLOCATION] = after
    else:
        edges[before, NEXT] = after
    if after != NONE:
        edges[after, PREVIOUS] = before


@helper
def first_wait(t: Tables, node: int) -> int:
    """With `next_wait`, walks a node's data inputs and then its control inputs, until NONE."""
    edge: int = t.nodes[node, FIRST_INPUT] if t.nodes[node, INPUTS] else t.nodes[node, FIRST_CONTROL]
    return edge


@helper
def next_wait(t: Tables, node: int, edge: int) -> int:
    """The edge after this one, in the walk that `first_wait` starts."""
    following: int = edge + 1
    if t.edges[edge, PORT] < 0:
        following = t.edges[edge, NEXT]
    elif following == t.nodes[node, FIRST_INPUT] + t.nodes[node, INPUTS]:
        following = t.nodes[node, FIRST_CONTROL]
    return following

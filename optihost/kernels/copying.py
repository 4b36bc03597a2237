"""Copying sets of nodes, finding their rims, and turning nodes into constants, all in batches."""

from optihost.kernels.editing import clear_inputs
from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import attach, first_wait, is_pure, named, new_edge, new_node, next_wait, output_type
from optihost.kernels.order import derive
from optihost.kernels.strings import copy_bytes, intern, lookup
from optihost.kernels.tables import *

# The columns of a substitution. IS_GATED says that the new source already depends on the gates.
OLD, OLD_PORT, NEW, NEW_PORT, IS_GATED = range(5)
SUBSTITUTION_COLUMNS = 5

SUFFIX_BYTES = 12
"""The most that a name grows by when it is taken."""

_UNDERSCORE, _ZERO = 95, 48


@helper
def _stamp(t: Tables, rows: Ints) -> None:
    t.counts[STAMP] += 1
    for node in rows:
        t.nodes[node, MARK] = t.counts[STAMP]


@helper
def _is_stamped(t: Tables, node: int) -> bool:
    return bool(node != NONE and t.nodes[node, MARK] == t.counts[STAMP])


@kernel
def gather(t: Tables, found: Ints, count: int) -> int:
    """Extend the first `count` rows of `found` by all that they depend on. Returns the new count.

    Unlike `reach` it needs no array over the whole graph. `found` has room for the rows' scope, and has no duplicates.
    """
    t.counts[STAMP] += 1
    for index in range(count):
        t.nodes[found[index], MARK] = t.counts[STAMP]
    index = 0
    while index < count:
        node = found[index]
        index += 1
        edge = first_wait(t, node)
        while edge != NONE:
            source = t.edges[edge, SOURCE]
            if not _is_stamped(t, source):
                t.nodes[source, MARK], found[count] = t.counts[STAMP], source
                count += 1
            edge = next_wait(t, node, edge)
    return count


@kernel
def list_rim(t: Tables, rows: Ints, leaving: bool, found: Ints) -> int:
    """List the data and control edges that enter `rows`, or that leave them. Returns how many, even if they did not fit."""
    _stamp(t, rows)
    count = 0
    for node in rows:
        edge = t.nodes[node, FIRST_USE] if leaving else first_wait(t, node)
        while edge != NONE:
            if t.edges[edge, PORT] != COLOCATION and not _is_stamped(t, t.edges[edge, TARGET if leaving else SOURCE]):
                if count < len(found):
                    found[count] = edge
                count += 1
            edge = t.edges[edge, NEXT_USE] if leaving else next_wait(t, node, edge)
    return count


@helper
def _spell(t: Tables, name: int, suffix: int, text: Ints) -> int:
    """Write a name into `text`, with a suffix unless that is 0. Returns the length."""
    size: int = t.strings[name, SIZE]
    copy_bytes(text, 0, t.pool, t.strings[name, START], size)
    if suffix:
        text[size], power = _UNDERSCORE, 1
        size += 1
        while 10 * power <= suffix:
            power *= 10
        while power:
            text[size] = _ZERO + suffix // power % 10
            size += 1
            power //= 10
    return size


@helper
def _is_free(t: Tables, name: int, suffix: int, scope: int, text: Ints) -> bool:
    string = lookup(t, text, 0, _spell(t, name, suffix, text), scope)
    return string == NONE or named(t, string) == NONE


@helper
def _free_suffix(t: Tables, name: int, scope: int, text: Ints, likely: int) -> int:
    """A suffix that is free: none, or the one that the node before got, or else one found by bisection."""
    taken, free = 0, 0
    while not _is_free(t, name, free, scope, text):
        taken, free = free, likely if free < likely else 2 * free + 1
    while free != likely and free - taken > 1:
        middle = (taken + free) // 2
        if _is_free(t, name, middle, scope, text):
            free = middle
        else:
            taken = middle
    return free


@helper
def find_substitution(substitutions: Ints, source: int, port: int) -> int:
    """The row of the sorted `substitutions` that is for this output, or NONE."""
    low, high = 0, len(substitutions)
    while low < high:
        middle = (low + high) // 2
        old, old_port = substitutions[middle, OLD], substitutions[middle, OLD_PORT]
        if old == source and old_port == port:
            return middle
        if old < source or (old == source and old_port < port):
            low = middle + 1
        else:
            high = middle
    return NONE


@helper
def _list_length(t: Tables, edge: int) -> int:
    count = 0
    while edge != NONE:
        count, edge = count + 1, t.edges[edge, NEXT]
    return count


@helper
def _copy_edge(t: Tables, edge: int, copy: int, substitutions: Ints, last: int) -> int:
    """Give `copy` an edge like this one, behind `last` in its list. Returns the list's new end.

    While nodes are copied, the VIA of an original is its copy, and that of a copy is 1 if it depends on the gates.
    """
    source, port = t.edges[edge, SOURCE], t.edges[edge, PORT]
    if _is_stamped(t, source):
        source = t.nodes[source, VIA]
        if port != COLOCATION:
            t.nodes[copy, VIA] |= t.nodes[source, VIA]
    else:
        index = find_substitution(substitutions, source, port)
        if index != NONE:
            source, port = substitutions[index, NEW], substitutions[index, NEW_PORT]
            t.nodes[copy, VIA] |= substitutions[index, IS_GATED]
    if port < 0 and (source == NONE or t.nodes[source, SCOPE] != t.nodes[copy, SCOPE]):
        return last
    added = new_edge(t, copy, port, last)
    attach(t, added, source, port)
    return added if port < 0 else last


@helper
def edges_to_copy(t: Tables, rows: Ints, like: int, gates: int) -> int:
    """The most edges that copies of `rows` can have."""
    nodes = t.nodes
    needed = len(rows) * (gates + _list_length(t, NONE if like == NONE else nodes[like, FIRST_COLOCATION]))
    for node in rows:
        needed += nodes[node, INPUTS] + _list_length(t, nodes[node, FIRST_CONTROL])
        needed += _list_length(t, nodes[node, FIRST_COLOCATION])
    return needed


@helper
def copy_into(
    t: Tables, rows: Ints, scope: int, like: int, substitutions: Ints, gates: Ints, gates_all: bool, text: Ints
) -> None:
    """`copy_nodes`, where there is room. Afterwards the VIA of each of `rows` is its copy."""
    nodes, edges = t.nodes, t.edges
    group = NONE if like == NONE else nodes[like, FIRST_COLOCATION]
    _stamp(t, rows)
    likely = 0
    for node in rows:
        suffix = _free_suffix(t, nodes[node, NAME], scope, text, likely)
        likely = suffix if suffix else likely
        copy = new_node(
            t, intern(t, text, 0, _spell(t, nodes[node, NAME], suffix, text), scope), nodes[node, FORM], scope
        )
        nodes[node, VIA], nodes[copy, TENSOR], nodes[copy, REST] = copy, nodes[node, TENSOR], nodes[node, REST]
        nodes[copy, DEVICE] = nodes[node if like == NONE or nodes[node, DEVICE] != EMPTY else like, DEVICE]
    for node in rows:
        copy, last = nodes[node, VIA], NONE
        nodes[copy, FIRST_INPUT], nodes[copy, INPUTS] = t.counts[EDGE_COUNT], nodes[node, INPUTS]
        edge = first_wait(t, node)
        while edge != NONE:
            last, edge = _copy_edge(t, edge, copy, substitutions, last), next_wait(t, node, edge)
        if len(gates) and not nodes[copy, VIA] and (gates_all or not is_pure(t, node)):
            nodes[copy, VIA] = 1
            for gate in gates:
                last = new_edge(t, copy, CONTROL, last)
                attach(t, last, gate, CONTROL)
        last, edge = NONE, group
        while edge != NONE:
            if edges[edge, SOURCE] != NONE and edges[edge, SOURCE] != like:
                last = new_edge(t, copy, COLOCATION, last)
                attach(t, last, edges[edge, SOURCE], COLOCATION)
            edge = edges[edge, NEXT]
        edge = nodes[node, FIRST_COLOCATION]
        while edge != NONE:
            if _is_stamped(t, edges[edge, SOURCE]) or group == NONE or nodes[node, SCOPE] != scope:
                last = _copy_edge(t, edge, copy, substitutions, last)
            edge = edges[edge, NEXT]
        derive(t, copy)


@kernel
def copy_nodes(
    t: Tables, rows: Ints, scope: int, like: int, substitutions: Ints, gates: Ints, gates_all: bool, text: Ints
) -> int:
    """Copy `rows`, which are in order, to the next free rows: in `scope`, and placed like the node `like` or NONE.

    `substitutions` are sorted, and say what stands for a source outside of `rows`. The copies that are not pure, or with
    `gates_all` all, depend on the nodes `gates`. `text` is scratch for a name. There is room for the nodes and their names.
    Returns 0, or changes nothing and returns the number of edges to make room for.
    """
    needed = edges_to_copy(t, rows, like, len(gates))
    if t.counts[EDGE_COUNT] + needed > len(t.edges):
        return needed
    copy_into(t, rows, scope, like, substitutions, gates, gates_all, text)
    return 0


@kernel
def make_constants(t: Tables, rows: Ints, forms: Ints, tensors: Ints, done: Ints) -> None:
    """Turn each of `rows` into the Const with that form and tensor, and set `done`, where it needs no control input."""
    nodes = t.nodes
    for index in range(len(rows)):
        node, form = rows[index], forms[index]
        if not is_pure(t, node) or nodes[node, FLAGS] & (DEAD | GUARDED) or nodes[node, FORWARD] != NONE:
            continue
        fits = output_type(t, node, 0) == t.runs[t.forms[form, FIRST_OUTPUT_RUN], DTYPE]
        if fits and t.forms[nodes[node, FORM], OUTPUT_COUNT] == 1 and (nodes[node, USES] or nodes[node, FLAGS] & KEPT):
            clear_inputs(t, node)
            nodes[node, FORM], nodes[node, TENSOR], nodes[node, REST] = form, tensors[index], EMPTY
            done[index] = 1

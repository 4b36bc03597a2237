"""Merge equal constants, and pure nodes that apply the same op to the same inputs.

Before:
    x = Placeholder(dtype=float32)
    a = Tanh(x)
    b = Tanh(x)
    y = Mul(a, b)
After:
    x = Placeholder(dtype=float32)
    a = Tanh(x)
    y = Mul(a, a)
"""

import numpy as np

from optihost import Array, Graph, Node, Tensor
from optihost.kernels import (
    ALL_PORTS,
    CANONICAL,
    COMMUTATIVE,
    DEVICE,
    FIRST_COLOCATION,
    FIRST_CONTROL,
    FIRST_INPUT,
    FLAGS,
    FORM,
    INPUTS,
    KEPT,
    LOOSE_NAME,
    MERGE,
    MERGEABLE,
    NEXT,
    NONE,
    OPAQUE,
    PORT,
    SCOPE,
    SOURCE,
    SWITCH,
    TENSOR,
    Ints,
    Tables,
    helper,
    kernel,
    mix,
    traits_of,
)


@helper
def _same_input(t: Tables, first: Ints, one: int, other: int) -> bool:
    edges = t.edges
    return bool(first[edges[one, SOURCE]] == first[edges[other, SOURCE]] and edges[one, PORT] == edges[other, PORT])


@helper
def _list_member(t: Tables, first: Ints, edge: int) -> int:
    source = t.edges[edge, SOURCE]
    member: int = -t.edges[edge, LOOSE_NAME] if source == NONE else first[source]
    return member


@helper
def _same_list(t: Tables, first: Ints, one: int, other: int) -> bool:
    while one != NONE and other != NONE and _list_member(t, first, one) == _list_member(t, first, other):
        one, other = t.edges[one, NEXT], t.edges[other, NEXT]
    return one == NONE and other == NONE


@helper
def _same_node(t: Tables, first: Ints, contents: Ints, one: int, other: int) -> bool:
    nodes = t.nodes
    if (
        t.forms[nodes[one, FORM], CANONICAL] != t.forms[nodes[other, FORM], CANONICAL]
        or nodes[one, SCOPE] != nodes[other, SCOPE]
        or nodes[one, DEVICE] != nodes[other, DEVICE]
        or nodes[one, INPUTS] != nodes[other, INPUTS]
        or contents[one] != contents[other]
        or not _same_list(t, first, nodes[one, FIRST_CONTROL], nodes[other, FIRST_CONTROL])
        or not _same_list(t, first, nodes[one, FIRST_COLOCATION], nodes[other, FIRST_COLOCATION])
    ):
        return False
    left, right = nodes[one, FIRST_INPUT], nodes[other, FIRST_INPUT]
    commutes = traits_of(t, one) & COMMUTATIVE != 0
    if commutes and _same_input(t, first, left, right + 1) and _same_input(t, first, left + 1, right):
        return True
    for index in range(nodes[one, INPUTS]):  # noqa: SIM110
        if not _same_input(t, first, left + index, right + index):
            return False
    return True


@helper
def _hash_node(t: Tables, first: Ints, contents: Ints, node: int) -> int:
    nodes, edges = t.nodes, t.edges
    code = mix(
        mix(t.forms[nodes[node, FORM], CANONICAL], contents[node]), nodes[node, SCOPE] + 31 * nodes[node, DEVICE]
    )
    commutes, total = traits_of(t, node) & COMMUTATIVE != 0, 0
    for index in range(nodes[node, INPUTS]):
        edge = nodes[node, FIRST_INPUT] + index
        total += mix(mix(0 if commutes else index, first[edges[edge, SOURCE]]), edges[edge, PORT])
    for head in range(FIRST_CONTROL, FIRST_COLOCATION + 1):
        edge = nodes[node, head]
        while edge != NONE:
            code, edge = mix(code, _list_member(t, first, edge)), edges[edge, NEXT]
    return mix(code, total)


@kernel
def find_duplicates(t: Tables, order: Ints, contents: Ints, slots: Ints, first: Ints) -> None:
    """Set `first`, which starts as each node's own row, to the earliest node that computes the same.

    `contents` numbers each constant's elements. `slots` is an empty hash table: a power of two of NONE.
    """
    nodes = t.nodes
    for node in order:
        traits = traits_of(t, node)
        if not traits & MERGEABLE or nodes[node, FLAGS] & OPAQUE:
            continue
        if traits & SWITCH and traits_of(t, t.edges[nodes[node, FIRST_INPUT], SOURCE]) & MERGE:
            continue  # converters recognise a loop's variable by its own Merge and Switch
        slot = _hash_node(t, first, contents, node) & (len(slots) - 1)
        while slots[slot] != NONE and not _same_node(t, first, contents, slots[slot], node):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] == NONE:
            slots[slot] = node
        elif not nodes[node, FLAGS] & KEPT:
            first[node] = slots[slot]


def _number_contents(graph: Graph) -> Array:
    """For each node, a number that constants share exactly when they have the same type, shape and bits."""
    rows, nodes = graph.rows("Const"), graph.tables.nodes
    tensors, numbers = nodes[rows, TENSOR].tolist(), dict[Tensor | None, int]()
    examples = dict(zip(tensors, rows.tolist(), strict=True))
    found = {tensor: numbers.setdefault(Node(graph, row).tensor, tensor) for tensor, row in examples.items()}
    contents = np.zeros(len(nodes), np.int32)
    contents[rows] = [found[tensor] for tensor in tensors]
    return contents


def optihost_optimize(graph: Graph) -> None:
    order, contents = graph.order, _number_contents(graph)
    first = np.arange(len(contents), dtype=np.int32)
    find_duplicates(graph.tables, order, contents, np.full(2 << len(order).bit_length(), NONE, np.int32), first)
    duplicates = order[first[order] != order]
    graph.replace_all(duplicates, first[duplicates], ALL_PORTS, rule="duplicate")

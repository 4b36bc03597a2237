"""Finds the matches that differ from one only in what its `const` captures hold, such as the layers of a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.patterns.together import Each, Group

FEW = 8
"""With fewer sets of constants, a trace for each is quicker."""
_MOST_BYTES = 1 << 22
"""Of the constants for one call. Larger ones take longer to compute than to rewrite, and would all be held at once."""

Edge = tuple[int, int, int, int]
"""A slot of a trace: its parent, which input of that it is, its node and its port."""


class Layers(NamedTuple):
    group: Group
    captures: dict[str, Each]
    places: list[int]
    """The slots whose tensors differ."""
    tensors: Array
    """For each member, a column for each of those."""
    roots: Array
    member_of: Array
    """For each root. Those with the same constants are one member."""


def find_layers(graph: Graph, edges: Sequence[Edge], captured: Mapping[str, int], roots: Array) -> Layers | None:
    """`edges` are one match, whose root is the first of `roots`. `captured` has the slot of each constant, by name.

    This is only a good guess: the kernel checks each match when its turn comes.
    """
    store, places = graph._store, list(captured.values())
    found, sizes = _follow(graph, edges, roots), store.tables.tensors[:, c.BYTES]
    tensors = store.nodes[found[:, places], c.TENSOR]
    is_like = ((tensors != NONE) & (sizes[tensors] == sizes[tensors[0]])).all(axis=1)
    kept = np.flatnonzero(is_like)[: _MOST_BYTES // int(sizes[tensors[0]].sum() or 1)]
    members: dict[tuple[int, ...], int] = {}
    member_of = np.array([members.setdefault(tuple(each), len(members)) for each in tensors[kept].tolist()])
    if len(members) < FEW:
        return None
    firsts = found[kept[np.unique(member_of, return_index=True)[1]]]
    group, captures = Group(len(members)), {}
    for name, place in captured.items():
        arrays = {member: graph._value(row, 0).constant for member, row in enumerate(firsts[:, place].tolist())}
        shapes = [getattr(array, "shape", None) for array in arrays.values()]
        group.members = [member for member in group.members if shapes[member] == shapes[0]]
        captures[name] = Each(group, arrays)
    return Layers(group, captures, places, np.array(list(members), np.int32), found[kept, 0], member_of)


def _follow(graph: Graph, edges: Sequence[Edge], roots: Array) -> Array:
    """A row for each root whose slots have the same forms, with their nodes. A root behind it may still change its form."""
    store = graph._store
    nodes, parents = store.nodes, {edge[0] for edge in edges}
    found = np.empty((len(roots), len(edges)), np.int32)
    found[:, 0] = roots
    for place, (parent, index, row, _) in enumerate(edges):
        if place:
            found[:, place] = store.edges[nodes[found[:, parent], c.FIRST_INPUT] + index, c.SOURCE]
        these = nodes[found[:, place]]
        is_like = (these[:, c.FORM] == nodes[row, c.FORM]) & (these[:, c.INPUTS] == nodes[row, c.INPUTS])
        if place and place not in parents:
            is_like |= np.isin(found[:, place], roots)
        found = found[is_like]
    return found

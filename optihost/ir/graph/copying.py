"""Copies a set of nodes in one compiled batch, for inlining, outlining and `Region.copy`."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.wiring import Output
from optihost.ir.store.store import Store
from optihost.kernels import copying
from optihost.kernels import tables as c


def copy_rows(
    store: Store,
    rows: Array,
    scope: int,
    like: int,
    substitutes: Mapping[Output, Output],
    gates: Sequence[int] = (),
    gates_all: bool = True,
    gated: Collection[int] = (),
) -> dict[int, int]:
    """Copy `rows`, which are in order, into a scope. Returns the row of each one's copy.

    `substitutes` stand for the sources outside of `rows`, and NONE for one drops a control edge. The copies depend on
    `gates`: all of them, or only those that are not pure. `gated` are substitutes that already do.
    """
    first = store.view.counts[c.NODE_COUNT]
    if len(rows):
        table = np.array([(*old, *new, new[0] in gated) for old, new in sorted(substitutes.items())], np.int32)
        table = table.reshape(-1, copying.SUBSTITUTION_COLUMNS)
        sizes = store.tables.strings[store.tables.nodes[rows, c.NAME], c.SIZE]
        room = int(sizes.sum()) + copying.SUFFIX_BYTES * len(rows)
        store.reserve(nodes=len(rows), strings=len(rows), pool=room)
        text, control_inputs = np.empty(room, np.uint8), np.array(gates, np.int32)
        while needed := copying.copy_nodes(store.tables, rows, scope, like, table, control_inputs, gates_all, text):
            store.reserve(edges=needed)
    return dict(zip(rows.tolist(), range(first, first + len(rows)), strict=True))


def rim(store: Store, rows: Array, *, leaving: bool) -> Array:
    """The data and control edges that enter these nodes from others, or that leave them."""
    found = np.empty(2 * len(rows) + 16, np.int32)
    while (count := copying.list_rim(store.tables, rows, leaving, found)) > len(found):
        found = np.empty(count, np.int32)
    return found[:count]

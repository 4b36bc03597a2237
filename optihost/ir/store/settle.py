"""Bringing a store to the state that writing and reading it back would give: sorted, checked, its flags derived."""

import bisect

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.tensors import Array
from optihost.ir.store.store import Store
from optihost.kernels import order as kernels
from optihost.kernels import tables as c


def live_rows(store: Store) -> Array:
    """Every live node: those that have been sorted, in their order, and then the new ones."""
    nodes = store.nodes
    rows = np.concatenate([store.order, np.arange(store.settled_rows, len(nodes), dtype=np.int32)])
    live: Array = rows[nodes[rows, c.FLAGS] & c.DEAD == 0]
    return live


def scope_rows(store: Store, scope: int) -> Array:
    """The nodes of one scope, as they were last sorted. Arguments come first and results last."""
    if not store.functions:
        return store.order
    nodes, order = store.view.nodes, store.order.data
    start, end = (bisect.bisect_left(order, at, key=lambda row: nodes[row, c.SCOPE]) for at in (scope, scope + 1))
    return store.order[start:end]


def settle(store: Store) -> None:
    """Sort and check the graph if it has changed. Raises InputError if it is no longer a graph."""
    store.surveys += 1
    if store.settled_version == store.version and store.settled_rows == store.view.counts[c.NODE_COUNT]:
        return
    nodes, rows = store.nodes, live_rows(store)
    store.name_counts.clear()
    if store.settled_version == store.version:
        # Nodes were built, but no edit was made. If they are all gone again, nothing has changed.
        store.settled_rows = len(nodes)
        if np.array_equal(rows, store.order):
            return
        store.version += 1
    if store.functions:
        flags = nodes[rows, c.FLAGS]
        part = 3 * nodes[rows, c.SCOPE] - (flags & c.ARGUMENT != 0) + (flags & c.RESULT != 0)
        rows = rows[np.argsort(part, kind="stable")]
    path, cursors, order = (np.empty(len(rows), np.int32) for _ in range(3))
    status, edge = kernels.sort_nodes(store.tables, rows, np.zeros(len(nodes), np.int32), path, cursors, order)
    if status != kernels.SOUND:
        raise InputError(_explain(store, status, edge))
    kernels.derive_all(store.tables, order)
    nodes[:, c.FLAGS] &= ~c.STALE
    store.order, store.settled_rows, store.settled_version = order, len(nodes), store.version
    store.forget_derived()
    store.free_tensors()


def _explain(store: Store, status: int, edge: int) -> str:
    source, port, target = (store.view.edges[edge, column] for column in (c.SOURCE, c.PORT, c.TARGET))
    user = store.describe(target)
    if status == kernels.CYCLE:
        return f"{user} depends on itself through {store.name(source)!r}: only NextIteration to Merge may close a cycle"
    if status == kernels.MISSING_OUTPUT:
        return f"{user} reads output {port} of {store.name(source)!r}, which has no such output"
    return f"{user} has a dangling input: it reads a node that was removed, or one in another function"

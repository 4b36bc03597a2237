"""The journal: when each node was last edited."""

import numpy as np

from optihost.ir.store.store import Store
from optihost.kernels import tables as c


class Journal:
    """It is written by comparing the tables with its own copy, so no edit can go past it, in Python or in a kernel."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._nodes, self._edges = store.nodes[:0], store.edges[:0]
        self._edited_at = np.zeros(0, np.int32)
        self._time, self._written = 0, (-1, 0)  # the store's version and size

    def now(self) -> int:
        """Enter the edits so far, and return a time that is before all later ones."""
        store = self._store
        if self._written != (state := (store.version, len(store.nodes))):
            self._time, self._written, nodes, edges = self._time + 1, state, store.nodes.copy(), store.edges.copy()
            nodes[:, c.RANK : c.ATTACHED] = 0  # the order, and the kernels' scratch
            edited_at = np.full(len(nodes) + 1, self._time, np.int32)  # the last stands for NONE
            edited_at[: len(self._nodes)] = self._edited_at[: len(self._nodes)]
            edited_at[np.flatnonzero(nodes[: len(self._nodes)] != self._nodes) // c.NODE_COLUMNS] = self._time
            old = self._edges
            ends = edges[: len(old)]
            moved = np.flatnonzero((ends[:, c.SOURCE] != old[:, c.SOURCE]) | (ends[:, c.PORT] != old[:, c.PORT]))
            # A node that gains a user counts that in its own row.
            for rows in (old[moved, c.SOURCE], old[moved, c.TARGET], edges[len(old) :, c.TARGET]):
                edited_at[rows] = self._time
            if store.functions:  # what a call does follows from its function
                edited_at[:-1][store.tables.forms[nodes[:, c.FORM], c.TRAITS] & c.CALLS != 0] = self._time
            self._nodes, self._edges, self._edited_at = nodes, edges, edited_at
        return self._time

    def edited_since(self, time: int) -> bytes:
        """For each row, whether the node, its inputs or its users have changed after a time."""
        self.now()
        return (self._edited_at[:-1] > time).tobytes()

"""`Trial`: edits that are rolled back unless they are kept."""

import copy
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np

from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_RESTORED = (
    *("functions", "scope_names", "library", "name_counts", "fetched_ports", "assigned"),
    *("version", "settled_version", "settled_rows"),
)


class Trial:
    """A context manager. When its block ends or raises, the graph is as it was, unless `keep` was called."""

    def __init__(self, graph: "Graph") -> None:
        self._graph, self._is_kept = graph, False

    def keep(self) -> None:
        """Let the edits stand if the block ends without an error."""
        self._is_kept = True

    def __enter__(self) -> "Trial":
        store, counter = self._graph._store, self._graph._counter
        # Strings, forms and tensors are only ever added, so the new ones can stay. Caches rely on their numbers.
        self._nodes, self._edges, self._order = store.nodes.copy(), store.edges.copy(), store.order
        self._fields = {name: copy.copy(getattr(store, name)) for name in _RESTORED}
        self._tensors = dict(store._tensors)
        self._counted = {name: copy.copy(value) for name, value in vars(counter).items() if not callable(value)}
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None or not self._is_kept:
            self._roll_back()

    def _roll_back(self) -> None:
        graph, store = self._graph, self._graph._store
        tried = store.functions
        for table, saved, count in ((store.nodes, self._nodes, c.NODE_COUNT), (store.edges, self._edges, c.EDGE_COUNT)):
            table[: len(saved)], table[len(saved) :] = saved, 0
            store.view.counts[count] = len(saved)
        store.view.counts[c.WORK] = c.NONE
        store.nodes[:, c.FLAGS] &= ~c.QUEUED
        live = np.flatnonzero(store.nodes[:, c.FLAGS] & c.DEAD == 0)
        store.tables.strings[store.nodes[live, c.NAME], c.OWNER] = live
        vars(store).update(self._fields, order=self._order)
        store._tensors.update(self._tensors)
        store.values_version += 1
        store.forget_derived()
        for name in sorted({*tried, *store.functions}):
            if tried.get(name) is not store.functions.get(name):
                store.redefine(name)
        vars(graph._counter).update(self._counted)
        graph._use(store)

"""A store's state at one moment, for going back to it."""

import copy

import numpy as np

from optihost.io.formats import protos
from optihost.ir.store.store import Store
from optihost.kernels import tables as c

_CONTAINERS = ("functions", "scope_names", "name_counts", "fetched_ports", "assigned")
_NUMBERS = ("version", "settled_version", "settled_rows")


class Snapshot:
    """It copies only the nodes and the edges. Strings, forms and tensors are only ever added, so new ones can stay."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.nodes, self._edges, self._order = store.nodes.copy(), store.edges.copy(), store.order
        self._fields = {name: getattr(store, name).copy() for name in _CONTAINERS}
        self._fields |= {name: getattr(store, name) for name in _NUMBERS}
        self._library = store.library.SerializeToString()
        self._tensors = dict(store._tensors)

    def restore(self, store: Store) -> Store:
        """Bring the store that it was taken of, or a later copy of that, back to this state."""
        later = store.functions
        for table, saved, count in ((store.nodes, self.nodes, c.NODE_COUNT), (store.edges, self._edges, c.EDGE_COUNT)):
            table[: len(saved)], table[len(saved) :] = saved, 0
            store.view.counts[count] = len(saved)
        store.view.counts[c.WORK] = c.NONE
        store.nodes[:, c.FLAGS] &= ~c.QUEUED
        live = np.flatnonzero(store.nodes[:, c.FLAGS] & c.DEAD == 0)
        store.tables.strings[store.nodes[live, c.NAME], c.OWNER] = live
        vars(store).update({name: copy.copy(value) for name, value in self._fields.items()}, order=self._order)
        store.library = protos.FunctionDefLibrary.FromString(self._library)
        store._tensors.update(self._tensors)
        store.values_version += 1
        store.forget_derived()
        for name in sorted({*later, *store.functions}):
            if later.get(name) is not store.functions.get(name):
                store.redefine(name)
        return store

"""Putting other content into a graph: what it was before a pass, or the bytes that a pass has returned."""

import functools

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.store import reader
from optihost.ir.store.settle import settle
from optihost.ir.store.snapshot import Snapshot
from optihost.ir.store.store import Store
from optihost.kernels import links
from optihost.kernels import tables as c


class Moment:
    """A graph as it once was."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._version, self.assigned = graph, graph._store.version, dict(graph._assigned)
        self._snapshot = Snapshot(graph._store)

    @property
    def is_now(self) -> bool:
        settle(store := self._graph._store)
        return store is self._snapshot.store and store.version == self._version

    def restore(self) -> None:
        self._graph._use(self._snapshot.restore(self._snapshot.store))

    @functools.cached_property
    def graph(self) -> Graph:
        """A copy of what it was, which leaves the graph as it is now."""
        graph, earlier = self._graph, Graph()
        earlier._preserved_functions, earlier._argument_shapes = graph._preserved_functions, graph._argument_shapes
        earlier._use(self._snapshot.restore(self._snapshot.store.copy()))
        return earlier

    def changed_rows(self) -> Array:
        """The nodes that are new, or have another form or other inputs. In a graph that came as bytes, that may be any."""
        rows, store, before = self._graph.rows(), self._graph._store, self._snapshot
        if store is before.store:
            nodes, count = store.nodes, len(before.nodes)
            is_changed = np.ones(len(nodes), bool)
            is_changed[:count] = nodes[:count, c.FORM] != before.nodes[:, c.FORM]
            is_changed[:count] |= nodes[:count, c.FIRST_INPUT] != before.nodes[:, c.FIRST_INPUT]
            rows = rows[is_changed[rows]]
        return rows


def reread(graph: Graph, data: bytes) -> None:
    """Make the graph that of these bytes. It keeps its custom ops and the values that its variables were given."""
    old = graph._store
    try:
        graph._use(reader.read(data, old.custom_ops.values()))
    except InputError as error:
        raise InputError(f"its result is not a valid graph: {error}") from None
    graph._store.assigned = dict(old.assigned)
    _drop_lost_colocations(graph._store, old)


def _drop_lost_colocations(store: Store, old: Store) -> None:
    """TensorFlow refuses a `_class` that names no node, and a plugin that removes nodes from bytes easily leaves one."""
    edges = store.edges
    for edge in np.flatnonzero((edges[:, c.PORT] == c.COLOCATION) & (edges[:, c.SOURCE] == c.NONE)).tolist():
        function = store.scope_names[store.view.nodes[edges[edge, c.TARGET], c.SCOPE]]
        scope = old.functions[function].number if function in old.functions else 0
        if old.find(store.text(edges[edge, c.LOOSE_NAME]), scope) != c.NONE:
            links.drop_edge(store.view, edge)

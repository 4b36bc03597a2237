"""When each node of a graph with Switch and Merge runs. kernels/branches.py says what a context is."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.analysis.contexts import Contexts
from optihost.ir.graph.effects import Effects
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Store
from optihost.kernels import branches as kernels
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.handles import Node, Value


class Branches:
    """When each node runs, in a graph with Switch and Merge. It holds through edits that keep when each runs.

    A node may run only when some predicates have certain values. Each such condition has a number, its context, and
    context 0 means in every run. A value is live in the runs that compute it.
    """

    def __init__(self, store: Store, can_raise: Callable[[int], bool]) -> None:
        self._can_raise = can_raise
        settle(store)
        self._store, self._order, self._contexts = store, store.order, store.derived(Contexts)
        self._state, self._tree = self._contexts.state, self._contexts.tree
        self._known = np.zeros(len(store.nodes), bool)
        self._known[store.order] = True

    @property
    def contexts(self) -> Array:
        """The context of each row of the node table."""
        return self._state[:, kernels.CONTEXT]

    def knows(self, node: "Node") -> bool:
        """Whether the node was there when the graph was analysed. Ask about no other."""
        return node.row < len(self._known) and bool(self._known[node.row])

    def context(self, source: "Node | Value") -> int:
        """The context in which a node runs, or in which a value is live."""
        if hasattr(source, "row"):
            return self._contexts.of(source.row)
        return self._contexts.of(source.node.row, source.port)

    def implies(self, inner: int, outer: int) -> bool:
        """Whether the context `outer` holds whenever `inner` does. False may also mean that this could not be proven."""
        return kernels.implies(self._tree.data, inner, outer)

    def decisions(self, source: "Node | Value") -> "list[tuple[Value, int]]":
        """The predicates that are known whenever a node runs or a value is live, with their values, innermost first."""
        graph = cast("Node", getattr(source, "node", source)).graph
        decided = self._contexts.decisions(self.context(source))
        return [(graph._value(predicate, port), branch) for predicate, port, branch in decided]

    def idle_controls(self) -> Array:
        """The rows of the control edges that neither order an effect nor decide whether a node runs.

        TensorFlow's lowering of If and While leaves such edges on nearly every node. Ask before any edit.
        """
        store = self._store
        controlled = self._order[store.nodes[self._order, c.FIRST_CONTROL] != c.NONE]
        idle, effects = np.empty(len(store.edges), np.int32), Effects(store, self._can_raise)
        levels = effects._spread(effects._without_certain_checks())
        return idle[: kernels.find_idle(store.tables, controlled, self._state, self._tree, levels, idle)]

"""`Effects`: what each node and each function of a graph does, with all that it calls or depends on."""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.analysis.calls import call_index, decode
from optihost.ir.analysis.effects import Effect, has_memory, own_levels
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Store
from optihost.kernels import branches, partition
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.functions import Function
    from optihost.ir.graph.handles import Node

_LAST_BIT = 62


class Effects:
    """The effects in a graph as it was when it was asked. They hold through edits that keep what each node does."""

    def __init__(self, store: Store, can_raise: Callable[[int], bool]) -> None:
        settle(store)
        self._store, self._order, self._calls = store, store.order, call_index(store)
        self.levels: Array = own_levels(store, can_raise).copy()
        """The `Effect` of each row of the node table. Here any call acts, whatever it calls."""

    def of(self, subject: "Node | Function") -> Effect:
        """What a node or a function does, with all that it calls. A node that is newer than this analysis acts."""
        if hasattr(subject, "row"):
            return Effect(self._level(subject.row, None))
        return Effect(self._functions.get(subject.name, Effect.ACTS))

    def upstream(self, node: "Node") -> Effect:
        """The most that a node, or anything that it depends on, does. Any call acts."""
        return Effect(self._upstream[node.row]) if node.row < len(self.levels) else Effect.ACTS

    def _level(self, row: int, functions: dict[str, int] | None) -> int:
        store = self._store
        if row >= len(self.levels):
            return Effect.ACTS
        callees = None if store.view.nodes[row, c.FLAGS] & c.OPAQUE else decode(store, row)
        if callees is None:
            return int(self.levels[row])
        known = self._functions if functions is None else functions
        return max(known.get(name, Effect.ACTS) for name in callees.functions)

    @functools.cached_property
    def _functions(self) -> dict[str, int]:
        store, calls = self._store, self._calls
        nodes, levels = store.nodes, self.levels.copy()
        levels[calls.rows] = Effect.NONE
        rows = self._order[(levels[self._order] != Effect.NONE) & (nodes[self._order, c.SCOPE] != 0)]
        # A seeded draw in one call changes what the function's other calls draw.
        forms, firsts = np.unique(nodes[rows, c.FORM], return_index=True)
        remembers = np.array([has_memory(store, row) for row in rows[firsts].tolist()], bool)
        levels[rows[np.isin(nodes[rows, c.FORM], forms[remembers])]] = Effect.ACTS
        by_scope = np.zeros(len(store.scope_names), np.int8)
        np.maximum.at(by_scope, nodes[rows, c.SCOPE], levels[rows])
        inside: dict[int, list[int]] = {}
        for row, scope in zip(calls.rows.tolist(), nodes[calls.rows, c.SCOPE].tolist(), strict=True):
            inside.setdefault(scope, []).append(row)
        found: dict[str, int] = {}
        for name in reversed(calls.order):
            if name in store.functions and name not in calls.recursive:
                scope = store.functions[name].number
                found[name] = max([int(by_scope[scope]), *(self._level(row, found) for row in inside.get(scope, ()))])
        return found

    @functools.cached_property
    def _upstream(self) -> Array:
        return self._spread(self.levels)

    def _without_certain_checks(self) -> Array:
        """`levels`, less the checks whose values all that need them are computed from. Those raise in any case."""
        store, order, levels = self._store, self._order, self.levels.copy()
        flags, traits = store.nodes[order, c.FLAGS], store.tables.forms[store.nodes[order, c.FORM], c.TRAITS]
        is_acting = levels[order] == Effect.ACTS
        is_check = is_acting & (traits & c.PURE != 0) & (flags & (c.OPAQUE | c.KEPT) == 0)
        if is_check.any():
            roots = order[(flags & (c.KEPT | c.RESULT) != 0) | (is_acting & ~is_check)]
            scopes = store.nodes[roots, c.SCOPE]
            bits = np.arange(len(roots)) - np.searchsorted(scopes, scopes)
            by_value, at_all = np.zeros((2, len(levels)), np.int64)
            # The roots that get no bit of their own are taken to need everything in another way.
            at_all[roots] = 1 << np.minimum(bits, _LAST_BIT)
            by_value[roots] = np.where(bits < _LAST_BIT, at_all[roots], 0)
            partition.spread_upstream(store.tables, order, by_value, True)
            partition.spread_upstream(store.tables, order, at_all, False)
            checks = order[is_check]
            levels[checks[(by_value[checks] == at_all[checks]) & (at_all[checks] != 0)]] = Effect.NONE
        return levels

    def _spread(self, own: Array) -> Array:
        store = self._store
        levels = np.zeros(len(store.nodes), np.int8)  # nodes may have been built since `own` was found
        levels[self._order] = own[self._order]
        branches.spread_downstream(store.tables, self._order, levels, np.empty(len(levels), np.int32))
        return levels

    def acting(self, function: "Function") -> "list[Node]":
        """The nodes of a function's body that act, in order. Any call does."""
        return [function.graph.node(row) for row in self._acting.get(function.scope, ())]

    @functools.cached_property
    def _acting(self) -> dict[int, list[int]]:
        rows, found = self._order[self.levels[self._order] == Effect.ACTS], dict[int, list[int]]()
        for row, scope in zip(rows.tolist(), self._store.nodes[rows, c.SCOPE].tolist(), strict=True):
            found.setdefault(scope, []).append(row)
        return found

    def unlisted(self, function: "Function") -> "Collection[Node]":
        """The side effects that no control result depends on. Whether they run depends on how the function is called.

        A call by op name runs them all, a PartitionedCall those that any result needs, and an If or a While that
        TensorFlow lowers only those that a used result needs. tf.function lists every effect, but older writers did not.
        """
        effects = [n for n in self.acting(function) if n.is_alive and n.has_effects and n.is_stateful]
        effects = [node for node in effects if not node.is_preserved]
        listed = function.graph.upstream(function.control_results) if effects else ()
        return [node for node in effects if node not in listed]

"""What a value needs before it is there: inputs that must be fed, and side effects and checks that must have run."""

import heapq
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from optihost.ir.analysis.closure import closure
from optihost.ir.analysis.effects import acts
from optihost.ir.store.store import Store
from optihost.kernels import links
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE

Output = tuple[int, int]

_NEAR = 32
_MAX_STEPS = 4096
_OLD, _NEW = 1, 2


def dependencies(store: Store, node: int) -> list[Output]:
    """A node's inputs, and its control inputs with CONTROL for a port."""
    found = store.sources(node)
    if store.view.nodes[node, c.FIRST_CONTROL] != NONE:
        found += [(store.view.edges[edge, c.SOURCE], c.CONTROL) for edge in store.listed(node, c.FIRST_CONTROL)]
    return found


def _is_fed(store: Store, node: int, port: int) -> bool:
    return bool(store.view.nodes[node, c.FED]) and links.is_fed(store.view, node, port)


class NeededInputs:
    """Which inputs each top-level node needs, as bits. They are worked out when asked for, and hold for one pass.

    An edit that lets a node do without an input leaves its bit set: the outputs that it leads to did need that input.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.values_version = store, store.values_version
        self._bits: dict[Output, int] = {}
        self._needs: dict[int, int] = {}

    def allow(self, node: int, reads: Sequence[Output], first_new: int) -> bool:
        """Whether a node's users may come to depend on `reads`, with no output needing a further input."""
        if not self._needs:
            if self._are_upstream(node, reads, first_new):
                return True
            self._sweep()
        gained = self._of(reads) & ~self._of([(node, c.CONTROL)])
        if not gained:
            return True
        store, nodes, edges = self.store, self.store.view.nodes, self.store.view.edges

        def users_without(row: int) -> Iterable[int]:
            for edge in store.listed(row, c.FIRST_USE):
                user, port = edges[edge, c.TARGET], edges[edge, c.PORT]
                if port != c.COLOCATION and not _is_fed(store, row, port) and gained & ~self._of([(user, c.CONTROL)]):
                    yield user

        gaining = closure([node], users_without)
        if any(nodes[row, c.FLAGS] & c.KEPT and not nodes[row, c.FED] for row in gaining):
            return False
        for row in gaining:
            self._needs[row] |= gained
        return True

    def _are_upstream(self, node: int, reads: Sequence[Output], first_new: int) -> bool:
        """The usual case, told quickly: the new nodes read only constants, and what lies shortly before the old one."""
        store, nodes = self.store, self.store.view.nodes
        pending, seen, missing = list(reads), {node}, set()
        for row, _ in pending:
            if row not in seen:
                seen.add(row)
                if len(seen) + nodes[row, c.INPUTS] > _NEAR:
                    return False
                if row >= first_new and not store.form_of(row).traits & c.ENTRY:
                    pending += dependencies(store, row)
                elif nodes[row, c.TENSOR] == NONE or nodes[row, c.FLAGS] & (c.GUARDED | c.OPAQUE):
                    missing.add(row)
        near = [node]
        for index, row in enumerate(near):
            if not missing or index == _NEAR:
                break
            for source, _ in dependencies(store, row):
                missing.discard(source)
                if not nodes[source, c.FED]:
                    near.append(source)
        return not missing

    def _of(self, values: Iterable[Output]) -> int:
        needs = 0
        for row, port in values:
            if _is_fed(self.store, row, port):
                needs |= self._bit(row, port)
            else:
                if row not in self._needs:
                    self._work_out(row)
                needs |= self._needs[row]
        return needs

    def _bit(self, row: int, port: int) -> int:
        return 1 << self._bits.setdefault((row, port), len(self._bits))

    def _sweep(self) -> None:
        """Work out the needs of all nodes so far. In topological order one round does, and a v1 loop takes more."""
        store, nodes, edges = self.store, self.store.nodes, self.store.edges
        edges = edges[(edges[:, c.SOURCE] != NONE) & (edges[:, c.PORT] != c.COLOCATION), : c.TARGET + 1]
        edges = edges[nodes[edges[:, c.TARGET], c.SCOPE] == 0]
        needs = [0] * len(nodes)
        is_entry = store.tables.forms[nodes[:, c.FORM], c.TRAITS] & c.ENTRY != 0
        for row in np.flatnonzero(is_entry & (nodes[:, c.INPUTS] == 0) & (nodes[:, c.SCOPE] == 0)).tolist():
            needs[row] = self._bit(row, 0)
        is_followed = np.ones(len(edges), bool)
        for index in np.flatnonzero(nodes[edges[:, c.SOURCE], c.FED]).tolist():
            source, port, user = edges[index].tolist()
            if _is_fed(store, source, port):
                needs[user] |= self._bit(source, port)
                is_followed[index] = False
        edges = edges[is_followed]
        edges = edges[np.argsort(nodes[edges[:, c.TARGET], c.RANK], kind="stable")]
        sources, users = edges[:, c.SOURCE].tolist(), edges[:, c.TARGET].tolist()
        backward = np.flatnonzero(nodes[edges[:, c.SOURCE], c.RANK] >= nodes[edges[:, c.TARGET], c.RANK]).tolist()
        while True:
            before = [needs[sources[index]] for index in backward]
            for source, user in zip(sources, users, strict=True):
                needs[user] |= needs[source]
            if before == [needs[sources[index]] for index in backward]:
                break
        self._needs = dict(enumerate(needs))

    def _work_out(self, node: int) -> None:
        """Add a node that was built after the sweep, and the other such nodes that it reads."""
        store, needs = self.store, self._needs
        new = closure([node], lambda row: (each for each, _ in dependencies(store, row) if each not in needs))
        for row in new:
            is_input = store.form_of(row).traits & c.ENTRY and not store.view.nodes[row, c.INPUTS]
            needs[row] = self._bit(row, 0) if is_input else 0
        for row in sorted(new):  # a node is built after its inputs
            needs[row] |= self._of(dependencies(store, row))


def lost_effects(
    store: Store,
    old: Iterable[Output],
    new: Iterable[Output],
    replaced: Container[int],
    can_raise: Callable[[int], bool],
) -> list[Output]:
    """The nearest side effects, checks and v1 branches that come before `old` and perhaps not before `new`.

    It walks upstream from both at once, and looks past the `replaced` nodes, whose own work is taken over.
    """
    view = store.view
    sides: dict[Output, int] = {}
    pending: list[tuple[int, Output]] = []
    unmatched: set[Output] = set()
    controls: set[int] = set()

    def reach(row: int, port: int, side: int) -> None:
        if port >= 0 and (not view.nodes[row, c.FLAGS] & c.GUARDED or _is_fed(store, row, port)):
            return
        if port == c.CONTROL and side == _OLD:
            controls.add(row)
        # One output of a Switch or of a call says nothing about its others.
        value = (row, port if store.form_of(row).traits & (c.SWITCH | c.CALLS | c.UNKNOWN) else c.CONTROL)
        if not sides.get(value, 0) & side:
            sides[value] = sides.get(value, 0) | side
            (unmatched.add if sides[value] == _OLD else unmatched.discard)(value)
            heapq.heappush(pending, (-view.nodes[row, c.RANK], value))

    for side, values in ((_OLD, old), (_NEW, new)):
        for value in values:
            reach(*value, side)
    lost, steps = [], 0
    while unmatched:
        _, value = heapq.heappop(pending)
        row, traits, steps = value[0], store.form_of(value[0]).traits, steps + 1
        if value not in unmatched:
            goes_on = sides[value] & _NEW and not traits & (c.ROUTES | c.CALLS | c.UNKNOWN) and steps < _MAX_STEPS
        elif row in replaced:
            goes_on = not traits & c.ROUTES
        else:
            is_check = row in controls and (not traits & c.PURE or can_raise(row))
            goes_on = not (is_check or traits & c.ROUTES or acts(traits) or steps >= _MAX_STEPS)
            lost += [] if goes_on else [value]
        unmatched.discard(value)
        if goes_on:
            for source in dependencies(store, row):
                reach(*source, _NEW if sides[value] & _NEW else _OLD)
    return [value for value in lost if sides[value] == _OLD]

"""Applies a set of rules to a graph."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.store.op_index import op_index
from optihost.ir.store.settle import settle
from optihost.kernels import tables as c
from optihost.kernels.replaying import MAX_FOLLOW_UPS, WIDE
from optihost.kernels.tables import NONE
from optihost.patterns.bulk import BulkSweep, repeatable
from optihost.patterns.candidates import Prefilter
from optihost.patterns.groups import decide_groups
from optihost.patterns.matching import Captures, matched_nodes
from optihost.patterns.misses import note_misses
from optihost.patterns.mistakes import check_rules, mistakes
from optihost.patterns.rules import Proposal, Rule
from optihost.patterns.traces import Recorder

_NO_RULES: frozenset[Hashable] = frozenset()


def rules(*chosen: Rule) -> Callable[..., None]:
    """An optimizer that tries these rules at each node, in this order: `optihost_optimize = rules(first, second)`."""
    check_rules(chosen)
    ops = functools.cache(lambda: frozenset().union(*(each._root_ops for each in chosen)))
    prefilter = functools.cache(lambda: Prefilter([(each.pattern, len(each._patterns) > 1) for each in chosen]))

    def optihost_optimize(graph: Graph, item: Any, options: Any) -> None:
        if not isinstance(graph, Graph):
            raise TypeError("in a class, write optihost_optimize = staticmethod(rules(...))")
        if (tallies := graph._counter.tallies) is not None:
            tallies.update({each.name: tallies[each.name] for each in chosen})  # the report lists them in this order
        if warn := graph._counter.warn:
            for each in chosen:
                for mistake in (mistake for pattern in each._patterns for mistake in mistakes(pattern, graph)):
                    warn(f"a pattern of rule {each.name!r} cannot match: {mistake}")
        if present := [op for op in op_index(graph._store).op_counts if op in ops() or op in graph._store.custom_ops]:
            _Sweep(graph, chosen, prefilter(), {"item": item, "options": options}).run(graph.rows(*present))
        if graph._counter.tallies is not None:
            note_misses(chosen, graph)

    return optihost_optimize


class _Sweep:
    """One application of a set of rules to a graph."""

    def __init__(self, graph: Graph, chosen: Sequence[Rule], prefilter: Prefilter, context: Captures) -> None:
        self._graph, self._rules, self._prefilter, self._context = graph, chosen, prefilter, context
        self._postponed: dict[Node, None] = {}
        self._unsorted_until = NONE  # the last position that a rule with several roots has put out of order

    def run(self, rows: Array) -> None:
        hits = self._prefilter.hits(self._graph._store, rows)
        if not np.count_nonzero(hits):
            return
        if decide_groups(self._graph, self._rules, rows, hits, self._context):
            rows, hits = self._after_bypasses(rows, hits)
        if readings := repeatable(self._graph, self._rules, rows, hits, self._context):
            BulkSweep(self._graph, self._rules, self._prefilter, self._context, self._rewrite).run(rows, hits, readings)
            return
        listed = self._listed(rows, hits)
        # A plugin's rule may read more than the graph, or have side effects, so it is asked in every round.
        for row, candidates in listed if self._graph._counter.warn else self._graph.worklist(self._rules, listed):
            self._graph._counter.check()
            self._rewrite_from(Node(self._graph, row), candidates)
        for row, candidates in self._follow_ups(list(self._postponed)):
            self._rewrite_from(Node(self._graph, row), candidates)

    def _after_bypasses(self, rows: Array, hits: Array) -> tuple[Array, Array]:
        """The users of a bypassed node may match other patterns now. What a local rule has declined stays so."""
        store = self._graph._store
        is_alive = store.nodes[rows, c.FLAGS] & c.DEAD == 0
        is_open = np.array([not each._local for each in self._rules]) | hits[is_alive]
        return rows[is_alive], self._prefilter.hits(store, rows[is_alive]) & is_open

    def _follow_ups(self, nodes: Sequence[Node]) -> list[tuple[int, tuple[Rule, ...]]]:
        store = self._graph._store
        found = {node.row: self._prefilter.hits_at(store, node.row) for node in nodes if node.is_alive}
        return [(row, tuple(compress(self._rules, hits))) for row, hits in found.items() if 1 in hits]

    def _listed(self, rows: Array, hits: Array) -> list[tuple[int, tuple[Rule, ...]]]:
        listed: dict[int, list[Rule]] = {}
        indices, columns = np.divmod(np.flatnonzero(hits != 0), len(self._rules))
        for row, column in zip(rows[indices].tolist(), columns.tolist(), strict=True):
            listed.setdefault(row, []).append(self._rules[column])
        return [(row, tuple(rules)) for row, rules in listed.items()]

    def _rewrite_from(self, first: Node, candidates: Sequence[Rule]) -> None:
        """Try rules at a node. A rewrite often opens the way for another, there or at a user, so those are next."""
        pending = [(first, candidates)]
        rewrites: dict[Node, int] = {}
        while pending:
            node, candidates = pending.pop()
            if not node.is_alive or rewrites.get(node, 0) == MAX_FOLLOW_UPS:
                continue
            for each in candidates:
                if (users := self._rewrite(each, node)) is not None:
                    rewrites[node] = rewrites.get(node, 0) + 1
                    self._postponed.update((user, None) for user in users if user._cell(c.INPUTS) > WIDE)
                    listed = self._follow_ups(
                        [*(user for user in reversed(users) if user not in self._postponed), node]
                    )
                    pending += [(Node(self._graph, row), rules) for row, rules in listed]
                    break

    def _rewrite(self, rule: Rule, node: Node, recorder: Recorder | None = None) -> list[Node] | None:
        """Fire at a node, if the rule can. Returns the users that the node had, if they are few."""
        graph, history = self._graph, self._graph._counter.history
        earlier = history.get(graph._place(node.row), _NO_RULES) if history else _NO_RULES
        if (not node.use_count and node.is_pure) or (earlier and rule._key in earlier):
            return None
        if len(rule._patterns) == 1:
            proposals = rule._proposals(node, self._context, recorder=recorder)
        else:
            proposals = self._sorted_proposals(rule, node)
        for proposal in proposals:
            if recorder:
                recorder.see(proposal)
            users = node.users if node.use_count <= MAX_FOLLOW_UPS else []
            rows = range(proposal.build._first_row, graph._store.view.counts[c.NODE_COUNT])
            built = [new for row in rows if (new := Node(graph, row)).is_alive and new.op != "Const"]
            replaced = matched_nodes(proposal.found) if built else []
            sources = [value.node for value in node.inputs] if len(built) >= len(replaced) > 0 else []
            if rule._apply(proposal):
                proposal.build.discard()
                if built and not self._shrinks(rule, built, replaced, sources):
                    earlier |= {rule._key}
                for each in (*built, *proposal.roots) if earlier and built else ():
                    if each.is_alive:
                        history[graph._place(each.row)] = earlier
                return users
        return None

    def _sorted_proposals(self, rule: Rule, node: Node) -> Iterator[Proposal]:
        """A rule with several roots looks for cycles by position, and may itself make a root read a later node."""
        while (proposal := next(rule._proposals(node, self._context), None)) is not None:
            positions = [root.position for root in proposal.roots]
            if min(positions) > self._unsorted_until:
                self._unsorted_until = max(positions)
                yield proposal
                proposal.build.discard()
                return
            proposal.build.discard()
            settle(self._graph._store)
            self._unsorted_until = NONE

    @staticmethod
    def _shrinks(rule: Rule, built: list[Node], replaced: list[Node], sources: list[Node]) -> bool:
        """Whether a rule that has fired may meet its own result: one that wraps what it matched would never stop.

        One that keeps both the values and the number of nodes may too, since it can be moving something along.
        """
        gone = {source for source in sources if not source.is_alive and source.op != "Const"}
        return len(built) - len(gone.union(replaced)) < rule._same_values

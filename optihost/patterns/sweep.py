"""Applies a set of rules to a graph."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from optihost.formats.tensors import Array
from optihost.graph.graph import Graph
from optihost.graph.handles import Node
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.patterns.candidates import Prefilter
from optihost.patterns.matching import Captures, matched_nodes
from optihost.patterns.mistakes import mistakes
from optihost.patterns.rules import Proposal, Rule
from optihost.store.op_index import op_index
from optihost.store.settle import settle

_DECLINES, _BUILDS = -1, -2
_FEW = 12  # for fewer nodes, grouping takes longer than asking about each
_MAX_FOLLOW_UPS = 8
"""How many users of a rewritten node are tried at once, and how often one node is. Any more wait for the next round."""
_WIDE = 32
"""A user with more inputs is tried again once, at the end, and not each time that one of them is rewritten."""
_NO_RULES: frozenset[Hashable] = frozenset()


def rules(*chosen: Rule) -> Callable[..., None]:
    """An in-place optimizer that applies these rules: `optihost_optimize = rules(first, second)`."""
    ops = functools.cache(lambda: frozenset().union(*(each._root_ops for each in chosen)))
    prefilter = functools.cache(lambda: Prefilter([(each.pattern, len(each._patterns) > 1) for each in chosen]))

    def optihost_optimize(graph: Graph, item: Any, options: Any) -> None:
        if not isinstance(graph, Graph):
            raise TypeError("in a class, write optihost_optimize = staticmethod(rules(...))")
        if warn := graph._counter.warn:
            for each in chosen:
                for mistake in (mistake for pattern in each._patterns for mistake in mistakes(pattern, graph)):
                    warn(f"a pattern of rule {each.name!r} cannot match: {mistake}")
        if present := [op for op in op_index(graph._store).op_counts if op in ops() or op in graph._store.custom_ops]:
            _Sweep(graph, chosen, prefilter(), {"item": item, "options": options}).run(graph.rows(*present))

    return optihost_optimize


class _Sweep:
    """One application of a set of rules to a graph."""

    def __init__(self, graph: Graph, chosen: Sequence[Rule], prefilter: Prefilter, context: Captures) -> None:
        self._graph, self._rules, self._prefilter, self._context = graph, chosen, prefilter, context
        self._postponed: dict[Node, None] = {}
        self._unsorted_until = NONE  # the last position that a rule with several roots has put out of order

    def run(self, rows: Array) -> None:
        hits = self._prefilter.hits(self._graph._store, rows)
        self._decide_groups(rows, hits)
        for row, candidates in self._listed(rows, hits):
            self._graph._counter.check()
            self._rewrite_from(Node(self._graph, row), candidates)
        for row, candidates in self._follow_ups(list(self._postponed)):
            self._rewrite_from(Node(self._graph, row), candidates)

    def _follow_ups(self, nodes: Sequence[Node]) -> list[tuple[int, list[Rule]]]:
        rows = np.array([node.row for node in nodes if node.is_alive], np.int32)
        return self._listed(rows, self._prefilter.hits(self._graph._store, rows)) if len(rows) else []

    def _listed(self, rows: Array, hits: Array) -> list[tuple[int, list[Rule]]]:
        listed: dict[int, list[Rule]] = {}
        indices, columns = np.nonzero(hits)
        for row, column in zip(rows[indices].tolist(), columns.tolist(), strict=True):
            listed.setdefault(row, []).append(self._rules[column])
        return list(listed.items())

    def _decide_groups(self, rows: Array, hits: Array) -> None:
        """Ask each local rule about one node of each group, and clear the hits that need no further look."""
        columns = [column for column, each in enumerate(self._rules) if each._local]
        asked = hits[:, columns].any(axis=1)
        if np.count_nonzero(asked) < _FEW:
            return
        graph, store = self._graph, self._graph._store
        index_of = np.zeros(len(store.nodes), np.int32)
        index_of[rows] = np.arange(len(rows))
        batches: dict[Rule, list[tuple[Array, Array]]] = {}
        for group in graph.alike(rows[asked]):
            if len(group) < 2:
                continue
            indices = index_of[group]
            counts = hits[indices].sum(axis=0).tolist()
            for column in columns:
                if counts[column] < 2 or len(members := group[hits[indices, column] != 0]) < 2:
                    continue
                verdict = self._verdict(self._rules[column], graph.node(members[0]))
                if verdict == _DECLINES:
                    hits[index_of[members], column] = 0
                elif verdict != _BUILDS:
                    hits[index_of[members]] = 0
                    batches.setdefault(self._rules[column], []).append(
                        (members, store.nodes[members, c.FIRST_INPUT] + verdict)
                    )
        for each, batch in batches.items():
            bypassed, edges = (np.concatenate(column) for column in zip(*batch, strict=True))
            order = np.argsort(store.nodes[bypassed, c.RANK])
            order = order[store.nodes[bypassed[order], c.FLAGS] & c.DEAD == 0]
            sources = store.edges[edges[order]]
            graph.replace_all(bypassed[order], sources[:, c.SOURCE], sources[:, c.PORT], rule=each.name)

    def _verdict(self, rule: Rule, node: Node) -> int:
        """What it would do at a node and those alike: _DECLINES, _BUILDS, or the position of the input that it returns."""
        for build, _, [result], _ in rule._proposals(node, self._context):
            build.discard()
            inputs = node.inputs
            # Where two inputs are one value, the answer does not tell which of them the others should take.
            is_bypass = inputs.count(result) == 1 and len(node.outputs) == 1 and rule._same_values
            # A batch does not look at shapes, so one that changes them must go the way that warns of it.
            is_bypass = is_bypass and not (self._graph._counter.warn and node.output.shape != result.shape)
            return inputs.index(result) if is_bypass else _BUILDS
        return _DECLINES

    def _rewrite_from(self, first: Node, candidates: list[Rule]) -> None:
        """Try rules at a node. A rewrite often opens the way for another, there or at a user, so those are next."""
        pending = [(first, candidates)]
        rewrites: dict[Node, int] = {}
        while pending:
            node, candidates = pending.pop()
            if not node.is_alive or rewrites.get(node, 0) == _MAX_FOLLOW_UPS:
                continue
            for each in candidates:
                if (users := self._rewrite(each, node)) is not None:
                    rewrites[node] = rewrites.get(node, 0) + 1
                    self._postponed.update((user, None) for user in users if user._cell(c.INPUTS) > _WIDE)
                    listed = self._follow_ups(
                        [*(user for user in reversed(users) if user not in self._postponed), node]
                    )
                    pending += [(Node(self._graph, row), rules) for row, rules in listed]
                    break

    def _rewrite(self, rule: Rule, node: Node) -> list[Node] | None:
        """Fire at a node, if the rule can. Returns the users that the node had, if they are few."""
        graph, history = self._graph, self._graph._counter.history
        place = graph._place(node.row) if history else None
        earlier = history.get(place, _NO_RULES) if place else _NO_RULES
        if (not node.use_count and node.is_pure) or (earlier and _key(rule) in earlier):
            return None
        for proposal in self._sorted_proposals(rule, node):
            users = node.users if node.use_count <= _MAX_FOLLOW_UPS else []
            rows = range(proposal.build._first_row, graph._store.view.counts[c.NODE_COUNT])
            built = [new for row in rows if (new := Node(graph, row)).is_alive and new.op != "Const"]
            replaced = matched_nodes(proposal.found) if built else []
            sources = [value.node for value in node.inputs] if len(built) >= len(replaced) > 0 else []
            if rule._apply(proposal):
                proposal.build.discard()
                if built and not self._shrinks(rule, built, replaced, sources):
                    earlier |= {_key(rule)}
                for each in (*built, *proposal.roots) if earlier and built else ():
                    if each.is_alive:
                        history[graph._place(each.row)] = earlier
                return users
        return None

    def _sorted_proposals(self, rule: Rule, node: Node) -> Iterator[Proposal]:
        """A rule with several roots looks for cycles by position, and may itself make a root read a later node."""
        if len(rule._patterns) == 1:
            yield from rule._proposals(node, self._context)
            return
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


def _key(rule: Rule) -> Hashable:
    """What stays the same for a rule that its plugin makes anew in each round."""
    return rule.name, getattr(rule._function, "__code__", None), rule._root_ops

"""A rule is a pattern and a function that builds its replacement. This applies rules to a graph."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from optihost.formats.tensors import Array
from optihost.graph.builder import Builder
from optihost.graph.graph import Graph
from optihost.graph.handles import Node, Value
from optihost.kernels import tables as c
from optihost.patterns.candidates import Prefilter, root_ops
from optihost.patterns.syntax import Captures, Misses, Pattern
from optihost.store.op_index import op_index

_CONTEXT = ("build", "root", "item", "options")
_DECLINES, _BUILDS = -1, -2
_FEW = 12  # for fewer nodes, grouping takes longer than asking about each
_MAX_FOLLOW_UPS = 8
"""How many users of a rewritten node are tried at once, and how often one node is. Any more wait for the next round."""


class Rule:
    def __init__(self, pattern: Pattern, function: Callable[..., Any], local: bool, same_values: bool) -> None:
        self.name = self.__name__ = function.__name__
        self.__doc__ = function.__doc__
        self.pattern = pattern
        self._function, self._local, self._same_values = function, local, same_values
        self._root_ops = root_ops(pattern)
        self._parameters = tuple(inspect.signature(function).parameters)
        if unknown := set(self._parameters) - pattern._names() - set(_CONTEXT):
            raise TypeError(f"rule {self.name!r} takes {min(unknown)!r}, which its pattern does not capture")

    def explain(self, node: Node) -> str | None:
        """Why the pattern does not match at a node, or None if it does."""
        misses: list[tuple[int, str]] = []
        if next(self._matches(node, misses), None) is not None:
            return None
        return max(misses, key=lambda miss: miss[0])[1]

    def _matches(self, node: Node, misses: Misses = None) -> Iterator[Captures]:
        return self.pattern._match(Value(node, 0), {}, misses, 0)

    def _proposals(self, node: Node, context: Captures) -> Iterator[tuple[Builder, Any]]:
        for found in self._matches(node):
            build = node.graph.builder(node)
            given = {**context, "build": build, "root": node, **found}
            result = self._function(*[given.get(name) for name in self._parameters])
            if isinstance(result, np.ndarray | np.generic):
                result = build.constant(result, node.output.dtype or None)
            if result is not None:
                yield build, result
            build.discard()

    def _rewrite(self, node: Node, context: Captures) -> list[Node] | None:
        """Fire at a node, if it can. Returns the users that the node had, if they are few."""
        if not node.use_count and node.is_pure:
            return None
        for build, result in self._proposals(node, context):
            users = node.users if node.use_count <= _MAX_FOLLOW_UPS else []
            if node.graph.replace(node, result, rule=self.name, same_values=self._same_values):
                build.discard()
                return users
        return None

    def _verdict(self, node: Node, context: Captures) -> int:
        """What it would do at a node and those alike: _DECLINES, _BUILDS, or the position of the input that it returns."""
        for build, result in self._proposals(node, context):
            build.discard()
            inputs = node.inputs
            # Where two inputs are one value, the answer does not tell which of them the others should take.
            is_bypass = inputs.count(result) == 1 and len(node.outputs) == 1 and self._same_values
            return inputs.index(result) if is_bypass else _BUILDS
        return _DECLINES


def rule(pattern: Pattern, *, local: bool = False, same_values: bool = True) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a rule. Its parameters name captures, or `build`, `root` (the matched node), `item`, `options`.

    It returns what replaces the root: a Value, an array, a Node or list for several outputs, or None to decline.
    `local` promises that its decision follows from what `Graph.alike` compares, so that it can be asked once per group.
    `same_values=False` says that the replacement computes something else.
    """
    return lambda function: Rule(pattern, function, local, same_values)


def rules(*chosen: Rule) -> Callable[..., None]:
    """An in-place optimizer that applies these rules: `optihost_optimize = rules(first, second)`."""
    ops = frozenset().union(*(each._root_ops for each in chosen))
    prefilter = functools.cache(lambda: Prefilter([each.pattern for each in chosen]))

    def optihost_optimize(graph: Graph, item: Any, options: Any) -> None:
        if not isinstance(graph, Graph):
            raise TypeError("in a class, write optihost_optimize = staticmethod(rules(...))")
        present = [op for op in op_index(graph._store).op_counts if op in ops]
        if present:
            _Sweep(graph, chosen, prefilter(), {"item": item, "options": options}).run(graph.rows(*present))

    return optihost_optimize


class _Sweep:
    """One application of a set of rules to a graph."""

    def __init__(self, graph: Graph, chosen: Sequence[Rule], prefilter: Prefilter, context: Captures) -> None:
        self._graph, self._rules, self._prefilter, self._context = graph, chosen, prefilter, context

    def run(self, rows: Array) -> None:
        hits = self._prefilter.hits(self._graph._store, rows)
        self._settle_groups(rows, hits)
        for row, candidates in self._listed(rows, hits):
            self._graph._counter.check()
            self._rewrite_from(Node(self._graph, row), candidates)

    def _listed(self, rows: Array, hits: Array) -> list[tuple[int, list[Rule]]]:
        listed: dict[int, list[Rule]] = {}
        indices, columns = np.nonzero(hits)
        for row, column in zip(rows[indices].tolist(), columns.tolist(), strict=True):
            listed.setdefault(row, []).append(self._rules[column])
        return list(listed.items())

    def _settle_groups(self, rows: Array, hits: Array) -> None:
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
                verdict = self._rules[column]._verdict(graph.node(members[0]), self._context)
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

    def _rewrite_from(self, first: Node, candidates: list[Rule]) -> None:
        """Try rules at a node. A rewrite often opens the way for another, there or at a user, so those are next."""
        pending = [(first, candidates)]
        rewrites: dict[Node, int] = {}
        while pending:
            node, candidates = pending.pop()
            if not node.is_alive or rewrites.get(node, 0) == _MAX_FOLLOW_UPS:
                continue
            for each in candidates:
                if (users := each._rewrite(node, self._context)) is not None:
                    rewrites[node] = rewrites.get(node, 0) + 1
                    rows = np.array([other.row for other in (*reversed(users), node) if other.is_alive], np.int32)
                    listed = self._listed(rows, self._prefilter.hits(self._graph._store, rows))
                    pending += [(Node(self._graph, row), rules) for row, rules in listed]
                    break

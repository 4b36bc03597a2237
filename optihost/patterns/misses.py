"""Finds where a plugin's rule that has not fired came nearest to a match, and what its author might change."""

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from optihost.errors import suggest
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.tally import Tally
from optihost.patterns.matching import Search
from optihost.patterns.rules import Rule

_MOST_NODES = 300
"""Of more candidates, this many are tried, evenly spread."""
_PASSING_OPS = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "StopGradient")
_SPELLING = re.compile(r"^_?(Fused|Batch(?=MatMul))?|(V\d|N|Native)$")


class _Miss(NamedTuple):
    depth: int
    node: Node | None
    reason: str
    hint: str

    @property
    def nearness(self) -> tuple[int, ...]:
        """Of two at one depth, one with a remedy is nearer, and one with another op is further."""
        return self.depth, bool(self.hint), ", not a " not in self.reason


class _Recording(Search):
    def __init__(self) -> None:
        super().__init__(explains=True)
        self.found: list[_Miss] = []

    def miss(self, depth: int, node: Node | None, reason: str) -> None:
        self.found.append(_Miss(depth, node, reason, _hint(node, reason) if node else ""))


def note_misses(rules: Iterable[Rule], graph: Graph) -> None:
    counter = graph._counter
    assert counter.tallies is not None
    for rule in rules:
        tally = counter.tallies[rule.name]
        tally.has_acted |= rule.name in counter.counts
        if not tally.has_acted:
            _note_nearest_miss(rule, graph, tally)


def _note_nearest_miss(rule: Rule, graph: Graph, tally: Tally) -> None:
    """Only the pattern is tried again. The rule's function may have side effects, and has been asked already."""
    rows = graph.rows(*rule._root_ops)
    if not len(rows) and not tally.nearness:
        tally.absent_ops, tally.hints = rule._root_ops, _other_spellings(rule._root_ops, graph)
        names = sorted(rule._root_ops)
        tally.nearest_miss = f"the graph has no {' or '.join(names[:4])}{' or the like' * (len(names) > 4)}"
    for row in rows[:: len(rows) // _MOST_NODES + 1].tolist():
        root, search = Node(graph, row), _Recording()
        # A condition may raise at a node that it is otherwise never asked about.
        with contextlib.suppress(Exception):
            if next(rule._matches(root, search), None) is None:
                miss = max(search.found, key=lambda miss: miss.nearness)
                if miss.nearness > tally.nearness:
                    tally.nearness, tally.nearest_miss = miss.nearness, _sentence(root, miss)
                    tally.absent_ops, tally.hints = frozenset(), [miss.hint] if miss.hint else []


def _sentence(root: Node, miss: _Miss) -> str:
    if miss.node == root:
        return f"{root.name!r} {miss.reason}"
    return f"at {root.name!r}, {f'{miss.node.name!r} ' if miss.node else ''}{miss.reason}"


def _hint(node: Node, reason: str) -> str:
    if reason.endswith("a constant is needed") and (node.op == "ReadVariableOp" or node.output.variable):
        return (
            "these weights are variables: match them with variable.w, or freeze them with --freeze or --target serving"
        )
    if reason.endswith("a checkpoint value is needed") and node.tensor is not None:
        return "these weights are constants, as in a frozen model: match them with const.w"
    if reason.startswith("has other users"):
        return "add .shared() to that part of the pattern if the node may stay"
    if reason.startswith("is a _Fused"):
        return "ops have been fused by now: run in Phase.REWRITE, on a model that has not been optimized yet"
    if reason.startswith("is a ") and node.op in _PASSING_OPS:
        return f"add .through({node.op!r}) to that part of the pattern to look behind it"
    return ""


def _other_spellings(wanted: Iterable[str], graph: Graph) -> list[str]:
    stems = {_SPELLING.sub("", op) for op in wanted}
    present = [f"{count:,} {op}" for op, count in graph.op_counts().items() if _SPELLING.sub("", op) in stems]
    if present:
        return [f"it has {' and '.join(present)}"]
    hints = (suggest(op, graph.op_counts()) for op in wanted if graph.signature(op) is None)
    return [hint.strip() for hint in hints if hint]

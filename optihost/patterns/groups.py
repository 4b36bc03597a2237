"""Asks a local rule about one node of each group of nodes that are alike, and applies the answer to all of them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import tables as c
from optihost.patterns.matching import Captures
from optihost.patterns.rules import Rule

# A verdict is one of these, or else the position of the input that the rule returns.
_DECLINES, _ASK_EACH = -1, -2
_FEW = 12  # for fewer nodes, grouping takes longer than asking about each


class _WouldBuild(BaseException):
    """Ends a rule's function when it starts to build. It is no Exception, so that the function does not catch it."""


class _Probe(Builder):
    def _describe(self, *_: Any) -> NoReturn:
        raise _WouldBuild

    def _describe_constant(self, *_: Any) -> NoReturn:
        raise _WouldBuild

    def _add(self, *_: Any) -> NoReturn:
        raise _WouldBuild


def decide_groups(graph: Graph, rules: Sequence[Rule], rows: Array, hits: Array, context: Captures) -> bool:
    """Clear the `hits` at which a local rule declines, and bypass the nodes for which one returns an input.

    `hits` has a row for each of `rows` and a column for each rule. Returns whether any node was bypassed.
    """
    if np.count_nonzero(hits) < _FEW:
        return False
    columns = [column for column, count in enumerate(np.count_nonzero(hits, axis=0)) if count and rules[column]._local]
    if not columns or len(asked := np.flatnonzero(hits[:, columns].any(axis=1))) < _FEW:
        return False
    keys: dict[bool, list[bytes]] = {}
    bypasses = []
    for column in columns:
        rule, by_shapes = rules[column], rules[column]._local == "shapes"
        if by_shapes not in keys:
            keys[by_shapes] = graph._inference.keys(rows[asked], ignores_floats=by_shapes)
        chosen = np.flatnonzero(hits[asked, column])
        indices, all_keys = asked[chosen], keys[by_shapes]
        verdicts = _verdicts(graph, rule, rows[indices], [all_keys[index] for index in chosen.tolist()], context)
        hits[indices[verdicts == _DECLINES], column] = 0
        if len(bypassed := indices[verdicts >= 0]):
            hits[bypassed] = 0
            bypasses.append((rule, rows[bypassed], verdicts[verdicts >= 0]))
    store = graph._store
    for rule, nodes, positions in bypasses:
        is_alive = store.nodes[nodes, c.FLAGS] & c.DEAD == 0
        sources = store.edges[store.nodes[nodes[is_alive], c.FIRST_INPUT] + positions[is_alive]]
        graph.replace_all(nodes[is_alive], sources[:, c.SOURCE], sources[:, c.PORT], rule=rule.name)
    return bool(bypasses)


def _verdicts(graph: Graph, rule: Rule, rows: Array, keys: list[bytes], context: Captures) -> Array:
    """A verdict for each row. Those of a rule that goes by shapes and is given no context hold in later rounds too."""
    is_lasting = rule._local == "shapes" and not rule._needs & context.keys()
    known: dict[bytes, int] = graph._inference.decisions.setdefault(rule, {}) if is_lasting else {}
    firsts = dict(zip(reversed(keys), reversed(rows.tolist()), strict=True))
    finals = {} if is_lasting else dict(zip(keys, rows.tolist(), strict=True))
    for key, row in firsts.items():
        if key not in known:
            is_alone = finals.get(key) == row or graph._inference.is_alone(key)
            known[key] = _ASK_EACH if is_alone else _verdict(rule, Node(graph, row), context)
    return np.array([known[key] for key in keys], np.int32)


def _verdict(rule: Rule, node: Node, context: Captures) -> int:
    graph = node.graph
    with _Probe(graph, node.row, node._cell(c.SCOPE)) as probe:
        try:
            result = rule._first_result(node, context, probe)
        except _WouldBuild:
            return _ASK_EACH
        finally:
            probe.discard()
    if result is None:
        return _DECLINES
    inputs = node.inputs
    # Where two inputs are one value, the answer does not tell which of them the others should take.
    is_bypass = isinstance(result, Value) and inputs.count(result) == 1
    is_bypass = is_bypass and len(node.outputs) == 1 and rule._same_values
    # A batch does not look at shapes, so one that changes them must go the way that warns of it.
    is_bypass = is_bypass and not (graph._counter.warn and node.output.shape != result.shape)
    return inputs.index(result) if is_bypass else _ASK_EACH

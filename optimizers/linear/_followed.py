"""Finds the linear ops that are followed by more constant arithmetic than a bias."""

import numpy as np

from optihost import Graph, Node, Trait, ops_with
from optihost.kernels import (
    FIRST_INPUT,
    FIRST_USE,
    INPUTS,
    NEXT_USE,
    NONE,
    PORT,
    SOURCE,
    TARGET,
    TENSOR,
    USES,
    Ints,
    Tables,
    helper,
    kernel,
)

from ..reading.products import LINEAR_OPS
from ..reading.steps import BATCH_NORMS, BIAS_ADDS, SCALES, SHIFTS

RESHAPES = ops_with(Trait.RESHAPE) | {"BatchToSpaceND"}
"""A run may pass through these if they leave the last axis alone."""

_PASSED, _STEP, _LESSER_STEP = 1, 2, 3
_MOST_PASSED = 8


@helper
def _reads_constant(t: Tables, node: int) -> bool:
    first = t.nodes[node, FIRST_INPUT]
    for edge in range(first, first + t.nodes[node, INPUTS]):  # noqa: SIM110
        if t.nodes[t.edges[edge, SOURCE], TENSOR] != NONE:
            return True
    return False


@kernel
def find_followed(t: Tables, rows: Ints, roles: Ints, found: Ints) -> None:
    """Set `found` for each of `rows` whose only user, after some _PASSED ones, is a _STEP with a constant input.

    A _LESSER_STEP with a constant input is passed too.
    """
    nodes, edges = t.nodes, t.edges
    for index in range(len(rows)):
        node, passed = rows[index], 0
        while nodes[node, USES] == 1 and passed <= _MOST_PASSED:
            edge = nodes[node, FIRST_USE]
            while edges[edge, PORT] < 0:
                edge = edges[edge, NEXT_USE]
            node, passed = edges[edge, TARGET], passed + 1
            if roles[node] == _PASSED:
                continue
            if not roles[node] or not _reads_constant(t, node):
                break
            if roles[node] == _STEP:
                found[index] = 1
                break
            passed = 0


def followed_layers(graph: Graph, needs_scale: bool) -> list[Node]:
    rows, tables = graph.rows(*LINEAR_OPS), graph.tables
    if not len(rows):
        return []
    roles, found = np.zeros(len(tables.nodes), np.int32), np.zeros(len(rows), np.int32)
    roles[graph.rows(*RESHAPES, *BIAS_ADDS)], roles[graph.rows(*SCALES, *SHIFTS, *BATCH_NORMS)] = _PASSED, _STEP
    if needs_scale:
        roles[graph.rows("Add", "AddV2")] = _LESSER_STEP
    find_followed(tables, rows, roles, found)
    return [graph.node(row) for row in rows[found != 0].tolist()]

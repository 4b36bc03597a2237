"""Finds the linear ops that may have something to fold, so that Python looks at few others."""

import numpy as np

from optihost import Graph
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

from ._linear import LINEAR_OPS
from ._steps import BATCH_NORMS, BIAS_ADDS, SCALES, SHIFTS

CARRIERS = ("Reshape", "Squeeze", "ExpandDims", "BatchToSpaceND")
"""Ops that only move elements, and that a chain may pass through if they leave the last axis alone."""

_OTHER, _CARRIER, _RELU, _BIAS, _SHIFT, _SCALE, _NORM = range(7)
_ROLES = {_CARRIER: CARRIERS, _RELU: ("Relu",), _BIAS: BIAS_ADDS, _SHIFT: SHIFTS, _SCALE: SCALES, _NORM: BATCH_NORMS}
_LOOKAHEAD = 4


@helper
def _source(t: Tables, roles: Ints, node: int) -> int:
    """The node that a step reads, or NONE. A step that computes has one Const among its first two inputs."""
    first, count = t.nodes[node, FIRST_INPUT], t.nodes[node, INPUTS]
    if roles[node] == _OTHER or count < (1 if roles[node] < _BIAS else 2):
        return NONE
    left: int = t.edges[first, SOURCE]
    if roles[node] < _BIAS:
        return left
    right: int = t.edges[first + 1, SOURCE]
    if (t.nodes[left, TENSOR] == NONE) == (t.nodes[right, TENSOR] == NONE):
        return NONE
    return left if t.nodes[left, TENSOR] == NONE else right


@helper
def _has_more_than_bias(t: Tables, roles: Ints, node: int) -> bool:
    biases = 0
    for _ in range(_LOOKAHEAD):
        if t.nodes[node, USES] != 1:
            return False
        edge = t.nodes[node, FIRST_USE]
        while t.edges[edge, PORT] < 0:
            edge = t.edges[edge, NEXT_USE]
        user = t.edges[edge, TARGET]
        if roles[user] == _RELU or _source(t, roles, user) != node:
            return False
        biases += roles[user] == _BIAS
        if roles[user] > _BIAS or biases > 1:
            return True
        node = user
    return False


@helper
def _is_scaled(t: Tables, roles: Ints, node: int) -> bool:
    """Whether a node is a constant scale, perhaps with a shift and a Relu after it, that has only one user."""
    if roles[node] == _RELU and t.nodes[node, USES] == 1:
        node = _source(t, roles, node)
    if node != NONE and _BIAS <= roles[node] <= _SHIFT and t.nodes[node, USES] == 1:
        node = _source(t, roles, node)
    return node != NONE and roles[node] == _SCALE and t.nodes[node, USES] == 1 and _source(t, roles, node) != NONE


@kernel
def mark_chains(t: Tables, linear: Ints, roles: Ints, marks: Ints) -> None:
    """Set `marks[i]` if `linear[i]` has a constant scale before it, or more than a plain bias after it."""
    for index in range(len(linear)):
        node = linear[index]
        first, count = t.nodes[node, FIRST_INPUT], t.nodes[node, INPUTS]
        marks[index] = count > 0 and (
            _has_more_than_bias(t, roles, node)
            or _is_scaled(t, roles, t.edges[first, SOURCE])
            or _is_scaled(t, roles, t.edges[first + count - 1, SOURCE])
        )


def candidates(graph: Graph) -> list[int]:
    linear = graph.rows(*LINEAR_OPS)
    if not len(linear):
        return []
    roles, marks = np.zeros(len(graph.tables.nodes), np.int32), np.zeros(len(linear), np.uint8)
    for role, ops in _ROLES.items():
        roles[graph.rows(*ops)] = role
    mark_chains(graph.tables, linear, roles, marks)
    found: list[int] = linear[marks != 0].tolist()
    return found

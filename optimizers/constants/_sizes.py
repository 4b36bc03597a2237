"""Computes each unknown size, and each vector of sizes, once, however many tensors it is read from."""

import numpy as np

from optihost import Array, Fact, Graph, Node
from optihost.kernels import FED, FIRST_INPUT, FLAGS, GUARDED, INPUTS, RANK, SCOPE, SOURCE, USES, Ints, Tables, kernel

ARITHMETIC = ("Pack", "ConcatV2", "StridedSlice", "Slice", "GatherV2", "Prod", "Mul")
_FEW = 32  # for fewer nodes, grouping takes longer than asking about each
_SEARCHED_NODES = 24
_MAX_ORIGINS = 63  # one bit for each


@kernel
def spread_origins(t: Tables, order: Ints, masks: Ints) -> None:
    """Add to each node's bits those of all that it is computed from."""
    nodes = t.nodes
    for node in order:
        if not nodes[node, FED]:
            for edge in range(nodes[node, FIRST_INPUT], nodes[node, FIRST_INPUT] + nodes[node, INPUTS]):
                masks[node] |= masks[t.edges[edge, SOURCE]]


def merge_equal_sizes(graph: Graph) -> None:
    """Replace sizes by the first equal ones, where those need nothing to run that the others did not need."""
    if len(_unguarded(graph, "Shape")) < 2:
        return
    bits: dict[int, int] = {}
    plans = []
    for rows in _equal_rows(graph):
        origins = _origins(graph.node(rows[0]))
        if origins is not None and len(origins | bits.keys()) <= _MAX_ORIGINS:
            plans.append((rows, sum(bits.setdefault(row, 1 << len(bits)) for row in sorted(origins))))
    if not plans:
        return
    masks = np.zeros(len(graph.tables.nodes), np.int64)
    masks[list(bits)] = list(bits.values())
    spread_origins(graph.tables, graph.order, masks)
    later = [rows[1:][masks[rows[1:]] & needed == needed] for rows, needed in plans]
    firsts = np.repeat([rows[0] for rows, _ in plans], [len(rows) for rows in later])
    graph.replace_all(np.concatenate(later), firsts, rule="equal_sizes")


def _unguarded(graph: Graph, *ops: str) -> Array:
    rows, nodes = graph.rows(*ops), graph.tables.nodes
    found: Array = rows[(nodes[rows, FLAGS] & GUARDED == 0) & (nodes[rows, USES] > 0)]
    return found


def _has_sizes(fact: Fact) -> bool:
    return fact.elements is not None and None not in fact.elements


def _equal_rows(graph: Graph) -> list[Array]:
    """Sets of several nodes of one scope that give the same sizes, each in order."""
    rows, nodes = _unguarded(graph, "Shape", *ARITHMETIC), graph.tables.nodes
    classes: dict[tuple[int, Fact], list[Array]] = {}
    for group in graph.alike(rows) if len(rows) > _FEW else rows[:, None]:
        fact = graph.node(group[0]).output.fact
        if _has_sizes(fact) and fact.ints is None:
            classes.setdefault((nodes[group[0], SCOPE], fact), []).append(group)
    joined = [np.concatenate(groups) for groups in classes.values() if len(groups) > 1 or len(groups[0]) > 1]
    return [rows[np.argsort(nodes[rows, RANK])] for rows in joined]


def _origins(first: Node) -> set[int] | None:
    """The rows of the nodes that some sizes are read from, by arithmetic that cannot fail."""
    origins, pending = set(), [first]
    for node in pending:
        inputs = node.inputs
        if len(pending) > _SEARCHED_NODES:
            return None
        if node.op == "Shape":
            source = inputs[0].node
            if len(outputs := source.outputs) != 1 and any(value.is_fed for value in outputs):
                return None  # others may read only an output that is fed
            origins.add(source.row)
        elif node.op in ARITHMETIC and all(_has_sizes(value.fact) for value in inputs):
            pending += [value.node for value in inputs if value.tensor is None]
        else:
            origins.add(node.row)
    return origins

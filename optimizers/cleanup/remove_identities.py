"""Bypass Identity and its kin, and remove NoOps and other nodes that only relay control edges.

Once a model cannot be trained, this also removes what only changes gradients, such as StopGradient.

Before:
    x = Placeholder(dtype=float32)
    copy = Identity(x)
    done = NoOp(^copy)
    y = Tanh(copy, ^done)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

import numpy as np

from optihost import Graph, Item
from optihost.kernels import (
    FIRST_INPUT,
    FIRST_USE,
    FLAGS,
    FORM,
    INPUTS,
    KEPT,
    NONE,
    OWN_GRADIENT,
    PORT,
    SOURCE,
    TRAITS,
    USES,
    Ints,
    Tables,
    is_pure,
    kernel,
)

from ..schedule import scheduled

optihost_describe = scheduled(__name__)


@kernel
def find_copies(t: Tables, rows: Ints, copies: Ints, sources: Ints, ports: Ints) -> int:
    """Of `rows`, list those that may go in `copies`, with their inputs in `sources` and `ports`. Returns how many."""
    count = 0
    for node in rows:
        if is_pure(t, node) and t.nodes[node, INPUTS] == 1 and t.nodes[node, USES] and not t.nodes[node, FLAGS] & KEPT:
            edge = t.nodes[node, FIRST_INPUT]
            copies[count], sources[count], ports[count] = node, t.edges[edge, SOURCE], t.edges[edge, PORT]
            count += 1
    return count


@kernel
def find_relays(t: Tables, order: Ints, relays: Ints) -> int:
    """List the pure nodes that are used, but not for their values. Returns how many."""
    count = 0
    for node in order:
        if t.nodes[node, USES] == 0 and t.nodes[node, FIRST_USE] != NONE and is_pure(t, node):
            relays[count] = node
            count += 1
    return count


def optihost_optimize(graph: Graph, item: Item) -> None:
    if not item.trainable:
        order, tables = graph.order, graph.tables
        for row in order[tables.forms[tables.nodes[order, FORM], TRAITS] & OWN_GRADIENT != 0]:
            graph.update(graph.node(row), attrs={"_gradient_op_type": None}, rule="gradient_override", same_values=True)
    gradient_marks = () if item.trainable else ("StopGradient", "PreventGradient")
    rows = graph.rows("Identity", *gradient_marks)
    copies, sources, ports = np.empty((3, len(rows)), np.int32)
    count = find_copies(graph.tables, rows, copies, sources, ports)
    lists = [node for node in graph.nodes("IdentityN") if not (item.trainable and "_gradient_op_type" in node.attrs)]
    graph.replace_all(copies[:count], sources[:count], ports[:count], rule="identity")
    for node in lists:
        # Each output waits for all inputs. If several are guarded, the control edges to say so would outweigh it.
        if node.is_alive and not node.is_preserved and sum(value.node.is_guarded for value in node.inputs) <= 1:
            graph.replace(node, node.inputs, rule="identity_n")
    relays = np.empty(len(graph.order), np.int32)
    graph.dissolve(relays[: find_relays(graph.tables, graph.order, relays)], rule="relay")

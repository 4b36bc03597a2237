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
)


def optihost_optimize(graph: Graph, item: Item) -> None:
    if not item.trainable:
        order, tables = graph.order, graph.tables
        for node in map(graph.node, order[tables.forms[tables.nodes[order, FORM], TRAITS] & OWN_GRADIENT != 0]):
            with graph.edit("gradient_override", node) as edit:
                edit.change(node, attrs={"_gradient_op_type": None})
    lists = [node for node in graph.nodes("IdentityN") if not (item.trainable and "_gradient_op_type" in node.attrs)]
    rows = graph.rows("Identity", *(() if item.trainable else ("StopGradient", "PreventGradient")))
    nodes, edges = graph.tables.nodes, graph.tables.edges
    rows = rows[(nodes[rows, INPUTS] == 1) & (nodes[rows, FLAGS] & KEPT == 0)]
    inputs = nodes[rows, FIRST_INPUT]
    graph.replace_all(rows, edges[inputs, SOURCE], edges[inputs, PORT], rule="identity")
    for node in lists:
        # Each output depends on all inputs. If several are guarded, the control edges to say so would outweigh it.
        if node.is_alive and not node.is_preserved and sum(value.node.is_guarded for value in node.inputs) <= 1:
            graph.replace(node, node.inputs, rule="identity_n")
    order, nodes = graph.order, graph.tables.nodes
    graph.dissolve(order[(nodes[order, USES] == 0) & (nodes[order, FIRST_USE] != NONE)], rule="relay")

"""A loop over `Graph.worklist` takes a turn again exactly when something that the turn read may have changed."""

import types

import pytest

import optihost
from optihost import Graph, Optimizer, Phase

TWO_CHAINS = """
x = Placeholder(dtype=float32, shape=<4>)
far = Sin(x)
near = Cos(far)
a = Tanh(near)
other = Placeholder(dtype=float32, shape=<4>)
b = Tanh(other)
y = AddN(a, b)
"""


def second_round(look, change):
    """The nodes that a loop comes to again, after one change between its rounds."""
    rounds = []

    def optimize(graph):
        rounds.append([])
        for node in graph.worklist("tanh", graph.nodes("Tanh")):
            rounds[-1].append(node.name)
            look(node)
        if len(rounds) == 1:
            change(graph)

    described = Optimizer(name="mine", phase=Phase.SIMPLIFY)
    mine = types.SimpleNamespace(optihost_optimize=optimize, optihost_describe=lambda: described)
    optihost.optimize(Graph.parse(TWO_CHAINS), outputs=["y"], plugins=[mine], passes=["mine"])
    assert rounds[0] == ["a", "b"]
    return rounds[1]


def new_op(name):
    return lambda graph: graph.update(graph[name], op="Exp", same_values=True)


def new_shape(graph):
    graph.update(graph["x"], attrs={"shape": [1]})


def new_control(graph):
    graph.update(graph["y"], control_inputs=[graph["near"]])


def input_op(node):
    return node.inputs[0].node.op


@pytest.mark.parametrize(
    ("look", "change", "again"),
    [
        (input_op, new_op("far"), []),
        (input_op, new_op("near"), ["a"]),
        (lambda node: list(node.graph.upstream([node])), new_op("far"), ["a"]),
        (lambda node: node.inputs[0].node.control_users, new_control, ["a"]),
        (input_op, new_shape, []),
        (lambda node: node.output.shape, new_shape, ["a"]),
        (lambda node: node.graph.op_counts(), new_op("far"), ["a", "b"]),
        (lambda node: "near" in node.graph, new_op("far"), ["a", "b"]),
        (lambda node: node.graph.replace(node, node.output), new_op("far"), ["a", "b"]),
    ],
)
def test_a_turn_is_taken_again_if_what_it_read_has_changed(look, change, again):
    assert second_round(look, change) == again

"""The checks of new and changed nodes after a pass, and the rolling back of a built-in that nobody asked for."""

import numpy as np
import pytest
from support import tf_run

import optihost
from optihost import DType, Graph, GraphDef, OptimizerError
from optihost.patterns import op, rule, var

TEXT = "x: float32<?, 4, 4, 2>; a = Relu(x); y = Identity(a)"
POOL = {"ksize": [1, 1, 1, 1], "strides": [1, 1, 1, 1]}


def ones(*shape):
    return np.ones(shape, np.float32)


def for_relu(make):
    @rule(op.Relu(var.x), same_values=False)
    def mistaken(build, x):
        return make(build, x)

    return mistaken


def in_bytes(change):
    def mistaken(graph_buf):
        graph = GraphDef.FromString(graph_buf)
        change(next(node for node in graph.node if node.name == "a"))
        return graph.SerializeToString()

    return mistaken


def run(plugin, text=TEXT):
    return optihost.optimize(Graph.parse(text), outputs=["y"], passes=[], plugins=[plugin])


MISTAKES = {
    "product": (
        lambda b, x: b.MatMul(b.Reshape(x, [-1, 2]), ones(5, 2)),
        r"\[\?, 2\] and \[5, 2\] do not fit this MatMul",
    ),
    "batch_product": (lambda b, x: x @ ones(5, 2), "do not fit"),
    "bias": (lambda b, x: b.BiasAdd(x, ones(7)), "do not fit this BiasAdd"),
    "broadcast": (lambda b, x: x * ones(7), "do not fit this Mul"),
    "channels": (lambda b, x: b.Conv2D(x, ones(1, 1, 3, 2), strides=[1] * 4, padding="SAME"), "do not fit"),
    "reshape": (lambda b, x: x + b.Reshape(ones(3), [2]), "do not fit this Reshape"),
    "padding": (lambda b, x: b.MaxPool(x, padding="same", **POOL), "does not take padding='same', only 'SAME'"),
    "short_list": (lambda b, x: b.MaxPool(x, padding="SAME", ksize=[1], strides=[1] * 4), "at least 4 for 'ksize'"),
    "type": (lambda b, x: b.Cast(b.Tanh(b.Cast(x, DstT=DType.int32)), DstT=DType.float32), "does not take T=int32"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_node_that_would_not_load_fails_its_pass(name):
    make, message = MISTAKES[name]
    with pytest.raises(OptimizerError, match=message):
        run(for_relu(make))
    graph = Graph.parse(TEXT)
    with graph.builder(graph["a"]) as build:
        graph.replace(graph["a"], make(build, graph["x"].output), same_values=False)
    with pytest.raises(Exception, match=r"(?i)dimension|attr|shape|depth"):
        tf_run(graph, {"x": ones(1, 4, 4, 2)}, ["y"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda node: setattr(node.attr["alpah"], "f", 1), "Relu has no attribute 'alpah'"),
        (lambda node: node.attr.pop("T"), "Relu needs the attribute 'T'"),
        (lambda node: (setattr(node, "op", "LeakyRelu"), setattr(node.attr["alpha"], "i", 1)), "must be of type float"),
        (lambda node: (setattr(node, "op", "MatMul"), node.input.append("x")), "do not fit this MatMul"),
    ],
)
def test_nodes_in_bytes_are_checked_too(change, message):
    with pytest.raises(OptimizerError, match=message):
        run(in_bytes(change))


@pytest.mark.parametrize(("name", "warns"), [("Tahn", True), ("tanh", True), ("Tanhh", True), ("MyActivation", False)])
def test_an_op_that_is_nearly_a_real_one_draws_a_warning(name, warns, recwarn):
    report = run(in_bytes(lambda node: setattr(node, "op", name))).report
    assert ["Did you mean 'Tan" in each for each in report.warnings] == [True] * warns


def test_a_fault_that_the_graph_came_with_is_not_blamed_on_a_pass():
    graph = Graph.parse(TEXT + "; bad = MatMul(x, x)")
    graph.update(graph["a"], attrs={"from_a_later_release": 1})
    plugin = in_bytes(lambda node: setattr(node, "device", "/cpu:0"))
    assert optihost.optimize(graph, passes=[], plugins=[plugin]).graph["a"].device == "/cpu:0"


@pytest.fixture(params=["crashes", "writes a bad node"])
def broken_built_in(request, monkeypatch):
    """`remove_identities` ends with a call of `dissolve`, when it has already changed the graph."""

    def fail(graph, rows, rule):
        graph.update(graph["y"], attrs={"alpah": 1.0})
        if request.param == "crashes":
            raise KeyError("oops")

    monkeypatch.setattr(Graph, "dissolve", fail)
    return Graph.parse("x: float32<2>; a = Identity(x); b = Mul(a, 1.0); y = Exp(b)")


def test_a_default_built_in_that_fails_is_rolled_back(broken_built_in, monkeypatch, recwarn):
    monkeypatch.delenv("OPTIHOST_STRICT")
    result = optihost.optimize(broken_built_in)
    [warning] = result.report.warnings
    assert "remove_identities" in warning and "rolled back" in warning
    assert result.to_bytes() == optihost.optimize(broken_built_in, disable=["remove_identities"]).to_bytes()
    assert "Mul" not in result.graph.op_counts()
    for named in ("enable", "passes"):
        with pytest.raises(OptimizerError, match="remove_identities"):
            optihost.optimize(broken_built_in, **{named: ["remove_identities"]})


def test_in_these_tests_it_fails_the_run(broken_built_in):
    with pytest.raises(OptimizerError, match="remove_identities"):
        optihost.optimize(broken_built_in)

"""The static cost, against TensorFlow's profiler and against counts made by hand."""

import json

import numpy as np
import pytest
import support

import optihost
from optihost import CustomOp, Graph, NodeCost

X = "x = Placeholder(dtype=float32, shape=<?, 100>)\n"
ROW = 400  # the bytes of x, with a batch of one


def test_flops_are_those_of_tensorflows_profiler():
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        x = v1.placeholder("float32", [2, 9, 8, 3])
        y = tf.nn.bias_add(tf.nn.conv2d(x, tf.ones([3, 2, 3, 4]), 2, "SAME"), tf.ones(4))
        y = tf.nn.depthwise_conv2d(y, tf.ones([2, 2, 4, 2]), [1] * 4, "VALID")
        y = tf.nn.avg_pool2d(y, 2, 1, "SAME") * tf.nn.max_pool2d(y, 3, 1, "SAME")
        y = tf.math.squared_difference(y, tf.reduce_mean(y, 3, keepdims=True)) - tf.math.rsqrt(y)
        rows = tf.reshape(tf.add_n([y, y, -y]), [2, 12, 8])
        y = tf.nn.softmax(tf.matmul(rows, rows, adjoint_b=True))
        tf.argmax(tf.matmul(tf.reduce_sum(y, 1), tf.ones([5, 12]), transpose_b=True) > 0.0, 1)
    options = v1.profiler.ProfileOptionBuilder(v1.profiler.ProfileOptionBuilder.float_operation()).with_empty_output()
    pending, theirs = [v1.profiler.profile(graph, cmd="scope", options=options.build())], {}
    for entry in pending:
        pending += entry.children
        theirs |= {entry.name: entry.float_ops} if entry.float_ops else {}
    ours = Graph.load(graph.as_graph_def())
    cost = ours.cost()
    assert len(theirs) >= 16
    assert {name: cost.of(ours[name]).flops for name in theirs} == theirs
    assert (cost.flops, cost.is_exact) == (sum(theirs.values()), True)


def test_bytes_and_peak():
    graph = Graph.parse(X + "a = Neg(x)\nview = Reshape(a, int32[1]{-1})\nb = Exp(view)\ny = AddV2(b, view)")
    cost = graph.cost(batch=2)
    assert cost.bytes == (2 + 2 + 3) * 2 * ROW
    assert cost.peak_bytes == 3 * 2 * ROW  # x is gone, and the view keeps a
    assert cost.of(graph["view"]) == NodeCost(0, 0)
    assert cost.by_op()["AddV2"] == NodeCost(200, 3 * 2 * ROW)
    assert graph.cost(["a"], shapes={"x": (5, 100)}).flops == 500


def test_a_lookup_moves_only_its_rows():
    graph = Graph.parse(
        "i = Placeholder(dtype=int32, shape=<2>)\ny = GatherV2(t, i, 0)", t=np.ones((50, 100), np.float32)
    )
    cost = graph.cost()
    assert (cost.bytes, cost.weight_bytes) == (4 * ROW + 12, 50 * ROW + 4)


@pytest.mark.parametrize("equation", ["ab,cb->ac", "...b,cb->...c"])
def test_einsum_costs_what_its_product_does(equation):
    graph = Graph.parse(X + f'y = Einsum(x, x, equation="{equation}")\nz = MatMul(x, x, transpose_b=true)')
    cost = graph.cost(batch=3)
    assert cost.of(graph["y"]) == cost.of(graph["z"])


@pytest.mark.parametrize("functional", [True, False])
@pytest.mark.parametrize("is_counted", [True, False])
def test_a_loop_costs_its_trips(functional, is_counted):
    import tensorflow as tf

    v1 = tf.compat.v1
    (v1.enable_control_flow_v2 if functional else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder("float32", [None, 7, 7])
            limit = tf.shape(x)[1] if is_counted else v1.placeholder("int32", [])
            tf.while_loop(lambda i, y: i < limit, lambda i, y: (i + 2, y @ y), (1, x[0]))
    finally:
        v1.enable_control_flow_v2()
    cost = Graph.load(graph.as_graph_def()).cost()
    assert (cost.by_op()["MatMul"].flops, cost.is_exact) == ((3 if is_counted else 1) * 2 * 7**3, is_counted)


def test_calls_count_for_each_shape_and_an_if_as_its_costlier_branch():
    graph = Graph.parse(f"""{X}
p = Placeholder(dtype=bool, shape=<>)
wide = ConcatV2(x, x, 1)
a = twice(x)
b = twice(wide)
y = If(p, x, then_branch=&once, else_branch=&twice)
def once(v: float32):
    r = Neg(v)
    return r
def twice(v: float32):
    s = once(v)
    r = once(s)
    return r
""")
    cost = graph.cost()
    assert [cost.of(graph[name]).flops for name in "aby"] == [200, 400, 200]
    assert cost.of(graph.functions["once"]["r"]).flops == cost.row_flops.sum() == cost.flops == 800
    assert not cost.is_exact
    assert graph.cost(["a"]).peak_bytes == 3 * ROW


def test_recursion_ends():
    graph = Graph.parse(
        X + "y = f(x)\ndef f(v: float32):\n    r = PartitionedCall(v, f=&f, Tout=[float32])\n    return r"
    )
    assert not graph.cost().is_exact


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cost": lambda attrs, x: 7 * x.shape[1]}, NodeCost(700, 2 * ROW)),
        ({"cost": lambda attrs, x: (1, 2)}, NodeCost(1, 2)),
        ({"traits": optihost.Trait.UNARY}, NodeCost(100, 2 * ROW)),
    ],
)
def test_a_custom_op_declares_its_cost(fields, expected):
    op = CustomOp("Vendor", ["x: float"], ["y: float"], pure=True, shape=lambda attrs, x: x.shape, **fields)
    graph = Graph.parse(X + "y = Vendor(x)", [op])
    assert graph.cost().of(graph["y"]) == expected


def test_a_saved_model_costs_its_default_signature_with_its_variables(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.w = tf.Variable(tf.ones([100, 3]))
    serve = tf.function(
        lambda x: tf.negative(-x) @ module.w, input_signature=[tf.TensorSpec([None, 100])], autograph=False
    )
    tf.saved_model.save(module, tmp_path / "in", signatures=serve)
    report = optihost.optimize(tmp_path / "in").report
    before, after = report.cost["before"], report.cost["after"]
    assert (before["flops"], after["flops"], after["weight_bytes"], after["is_exact"]) == (800, 600, 3 * ROW, True)
    report.save(tmp_path / "report.json")
    assert optihost.Report.load(tmp_path / "report.json").cost == report.cost
    assert "600 flop" in report.to_html()
    assert json.loads(support.cli("inspect", tmp_path / "in", "--json").stdout)["cost"] == before

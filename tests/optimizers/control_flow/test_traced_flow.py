"""The passes on functions and control flow, on graphs that TensorFlow itself has written."""

import numpy as np
import pytest
from support import assert_same, check, tf_run

import optihost

X = {"x": np.float32([[0.5, -1, 2], [1, 0.25, -3]])}


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def traced(tf, function):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 3], name="x")
        tf.identity(tf.function(function, autograph=False)(x), name="y")
    return graph.as_graph_def()


def recurrent(tf):
    def function(x):
        weights, rows = tf.constant(np.linspace(-1, 1, 300, dtype=np.float32).reshape(100, 3)), tf.shape(x)[0]

        def step(time, state, unused, states):
            state = tf.tanh(state + x[time] * tf.reduce_max(weights, 0))
            return time + 1, state, tf.sin(unused), states.write(time, state)

        start = (0, tf.zeros([3]), x, tf.TensorArray(tf.float32, 2, element_shape=[3]))
        return tf.while_loop(lambda time, *_: time < rows, step, start, maximum_iterations=9)[3].stack()

    return traced(tf, function)


def test_effects_in_nested_calls_and_a_constant_branch_keep_their_order(tf):
    @tf.function(autograph=False)
    def update(handle, value):
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=value)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    def function(x):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2, 3], shared_name="v")
        tf.raw_ops.AssignVariableOp(resource=handle, value=x)
        first = update(handle, x * x)
        tf.cond(tf.shape(x)[0] > 1, lambda: update(handle, first), lambda: x)
        return first + 10 * update(handle, x)

    assert not check(traced(tf, function), X, settings={"inline_functions.all": True}).functions


def test_a_compiled_function_stays_whole(tf):
    compiled = tf.function(tf.tanh, jit_compile=True)
    assert len(optihost.optimize(traced(tf, compiled), outputs=["y"]).graph.functions) == 1


@pytest.mark.parametrize(("target", "variables"), [("portable", 6), ("tensorflow", 5)])
def test_a_loop_over_a_tensor_array_stays_functional(tf, target, variables):
    graph = check(recurrent(tf), X, target=target, tolerance=1e-6, disable=["streamline_loops"])
    [loop] = graph.nodes("While", "StatelessWhile")
    assert len(loop.inputs) == variables
    assert not {"Sin", "Max"} & graph.op_counts().keys()


def test_the_gradient_of_a_simplified_loop_is_the_same(tf):
    def gradient(data):
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(data), name="")
            x, y = map(graph.get_tensor_by_name, ("x:0", "y:0"))
            tf.identity(tf.gradients(y, x)[0], name="gradient")
        return tf_run(graph.as_graph_def(), X, ["gradient"])

    def function(x):
        return tf.while_loop(lambda i, *_: i < 3, lambda i, a, b: (i + 1, tf.sin(a), tf.tanh(b) * x), (0, x, x))[2]

    flat = optihost.optimize(traced(tf, function), outputs=["y"], passes=["inline_functions"]).to_bytes()
    result = optihost.optimize(flat, outputs=["y"], passes=["simplify_loops", "prune"])
    assert "Sin" not in result.graph.op_counts()
    x = tf.constant(X["x"])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    assert_same([tape.gradient(y, x).numpy()], gradient(result.to_bytes()), 1e-5)


def test_tf2onnx_accepts_a_simplified_loop(tf):
    tf2onnx, onnxruntime = pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")
    original = recurrent(tf)
    simplified = tf.compat.v1.GraphDef.FromString(optihost.optimize(original, outputs=["y"], target="onnx").to_bytes())
    for node in simplified.node:
        node.attr.pop("_lower_using_switch_merge", None)  # or tf2onnx has Grappler turn it into Switch and Merge
    model, _ = tf2onnx.convert.from_graph_def(simplified, input_names=["x:0"], output_names=["y:0"])
    answer = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x:0": X["x"]})
    assert_same(tf_run(original, X, ["y"]), answer, 1e-5)

"""Loops written in plain TensorFlow."""

import numpy as np
import pytest
from support import check

import optihost

WEIGHTS = np.linspace(-1, 1, 9, dtype="float32").reshape(3, 3)
FEEDS = [{"x": np.linspace(-1, 2, 6 * length, dtype="float32").reshape(2, length, 3)} for length in (4, 1, 0)]


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def traced(tf, function):
    named = tf.function(lambda x: tf.identity(function(x), name="y"), autograph=False)
    return (
        named.get_concrete_function(tf.TensorSpec([None, None, 3], name="x")).graph.as_graph_def().SerializeToString()
    )


def body_ops(graph):
    [loop] = graph.nodes("While", "StatelessWhile")
    return [node.op for node in loop.call.callees[0].nodes()]


def test_a_loop_that_slices_its_input_keeps_only_the_work_on_its_state(tf):
    def function(x):
        def step(t, h):
            return t + 1, tf.tanh(tf.exp(x[:, t] @ WEIGHTS) + h)

        return tf.while_loop(lambda t, h: t < tf.shape(x)[1], step, (0, tf.reduce_sum(x, 1)))[1]

    ops = body_ops(check(traced(tf, function), FEEDS, tolerance=1e-6, target="tensorflow"))
    assert "Tanh" in ops
    assert not {"MatMul", "Exp", "StridedSlice"} & set(ops)


def test_a_loop_that_stops_when_it_is_done_computes_its_context_once(tf):
    def function(x):
        context = tf.reduce_sum(x, 1)

        def step(total):
            return [total + tf.sigmoid(context @ WEIGHTS) + 0.5]

        return tf.while_loop(lambda total: tf.reduce_max(total) < 3, step, [context])[0]

    ops = body_ops(check(traced(tf, function), FEEDS, tolerance=1e-6, target="tensorflow"))
    assert not {"MatMul", "Sigmoid"} & set(ops)


def test_a_loop_with_a_check_in_it_keeps_its_form(tf):
    def function(x):
        def step(t, h):
            return t + 1, tf.debugging.check_numerics(tf.exp(x[:, t]), "too large") + h

        return tf.while_loop(lambda t, h: t < tf.shape(x)[1], step, (0, tf.reduce_sum(x, 1)))[1]

    graph = optihost.optimize(traced(tf, function), outputs=["y"], target="tensorflow").graph
    assert {"CheckNumerics", "Exp"} <= set(body_ops(graph))

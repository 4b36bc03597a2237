"""Switch and Merge become If and While, which compute the same in TensorFlow and which the converters take."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from support import check, tf_run

import optihost

v1 = tf.compat.v1
ROUTERS = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"}
FEEDS = [{"x": np.float32(np.linspace(start, 1, 12).reshape(3, 4))} for start in (-3, 0.5)]


@contextlib.contextmanager
def old_control_flow():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def traced(function):
    with old_control_flow(), tf.Graph().as_default() as graph:
        tf.identity(function(v1.placeholder("float32", [3, 4], "x")), "y")
    return graph.as_graph_def()


def positive(x):
    return tf.reduce_sum(x) > 0


def two_results(x):
    first, second = v1.cond(positive(x), lambda: (tf.exp(x) * 2, tf.exp(x)), lambda: (x, tf.ones([3, 4])))
    return first - second


def one_predicate_twice(x):
    flag = positive(x)
    first = v1.cond(flag, lambda: x * 2, lambda: x + 2)
    return v1.cond(flag, lambda: tf.sin(first) * 2, lambda: first * 2)


def power(x, count=3):
    return v1.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, y * x + 1), [0, x])[1]


def loop_in_cond(x):
    return v1.cond(positive(x), lambda: power(x), lambda: v1.cond(x[0, 0] > 0, lambda: x, lambda: -x))


def cond_and_loop_in_loop(x):
    def step(i, y):
        return i + 1, v1.cond(i < 1, lambda: tf.tanh(y), lambda: y / 9) + power(x, i)

    return v1.while_loop(lambda i, _: i < 3, step, [0, x])[1]


def recurrent(x):
    weights = np.float32(np.linspace(-1, 1, 16).reshape(4, 4))
    for _ in range(2):
        x = tf.scan(
            lambda state, row: tf.tanh(tf.matmul(state, weights) + row), tf.reshape(x, [3, 1, 4]), tf.zeros([1, 4])
        )
    return x


@pytest.mark.parametrize(
    ("function", "ifs", "loops"),
    [
        (two_results, 1, 0),
        (one_predicate_twice, 2, 0),
        (power, 0, 1),
        (loop_in_cond, 2, 1),
        (cond_and_loop_in_loop, 1, 2),
        (recurrent, 0, 2),
    ],
)
def test_old_control_flow_is_raised(function, ifs, loops):
    ops = check(traced(function), FEEDS, target="onnx", tolerance=1e-6).op_counts()
    assert not [op for op in ops if op in ROUTERS or op.startswith("TensorArray")]
    assert (ops.get("StatelessIf", 0), ops.get("StatelessWhile", 0)) == (ifs, loops)


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_an_old_recurrent_network_converts(suffix, tmp_path):
    graph = traced(lambda x: recurrent(cond_and_loop_in_loop(x)))
    result = optihost.optimize(graph, inputs=["x"], outputs=["y"], target=suffix)
    result.save(tmp_path / f"model.{suffix}")
    verification = optihost.verify(graph, tmp_path / f"model.{suffix}", inputs=["x"], outputs=["y"])
    assert verification.checked and not verification.failures


def test_a_check_in_a_branch_still_raises_there_alone():
    def checked(x):
        return v1.cond(positive(x), lambda: x, lambda: tf.debugging.check_numerics(tf.sqrt(x), "negative"))

    result = optihost.optimize(traced(checked), outputs=["y"], target="tflite", disable=["check_target"])
    assert "If" in result.graph.op_counts()
    tf_run(result, FEEDS[1], ["y"])
    with pytest.raises((tf.errors.InvalidArgumentError, AssertionError), match="negative"):
        tf_run(result, FEEDS[0], ["y"])


def test_a_loop_with_a_growing_array_stays_whole():
    def growing(x):
        array = tf.TensorArray(tf.float32, size=0, dynamic_size=True)
        return v1.while_loop(lambda i, _: i < 3, lambda i, a: (i + 1, a.write(i, x[i])), [0, array])[1].stack()

    ops = check(traced(growing), FEEDS, target="onnx", disable=["check_target"]).op_counts()
    assert {"LoopCond", "TensorArrayV3"} <= set(ops) and "TensorListReserve" not in ops


def test_other_targets_keep_switch_and_merge():
    assert "Merge" in optihost.optimize(traced(power), outputs=["y"]).graph.op_counts()

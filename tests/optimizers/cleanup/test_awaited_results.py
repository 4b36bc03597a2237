"""A control edge from a result of an If, a Case, a While or a call is not one from that node."""

import numpy as np
import pytest
from support import tf_run

import optihost


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def in_an_if(tf, x):
    return tf.Assert(x[0] < 4, [tf.cast(x, "float32")]).outputs[0]


def in_a_case(tf, x):
    def checked():
        with tf.control_dependencies([tf.raw_ops.Assert(condition=x[0] < 4, data=[x])]):
            return tf.identity(x)

    return tf.switch_case(tf.size(x), [lambda: x, checked, lambda: x])


def in_a_loop(tf, x):
    def step(t, picked):
        return t + 1, picked + tf.gather([1.0, 2.0, 3.0, 4.0], x[t])

    return tf.while_loop(lambda t, _: t < tf.size(x), step, (0, 0.0))[1]


def in_a_call(tf, x):
    return tf.function(lambda x: tf.gather([1.0, 2.0, 3.0, 4.0], x), autograph=False)(x)


@pytest.mark.parametrize("target", ["portable", "tensorflow"])
@pytest.mark.parametrize("awaited", [in_an_if, in_a_case, in_a_loop, in_a_call])
def test_a_check_behind_an_awaited_result_still_raises(tf, awaited, target):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("int32", [None], "x")
        with tf.control_dependencies([tf.identity(awaited(tf, x))]):
            tf.negative(x, name="y")
    result = optihost.optimize(graph.as_graph_def(), inputs=["x"], outputs=["y"], target=target)
    for each in graph.as_graph_def(), result:
        assert tf_run(each, {"x": np.int32([3])}, ["y"])[0] == [-3]
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf_run(each, {"x": np.int32([9])}, ["y"])


def test_a_control_result_that_reads_a_result_of_an_if_stays():
    text = """
        x = Placeholder(dtype=bool, shape=<>)
        y = StatefulPartitionedCall(x, f=&outer)
        def outer(a: bool):
            chosen = If(a, a, then_branch=&checked, else_branch=&checked, _lower_using_switch_merge=true)
            done = Identity(chosen)
            r = LogicalNot(a)
            return r, ^done
        def checked(a: bool):
            check = Assert(a, a)
            r = Identity(a, ^check)
            return r
    """
    graph = optihost.optimize(optihost.Graph.parse(text), outputs=["y"], passes=["trim_functions"]).graph
    assert [node.name for node in graph.functions["outer"].control_results] == ["done"]

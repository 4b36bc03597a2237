"""What compile_xla marks really compiles, and computes the same."""

import numpy as np
import pytest
import tensorflow as tf
from support import check, tf_run

import optihost
from optihost_optimizers.targets.compile_xla import COMPILED_OPS

WEIGHTS = np.float32(np.linspace(-1, 1, 16).reshape(4, 4))
FEEDS = [{"x": np.float32(np.linspace(-1, 1, 12 * batch).reshape(3, batch, 4))} for batch in (1, 2)]


def traced(function):
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder("float32", [3, None, 4], "x")), "y")
    return graph.as_graph_def()


def compiled_ops(function, **settings):
    settings = {"compile_xla": settings}
    graph = check(
        traced(function), FEEDS, tolerance=1e-5, target="tensorflow", enable=["compile_xla"], settings=settings
    )
    return {node.op for name in graph.call_graph.compiled for node in graph.functions[name].nodes()}


def recurrent(x):
    return tf.scan(lambda state, row: tf.tanh(tf.matmul(state, WEIGHTS) + row), x, tf.zeros_like(x[0]))


def small(x):
    for step in range(5):
        x = tf.sin(x) * (step / 10 + 0.5)
    return x


def test_a_loop_is_compiled_with_its_lists():
    assert {"StatelessWhile", "TensorListStack", "TensorListReserve", "MatMul"} <= compiled_ops(
        recurrent, regions=["loops"]
    )
    assert not compiled_ops(recurrent, regions=["small_ops"])


def test_a_compiled_loop_runs_with_grappler_on():
    graph = traced(recurrent)
    result = optihost.optimize(graph, outputs=["y"], target="tensorflow", enable=["compile_xla"])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(result.to_bytes()), name="")
        answer = session.run("y:0", {"x:0": FEEDS[0]["x"]})
    np.testing.assert_allclose(answer, tf_run(graph, FEEDS[0], ["y"])[0], atol=1e-5)


def test_a_run_of_small_ops_is_compiled():
    assert {"Sin", "Mul"} <= compiled_ops(small)


@pytest.mark.parametrize(
    "settings", [{"regions": ["loops"]}, {"fixed_shapes": True}, {"max_elements": 4}, {"min_size": 11}]
)
def test_the_options_leave_a_run_alone(settings):
    assert not compiled_ops(small, **settings)


def test_a_loop_whose_shapes_change_and_a_check_stay_outside():
    def growing(x):
        shapes = [tf.TensorShape([]), tf.TensorShape([None, None, 4])]
        grown = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.concat([y, x], 0)), [0, x], shapes)[1]
        return small(tf.debugging.check_numerics(small(grown), "finite"))

    ops = compiled_ops(growing)
    assert "Sin" in ops and not {"StatelessWhile", "CheckNumerics"} & ops


def test_xla_has_a_kernel_for_each_listed_op():
    from tensorflow.python.framework import kernels

    tf.function(tf.sin, jit_compile=True)(1.0)  # the kernels are registered on first use
    devices = {
        op: {each.device_type for each in kernels.get_registered_kernels_for_op(op).kernel} for op in COMPILED_OPS
    }
    assert {op for op, found in devices.items() if "XLA_CPU_JIT" not in found} == set()


def test_an_unknown_kind_of_region_is_refused():
    with pytest.raises(optihost.InputError, match="loops and small_ops"):
        optihost.optimize(traced(small), enable=["compile_xla"], settings={"compile_xla.regions": ["all"]})


def test_a_loop_whose_list_grows_is_not_compiled():
    def growing(x):
        rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[4])
        step = lambda t, rows: (t + 1, rows.write(t, tf.tanh(tf.reduce_sum(x[t], 0))))  # noqa: E731
        return tf.while_loop(lambda t, _: t < 3, step, (0, rows))[1].stack()

    assert not compiled_ops(growing, regions=["loops"])

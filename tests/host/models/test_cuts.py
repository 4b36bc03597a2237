"""What naming inputs and outputs does to a GraphDef."""

import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import spec, v1, weights

import optihost


@pytest.mark.parametrize("passes", [None, []])
def test_a_cut_with_another_shape_leaves_no_stale_shapes(passes):
    double = tf.function(lambda x: tf.cond(x[0, 0] > 9, lambda: x, lambda: x * 2), autograph=False)
    with tf.Graph().as_default() as graph:
        batch = tf.identity(tf.random.uniform([32, 3]), "batch")
        tf.identity((double(batch) + tf.abs(batch)) @ weights(3, 2), "y")
    options = {"inputs": ["batch"], "input_shapes": {"batch": [1, 3]}, "outputs": ["y"], "passes": passes}
    result, x = optihost.optimize(graph.as_graph_def(add_shapes=True), **options), weights(1, 3)
    np.testing.assert_allclose(
        tf_run(result.graph, {"batch": x}, ["y"])[0], (2 * x + abs(x)) @ weights(3, 2), atol=1e-6
    )


def table(values):
    return v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], values), 0)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_an_initializer_stays_as_long_as_its_lookups(is_grouped):
    with tf.Graph().as_default() as graph:
        used, count = table([5, 7]), v1.Variable(0, name="count")
        lookup = tf.function(used.lookup, input_signature=[spec(None, dtype=tf.string)])
        tf.add(tf.identity(lookup(v1.placeholder(tf.string, [None], "x")), "ids"), 1, "y")
        step = v1.tables_initializer() if is_grouped else used.initializer
        tf.group(step, count.initializer, name="everything")
        unused = table([1, 2])
    result = optihost.optimize(graph.as_graph_def(), outputs=["y"])
    assert f"by running: {step.name}" in "\n".join(result.report.notes)
    assert not any(name in result.graph for name in ("everything", "count", unused.initializer.name))
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(result.to_proto(v1.GraphDef), name="")
        session.run(step.name)
        assert session.run("y:0", {"x:0": ["b", "c"]}).tolist() == [8, 1]
    cut = optihost.optimize(graph.as_graph_def(), inputs=["ids"], outputs=["y"])
    assert "HashTableV2" not in cut.graph.op_counts()

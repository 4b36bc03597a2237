"""Cutting a SavedModel inside its functions, and renaming inputs and outputs."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from packaging.version import Version
from support import tf_run
from support.saved_models import called, served, v1, weights

import optihost
from optihost.cli import cli

X, W = weights(2, 3), weights(3, 4)
EMBEDDING = np.tanh(X @ W)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    m = tf.Module()
    m.w, m.table = tf.Variable(W), tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), 0.0)
    twice = tf.function(lambda z: tf.square(z, name="squared"), autograph=False)

    def f(x, word):
        with tf.name_scope("encoder"):
            embedding = tf.tanh(x @ m.w * m.table.lookup(word), name="embedding")
        looped = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.abs(h, name="step")), (0, embedding))[1]
        return {"scores": twice(twice(embedding)), "total": tf.reduce_sum(looped)}

    specs = [tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([], tf.string, name="word")]
    m.f = tf.function(f, input_signature=specs, autograph=False)
    tf.saved_model.save(m, path := tmp_path_factory.mktemp("surgery") / "in", m.f)
    return path


def run(graph, feeds, outputs):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(graph.to_bytes()), name="")
        if "init_all_tables" in graph:
            session.run("init_all_tables")
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": value for name, value in feeds.items()})


def as_graph(model, **options):
    return optihost.optimize(model, freeze=True, as_graph=True, **options)


def placeholders(graph):
    return {node.name: node.output.declared_shape for node in graph.nodes("Placeholder")}


@pytest.mark.parametrize("name", ["encoder/embedding", "embedding", "embedding:0", "encoder"])
def test_an_output_is_a_tensor_or_a_layer_inside_a_function(model, name):
    graph = as_graph(model, outputs=[name]).graph
    assert "Square" not in graph.op_counts()
    np.testing.assert_allclose(run(graph, {"x": X, "word": "a"}, [name.removesuffix(":0")])[0], EMBEDDING, atol=1e-6)


def test_an_output_is_a_key(model):
    result = as_graph(model, outputs=["scores"], verify=True)
    assert result.report.outputs == ["scores"]
    assert result.verification.checked
    np.testing.assert_allclose(run(result.graph, {"x": X, "word": "a"}, ["scores"])[0], EMBEDDING**4, atol=1e-6)


@pytest.mark.parametrize(
    ("shapes", "shape"), [({}, (None, 4)), ({"x": [2, 3]}, (2, 4)), ({"embedding": [2, -1]}, (2, None))]
)
def test_a_new_input_has_the_inferred_shape_and_the_old_ones_go(model, shapes, shape):
    result = as_graph(model, inputs=["embedding"], outputs=["scores"], input_shapes=shapes, rename={"embedding": "e"})
    assert placeholders(result.graph) == {"e": shape}
    assert "Tanh" not in result.graph.op_counts()
    np.testing.assert_allclose(run(result.graph, {"e": W[:2]}, ["scores"])[0], W[:2] ** 4, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["step"]}, "inside a loop"),
        ({"outputs": ["squared"]}, "called 2 times"),
        ({"outputs": ["embeding"]}, "Did you mean.*embedding"),
        ({"inputs": ["Sum"], "outputs": ["embedding"]}, "no output depends on the input 'Sum'"),
        ({"rename": {"score": "y"}}, "not an input or an output.*scores"),
        ({"rename": {"scores": "total"}}, "would both be 'total'"),
    ],
)
def test_what_cannot_be_done_is_refused(model, options, message):
    with pytest.raises(optihost.InputError, match=message):
        as_graph(model, **options)


@pytest.mark.parametrize("options", [{}, {"target": "serving"}])
def test_renamed_keys_reach_both_loaders_in_their_new_order(model, tmp_path, options):
    result = optihost.optimize(model, rename={"x": "features", "scores": "z"}, verify=True, **options)
    result.save(tmp_path)
    assert result.verification.checked
    for loader in (served, called):
        [outputs] = loader(tmp_path, [("serving_default", {"features": X, "word": "a"})])
        assert outputs.keys() == {"total", "z"}
        np.testing.assert_allclose(outputs["z"], EMBEDDING**4, atol=1e-6)
        np.testing.assert_allclose(outputs["total"], abs(EMBEDDING).sum(), atol=1e-6)


def test_nodes_swap_names_and_others_get_out_of_the_way(tmp_path):
    graph = optihost.Graph.parse("""
        a = Placeholder(dtype=float32)
        b = Placeholder(dtype=float32)
        y = Sub(a, b)
        halves = Split(int32[]{0}, y, num_split=2)
    """)
    graph.save(tmp_path / "in.pb")
    renames = [f"--rename={pair}" for pair in ("a=b", "b=a", "halves:1=y")]
    done = CliRunner().invoke(
        cli, ["optimize", f"{tmp_path}/in.pb", "-o", f"{tmp_path}/out.pb", "--outputs=halves:1", *renames]
    )
    assert done.exit_code == 0, done.output
    np.testing.assert_array_equal(
        tf_run((tmp_path / "out.pb").read_bytes(), {"b": X, "a": X * 3}, ["y"])[0], (X - X * 3)[1:]
    )
    with pytest.raises(optihost.InputError, match="does not accept"):
        optihost.optimize(graph, rename={"a": "two words"})


def test_a_keras_model_is_cut_at_a_layer(tmp_path):
    x = keras.Input((3,), name="x")
    hidden = keras.layers.Dense(4, "relu", name="hidden")(x)
    keras.Model(x, keras.layers.Dense(2)(hidden)).export(tmp_path, verbose=False)
    graph = as_graph(tmp_path, outputs=["hidden"]).graph
    np.testing.assert_allclose(run(graph, {"x": X}, ["hidden"])[0], keras.Model(x, hidden)(X), atol=1e-6)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_name_with_two_readings_gives_the_layer_or_is_refused(tmp_path, package):
    k = pytest.importorskip(package)
    x, twice = k.Input((3,), name="x"), k.layers.Dense(3, "tanh", name="dense")
    beside = k.layers.Dense(3, name="dense_1")(twice(twice(x)))
    added = k.layers.Add(name="add")([beside, k.layers.BatchNormalization()(beside)])
    model = k.Model(x, k.layers.Dense(2, name="head")(added))
    model.export(str(tmp_path))
    for name, tensor in {"add": added, "dense_1": beside}.items():
        # Before 3.16, Keras adds a number to every scope, so the name has one reading.
        if (package, name) == ("keras", "dense_1") and Version(keras.__version__) >= Version("3.16"):
            with pytest.raises(optihost.InputError, match="any of 2 tensors") as refusal:
                as_graph(tmp_path, outputs=[name])
            name = re.search(r"[\w/]*dense_1_1/\w+", str(refusal.value))[0]
        graph = as_graph(tmp_path, outputs=[name]).graph
        np.testing.assert_allclose(run(graph, {"x": X}, [name])[0], k.Model(x, tensor)(X), atol=1e-5)


def test_a_node_that_has_a_layers_name_needs_its_port(tmp_path):
    def f(x):
        with tf.name_scope("model/add"):
            hidden = tf.tanh(x)
        return tf.add(hidden, 1, name="add") * 2

    m = tf.Module()
    m.f = tf.function(f, input_signature=[tf.TensorSpec([2, 3], name="x")], autograph=False)
    tf.saved_model.save(m, tmp_path, m.f)
    with pytest.raises(optihost.InputError, match=r"any of 2 tensors: add:0.*model/add/Tanh:0"):
        as_graph(tmp_path, outputs=["add"])
    graph = as_graph(tmp_path, outputs=["add:0"]).graph
    np.testing.assert_allclose(run(graph, {"x": X}, ["add"])[0], np.tanh(X) + 1, atol=1e-6)

"""What Keras 3.11 and earlier export: each weight is saved twice, and each layer's scope has a number added.

tf-keras also saves each weight twice, in mixed precision.
"""

import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import VARIABLE_OPS, answer, assert_alike, called, ops, saved_shapes, served, spec, weights

import optihost
from optihost.io.formats import protos
from optihost.patterns import op, rule, var, variable

X, FIRST, SECOND = weights(2, 3), weights(3, 3), weights(3, 3) + 1
CALL = ("serving_default", {"x": X})


def export(path, difference=0.0):
    """Python's loader is made to bind the copies, while the graph's own calls go on passing the originals."""
    m = tf.Module()
    values = {"dense/kernel": FIRST, "dense_1/kernel": SECOND}
    m.originals = [tf.Variable(value, name=name) for name, value in values.items()] + [tf.Variable(0.0, name="calls")]
    m.copies = [tf.Variable(each + difference) for each in m.originals]

    def serve(x):
        for scope, kernel in zip(("dense_1", "dense_1_2"), m.originals, strict=False):
            with tf.name_scope(scope):
                x = tf.tanh(x @ kernel)
        return x + m.originals[2].assign_add(1.0)

    m.serve = tf.function(serve, input_signature=[spec(None, 3)], autograph=False)
    tf.saved_model.save(m, path, m.serve)
    saved = protos.message_class("SavedModel").FromString((path / "saved_model.pb").read_bytes())
    objects = saved.meta_graphs[0].object_graph_def
    ids = {
        child.local_name: [each.node_id for each in objects.nodes[child.node_id].children]
        for child in objects.nodes[0].children
    }
    copies = dict(zip(ids["originals"], ids["copies"], strict=True))
    for function in objects.concrete_functions.values():
        function.bound_inputs[:] = [copies[each] for each in function.bound_inputs]
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export(tmp_path_factory.mktemp("older") / "model")


def test_both_copies_of_a_variable_are_resized_or_removed(model, tmp_path):
    def change(graph, model):
        _, node = graph.nodes("MatMul")
        first, second = (each.inputs[1].variable for each in graph.nodes("MatMul"))
        model.resize_variable(first, FIRST[:, :2])
        graph.update(node, inputs=[node.inputs[0], model.add_variable("new", SECOND[:2], node)])
        model.remove_variable(second)

    optihost.optimize(model, plugins=[change]).save(out := tmp_path / "out")
    expected = np.tanh(np.tanh(X @ FIRST[:, :2]) @ SECOND[:2]) + 1
    np.testing.assert_allclose(answer(out, x=X)["output_0"], expected, atol=1e-5)
    assert [shape for shape in saved_shapes(out) if shape] == [(2, 3), (3, 2), (3, 2)]


@pytest.mark.parametrize("options", [{"freeze": True}, {"target": "serving"}])
def test_a_weight_is_frozen_once_and_state_stays_for_both_loaders(model, tmp_path, options):
    result = optihost.optimize(model, **options)
    result.save(tmp_path / "out")
    assert_alike(model, tmp_path / "out", CALL, CALL)
    assert any(note.startswith("Froze 2 variables") for note in result.report.notes)
    assert VARIABLE_OPS & ops(tmp_path / "out").keys()


def test_a_new_value_reaches_both_copies(model, tmp_path):
    @rule(op.MatMul(var._, variable.w))
    def clip(w):
        w.assign(np.clip(w, -0.05, 0.05))

    result = optihost.optimize(model, plugins=[clip])
    result.save(tmp_path / "out")
    assert sorted(result.graph.variables) == ["calls", "dense/kernel", "dense_1/kernel"]
    wanted = np.tanh(np.tanh(X @ FIRST.clip(-0.05, 0.05)) @ SECOND.clip(-0.05, 0.05)) + 1
    for loader in (served, called):
        np.testing.assert_allclose(loader(tmp_path / "out", [CALL])[0]["output_0"], wanted, atol=1e-6)


def test_variables_with_other_values_are_not_copies(tmp_path):
    model = export(tmp_path / "model", difference=0.5)
    assert len(optihost.optimize(model, passes=[]).graph.variables) == 6
    optihost.optimize(model, freeze=True).save(tmp_path / "out")
    for loader in (served, called):
        before, after = (loader(path, [CALL])[0]["output_0"] for path in (model, tmp_path / "out"))
        np.testing.assert_allclose(after, before, atol=1e-6)


def test_a_layer_is_cut_by_its_own_name(model):
    graph = optihost.optimize(model, freeze=True, as_graph=True, outputs=["dense", "dense_1"]).graph
    first = np.tanh(X @ FIRST)
    np.testing.assert_allclose(
        tf_run(graph, {"x": X}, ["dense", "dense_1"]), [first, np.tanh(first @ SECOND)], atol=1e-6
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its saver restores each variable from two keys. The count of calls keeps that saver in a frozen model."""
    keras = pytest.importorskip("tf_keras")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, use_bias=False, dtype="mixed_float16")])
    model.set_weights([FIRST])
    calls, archive = tf.Variable(0.0), keras.export.ExportArchive()
    archive.track(model)
    archive.calls = calls
    archive.add_endpoint("plain", lambda x: model(x), [spec(None, 3)])
    archive.add_endpoint("count", lambda x: calls.assign_add(tf.reduce_sum(x)), [spec(None, 3)])
    archive.write_out(path := str(tmp_path_factory.mktemp("mixed")))
    return path


@pytest.mark.parametrize("signatures", [["serving_default"], ["serving_default", "count"]])
def test_a_weight_that_is_restored_twice_is_frozen(mixed, signatures, tmp_path):
    optihost.optimize(mixed, freeze=True, signatures=signatures, verify=True).save(tmp_path / "frozen")
    keys = [key for key, shape in tf.train.list_variables(str(tmp_path / "frozen/variables/variables")) if shape]
    assert not keys
    np.testing.assert_allclose(tf.saved_model.load(tmp_path / "frozen").plain(X), X @ FIRST, atol=0.02)


def test_a_weight_that_is_restored_twice_is_assigned_in_both_places(mixed, tmp_path):
    def replace_weights(graph):
        for each in graph.variables.values():
            if each.shape:
                each.assign(SECOND)

    optihost.optimize(mixed, plugins=[replace_weights]).save(tmp_path / "new")
    checkpoint = tf.train.load_checkpoint(str(tmp_path / "new/variables/variables"))
    saved = [checkpoint.get_tensor(key) for key, shape in checkpoint.get_variable_to_shape_map().items() if shape]
    np.testing.assert_equal(saved, [SECOND, SECOND])

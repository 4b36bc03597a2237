import numpy as np
import pytest
import tensorflow as tf
from manual import follow
from saved_models import VARIABLE_OPS, called, ops, served, size, spec, weights

import optihost


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("export.md")
    for folder in ("serving/1", "serving/2", "frozen"):
        assert not {*VARIABLE_OPS, "Rsqrt"} & ops(tmp_path / folder).keys()


def test_tf_keras_through_the_callback(tmp_path):
    keras = pytest.importorskip("tf_keras")
    model = keras.Sequential([keras.Input((256,), name="x"), keras.layers.Dense(256), keras.layers.Dropout(0.5)])
    model.compile("sgd", "mse")
    x, callback = weights(2, 256), optihost.ExportCallback(tmp_path / "out")
    model.fit(x, x, verbose=0, callbacks=[callback])
    assert not VARIABLE_OPS & callback.report.after.ops.keys()
    assert size(tmp_path / "out") < 1.2 * 256 * 256 * 4
    np.testing.assert_allclose(tf.saved_model.load(tmp_path / "out").serve(x), model(x), atol=1e-5)


def test_a_function_with_a_table_and_a_plugin(tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0]), 0.0)
    scale, seen = tf.Variable(3.0), []

    class Plugin:
        @optihost.hookimpl
        def optihost_optimize(self, graph):
            seen.append(graph.op_counts())

    function = tf.function(lambda x: table.lookup(x) * scale, input_signature=[spec(None, dtype=tf.string)])
    optihost.export(function, tmp_path / "out", plugins=[Plugin()])
    assert "LookupTableFindV2" in seen[0]
    assert tf.saved_model.load(tmp_path / "out").serve(["a"]).numpy().tolist() == [3]
    for run in (served, called):
        assert run(tmp_path / "out", [("serving_default", {"x": ["b", "c"]})])[0]["output_0"].tolist() == [6, 0]


class Scaler(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(3.0)

    @tf.function
    def __call__(self, x):
        return x * self.scale


def test_a_module(tmp_path):
    with pytest.raises(optihost.InputError, match="input_signature"):
        optihost.export(Scaler(), tmp_path / "out")
    optihost.export(Scaler(), tmp_path / "out", input_signature=[spec()])
    assert not VARIABLE_OPS & ops(tmp_path / "out").keys()
    assert tf.saved_model.load(tmp_path / "out")(tf.constant(2.0)) == 6
    assert served(tmp_path / "out", [("serving_default", {"x": 2.0})]) == [{"output_0": 6}]
    optihost.export(Scaler(), tmp_path / "out", input_signature=[spec()], freeze=False)
    assert tf.saved_model.load(tmp_path / "out").scale == 3


def test_what_is_no_model(tmp_path):
    with pytest.raises(optihost.InputError, match="not list"):
        optihost.export([], tmp_path / "out")

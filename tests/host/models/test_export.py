import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support.manual import follow
from support.saved_models import VARIABLE_OPS, called, ops, served, size, spec, weights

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
    assert (tmp_path / "out/saved_model.pb").stat().st_size < 256 * 256 and callback.report.after.nodes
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


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return pytest.importorskip(request.param)


def against_keras(verification):
    return {each["name"]: each["status"] for each in verification["outputs"] if "Keras" in each["where"]}


def test_a_keras_model_is_exported_for_inference(keras, tmp_path, capsys):
    image, scale = keras.Input((4, 4, 1), name="Image"), keras.Input((1,), name="a_scale")
    flat = keras.layers.Flatten()(keras.layers.RandomFlip()(image))
    model = keras.Model([image, scale], {"flat": flat, "scaled": keras.layers.Multiply()([flat, scale])})
    report = optihost.export(model, tmp_path / "out", verify=True)
    assert against_keras(report.verification) == {"flat": "passed", "scaled": "passed"}
    x = weights(32, 4, 4, 1)
    [results] = served(tmp_path / "out", [("serving_default", {"Image": x, "a_scale": weights(32, 1)})])
    np.testing.assert_array_equal(results["flat"], x.reshape(32, 16))
    assert capsys.readouterr().out == ""


def test_an_export_that_is_not_the_keras_model_fails_verification(keras, tmp_path):
    class Moody(keras.Model):
        def call(self, x):
            return x + (1.0 if tf.executing_eagerly() else 2.0)

    (model := Moody())(weights(2, 3))
    with pytest.raises(optihost.VerificationError, match="against Keras"):
        optihost.export(model, tmp_path / "out", verify=True, rename={"output_0": "y"})
    assert not (tmp_path / "out").exists()


def test_verifying_leaves_a_keras_models_state_alone(keras, tmp_path):
    layer = keras.layers.SimpleRNN(2, stateful=True, unroll=True)
    model = keras.Sequential([keras.Input((2, 3), batch_size=1), layer])
    model(weights(1, 2, 3))
    before = layer.states[0].numpy()
    report = optihost.export(model, tmp_path / "out", input_signature=[spec(1, 2, 3)], verify=True)
    assert against_keras(report.verification) == {"output_0": "passed"}
    np.testing.assert_array_equal(layer.states[0].numpy(), before)


def test_the_callback_exports_the_weights_that_fit_leaves(keras, tmp_path):
    model, x = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), weights(8, 3)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    callbacks = [optihost.ExportCallback(tmp_path / "a"), optihost.ExportCallback(tmp_path / "b"), stop]
    model.fit(x, np.full(8, 9.0), validation_data=(x, np.full(8, -9.0)), epochs=4, verbose=0, callbacks=callbacks)
    assert stop.stopped_epoch
    for name in "ab":
        np.testing.assert_allclose(tf.saved_model.load(tmp_path / name).serve(x), model(x), atol=1e-5)


def test_large_weights_stay_in_the_checkpoint_unless_the_graph_is_named(tmp_path):
    matrix = tf.Variable(weights(256, 256))
    function = tf.function(lambda x: x @ matrix, input_signature=[spec(None, 256)])
    for name, options in {"default": {}, "graph": {"weights": "graph"}}.items():
        optihost.export(function, tmp_path / name, **options)
        assert ((tmp_path / name / "saved_model.pb").stat().st_size > 256 * 256) == (name == "graph")


def test_threads_leave_printing_and_warnings_on(tmp_path):
    keras = pytest.importorskip("keras")
    models = [keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]) for _ in range(3)]
    before = sys.stdout, list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda index: optihost.export(models[index], tmp_path / str(index), verify=True), range(3)))
    assert (sys.stdout, warnings.filters) == before


def scored_training(callback, scores, start=0, scale=1):
    """Epoch n sets the only weight to n, and gives the nth score as val_loss and as val_acc. None is no validation."""
    import keras

    class Script(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.set_weights([np.float32([[(epoch + 1) * scale]])])
            if scores[epoch] is not None:
                logs.update(val_loss=scores[epoch], val_acc=scores[epoch])

    model = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse", run_eagerly=True)
    x = np.ones((1, 1))
    model.fit(x, x, epochs=len(scores), initial_epoch=start, verbose=0, callbacks=[Script(), callback])


@pytest.mark.parametrize(
    ("name", "options", "epochs"),
    [
        ("{epoch}", {}, {"1": 1, "2": 2, "3": 3, "4": 4, "5": 5}),
        ("{epoch:02}", {"save_best_only": True}, {"03": 3, "04": 4}),
        ("{best}", {"save_best_only": True, "monitor": "val_acc"}, {"{best}": 5}),
    ],
)
def test_the_callback_writes_each_epoch_or_the_best(tmp_path, name, options, epochs):
    scored_training(optihost.ExportCallback(tmp_path / name, **options), [None, np.nan, 2.0, 1.0, 3.0])
    call = [("serving_default", {"x": np.ones((1, 1), "float32")})]
    assert {each.name: served(each, call)[0]["output_0"].item() for each in tmp_path.glob("[!.]*")} == epochs


@pytest.mark.parametrize("store", ["", "file://"])
def test_the_best_export_outlasts_a_restart(tmp_path, store):
    def weight_after(scores, start=0):
        scored_training(optihost.ExportCallback(f"{store}{tmp_path}/[a]", save_best_only=True), scores, start)
        return served(tmp_path / "[a]", [("serving_default", {"x": [[1.0]]})])[0]["output_0"].item()

    assert weight_after([-np.inf, 2.0]) == 2
    assert weight_after([None, None, 3.0], start=2) == weight_after([3.0]) == 2
    shutil.rmtree(tmp_path / "[a]")
    assert weight_after([3.0]) == 1
    scored_training(optihost.ExportCallback(tmp_path / "[a]"), [None], scale=7)
    with pytest.raises(optihost.InputError, match="has changed since it was exported with a val_loss of 3"):
        weight_after([4.0])


def test_a_new_training_leaves_the_versions_of_another(tmp_path):
    (tmp_path / "1-notes").mkdir()
    scored_training(callback := optihost.ExportCallback(tmp_path / "{epoch}"), [None])
    with pytest.raises(optihost.InputError, match=r"1 is already there.*initial_epoch"):
        scored_training(callback, [None])
    scored_training(callback, [None, None], start=1)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["1", "1-notes", "2"]


def test_a_model_that_has_diverged_is_not_exported(tmp_path):
    scored_training(optihost.ExportCallback(tmp_path / "{epoch}"), [None], scale=np.nan)
    with pytest.raises(optihost.InputError, match="not finite"):
        scored_training(optihost.ExportCallback(tmp_path / "out"), [None], scale=np.nan)
    assert not list(tmp_path.iterdir())


def test_the_callback_says_what_it_cannot_monitor(tmp_path):
    with pytest.raises(optihost.InputError, match='mode="min" or "max"'):
        optihost.ExportCallback(tmp_path / "out", save_best_only=True, monitor="val_score")
    with pytest.raises(optihost.InputError, match=r"no metric 'val_mse'.*val_loss"):
        scored_training(optihost.ExportCallback(tmp_path / "out", save_best_only=True, monitor="val_mse"), [1.0])
    with pytest.raises(optihost.InputError, match="nothing was exported"):
        scored_training(optihost.ExportCallback(tmp_path / "out", save_best_only=True), [None])


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_an_archive_keeps_its_endpoints_and_is_saved_with_the_options(tmp_path, capsys, package):
    keras = pytest.importorskip(package)
    model, x = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), weights(2, 3)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("plain", lambda x: {"y": model(x)}, [spec(None, 3)])
    archive.add_endpoint("twice", lambda x: {"y": 2 * model(x)}, [spec(None, 3)])
    options = tf.saved_model.SaveOptions(save_debug_info=True)
    optihost.export(archive, tmp_path / "out", save_options=options)

    got = served(tmp_path / "out", [(name, {"x": x}) for name in ("serving_default", "twice")])
    np.testing.assert_allclose([each["y"] for each in got], [model(x), 2 * model(x)], atol=1e-5)
    assert (tmp_path / "out/debug/saved_model_debug_info.pb").exists()
    assert not capsys.readouterr().out
    with pytest.raises(optihost.InputError, match="own endpoints"):
        optihost.export(archive, tmp_path / "out", input_signature=[spec(None, 3)])

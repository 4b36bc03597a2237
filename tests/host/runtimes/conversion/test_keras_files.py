"""Keras files as IN. None runs its own code unless the user says so."""

import os
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from support import tf_run
from support.saved_models import served, weights

import optihost
from optihost import InputError
from optihost.cli import cli
from optihost.runtimes.conversion import keras_code
from optihost.runtimes.conversion.keras_inference import Inference, exported_from

keras = pytest.importorskip("keras")

X = weights(2, 3)
LAYER = """
import keras
class Twice(keras.layers.Layer):
    def call(self, x):
        return x * 2
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, *layers):
    model = keras.Sequential([keras.Input((3,), name="x"), *layers])
    with warnings.catch_warnings(action="ignore"):
        model.save(name)
    return model


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_becomes_a_saved_model_whatever_it_is_named(name):
    model = save(name, keras.layers.Dense(2, "relu"), keras.layers.Dropout(0.5))
    os.rename(name, "download")
    assert CliRunner().invoke(cli, ["optimize", "download", "-o", "out"]).exit_code == 0
    [results] = served("out", [("serving_default", {"x": X})])
    np.testing.assert_allclose(results["output_0"], model(X), atol=1e-6)


@pytest.mark.parametrize(("package", "name"), [("keras", "model.keras"), ("tf_keras", "model.h5")])
def test_a_file_is_exported_for_inference_and_verified_against_keras(package, name):
    keras, x = pytest.importorskip(package), weights(32, 4, 4, 1)
    with warnings.catch_warnings(action="ignore"):
        keras.Sequential([keras.Input((4, 4, 1), name="x"), keras.layers.RandomFlip()]).save(name)
    result = optihost.optimize(name, verify=True)
    assert [each.status for each in result.verification.outputs if "Keras" in each.where] == ["passed"]
    result.save("out")
    np.testing.assert_array_equal(served("out", [("serving_default", {"x": x})])[0]["output_0"], x)


@pytest.mark.parametrize("way", ["storage", "link", "virtual"])
def test_a_weight_in_another_file_is_refused(way):
    h5py = pytest.importorskip("h5py")
    save("model.h5", keras.layers.Dense(2))
    with h5py.File("other.h5", "w") as other, h5py.File("model.h5", "a") as file:
        other["secret"] = np.ones(2, "float32")
        name = file.visit(lambda name: name if name.endswith("bias") else None)
        del file[name]
        if way == "storage":
            file.create_dataset(name, (2,), "float32", external=[("other.h5", 0, 8)])
        elif way == "link":
            file[name] = h5py.ExternalLink("other.h5", "secret")
        else:
            layout = h5py.VirtualLayout((2,), "float32")
            layout[:] = h5py.VirtualSource(other["secret"])
            file.create_virtual_dataset(name, layout)
    with pytest.raises(InputError, match="stored in another file"):
        optihost.optimize("model.h5")


def test_weights_alone_are_refused():
    save("model.keras", keras.layers.Dense(2)).save_weights("model.weights.h5")
    with pytest.raises(InputError, match="weights but no model"):
        optihost.optimize("model.weights.h5")


def test_a_model_with_its_own_code_needs_the_flags(tmp_path):
    (tmp_path / "layers.py").write_text(LAYER)
    exec(LAYER, names := {"__name__": "__main__"})
    save("layer.keras", names["Twice"]())
    with pytest.raises(InputError, match=r"'Twice'.*--custom-objects"):
        optihost.optimize("layer.keras")
    for name in ("model.h5", "model.keras"):
        save(name, keras.layers.Lambda(lambda x: x + 1), names["Twice"]())
        with pytest.raises(InputError, match=r"lambda.*--allow-code"):
            optihost.optimize(name)
    result = optihost.optimize("model.keras", allow_code=True, custom_objects="layers.py", as_graph=True, freeze=True)
    np.testing.assert_array_equal(tf_run(result, {"x": X}, ["output_0"])[0], (X + 1) * 2)


@pytest.mark.parametrize(
    ("entry", "is_safe"),
    [
        ({"class_name": "Dense", "module": "keras.layers"}, True),
        ({"class_name": "TFOpLambda", "config": {"function": "__operators__.add"}}, True),
        ({"class_name": "TFOpLambda", "config": {"function": "compat.v1.shape"}}, True),
        ({"class_name": "StringLookup", "config": {"vocabulary": ["a"]}}, True),
        ({"class_name": "TFOpLambda", "config": {"function": "io.read_file"}}, False),
        ({"class_name": "Lambda", "config": {"function": ["code"], "function_type": "lambda"}}, False),
        ({"class_name": "Lambda", "config": {"function": "f", "function_type": "function", "module": "mine"}}, False),
        ({"class_name": "function", "config": "f", "module": "mine"}, False),
        ({"class_name": "get_file", "module": "keras.utils"}, False),
        ({"class_name": "StringLookup", "config": {"vocabulary": "words.txt"}}, False),
    ],
)
def test_what_counts_as_code(entry, is_safe):
    assert (keras_code.hazard({"class_name": "Sequential", "config": {"layers": [entry]}}, set()) is None) == is_safe


def test_a_backend_whose_archive_takes_only_layers_exports_for_inference():
    """PyTorch's way through the export and the check, with TensorFlow doing the work."""
    model, x = keras.Sequential([keras.Input((4, 4, 1), name="x"), keras.layers.RandomFlip()]), weights(32, 4, 4, 1)
    inference = Inference(keras, model)
    inference._backend = "torch"
    inference.save("out")
    np.testing.assert_array_equal(served("out", [("serving_default", {"x": x})])[0]["output_0"], x)
    np.testing.assert_array_equal(inference.answers([{"x": x}])[0][0]["output_0"], x)


def test_a_mask_hides_no_difference_from_keras():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(1.0, [0.0, 0.0, -1e9])])
    inference = Inference(keras, model)
    inference.save("out")
    model.layers[0].scale = 2.0
    with exported_from(inference.answers, "out"), pytest.raises(optihost.VerificationError, match="against Keras"):
        optihost.optimize("out", verify=True)


def test_a_model_that_keras_does_not_run_is_not_verified():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(2.0)])
    inference = Inference(keras, model)
    inference.save("out")
    model.layers[0].scale = [1.0, 2.0]
    with exported_from(inference.answers, "out"), pytest.raises(optihost.VerificationError, match="not be compared"):
        optihost.optimize("out", verify=True)

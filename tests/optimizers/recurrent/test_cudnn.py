"""Layers that Keras exported as cuDNN's op give, on a CPU, what Keras's own loop gives."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import ops, served

import optihost

X = np.random.default_rng(0).normal(size=(3, 6, 4)).astype("float32")


def exported_on_a_gpu(path, library, *, shape=(None, None, 4), is_masked=False):
    layers = keras.layers
    x = keras.Input(batch_shape=shape, name="x")
    mask = keras.ops.any(x != 0, -1) if is_masked else None
    both = layers.Bidirectional(layers.LSTM(5, return_sequences=True))(x, mask=mask)
    _, h, c = layers.LSTM(3, return_state=True)(x, mask=mask)
    model = keras.Model(x, layers.Concatenate()([layers.GRU(3)(both, mask=mask, initial_state=[h]), c]))
    model.set_weights([np.random.default_rng(each.size).normal(0, 0.5, each.shape) for each in model.get_weights()])
    built = {"is_cuda_build": library == "cuda", "is_rocm_build": library == "rocm"}
    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True),
        mock.patch.object(tf.sysconfig, "get_build_info", lambda: built),
    ):
        model.export(path, verbose=False)
    assert b"CudnnRNNV3" in (path / "saved_model.pb").read_bytes()
    return model


@pytest.mark.parametrize(("library", "is_masked"), [("cuda", False), ("rocm", True)])
def test_they_are_served_with_the_gates_in_the_order_of_their_library(tmp_path, library, is_masked):
    model = exported_on_a_gpu(tmp_path / "in", library, is_masked=is_masked)
    optihost.optimize(tmp_path / "in", target="serving").save(tmp_path / "out")
    assert "BlockLSTMV2" in ops(tmp_path / "out")
    x = X * (np.arange(6) < np.array([[6], [1], [4]]))[..., None]
    [answer] = served(tmp_path / "out", [("serving_default", {"x": x})])[0].values()
    np.testing.assert_allclose(answer, model(x), atol=1e-5)
    assert "CudnnRNNV3" in optihost.optimize(tmp_path / "in", target="serving", device_type="GPU").graph.op_counts()


@pytest.mark.parametrize(("build", "library"), [("cuda", "cudnn"), ("rocm", "miopen")])
def test_folded_weights_need_their_library_named(tmp_path, build, library):
    model = exported_on_a_gpu(tmp_path, build)
    folded = optihost.optimize(tmp_path, freeze=True, as_graph=True, disable=["replace_cudnn"]).graph
    options = {"outputs": ["output_0"], "target": "tensorflow"}
    result = optihost.optimize(folded, **options)
    assert result.graph.op_counts()["CudnnRNNV3"] == 4
    assert any("replace_cudnn.library" in warning for warning in result.report.warnings)
    result = optihost.optimize(folded, settings={"replace_cudnn": {"library": library}}, **options)
    np.testing.assert_allclose(tf_run(result, {"x": X}, ["output_0"])[0], model(X), atol=1e-5)


def test_the_outputs_past_a_length_are_zeros():
    text = """
        x = Placeholder(dtype=float32, shape=<3, 2, 1>)
        h = Const(float32[1, 2, 1]{0.0})
        layer = CudnnRNNV3(x, h, h, float32[12]{1.0}, int32[2]{3, 1}, rnn_mode="gru")
        y = Identity(layer)
    """
    settings = {"replace_cudnn": {"library": "cudnn"}}
    result = optihost.optimize(optihost.Graph.parse(text), outputs=["y"], target="tensorflow", settings=settings)
    [y] = tf_run(result, {"x": np.ones((3, 2, 1), "float32")}, ["y"])
    assert (y[..., 0] != 0).tolist() == [[True, True], [True, False], [True, False]]


@pytest.mark.parametrize("is_masked", [False, True])
def test_they_are_single_ops_in_onnx(tmp_path, is_masked):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = exported_on_a_gpu(tmp_path / "in", "cuda", is_masked=is_masked)
    content = optihost.optimize(tmp_path / "in", target="onnx", convert=True, verify=False).to_bytes()
    assert {"LSTM", "GRU", "Loop"} & {node.op_type for node in onnx.load_from_string(content).graph.node} == {
        "LSTM",
        "GRU",
    }
    x = (X * (np.arange(6) < np.array([[6], [1], [4]]))[..., None]).astype("float32")
    np.testing.assert_allclose(onnxruntime.InferenceSession(content).run(None, {"x": x})[0], model(x), atol=1e-5)

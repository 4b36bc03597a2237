"""Where XLA and a plain kernel differ on finite inputs, the result has XLA's answer, or there is none."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from packaging.version import Version
from support.saved_models import spec, weights

import optihost


def compiled(folder, function, *arrays):
    module = tf.Module()
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in arrays]
    module.serve = tf.function(function, specs, autograph=False, jit_compile=True)
    tf.saved_model.save(module, str(folder / "model"), signatures=module.serve)
    return folder / "model"


def served(source, *arrays):
    result = optihost.optimize(source, target="serving")
    result.save(source.with_name("result"))
    return result, tf.saved_model.load(str(source.with_name("result"))).serve(*arrays)


DIFFERING = {
    "Pow": (lambda x: 3**x, np.int32([64, 70])),
    "OneHot": (lambda x: tf.one_hot(x, 300), np.uint8([3])),
    "LowerBound": (lambda x: tf.searchsorted(x, [1.0, 2]), np.float32([1, 3, 3, 0, 3, 1, 0, 0])),
    "AdjustHue": (lambda x: tf.image.adjust_hue(x, 0.3), np.float32([[[-1, -2, -0.5]]])),
    "Range": (lambda x: tf.range(0, x, 0.1), np.float32(0.3)),
    "ResizeNearestNeighbor": (lambda x: tf.image.resize(x, [2, 2], "nearest"), np.int32([[[[2**24 + 1]]]])),
    "FakeQuantWithMinMaxVars": (lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1.0, 1.0), np.float32([2])),
    "RightShift": (lambda x: tf.bitwise.right_shift(np.uint32(2**31), x), np.uint32([32])),
    "TensorListSetItem": (
        lambda x: tf.TensorArray(tf.float32, 1, dynamic_size=True).write(0, x).write(1, -x).stack(),
        np.float32([1]),
    ),
}


@pytest.mark.parametrize("op", DIFFERING)
def test_an_op_that_differs_keeps_its_mark_and_is_not_converted(op, tmp_path):
    function, x = DIFFERING[op]
    source = compiled(tmp_path, function, x)
    expected = tf.saved_model.load(str(source)).serve(x)
    if Version(tf.__version__) >= Version("2.22"):  # an older XLA agrees with the plain kernel on some of these
        assert not np.array_equal(function(tf.constant(x)), expected)
    np.testing.assert_array_equal(served(source, x)[1], expected)
    for target in ("onnx", "tflite", "tfjs", "opencv"):
        with pytest.raises(optihost.InputError, match=f"the {op} .* is marked for XLA"):
            optihost.optimize(source, target=target)


def test_an_op_that_no_output_needs_is_no_reason_to_refuse():
    text = "x: float32<2, 2>; y = PartitionedCall(x, f=&f, _XlaMustCompile=true); "
    text += "def f(a: float32):; unused = Svd(a); r = Neg(a); return r"
    assert "Neg" in optihost.optimize(optihost.Graph.parse(text), outputs=["y"], target="onnx").graph.op_counts()


@pytest.mark.parametrize("half", [tf.float16, tf.bfloat16])
def test_half_types_are_still_summed_in_float32(half, tmp_path):
    def totals(x):
        x = tf.cast(x, half)
        window = tf.nn.depthwise_conv2d(tf.reshape(x, [1, 64, 64, 2]), tf.ones([64, 64, 2, 1], half), [1] * 4, "VALID")
        sums = tf.reduce_sum(x, 0), tf.reduce_mean(x, 0), tf.cumsum(x)[-1], window[0, 0, 0]
        return tf.cast(tf.stack(sums), tf.float32)

    x = np.ones((4096, 2), np.float32)
    result, answer = served(compiled(tmp_path, totals, x), x)
    assert not result.graph.call_graph.compiled
    assert answer.numpy().tolist() == [[4096] * 2, [1] * 2, [4096] * 2, [4096] * 2]


@pytest.mark.parametrize("target", ["serving", "onnx"])
def test_a_top_k_stays_sorted_and_a_large_segment_id_is_skipped(target, tmp_path):
    def body(x, ids):
        return tf.concat([tf.math.top_k(x, 5, sorted=False)[0], tf.math.unsorted_segment_sum(x, ids, 3)], 0)

    x, ids = weights(40), np.arange(40, dtype=np.int32) % 7 - 2
    source = compiled(tmp_path, body, x, ids)
    if target == "serving":
        result, answer = served(source, x, ids)
        assert not result.graph.call_graph.compiled
    else:
        content = optihost.optimize(source, target=target, convert=True).to_bytes()
        [answer] = pytest.importorskip("onnxruntime").InferenceSession(content).run(None, {"x": x, "ids": ids})
    np.testing.assert_allclose(answer, tf.saved_model.load(str(source)).serve(x, ids), atol=1e-5)


def test_a_compiled_keras_model_loses_its_mark(tmp_path):
    layers, ids = keras.layers, keras.Input((8,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(ids)
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    x = layers.GRU(4, return_sequences=True)(layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x))
    x = layers.BatchNormalization()(layers.Conv2D(4, 2, activation="gelu")(layers.Reshape((4, 4, 2))(x)))
    x = layers.Conv2DTranspose(2, 2)(layers.MaxPooling2D()(layers.UpSampling2D(interpolation="bilinear")(x)))
    model = keras.Model(ids, layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(layers.Dropout(0.5)(x))))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", tf.function(lambda x: model(x), [spec(None, 8, dtype=tf.int32)], jit_compile=True))
    archive.write_out(str(tmp_path / "model"))
    x = np.int32([[1, 2, 3, 4, 5, 6, 0, 0]])
    result, answer = served(tmp_path / "model", x)
    assert not result.graph.call_graph.compiled, result.report.notes
    np.testing.assert_allclose(answer, model(x), atol=1e-5)

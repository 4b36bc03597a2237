"""An ONNX file has the forms that ONNX Runtime is fast on, and what was asked of it. Converting also verifies it."""

import collections
import os

import keras
import numpy as np
import pytest
from support import tf_run
from support.recurrent_models import DEPTH, UNITS, keras_model, v1_model

import optihost
from optihost import Graph, InputError

pytest.importorskip("tf2onnx")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(0, 0.5, shape).astype("float32")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(model, **options):
    result = optihost.optimize(model, target="onnx", convert=True, **options)
    result.save("out.onnx")
    assert options.get("verify") is False or result.verification.checked
    onnx.checker.check_model("out.onnx")
    return ops("out.onnx")


def ops(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def ops_as_run():
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = "run.onnx"
    onnxruntime.InferenceSession("out.onnx", settings)
    return ops("run.onnx")


def run(**values):
    return onnxruntime.InferenceSession("out.onnx").run(None, values)


def exported(folder, inputs, output):
    model = keras.Model(inputs, output)
    model.set_weights([normal(*each.shape) for each in model.get_weights()])
    model.export(path := folder.mktemp("model"), verbose=False)
    return model, path


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    x, layers = keras.Input((None, 16), name="x"), keras.layers
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    y = keras.ops.gelu(layers.Dense(16)(layers.Dense(32, "gelu")(y)), approximate=True)
    return exported(tmp_path_factory, x, y + x)


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    x, layers = keras.Input((24, 20, 3), name="x"), keras.layers
    y = layers.Conv2D(32, 3, activation="relu", padding="same")(x)
    z = layers.Conv2D(32, 3, padding="same")(layers.DepthwiseConv2D(3, padding="same", activation="relu6")(y))
    gate = layers.Conv2D(32, 1, activation="sigmoid")(layers.Reshape((1, 1, 32))(layers.GlobalAveragePooling2D()(z)))
    return exported(tmp_path_factory, x, layers.Conv2D(64, 3, activation="relu")(y + z * gate))


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({}, {"LayerNormalization", "Softmax"}),
        ({"opset": 23}, {"LayerNormalization", "Gelu", "Attention"}),
        ({"onnxruntime_ops": True}, {"MultiHeadAttention"}),
        ({"opset": 13}, {"Softmax"}),
    ],
)
def test_a_transformer_gets_the_runtimes_kernels(transformer, options, written):
    model, path = transformer
    found, file = convert(path, **options), onnx.load("out.onnx")
    assert written <= found.keys() and not {"Einsum", "Gemm", "Shape"} & found.keys()
    assert {each.domain: each.version for each in file.opset_import}[""] == options.get("opset", 18)
    assert {node.domain for node in file.graph.node} == {"", "com.microsoft" * ("onnxruntime_ops" in options)}
    assert not {"Erf", "Tanh"} & ops_as_run().keys()
    np.testing.assert_allclose(run(x=(x := normal(3, 7, 16)))[0], model(x), atol=1e-4)


def test_a_layer_norm_keeps_its_digits_far_from_zero(tmp_path_factory):
    x = keras.Input((None, 64), name="x")
    model, path = exported(tmp_path_factory, x, keras.layers.LayerNormalization()(x + keras.ops.abs(x)))
    assert "LayerNormalization" in convert(path)
    np.testing.assert_allclose(run(x=(x := normal(2, 3, 64) + 200))[0], model(x), atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"opset": 23}, {"onnxruntime_ops": True}])
def test_attention_keeps_its_mask(options):
    graph = Graph.parse("""
        x = Placeholder(dtype=float32, shape=<?, 2, ?, 4>)
        mask = Placeholder(dtype=float32, shape=<?, 1, 1, ?>)
        key = Tanh(x)
        product = BatchMatMulV2(x, key, adj_y=true)
        scaled = Mul(product, 0.3)
        masked = Sub(scaled, mask)
        weights = Softmax(masked)
        y = BatchMatMulV2(weights, x)
    """)
    assert ("Softmax" in convert(graph.to_bytes(), outputs=["y"], verify=False, **options)) == (not options)
    values = {"x": normal(3, 2, 5, 4), "mask": (normal(3, 1, 1, 5) > 0) * np.float32(1e9)}
    values["mask"][0] = 1e9
    np.testing.assert_allclose(run(**values)[0], tf_run(graph, values, ["y"])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("package", "name", "options", "op"),
    [
        ("keras", "gru", {}, "GRU"),
        ("keras", "gru", {"masked": True, "started": True}, "GRU"),
        ("keras", "old gru", {"masked": True}, "GRU"),
        ("keras", "lstm", {"masked": True, "started": True}, "LSTM"),
        ("keras", "two lstms", {"masked": True}, "LSTM"),
        ("keras", "last lstm", {"masked": True}, "LSTM"),
        ("keras", "stacked cells", {}, "LSTM"),
        ("tf_keras", "lstm", {"masked": True}, "LSTM"),
        ("tf_keras", "last gru", {"masked": True}, "GRU"),
        ("v1", "peepholes", {}, "LSTM"),
        ("v1", "stacked grus", {}, "GRU"),
        ("keras", "relu gru", {}, "Loop"),
    ],
)
def test_a_recurrent_layer_is_one_op(package, name, options, op):
    model = v1_model(name) if package == "v1" else keras_model(package, name, **options)
    assert {"GRU", "LSTM", "Loop"} & convert(model.frozen, outputs=model.outputs).keys() == {op}
    values = {"x": normal(4, 6, DEPTH)} | ({"start": normal(4, UNITS)} if "started" in options else {})
    values["x"][0, :, 0], values["x"][1, :, 0] = -1, 1  # a row that takes no step, and one that takes all
    for got, want in zip(run(**values), tf_run(model.frozen, values, model.outputs), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    if op != "Loop":  # the runtime's kernel would end the process
        assert all(len(each) == 0 for each in run(**{key: each[:0] for key, each in values.items()}))


def test_the_ends_can_have_their_channels_first(convolutions):
    model, path = convolutions
    found = convert(path, channels_first="x,output_0")
    assert found["GlobalAveragePool"] == 1 and "Transpose" not in found
    x = normal(2, 24, 20, 3)
    np.testing.assert_allclose(np.moveaxis(run(x=np.moveaxis(x, -1, 1))[0], 1, -1), model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels_first": "z"}, "names 'z', but the inputs and outputs are"),
        ({"channels_first": "x"}, "three or more axes"),
        ({"opset": 5}, "--opset takes 11 to"),
        ({"tensorflow_ops": True}, "is for a .tflite file"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        convert(Graph.parse("x = Placeholder(dtype=float32, shape=<?, 3>)\ny = Tanh(x)").to_bytes(), **options)


@pytest.mark.parametrize(
    ("name", "share"), [("int8_weights", 0.3), ("float16_weights", 0.55), ("quantize_weights", 0.3)]
)
def test_narrow_weights_stay_narrow(tmp_path_factory, name, share):
    x, layers = keras.Input((6, 6, 64), name="x"), keras.layers
    y = layers.Reshape((16, 64))(layers.Conv2D(64, 3)(x) / 20)
    model, path = exported(tmp_path_factory, x, layers.GRU(96)(layers.MultiHeadAttention(4, 32)(y, y) / 100))
    assert {"GRU", "Conv"} <= convert(path, enable=name).keys()
    assert os.path.getsize("out.onnx") < share * 4 * model.count_params() + 12_000


def eight_bits(path, samples):
    """The file with every layer in 8 bits, which the search would keep only if it is faster here."""
    from optihost.runtimes.conversion.onnx_forms import eight_bits
    from optihost.runtimes.conversion.requests import SavedRequest
    from optihost.runtimes.quantizers import Sample

    request = SavedRequest("", [], "", [], [])
    [quantizer] = eight_bits.quantizers(request, path, [Sample(None, {"x": each}) for each in samples])
    quantizer.write(quantizer.layers, "out.onnx")
    return quantizer


def error(got, want):
    return np.abs(got - want).max() / np.abs(want).max()


def test_convolutions_run_in_8_bits_from_end_to_end(convolutions, tmp_path):
    model, path = convolutions
    convert(path, channels_first="x", verify=False)
    quantizer = eight_bits((tmp_path / "out.onnx").rename("float.onnx"), normal(8, 2, 24, 20, 3))
    found = ops_as_run()
    assert (found["QLinearConv"], found["QuantizeLinear"], found["DequantizeLinear"]) == (5, 1, 1)
    weights = [
        onnx.numpy_helper.to_array(each) for each in onnx.load("out.onnx").graph.initializer if len(each.dims) == 4
    ]
    assert {(each.dtype.name, np.abs(each).max()) for each in weights} == {("int8", 64)}, "two products fit 16 bits"
    x = normal(1, 24, 20, 3)
    assert error(run(x=np.moveaxis(x, -1, 1))[0], model(x)) < 0.3
    quantizer.write(list(quantizer.layers)[1:], "out.onnx")
    assert ops_as_run()["QLinearConv"] == 4


def test_products_take_their_ranges_from_each_request(transformer, tmp_path):
    model, path = transformer
    convert(path, opset=23, verify=False)
    eight_bits((tmp_path / "out.onnx").rename("float.onnx"), [])
    assert ops("out.onnx")["MatMulInteger"] == 6
    assert error(run(x=(x := normal(2, 9, 16)))[0], model(x)) < 0.1


def test_a_quantization_aware_model_keeps_its_ranges(tmp_path):
    graph = Graph.parse(
        """
        x = Placeholder(dtype=float32, shape=<?, 8, 8, 4>)
        given = FakeQuantWithMinMaxArgs(x, min=-0.5, max=0.5)
        convolved = Conv2D(given, w, strides=[1, 1, 1, 1], padding="SAME")
        active = Relu(convolved)
        rounded = FakeQuantWithMinMaxArgs(active, min=0.0, max=1.5)
        y = Conv2D(rounded, w, strides=[1, 1, 1, 1], padding="SAME")
        """,
        w=normal(3, 3, 4, 4),
    )
    convert(graph.to_bytes(), outputs=["y"], verify=False)
    quantizer = eight_bits((tmp_path / "out.onnx").rename("float.onnx"), [])
    assert len(quantizer.layers) == 1 and list(quantizer.unsuited.values()) == ["the model has no ranges for it"]
    assert ops_as_run()["QLinearConv"] == 1
    x = normal(2, 8, 8, 4)
    assert error(run(x=x)[0], tf_run(graph, {"x": x}, ["y"])[0]) < 0.03


def test_a_bias_makes_up_for_the_rounding_of_its_weights(tmp_path):
    weights = np.full((1, 1, 64, 4), 0.007, "float32")  # under half a step, so each is rounded to 0
    weights[0, 0, 0] = 1
    text = 'x = Placeholder(dtype=float32, shape=<?, 4, 4, 64>)\ny = Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME")'
    convert(Graph.parse(text, w=weights).to_bytes(), outputs=["y"], verify=False)
    samples = RANDOM.uniform(0.5, 1, (8, 2, 4, 4, 64)).astype("float32")
    eight_bits((tmp_path / "out.onnx").rename("float.onnx"), samples)
    assert error(run(x=samples[0])[0], samples[0] @ weights[0, 0]) < 0.05

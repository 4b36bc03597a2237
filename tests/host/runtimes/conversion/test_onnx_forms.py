"""An ONNX file has the forms that ONNX Runtime is fast on, and what was asked of it. Converting also verifies it."""

import collections
import contextlib
import os
import re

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


def assert_same(graph, values, outputs=("y",)):
    for got, want in zip(run(**values), tf_run(graph, values, list(outputs)), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=1e-5)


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
    assert written <= found.keys() and not {"Einsum", "Gemm"} & found.keys()
    assert found["Shape"] == 3 * found["Attention"], "only to keep an empty input from that op"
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
    for hidden in (1e9, np.finfo("float32").max, np.inf):
        values["mask"][0] = hidden
        assert_same(graph, values)
    assert_same(graph, {key: each[:0] for key, each in values.items()})
    assert_same(graph, {"x": normal(3, 2, 0, 4), "mask": normal(3, 1, 1, 0)})


def test_attention_may_have_a_negative_scale():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32, shape=<?, 2, ?, 4>)
        product = BatchMatMulV2(x, x, adj_y=true)
        scaled = Mul(product, -2.0)
        weights = Softmax(scaled)
        y = BatchMatMulV2(weights, x)
    """)
    assert "Softmax" in convert(graph.to_bytes(), outputs=["y"], opset=23)


@pytest.mark.parametrize(
    "text",
    [
        "sizes = Pack(length, -1, 4)\ny = Reshape(x, sizes)",
        "sizes = Pack(length, batch, 8)\ny = Reshape(x, sizes)",
        "sizes = Pack(batch, -1)\ny = Reshape(x, sizes)",
        "wider = ExpandDims(x, 1)\ny = Transpose(wider, [1, 0, 2, 3])",
        """flat = Reshape(x, [-1, 8])
        flat_shape = Shape(flat)
        count = GatherV2(flat_shape, 0, 0)
        sizes = Pack(count, 2, 4)
        y = Reshape(flat, sizes)""",
    ],
)
def test_a_size_of_zero_is_an_empty_axis(text):
    start = """x = Placeholder(dtype=float32, shape=<?, ?, 8>)
    shape = Shape(x)
    batch = GatherV2(shape, 0, 0)
    length = GatherV2(shape, 1, 0)
    """
    graph = Graph.parse(start + text)
    convert(graph.to_bytes(), outputs=["y"], disable="simplify_shapes", verify=False)
    for shape in ((2, 3, 8), (0, 3, 8), (2, 0, 8)):
        assert_same(graph, {"x": normal(*shape)})


@pytest.mark.parametrize("opset", [11, 13])
def test_before_opset_14_an_empty_request_gets_its_shape_or_an_error(opset):
    graph = Graph.parse(
        "x = Placeholder(dtype=float32, shape=<?, ?, 4>)\ns = Placeholder(dtype=int32, shape=<3>)\ny = Reshape(x, s)"
    )
    convert(graph.to_bytes(), outputs=["y"], opset=opset, verify=False)
    for shape, sizes in [
        ((2, 3, 4), (4, -1, 2)),
        ((0, 3, 4), (0, 6, 2)),
        ((0, 3, 4), (3, 0, 4)),
        ((0, 0, 4), (0, 0, 2)),
    ]:
        assert_same(graph, {"x": normal(*shape), "s": np.int32(sizes)})
    with pytest.raises(Exception, match="Reshape"):
        run(x=normal(0, 0, 4), s=np.int32([0, 1, 0]))


def test_the_newest_opset_that_is_offered_converts():
    graph = Graph.parse("x = Placeholder(dtype=float32, shape=<?, 3>)\ny = Tanh(x)").to_bytes()
    with pytest.raises(InputError) as refusal:
        convert(graph, opset=999)
    assert convert(graph, opset=int(re.search(r"11 to (\d+)", str(refusal.value))[1]))["Tanh"] == 1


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
        ("keras", "relu lstm", {}, "LSTM"),
        ("keras", "relu gru", {}, "Loop"),
    ],
)
def test_a_recurrent_layer_is_one_op(package, name, options, op):
    model = v1_model(name) if package == "v1" else keras_model(package, name, **options)
    assert {"GRU", "LSTM", "Loop"} & convert(model.frozen, outputs=model.outputs).keys() == {op}
    values = {"x": normal(4, 6, DEPTH)} | ({"start": normal(4, UNITS)} if "started" in options else {})
    values["x"][0, :, 0], values["x"][1, :, 0] = -1, 1  # a row that takes no step, and one that takes all
    assert_same(model.frozen, values, model.outputs)
    if op != "Loop":  # the runtime's kernels would make a number of a NaN, and end the process on an empty input
        values["x"][:2, 2, 1] = np.nan
        assert_same(model.frozen, values, model.outputs)
        assert all(len(each) == 0 for each in run(**{key: each[:0] for key, each in values.items()}))
        with contextlib.suppress(Exception):  # as TensorFlow may
            run(**values | {"x": values["x"][:, :0]})


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_mask_may_be_an_input(tmp_path_factory):
    x, mask = keras.Input((None, 3), name="x"), keras.Input((None,), dtype="bool", name="mask")
    model, path = exported(tmp_path_factory, [x, mask], keras.layers.GRU(4, return_sequences=True)(x, mask=mask))
    assert "GRU" in convert(path)
    x, mask = normal(3, 6, 3), normal(3, 6) > 0
    np.testing.assert_allclose(run(x=x, mask=mask)[0], model([x, mask]), atol=1e-5)
    with pytest.raises(Exception, match="invalid index"):
        run(x=x, mask=mask[:, :4])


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
        ({"opset": 999}, r"--opset takes 11 to \d+ with this ONNX Runtime, not 999.$"),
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


@pytest.mark.parametrize("name", ["int8_weights", "quantize_weights"])
def test_a_constant_that_was_left_alone_is_not_narrowed(name):
    text = "x = Placeholder(dtype=float32, shape=<16, 16>)\nz = MatMul(x, w)\ny = AddV2(x, bias)"
    graph = Graph.parse(text, w=normal(16, 64), bias=np.where(np.tri(16), normal(16, 16), np.float32(-1e9)))
    assert convert(graph.to_bytes(), outputs=["y", "z"], enable=name, verify=False)["Cast"] == 1
    np.testing.assert_array_equal(run(x=(x := normal(16, 16)))[0], tf_run(graph, {"x": x}, ["y"])[0])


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
    [y] = run(x=(x := normal(2, 9, 16)))
    assert error(y, model(x)) < 0.1
    for neighbour in (1000, np.nan):
        np.testing.assert_allclose(run(x=x * np.float32([[[1]], [[neighbour]]]))[0][0], y[0], atol=1e-5)


@pytest.mark.parametrize("options", [{"opset": 13}, {"enable": "int8_weights"}, {"enable": "quantize_weights"}])
def test_each_row_of_a_table_has_its_own_scale_however_it_is_stored(tmp_path, options):
    table = normal(32, 64)
    table[0] /= 1 if "quantize_weights" in options.values() else 1000
    text = (
        "x = Placeholder(dtype=int32, shape=<?>)\nrows = GatherV2(table, x, 0)\nbent = Tanh(rows)\ny = MatMul(bent, w)"
    )
    graph = Graph.parse(text, table=table, w=normal(64, 64))
    convert(graph.to_bytes(), outputs=["y"], verify=False, **options)
    quantizer = eight_bits((tmp_path / "out.onnx").rename("float.onnx"), [])
    x = np.int32([0, 1])
    assert len(quantizer.layers) == 2 and error(run(x=x)[0][0], tf_run(graph, {"x": x}, ["y"])[0][0]) < 0.05
    quantizer.write(list(quantizer.layers)[:1], "out.onnx")
    assert (os.path.getsize("out.onnx") < 64 * 64 * 4) == ("enable" in options), "a layer in float stays narrow"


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

"""The converter targets, through the whole default pipeline and the real converters."""

import collections
import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, tf_run
from support.manual import follow
from support.rewrite_cases import feeds_for, is_left_alone, optimized

import optihost

SHAPES = {"cnn": (2, 12, 12, 3), "transformer": (2, 5, 8), "lstm": (2, 5, 4), "two_way": (2, 5, 4)}


def cnn(layers, x):
    x = layers.ReLU(6.0)(
        layers.BatchNormalization()(layers.Conv2D(4, 3, strides=2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x)))
    )
    y = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
    x = layers.Conv2D(6, 1, activation="swish")(layers.Add()([x, y]))
    return layers.Dense(3, activation="softmax")(layers.GlobalAveragePooling2D()(x))


def transformer(layers, x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(16, activation="gelu")(x)))


def lstm(layers, x):
    return layers.Dense(3)(layers.LSTM(8)(layers.LSTM(6, return_sequences=True)(x)))


def two_way(layers, x):
    """Its two loops have equal bodies and equal lists."""
    return layers.GRU(5)(layers.Bidirectional(layers.LSTM(6, return_sequences=True))(x))


@functools.cache
def keras_model(name):
    import keras

    x = keras.Input(SHAPES[name][1:])
    model, random = keras.Model(x, globals()[name](keras.layers, x)), np.random.default_rng(0)
    model.set_weights([random.uniform(0.5 if "variance" in w.name else -1, 1, w.shape) for w in model.weights])
    return model


@functools.cache
def frozen(name, batch=None):
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = keras_model(name)
    function = tf.function(lambda x: model(x), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec((batch, *SHAPES[name][1:]), name="x"))
    return (
        convert_variables_to_constants_v2(concrete, lower_control_flow=False).graph.as_graph_def().SerializeToString()
    )


def for_target(name, target, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optihost.OptihostWarning)
        options = {"inputs": ["x"], "outputs": ["Identity"], "input_shapes": {"x": SHAPES[name]}} | options
        result = optihost.optimize(frozen(name), target=target, **options)
    assert not [note for note in result.report.notes if "fixed point" in note]
    return result.to_bytes()


def sample(name):
    x = np.random.default_rng(1).normal(size=SHAPES[name]).astype(np.float32)
    return x, tf_run(frozen(name), {"x": x}, ["Identity"])


def run_onnx(data, x):
    import tensorflow as tf

    convert, runtime = pytest.importorskip("tf2onnx.convert"), pytest.importorskip("onnxruntime")
    model, _ = convert.from_graph_def(
        tf.compat.v1.GraphDef.FromString(data), input_names=["x:0"], output_names=["Identity:0"]
    )
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"x:0": x})


def run_tflite(data, x):
    """The outputs, and how many of each builtin op the converted model has."""
    import tensorflow as tf
    from tensorflow.lite.python import schema_py_generated as schema

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pb")
        path.write_bytes(data)
        content = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(str(path), ["x"], ["Identity"]).convert()
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    ops = [model.operatorCodes[op.opcodeIndex] for subgraph in model.subgraphs for op in subgraph.operators or ()]
    counts = collections.Counter(names[op.builtinCode] for op in ops)
    return [interpreter.get_tensor(interpreter.get_output_details()[0]["index"])], counts


@pytest.mark.parametrize("name", SHAPES)
def test_onnx_gives_the_same_numbers(name):
    x, expected = sample(name)
    assert_same(expected, run_onnx(for_target(name, "onnx"), x), 1e-4)


def test_a_loop_that_asks_to_be_lowered_converts_to_onnx():
    graph = optihost.Graph.load(frozen("lstm"))
    for loop in graph.nodes("While", "StatelessWhile"):
        graph.update(loop, attrs={"_lower_using_switch_merge": True})
    result = optihost.optimize(graph.to_bytes(), inputs=["x"], outputs=["Identity"], target="onnx")
    x, expected = sample("lstm")
    assert_same(expected, run_onnx(result.to_bytes(), x), 1e-4)


@pytest.mark.parametrize("name", SHAPES)
def test_tflite_gives_the_same_numbers_with_no_more_ops(name):
    x, expected = sample(name)
    actual, ours = run_tflite(for_target(name, "tflite"), x)
    assert_same(expected, actual, 1e-4)
    _, theirs = run_tflite(frozen(name, batch=SHAPES[name][0]), x)
    assert ours.total() <= theirs.total()
    assert ours["GELU"] == (name == "transformer")


@pytest.mark.parametrize(
    ("name", "first"), [("transformer", "onnx"), ("transformer", "portable"), ("cnn", "tensorflow")]
)
def test_a_model_that_was_optimized_for_another_target_converts(name, first):
    x, expected = sample(name)
    again = optihost.optimize(for_target(name, first), inputs=["x"], outputs=["Identity"], target="tflite")
    assert_same(expected, run_tflite(again.to_bytes(), x)[0], 1e-4)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("y = Erfc(x)", "Sub(1.0, Erf(x))"),
        ("y = Inv(x)", "Reciprocal(x)"),
        ("y = Snapshot(x)", "x"),
    ],
)
def test_onnx_forms(case, expected):
    case = f"x: float32<8>; {case}"
    assert optimized(case, "lower_for_onnx", tolerance=1e-5, may_grow=True) == expected
    assert is_left_alone(case, "lower_for_tflite")


@pytest.mark.parametrize("op", ["Expm1", "Log1p"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 4e-15)])
def test_expm1_and_log1p_keep_their_digits_near_zero(op, dtype, tolerance):
    x = np.concatenate([np.geomspace(1e-30, 50, 200), -np.geomspace(1e-30, 0.99, 200), [0.1249, -0.1249]]).astype(dtype)
    result = optihost.optimize(optihost.Graph.parse(f"x: {dtype}<?>; y = {op}(x)"), outputs="y", target="onnx")
    assert op not in result.graph.op_counts()
    np.testing.assert_allclose(tf_run(result, {"x": x}, ["y"])[0], getattr(np, op.lower())(x), rtol=tolerance)


GELU = "Mul(Mul(x, 0.5), Erfc(Mul(Neg(x), 0.7071067690849304)))"


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("s = RealDiv(x, 1.4142135); e = Erf(s); g = AddV2(1.0, e); h = Mul(g, 0.5); y = Mul(x, h)", GELU),
        ("s = Mul(x, -0.70710677); e = Erf(s); g = Sub(1.0, e); h = Mul(g, x); y = Mul(h, 0.5)", GELU),
        ("s = Mul(x, -0.70710677); g = Erfc(s); h = Mul(0.5, x); y = Mul(h, g)", GELU),
        ("y = AddN(x, x, x)", "AddV2(AddV2(x, x), x)"),
    ],
)
def test_tflite_forms(case, expected):
    assert optimized(f"x: float32<8>; {case}", "lower_for_tflite", tolerance=1e-5, may_grow=True) == expected


@pytest.mark.parametrize(
    "case",
    [
        "s = Mul(x, 0.70710677); g = Erfc(s); h = Mul(0.5, x); y = Mul(h, g)",
        "s = Mul(x, -0.70710677); e = Erf(s); g = Sub(e, 1.0); h = Mul(0.5, x); y = Mul(h, g)",
        "s = Mul(x, -0.70710677); g = Erfc(s); h = Mul(float32[2, 8]{0.5}, x); y = Mul(h, g)",
        "l = TensorListReserve([-1], 2, element_dtype=float32); y = TensorListSetItem(l, 0, x)",
        "v: float32<3>; l = TensorListReserve([-1], 2, element_dtype=float32); m = TensorListSetItem(l, 0, x); "
        "n = TensorListSetItem(m, 1, v); y = TensorListGetItem(n, 1, [-1], element_dtype=float32)",
    ],
)
def test_what_only_resembles_a_tflite_form_stays(case):
    assert is_left_alone(f"x: float32<8>; {case}", "lower_for_tflite")


CONVOLUTION = "x: float32<1, 4, 4, 2>; w: float32<2, 2, 2, 3>; b: float32<3>; "
CONVOLUTION += 'y = _FusedConv2D(x, w, {}, padding="SAME", strides=[1, 2, 2, 1])'
PRODUCT = (
    "x: float32<4, 2>; w: float32<3, 2>; b: float32<3>; n = Neg(b); y = _FusedMatMul(x, w, n, transpose_b=true, {})"
)


@pytest.mark.parametrize(
    ("case", "outermost"),
    [
        (CONVOLUTION.format('b, num_args=1, TArgs=[float32], fused_ops=["BiasAdd", "Relu6"]'), "Relu6(BiasAdd(Conv2D("),
        (
            CONVOLUTION.format(
                f'b, b, b, b, num_args=4, TArgs={["float32"] * 4}, fused_ops=["FusedBatchNorm"], epsilon=0.5'
            ).replace("'", ""),
            "FusedBatchNormV3(Conv2D(",
        ),
        (
            PRODUCT.format('num_args=1, fused_ops=["BiasAdd", "LeakyRelu"], leakyrelu_alpha=0.5'),
            "LeakyRelu(BiasAdd(MatMul(",
        ),
    ],
)
def test_fused_ops_are_taken_apart(case, outermost):
    assert optimized(case, "unfuse_ops", tolerance=1e-5, may_grow=True).startswith(outermost)


@pytest.mark.parametrize("name", ["GeluExact", "GeluApproximate"])
def test_a_fused_gelu_is_taken_apart(name):
    """Only TensorFlow's oneDNN kernels run these fusions, so the numbers come from tf.nn.gelu."""
    import tensorflow as tf

    graph = optihost.Graph.parse(PRODUCT.format(f'num_args=1, fused_ops=["BiasAdd", "{name}"]'))
    feeds = feeds_for(graph, tame=True)
    expected = tf.nn.gelu(feeds["x"] @ feeds["w"].T - feeds["b"], approximate=name == "GeluApproximate")
    assert_same([expected], tf_run(optihost.optimize(graph.to_bytes(), target="tflite"), feeds, ["y"]), 1e-5)


def test_an_unknown_fusion_stays():
    assert is_left_alone(PRODUCT.format('num_args=1, fused_ops=["BiasAdd", "Mish"]'), "unfuse_ops")


@pytest.mark.parametrize(
    ("target", "case", "message"),
    [
        ("onnx", "y = Lgamma(x)", "tf2onnx cannot convert 'Lgamma' .node 'y'."),
        ("onnx", "p: bool<>; y = LoopCond(p)", "lower_control_flow=False"),
        ("tflite", "y = MatrixInverse(x)", "no builtin for 'MatrixInverse'"),
        ("tflite", "y = Erf(x)", "no builtin for 'Erf'"),
        ("tflite", "y = Homemade(x)", "custom op 'Homemade'"),
    ],
)
def test_warns_of_what_will_be_rejected(target, case, message):
    with pytest.warns(optihost.OptihostWarning, match=message):
        optihost.optimize(optihost.Graph.parse(f"x: float32<2, 2>; {case}").to_bytes(), outputs=["y"], target=target)


def test_warns_of_an_open_batch_in_a_loop():
    with pytest.warns(optihost.OptihostWarning, match="--input-shape"):
        optihost.optimize(frozen("lstm"), inputs=["x"], outputs=["Identity"], target="tflite")


def test_the_guide_runs(tmp_path, monkeypatch):
    pytest.importorskip("tf2onnx")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pb").write_bytes(frozen("lstm"))
    follow("targets.md")
    assert {path.name for path in tmp_path.iterdir()} == {"model.pb", "lite.pb", "model.onnx", "model.tflite"}

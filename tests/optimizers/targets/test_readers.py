"""OpenCV and TensorFlow.js read what their targets write, and the default target does no reader any harm."""

import functools
import warnings

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, check, tf_run
from support.readers import run_opencv, run_tfjs
from support.rewrite_cases import is_left_alone, optimized
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import optihost

RANDOM = np.random.default_rng(0)


def dilated(keras):
    layers, x = keras.layers, keras.Input((15, 15, 3))
    y = layers.BatchNormalization()(layers.Conv2D(20, 3, dilation_rate=2, padding="same")(layers.Rescaling(2, -1)(x)))
    y = layers.Conv2D(4, 2, dilation_rate=3, padding="same", activation="relu")(y)
    y = layers.BatchNormalization()(layers.DepthwiseConv2D(3, dilation_rate=2)(y))
    return keras.Model(x, layers.Dense(3)(layers.Flatten()(layers.AveragePooling2D(4)(y))))


def efficient_net(keras):
    return keras.applications.EfficientNetB0(
        input_shape=(64, 64, 3), weights=None, classes=3, classifier_activation=None
    )


def transformer(keras):
    layers, x = keras.layers, keras.Input((5, 8))
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return keras.Model(x, layers.LayerNormalization()(y + layers.Dense(8)(layers.Dense(16, activation="gelu")(y))))


@functools.cache
def frozen(build, package):
    """The graph, an input, and TensorFlow's answer."""
    model = build(pytest.importorskip(package))
    x = RANDOM.uniform(0, 1, (4, *model.input_shape[1:])).astype(np.float32)
    for layer in model.layers:
        if hasattr(layer, "moving_mean"):  # with the initial statistics the output hardly depends on the input
            layer.momentum = 0.0
            layer.set_weights([RANDOM.uniform(0.3, 0.7, each.shape) for each in layer.get_weights()])
    model(x, training=True)
    traced = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((None, *x.shape[1:]), name="x"))
    data = convert_variables_to_constants_v2(traced).graph.as_graph_def().SerializeToString()
    return data, x[:1], tf_run(data, {"x": x[:1]}, ["Identity"])


def for_target(data, target):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optihost.OptihostWarning)
        return optihost.optimize(data, inputs="x", outputs="Identity", target=target).to_bytes()


@pytest.mark.parametrize(("build", "package"), [(dilated, "keras"), (dilated, "tf_keras"), (efficient_net, "tf_keras")])
def test_opencv_and_tensorflow_js_run_a_convolutional_network(build, package):
    data, x, expected = frozen(build, package)
    assert_same(expected, [run_opencv(for_target(data, "opencv"), x)], 1e-4)
    assert_same(expected, [run_tfjs(for_target(data, "tfjs"), x)[0]], 1e-4)


def test_a_model_that_has_dilations_already_is_written_for_opencv():
    data, x, expected = frozen(dilated, "keras")
    assert_same(expected, [run_opencv(for_target(for_target(data, "onnx"), "opencv"), x)], 1e-4)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_tensorflow_js_runs_a_transformer(package):
    data, x, expected = frozen(transformer, package)
    result = for_target(data, "tfjs")
    assert not {"Einsum", "Erfc"} & optihost.Graph(result).op_counts().keys()
    assert_same(expected, [run_tfjs(result, x)[0]], 1e-4)


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("abc,cde->abde", "?, ?, 2", "2, 3, 2"),
        ("aecd,abcd->acbe", "?, 3, 2, 2", "?, ?, 2, 2"),
        ("abcd,cde->abe", "?, ?, 2, 3", "2, 3, 2"),
        ("...k,nk->...n", "?, 3, 2", "3, 2"),
        ("a,a->", "3", "3"),
        ("a,b->ba", "?", "3"),
        ("ak,ak->a", "?, 2", "?, 2"),
    ],
)
def test_an_einsum_becomes_a_product(equation, a, b):
    case = f'a: float32<{a}>; b: float32<{b}>; y = Einsum(a, b, equation="{equation}")'
    assert "Einsum" not in optimized(case, "lower_for_tfjs", tolerance=1e-5, may_grow=True)


def test_an_einsum_that_is_no_product_stays():
    assert is_left_alone('a: float32<2, 2>; y = Einsum(a, a, equation="ii,ij->j")', "lower_for_tfjs")


@pytest.mark.parametrize(
    ("case", "optimizer", "gone"),
    [
        ("x: float32<16>; y = Bucketize(x, boundaries=[-1.0, 0.0, 0.5, 6.0])", "lower_for_onnx", "Bucketize"),
        ("x: int64<6>; y = Bucketize(x, boundaries=[0.5, 7.0])", "lower_for_onnx", "Bucketize"),
        (
            "x: float32<4, 4>; u: float32<2, 1>; i: int32<2>; y = XlaDynamicUpdateSlice(x, u, i)",
            "lower_for_onnx",
            "Xla",
        ),
        ("x: float32<?>; s = ShapeN(x, x); y = AddV2(s, s:1)", "lower_for_onnx", "ShapeN"),
        ("x: float32<16>; y = ClipByValue(x, -1.0, 2.0)", "lower_for_tflite", "Clip"),
    ],
)
def test_a_missing_op_is_written_exactly(case, optimizer, gone):
    assert gone not in optimized(case, optimizer, may_grow=True)


def test_the_default_target_keeps_opencv_right():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [1, 8, 8, 2], "x")
        y = tf.nn.atrous_conv2d(x, RANDOM.normal(size=(3, 3, 2, 20)).astype(np.float32), 2, "SAME")
        tf.identity(tf.square(tf.nn.relu(y * 2 + 0.5) - y), "Identity")
    data, x = graph.as_graph_def().SerializeToString(), RANDOM.normal(size=(1, 8, 8, 2)).astype(np.float32)
    assert_same([run_opencv(data, x)], [run_opencv(for_target(data, "portable"), x)], 1e-5)


@pytest.mark.parametrize(
    ("target", "case", "message"),
    [
        ("tflite", "y = CombinedNonMaxSuppression(x, x, 1, 1, 0.5, 0.5)", "no builtin for 'CombinedNonMaxSuppression'"),
        ("onnx", 'y = XlaCallModule(x, version=5, module="", Sout=[<2>], Tout=[float32])', "convert 'XlaCallModule'"),
        ("tflite", "d = Cast(x, DstT=float64); y = Tanh(d)", "no builtin for 'Tanh' in float64"),
        ("tfjs", "y = Lgamma(x)", "TensorFlow.js has no 'Lgamma'"),
        ("opencv", "y = Cumsum(x, 0)", "OpenCV has no layer for 'Cumsum'"),
        ("tensorflow", "y = CudnnRNN(x, x, x, x)", "no CPU kernel for 'CudnnRNN'"),
        ("serving", "i = Cast(x, DstT=uint64); y = MatrixInverse(i)", "no CPU kernel for 'MatrixInverse' in uint64"),
    ],
)
def test_warns_of_what_the_reader_lacks(target, case, message):
    with pytest.warns(optihost.OptihostWarning, match=message):
        optihost.optimize(optihost.Graph.parse(f"x: float32<2, 2>; {case}"), outputs="y", target=target)


def test_ops_that_run_on_any_device_draw_no_warning():
    text = "x: bool<>; check = Assert(x, x); n = NoOp(^check); two = IdentityN(x, x, ^n); Identity = Equal(two, two:1)"
    assert "Assert" in optihost.Graph(for_target(optihost.Graph.parse(text), "tensorflow")).op_counts()


def test_default_attributes_are_stripped_and_others_stay():
    graph = optihost.Graph.parse(
        "x: float32<2, 2>; y = MatMul(x, x, transpose_a=true, transpose_b=false, grad_a=false)"
    )
    result = check(graph, {"x": np.float32([[1, 2], [3, 4]])}, enable="strip_default_attributes")
    assert result["y"].stored_attrs.keys() == {"T", "transpose_a"}


@pytest.mark.parametrize("op", ["Conv2D", "DepthwiseConv2dNative"])
def test_dilations_that_opencv_would_ignore_are_refused(op):
    graph = optihost.Graph.parse(f"""
        x = Placeholder(dtype=float32, shape=<1, ?, ?, 1>)
        y = {op}(x, float32[2, 2, 1, 1]{{1, 2, 3, 4}}, strides=[1, 1, 1, 1], padding="SAME", dilations=[1, 2, 2, 1])
    """)
    with pytest.raises(optihost.InputError, match="ignores the dilations"):
        optihost.optimize(graph, target="opencv")

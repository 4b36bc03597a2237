"""TensorFlow cannot run most of these with channels first on a CPU, so each model is built in both layouts."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, tf_run

import optihost

v1 = tf.compat.v1


def model(first, dims, body, variables=False):
    """A graph from x to y, both with channels first. In between it has channels `first` or last."""
    random = np.random.default_rng(0)

    def weights(*shape):
        value = random.uniform(0.2, 1, shape).astype(np.float32) / np.prod(shape[:-1], dtype=np.float32)
        return tf.Variable(value) if variables else tf.constant(value)

    def order(*sizes):
        """Given for the batch, the channels and each spatial axis."""
        return list(sizes) if first else [sizes[0], *sizes[2:], sizes[1]]

    spatial = "DHW"[-dims:]
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4, *[6] * dims], "x")
        y = x if first else tf.transpose(x, [0, *range(2, dims + 2), 1])
        y = body(y, weights, order, f"NC{spatial}" if first else f"N{spatial}C")
        tf.identity(y if first or y.shape.rank < 4 else tf.transpose(y, [0, dims + 1, *range(1, dims + 1)]), "y")
        v1.variables_initializer(v1.global_variables(), "init")
    return graph.as_graph_def()


def block(x, weights, order, layout):
    """An EfficientNet's: a swish, a depthwise convolution, a squeeze and excitation, and a residual."""
    axes = [2, 3] if layout == "NCHW" else [1, 2]
    y = tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, order([0, 0], [0, 0], [2, 0], [1, 3]), layout, order(1, 1, 1, 2))
    y = v1.nn.fused_batch_norm(y, *(weights(4) for _ in range(4)), data_format=layout, is_training=False)[0]
    y = y * tf.sigmoid(y)
    y = tf.nn.depthwise_conv2d(y, weights(3, 3, 4, 1), [1] * 4, "SAME", layout) + tf.reshape(
        weights(4), order(1, 4, 1, 1)
    )
    gate = tf.nn.conv2d(tf.reduce_mean(y, axes, keepdims=True), weights(1, 1, 4, 4), 1, "SAME", layout)
    return y * tf.sigmoid(tf.nn.bias_add(gate, weights(4), layout)) + x


def branches(x, weights, order, layout):
    axis = layout.index("C")
    y = tf.nn.avg_pool2d(x, (2, 1), (2, 1), "VALID", layout)
    left, right = tf.split(y, 2, axis)
    y = tf.concat([tf.tanh(right), left, y[tuple(order(slice(None), slice(1, 3), slice(None), slice(None)))]], axis)
    y = tf.pad(y, order([0, 0], [1, 1], [1, 0], [0, 0]))
    y = tf.nn.conv2d_transpose(y, weights(2, 2, 8, 8), order(tf.shape(y)[0], 8, 8, 12), 2, "SAME", layout)
    y = tf.nn.depth_to_space(y, 2, layout)
    y = tf.raw_ops.MaxPoolV2(
        input=y, ksize=order(1, 1, 2, 3), strides=order(1, 1, 2, 3), padding="SAME", data_format=layout
    )
    return tf.slice(y, order(0, 1, 0, 2), order(-1, 1, 3, 4))


def classifier(x, weights, order, layout):
    y = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 4, 5), (2, 1), "VALID", layout))
    return tf.reduce_max(y, [layout.index("H"), layout.index("W")]) @ weights(5, 2)


def volumes(x, weights, order, layout):
    y = tf.nn.conv3d(x, weights(2, 3, 1, 4, 3), order(1, 1, 1, 2, 1), "SAME", layout)
    y = tf.nn.elu(tf.nn.bias_add(y, weights(3), layout))
    y = tf.nn.max_pool3d(y, (2, 1, 3), (2, 1, 3), "VALID", layout)
    return tf.nn.conv3d_transpose(y, weights(2, 1, 1, 2, 3), order(2, 2, 6, 3, 2), (2, 1, 1), "SAME", layout)


MODELS = [(2, block, 2), (2, branches, 2), (2, classifier, 1), (3, volumes, 2)]


def results(graph, dims):
    x = np.random.default_rng(1).normal(size=[2, 4, *[6] * dims]).astype(np.float32)
    return tf_run(graph, {"x": x}, ["y"], ["init"])


@pytest.mark.parametrize("variables", [False, True], ids=["frozen", "variables"])
@pytest.mark.parametrize(("dims", "body", "transposes"), MODELS)
def test_a_model_with_channels_first_runs_on_a_cpu(dims, body, transposes, variables):
    result = optihost.optimize(model(True, dims, body, variables), outputs=["y", "init"], target="tensorflow")
    assert result.graph.op_counts()["Transpose"] == transposes
    assert not [node for node in result.graph if node.attrs.get("data_format", "").startswith("NC")]
    assert_same(results(model(False, dims, body, variables), dims), results(result, dims), 1e-5)


@pytest.mark.parametrize(("dims", "body"), [(2, block), (3, volumes)])
def test_there_and_back(dims, body):
    original = model(False, dims, body)
    options = {"outputs": ["y", "init"], "enable": ["convert_layout"]}
    first = optihost.optimize(original, settings={"convert_layout.to": "channels_first"}, **options).graph
    assert not first.nodes("Transpose")
    assert {node.attrs["data_format"][:2] for node in first if "data_format" in node.attrs} == {"NC"}
    assert_same(results(original, dims), results(optihost.optimize(first, **options), dims), 1e-5)


def test_a_keras_model_loses_the_transposes_and_the_compiled_calls_around_its_layers(tmp_path):
    def build(shape, **layout):
        layers = [keras.layers.Conv2D(4, 3, activation="swish", **layout), keras.layers.MaxPooling2D(**layout)]
        # Keras 3.11 adds a bias along the width if that is as large as the number of channels, so here it is not.
        layers += [keras.layers.DepthwiseConv2D(2, activation="gelu", **layout), keras.layers.Conv2D(5, 1, **layout)]
        return keras.Sequential([keras.Input(shape), *layers, keras.layers.GlobalAveragePooling2D(**layout)])

    first, last = build((3, 8, 8), data_format="channels_first"), build((8, 8, 3))
    first.set_weights(last.get_weights())
    first.export(tmp_path / "in", verbose=False)
    result = optihost.optimize(tmp_path / "in", target="serving")
    assert result.graph.op_counts()["Transpose"] == 1 and not result.graph.call_graph.compiled
    result.save(tmp_path / "out")
    x, loaded = (
        np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32),
        tf.saved_model.load(tmp_path / "out"),
    )
    assert_same([last(x.transpose(0, 2, 3, 1)).numpy()], [loaded.serve(x).numpy()], 1e-5)


POOL = 'x: float32; y = AvgPool(x, ksize=[1, 1, 2, 2], strides=[1, 1, 2, 2], padding="SAME", data_format="NCHW")'


@pytest.mark.parametrize(
    ("options", "converts"),
    [({"target": "tensorflow"}, True), ({}, False), ({"target": "tensorflow", "device_type": "GPU"}, False)],
)
def test_it_runs_by_itself_only_for_tensorflow_on_a_cpu(options, converts):
    assert bool(optihost.optimize(optihost.Graph.parse(POOL), **options).graph.nodes("Transpose")) == converts


def test_a_layer_that_cannot_be_converted_is_named():
    with pytest.warns(optihost.OptihostWarning, match="could not convert 'y'"):
        optihost.optimize(optihost.Graph.parse(POOL), preserve=["y"], target="tensorflow")


@pytest.mark.parametrize(
    "summed",
    ["Mean(p, [2, 3])", 'AvgPool(p, ksize=[1, 1, 64, 64], strides=[1, 1, 1, 1], padding="VALID", data_format="NCHW")'],
)
def test_a_float16_mean_keeps_its_digits(summed):
    pool = 'MaxPool(x, ksize=[1, 1, 2, 2], strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW")'
    result = optihost.optimize(
        optihost.Graph.parse(f"x: float16<1, 4, 64, 64>; p = {pool}; y = {summed}"), target="tensorflow"
    )
    np.testing.assert_allclose(tf_run(result, {"x": np.full((1, 4, 64, 64), 0.75, np.float16)}, ["y"])[0], 0.75, 2e-3)

"""An exporter stores what it has computed from a fixed size as a plain number, which a new size would make wrong."""

import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import spec, v1, weights

import optihost

OLD, NEW = (1, 30, 30, 2), (1, 48, 48, 2)
FILTER = weights(3, 3, 2, 2)


def resized(body, shape=NEW):
    with tf.Graph().as_default() as graph:
        tf.identity(body(v1.placeholder(tf.float32, OLD, "x")), "y")
    return optihost.optimize(graph.as_graph_def(), outputs=["y"], input_shapes={"x": shape})


def padded(x, before, after, mode="CONSTANT"):
    return tf.pad(x, [[0, 0], [before, after], [0, 0], [0, 0]], mode)


def gram(x):
    return tf.einsum("bhwc,bhwd->bcd", x, x)


DERIVED = {
    "a mean that is taken after a product": lambda x: tf.reduce_sum(x[:, ::2], [1, 2]) @ weights(2, 2) / 450,
    "a mean that is taken before one": lambda x: tf.reduce_sum(tf.nn.conv2d(x / 900, FILTER, 1, "SAME"), [1, 2]),
    "a scaled second operand": lambda x: tf.einsum("bhwc,bhwd->bcd", x, x / 1800),
    "attention with a mean of 1": lambda x: tf.nn.softmax(tf.reshape(x[:, ::2], [1, -1, 2]), 1) * 450,
    "a majority": lambda x: tf.reduce_sum(x, [1, 2]) > 450,
    "a mean of exponentials": lambda x: tf.reduce_logsumexp(x, [1, 2]) - tf.math.log(900.0),
    "the length for what is not found": lambda x: tf.where(x > 0, x, 30.0),
    "padded to a size": lambda x: padded(x, 0, 64 - x.shape[1]),
    "padded to a multiple": lambda x: tf.nn.conv2d(padded(x, 0, -x.shape[1] % 16), FILTER, 1, "SAME"),
    "padded beyond the window": lambda x: tf.nn.conv2d(padded(x, 0, 64 - x.shape[1]), FILTER, 1, "VALID"),
    "mirrored by a share": lambda x: tf.reduce_max(padded(x, x.shape[1] // 4, 0, "REFLECT"), 1),
    "padded in a function": lambda x: tf.function(lambda z: padded(z, 0, 64 - z.shape[1]), autograph=False)(x) * 2,
    "filled up": lambda x: tf.concat([x[:, :, 0], tf.zeros([1, 64 - x.shape[1], 2])], 1),
    "a third cut off": lambda x: x[:, x.shape[1] // 3 :],
    "the last third": lambda x: x[:, -(x.shape[1] // 3) :],
    "all but a tenth": lambda x: x[:, : -(x.shape[1] // 10)],
    "the middle from the end": lambda x: x[:, -x.shape[1] // 2],
    "six samples": lambda x: x[:, :: x.shape[1] // 6],
    "rolled by a quarter": lambda x: tf.roll(x, x.shape[1] // 4, 1),
    "an adaptive pool": lambda x: tf.nn.avg_pool2d(x, x.shape[1] // 3, x.shape[1] // 3, "VALID"),
    "a band": lambda x: tf.linalg.band_part(x[..., 0], x.shape[1] // 4, 0),
    "a Gram matrix": lambda x: gram(x) / (4.0 * x.shape[1] * x.shape[2] * 3),
    "a root of the count": lambda x: gram(x) * (6.0 * x.shape[1] * x.shape[2]) ** -0.5,
    "from the middle": lambda x: tf.argmax(x, 1) - x.shape[1] // 2,
    "by the length": lambda x: x / float(x.shape[1]),
    "a grid": lambda x: tf.constant(np.mgrid[: x.shape[1] // 4, : x.shape[2] // 4].reshape(2, -1)),
    "zeros": tf.zeros_like,
    "a sum with any factor": lambda x: gram(x) * (15 / x.shape[1]),
    "any factor before a sum": lambda x: tf.reduce_sum(x * (0.7 / x.shape[1]), 1),
    "any factor after a product": lambda x: tf.nn.relu(tf.reduce_sum(x, 1) @ weights(2, 2)) / (x.shape[1] + 3),
    "a factor for each channel": lambda x: tf.reduce_sum(x, 1) * np.full((9, 1, 2), 0.7 / x.shape[1], "float32"),
    "a share of the places": lambda x: tf.reduce_sum(x, 1) > 0.3 * x.shape[1],
    "a geometric mean": lambda x: tf.reduce_prod(x, 1) ** (1 / x.shape[1]),
    "a standard error": lambda x: tf.math.reduce_std(x, 1) * (1.96 / x.shape[1] ** 0.5),
    "a softmax with any factor": lambda x: tf.nn.softmax(x[..., 0]) * (0.3 * x.shape[2]),
    "a shifted log softmax": lambda x: tf.nn.log_softmax(x[..., 0]) + np.log(x.shape[2], dtype="float32"),
    "a number in place of a sum": lambda x: tf.where(x[:, 0] > 0, tf.reduce_sum(x, 1), 0.7 * x.shape[1]),
    "a sum that is halved after a GELU": lambda x: tf.nn.gelu(tf.reduce_sum(x, 1)) * (16 / x.shape[1]),
    "a norm with any factor": lambda x: tf.math.l2_normalize(x, 1) * (0.3 * x.shape[1] ** 0.5),
    "a sum out of a function": lambda x: tf.function(gram, autograph=False)(x) / (x.shape[1] + 7),
    "by the root of the length": lambda x: x[..., 0] * x.shape[1] ** -0.5,
    "by twice the length": lambda x: x / (2 * x.shape[1]),
    "by half the last place": lambda x: x * ((x.shape[1] - 1) / 2),
    "shifted by the length": lambda x: x + x.shape[1],
    "the length as a feature": lambda x: tf.concat([tf.reduce_max(x, [1, 2]), [[float(x.shape[1])]]], 1),
    "a stored shape": lambda x: tf.sin(tf.cast(tf.shape(x)[1], tf.float32)) * x,
}

OF_ANY_SIZE = {
    "the margin of a convolution": lambda x: tf.nn.conv2d(padded(x, 1, 1, "REFLECT"), FILTER, 2, "VALID"),
    "the margin of a pool": lambda x: tf.nn.max_pool2d(padded(x, 0, 1), 3, 2, "VALID"),
    "a causal margin": lambda x: tf.nn.atrous_conv2d(padded(x, 4, 0), FILTER, 2, "VALID"),
    "a margin in a function": lambda x: tf.nn.conv2d(tf.function(padded, autograph=False)(x, 2, 0), FILTER, 1, "VALID"),
    "shifted": lambda x: padded(x, 1, 0)[:, :-1] - x,
    "differences": lambda x: x[:, 1:] - x[:, :-1],
    "every other place": lambda x: x[:, ::2] + x[:, 1::2],
    "a sliding pool": lambda x: tf.nn.max_pool2d(x, 9, 1, "SAME"),
    "a mean over a mask": lambda x: (
        tf.reduce_sum(tf.nn.gelu(x) * tf.sign(x) ** 2, 1) / tf.maximum(tf.reduce_sum(tf.sign(x) ** 2, 1), 1e-9) * 0.3
    ),
    "attention": lambda x: tf.nn.gelu(tf.nn.softmax(tf.matmul(x, x, transpose_b=True) * 0.3) @ (x * 0.7)),
    "a width from a stored shape": lambda x: x / tf.sqrt(tf.cast(tf.shape(x)[-1], tf.float32)),
    "an instance norm": lambda x: tf.nn.gelu(tf.nn.batch_normalization(x, *tf.nn.moments(x, [1, 2]), 0.1, None, 1e-3)),
    "squeeze and excite": lambda x: x * tf.nn.relu6(tf.reduce_mean(x, [1, 2]) @ weights(2, 2) + 3) / 6,
    "a GELU of a mean": lambda x: tf.nn.gelu(tf.reduce_mean(x, [1, 2])),
    "a GELU of a sum": lambda x: tf.nn.gelu(tf.reduce_sum(x, 1) @ weights(2, 2)),
    "a sum before weights": lambda x: tf.tanh(tf.reduce_sum(x, 1) @ weights(2, 2)) * 0.3,
}


@pytest.mark.parametrize("name", DERIVED)
def test_a_number_that_may_come_from_the_old_size_is_refused(name):
    with pytest.raises(optihost.InputError, match=r"cannot change the shape of 'x'.*the old size"):
        resized(DERIVED[name])


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_a_number_that_means_the_same_at_any_size_stays(name):
    body, x = OF_ANY_SIZE[name], weights(*NEW)
    np.testing.assert_allclose(tf_run(resized(body).graph, {"x": x}, ["y"])[0], body(tf.constant(x)), 1e-4, 1e-4)


@pytest.mark.parametrize("length", [8, 12, 16])
def test_a_short_old_length_is_refused_unless_a_width_explains_it(length):
    def resize(width):
        text = f"x: float32<1, {length}, {width}>; y = Mul(x, {length}.0)"
        return optihost.optimize(optihost.Graph.parse(text), outputs="y", input_shapes={"x": [1, 20, width]})

    with pytest.raises(optihost.InputError, match="may stand for the old size"):
        resize(3)
    assert resize(length**2).graph["x"].output.shape[1] == 20


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6])
@pytest.mark.parametrize("body", ["y = Mul(x, {0}.0)", "s = Sum(x, 1); p = MatMul(s, w); y = RealDiv(p, {0}.0)"])
def test_the_shortest_old_lengths_are_refused(body, length):
    text = f"x: float32<1, {length}, 7>; w: float32<7, 2>; {body.format(length)}"
    with pytest.raises(optihost.InputError, match="may stand for the old size"):
        optihost.optimize(optihost.Graph.parse(text), outputs="y", input_shapes={"x": [1, 20, 7]})


@pytest.mark.parametrize("batch", [1, 2, 6])
def test_each_row_of_an_opened_batch_keeps_its_answer(batch):
    def body(x):
        return tf.nn.gelu(x) / 6 / tf.cast(tf.shape(x)[-1], tf.float32) * tf.reduce_sum(x, 1)[:, None]

    with tf.Graph().as_default() as graph:
        tf.identity(body(v1.placeholder(tf.float32, (batch, 3), "x")), "y")
    result, x = optihost.optimize(graph.as_graph_def(), outputs="y", input_shapes={"x": [-1, 3]}), weights(12, 3)
    expected = np.concatenate([body(rows) for rows in tf.split(x, 12 // batch)])
    np.testing.assert_allclose(tf_run(result.graph, {"x": x}, ["y"])[0], expected, 1e-5)


def test_the_root_of_a_length_may_be_that_of_a_later_width():
    text = "x: float32<1, 64, 128>; q = Mul(x, 0.125); y = Reshape(q, [1, -1, 2, 64])"
    result = optihost.optimize(optihost.Graph.parse(text), outputs="y", input_shapes={"x": [1, 20, 128]})
    assert result.graph["y"].output.shape == (1, 20, 2, 64)


def test_an_output_that_reads_no_input_does_not_keep_the_old_batch(tmp_path):
    m = tf.Module()
    m.f = tf.function(lambda x: {"y": x * 2, "state": tf.zeros_like(x)}, input_signature=[spec(1, 4)], autograph=False)
    m.g = tf.function(lambda x: {"y": x * 2, "labels": tf.constant(["a", "b"])}, input_signature=[spec(1, 4)])
    tf.saved_model.save(m, tmp_path, {"with_state": m.f, "with_labels": m.g})
    with pytest.raises(optihost.InputError, match="reads no input"):
        optihost.optimize(tmp_path, signatures="with_state", input_shapes={"x": [3, 4]})
    result = optihost.optimize(tmp_path, signatures="with_labels", as_graph=True, input_shapes={"x": [3, 4]})
    assert result.graph["y"].output.shape == (3, 4)


def test_a_state_that_ignores_the_examples_does_not_keep_the_old_batch():
    graph = optihost.Graph.parse("x: float32<2, 3>; top = Max(x, [0, 1]); y = Mul(top, float32[2, 4]{1.5})")
    with pytest.raises(optihost.InputError, match="first axis keeps the old size"):
        optihost.optimize(graph, outputs="y", input_shapes={"x": [6, 3]})


def test_a_length_of_one_is_not_put_where_the_batch_is():
    graph = optihost.Graph.parse("x: float32<1, 1>; flat = Reshape(x, [-1]); y = Reshape(flat, [1, 1])")
    assert optihost.optimize(graph, outputs="y", input_shapes={"x": [2, 1]}).graph["y"].output.shape == (2, 1)
    with pytest.raises(optihost.InputError, match="not clear where the changed size belongs"):
        optihost.optimize(graph, outputs="y", input_shapes={"x": [1, 2]})


def test_a_stored_shape_is_refused_however_small():
    text = "x: float32<1, 2, 3>; n = Prod(int32[3]{1, 2, 3}, 0); f = Cast(n, DstT=float32); y = Pow(x, f)"
    with pytest.raises(optihost.InputError, match="the stored shape"):
        optihost.optimize(optihost.Graph.parse(text), outputs="y", input_shapes={"x": [1, 4, 3]})

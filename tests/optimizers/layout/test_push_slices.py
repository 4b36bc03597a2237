"""Slices and gathers move up through row-wise ops, for any batch size and length."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, check, tf_run
from support.rewrite_cases import is_left_alone, optimized

import optihost

RANDOM = np.random.default_rng(0)
SIZES = [(2, 5), (1, 1), (3, 8), (0, 4)]


def weights(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def norm(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, weights(8), weights(8), 1e-3)


def flat_dense(x):
    return tf.reshape(tf.reshape(x, [-1, 8]) @ weights(8, 8) + weights(8), [-1, tf.shape(x)[1], 8])


def einsum_dense(x):
    return tf.einsum("...k,kn->...n", x, weights(8, 8))


def tensordot_dense(x):
    return tf.nn.bias_add(tf.tensordot(x, weights(8, 8), 1), weights(8))


def layer(x, mask, dense):
    batch = tf.shape(x)[0]
    query, key, value = (tf.transpose(tf.reshape(dense(x), [batch, -1, 2, 4]), [0, 2, 1, 3]) for _ in range(3))
    scores = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 2 + mask[:, None, None, :])
    x = norm(x + dense(tf.reshape(tf.transpose(scores @ value, [0, 2, 1, 3]), [batch, -1, 8])))
    return norm(x + dense(tf.tanh(dense(x))))


def traced(function):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, None, 8], "x")
        tf.identity(function(x, tf.compat.v1.placeholder(tf.float32, [None, None], "mask")), "y")
    return graph.as_graph_def()


def feeds(batch, length):
    return {"x": weights(batch, length, 8), "mask": weights(batch, length)}


def products_on_few_rows(graph):
    """How many products have an operand that comes from a selection."""
    selected = [node for node in graph.nodes("StridedSlice", "Slice", "GatherV2") if node.output.dtype.is_float]
    later = set(graph.downstream([node for node in selected if node.inputs[0].node.name != "mask"]))
    return sum(node in later for node in graph.nodes("MatMul", "_FusedMatMul", "BatchMatMulV2", "Einsum"))


@pytest.mark.parametrize(("dense", "index"), [(flat_dense, -1), (einsum_dense, -1), (tensordot_dense, 0)])
def test_the_last_layer_runs_on_one_token(dense, index):
    graph = traced(lambda x, mask: layer(layer(x, mask, dense), mask, dense)[:, index])
    result = check(graph, [feeds(*each) for each in SIZES[:2]], target="tensorflow", tolerance=1e-4)
    assert products_on_few_rows(result) >= (6 if dense is not flat_dense else 2)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_keras_classifier_runs_its_last_layer_on_one_token(package, tmp_path):
    keras = pytest.importorskip(package)
    layers, x = keras.layers, keras.Input((None, 8), name="x")
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    y = layers.LayerNormalization()(y + layers.Dense(8)(layers.Dense(16, activation="gelu")(y)))
    model = keras.Model(x, y[:, 0])
    model.set_weights([weights(*each.shape) for each in model.weights])
    model.export(str(tmp_path / "model"), **{"verbose": False} if package == "keras" else {})
    result = optihost.optimize(tmp_path / "model", target="serving", signatures="serving_default", as_graph=True)
    assert products_on_few_rows(result.graph) >= 6
    for x in weights(2, 5, 8), weights(1, 1, 8):
        assert_same([model(x).numpy()], tf_run(result, {"x": x}, result.report.outputs), 1e-4)


def last_real_token(x, mask):
    return tf.gather(x, tf.argmax(mask, 1), axis=1, batch_dims=1)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, mask: x[:, -1, :3],
        lambda x, mask: x[..., -2:, :],
        lambda x, mask: x[:, :3],
        lambda x, mask: tf.slice(x, [0, 0, 0], [-1, 1, -1]),
        lambda x, mask: tf.gather(x, 0, axis=1),
        last_real_token,
    ],
)
def test_each_way_to_select(pick):
    graph = traced(lambda x, mask: pick(einsum_dense(tf.tanh(tensordot_dense(norm(x)))), mask))
    result = check(graph, [feeds(*each) for each in SIZES[1:]], target="tensorflow", tolerance=1e-4)
    assert products_on_few_rows(result) == 2


@pytest.mark.parametrize(
    ("function", "feed"),
    [
        (lambda x, mask: flat_dense(x)[:, -1], feeds(2, 0)),
        (lambda x, mask: flat_dense(x)[:, 3], feeds(2, 3)),
        (lambda x, mask: tf.gather(einsum_dense(x), 3, axis=1), feeds(2, 3)),
        (lambda x, mask: einsum_dense(x + mask[..., None])[:, 0], {"x": weights(2, 3, 8), "mask": weights(2, 4)}),
    ],
)
def test_what_raised_still_raises(function, feed):
    graph = traced(function)
    for each in graph, optihost.optimize(graph, inputs=list(feed), outputs="y", target="tensorflow"):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf_run(each, feed, ["y"])


def test_an_operand_that_may_be_broadcast_is_not_sliced_in_the_middle():
    graph = traced(lambda x, mask: einsum_dense(x + mask[..., None])[:, 2])
    check(graph, {"x": weights(2, 4, 8), "mask": weights(2, 1)}, target="tensorflow", tolerance=1e-5)


ROW = "y = GatherV2(a, 1, 0)"


@pytest.mark.parametrize(
    "case",
    [
        f"a = Cumsum(x, 0); {ROW}",
        f"a = Tanh(x); z = Neg(a); {ROW}",
        f"i: int32<4, 4>; a = FloorDiv(i, i); {ROW}",
        f"s: string<4, 4>; a = StringToNumber(s); {ROW}",
        f"a = Tanh(x, ^x); {ROW}",
        "a = Tanh(x); y = GatherV2(a, [0, 1, 2], 0)",
        "a = Softmax(x); y = GatherV2(a, 1, 1)",
        "a = Tanh(x); r = Reshape(a, [2, 8]); y = GatherV2(r, 1, 1)",
        "w: float32<1, 4, 4>; m: float32<4, 4>; p = Pack(m); y = BatchMatMulV2(x, p)",
    ],
)
def test_where_it_must_stop(case):
    assert is_left_alone(f"x: float32<4, 4>; {case}", "push_slices")


def test_a_tied_matrix_is_read_in_place():
    case = "x: float32<?, 2, 4>; m: float32<3, 4>; p = Pack(m); y = BatchMatMulV2(x, p, adj_y=true)"
    assert optimized(case, "push_slices", tolerance=1e-6) == "BatchMatMulV2(x, m, adj_y=true)"


@pytest.mark.parametrize("shape", [[-1, 24, 3], [1, 24, 3], [1, -1, 3], [1, 24, -1], [2, 12, 3]])
@pytest.mark.parametrize("index", [0, -1])
def test_frames_that_are_merged_into_one_sequence_have_one_end(shape, index):
    with tf.Graph().as_default() as graph:
        frames = tf.tanh(tf.compat.v1.placeholder(tf.float32, [4, 6, 3], "x") + weights(1, 6, 3))
        tf.identity(tf.reshape(frames, shape)[:, index], "y")
    check(graph.as_graph_def(), {"x": weights(4, 6, 3)}, target="tensorflow", tolerance=1e-6)

import numpy as np
import pytest
import tensorflow as tf
from support import check, lines

X = "x = Placeholder(dtype=float32, shape=<?, ?, 4>)\n"
FEEDS = [
    {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)} for shape in [(2, 3, 4), (1, 1, 4), (0, 3, 4)]
]
PASSES = ["simplify_shapes", "fold_constants", "merge_duplicates", "prune"]
SIZES = "s = Shape(x)\nu = Unpack(s, num=3)\n"


def ops(text, feeds=FEEDS, source=X, **options):
    graph = check(source + "\n".join(lines(text)) + "\ny = Neg(r)", feeds, passes=PASSES, **options)
    return [node.op for node in graph if node.op not in ("Const", "Placeholder")][:-1]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (SIZES + "p = Pack(u, u:1, 4)\nr = Reshape(x, p)", []),
        (SIZES + "p = Pack(u:1, u, 4)\nr = Reshape(x, p)", ["Shape", "Unpack", "Pack", "Reshape"]),
        (SIZES + "n = Mul(u, u:1)\np = Pack(n, 2, 2)\nr = Reshape(x, p)", ["Reshape"]),
        (SIZES + "p = Pack(u, u:1, u:2)\nr = Fill(p, 1.0)", ["Shape", "Fill"]),
        ("r = Sum(x, int32[0]{})", []),
        ("e = ExpandDims(x, 1)\nr = Mean(e, 1, keep_dims=true)", ["ExpandDims"]),
        ("r = Sum(x, 0, keep_dims=true)", ["Sum"]),
        ("a = Reshape(x, [-1])\nr = Reshape(a, [-1, 2])", ["Reshape"]),
        ("e = ExpandDims(x, 1)\nr = Squeeze(e, squeeze_dims=[1])", []),
        ("a = Reshape(x, [-1, 4])\nr = ExpandDims(a, 0)", ["Reshape"]),
        ("e = Exp(x)\na = Shape(e)\nb = Shape(x)\nr = Pack(a, b)", ["Shape", "Pack"]),
        ("e = Pad(x, [[1, 0], [0, 0], [0, 0]])\nr = Shape(e)", ["Pad", "Shape"]),
        ("m = Max(x, [0, 1])\nr = OnesLike(m)", []),
        ("r = ZerosLike(x)", ["ZerosLike"]),
    ],
)
def test_rules(text, left):
    assert ops(text) == left


def test_a_reshape_that_checks_the_size_keeps_its_arithmetic():
    source = X + "n = Placeholder(dtype=int32, shape=<>)\n"
    assert ops("p = Pack(n, 4)\nr = Reshape(x, p)", FEEDS[0] | {"n": 6}, source) == ["Pack", "Reshape"]


def test_reshapes_of_an_empty_tensor_with_a_gap_stay_apart():
    source = "x = Placeholder(dtype=float32, shape=<0, 6>)\n"
    check(
        source + "a = Reshape(x, [0, 2])\ny = Reshape(a, [0, -1])", {"x": np.zeros((0, 6), np.float32)}, passes=PASSES
    )


def traced(function):
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, [None, None, 4], name="x")), name="y")
    return graph.as_graph_def()


@pytest.mark.parametrize(("target", "product"), [("tensorflow", "Einsum"), ("onnx", "BatchMatMulV2")])
def test_a_dense_layer_is_its_product_and_its_bias(target, product):
    weights = np.arange(20, dtype=np.float32).reshape(4, 5)
    graph = traced(lambda x: tf.nn.bias_add(tf.tensordot(x, weights, [[2], [0]]), weights[0]))
    result = check(graph, FEEDS, tolerance=1e-6, target=target)
    assert [node.op for node in result if node.op != "Const"] == ["Placeholder", product, "BiasAdd", "Identity"]


@pytest.mark.parametrize("target", ["portable", "tflite"])
def test_a_flat_product_with_a_bias_stays_flat(target):
    text = f"""{SIZES}
        flat = Reshape(x, [-1, 4])
        product = MatMul(flat, float32[4, 2]{{1, 2, 3, 4, 5, 6, 7, 8}})
        biased = BiasAdd(product, float32[2]{{1, 2}})
        p = Pack(u, u:1, 2)
        r = Reshape(biased, p)"""
    assert {"MatMul", "BiasAdd"} <= set(ops(text, tolerance=1e-6, target=target))


TWO_READS = """
    wide = Tile(x, [1, 1, 2])
    turned = Transpose(x, [1, 0, 2])
    s = Shape(%s)
    a = StridedSlice(s, [0], [1], [1], shrink_axis_mask=1)
    t = Shape(turned)
    b = StridedSlice(t, [1], [2], [1], shrink_axis_mask=1)
    r = Pack(a, b)"""


def test_a_size_is_read_once():
    assert ops(TWO_READS % "x") == ["Shape", "StridedSlice", "Pack"]


def test_a_size_is_not_taken_from_a_tensor_that_its_users_did_not_need():
    assert ops(TWO_READS % "wide").count("Shape") == 2


def test_a_size_is_not_taken_from_before_a_feed():
    feeds = FEEDS[0] | {"turned": np.ones((1, 5, 4), np.float32)}
    assert ops(TWO_READS % "x", feeds).count("Shape") == 2


def test_a_product_whose_result_is_shaped_otherwise_keeps_its_reshapes():
    graph = traced(lambda x: tf.reshape(tf.reshape(x, [-1, 4]) @ np.ones((4, 5), "f"), [tf.shape(x)[1], -1, 5]))
    assert "MatMul" in check(graph, FEEDS[:2], passes=PASSES).op_counts()


def test_gradients_are_summed_only_for_an_operand_that_was_broadcast():
    def gradients(x):
        scale = tf.reduce_mean(x)
        return sum(tf.gradients(tf.tanh(x * scale), [x, scale], stop_gradients=[scale]))

    assert check(traced(gradients), FEEDS[:2], passes=PASSES).op_counts()["Sum"] == 1

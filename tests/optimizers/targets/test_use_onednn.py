"""oneDNN's kernels, named in the graph, compute what the ops that they replace do."""

import numpy as np
import pytest
from support import assert_same, check, tf_run

import optihost
from optihost import Graph
from optihost.runtimes.tensorflow import runtime

runtime.tensorflow()
from tensorflow.python.framework import kernels  # noqa: E402

pytestmark = pytest.mark.skipif(
    not kernels.get_registered_kernels_for_op("_MklNativeFusedMatMul").kernel, reason="this TensorFlow has no oneDNN"
)
HEAVY = optihost.Trait.PRODUCT | optihost.Trait.CONVOLUTION
NAMED = {"target": "tensorflow", "enable": ["use_onednn"], "fast_math": True}
GELU = "s = RealDiv({0}, 1.4142135)\ne = Erf(s)\ng = AddV2(e, 1.0)\nh = Mul({0}, 0.5)\nr = Mul(h, g)"
CONV = 'c = Conv2D(x, f, strides=[1, 1, 1, 1], padding="SAME")\n'
DEPTHWISE = 'c = DepthwiseConv2dNative(x, d, strides=[1, 2, 2, 1], padding="SAME")\n'
IMAGE, MATRIX, SEQUENCE = "?, ?, ?, 4", "?, 4", "?, ?, 4"


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("float32")


CONSTANTS = {"w": normal(4, 4), "b": normal(4), "f": normal(3, 3, 4, 4), "d": normal(3, 3, 4, 1), "w3": normal(4, 2, 3)}


def optimized(shape, text, **options):
    graph = Graph.parse(f"x = Placeholder(dtype=float32, shape=<{shape}>)\n{text}\ny = Neg(r)", **CONSTANTS)
    rank = shape.count(",")
    feeds = [{"x": normal(*sizes[:rank], 4)} for sizes in ((2, 5, 6), (3, 4, 7), (1, 3, 3), (0, 3, 3))]
    result = check(graph, feeds, tolerance=1e-5, **NAMED | options)
    shapes = {"x": feeds[0]["x"].shape}
    assert result["y"].output.fact.rank == graph["y"].output.fact.rank
    assert result.cost(shapes=shapes).flops >= 0.9 * sum(
        graph.cost(shapes=shapes).of(n).flops for n in graph if n.has(HEAVY)
    )
    return result


def named(graph):
    return [(node.op, *node.attrs.get("fused_ops", ())[1:]) for node in graph if node.op.startswith("_Mkl")]


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (MATRIX, "r = MatMul(x, w, transpose_b=true)", ["FusedMatMul"]),
        (MATRIX, "p = MatMul(x, w)\nq = BiasAdd(p, b)\nr = LeakyRelu(q, alpha=0.3)", ["FusedMatMul", "LeakyRelu"]),
        (MATRIX, "p = MatMul(x, w)\nq = BiasAdd(p, b)\nr = AddV2(x, q)", ["FusedMatMul", "Add"]),
        (MATRIX, "p = MatMul(x, w)\nq = BiasAdd(p, b)\n" + GELU.format("q"), ["FusedMatMul", "GeluExact"]),
        (SEQUENCE, "p = BatchMatMulV2(x, w)\nq = AddV2(p, b)\n" + GELU.format("q"), ["FusedMatMul", "GeluExact"]),
        (SEQUENCE, "p = BatchMatMulV2(x, w)\nr = AddV2(p, x)", ["FusedMatMul", "Add"]),
        (SEQUENCE, 'r = Einsum(x, w3, equation="abc,cde->abde")', ["FusedMatMul"]),
        (SEQUENCE, 'r = Einsum(x, w, equation="...c,cd->...d")', ["FusedMatMul"]),
        (SEQUENCE, 'r = Einsum(x, w, equation="abc,cd->bad")', ["FusedMatMul"]),
        (
            SEQUENCE,
            'p = Einsum(x, w3, equation="abc,cde->adbe")\nq = AddV2(p, float32[2, 1, 3]{1, 2, 3, 4, 5, 6})\nr = Tanh(q)',
            ["FusedMatMul", "Tanh"],
        ),
        (IMAGE, 'r = Einsum(x, w3, equation="abfc,cde->fdaeb")', ["FusedMatMul"]),
        (IMAGE, CONV + "q = BiasAdd(c, b)\nr = Relu6(q)", ["FusedConv2D", "Relu6"]),
        (IMAGE, CONV + "q = BiasAdd(c, b)\na = AddV2(q, x)\nr = Relu(a)", ["FusedConv2D", "Add", "Relu"]),
        (IMAGE, CONV + "s = Sigmoid(c)\nr = Mul(c, s)", ["FusedConv2D", "_MklSwish"]),
        (
            IMAGE,
            'r = Conv2D(x, f, strides=[1, 2, 1, 1], padding="EXPLICIT", explicit_paddings=[0, 0, 2, 0, 1, 3, 0, 0])',
            ["FusedConv2D"],
        ),
        (IMAGE, DEPTHWISE + "q = BiasAdd(c, b)\nr = Relu6(q)", ["FusedDepthwiseConv2dNative", "Relu6"]),
    ],
)
def test_a_layer_becomes_one_kernel(shape, text, expected):
    assert named(optimized(shape, text)) == [(f"_MklNative{expected[0]}", *expected[1:])]


LAYER_NORM = """
m = Mean(x, [-1], keep_dims=true)
centred = Sub(x, m)
squared = Square(centred)
variance = Mean(squared, [-1], keep_dims=true)
shifted = AddV2(variance, 0.001)
scale = Rsqrt(shifted)
n = Mul(centred, scale)
r = Mul(n, b)
"""


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("r = Softmax(x)", "_MklSoftmax"),
        ("r = BatchMatMulV2(x, x, adj_y=true)", "_MklBatchMatMulV2"),
        ('r = Einsum(x, x, equation="abc,adc->adb")', "_MklEinsum"),
        ("s = Sigmoid(x)\nr = Mul(x, s)", "_MklSwish"),
        (LAYER_NORM, "_MklLayerNorm"),
    ],
)
def test_other_kernels(text, op):
    assert named(optimized(SEQUENCE, text)) == [(op,)]
    assert named(optimized(SEQUENCE, text, settings={"use_onednn.kinds": "convolutions"})) == []


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (MATRIX, "r = MatMul(x, x, transpose_b=true)", []),
        (MATRIX, "p = MatMul(x, w)\na = Relu(p)\nr = Sub(a, p)", [("_MklNativeFusedMatMul",)]),
        (MATRIX, "p = MatMul(x, w)\nm = Sum(x, [1], keep_dims=true)\nr = AddV2(p, m)", [("_MklNativeFusedMatMul",)]),
        (IMAGE, DEPTHWISE + "r = Tanh(c)", [("_MklNativeFusedDepthwiseConv2dNative",)]),
    ],
    ids=["weights that vary", "a product with two users", "a sum that broadcasts", "an activation that it lacks"],
)
def test_what_a_kernel_cannot_do_stays_outside(shape, text, expected):
    assert named(optimized(shape, text)) == expected


def test_a_layer_after_a_named_kernel_leaves_no_old_node_behind():
    text = 'a = Einsum(x, w, equation="abc,cd->abd")\np = Einsum(a, w3, equation="abc,cde->abde")\nr = Relu(p)'
    graph = optimized(SEQUENCE, text)
    assert named(graph) == [("_MklNativeFusedMatMul",), ("_MklNativeFusedMatMul", "Relu")] and not graph.nodes("Einsum")


def test_it_runs_only_when_named_and_only_for_tensorflow():
    assert named(optimized(MATRIX, "r = MatMul(x, w)", enable=[])) == []
    with pytest.warns(optihost.OptihostWarning, match="use_onednn did nothing"):
        assert named(optimized(MATRIX, "r = MatMul(x, w)", target="portable")) == []


NETWORK = """
a = Conv2D(x, wide, strides=[1, 2, 2, 1], padding="SAME")
b = DepthwiseConv2dNative(a, each, strides=[1, 1, 1, 1], padding="VALID")
c = Conv2D(b, square, strides=[1, 1, 1, 1], padding="SAME")
sum = AddV2(c, b)
y = Conv2D(sum, square, strides=[1, 1, 2, 1], padding="EXPLICIT", explicit_paddings=[0, 0, 1, 0, 1, 2, 0, 0])
"""


@pytest.mark.parametrize(
    ("shape", "sizes", "reshapes"),
    [
        ("?, 9, 8, 4", [(2, 9, 8), (0, 9, 8)], 3),
        (IMAGE, [(2, 9, 8), (0, 12, 7)], 3),
        ("2, 9, 8, 4", [(2, 9, 8)], 0),
    ],
)
def test_an_empty_convolution_has_the_right_shape_even_after_grappler(shape, sizes, reshapes):
    tf, filters = (
        runtime.tensorflow(),
        {"wide": normal(3, 3, 4, 5), "each": normal(3, 2, 5, 1), "square": normal(3, 3, 5, 5)},
    )
    graph = Graph.parse(f"x = Placeholder(dtype=float32, shape=<{shape}>){NETWORK}", **filters)
    feeds = [{"x": normal(*size, 4)} for size in sizes]
    result = check(check(graph, feeds, tolerance=1e-5, **NAMED), feeds, tolerance=1e-5, **NAMED)
    assert len(named(result)) == 4 and ("_MklNativeFusedConv2D", "Add") in named(result)
    assert len(result.nodes("Reshape")) == reshapes
    proto = tf.compat.v1.GraphDef.FromString(result.to_bytes())
    function = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(proto, name=""), []).prune("x:0", "y:0")
    for feed in feeds:
        assert_same(tf_run(graph, feed, ["y"]), [function(tf.constant(feed["x"])).numpy()], 1e-5)


@pytest.mark.parametrize("activation", ["r = Relu(q)", "r = Relu6(q)", "r = Softmax(q)", GELU.format("q")])
@pytest.mark.parametrize(
    ("shape", "layer"), [(MATRIX, "c = MatMul(x, w)\n"), (IMAGE, CONV), (IMAGE, DEPTHWISE)], ids=range(3)
)
def test_nan_and_infinity_come_out_unless_fast_math_is_given(shape, layer, activation):
    text = f"x = Placeholder(dtype=float32, shape=<{shape}>)\n{layer}q = BiasAdd(c, b)\n{activation}\ny = Neg(r)"
    graph, x = Graph.parse(text, **CONSTANTS), normal(*(2, 3, 3)[: shape.count(",")], 4)
    x[0].flat[0], x[1].flat[0] = np.nan, np.inf
    result = optihost.optimize(graph.to_bytes(), **NAMED | {"fast_math": False}).graph
    assert len(named(result)) == 1
    np.testing.assert_allclose(*(tf_run(each, {"x": x}, ["y"])[0] for each in (result, graph)), 1e-4, 1e-5)


def test_a_request_of_another_size_than_declared_keeps_its_batch():
    graph = Graph.parse(f"x = Placeholder(dtype=float32, shape=<?, 4, 4, 4>)\n{DEPTHWISE}y = Neg(c)", **CONSTANTS)
    result = optihost.optimize(graph.to_bytes(), **NAMED).graph
    result.update(result["x"], attrs={"shape": None})  # a server does not check it
    assert tf_run(result, {"x": normal(1, 8, 4, 4)}, ["y"])[0].shape == (1, 4, 2, 4)

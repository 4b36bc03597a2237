import numpy as np
import pytest
from support import assert_same, check, tf_run

import optihost
from optihost import DType, Graph

PASSES = ["fold_batch_norms", "fold_affine", "prune"]
ONES = 'strides=[1, 1, 1, 1], padding="SAME"'
NORM = "gamma, beta, mean, variance, epsilon=0.001, is_training=false"


def random(*shape, dtype=np.float32, low=-1.0, high=1.0):
    return np.random.default_rng([*shape, int(abs(low) * 100), int(high * 100)]).uniform(low, high, shape).astype(dtype)


def statistics(channels):
    ranges = {"gamma": (-2, 2), "beta": (-1, 1.5), "mean": (-0.5, 1), "variance": (0.1, 2)}
    return {name: random(channels, low=low, high=high) for name, (low, high) in ranges.items()}


def parse(text, x, **constants):
    dims = ", ".join(["?", *map(str, x.shape[1:])])
    return Graph.parse(f"x = Placeholder(dtype={x.dtype.name}, shape=<{dims}>)\n{text}", **constants)


def ops(graph):
    return [node.op for node in graph if node.op not in ("Const", "Placeholder")]


def fold(text, x, outputs=("y:0",), passes=PASSES, tolerance=1e-5, **constants):
    return ops(check(parse(text, x, **constants), {"x": x}, outputs, passes=passes, tolerance=tolerance))


def assert_stays(text, x, outputs=("y:0",), inputs=("x",), **constants):
    graph = parse(text, x, **constants)
    assert ops(optihost.optimize(graph.to_bytes(), inputs=inputs, outputs=outputs, passes=PASSES).graph) == ops(graph)


LINEAR = {
    "Conv2D": (f"Conv2D(x, w, {ONES})", (2, 4, 4, 3), (2, 2, 3, 6)),
    "Conv2D grouped": (f"Conv2D(x, w, {ONES})", (2, 4, 4, 4), (2, 2, 2, 6)),
    "DepthwiseConv2dNative": (f"DepthwiseConv2dNative(x, w, {ONES})", (2, 4, 4, 3), (2, 2, 3, 2)),
    "Conv3D": ('Conv3D(x, w, strides=[1, 1, 1, 1, 1], padding="SAME")', (2, 3, 3, 3, 3), (2, 2, 2, 3, 6)),
    "Conv2DBackpropInput": (f"Conv2DBackpropInput([2, 4, 4, 6], w, x, {ONES})", (2, 4, 4, 3), (2, 2, 6, 3)),
    "Conv3DBackpropInputV2": (
        'Conv3DBackpropInputV2([2, 3, 3, 3, 6], w, x, strides=[1, 1, 1, 1, 1], padding="SAME")',
        (2, 3, 3, 3, 3),
        (2, 2, 2, 6, 3),
    ),
    "MatMul": ("MatMul(x, w)", (2, 6), (6, 6)),
    "MatMul flipped": ("MatMul(x, w, transpose_b=true)", (2, 6), (6, 6)),
    "BatchMatMulV2": ("BatchMatMulV2(x, w)", (2, 4, 3), (3, 6)),
    "BatchMatMulV2 flipped": ("BatchMatMulV2(x, w, adj_y=true)", (2, 4, 3), (2, 6, 3)),
    "Einsum": ('Einsum(x, w, equation="abcd,ecd->abe")', (2, 4, 2, 3), (6, 2, 3)),
    "Einsum ellipsis": ('Einsum(x, w, equation="...c,ce->...e")', (2, 4, 3), (3, 6)),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_chain_becomes_weights_and_one_bias(name):
    call, x, w = LINEAR[name]
    text = f"p = {call}; b = BiasAdd(p, beta); m = Mul(gamma, b); s = Sub(mean, m); d = RealDiv(s, variance); "
    text += "y = Sub(d, 2.0)"
    assert fold(text, random(*x), w=random(*w), **statistics(6)) == [name.split()[0], "BiasAdd"]


@pytest.mark.parametrize("name", [name for name in LINEAR if "grouped" not in name and "Backprop" not in name])
def test_a_scale_before_goes_into_the_weights(name):
    call, x, w = LINEAR[name]
    text = f"m = Mul(x, s); p = {call.replace('x,', 'm,')}; y = Mul(p, t)"
    assert fold(text, random(*x), w=random(*w), s=random(x[-1]), t=random(6, low=2, high=3)) == [name.split()[0]]


def test_a_positive_scale_passes_through_a_relu():
    text = f"m = Mul(x, s); a = AddV2(m, b); r = Relu(a); y = Conv2D(r, w, {ONES})"
    x, constants = random(2, 4, 4, 3), {"w": random(2, 2, 3, 6), "b": random(1, 1, 1, 3)}
    assert fold(text, x, s=random(3, low=0.1), **constants) == ["AddV2", "Relu", "Conv2D"]
    assert_stays(text, x, s=np.float32([1.5, -2, 3]), **constants)
    assert_stays(text.replace("Relu", "Relu6"), x, s=random(3, low=0.1), **constants)


@pytest.mark.parametrize("op", ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"])
def test_fused_batch_norm(op):
    text = f"p = DepthwiseConv2dNative(x, w, {ONES}); y = {op}(p, {NORM})"
    found = fold(text, random(2, 4, 4, 3), passes=["fold_batch_norms"], w=random(2, 2, 3, 2), **statistics(6))
    assert found == ["DepthwiseConv2dNative", "BiasAdd"]


def test_five_dimensions():
    call, x, w = LINEAR["Conv3D"]
    text = f'p = {call}; y = FusedBatchNormV3(p, {NORM}, data_format="NDHWC")'
    assert fold(text, random(*x), w=random(*w), **statistics(6)) == ["Conv3D", "BiasAdd"]


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
def test_a_half_type_loses_no_digit_and_no_range(dtype):
    x, w = random(2, 4, 4, 3, dtype=dtype.numpy), random(2, 2, 3, 6, dtype=dtype.numpy, low=0.1)
    quarter, third, two = np.array([0.25, 0.33, 2], dtype.numpy)
    conv = f"p = Conv2D(x, w, {ONES}); "
    assert fold(conv + "y = AddV2(p, s)", x, tolerance=0, w=w, s=third) == ["Conv2D", "BiasAdd"]
    assert_stays(conv + "y = Mul(p, s)", x, w=w, s=third)
    assert_stays(conv + "y = Mul(p, s)", x, w=w, s=two)
    assert_stays(conv + "b = BiasAdd(p, c); y = Mul(b, s)", x, w=w, c=w[0, 0, 0], s=quarter)
    assert_stays(conv + f"y = FusedBatchNormV3(p, {NORM})", x, w=w, **statistics(6))
    assert_stays(f"y = FusedBatchNormV3(x, {NORM})", x, **statistics(3))
    assert_stays(f"m = Mul(x, s); a = AddV2(m, s); r = Relu(a); y = Conv2D(r, w, {ONES})", x, w=w, s=quarter)


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 100), (np.float32, 1e19)])
def test_a_scale_does_not_overflow_a_product_that_its_bias_brings_back(dtype, size):
    x, text = np.full((1, 1), size, dtype), "p = MatMul(x, w); b = BiasAdd(p, c); y = Mul(b, s)"
    graph = parse(text, x, w=x, c=-0.4 * x[0] * x[0], s=dtype(8 if dtype is np.float16 else 4))
    assert np.isfinite(tf_run(check(graph, {"x": x}, passes=PASSES), {"x": x}, ["y"])).all()


@pytest.mark.parametrize("ops_in_turn", [("Mul", "AddV2"), ("Sub", "RealDiv")])
def test_a_long_run_is_folded_at_once(ops_in_turn):
    after = [f"b{index + 1} = {ops_in_turn[index % 2]}(b{index}, 1.001)" for index in range(400)]
    text = "; ".join(["a = Neg(x)", "b0 = MatMul(a, w)", *after, "y = Neg(b400)"])
    graph = parse(text, random(2, 3), w=random(3, 2))
    result = check(graph, {"x": random(2, 3)}, passes=PASSES, max_rounds=3, tolerance=1e-4)
    assert ops(result) == ["Neg", "MatMul", "BiasAdd", "Neg"]


def test_a_weight_that_is_denormal_already_does_not_stop_a_fold():
    w = np.float32([[1e-40, 1], [2, 3]])
    assert fold("p = MatMul(x, w); y = Mul(p, 0.3)", random(2, 2), w=w) == ["MatMul"]


def test_the_gradient_stays():
    import tensorflow as tf

    text = f"m = Mul(x, s); a = AddV2(m, s); r = Relu(a); p = Conv2D(r, w, {ONES}); y = FusedBatchNormV3(p, {NORM})"
    x, gradients = random(2, 4, 4, 3), []
    graph = parse(text, x, s=random(3, low=0.1), w=random(2, 2, 3, 6), **statistics(6))
    for each in (graph, optihost.optimize(graph, outputs=["y:0"], passes=PASSES).graph):
        with tf.Graph().as_default() as imported:
            ends = tf.import_graph_def(tf.compat.v1.GraphDef.FromString(each.to_bytes()), {}, ["y:0", "x:0"], "")
            [gradient] = tf.gradients(*ends)
        gradients.append(tf_run(imported.as_graph_def(), {"x": x}, [gradient.name]))
    assert_same(*gradients, 1e-5)


@pytest.mark.parametrize("scaled", [True, False])
def test_global_normalization(scaled):
    """TensorFlow no longer runs this op, so the reference is the fused one."""
    x, constants = random(2, 4, 4, 3), {"w": random(2, 2, 3, 6), **statistics(6)}
    attrs = f"variance_epsilon=0.001, scale_after_normalization={str(scaled).lower()}"
    old = f"p = Conv2D(x, w, {ONES}); y = BatchNormWithGlobalNormalization(p, mean, variance, beta, gamma, {attrs})"
    result = optihost.optimize(parse(old, x, **constants).to_bytes(), outputs=["y"], passes=PASSES)
    constants |= {} if scaled else {"gamma": np.ones(6, np.float32)}
    new = parse(f"p = Conv2D(x, w, {ONES}); y = FusedBatchNormV3(p, {NORM})", x, **constants)
    assert_same(tf_run(new, {"x": x}, ["y"]), tf_run(result, {"x": x}, ["y"]), 1e-5)


def test_channels_first():
    """A stock CPU build has no such convolution, so the folded constants run in the other layout."""
    x, constants = random(2, 3, 6, 6), {"w": random(2, 2, 3, 6), **statistics(6)}
    tail = f'y = FusedBatchNormV3(p, {NORM}, data_format="NCHW")'
    graph = parse(f'p = Conv2D(x, w, {ONES}, data_format="NCHW"); {tail}', x, **constants)
    folded = optihost.optimize(graph.to_bytes(), outputs=["y:0"], passes=PASSES).graph
    conv, bias = folded["y"].inputs
    assert (ops(folded), folded["y"].attrs["data_format"]) == (["Conv2D", "BiasAdd"], "NCHW")
    head = f"t = Transpose(x, [0, 2, 3, 1]); c = Conv2D(t, w, {ONES}); p = Transpose(c, [0, 3, 1, 2]); "
    after = parse(head + 'y = BiasAdd(p, b, data_format="NCHW")', x, w=conv.node.inputs[1].constant, b=bias.constant)
    assert_same(tf_run(parse(head + tail, x, **constants), {"x": x}, ["y"]), tf_run(after, {"x": x}, ["y"]), 1e-5)


def test_a_batch_norm_along_another_axis_becomes_a_multiply_and_an_add():
    text = f'p = Conv2D(x, w, {ONES}); y = FusedBatchNormV3(p, {NORM}, data_format="NCHW")'
    assert fold(text, random(2, 4, 4, 4), w=random(1, 1, 4, 4), **statistics(4)) == ["Conv2D", "Mul", "AddV2"]


def test_decomposed_batch_norm_without_a_linear_op():
    text = "s = Sub(x, mean); i = Mul(s, variance); g = Mul(i, gamma); y = AddV2(g, beta)"
    x, constants = random(2, 4, 3), statistics(3)
    assert fold(text, x, **constants) == ["Mul", "AddV2"]
    assert_stays(text, x, **constants | {"beta": np.float32([1e-12, 2e-12, 1e-12])})
    assert_stays(text, x, **constants | {"mean": np.float32([1e6, 2e6, 3e6]), "beta": np.zeros(3, np.float32)})
    assert_stays("s = Sub(x, 8.0); g = Mul(s, 2.0); y = AddV2(g, 1.0)", x)


def test_batch_norms_that_stay():
    x, constants = random(2, 4, 4, 3), {"w": random(1, 1, 3, 3), **statistics(3)}
    text = f"p = Conv2D(x, w, {ONES}); y = FusedBatchNormV3(p, {NORM})"
    assert_stays(text.replace("false", "true"), x, **constants)
    assert_stays(text, x, outputs=["y:0", "y:1"], **constants)
    assert_stays(text + "; z = Neg(y:2)", x, outputs=["z"], **constants)
    assert_stays(text, x, inputs=["x", "mean"], **constants)
    assert_stays(text, x, **constants | {"variance": np.float32([1, -1, 1])})
    assert_stays(text, x, **constants | statistics(1))


def test_a_second_user_keeps_the_convolution():
    text = f"p = Conv2D(x, w, {ONES}); y = FusedBatchNormV3(p, {NORM})"
    found = fold(text, random(2, 4, 4, 3), ["y:0", "p"], w=random(1, 1, 3, 3), **statistics(3))
    assert found == ["Conv2D", "Mul", "AddV2"]


def test_shared_weights_are_copied_only_if_small():
    text = "p = MatMul(x, w); y = Mul(p, s); z = MatMul(x, w)"
    assert fold(text, random(2, 4), ["y", "z"], w=random(4, 4), s=random(4)) == ["MatMul", "MatMul"]
    assert_stays(text, random(2, 64), ["y", "z"], w=random(64, 64), s=random(64))


def test_uniform_weights_are_not_spread_out():
    w = np.broadcast_to(np.float32(0.5), (300, 300))
    assert_stays("p = MatMul(x, w); y = Mul(p, s)", random(2, 300), w=w, s=random(300))


@pytest.mark.parametrize("shape", [(1, 1, 1, 6), (6,), ()])
def test_an_added_constant_becomes_a_bias(shape):
    text = f"p = Conv2D(x, w, {ONES}); y = AddV2(b, p)"
    assert fold(text, random(2, 4, 4, 3), tolerance=0, w=random(2, 2, 3, 6), b=random(*shape)) == ["Conv2D", "BiasAdd"]


def test_two_channel_axes_keep_their_add():
    text = 'p = Einsum(x, w, equation="abc,ced->abde"); a = AddV2(p, b); y = Mul(a, s)'
    constants = {"w": random(3, 2, 2), "b": random(2, 2), "s": random(2, 2, low=1, high=3)}
    assert fold(text, random(2, 4, 3), **constants) == ["Einsum", "AddV2"]


def test_a_chain_passes_a_reshape_that_keeps_the_channels():
    text = "p = MatMul(x, w); r = Reshape(p, shape); b = BiasAdd(r, beta); y = Mul(b, gamma)"
    x, w = random(4, 3), random(3, 6)
    assert fold(text, x, w=w, shape=np.int32([-1, 2, 6]), **statistics(6)) == ["MatMul", "Reshape", "BiasAdd"]
    assert_stays(text, x, w=w, shape=np.int32([-1, 2, 3]), **statistics(3))


@pytest.mark.parametrize(
    ("tail", "c"),
    [
        ("y = Mul(p, c)", random(2, 1)),
        ("y = Mul(p, c)", random(1, 1, 2)),
        ("y = AddV2(p, c)", random(2, 2)),
        ("y = RealDiv(c, p)", random(2)),
        ("y = RealDiv(p, c)", np.float32([0, 1])),
        ("y = Mul(p, c)", np.float32([0, 1])),
        ("y = Mul(p, c)", np.float32([np.inf, 1])),
        ("y = Mul(p, c)", np.float32([1, 1e37])),
        ("y = Mul(p, c)", np.float32([1e-37, 1])),
        ("b = BiasAdd(p, c); y = AddV2(b, 1e-12)", np.float32([-8, -7])),
        ("b = BiasAdd(p, c); y = Sub(b, 12582912.0)", np.float32([12582912, 12582912])),
        ("b = BiasAdd(p, c); y = Mul(b, 2.0)", np.float32([1])),
        ('b = BiasAdd(p, c, data_format="NCHW"); y = Mul(b, 2.0)', random(2)),
    ],
)
def test_steps_that_stay(tail, c):
    assert_stays(f"p = MatMul(x, w); {tail}", random(2, 2), w=np.float32([[1e-3, 1], [1, 1e3]]), c=c)


def test_other_graphs_that_stay():
    assert_stays("p = MatMul(x, w); y = Mul(p, 3)", np.int32([[1, 2]]), w=np.int32([[1], [2]]))
    assert_stays("p = MatMul(x, w); y = Mul(p, s)", random(2, 3), w=random(3, 1), s=random(4))
    assert_stays("m = Mul(x, s); y = MatMul(m, w)", random(2, 1), w=random(3, 2), s=random(3))
    assert_stays("p = MatMul(x, w); y = Mul(p, 2.0)", random(2, 3), inputs=["x", "w"], w=random(3, 2))
    assert_stays("p = MatMul(x, w); y = Mul(p, 2.0)", random(2, 1), w=np.float32([[np.inf, 1]]))


def test_a_zero_gamma_keeps_nan():
    x = np.float32([[1, 2], [np.inf, 1], [np.nan, 0]])
    text = "p = MatMul(x, w); m = Mul(p, s); y = AddV2(m, b)"
    assert fold(text, x, w=random(2, 2), s=np.float32([0, 0]), b=random(2)) == ["MatMul", "BiasAdd"]


def test_a_check_on_a_folded_node_still_runs():
    import tensorflow as tf

    text = 'l = Log(x); k = CheckNumerics(l, message="k"); p = MatMul(x, w); m = Mul(p, s, ^k); y = AddV2(m, s)'
    x = random(2, 2, low=1, high=2)
    graph = check(parse(text, x, w=random(2, 2), s=random(2)), {"x": x}, passes=PASSES, tolerance=1e-5)
    assert "Mul" not in ops(graph)
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_run(graph, {"x": -x}, ["y"])


def test_keras_batch_norms_in_the_default_pipeline():
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    layers = keras.layers
    first = [layers.ZeroPadding2D(1), layers.Conv2D(4, 3), layers.BatchNormalization(), layers.DepthwiseConv2D(2)]
    rest = [layers.Reshape((-1, 4)), layers.Conv1D(5, 2), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((6, 6, 3)), *first, layers.BatchNormalization(), layers.ReLU(), *rest])
    model.set_weights([random(*w.shape, low=0.1, high=1 + index / 10) for index, w in enumerate(model.weights)])
    traced = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 6, 6, 3], name="x"))
    frozen = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    counts = check(frozen, {"x": random(2, 6, 6, 3)}, ["Identity"], tolerance=1e-5).op_counts()
    assert counts["BiasAdd"] == 3
    assert not counts.keys() & {"Mul", "AddV2", "Sub", "Pad"}

import numpy as np
import pytest
from support import check, tf_run

import optihost
from optihost import Graph


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ops(graph):
    return [node.op for node in graph if node.op not in ("Const", "Placeholder")]


def padded(op="Conv2D", size=8, pair=(1, 1), stride=1, rate=1, padding="VALID", fill="", w=None, channels=(0, 0)):
    text = f"""
        x = Placeholder(dtype=float32, shape=<?, {size}, {size}, 2>)
        p = {f"PadV2(x, amounts, {fill})" if fill else "Pad(x, amounts)"}
        y = {op}(p, w, strides=[1, {stride}, {stride}, 1], dilations=[1, {rate}, {rate}, 1], padding="{padding}")
    """
    return Graph.parse(text, amounts=np.int32([(0, 0), pair, pair, channels]), w=random(3, 3, 2, 2) if w is None else w)


def absorb(graph, size=8, target="onnx"):
    result = check(graph, {"x": random(2, size, size, 2)}, passes=["absorb_padding"], target=target, tolerance=1e-6)
    return "Pad" if len(ops(result)) > 1 else result["y"].attrs["padding"]


@pytest.mark.parametrize("op", ["Conv2D", "DepthwiseConv2dNative"])
@pytest.mark.parametrize(
    ("size", "pair", "stride", "expected"),
    [
        (8, (1, 1), 1, "SAME"),
        (8, (0, 1), 2, "SAME"),
        (8, (0, 2), 2, "SAME"),
        (7, (1, 1), 2, "SAME"),
        (8, (1, 1), 2, "EXPLICIT"),
        (7, (0, 1), 2, "EXPLICIT"),
        (8, (2, 0), 1, "EXPLICIT"),
        (8, (3, 3), 1, "Pad"),
    ],
)
def test_padding(op, size, pair, stride, expected):
    assert absorb(padded(op, size, pair, stride), size) == expected


def test_explicit_padding_depends_on_the_target():
    assert absorb(padded(stride=2), target="portable") == "Pad"
    assert absorb(padded(stride=2), target="tensorflow") == "Pad"
    assert absorb(padded("DepthwiseConv2dNative", stride=2), target="tensorflow") == "EXPLICIT"
    assert absorb(padded(fill="0.0"), target="portable") == "SAME"


def test_unknown_sizes():
    assert absorb(padded(size="?")) == "SAME"
    assert absorb(padded(size="?", pair=(0, 1), stride=2), 7) == "EXPLICIT"
    assert absorb(padded(size="?", pair=(2, 2))) == "Pad"


def test_dilations_and_own_padding_count():
    assert absorb(padded(pair=(2, 2), rate=2)) == "SAME"
    assert absorb(padded(rate=2)) == "EXPLICIT"
    assert absorb(padded(padding="SAME")) == "EXPLICIT"
    assert absorb(padded(padding="SAME", stride=2)) == "Pad"


def test_pads_that_stay():
    assert absorb(padded(fill="1.0")) == "Pad"
    assert absorb(padded(channels=(1, 0), w=random(3, 3, 3, 2))) == "Pad"
    assert absorb(padded("DepthwiseConv2dNative", w=np.full((3, 3, 2, 1), np.inf, np.float32))) == "Pad"


@pytest.mark.parametrize(
    ("depth", "stride", "is_absorbed"), [(6, 1, True), (7, 3, True), (6, 3, False), ("?", 3, False)]
)
def test_three_dimensions_with_a_stride_beyond_the_window(depth, stride, is_absorbed):
    text = f"""
        x = Placeholder(dtype=float32, shape=<1, {depth}, 2, 2, 1>)
        p = Pad(x, int32[5, 2]{{0, 0, 0, 0, 1, 1, 1, 1, 0, 0}})
        y = Conv3D(p, w, strides=[1, {stride}, 1, 1, 1], padding="VALID")
    """
    x = random(1, 6 if depth == "?" else depth, 2, 2, 1)
    result = check(Graph.parse(text, w=random(1, 3, 3, 1, 1)), {"x": x}, passes=["absorb_padding"], tolerance=1e-6)
    assert ("Pad" not in ops(result)) == is_absorbed


def test_the_depthwise_kernel_does_not_dilate():
    """That is why neither pass asks it to."""
    import tensorflow as tf

    with pytest.raises(tf.errors.UnimplementedError, match="dilations"):
        tf_run(padded("DepthwiseConv2dNative", rate=2), {"x": random(1, 8, 8, 2)}, ["y"])


def atrous(pads, crops, op="Conv2D", between="Identity(c)", size=7, padding="VALID", **constants):
    text = f"""
        x = Placeholder(dtype=float32, shape=<?, {size}, {size}, 2>)
        s = SpaceToBatchND(x, [2, 2], pads)
        c = {op}(s, w, strides=[1, 1, 1, 1], padding="{padding}")
        b = {between}
        y = BatchToSpaceND(b, [2, 2], crops)
    """
    return Graph.parse(text, pads=np.int32([pads] * 2), crops=np.int32([crops] * 2), w=random(3, 3, 2, 2), **constants)


def flatten(graph, shape=(2, 7, 7, 2), passes=("flatten_atrous", "remove_identities")):
    return ops(check(graph, {"x": random(*shape)}, ["y:0"], passes=passes, enable=["flatten_atrous"], tolerance=1e-5))


def test_atrous_paddings():
    assert flatten(atrous((2, 3), (0, 1))) == ["Conv2D"]
    assert flatten(atrous((0, 1), (0, 1))) == ["Conv2D"]
    assert flatten(atrous((0, 1), (0, 1), padding="SAME")) == ["Conv2D"]
    assert flatten(atrous((4, 1), (0, 1))) == ["Pad", "Conv2D"]


def test_atrous_with_a_step_in_between():
    assert flatten(atrous((2, 3), (0, 1), between="BiasAdd(c, v)", v=random(2))) == ["Conv2D", "BiasAdd"]
    norm = atrous((2, 3), (0, 1), between="FusedBatchNormV3(c, v, v, v, v, is_training=false)", v=np.float32([1, 2]))
    assert flatten(norm, passes=None)[:2] == ["Conv2D", "BiasAdd"]


def test_atrous_in_one_dimension():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 11, 2], name="x")
        spread = tf.space_to_batch(x, [3], [[3, 4]])
        tf.batch_to_space(tf.nn.conv1d(spread, random(3, 2, 4), 1, "VALID"), [3], [[0, 1]], name="y")
    found = flatten(graph.as_graph_def(), (2, 11, 2), passes=["fold_constants", "flatten_atrous"])
    assert found == ["ExpandDims", "Conv2D", "Squeeze"]


@pytest.mark.parametrize(
    "graph",
    [
        atrous((2, 3), (0, 1), op="DepthwiseConv2dNative"),
        atrous((0, 1), (1, 1)),
        atrous((2, 2), (0, 1)),
        atrous((2, 3), (0, 1), size="?"),
        atrous((2, 3), (0, 1), between="Mul(c, v)", v=random(4, 1)),
        atrous((2, 3), (0, 1), between="FusedBatchNormV3(c, v, v, v, v, is_training=true)", v=random(2)),
    ],
)
def test_atrous_that_stays(graph):
    result = optihost.optimize(graph.to_bytes(), outputs=["y"], passes=["flatten_atrous", "remove_identities"])
    assert "SpaceToBatchND" in ops(result.graph)


def test_a_batch_norm_folds_into_an_atrous_depthwise_convolution():
    graph = atrous((2, 3), (0, 1), op="DepthwiseConv2dNative")
    build = graph.builder()
    build.AddV2(build.Mul(graph["y"].output, random(4)), random(1, 4), name="z")
    result = check(graph, {"x": random(2, 7, 7, 2)}, ["z"], tolerance=1e-5)
    assert ops(result) == ["SpaceToBatchND", "DepthwiseConv2dNative", "BatchToSpaceND", "BiasAdd"]

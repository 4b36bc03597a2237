"""Smaller weights: their size, their error, and that they stay small."""

import zlib

import numpy as np
import pytest
from support import assert_same, check, tf_run
from support.old_tools import both, new, old

import optihost
from optihost import DType, Graph, OptihostWarning, Tensor

RANDOM = np.random.default_rng(0)
PRODUCT = "x = Placeholder(dtype=float32)\nread = Identity(w)\ny = MatMul(x, read)"
NARROW = {"float16_weights": DType.float16, "int8_weights": DType.int8, "quantize_weights": DType.quint8}


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


W, X = normal(64, 64), {"x": normal(2, 64)}


def shrink(graph, name, **options):
    settings = {f"{name}.{key}": value for key, value in options.items()}
    return optihost.optimize(graph.to_bytes(), outputs=["y"], passes=[name], settings=settings)


def stored(graph):
    return [node.tensor.dtype for node in graph.nodes("Const")]


@pytest.mark.parametrize(
    ("name", "size", "error"),
    [("float16_weights", 0.52, 1e-3), ("int8_weights", 0.29, 1e-2), ("quantize_weights", 0.28, 2e-2)],
)
def test_size_and_error(name, size, error):
    graph = Graph.parse(PRODUCT, w=W)
    result = check(graph, X, passes=[name], tolerance=error)
    assert len(result.to_bytes()) < size * len(graph.to_bytes())
    before, after = (sum(node.tensor.stored_bytes for node in each.nodes("Const")) for each in (graph, result))
    assert shrink(graph, name).report.notes == [
        f"{name}: 1 tensor went from {before:,} to {after:,} bytes, {before - after:,} saved"
    ]


def test_only_when_named():
    assert stored(optihost.optimize(Graph.parse(PRODUCT, w=W).to_bytes()).graph) == [DType.float32]


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("shape", [(8, 4), (16, 16), (32, 32), (256, 64)])
def test_folding_does_not_widen_them_again(name, shape):
    graph = Graph.parse(PRODUCT, w=normal(*shape))
    first = optihost.optimize(graph.to_bytes(), enable=[name], settings={f"{name}.minimum_size": 1}).to_bytes()
    assert NARROW[name] in stored(Graph(first))
    for again in ({}, {"fast_math": True}, {"enable": [name], "settings": {f"{name}.minimum_size": 1}}):
        assert optihost.optimize(first, **again).to_bytes() == first
    assert NARROW[name] in stored(new(graph, ["x"], ["y"], f"{name}(minimum_size=1) fold_constants fold_batch_norms"))


@pytest.mark.parametrize("name", [*NARROW, "round_weights"])
class TestWhatStays:
    @pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, (3e38, -3e38)])
    def test_what_is_not_finite_or_too_large(self, name, odd):
        weights = W.copy()
        weights[0, :2] = odd
        result = shrink(Graph.parse(PRODUCT, w=weights), name)
        assert result.graph["w"].tensor == Tensor(weights) and "1 stayed" in result.report.notes[0]

    @pytest.mark.parametrize("weights", [W * np.float32(1e-38), W.astype(np.float64), np.ones((64, 64), np.float32)])
    def test_tiny_double_and_uniform(self, name, weights):
        assert shrink(Graph.parse("y = Neg(w)", w=weights), name).graph["w"].tensor == Tensor(weights)

    @pytest.mark.parametrize("options", [{"minimum_size": 4097}, {"exclude": "w*"}, {"exclude": ["[y]"]}])
    def test_small_and_excluded(self, name, options):
        graph = Graph.parse(PRODUCT, w=W)
        assert shrink(graph, name, **options).to_bytes() == graph.to_bytes()
        assert shrink(graph, name, minimum_size=4096).to_bytes() != graph.to_bytes()

    def test_a_pattern_that_matches_nothing_warns(self, name):
        with pytest.warns(OptihostWarning, match="named like 'dense/\\*'"):
            shrink(Graph.parse(PRODUCT, w=W), name, exclude="dense/*")

    def test_what_is_fed(self, name):
        data = Graph.parse(PRODUCT, w=W).to_bytes()
        assert optihost.optimize(data, inputs=["w"], passes=[name]).to_bytes() == data


def test_float16_has_a_narrower_range():
    for factor in (1e5, 1e-6):
        assert stored(shrink(Graph.parse(PRODUCT, w=W * np.float32(factor)), "float16_weights").graph) == [
            DType.float32
        ]


CONV = 'strides=[1, 1, 1, 1], padding="SAME"'


@pytest.mark.parametrize(
    ("use", "image", "shape", "scales"),
    [
        ("MatMul(x, w)", (2, 32), (32, 48), (1, 48)),
        ("MatMul(x, w, transpose_b=true)", (2, 48), (32, 48), (32, 1)),
        ("MatMul(w, x)", (48, 2), (32, 48), (32, 1)),
        ("MatMul(w, x, transpose_a=true)", (32, 2), (32, 48), (1, 48)),
        ("BatchMatMulV2(x, w, adj_y=true)", (2, 2, 48), (32, 48), (32, 1)),
        ("MatMul(x, t)\nt = Transpose(w, int32[2]{1, 0})", (2, 48), (32, 48), (32, 1)),
        (f"Conv2D(x, w, {CONV})", (1, 4, 4, 8), (3, 3, 8, 16), (1, 1, 1, 16)),
        (f"DepthwiseConv2dNative(x, w, {CONV})", (1, 4, 4, 64), (3, 3, 64, 2), (1, 1, 64, 2)),
        (f"Conv2DBackpropInput(int32[4]{{1, 4, 4, 8}}, w, x, {CONV})", (1, 4, 4, 16), (3, 3, 8, 16), (1, 1, 8, 1)),
        ("GatherV2(w, int32[2]{0, 31}, 0)", (), (32, 48), (32, 1)),
        ('Einsum(x, w, equation="ab,cdb->acd")', (2, 48), (4, 8, 48), (4, 8, 1)),
        (
            "PartitionedCall(x, w, f=&f)\ndef f(a: float32, b: float32):\n  r = MatMul(a, b, transpose_b=true)\n  return r",
            *((2, 48), (32, 48), (32, 1)),
        ),
    ],
)
def test_each_channel_of_the_consumer_has_its_own_scale(use, image, shape, scales):
    sizes = np.logspace(-6, 0, np.prod(scales), dtype=np.float32).reshape(scales)
    sizes.flat[1] = 0
    weights = normal(*shape) * sizes
    graph = Graph.parse(f"x = Placeholder(dtype=float32)\ny = {use}", w=weights)
    result = check(graph, {"x": normal(*image) if image else 0.0}, passes=["int8_weights"], tolerance=2e-2)
    assert result["w/scales"].tensor.shape == scales
    assert (np.abs(tf_run(result, {}, ["w"])[0] - weights) <= sizes * 0.02).all()


def test_vectors_and_scales_stay_out_of_eight_bits_and_float16():
    graph = Graph.parse("e = GatherV2(w, 0, 1)\ny = Mul(e, b)", w=normal(16, 1024).T.copy(), b=normal(1024))
    assert shrink(graph, "int8_weights").graph["b"].op == "Const"
    graph = Graph.parse(
        "x = Placeholder(dtype=float32)\np = MatMul(x, w)\ny = BiasAdd(p, b)", w=normal(16, 1024), b=normal(1024)
    )
    result = optihost.optimize(graph.to_bytes(), enable=["float16_weights", "int8_weights"]).graph
    assert sorted(stored(result)) == [DType.float32, DType.int8, DType.float16]


@pytest.mark.parametrize("name", NARROW)
def test_inside_a_function(name):
    graph = Graph.parse("""
        x = Placeholder(dtype=float32)
        y = PartitionedCall(x, f=&f)
        def f(a: float32):
            w = Const(0.0)
            r = MatMul(a, w)
            return r
    """)
    graph.update(graph.functions["f"]["w"], tensor=W)
    assert NARROW[name] in stored(check(graph, X, passes=[name], tolerance=2e-2))


@pytest.mark.parametrize("name", NARROW)
def test_a_frozen_saved_model(name, tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.w = tf.Variable(normal(64, 1024))
    module.call = tf.function(lambda x: {"y": x @ module.w}, input_signature=[tf.TensorSpec([None, 64])])
    tf.saved_model.save(module, tmp_path / "in", signatures=module.call)
    optihost.optimize(tmp_path / "in", freeze=True, enable=[name]).save(tmp_path / "out")
    before, after = (
        sum(f.stat().st_size for f in (tmp_path / side).rglob("*") if f.is_file()) for side in ("in", "out")
    )
    assert after < before * (0.55 if name == "float16_weights" else 0.3)
    loaded = tf.saved_model.load(tmp_path / "out")
    assert_same([module.call(X["x"])["y"]], [loaded.signatures["serving_default"](x=tf.constant(X["x"]))["y"]], 2e-2)


@pytest.mark.parametrize("weights", [W, np.abs(W) + 1, -np.abs(W)])
def test_quantize_weights_gives_the_old_engines_numbers(weights):
    ours, theirs = both(Graph.parse(PRODUCT, w=weights), X, "quantize_weights", tolerance=1e-6)
    assert {node.name: node.op for node in ours} == {node.name: node.op for node in theirs}
    assert ours["w_quantized_const"].tensor == theirs["w_quantized_const"].tensor


def test_the_old_engine_ruins_a_mask_and_widens_its_own_weights():
    mask = np.where(W > 0, 0, -np.inf).astype(np.float32)
    graph = Graph.parse("y = Exp(w)", w=mask)
    for transforms in ("quantize_weights", "round_weights"):
        assert not np.allclose(tf_run(old(graph, [], ["y"], transforms), {}, ["y"])[0], np.exp(mask), atol=0.5)
        assert_same([np.exp(mask)], tf_run(new(graph, [], ["y"], transforms), {}, ["y"]))
    graph = Graph.parse(PRODUCT, w=W)
    assert len(old(graph, ["x"], ["y"], "quantize_weights fold_constants")) > W.nbytes
    assert len(new(graph, ["x"], ["y"], "quantize_weights fold_constants").to_bytes()) < W.nbytes / 3


@pytest.mark.parametrize("steps", [16, 256])
def test_round_weights_gives_the_old_engines_numbers_but_for_the_largest(steps):
    graph, transforms = Graph.parse(PRODUCT, w=W), f"round_weights(num_steps={steps})"
    result = new(graph, ["x"], ["y"], transforms)
    ours, theirs = result["w"].tensor.numpy(), Graph(old(graph, ["x"], ["y"], transforms))["w"].tensor.numpy()
    np.testing.assert_allclose(ours[W.max() > W], theirs[W.max() > W], atol=1e-6)
    assert ours.max() < W.max() < theirs.max() and len(np.unique(ours)) <= steps
    assert len(zlib.compress(result.to_bytes())) < 0.5 * len(zlib.compress(graph.to_bytes()))
    assert new(result, ["x"], ["y"], transforms).to_bytes() == result.to_bytes()


def test_round_weights_leaves_zeros_alone():
    graph = Graph.parse("y = Neg(w)", w=np.zeros(16, np.float32))
    assert tf_run(old(graph, [], ["y"], "round_weights"), {}, ["y"])[0].all()
    assert not tf_run(new(graph, [], ["y"], "round_weights"), {}, ["y"])[0].any()

"""Layers in 8 bits give nearly the float answers in TensorFlow, for any batch and on any x86 processor."""

import concurrent.futures
import subprocess
import sys
import warnings

import numpy as np
import pytest
from support import environment, tf_run

import optihost
from optihost import Graph
from optihost.runtimes.tensorflow import runtime
from optihost_optimizers.targets import int8_arithmetic

tf = runtime.tensorflow()
from tensorflow.core.protobuf import config_pb2  # noqa: E402
from tensorflow.python.framework import kernels  # noqa: E402

pytestmark = pytest.mark.skipif(
    not kernels.get_registered_kernels_for_op("_FusedQuantizedConv2D").kernel, reason="this TensorFlow has no oneDNN"
)
KERNELS = ("_FusedQuantizedConv2D", "_FusedQuantizedDepthwiseConv2D")
IMAGE, OPEN_IMAGE, SEQUENCE = "?, 14, 14, 32", "?, ?, ?, 32", "?, ?, 32"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


CONSTANTS = {
    "f": normal(3, 3, 32, 32) / 16,
    "g": normal(1, 1, 32, 32) / 6,
    "wide": normal(2, 3, 32, 48) / 14,
    "d": normal(3, 3, 32, 1) / 3,
    "faint": normal(3, 3, 32, 32) / 1e8,
    "b": normal(32),
    "w": normal(32, 32) / 6,
    "heads": normal(32, 4, 8) / 6,
    "table": normal(2048, 32) * np.geomspace(0.01, 1, 2048, dtype="float32")[:, None],
}


def conv(x, weights="f", stride=1, padding='"SAME"', op="Conv2D"):
    return f"{op}({x}, {weights}, strides=[1, {stride}, {stride}, 1], padding={padding})"


def mark(x, low, high):
    return f"FakeQuantWithMinMaxVars({x}, {low:.1f}, {high:.1f})"


def inputs(shape, rows, seed=0, size=14):
    return {
        "x": normal(rows, *{IMAGE: (14, 14), OPEN_IMAGE: (size, size + 1), SEQUENCE: (5 * size,)}[shape], 32, seed=seed)
    }


def parsed(shape, text):
    return Graph.parse(f"x: float32<{shape}>; {text}", **CONSTANTS)


def in_8_bits(graph, samples):
    """With every layer that can be, whether or not that is faster."""

    def quantize_all(graph, item):
        survey = int8_arithmetic.Survey(graph, item)
        int8_arithmetic._rewrite(survey, graph, item, next(survey.ways())[1])

    options = {"target": "tensorflow", "outputs": ["y"], "passes": [], "verify_inputs": samples}
    return optihost.optimize(graph, plugins=[quantize_all], **options).graph


def error(graph, result, feeds):
    [want], [got] = (tf_run(each, feeds, ["y"]) for each in (graph, result))
    assert want.shape == got.shape
    return np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-9)


def sums(graph):
    return sum("Sum" in node.attrs["fused_ops"] for node in graph.nodes(*KERNELS))


FIRST = f"c = {conv('x')}; s = BiasAdd(c, b); "
RESIDUAL = FIRST + f"h = {conv('s', 'g')}; r = Relu6(h); k = {conv('r')}; a = AddV2(k, s); "
NETWORKS = {
    "clipped": (FIRST + f"r = Relu6(s); y = {conv('r', 'wide', 2)}", 2, 0),
    "signed and strided": (FIRST + f"y = {conv('s', 'wide', 2)}", 2, 0),
    "explicit": (FIRST + "y = " + conv("s", "wide", 1, '"EXPLICIT", explicit_paddings=[0,0,2,0,1,3,0,0]'), 2, 0),
    "depthwise": (FIRST + f"k = {conv('s', 'd', op='DepthwiseConv2dNative')}; y = {conv('k', 'g')}", 3, 0),
    "pooled": (
        FIRST + "p = Pad(s, int32[4, 2]{0, 0, 1, 1, 1, 1, 0, 0}); "
        f'm = MaxPool(p, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME"); y = {conv("m")}',
        2,
        0,
    ),
    "residual": (RESIDUAL + f"y = {conv('a', 'g')}", 4, 1),
    "residual of a float layer": (FIRST + f"h = Tanh(s); k = {conv('h')}; a = AddV2(k, s); y = Relu(a)", 2, 1),
    "gated": (
        FIRST
        + f"t = Tanh(s); m = Mul(t, s); k = {conv('m', 'g')}; e = Mul(k, k); h = {conv('e', 'g')}; y = {conv('h')}",
        4,
        0,
    ),
    "residual that is read later": (RESIDUAL + "y = Sub(a, s)", 3, 1),
    "residual that is the input": (FIRST + f"k = {conv('s')}; y = AddV2(k, s)", 2, 1),
    "tiny values": (f"t = Mul(x, 0.0001); y = {conv('t')}", 1, 0),
    "tiny weights": (f"c = {conv('x', 'faint')}; s = BiasAdd(c, b); y = Relu(s)", 1, 0),
    "input that is always zero": (f"m = Sub(x, 9.0); r = Relu(m); c = {conv('r')}; y = BiasAdd(c, b)", 0, 0),
    "fused": (
        'y = _FusedConv2D(x, f, b, num_args=1, TArgs=[float32], strides=[1, 1, 1, 1], padding="VALID", '
        'fused_ops=["BiasAdd", "LeakyRelu"], leakyrelu_alpha=0.6)',
        1,
        0,
    ),
}


@pytest.mark.parametrize("shape", [IMAGE, OPEN_IMAGE])
@pytest.mark.parametrize("name", NETWORKS)
def test_convolutions(name, shape):
    text, layers, fused_sums = NETWORKS[name]
    result = in_8_bits(graph := parsed(shape, text), inputs(shape, 32))
    assert (len(result.nodes(*KERNELS)), sums(result)) == (layers, fused_sums)
    for rows, size in ((0, 14), (1, 14), (3, 9)):
        assert error(graph, result, inputs(shape, rows, 1, size)) < 0.06


@pytest.mark.parametrize("shape", [IMAGE, OPEN_IMAGE])
def test_no_float_is_computed_between_layers(shape):
    result = in_8_bits(parsed(shape, NETWORKS["residual"][0]), inputs(shape, 8))
    assert len(result.nodes("Cast")) == len(result.nodes("_MklQuantizeV2")) == 1
    assert result.nodes("_MklQuantizeV2")[0].outputs[0].shape is not None  # or the cost would leave layers out


@pytest.mark.parametrize(
    "text",
    [
        "p = BatchMatMulV2(x, w); s = BiasAdd(p, b); r = Relu(s); y = BatchMatMulV2(r, w)",
        'y = Einsum(x, heads, equation="abc,cde->adbe")',
        "r = Reshape(x, [-1, 32]); y = MatMul(r, w, transpose_b=true)",
        'r = Reshape(x, [-1, 32]); y = _FusedMatMul(r, w, b, num_args=1, fused_ops=["BiasAdd", "Elu"])',
        "p = BatchMatMulV2(x, w); s = Mul(p, -0.70710678); e = Erfc(s); h = Mul(p, 0.5); y = Mul(h, e)",
    ],
)
def test_products_scale_each_row_in_the_request(text):
    result = in_8_bits(graph := parsed(SEQUENCE, text), inputs(SEQUENCE, 8))
    assert result.nodes(*KERNELS)
    assert not result.nodes("Erfc", "_MklNativeFusedMatMul")
    for rows, size, scale in ((0, 3, 1), (2, 0, 1), (1, 1, 1), (3, 7, 1000)):
        assert error(graph, result, {"x": scale * inputs(SEQUENCE, rows, 1, size)["x"]}) < 0.04
    zeros = {"x": np.zeros((1, 2, 32), "float32")}
    np.testing.assert_allclose(tf_run(result, zeros, ["y"]), tf_run(graph, zeros, ["y"]), atol=0.05)


def test_an_embedding_keeps_the_digits_of_its_small_rows():
    graph = Graph.parse("x: int32<?, ?>; y = GatherV2(table, x, 0)", table=CONSTANTS["table"])
    result = in_8_bits(graph, {"x": np.arange(8).reshape(4, 2)})
    assert len(result.to_bytes()) < 0.3 * len(graph.to_bytes())
    assert 0 < error(graph, result, {"x": [[0, 1, 2]]}) < 0.005


def test_biases_are_corrected_for_rounding():
    """Every weight but the largest is rounded down, and every input is near 1."""
    weights = np.full((1, 1, 32, 32), 0.0035, "float32")
    weights[0, 0, 0] = 1
    graph = Graph.parse(f"x: float32<{IMAGE}>; y = {conv('x', 'g')}", g=weights)
    samples = {"x": 1 + inputs(IMAGE, 8)["x"] / 100}
    assert error(graph, in_8_bits(graph, samples), samples) < 0.01


def test_the_correction_of_a_product_grows_and_shrinks_with_the_row():
    weights = np.full((32, 32), 0.0035, "float32")
    weights[0] = 1
    graph = Graph.parse(f"x: float32<{SEQUENCE}>; y = BatchMatMulV2(x, w)", w=weights)
    x = 1 + inputs(SEQUENCE, 8)["x"] / 100
    result = in_8_bits(graph, {"x": x})
    assert result.nodes(*KERNELS)
    for scale in (0, 1e-3, 1, 1e3):
        assert error(graph, result, {"x": scale * x}) < 0.01


def test_a_request_that_breaks_a_declared_shape_raises():
    """A C program's feeds are not checked. The sum would write past the end of its summand."""
    text = f"one = Slice(x, [0, 0, 0, 0], [1, -1, -1, -1]); s = {conv('one', 'g')}; k = {conv('x')}; y = AddV2(k, s)"
    result = in_8_bits(parsed("1, 14, 14, 32", text), inputs(IMAGE, 8))
    assert sums(result) == 1
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(result.to_bytes()), name="")
        call = session._make_callable_from_options(config_pb2.CallableOptions(feed=["x:0"], fetch=["y:0"]))
        assert call(normal(1, 14, 14, 32))[0].shape == (1, 14, 14, 32)
        for shape in ((1, 7, 28, 32), (2, 14, 14, 32)):
            with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
                call(normal(*shape))


def test_a_quantization_aware_model_needs_no_samples():
    text = (
        f"q = {mark('x', -4, 4)}; c = {conv('q')}; s = BiasAdd(c, b); r = Relu(s); m = {mark('r', 0, 3)}; "
        f"flat = Reshape(m, [-1, 32]); p = MatMul(flat, w); y = {mark('p', -2, 3)}"
    )
    result = in_8_bits(graph := parsed(IMAGE, text), None)
    assert len(result.nodes(*KERNELS)) == 2
    assert not result.nodes("FakeQuantWithMinMaxVars")
    assert error(graph, result, inputs(IMAGE, 2)) < 0.04


def test_requests_may_run_at_once():
    result = in_8_bits(parsed(IMAGE, NETWORKS["residual"][0]), inputs(IMAGE, 8))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(result.to_bytes()), name="")
        requests = [{"x:0": inputs(IMAGE, 1 + seed % 3, seed)["x"]} for seed in range(8)]
        alone = [session.run("y:0", each) for each in requests]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            np.testing.assert_equal(list(pool.map(lambda each: session.run("y:0", each), requests * 25)), alone * 25)


def test_sums_do_not_overflow_without_vnni(tmp_path):
    """Inputs at the top of their range, and weights of one sign, are the worst case."""
    weights = 1 + np.abs(normal(3, 3, 32, 32)) / 10
    text = f"x: float32<{IMAGE}>; c = {conv('x')}; o = {conv('odd', 'h')}; y = AddN(c, o)"
    text = text.replace("o = ", "odd = Slice(x, [0, 0, 0, 0], [-1, -1, -1, 31]); o = ")
    graph, samples = Graph.parse(text, f=weights, h=weights[:, :, 1:]), np.ones((2, 14, 14, 32), "float32")
    in_8_bits(graph, {"x": samples}).save(tmp_path / "small.pb")
    graph.save(tmp_path / "float.pb")
    np.savez(tmp_path / "x.npz", x=samples)
    command = "-m optihost verify float.pb small.pb --outputs y --verify-inputs x.npz --tolerance 0.01"
    done = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        env=environment(ONEDNN_MAX_CPU_ISA="AVX2"),
        capture_output=True,
    )
    assert done.returncode == 0, done


@pytest.mark.usefixtures("eight_bits_win")
def test_a_served_model_is_small_and_says_what_stayed(tmp_path):
    weights = {f"w{number}": normal(512, 512, seed=number) / 23 for number in range(2)}
    text = "x: float32<?, 16, 512>; a = BatchMatMulV2(x, w0); r = Tanh(a); c = BatchMatMulV2(r, w1); t = Tanh(c); "
    graph = Graph.parse(text + "kept = BatchMatMulV2(t, v); y = Neg(kept)", v=normal(512, 8), **weights)
    result = optihost.optimize(
        graph,
        as_saved_model=True,
        inputs=["x"],
        outputs=["y"],
        target="serving",
        enable=["int8_arithmetic"],
        settings={"int8_arithmetic.exclude": ["kept"]},
        verify_inputs={"x": normal(32, 16, 512)},
        verify=True,
    )
    figures = result.report.figures
    assert figures["Layers in float"] == [{"layer": "kept", "reason": "it was excluded"}]
    assert figures["8-bit arithmetic"]["layers_in_8_bits"] == 2
    assert 0 < figures["8-bit arithmetic"]["error"] < 0.05
    assert len(result.to_bytes()) < 50_000 < result.report.after.bytes < 0.3 * len(graph.to_bytes())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tensorflow"}, "--verify-inputs"),
        ({"verify_inputs": inputs(IMAGE, 4)}, "--target serving"),
        ({"target": "tensorflow", "verify_inputs": inputs(IMAGE, 1)}, "at least two samples"),
    ],
)
def test_what_is_missing_is_named(options, message):
    with pytest.raises(optihost.InputError, match=message):
        optihost.optimize(parsed(IMAGE, f"y = {conv('x')}"), enable=["int8_arithmetic"], **options)


@pytest.mark.usefixtures("eight_bits_win")
def test_a_signature_that_no_sample_fits_is_checked_too(tmp_path):
    """Both call one function. The second feeds it values far beyond the ranges of the samples."""

    @tf.function(input_signature=[tf.TensorSpec([None, 14, 14, 32])], experimental_attributes={"_noinline": True})
    def layer(x):
        return tf.nn.conv2d(x, CONSTANTS["f"], 1, "SAME")

    functions = {"serving_default": lambda x: {"y": layer(x)}, "loud": lambda raw: {"y": layer(raw * 100)}}
    traced = {key: tf.function(each).get_concrete_function(*layer.input_signature) for key, each in functions.items()}
    tf.saved_model.save(tf.Module(), str(tmp_path / "in"), traced)
    options = {"target": "serving", "enable": ["int8_arithmetic"], "verify_inputs": inputs(IMAGE, 32), "tolerance": 0.3}
    with warnings.catch_warnings(action="ignore", category=optihost.OptihostWarning):
        optihost.optimize(tmp_path / "in", **options).save(tmp_path / "out")
    raw = tf.constant(inputs(IMAGE, 2, seed=1)["x"])
    got, want = tf.saved_model.load(str(tmp_path / "out")).signatures["loud"](raw=raw)["y"], layer(raw * 100)
    assert np.abs(got - want).max() < 0.3 * np.abs(want).max()
    alone = optihost.optimize(tmp_path / "in", signatures=["serving_default"], **options)
    assert alone.report.figures["8-bit arithmetic"]["layers_in_8_bits"] == 1

import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, check, tf_run

import optihost
from optihost import Graph

CONV = 'Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME")'
IMAGE = (2, 4, 4, 3)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def parse(text, x, **constants):
    dims = ", ".join(["?", *map(str, x.shape[1:])])
    return Graph.parse(f"x = Placeholder(dtype={x.dtype.name}, shape=<{dims}>)\n{text}", **constants)


def ops(graph):
    return [node.op for node in graph if node.op not in ("Const", "Placeholder")]


ON_CPU = ' @ "/device:CPU:0"'


def lower(text, x, outputs=("y",), **constants):
    return check(parse(text, x, **constants), {"x": x}, outputs, target="tensorflow", tolerance=1e-5)


def assert_stays(graph, outputs=("y",), **options):
    options = {"target": "tensorflow"} | options
    assert ops(optihost.optimize(graph.to_bytes(), outputs=outputs, **options).graph) == ops(graph)


@pytest.mark.parametrize("activation", ["Relu(a)", "Relu6(a)", "Elu(a)", "LeakyRelu(a, alpha=1.5)", "Identity(a)"])
def test_convolution(activation):
    x = random(*IMAGE)
    x[0, 0, 0, 0] = np.nan
    conv = 'Conv2D(x, w, strides=[1, 1, 1, 1], dilations=[1, 2, 2, 1], padding="VALID")'
    text, constants = f"p = {conv}#; a = BiasAdd(p, b)#; r = {activation}#; y = Neg(r)", {"w": random(2, 2, 3, 5)}
    assert ops(lower(text.replace("#", ON_CPU), x, b=random(5), **constants)) == ["_FusedConv2D", "Neg"]
    # Unplaced, it may meet a GPU, whose kernel has only Relu.
    assert ("_FusedConv2D" in ops(lower(text.replace("#", ""), x, b=random(5), **constants))) == (
        activation == "Relu(a)"
    )


@pytest.mark.parametrize(
    ("activation", "device", "is_fused"),
    [
        ("Relu(a)", "", True),
        ("LeakyRelu(a, alpha=0.7)", ON_CPU, True),
        ("LeakyRelu(a, alpha=0.7)", "", False),
        ("Tanh(a)", ON_CPU, False),
        ("Sigmoid(a)", "", False),
    ],
)
def test_a_product_is_fused_as_far_as_tensorflow_2_15_has_a_kernel_on_each_device(activation, device, is_fused):
    text = f"p = MatMul(x, w){device}; a = BiasAdd(p, b){device}; y = {activation}{device}"
    expected = ["_FusedMatMul"] if is_fused else ["MatMul", "BiasAdd", activation.partition("(")[0]]
    assert ops(lower(text, random(2, 3), w=random(3, 5), b=random(5))) == expected


@pytest.mark.parametrize("product", ["MatMul(n, w)", CONV.replace("x", "n")])
def test_a_fused_product_does_not_run_again_for_a_control_edge(product):
    shape, w = ((2, 3), random(3, 5)) if "MatMul" in product else (IMAGE, random(1, 1, 3, 5))
    text = f"""x = Placeholder(dtype=float32); ok = Placeholder(dtype=bool, shape=<>); sure = Assert(ok, ok)
        n = Neg(x, ^sure); p = {product}; a = BiasAdd(p, b); y = Relu(a); z = Sin(x, ^y)"""
    graph = Graph.parse(text.replace("float32", f"float32, shape=<{'?, ' * (len(shape) - 1)}3>"), w=w, b=random(5))
    graph = check(graph, {"x": random(*shape), "ok": True}, ("y", "z"), target="tensorflow", tolerance=1e-5)
    assert ops(graph) == ["Assert", "Neg", f"_Fused{product.partition('(')[0]}", "Sin"]
    with pytest.raises(Exception, match="assertion failed"):
        tf_run(graph, {"x": random(*shape), "ok": False}, ["z"])


@pytest.mark.parametrize(
    "layer",
    [
        "p = MatMul(n, w); y = Mul(p, b)",
        'e = ExpandDims(n, 0); p = Einsum(e, w, equation="abc,cd->abd"); y = AddV2(p, b)',
    ],
)
def test_a_scaled_or_flattened_product_does_not_run_again_for_a_control_edge(layer):
    text = f"""x = Placeholder(dtype=float32, shape=<?, ?>); ok = Placeholder(dtype=bool, shape=<>)
        sure = Assert(ok, ok); n = Neg(x, ^sure); {layer}; z = Sin(x, ^y)"""
    graph, x = Graph.parse(text, w=random(256, 256), b=random(256)), random(2, 256)
    graph = check(graph, {"x": x, "ok": True}, ("y", "z"), target="tensorflow", tolerance=1e-4)
    assert "Mul" not in ops(graph)
    assert sum(op in ("MatMul", "_FusedMatMul", "Einsum") for op in ops(graph)) == 1
    with pytest.raises(Exception, match="assertion failed"):
        tf_run(graph, {"x": x, "ok": False}, ["z"])


def test_a_product_that_is_itself_a_control_input_is_not_fused():
    text = """x: float32<?, ?>; ok: bool<>; sure = Assert(ok, ok); n = Neg(x, ^sure)
        p = MatMul(n, w); y = BiasAdd(p, b); z = Sin(x, ^p)"""
    graph, feeds = Graph.parse(text, w=random(4, 4), b=random(4)), {"x": random(2, 4), "ok": True}
    assert "_FusedMatMul" not in ops(check(graph, feeds, ("y", "z"), target="tensorflow", passes=["fuse_activations"]))


def test_explicit_padding_is_carried_over():
    text = (
        'q = Pad(x, amounts); p = Conv2D(q, w, strides=[1, 2, 2, 1], padding="VALID"); a = BiasAdd(p, b); y = Relu(a)'
    )
    amounts = np.int32([[0, 0], [1, 1], [2, 0], [0, 0]])
    assert ops(lower(text, random(2, 4, 4, 8), amounts=amounts, w=random(3, 3, 8, 5), b=random(5))) == ["_FusedConv2D"]


def test_only_the_bias_is_fused():
    text, constants = "p = MatMul(x, w); a = BiasAdd(p, b); y = Relu(a)", {"w": random(3, 5), "b": random(5)}
    assert ops(lower(text, random(2, 3), ["y", "a"], **constants)) == ["_FusedMatMul", "Relu"]
    assert ops(lower(text.replace("Relu", "Sin"), random(2, 3), **constants)) == ["_FusedMatMul", "Sin"]


def test_what_is_not_fused():
    text, x, w, b = f"p = {CONV}; a = BiasAdd(p, b); y = Relu(a)", random(*IMAGE), random(2, 2, 3, 3), random(3)
    assert_stays(parse(text, x, w=w, b=b), target="portable")
    assert_stays(parse(text, x, w=w, b=b), ["y", "p"])
    assert_stays(parse(text, x, w=w, b=b), device_type="GPU")
    assert_stays(parse(text.replace(CONV, CONV + ' @ "/device:GPU:0"'), x, w=w, b=b))
    assert_stays(parse(text, x, w=random(2, 2, 1, 3), b=b), disable=["use_depthwise", "keep_groups_unfused"])
    assert_stays(parse(text, x, w=w, b=random(1)))
    assert_stays(parse(text, x.astype(np.float16), w=w.astype(np.float16), b=b.astype(np.float16)))
    assert_stays(parse(text.replace("Relu(a)", "AddV2(a, x)"), x, w=w, b=b))
    channels_first = parse(text.replace('"SAME"', '"SAME", data_format="NCHW"'), random(2, 3, 3, 3), w=w, b=b)
    assert_stays(channels_first, disable=["convert_layout"])


def test_nothing_is_fused_for_xla():
    text = """
        x = Placeholder(dtype=float32, shape=<?, 2>)
        y = PartitionedCall(x, f=&f, _XlaMustCompile=true)
        def f(a: float32):
            p = MatMul(a, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
            r = BiasAdd(p, float32[2]{1.0, 2.0})
            return r
    """
    for source, is_fused in ((text, False), (text.replace(", _XlaMustCompile=true", ""), True)):
        graph = check(source, {"x": random(3, 2)}, passes=["fuse_activations"], target="tensorflow", tolerance=1e-5)
        assert ("_FusedMatMul" in graph.op_counts()) == is_fused


def test_the_fused_kernels_exist_with_onednn():
    chosen = "test_product or test_explicit_padding or test_only_the_bias"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_weights_are_stored_transposed():
    graph = lower("y = MatMul(x, w, transpose_b=true)", random(2, 3), w=random(5, 3))
    assert (graph["y"].attrs["transpose_b"], graph["y"].inputs[1].shape) == (False, (3, 5))
    text = "y = MatMul(x, w, transpose_b=true); z = MatMul(y, w)"
    assert lower(text, random(2, 3), ["z", "y"], w=random(5, 3))["y"].attrs["transpose_b"]


def test_a_batch_is_multiplied_once():
    assert ops(lower("y = BatchMatMulV2(x, w, adj_y=true)", random(2, 4, 3), w=random(5, 3))) == ["Einsum"]
    assert_stays(parse("y = BatchMatMulV2(x, w)", random(2, 4, 3), w=random(2, 3, 5)))
    assert_stays(parse("y = BatchMatMulV2(x, w, adj_x=true)", random(2, 3, 4), w=random(3, 5)))


def test_a_transposed_operand_is_transposed_once():
    text = "t = Transpose(x, [0, 2, 3, 1]); y = BatchMatMulV2(t, w, adj_x=true)"
    graph = lower(text, random(2, 3, 4, 5), w=random(4, 5, 2))
    assert (ops(graph), graph["y"].attrs["adj_x"]) == (["Transpose", "BatchMatMulV2"], False)
    assert lower(text, random(2, 3, 4, 5), ["y", "t"], w=random(4, 5, 2))["y"].attrs["adj_x"]


@pytest.mark.parametrize("op", ["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"])
def test_every_batched_product_takes_a_transposed_key_as_it_is(op):
    text = f"t = Transpose(x, [0, 2, 1, 3]); n = Neg(x); u = Transpose(n, [0, 2, 1, 3]); y = {op}(u, t, adj_y=true)"
    types = ", Ta=float32, Tb=float32, Tout=float32)" if op.endswith("3") else ")"
    product = lower(text[:-1] + types, random(2, 3, 4, 5))["y"]
    assert (product.attrs["adj_y"], product.inputs[1].node.inputs[1].constant.tolist()) == (False, [0, 2, 3, 1])


def test_an_einsum_takes_its_operands_in_the_order_of_its_result():
    for result, expected in (("acbe", "abcd,aecd->acbe"), ("aceb", "aecd,abcd->aceb")):
        graph = lower(f'n = Tanh(x); y = Einsum(x, n, equation="aecd,abcd->{result}")', random(2, 3, 4, 5))
        assert graph["y"].attrs["equation"] == expected


@pytest.mark.parametrize(
    ("equation", "x", "w", "b", "is_fused"),
    [
        ("abc,cde->abde", (2, 3, 256), (256, 4, 64), (4, 64), True),
        ("acbd,cde->abe", (2, 4, 3, 64), (4, 64, 256), (256,), True),
        ("abc,cde->abde", (2, 3, 256), (256, 4, 64), (64,), False),
        ("abc,cde->abed", (2, 3, 256), (256, 16, 16), (16, 16), False),
        ("abc,cd->abd", (2, 3, 16), (16, 16), (16,), False),
    ],
)
def test_a_large_einsum_is_fused_with_its_bias(equation, x, w, b, is_fused):
    text = f'p = Einsum(x, w, equation="{equation}"); y = AddV2(p, b)'
    graph = parse(text, random(*x), w=random(*w) / 16, b=random(*b))
    result = check(graph, [{"x": random(size, *x[1:])} for size in (2, 0)], target="tensorflow", tolerance=1e-5)
    assert ("_FusedMatMul" in ops(result)) == is_fused


@pytest.mark.parametrize(
    ("text", "x", "w", "expected"),
    [
        ("y = MatMul(x, w)", (5, 512), (512, 512), ["MatMul", "Slice"]),
        ("p = MatMul(x, w); a = BiasAdd(p, b); y = Relu(a)", (5, 512), (512, 512), ["_FusedMatMul", "Slice"]),
        ("y = BatchMatMulV2(x, w)", (2, 3, 512), (512, 512), ["Einsum", "Slice"]),
        (
            f"p = {CONV}; a = BiasAdd(p, b); y = AddV2(a, x)",
            (1, 2, 2, 512),
            (1, 1, 512, 512),
            ["Conv2D", "BiasAdd", "Slice", "AddV2"],
        ),
        (f"y = {CONV}", (1, 2, 2, 512), (2, 1, 256, 512), ["Conv2D"]),
        ("y = MatMul(x, w)", (5, 512), (512, 520), ["MatMul"]),
        ("y = MatMul(x, w)", (5, 64), (64, 512), ["MatMul"]),
        ("p = MatMul(x, w); y = MatMul(p, w)", (5, 512), (512, 512), ["MatMul", "MatMul"]),
    ],
)
def test_weights_whose_rows_would_share_cache_sets_are_widened(text, x, w, expected):
    graph = lower(text, random(*x), w=random(*w) / 32, b=random(512))
    assert ops(graph) == expected
    assert optihost.optimize(graph, outputs=["y"], target="tensorflow").to_bytes() == graph.to_bytes()


@pytest.mark.parametrize("module", ["keras", "tf_keras"])
def test_a_layer_norm_takes_few_passes_and_loses_no_digits(module):
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    layer, x = pytest.importorskip(module).layers.LayerNormalization(), random(2, 3, 64)
    layer.build(x.shape)
    layer.set_weights([random(64), random(64)[::-1]])
    traced = tf.function(layer, autograph=False).get_concrete_function(tf.TensorSpec([None, None, 64], name="x"))
    frozen = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    [name] = [node.name for node in frozen.node if node.op == "Placeholder"]
    result = check(frozen, [{name: x}, {name: x[:0]}], ["Identity"], target="tensorflow", tolerance=1e-5)
    assert ops(result)[:9] == ["Mean", "Sub", "Square", "Mean", "AddV2", "Rsqrt", "Mul", "Mul", "AddV2"]

    far = (x + 1000).astype(np.float64)
    exact = (far - far.mean(-1, keepdims=True)) / np.sqrt(far.var(-1, keepdims=True) + 1e-3) * random(64) + random(64)[
        ::-1
    ]
    old, new = (abs(tf_run(each, {name: x + 1000}, ["Identity"])[0] - exact).max() for each in (frozen, result))
    assert new < 1.5 * old


FEED_FORWARD = """
    p = MatMul(x, w); r = Reshape(p, [-1, 2, 4]); a = BiasAdd(r, b); s = Sigmoid(a); h = Mul(a, 0.5); m = Mul(h, s)
    y = Reshape(m, [-1, 4])
"""


def test_a_reshape_sinks_past_a_bias_and_an_activation_to_meet_the_next():
    def reshapes(text, outputs=("y",), b=4):
        graph = parse(text, random(2, 3), w=random(3, 4), b=random(b))
        return ops(check(graph, {"x": random(2, 3)}, outputs, passes=["sink_reshapes"]))

    assert reshapes(FEED_FORWARD)[-3:] == ["Mul", "Reshape", "Reshape"]
    assert reshapes(FEED_FORWARD, ["y", "s"])[1] == "Reshape"
    assert reshapes(FEED_FORWARD.replace("2, 4]", "4, 2]"), b=2)[1] == "Reshape"
    assert reshapes(FEED_FORWARD.replace("0.5", "float32[2, 1]{1.0, 2.0}"))[1] == "Reshape"


@pytest.mark.parametrize(("last", "op"), [("Greater(a, 0.5)", "Greater"), ("Cast(a, DstT=float64)", "Cast")])
def test_a_reshape_sinks_past_an_op_that_changes_the_type(last, op):
    text = f"p = MatMul(x, w); r = Reshape(p, [-1, 2, 4]); a = BiasAdd(r, b); m = {last}; y = Reshape(m, [-1, 4])"
    graph = parse(text, random(2, 3), w=random(3, 4), b=random(4))
    assert ops(check(graph, {"x": random(2, 3)}, ("y",), passes=["sink_reshapes"]))[-3:] == [op, "Reshape", "Reshape"]


def test_a_convolution_in_one_dimension_is_fused():
    text = f"e = ExpandDims(x, 1); p = {CONV.replace('(x', '(e')}; s = Squeeze(p, squeeze_dims=[1]); "
    graph = lower(text + "a = BiasAdd(s, b); y = Relu(a)", random(2, 5, 3), w=random(1, 2, 3, 4), b=random(4))
    assert ops(graph) == ["ExpandDims", "_FusedConv2D", "Squeeze"]


RESIDUAL = f"""
    p = {CONV}; r = Relu(p); q = Conv2D(r, u, strides=[1, 1, 1, 1], padding="SAME"); a = BiasAdd(q, b)
    s = AddV2(a, x); t = Relu(s)
    y = Conv2D(t, u, strides=[1, 2, 3, 1], padding="VALID"); z = Conv2D(t, v, strides=[1, 2, 3, 1], padding="SAME")
"""


def hoist(text, size=6, kernel=3, outputs=("y", "z")):
    x = random(2, size, size, 3)
    graph = parse(text, x, w=random(kernel, kernel, 3, 3), u=random(1, 1, 3, 3), v=random(1, 1, 3, 2), b=random(3))
    result = check(graph, {"x": x}, outputs, passes=["hoist_strides"], target="tensorflow", tolerance=1e-5)
    return [node.attrs["strides"][1] for node in result.nodes("Conv2D")]


@pytest.mark.parametrize(("size", "kernel"), [(6, 3), (7, 3), (6, 2), (5, 1)])
def test_a_stride_moves_up_a_residual_block(size, kernel):
    assert hoist(RESIDUAL, size, kernel) == [2, 1, 1, 1]


def test_a_stride_stops_where_all_pixels_are_needed():
    assert hoist(RESIDUAL, outputs=["y", "z", "r"]) == [1, 2, 1, 1]
    assert hoist(RESIDUAL, outputs=["y", "z", "t"]) == [1, 1, 2, 2]
    assert hoist(RESIDUAL.replace("Conv2D(t, v", "Conv2D(t, w")) == [1, 1, 2, 2]
    assert hoist(RESIDUAL.replace('3, 1], padding="SAME"', '2, 1], padding="SAME"')) == [1, 1, 2, 2]
    assert hoist(RESIDUAL.replace("AddV2(a, x)", "AddV2(a, b)")) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("text", "shape", "w", "target"),
    [
        ("p = MatMul(k, w); a = BiasAdd(p, b); y = Relu(a)", "?, ?", (512, 512), "tensorflow"),
        ("p = MatMul(k, w); a = BiasAdd(p, b); y = AddV2(a, k)", "?, ?", (512, 512), "tensorflow"),
        ("p = MatMul(k, w); a = BiasAdd(p, b); y = Mul(a, 3.0)", "?, ?", (512, 512), "portable"),
        ("p = MatMul(k, w); y = Mul(p, b)", "?, ?", (512, 512), "portable"),
        ('p = Einsum(k, w, equation="abc,cd->abd"); y = AddV2(p, b)', "?, ?, 512", (512, 512), "tensorflow"),
        (FEED_FORWARD.replace("(x", "(k").replace("4]", "512]"), "?, ?", (3, 512), "portable"),
    ],
)
def test_a_layer_behind_a_check_is_not_computed_twice(text, shape, w, target):
    head = f'x = Placeholder(dtype=float32, shape=<{shape}>); k = CheckNumerics(x, message="k"); '
    graph = Graph.parse(head + text, w=random(*w), b=random(512))
    result = optihost.optimize(graph, outputs=["y"], target=target).graph
    assert result.to_bytes() != graph.to_bytes()
    assert len(result.nodes("MatMul", "_FusedMatMul", "Einsum")) == 1, result.to_text()

"""Each exporter's layers are found, and what a composite says that it computes is what TensorFlow computes."""

import functools
import math

import numpy as np
import pytest
from support import tf_run

import optihost
from optihost import Graph, composites
from optihost.composites import Attention, Dense, Gelu, LayerNorm, RMSNorm, Swish
from optihost.patterns import op, rule, var

KINDS = (Dense, LayerNorm, RMSNorm, Gelu, Swish, Attention)
WIDTH = 8
RANDOM = np.random.default_rng(0)
FEEDS = {
    "x": RANDOM.normal(1, 2, (2, 5, WIDTH)).astype(np.float32),
    "mask": np.float32([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]]),
}


def keras_model(keras, rms):
    layers = keras.layers
    x, mask = keras.Input((None, WIDTH)), keras.Input((None, None), dtype="bool")
    h = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, dropout=0.1)(x, x, attention_mask=mask))
    h = layers.LayerNormalization(epsilon=1e-12)(h + layers.MultiHeadAttention(2, 4)(h, h, use_causal_mask=True))
    h = layers.LayerNormalization(center=False, epsilon=1e-6)(layers.Dense(12, activation="gelu")(h))
    h = layers.Dense(6, activation="swish", use_bias=False)(layers.Attention()([h, h]))
    h = layers.Dense(3, activation="relu")(layers.GlobalAveragePooling1D()(rms(h)))
    model = keras.Model([x, mask], h)
    model.set_weights([RANDOM.uniform(-0.5, 1, each.shape) for each in model.weights])
    return lambda x, mask: model([x, mask[:, None, :] * mask[:, :, None] > 0])


def keras_3(tf):
    import keras

    return keras_model(keras, keras.layers.RMSNormalization()), [11, 3, 1, 1, 1, 3]


def keras_2(tf):
    return keras_model(pytest.importorskip("tf_keras"), lambda x: x), [11, 3, 0, 1, 1, 3]


def stored(make):
    return functools.cache(lambda name, *shape: make(RANDOM.uniform(-0.5, 1, shape).astype(np.float32)))


def hugging_face(tf):
    """A block of GPT-2 and the norm of T5, op for op."""
    weights = stored(tf.Variable)

    def dense(name, x, size):
        flat = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), weights(name, x.shape[-1], size)) + weights(name, 1, size)
        return tf.reshape(flat, [tf.shape(x)[0], tf.shape(x)[1], size])

    def heads(x):
        return tf.transpose(tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 2, 4]), [0, 2, 1, 3])

    def model(x, mask):
        query, key, value = map(heads, tf.split(dense("all", x, 3 * WIDTH), 3, axis=2))
        scores = tf.matmul(query, key, transpose_b=True) / tf.sqrt(tf.cast(4, tf.float32))
        causal = tf.linalg.band_part(tf.ones([tf.shape(x)[1]] * 2), -1, 0)
        scores = scores * causal - 1e4 * (1 - causal) + (1 - mask[:, None, None]) * -1e4
        h = tf.transpose(tf.identity(tf.nn.softmax(scores + 1e-9), "dropout") @ value, [0, 2, 1, 3])
        h = x + tf.reshape(h, [tf.shape(x)[0], tf.shape(x)[1], WIDTH])
        h = dense("up", weights("rms", WIDTH) * (h * tf.math.rsqrt(tf.reduce_mean(h**2, -1, True) + 1e-6)), 12)
        slope, cubic = tf.sqrt(2.0 / tf.cast(math.pi, tf.float32)), tf.cast(0.044715, tf.float32)
        h = h * (0.5 * (1.0 + tf.tanh(slope * (h + cubic * tf.pow(h, 3)))))
        h = 0.5 * h * (1.0 + tf.tanh(h * 0.7978845608 * (1.0 + cubic * h * h)))
        h = h * (0.5 * (1.0 + tf.math.erf(h / tf.cast(tf.sqrt(2.0), tf.float32))))
        return dense("down", h * tf.sigmoid(1.702 * h), 3)

    return model, [3, 0, 1, 3, 1, 1]


def version_1(tf, variable=None):
    """The spellings of the first BERT, of tf.contrib, and of people who write their own."""
    weights = stored(variable or tf.Variable)

    def model(x, mask):
        mean = tf.reduce_mean(x, [2], True)
        variance = tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)), [2], True)
        h = tf.nn.batch_normalization(x, mean, variance, weights("beta", WIDTH), weights("gamma", WIDTH), 1e-12)
        scores = tf.multiply(tf.matmul(x, -x, transpose_b=True), 0.3) + (1.0 - mask[:, None]) * -10000.0
        flat = tf.nn.softmax(tf.reshape(scores, [tf.size(scores) // tf.shape(scores)[2], tf.shape(scores)[2]]))
        h = tf.matmul(tf.reshape(flat, tf.shape(scores)), h)
        h = (h - tf.reduce_mean(h, -1, True)) / tf.sqrt(tf.math.reduce_variance(h, -1, True) + 1e-5)
        mean, variance = tf.nn.moments(h, [2], keepdims=True)  # as Keras 3.11 has it
        inverse = tf.math.rsqrt(variance + 1e-3) * weights("gamma", WIDTH)
        h = h * inverse + (-mean * inverse + weights("beta", WIDTH))
        h = tf.nn.bias_add(tf.matmul(tf.reduce_max(h, 1), weights("w", 4, WIDTH), transpose_b=True), weights("b", 4))
        return tf.matmul(h * (1.0 + tf.math.erf(h * 0.70710678)) * 0.5, weights("last", 4, 4))

    return model, [2, 3, 0, 1, 0, 1]


@pytest.fixture(scope="module", params=[keras_3, keras_2, hugging_face, version_1])
def exported(request):
    """A graph with variables, the same frozen, and the expected counts."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model, counts = request.param(tf)
    specs = tf.TensorSpec([None, None, WIDTH], name="x"), tf.TensorSpec([None, None], name="mask")
    traced = tf.function(model, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(traced)
    return Graph.load(traced.graph.as_graph_def()), Graph.load(frozen.graph.as_graph_def()), counts


def counted(graph):
    return [len(composites.find(graph, kind)) for kind in KINDS]


def masked(scores, masks, given):
    for mask in masks:
        value, fill = given(mask.value), given(mask.fill)
        if mask.kind in ("keep", "drop"):
            scores = np.where(value == (mask.kind == "keep"), scores, fill)
        else:
            scores = getattr(np, mask.kind)(scores, value)
    return scores


def computed(it, given):
    """What the documentation says that a composite computes."""
    if isinstance(it, Attention):
        query, key, value = (
            given(getattr(it, name)).transpose(getattr(it, f"{name}_axes")) for name in ("query", "key", "value")
        )
        scores = masked(it.scale * query @ key.swapaxes(-1, -2), [m for m in it.masks if not m.after_softmax], given)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        weights = masked(powers / powers.sum(-1, keepdims=True), [m for m in it.masks if m.after_softmax], given)
        return (weights @ value).transpose(np.argsort(it.output_axes))
    x = given(it.x).astype(np.float64)
    if isinstance(it, Dense):
        result = np.einsum(it.equation, x, given(it.weights)) + given(it.bias, 0)
        return {None: result, "Relu": np.maximum(result, 0)}[it.activation]
    if isinstance(it, Swish):
        return x / (1 + np.exp(-it.beta * x))
    if isinstance(it, Gelu):
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return x * (1 + (np.tanh(inner) if it.approximate else np.vectorize(math.erf)(x / math.sqrt(2)))) / 2
    x = x - x.mean(it.axes, keepdims=True) if isinstance(it, LayerNorm) else x
    result = x / np.sqrt((x * x).mean(it.axes, keepdims=True) + it.epsilon) * given(it.gamma, 1)
    return result + given(getattr(it, "beta", None), 0)


def assert_true_to_tensorflow(graph):
    found = [each for kind in KINDS for each in composites.find(graph, kind)]
    parts = [part for each in found for part in vars(each).values()]
    parts += [part for each in found for mask in getattr(each, "masks", ()) for part in mask]
    names = sorted({part.name for part in parts if isinstance(part, optihost.Value)})
    values = dict(zip(names, tf_run(graph, FEEDS, names), strict=True))
    for each in found:
        expected = computed(each, lambda value, missing=None: missing if value is None else values[value.name])
        np.testing.assert_allclose(values[each.output.name], expected, rtol=1e-4, atol=1e-4, err_msg=str(each))
        assert type(each).at(each.output) == each
        assert each.nodes[-1] == each.output.node


def test_as_exported(exported):
    live, frozen, counts = exported
    assert counted(live) == counted(frozen) == counts
    assert_true_to_tensorflow(frozen)


@pytest.mark.parametrize("target", ["portable", "tensorflow", "onnx", "tflite"])
def test_after_optimizing(exported, target):
    live, frozen, counts = exported
    live, frozen = (optihost.optimize(graph, outputs=["Identity"], target=target).graph for graph in (live, frozen))
    assert counted(live) == counted(frozen) == counts
    assert_true_to_tensorflow(frozen)


def test_inside_the_functions_of_a_saved_model(tmp_path):
    """There the shapes of the weights are unknown."""
    import tensorflow as tf

    model, counts = keras_3(tf)
    module = tf.Module()
    module.serve = tf.function(model, input_signature=[tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None, None])])
    module.weights = list(module.serve.get_concrete_function().variables)
    tf.saved_model.save(module, str(tmp_path), signatures={})
    graph = optihost.optimize(tmp_path, passes=[]).graph
    # In some releases of Keras, the gradient of swish names the product before it, which is then no part of any layer.
    counts[0] -= sum("_grappler_do_not_remove" in node.attrs for node in graph.nodes("BatchMatMulV2"))
    assert counted(graph) == counts


def test_a_version_1_graph_with_reference_variables():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        model, counts = version_1(tf, functools.partial(tf.compat.v1.Variable, use_resource=False))
        model(*(tf.compat.v1.placeholder(tf.float32, shape) for shape in ([None, None, WIDTH], [None, None])))
    assert counted(Graph.load(graph.as_graph_def())) == counts


def parse(text):
    vectors = {name: RANDOM.uniform(1, 2, 4).astype(np.float32) for name in ("g", "b")}
    inputs = "".join(f"{name} = Placeholder(dtype=float32, shape=<?, 4, 4>)\n" for name in "xuv")
    constants = {"w": np.eye(4, dtype=np.float32), "column": vectors["g"][:, None], **vectors}
    return Graph.parse(inputs + text, **constants)


NORM = (
    "m = Mean(x, [2], keep_dims=true); c = Sub(x, m); s = Square(c); n = Mean(s, [-1], keep_dims=true); "
    "e = AddV2(n, 0.001); r = Rsqrt(e); i = Mul(r, g); "
)
LAYER_NORM, SPREAD_NORM = NORM + "y = Mul(c, i)", NORM + "p = Mul(x, i); q = Mul(m, i); d = Sub(b, q); y = AddV2(p, d)"
RMS_NORM = "s = Mul(x, x); n = Mean(s, [2], keep_dims=true); e = AddV2(n, 0.001); r = Sqrt(e); y = RealDiv(x, r)"
GELU = "s = Mul(x, 0.70710678); e = Erf(s); t = AddV2(e, 1.0); h = Mul(x, 0.5); y = Mul(h, t)"
SWISH = "s = Sigmoid(x); y = Mul(x, s)"
ATTENTION = "s = BatchMatMulV2(x, u, adj_y=true); t = Mul(s, 0.5); p = Softmax(t); y = BatchMatMulV2(p, v)"
DENSE = "y = BatchMatMulV2(x, w)"


@pytest.mark.parametrize(
    ("kind", "text", "changes"),
    [
        (LayerNorm, LAYER_NORM, {"[2]": "[1]"}),
        (LayerNorm, LAYER_NORM, {"[2]": "[0]", "[-1]": "[0]", "(r, g)": "(r, 1.0)"}),
        (LayerNorm, LAYER_NORM, {"[2], keep_dims=true": "[2]"}),
        (LayerNorm, LAYER_NORM, {"Square": "Abs"}),
        (LayerNorm, LAYER_NORM, {"Mean(x": "Mean(u"}),
        (LayerNorm, LAYER_NORM, {"Mul(c, i)": "Mul(x, i)"}),
        (LayerNorm, LAYER_NORM, {"Rsqrt": "Sqrt"}),
        (LayerNorm, LAYER_NORM, {"(r, g)": "(r, column)"}),
        (LayerNorm, LAYER_NORM, {"0.001": "g"}),
        (LayerNorm, SPREAD_NORM, {"Mul(m, i)": "Mul(m, r)"}),
        (LayerNorm, SPREAD_NORM, {"Sub(b, q)": "Sub(q, b)"}),
        (LayerNorm, SPREAD_NORM, {"Sub(b, q)": "Sub(u, q)"}),
        (RMSNorm, RMS_NORM, {"Mean": "Sum"}),
        (RMSNorm, RMS_NORM, {"Mul(x, x)": "Mul(x, u)"}),
        (RMSNorm, RMS_NORM, {"RealDiv(x, r)": "RealDiv(r, x)"}),
        (RMSNorm, RMS_NORM, {RMS_NORM: LAYER_NORM}),
        (Gelu, GELU, {"0.70710678": "0.7"}),
        (Gelu, GELU, {"0.70710678": "-0.70710678"}),
        (Gelu, GELU, {"0.5": "0.50001"}),
        (Gelu, GELU, {"Mul(x, 0.5)": "Mul(u, 0.5)"}),
        (Gelu, GELU, {"AddV2": "Sub"}),
        (Gelu, GELU, {"0.5": "float32[1, 1, 1, 1]{0.5}"}),
        (Swish, SWISH, {"Mul(x": "Mul(u"}),
        (Swish, SWISH, {"Mul": "RealDiv"}),
        (Attention, ATTENTION, {"(p, v)": "(p, v, adj_x=true)"}),
        (Attention, ATTENTION, {"(p, v)": "(v, p)"}),
        (Attention, ATTENTION, {"Mul(s, 0.5)": "Tanh(s)"}),
        (Attention, ATTENTION, {"BatchMatMulV2(p, v)": "Mul(p, v)"}),
        (Attention, ATTENTION, {"BatchMatMulV2(x, u, adj_y=true)": 'Einsum(x, u, equation="abc,abc->abc")'}),
        (Dense, DENSE, {"(x, w)": "(x, u)"}),
        (Dense, DENSE, {"BatchMatMulV2(x, w)": 'Einsum(x, w, equation="abc,bc->abc")'}),
    ],
)
def test_near_misses(kind, text, changes):
    assert [each.output.name for each in composites.find(parse(text), kind)] == ["y:0"]
    changed = functools.reduce(lambda text, change: text.replace(*change), changes.items(), text)
    assert composites.find(parse(changed), kind) == []


def test_what_is_added_for_each_row_is_no_bias():
    for addend, is_bias in (("b", True), ("column", False), ("u", False)):
        [dense] = composites.find(parse(f"{DENSE}; z = AddV2(y, {addend})"), Dense)
        assert (dense.bias is not None, dense.output.name) == (is_bias, "z:0" if is_bias else "y:0")


def test_a_pattern_element_takes_the_whole_composite_and_only_a_private_one():
    @rule(LayerNorm.pattern(x=op.Neg(var.x), epsilon=lambda epsilon: epsilon < 0.01).named("norm"), same_values=False)
    def only_the_beta(x, norm):
        return x + norm.beta

    graph = parse("k = Neg(u); " + LAYER_NORM.replace("(x", "(k") + "; z = AddV2(y, b); o = Abs(m)")
    for outputs, left in ((["z"], 0), (["z", "o"], 1)):
        result = optihost.optimize(graph, outputs=outputs, passes=["prune"], plugins=[only_the_beta]).graph
        assert [norm.is_private for norm in composites.find(result, LayerNorm)] == [False] * left
    with pytest.raises(TypeError, match="no field 'eps'"):
        LayerNorm.pattern(eps=1)

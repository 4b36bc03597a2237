"""--input-shape with a size that the model has fixed at another."""

import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import called, served, spec, v1, weights
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import optihost
from optihost.testing import run

IMAGE, TALLER, WIDER = (1, 4, 4, 2), (1, 8, 4, 2), (3, 4, 4, 2)
FILTER = weights(3, 3, 2, 2)


def graph_of(body, shape):
    with tf.Graph().as_default() as graph:
        tf.identity(body(v1.placeholder(tf.float32, shape, "x")), "y")
    return graph.as_graph_def(add_shapes=True)


def conv(x):
    return tf.nn.conv2d(x, FILTER, 1, "SAME")


def checked(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 99.0)]):
        return x * 2


# Each is a model of one example, so the right answer for several is that of each on its own.
BATCHED = {
    "nothing baked": conv,
    "flatten": lambda x: tf.reshape(conv(x), [1, 32]) @ weights(32, 3),
    "flatten with -1": lambda x: tf.reshape(x, [1, -1]) @ weights(32, 3),
    "merged and split again": lambda x: tf.reshape(tf.reshape(x, [16, 2]) @ weights(2, 2), [1, 32]),
    "time first": lambda x: tf.transpose(tf.reshape(tf.transpose(x, [1, 0, 2, 3]), [4, 1, 8]), [1, 0, 2]),
    "squeeze and excite": lambda x: x * tf.reshape(tf.reduce_mean(x, [1, 2]), [1, 1, 1, 2]),
    "computed shape": lambda x: tf.reshape(x, [tf.raw_ops.Shape(input=x)[0], 32]),
    "transposed convolution": lambda x: tf.nn.conv2d_transpose(x, FILTER, [1, 8, 8, 2], 2),
    "slices": lambda x: tf.slice(x, [0, 1, 0, 0], [1, 2, 4, 2])[0:1, 0],
    "joined to its mirror image": lambda x: tf.reduce_mean(tf.reshape(tf.concat([x, x[:, ::-1]], 0), [2, 1, 32]), 0),
    "repeated and split": lambda x: tf.subtract(*tf.split(tf.tile(x, [2, 1, 1, 1]) ** 2, 2)) + x,
    "dilated": lambda x: tf.nn.atrous_conv2d(x, FILTER, 2, "SAME"),
    "broadcast": lambda x: tf.broadcast_to(x[:, :1], IMAGE),
    "filled": lambda x: tf.concat([x, tf.fill(tf.raw_ops.Shape(input=x), 2.0)], 1),
    "gathered": lambda x: tf.gather(x, tf.argmax(x[:, :, 0, 0], 1), batch_dims=1),
    "in a loop": lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, conv(h)), (0, x))[1],
    "checked": checked,
    "in a function": lambda x: tf.function(lambda z: tf.reshape(z, [1, 32]), autograph=False)(x) @ weights(32, 3),
}


@pytest.mark.parametrize("batch", [-1, 3])
@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_is_changed_or_opened(name, batch):
    graph, x = graph_of(BATCHED[name], IMAGE), weights(3, *IMAGE[1:])
    result = optihost.optimize(graph, outputs=["y"], input_shapes={"x": [batch, *IMAGE[1:]]})
    assert not result.report.warnings
    assert result.graph["x"].output.declared_shape[0] == (None if batch < 0 else batch)
    expected = np.concatenate([BATCHED[name](tf.constant(row[None])) for row in x])
    np.testing.assert_allclose(tf_run(result.graph, {"x": x}, ["y"])[0], expected, atol=1e-6)


def test_height_and_width_are_opened():
    def body(x, height=4, width=4):
        return tf.reduce_mean(tf.reshape(tf.reshape(conv(x), [1, height * width, 2]) * 2, [height * width, 2]), 0)

    result = optihost.optimize(graph_of(body, IMAGE), outputs=["y"], input_shapes={"x": [1, -1, -1, 2]})
    x = weights(1, 5, 7, 2)
    np.testing.assert_allclose(tf_run(result.graph, {"x": x}, ["y"])[0], body(x, 5, 7), atol=1e-6)


# Each is written for any image, and exported with the sizes of one.
SIZED = {
    "flat and back": lambda x: tf.reshape(tf.sin(tf.reshape(x, [1, -1, 2])), x.shape),
    "heads": lambda x: tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [x.shape[2], x.shape[1], 1, 2]),
    "dilated": lambda x: tf.nn.atrous_conv2d(x, FILTER, 2, "SAME"),
    "cropped": lambda x: x[..., 1 : x.shape[1], 1:-1, :] + x[:, -1:, :1],
    "repeated": lambda x: tf.reshape(tf.stack([x, x], 2), [1, 2 * x.shape[1], x.shape[2], 2]),
    "normalized": lambda x: x / tf.reduce_sum(x * x, [1, 2], keepdims=True) ** 0.5,
    "counted": lambda x: tf.reduce_sum(x, 1) / tf.cast(tf.raw_ops.Shape(input=x)[1], tf.float32),
}


@pytest.mark.parametrize("shape", [(1, 6, 4, 2), (1, -1, -1, 2)])
@pytest.mark.parametrize("name", SIZED)
def test_an_image_gets_other_sides(name, shape):
    body = SIZED[name]
    result = optihost.optimize(graph_of(body, (1, 4, 6, 2)), outputs=["y"], input_shapes={"x": shape})
    assert not result.report.warnings
    x = tf.constant(weights(1, 5, 7, 2) if -1 in shape else weights(*shape))
    np.testing.assert_allclose(tf_run(result.graph, {"x": x.numpy()}, ["y"])[0], body(x), atol=1e-5)


@pytest.mark.parametrize("shape", [(-1, 5, 4), (1, 7, 4), (-1, -1, 4)])
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_transformer_gets_another_batch_and_length(package, shape):
    layers = pytest.importorskip(package).layers
    attend, norm, dense = layers.MultiHeadAttention(2, 3), layers.LayerNormalization(), layers.Dense(4)
    dilated = layers.Conv1D(4, 2, dilation_rate=2, padding="causal")
    block = tf.function(lambda x: dense(norm(x + attend(x, dilated(x)))), autograph=False)
    graph = convert_variables_to_constants_v2(block.get_concrete_function(tf.TensorSpec((1, 5, 4), name="x"))).graph
    result = optihost.optimize(graph.as_graph_def(), outputs=["Identity"], input_shapes={"x": shape})
    assert not result.report.warnings
    x = weights(*(3 if size < 0 else size for size in shape))
    expected = np.concatenate([block.python_function(tf.constant(row[None])) for row in x])
    np.testing.assert_allclose(tf_run(result.graph, {"x": x}, ["Identity"])[0], expected, atol=1e-5)


def test_two_signatures_share_a_function_that_is_rewritten(tmp_path):
    norm = pytest.importorskip("tf_keras").layers.LayerNormalization()
    m = tf.Module()
    m.norm, m.f = norm, tf.function(lambda x: norm(x), input_signature=[spec(1, 4)], autograph=False)
    tf.saved_model.save(m, tmp_path / "in", {"serving_default": m.f, "serve": m.f})
    optihost.optimize(tmp_path / "in", input_shapes={"x": [3, 4]}).save(tmp_path / "out")
    x = tf.constant(weights(3, 4))
    for signature in tf.saved_model.load(tmp_path / "out").signatures.values():
        np.testing.assert_allclose(signature(x=x)["output_0"], norm(x), atol=1e-5)


def test_a_batch_is_changed_beside_an_open_length():
    def body(x):
        return tf.reshape(tf.reshape(x, [-1, 2]) @ weights(2, 2), [-1, tf.shape(x)[1], 2])

    result = optihost.optimize(graph_of(body, (1, None, 2)), outputs=["y"], input_shapes={"x": [3, -1, 2]})
    np.testing.assert_allclose(tf_run(result.graph, {"x": weights(3, 5, 2)}, ["y"])[0], body(weights(3, 5, 2)), 1e-5)


def test_tf_keras_recurrent_layers_get_another_length_unless_they_count_to_the_old(tmp_path):
    layers = pytest.importorskip("tf_keras").layers
    m = tf.Module()
    first, dense, last = layers.GRU(3, return_sequences=True), layers.Dense(2), layers.LSTM(2)

    def body(x):
        steps = dense(first(x, mask=x[..., 0] > -0.5))
        return {"steps": steps, "last": last(steps)}

    m.open = tf.function(body, input_signature=[spec(None, 4, 2)], autograph=False)
    m.fixed = tf.function(lambda x: last(x), input_signature=[spec(1, 4, 2)], autograph=False)
    x = tf.constant(weights(2, 7, 2))
    expected = body(x)
    m.weights = [*first.weights, *dense.weights, *last.weights]  # saving the layers would trace each many times
    tf.saved_model.save(m, tmp_path / "in", {"open": m.open, "fixed": m.fixed})
    optihost.optimize(tmp_path / "in", signatures="open", input_shapes={"x": [-1, 7, 2]}).save(tmp_path / "out")
    got = tf.saved_model.load(tmp_path / "out").signatures["open"](x=x)
    for key, wanted in expected.items():
        np.testing.assert_allclose(got[key], wanted, atol=1e-5)
    with pytest.raises(optihost.InputError, match="cannot change the shape"):
        optihost.optimize(tmp_path / "in", signatures="fixed", input_shapes={"x": [1, 7, 2]})


@pytest.mark.parametrize(
    "use", [lambda b: b * 32, lambda b: b / [32.0, 32.0], lambda b: tf.clip_by_value(b, 0, 31), lambda b: b * (1 / 32)]
)
def test_a_size_that_is_stored_as_a_plain_number_is_refused(use):
    def resized(body):
        return optihost.optimize(graph_of(body, (1, 32, 32, 2)), outputs=["y"], input_shapes={"x": [1, 48, 48, 2]})

    with pytest.raises(optihost.InputError, match="may stand for the old size"):
        resized(lambda x: use(tf.reduce_max(conv(x), [1, 2])))
    assert resized(lambda x: conv(x * 35)).graph["y"].output.shape == (1, 48, 48, 2)


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        (lambda x: tf.repeat(conv(x), 2, 1), False),
        (lambda x: conv(x) + tf.constant(32.0) / 3, False),
        (lambda x: tf.image.resize(tf.reduce_max(x, [1, 2], keepdims=True), x.shape[1:3]), True),
        (lambda x: tf.broadcast_to(tf.reduce_max(x, [1, 2], keepdims=True), x.shape), True),
        (lambda x: tf.one_hot(tf.argmax(x[:, :, 0, 0], 1), x.shape[1]), True),
    ],
)
def test_a_result_is_not_spread_to_the_old_size(body, is_refused):
    graph, x = graph_of(body, (1, 32, 32, 2)), weights(1, 48, 48, 2)
    if is_refused:
        with pytest.raises(optihost.InputError, match="may stand for the old size"):
            optihost.optimize(graph, outputs=["y"], input_shapes={"x": x.shape})
    else:
        result = optihost.optimize(graph, outputs=["y"], input_shapes={"x": x.shape})
        np.testing.assert_allclose(tf_run(result.graph, {"x": x}, ["y"])[0], body(x), atol=1e-5)


def test_a_loss_over_the_batch_matters_only_if_it_is_fetched():
    graph = graph_of(lambda x: [tf.reduce_mean(x * 2, name="loss") + tf.reduce_max(x), x * 2][1], IMAGE)
    assert optihost.optimize(graph, outputs=["y"], input_shapes={"x": WIDER}).graph["y"].output.shape == WIDER
    with pytest.raises(optihost.InputError, match="'loss' would mix the examples"):
        optihost.optimize(graph, outputs=["y", "loss"], input_shapes={"x": WIDER})


def test_a_loop_that_counts_to_the_old_length_is_refused():
    def total(x):
        return tf.while_loop(lambda i, _: i < 4, lambda i, s: (i + 1, s + tf.gather(x, i, axis=1)), (0, x[:, 0]))[1]

    with pytest.raises(optihost.InputError, match="runs for 4 steps"):
        optihost.optimize(graph_of(total, IMAGE), outputs=["y"], input_shapes={"x": TALLER})


def test_an_input_that_a_cut_has_made_is_held_to_the_same_rules():
    graph = graph_of(lambda x: tf.reduce_sum(tf.abs(x, "cut"), 1) / 4, IMAGE)
    with pytest.raises(optihost.InputError, match="the number 4"):
        optihost.optimize(graph, inputs=["cut"], outputs=["y"], input_shapes={"cut": TALLER})


UNPROVABLE = {
    "MatMul": (TALLER, lambda x: tf.reshape(x, [-1, 32]) @ weights(32, 3)),
    "AddV2": (TALLER, lambda x: x + weights(4, 4, 2)),
    "Reshape": (TALLER, lambda x: tf.reshape(x, [1, 2, 2, 8])),
    "AvgPool": (TALLER, lambda x: tf.nn.avg_pool2d(x, 4, 4, "VALID")),
    "ResizeBilinear": (TALLER, lambda x: tf.image.resize(x, [8, 8])),
    "Conv2D": ((1, 4, 4, 6), conv),
    "ConcatV2": (WIDER, lambda x: tf.concat([x, weights(*IMAGE)], 1)),
    "StridedSlice": (WIDER, lambda x: x[0]),
    "Squeeze": (WIDER, tf.squeeze),
    "Unpack": (WIDER, lambda x: tf.unstack(x)[0]),
    "Softmax": (WIDER, lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [32])), [1, 32])),
    "Mean": (WIDER, lambda x: x - tf.reduce_mean(x)),
    "Cumsum": (WIDER, lambda x: tf.cumsum(tf.reshape(x, [32]))),
    "ReverseV2": (WIDER, lambda x: tf.reverse(tf.reshape(x, [4, 8]), [0])),
    "Pad": (WIDER, lambda x: tf.pad(tf.reshape(x, [4, 8]), [[1, 0], [0, 0]])),
    "Einsum": (WIDER, lambda x: tf.einsum("ahwc,bhwc->ab", x, x)),
    "Sub": (WIDER, lambda x: x[:, 0, 0, 0] - x[:, 0, 0, :1]),
    "FusedBatchNormV3": (WIDER, lambda x: v1.nn.fused_batch_norm(x, [1.0, 1.0], [0.0, 0.0])[0]),
    "Pow": (WIDER, lambda x: x ** tf.cast(tf.raw_ops.Size(input=x), tf.float32)),
    "Maximum": (WIDER, lambda x: tf.maximum(x, tf.random.normal(IMAGE))),
    "Svd": (WIDER, lambda x: tf.linalg.svd(x, compute_uv=False)),
    "RealDiv": (TALLER, lambda x: tf.reduce_sum(x, 1) / 4),
    "Mul": (TALLER, lambda x: tf.reduce_sum(x * (1 / 16), [1, 2])),
    "Div": (TALLER, lambda x: tf.raw_ops.Div(x=tf.einsum("bhwc,bhwd->bcd", x, x), y=tf.cast(32, tf.float32))),
    "FloorDiv": (TALLER, lambda x: tf.argmax(tf.reshape(x, [1, 16, 2]), 1) // 4),
    "GatherV2": (TALLER, lambda x: tf.gather(x, 3, axis=1)),
    "Slice": (TALLER, lambda x: tf.slice(x, [0, 3, 0, 0], [-1] * 4)),
    "Roll": (TALLER, lambda x: tf.roll(x, 2, 1)),
    "EnsureShape": (WIDER, lambda x: tf.ensure_shape(x, IMAGE)),
}


@pytest.mark.parametrize("op", UNPROVABLE)
def test_a_new_size_is_refused_and_an_open_one_keeps_the_old(op):
    shape, body = UNPROVABLE[op]
    graph = graph_of(body, IMAGE)
    [name] = [node.name for node in graph.node if node.op == op]
    with pytest.raises(optihost.InputError, match=f"cannot change the shape of 'x': the {op} '{name}'"):
        optihost.optimize(graph, outputs=["y"], input_shapes={"x": shape})
    opened = [old if old == new else -1 for old, new in zip(IMAGE, shape, strict=True)]
    with pytest.warns(optihost.OptihostWarning, match=f"keeps its old size.*'{name}'"):
        result = optihost.optimize(graph, outputs=["y"], input_shapes={"x": opened})
    assert result.to_bytes() == optihost.optimize(graph, outputs=["y"], input_shapes={"x": IMAGE}).to_bytes()


def test_a_function_that_also_takes_other_shapes_hides_no_baked_size():
    flatten = tf.function(lambda z: tf.reshape(z, [1, -1]), input_signature=[tf.TensorSpec(None)], autograph=False)
    graph = graph_of(lambda x: flatten(x) + tf.reduce_sum(flatten(tf.ones([5]))), IMAGE)
    with pytest.raises(optihost.InputError, match=r"Reshape.*may have the old size"):
        optihost.optimize(graph, outputs=["y"], input_shapes={"x": WIDER})


def test_one_signature_is_resized_though_another_calls_its_function(tmp_path):
    m = tf.Module()
    m.f = tf.function(lambda x: tf.reshape(x, [1, 32]), input_signature=[spec(*IMAGE)], autograph=False)
    tf.saved_model.save(m, tmp_path, {"serving_default": m.f, "other": m.f})
    result = optihost.optimize(tmp_path, as_graph=True, outputs=["output_0"], input_shapes={"x": WIDER})
    assert tf_run(result.graph, {"x": weights(*WIDER)}, ["output_0"])[0].shape == (3, 32)


@pytest.mark.parametrize("options", [{}, {"target": "serving"}])
def test_a_saved_model_is_resized_for_both_loaders(tmp_path, options):
    m = tf.Module()
    m.w = tf.Variable(weights(32, 3))
    m.f = tf.function(lambda x: tf.reshape(x, [1, -1]) @ m.w, input_signature=[spec(*IMAGE)], autograph=False)
    tf.saved_model.save(m, tmp_path / "in", m.f)
    result = optihost.optimize(tmp_path / "in", input_shapes={"x": [-1, 4, 4, 2]}, verify=True, **options)
    result.save(tmp_path / "out")
    with pytest.raises(optihost.InputError, match=r"MatMul.*in the function"):
        optihost.optimize(tmp_path / "in", input_shapes={"x": TALLER}, **options)
    x, loaded = weights(*WIDER), tf.saved_model.load(tmp_path / "out")
    answers = [run(tmp_path / "out", [("serving_default", {"x": x})])[0]["output_0"] for run in (served, called)]
    for answer in (*answers, loaded.f(x)):
        np.testing.assert_allclose(answer, x.reshape(3, 32) @ weights(32, 3), atol=1e-6)
    assert loaded.signatures["serving_default"].structured_outputs["output_0"].shape.as_list() == [None, 3]
    assert result._model.signatures["serving_default"].outputs["output_0"].shape == (None, 3)


@pytest.mark.parametrize("is_functional", [True, False])
def test_a_loop_that_reads_no_row_is_refused_if_it_counts_to_the_old_length(is_functional):
    def model(steps):
        switch = tf.compat.v1.enable_control_flow_v2 if is_functional else tf.compat.v1.disable_control_flow_v2
        switch()
        try:
            with tf.Graph().as_default() as graph:
                mean = tf.reduce_mean(tf.compat.v1.placeholder("float32", [2, 5, 3], "x"), 1)
                loop = tf.while_loop(
                    lambda t, _: t < steps, lambda t, s: (t + 1, tf.tanh(s + mean)), (0, tf.zeros([2, 3]))
                )
                tf.identity(loop[1], "y")
        finally:
            tf.compat.v1.enable_control_flow_v2()
        return graph.as_graph_def()

    options = {"outputs": ["y"], "input_shapes": {"x": [2, 7, 3]}}
    assert optihost.optimize(model(4), **options).graph["x"].output.shape == (2, 7, 3)
    with pytest.raises(optihost.InputError, match="runs for 5 steps"):
        optihost.optimize(model(5), **options)


def up(x, size, padding="SAME"):
    return tf.nn.conv2d_transpose(x, FILTER, [1, *size, 2], 2, padding)


def halved(x):
    return tf.nn.max_pool2d(x, 2, 2, "SAME")


def doubled(x):
    return [2 * size for size in x.shape[1:3]]


DECODERS = {
    "transposed": lambda x: tf.concat([x, up(halved(x), doubled(halved(x)))], 3),
    "transposed with a margin": lambda x: up(x, [size + 1 for size in doubled(x)], "VALID"),
    "resized": lambda x: tf.concat([x, conv(tf.image.resize(halved(x), doubled(halved(x))))], 3),
    "a pyramid": lambda x: tf.image.resize(halved(x), doubled(halved(x)), "nearest") + conv(x),
}


@pytest.mark.parametrize("sizes", [(12, 6), (-1, -1)])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_takes_another_image_size(name, sizes):
    x = weights(1, 12, 6, 2)
    result = optihost.optimize(
        graph_of(DECODERS[name], (1, 8, 8, 2)), outputs=["y"], input_shapes={"x": [1, *sizes, 2]}
    )
    assert not result.report.warnings
    np.testing.assert_allclose(run(result, {"x": x}, ["y"])[0], DECODERS[name](tf.constant(x)), atol=1e-5)


def up_along_one_axis(x):
    short = tf.nn.max_pool2d(x[:, :, :1], (2, 1), (2, 1), "SAME")[:, :, 0]
    return tf.nn.conv1d_transpose(short, FILTER[0], [1, x.shape[1], 2], 2)


TWO_READINGS = {
    "plain": lambda x: up(halved(x), x.shape[1:3]),
    "in a function": lambda x: tf.function(lambda z: up(z, x.shape[1:3]), autograph=False)(halved(x)),
    "along one axis": up_along_one_axis,
}


@pytest.mark.parametrize("name", TWO_READINGS)
def test_a_decoder_whose_size_has_two_readings_is_refused(name):
    graph = graph_of(TWO_READINGS[name], (1, 8, 8, 2))
    with pytest.raises(optihost.InputError, match="size 8 of an earlier image"):
        optihost.optimize(graph, outputs=["y"], input_shapes={"x": [1, 7, 8, 2]})
    [warning] = optihost.optimize(graph, outputs=["y"], input_shapes={"x": [1, -1, 8, 2]}).report.warnings
    assert "size 8 of an earlier image" in warning

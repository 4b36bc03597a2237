"""The rewrites for ranking, vision and audio models, on what Keras 3, tf-keras and plain TensorFlow export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from packaging.version import Version
from support import check, tf_run
from support.saved_models import assert_alike, ops, served, spec, weights

import optihost

SIGNATURE = "serving_default"


def saved(folder, function, *specs, **options):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=specs, autograph=False, **options)
    tf.saved_model.save(module, str(folder / "model"), signatures=module.serve)
    return folder / "model"


def optimized(source, *requests, **options):
    """The result's path, and the rules that fired. Both loaders must give the original's answers."""
    result, target = optihost.optimize(source, target="serving", **options), source.with_name("result")
    result.save(target)
    assert_alike(source, target, *((SIGNATURE, request) for request in requests))
    return target, {rule for record in result.report.passes for rule in record.rewrites}


def is_compiled(path):
    return bool(optihost.optimize(path, passes=[]).graph.call_graph.compiled)


@pytest.mark.parametrize("exporter", ["keras", "tf_keras"])
def test_grouped_convolutions_lose_their_marks(exporter, tmp_path):
    k = keras if exporter == "keras" else pytest.importorskip(exporter)
    layers = [
        k.layers.Conv2D(8, 3, 2, "same", groups=4),
        k.layers.Conv2D(4, 2, groups=2, activation="relu", bias_initializer="random_normal"),
        k.layers.Reshape((9, 4)),
        k.layers.Conv1D(4, 3, 2, "same", groups=4),
        k.layers.Conv1D(4, 2, padding="causal", dilation_rate=2, groups=4),
    ]
    model = k.Sequential([k.Input((8, 8, 4), name="x"), *layers])
    model.export(str(tmp_path / "model"))
    assert is_compiled(tmp_path / "model")
    target, _ = optimized(tmp_path / "model", {"x": weights(2, 8, 8, 4)})
    assert not is_compiled(target)
    with_grappler = tf.saved_model.load(str(target)).serve(weights(2, 8, 8, 4))
    np.testing.assert_allclose(with_grappler, model(weights(2, 8, 8, 4)), atol=1e-6)
    assert (ops(target)["DepthwiseConv2dNative"], ops(target)["Conv2D"]) == (3, 1)


def test_a_compiled_endpoint_is_not_compiled_again_by_the_loader(tmp_path):
    layer = lambda x: tf.nn.relu(tf.nn.bias_add(x @ weights(4, 3), weights(3)))  # noqa: E731
    source, x = saved(tmp_path, layer, spec(None, 4), jit_compile=True), weights(2, 4)
    target, _ = optimized(source, {"x": x})
    assert not is_compiled(target) and "_FusedMatMul" in ops(target)
    np.testing.assert_allclose(tf.saved_model.load(str(target)).serve(x), layer(x), atol=1e-6)
    for options in ({"target": "tensorflow"}, {"target": "serving", "enable": ["compile_xla"]}):
        assert optihost.optimize(source, **options).graph.call_graph.compiled


@pytest.mark.parametrize(
    "body",
    [
        "XlaSharding(a)",
        'Conv3D(a, float32[1, 1, 1, 1, 2]{1}, strides=[1, 1, 1, 1, 1], padding="SAME")',
        'MaxPool3D(a, ksize=[1, 1, 1, 1, 1], strides=[1, 1, 1, 1, 1], padding="SAME", data_format="NCDHW")',
        'AvgPool3D(a, ksize=[1, 1, 1, 1, 2], strides=[1, 1, 1, 1, 2], padding="VALID")',
        'DepthwiseConv2dNative(float32[1, 2, 2, 1]{1}, float32[1, 1, 1, 1]{1}, strides=[1, 1, 2, 1], padding="SAME")',
        "Conv2DBackpropInput([1, 4, 4, 1], float32[2, 2, 1, 1]{1}, float32[1, 4, 4, 1]{1}, strides=[1, 1, 1, 1], "
        'dilations=[1, 2, 2, 1], padding="SAME")',
        "StatelessRandomNormal([2], [1, 2], dtype=float32)",
        "Svd(a)",
        "LeftShift(int32[1]{1}, int32[1]{32})",
    ],
)
def test_a_mark_stays_for_an_op_that_needs_it(body):
    text = "x: float32<1, 2, 2, 2, 2>; y = PartitionedCall(x, f=&f, _XlaMustCompile=true); def f(a: float32):; "
    result = optihost.optimize(optihost.Graph.parse(f"{text}r = {body}; return r"), outputs=["y"], target="serving")
    assert result.graph.call_graph.compiled
    assert any(body.partition("(")[0] in note for note in result.report.notes)


def test_an_index_that_xla_clamped_gives_the_same_answer(tmp_path):
    ids = np.int32([-5, -1, 0, 2, 3, 99])
    for axis in (0, -1):
        lookup = lambda x: tf.gather(weights(3, 4), x, axis=axis)  # noqa: B023, E731
        source = saved(tmp_path / str(axis), lookup, spec(None, dtype=tf.int32), jit_compile=True)
        assert not is_compiled(optimized(source, {"x": ids})[0])
    lookup = lambda x: tf.gather_nd(weights(3, 4), x[:, None])  # noqa: E731
    source = saved(tmp_path, lookup, spec(None, dtype=tf.int32), jit_compile=True)
    assert not is_compiled(optimized(source, {"x": ids})[0])


@pytest.mark.parametrize("target", ["serving", "onnx", "tflite"])
def test_each_target_clamps_as_xla_did(tmp_path, target):
    def body(ids):
        table = tf.constant(weights(3, 4))
        rows, points = tf.gather(table[:, 0], ids), tf.gather_nd(table, tf.stack([ids, ids[::-1]], 1))
        clipped = tf.raw_ops.ClipByValue(t=rows, clip_value_min=points, clip_value_max=-points)
        step = lambda i, total: (i + 1, total + table[i, 0] + tf.slice(table[0], [i], [2])[0])  # noqa: E731
        total = tf.while_loop(lambda i, _: i < 6, step, (0, 0.0))[1]
        if target != "serving":  # there a scatter keeps its mark
            places = tf.stack([ids, ids], 1)
            rows += tf.reduce_sum(tf.tensor_scatter_nd_update(table, places, points) * table)
            rows += tf.reduce_sum(tf.scatter_nd(ids[:, None], points, [3]) * table[:, 0])
        return tf.stack([rows, points, clipped, rows + total])

    source, ids = saved(tmp_path, body, spec(5, dtype=tf.int32), jit_compile=True), np.int32([-1, 0, 2, 3, 99])
    result = optihost.optimize(source, target=target, convert=target != "serving")
    if target == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(result.to_bytes())
        [answer] = session.run(None, {"ids": ids})
    elif target == "tflite":
        [answer] = tf.lite.Interpreter(model_content=result.to_bytes()).get_signature_runner()(ids=ids).values()
    else:
        result.save(tmp_path / "out")
        assert not is_compiled(tmp_path / "out")
        answer = tf.saved_model.load(str(tmp_path / "out")).serve(ids)
    np.testing.assert_allclose(answer, tf.saved_model.load(str(source)).serve(ids), atol=1e-5)


def test_nan_is_ranked_as_by_the_plain_kernel_and_xla_has_no_one_answer(tmp_path):
    x = np.float32([1, 5, np.nan])
    source = saved(tmp_path, lambda x: tf.argmax(x), spec(3), jit_compile=True)
    assert tf.saved_model.load(str(source)).serve(x) != tf.function(lambda: tf.argmax(x), jit_compile=True)()
    assert tf.saved_model.load(str(optimized(source)[0])).serve(x) == tf.argmax(x)


def test_numbers_that_xla_brought_into_range_give_the_same_answer(tmp_path):
    table = weights(3, 4, 5)

    def rows(i):
        taken = [tf.constant(table)[i], tf.constant(table)[None, :2, i], tf.constant(table)[..., i, None, -i]]
        return sum(map(tf.reduce_sum, [*taken, tf.slice(table, [i, 0, 1], [2, 4, 3])]))

    def body(x):
        count = tf.size(x)
        _, total = tf.while_loop(lambda i, _: i < count, lambda i, total: (i + 1, total + rows(i)), (-count, 0.0))
        floats = x, tf.cast(x, tf.float16), tf.cast(x, tf.bfloat16), tf.cast(x, tf.float64)
        casts = [tf.cast(each, kind) for each in floats for kind in ("uint8", "int8", "int32", "uint32", "int64")]
        return total, tf.gather(x, [0, 50, -1]), *casts

    x = np.float32([1, -1.5, 255.5, 260, -129, 2**31, -1e30, np.inf, -np.inf, np.nan, -0.5])
    if Version(tf.__version__) < Version("2.22"):  # its XLA takes these to an unsigned 0, where later ones wrap around
        x = x[(x > -1) | ~np.isfinite(x)]
    source = saved(tmp_path, body, spec(None), jit_compile=True)
    target, _ = optimized(source)
    assert not is_compiled(target)
    old, new = (tf.saved_model.load(str(path)).serve(x) for path in (source, target))
    np.testing.assert_allclose(new[0], old[0], 1e-5)
    np.testing.assert_equal([each.numpy() for each in new[1:]], [each.numpy() for each in old[1:]])


def test_a_gather_in_a_jit_scope_clamps_too(tmp_path):
    def lookup(x):
        with tf.xla.experimental.jit_scope():
            return tf.gather(np.float32([1, 2, 3]), x) * 2 + 1

    target, _ = optimized(saved(tmp_path, lookup, spec(None, dtype=tf.int32)))
    assert tf.saved_model.load(str(target)).serve(np.int32([1, 9])).numpy().tolist() == [5, 7]


def test_a_gather_that_also_runs_without_xla_still_raises_there(tmp_path):
    lookup, module = tf.function(lambda x: tf.gather(np.float32([1, 2, 3]), x), autograph=False), tf.Module()
    module.ways = {
        name: tf.function(lambda x: lookup(x) + 1, [spec(None, dtype=tf.int32)], False, jit_compile=name == "xla")
        for name in ("xla", "plain")
    }
    tf.saved_model.save(module, str(tmp_path / "in"), module.ways)
    optihost.optimize(tmp_path / "in", target="serving").save(tmp_path / "out")
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    assert loaded.signatures["xla"](x=np.int32([9]))["output_0"] == 4
    with pytest.raises(tf.errors.InvalidArgumentError):
        loaded.signatures["plain"](x=np.int32([9]))


def test_groups_are_not_left_before_a_batch_norm_to_fuse(tmp_path):
    convolve = tf.function(lambda x: tf.nn.conv2d(x, weights(2, 2, 2, 4), 1, "SAME"), jit_compile=True)

    def layer(x):
        style = tf.reduce_mean(x, [0, 1, 2])
        return tf.compat.v1.nn.fused_batch_norm(convolve(x), style, -style, style * 2, style**2, is_training=False)[0]

    x = weights(2, 4, 4, 4)
    target, _ = optimized(saved(tmp_path, layer, spec(None, 4, 4, 4)), {"x": x})
    assert not is_compiled(target)
    np.testing.assert_allclose(tf.saved_model.load(str(target)).serve(x), layer(x), atol=1e-4)


@pytest.mark.parametrize("is_marked", [False, True])
def test_groups_that_cannot_be_seen_are_not_given_a_bias_to_fuse(is_marked, tmp_path):
    convolve = tf.function(lambda x: tf.nn.conv2d(x, weights(2, 2, 2, 4), 1, "SAME"), jit_compile=is_marked or None)
    layer = lambda x: tf.nn.bias_add(convolve(x), weights(4)) if is_marked else convolve(x) * 2 + weights(4)  # noqa: E731
    target, _ = optimized(saved(tmp_path, layer, spec(None, 4, 4, None)), {"x": weights(2, 4, 4, 4)})
    assert is_compiled(target) == is_marked


@pytest.mark.parametrize(
    ("channels", "taps", "filters", "op"),
    [(2, 128, 1, "Conv2D"), (2, 3, 16, "Conv2D"), (16, 128, 1, "DepthwiseConv2dNative")],
)
def test_a_convolution_is_depthwise_only_where_that_is_faster(channels, taps, filters, op):
    text = f'x: float32<1, 1, 200, {channels}>; y = Conv2D(x, w, strides=[1, 1, 1, 1], padding="VALID")'
    graph = optihost.Graph.parse(text, w=weights(1, taps, 1, channels * filters))
    assert optihost.optimize(graph, outputs=["y"], target="tensorflow").graph["y"].op == op


def test_the_nodes_of_a_scope_lose_their_marks():
    graph = optihost.Graph.parse('x: float32<2>; y = Tanh(x, _XlaCompile=true, _XlaScope="a")')
    assert "_XlaCompile" not in check(graph, {"x": weights(2)}, tolerance=1e-6, target="serving")["y"].attrs


REPEATS = {
    "tile": lambda x, axis, count: tf.tile(x, [count if each == axis else 1 for each in range(x.shape.rank)]),
    "repeat": lambda x, axis, count: tf.repeat(x, count, axis),
    "broadcast": lambda x, axis, count: tf.broadcast_to(
        x, [count if each == axis else tf.shape(x)[each] for each in range(x.shape.rank)]
    ),
}


def ranking(repeat, table, first):
    def rank(history, candidates, user):
        count = tf.shape(candidates)[0]
        with tf.control_dependencies([tf.debugging.assert_less(count, 1000)]):
            candidates = tf.identity(candidates)
        query, keys = table(candidates), table(repeat(history, 0, count))
        queries = repeat(query[:, None], 1, 5)
        pairs = tf.concat([queries, keys, queries - keys, queries * keys], -1)
        scores = tf.nn.relu(pairs @ first + weights(6)) @ weights(6, 1)
        pooled = tf.squeeze(tf.matmul(tf.nn.softmax(scores, 1), keys, transpose_a=True), 1)
        tower = tf.tanh(repeat(user, 0, count) @ weights(3, 16))
        return tf.nn.relu(tf.concat([tower, pooled, query], 1) @ weights(32, 4) + weights(4))

    return rank, spec(1, 5, dtype=tf.int32), spec(None, dtype=tf.int32), spec(1, 3)


def ranking_request(count, history=(1, 0, 7, 3, 3)):
    return {"history": np.int32([history]), "candidates": np.arange(count, dtype=np.int32) % 9, "user": weights(1, 3)}


@pytest.mark.parametrize("spelling", REPEATS)
def test_one_user_is_not_copied_for_the_candidates(spelling, tmp_path):
    source = saved(tmp_path, *ranking(REPEATS[spelling], lambda ids: tf.gather(weights(9, 8), ids), weights(32, 6)))
    # With no candidates, nothing looks up the history.
    requests = [*map(ranking_request, (1, 3, 40)), ranking_request(0, history=[99] * 5)]
    target, _ = optimized(source, *requests)
    assert not {"Tile", "BroadcastTo", "Sub"} & ops(target).keys()
    for bad in (ranking_request(2, history=[99] * 5), ranking_request(1000)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            served(target, [(SIGNATURE, bad)])


def test_users_of_an_open_batch_are_multiplied_before_they_are_tiled(tmp_path):
    def rank(history, items):
        count = tf.shape(items)[0] // tf.shape(history)[0]
        rows = tf.gather(weights(9, 16), tf.tile(history, [count, 1]))
        users = tf.tanh(tf.reshape(rows, [-1, 48]) * 2.0)
        return tf.nn.relu(tf.concat([users, items], 1) @ weights(50, 4) + weights(4))

    source = saved(tmp_path, rank, spec(None, 3, dtype=tf.int32), spec(None, 2))
    history = np.int32([[1, 2, 3], [8, 0, 4]])
    target, _ = optimized(source, *({"history": history[:count], "items": weights(6, 2)} for count in (1, 2)))
    [tile] = optihost.optimize(target, target="serving").graph.nodes("Tile")
    assert tile.output.shape[1:] == (4,)


@pytest.mark.parametrize("obstacle", ["infinite row", "large feature", "only the difference counts"])
def test_a_difference_stays_where_merging_it_could_show(obstacle, tmp_path):
    table, first = weights(9, 8), weights(32, 6)
    if obstacle == "infinite row":
        table[2, 1] = np.inf
    elif obstacle == "large feature":
        table[:, 0], first[[0, 8, 24]] = 400_000 + np.arange(9), 0
    else:
        first[:16] *= 1e-4
    source = saved(tmp_path, *ranking(REPEATS["tile"], lambda ids: tf.gather(table, ids), first))
    assert "Sub" in ops(optimized(source, ranking_request(40))[0])


def test_a_split_product_in_a_v1_loop_leaves_no_copies():
    def step(count, total):
        queries = tf.tile(tf.gather(weights(9, 8), ids + count)[:, None], [1, 5, 1])
        keys = tf.tile(tf.gather(weights(9, 8), history), [tf.shape(ids)[0], 1, 1])
        pairs = tf.concat([queries, keys, queries - keys, queries * keys], -1)
        return count + 1, total + tf.reduce_sum(tf.nn.relu(pairs @ weights(32, 6) + weights(6)))

    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            ids, history = v1.placeholder(tf.int32, [None], "ids"), v1.placeholder(tf.int32, [1, 5], "history")
            tf.identity(v1.while_loop(lambda count, total: count < 2, step, [0, 0.0])[1], "y")
    finally:
        v1.enable_control_flow_v2()
    feeds = [{"ids": np.arange(count, dtype=np.int32) % 8, "history": np.int32([range(5)])} for count in (3, 40)]
    result = check(graph.as_graph_def(), feeds, tolerance=1e-4, target="serving")
    assert not {"Tile", "Sub", "ConcatV2"} & result.op_counts().keys()


def test_a_query_for_each_history_is_multiplied_once(tmp_path):
    ids, history = keras.Input((), dtype="int32", name="ids"), keras.Input((5,), dtype="int32", name="history")
    embed = keras.layers.Embedding(9, 32)
    queries, keys = keras.layers.RepeatVector(5)(embed(ids)), embed(history)
    pairs = keras.layers.Concatenate()([queries, keys, queries - keys, queries * keys])
    keras.Model([ids, history], keras.layers.Dense(4, "relu")(pairs)).export(str(tmp_path / "model"))
    target, fired = optimized(tmp_path / "model", {"ids": np.int32([1, 2]), "history": np.int32([range(5)] * 2)})
    assert "split_product" in fired and "Sub" not in ops(target)


@pytest.mark.parametrize(
    "user",
    [
        "Sum(t, [2])",
        "Cast(t, DstT=uint16)",
        "Max(t, [0], keep_dims=true)",
        "Mean(t, [1])",
        "Reshape(t, [2, 3, 2, 2])",
        "Reshape(t, [3, 2, 4])",
        "ConcatV2(t, t, 2)",
        "ConcatV2(t, t, 1)",
        "Mul(t, float32[2, 1, 1]{2, 3})",
        "Mul(t, float32[3, 1]{2, 3, 4})",
        "Mul(t, float32[2, 1, 1, 1]{2, 3})",
        "BatchMatMulV2(t, float32[4, 1]{1, 2, 3, 4})",
        "BatchMatMulV2(t, float32[3, 1]{1, 2, 3}, adj_x=true)",
        "StridedSlice(t, [0], [0], [-1], begin_mask=1, end_mask=1)",
    ],
)
@pytest.mark.parametrize(("shape", "counts"), [((2, 1, 4), [1, 3, 1]), ((1, 3, 2), [2, 1, 2])])
def test_a_repeat_passes_only_what_treats_its_copies_alike(user, shape, counts):
    graph = optihost.Graph.parse(f"x: float32<{str(shape)[1:-1]}>; t = Tile(x, {counts}); y = {user}")
    check(graph, {"x": weights(*shape)}, tolerance=1e-6, target="tensorflow", passes=["delay_repeats"])


def test_a_photo_is_resized_before_it_is_scaled(tmp_path):
    def read(text):
        image = tf.image.convert_image_dtype(tf.io.decode_png(text, channels=3), tf.float32)
        return tf.image.resize((image - [0.4, 0.5, 0.6]) / 0.25, [6, 6])

    source = saved(tmp_path, lambda x: tf.map_fn(read, x, fn_output_signature=tf.float32), spec(None, dtype=tf.string))
    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    target, _ = optimized(source, {"x": [tf.io.encode_png(each).numpy() for each in (pixels, pixels[:3, :4])]})
    graph = optihost.optimize(target, target="serving").graph
    assert sorted(node.inputs[0].dtype.name for node in graph.nodes("ResizeBilinear")) == ["float32", "uint8"]
    # A small photo is scaled before it is enlarged.
    scaled = {(node.function.name, node.output.shape[1] == 6) for node in graph.nodes("Sub")}
    assert scaled == {("resize_then", True), ("resize_else", False)}


@pytest.mark.parametrize(
    "steps",
    [
        "a = Sub(c, 60000.0); s = Reshape(a, [1, 9, 9, 3])",
        "a = AddV2(c, 25165824.0); b = Sub(a, 25165824.0); s = Reshape(b, [1, 9, 9, 3])",
        "a = BiasAdd(c, [1.0]); s = Reshape(a, [1, 9, 9, 3])",
    ],
)
def test_a_shift_stays_before_a_resize_where_moving_it_would_show(steps):
    text = f"x: uint16<243, 1>; c = Cast(x, DstT=float32); {steps}; y = ResizeBilinear(s, [4, 4])"
    pixels = np.random.default_rng(0).integers(60_000, 60_004, (243, 1), np.uint16)
    check(text, {"x": pixels}, target="tensorflow", passes=["resize_first"])


def test_a_size_that_follows_the_photo_does_not_keep_it_in_floats(tmp_path):
    def read(x):
        with tf.control_dependencies([tf.debugging.assert_positive(tf.strings.length(x))]):
            image = tf.cast(tf.io.decode_image(x, 3, expand_animations=False), tf.float32) / 255
        return tf.image.resize(image, [6, 6], preserve_aspect_ratio=True)

    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    target, _ = optimized(saved(tmp_path, read, spec(dtype=tf.string)), {"x": tf.io.encode_png(pixels).numpy()})
    graph = optihost.optimize(target, target="serving").graph
    assert [node.function.name for node in graph.nodes("Cast") if node.inputs[0].dtype.name == "uint8"] == [
        "resize_else"
    ]


def test_mfccs_keep_their_values_and_their_nans(tmp_path):
    def mfccs(x):
        bank = tf.signal.linear_to_mel_weight_matrix(16, 33, 16_000, 60, 7800)
        power = tf.abs(tf.signal.stft(x, 50, 40, 64)) ** 2
        return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(tf.tensordot(power, bank, 1) + 1e-6))[..., :7]

    x = weights(3, 400)
    x[0, [3, 130, 250, 370]], x[1, :200] = [np.inf, np.nan, 3e38, -1e25], 0
    source = saved(tmp_path, mfccs, spec(None, 400))
    result = optihost.optimize(source, target="serving", as_graph=True)
    assert result.graph.op_counts()["RFFT"] == 1 and not {"ComplexAbs", "Imag"} & result.graph.op_counts().keys()
    [actual], expected = tf_run(result, {result.report.inputs[0]: x}, result.report.outputs), mfccs(x).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.isnan(expected).any() and np.isfinite(expected[1:]).all()


def test_the_mel_layer_of_keras_takes_no_root(tmp_path):
    layer = keras.layers.MelSpectrogram(64, 40, num_mel_bins=8)
    keras.Sequential([keras.Input((400,), name="x"), layer]).export(str(tmp_path / "model"))
    assert "Sqrt" not in ops(optimized(tmp_path / "model", {"x": weights(2, 400)})[0])

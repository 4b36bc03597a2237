import copy
import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, check, lines, tf_run
from support.rewrite_cases import expression, feeds_for
from tensorflow.python.grappler import tf_optimizer

import optihost
from optihost_optimizers.precision._fewest_casts import half_side

HALVES = (optihost.DType.float16, optihost.DType.bfloat16)
INPUTS = "x: float32<4, 4>; w: float32<4, 4>; m = MatMul(x, w); "


def half_ops(graph):
    return sorted(node.op for node in graph if node.op not in ("Const", "Cast") and node.attrs.get("T") in HALVES)


def mixed(case, **settings):
    graph = optihost.Graph.parse(INPUTS + case)
    options = {"enable": ["mixed_precision"], "settings": {"mixed_precision": settings}}
    return check(graph, feeds_for(graph, tame=True), tolerance=0.02, **options)


@pytest.mark.parametrize(
    ("case", "settings", "between", "casts"),
    [
        ("t = Tanh(m); y = MatMul(t, w)", {}, ["Tanh"], 3),
        ("t = Tanh(m); y = MatMul(t, w)", {"dtype": "bfloat16"}, ["Tanh"], 3),
        ("t = Tanh(m); y = MatMul(t, w)", {"deny": "Tanh"}, [], 5),
        ("t = Softmax(m); y = MatMul(t, w)", {}, [], 5),
        ("t = Softmax(m); y = MatMul(t, w)", {"follow": "Softmax"}, ["Softmax"], 3),
        ("t = MatMul(m, w); y = Tanh(t)", {}, [], 3),
        ("t = MatMul(m, w); y = Tanh(t)", {"allow": "Tanh"}, ["Tanh"], 3),
        ("t = AddV2(m, 1e-9); y = MatMul(t, w)", {}, [], 5),
        ("e = Exp(m); t = Mul(e, m); k = Mul(t, 1e-4); n = MatMul(x, w, transpose_a=true); y = Sub(k, n)", {}, [], 4),
        ("t = Transpose(x, [1, 0]); n = MatMul(t, m); y = AddV2(n, m)", {}, ["AddV2"], 3),
        ('t = Einsum(m, w, equation="ij,jk->ik"); y = MatMul(t, w)', {}, [], 5),
    ],
)
def test_what_computes_in_a_half_type(case, settings, between, casts):
    graph = mixed(case, **settings)
    assert half_ops(graph) == sorted(["MatMul", "MatMul", *between])
    assert graph.op_counts()["Cast"] == casts


@pytest.mark.parametrize(
    ("settings", "said"), [({"deny": "Tanhh"}, "no op 'Tanhh'"), ({"allow": "Exp", "deny": "Exp"}, "in two lists")]
)
def test_bad_lists_are_refused(settings, said):
    with pytest.raises(optihost.InputError, match=said):
        mixed("y = Tanh(m)", **settings)


@pytest.mark.parametrize(
    "case",
    [
        "s = Split(1, f, num_split=4); k = Const(float32[1, 1]{0.5}); a = MatMul(s, k); b = MatMul(s:1, k); "
        "c = MatMul(s:2, k); z = AddN(a, b, c); y = Cast(s:3, DstT=int32)",
        "c = ConcatV2(m, m, f, 1); s = Split(1, c, num_split=3); a = MatMul(s, w); b = MatMul(s:1, w); "
        "z = Sub(a, b); y = Cast(s:2, DstT=int32)",
    ],
)
def test_an_id_that_is_only_moved_among_half_features_is_not_rounded(case):
    graph = optihost.Graph.parse(INPUTS + "f: float32<4, 4>; " + case)
    feeds = feeds_for(graph, tame=True) | {"f": np.full((4, 4), 4099, np.float32)}
    result = optihost.optimize(graph, outputs=["y", "z"], passes=["mixed_precision"]).graph
    assert "MatMul" in half_ops(result)
    assert (tf_run(result, feeds, ["y"])[0] == 4099).all()


def test_no_choice_has_fewer_casts():
    draw = random.Random(0)
    for _ in range(200):
        tensors = [draw.sample(range(9), draw.choice([2, 2, 3, 4])) for _ in range(10)]

        def casts(side, tensors=tensors):
            return sum(len({node in side or node < 2 for node in nodes}) > 1 for nodes in tensors), len(side)

        choices = (set(side) for size in range(6) for side in itertools.combinations(range(2, 7), size))
        assert casts(half_side(tensors, {0, 1}, range(2, 7))) == min(map(casts, choices))


def network():
    draw = np.random.default_rng(0)

    def weights(*shape):
        return tf.Variable(draw.normal(size=shape).astype(np.float32) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32))

    with tf.Graph().as_default() as graph, tf.device("/CPU:0"):
        x = tf.compat.v1.placeholder(tf.float32, [8, 16], "x")
        for _ in range(3):
            scores = tf.matmul(x @ weights(16, 16), x @ weights(16, 16), transpose_b=True) * 0.25
            x += tf.nn.softmax(scores) @ x
            mean, variance = tf.nn.moments(x, [1], keepdims=True)
            x = (x - mean) * tf.math.rsqrt(variance + 1e-6)
            x += tf.nn.relu(tf.nn.bias_add(x @ weights(16, 32), weights(32))) @ weights(32, 16)
        graph.add_to_collection("train_op", tf.identity(x, "y"))
        graph.add_to_collection("train_op", tf.compat.v1.global_variables_initializer())
        return tf.compat.v1.train.export_meta_graph()


def test_it_has_fewer_casts_than_grapplers_pass_and_about_its_error(monkeypatch):
    monkeypatch.setenv("TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_SIMULATE_GPU", "true")
    meta, config = network(), tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.append("auto_mixed_precision")
    config.graph_options.rewrite_options.auto_mixed_precision = 1
    placed = copy.deepcopy(meta)
    for node in placed.graph_def.node:
        node.device = "/job:localhost/replica:0/task:0/device:GPU:0"
    theirs = optihost.optimize(tf_optimizer.OptimizeGraph(config, placed), passes=["clear_devices"]).graph
    ours = optihost.optimize(meta.graph_def, outputs=["y", "init"], passes=["mixed_precision"]).graph
    feeds = {"x": np.random.default_rng(1).normal(size=(8, 16)).astype(np.float32)}
    exact, our, their = (tf_run(graph, feeds, ["y"], ["init"])[0] for graph in (meta.graph_def, ours, theirs))
    assert half_ops(ours).count("MatMul") == half_ops(theirs).count("MatMul")
    assert ours.op_counts()["Cast"] < theirs.op_counts()["Cast"]
    assert np.abs(our - exact).mean() <= 1.25 * np.abs(their - exact).mean()


HALF = "h: float16<4, 4>; x: float32<4, 4>; "


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("c = Cast(x, DstT=bfloat16); t = Tanh(c); y = Cast(t, DstT=float32)", "Tanh(x)"),
        ("y = Mul(h, float16[]{2.0})", "Cast(Mul(Cast(h, DstT=float32), 2.0), DstT=float16)"),
        (
            "n = Neg(h); y = Bitcast(n, type=int16)",
            "Bitcast(Cast(Neg(Cast(h, DstT=float32)), DstT=float16), type=int16)",
        ),
        ("i: int32<4>; c = Cast(i, DstT=float16); y = Less(c, float16[]{2.0})", "Less(Cast(i, DstT=float32), 2.0)"),
    ],
)
def test_full_precision_keeps_the_types_at_its_borders(case, expected):
    graph = optihost.Graph.parse(HALF + case)
    result = check(graph, feeds_for(graph, tame=True), tolerance=0.01, enable=["full_precision"])
    assert expression(result["y"].output) == expected


@pytest.mark.parametrize("draw", ["StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal"])
def test_full_precision_draws_the_same_numbers(draw):
    graph = optihost.Graph.parse(HALF + f"s: int32<2>; u = {draw}([4, 4], s, dtype=float16); y = AddV2(h, u)")
    result = check(graph, feeds_for(graph, tame=True), tolerance=0.01, enable=["full_precision"])
    assert "AddV2" not in half_ops(result)


def test_full_precision_leaves_a_fetched_split_alone():
    graph = optihost.Graph.parse(HALF + "y = Split(0, h, num_split=2)")
    report = optihost.optimize(graph, outputs=["y:0", "y:1"], passes=["full_precision"]).report
    assert [record.status for record in report.passes] == ["unchanged"]


def test_full_precision_widens_a_loop_whose_exit_is_fetched():
    graph = optihost.Graph.parse("""
        h = Placeholder(dtype=float16, shape=<>)
        enter = Enter(h, frame_name="loop")
        merge = Merge(enter, next)
        limit = Const(float16[]{50.0}, ^merge)
        less = Less(merge, limit)
        go = LoopCond(less)
        switch = Switch(merge, go)
        body = Square(switch:1)
        next = NextIteration(body)
        y = Exit(switch)
    """)
    result = check(graph, {"h": np.float16(2)}, enable=["full_precision"])
    assert [node.output.dtype.name for node in result.nodes("Square", "Exit")] == ["float32", "float32"]


def test_weights_that_are_only_stored_in_a_half_type_stay():
    graph = optihost.Graph.parse(HALF + "w = Cast(float16[4, 4]{2.0}, DstT=float32); y = MatMul(x, w); z = Neg(h)")
    assert optihost.optimize(graph, passes=["full_precision"]).graph["w"].inputs[0].dtype in HALVES
    graph = optihost.Graph.parse(HALF + "c = Cast(x, DstT=float16); y = Cast(c, DstT=float32)")
    assert lines(optihost.optimize(graph, passes=["full_precision"]).graph) == lines(graph)


def test_a_mixed_keras_model_becomes_the_float32_one_and_converts(tmp_path):
    def build(dtype):
        layers = [keras.layers.Conv1D(4, 2, dtype=dtype), keras.layers.LayerNormalization(dtype=dtype)]
        layers += [keras.layers.GRU(3, dtype=dtype), keras.layers.Dense(2, dtype="float32")]
        return keras.Sequential([keras.Input((5, 3), batch_size=2), *layers])

    narrow, wide = build("mixed_float16"), build("float32")
    wide.set_weights(narrow.get_weights())
    narrow.export(tmp_path / "in", verbose=False, input_signature=[tf.TensorSpec((2, 5, 3))])
    result = optihost.optimize(tmp_path / "in", target="tflite", freeze=True)
    assert not [node for node in result.graph if any(value.dtype in HALVES for value in node.outputs)]
    result.save(tmp_path / "out")
    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    assert_same([wide(x).numpy()], [tf.saved_model.load(tmp_path / "out").serve(x).numpy()], 1e-5)
    assert tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "out")).convert()


def test_a_recurrent_layer_keeps_the_mark_and_the_shapes_by_which_tflite_fuses_it():
    graph = optihost.Graph.parse(
        "x: float32<2, 3>; h = Cast(x, DstT=float16); c = PartitionedCall(h, f=&layer); y = Cast(c, DstT=float32); "
        'def layer(a: float16, api_implements="lstm_1", _input_shapes=[<2, 3>]):; r = Tanh(a); return r'
    )
    result = optihost.optimize(graph, passes=["full_precision"]).graph
    assert not result.nodes("Cast") and result.functions["layer"].attrs == graph.functions["layer"].attrs

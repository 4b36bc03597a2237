from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import VARIABLE_OPS, assert_alike, called, ops, served, size, spec, v1, weights

import optihost
from optihost.models import model as models
from optihost.pipeline.task import Task

X = {"x": weights(2, 128)}
WEIGHT_BYTES = 128 * 128 * 4


def frozen(tmp_path, module, functions, name="out", **options):
    if module is not None:
        tf.saved_model.save(module, tmp_path / "in", functions)
    result = optihost.optimize(tmp_path / "in", freeze=True, **options)
    result.save(tmp_path / name)
    return tmp_path / "in", tmp_path / name, "\n".join(result.report.notes)


def typed(function):
    return tf.function(function, input_signature=[tf.TensorSpec([None, 128], name="x")], autograph=False)


def test_signatures_with_different_bodies_share_one_copy_of_a_weight(tmp_path):
    m = tf.Module()
    m.w, m.only = tf.Variable(weights(128, 128)), tf.Variable(weights(128))
    m.a, m.b = typed(lambda x: x @ m.w), typed(lambda x: tf.tanh(x @ m.w) + m.only)
    m.unserved = typed(lambda x: x @ m.w * 2)
    original, out, notes = frozen(tmp_path, m, {"a": m.a, "b": m.b})
    assert not VARIABLE_OPS & ops(out).keys()
    assert size(out) < 1.3 * WEIGHT_BYTES
    assert "gone: unserved" in notes
    assert_alike(original, out, ("a", X), ("b", X))
    loaded = tf.saved_model.load(out)
    np.testing.assert_allclose(loaded.b(X["x"]), m.b(X["x"]), atol=1e-5)
    tf.saved_model.save(loaded, tmp_path / "again", dict(loaded.signatures))
    assert_alike(original, tmp_path / "again", ("a", X))


@pytest.mark.parametrize("where", ["loop", "loop and outside", "both branches", "argument"])
def test_variables_pass_through_control_flow(tmp_path, where):
    m = tf.Module()
    m.w, m.other = tf.Variable(weights(128, 128)), tf.Variable(weights(128, 128) * 2)
    apply = tf.function(lambda x, variable: x @ variable, autograph=False)

    def loop(x):
        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, h: (i + 1, tf.tanh(h @ m.w)), (0, x))[1]

    m.f = typed(
        {
            "loop": lambda x: loop(x),
            "loop and outside": lambda x: loop(x) + tf.gather(m.w, tf.shape(x)[0]),
            "both branches": lambda x: tf.cond(x[0, 0] > 0, lambda: x @ m.w, lambda: -x @ m.w + 1),
            "argument": lambda x: apply(apply(x, m.w), m.other),
        }[where]
    )
    original, out, _ = frozen(tmp_path, m, m.f)
    assert not VARIABLE_OPS & ops(out).keys()
    assert size(out) < (2.4 if where == "argument" else 1.4) * WEIGHT_BYTES
    assert_alike(original, out, ("serving_default", X), ("serving_default", {"x": -X["x"]}))


def test_real_state_and_tables_stay_and_dead_state_goes(tmp_path):
    m = tf.Module()
    m.w, m.total = tf.Variable(weights(128, 128)), tf.Variable(5.0, name="total")
    m.step, m.seed = tf.Variable(2.0, name="step"), tf.Variable(7, name="seed")
    m.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    m.seen.insert(tf.constant([2], tf.int64), [20.0])
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    m.words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )

    def f(x):
        m.seed.assign(m.seed * 3)
        m.total.assign_add(m.step.assign_add(1.0))  # `step` reaches the output only through `total`
        return x @ m.w + m.total + m.seen.lookup(m.words.lookup(tf.constant("c")))

    m.f = typed(f)
    original, out, notes = frozen(tmp_path, m, m.f)
    assert "depends on: seed" in notes
    assert "step, total" in notes
    assert "lookup tables" in notes
    assert size(out / "variables") < WEIGHT_BYTES / 10
    calls = [("serving_default", X)] * 2
    assert_alike(original, out, *calls)

    graph = frozen(tmp_path, None, None, "out.pb", as_graph=True)[1].read_bytes()
    [asset] = [node.name for node in optihost.Graph(graph).nodes("Placeholder") if node.name != "x"]
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(graph), name="")
        session.run("init_all_variables")
        session.run("init_all_tables", {f"{asset}:0": str(tmp_path / "words.txt")})
        for expected in served(original, calls):
            np.testing.assert_allclose(session.run("output_0:0", {"x:0": X["x"]}), expected["output_0"], rtol=1e-5)


def test_only_kept_signatures_count_as_writers(tmp_path):
    m = tf.Module()
    m.bias = tf.Variable(1.0, name="bias")
    m.get, m.put = typed(lambda x: x + m.bias), typed(lambda x: tf.shape(m.bias.assign(x[0, 0])))
    original, out, notes = frozen(tmp_path, m, {"get": m.get, "put": m.put})
    assert "written: bias" in notes
    assert_alike(original, out, ("get", X), ("put", X), ("get", X))
    out = frozen(tmp_path, None, None, signatures=["get"])[1]
    assert not VARIABLE_OPS & ops(out).keys()
    assert list(tf.saved_model.load(out).signatures) == ["get"]
    assert_alike(original, out, ("get", X))


def test_a_variable_that_a_dataset_captures_stays(tmp_path):
    m = tf.Module()
    m.k = tf.Variable(3.0, name="k")
    m.f = typed(lambda x: tf.data.Dataset.from_tensors(x).map(lambda row: row * m.k).get_single_element())
    original, out, notes = frozen(tmp_path, m, m.f)
    assert "MapDataset uses it: k" in notes
    assert_alike(original, out, ("serving_default", X))


def test_pinned_inputs_reach_both_loaders(tmp_path):
    m = tf.Module()
    m.w = tf.Variable(weights(128, 128))
    m.f = tf.function(
        lambda x, double: tf.cond(double, lambda: 2 * x @ m.w, lambda: tf.reshape(x @ m.w, tf.shape(x))),
        input_signature=[spec(None, 128), spec(dtype=tf.bool)],
    )
    original, out, _ = frozen(tmp_path, m, m.f, input_shapes={"x": [2, 128]}, input_values={"double": "false"})
    assert not {"If", "StatelessIf", "Shape"} & ops(out).keys()
    [expected] = served(original, [("serving_default", X | {"double": False})])
    for run in (served, called):
        np.testing.assert_allclose(run(out, [("serving_default", X)])[0]["output_0"], expected["output_0"], atol=1e-5)
    out = frozen(tmp_path, None, None, input_shapes={"x": [2, 128]})[1]
    assert "Shape" not in ops(out)
    loaded = tf.saved_model.load(out)
    np.testing.assert_allclose(loaded.f(X["x"], tf.constant(False)), expected["output_0"], atol=1e-5)
    with pytest.raises((TypeError, ValueError)):
        loaded.f(weights(3, 128), tf.constant(False))


@pytest.mark.parametrize("resource", [False, True])
def test_v1_variables_partitioned_and_inside_a_loop(tmp_path, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 128], "y")  # the name that the output's key asks for
        parts = v1.get_variable("w", [128, 128], partitioner=v1.fixed_size_partitioner(3), use_resource=resource)
        bias = v1.get_variable("bias", initializer=weights(128), use_resource=resource)
        count = v1.get_variable("count", initializer=1.0, use_resource=resource)
        v1.disable_control_flow_v2()
        try:
            y = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, h + bias), (0, x @ parts))[1]
        finally:
            v1.enable_control_flow_v2()
        session.run(v1.global_variables_initializer())
        predict = v1.saved_model.predict_signature_def
        signatures = {
            "serving_default": predict({"x": x}, {"y": y}),
            "tick": predict({"x": x}, {"n": count.assign_add(1.0) + 0}),
        }
        builder = v1.saved_model.Builder(str(tmp_path / "in"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
    original, out, notes = frozen(tmp_path, None, None)
    assert "Froze 4 variables" in notes
    assert "written: count" in notes
    assert [name for name, _ in tf.train.list_variables(str(out / "variables/variables"))] == ["count"]
    assert_alike(original, out, ("serving_default", X), ("tick", X), ("tick", X))
    expected = served(original, [("serving_default", X)])[0]["y"]
    graph = frozen(tmp_path, None, None, "out.pb")[1].read_bytes()
    np.testing.assert_allclose(tf_run(graph, X, ["y"])[0], expected, atol=1e-5)

    meta = tmp_path / "model.ckpt.meta"
    with pytest.raises(optihost.InputError, match="--checkpoint"):
        optihost.optimize(meta, freeze=True, outputs=[y.name])
    result = optihost.optimize(meta, freeze=True, outputs=[y.name], checkpoint=tmp_path / "model.ckpt")
    assert not VARIABLE_OPS & result.report.after.ops.keys()
    np.testing.assert_allclose(tf_run(result.graph, {"y": X["x"]}, [y.name])[0], expected, atol=1e-5)


def test_a_method_stays_if_its_concrete_function_is_the_signature(tmp_path):
    m = tf.Module()
    m.w = tf.Variable(weights(128, 128))
    inner = tf.function(lambda x: x @ (m.w * 2), autograph=False)

    def scaled(factor):
        return tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x) * factor, lambda: x), autograph=False)

    m.almost, m.f = scaled(2.0), scaled(3.0)
    m.almost.get_concrete_function(spec(None, 128))
    original, out, notes = frozen(tmp_path, m, m.f.get_concrete_function(spec(None, 128)))
    x = abs(X["x"])
    assert "gone: almost\n" in notes + "\n"
    assert not VARIABLE_OPS & ops(out).keys()
    assert size(out) < 1.3 * WEIGHT_BYTES
    assert_alike(original, out, ("serving_default", {"x": x}))
    np.testing.assert_allclose(tf.saved_model.load(out).f(x), m.f(x), atol=1e-5)


@pytest.mark.parametrize("key", ["serving_default", "other"])
def test_a_graph_def_is_made_without_indexing_the_other_functions(tmp_path, key):
    m = tf.Module()
    m.w, m.calls = tf.Variable(weights(128, 128)), tf.Variable(0.0)
    m.a = typed(lambda x: tf.cond(x[0, 0] > 0, lambda: x @ m.w, lambda: x))
    m.b = typed(lambda x: x @ m.w + m.calls.assign_add(1.0))
    tf.saved_model.save(m, tmp_path, {"serving_default": m.a, "other": m.b})
    task = Task.of({"freeze": True, "as_graph": True, "signatures": [key]})
    whole, skimmed = models.read(tmp_path), models.read(tmp_path, task=task)
    (skipped,) = skimmed.skipped
    assert "SaveV2" in skipped.ops
    assert Counter(skimmed.graph.op_counts()) + skipped.ops == whole.graph.op_counts()
    assert len(skimmed.graph.functions) + skipped.functions == len(whole.graph.functions)
    nodes = len(whole.graph)
    assert optihost.optimize(tmp_path, freeze=True, as_graph=True, signatures=[key]).report.before.nodes == nodes
    first, second = (
        optihost.optimize(each.graph.to_bytes(), outputs=each.interface.outputs, preserve=each.interface.preserve)
        for each in (skimmed.prepare(task), whole.prepare(task))
    )
    assert first.report.after.ops == second.report.after.ops


@pytest.mark.parametrize("flag", ["pinned", "variable", "open"])
def test_statistics_that_only_a_dead_branch_wrote_are_frozen(tmp_path, flag):
    m = tf.Module()
    m.items = [tf.Variable(weights(128)), tf.Variable(1.0, name="mean"), tf.Variable(0.0, name="calls")]
    m.training = tf.Variable(False)

    def f(x, training):
        scale, mean, calls = m.items
        branches = lambda: mean.assign(tf.reduce_mean(x)) + 0, lambda: mean + 0
        return x * scale - tf.cond(m.training if flag == "variable" else training, *branches) + calls.assign_add(1.0)

    m.f = tf.function(f, input_signature=[spec(None, 128), spec(dtype=tf.bool)], autograph=False)
    original, out, notes = frozen(tmp_path, m, m.f, input_values={"training": False} if flag == "pinned" else {})
    assert ("written: calls, mean" if flag == "open" else "written: calls\n") in notes + "\n"
    assert notes.count("Kept as state") == notes.count("Froze") == 1
    given = X | {"training": False}
    expected = served(original, [("serving_default", given)] * 2)[1]["output_0"]
    for run in (served, called):
        results = run(out, [("serving_default", X if flag == "pinned" else given)] * 2)
        np.testing.assert_allclose(results[1]["output_0"], expected, atol=1e-6)


@pytest.mark.parametrize("resource", [False, True])
def test_v1_statistics_updated_in_a_cond_are_frozen(tmp_path, resource):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x, mean = v1.placeholder(tf.float32, [None, 128], "x"), v1.Variable(weights(128), use_resource=resource)

            def update():
                step = v1.assign_sub(mean, tf.reduce_mean(x, 0))
                v1.add_to_collection("update_ops", step.op)
                return tf.identity(step)

            tf.subtract(x, v1.cond(v1.placeholder(tf.bool, [], "training"), update, lambda: tf.identity(mean)), "y")
            session.run(mean.initializer)
            prefix = v1.train.Saver().save(session, str(tmp_path / "ck"))
    finally:
        v1.enable_control_flow_v2()
    options = {"freeze": True, "checkpoint": prefix, "outputs": ["y"], "input_values": {"training": False}}
    result = optihost.optimize(f"{prefix}.meta", **options)
    assert result.graph.op_counts().keys() <= {"Placeholder", "Const", "Sub", "Identity"}
    np.testing.assert_array_equal(tf_run(result.graph, X, ["y"])[0], X["x"] - weights(128))
    assert (
        VARIABLE_OPS
        & optihost.optimize(f"{prefix}.meta", **options, disable=["fold_branches"]).graph.op_counts().keys()
    )


def test_a_compiled_tf_keras_model_loads_while_tf_keras_is_imported(tmp_path):
    keras = pytest.importorskip("tf_keras")
    model = keras.Sequential([keras.Input((128,), name="x"), keras.layers.Dense(2)])
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "in")
    original, out, _ = frozen(tmp_path, None, None)
    assert_alike(original, out, ("serving_default", X))

"""--target serving and --weights checkpoint, through both of TensorFlow's loaders."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from support import tf_run
from support.saved_models import VARIABLE_OPS, assert_alike, called, ops, served, size, v1, weights

import optihost
from optihost.models import model as models

X = {"x": weights(2, 128)}
WEIGHT_BYTES = 128 * 128 * 4


def typed(function, **options):
    signature = [tf.TensorSpec([None, 128], name="x")]
    return tf.function(function, input_signature=signature, autograph=False, **options)


def for_serving(source, name="out", **options):
    result = optihost.optimize(source, target="serving", **options)
    result.save(source.parent / name)
    return source.parent / name


def stored(path):
    """The shapes of the numbers in a model's checkpoint."""
    listed = tf.train.list_variables(str(path / "variables/variables"))
    return sorted(shape for name, shape in listed if "OBJECT_GRAPH" not in name)


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def assert_out_of_the_graph(path):
    assert (path / "saved_model.pb").stat().st_size < WEIGHT_BYTES / 2


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Two signatures that each scale one weight, and an extra file."""
    path, m = tmp_path_factory.mktemp("shared") / "in", tf.Module()
    m.w, m.scale = tf.Variable(weights(128, 128)), tf.Variable(weights(128))
    m.a, m.b = typed(lambda x: x @ (m.w * m.scale)), typed(lambda x: tf.tanh(x @ (m.w * m.scale)))
    tf.saved_model.save(m, path, {"serving_default": m.a, "b": m.b})
    (path / "assets.extra").mkdir()
    (path / "assets.extra/card").write_bytes(b"notes")
    return path


def test_a_shared_weight_is_folded_and_stored_once(shared):
    out = for_serving(shared)
    assert_out_of_the_graph(out)
    assert stored(out) == [[128, 128]]
    assert "Mul" not in ops(out)
    assert not models.read(out).parts[0].initializers()
    assert (out / "assets.extra/card").read_bytes() == b"notes"
    assert_alike(shared, out, ("serving_default", X), ("b", X))
    loaded = tf.saved_model.load(out)
    np.testing.assert_allclose(loaded.b(X["x"]), served(shared, [("b", X)])[0]["output_0"], atol=1e-5)
    tf.saved_model.save(loaded, out.parent / "resaved", dict(loaded.signatures))
    assert_alike(shared, out.parent / "resaved", ("b", X))
    assert contents(for_serving(out, "again")) == contents(out)


@pytest.mark.parametrize("second", ["same", "fewer", "reversed", "apart"])
def test_tables_that_two_signatures_read_are_joined_only_if_both_join_them_alike(second, tmp_path):
    m, count = tf.Module(), 8
    m.tables = [tf.Variable(weights(2048, 8) + i) for i in range(count)]

    def signature(places, join=lambda rows: tf.concat(rows, 1)):
        def look_up(*words):
            ids = [tf.strings.to_hash_bucket_fast(each, 2048) for each in words]
            return join([tf.gather(m.tables[i], each) for i, each in zip(places, ids, strict=True)])

        specs = [tf.TensorSpec([None], tf.string, f"x{i}") for i in places]
        return tf.function(look_up, input_signature=specs, autograph=False)

    places = {"fewer": range(count - 1), "reversed": range(count)[::-1]}.get(second, range(count))
    m.a, m.b = signature(range(count)), signature(places, list if second == "apart" else lambda x: -tf.concat(x, 1))
    tf.saved_model.save(m, tmp_path / "in", {"serving_default": m.a, "b": m.b})
    out = for_serving(tmp_path / "in")
    assert stored(out) == ([[count * 2048, 8]] if second == "same" else [[2048, 8]] * count)
    assert_alike(tmp_path / "in", out, ("b", {f"x{i}": np.array([b"a", b""], object) for i in places}))


@pytest.mark.parametrize("use", ["transposed", "scaled"])
def test_a_table_that_another_signature_looks_up_is_not_stored_again(tmp_path, use):
    m = tf.Module()
    m.items, scale = tf.Variable(weights(128, 128)), weights(128)
    m.a = typed(lambda x: tf.matmul(x, m.items, transpose_b=True) if use == "transposed" else x @ m.items * scale)
    m.b = typed(lambda x: tf.gather(m.items, tf.argmax(x, 1)))
    tf.saved_model.save(m, tmp_path / "in", {"serving_default": m.a, "b": m.b})
    out = for_serving(tmp_path / "in")
    assert stored(out) == [[128, 128]]
    assert_alike(tmp_path / "in", out, ("serving_default", X), ("b", X))


def test_a_function_outlives_the_loaded_model(shared):
    out = for_serving(shared)
    method, signature = tf.saved_model.load(out).b, tf.saved_model.load(out).signatures["b"]
    gc.collect()
    np.testing.assert_array_equal(method(X["x"]), signature(x=X["x"])["output_0"])


def test_serving_is_short_for_three_options_and_plugins_see_tensorflow(shared):
    seen = []

    def look(graph, item):
        seen.append((item.target, VARIABLE_OPS & graph.op_counts().keys()))

    short = for_serving(shared, "short", plugins=[look])
    assert seen[-1] == ("tensorflow", set())
    optihost.optimize(shared, target="tensorflow", freeze=True, weights="checkpoint").save(shared.parent / "long")
    assert contents(short) == contents(shared.parent / "long")
    assert not VARIABLE_OPS & ops(for_serving(shared, "inline", weights="graph")).keys()
    with pytest.raises(optihost.InputError, match="graph, checkpoint"):
        optihost.Options(weights="disk")


@pytest.mark.parametrize(("name", "as_graph"), [("a.pb", True), ("b.pb", False), ("c.meta", False)])
def test_a_file_without_a_checkpoint_keeps_the_weights_in_the_graph(shared, name, as_graph):
    out = for_serving(shared, name, as_graph=as_graph)
    assert not VARIABLE_OPS & ops(out).keys()
    assert WEIGHT_BYTES < out.stat().st_size < 1.3 * WEIGHT_BYTES
    if name.endswith(".pb"):
        expected = served(shared, [("serving_default", X)])[0]["output_0"]
        np.testing.assert_allclose(tf_run(out.read_bytes(), X, ["output_0"])[0], expected, atol=1e-5)


@pytest.mark.parametrize("where", ["loop", "branches", "compiled", "captured"])
def test_weights_reach_every_kind_of_function(tmp_path, where):
    m = tf.Module()
    m.w, captured = tf.Variable(weights(128, 128)), tf.constant(weights(128, 128))
    compiled = typed(lambda x: tf.tanh(x @ m.w), jit_compile=True)

    def loop(x):
        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, h: (i + 1, tf.tanh(h @ m.w)), (0, x))[1]

    m.f = typed(
        {
            "loop": lambda x: loop(x) + tf.gather(m.w, tf.shape(x)[0]),
            "branches": lambda x: tf.cond(x[0, 0] > 0, lambda: x @ m.w, lambda: -x),
            "compiled": lambda x: compiled(x) + 1,
            "captured": lambda x: x @ captured,
        }[where]
    )
    tf.saved_model.save(m, tmp_path / "in", m.f)
    out = for_serving(tmp_path / "in")
    assert_out_of_the_graph(out)
    assert stored(out) == [[128, 128]]
    assert_alike(tmp_path / "in", out, ("serving_default", X), ("serving_default", {"x": -X["x"]}))
    assert contents(for_serving(out, "again")) == contents(out)


def test_a_constant_in_a_dataset_function_stays(tmp_path):
    m, w = tf.Module(), weights(128, 128)
    m.f = typed(lambda x: tf.data.Dataset.from_tensors(x).map(lambda row: row @ w).get_single_element())
    tf.saved_model.save(m, tmp_path / "in", m.f)
    out = for_serving(tmp_path / "in")
    assert stored(out) == []
    assert_alike(tmp_path / "in", out, ("serving_default", X))


def test_state_tables_and_assets_stay_and_the_saver_saves_all(tmp_path):
    m = tf.Module()
    m.w, m.total = tf.Variable(weights(128, 128)), tf.Variable(5.0)
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    m.words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    m.f = typed(lambda x: x @ m.w + m.total.assign_add(1.0) + tf.cast(m.words.lookup(tf.constant("c")), tf.float32))
    tf.saved_model.save(m, tmp_path / "in", m.f)
    out = for_serving(tmp_path / "in")
    assert_out_of_the_graph(out)
    again = for_serving(out, "again")
    assert stored(out) == stored(again) == [[], [128, 128]]
    assert ops(again) == ops(out)
    assert_alike(tmp_path / "in", again, *[("serving_default", X)] * 2)
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.saved_model.load(session, ["serve"], str(out)).saver_def
        session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(out / "variables/variables")})
    assert stored(out) == [[], [128, 128]]
    [expected], [resaved] = (served(path, [("serving_default", X)]) for path in (again, out))
    np.testing.assert_array_equal(resaved["output_0"], expected["output_0"])


WORDS = [f"word{number}" for number in range(5000)]
ASKED = {"x": np.array([b"word7", b"other", b"word4999"], object)}


@pytest.mark.parametrize("exporter", ["function", "keras", "graph"])
def test_a_vocabulary_and_labels_are_loaded_from_the_checkpoint(tmp_path, exporter):
    def table():
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(WORDS, np.arange(5000)), 0)

    if exporter == "function":
        m = tf.Module()
        m.table, m.labels = table(), tf.Variable(WORDS[::-1])
        specs = [tf.TensorSpec([None], tf.string, "x")]
        m.f = tf.function(lambda x: tf.gather(m.labels, m.table.lookup(x)), input_signature=specs, autograph=False)
        tf.saved_model.save(m, tmp_path / "in", m.f)
    elif exporter == "keras":
        import keras

        lookups = [keras.layers.StringLookup(vocabulary=WORDS[::step], invert=step < 0) for step in (1, -1)]
        keras.Sequential([keras.Input([], dtype="string", name="x"), *lookups]).export(tmp_path / "in", verbose=False)
    else:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.string, [None], "x")
            y = tf.gather(WORDS[::-1], table().lookup(x))
            v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, {"y": y}, v1.tables_initializer())
    out = for_serving(tmp_path / "in")
    assert_out_of_the_graph(out)
    assert stored(out) == [[5000]] * 3
    assert contents(for_serving(out, "again") / "variables") == contents(out / "variables")
    [in_python] = tf.saved_model.load(out).signatures["serving_default"](x=tf.constant(ASKED["x"])).values()
    [in_a_server] = served(out, [("serving_default", ASKED)])[0].values()
    other = b"[UNK]" if exporter == "keras" else b"word4999"
    assert in_python.numpy().tolist() == in_a_server.tolist() == [b"word4992", other, b"word0"]


@pytest.mark.parametrize("narrowing", ["float16_weights", "int8_weights", "quantize_weights"])
def test_narrow_weights(shared, narrowing):
    out = for_serving(shared, enable=[narrowing])
    inline = for_serving(shared, "inline", enable=[narrowing], weights="graph", signatures=["b"])
    assert stored(out) == [[128, 128]]
    assert size(out / "variables") < 0.6 * WEIGHT_BYTES
    assert_alike(inline, out, ("b", X))
    assert contents(for_serving(out, "again")) == contents(out)


def save_v1(path, scale, has_state=False, has_saver=True):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 128], "x")
        w = v1.get_variable("w", initializer=weights(128, 128) * scale, use_resource=False)

        def step(i, h):
            return i + 1, tf.while_loop(lambda j, _: j < 2, lambda j, g: (j + 1, g @ weights(128, 128).T), (0, h))[1]

        v1.disable_control_flow_v2()
        try:
            y = tf.while_loop(lambda i, _: i < 2, step, (0, x @ w))[1]
        finally:
            v1.enable_control_flow_v2()
        y += v1.get_variable("count", initializer=1.0).assign_add(1.0) if has_state else 1.0
        session.run(v1.global_variables_initializer())
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.add_meta_graph(["other"], signatures)
        for meta in () if has_saver else builder._saved_model.meta_graphs:
            meta.ClearField("saver_def")
        builder.save()


@pytest.mark.parametrize(("has_state", "has_saver"), [(False, True), (True, True), (True, False)])
def test_a_v1_model_with_two_meta_graphs_and_a_constant_inside_loops(tmp_path, has_state, has_saver):
    save_v1(tmp_path / "in", 2, has_state, has_saver)
    out = for_serving(tmp_path / "in")
    assert_out_of_the_graph(out)
    assert stored(out) == [[]] * has_state + [[128, 128]] * 2
    assert_alike(tmp_path / "in", out, *[("serving_default", X)] * 2)
    assert_alike(tmp_path / "in", for_serving(out, "again"), ("serving_default", X), tags=["other"])


def test_two_v1_models_in_one_program_keep_their_own_weights(tmp_path):
    for scale in (2, 3):
        save_v1(tmp_path / f"in{scale}", scale)
    first, _second = (tf.saved_model.load(for_serving(tmp_path / f"in{n}", f"out{n}"), ["serve"]) for n in (2, 3))
    [expected] = called(tmp_path / "in2", [("serving_default", X)])
    np.testing.assert_allclose(first.signatures["serving_default"](x=X["x"])["y"], expected["y"], rtol=1e-4, atol=1e-5)


def test_freezing_alone_says_what_large_constants_cost(tmp_path, shared):
    m = tf.Module()
    m.w = tf.Variable(weights(128, 2048))
    m.f = typed(lambda x: x @ m.w)
    tf.saved_model.save(m, tmp_path, m.f)

    def hints(path, **options):
        return [note for note in optihost.optimize(path, **options).report.notes if "--target serving" in note]

    assert "1.0 MB" in hints(tmp_path, freeze=True)[0]
    assert not hints(tmp_path, target="serving")
    assert not hints(tmp_path, freeze=True, as_graph=True)
    assert not hints(shared, freeze=True)

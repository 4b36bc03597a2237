"""What belongs to a signature follows it: its tables and assets go with it, and its warm-up requests are rewritten."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from support.saved_folders import held
from support.saved_models import assert_alike, served, spec, v1, weights

import optihost
from optihost.io.formats import warmup_requests, wire

WORDS = {"x": np.array([b"first_customer", b"blue", b"inner_secret"], object)}
SECRETS = (b"second_customer", b"inner_secret")


def from_file(path, text):
    path.write_text(text)
    return tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1), 2)


def tables(folder):
    """In an order that makes the kept assets change their numbers."""
    return {
        "users": from_file(folder / "users.txt", "first_customer\nsecond_customer"),
        "inner": tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["inner_secret"], np.int64([1])), 0),
        "colors": from_file(folder / "colors.txt", "red\nblue"),
        "idle": from_file(folder / "idle.txt", "unused"),
    }


def user(found, x):
    return found["users"].lookup(x) + found["inner"].lookup(x) + found["colors"].lookup(x)


def save_module(folder, has_method=False):
    m, found, rows = tf.Module(), tables(folder), tf.Variable(weights(3, 2))
    m.found, m.rows = found, rows
    bodies = {"user": lambda x: user(found, x), "item": lambda x: tf.gather(rows, found["colors"].lookup(x))}
    typed = {name: tf.function(body, [spec(None, dtype=tf.string)], autograph=False) for name, body in bodies.items()}
    if has_method:
        m.user = typed["user"]
    tf.saved_model.save(m, folder / "in", typed)
    return folder / "in"


def save_session(folder):
    with tf.Graph().as_default(), v1.Session() as session:
        x, found = v1.placeholder(tf.string, [None]), tables(folder)
        outputs = {"user": user(found, x), "item": found["colors"].lookup(x)}
        builder = v1.saved_model.Builder(str(folder / "in"))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {name: v1.saved_model.predict_signature_def({"x": x}, {"y": y}) for name, y in outputs.items()},
            v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    return folder / "in"


@pytest.fixture(scope="module", params=[save_module, save_session])
def towers(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("towers"))


@pytest.mark.parametrize("options", [{"target": "serving"}, {"freeze": True, "input_shapes": {"x": [3]}}])
def test_tables_and_assets_go_with_their_last_user(towers, tmp_path, options):
    optihost.optimize(towers, signatures="item", **options).save(tmp_path / "out")
    assert held(tmp_path / "out/assets").keys() == {"colors.txt", "idle.txt"}
    assert not [name for name, data in held(tmp_path / "out").items() if any(each in data for each in SECRETS)]
    assert_alike(towers, tmp_path / "out", ("item", WORDS))


def test_a_graph_has_only_its_signatures_tables(towers):
    result = optihost.optimize(towers, signatures="item", freeze=True, as_graph=True)
    assert b"inner_secret" not in result.to_bytes() and result.graph.op_counts()["HashTableV2"] == 1


def test_what_a_kept_signature_uses_stays(towers, tmp_path):
    optihost.optimize(towers, signatures="user", target="serving").save(tmp_path / "out")
    assert held(tmp_path / "out/assets") == held(towers / "assets")
    assert_alike(towers, tmp_path / "out", ("user", WORDS))


def test_what_a_method_still_uses_stays(tmp_path):
    optihost.optimize(save_module(tmp_path, has_method=True), signatures="item", freeze=True).save(tmp_path / "out")
    assert tf.saved_model.load(tmp_path / "out").user(WORDS["x"]).numpy().tolist() == [2, 3, 5]
    assert_alike(tmp_path / "in", tmp_path / "out", ("item", WORDS))


def test_an_asset_is_at_hand_after_its_source_has_gone(tmp_path):
    result = optihost.optimize(save_session(tmp_path))
    shutil.rmtree(tmp_path / "in")
    assert result._model.contents.asset_path("colors.txt", tmp_path / "scratch").read_text() == "red\nblue"


def predict(signature, fetched=(), **inputs):
    """A PredictionLog with a response, spelled out by TensorFlow Serving's field numbers."""
    request = wire.field(1, wire.field(3, signature.encode()))
    for key, value in inputs.items():
        request += wire.field(
            2, wire.field(1, key.encode()) + wire.field(2, tf.make_tensor_proto(value).SerializeToString())
        )
    request += b"".join(wire.field(3, key.encode()) for key in fetched)
    return wire.field(6, wire.field(1, request) + wire.field(2, b"old answer"))


def classify(signature):
    return wire.field(2, wire.field(1, wire.field(1, wire.field(3, signature.encode())) + wire.field(2, b"examples")))


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    path = tmp_path_factory.mktemp("warmed") / "in"
    both = tf.function(lambda a, b: {"y": a * b, "z": a + b}, [spec(None, 2), spec()], autograph=False)
    other = tf.function(lambda inputs: {"outputs": -inputs}, [spec(None)], autograph=False)
    tf.saved_model.save(tf.Module(), path, {"serving_default": both, "other": other})
    (path / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(path / warmup_requests.FILE)) as writer:
        writer.write(predict("", ["y"], a=weights(1, 2), b=np.float32(2)))
        writer.write(predict("serving_default", a=weights(4, 2), b=np.float32(2)))
        writer.write(predict("other", inputs=weights(3)))
        writer.write(classify("other"))
    return path


@pytest.mark.parametrize(
    ("options", "predictions", "classifications"),
    [
        ({"rename": {"a": "b", "b": "a", "y": "product"}}, 3, 1),
        ({"rename": {"inputs": "x"}}, 3, 0),
        ({"signatures": "serving_default"}, 2, 0),
        ({"signatures": "other"}, 1, 1),
        ({"input_values": {"b": 3.0}}, 3, 1),
        ({"input_shapes": {"a": [4, 2]}}, 2, 1),
    ],
)
def test_every_warm_up_request_that_is_kept_runs(warmed, tmp_path, options, predictions, classifications):
    optihost.optimize(warmed, **options).save(tmp_path)
    records = [each.numpy() for each in tf.data.TFRecordDataset(str(tmp_path / warmup_requests.FILE))]
    assert records.count(classify("other")) == classifications and len(records) == predictions + classifications
    for record in records[:predictions]:
        request = warmup_requests.PredictionLog.FromString(record).predict_log.request
        inputs = {key: tf.make_ndarray(value) for key, value in request.inputs.items()}
        [answer] = served(tmp_path, [(request.model_spec.signature_name or "serving_default", inputs)])
        assert answer.keys() >= {*request.output_filter}


def test_warm_up_requests_that_cannot_be_rewritten_are_refused(warmed, tmp_path):
    (shutil.copytree(warmed, tmp_path / "in") / warmup_requests.FILE).write_bytes(b"no records")
    with pytest.raises(optihost.InputError, match="tf_serving_warmup_requests is damaged"):
        optihost.optimize(tmp_path / "in", signatures="other")


def test_warm_up_requests_are_copied_while_the_signatures_stay(warmed, tmp_path):
    optihost.optimize(warmed, target="serving").save(tmp_path)
    assert held(tmp_path / "assets.extra") == held(warmed / "assets.extra")
    optihost.optimize(tmp_path, signatures="serving_default", input_shapes={"a": [9, 2]}).save(tmp_path)
    assert not (tmp_path / warmup_requests.FILE).exists()


def mutable_tables():
    kinds = tf.lookup.experimental
    found = {
        "user": kinds.MutableHashTable(tf.string, tf.int64, -1),
        "dense": kinds.DenseHashTable(tf.string, tf.int64, -1, "", "$", 8),
        "item": kinds.MutableHashTable(tf.string, tf.int64, -1),
    }
    words = {"user": "second_customer", "dense": "inner_secret", "item": "blue"}
    inserts = [found[name].insert(tf.constant([word]), np.int64([7])) for name, word in words.items()]
    bodies = {
        "user": lambda x: found["user"].lookup(x) + found["dense"].lookup(x),
        "item": lambda x: found["item"].lookup(x),
    }
    return found, inserts, bodies


def save_mutable_module(folder, has_method=False):
    m = tf.Module()
    m.found, _, bodies = mutable_tables()
    typed = {name: tf.function(body, [spec(None, dtype=tf.string)], autograph=False) for name, body in bodies.items()}
    if has_method:
        m.user = typed["user"]
    tf.saved_model.save(m, folder, typed)


def save_mutable_session(folder):
    with tf.Graph().as_default(), v1.Session() as session:
        x, (_, inserts, bodies) = v1.placeholder(tf.string, [None]), mutable_tables()
        session.run(inserts)
        builder = v1.saved_model.Builder(str(folder))
        signatures = {k: v1.saved_model.predict_signature_def({"x": x}, {"y": f(x)}) for k, f in bodies.items()}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


@pytest.mark.parametrize("save", [save_mutable_module, save_mutable_session])
def test_a_mutable_table_goes_with_its_last_user(tmp_path, save):
    save(tmp_path / "in")
    optihost.optimize(tmp_path / "in", signatures="item", target="serving").save(tmp_path / "item")
    assert not [name for name, data in held(tmp_path / "item").items() if any(each in data for each in SECRETS)]
    assert_alike(tmp_path / "in", tmp_path / "item", ("item", WORDS))
    optihost.optimize(tmp_path / "in", signatures="user", freeze=True).save(tmp_path / "user")
    assert not [name for name, data in held(tmp_path / "user").items() if b"blue" in data]
    assert_alike(tmp_path / "in", tmp_path / "user", ("user", WORDS))
    graph = optihost.optimize(tmp_path / "in", signatures="item", freeze=True, as_graph=True).to_bytes()
    assert b"blue" in graph and not any(each in graph for each in SECRETS)


def test_a_mutable_table_that_a_method_uses_stays(tmp_path):
    save_mutable_module(tmp_path / "in", has_method=True)
    optihost.optimize(tmp_path / "in", signatures="item", freeze=True).save(tmp_path / "out")
    assert tf.saved_model.load(tmp_path / "out").user(WORDS["x"]).numpy().tolist() == [-2, -2, 6]

"""The inputs that verification draws or is given reach what a model does: its tables, its rows and its decoders."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import optihost
from optihost import Graph, InputError, Report, VerificationError, verify
from optihost.cli import cli
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()
v1 = tf.compat.v1
USERS = [f"user{index}" for index in range(300)]


def built(body, *arguments, dtype=tf.string, shape=(None,)):
    """A GraphDef from x to y, with its tables' initializer."""
    with tf.Graph().as_default() as graph:
        tf.identity(body(v1.placeholder(dtype, shape, "x"), *arguments), "y")
        v1.tables_initializer("init")
    return graph.as_graph_def()


def compare(a, b, **options):
    return verify(a, b, outputs="y", preserve="init", **options)


def assert_tells_apart(body, right, wrong, **placeholder):
    original = built(body, right, **placeholder)
    same = compare(original, original)
    assert same.status == "passed" and not same.notes
    with pytest.raises(VerificationError):
        compare(original, built(body, wrong, **placeholder))


def look_up(x, keys):
    values = np.arange(len(keys))
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1).lookup(x)


def parsed(x, **features):
    return tf.io.parse_example(x, {name: tf.io.FixedLenFeature([], dtype) for name, dtype in features.items()})


LOOKUPS = {
    "directly": look_up,
    "after splitting": lambda x, keys: look_up(tf.strings.split(tf.strings.lower(x)).values, keys),
    "in an example": lambda x, keys: look_up(parsed(x, user=tf.string)["user"], keys),
    "in a line of csv": lambda x, keys: look_up(tf.io.decode_csv(x, [[0.0], [""]], ";")[1], keys),
    "in base64": lambda x, keys: look_up(tf.io.decode_base64(x), keys),
}


@pytest.mark.parametrize("way", LOOKUPS)
def test_two_swapped_words_of_a_vocabulary_show(way):
    swapped = [*USERS[:200], USERS[201], USERS[200], *USERS[202:]]
    assert_tells_apart(LOOKUPS[way], USERS, swapped)


def test_a_scalar_input_and_integer_keys():
    assert_tells_apart(look_up, USERS, USERS[::-1], shape=())
    keys = np.arange(10**6, 10**6 + 50)
    assert_tells_apart(look_up, keys, keys[::-1], dtype=tf.int64)


def test_each_input_gets_the_keys_of_its_own_table_from_an_asset(tmp_path):
    module, tables = tf.Module(), []
    for name in ("users", "items"):
        (tmp_path / name).write_text("\n".join(f"{name}{index}" for index in range(40)))
        initializer = tf.lookup.TextFileInitializer(str(tmp_path / name), tf.string, -2, tf.int64, -1)
        tables.append(tf.lookup.StaticHashTable(initializer, -1))
    module.tables = tables

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name) for name in ("user", "item")])
    def serve(user, item):
        return tables[0].lookup(user) * 100 + tf.map_fn(tables[1].lookup, item, fn_output_signature=tf.int64)

    tf.saved_model.save(module, str(tmp_path / "a"), serve)
    assert not verify(tmp_path / "a", tmp_path / "a").notes
    for name in ("users", "items"):
        asset = shutil.copytree(tmp_path / "a", tmp_path / f"other_{name}") / "assets" / name
        asset.write_text("\n".join(reversed(asset.read_text().split())))
        with pytest.raises(VerificationError):
            verify(tmp_path / "a", asset.parent.parent)
    [note] = verify(tmp_path / "a", tmp_path / "a", verify_inputs={"user": ["users3"], "item": ["nothing"]}).notes
    assert "never hit" in note and "while" in note


def test_a_table_that_no_drawn_input_hits_is_named():
    graph = built(lambda x: look_up(tf.strings.join(["prefix", x]), USERS))
    [note] = compare(graph, graph).notes
    assert "LookupTableFindV2 was never hit" in note


def rows(count, last):
    table = np.arange(2.0 * count, dtype=np.float32).reshape(count, 2)
    table[-1] = last
    return table


@pytest.mark.parametrize(("count", "dtype"), [(3, tf.int32), (5000, tf.int64), (5000, tf.float32)])
def test_indices_span_their_table_and_stay_inside_it(count, dtype):
    def embed(x, table):
        return tf.gather(table, tf.cast(tf.reshape(x, [-1]), tf.int32))

    assert_tells_apart(embed, rows(count, 1), rows(count, 500), dtype=dtype, shape=(None, 4))


def fixed_size(x):
    return tf.ensure_shape(tf.io.decode_png(x, channels=1), [5, 7, 1])


def in_a_batch(x):
    return tf.map_fn(lambda each: tf.io.decode_jpeg(each, 3), x, fn_output_signature=tf.uint8)


DECODERS = {
    "jpeg": (tf.io.decode_jpeg, ()),
    "any image": (tf.io.decode_image, ()),
    "gif": (tf.io.decode_gif, ()),
    "bmp": (tf.io.decode_bmp, ()),
    "png of one size": (fixed_size, ()),
    "a batch of images": (in_a_batch, (None,)),
    "an image in an example": (lambda x: in_a_batch(parsed(x, image=tf.string)["image"]), (None,)),
    "wav": (lambda x: tf.audio.decode_wav(x, 1).audio, ()),
    "raw floats": (lambda x: tf.reshape(tf.io.decode_raw(x, tf.float32), [-1, 7, 11]), (None,)),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_gets_a_real_file(kind):
    decode, shape = DECODERS[kind]
    assert_tells_apart(lambda x, step: tf.reshape(decode(x), [-1])[::step], 1, -1, shape=shape)


def example(number):
    message = tf.train.Example()
    message.features.feature["n"].float_list.value.append(number)
    return message.SerializeToString()


def total(x, limit):
    return tf.minimum(parsed(x, n=tf.float32)["n"], limit)


def records(path, contents, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for each in contents:
            writer.write(each)
    return path


def test_supplied_bytes_may_end_in_nul(tmp_path):
    original, other = built(lambda x: tf.strings.length(x)), built(lambda x: tf.constant([3, 1]))
    texts = [b"a\0\0", b"\0"]
    np.savez(tmp_path / "lengths.npz", **{"x": np.array(texts), "x.lengths": [3, 1]})
    for given in ({"x": texts}, {"x": np.array(texts, object)}, tmp_path / "lengths.npz"):
        assert compare(original, other, verify_inputs=given, tolerance=0.01).status == "passed"
    np.savez(tmp_path / "lengths.npz", **{"x": np.array(texts), "x.lengths": [3, 9]})
    with pytest.raises(InputError, match="does not have the length of each string"):
        compare(original, other, verify_inputs=tmp_path / "lengths.npz")
    assert example(0.0).endswith(b"\0")
    np.savez(tmp_path / "examples.npz", x=np.array([example(0.0), example(7.0)]))
    assert compare(built(total, 9.0), built(total, 8.0), verify_inputs=tmp_path / "examples.npz").status == "passed"


@pytest.mark.parametrize(("shape", "compression"), [((None,), ""), ((), "GZIP"), ((7,), "")])
def test_every_record_of_a_tfrecord_file_is_used(shape, compression, tmp_path):
    path = records(tmp_path / "data", map(example, [*[0, 1, 2, 3, 4] * 120, 50]), compression)
    original = built(total, 99.0, shape=shape)
    assert compare(original, built(total, 60.0, shape=shape), verify_inputs=path).status == "passed"
    with pytest.raises(VerificationError, match=r"is 40\.0, not 50\.0"):
        compare(original, built(total, 40.0, shape=shape), verify_inputs=path)


def test_features_go_to_the_inputs_of_their_names_and_bad_records_are_refused(tmp_path):
    path = records(tmp_path / "data", map(example, [0, 50]))
    text = "n = Placeholder(dtype=float32, shape=<?, 1>)\ny = Minimum(n, {})"
    with pytest.raises(VerificationError, match=r"\[1, 0\] is 40"):
        verify(Graph.parse(text.format(99.0)), Graph.parse(text.format(40.0)), verify_inputs=path)
    unfit = Graph.parse("x = Placeholder(dtype=float32)\ny = Neg(x)")
    with pytest.raises(InputError, match="the records fit no input"):
        verify(unfit, unfit, verify_inputs=path)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(InputError, match="cut short after 1 records"):
        compare(built(total, 9.0), built(total, 9.0), verify_inputs=path)


def test_the_results_are_data_in_json_and_in_the_report(tmp_path):
    for name, op in (("a.pb", "Neg"), ("b.pb", "Abs")):
        Graph.parse(f"x = Placeholder(dtype=float32, shape=<?, 3>)\ny = {op}(x)").save(tmp_path / name)
    for other, code, status in (("a.pb", 0, "passed"), ("b.pb", 1, "failed")):
        done = CliRunner().invoke(cli, ["verify", str(tmp_path / "a.pb"), str(tmp_path / other), "--json"])
        data = json.loads(done.stdout)
        assert (done.exit_code, data["format"], data["status"]) == (code, "optihost-verification", status)
        assert [(each["name"], each["status"], each["error"] > 0) for each in data["outputs"]] == [("y", status, code)]
    optihost.optimize(tmp_path / "a.pb", verify=True).report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").verification["outputs"][0]["tolerance"] == 1e-4
    assert optihost.optimize(tmp_path / "a.pb").report.verification is None

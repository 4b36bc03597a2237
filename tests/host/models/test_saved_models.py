import os
import resource
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf
from support import cli, corpus_cases, tf_run
from support.saved_models import assert_alike, served, spec, v1, weights

import optihost
from optihost.io.formats import protos, table
from optihost.models import model as models

CALL = ("serving_default", {"x": weights(2, 64)})
SavedModel = protos.message_class("SavedModel")


@tf.custom_gradient
def steep(x):
    squared = x * x
    return x + 0.0, lambda upstream: upstream * (squared + 7)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "note.txt").write_text("an asset")
    m = tf.Module()
    m.w, m.note = tf.Variable(weights(64, 64)), tf.saved_model.Asset(str(folder / "note.txt"))
    m.f = tf.function(
        lambda x: tf.identity(steep(x @ m.w)) + tf.stop_gradient(m.w[0]), input_signature=[spec(None, 64)]
    )
    m.g = tf.function(lambda x: x * 2, input_signature=[spec(None)])
    tf.saved_model.save(m, folder / "model", {"serving_default": m.f, "twice": m.g})
    (folder / "model/assets.extra").mkdir()
    (folder / "model/assets.extra/warmup").write_text("requests")
    return folder / "model"


@pytest.fixture
def model(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


def snapshot(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit(folder, change):
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    change(saved.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def test_the_result_keeps_its_files_and_can_be_trained_and_saved_again(pristine, model, tmp_path):
    result = optihost.optimize(model / "saved_model.pb")
    result.save(model)
    assert result.report.after.nodes < result.report.before.nodes
    before, after = snapshot(pristine), snapshot(model)
    assert {name for name in before if before[name] != after.get(name)} == {"saved_model.pb", "fingerprint.pb"}
    assert os.listdir(tmp_path) == ["model"]
    info = SavedModel.FromString(after["saved_model.pb"]).meta_graphs[0].meta_info_def
    assert {op.name for op in info.stripped_op_list.op} == result.report.after.ops.keys()
    assert_alike(pristine, model, CALL)
    for name, path in (("expected", pristine), ("actual", model)):
        loaded = tf.saved_model.load(path)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loaded.f(CALL[1]["x"]))
        loaded.w.assign_sub(tape.gradient(loss, loaded.w))
        tf.saved_model.save(loaded, tmp_path / name, dict(loaded.signatures))
    assert_alike(tmp_path / "expected", tmp_path / "actual", CALL)


def test_a_subset_of_signatures_as_text(model, tmp_path):
    optihost.optimize(model, signatures=["twice"]).save(tmp_path / "out/saved_model.pbtxt")
    assert list(tf.saved_model.load(tmp_path / "out").signatures) == ["twice"]
    assert list(models.read(tmp_path / "out").signatures) == ["twice"]
    assert_alike(model, tmp_path / "out", ("twice", {"x": weights(3)}))


def test_each_meta_graph_is_optimized_and_an_inner_feed_does_not_cut_the_graph(tmp_path):
    builder = v1.saved_model.Builder(str(tmp_path / "in"))
    for tag in ("serve", "eval"):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None])
            inner = tf.identity(x + v1.get_variable("v", initializer=2.0))
            y = tf.identity(tf.identity(inner) * len(tag))
            predict = v1.saved_model.predict_signature_def
            signatures = {"whole": predict({"x": x}, {"y": y}), "tail": predict({"x": inner}, {"y": y})}
            session.run(v1.global_variables_initializer())
            if tag == "serve":
                builder.add_meta_graph_and_variables(session, [tag], signatures)
            else:
                builder.add_meta_graph([tag], signatures)
    builder.save()
    x = {"x": weights(3)}
    for freeze in (False, True):
        optihost.optimize(tmp_path / "in", freeze=freeze).save(tmp_path / "out")
        for tag in ("serve", "eval"):
            assert_alike(tmp_path / "in", tmp_path / "out", ("whole", x), ("tail", x), tags=[tag])
    with pytest.raises(optihost.InputError, match="--tags from: serve; eval"):
        optihost.optimize(tmp_path / "in", as_graph=True)
    graph = optihost.optimize(tmp_path / "in", as_graph=True, tags=["eval"], signatures=["tail"], freeze=True)
    np.testing.assert_array_equal(tf_run(graph, x, ["y"])[0], served(tmp_path / "in", [("tail", x)], ["eval"])[0]["y"])


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


SHARD = "variables/variables.data-00000-of-00001"
FAULTS = {
    "shard .* is missing": (lambda m: (m / SHARD).unlink(), {}),
    "index is missing": (lambda m: (m / "variables/variables.index").unlink(), {}),
    "fails its checksum, so": (lambda m: flip(m / SHARD, 9), {}),
    "checksum, so data shard 0": (lambda m: flip(m / SHARD, 9), {"freeze": True}),
    "a block fails its checksum": (lambda m: flip(m / "variables/variables.index", 9), {}),
    "cut short": (lambda m: os.truncate(m / SHARD, 100), {}),
    "truncated": (lambda m: os.truncate(m / "saved_model.pb", 900), {}),
    "not a SavedModel": (lambda m: (m / "saved_model.pb").unlink(), {}),
    "It has: serve": (lambda m: None, {"tags": ["gpu"]}),
    "are: serving_default, twice": (lambda m: None, {"signatures": ["predict"]}),
    "The signatures take: x": (lambda m: None, {"input_shapes": {"z": [1]}}),
    "Add --freeze": (lambda m: None, {"as_graph": True}),
    "asset name .* outside": (lambda m: edit(m, lambda g: setattr(g.asset_file_def[0], "filename", "../../x")), {}),
    "link that leads outside": (lambda m: (m / "assets/link").symlink_to(m.parent), {}),
    "does not exist": (lambda m: edit(m, lambda g: g.object_graph_def.nodes[0].children.add(node_id=999)), {}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_named(model, message):
    damage, options = FAULTS[message]
    damage(model)
    with pytest.raises(optihost.InputError, match=message):
        optihost.optimize(model, **options)


def test_weights_past_the_limit_are_refused_before_they_are_read(model):
    index = model / "variables/variables.index"
    values = {key: bytes(value) for key, value in table.read(index.read_bytes()).items()}
    [key] = [key for key in values if key.startswith(b"w/")]
    entry = protos.message_class("BundleEntryProto").FromString(values[key])
    entry.shape.dim[0].size = 2**24
    index.write_bytes(table.encode(values | {key: entry.SerializeToString()}))
    with pytest.raises(optihost.InputError, match=r"2 GiB.*without --freeze"):
        optihost.optimize(model, freeze=True)


def test_other_folders_and_files_are_never_replaced(model, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/saved_model.pb").write_bytes(optihost.Graph.parse("x = Placeholder(dtype=float32)").to_bytes())
    (tmp_path / "mine/thesis").write_text("years of work")
    result, before = optihost.optimize(model), snapshot(tmp_path)
    for destination in ("mine", "mine/thesis", ""):
        with pytest.raises(optihost.InputError, match="cannot write"):
            result.save(tmp_path / destination)
    assert snapshot(tmp_path) == before


def test_a_full_disk_leaves_the_destination_as_it_was(model, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    before = snapshot(tmp_path)
    done = cli("optimize", model, "-o", model, preexec_fn=limit)
    assert done.returncode == 2
    assert "cannot write" in done.stderr
    assert snapshot(tmp_path) == before


def test_inspect_shows_signatures(pristine):
    rows = [line.split() for line in cli("inspect", pristine).stdout.splitlines()]
    assert ["twice", "input", "x", "twice_x:0", "float32", "[?]"] in rows


@pytest.mark.parametrize("case", corpus_cases("saved_model"))
def test_public_models_freeze_to_the_same_bytes_each_time(case):
    if case["nodes"] > 1000:
        pytest.skip("slow")
    first, second = (optihost.optimize(case["path"], freeze=True) for _ in range(2))
    assert first.to_bytes() == second.to_bytes()
    assert first.report.after.nodes <= first.report.before.nodes


def test_a_missing_asset_is_named(model):
    assert not any("asset" in note for note in optihost.optimize(model).report.notes)
    (model / "assets/note.txt").unlink()
    assert any("'note.txt', which is not in its folder" in note for note in optihost.optimize(model).report.notes)


def test_an_initializer_that_is_not_in_the_graph(pristine, tmp_path):
    shutil.copytree(pristine, tmp_path / "model")
    file = tmp_path / "model/saved_model.pb"
    saved = SavedModel.FromString(file.read_bytes())
    for info in saved.meta_graphs[0].signature_def["__saved_model_init_op"].outputs.values():
        info.name = "gone"
    file.write_bytes(saved.SerializeToString())
    with pytest.raises(optihost.InputError, match="the initializer 'gone' is not in the graph"):
        optihost.optimize(file, freeze=True, as_graph=True)

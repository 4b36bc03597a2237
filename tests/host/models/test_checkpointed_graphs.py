"""A GraphDef with a checkpoint as IN, freeze_graph's command line, and DIR/saved_model.pb as OUT."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from support import tf_run
from support.saved_models import VARIABLE_OPS, called, ops, served, v1, weights

import optihost
from optihost.cli import cli
from optihost.transform import freeze_graph

X, W = weights(2, 64), weights(64, 64)
EXPECTED = X @ W + 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A partitioned weight, a resource variable, a counter and a table, with and without the graph's saver."""
    folder = tmp_path_factory.mktemp("trained")
    with tf.Graph().as_default() as graph, v1.Session() as session:
        parts = v1.get_variable("w", [64, 64], partitioner=v1.fixed_size_partitioner(3, 1), use_resource=False)
        x = v1.placeholder(tf.float32, [None, 64], "x")
        tf.add(x @ parts, v1.Variable(2.0, name="b"), "y")
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5.0]), 0.0)
        count = v1.Variable(1.0, name="count").assign_add(1.0)
        tf.add(count, table.lookup(v1.placeholder(tf.string, [], "word")), "counted")
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        session.run([part.assign(each) for part, each in zip(parts, np.array_split(W, 3, 1), strict=True)])
        tf.io.write_graph(graph, str(folder), "bare.pbtxt")
        saver = v1.train.Saver()
        saver.save(session, str(folder / "ck"))
        (folder / "saver.pb").write_bytes(saver.as_saver_def().SerializeToString())
        v1.Variable(0.0, name="added_later")
        tf.io.write_graph(graph, str(folder), "graph.pb", as_text=False)
    return folder


def invoke(*arguments):
    done = CliRunner().invoke(cli, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("name", ["bare.pbtxt", "graph.pb"])
def test_a_graph_is_frozen_with_or_without_its_saver(trained, name):
    result = optihost.optimize(trained / name, checkpoint=trained / "ck", outputs=["y"], verify=True)
    assert result.verification.checked
    assert not VARIABLE_OPS & result.graph.op_counts().keys()
    np.testing.assert_allclose(tf_run(result.to_bytes(), {"x": X}, ["y"])[0], EXPECTED, atol=1e-6)


def test_a_needed_variable_that_the_checkpoint_lacks_is_named(trained):
    graph = optihost.Graph.parse("v = VariableV2(dtype=float32, shape=<>)\ny = Neg(v)")
    with pytest.raises(optihost.InputError, match="has no tensor 'v'"):
        optihost.optimize(graph, checkpoint=trained / "ck", outputs=["y"])


def test_an_object_based_checkpoint_is_matched_by_the_variables_names(tmp_path):
    prefix = tf.train.Checkpoint(anything=tf.Variable(3.0, name="v")).write(str(tmp_path / "ck"))
    graph = optihost.Graph.parse("v = VariableV2(dtype=float32, shape=<>)\ny = Neg(v)")
    assert optihost.optimize(graph, checkpoint=prefix, outputs=["y"]).graph["y"].output.constant == -3


def test_freeze_graph(trained, tmp_path):
    flags = [f"--input_checkpoint={trained}/ck", f"--output_graph={tmp_path}/out.pb", "--output_node_names=y"]
    sources = (["--input_graph", trained / "bare.pbtxt"], ["--input_meta_graph", trained / "ck.meta", "--input_binary"])
    for source in (*sources, ["--input_graph", trained / "graph.pb", "--input_saver", trained / "saver.pb"]):
        invoke("freeze_graph", *flags, *source)
        assert ops(tmp_path / "out.pb")["ConcatV2"] == 1  # it only freezes
        np.testing.assert_allclose(tf_run((tmp_path / "out.pb").read_bytes(), {"x": X}, ["y"])[0], EXPECTED, atol=1e-6)
    arguments = (str(trained / "graph.pb"), "", True, str(trained / "ck"), "y", "", "", "", True, "")
    for lists, left in (({"variable_names_denylist": "b"}, 1), ({"variable_names_whitelist": "b"}, 4)):
        frozen = freeze_graph(*arguments, **lists)
        assert sum(node.op in ("VariableV2", "VarHandleOp") for node in frozen.node) >= left
        assert any(node.name == "b" and node.op == "VarHandleOp" for node in frozen.node) == (left == 1)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ck.meta", []),
        ("ck.meta", ["--freeze"]),
        ("bare.pbtxt", ["--target=serving"]),
        ("frozen.pb", ["--target=serving"]),
    ],
)
def test_any_model_becomes_a_saved_model(trained, tmp_path, name, flags):
    source, given = trained / name, ["--checkpoint", trained / "ck"]
    if name == "frozen.pb":
        invoke(
            "optimize", trained / "ck.meta", "-o", source := tmp_path / name, "--freeze", *given, "--outputs=y,counted"
        )
        given = []
    out = tmp_path / "serving/1"
    invoke("optimize", source, "-o", out / "saved_model.pb", "--outputs=y,counted", "--rename=y=scores", *given, *flags)
    for loader in (served, called):
        first, second = loader(out, [("serving_default", {"x": X, "word": "a"})] * 2)
        np.testing.assert_allclose(first["scores"], EXPECTED, atol=1e-6)
        assert (first["counted"], second["counted"]) == (7, 8)
    assert ((out / "saved_model.pb").stat().st_size > W.nbytes) == (flags == ["--freeze"])


def test_a_signature_has_only_the_inputs_that_the_result_needs(tmp_path):
    graph = optihost.Graph.parse("""
        x = Placeholder(dtype=float32, shape=<?, 64>)
        labels = Placeholder(dtype=float32)
        training = Placeholder(dtype=bool)
        gate = Switch(x, training)
        loss = Sub(gate:1, labels)
        either = Merge(gate, loss)
        y = Neg(either)
    """)
    options = {"outputs": ["y"], "input_values": {"training": False}}
    optihost.optimize(graph, **options).save(tmp_path / "saved/saved_model.pb")
    result = optihost.optimize(graph, as_saved_model=True, verify=True, **options)
    assert result.verification.checked
    result.save(tmp_path / "asked")
    for name in ("saved", "asked"):
        np.testing.assert_array_equal(called(tmp_path / name, [("serving_default", {"x": X})])[0]["y"], -X)


def test_variables_without_values_make_no_saved_model(trained, tmp_path):
    with pytest.raises(optihost.InputError, match=r"have no values.*--checkpoint"):
        optihost.optimize(trained / "graph.pb", outputs=["y"]).save(tmp_path / "out/saved_model.pb")
    assert not (tmp_path / "out").exists()


def test_a_name_that_two_saved_variables_have_is_refused(tmp_path):
    both = tf.train.Checkpoint(first=tf.Variable(1.0, name="w"), second=tf.Variable(2.0, name="w"))
    graph = optihost.Graph.parse("w = VariableV2(dtype=float32, shape=<>)\ny = Neg(w)")
    with pytest.raises(optihost.InputError, match="several variables named 'w'"):
        optihost.optimize(graph, outputs="y", freeze=True, checkpoint=both.write(str(tmp_path / "ck")))


@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0o600), (0o440, 0o640), (0o644, 0o644)])
def test_a_frozen_graph_is_no_more_readable_than_its_checkpoint(trained, tmp_path, mode, expected):
    folder, out = shutil.copytree(trained, tmp_path / "in"), tmp_path / "out.pb"
    (folder / "ck.data-00000-of-00001").chmod(mode)
    for command in (
        f"optimize {folder}/graph.pb --checkpoint {folder}/ck --outputs y -o {out}",
        f"freeze_graph --input_graph {folder}/graph.pb --input_checkpoint {folder}/ck --output_node_names y "
        f"--output_graph {out}",
    ):
        out.touch()
        out.chmod(0o644)
        invoke(*command.split())
        assert out.stat().st_mode & 0o777 == expected


@pytest.mark.parametrize("private", ["variables", "variables/variables.data-00000-of-00001"])
@pytest.mark.parametrize("flags", ["", "--freeze", "--target serving"])
def test_private_weights_stay_private_in_a_saved_model(tmp_path, private, flags):
    module, model = tf.Module(), tmp_path / "model"
    module.w = tf.Variable(W)
    tf.saved_model.save(module, model, tf.function(lambda x: x @ module.w, [tf.TensorSpec(X.shape)], autograph=False))
    (model / "saved_model.pb").chmod(0o644)
    (model / private).chmod((model / private).stat().st_mode & 0o700)
    optihost.optimize(model, freeze=True).save(tmp_path / "flat.pb")
    assert (tmp_path / "flat.pb").stat().st_mode & 0o077 == 0
    invoke("optimize", model, "-o", model, *flags.split())
    assert (model / "saved_model.pb").stat().st_mode & 0o777 == 0o600
    assert not flags or not any(file.stat().st_mode & 0o077 for file in model.glob("variables/*.data*"))

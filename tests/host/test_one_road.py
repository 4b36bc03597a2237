"""A result that is saved in another format takes the same road, with the same settings and checks."""

import types
from pathlib import Path

import numpy as np
import pytest

import optihost
from optihost import Graph, InputError, VerificationError
from optihost.io.formats import outputs
from optihost.models import meta_model
from optihost.models.base import ConvertedModel
from optihost.verification import conversion

TEXT = "x = Placeholder(dtype=float32, shape=<?, 3>)\nroot = Sqrt(float32[3]{1, 4, 9})\nm = Mul(x, root)\ny = Tanh(m)"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    optihost.optimize(Graph.parse(TEXT), outputs="y", passes=[]).save("model/saved_model.pb")


@pytest.fixture
def unconverted(monkeypatch):
    """A converted file then holds the GraphDef that its converter would have been given."""

    def convert(model, task, fallback, item):
        return ConvertedModel(model, task.output, model.graph.to_bytes()), None

    monkeypatch.setattr(conversion, "convert", convert)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"settings": {"fold_constants.exclude": "Sqrt"}},
        {"disable": "fold_constants"},
        {"passes": ["fold_constants"]},
        {"rename": {"x": "in", "y": "out"}, "input_shapes": {"x": [2, 3]}},
    ],
    ids=str,
)
def test_it_gives_what_naming_the_format_first_gives(options):
    optihost.optimize("model", **options).save("out.pb")
    late, early = Graph.load("out.pb"), optihost.optimize("model", as_graph=True, **options).graph
    assert late.op_counts() == early.op_counts()
    assert ("Sqrt" in late.op_counts()) == bool(options.keys() & {"settings", "disable"})
    assert ("out" in late and late["out"].output.shape == (2, 3)) == ("rename" in options)


@pytest.mark.parametrize(("source", "name"), [("model", "out.pb"), (Graph.parse(TEXT), "out/saved_model.pb")])
def test_plugins_and_edits_have_one_turn(source, name):
    calls = []

    def count(graph):
        calls.append(graph)

    logging = {"enable": "insert_logging", "settings": {"insert_logging.op": "Mul"}}
    result = optihost.optimize(source, plugins=[count], **logging)
    before, turns = result.to_bytes(), len(calls)
    result.save(name)
    assert len(calls) == turns and result.to_bytes() == before
    assert optihost.optimize(name, passes=[]).graph.op_counts()["Print"] == 1


@pytest.mark.parametrize(("target", "turns"), [("onnx", ["onnx"]), ("portable", ["portable"]), ("tflite", [])])
def test_a_plugin_for_the_formats_target_gets_its_turn(unconverted, target, turns):
    seen = []
    plugin = types.SimpleNamespace(
        optihost_describe=lambda: optihost.Optimizer(name="mine", targets=[target]),
        optihost_optimize=lambda item: seen.append(item.target),
    )
    optihost.optimize("model", plugins=[plugin]).save("out.onnx")
    assert seen == turns


@pytest.mark.parametrize("name", ["float16_weights", "int8_weights", "quantize_weights", "round_weights"])
def test_weights_that_freezing_brings_are_shrunk_too(unconverted, name):
    import tensorflow as tf

    first, second = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    module = tf.Module()
    module.weights = tf.Variable(second)
    serve = tf.function(lambda x: tf.tanh(x @ first) @ module.weights, input_signature=[tf.TensorSpec([1, 64])])
    tf.saved_model.save(module, "mixed", signatures=serve)

    def weights(graph):
        return sorted((node.tensor.stored_bytes, len(np.unique(node.output.constant))) for node in graph.nodes("Const"))

    result = optihost.optimize("mixed", enable=name)
    assert any(each.name == name and each.status == "changed" for each in result.report.passes)
    result.save("out.onnx")
    early = optihost.optimize("mixed", enable=name, target="onnx", convert=True)
    assert weights(Graph(Path("out.onnx").read_bytes())) == weights(early.graph)


def test_a_plugins_file_is_not_needed_again():
    Path("chip.py").write_text(
        "import optihost\ndef optihost_targets():\n    return [optihost.TargetProfile(name='chip', reader='a chip')]"
    )
    result = optihost.optimize("model", plugins=["chip.py"], target="chip")
    Path("chip.py").unlink()
    result.save("out.pb")
    assert "Tanh" in Graph.load("out.pb").op_counts()


def test_nodes_that_the_format_adds_are_placed_too():
    optihost.optimize("model", enable="set_device", settings={"set_device.device": "/cpu:0"}).save("out.pb")
    assert {node.device for node in Graph.load("out.pb").nodes()} == {"/cpu:0"}


def test_it_is_verified_if_the_run_was(monkeypatch, tmp_path):
    def faulty(meta, *arguments, real=meta_model.extract):
        meta.graph.update(meta.graph.nodes("Mul")[0], op="Sub")
        return real(meta, *arguments)

    result = optihost.optimize("model", verify=True)
    result.save("right.pb")
    monkeypatch.setattr(meta_model, "extract", faulty)
    with pytest.raises(VerificationError):
        result.save("wrong.pb")
    assert not (tmp_path / "wrong.pb").exists()


def test_a_format_is_one_entry(monkeypatch, tmp_path):
    (tmp_path / "op_lists.py").write_text(
        "def encode(model):\n    return [' '.join(sorted(model.graph.op_counts())).encode()]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    ops = outputs.Format("list of ops", (".ops.txt",), outputs.Holds.GRAPH, "op_lists:encode")
    monkeypatch.setattr(outputs, "FORMATS", [*outputs.FORMATS, ops])
    optihost.optimize("model").save("out.ops.txt")
    assert (tmp_path / "out.ops.txt").read_text() == "Const Identity Mul Placeholder Tanh"


def test_a_name_that_promises_another_format_is_refused():
    with pytest.raises(InputError, match=r"writes no \.keras files"):
        optihost.optimize("model").save("out.keras")

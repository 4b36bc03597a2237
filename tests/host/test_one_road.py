"""A result that is saved in another format takes the same road, with the same settings and checks."""

import pytest

import optihost
from optihost import Graph, InputError, VerificationError
from optihost.io.formats import outputs
from optihost.models import saved

TEXT = "x = Placeholder(dtype=float32, shape=<?, 3>)\nroot = Sqrt(float32[3]{1, 4, 9})\nm = Mul(x, root)\ny = Tanh(m)"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    optihost.optimize(Graph.parse(TEXT), outputs="y", passes=[]).save("model/saved_model.pb")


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


def test_it_is_verified_if_the_run_was(monkeypatch, tmp_path):
    def faulty(meta, *arguments, real=saved.extract):
        meta.graph.update(meta.graph.nodes("Mul")[0], op="Sub")
        return real(meta, *arguments)

    result = optihost.optimize("model", verify=True)
    result.save("right.pb")
    monkeypatch.setattr(saved, "extract", faulty)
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

"""A result does not depend on its source, does not replace a newer one, and is no more readable than it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support.saved_folders import held, model_files, put

import optihost
from optihost import Graph, InputError
from optihost.cli import cli
from optihost.io.formats import provenance
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.tensors import Tensor


def graph_bytes(value):
    text = "x = Placeholder(dtype=float32)\ncopy = Identity(x)\ny = MatMul(copy, w)"
    return Graph.parse(text, w=np.full((64, 64), value, np.float32)).to_bytes()


def saved_files(value):
    checkpoint = Revision(None, (), {"w": Tensor(np.full(4096, value, np.float32))}).files()
    stored = {f"variables/variables{end}": b"".join(pieces) for end, pieces in checkpoint.items()}
    return model_files("Sin" if value == 1 else "Cos") | stored


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    """Public models in a private folder."""
    before = os.umask(0o022)
    tmp_path.chmod(0o700)
    monkeypatch.chdir(put(tmp_path, {"in.pb": graph_bytes(1)}))
    put(tmp_path / "versions/1", saved_files(1))
    yield
    os.umask(before)


def run(command, status=0):
    done = CliRunner().invoke(cli, command.split())
    assert done.exit_code == status, done.output
    return done.output


def test_a_result_may_be_written_over_its_source():
    """In a process of its own, because reading a mapped file that has been cut short kills it."""
    code = """import optihost
for read in optihost.optimize, optihost.Graph.load:
    made = read("in.pb")
    with open("in.pb", "wb") as file:
        file.write(made.to_bytes())"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Path("in.pb").read_bytes() == optihost.optimize(graph_bytes(1)).to_bytes()


def test_a_result_keeps_its_own_weights_and_assets():
    graph, saved = optihost.optimize("in.pb"), optihost.optimize("versions/1")
    put(Path(), {"in.pb": graph_bytes(2)})
    put(Path("versions/1"), saved_files(2))
    assert graph.to_bytes() == optihost.optimize(graph_bytes(1)).to_bytes()
    saved.save("out")
    shutil.rmtree("versions")
    saved.save("again")
    assert held("out") == held("again") == saved_files(1) | {"saved_model.pb": saved.to_bytes()}


def test_a_command_maps_its_source():
    with provenance.reading(mapped=True):
        assert not isinstance(optihost.optimize("in.pb").graph._store.source.obj, bytes)
    assert not isinstance(next(iter(Checkpoint.open("versions/1/variables/variables").opened.values())).obj, bytes)


@pytest.mark.parametrize(
    ("source", "out"), [("in.pb", "in.pb"), ("versions/1", "versions/1"), ("versions", "versions/1/saved_model.pb")]
)
def test_a_newer_save_is_not_replaced(source, out):
    result = optihost.optimize(source)
    result.save(out)
    result.save(out)
    shutil.rmtree("versions")
    put(Path("versions/1"), saved_files(2))
    put(Path(), {"new.pb": graph_bytes(2)}).joinpath("new.pb").replace("in.pb")
    before = held(".")
    with pytest.raises(InputError, match="has changed since"):
        result.save(out)
    assert held(".") == before


@pytest.mark.parametrize("file", ["in.pb", "versions/1/assets/words.txt"])
def test_a_command_writes_nothing_of_a_source_that_changes_under_it(file):
    Path("meddle.py").write_text(f"def optihost_optimize(graph):\n    with open({file!r}, 'ab') as f: f.write(b' ')")
    assert "has changed since" in run(f"optimize {file.partition('/')[0]} -o out --plugin meddle.py", 2)
    assert not Path("out").exists()


def modes(folder):
    return {file.stat().st_mode & 0o777 for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0o600), (0o440, 0o640), (0o444, 0o644)])
@pytest.mark.parametrize(
    "command",
    [
        "optimize in.pb -o out/a.pb --dump out/steps --report out/report.html",
        "optimize in.tar -o out/model/saved_model.pb --report out/report.json",
        "optimize file://HERE/in.pb -o file://HERE/out/a.pbtxt",
        "optimize in.pb in.tar -o out --report out/report.json",
        "transform --in_graph in.pb --out_graph out/a.pb --transforms fold_constants",
        "optimize_for_inference --input in.pb --output out/a.pb --input_names x --output_names y",
        "freeze_graph --input_graph in.pb --output_graph out/a.pb --output_node_names y",
    ],
)
def test_what_a_command_writes_is_as_readable_as_the_source(command, mode, expected):
    shutil.make_archive("in", "tar", ".", "in.pb")
    for name in ("in.pb", "in.tar"):
        os.chmod(name, mode)
    run(command.replace("HERE", os.getcwd()))
    assert modes("out") == {expected}


def test_a_profile_is_as_private_as_either_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # the static costs are enough
    os.chmod("in.pb", 0o600)
    run("profile versions in.pb --report out/page.html")
    assert modes("out") == {0o600}


def test_what_python_writes_later_is_as_private_as_the_source():
    os.chmod("in.pb", 0o600)
    result, graph = optihost.optimize("in.pb"), Graph.load("in.pb")
    for number, each in enumerate((result, result.report, result.graph, graph.copy(), optihost.optimize(graph))):
        each.save(f"out/{number}.pb")
    assert modes("out") == {0o600}
    optihost.optimize("versions").save("public")
    assert modes("public") == {0o644}


@pytest.mark.parametrize("source", ["versions", "versions/1", "versions/1/saved_model.pb"])
@pytest.mark.parametrize("private", ["", "1", "1/saved_model.pb", "1/variables", "1/variables/variables.index"])
def test_a_private_part_of_a_saved_model_makes_the_result_private(source, private):
    put(Path("out"), saved_files(2))
    os.chmod(f"versions/{private}", 0o700)
    run(f"optimize {source} -o out")
    assert modes("out") == {0o600 if private or source == "versions" else 0o644}


@pytest.mark.parametrize("private", ["assets", "assets/words.txt"])
def test_a_private_asset_stays_private_over_a_public_one(private):
    put(Path("out"), saved_files(2))
    put(Path("versions/1"), {".env": b""}).joinpath(".env").chmod(0o600)
    os.chmod(f"versions/1/{private}", 0o700)
    run("optimize versions -o out")
    assert (modes("out/assets"), modes("out/variables")) == ({0o600}, {0o644})


def test_a_batch_keeps_each_models_own_readers():
    os.chmod("in.pb", 0o600)
    run("optimize in.pb versions -o out")
    assert (Path("out/in.pb").stat().st_mode & 0o777, modes("out/versions")) == (0o600, {0o644})


def test_a_run_in_place_says_that_it_has_removed_the_old_tflite_file(caplog):
    Path("versions/1/model.tflite").write_text("stale")
    with caplog.at_level("INFO", "optihost"):
        run("optimize versions/1 -o versions/1")
    assert "removed with the old model in versions/1: model.tflite" in caplog.text


@pytest.mark.parametrize("name", ["model.tflite", "assets.extra/tf_serving_warmup_requests"])
def test_an_extra_that_came_after_the_model_was_read_is_not_removed(name):
    result = optihost.optimize("versions/1")
    put(Path("versions/1"), {name: b"new"})
    with pytest.raises(InputError, match="has changed since"):
        result.save("versions/1")
    assert Path("versions/1", name).read_bytes() == b"new"

"""A server's repository goes in and comes out with its layout, all of it or none."""

import os
from pathlib import Path

import fsspec
import pytest
from click.testing import CliRunner

import optihost
from optihost.cli import cli

VERSIONS = {"one/1": "Neg", "one/12": "Abs", "two/7": "Exp"}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, op in VERSIONS.items():
        graph = optihost.Graph.parse(f"x = Placeholder(dtype=float32, shape=<?>)\ni = Identity(x)\ny = {op}(i)")
        optihost.optimize(graph, outputs="y", passes=[], as_saved_model=True).save(f"models/{name}")


def optimize(words):
    return CliRunner().invoke(cli, ["optimize", *words.split()])


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_every_version_is_optimized_as_it_would_be_alone():
    Path("models/models.config").write_text("")
    Path("models/one/12/assets.extra").mkdir()
    Path("models/one/12/assets.extra/labels").write_text("cat")
    done = optimize("models -o out --target serving --report r.json")
    assert done.exit_code == 0 and "wrote out/two/7" in done.stdout and "models.config" in done.stderr, done.output
    for name in VERSIONS:
        optimize(f"models/{name} -o alone/{name} --target serving")
    assert files("out") == files("alone") != files("models") and files("out")["one/12/assets.extra/labels"] == b"cat"
    assert optihost.Report.load("r.one.12.json").after.ops["Abs"] == 1
    assert optimize("models -o models --target serving").exit_code == 0
    assert files("models") == files("out") | {"models.config": b""}


def test_if_one_version_fails_none_is_written():
    Path("models/two/7/saved_model.pb").write_bytes(b"\x08\x01\x12\xff")
    done = optimize("models -o out")
    assert done.exit_code == 2 and "models/two/7" in done.stderr and not os.path.exists("out"), done.output


def test_the_results_are_as_private_as_the_repository():
    Path("models").chmod(0o700)
    assert optimize("models -o out").exit_code == 0
    assert not Path("out/one/1/saved_model.pb").stat().st_mode & 0o077


def test_it_may_be_in_a_store(tmp_path):
    store, top = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.put("models", f"{top}/models", recursive=True)
    done = optimize(f"memory://{top}/models -o memory://{top}/out")
    assert done.exit_code == 0, done.output
    assert store.find(f"{top}/out") == [f"{top}/out/{name}/saved_model.pb" for name in VERSIONS]
    store.rm(top, recursive=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimize models -o models/new", "cannot lie in"),
        ("optimize models -o out.pb", "names a file"),
        ("inspect models", "Name one, such as models/one/1"),
    ],
)
def test_what_is_refused(words, message):
    before, done = files("."), CliRunner().invoke(cli, words.split())
    assert done.exit_code == 2 and message in done.stderr and files(".") == before, done.output

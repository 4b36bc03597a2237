"""`optihost optimize` with several models, and the checks that come before any work."""

import os
from pathlib import Path

import pytest
import support
from click.testing import CliRunner

import optihost
from optihost.cli import cli

GRAPH = "x = Placeholder(dtype=float32)\ni = Identity(x)\n{} = Neg(i)"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.pb", "b.pbtxt", "other/A.pb"):
        optihost.Graph.parse(GRAPH.format(Path(name).stem)).save(name)


def optimize(words):
    return CliRunner().invoke(cli, ["optimize", *words.split()])


def test_each_model_keeps_its_name_and_gets_its_own_report():
    assert optimize("a.pb b.pbtxt -o out --report reports/r.json").exit_code == 0
    assert sorted(os.listdir("out")) == ["a.pb", "b.pbtxt"]
    assert Path("out/a.pb").read_bytes() == optihost.optimize("a.pb").to_bytes()
    assert optihost.Report.load("reports/r.b.pbtxt.json").outputs == ["b"]


def test_one_bad_model_does_not_stop_the_others():
    Path("bad.pb").write_bytes(b"\x0a\xff\x12")
    done = optimize("bad.pb a.pb -o out")
    assert done.exit_code == 2 and "error: bad.pb" in done.stderr and "1 of 2 models failed" in done.stderr
    assert os.listdir("out") == ["a.pb"]


def test_with_jobs_a_crash_is_one_models_failure():
    Path("crash.py").write_text("import os\ndef optihost_optimize(graph):\n    if 'a' in graph: os._exit(9)\n")
    done = support.cli("optimize", "a.pb", "b.pbtxt", "-o", "out", "--jobs", 2, "--plugin", "crash.py")
    assert done.returncode == 1 and "a.pb: its worker process exited with status 9" in done.stderr, done.stderr
    assert os.listdir("out") == ["b.pbtxt"] and "wrote out/b.pbtxt: 3 -> 2 nodes" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.pb other/A.pb -o out", "would both become"),
        ("a.pb b.pbtxt -o a.pb", "OUT is a folder for them"),
        ("a.pb b.pbtxt -o other/A.pb", "cannot write other/A.pb/a.pb"),
        ("a.pb b.pbtxt -o out --passes prunne", "Did you mean 'prune'"),
        ("a.pb -o out.pb --verify --verify-inputs missing.npz", "cannot read missing.npz"),
        ("a.pb -o other", "not a SavedModel"),
        ("a.pb -o b.pbtxt/out.pb", "cannot write b.pbtxt/out.pb"),
        ("a.pb -o out.pb --report a.pb/report.json", "over or into IN"),
        ("a.pb -o out.pb --report out.pb", "over or into OUT"),
        ("a.pb -o out.pb --report b.pbtxt/report.json", "cannot write b.pbtxt/report.json"),
        ("a.pb -o out.pb --report other", "it is a folder"),
    ],
)
def test_it_is_refused_before_any_work(words, message):
    Path("spy.py").write_text("def optihost_optimize(graph):\n    open('ran', 'w')\n")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    done = optimize(f"{words} --plugin spy.py")
    assert done.exit_code == 2 and message in done.stderr, done.output
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_report_that_fails_late_leaves_out_as_it_was():
    assert optimize("a.pb -o out.pb --report /dev/full").exit_code == 2
    assert not Path("out.pb").exists()

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
import support

import optihost
from optihost import Graph
from optihost.api import demo_model


@pytest.fixture
def model(tmp_path):
    (tmp_path / "in.pb").write_bytes(demo_model())
    return tmp_path / "in.pb"


def test_optimize_prints_the_table_and_names_the_terminal_nodes(model, tmp_path):
    done = support.cli("optimize", model, "-v", "-o", tmp_path / "out.pbtxt", "--report", tmp_path / "report.json")
    assert (done.returncode, done.stderr) == (0, "")
    report = optihost.Report.load(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["version"] == 1
    assert report.after.nodes == len(Graph.load(tmp_path / "out.pbtxt")) < report.before.nodes
    assert (tmp_path / "out.pbtxt").read_text().startswith("node {")
    assert f"nodes {report.before.nodes} {report.after.nodes}" in " ".join(done.stdout.split())
    assert "every terminal node is kept: scores" in done.stdout
    assert sum(record.nodes_after - record.nodes_before for record in report.passes) == (
        report.after.nodes - report.before.nodes
    )


def test_out_may_be_in(model):
    expected = optihost.optimize(demo_model(), outputs=["scores"]).to_bytes()
    assert support.cli("optimize", model, "-o", model, "--outputs", "scores:0").returncode == 0
    assert model.read_bytes() == expected
    assert list(model.parent.iterdir()) == [model]


def test_inputs_can_be_pinned(tmp_path):
    Graph.parse("""
        x = Placeholder(dtype=float32, shape=<?, 3>)
        keep = Placeholder(dtype=float32)
        y = RealDiv(x, keep)
    """).save(tmp_path / "in.pb")
    flags = ["--input-shape", "x=2,-1", "--input-value", "keep=3"]
    assert support.cli("optimize", "in.pb", "-o", "out.pb", *flags, cwd=tmp_path).returncode == 0
    assert support.lines(Graph.load(tmp_path / "out.pb"))[:2] == [
        "x = Placeholder(dtype=float32, shape=<2, ?>)",
        "keep = Const(float32[]{3.0})",
    ]
    done = support.cli("optimize", "in.pb", "-o", "out.pb", "--input-shape", "x=2,4,1", cwd=tmp_path)
    assert done.returncode == 2 and "declared as [None, 3]" in done.stderr


def test_a_pinned_input_keeps_its_type():
    graph = Graph.parse("s = Placeholder(dtype=string)\nq = Placeholder(dtype=qint8)").to_bytes()
    pinned = optihost.optimize(graph, outputs=["s", "q"], input_values={"s": "a", "q": 3}).graph
    assert [pinned[name].output.dtype.name for name in "sq"] == ["string", "qint8"]
    with pytest.raises(optihost.InputError, match="takes string values"):
        optihost.optimize(graph, outputs=["s"], input_values={"s": [0]})


def test_inspect(model):
    found = json.loads(support.cli("inspect", model, "--json").stdout)
    assert found["inputs"] == [{"name": "image", "op": "Placeholder", "dtype": "float32", "shape": [None, 16, 16, 3]}]
    assert [(each["name"], each["shape"]) for each in found["outputs"]] == [("scores", [None, 10])]
    assert sum(found["ops"].values()) == found["nodes"] == support.cli("inspect", model, "--text").stdout.count(" = ")
    assert "[?, 16, 16, 3]" in support.cli("inspect", model).stdout


def test_names_from_a_model_stay_text(tmp_path):
    Graph.parse('"\\u001b[2J[red]x" = Placeholder(dtype=float32)\ny = "[/b]\\u001b"("\\u001b[2J[red]x")').save(
        tmp_path / "in.pb"
    )
    for arguments in (["inspect"], ["inspect", "--text"], ["optimize", "-v", "-o", "out.pb"]):
        done = support.cli(*arguments, "in.pb", cwd=tmp_path)
        assert done.returncode == 0 and "\x1b" not in done.stdout and "[/b]" in done.stdout


def test_demo_list_and_warmup():
    assert "Identity" in support.cli("demo").stdout
    listed = support.cli("list").stdout
    assert "  merge_duplicates" in listed.partition("cleanup:\n")[2].partition("\n\n")[0]
    assert max(map(len, listed.splitlines())) < 80
    assert "ready" in support.cli("warmup").stdout


@pytest.mark.parametrize("arguments", [["--help"], ["optimize", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    done = support.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"numba", "tensorflow", "numpy"}


def test_long_work_at_a_terminal_shows_progress(model, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef optihost_optimize(graph):\n    time.sleep(1.5)\n")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-P", "-m", "optihost", "optimize", model, "-o", "out.pb", "--plugin", "slow.py"]
    streams, shown = {"stderr": theirs, "stdout": subprocess.DEVNULL}, b""
    with subprocess.Popen(command, cwd=tmp_path, env=support.environment(TERM="xterm"), **streams) as process:
        os.close(theirs)
        # A terminal that nobody reads fills up and stops the writer. Reading fails once the writer has gone.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    assert process.returncode == 0
    assert b"slow: " in shown


def test_an_ordinary_run_imports_only_what_it_needs(model, tmp_path):
    done = support.cli("optimize", model, "-o", tmp_path / "out.pb", env={"PYTHONVERBOSE": "1", "OPTIHOST_JIT": "auto"})
    imported = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    assert done.returncode == 0 and "optihost_optimizers.cleanup.prune" in imported
    assert not imported & {"numba", "rich", "optihost.models.freezing", "optihost_optimizers.edits"}
    assert not imported & {"optihost.models.meta_graph", "optihost_optimizers.control_flow.simplify_loops"}


def test_a_small_graph_does_not_load_llvm(tmp_path):
    optihost.Graph.parse("x: float32<2>; y = Mul(x, 1.0)").save(tmp_path / "in.pb")
    env = {"PYTHONVERBOSE": "1", "OPTIHOST_JIT": "auto"}
    done = support.cli("optimize", tmp_path / "in.pb", "-o", tmp_path / "out.pb", env=env)
    assert done.returncode == 0 and "import 'numpy'" in done.stderr and "import 'llvmlite" not in done.stderr

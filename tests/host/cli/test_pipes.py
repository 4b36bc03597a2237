"""The command as a filter: standard input, the text form, dumps, the printed pipeline, help and completion."""

import os
import subprocess
import sys

import numpy as np
import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner
from support import tf_run

from optihost import Graph, Report
from optihost.cli import cli

TWICE = "x: float32<?, 3>\ny = Neg(x)\nz = Neg(y)\n"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.graph").write_text(TWICE)


def run(words, status=0, **settings):
    done = CliRunner().invoke(cli, words.split(), catch_exceptions=False, **settings)
    assert done.exit_code == status, done.output
    return done.output


def test_one_command_feeds_the_next():
    def piped(words, data):
        command = [sys.executable, "-m", "optihost", "optimize", "-", "-o", "-", *words.split()]
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout

    text = piped("--shapes", piped("--passes prune", TWICE.encode())).decode()
    assert text.splitlines()[-1] == "z = Identity(x)  # float32<?, 3>"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_a_private_file_on_standard_input_gives_private_results(tmp_path):
    (tmp_path / "in.graph").chmod(0o600)
    with open("in.graph") as file:
        words = "-m optihost optimize - -o out.graph --dump steps --dump-text"
        subprocess.run([sys.executable, *words.split()], stdin=file, capture_output=True, check=True, umask=0o022)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*.graph")} == {0o600}


@pytest.mark.parametrize(
    ("data", "message"), [("", "standard input is empty"), ("x: float32\ny = Neg(w)", "standard input: line 2")]
)
def test_bad_standard_input_is_named(data, message):
    assert message in run("optimize - -o out.pb", 2, input=data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_text_form_is_read_as_people_save_it(tmp_path, encoding):
    (tmp_path / "saved.txt").write_bytes(f"# né\n\n{TWICE}".replace("\n", "\r\n").encode(encoding))
    run("optimize saved.txt -o out.pb")
    assert Graph.load("out.pb").op_counts() == {"Placeholder": 1, "Identity": 1}


def test_a_written_text_form_holds_the_whole_graph(tmp_path):
    weights = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
    source = "producer 27; x: float32<?, 3>; h = MatMul(x, w); y = PartitionedCall(h, f=&f)"
    graph = Graph.parse(f"{source}\ndef f(a: float32, _noinline=true):\n  r = Tanh(a)\n  return r", w=weights)
    graph.save("in.pb")
    run("optimize in.pb -o out.graph")
    run("optimize out.graph -o out.pb")
    again, feeds = Graph.load("out.pb"), {"x": weights[:, :2].T}
    assert again.producer == 27
    assert [function.attrs["_noinline"] for function in again.functions.values()] == [True]
    np.testing.assert_array_equal(tf_run(again, feeds, ["y"])[0], tf_run(graph, feeds, ["y"])[0])

    (tmp_path / "shown.graph").write_text(run("inspect in.pb --text"))
    assert "left out of the text" in run("optimize shown.graph -o out.pb", 2)


def test_large_weights_are_refused_in_the_text_form(tmp_path):
    Graph.parse("y = Identity(w)", w=np.arange(1_100_000, dtype=np.float32)).save("in.pb")
    assert "at most 4 MB" in run("optimize in.pb -o in.graph", 2)
    assert (tmp_path / "in.graph").read_text() == TWICE


def test_text_goes_only_where_the_name_allows_it():
    assert "--text and --shapes" in run("optimize in.graph -o out.pb --text", 2)
    assert "Add --dump DIR" in run("optimize in.graph -o out.pb --dump-text", 2)


def test_a_dump_in_text_has_the_graph_that_failed(tmp_path):
    (tmp_path / "bad.py").write_text(
        "def optihost_optimize(graph):\n    graph.update(graph['z'], op='MatMul', inputs=[graph['x'].output] * 2)\n"
    )
    (tmp_path / "in.graph").write_text(TWICE.replace("?", "2"))
    said = run("optimize in.graph -o out.pb --plugin bad.py --dump steps --dump-text", 1)
    first, *_, last = sorted((tmp_path / "steps").iterdir())
    assert "y = Neg(x)  # float32<2, 3>" in first.read_text()
    assert last.name.endswith("-bad-failed.graph") and last.name in said
    assert "z = MatMul(x, x)" in last.read_text()


def test_the_pipeline_is_printed_as_it_runs():
    flags = "--target tensorflow --disable simplify_casts --enable round_weights --set round_weights.num_steps=7"
    rows = [line.split() for line in run(f"optimize --print-pipeline {flags}").splitlines()[2:]]
    run(f"optimize in.graph -o out.pb --report report.json {flags}")
    assert [row[1] for row in rows] == list(dict.fromkeys(each.name for each in Report.load("report.json").passes))
    assert any("num_steps=7" in " ".join(row) for row in rows)


def test_the_summary_is_short_unless_more_is_asked_for():
    assert len(run("optimize in.graph -o out.pb --outputs z").splitlines()) <= 6
    assert "Neg" in run("optimize in.graph -o out.pb -v")


def test_help_has_groups_and_whole_lines():
    assert "..." not in run("--help").partition("Commands:")[2]
    assert "--freeze" in run("optimize --help").partition("What runs:")[2]


def test_one_optimizer_is_shown_with_its_options():
    shown = run("list int8_weights")
    assert "--set int8_weights.minimum_size=" in shown and "fewer elements" in shown and "Before:" in shown
    assert "int8_weights" in run("list int8_weight", 2)


@pytest.mark.parametrize(
    ("words", "start", "wanted"),
    [
        ("optimize --enable", "prune,int8_w", [("plain", "prune,int8_weights")]),
        ("optimize --set", "int8_weights.m", [("plain", "int8_weights.minimum_size=")]),
        ("optimize --target", "se", [("plain", "serving")]),
        ("optimize -o", "ou", [("file", "ou")]),
        ("inspect", "in", [("file", "in")]),
    ],
)
def test_the_shell_completes(words, start, wanted):
    found = ShellComplete(cli, {}, "optihost", "_OPTIHOST_COMPLETE").get_completions(words.split(), start)
    assert [(each.type, each.value) for each in found] == wanted


def floats(*bits):
    return np.array(bits, np.uint32).view(np.float32)


@pytest.mark.parametrize(
    "array", [floats(0x7FC00000, 0xFFC00000, 0x80000000), np.array([b"\x82\xff\0", "é".encode(), b""], object)]
)
def test_the_text_form_keeps_every_bit(array):
    Graph.parse("y = Identity(w)", w=array).save("in.pb")
    run("optimize in.pb -o out.graph --passes prune")
    run("optimize out.graph -o out.pb --passes prune")
    assert Graph.load("out.pb")["w"].tensor == Graph.load("in.pb")["w"].tensor


def test_what_the_text_form_cannot_spell_is_refused(tmp_path):
    Graph.parse("y = Identity(w)", w=floats(0x7FC00001, 0)).save("packed.pb")
    generic = Graph.parse("x: float32; y = f(x)\ndef f(a: float32):\n  r = LeakyRelu(a, alpha=$slope)\n  return r")
    proto = generic.to_proto()
    proto.library.function[0].signature.attr.add(name="slope", type="float", default_value={"f": 3})
    Graph.load(proto).save("generic.pb")
    for name in ("packed.pb", "generic.pb"):
        assert "cannot hold this graph" in run(f"optimize {name} -o out.graph --passes prune", 2)
        assert "left out of the text" in run("inspect -", 2, input=run(f"inspect {name} --text"))


def test_a_function_with_an_unknown_op_stays_stateful():
    assert Graph.parse("f = f()\ndef f():\n  a = MyCounter()\n  return ^a").functions["f"].signature.is_stateful


def test_standard_input_holds_one_model():
    command = [sys.executable, "-m", "optihost", "diff", "-", "-"]
    done = subprocess.run(command, input=TWICE, capture_output=True, text=True)
    assert done.returncode == 2 and "standard input, which holds only one model" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it has no named pipes")
@pytest.mark.parametrize("inputs", ["-", "pipe"])
def test_inputs_cannot_be_piped(inputs):
    os.mkfifo("pipe")
    assert "cannot be standard input or a pipe" in run(f"inspect in.graph --verify-inputs {inputs}", 2)

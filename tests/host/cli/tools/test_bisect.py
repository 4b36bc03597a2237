"""`optihost bisect` names planted faults, and its reproducers fail again."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from optihost import Graph, api
from optihost.cli import cli
from optihost.runtimes.tensorflow import runtime

# Relu6 is Relu only while values stay below 6, so the first rewrites of this rule do no harm.
RULES = """
from optihost.patterns import op, rule, rules, var

@rule(op.Sigmoid(var.x))
def harmless(build, x):
    return build.Reciprocal(build.AddV2(build.Exp(build.Neg(x)), 1.0))

@rule(op.Relu(var.x))
def clip_relu(build, x):
    return build.Relu6(x)

optihost_optimize = rules(harmless, clip_relu)
"""
BYTES = """
import optihost

def optihost_optimize(graph_buf):
    graph = optihost.GraphDef.FromString(graph_buf)
    for node in [*graph.node, *(node for function in graph.library.function for node in function.node_def)]:
        if node.op == "Relu":
            node.op = "Relu6"
    return graph.SerializeToString()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewrites.py").write_text(RULES)
    Path("raw.py").write_text(BYTES)


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    runtime.tensorflow()
    import keras

    def dense(name, scale, activation="relu"):
        weights = keras.initializers.RandomUniform(-scale / 4, scale, seed=len(name))
        return keras.layers.Dense(8, activation, kernel_initializer=weights, name=name)

    layers = [dense("gate", 1, "sigmoid"), dense("small", 0.1), dense("large", 50), dense("last", 0.1)]
    path = tmp_path_factory.mktemp("keras") / "model"
    keras.Sequential([keras.Input((4,)), *layers, dense("head", 1, None)]).export(str(path), verbose=False)
    return path


def invoke(*words):
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)


def assert_replays(done):
    assert done.exit_code == 1, done.output
    command = done.stdout.rpartition("replay: ")[2]
    assert command in Path("reproducer/replay.sh").read_text()
    replayed = invoke(*shlex.split(command)[1:])
    assert replayed.exit_code == 1 and "verification failed" in replayed.stderr, replayed.output


@pytest.mark.parametrize("flags", [["--freeze", "--as-graph"], []], ids=["frozen", "in a function"])
def test_it_names_a_wrong_rule_in_a_keras_model(keras_model, flags):
    done = invoke("bisect", keras_model, "--plugin", "rewrites.py", *flags)
    assert "first wrong pass: rewrites" in done.stdout, done.output
    assert re.search(r"first wrong rewrite: clip_relu at '[^']*large[^']*'", done.stdout), done.output
    assert Graph.load(Path("reproducer/before.pb")).op_counts() == {"Identity": 1, "Placeholder": 1, "Relu": 1}
    assert np.load("reproducer/inputs.npz")["input_0"].max() > 6  # no seeded input is
    assert_replays(done)


def test_it_names_a_wrong_bytes_plugin_and_the_node_that_it_broke(keras_model):
    done = invoke("bisect", keras_model, "--plugin", "raw.py", "--freeze", "--as-graph")
    assert "first wrong pass: raw" in done.stdout, done.output
    assert re.search(r"first wrong node: '[^']*large[^']*'", done.stdout), done.output
    assert len(Graph.load(Path("reproducer/before.pb"))) == 3
    assert_replays(done)


def test_the_cut_grows_until_the_rule_matches():
    Path("wide.py").write_text(
        "from optihost.patterns import op, rule, rules, var\n"
        "@rule(op.Sqrt(op.Square(op.Tanh(var.x))))\n"
        "def root_of_square(build, x):\n"
        "    return build.Tanh(x)\n"
        "optihost_optimize = rules(root_of_square)\n"
    )
    text = (
        "x = Placeholder(dtype=float32, shape=<?, 9>)\na = Sin(x)\nb = Tanh(a)\nc = Square(b)\nd = Sqrt(c)\ny = Exp(d)"
    )
    Graph.parse(text).save("in.pb")
    done = invoke("bisect", "in.pb", "--plugin", "wide.py")
    assert [node.name for node in Graph.load(Path("reproducer/before.pb"))] == ["input_0", "b", "c", "d", "output_0"]
    assert_replays(done)


def test_a_fault_that_needs_the_whole_model_keeps_it():
    Path("far.py").write_text(
        "def optihost_optimize(graph):\n    if 'x' in graph: graph.update(graph['y'], op='Cos')\n"
    )
    Graph.parse("x = Placeholder(dtype=float32, shape=<2>)\ny = Sin(x)").save("in.pb")
    Path("in.pb").chmod(0o600)
    done = invoke("bisect", "in.pb", "--plugin", "far.py")
    assert {file.stat().st_mode & 0o077 for file in Path("reproducer").iterdir()} == {0}
    assert "update at 'y'" in done.stdout and "the whole model" in done.stdout
    assert_replays(done)


def test_a_right_pipeline_has_no_culprit():
    Path("demo.pb").write_bytes(api.demo_model())
    done = invoke("bisect", "demo.pb")
    assert done.exit_code == 0 and "No pass makes verification fail" in done.stdout
    assert not Path("reproducer").exists()

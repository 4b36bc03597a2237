"""The three plugins in examples/."""

import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, check, cli, environment, lines, tf_run

import optihost

PRINTS, SWISH, RELUS = (ROOT / "examples" / f"{name}.py" for name in ("remove_prints", "fuse_swish", "collapse_relus"))
X = np.float32([-2, -0.5, 0, 3])

PRINTING = """
    x = Placeholder(dtype=float32, shape=<4>)
    checked = CheckNumerics(x, message="not finite")
    text = StringFormat(x, template="x is %s")
    say = PrintV2(text, ^checked)
    y = Neg(x, ^say)
"""


def test_a_print_goes_and_what_it_waited_for_stays():
    import tensorflow as tf

    graph = check(PRINTING, {"x": X}, passes=[], plugins=[PRINTS])
    assert {"say = NoOp(^checked)", "y = Neg(x, ^say)"} <= set(lines(graph))
    with pytest.raises((tf.errors.InvalidArgumentError, AssertionError), match="not finite"):
        tf_run(graph, {"x": X * np.nan}, ["y"])


def test_a_preserved_print_stays():
    result = optihost.optimize(optihost.Graph.parse(PRINTING), preserve=["say"], passes=[], plugins=[PRINTS])
    assert result.graph["say"].op == "PrintV2"
    assert [record.status for record in result.report.passes] == ["unchanged"]


GATED = """
    x = Placeholder(dtype=float32, shape=<4>)
    other = Placeholder(dtype=float32, shape=<4>)
    gate = Sigmoid(x)
    y = Mul({})
"""


@pytest.mark.parametrize("operands", ["x, gate", "gate, x"])
def test_swish_becomes_the_declared_op(operands):
    graph = optihost.optimize(optihost.Graph.parse(GATED.format(operands)), outputs=["y"], plugins=[SWISH]).graph
    assert lines(graph) == ["x = Placeholder(dtype=float32, shape=<4>)", "y = MySwish(x)"]
    assert graph["y"].is_pure
    assert graph["y"].output.shape == (4,)


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        (GATED.format("other, gate"), ["y"]),
        (GATED.format("x, gate"), ["y", "gate"]),
        (GATED.format("x, gate").replace("float32", "float64"), ["y"]),
    ],
    ids=["another factor", "a fetched gate", "another type"],
)
def test_what_is_not_a_whole_float32_swish_stays(text, outputs):
    graph = optihost.optimize(optihost.Graph.parse(text), outputs=outputs, passes=[], plugins=[SWISH]).graph
    assert graph["y"].op == "Mul"


REPEATED = """
    x = Placeholder(dtype=float32, shape=<4>)
    a = Relu(x)
    b = Relu(a)
    c = Relu(b)
    y = Neg(c)
"""
COLLAPSED = ["x = Placeholder(dtype=float32, shape=<4>)", "a = Relu(x)", "y = Neg(a)"]


def test_repeated_relus_collapse():
    assert lines(check(REPEATED, {"x": X}, passes=[], plugins=[RELUS])) == COLLAPSED


def test_a_relu_after_a_fed_one_stays():
    graph = check(REPEATED, {"a": X}, passes=[], plugins=[RELUS])
    assert lines(graph)[-2:] == ["b = Relu(a)", "y = Neg(b)"]


@pytest.mark.parametrize("mode", ["never", "always"])
def test_cubes_become_products(monkeypatch, mode):
    monkeypatch.setenv("OPTIHOST_JIT", mode)
    text = "x: float32<4>; a = Pow(x, 3.0); b = Pow(a, 3.0); c = Pow(b, 4.0); y = Pow(c, float32[1, 1]{3.0})"
    graph = check(text, {"x": X / 2}, passes=[], plugins=[ROOT / "examples/multiply_cubes.py"], tolerance=1e-5)
    assert [graph[name].op for name in "abcy"] == ["Mul", "Mul", "Pow", "Pow"]


def collapse(folder):
    optihost.Graph.parse(REPEATED).save(folder / "in.pb")
    return ["optimize", folder / "in.pb", "-o", folder / "out.pb", "--passes", "collapse_relus", "--plugin", RELUS]


def test_the_kernel_runs_interpreted_from_the_command_line(tmp_path):
    done = cli(*collapse(tmp_path), env={"OPTIHOST_JIT": "never"})
    assert done.returncode == 0, done.stderr
    assert lines(optihost.Graph.load(tmp_path / "out.pb")) == COLLAPSED


# OPTIHOST_JIT=always would also compile all of the host's kernels into the empty cache, which takes a while.
COMPILE_ONLY_THE_PLUGIN = """
import sys
from optihost.cli import main
from optihost.kernels import jit

run = jit.Kernel.run

def run_compiled_if_the_plugins(self, size, *args, **keywords):
    jit._state.mode = "always" if self.__name__ == "find_repeats" else "never"
    result = run(self, size, *args, **keywords)
    if self.__name__ == "find_repeats":
        print("machine code:", bool(self._entries), "numba:", "numba" in sys.modules, flush=True)
    jit._state.mode = "never"
    return result

jit.Kernel.run = run_compiled_if_the_plugins
main()
"""


def test_the_kernel_compiles_once_for_two_processes(tmp_path):
    env = environment(OPTIHOST_JIT="never", NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    for is_first in (True, False):
        command = [sys.executable, "-P", "-c", COMPILE_ONLY_THE_PLUGIN, *collapse(tmp_path)]
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        assert f"machine code: True numba: {is_first}" in done.stdout
        assert lines(optihost.Graph.load(tmp_path / "out.pb")) == COLLAPSED
        (tmp_path / "out.pb").unlink()

"""A plugin can say whatever a built-in can: what wakes it, that it is lossy, its roles, and a target of its own."""

import json
import sys
import types

import pytest
from support import cli

import optihost
from optihost import CustomOp, Graph, InputError, Optimizer, Role, TargetProfile, Trait
from optihost.ops.targets.profiles import PROFILES
from optihost.pipeline import plugins
from optihost.pipeline.options import TARGETS

SCALED = "x = Placeholder(dtype=float32, shape=<?, 3>)\ny = Mul(x, 2.0)"
CHIP = """
import optihost

def optihost_targets():
    return [optihost.TargetProfile(name="chip", reader="the chip", ops={"Placeholder", "Const", "Mul"})]

def optihost_describe():
    return optihost.Optimizer(targets=["chip"], requires=["check_target"])

def optihost_optimize(item):
    item.note(f"{item.target}: {item.profile.allows('Mul')}, {item.profile.allows('Square')}")
"""


def plugin(optimize, **description):
    described = Optimizer(name="mine", **description)
    return types.SimpleNamespace(optihost_optimize=optimize, optihost_describe=lambda: described)


@pytest.mark.parametrize(
    ("wakes_on", "is_called"),
    [("Mul", True), (["Exp"], False), (Trait.ELEMENTWISE, True), ([Trait.WHILE, "functions"], False)],
)
def test_it_is_called_only_for_what_wakes_it(wakes_on, is_called):
    calls = []
    optihost.optimize(Graph.parse(SCALED), plugins=[plugin(lambda: calls.append(1), wakes_on=wakes_on)])
    assert bool(calls) == is_called


def test_a_custom_op_wakes_by_its_traits():
    calls = []
    mine = plugin(lambda: calls.append(1), wakes_on=[Trait.ELEMENTWISE])
    ops = [CustomOp("Mine", inputs=["x: float"], outputs=["y: float"], traits=Trait.ELEMENTWISE)]
    mine.optihost_ops = lambda: ops
    optihost.optimize(Graph.parse("x = Placeholder(dtype=float32)\ny = Mine(x)", ops), plugins=[mine])
    assert calls


def test_a_bundle_imports_a_module_only_to_call_it(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text("def optihost_optimize(item):\n    item.note('awake')\n")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = types.SimpleNamespace(
        optihost_plugins=lambda: [Optimizer(module="sleeper", phase="rewrite", wakes_on=["Exp"])]
    )
    optihost.optimize(Graph.parse(SCALED), plugins=[bundle])
    assert "sleeper" not in sys.modules
    assert "awake" in optihost.optimize(Graph.parse(SCALED + "\nz = Exp(y)"), plugins=[bundle]).report.notes
    del sys.modules["sleeper"]


def test_a_lossy_plugin_sets_the_tolerance():
    def round_off(graph):
        graph.become(graph["y"], "Mul", [graph["x"].output, 2.02])

    with pytest.raises(optihost.VerificationError):
        optihost.optimize(Graph.parse(SCALED), plugins=[plugin(round_off)], verify=True)
    result = optihost.optimize(Graph.parse(SCALED), plugins=[plugin(round_off, tolerance=0.05)], verify=True)
    assert any("mine is lossy, so the default tolerance is 0.05" in note for note in result.verification.notes)


def test_a_plugin_that_reads_updates_runs_before_freezing():
    seen = []
    graph = Graph.parse("v = VariableV2(dtype=float32, shape=<>)\nx = Placeholder(dtype=float32)\ny = Exp(x)")
    meta = optihost.io.formats.protos.message_class("MetaGraphDef")(graph_def=graph.to_proto())
    mine = plugin(lambda graph: seen.append("v" in graph), roles=[Role.READS_UPDATES])
    optihost.optimize(meta, outputs="y", freeze=True, plugins=[mine])
    assert seen == [True, False]


@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_a_plugin_adds_a_target(tmp_path, flags):
    (tmp_path / "chip.py").write_text(CHIP)
    Graph.parse(SCALED + "\nz = Exp(y)").save(tmp_path / "in.pb")
    files = [tmp_path / "in.pb", "-o", tmp_path / "out.pb", "--report", tmp_path / "report.json"]
    done = cli("optimize", *files, "--target", "chip", "--plugin", tmp_path / "chip.py", *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert "chip: True, False" in report["notes"]
    assert report["warnings"] == ["the chip has no 'Exp' (node 'z')."]


def test_naming_an_installed_target_loads_its_plugin(tmp_path, monkeypatch):
    (tmp_path / "chip.py").write_text(CHIP)
    installed = plugins.load(tmp_path / "chip.py")
    monkeypatch.setattr(plugins, "third_party", lambda: (installed, []))
    assert "chip: True, False" in optihost.optimize(Graph.parse(SCALED), target="chip").report.notes
    with pytest.raises(InputError, match="no target 'ship'"):
        optihost.optimize(Graph.parse(SCALED), target="ship")


@pytest.mark.parametrize("name", ["onnx", "serving"])
def test_a_target_cannot_be_replaced(name):
    other = types.SimpleNamespace(optihost_targets=lambda: [TargetProfile(name=name, reader="mine")])
    with pytest.raises(InputError, match=f"there is a target '{name}' already"):
        optihost.optimize(Graph.parse(SCALED), plugins=[other])


def test_the_built_in_targets_are_known_everywhere():
    assert PROFILES.keys() == set(TARGETS)
    assert {target for each in plugins.builtins() for target in each.description.targets} <= set(TARGETS)

"""The report says how a plugin's rules fared, and why one never fired."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.manual import run as command

import optihost
from optihost import Graph, OptihostWarning, Optimizer, Phase, Report
from optihost.patterns import const, decline, misses, op, rest, rule, rules, var, variable

x = var.x
DENSE = """
    x = Placeholder(dtype=float32, shape=<?, 2>)
    first = Relu(x)
    p = MatMul(first, w)
    s = BiasAdd(p, b)
    second = Relu(s)
    y = AddV2(second, first)
"""


def dense():
    return Graph.parse(DENSE, w=np.float32([[1, 2], [3, 4]]), b=np.float32([5, 6]))


def fared(*plugins, **options):
    return optihost.optimize(dense(), outputs="y", plugins=plugins, **options).report.rules


def capped(pattern):
    @rule(pattern, same_values=False)
    def cap(build, x):
        return build.Relu6(x)

    return cap


def test_firings_are_counted_for_plugins_only():
    def in_place(graph):
        graph.become(graph["y"], "Sub", graph["y"].inputs, rule="subtract", same_values=False)

    found = fared(capped(op.Relu(x)), in_place, target="tensorflow")
    assert [(each.optimizer, each.name, each.fired, each.nearest_miss) for each in found] == [
        ("cap", "cap", 2, None),
        ("in_place", "subtract", 1, None),
    ]


@pytest.mark.parametrize(
    ("pattern", "miss", "hint"),
    [
        (op.Relu(op.BiasAdd(op.Conv2D(x, var.w), var.b)), "at 'second', 'p' is a MatMul, not a Conv2D", None),
        (op.MatMul(x, var.w, transpose_b=True), "'p' has transpose_b=False, not True", None),
        (op.Relu(x) @ var.w, "at 'p', 'first' has other users", ".shared()"),
        (x @ variable.w, "at 'p', 'w' is a Const, where a variable", "const.w"),
        (op.Add(x, var.y), "the graph has no Add", "it has 1 AddV2"),
    ],
)
def test_the_nearest_miss(pattern, miss, hint):
    [record] = fared(capped(pattern))
    assert record.fired == 0 and record.nearest_miss.startswith(miss)
    assert [hint in each for each in record.hints] == [True] * bool(hint)


def test_a_rule_that_comes_too_late_is_told_so():
    late = SimpleNamespace(
        optihost_optimize=rules(capped(x @ var.w)), optihost_describe=lambda: Optimizer(phase=Phase.FINISH)
    )
    [record] = fared(late, target="tensorflow")
    assert record.hints[0] == "it has 1 _FusedMatMul" and "the original has 1 MatMul" in record.hints[1]


def test_weights_that_are_variables(tmp_path):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.w = tf.Variable(np.eye(2, dtype="float32"))
    module.f = tf.function(lambda x: x @ module.w, input_signature=[tf.TensorSpec([None, 2])])
    tf.saved_model.save(module, str(tmp_path), module.f)
    [record] = optihost.optimize(tmp_path, plugins=[capped(x @ const.w)]).report.rules
    assert record.hints[0].startswith("these weights are variables")
    assert optihost.optimize(tmp_path, plugins=[capped(x @ const.w)], target="serving").report.rules[0].fired


def test_reasons_are_counted_by_node_and_the_function_is_not_asked_again():
    asked = []

    @rule(op.Relu(x))
    def shy(root):
        asked.append(root.name)
        return decline("too narrow") if root.name == "first" else None

    [record] = fared(shy)
    assert record.declined == {"too narrow": 1, "its function returned None": 1}
    assert (record.nearest_miss, asked) == ("'first' matches, and is declined", ["first", "second"])


def test_a_misspelt_op_gets_a_hint():
    with pytest.warns(optihost.OptihostWarning, match="cannot match"):
        [record] = fared(capped(op.Rleu(x)))
    assert record.hints == ["Did you mean 'Relu'?"]


def test_a_refusal_by_the_editor_is_a_reason():
    def cut(graph):
        graph.replace(graph["x"], graph["w"].output, rule="cut")

    [record] = fared(cut, inputs="x")
    assert [reason.startswith("the editor refused the replacement: the node is fed") for reason in record.declined] == [
        True
    ]


def test_built_ins_are_not_searched(monkeypatch):
    monkeypatch.delattr(misses, "_note_nearest_miss")
    assert fared(target="tensorflow") == []


@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_the_summary_and_the_json_have_it(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense().save("in.pb")
    (tmp_path / "mine.py").write_text(
        "from optihost.patterns import *\n"
        "@rule(op.Relu(var.x))\ndef shy(x):\n    return decline('too few channels')\n"
        "@rule(var.a + var.b)\ndef swap(a, b):\n    return a - -b\n"
        "optihost_optimize = rules(shy, swap)\n"
    )
    said = command("optimize", "in.pb", "-o", "out.pb", "--plugin", "mine.py", "--report", "r.json", *flags)
    assert "rule shy of mine never fired\n" in said and "  declined at 2 nodes: too few channels\n" in said
    assert "rule swap of mine fired once\n" in said
    assert json.loads((tmp_path / "r.json").read_text())["rules"][0]["declined"] == {"too few channels": 2}
    assert [each.fired for each in Report.load("r.json").rules] == [0, 1]


@pytest.mark.parametrize("phase", [Phase.REWRITE, Phase.SIMPLIFY])
def test_a_rule_that_would_keep_firing_is_stopped_and_named(phase):
    @rule(op.BiasAdd(x @ const.w, var.b))
    def halve(build, x, w, b):
        return build.BiasAdd(x @ (w / 2), b)

    plugin = SimpleNamespace(optihost_optimize=rules(halve), optihost_describe=lambda: Optimizer(phase=phase))
    with pytest.warns(OptihostWarning, match="rule 'halve' would keep firing at 's'.*same_values=False"):
        result = optihost.optimize(dense(), outputs="y", plugins=[plugin])
    assert result.graph.nodes("MatMul")[0].inputs[1].constant[0, 0] == 0.5 and not result.report.notes


@pytest.mark.parametrize(
    ("description", "why"),
    [
        ({"targets": ["onnx"]}, "it is for --target onnx"),
        ({"fast_math": True}, "it needs --fast-math"),
        ({"default": False}, "it needs --enable p"),
    ],
)
def test_a_plugin_that_does_not_run_is_told_why(description, why):
    plugin = SimpleNamespace(optihost_optimize=rules(), optihost_describe=lambda: Optimizer(name="p", **description))
    assert optihost.optimize(dense(), outputs="y", plugins=[plugin]).report.notes == [
        f"The plugin p did not run: {why}"
    ]


@rule(op.AddN(rest.parts))
def drop_one_zero(build, parts):
    return next((build.AddN(parts[:i] + parts[i + 1 :]) for i, part in enumerate(parts) if part.number == 0), None)


@rule(op.Sum(x, const.axes, keep_dims=True))
def drop_one_axis(build, x, axes):
    return build.Sum(x, axes[1:], keep_dims=True) if x.shape[axes[0]] == 1 else None


@pytest.mark.parametrize(
    ("each", "line"), [(drop_one_zero, "AddN(s, 0.0, 0.0, s)"), (drop_one_axis, "Sum(x, [0, 1, 2], keep_dims=true)")]
)
def test_a_rule_that_makes_progress_at_one_node_is_not_stopped(each, line):
    graph = Graph.parse(f"s: float32<>; x: float32<1, 1, 3>; y = {line}")
    report = optihost.optimize(graph, outputs="y", passes=[], plugins=[each]).report
    assert report.rules[0].fired == 2 and not report.warnings


@pytest.mark.parametrize(
    ("equation", "fired"),
    [("abk,kn->abn", 1), ("...bk,kn->...bn", 1), ("abk,nk->abn", 0), ("abk,kn->ban", 0), ("aak,kn->aan", 0)],
)
def test_a_product_is_matched_when_it_is_spelled_as_an_einsum(equation, fired):
    @rule(x @ const.w, same_values=False)
    def plain(x, w):
        return x @ w

    graph = Graph.parse(f'x: float32<2, 2, 2>; y = Einsum(x, float32[2, 2]{{1, 2, 3, 4}}, equation="{equation}")')
    assert optihost.optimize(graph, outputs="y", passes=[], plugins=[plain]).report.rules[0].fired == fired


def test_a_rule_is_stopped_though_it_builds_another_spelling():
    @rule(x + const.c)
    def halve(x, c):
        return x + c / 2

    with pytest.warns(OptihostWarning, match="would keep firing"):
        result = optihost.optimize(Graph.parse("x: float32; y = Add(x, 8.0)"), passes=[], plugins=[halve])
    assert result.graph["y"].inputs[1].number == 4

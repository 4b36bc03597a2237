"""A plugin places itself with before=, after= and requires=."""

import types

import numpy as np
import pytest

import optihost
from optihost import InputError, Optimizer, Phase

GRAPH = optihost.Graph.parse("x = Placeholder(dtype=float32)\ny = Tanh(x)")


def plugin(name, optimize=lambda graph: None, **description):
    module = types.ModuleType(name)
    module.optihost_describe = lambda: Optimizer(**description)
    module.optihost_optimize = optimize
    return module


def run(*plugins, **options):
    records = optihost.optimize(GRAPH, plugins=plugins, **options).report.passes
    return {record.name: record.phase for record in records}


def test_before_moves_a_plugin_into_the_other_phase():
    ran = run(plugin("mine", before="fold_constants"))
    assert list(ran)[list(ran).index("mine") + 1] == "fold_constants"
    assert ran["mine"] == "simplify"
    assert [name for name in ran if name != "mine"] == list(run())


def test_after_moves_a_plugin_no_further_than_it_must():
    ran = run(plugin("mine", phase=Phase.PREPARE, after=["prune", "fold_constants"]))
    assert list(ran)[list(ran).index("mine") - 1] == "fold_constants"
    assert ran["mine"] == "simplify"
    assert run(plugin("late", after="prune"))["late"] == "rewrite"


def test_plugins_place_themselves_by_each_other():
    ran = run(plugin("c", after="b"), plugin("b", before="prune"), plugin("a", before="b"))
    assert [name for name, phase in ran.items() if phase != "prepare"][:3] == ["a", "b", "prune"]
    assert ran["c"] == "rewrite"


def test_requires_runs_the_other_first():
    ran = run(plugin("mine", phase=Phase.PREPARE, order=1, requires="strip_debug"), passes=[])
    assert list(ran) == ["strip_debug", "mine"]


def test_an_optimizer_that_does_not_run_asks_for_nothing():
    assert run(plugin("mine", before="strip_debug"))["mine"] == "rewrite"


def test_a_plugin_that_takes_bytes_runs_last():
    def on_bytes(graph_buf):
        return None

    assert list(run(on_bytes, plugin("in_place")).items())[-1] == ("on_bytes", "finish")


def dense():
    text = "x = Placeholder(dtype=float32, shape=<?, 2>)\np = MatMul(x, w)\ns = BiasAdd(p, b)\nr = Relu(s)\ny = Neg(r)"
    return optihost.Graph.parse(text, w=np.float32([[1, 2], [3, 4]]), b=np.float32([5, 6]))


def test_by_default_each_plugin_sees_a_simplified_graph_that_is_not_yet_fused():
    seen = []

    def scale(graph):
        seen.append(set(graph.op_counts()))
        (product,) = graph.nodes("MatMul")
        build, (x, w) = graph.builder(product), product.inputs
        graph.replace(product, build.MatMul(x, build.Identity(build.Mul(w, 2.0))), same_values=False)

    many = [plugin(f"scale_{number}", scale) for number in range(14)]  # more than there are rounds
    result = optihost.optimize(dense(), outputs="y", target="tensorflow", plugins=many)
    assert seen == [{"Placeholder", "Const", "MatMul", "BiasAdd", "Relu", "Neg"}] * 14
    (fused,) = result.graph.nodes("_FusedMatMul")
    assert fused.inputs[1].constant[0, 0] == 2**14 and not result.report.notes


@pytest.mark.parametrize("phase", [None, Phase.PREPARE, Phase.FINISH])
@pytest.mark.parametrize("place", [{"before": "fuse_activations"}, {"before": "prune"}, {"after": "merge_functions"}])
def test_placing_an_optimizer_does_not_make_it_repeat(phase, place):
    def halve(graph):
        graph.update(graph["w"], tensor=optihost.Tensor(graph["w"].output.constant / 2))

    result = optihost.optimize(
        dense(), outputs="y", target="tensorflow", plugins=[plugin("halve", halve, phase=phase, **place)]
    )
    assert result.graph["w"].output.constant[0, 0] == 0.5 and not result.report.notes


def growing(limit, **description):
    def grow(graph):
        if len(graph.nodes("Exp")) < limit:
            graph.reroute(graph["x"].output, graph.builder(graph["x"]).Exp(graph["x"].output))

    return plugin("grow", grow, phase=Phase.SIMPLIFY, **description)


@pytest.mark.parametrize("place", [{"before": "full_precision"}, {"after": "check_training"}])
def test_placing_an_optimizer_does_not_stop_it_repeating(place):
    assert optihost.optimize(GRAPH, target="tflite", plugins=[growing(3, **place)]).graph.op_counts()["Exp"] == 3


def test_no_fixed_point_names_only_the_optimizer_that_keeps_changing():
    notes = optihost.optimize(GRAPH, outputs="y", plugins=[growing(99)], max_rounds=3).report.notes
    assert notes == ["No fixed point within 3 rounds of: grow"]


@pytest.mark.parametrize(
    ("description", "options", "message"),
    [
        ({"before": "prune", "after": "fold_constants"}, {}, "no order suits .* 'mine'"),
        ({"after": "fold_constnts"}, {}, "runs after another, .* 'fold_constants'"),
        ({"requires": "prune"}, {"disable": "prune"}, "requires 'prune', which is disabled"),
    ],
)
def test_what_cannot_be_done_is_refused(description, options, message):
    with pytest.raises(InputError, match=message):
        run(plugin("mine", **description), **options)

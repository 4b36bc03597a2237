"""A plugin places itself with before=, after= and requires=."""

import types

import pytest

import optihost
from optihost import InputError, Optimizer, Phase

GRAPH = optihost.Graph.parse("x = Placeholder(dtype=float32)\ny = Tanh(x)")


def plugin(name, **description):
    module = types.ModuleType(name)
    module.optihost_describe = lambda: Optimizer(**description)
    module.optihost_optimize = lambda graph: None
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
    assert run(plugin("late", after="prune"))["late"] == "finish"


def test_plugins_place_themselves_by_each_other():
    ran = run(plugin("c", after="b"), plugin("b", before="prune"), plugin("a", before="b"))
    simplifying = [name for name, phase in ran.items() if phase != "prepare"]
    assert (simplifying[:3], simplifying[-1]) == (["a", "b", "prune"], "c")


def test_requires_runs_the_other_first():
    ran = run(plugin("mine", phase=Phase.PREPARE, order=1, requires="strip_debug"), passes=[])
    assert list(ran) == ["strip_debug", "mine"]


def test_an_optimizer_that_does_not_run_asks_for_nothing():
    assert run(plugin("mine", before="strip_debug"))["mine"] == "finish"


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

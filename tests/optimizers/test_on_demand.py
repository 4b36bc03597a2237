"""An ordinary run imports only the optimizers that it needs, and loses no rewrite by that.

The cases in test_every_rule.py run through the stand-ins too, so each rule is shown to fire behind its trigger.
"""

import importlib
import importlib.metadata

import pytest

import optihost
from optihost.patterns import Rule
from optihost.pipeline import plugins
from optihost.pipeline.options import TARGETS
from optihost.pipeline.plan import Plan
from optihost_optimizers.on_demand import TRIGGERS, trigger_ops

GUARDED = {"layout.simplify_transposes", "algebra.simplify_spectra"}
"""Their rules need one of the triggers, though not at the root."""


@pytest.mark.parametrize("target", TARGETS)
def test_the_short_list_has_the_same_steps_as_the_whole_one(target, monkeypatch):
    def steps():
        found, _ = Plan(optihost.Options(target=target)).steps({"CPU"})
        return [(s.name, s.phase, s.plugin.description.within_profile, s.plugin.description.disables) for s in found]

    short, everything = steps(), plugins.builtins()
    assert len(short) == len(plugins.builtins(default_for=target)) - (
        "merge_functions" not in dict(s[:2] for s in short)
    )
    monkeypatch.setattr(plugins, "builtins", lambda **_: everything)
    assert short == steps()


@pytest.mark.parametrize("name", TRIGGERS)
def test_a_stand_in_hides_no_rule_and_no_hook(name):
    module = vars(importlib.import_module(f"optihost_optimizers.{name}"))
    assert {each for each in module if each.startswith("optihost_")} == {"optihost_describe", "optihost_optimize"}
    roots = {op for each in module.values() if isinstance(each, Rule) for op in each._root_ops}
    assert roots <= trigger_ops(name) or name in GUARDED


def test_the_built_ins_are_those_of_the_entry_point():
    [entry] = importlib.metadata.distribution("optihost").entry_points.select(group=plugins.ENTRY_POINT_GROUP)
    assert entry.value == plugins.BUILTIN_MODULE

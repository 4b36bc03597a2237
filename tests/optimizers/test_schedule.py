"""The schedule describes every built-in, and a run loses no rewrite by leaving some of them asleep."""

import importlib.metadata

import pytest
from support import ROOT

from optihost import Graph, Trait, ops_with
from optihost.patterns import Rule
from optihost.pipeline import plugins

GUARDED = {"simplify_transposes", "simplify_spectra", "simplify_features"}
"""Their rules need one of the ops that wake them, though not at the root."""


def test_every_module_is_described_once():
    modules = [
        f"optihost_optimizers.{path.parent.name}.{path.stem}"
        for path in ROOT.glob("optimizers/*/[a-z]*.py")
        if "\nBefore:\n" in path.read_text()
    ]
    assert sorted(plugin.description.module for plugin in plugins.builtins()) == sorted(modules)


@pytest.mark.parametrize("plugin", plugins.builtins(), ids=lambda plugin: plugin.name)
def test_a_description_hides_no_rule_and_no_hook(plugin):
    module = vars(importlib.import_module(plugin.description.module))
    assert {each for each in module if each.startswith("optihost_")} == {"optihost_optimize"}
    waking = {
        op for each in plugin.description.wakes_on for op in (ops_with(each) if isinstance(each, Trait) else [each])
    }
    if waking and plugin.name not in GUARDED:
        assert {op for each in module.values() if isinstance(each, Rule) for op in each._root_ops} <= waking


@pytest.mark.parametrize("plugin", plugins.builtins(), ids=lambda plugin: plugin.name)
def test_what_wakes_it_is_spelt_right(plugin):
    names = {each for each in plugin.description.wakes_on if isinstance(each, str)} - {"functions"}
    assert {name for name in names if Graph().signature(name) is None} == set()


def test_the_built_ins_are_those_of_the_entry_point():
    [entry] = importlib.metadata.distribution("optihost").entry_points.select(group=plugins.ENTRY_POINT_GROUP)
    assert entry.value == plugins.BUILTIN_MODULE

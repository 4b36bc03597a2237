"""Every rule of every built-in has a case in its folder's rule_cases.py where it fires, and one where it must not."""

import ast
import warnings

import pytest
from support import ROOT
from support.rewrite_cases import FOLDERS, cases_of

import optihost

WITHOUT_RULES = ("check_target", "check_training", "grappler")
"""The first two change nothing, and the last hands the whole graph to TensorFlow."""


def rules_in(path):
    """The functions that are decorated as rules, and the names under which edits are counted."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.FunctionDef) and any(
            ast.unparse(each).startswith("rule(") for each in node.decorator_list
        ):
            yield node.name
        elif isinstance(node, ast.Call):
            names = [each.value for each in node.keywords if each.arg == "rule"]
            names += node.args[:1] if getattr(node.func, "attr", "") in ("rewrite", "edit") else []
        for name in names:
            choices = [name.body, name.orelse] if isinstance(name, ast.IfExp) else [name]
            yield from (each.value for each in choices if isinstance(each, ast.Constant))


def fired(case, model, options):
    if isinstance(model, str):
        model = optihost.Graph.parse(model)
        options = {"outputs": [name for name in ("y", "z") if name in model], **options}
    with warnings.catch_warnings(action="ignore", category=optihost.OptihostWarning):
        report = optihost.optimize(model() if callable(model) else model, passes=case.passes, **options).report
    return {rule for record in report.passes for rule in record.rewrites}


@pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(name, case, id=f"{folder}-{name}") for folder in FOLDERS for name, case in cases_of(folder).items()],
)
@pytest.mark.usefixtures("eight_bits_win")
def test_a_rule_fires_and_holds_back(name, case):
    rule, model, options = name.rpartition(".")[2], case.miss, case.options
    assert rule in fired(case, case.fires, case.options)
    if isinstance(case.miss, dict):
        model, options = case.fires, {**options, **case.miss}
    elif isinstance(case.miss, tuple):
        model = case.fires.replace(*case.miss)
    assert rule not in fired(case, model, options)


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_rule_lacks_a_case(folder):
    """A rule in a shared module may be tried with any optimizer. One whose name is computed counts as its optimizer."""
    tried = [(name.rpartition(".")[2], case.passes.split(",")) for name, case in cases_of(folder).items()]
    missing = []
    for path in sorted((ROOT / "optimizers" / folder).glob("*.py")):
        is_shared = path.stem.startswith("_")
        known = {rule for rule, passes in tried if is_shared or path.stem in passes}
        missing += [f"{path.stem}.{rule}" for rule in sorted(set(rules_in(path)) - known)]
        missing += [path.stem] * (not known and path.stem not in ("__init__", *WITHOUT_RULES) and not is_shared)
    assert not missing, f"add a Case for each of these to tests/optimizers/{folder}/rule_cases.py"

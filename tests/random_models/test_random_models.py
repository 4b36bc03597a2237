"""A quick share of what `random_models/run.py` does at length, and proof that its judge can fail."""

import subprocess
import sys

import pytest
from support import ROOT

from optihost.patterns import op, rule, var
from random_models.judge import judge
from random_models.plans import KERAS, MOTIFS, PLAIN, make_plan
from random_models.trials import TRIALS


def test_a_short_run_finds_nothing():
    command = [sys.executable, ROOT / "tests/random_models/run.py", "8", "--first", "20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{name} 8" in done.stdout for name in ("portable", "tensorflow", "serving", "onnx", "tflite"))


def test_the_seeds_reach_every_motif_and_exporter():
    plans = [make_plan(seed) for seed in range(1000)]
    assert {step.name for plan in plans for step in plan.steps} == set(MOTIFS)
    assert {plan.exporter for plan in plans} == {*KERAS, *PLAIN}
    assert make_plan(5) == plans[5]


@rule(op.Tanh(var.x))
def other_values(build, x):
    return build.Sin(x)


def no_assertions(graph):
    for node in graph.nodes("Assert"):
        graph.update(node, op="NoOp", inputs=[], attrs={}, keep_attrs=False)


def crashing(graph):
    raise KeyError


@pytest.mark.parametrize(
    ("plugin", "motif", "fault"),
    [
        (other_values, "fold", "another value"),
        (no_assertions, "checked_of_rows", "a check no longer raises"),
        (crashing, "product_of_rows", "crashing crashed"),
    ],
)
def test_a_wrong_plugin_is_found(plugin, motif, fault):
    trials = {"portable": TRIALS["portable"]}
    verdicts = (judge(seed, trials, motifs=[motif], plugins=[plugin]) for seed in range(10))
    assert any(kind == fault for verdict in verdicts for _, kind, _ in verdict.findings)

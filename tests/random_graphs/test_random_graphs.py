"""A quick, seeded share of what `random_graphs/run.py` does at length."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies

import optihost
from optihost.patterns import op, rule, var
from optihost.pipeline.options import TARGETS
from random_graphs.generator import generate
from random_graphs.judge import judge
from random_graphs.shrink import describe, shrink


def test_random_graphs_compute_the_same_when_optimized():
    totals, rules = Counter(), Counter()

    # A smaller seed is not a smaller graph, so the graph is shrunk in place of the seed.
    @settings(
        max_examples=150,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.integers(0, 2**32))
    def check(seed):
        case = generate(seed)
        verdict = judge(case, effort=(seed % 3 == 0) + (seed % 12 == 0))
        if verdict.fault:
            pytest.fail(f"seed {seed}: {verdict.fault}\n{describe(*shrink(case, verdict, 20))}", pytrace=False)
        totals.update([case.options["target"]], graphs=1, compared=int(verdict.compared >= 2))
        rules.update(verdict.rules)

    check()
    assert totals["compared"] > 0.8 * totals["graphs"]
    assert len(rules) > 80
    assert all(totals[target] for target in TARGETS)


def test_a_seed_always_gives_the_same_case():
    one, other = generate(5), generate(5)
    assert (one.graph, one.outputs, one.options) == (other.graph, other.outputs, other.options)
    np.testing.assert_equal(one.feeds, other.feeds)


@rule(op.Neg(var.x))
def wrong_for_zero(build, x):
    return build.Sub(0, x) if x.dtype.is_float else None


@rule(op.CheckNumerics(var.x))
def unchecked(x):
    return x


@pytest.mark.parametrize(
    ("plugin", "culprit", "fault"),
    [(wrong_for_zero, "Neg", "another value"), (unchecked, "CheckNumerics", "a check no longer raises")],
)
def test_a_wrong_rule_is_found_and_shrunk(plugin, culprit, fault):
    for seed in range(400):
        case = generate(seed)
        case.options["plugins"] = [plugin]
        if culprit.encode() in case.graph and (verdict := judge(case)).fault == fault:
            break
    else:
        pytest.fail("no graph showed the fault")
    small = optihost.Graph(shrink(case, verdict, 60)[0].graph)
    assert culprit in small.op_counts()
    assert len(small) < len(optihost.Graph(case.graph))

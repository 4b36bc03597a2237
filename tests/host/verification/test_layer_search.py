"""The search for the layers in 8 bits, on made-up models whose noise and time are known for each layer."""

import types

import numpy as np
import pytest

import optihost
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow import subjects
from optihost.verification.quantizing import samples
from optihost.verification.quantizing.errors import Layout, compare
from optihost.verification.quantizing.search import Form, search

NAMES = [f"layer_{number}" for number in range(48)]


class Made:
    """Each layer in 8 bits adds noise of its own size, and takes its form's share of the time."""

    layout = Layout([None] * 12, 8)

    def __init__(self, noise=None, times=(0.4,), broken=(), on_held_out=1):
        self.noise, self.times, self.broken = dict.fromkeys(NAMES, 0.001) | (noise or {}), times, set(broken)
        self.forms = [Form(f"form {each}", dict.fromkeys(NAMES, 1), {"first": "it is too narrow"}) for each in times]
        self.on_held_out, self.original = on_held_out, None
        self.original = self.candidate(0, frozenset())

    def candidate(self, form, chosen):
        if chosen & self.broken:
            raise Refusal("NotFoundError: no kernel for [0.25] (at dense)")
        values = np.linspace(-1, 1, 12 * 50).reshape(50, 12).T.copy()
        for name in chosen:
            added = self.noise[name] * np.random.default_rng(NAMES.index(name)).normal(size=values.shape)
            added[: self.layout.held_out] *= self.on_held_out
            values += added
        share = len(chosen) / len(NAMES)
        return types.SimpleNamespace(
            size=100 - 75 * share,
            answers=[{"y": row} for row in values],
            seconds=lambda: 1 - share + share * self.times[form],
            close=lambda: None,
        )


def test_a_model_that_is_within_the_tolerance_takes_one_candidate():
    choice = search(Made(), 0.05)
    assert (choice.chosen, choice.in_float, choice.candidates) == (set(NAMES), {"first": "it is too narrow"}, 1)
    assert (choice.speed, choice.size) == pytest.approx((2.5, 0.25))
    assert 0 < choice.error < 0.05


@pytest.mark.parametrize("sensitive", [["layer_0"], ["layer_29"], ["layer_47"], ["layer_5", "layer_40"]])
def test_the_sensitive_layers_stay_in_float_and_few_others(sensitive):
    choice = search(Made(dict.fromkeys(sensitive, 0.1)), 0.05)
    assert set(sensitive) <= choice.in_float.keys()
    assert len(choice.chosen) >= 40
    assert choice.error <= 0.05
    assert choice.candidates <= 20
    assert "of the noise" in choice.in_float[sensitive[0]]


def test_the_error_that_counts_is_that_of_the_held_out_samples():
    choice = search(Made(on_held_out=1000), 0.05)
    assert not choice.chosen
    assert "--tolerance is 0.05" in choice.failure


class WithSetAside(Made):
    """The last four answers are to samples that were set aside, and their noise is `factor` times as large."""

    layout = Layout([None] * 16, 8, set_aside=4)

    def __init__(self, factor):
        self.factor = factor
        super().__init__()

    def candidate(self, form, chosen):
        made, plain = super().candidate(form, chosen), super().candidate(form, frozenset())
        pairs = zip(made.answers[:4], plain.answers, strict=False)
        made.answers += [{"y": exact["y"] + self.factor * (rough["y"] - exact["y"])} for rough, exact in pairs]
        return made


def test_the_reported_error_is_that_of_samples_without_a_part_in_the_choice():
    low, high = (search(WithSetAside(factor), 0.05) for factor in (0.25, 1))
    assert low.chosen == high.chosen == set(NAMES) and low.is_unbiased and high.is_unbiased
    assert high.error == pytest.approx(4 * low.error)
    assert not search(Made(), 0.05).is_unbiased


def test_samples_that_were_set_aside_reject_a_result_and_then_have_had_a_part():
    choice = search(WithSetAside(2), 0.05)
    assert 0 < len(choice.chosen) < len(NAMES) and choice.error <= 0.05 and not choice.is_unbiased


class Varied(Made):
    """Some requests are harder than others, so a few held-out ones may be lucky."""

    def __init__(self, seed, held_out):
        self.seed, self.layout = seed, Layout([None] * (held_out + 4), held_out)
        super().__init__()

    def errors(self, chosen, count, seed):
        random = np.random.default_rng([seed, *map(NAMES.index, sorted(chosen))])
        return 0.0045 * len(chosen) ** 0.5 * random.lognormal(0, 0.4, count)

    def candidate(self, form, chosen):
        made = super().candidate(form, frozenset())
        made.answers = [{"y": np.array([1, each])} for each in self.errors(chosen, self.layout.held_out + 4, self.seed)]
        made.seconds = lambda: 1 - len(chosen) / 100
        return made


@pytest.mark.parametrize("held_out", [1, 2, 8])
def test_few_other_requests_exceed_the_tolerance(held_out):
    models = [Varied(seed, held_out) for seed in range(12)]
    chosen = [search(each, 0.05).chosen for each in models]
    assert np.mean([len(each) for each in chosen]) >= 3
    assert np.mean([models[0].errors(each, 1000, 99) > 0.05 for each in chosen]) < 0.03


@pytest.mark.parametrize(
    ("signatures", "sizes"), [("aaaaaaaa", [1, 1, 90, 1, 1, 1, 1, 1]), ("aaaabbab", [90, 90, 90, 90, 1, 1, 90, 1])]
)
def test_the_large_answers_of_another_sample_or_signature_hide_no_error(signatures, sizes):
    expected, actual = ([{"y": np.array([size, gap])} for size in sizes] for gap in (0.0, 0.6))
    assert compare(expected, actual, Layout(signatures, 6)).error >= 0.19


def test_a_result_that_is_slower_than_float_is_not_chosen():
    choice = search(Made(times=[1.25]), 0.05)
    assert not choice.chosen
    assert "1.25 times as long" in choice.failure


def test_the_fastest_form_wins():
    assert search(Made(times=[1.2, 0.4, 0.6]), 0.05).form == 1


def test_excluded_layers_stay():
    choice = search(Made(), 0.05, ["layer_4?"])
    assert choice.chosen == set(NAMES[:40])
    assert choice.in_float["layer_40"] == "it was excluded"


def test_a_form_that_does_not_run_says_why_and_quotes_no_sample():
    assert search(Made(broken=["layer_3"]), 0.05).failure == "it does not run in 8 bits: NotFoundError (at dense)"


def test_samples_that_come_in_groups_are_held_out_from_all_over():
    graph = optihost.Graph.parse("x: float32<?, 1>; y = Neg(x)")
    task = Task.of({"verify_inputs": {"x": np.arange(32.0)[:, None]}})
    found = samples.split(subjects.load(graph, task)[0], task)
    calibration, held_out, probes = ({each.values["x"].item() for each in part} for part in found[:3])
    set_aside = {each.values["x"].item() for each in found.set_aside}
    assert (len(held_out), len(set_aside), len(calibration)) == (8, 4, 20)
    assert held_out | set_aside | calibration == set(range(32))
    assert probes <= calibration
    assert len({each % 4 for each in held_out}) > 2

"""`tune` with the user's own measure of the answers."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import optihost
from optihost import Alternative, Graph, InputError
from optihost.cli import cli
from optihost.measuring.tuning.metric import Metric
from optihost.pipeline.task import Task
from optihost.runtimes.tensorflow import runtime
from optihost.verification.quantizing import samples
from optihost.verification.reference import Reference

SAMPLES = np.random.default_rng(0).normal(size=(70, 256)).astype("float32")
QUICK = {"outputs": "y", "verify_inputs": {"x": SAMPLES}, "budget": 0}


def slow_negation(rows="?"):
    products = "".join(f"x{index + 1} = MatMul(x{index or ''}, eye)\n" for index in range(8))
    return Graph.parse(f"x: float32<{rows}, 256>\n{products}y = Neg(x8)", eye=np.eye(256, dtype="float32"))


def accuracy(outputs):
    return np.mean(outputs["y"].argmax(axis=1) == SAMPLES.argmin(axis=1))


class Shortcut:
    """Skips the products, and doubles or negates the answer."""

    def __init__(self, factor, lossy):
        self.factor, self.lossy = factor, lossy

    def optihost_describe(self):
        return optihost.Optimizer(name="shortcut", default=False)

    def optihost_alternatives(self):
        return [Alternative("shortcut", enable="shortcut", lossy=self.lossy)]

    def optihost_optimize(self, graph):
        graph.update(graph["y"], inputs=[graph.builder().Mul(graph["x"].output, self.factor)])
        needed = graph.upstream([graph["y"]])
        graph.delete([node for node in graph if node not in needed])


@pytest.mark.parametrize(
    ("factor", "lossy", "options", "status"),
    [
        (2.0, True, {"verify": True}, "kept"),
        (-1.0, True, {"max_loss": 0.9}, "loses too much"),
        (-1.0, True, {"max_loss": 1}, "kept"),
        (2.0, True, {"tolerance": 0.1}, "differs"),
        (2.0, False, {}, "differs"),
    ],
)
def test_the_metric_decides_for_a_lossy_alternative(factor, lossy, options, status):
    options = (
        QUICK | options | {"budget": 60, "disable": "use_onednn,mixed_precision,int8_arithmetic", "fast_math": False}
    )
    result = optihost.tune(slow_negation(), metric=accuracy, plugins=[Shortcut(factor, lossy)], **options)
    [attempt] = (each for each in result.tuning.attempts if each.name == "shortcut")
    assert attempt.status == status and result.tuning.attempts[0].score == 1
    assert attempt.score == (None if status == "differs" else float(factor > 0))
    assert ("MatMul" not in result.graph.op_counts()) == (status == "kept")


def test_a_loss_is_refused_since_the_worst_candidate_would_win():
    def loss(outputs):
        return np.mean((outputs["y"] + SAMPLES) ** 2)

    options = QUICK | {"budget": 3600, "disable": "use_onednn,mixed_precision,int8_arithmetic", "fast_math": False}
    with pytest.raises(InputError, match="must be higher for better"):
        optihost.tune(slow_negation(), metric=loss, plugins=[Shortcut(-1.0, True)], **options)


def test_it_sees_each_sample_once_and_in_order_though_the_batch_is_fixed():
    seen = []
    optihost.tune(slow_negation(rows=3), metric=lambda outputs: seen.append(outputs["y"]) or 1, **QUICK)
    assert len(seen) == 2 and all(np.array_equal(each, -SAMPLES) for each in seen)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def metric(outputs): return outputs['z']", "KeyError: 'z' (score.py, line 1). It got {'y': [70, 256]}"),
        ("scores = [float('nan'), 1]\ndef metric(outputs): return scores.pop()", "returned nan for --target serving"),
        ("def metric(outputs): return '0.5'", "returned '0.5' for the original"),
        ("def metric(outputs): return outputs['y'][0] > 0", "must return one number"),
        ("def metric(outputs): pass", "returned None"),
        ("def accuracy(outputs): return 1", "must define a function metric(outputs)"),
        ("def", "cannot be imported"),
    ],
)
def test_a_bad_metric_is_named_and_nothing_is_written(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow_negation().save("in.pb")
    np.savez("in.npz", x=SAMPLES)
    Path("conf").mkdir()
    Path("conf/score.py").write_text(source)
    Path("conf/tune.toml").write_text('metric = "score.py"\nmax-loss = 0.01')
    words = "tune in.pb -o out.pb --config conf/tune.toml --verify-inputs in.npz --report r.html --save-settings s.toml"
    done = CliRunner().invoke(cli, words.split())
    assert done.exit_code == 2 and message in done.stderr, done.output
    assert sorted(os.listdir()) == ["conf", "in.npz", "in.pb"]


@pytest.mark.usefixtures("eight_bits_win")
def test_eight_bits_are_tried_and_tightened_if_they_lose_too_much():
    random, answers = np.random.default_rng(0), []

    def closeness(outputs):
        answers.append(outputs["y"])
        return 1 - np.abs(answers[-1] - answers[0]).mean()

    layer = 'Conv2D({}, w, strides=[1, 1, 1, 1], padding="SAME")'.format
    text = f"x: float32<?, 24, 24, 64>; h = {layer('x')}; r = Relu(h); y = {layer('r')}"
    graph = Graph.parse(text, w=random.normal(size=(3, 3, 64, 64)).astype("float32") / 24)
    samples = {"x": random.normal(size=(4, 24, 24, 64)).astype("float32")}
    options = {"disable": "use_onednn,mixed_precision", "fast_math": False, "max_loss": 1e-4, "budget": 3600}
    tried = optihost.tune(graph, metric=closeness, verify_inputs=samples, **options).tuning.attempts
    first, *again = (each for each in tried if each.name.startswith("8-bit arithmetic"))
    assert first.status == "loses too much" and first.score < 1
    assert again and all("within" in each.name and each.status != "kept" for each in again)


@pytest.mark.parametrize("rows", ["?", 2])
def test_the_samples_that_calibrate_do_not_flatter_the_score(rows):
    """The candidate is right on those, and wrong on all others."""
    task = Task.of({"verify_inputs": {"x": SAMPLES}, "outputs": "y"})
    baseline = Reference(slow_negation(rows), task, timed=False).baseline()
    seen = np.concatenate([each.values["x"] for each in samples.split(baseline.original, task).calibration])

    def flattering(signature, values):
        return {"y": np.where(np.isin(values["x"][:, :1], seen[:, 0]), -values["x"], values["x"])}

    original = SimpleNamespace(answer=lambda signature, values: {"y": -values["x"]})
    metric, candidate = Metric(accuracy, baseline, task, original), SimpleNamespace(answer=flattering)
    assert metric.score(candidate, "it") > 0.5
    assert metric.score(candidate, "it", is_calibrated=True) == pytest.approx(0, abs=1e-9)
    assert metric.score(original, "it", is_calibrated=True) == 1


def test_a_metric_needs_samples_and_a_loss_needs_a_metric():
    with pytest.raises(InputError, match="--verify-inputs"):
        optihost.tune(slow_negation(), metric=accuracy)
    with pytest.raises(InputError, match="needs --metric"):
        optihost.tune(slow_negation(), max_loss=0.1)


def test_a_signature_that_the_metric_does_not_see_needs_a_tolerance(tmp_path):
    tf = runtime.tensorflow()
    negated, doubled = (
        tf.function(lambda x, factor=factor: {"y": x * factor}).get_concrete_function(
            tf.TensorSpec([None, 256], name="x")
        )
        for factor in (-1, 2)
    )
    tf.saved_model.save(
        tf.Module(), str(tmp_path / "m"), {"again": negated, "other": doubled, "serving_default": negated}
    )
    with pytest.raises(InputError, match=r"scores serving_default, so nothing bounds the loss of other\."):
        optihost.tune(tmp_path / "m", metric=accuracy, verify_inputs={"x": SAMPLES})

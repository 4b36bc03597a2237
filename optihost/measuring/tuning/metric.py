"""The user's own measure of a model's answers, such as its accuracy on labelled samples."""

import functools
import hashlib
import math
import os
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.tensors import Array
from optihost.models.signatures import DEFAULT_KEY
from optihost.pipeline import plugins
from optihost.pipeline.options import Options
from optihost.pipeline.task import Task
from optihost.runtimes import Arrays
from optihost.runtimes.served import Served
from optihost.runtimes.tensorflow import runtime
from optihost.verification.baseline import Baseline
from optihost.verification.inputs import read_supplied
from optihost.verification.quantizing import samples
from optihost.verification.requests import Chooser

_ROUNDING = 1e-6  # the share of a score that may be lost unasked, as a lossless rewrite rounds differently

Function = Callable[[Arrays], Any]


class MetricError(InputError):
    """The metric is at fault, and not a candidate, so the search ends."""


def load(options: Options) -> Function | None:
    given = options.metric
    if given is None:
        if options.max_loss is not None:
            raise InputError("--max-loss needs --metric FILE, whose score it bounds")
        return None
    if not options.verify_inputs:
        raise InputError("--metric needs the samples that it scores. Give them with --verify-inputs FILE.")
    if options.max_loss is not None and not (isinstance(options.max_loss, int | float) and options.max_loss >= 0):
        raise InputError(f"--max-loss takes a number of at least 0, not {options.max_loss!r}")
    if callable(given):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"metric takes a function or a Python file, not {reprlib.repr(given)}")
    function: Function | None = getattr(plugins.import_file(Path(given), "the metric"), "metric", None)
    if not callable(function):
        raise InputError(f"{given} must define a function metric(outputs) that returns a number, higher for better")
    return function


class Metric:
    def __init__(self, function: Function, baseline: Baseline, task: Task, original: Served) -> None:
        """Scores the original, on the default signature if that takes the samples, and else on the first that does."""
        self._function, self._max_loss = function, task.measuring.max_loss or 0.0
        self._subject, self._task = baseline.original, task
        self._supplied = read_supplied(task.checks.verify_inputs)
        self._chooser = Chooser(baseline.original, task.selection, self._supplied)
        served = {each.endpoint.signature: each.endpoint for each in baseline.requests}.values()
        with runtime.quiet():
            fitting = [each for each in served if any(self._chooser.stream(each, None))]
        if not fitting:
            raise InputError("--metric needs samples, and none of those in --verify-inputs fits an input")
        self._endpoint = own = min(fitting, key=lambda each: each.signature != DEFAULT_KEY)
        # Exporters often store one function under two signatures.
        self.unseen = [str(each.signature) for each in served if not self._is_same(baseline, each.signature)]
        """The signatures that answer something else than the one that is scored."""
        self.signature = own.signature
        self._original_batches = self._answers(original)
        self._original = self._as_one(self._original_batches)
        self.of_original = self._score({key: each.copy() for key, each in self._original.items()}, "the original")
        if math.isinf(self.of_original):
            raise MetricError(f"the metric returned {self.of_original} for the original, and must give a finite number")

    def _is_same(self, baseline: Baseline, signature: str | None) -> bool:
        mine, theirs = (baseline.answers_of(each) for each in (self._endpoint.signature, signature))
        return len(mine) == len(theirs) and all(
            a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)
            for a, b in zip(mine, theirs, strict=True)
        )

    def score(self, served: Served, name: str, *, is_calibrated: bool = False) -> float:
        """Raises Refusal if the model does not answer a sample.

        A calibrated model is too good on its own samples. The metric expects them all, so it gets the original's answers
        to those, and what the others lose is scaled up to the whole.
        """
        answers, share = self._answers(served), 1.0
        if is_calibrated and not (is_seen := np.concatenate(self._calibrating)).all():
            answers = list(map(_mixed, answers, self._original_batches, self._calibrating))
            share = 1 - float(is_seen.mean())
        score = self._score(self._as_one(answers), name)
        if share < 1:
            score = self.of_original + (score - self.of_original) / share
        if score > self.of_original + _ROUNDING * abs(self.of_original):
            self._check_direction()
        return score

    def _check_direction(self) -> None:
        """A candidate may beat the original by luck. But with a loss for a metric, every worse one would."""
        shuffled = {
            key: np.random.default_rng(0).permutation(each) if each.ndim else each
            for key, each in self._original.items()
        }
        try:
            score = self._score(shuffled, "shuffled answers")
        except MetricError:  # it need not take answers that no model gives
            return
        if score > self.of_original + _ROUNDING * abs(self.of_original):
            raise MetricError(
                f"the metric must be higher for better, but it is {self.of_original:.3g} for the original's answers and "
                f"{score:.3g} once they are shuffled. If it is a loss, return its negative."
            )

    def objection(self, score: float) -> str:
        """Why a model with this score may not be kept. Empty if it may."""
        loss = self.of_original - score
        if loss <= self._max_loss + _ROUNDING * abs(self.of_original):
            return ""
        return f"{loss:.3g}, and --max-loss is {self._max_loss:g}"

    @functools.cached_property
    def _calibrating(self) -> list[Array]:
        """For each batch, whether each of its rows is one that 8-bit arithmetic calibrates on."""
        with runtime.quiet():
            specs = self._chooser.specs(self._endpoint)
            given = next(self._chooser.given(self._endpoint, specs))
            is_batched = {
                key: (specs[key].shape or (None,))[0] is None for key in given if key not in self._endpoint.pinned
            }
            requests = samples.split(self._subject, self._task).calibration
            own = (each.values for each in requests if each.endpoint.signature == self.signature)
            seen = {row for values in own for row in _rows(values, is_batched)}
            batches = self._chooser.stream(self._endpoint, None)
            return [np.array([row in seen for row in _rows(values, is_batched)], bool) for values in batches]

    def _answers(self, served: Served) -> list[Arrays]:
        with runtime.quiet():
            batches = self._chooser.stream(self._endpoint, None)
            return [served.answer(self._endpoint.signature, values) for values in batches]

    def _as_one(self, answers: Sequence[Arrays]) -> Arrays:
        """To every sample, once and in order."""
        with runtime.quiet():
            filler = self._chooser.filler_rows(self._endpoint)
        joined = {key: _joined([each[key] for each in answers]) for key in answers[0]}
        # Rows that only filled a fixed batch are no samples.
        return {
            key: array[:-filler] if filler and answers[-1][key].ndim and len(answers[-1][key]) > filler else array
            for key, array in joined.items()
        }

    def _score(self, outputs: Arrays, name: str) -> float:
        shapes = ", ".join(f"{key!r}: {list(array.shape)}" for key, array in outputs.items())
        try:
            score = self._function(outputs)
        except (Exception, SystemExit) as error:
            raise MetricError(f"the metric failed for {name}: {plugins.explain(error)}. It got {{{shapes}}}") from error
        number = np.asarray(score if hasattr(score, "__float__") else None)
        if number.shape or number.dtype.kind not in "iuf" or np.isnan(number) or number == math.inf:
            raise MetricError(f"the metric returned {reprlib.repr(score)} for {name}, and must return one number")
        return float(number)


def _rows(values: Arrays, is_batched: dict[str, bool]) -> list[bytes]:
    """A digest of each sample in a request. One that has no open batch is a single sample."""
    arrays = [values[key] for key, has_rows in is_batched.items() if has_rows and values[key].ndim]
    if len(set(map(len, arrays))) != 1:
        arrays = [values[key][None] for key in is_batched]
    rows = ([each[at : at + 1] for each in arrays] for at in range(len(arrays[0])))
    texts = (repr([each.tolist() if each.dtype == object else each.tobytes() for each in row]) for row in rows)
    return [hashlib.sha256(each.encode()).digest() for each in texts]


def _mixed(answer: Arrays, original: Arrays, is_seen: Array) -> Arrays:
    """With the original's rows where `is_seen`. An output that has no row for each sample is taken whole."""
    if is_seen.all():
        return original
    return {
        key: np.where(is_seen.reshape(-1, *[1] * (each.ndim - 1)), original[key], each)
        if each.shape[:1] == is_seen.shape and each.shape == original[key].shape
        else each
        for key, each in answer.items()
    }


def _joined(parts: Sequence[Array]) -> Array:
    """Along the first axis. Rows of different shapes make an array of arrays."""
    if len(parts) == 1:
        return parts[0]
    rows = [np.atleast_1d(part) for part in parts]
    if len({each.shape[1:] for each in rows}) == 1:
        return np.concatenate(rows)
    return np.fromiter((row for each in rows for row in each), object)

"""The verdict on one output of one call, and on an output over all its calls."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.pipeline.options import RUN_BY_TENSORFLOW
from optihost.pipeline.task import Task
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.runtimes.tensorflow.survey import Reach
from optihost.verification import noise, scales, steps
from optihost.verification.inputs.drawing import dims_of
from optihost.verification.inputs.hard import Rigor
from optihost.verification.requests import Request
from optihost.verification.results import TOLERANCES, OutputCheck, difference, is_inexact

_LOSSY_TOLERANCE = 1e-3
"""Whoever allows more than this is checking a lossy step."""


def is_lossy(task: Task) -> bool:
    return task.plan.lossiest is not None or (task.checks.tolerance or 0) > _LOSSY_TOLERANCE


def rigor_of(task: Task, *, is_converted: bool) -> Rigor:
    """The hardest inputs on which a model that was made for this task must still be right."""
    if is_lossy(task):
        return Rigor.ORDINARY if task.checks.verify_inputs else Rigor.LOSSY
    is_for_another_runtime = is_converted or task.pipeline.target not in RUN_BY_TENSORFLOW
    return Rigor.FINITE if is_for_another_runtime or task.pipeline.fast_math else Rigor.EXACT


def rounding_of(reach: Reach) -> float:
    """The tolerance of the coarsest type that a run computes in."""
    return max((TOLERANCES.get(each, 0.0) for each in reach.types), default=0.0)


class Judge:
    def __init__(self, original: Subject, task: Task, rounding: Mapping[str | None, float]) -> None:
        """`rounding` has the tolerance of the coarsest type that each signature computes in."""
        self._original, self._task, self._rounding = original, task, rounding
        self._lossy = task.plan.lossiest
        self.tolerance = task.checks.tolerance
        self.random: set[tuple[str | None, str, str, str]] = set()
        """The `Request.place` of each output that the original does not reproduce."""
        self._usual: dict[tuple[str | None, str], list[tuple[float, float]]] = {}
        """For each output, the smallest scale and the largest value of each ordinary call."""
        self._noise: dict[tuple[str | None, str], Arrays] = {}
        self._steps: Mapping[tuple[str | None, str], steps.Allowed] = {}
        self._is_converted = False

    def expect_converted(self, requests: Sequence[Request]) -> None:
        """The second model is a converted file, which may compute in integers where the original has quantizers."""
        self._is_converted = True
        if self._task.checks.tolerance is None:
            self._steps = steps.measure(self._original, requests)

    def learn_scales(self, answers: Iterable[tuple[Request, Arrays | Refusal]]) -> None:
        """Note how large each output of the original usually is."""
        for request, answer in answers:
            if request.hardship or isinstance(answer, Refusal):
                continue
            for key, array in answer.items():
                if is_inexact(array) and array.size:
                    smallest = float(scales.scales(array, is_batch=_is_batch(request, array)).min())
                    self._usual.setdefault((request.endpoint.signature, key), []).append(
                        (smallest, scales.largest(array))
                    )

    def default_tolerance(self, request: Request, expected: Array) -> float:
        if not is_inexact(expected):
            return 0.0
        return max(TOLERANCES.get(DType.of(expected.dtype), 0.25), self._rounding[request.endpoint.signature])

    def reason(self, refusal: Refusal) -> str:
        """Why the original refused a call. It goes into reports, which must hold none of the user's samples."""
        return refusal.without_values() if self._task.checks.verify_inputs else str(refusal)

    def check(
        self, request: Request, key: str, want: Arrays | Refusal, got: Arrays | Refusal, where: str
    ) -> OutputCheck:
        def verdict(status: Any, detail: str, **numbers: Any) -> OutputCheck:
            detail = f"with {request.hardship}, {detail}" if detail and request.hardship else detail
            return OutputCheck(name=key, status=status, detail=detail, where=where, **numbers)

        if isinstance(want, Refusal) or key not in want:
            reason = self.reason(want) if isinstance(want, Refusal) else "this loader does not return it"
            return verdict("unchecked", f"the original does not run: {reason}")
        if isinstance(got, Refusal):
            return verdict("failed", f"the second model raises {got}")
        if key not in got:
            hint = "--outputs" if request.endpoint.signature is None else "--signature"
            return verdict("failed", f"the second model does not have it. If that is meant, choose with {hint}")
        expected, actual = want[key], got[key]
        places = {request.place(key), dataclasses.replace(request, hardship="").place(key)}
        if places & self.random and expected.dtype == actual.dtype:
            return verdict("unchecked", "it is random in the original")
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = max(self.default_tolerance(request, expected), self._lossy[0] if self._lossy else 0.0)
        scale = self._scales(request, key, expected) if is_inexact(expected) else None
        error, problem = difference(expected, actual, tolerance, scale)
        if (step := self._steps.get((request.endpoint.signature, key))) and error is not None and expected.size:
            unit, mean = 1.0 if scale is None else float(scale.min()), steps.mean_difference(expected, actual)
            if mean <= step.mean + tolerance * unit:
                tolerance = max(tolerance, step.largest / unit)
                error, problem = difference(expected, actual, tolerance, scale)
            if not problem and step.mean > (0.5 if scale is None else scales.magnitudes(expected).mean()):
                why = "its quantizers' steps are as large as its values. Give real inputs with --verify-inputs"
                return verdict("unchecked", why, error=error, tolerance=tolerance)
        if problem and request.hardship and (allowed := self._noise_of(request).get(key)) is not None:
            if expected.dtype == actual.dtype and not allowed.shape and np.isinf(allowed):
                return verdict("unchecked", "rounding decides it in the original")
            if allowed.shape == expected.shape:
                error, problem = difference(expected, actual, tolerance, scale, allowed)
        if error and not (problem or step or request.hardship or is_lossy(self._task)) and scale is not None:
            error, problem = self._by_itself(request, key, expected, actual, tolerance) or (error, problem)
        if not problem and expected.size and is_inexact(expected) and np.isnan(expected).all():
            return verdict("unchecked", "it is all NaN in the original")
        if self._is_converted and not (problem or expected.size or self._is_always_empty(request, key)):
            return verdict("unchecked", "it is empty in the original. Give other inputs with --verify-inputs")
        return verdict("failed" if problem else "passed", problem, error=error, tolerance=tolerance)

    def _is_always_empty(self, request: Request, key: str) -> bool:
        tensor = self._original.tensor(request.endpoint.outputs[key])
        return tensor is not None and 0 in (dims_of(tensor) or ())

    def _by_itself(
        self, request: Request, key: str, expected: Array, actual: Array, tolerance: float
    ) -> tuple[float | None, str] | None:
        """A difference that only the large answers of other calls have hidden, unless rounding explains it."""
        own = scales.scales(expected, is_batch=_is_batch(request, expected), floor=1.0)
        if not difference(expected, actual, tolerance, own)[1]:
            return None
        allowed = noise.measure(self._original, request, self._rounding_of(request)).get(key)
        if allowed is None or allowed.shape != expected.shape:
            return None
        found = difference(expected, actual, tolerance, own, allowed)
        return found if found[1] else None

    def _rounding_of(self, request: Request) -> float:
        return self._rounding[request.endpoint.signature] or TOLERANCES[DType.float32]

    def _scales(self, request: Request, key: str, expected: Array) -> Array:
        """An answer that is near zero, because a sum cancels or a sigmoid saturates, has no digits to compare."""
        smallest, largest = zip(*self._usual.get((request.endpoint.signature, key), [(0.0, 0.0)]), strict=True)
        floor = max(scales.lower_quartile(list(smallest)) / 2, min(max(largest), 1.0) / 100)
        floor = max(largest) if request.hardship else floor
        return scales.scales(expected, is_batch=_is_batch(request, expected), floor=floor)

    def _noise_of(self, request: Request) -> Arrays:
        signature = request.endpoint.signature
        if (signature, request.hardship) not in self._noise:
            self._noise[signature, request.hardship] = noise.measure(
                self._original, request, self._rounding_of(request)
            )
        return self._noise[signature, request.hardship]


class Verdicts:
    """For each output, the verdict on its worst call. Of failures, that is the first, which had the plainest inputs."""

    def __init__(self) -> None:
        self._worst: dict[tuple[str, str], OutputCheck] = {}

    def add(self, check: OutputCheck) -> None:
        key = (check.where, check.name)
        if key not in self._worst:
            self._worst[key] = check
        elif self._worst[key].status != "failed":
            self._worst[key] = max(self._worst[key], check, key=_badness)

    @property
    def checks(self) -> list[OutputCheck]:
        return list(self._worst.values())

    @property
    def has_failed(self) -> bool:
        return any(check.status == "failed" for check in self._worst.values())


def _is_batch(request: Request, output: Array) -> bool:
    return any(array.shape[:1] == output.shape[:1] for array in request.values.values())


def _badness(check: OutputCheck) -> tuple[bool, bool, float]:
    return check.status == "failed", check.status == "passed", check.error or 0.0

"""What the original model computes, and how another model compares with that."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from optihost.errors import InputError
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Value
from optihost.pipeline.options import Options
from optihost.runtimes import Arrays, Program, Refusal
from optihost.runtimes.tensorflow import loaders, runtime
from optihost.runtimes.tensorflow.endpoints import Endpoint, counterpart, endpoints
from optihost.runtimes.tensorflow.loaders import OBJECTS, SESSION
from optihost.runtimes.tensorflow.probes import Probes
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification import converted, tables
from optihost.verification.inputs.supplied import Supplied
from optihost.verification.requests import Chooser, Request
from optihost.verification.results import TOLERANCES, Latency, OutputCheck, Verification, difference, is_inexact

LOSSY = {
    "float16_weights": 0.01,
    "mixed_precision": 0.05,
    "calibrate_ranges": 0.25,
    "int8_weights": 0.25,
    "quantize_weights": 0.25,
    "round_weights": 0.25,
}
"""The default tolerance when one of these optimizers was named."""

_REPEATS = 24  # a fair coin gives the same side in all of these once in 16 million times
_REPEAT_SECONDS = 10


@dataclass
class _Answers:
    """The results of all requests, in order, on one newly loaded model."""

    results: list[Arrays | Refusal] = field(default_factory=list)
    seconds: dict[str | None, float | None] = field(default_factory=dict)


class Baseline:
    def __init__(
        self,
        original: Subject,
        other: Subject | None,
        options: Options,
        supplied: Supplied,
        *,
        may_be_pinned: bool = False,
        timed: bool = True,
    ) -> None:
        """Choose inputs. Raises Refusal if the original does not load. `other` shows which calls make sense for both."""
        self.original, self._options, self._timed = original, options, timed
        self._has_stale_hints = False
        try:
            _ = original.graph
        except Refusal:
            original.drop_shape_hints()
            self._has_stale_hints = True
            _ = original.graph
        self._endpoints = endpoints(original, other, options, list(supplied.names))
        narrower = other if other and may_be_pinned and not self._refusal(other) else None
        chooser = Chooser(original, options, supplied, narrower)
        chooser.check_names(self._endpoints)
        self.refusals: list[tuple[Endpoint, Refusal]] = []
        chosen = []
        for endpoint in self._endpoints:
            try:
                chosen += [chooser.choose(endpoint)] if endpoint.outputs else []
            except Refusal as refusal:
                self.refusals.append((endpoint, refusal))
        # Round by round, so that each signature sees what the others have done to the state.
        rounds = itertools.zip_longest(*chosen)
        self.requests: list[Request] = [request for each in rounds for request in each if request]
        self.notes = chooser.notes
        for lookup in tables.never_hit(original, [(each.endpoint, each.values) for each in self.requests]):
            self.notes.append(
                f"The table of {lookup.name} was never hit, so its content was not compared. "
                "Give keys that it holds with --verify-inputs."
            )
        self._expected: dict[str, _Answers] = {}
        self._random: set[tuple[str | None, str, str]] = set()
        self._has_looked_for_random = False
        named = {name.replace("-", "_") for name in (*(options.passes or ()), *options.enable)}
        self._lossy = max(((LOSSY[name], name) for name in named & LOSSY.keys()), default=None)
        reaches = [(endpoint, endpoint.reach(original)) for endpoint in self._endpoints]
        self._rounding = {
            endpoint.signature: max((TOLERANCES.get(each, 0.0) for each in reach.types), default=0.0)
            for endpoint, reach in reaches
        }
        if any(reach.may_be_random for _, reach in reaches):
            self._find_random(_REPEATS)

    def compare(self, other: Subject) -> Verification:
        verification = Verification(notes=list(self.notes))
        if refusal := self._refusal(other):
            detail = f"TensorFlow loads the original, but not this one: {refusal}"
            if "Op type not registered" in detail:
                detail += " Give its kernels with --op-library, or a reference in its CustomOp."
            return Verification(outputs=[OutputCheck(name="the model", status="failed", detail=detail)])
        for loader in self._loaders(other, verification.notes):
            label = loader if self.original.folder else ""
            self._judge(loader, self._run(loader, other, self._timed), verification, label)
        for endpoint in self._endpoints:
            where, present = self._where(endpoint.signature), counterpart(endpoint, other).outputs
            for key, why in self._left_out(endpoint).items():
                is_lost = key in endpoint.outputs and key not in present
                detail = "the second model does not have it" if is_lost else why
                status: Any = "failed" if is_lost else "unchecked"
                verification.outputs.append(OutputCheck(name=key, status=status, detail=detail, where=where))
        if self._lossy and self._options.tolerance is None:
            tolerance, name = self._lossy
            verification.notes.append(f"{name} is lossy, so the default tolerance is {tolerance}. --tolerance sets it.")
        return verification

    def compare_converted(self, program: Program) -> Verification:
        actual, call = _Answers(), converted.caller(program)
        for each in self.requests:
            try:
                actual.results.append(call(each.endpoint, each.values))
            except Refusal as refusal:
                actual.results.append(refusal)
        if self._timed:
            firsts = {each.endpoint.signature: each for each in reversed(self.requests)}
            actual.seconds = {key: loaders.latency(call, each.endpoint, each.values) for key, each in firsts.items()}
        return self._conclude(actual, program.runtime)

    def compare_answers(self, answers: list[Arrays | Refusal], label: str) -> Verification:
        """`answers` are another model's to `requests`, in order and from its initial state."""
        with runtime.quiet():
            return self._conclude(_Answers(answers), label)

    def _conclude(self, actual: _Answers, label: str) -> Verification:
        verification = Verification(notes=list(self.notes))
        self._judge(SESSION, actual, verification, label)
        for endpoint in self._endpoints:
            where = self._where(endpoint.signature)
            for key, why in self._left_out(endpoint).items():
                verification.outputs.append(OutputCheck(name=key, status="unchecked", detail=why, where=where))
        return verification

    def _judge(self, loader: str, actual: _Answers, verification: Verification, label: str) -> None:
        """Add how the actual answers compare with what the original gave in `loader`. `label` names what gave them."""
        checks = list(self._checks(loader, actual, label))
        if not self._has_looked_for_random and any(check.status == "failed" for check in checks):
            self._find_random(2)  # a race, or an op that is not known to be random
            checks = list(self._checks(loader, actual, label))
        verification.outputs += checks
        for signature, after in actual.seconds.items():
            if after and (before := self._expected_of(loader).seconds.get(signature)):
                verification.latencies.append(Latency(where=self._where(signature, label), before=before, after=after))

    def _left_out(self, endpoint: Endpoint) -> dict[str, str]:
        """The outputs that are not compared, and why."""
        reasons = dict(endpoint.left_out)
        for refused, refusal in self.refusals:
            if refused is endpoint:
                reasons |= dict.fromkeys(endpoint.outputs, f"the original does not run: {refusal}")
        return reasons

    def replay(self, other: Subject, probes: Probes) -> Iterator[list[tuple[Value, Array]]]:
        if self._refusal(other):
            return
        own = {each.endpoint.signature: counterpart(each.endpoint, other) for each in self.requests}
        with contextlib.suppress(Refusal), loaders.start(SESSION, other, list(own.values())) as call:
            for each in self.requests:
                yield list(probes.run(call, own[each.endpoint.signature], each.values, may_fail=True))

    def _refusal(self, other: Subject) -> Refusal | None:
        if self._has_stale_hints:
            other.drop_shape_hints()
        try:
            _ = other.graph
        except Refusal as refusal:
            return refusal
        return None

    def _loaders(self, other: Subject, notes: list[str]) -> list[str]:
        if not (self.original.folder and other.folder and any(request.endpoint.signature for request in self.requests)):
            return [SESSION] if self.requests else []
        if not runtime.tensorflow().executing_eagerly():
            notes.append(f"Eager execution is off, so {OBJECTS} was not compared")
            return [SESSION]
        results = self._expected_of(OBJECTS).results
        if all(isinstance(result, Refusal) for result in results):
            notes.append(f"The original does not work with {OBJECTS}, so that was not compared: {results[0]}")
            return [SESSION]
        return [SESSION, OBJECTS]

    def _run(self, loader: str, subject: Subject, timed: bool) -> _Answers:
        answers = _Answers()
        own = {c.endpoint.signature: c.endpoint for c in self.requests}
        if subject is not self.original:
            own = {signature: counterpart(endpoint, subject) for signature, endpoint in own.items()}
        with contextlib.ExitStack() as stack:
            try:
                call = stack.enter_context(loaders.start(loader, subject, list(own.values())))
            except Refusal as refusal:
                return _Answers([refusal] * len(self.requests))
            for each in self.requests:
                endpoint = own[each.endpoint.signature]
                try:
                    answers.results.append(call(endpoint, each.values) if endpoint.outputs else {})
                except Refusal as refusal:
                    answers.results.append(refusal)
            for each, result in zip(self.requests, answers.results, strict=True):
                signature = each.endpoint.signature
                if timed and signature not in answers.seconds and result and not isinstance(result, Refusal):
                    answers.seconds[signature] = loaders.latency(call, own[signature], each.values)
        return answers

    def _expected_of(self, loader: str) -> _Answers:
        if loader not in self._expected:
            self._expected[loader] = self._run(loader, self.original, self._timed)
        return self._expected[loader]

    def _find_random(self, repeats: int) -> None:
        """Run the original again from new sessions, and mark the outputs that it does not reproduce."""
        self._has_looked_for_random, first, started = True, self._expected_of(SESSION), time.monotonic()
        everything = {(c.endpoint.signature, c.variant, key) for c in self.requests for key in c.endpoint.outputs}
        for repeat in range(repeats):
            if self._random == everything or (repeat > 1 and time.monotonic() - started > _REPEAT_SECONDS):
                return
            again = self._run(SESSION, self.original, False)
            for request, want, got in zip(self.requests, first.results, again.results, strict=True):
                for key in request.endpoint.outputs if isinstance(want, dict) else ():
                    assert isinstance(want, dict)
                    # Threads may add in another order from run to run, which is not what random means.
                    noise = self._default_tolerance(request, want[key]) / 10
                    if isinstance(got, Refusal) or difference(want[key], got[key], noise)[1]:
                        self._random.add((request.endpoint.signature, request.variant, key))

    def _default_tolerance(self, request: Request, expected: Array) -> float:
        if not is_inexact(expected):
            return 0.0
        return max(TOLERANCES.get(DType.of(expected.dtype), 0.25), self._rounding[request.endpoint.signature])

    def _tolerance(self, request: Request, expected: Array) -> float:
        if self._options.tolerance is not None:
            return self._options.tolerance
        return max(self._default_tolerance(request, expected), self._lossy[0] if self._lossy else 0.0)

    def _checks(self, loader: str, actual: _Answers, label: str) -> Iterator[OutputCheck]:
        """For each output, the worst of its calls."""
        found: dict[tuple[str | None, str, str], list[OutputCheck]] = {}
        for request, want, got in zip(self.requests, self._expected_of(loader).results, actual.results, strict=True):
            for key in request.endpoint.outputs if loader == SESSION or request.endpoint.signature else ():
                check = self._check(
                    request, key, want, got, self._where(request.endpoint.signature, label, request.variant)
                )
                found.setdefault((request.endpoint.signature, request.variant, key), []).append(check)
        for checks in found.values():
            yield max(checks, key=lambda c: (c.status == "failed", c.status == "unchecked", c.error is None, c.error))

    def _check(
        self, request: Request, key: str, want: Arrays | Refusal, got: Arrays | Refusal, where: str
    ) -> OutputCheck:
        def verdict(status: Any, detail: str, **numbers: Any) -> OutputCheck:
            return OutputCheck(name=key, status=status, detail=detail, where=where, **numbers)

        if isinstance(want, Refusal) or key not in want:
            reason = want if isinstance(want, Refusal) else "this loader does not return it"
            return verdict("unchecked", f"the original does not run: {reason}")
        if isinstance(got, Refusal):
            return verdict("failed", f"the second model raises {got}")
        if key not in got:
            hint = "--outputs" if request.endpoint.signature is None else "--signature"
            return verdict("failed", f"the second model does not have it. If that is meant, choose with {hint}")
        expected, actual = want[key], got[key]
        is_random = (request.endpoint.signature, request.variant, key) in self._random
        if is_random and expected.dtype == actual.dtype:
            return verdict("unchecked", "it is random in the original")
        tolerance = self._tolerance(request, expected)
        error, problem = difference(expected, actual, tolerance)
        return verdict("failed" if problem else "passed", problem, error=error, tolerance=tolerance)

    def _where(self, signature: str | None, label: str = "", variant: str = "") -> str:
        tags = "+".join(self.original.tags) if self.original.tags != ["serve"] and self.original.folder else ""
        return ", ".join(filter(None, (tags, signature, label, variant)))


def cannot_run(refusal: Refusal) -> InputError:
    if refusal.depends_on_inputs:
        advice = "Give it inputs that it accepts with --verify-inputs FILE, or their shapes with --input-shape."
    elif str(refusal).startswith("FailedPrecondition"):
        advice = "If it has variables or tables, name their initializer with --preserve, or give --checkpoint."
    else:
        advice = "If it has custom ops, give their kernels with --op-library, or a --plugin that has their references."
    return InputError(f"cannot verify, because TensorFlow does not run the original model. {refusal}\n{advice}")

"""What the original model computes, and how another model compares with that."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from optihost.errors import InputError
from optihost.hooks import Role
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Value
from optihost.pipeline.options import Selection
from optihost.pipeline.plugins import flag_for
from optihost.pipeline.reporting.progress import report_progress
from optihost.pipeline.task import Task
from optihost.runtimes import Arrays, Program, Refusal
from optihost.runtimes.tensorflow import loaders, runtime
from optihost.runtimes.tensorflow.endpoints import Endpoint, counterpart, endpoints
from optihost.runtimes.tensorflow.loaders import OBJECTS, SESSION, Caller
from optihost.runtimes.tensorflow.probes import Probes
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification import converted, gradients, tables
from optihost.verification.inputs.hard import HARDSHIPS, Rigor
from optihost.verification.inputs.supplied import Supplied
from optihost.verification.judging import Judge, Verdicts, is_lossy, rounding_of
from optihost.verification.requests import Chooser, Request
from optihost.verification.results import Latency, OutputCheck, Verification, difference, is_inexact

_REPEATS = 24  # a fair coin gives the same side in all of these once in 16 million times
_REPEAT_SECONDS = 10

_Resume: TypeAlias = Callable[[], contextlib.AbstractContextManager[Caller]]
"""Gives the second model as it is after a baseline's requests, for the supplied batches that come after those."""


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
        selection: Selection,
        task: Task,
        supplied: Supplied,
        *,
        may_be_pinned: bool = False,
        timed: bool = True,
        rigor: Rigor = Rigor.ORDINARY,
        batch_sizes: Sequence[int] = (),
    ) -> None:
        """Choose inputs. Raises Refusal if the original does not load. `other` shows which calls make sense for both."""
        self.original, self._task, self._timed = original, task, timed
        self._may_be_pinned = may_be_pinned
        self._has_stale_hints = original.refusal() is not None
        if self._has_stale_hints and (failure := self._refusal(original)):
            raise failure
        self._endpoints = endpoints(original, other, selection, list(supplied.names))
        narrower = other if other and may_be_pinned and not self._refusal(other) else None
        self._chooser = chooser = Chooser(original, selection, supplied, narrower)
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
        sized = (chooser.with_batch(each[0], rows) for rows in batch_sizes for each in chosen if each)
        self.requests += filter(None, sized)
        self.notes = chooser.notes
        for lookup in tables.never_hit(original, [(each.endpoint, each.values) for each in self.requests]):
            self.notes.append(
                f"The table of {lookup.name} was never hit, so its content was not compared. "
                "Give keys that it holds with --verify-inputs."
            )
        hard = [
            each
            for requests in chosen
            if requests and rigor > Rigor.ORDINARY
            for each in chooser.hard(requests[0], rigor)
        ]
        order = {each.name: index for index, each in enumerate(HARDSHIPS)}
        self.requests += sorted(hard, key=lambda each: order.get(each.hardship, -1))
        self._expected: dict[str, _Answers] = {}
        self._has_looked_for_random = False
        reaches = [(endpoint, endpoint.reach(original)) for endpoint in self._endpoints]
        self._rounding = {endpoint.signature: rounding_of(reach) for endpoint, reach in reaches}
        self._judge = Judge(original, task, self._rounding)
        if any(reach.may_be_random for _, reach in reaches):
            self._find_random(_REPEATS)

    def check_batch_sizes(self) -> None:
        """Raise InputError unless the original answers at each batch size that was asked for."""
        if not any(each.rows for each in self.requests):
            raise InputError("--batch-sizes needs an input whose first size is open. Open it with --input-shape.")
        for request, answer in zip(self.requests, self._expected_of(SESSION).results, strict=True):
            if request.rows and isinstance(answer, Refusal):
                raise InputError(f"the original does not take {request.variant}: {answer}")

    def compare(self, other: Subject) -> Verification:
        verification = Verification(notes=list(self.notes))
        if refusal := self._refusal(other):
            detail = f"TensorFlow loads the original, but not this one: {refusal}"
            if "Op type not registered" in detail:
                detail += " Give its kernels with --op-library, or a reference in its CustomOp."
            return Verification(outputs=[OutputCheck(name="the model", status="failed", detail=detail)])
        for loader in self._loaders(other, verification.notes):
            label = loader if self.original.folder else ""
            rest = functools.partial(self._other_caller, other) if loader == SESSION else None
            self._add(loader, self._run(loader, other, self._timed), verification, label, rest)
        self._add_lost_check(other, verification)
        for endpoint in self._endpoints:
            where, present = self._where(endpoint.signature), counterpart(endpoint, other).outputs
            for key, why in self._left_out(endpoint).items():
                is_lost = key in endpoint.outputs and key not in present
                detail = "the second model does not have it" if is_lost else why
                status: Any = "failed" if is_lost else "unchecked"
                verification.outputs.append(OutputCheck(name=key, status=status, detail=detail, where=where))
        if (lossy := self._task.plan.lossiest) and self._task.checks.tolerance is None:
            tolerance, name = lossy
            verification.notes.append(f"{name} is lossy, so the default tolerance is {tolerance}. --tolerance sets it.")
        return verification

    def _add_lost_check(self, other: Subject, verification: Verification) -> None:
        """A failure, unless the run may have been asked to remove checks, or other rounding may explain it."""
        stopped = [(counterpart(each.endpoint, other), each.values, why) for each, why in self._chooser.stopped]
        if not stopped:
            return
        task = self._task
        is_asked = any(map(task.plan.chosen_for, (Role.REMOVES_CHECKS, Role.MAY_LOSE_CHECKS)))
        is_allowed = is_asked or self._may_be_pinned or is_lossy(task) or task.pipeline.fast_math
        lost = []
        with contextlib.suppress(Refusal), loaders.start(SESSION, other, [each[0] for each in stopped]) as call:
            for endpoint, values, why in stopped:
                if endpoint.outputs and not isinstance(_answer(call, endpoint, values), Refusal):
                    # Whether a large number overflows on the way to a CheckNumerics depends on the order of the work.
                    is_finite = all(np.isfinite(each).all() for each in values.values() if is_inexact(each))
                    is_rounding = is_finite and "assertion failed" not in str(why)
                    lost.append((is_allowed or is_rounding, self._judge.reason(why)))
        if lost:
            is_excused, reason = min(lost)
            detail = f"has lost a check: it answers where the original raises {reason}"
            if is_excused:
                verification.notes.append(f"The second model {detail}")
            else:
                detail = f"it {detail}. If that is meant, add {flag_for(Role.REMOVES_CHECKS)}"
                verification.outputs.append(OutputCheck(name="the model", status="failed", detail=detail))

    def compare_gradients(self, other: Subject, *, is_trainable: bool, same_variables: bool) -> Verification:
        """For a model whose values agree. Only `tf.saved_model.load` gives a model that can be trained."""
        if OBJECTS not in self._loaders(other, []):
            return Verification()
        calls: dict[str, tuple[Request, list[str]]] = {}
        for each, answer in zip(self.requests, self._expected_of(OBJECTS).results, strict=True):
            if each.endpoint.signature and not each.hardship and isinstance(answer, dict):
                steady = [
                    key for key in answer if is_inexact(answer[key]) and each.place(key) not in self._judge.random
                ]
                calls = {each.endpoint.signature: (each, steady)} | calls if steady else calls
        if not calls:
            return Verification()
        rounding = max(self._rounding.values())
        return gradients.compare(
            self.original,
            other,
            list(calls.values()),
            rounding,
            is_trainable=is_trainable,
            same_variables=same_variables,
        )

    def compare_converted(self, program: Program) -> Verification:
        """All requests go to the one loaded program, so state that it keeps and the original does not will show."""
        call = converted.caller(program)
        self._judge.expect_converted(self.requests)
        actual = _Answers([_answer(call, each.endpoint, each.values) for each in self.requests])
        verification = self._conclude(actual, program.runtime, lambda: contextlib.nullcontext(call))
        if self._timed:
            firsts = {each.endpoint.signature: each for each in reversed(self.requests)}
            seconds = {key: loaders.latency(call, each.endpoint, each.values) for key, each in firsts.items()}
            verification.latencies += self._latencies(SESSION, seconds, program.runtime)
        return verification

    def compare_answers(self, answers: list[Arrays | Refusal], label: str, tolerance: float | None) -> Verification:
        """`answers` are another model's to `requests`, in order and from its initial state."""
        self._judge.tolerance = tolerance
        with runtime.quiet():
            return self._conclude(_Answers(answers), label)

    def answers_of(self, signature: str | None) -> list[Arrays]:
        """What the original gives for the requests to one signature."""
        pairs = zip(self.requests, self._expected_of(SESSION).results, strict=True)
        return [answer for each, answer in pairs if each.endpoint.signature == signature and isinstance(answer, dict)]

    def _conclude(self, actual: _Answers, label: str, rest: _Resume | None = None) -> Verification:
        verification = Verification(notes=list(self.notes))
        self._add(SESSION, actual, verification, label, rest)
        for endpoint in self._endpoints:
            where = self._where(endpoint.signature)
            for key, why in self._left_out(endpoint).items():
                verification.outputs.append(OutputCheck(name=key, status="unchecked", detail=why, where=where))
        return verification

    def _add(self, loader: str, actual: _Answers, verification: Verification, label: str, rest: _Resume | None) -> None:
        """Add how the actual answers compare with what the original gave in `loader`. `label` names what gave them."""
        verdicts = self._verdicts(loader, actual, label)
        if not self._has_looked_for_random and verdicts.has_failed:
            self._find_random(2)  # a race, or an op that is not known to be random
            verdicts = self._verdicts(loader, actual, label)
        answers = zip(self.requests, self._expected_of(loader).results, strict=True)
        refused = [each for request, each in answers if isinstance(each, Refusal) and not request.hardship]
        if rest and self._chooser.unfinished and not verdicts.has_failed:
            with rest() as call:
                refused += self._add_rest(call, verdicts, label)
        if refused and loader == SESSION:
            calls = "1 call was" if len(refused) == 1 else f"{len(refused):,} calls were"
            verification.notes.append(f"{calls} not compared, as the original raises {self._judge.reason(refused[0])}")
        verification.outputs += verdicts.checks
        verification.latencies += self._latencies(loader, actual.seconds, label)

    def _add_rest(self, call: Caller, verdicts: Verdicts, label: str) -> list[Refusal]:
        """Compare the supplied batches that are not held in memory. `call` has answered the requests that are."""
        refused = []
        with loaders.start(SESSION, self.original, [each.endpoint for each in self.requests]) as original:
            for each in self.requests:
                _answer(original, each.endpoint, each.values)
            for count, each in enumerate(self._chooser.rest(), len(self.requests)):
                report_progress(f"verifying: {count:,} calls")
                want, got = (_answer(side, each.endpoint, each.values) for side in (original, call))
                refused += [want] if isinstance(want, Refusal) else []
                self._check(each, want, got, verdicts, label)
                if verdicts.has_failed:
                    break
        return refused

    @contextlib.contextmanager
    def _other_caller(self, other: Subject) -> Iterator[Caller]:
        """The other model in the state after `requests`, to be called with the original's endpoints."""

        def call(endpoint: Endpoint, values: Mapping[str, Array]) -> Arrays:
            return started(own[endpoint.signature], values)

        own = {each.endpoint.signature: counterpart(each.endpoint, other) for each in self.requests}
        with loaders.start(SESSION, other, list(own.values())) as started:
            for each in self.requests:
                _answer(call, each.endpoint, each.values)
            yield call

    def _latencies(self, loader: str, seconds: dict[str | None, float | None], label: str) -> Iterator[Latency]:
        for signature, after in seconds.items():
            if after and (before := self._expected_of(loader).seconds.get(signature)):
                yield Latency(where=self._where(signature, label), before=before, after=after)

    def _left_out(self, endpoint: Endpoint) -> dict[str, str]:
        """The outputs that are not compared, and why."""
        reasons = dict(endpoint.left_out)
        for refused, refusal in self.refusals:
            if refused is endpoint:
                reasons |= dict.fromkeys(endpoint.outputs, f"the original does not run: {self._judge.reason(refusal)}")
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
        return other.refusal()

    def _loaders(self, other: Subject, notes: list[str]) -> list[str]:
        if not (self.original.folder and other.folder and any(request.endpoint.signature for request in self.requests)):
            return [SESSION] if self.requests else []
        if not runtime.tensorflow().executing_eagerly():
            notes.append(f"Eager execution is off, so {OBJECTS} was not compared")
            return [SESSION]
        results = self._expected_of(OBJECTS).results
        if len(refused := [each for each in results if isinstance(each, Refusal)]) == len(results):
            reason = self._judge.reason(refused[0])
            notes.append(f"The original does not work with {OBJECTS}, so that was not compared: {reason}")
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
            for count, each in enumerate(self.requests):
                report_progress(f"verifying: {count:,} calls")
                endpoint = own[each.endpoint.signature]
                answers.results.append(_answer(call, endpoint, each.values) if endpoint.outputs else {})
            for each, result in zip(self.requests, answers.results, strict=True):
                signature = each.endpoint.signature
                if timed and signature not in answers.seconds and result and not isinstance(result, Refusal):
                    answers.seconds[signature] = loaders.latency(call, own[signature], each.values)
        return answers

    def _expected_of(self, loader: str) -> _Answers:
        if loader not in self._expected:
            self._expected[loader] = self._run(loader, self.original, self._timed)
            if loader == SESSION:
                self._judge.learn_scales(zip(self.requests, self._expected[loader].results, strict=True))
        return self._expected[loader]

    def _find_random(self, repeats: int) -> None:
        """Run the original again from new sessions, and mark the outputs that it does not reproduce."""
        self._has_looked_for_random, first, started = True, self._expected_of(SESSION), time.monotonic()
        everything = {each.place(key) for each in self.requests for key in each.endpoint.outputs}
        for repeat in range(repeats):
            if self._judge.random == everything or (repeat > 1 and time.monotonic() - started > _REPEAT_SECONDS):
                return
            again = self._run(SESSION, self.original, False)
            for request, want, got in zip(self.requests, first.results, again.results, strict=True):
                for key in request.endpoint.outputs if isinstance(want, dict) else ():
                    assert isinstance(want, dict)
                    # Threads may add in another order from run to run, which is not what random means.
                    noise = self._judge.default_tolerance(request, want[key]) / 10
                    if isinstance(got, Refusal) or difference(want[key], got[key], noise)[1]:
                        self._judge.random.add(request.place(key))

    def _verdicts(self, loader: str, actual: _Answers, label: str) -> Verdicts:
        verdicts = Verdicts()
        for request, want, got in zip(self.requests, self._expected_of(loader).results, actual.results, strict=True):
            if loader == SESSION or request.endpoint.signature:
                self._check(request, want, got, verdicts, label)
        return verdicts

    def _check(
        self, request: Request, want: Arrays | Refusal, got: Arrays | Refusal, verdicts: Verdicts, label: str
    ) -> None:
        where = self._where(request.endpoint.signature, label, request.variant)
        for key in request.endpoint.outputs:
            verdicts.add(self._judge.check(request, key, want, got, where))

    def _where(self, signature: str | None, label: str = "", variant: str = "") -> str:
        tags = "+".join(self.original.tags) if self.original.tags != ["serve"] and self.original.folder else ""
        return ", ".join(filter(None, (tags, signature, label, variant)))


def _answer(call: Caller, endpoint: Endpoint, values: Arrays) -> Arrays | Refusal:
    try:
        return call(endpoint, values)
    except Refusal as refusal:
        return refusal


def cannot_run(refusal: Refusal) -> InputError:
    if refusal.depends_on_inputs:
        advice = "Give it inputs that it accepts with --verify-inputs FILE, or their shapes with --input-shape."
    elif str(refusal).startswith("FailedPrecondition"):
        advice = "If it has variables or tables, name their initializer with --preserve, or give --checkpoint."
    else:
        advice = "If it has custom ops, give their kernels with --op-library, or a --plugin that has their references."
    return InputError(f"cannot verify, because TensorFlow does not run the original model. {refusal}\n{advice}")

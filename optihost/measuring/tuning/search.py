"""The search: each alternative is added to the best so far, and stays if the result is right and clearly faster."""

import contextlib
import dataclasses
import hashlib
import math
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from optihost import api
from optihost.errors import Cancelled, InputError, OptihostError, OptihostWarning
from optihost.hooks import Alternative
from optihost.io.formats.outputs import Holds
from optihost.measuring.tuning import choices
from optihost.measuring.tuning.metric import Function, Metric, MetricError
from optihost.measuring.tuning.race import Outcome, combined, race
from optihost.pipeline.options import Options
from optihost.pipeline.reporting.figures import EIGHT_BITS
from optihost.pipeline.reporting.progress import report_progress
from optihost.pipeline.reporting.tuning import Attempt
from optihost.pipeline.task import Task
from optihost.pipeline.workers.process import Crashed
from optihost.pipeline.workers.process_state import no_warnings
from optihost.runtimes import Refusal
from optihost.runtimes.served import Served, as_path
from optihost.runtimes.tensorflow.server import Start
from optihost.verification import Verification, VerificationError, optimized
from optihost.verification.baseline import Baseline
from optihost.verification.reference import Reference

_MEMORY_RATIO = 1.5
_MEMORY_SLACK = 25e6  # bytes by which two runs of a small model differ
_LOOSEST, _TIGHTENINGS = 1.0, 3
"""The tolerance with which a quantizer starts if only a metric bounds it, and how often it may then try again."""


@dataclass
class Candidate:
    name: str
    options: Options
    result: api.Result | None = None
    """None for the original."""
    warned: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    gain: float = 1.0
    """Over the original."""
    gains: dict[int | None, float] = field(default_factory=dict)
    """The same at each batch size. None stands for that of the inputs."""
    is_lossy: bool = False
    """Whether it has a lossy alternative in it."""
    score: float | None = None
    start: Start | None = None
    verification: Verification | None = None
    served: Served | None = None
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.result.to_bytes()).digest() if self.result else b""


class Search:
    """Use it as a context manager, which ends its processes and removes its files."""

    def __init__(self, source: Any, options: Options, task: Task, function: Function | None = None) -> None:
        """Each candidate is `options` with some changes. `task` is what they are as they stand."""
        self._function = function
        self.metric: Metric | None = None
        self._source, self._options, self._task = source, options, task
        self._check, self._ends = task.clock.check, time.monotonic() + options.budget
        self._stack = contextlib.ExitStack()
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="optihost-")))
        self._max_bytes: float | None = None
        self._baseline: Baseline
        self._compared: Task
        self.attempts: list[Attempt] = []
        self.best = Candidate("the original", options)
        self.compile_seconds: float | None = None

    def __enter__(self) -> "Search":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, given: dict[str, Any]) -> Candidate:
        """`given` are the user's own keywords, which no alternative may overrule."""
        first = self._build(
            "--target serving" if self._options.weights == "checkpoint" else "as optimize", self._options
        )
        assert first.result is not None
        allows_lossy = self._options.tolerance is not None or self._function is not None
        offered = [each for each in choices.offered(first.result, allows_lossy) if not choices.contradicts(each, given)]
        # An optimizer that wins only on some models is measured even if the user has enabled it.
        plain = choices.without(self._options, (name for each in offered for name in each.enable if not each.lossy))
        if plain.enable != self._options.enable:
            first = self._build(first.name, plain)
        self._serve_original(first)
        attempt = self._attempt(first, seconds=None, must_gain=False)
        if attempt.status == "differs" and first.verification:
            raise VerificationError(first.verification)
        longest = 0.0
        for alternative in offered:
            started = time.monotonic()
            if self._ends - started <= longest / 2:
                self.attempts.append(Attempt(name=alternative.name, status="not tried", detail="the budget is spent"))
            else:
                self._try(alternative, first if self.best.result is None else self.best)
                longest = time.monotonic() - started if self.attempts[-1].gain else longest
        return self.best if self.best.result else self._unoptimized(plain, given, attempt)

    def verify(self, candidate: Candidate) -> Verification:
        """What `optimize --verify` checks: every meta graph, through both loaders. The search has served only one."""
        report_progress("verifying the result")
        is_asked, result = bool(self._task.checks.verify), candidate.result
        assert result is not None
        task = self._compared._replace(pipeline=result._task.pipeline).variant(tolerance=self._tolerance(candidate))
        reference = Reference(self._original, task, timed=False, hard=is_asked)
        with reference.written(result._model) as written:
            verification = reference.compare(written)
        if verification.failures or (is_asked and not verification.checked):
            raise VerificationError(verification)
        return verification

    def _tolerance(self, candidate: Candidate) -> float | None:
        """With none given, the metric alone says what a lossy candidate may lose. Shapes and NaN are still compared."""
        return math.inf if candidate.is_lossy and self._options.tolerance is None else self._options.tolerance

    def _build(self, name: str, options: Options, seconds: float | None = None) -> Candidate:
        report_progress(f"{name}: optimizing")
        self._check()
        with no_warnings(OptihostWarning):  # only the winner's are shown
            quiet = {"verify": False, "dump": None, "warmup_requests": False, "deadline": seconds or options.deadline}
            local = {"checkpoint": self._task.source.checkpoint, "metric": None}
            result = api.build(self._source, Task.of(vars(options) | quiet | local, self._task.output))
        return Candidate(name, options, result, list(result.report.warnings))

    def _serve_original(self, first: Candidate) -> None:
        report_progress("the original: choosing inputs")
        assert first.result is not None
        comparable = optimized.comparable(self._source, first.result._model, self._task, first.result.report.notes)
        source, self._compared = self._stack.enter_context(comparable)
        self._original = source
        self._reference = Reference(source, self._compared, timed=False)
        self._baseline = self._reference.baseline()
        report_progress("the original: loading")
        self._stack.enter_context(self.best.resources)
        try:
            served = self._start(self.best, as_path(source, self._folder / "original"), None)
            served.answers()
            if self._function:
                self._start_scoring(self._function, served, len(first.result._model.parts))
            seconds = geometric_mean(self._least_seconds(served, rows) for rows in self._options._batches)
            peak = served.peak_bytes()
        except (Crashed, Refusal) as error:
            raise InputError(f"cannot tune, because TensorFlow does not serve the original model: {error}") from None
        self.attempts.append(self._measured(self.best, "kept", seconds=seconds, peak_bytes=peak))
        if self._options.max_memory is not None:
            self._max_bytes = self._options.max_memory * 1e6
        elif peak is not None:
            self._max_bytes = _MEMORY_RATIO * peak + _MEMORY_SLACK

    def _start_scoring(self, function: Function, original: Served, meta_graphs: int) -> None:
        self.metric = metric = Metric(function, self._baseline, self._compared, original)
        self.best.score = metric.of_original
        if self._options.tolerance is None and (metric.unseen or meta_graphs > 1):
            others, flag = (
                (", ".join(metric.unseen), "--signature") if metric.unseen else ("other meta graphs", "--tags")
            )
            raise InputError(
                f"the metric scores {metric.signature}, so nothing bounds the loss of {others}. "
                f"Give --tolerance too, or keep only one with {flag}."
            )

    def _start(self, candidate: Candidate, path: Any, seconds: float | None) -> Served:
        candidate.served = Served(self._check, self._max_bytes)
        candidate.resources.enter_context(candidate.served)
        original = self._baseline.original
        tags = original.tags if Path(path).is_dir() and original.folder else None
        task = self._compared.variant(tags=tags, checkpoint=self._reference.checkpoint)
        requests = [(each.endpoint, each.values) for each in self._baseline.requests]
        is_original = candidate.result is None
        candidate.start = candidate.served.start(path, task, requests, is_original=is_original, seconds=seconds)
        return candidate.served

    def _try(self, alternative: Alternative, base: Candidate) -> None:
        """A quantizer that loses too much tries again with two thirds of its error, and so leaves more layers in float."""
        if not choices.quantizes(alternative.enable):
            self._try_once(alternative, base)
            return
        tolerance = _LOOSEST if self._options.tolerance is None else self._options.tolerance
        name = alternative.name
        for _ in range(1 + _TIGHTENINGS):
            bounded = dataclasses.replace(
                alternative, name=name, options={**alternative.options, "tolerance": tolerance}
            )
            result = self._try_once(bounded, base)
            is_too_rough = self.attempts[-1].status in ("differs", "loses too much")
            error = result.report.figures.get(EIGHT_BITS, {}).get("error") if result else None
            if not (is_too_rough and error and time.monotonic() < self._ends):
                return
            tolerance = float(f"{error * 2 / 3:.2g}")
            name = f"{alternative.name}, within {tolerance:g}"

    def _try_once(self, alternative: Alternative, base: Candidate) -> api.Result | None:
        try:
            options = choices.applied(base.options, alternative)
            candidate = self._build(alternative.name, options, self._seconds_left)
        except OptihostError as error:
            self._check()
            detail = "it ran out of time" if isinstance(error, Cancelled) else str(error)
            self.attempts.append(Attempt(name=alternative.name, status="failed", detail=detail))
            return None
        if candidate.digest == base.digest:
            why = next((line for line in candidate.warned if line not in base.warned), "")
            self.attempts.append(Attempt(name=alternative.name, status="no change", detail=why))
            return None
        candidate.needs = list(dict.fromkeys(filter(None, [*base.needs, alternative.needs])))
        candidate.is_lossy = base.is_lossy or alternative.lossy
        self._attempt(candidate, self._seconds_left)
        return candidate.result

    @property
    def _has_samples(self) -> bool:
        """The attempts go into the report, which must quote neither the user's samples nor the answers to them."""
        return bool(self._task.checks.verify_inputs)

    @property
    def _seconds_left(self) -> float:
        return max(self._ends - time.monotonic(), 0.001)

    def _attempt(self, candidate: Candidate, seconds: float | None, must_gain: bool = True) -> Attempt:
        self._stack.enter_context(candidate.resources)
        try:
            attempt = self._compete(candidate, seconds, must_gain)
        except (Cancelled, MetricError):
            raise
        except (Crashed, Refusal, OptihostError) as error:
            detail = error.without_values() if isinstance(error, Refusal) and self._has_samples else str(error)
            attempt = Attempt(name=candidate.name, status="failed", detail=detail)
        self.attempts.append(attempt)
        if attempt.status == "kept":
            candidate.gain = self.best.gain * (attempt.gain or 1.0)
            self._note_compilation(candidate)
            self.best, candidate = candidate, self.best
        candidate.resources.close()
        return attempt

    def _compete(self, candidate: Candidate, seconds: float | None, must_gain: bool) -> Attempt:
        assert candidate.result is not None and self.best.served is not None
        report_progress(f"{candidate.name}: loading")
        folder = self._folder / str(len(self.attempts))
        folder.mkdir()
        candidate.resources.callback(shutil.rmtree, folder, ignore_errors=True)
        candidate.result.save(path := folder / f"model{candidate.result._model.format.suffix}")
        served = self._start(candidate, path, seconds)
        report_progress(f"{candidate.name}: verifying")
        candidate.verification = self._baseline.compare_answers(
            served.answers(seconds), "as served", self._tolerance(candidate)
        )
        if failures := candidate.verification.failures:
            first = failures[0]
            size = "it has another answer, or none" if first.error is None else f"its error is {first.error:.2g}"
            detail = size if self._has_samples else first.detail
            return Attempt(name=candidate.name, status="differs", detail=f"{first.name}: {detail}")
        if must_gain and not candidate.verification.checked:
            return Attempt(name=candidate.name, status="failed", detail="none of its outputs can be verified")
        if self.metric:
            report_progress(f"{candidate.name}: scoring")
            is_calibrated = choices.quantizes(candidate.options.enable)
            candidate.score = self.metric.score(served, candidate.name, is_calibrated=is_calibrated)
            if objection := self.metric.objection(candidate.score):
                return Attempt(name=candidate.name, status="loses too much", detail=objection, score=candidate.score)
        report_progress(f"{candidate.name}: timing")
        outcomes = {rows: self._race(self.best.served, served, rows) for rows in self._options._batches}
        candidate.gains = {rows: self.best.gains.get(rows, 1.0) * each.gain for rows, each in outcomes.items()}
        outcome, peak = combined(list(outcomes.values())), served.peak_bytes()
        numbers: dict[str, Any] = {"gain": outcome.gain, "seconds": outcome.seconds, "peak_bytes": peak}
        if peak is not None and self._max_bytes is not None and peak > self._max_bytes:
            detail = f"it takes more than {self._max_bytes / 1e6:,.0f} MB of memory"
            return self._measured(candidate, "failed", detail=detail, **numbers)
        is_kept = outcome.verdict == "faster" or (not must_gain and outcome.verdict != "slower")
        detail = ", ".join(f"{each.gain:.2f} at a batch of {rows}" for rows, each in outcomes.items() if rows)
        return self._measured(candidate, "kept" if is_kept else outcome.verdict, detail=detail, **numbers)

    def _race(self, best: Served, served: Served, rows: int | None) -> Outcome:
        for each in (best, served):
            self._choose_timed(each, rows)
        return race(best.latency, served.latency)

    def _choose_timed(self, served: Served, rows: int | None) -> None:
        served.choose_timed([index for index, each in enumerate(self._baseline.requests) if each.rows == rows])

    def _least_seconds(self, served: Served, rows: int | None) -> float:
        self._choose_timed(served, rows)
        return min(served.latency() for _ in range(3))

    def _measured(self, candidate: Candidate, status: Any, **numbers: Any) -> Attempt:
        first = candidate.start.first_answer_seconds if candidate.start else None
        return Attempt(name=candidate.name, status=status, first_answer_seconds=first, score=candidate.score, **numbers)

    def _note_compilation(self, winner: Candidate) -> None:
        """XLA compiles in the first request, so its cost is how much longer that request has become."""

        def compiled(candidate: Candidate) -> int:
            return len(candidate.result.graph.call_graph.compiled) if candidate.result else 0

        if compiled(winner) > compiled(self.best) and winner.start and self.best.start:
            added = winner.start.first_answer_seconds - self.best.start.first_answer_seconds
            self.compile_seconds = (self.compile_seconds or 0.0) + max(added, 0.0)

    def _unoptimized(self, options: Options, given: dict[str, Any], failed: Attempt) -> Candidate:
        """Nothing beat the original, so the result has only what the user's own flags do to it."""
        is_frozen = self._task.output.holds is Holds.GRAPH or bool(given.get("freeze"))
        plain = dataclasses.replace(options, passes=[], freeze=is_frozen, weights=given.get("weights", "graph"))
        self._max_bytes = None if options.max_memory is None else self._max_bytes
        attempt = self._attempt(self._build("no built-in optimizer", plain), seconds=None, must_gain=False)
        reason = f"{failed.name} is dropped ({failed.detail or failed.status})"
        if attempt.status != "kept":
            raise OptihostError(
                f"{reason}, and so is the model without optimizers ({attempt.detail or attempt.status})"
            )
        self.best.warned.append(f"{reason}, and nothing else beat the original. The result is not optimized.")
        return self.best

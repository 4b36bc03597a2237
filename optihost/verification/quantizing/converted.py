"""The search's back end for a converted file. The format's quantizers and its runtime run in the converters' worker."""

import pkgutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.hooks import Role
from optihost.pipeline.item import Item
from optihost.pipeline.reporting.progress import report_progress
from optihost.pipeline.task import Task
from optihost.runtimes import Arrays, Program, Refusal, load_converted
from optihost.runtimes.conversion import worker
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.quantizers import Quantizer, Sample
from optihost.runtimes.tensorflow import subjects
from optihost.verification import converted
from optihost.verification.quantizing import samples, summary
from optihost.verification.quantizing.errors import Layout
from optihost.verification.quantizing.search import Candidate, Form

_LEAST_SECONDS = 0.002  # a shorter time is mostly the clock's own error


def quantize(request: GraphRequest | SavedRequest, path: Path, task: Task, item: Item, inputs: Any) -> None:
    """Replace the float file by the best one in 8 bits, if there is one. `inputs` are the samples."""
    step, converter = task.plan.chosen_for(Role.QUANTIZES)[0], task.output.converter
    if not converter or not converter.quantizers:
        raise InputError(f"--enable {step.name} is not for {task.output.name}")

    def call(method: str, *arguments: Any) -> Any:
        found = worker.call(f"{__name__}:serve", path, method, arguments, clock=task.clock)
        if isinstance(found, Refusal):
            raise found
        return found

    report_progress("8 bits: calibrating")
    try:
        backend = _Backend(call, *call("start", converter.quantizers, request, inputs))
        choice = summary.choose(backend, item, task, getattr(step.options, "exclude", ()), backend.held_out_as)
        call("finish", choice.form, choice.chosen)
    except Refusal as refusal:
        raise InputError(f"it does not run on the samples of --verify-inputs: {refusal}") from None


class _Backend:
    def __init__(self, call: Callable[..., Any], forms: Sequence[Form], layout: Layout, held_out_as: str) -> None:
        self._call, self.forms, self.layout, self.held_out_as = call, forms, layout, held_out_as
        self.original: Candidate = self.candidate(0, frozenset())

    def candidate(self, form: int, chosen: frozenset[str]) -> "_Candidate":
        return _Candidate(self._call, (form, chosen))


class _Candidate:
    def __init__(self, call: Callable[..., Any], key: tuple[int, frozenset[str]]) -> None:
        self._call, self._key = call, key
        self.size, self.answers = call("load", *key)

    def seconds(self) -> float:
        return float(self._call("seconds", *self._key))

    def close(self) -> None:
        """The worker keeps only the last one loaded."""


# The worker's side

_sessions: dict[Path, "_Session"] = {}


def serve(path: Path, method: str, arguments: tuple[Any, ...]) -> Any:
    for ended in [each for each in _sessions if not each.exists()]:
        del _sessions[ended]
    try:
        return getattr(_sessions.setdefault(path, _Session(path)), method)(*arguments)
    except Refusal as refusal:
        return refusal


class _Session:
    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self, function: str, request: GraphRequest | SavedRequest, inputs: Any) -> tuple[list[Form], Layout, str]:
        from optihost.runtimes.conversion.as_saved import as_saved_model

        saved = as_saved_model(request)
        task = Task.of({"verify_inputs": inputs, "tags": saved.tags, "signatures": saved.signatures})
        self._split = samples.split(subjects.load(saved.path, task)[0], task)
        if unseen := sorted(set(saved.signatures) - {each.endpoint.signature for each in self._split.held_out}):
            raise InputError(
                f"--verify-inputs has no samples for the signature {unseen[0]!r}, so its error in 8 bits is not known. "
                "Add some, or leave it out with --signature"
            )
        self._float = self._last = load_converted(self._path, threads=1)
        calibration = [
            Sample(*converted.feeds(self._float, each.endpoint, each.values)) for each in self._split.calibration
        ]
        self._quantizers: list[Quantizer] = pkgutil.resolve_name(function)(request, self._path, calibration)
        forms = [Form(each.name, dict(each.layers), dict(each.unsuited)) for each in self._quantizers]
        return forms, self._split.layout, self._split.held_out_as

    def load(self, form: int, chosen: frozenset[str]) -> tuple[int, list[Arrays]]:
        path = self._path
        if chosen:
            path = self._file(form)
            self._quantizers[form].write(chosen, path)
            self._last = load_converted(path, threads=1)
        call = converted.caller(self._program(chosen))
        return path.stat().st_size, [call(each.endpoint, each.values) for each in self._split.tried]

    def _file(self, form: int) -> Path:
        """It holds the form's last candidate, which is the only one that the search can choose."""
        return self._path.with_stem(f"candidate_{form}")

    def _program(self, chosen: frozenset[str]) -> Program:
        return self._last if chosen else self._float

    def seconds(self, form: int, chosen: frozenset[str]) -> float:
        """A first round is not timed: it warms the processor's caches."""
        program, tried = self._program(chosen), self._split.tried
        calls = [converted.feeds(program, tried[at].endpoint, tried[at].values) for at in self._split.timed]
        for each in calls:
            program.run(*each)
        started, rounds = time.process_time(), 0
        while (seconds := time.process_time() - started) < _LEAST_SECONDS or not rounds:
            for each in calls:
                program.run(*each)
            rounds += 1
        return seconds / rounds

    def finish(self, form: int, chosen: frozenset[str]) -> None:
        del _sessions[self._path]
        if chosen:
            self._path.write_bytes(self._file(form).read_bytes())

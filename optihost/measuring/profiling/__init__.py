"""`optihost.profile`: where a model's time, arithmetic and memory go."""

import contextlib
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optihost import api
from optihost.errors import InputError
from optihost.io.formats import provenance
from optihost.ir.graph.interface import find_value
from optihost.measuring.profiling.flat_model import EntryPoint, FlatModel, entry_point
from optihost.measuring.profiling.matching import match
from optihost.measuring.profiling.results import Profile
from optihost.pipeline.reporting.report import model_name
from optihost.pipeline.task import Task
from optihost.pipeline.workers.process import Crashed
from optihost.runtimes import Refusal
from optihost.runtimes.fetching import fetch
from optihost.runtimes.served import Served, as_path
from optihost.runtimes.tensorflow import runtime
from optihost.verification.inputs import shapes
from optihost.verification.reference import Reference
from optihost.verification.requests import Request

_TURNS, _TRACES, _SECONDS = 30, 10, 3
"""The most timed turns and traced requests, and roughly how long each may go on."""


@provenance.tracked()
def profile(model: Any, other: Any = None, /, **options: Any) -> Profile:
    """Run a model as a server does, and return a `Profile`. `other` is a model or a `Result` to compare it with.

    It heeds the keywords that `verify` does, and `threads`, `batch_sizes` and `min_speedup`, for which it raises
    OptihostError if `other` falls short. Without TensorFlow the result has only the static costs, and a note that says
    so.
    """
    if other is None and options.get("min_speedup") is not None:
        raise InputError("--min-speedup needs a second model to compare")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="optihost-")))
        source, task = stack.enter_context(fetch(model, Task.of(options)))
        paths = [as_path(source, folder / "first")]
        if isinstance(other, api.Result):
            provenance.current().include(other._provenance)
            other.save(path := folder / f"second{other._model.format.suffix}")
            paths.append(str(path))
        elif other is not None:
            paths.append(as_path(stack.enter_context(fetch(other, task))[0], folder / "second"))
        labels = [model_name(model) or "the model", model_name(other) or "the other model"]
        first, *rest = (_joined(*each) for each in _profiles(paths, labels, task))
    first.batches = [first, *rest] if task.measuring.batch_sizes else []
    first._require_speedup(task.measuring.min_speedup)
    return first


def _joined(first: Profile, second: Profile | None = None) -> Profile:
    if second is not None:
        first.other, first._groups = second, first._groups | second._groups
        second._groups, first._matches = first._groups, match(first.nodes, second.nodes)
    return first


def _profiles(paths: list[str], labels: list[str], task: Task) -> Iterator[list[Profile]]:
    """Those of the models, for each batch size."""
    try:
        runtime.require()
    except InputError as missing:
        note = f"These are only the static costs, because {missing}"
        for rows in task.measuring._batches:
            flattened = (_static(entry_point(path, task), task, rows) for path in paths)
            yield [
                each.profile(label, notes=[note], batch_size=rows)
                for each, label in zip(flattened, labels, strict=False)
            ]
        return
    entries = [entry_point(path, task) for path in paths]
    if entries[0].signature is not None:
        task = task.variant(signatures=[entries[0].signature])
    reference = Reference(paths[0], task, timed=False)
    requests, notes = reference.first_requests()
    for request in requests:
        # Each size gets new processes, so that its first answer and its peak are its own.
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(Served(task.clock.check)) for _ in paths]
            own = [dataclasses.replace(each, graph=each.graph.copy()) for each in entries]
            yield _measured(own, servers, paths, labels, task.variant(checkpoint=reference.checkpoint), request, notes)


def _static(entry: EntryPoint, task: Task, rows: int | None) -> FlatModel:
    supplied = shapes.by_key(task.checks.verify_inputs, entry.graph, entry.inputs, entry.signature)
    found: dict[str, Any] = {**supplied, **task.selection.input_shapes}
    for key, name in entry.inputs.items() if rows else ():
        if (declared := find_value(entry.graph, name, "input").declared_shape) and declared[0] is None:
            found[key] = (rows, *found.get(key, declared)[1:])
    return _flatten(entry, task, found)


def _measured(
    entries: list[EntryPoint],
    servers: list[Served],
    paths: list[str],
    labels: list[str],
    task: Task,
    request: Request,
    notes: list[str],
) -> list[Profile]:
    measured: list[dict[str, Any]] = []
    try:
        for path, served in zip(paths, servers, strict=True):
            start = served.start(path, task, [(request.endpoint, request.values)], is_original=not measured)
            if isinstance(answer := served.answers()[0], Refusal):
                raise answer
            if not answer:
                raise Refusal("it has none of the first model's outputs")
            measured.append(
                dataclasses.asdict(start) | {"notes": [*notes, *start.notes], "threads": task.measuring.threads}
            )
        for numbers, served, seconds in zip(measured, servers, _latencies(servers), strict=True):
            numbers |= {"seconds": seconds, "peak_bytes": served.peak_bytes()}
        traces = [
            each.trace(max(min(int(_SECONDS / n["seconds"]), _TRACES), 1))
            for each, n in zip(servers, measured, strict=True)
        ]
    except (Crashed, Refusal) as error:
        which = labels[len(measured)] if len(measured) < len(paths) else "a model"
        raise InputError(f"cannot profile {which}, because TensorFlow does not run it: {error}") from None
    fed = {key: array.shape for key, array in request.values.items()}
    profiles = []
    for entry, label, numbers, trace in zip(entries, labels, measured, traces, strict=False):
        flat = _flatten(entry, task, fed)
        flat.add_times(trace)
        profiles.append(flat.profile(label, batch_size=request.rows, **numbers))
    return profiles


def _flatten(entry: EntryPoint, task: Task, fed: dict[str, Any]) -> FlatModel:
    """A second model may lack an input, having been optimized for its value."""

    def present(given: Any) -> dict[str, Any]:
        known = {name.removesuffix(":0") for name in (*entry.inputs, *entry.inputs.values())}
        return {name.removesuffix(":0"): each for name, each in given.items() if name.removesuffix(":0") in known}

    values = present(task.selection.input_values)
    return FlatModel(entry, {name: dims for name, dims in present(fed).items() if name not in values}, values)


def _latencies(servers: list[Served]) -> list[float]:
    """The models take turns, so that a change in the machine's load meets both."""
    turns: list[list[float]] = []
    started = time.monotonic()
    while len(turns) < 3 or (len(turns) < _TURNS and time.monotonic() - started < _SECONDS * len(servers)):
        turns.append([served.latency() for served in servers])
    return [statistics.median(times) for times in zip(*turns, strict=True)]

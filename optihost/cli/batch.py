"""Several models in one command: where each one goes, and running them side by side."""

import contextlib
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any

from optihost.cli import display, may_go_unheard, say, stop_heeding_signals
from optihost.cli.job import Job, is_within
from optihost.errors import InputError, OptihostError, OptihostWarning
from optihost.io import locations
from optihost.io.formats import outputs
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.pipeline.clock import Clock
from optihost.pipeline.options import Options
from optihost.pipeline.plan import Plan
from optihost.pipeline.reporting.report import Report
from optihost.pipeline.workers.process import Crashed, Worker


@dataclass(frozen=True)
class Outcome:
    report: Report | None = None
    error: str = ""
    status: int = 0
    warnings: list[str] = field(default_factory=list)


def plan(sources: Sequence[str], folder: str, report: str | None, options: dict[str, Any]) -> list[Job]:
    """Each model keeps its name. Raises InputError, before any work, for what would go wrong with all or with two."""
    jobs: dict[str, Job] = {}
    for source in sources:
        model = _model_path(source)
        name = locations.model_name(model)
        if name in ("", ".", ".."):
            raise InputError(f"{source} has no name to write it under")
        if is_within(folder, model):
            raise InputError(f"with several models OUT is a folder for them, and cannot be or lie in {source}")
        job = job_in(folder, name, source, report, options)
        # Some file systems do not tell cases apart.
        if (first := jobs.setdefault(name.casefold(), job)) is not job:
            raise InputError(
                f"{first.source} and {source} would both become {job.destination}. Optimize them separately."
            )
    check(list(jobs.values()))
    if locations.is_stdout(folder) or outputs.for_destination(folder).endings:
        raise InputError(
            f"with several models ({', '.join(sources)}) OUT is a folder for them, and {folder} names a file. "
            "If one of them belongs to a list, write that without spaces, as in --outputs a,b."
        )
    return list(jobs.values())


def job_in(folder: str, name: str, source: str, report: str | None, options: dict[str, Any]) -> Job:
    """The job that writes a model under this name in the folder, with a report and dumps of its own."""
    stem, suffix = os.path.splitext(report or "")
    own = options | ({"dump": os.path.join(options["dump"], name)} if options.get("dump") else {})
    return Job(source, f"{folder.rstrip('/')}/{name}", report and f"{stem}.{name.replace('/', '.')}{suffix}", own)


def check(jobs: list[Job]) -> None:
    Plan(Options._of(jobs[0].options))
    for job in jobs:
        for other in jobs:
            if other is not job and is_within(other.source, job.destination):
                raise InputError(f"writing {job.destination} would replace {other.source}")
        job.check()


def _model_path(source: str) -> str:
    """A saved_model.pb stands for its folder."""
    if locations.name_of(source) not in SAVED_FILES:
        return source
    return source.rpartition("/")[0] if locations.is_url(source) else os.path.dirname(os.path.abspath(source))


def attempts(jobs: list[Job], workers: int) -> Generator[tuple[Job, Outcome], None, None]:
    """Do every job, and tell its warnings and its error as it ends."""
    outcomes = ((job, _attempt(job)) for job in jobs) if workers == 1 else _in_processes(jobs, workers)
    with contextlib.closing(outcomes):
        for job, outcome in outcomes:
            for warning in outcome.warnings:
                say(f"warning: {job.source}: {warning}")
            if outcome.report is None:
                say(f"error: {job.source}: {outcome.error.removeprefix(f'{job.source}: ')}")
            yield job, outcome


def run(jobs: list[Job], workers: int, quiet: bool) -> int:
    """Returns the highest exit status."""
    statuses = []
    with contextlib.closing(attempts(jobs, workers)) as outcomes:
        for job, outcome in outcomes:
            statuses.append(outcome.status)
            if outcome.report is not None and not quiet:
                with may_go_unheard(sys.stdout):
                    display.brief(job.destination, outcome.report)
    stop_heeding_signals()
    if failed := sum(map(bool, statuses)):
        say(
            f"error: {failed} of {len(jobs)} models failed, and nothing was written for {'them' if failed > 1 else 'it'}"
        )
    return max(statuses)


def _attempt(job: Job) -> Outcome:
    report, error, status = None, "", 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OptihostWarning)
        try:
            report, status = job.run(), 0
        except OptihostError as failure:
            error, status = str(failure), failure.exit_status
        except MemoryError:
            error = "out of memory"
        except Exception:  # a fault of optihost's own, which should not cost the other models their turn
            error = traceback.format_exc().rstrip()
    return Outcome(report, error, status, [str(each.message) for each in caught])


def _work(job: Job) -> Outcome:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that files written aside are cleaned up
    return _attempt(job)


def _in_processes(jobs: list[Job], workers: int) -> Generator[tuple[Job, Outcome], None, None]:
    """A new worker for each model, so that none is affected by another."""
    stop = threading.Event()

    def attempt(job: Job) -> tuple[Job, Outcome]:
        with contextlib.closing(Worker(grace_seconds=5)) as worker:
            try:
                return job, worker.call(Clock(cancel=stop).check, f"{__name__}:_work", job)
            except Crashed as crash:
                return job, Outcome(error=str(crash), status=1)

    pool = ThreadPoolExecutor(workers)
    try:
        yield from (each.result() for each in as_completed([pool.submit(attempt, job) for job in jobs]))
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)

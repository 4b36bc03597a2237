"""A server's repository, with a folder NAME/VERSION for each model. All of it is optimized before any is written."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from optihost.cli import batch, display, may_go_unheard, say, stop_heeding_signals
from optihost.cli.job import Job, is_within
from optihost.errors import InputError
from optihost.io import locations
from optihost.io.formats import outputs, provenance
from optihost.io.locations.layouts import Repository
from optihost.models import model as models
from optihost.models.wording import listed


def plan(source: str, repository: Repository, folder: str, report: str | None, options: dict[str, Any]) -> list[Job]:
    """Raises InputError, before any work, for what would go wrong."""
    if locations.is_stdout(folder) or outputs.for_destination(folder).endings:
        raise InputError(f"{source} is a repository of models, so OUT is a folder for them, and {folder} names a file")
    if is_within(folder, source) and not is_within(source, folder):
        raise InputError(f"OUT cannot lie in the repository {source}, where a server would take it for a model")
    jobs = [batch.job_in(folder, name, f"{source.rstrip('/')}/{name}", report, options) for name in repository.versions]
    batch.check(jobs)
    if repository.others:
        say(f"warning: not copied, as no version of a SavedModel: {listed(repository.others, 20)}")
    return jobs


def run(jobs: list[Job], workers: int, quiet: bool) -> int:
    """Returns the highest exit status."""
    sources = list(map(_noted, jobs))
    with tempfile.TemporaryDirectory(prefix="optihost-") as folder:
        aside = [job._replace(destination=os.path.join(folder, str(index))) for index, job in enumerate(jobs)]
        outcomes = {job.source: outcome for job, outcome in batch.attempts(aside, workers)}
        if statuses := [outcome.status for outcome in outcomes.values() if outcome.status]:
            say(f"error: {len(statuses)} of {len(jobs)} models failed, so nothing was written")
            return max(statuses)
        stop_heeding_signals()
        for job, made, noted in zip(jobs, aside, sources, strict=True):
            with provenance.applied(noted):
                locations.note_model(made.destination)
                locations.publish(models.read(made.destination).save, job.destination)
            if not quiet and (report := outcomes[job.source].report):
                with may_go_unheard(sys.stdout):
                    display.brief(job.destination, report)
    return 0


def _noted(job: Job) -> provenance.Provenance:
    """A version as it is before it is read. Its result is no more readable than the folders that it lies in."""
    with provenance.tracked() as sources:
        locations.note_model(job.source)
        if not locations.is_url(job.source):
            sources.note(Path(job.source).absolute().parents[:2])
    return sources

"""`optihost optimize`."""

import os
import re
from typing import Any

import click

from optihost.cli.flags import PIPELINE, given, option_flags
from optihost.errors import InputError


@click.command("optimize")
@click.argument("sources", metavar="IN...", nargs=-1, required=True)
@click.option(
    "-o", "--output", "destination", required=True, metavar="OUT",
    help="Its suffix picks the format, and - is standard output. With several models, a folder for them.",
)  # fmt: skip
@option_flags(PIPELINE)
@click.option("--report", metavar="FILE", help="Write what each pass did, as JSON or as an .html page.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, help="How many models to optimize at once.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(
    sources: tuple[str, ...], destination: str, report: str | None, jobs: int, quiet: bool, **flags: Any
) -> None:
    """Optimize the model IN and write it to OUT. Unless that succeeds, OUT stays as it was.

    IN and OUT are paths or URLs. Several models go into the folder OUT, each under its own name. One that fails does
    not stop the others. A server's repository, with folders NAME/VERSION, comes out with that layout.
    """
    from optihost.cli import display
    from optihost.cli.job import Job, optimize
    from optihost.io import locations

    destination, report = os.path.expanduser(destination), report and os.path.expanduser(report)
    if len(sources) > 1:
        from optihost.cli import batch

        _check_commas(sources, flags)
        status = batch.run(batch.plan(sources, destination, report, given(flags)), jobs, quiet)
        click.get_current_context().exit(status)
    if found := locations.repository_at(source := os.path.expanduser(sources[0])):
        from optihost.cli import repository

        status = repository.run(repository.plan(source, found, destination, report, given(flags)), jobs, quiet)
        click.get_current_context().exit(status)
    job = Job(source, destination, report, given(flags))
    job.check()
    advice = display.next_step(job.options, is_converted=job.output.converter is not None)
    job.perform(display.progress()(optimize), None if quiet else lambda report: display.summary(report, advice))


def _check_commas(sources: tuple[str, ...], flags: dict[str, Any]) -> None:
    """The shell splits `--outputs a, b` at the space, which makes `b` a second model."""
    lists = [text for value in flags.values() if isinstance(value, tuple) for text in value]
    strays = [each for each in sources if re.fullmatch(r",.*|.*,|[-\d,?]+", each) and not os.path.exists(each)]
    if broken := [text for text in lists if text.endswith(",")] + strays:
        raise InputError(
            f"a list is split by a space at {broken[0]!r}, so its other part would be read as a model. "
            "Write it without spaces, as in --outputs a,b."
        )

"""`optihost optimize`."""

import dataclasses
import functools
import os
import re
from typing import Any

import click

from optihost.cli import helping
from optihost.cli.flags import PIPELINE, given, option_flags
from optihost.errors import InputError


@click.command("optimize", cls=helping.Command)
@click.argument("sources", metavar="IN...", nargs=-1)
@click.option(
    "-o", "--output", "destination", metavar="OUT",
    help="Its suffix picks the format, and - is standard output. With several models, a folder for them.",
)  # fmt: skip
@click.option("--text", "as_text", is_flag=True, help="Write OUT in the text form, one node to a line.")
@click.option("--shapes", "with_shapes", is_flag=True, help="The same, with each node's inferred types and shapes.")
@click.option("--report", metavar="FILE", help="Write what each pass did, as JSON or as an .html page.")
@click.option("--print-pipeline", is_flag=True, help="Print the optimizers that these flags would run, and stop.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, help="How many models to optimize at once.")
@click.option("-v", "--verbose", is_flag=True, help="Also print each op's count before and after.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
@option_flags(PIPELINE)
def command(
    sources: tuple[str, ...],
    destination: str | None,
    as_text: bool,
    with_shapes: bool,
    report: str | None,
    print_pipeline: bool,
    jobs: int,
    verbose: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    """Optimize the model IN and write it to OUT. Unless that succeeds, OUT stays as it was.

    IN and OUT are paths, URLs, or - for standard input and output. Several models go into the folder OUT, each under its
    own name. One that fails does not stop the others. A server's repository, with folders NAME/VERSION, comes out with
    that layout.
    """
    from optihost.cli import display
    from optihost.cli.job import Job, optimize
    from optihost.io import locations
    from optihost.io.formats import outputs

    if print_pipeline:
        return _print_pipeline(given(flags), destination)
    if not sources or destination is None:
        raise click.UsageError("Missing argument 'IN...'." if not sources else "Missing option '-o' / '--output'.")
    destination, report = os.path.expanduser(destination), report and os.path.expanduser(report)
    found = locations.repository_at(source := os.path.expanduser(sources[0])) if len(sources) == 1 else None
    text_form = outputs.TEXT_FORM_WITH_SHAPES if with_shapes else outputs.TEXT_FORM if as_text else None
    if text_form and (
        len(sources) > 1 or found or outputs.for_destination(destination) not in (outputs.AS_READ, outputs.TEXT_FORM)
    ):
        raise click.UsageError("--text and --shapes write one model, to - or to a file such as out.graph")
    if len(sources) > 1:
        from optihost.cli import batch

        _check_commas(sources, flags)
        if "-" in sources:
            raise click.UsageError("- cannot be one of several models, because its result would have no name")
        status = batch.run(batch.plan(sources, destination, report, given(flags)), jobs, quiet)
        click.get_current_context().exit(status)
    if found:
        from optihost.cli import repository

        status = repository.run(repository.plan(source, found, destination, report, given(flags)), jobs, quiet)
        click.get_current_context().exit(status)
    job = Job(source, destination, report, given(flags), fixed_output=text_form)
    job.check()
    advice = display.next_step(job.options, is_converted=job.output.converter is not None)
    show = functools.partial(display.summary, advice=advice, with_ops=verbose)
    job.perform(display.progress()(optimize), None if quiet else show)


def _print_pipeline(options: dict[str, Any], destination: str | None) -> None:
    from optihost.cli import display
    from optihost.io.formats import outputs
    from optihost.pipeline.task import Task

    task = Task.of(options, outputs.of_name(destination or ""))
    steps, _ = task.plan.steps({task.pipeline.device_type.upper()})
    rows = []
    for step in steps:
        values = dataclasses.asdict(step.options) if dataclasses.is_dataclass(type(step.options)) else {}
        settings = ", ".join(f"{name}={value}" for name, value in values.items())
        rows.append((step.phase.value, step.name, "repeats" if step.repeats else "once", settings))
    display.table(("phase", "optimizer", "runs", "settings"), rows)


def _check_commas(sources: tuple[str, ...], flags: dict[str, Any]) -> None:
    """The shell splits `--outputs a, b` at the space, which makes `b` a second model."""
    lists = [text for value in flags.values() if isinstance(value, tuple) for text in value]
    strays = [each for each in sources if re.fullmatch(r",.*|.*,|(?!-$)[-\d,?]+", each) and not os.path.exists(each)]
    if broken := [text for text in lists if text.endswith(",")] + strays:
        raise InputError(
            f"a list is split by a space at {broken[0]!r}, so its other part would be read as a model. "
            "Write it without spaces, as in --outputs a,b."
        )

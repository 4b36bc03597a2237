"""`optihost tune`."""

import contextlib
import os
import sys
from typing import Any

import click

from optihost.cli import may_go_unheard, stop_heeding_signals
from optihost.cli.flags import THREADS, given, pipeline_flags
from optihost.errors import InputError


@click.command("tune")
@click.argument("source", metavar="IN")
@click.option("-o", "--output", "destination", required=True, metavar="OUT", help="Its suffix picks the format.")
@click.option("--budget", type=click.FloatRange(0), metavar="SECONDS", help="How long to search. Default: 120.")
@THREADS
@click.option(
    "--max-memory", type=click.FloatRange(0, min_open=True), metavar="MB",
    help="The most memory that the result may take. Default: 1.5 times the original's.",
)  # fmt: skip
@click.option("--save-settings", metavar="FILE", help="Write the choices, for optihost optimize --config.")
@pipeline_flags
@click.option("--report", metavar="FILE", help="Write what was tried and done, as JSON or as an .html page.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(
    source: str, destination: str, save_settings: str | None, report: str | None, quiet: bool, **flags: Any
) -> None:
    """Optimize the model IN for serving, try alternatives on this machine, and write the fastest that verifies to OUT."""
    from optihost.api import Result
    from optihost.cli import display
    from optihost.cli.job import Job, is_within
    from optihost.io import locations
    from optihost.measuring import tuning
    from optihost.pipeline.options import Options

    source, destination = os.path.expanduser(source), os.path.expanduser(destination)
    report, save_settings = (path and os.path.expanduser(path) for path in (report, save_settings))
    job = Job(source, destination, report, given(flags), runs_model=True)
    job.check()
    tuning.check_destination(destination)
    if save_settings:
        if any(is_within(save_settings, other) for other in (source, destination, report) if other):
            raise InputError(f"the settings {save_settings} would be written over or into IN, OUT or the report")
        locations.check_destination(save_settings, may_be_folder=False)

    def make(model: str, **options: Any) -> Result:
        with display.countdown(options.get("budget", Options.budget)) as announce:
            result = tuning.run(model, options, announce)
        if save_settings and result.tuning:
            locations.publish(result.tuning.save_settings, save_settings)
        return result

    is_streamed = any(map(locations.is_stdout, (destination, report, save_settings)))
    with locations.reserve_stdout() if is_streamed else contextlib.nullcontext():
        record = job.run((), stop_heeding_signals, make)
        if not quiet:
            with may_go_unheard(sys.stdout):
                display.tuning(record)
                display.line(f"wrote {destination}")

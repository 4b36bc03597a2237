"""`optihost tune`."""

import os
from typing import Any

import click

from optihost.cli import helping
from optihost.cli.flags import DECLARED, given, option_flags


@click.command("tune", cls=helping.Command)
@click.argument("source", metavar="IN")
@click.option("-o", "--output", "destination", required=True, metavar="OUT", help="Its suffix picks the format.")
@click.option("--save-settings", metavar="FILE", help="Write the choices, for optihost optimize --config.")
@option_flags(DECLARED)
@click.option("--report", metavar="FILE", help="Write what was tried and done, as JSON or as an .html page.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(
    source: str, destination: str, save_settings: str | None, report: str | None, quiet: bool, **flags: Any
) -> None:
    """Optimize the model IN for serving, try alternatives on this machine, and write the fastest that verifies to OUT."""
    from optihost.api import Result
    from optihost.cli import display
    from optihost.cli.job import Job, check_side_file
    from optihost.io import locations
    from optihost.measuring import tuning
    from optihost.pipeline.options import Options

    source, destination = os.path.expanduser(source), os.path.expanduser(destination)
    report, save_settings = (path and os.path.expanduser(path) for path in (report, save_settings))
    job = Job(source, destination, report, given(flags), runs_model=True)
    job.check()
    tuning.check_output(job.output)
    if locations.is_stdout(save_settings) and save_settings in (destination, report):
        raise click.UsageError("only one file can go to standard output")
    check_side_file("the settings", save_settings, {"IN": source, "OUT": destination, "the report": report})

    def make(model: str, options: dict[str, Any], output: Any) -> Result:
        with display.progress(options.get("budget", Options.budget)):
            result = tuning.run(model, options, output)
        if save_settings and result.tuning:
            locations.publish(result.tuning.save_settings, save_settings)
        return result

    job.perform(make, None if quiet else display.tuning, save_settings)

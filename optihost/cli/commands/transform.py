"""`optihost transform`."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from optihost.cli import may_go_unheard, stop_heeding_signals

if TYPE_CHECKING:
    from optihost.io.formats.provenance import Provenance
    from optihost.pipeline.reporting.report import Report
    from optihost.transform.job import Job

F = TypeVar("F", bound=Callable[..., Any])


def old_flag(name: str, **settings: Any) -> Callable[[F], F]:
    """A flag in the old tools' spelling, with underscores, that also answers to dashes."""
    return click.option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), name, **settings)


def old_switch(name: str, default: bool, text: str) -> Callable[[F], F]:
    """A boolean that may stand alone or take a value."""
    return old_flag(name, type=bool, is_flag=False, flag_value=True, default=default, metavar="[BOOL]", help=text)


def finish(job: "Job", destination: str, as_text: bool, quiet: bool) -> None:
    publish(lambda path: job.save(path, as_text), job.report, job.graph._provenance, destination, quiet)


def publish(
    save: Callable[[Any], None], report: Callable[[], "Report"], sources: "Provenance", destination: str, quiet: bool
) -> None:
    from optihost.cli import display
    from optihost.io import locations
    from optihost.io.formats import provenance, replacing

    with locations.reserve_stdout() if locations.is_stdout(destination) else contextlib.nullcontext():
        with replacing.before_swap(stop_heeding_signals), provenance.applied(sources):
            locations.publish(save, destination)
        if not quiet:
            with may_go_unheard(sys.stdout):
                display.summary(report())
                display.line(f"wrote {destination}")


@click.command("transform")
@old_flag("in_graph", required=True, metavar="FILE", help="A binary or text GraphDef.")
@old_flag("out_graph", required=True, metavar="FILE", help="Where to write the result.")
@old_flag("inputs", default="", metavar="A,B", help="Tensors that will be fed.")
@old_flag("outputs", default="", metavar="A,B", help="Tensors that will be fetched. Default: every terminal node.")
@old_flag("transforms", required=True, metavar="LIST", help="Such as 'remove_nodes(op=Identity) fold_constants'.")
@old_switch("output_as_text", False, "Write text. The suffix does not pick the format.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(
    in_graph: str, out_graph: str, inputs: str, outputs: str, transforms: str, output_as_text: bool, quiet: bool
) -> None:
    """Run a command line of TensorFlow's Graph Transform Tool."""
    from optihost.transform.sequence import transform

    if not transforms.strip():
        raise click.UsageError("--transforms must name at least one transform")
    finish(transform(in_graph, inputs, outputs, transforms), out_graph, output_as_text, quiet)

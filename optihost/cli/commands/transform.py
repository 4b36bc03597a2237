"""`optihost transform`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from optihost.cli import helping

F = TypeVar("F", bound=Callable[..., Any])


def old_flag(name: str, **settings: Any) -> Callable[[F], F]:
    """A flag in the old tools' spelling, with underscores, that also answers to dashes."""
    return click.option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), name, **settings)


def old_switch(name: str, default: bool, text: str) -> Callable[[F], F]:
    """A boolean that may stand alone or take a value."""
    return old_flag(name, type=bool, is_flag=False, flag_value=True, default=default, metavar="[BOOL]", help=text)


def perform(make: Callable[[], Any], destination: str, as_text: bool, quiet: bool) -> None:
    """Write the `Result` that `make` gives as a GraphDef, whatever the destination's suffix says."""
    from optihost.cli import display
    from optihost.cli.job import Job
    from optihost.io.formats import outputs

    job = Job("", destination, None, {}, fixed_output=outputs.GRAPH_TEXT if as_text else outputs.GRAPH)
    job.perform(lambda *_: make(), None if quiet else display.summary)


@click.command("transform", cls=helping.Command)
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
    perform(lambda: transform(in_graph, inputs, outputs, transforms), out_graph, output_as_text, quiet)

"""`optihost optimize_for_inference`."""

import functools

import click

from optihost.cli import helping
from optihost.cli.commands.transform import old_flag, old_switch, perform


def _enums(ctx: click.Context, flag: click.Parameter, given: str | None) -> int | list[int] | None:
    if given is None:
        return None
    try:
        numbers = [int(part) for part in given.split(",")]
    except ValueError:
        raise click.BadParameter(f"{given!r} is not a list of DataType numbers, such as 1 for float32") from None
    return numbers if len(numbers) > 1 else numbers[0]


@click.command("optimize_for_inference", cls=helping.Command)
@old_flag("input", required=True, metavar="FILE", help="A binary or text GraphDef.")
@old_flag("output", required=True, metavar="FILE", help="Where to write the result.")
@old_flag("input_names", default="", metavar="A,B", help="Nodes that will be fed.")
@old_flag("output_names", default="", metavar="A,B", help="Nodes that will be fetched. Default: every terminal node.")
@old_switch("frozen_graph", True, "If false, write text. The suffix does not pick the format.")
@old_flag(
    "placeholder_type_enum", callback=_enums, metavar="N,M",
    help="The inputs' DataType number, or one for each. Default: the types that they have.",
)  # fmt: skip
@old_switch("toco_compatible", False, "Write only ops that suit TensorFlow Lite.")
@old_flag("placeholder_to_const_names", default="", metavar="A=VALUE,B=VALUE", help="Placeholders to make constants.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(
    input: str,
    output: str,
    input_names: str,
    output_names: str,
    frozen_graph: bool,
    placeholder_type_enum: int | list[int] | None,
    toco_compatible: bool,
    placeholder_to_const_names: str,
    quiet: bool,
) -> None:
    """Run a command line of TensorFlow's optimize_for_inference."""
    from optihost.transform.inference import prepare

    pins = placeholder_to_const_names.split(",")
    make = functools.partial(prepare, input, input_names, output_names, placeholder_type_enum, toco_compatible, pins)
    perform(make, output, not frozen_graph, quiet)

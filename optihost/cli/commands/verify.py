"""`optihost verify`."""

from typing import Any

import click

from optihost.cli import helping
from optihost.cli.flags import given, option_flags

_HELP = {
    "inputs": "Tensors to feed, besides the placeholders.",
    "outputs": "Tensors to compare. Default: every signature, or every terminal node of A.",
    "preserve": "Nodes to run first, such as an initializer.",
    "input_shapes": "The shape to draw an input in.",
    "input_values": "The value that an input was pinned to in B.",
    "plugins": "A plugin that declares the models' custom ops.",
    "fast_math": "B was made with --fast-math, so NaN, infinity and huge inputs are not tried.",
    "tags": "Compare only the meta graph with these tags.",
    "signatures": "Compare only these signatures.",
    "checkpoint": "The checkpoint of a .meta file. Default: the one beside it.",
}


@click.command("verify", cls=helping.Command)
@click.argument("original", metavar="A")
@click.argument("other", metavar="B")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, whether or not the models differ.")
@option_flags(["verify_inputs", "tolerance", "op_libraries", "allow_code", "custom_objects"], **_HELP)
def command(original: str, other: str, as_json: bool, **flags: Any) -> None:
    """Run the models A and B in TensorFlow, and compare what they compute.

    Exit status 1 means that they differ, or that no output could be compared.
    """
    from optihost.cli import display
    from optihost.verification import VerificationError, verify

    try:
        with display.progress():
            verification = verify(original, other, **given(flags))
    except VerificationError as error:
        if as_json:
            print(error.verification.to_json())
        raise
    if as_json:
        print(verification.to_json())
    for line in () if as_json else verification.lines():
        display.line(line)

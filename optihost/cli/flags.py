"""The flags that stand for the fields of `Options`, for every command that runs the pipeline."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from optihost.pipeline.options import SERVING, TARGETS, WEIGHTS

F = TypeVar("F", bound=Callable[..., Any])


def _pairs(ctx: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{text!r} is not of the form {flag.metavar}")
        pairs[name.strip()] = value
    return pairs


def _shapes(ctx: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, list[int | None]]:
    shapes = {}
    for name, text in _pairs(ctx, flag, given).items():
        sizes = [size for size in re.split(r"[,x\s]+", text.strip("[]() ")) if size]
        if not all(re.fullmatch(r"[0-9]{1,18}|-1|\?|None", size) for size in sizes):
            raise click.BadParameter(f"{text!r} is not a shape. Write it like 1,224,224,3, with -1 for an open size.")
        shapes[name] = [int(size) if size.isdecimal() else None for size in sizes]
    return shapes


def _names(flag: str, text: str) -> Any:
    return click.option(flag, multiple=True, metavar="A,B", help=text)


_FLAGS = (
    _names("--inputs", "Tensors that will be fed. The graph is cut at them."),
    _names("--outputs", "Tensors that will be fetched. Default: every terminal node."),
    _names("--preserve", "Other nodes to keep as they are."),
    click.option(
        "--input-shape", "input_shapes", multiple=True, callback=_shapes, metavar="NAME=1,224,224,3",
        help="Pin or change an input's shape. -1 opens a size.",
    ),
    click.option(
        "--input-value", "input_values", multiple=True, callback=_pairs, metavar="NAME=VALUE",
        help="Turn an input into a constant, such as is_training=false.",
    ),
    click.option("--rename", multiple=True, callback=_pairs, metavar="OLD=NEW", help="Rename an input or an output."),
    _names("--passes", "Run only these optimizers, in this order."),
    _names("--enable", "Run these optimizers too."),
    _names("--disable", "Leave these optimizers out."),
    click.option(
        "--set", "settings", multiple=True, callback=_pairs, metavar="OPTIMIZER.OPTION=VALUE",
        help="Set an optimizer's option.",
    ),
    click.option("--plugin", "plugins", multiple=True, metavar="FILE_OR_MODULE", help="Load and run a plugin."),
    click.option(
        "--target", type=click.Choice((*TARGETS, SERVING)), help="What will read the result. Default: portable."
    ),
    click.option("--fast-math", is_flag=True, help="Allow rewrites that differ in rounding, or for NaN and infinity."),
    click.option("--device-type", metavar="TYPE", help="What nodes without a device will run on. Default: CPU."),
    click.option("--freeze", is_flag=True, help="Turn the variables that no signature writes into constants."),
    click.option("--weights", type=click.Choice(WEIGHTS), help="Where a frozen SavedModel keeps its large constants."),
    _names("--tags", "Keep only the meta graph with these tags."),
    click.option("--signature", "signatures", multiple=True, metavar="A,B", help="Keep only these signatures."),
    click.option("--checkpoint", metavar="PREFIX", help="The checkpoint of a .meta file or a GraphDef."),
    click.option("--follow-links", is_flag=True, help="Copy what a link in the model points to, even from outside it."),
    click.option("--allow-code", is_flag=True, help="Let a Keras file run its own code, such as a Lambda layer's."),
    click.option(
        "--custom-objects", multiple=True, metavar="FILE_OR_MODULE", help="Where a Keras file's own layers are defined."
    ),
    click.option("--verify", is_flag=True, help="Compare both models in TensorFlow before writing."),
    click.option("--no-verify", is_flag=True, help="Skip the check that an .onnx or .tflite file gets by default."),
    click.option("--verify-inputs", metavar="FILE", help="Inputs to run on: .npz, .npy, JSON or TFRecord. Default: drawn."),
    click.option("--tolerance", type=click.FloatRange(0), help="Allowed error, as a fraction of an output's largest value."),
    click.option(
        "--op-library", "op_libraries", multiple=True, metavar="LIB.so",
        help="Load the kernels of custom ops, for whatever runs the model.",
    ),
    click.option("--dump", metavar="DIR", help="Save the graph after each pass that changed it."),
    click.option("--isolate", is_flag=True, help="Run each --plugin in a worker process."),
    click.option("--keep-going", is_flag=True, help="Roll back an optimizer that fails, with a warning."),
    click.option("--serialize-each", is_flag=True, help="Write and reparse the graph between all optimizers."),
    click.option("--max-rounds", type=click.IntRange(1), help="The most times to repeat an optimizer."),
    click.option("--deadline", type=click.FloatRange(0), metavar="SECONDS", help="Stop with exit 1 after this long."),
    click.option("--config", metavar="FILE", help="Read settings from this TOML file, not from pyproject.toml."),
    click.option("--no-config", is_flag=True, help="Ignore [tool.optihost] in pyproject.toml."),
)  # fmt: skip


THREADS = click.option("--threads", type=click.IntRange(1), help="How many threads the model runs on. Default: 1.")


def pipeline_flags(command: F) -> F:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave, over the settings in a file, as keywords for `optimize`."""
    from optihost.cli import config, say

    chosen = {
        name: value
        for name, value in flags.items()
        if value is not None and value is not False and value not in ((), {})
    }
    # The shell leaves a ~ alone after an equals sign.
    for name in chosen.keys() & {"checkpoint", "verify_inputs", "dump", "config"}:
        chosen[name] = os.path.expanduser(chosen[name])
    for name in chosen.keys() & {"plugins", "op_libraries", "custom_objects"}:
        chosen[name] = tuple(map(os.path.expanduser, chosen[name]))
    if chosen.pop("no_verify", False) and chosen.setdefault("verify", False):
        raise click.UsageError("--verify and --no-verify exclude each other")
    named, ignored = chosen.pop("config", None), chosen.pop("no_config", False)
    path = Path(named) if named else None if ignored else config.find(_models())
    stored = config.load(path) if path else {}
    if stored and not named:
        say(f"using the settings in {path}")
    return config.merge(stored, chosen)


def _models() -> list[str]:
    """The arguments of the running command, which name its models."""
    context = click.get_current_context()
    values = (context.params[each.name or ""] for each in context.command.params if isinstance(each, click.Argument))
    return [name for value in values for name in (value if isinstance(value, tuple) else [value]) if name]

"""Print one line for each thing that the docs promise. At a release, run it in the checkout for VERSION/surface.txt."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import click

import optihost
from optihost.cli import cli
from optihost.cli.commands.list import describe
from optihost.pipeline import hookspecs, plugins

MODULES = (
    "optihost",
    *(f"optihost.{name}" for name in ("patterns", "kernels", "testing", "tf", "transform", "composites", "shapes")),
)


def parameters(name, thing):
    """Each parameter by name, and by position too if it can be given that way."""
    if isinstance(thing, enum.EnumType):
        return  # those are Python's own, and differ between its releases
    try:
        listed = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return
    for position, each in enumerate(listed):
        if each.name[0] != "_" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{name}({each.name})"
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                yield f"{name}({each.name} at {position})"


def python_names():
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if not str(getattr(thing, "__module__", "")).startswith("optihost") or key == "Tables":
                continue
            yield from parameters(name, thing)
            for owner in thing.__mro__ if inspect.isclass(thing) else ():
                members = {*vars(owner), *inspect.get_annotations(owner)}
                for member in members if owner.__module__.startswith("optihost") else ():
                    if member[0] != "_":
                        yield f"{name}.{member}"
                        yield from parameters(f"{name}.{member}", getattr(thing, member, None))
    for name, hook in vars(hookspecs).items():
        if name.startswith("optihost_"):
            yield f"hook {name}"
            yield from (f"hook {name}({argument})" for argument in inspect.signature(hook).parameters)


def commands():
    context = click.Context(cli)
    for name in cli.list_commands(context):
        yield f"command {name}"
        for each in cli.get_command(context, name).params:
            for flag in each.opts if isinstance(each, click.Option) else ():
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag} {choice}" for choice in getattr(each.type, "choices", ()))


def optimizers():
    for plugin in plugins.builtins():
        yield f"optimizer {plugin.name} runs in {plugin.description.phase.value} at {plugin.description.order}"
        yield from (f"option {plugin.name}.{option}" for option in describe(plugin)["options"])


def surface():
    return {*python_names(), *commands(), *optimizers(), *(f"option {key}" for key in vars(optihost.Options()))}


def words(text):
    return set(re.findall(r"[\w-]+", text))


def names_in(line):
    """The names that a line of the surface is about."""
    return words(re.sub(r"^(optihost|hook|command|optimizer|option)\b| at \d+| runs in \w+", "", line))


if __name__ == "__main__":
    shown = words(" ".join(page.read_text() for page in Path("docs").glob("*.md")))
    print(*sorted(line for line in surface() if names_in(line) <= shown), sep="\n")

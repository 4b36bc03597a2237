"""The flags that stand for the options, made from their declarations in `pipeline/options.py`."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from optihost.cli import helping
from optihost.pipeline.options import RECORDS, Measuring, Options, Type, declarations, flag_of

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


_PARSING: dict[Type, dict[str, Any]] = {
    Type.NAMES: {"multiple": True},
    Type.FILES: {"multiple": True},
    Type.CODE: {"multiple": True},
    Type.SWITCH: {"is_flag": True},
    Type.NUMBER: {"type": click.FloatRange(0)},
    Type.COUNT: {"type": click.IntRange(1)},
    Type.COUNTS: {"multiple": True},
    Type.PAIRS: {"multiple": True, "callback": _pairs},
    Type.SHAPES: {"multiple": True, "callback": _shapes},
}
DECLARED = {name: each for name, each in declarations(Options).items() if each.type is not Type.PYTHON}
"""The options that have a flag, and a key in a settings file."""
PIPELINE = [name for name in DECLARED if name not in declarations(Measuring)]
"""Those of every command that optimizes."""


def _plain(markdown: str) -> str:
    return re.sub(r"\]\(.*?\)|\[(?=[^\]]*\]\()|`", "", markdown)


_HEADINGS = {name: _plain(record.__doc__ or "") for record in RECORDS for name in declarations(record)}


def describe(name: str) -> str:
    """An option's meaning and its default, in Markdown."""
    default = getattr(Options, name, None)
    return declarations(Options)[name].meaning + (f" Default: {default}." if default else "")


class _Target(click.Choice):  # type: ignore[type-arg]
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """A plugin may add a target, so the name is checked once the plugins are loaded."""
        return value


def option_flags(names: Iterable[str], **meanings: str) -> Callable[[F], F]:
    """Give a command the flags of these options, and of those in `meanings`, which mean something else there."""
    flags = []
    for name in dict.fromkeys([*meanings, *names]):
        declared = DECLARED[name]
        parsing = (
            {"type": (_Target if name == "target" else click.Choice)(declared.choices)}
            if declared.choices
            else _PARSING.get(declared.type, {})
        )
        flag = functools.partial(click.option, cls=helping.Flag, heading=_HEADINGS[name])
        text, complete = _plain(meanings.get(name) or describe(name)), helping.COMPLETERS.get(name)
        flags.append(flag(flag_of(name), name, metavar=declared.metavar, help=text, shell_complete=complete, **parsing))
        if name == "verify":
            flags.append(flag("--no-verify", is_flag=True, help="Skip the check that a converted file gets."))
    flags += [
        click.option("--config", metavar="FILE", help="Read settings from this TOML file, not from pyproject.toml."),
        click.option("--no-config", is_flag=True, help="Ignore [tool.optihost] in pyproject.toml."),
    ]

    def decorate(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def spelled(options: dict[str, Any]) -> list[str]:
    """Keywords of `optimize` as the words of a command line."""
    words: list[Any] = []
    for name, value in options.items():
        flag, kind = flag_of(name), DECLARED[name].type
        if kind in (Type.FILES, Type.CODE):
            words += [word for each in value for word in (flag, getattr(each, "__file__", each))]
        elif kind is Type.PAIRS:
            words += [word for key, each in value.items() for word in (flag, f"{key}={each}")]
        elif kind is Type.SWITCH:
            words += [flag] if value else []
        elif value not in (None, (), []):
            words += [flag, ",".join(value) if kind is Type.NAMES else value]
    return list(map(str, words))


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave, over the settings in a file, as keywords for `optimize`."""
    from optihost.cli import config, say

    chosen = {
        name: value
        for name, value in flags.items()
        if value is not None and value is not False and value not in ((), {})
    }
    # The shell leaves a ~ alone after an equals sign.
    for name in chosen.keys() & DECLARED.keys():
        if DECLARED[name].type is Type.PATH:
            chosen[name] = os.path.expanduser(chosen[name])
        elif DECLARED[name].type in (Type.FILES, Type.CODE):
            chosen[name] = tuple(map(os.path.expanduser, chosen[name]))
    if chosen.pop("no_verify", False) and chosen.setdefault("verify", False):
        raise click.UsageError("--verify and --no-verify exclude each other")
    named, ignored = chosen.pop("config", None), chosen.pop("no_config", False)
    path = Path(os.path.expanduser(named)) if named else None if ignored else config.find(_models())
    stored = config.load(path) if path else {}
    if stored and not named:
        say(f"using the settings in {path}")
    return config.merge(stored, chosen)


def _models() -> list[str]:
    """The arguments of the running command, which name its models."""
    context = click.get_current_context()
    values = (context.params[each.name or ""] for each in context.command.params if isinstance(each, click.Argument))
    return [name for value in values for name in (value if isinstance(value, tuple) else [value]) if name]

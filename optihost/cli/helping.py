"""What the command line says about itself: help with the flags in groups, and the shell's completions."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import click

_FILE_METAVARS = ("FILE", "OUT", "DIR", "PREFIX", "LIB.so", "FILE_OR_MODULE")
Completer = Callable[[click.Context, click.Parameter, str], list[str]]


class Flag(click.Option):
    """A flag that help lists under a heading."""

    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class Command(click.Command):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for each in self.params:
            is_model = isinstance(each, click.Argument) and each.name != "name"
            if each.type is click.STRING and (is_model or each.metavar in _FILE_METAVARS):
                each.type = click.Path(readable=False)  # it checks nothing, and the shell completes it

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Options": []}
        for each in self.get_params(ctx):
            if isinstance(each, click.Option) and (record := each.get_help_record(ctx)):
                groups.setdefault(each.heading if isinstance(each, Flag) else "Options", []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def first_sentence(command: click.Command) -> str:
    words = (command.help or "").split()
    count = len(list(itertools.takewhile(lambda word: not word.endswith("."), words))) + 1
    return " ".join(words[:count])


def _last_of_list(incomplete: str, names: Iterable[str]) -> list[str]:
    done, comma, last = incomplete.rpartition(",")
    return [f"{done}{comma}{name}" for name in sorted(names) if name.startswith(last)]


def optimizers(ctx: click.Context, flag: click.Parameter, incomplete: str) -> list[str]:
    """Completing a word imports no plugin of another package or of the user."""
    from optihost.pipeline import plugins

    return _last_of_list(incomplete, (plugin.name for plugin in plugins.builtins()))


def settings(ctx: click.Context, flag: click.Parameter, incomplete: str) -> list[str]:
    import dataclasses

    from optihost.pipeline import plugins

    start = incomplete.partition(".")[0]
    kinds = {each.name: each.loaded.description.options for each in plugins.builtins() if each.name.startswith(start)}
    keys = (f"{name}.{field.name}=" for name, kind in kinds.items() if kind for field in dataclasses.fields(kind))
    return sorted(key for key in keys if key.startswith(incomplete))


COMPLETERS: dict[str, Completer] = {**dict.fromkeys(("passes", "enable", "disable"), optimizers), "settings": settings}
"""For the options whose values are not paths or fixed choices."""

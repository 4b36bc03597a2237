"""Write docs/optimizers.md from the built-in optimizers' descriptions and docstrings."""

import itertools
from pathlib import Path
from typing import Any

from docstrings import as_markdown

from optihost.cli.commands.list import describe
from optihost.pipeline import plugins, settings
from optihost.pipeline.ordering import in_order
from optihost.pipeline.plugins import Plugin

PAGE = Path(__file__).resolve().parent.parent / "docs/optimizers.md"

_INTRODUCTION = """\
# Built-in optimizers

<!-- Written by scripts/make_reference.py from the docstrings in optimizers/. Edit those, then run it. -->

These are listed in the order in which they run, by [phase](hooks.md#phase). Add one with `--enable NAME`, leave one out
with `--disable NAME`, and set an option with `--set NAME.OPTION=VALUE`. An option is shown with its default, if it has one.
Those that run by default stay within [what an optimizer may change](architecture.md#what-an-optimizer-may-change).

`optihost list NAME` prints all about one: when it fires and when it does not, its options' types, and a graph before
and after it, in the [text form](cli.md#the-text-form).
"""


def _default(value: Any) -> str:
    """`=VALUE` as `--set` takes it, or nothing for an option that is unset or empty by default."""
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value))
    if value is None or value == "":
        return ""
    return f"={str(value).lower() if isinstance(value, bool) else value}"


def _section(plugin: Plugin) -> str:
    listed = describe(plugin)
    runs = f"with `{listed['runs']}`" if listed["runs"].startswith("--") else listed["runs"]
    lines = [
        f"### {plugin.name}",
        "",
        f"{as_markdown(listed['summary'])} Runs {runs} (order {plugin.description.order}).",
    ]
    if listed["options"]:
        meanings = settings.meanings(plugin.loaded.description.options)
        lines.append("")
        for name, option in listed["options"].items():
            lines.append(f"- `{name}{_default(option['default'])}`: {as_markdown(meanings[name])}")
    return "\n".join(lines)


def page() -> str:
    parts = [_INTRODUCTION.strip()]
    for phase, found in itertools.groupby(in_order(plugins.builtins()), lambda plugin: plugin.phase):
        parts += [f"## The phase {phase.name}", *map(_section, found)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

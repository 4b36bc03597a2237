"""Write docs/optimizers.md from the built-in optimizers' descriptions and docstrings."""

import inspect
import re
import shlex
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from optihost.cli.commands.list import describe
from optihost.pipeline import plugins, settings
from optihost.pipeline.ordering import in_order
from optihost.pipeline.plugins import Plugin

PAGE = Path(__file__).resolve().parent.parent / "docs/optimizers.md"

_DOCSTRING = re.compile(
    r"[^\n]+\n(?P<prose>.*?)(?:^Flags: (?P<flags>[^\n]+)\n)?^Before:\n(?P<before>.+)^After:\n(?P<after>.+)", re.M | re.S
)
_INTRODUCTION = """\
# Built-in optimizers

<!-- Written by scripts/make_reference.py from the docstrings in optimizers/. Edit those, then run it. -->

These are listed in the order in which they run, by [phase](hooks.md#phase). Add one with `--enable NAME`, leave one out
with `--disable NAME`, and set an option with `--set NAME.OPTION=VALUE`. Those that run by default stay within
[what an optimizer may change](architecture.md#what-an-optimizer-may-change).

The examples are in the [text form](cli.md#the-text-form). Unless its flags say otherwise, each fetches the nodes that
nothing uses, and feeds those marked `# fed`.
"""


class Entry(NamedTuple):
    prose: str
    flags: list[str]
    """All that the example runs with."""
    before: str
    after: str


def entry(plugin: Plugin) -> Entry:
    parts = _DOCSTRING.fullmatch(inspect.getdoc(plugin.loaded.source) or "")
    if parts is None:
        raise ValueError(f"the docstring of {plugin.name} needs a summary line, a Before: block and an After: block")
    described = plugin.description
    flags = ["--passes", ",".join(dict.fromkeys([plugin.name, "prune"]))]
    flags += ["--target", described.targets[0]] if described.targets else []
    flags += ["--fast-math"] * described.fast_math + shlex.split(parts["flags"] or "")
    return Entry(parts["prose"].strip(), flags, *(textwrap.dedent(parts[side]).strip() for side in ("before", "after")))


def _default(value: Any) -> str:
    """A value as `--set` takes it."""
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value))
    text = str(value).lower() if value is None or isinstance(value, bool) else str(value)
    return f"`{text}`" if text else "empty"


def _prose(text: str) -> str:
    """Docstrings are plain text, in which x*y*z is a product and not emphasis."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda found: found[1] or f"\\{found[2]}", text)


def _runs(listed: dict[str, Any]) -> str:
    return f"with `{listed['runs']}`" if listed["runs"].startswith("--") else listed["runs"]


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _section(plugin: Plugin) -> str:
    listed, example = describe(plugin), entry(plugin)
    parts = [
        f"## {plugin.name}",
        _prose(listed["summary"]),
        _prose(example.prose),
        f"Runs {_runs(listed)}, in the phase `{listed['phase']}` at order {plugin.description.order}.",
    ]
    if listed["options"]:
        docs = settings.meanings(plugin.loaded.description.options)
        rows = [
            (f"`{name}`", option["type"], _default(option["default"]), _prose(docs[name]))
            for name, option in listed["options"].items()
        ]
        parts.append(_table(("Option", "Type", "Default", "Meaning"), rows))
    parts.append(f"```text\n# Before\n{example.before}\n\n# After {shlex.join(example.flags)}\n{example.after}\n```")
    return "\n\n".join(filter(None, parts))


def page() -> str:
    found = in_order(plugins.builtins())
    rows = [
        (f"[`{each['name']}`](#{each['name']})", each["phase"], _runs(each), _prose(each["summary"]))
        for each in map(describe, found)
    ]
    overview = _table(("Optimizer", "Phase", "Runs", "What it does"), rows)
    return "\n\n".join([_INTRODUCTION.strip(), overview, *map(_section, found)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

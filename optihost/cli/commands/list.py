"""`optihost list`."""

import dataclasses
import inspect
import json
import textwrap
import typing
from typing import TYPE_CHECKING, Any

import click

from optihost.cli import helping

if TYPE_CHECKING:
    from optihost.pipeline.plugins import Plugin

_WIDTH = 79


@click.command("list", cls=helping.Command)
@click.argument("name", required=False, shell_complete=helping.optimizers)
@click.option("--plugin", "sources", multiple=True, metavar="FILE_OR_MODULE", help="List this plugin too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(name: str | None, sources: tuple[str, ...], as_json: bool) -> None:
    """List the optimizers, built in and installed, with their options. With a NAME, show all about that one."""
    from optihost.cli import display, say
    from optihost.pipeline import plugins
    from optihost.pipeline.ordering import in_order
    from optihost.pipeline.plan import Catalog

    catalog = Catalog(sources)
    given = catalog.given
    if name is not None:
        plugin = catalog[name]
        entry = describe(plugin, plugin.is_builtin or plugin in given)
        if as_json:
            print(json.dumps([entry], indent=1, default=str))
        else:
            _show_one(plugin, entry)
        return
    others, problems = plugins.third_party()
    found = dict.fromkeys([*plugins.builtins(), *others, *given])
    entries = [describe(plugin, plugin.is_builtin or plugin in given) for plugin in in_order(found)]
    for problem in problems:
        say(f"warning: {problem}")
    if as_json:
        print(json.dumps(entries, indent=1, default=str))
        return
    subjects: dict[str, list[dict[str, Any]]] = {}
    for plugin, entry in zip(in_order(found), entries, strict=True):
        subjects.setdefault(_subject(plugin), []).append(entry)
    built_in = {_subject(plugin) for plugin in found if plugin.is_builtin}
    for subject in sorted(subjects, key=lambda name: (name not in built_in, name)):
        display.line(f"{subject}:")
        for entry in subjects[subject]:
            for text in _lines(entry):
                display.line(text)
        display.line("")


def _show_one(plugin: "Plugin", entry: dict[str, Any]) -> None:
    from optihost.cli import display
    from optihost.pipeline import settings

    display.line(
        f"{entry['name']} ({entry['origin']}): phase {entry['phase']}, runs {entry['runs'].replace('--', 'with --', 1)}"
    )
    display.line("")
    described = plugin.loaded.description
    documented = inspect.getdoc(plugin.loaded.source) if plugin.is_builtin else None
    for text in inspect.cleandoc(documented or entry["summary"] or "").splitlines():
        display.line(text)
    meanings = settings.meanings(described.options) if described.options else {}
    for option, details in entry["options"].items():
        display.line("")
        display.line(f"--set {entry['name']}.{option}=VALUE ({details['type']}; default: {details['default']})")
        for text in textwrap.wrap(meanings.get(option, ""), _WIDTH, initial_indent="    ", subsequent_indent="    "):
            display.line(text)


def _subject(plugin: "Plugin") -> str:
    """A built-in's folder, or where another plugin comes from."""
    return str(plugin.description.module).split(".")[-2].replace("_", " ") if plugin.is_builtin else plugin.origin


def _lines(entry: dict[str, Any]) -> list[str]:
    options = ", ".join(f"{name}={option['default']}" for name, option in entry["options"].items())
    runs = "" if entry["runs"] == "by default" else f" ({entry['runs']})"
    lines = textwrap.wrap(
        entry["name"] + runs, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
    for text in (entry["summary"], options and f"Options: {options}"):
        lines += textwrap.wrap(text or "", _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return lines


def describe(plugin: "Plugin", is_loaded: bool = True) -> dict[str, Any]:
    from optihost.pipeline import settings

    described = plugin.loaded.description
    conditions = [f"--target {' or '.join(described.targets)}"] * bool(described.targets)
    conditions += ["--fast-math"] * described.fast_math
    runs = "when named" if not (described.default and is_loaded) else " and ".join(conditions) or "by default"
    kind: Any = described.options
    hints = typing.get_type_hints(kind) if kind else {}
    return {
        "name": plugin.name,
        "phase": plugin.phase.value,
        "runs": runs + (f", on {described.device_type}" if described.device_type else ""),
        "summary": described.summary,
        "origin": plugin.origin,
        "options": {
            field.name: {
                "type": settings.describe_type(hints[field.name]),
                "default": None if field.default is dataclasses.MISSING else field.default,
            }
            for field in (dataclasses.fields(kind) if kind else ())
        },
    }

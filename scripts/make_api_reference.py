"""Write docs/api.md from the docstrings. api_outline.md gives the order: each of its `:::` lines calls a function here."""

import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import docstrings
from docstrings import as_markdown

import optihost
from optihost import kernels

OUTLINE = Path(__file__).resolve().with_name("api_outline.md")
PAGE = OUTLINE.parent.parent / "docs/api.md"

UNLISTED = {
    *("Equation", "Frame", "LoopVariable", "Quantization", "Item.quantize", "TargetProfile.mistake"),
    *(f"Edit.{name}" for name in ("forward", "mark", "move_control_results", "move_control_users", "replace_loop")),
    *(
        f"Role.{role.name}"
        for role in optihost.Role
        if role.name not in ("IDEMPOTENT", "MAY_LOSE_CHECKS", "REMOVES_CHECKS")
    ),
    *("Branches.idle_controls", "Effects.acting", "Effects.unlisted", "Graph.dissolve", "Graph.evaluate_all"),
    *("Library.equal", "Library.redirect", "Library.remove_gradients"),
    *("SEARCH_EDGES", "begin_search", "covers", "expect", "matters", "note", "search"),
}
"""What is exported for the built-in optimizers, and no user needs. A name on the page is a promise."""

MADE_BY_USERS = {"ExportCallback", "FunctionRef", "Graph", "Inliner", "Region", "ShapeAttr", "Tensor"}
"""The classes whose constructors are shown."""


def _module(name: str) -> ModuleType:
    return optihost if name == "optihost" else importlib.import_module(f"optihost.{name}")


def _spelled(default: Any) -> str:
    """A default as it would be typed. One that is not plain data is left out."""
    is_plain = default in (None, ()) or type(default) in (bool, int, float, str, bytes)
    return repr(default).replace("'", '"') if is_plain else ""


def _call(name: str, function: Any) -> str:
    """How a function is called, without its annotations."""
    parts = []
    for each in inspect.signature(function).parameters.values():
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            parts.append(stars + each.name + ("" if each.default is each.empty else f"={_spelled(each.default)}"))
    return f"{name}({', '.join(parts)})"


def _docstring(name: str, thing: Any) -> str:
    """What the module that defines this says about it."""
    if inspect.isroutine(thing) or (inspect.isclass(thing) and str(thing.__module__).startswith("optihost")):
        return docstrings.of_module(sys.modules[thing.__module__])[thing.__name__]
    homes = [module for key, module in sorted(sys.modules.items()) if key.startswith("optihost.")]
    texts = (docstrings.of_module(home).get(name) for home in homes if vars(home).get(name) is thing)
    return next(filter(None, texts), "")


def _required(name: str, thing: Any) -> str:
    if not (found := _docstring(name, thing)):
        raise ValueError(f"{name} is public, so it needs a docstring")
    return as_markdown(found)


def _cell(found: str) -> str:
    return " ".join(re.sub(r"(?m)^- ", "", found).split())


def _label(name: str, thing: Any) -> str:
    return f"`{_call(name, thing) if inspect.isroutine(thing) or name in MADE_BY_USERS else name}`"


def _member(kind: type, name: str) -> str:
    stored = inspect.getattr_static(kind, name, None)
    if isinstance(stored, classmethod | staticmethod):
        return _label(f"{kind.__name__}.{name}", getattr(kind, name))
    if inspect.isfunction(stored):
        return _label(name, stored)
    field = getattr(kind, "__dataclass_fields__", {}).get(name)
    has_default = field and field.default is not dataclasses.MISSING and field.default
    return f"`{name}={_spelled(field.default)}`" if has_default and _spelled(field.default) else f"`{name}`"


def _listing(heading: str, entries: dict[str, str]) -> str:
    """A table of the entries that have a text, and a sentence with those whose names say it all."""
    rows = [(label, _cell(found)) for label, found in entries.items() if found]
    plain = ", ".join(label for label, found in entries.items() if not found)
    parts = [docstrings.table((heading, "Meaning"), rows)] if rows else []
    return "\n\n".join([*parts, f"{'Also' if rows else 'Members'}: {plain}."] if plain else parts)


def names(module: str) -> str:
    return "  " + ", ".join(f"`{name}`" for name in _module(module).__all__)


def text(module: str, name: str | None = None) -> str:
    home = _module(module)
    return _required(name, getattr(home, name)) if name else as_markdown(inspect.getdoc(home) or "")


def function(module: str, name: str) -> str:
    return f"**{_label(name, getattr(_module(module), name))}**\n\n{text(module, name)}"


def table(module: str, *listed: str) -> str:
    return _listing("Name", {_label(name, getattr(_module(module), name)): text(module, name) for name in listed})


def classes(module: str, *listed: str) -> str:
    parts = []
    for name in listed:
        kind = getattr(_module(module), name)
        members = {key: found for key, found in docstrings.of_members(kind).items() if f"{name}.{key}" not in UNLISTED}
        made = f"{_label(name, kind)}: " if name in MADE_BY_USERS else ""
        said = " ".join([text(module, name), *members.values()]) if dataclasses.is_dataclass(kind) else ""
        entries = {
            _member(kind, key): as_markdown(found) for key, found in members.items() if found or f"`{key}`" not in said
        }
        parts += [f"### {name}", made + text(module, name), _listing("Member", entries)]
    return "\n\n".join(filter(None, parts))


def constants(*words: str) -> str:
    group = " ".join(words)
    found = docstrings.of_constants(sys.modules[kernels.Tables.__module__], group)
    return _listing(group, {f"`{name}`": as_markdown(found[name]) for name in found if name in kernels.__all__})


def page() -> str:
    directives = {each.__name__: each for each in (names, text, function, table, classes, constants)}
    outline = OUTLINE.read_text(encoding="utf-8")
    return re.sub(r"(?m)^::: (\w+) (.*)", lambda line: directives[line[1]](*line[2].split()), outline)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

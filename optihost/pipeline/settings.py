"""Fills an optimizer's options dataclass from text or from Python values."""

import dataclasses
import itertools
import types
import typing
from collections.abc import Mapping
from typing import Any

from optihost.errors import InputError, suggest

_BOOLEANS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


def by_optimizer(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group {"name.option": value} and {"name": {"option": value}} by name."""
    grouped: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        name, _, option = key.rpartition(".")
        if isinstance(value, Mapping):
            grouped.setdefault(key, {}).update(value)
        elif name:
            grouped.setdefault(name, {})[option] = value
        else:
            raise InputError(f"the setting {key!r} names no option. Write it as OPTIMIZER.OPTION=VALUE.")
    return grouped


def build(optimizer: str, kind: type | None, given: Mapping[str, Any]) -> Any:
    """An instance of the options class `kind`, or None if there is none."""
    if kind is None:
        if given:
            raise InputError(f"optimizer {optimizer!r} has no options, so {next(iter(given))!r} cannot be set")
        return None
    if not dataclasses.is_dataclass(kind):
        raise InputError(f"the options of optimizer {optimizer!r} must be a dataclass")
    names = [field.name for field in dataclasses.fields(kind)]
    hints = typing.get_type_hints(kind) if given else {}
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in names:
            hint = suggest(name, names) or f" It has: {', '.join(names)}."
            raise InputError(f"optimizer {optimizer!r} has no option {key!r}.{hint}")
        try:
            values[name] = _convert(value, hints[name])
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{optimizer}.{name} must be {describe_type(hints[name])}, not {value!r}") from None
    try:
        return kind(**values)
    except (ValueError, TypeError) as error:
        raise InputError(f"the options of optimizer {optimizer!r} are not valid: {error}") from None


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if type(None) in arguments and value in (None, "none", "None"):
            return None
        return _convert(value, next(argument for argument in arguments if argument is not type(None)))
    if origin is typing.Literal:
        return {str(choice): choice for choice in arguments}[str(value)]
    if origin is not None:
        items = [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value
        return (list if origin is list else tuple)(_convert(item, arguments[0]) for item in items)
    if hint is bool:
        return _BOOLEANS[str(value).lower()]
    if hint is int:
        return int(str(value))
    if hint is str and not isinstance(value, str):
        raise TypeError
    return value if hint is Any or isinstance(value, hint) else hint(value)


def describe_type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return " or ".join(map(str, arguments))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe_type, arguments))
    if origin is not None:
        return f"a comma-separated list, each {describe_type(arguments[0])}"
    names = {bool: "true or false", int: "an integer", float: "a number", str: "text", type(None): "none"}
    return names.get(hint) or f"a {getattr(hint, '__name__', hint)}"


def meanings(options: type) -> dict[str, str]:
    """The string that follows each field of a dataclass. Python keeps those only in the source, which may be gone."""
    import ast
    import inspect
    import textwrap

    found = {}
    for kind in filter(dataclasses.is_dataclass, reversed(options.__mro__)):
        try:
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
        except (OSError, TypeError):
            continue
        for statements in itertools.pairwise(getattr(definition, "body", ())):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found

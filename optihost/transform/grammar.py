"""Reads a list of transforms: `name name(argument=value, argument="quoted, value")`."""

import re
from dataclasses import dataclass, field
from typing import NoReturn

from optihost.errors import InputError, printable

# A backslash before a line break survives a shell's single quotes, where it was meant to continue the line.
_SPACE = re.compile(r"(?:\s|\\\r?\n)*")
_NAME = re.compile(r"[A-Za-z0-9_]+")
_BARE = re.compile(r"""[^\s,()="'\\]+""")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_SHOWN = 60  # characters on each side of a fault


@dataclass(frozen=True)
class Transform:
    name: str
    text: str
    """The whole list that it is part of."""
    start: int
    arguments: dict[str, list[str]] = field(default_factory=dict)

    def error(self, problem: str) -> InputError:
        return _error(self.text, self.start, problem)


def parse(text: str) -> list[Transform]:
    """Raises InputError, with the place pointed at, for anything that is not a list of transforms."""
    reader, transforms = _Reader(text), []
    while reader.skip_space() < len(text):
        start = reader.at
        transforms.append(transform := Transform(reader.take(_NAME, "a transform's name"), text, start))
        if reader.accept("("):
            _read_arguments(reader, transform)
    return transforms


def _read_arguments(reader: "_Reader", transform: Transform) -> None:
    opening = reader.at - 1
    while not reader.accept(")"):
        if reader.at == len(reader.text):
            raise _error(reader.text, opening, "this '(' is never closed")
        name = reader.take(_NAME, "an argument's name or ')'")
        if not reader.accept("="):
            hint = ". Put a value that has commas in double quotes" if name.isdecimal() else ""
            reader.fail(f"'=' after {name[:_SHOWN]!r}", hint)
        transform.arguments.setdefault(name, []).append(reader.value())
        reader.accept(",")


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def skip_space(self) -> int:
        if space := _SPACE.match(self.text, self.at):
            self.at = space.end()
        return self.at

    def accept(self, mark: str) -> bool:
        found = self.text.startswith(mark, self.skip_space())
        self.at += found
        return found

    def take(self, pattern: re.Pattern[str], expected: str) -> str:
        match = pattern.match(self.text, self.skip_space()) or self.fail(expected)
        self.at = match.end()
        return match[0]

    def value(self) -> str:
        if not self.text.startswith('"', self.skip_space()):
            return self.take(_BARE, "a value")
        if not (match := _QUOTED.match(self.text, self.at)):
            raise _error(self.text, self.at, "this quote is never closed")
        self.at = match.end()
        return match[1]

    def fail(self, expected: str, hint: str = "") -> NoReturn:
        found = repr(self.text[self.at]) if self.at < len(self.text) else "the end"
        raise _error(self.text, self.at, f"expected {expected}, but found {found}{hint}")


def _error(text: str, at: int, problem: str) -> InputError:
    start = text.rfind("\n", 0, at) + 1
    before = printable(text[max(start, at - _SHOWN) : at].replace("\t", " "))
    after = printable(text[at : at + _SHOWN].partition("\n")[0].rstrip().replace("\t", " "))
    line = text.count("\n", 0, at) + 1
    return InputError(
        f"transforms, line {line}, column {at - start + 1}: {problem}\n  {before}{after}\n  {' ' * len(before)}^"
    )

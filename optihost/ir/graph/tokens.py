"""Reads the pieces of one line of the text form: names, inputs and attribute values."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from optihost.errors import InputError
from optihost.io.formats import protos
from optihost.io.formats.attrs import FunctionRef, ShapeAttr
from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType
from optihost.io.formats.tensors import Array, Tensor

T = TypeVar("T")

_REAL = r"(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<string>"(?:[^"\\]|\\.)*")|(?P<number>[-+]?{_REAL}(?:(?:[-+]{_REAL})?j)?(?![\w./-]))"""
    r"""|(?P<word>[A-Za-z_][\w.\-/]*)|(?P<end>#.*|$)|(?P<mark>\.\.\.|\S))""",
    re.ASCII,
)
_MAX_NESTING = 32


def _as_bytes(strings: Array) -> Array:
    """A byte that is no part of UTF-8 is written as a lone surrogate."""
    items = [each.encode(errors="surrogateescape") if isinstance(each, str) else each for each in strings.flat]
    return np.array(items, object).reshape(strings.shape)


class Reference(NamedTuple):
    """An input: a node and a port. A port in quotes is the label of an unknown op's output in a function."""

    node: str
    port: int | str


class Line:
    def __init__(self, tokens: Iterable[tuple[str, str]] = (), number: int = 0) -> None:
        self.number, self._tokens = number, list(tokens)
        self._at = self._depth = 0

    @classmethod
    def all_in(cls, text: str) -> Iterator["Line"]:
        """A semicolon ends a line too."""
        for number, source in enumerate(text.split("\n"), 1):
            tokens = ((str(match.lastgroup), match[str(match.lastgroup)]) for match in _TOKEN.finditer(source))
            for is_between, some in itertools.groupby(tokens, lambda token: token[0] == "end" or token[1] == ";"):
                if not is_between:
                    yield cls(some, number)

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"line {self.number}: {problem}")

    def peek(self, ahead: int = 0) -> tuple[str, str]:
        return (
            self._tokens[self._at + ahead] if self._at + ahead < len(self._tokens) else ("end", "the end of the line")
        )

    def take(self, text: str) -> bool:
        found = self.peek()[1] == text
        self._at += found
        return found

    def need(self, text: str) -> None:
        if not self.take(text):
            self.fail(f"expected {text!r}, found {self.peek()[1]!r}")

    def finish(self) -> None:
        if self.peek()[0] != "end":
            self.fail(f"did not expect {self.peek()[1]!r}")

    def _next(self, *kinds: str, what: str) -> Any:
        kind, text = self.peek()
        if kind not in kinds:
            self.fail(f"expected {what}, found {text!r}")
        self._at += 1
        try:
            if kind == "number":
                return int(text) if text.lstrip("+-").isdecimal() else complex(text) if "j" in text else float(text)
            return json.loads(text) if kind == "string" else text
        except ValueError:
            self.fail(f"cannot read {text[:40]}")

    def name(self) -> str:
        return str(self._next("word", "string", what="a name"))

    def integer(self) -> int:
        value = self._next("number", what="a whole number")
        return value if isinstance(value, int) else self.fail(f"{value} is not a whole number")

    def dtype(self) -> DType:
        name = self._next("word", what="a type")
        return DType[name] if name in DType.__members__ else self.fail(f"{name!r} is not a type")

    def items(self, read: Callable[[], T], close: str) -> list[T]:
        """Things separated by commas, up to a closing mark."""
        self._depth += 1
        if self._depth > _MAX_NESTING:
            self.fail("it is nested too deeply")
        found = []
        while not self.take(close):
            found.append(read())
            if self.peek()[1] != close:
                self.need(",")
        self._depth -= 1
        return found

    def reference(self) -> Reference:
        node = self.name()
        if not self.take(":"):
            return Reference(node, 0)
        return Reference(node, self.name() if self.peek()[0] == "string" else self.integer())

    def operand(self) -> Any:
        """A Reference, or a literal that stands for a constant."""
        kind, text = self.peek()
        is_name = kind == "string" or (kind == "word" and text not in ("true", "false") and self.peek(1)[1] != "[")
        return self.reference() if is_name else self.value()

    def keyword(self) -> tuple[str, Any]:
        name = self.name()
        self.need("=")
        return name, self.value()

    def value(self) -> Any:
        if self.take("["):
            return self.items(self.value, "]")
        if self.take("<"):
            if self.take("*"):
                self.need(">")
                return ShapeAttr(None)
            return ShapeAttr(tuple(self.items(lambda: None if self.take("?") else self.integer(), ">")))
        if self.take("&"):
            return FunctionRef(self.name(), dict(self.items(self.keyword, ")")) if self.take("(") else {})
        if self.take("$"):
            return protos.AttrValue(placeholder=self.name())
        if self.peek()[1] in ("true", "false"):
            return self._next("word", what="a value") == "true"
        if self.peek()[0] == "word":
            dtype = self.dtype()
            return self._tensor(dtype) if self.take("[") else dtype
        return self._next("number", "string", what="a value")

    def _tensor(self, dtype: DType) -> Tensor:
        shape = self.items(self.integer, "]")
        self.need("{")
        if self.take("..."):
            self.fail("this constant's elements were left out of the text, so it cannot be read back")
        elements = self.items(self.value, "}")
        if len(elements) not in (1, math.prod(shape)):
            self.fail(f"{len(elements)} elements do not fill the shape {shape}")
        flat = self.constant(elements, dtype).numpy()
        try:
            return Tensor(np.broadcast_to(flat.reshape(()), shape) if len(flat) == 1 else flat.reshape(shape), dtype)
        except ValueError:
            self.fail(f"{shape} is not a shape")

    def constant(self, literal: Any, dtype: DType | None) -> Tensor:
        if isinstance(literal, Tensor):
            return literal
        try:
            if dtype is DType.string:
                return Tensor(_as_bytes(np.array(literal, object)))
            if dtype in INTEGERS or dtype in FLOATS:
                with np.errstate(over="ignore"):
                    return Tensor(np.array(literal, dtype.numpy))
            return Tensor(literal, dtype)
        except (ValueError, TypeError, OverflowError):
            self.fail(f"cannot make a {dtype or ''} constant of {str(literal)[:40]}")

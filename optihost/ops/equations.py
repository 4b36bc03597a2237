"""Reads the equation of an Einsum as TensorFlow does, and any matrix product as an Einsum."""

import functools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

# Any ASCII character that is not punctuation of the equation is a label, even a space.
_LABELS = r"[^.,>\x80-\U0010ffff]*"
_TERM = rf"({_LABELS}(?:\.\.\.{_LABELS})?)"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})?->{_TERM}")


class Equation(tuple[str, ...]):
    """The labels of each operand and then of the result, with "." for an ellipsis. Empty where they cannot be told."""

    __slots__ = ()

    @staticmethod
    def of(attrs: Mapping[str, Any]) -> "Equation":
        """The equation of an Einsum or a matrix product that has these attributes."""
        if "adj_x" in attrs:
            return Equation((".km" if attrs["adj_x"] else ".mk", ".nk" if attrs.get("adj_y") else ".kn", ".mn"))
        if "transpose_a" in attrs:
            return Equation(("km" if attrs["transpose_a"] else "mk", "nk" if attrs.get("transpose_b") else "kn", "mn"))
        return _parse(str(attrs.get("equation")))

    def __str__(self) -> str:
        return f"{','.join(self[:-1])}->{self[-1]}".replace(".", "...")

    @property
    def is_product(self) -> bool:
        """Whether it has two operands, and no diagonal: a label that stands twice in one term."""
        return len(self) == 3 and all(len(set(term)) == len(term) for term in self)

    def expanded(self, ranks: Sequence[int | None]) -> "Equation":
        """With a label for each axis of an ellipsis, given the operands' ranks. Axes that broadcast share one."""
        if len(ranks) != len(self) - 1:
            return Equation()
        counts = []
        for term, rank in zip(self, ranks, strict=False):
            if "." in term and (rank is None or rank < len(term) - 1):
                return Equation()
            counts.append((rank or 0) - len(term) + 1 if "." in term else 0)
        spare = "".join(letter for letter in string.ascii_letters if letter not in "".join(self))
        terms = zip(self, [*counts, max(counts)], strict=True)
        return Equation(term.replace(".", spare[:count][::-1]) for term, count in terms if max(counts) <= len(spare))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Equation:
    found = _EQUATION.fullmatch(text)
    return Equation(term.replace("...", ".") for term in found.groups() if term is not None) if found else Equation()

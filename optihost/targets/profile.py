"""`TargetProfile`: what one target's reader takes and wants."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from optihost.targets.preferences import Preference

_OPTIONAL_ATTRS: dict[str, Callable[[Any], bool]] = {
    "dilations": lambda rates: any(rate != 1 for rate in rates),
    "explicit_paddings": bool,
}
"""The attributes that some readers ignore or reject, each with a test of whether a value makes a difference."""


@dataclass(frozen=True, kw_only=True)
class TargetProfile:
    """What the reader of the result takes and wants. An optimizer finds it in `item.profile`."""

    name: str
    """The target, as `--target` names it."""
    reader: str
    """What reads the result, for messages."""
    _preferences: frozenset[Preference] = frozenset()
    _reads: Callable[[str], bool] = lambda op: True
    _avoided_ops: frozenset[str] = frozenset()
    """Ops that the reader has, but runs slowly or takes apart again."""
    _welcome_ops: frozenset[str] = frozenset()
    """Ops that the reader lacks alone, but takes as a part of a form that it wants."""
    _avoided_attrs: frozenset[str] = frozenset()
    _given: frozenset[str] = frozenset()
    """The ops that the model came with, and as "op.attribute" the optional attributes that it used."""

    def wants(self, preference: Preference) -> bool:
        """Whether the reader wants this way of writing a computation."""
        return preference in self._preferences

    def reads(self, op: str) -> bool:
        """Whether the reader has this op, as far as is known."""
        return self._reads(op)

    def allows(self, op: str, attrs: Mapping[str, Any] | None = None) -> bool:
        """Whether the result may gain a node with this op and these attributes.

        What the model came with is always allowed: a reader that lacks it could not read the original either.
        """
        if op not in self._given and (op in self._avoided_ops or not self._reads(op)):
            return False
        used = self._avoided_attrs.intersection(_optional_attrs(attrs or {}))
        return all(f"{op}.{name}" in self._given for name in used)

    def _allowing(self, nodes: Iterable[tuple[str, Mapping[str, Any]]]) -> "TargetProfile":
        """This profile for a model that has nodes with these ops and attributes."""
        given = {*self._given, *self._welcome_ops}
        for op, attrs in nodes:
            given |= {op, *(f"{op}.{name}" for name in _optional_attrs(attrs))}
        return dataclasses.replace(self, _given=frozenset(given))


def _optional_attrs(attrs: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, matters in _OPTIONAL_ATTRS.items()
        if isinstance(attrs.get(name), list | tuple) and matters(attrs[name])
    ]

"""`TargetProfile`: what one target's reader takes and wants."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from optihost.io.formats.dtypes import DType
from optihost.ops.info import op_info
from optihost.ops.targets import faults, readers
from optihost.ops.targets.preferences import Preference

_OPTIONAL_ATTRS: dict[str, Callable[[Any], bool]] = {
    "dilations": lambda rates: any(rate != 1 for rate in rates),
    "explicit_paddings": bool,
}
"""The attributes that some readers ignore or reject, each with a test of whether a value makes a difference."""
_OLDER_OPS = {"AddV2": "Add"}
"""For an op, an older one with the same signature and the same kernel."""


@dataclass(frozen=True, kw_only=True)
class TargetProfile:
    """What the reader of the result takes and wants. Ask `item.profile`, rather than testing the target's name."""

    name: str
    """The target, as `--target` names it."""
    reader: str
    """What reads the result, for messages."""
    preferences: Collection[Preference] = ()
    """Each `Preference` of the reader."""
    ops: Collection[str] | None = None
    """The ops that the reader has. By default it has all, unless it is the reader of a built-in target."""
    avoided_ops: Collection[str] = ()
    """Ops that the reader has, but runs slowly or takes apart again."""
    _readers: tuple[str, ...] = ()
    """The readers of reader_ops.json that must all have an op."""
    _serves_any_reader: bool = False
    """Whatever could read the model must still do so, an old TensorFlow and OpenCV included."""
    _avoided_attrs: frozenset[str] = frozenset()
    _given_ops: frozenset[str] = frozenset()
    """The ops that the model came with, and those that the reader takes only as part of a form that it wants."""
    _given_attrs: frozenset[tuple[str, str]] = frozenset()
    _producer: int = 0

    def wants(self, preference: Preference) -> bool:
        """Whether the reader wants this way of writing a computation."""
        return preference in self.preferences

    def reads(self, op: str, dtype: DType | None = None) -> bool:
        """Whether the reader has this op, and has it for this type of float, as far as is known."""
        if self.ops is not None:
            return op in self.ops
        lacked = [readers.ops_of(reader).get(op) for reader in self._readers]
        return all(each is not None and (dtype is None or dtype.name not in each.split()) for each in lacked)

    def mistake(self, node: faults.Node) -> str | None:
        """If the reader takes such a node and then gives wrong values, when it does: "for negative integers"."""
        return faults.reason(self.name, node)

    def allows(self, op: str, attrs: Mapping[str, Any] | None = None) -> bool:
        """Whether the result may gain a node with this op and these attributes.

        What the model came with is always allowed: a reader that lacks it could not read the original either.
        """
        is_new = op not in self._given_ops and op not in readers.STRUCTURE
        if is_new and (op in self.avoided_ops or not self.reads(op) or not self._is_old_enough(op)):
            return False
        if not (attrs and self._avoided_attrs):
            return True
        return all((op, name) in self._given_attrs for name in self._avoided_attrs.intersection(_optional_attrs(attrs)))

    def _is_old_enough(self, op: str) -> bool:
        since = op_info(op).since if self._serves_any_reader else 0
        return since <= self._producer or since <= self._oldest_reader

    @functools.cached_property
    def _oldest_reader(self) -> int:
        """TensorFlow's freezer drops a graph's version, so the newest op that the model has stands in for it."""
        known = (op_info(op) for op in self._given_ops)
        return max((each.since for each in known if each.cpu_kernels), default=0)

    def _spelling(self, op: str) -> str:
        """The op, or an older one that does the same if only that is allowed."""
        return _OLDER_OPS[op] if op in _OLDER_OPS and not self.allows(op) else op

    def _for_model(self, ops: Iterable[str], producer: int) -> "TargetProfile":
        """This profile for a model with these ops and this GraphDef version."""
        if self._serves_any_reader and readers.opencv_may_read(set(ops)):
            preferences = {*self.preferences, Preference.FULL_CONSTANTS}
            return dataclasses.replace(
                self, _producer=producer, _readers=(*self._readers, "opencv"), preferences=preferences
            )
        return dataclasses.replace(self, _producer=producer)

    def _allowing(self, nodes: Iterable[tuple[str, Mapping[str, Any]]]) -> "TargetProfile":
        """This profile for a model that has nodes with these ops and attributes."""
        ops, attrs = set(self._given_ops), set(self._given_attrs)
        for op, given in nodes:
            ops.add(op)
            attrs.update((op, name) for name in _optional_attrs(given))
        return dataclasses.replace(self, _given_ops=frozenset(ops), _given_attrs=frozenset(attrs))


def _optional_attrs(attrs: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, matters in _OPTIONAL_ATTRS.items()
        if isinstance(attrs.get(name), list | tuple) and matters(attrs[name])
    ]

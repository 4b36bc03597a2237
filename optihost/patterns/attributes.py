"""How a pattern asks for an attribute: as a value, with a predicate, or to capture it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.ir.graph.handles import Node
from optihost.patterns.matching import Captures, Search


@dataclass(frozen=True)
class Attr:
    name: str


def match_attrs(
    attrs: Mapping[str, Any], read: Callable[[str], Any], node: Node, found: Captures, search: Search, depth: int
) -> Captures | None:
    for name, wanted in attrs.items():
        actual = read(name)
        if isinstance(wanted, Attr):
            if (bound := search.bind(found, wanted.name, actual, depth)) is None:
                return None
            found = bound
        elif not is_wanted(actual, wanted):
            if search.misses is not None:
                search.miss(depth, node, f"has {name}={actual!r}, not {describe(wanted)}")
            return None
    return found


def as_wanted(given: Any) -> Any:
    """`np.float32` can be called, and would pass for a predicate that every type satisfies."""
    return DType.of(given) if isinstance(given, type) and issubclass(given, np.generic) else given


def is_wanted(actual: Any, wanted: Any) -> bool:
    return bool(
        wanted(actual) if callable(wanted) else (tuple(wanted) if isinstance(wanted, list) else wanted) == actual
    )


def describe(wanted: Any) -> str:
    return getattr(wanted, "__name__", repr(wanted))

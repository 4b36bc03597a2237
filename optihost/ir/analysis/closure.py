"""The transitive closure of a set of nodes, values or functions."""

from collections.abc import Callable, Hashable, Iterable, KeysView
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def closure(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> KeysView[T]:
    """`start`, and all that `step` leads to from there, as a set that keeps the order of discovery: nearest first."""
    found = dict.fromkeys(start)
    queue = list(found)
    for item in queue:
        for other in step(item):
            if other not in found:
                found[other] = None
                queue.append(other)
    return found.keys()

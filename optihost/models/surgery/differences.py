"""How the shapes of a graph differ from those that it had before its inputs were resized."""

from typing import Any, TypeAlias

from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value

Dims: TypeAlias = tuple[int | None, ...]


class Misfit(Exception):
    """A node that cannot be shown to work with the new sizes."""

    def __init__(self, node: Node, problem: str) -> None:
        place = f" in the function {node.function.name!r}" if node.function else ""
        super().__init__(f"the {node.op} {node.name!r}{place} {problem}")


def dims_of(value: Value) -> Dims | None:
    """Its inferred shape, with None for each size that is not a number."""
    shape = value.shape
    return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)


class Differences:
    def __init__(self, graph: Graph) -> None:
        """Takes the graph as it is before the change."""
        values = [value for row in graph.order.tolist() for value in graph.node(row).outputs]
        self._old = {value: dims_of(value) for value in values}
        self._elements = {value: value.fact.elements for value in values}
        self.untracked: set[Value] = set()
        """Values that depend on a changed size, and whose shapes inference does not know."""
        self._parts: dict[tuple[int | None, int | None], tuple[int, int] | None] = {}

    def old(self, value: Value) -> Dims | None:
        return self._old.get(value)

    def size(self, value: Value, axis: int) -> int | None:
        """The old size of one axis."""
        return (self._old[value] or ())[axis]

    def elements(self, value: Value) -> tuple[Any, ...] | None:
        """What a small integer tensor used to hold."""
        return self._elements.get(value)

    def axes(self, value: Value) -> list[int]:
        """The axes whose sizes have changed."""
        pairs = zip(self.old(value) or (), dims_of(value) or (), strict=False)
        return [axis for axis, (old, new) in enumerate(pairs) if old is not None and old != new]

    def is_affected(self, value: Value) -> bool:
        return value in self.untracked or bool(self.axes(value))

    def check_known(self, value: Value, node: Node) -> None:
        """Inference gives up on a node whose operands do not fit, so knowing less than before is a fault."""
        old, new = self.old(value), dims_of(value)
        if old is not None and (new is None or len(new) != len(old) or any(new[i] is None for i in self.axes(value))):
            raise Misfit(node, "does not fit the new size")

    def note_input(self, value: Value) -> None:
        for axis in self.axes(value):
            self.note_merge(self.size(value, axis), (dims_of(value) or ())[axis], (1, 1))

    def note_merge(self, old: int | None, new: int | None, factors: tuple[int, int] | None) -> None:
        """Record that this change of size is an input's, merged with so many elements outside it and inside it.

        Sizes are all that is followed through other ops, so two changes that look alike and differ are both forgotten.
        """
        self._parts[old, new] = factors if self._parts.get((old, new), factors) == factors else None

    def factors(self, value: Value, axis: int, default: tuple[int, int] | None) -> tuple[int, int] | None:
        """What `note_merge` recorded for a changed axis."""
        return self._parts.get((self.size(value, axis), (dims_of(value) or ())[axis]), default)

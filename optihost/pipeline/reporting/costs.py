"""A model's cost before and after, worked out only when a summary or a report asks for it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from optihost.ir.graph.graph import Graph

MAX_NODES = 50_000
"""Beyond this, the two estimates would slow down a run by more than they are worth. `inspect` has no such limit."""

Shapes = Mapping[str, Sequence[int]]
LABELS = {"flops": "flops", "bytes": "bytes moved", "peak_bytes": "peak bytes"}


class Costs:
    """Holds a snapshot of the graph for each side. A snapshot shares its weights."""

    def __init__(self) -> None:
        self._sides: dict[str, tuple[Graph, Sequence[str] | None, Shapes]] = {}

    @classmethod
    def of(cls, figures: Mapping[str, Any] | None) -> "Costs":
        costs = cls()
        costs.__dict__["figures"] = figures
        return costs

    def note(self, side: str, graph: Graph, outputs: Sequence[str] | None, shapes: Shapes) -> None:
        if len(graph) <= MAX_NODES and (side == "before" or self._sides):
            present = {name: each for name, each in shapes.items() if name.removesuffix(":0") in graph}
            self._sides[side] = (graph.copy(), outputs, present)

    @functools.cached_property
    def figures(self) -> dict[str, Any] | None:
        sides, self._sides = self._sides, {}
        return (
            {side: graph.cost(outputs, shapes=shapes).to_dict() for side, (graph, outputs, shapes) in sides.items()}
            if len(sides) == 2
            else None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Costs.of, (self.figures,)


def rows(figures: Mapping[str, Any] | None) -> list[tuple[str, int, int]]:
    """The label and the two figures for each line of a before-and-after table."""
    if figures is None:
        return []
    before, after = figures["before"], figures["after"]
    mark = "" if before["is_exact"] and after["is_exact"] else " (rough)"
    return [(label + mark, before[name], after[name]) for name, label in LABELS.items()]

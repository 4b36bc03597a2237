"""How often a loop runs, where it counts up to a limit that inference knows."""

from collections.abc import Callable

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin
from optihost.ops.traits import Trait

Numbers = Callable[[Value], int | None]
"""The one integer that a value is known to be."""


def _giver(value: Value) -> Node:
    return origin(value, lambda node: node.has(Trait.IDENTITY | Trait.SWITCH)).node


def limits(condition: Value, number: Numbers) -> list[tuple[Node, int]]:
    """The counters that must each be below a known limit for a condition to hold."""
    parts = closure([_giver(condition)], lambda node: map(_giver, node.inputs) if node.op == "LogicalAnd" else ())
    found = [(_giver(node.inputs[0]), number(node.inputs[-1])) for node in parts if node.op == "Less"]
    return [(counter, limit) for counter, limit in found if limit is not None]


def count(counter: Node, first: int | None, following: Value, limit: int, number: Numbers) -> int | None:
    """The steps that a counter takes to a limit, if its next value adds a positive number to it."""
    node = _giver(following)
    step = number(node.inputs[-1]) if node.has(Trait.ADD) and _giver(node.inputs[0]) == counter else None
    return max(-((first - limit) // step), 0) if step and step > 0 and first is not None else None

"""What all composites share, and how they are found."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ops.traits import Trait
from optihost.patterns import Pattern, element

_MAX_SEARCHED = 48
"""How many nodes before an output are looked at for its anchor."""


@dataclass(frozen=True, kw_only=True)
class Composite:
    """Several nodes that together compute one well-known function. It is valid until one of them is edited."""

    output: Value
    nodes: tuple[Node, ...]
    """The nodes that compute it from its operands, each after its inputs. Constants and shape arithmetic are left out."""

    anchors: ClassVar[tuple[str, ...]] = ()
    """Every spelling has exactly one node with one of these ops, so a search starts from those."""

    last_ops: ClassVar[tuple[str | Trait, ...]] = ()
    """The ops that may give its output."""

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        """The largest composite of this kind that has this node as its anchor."""
        raise NotImplementedError

    @classmethod
    def all_around(cls, anchor: Node) -> list[Self]:
        """All that have this node as their anchor. Only a loop can be the anchor of several."""
        found = cls.around(anchor)
        return [] if found is None else [found]

    @classmethod
    def at(cls, value: Value) -> Self | None:
        """The composite of this kind whose output is this value."""
        nodes = [value.node]
        for node in nodes:
            if node.op not in cls.anchors:
                nodes += [each.node for each in node.inputs if len(nodes) < _MAX_SEARCHED and each.node not in nodes]
            elif (found := cls.around(node)) is not None and found.output == value:
                return found
        return None

    @classmethod
    def pattern(cls, **fields: Any) -> Pattern:
        """A part for a rule's pattern. A keyword gives a pattern for an operand, or what another field must be."""
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise TypeError(f"{cls.__name__} has no field {min(unknown)!r}")
        return element(cls.at, *cls.last_ops)(**fields)

    @property
    def is_private(self) -> bool:
        """Whether only its output is used elsewhere, so that replacing the output removes all of its nodes."""
        inside = set(self.nodes)
        inner = (node for node in self.nodes if node != self.output.node)
        return not any(node.is_preserved or not inside.issuperset(node.users) for node in inner)


Kind = TypeVar("Kind", bound=Composite)


def find(graph: Graph, kind: type[Kind]) -> list[Kind]:
    """All composites of one kind, at the top level and in functions, in the order of their anchors."""
    return [found for anchor in graph.nodes(*kind.anchors) for found in kind.all_around(anchor)]


def nodes_between(operands: Iterable[Value | None], output: Value) -> tuple[Node, ...]:
    """The nodes on the paths from these operands to the output that do not pass through shape arithmetic."""
    ends, depends = set(operands), dict[Node, bool]()

    def visit(value: Value) -> bool:
        node = value.node
        if value in ends:
            return True
        if node not in depends:
            is_reached = not value.dtype.is_integer and sum(map(visit, node.inputs)) > 0
            if is_reached and node.has(Trait.IDENTITY) and node.inputs[0] in ends:
                ends.add(value)  # it is only another name for the operand
                return True
            depends[node] = is_reached
        return depends[node]

    visit(output)
    return tuple(node for node, is_inside in depends.items() if is_inside)

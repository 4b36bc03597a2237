"""What all composites share, and how they are found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from optihost.graph.graph import Graph
from optihost.graph.handles import Node, Value


@dataclass(frozen=True, kw_only=True)
class Composite:
    """Several nodes that together compute one well-known function. It is valid until one of them is edited."""

    output: Value
    nodes: tuple[Node, ...]
    """The nodes that compute it from its operands, each after its inputs. Constants and shape arithmetic are left out."""

    anchors: ClassVar[tuple[str, ...]] = ()
    """Every spelling has exactly one node with one of these ops, so a search starts from those."""

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        """The largest composite of this kind that has this node as its anchor."""
        raise NotImplementedError

    @property
    def is_private(self) -> bool:
        """Whether only its output is used elsewhere, so that replacing the output removes all of its nodes."""
        inside = set(self.nodes)
        inner = (node for node in self.nodes if node != self.output.node)
        return not any(node.is_preserved or not inside.issuperset(node.users) for node in inner)


Kind = TypeVar("Kind", bound=Composite)


def find(graph: Graph, kind: type[Kind]) -> list[Kind]:
    """All composites of one kind, at the top level and in functions, in the order of their anchors."""
    return [found for anchor in graph.nodes(*kind.anchors) if (found := kind.around(anchor)) is not None]


def nodes_between(operands: Iterable[Value | None], output: Value) -> tuple[Node, ...]:
    """The nodes on the paths from these operands to the output that do not pass through shape arithmetic."""
    ends, depends = set(operands), dict[Node, bool]()

    def visit(value: Value) -> bool:
        node = value.node
        if value in ends:
            return True
        if node not in depends:
            is_data = not value.dtype.is_integer
            depends[node] = is_data and sum(map(visit, node.inputs)) > 0
        return depends[node]

    visit(output)
    return tuple(node for node, is_inside in depends.items() if is_inside)

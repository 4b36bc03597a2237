"""Reads a v1 loop: a LoopCond, and for each variable a cycle of Enter, Merge, Switch and NextIteration."""

from typing import NamedTuple, Self

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value


class LoopVariable(NamedTuple):
    enter: Node
    merge: Node
    switch: Node
    advance: Node
    """Its NextIteration."""

    @property
    def current(self) -> Value:
        """What the body sees."""
        return Value(self.switch, 1)

    @property
    def exits(self) -> list[Node]:
        return Value(self.switch, 0).users


class Frame:
    """A v1 loop in the form that `tf.while_loop` gives it. It is valid until its nodes are edited."""

    def __init__(self, condition: Node, variables: list[LoopVariable]) -> None:
        self.condition, self.variables = condition, variables
        self._nodes: list[Node] = []

    @classmethod
    def of(cls, condition: Node) -> Self | None:
        """The loop of a LoopCond. None unless each variable has its four nodes to itself, and leaves only by Exits."""
        variables = []
        for switch in condition.users:
            merge = switch.inputs[0].node
            if switch.op != "Switch" or (ends := _ends(merge)) is None:
                return None
            variables.append(LoopVariable(ends[0], merge, switch, ends[1]))
        are_apart = len({each.merge for each in variables}) == len(variables) > 0
        leave_by_exits = all(node.op == "Exit" for each in variables for node in each.exits)
        return cls(condition, variables) if are_apart and leave_by_exits else None

    @property
    def nodes(self) -> list[Node]:
        """Its nodes in order, from its Enters to its NextIterations, with those of the loops in it."""
        depth = self.condition.loop_depth

        def neighbours(node: Node) -> list[Node]:
            return [other for other in (*node.predecessors, *node.successors) if other.loop_depth >= depth]

        self._nodes = self._nodes or sorted(closure([self.condition], neighbours), key=lambda node: node.position)
        return self._nodes

    @property
    def enters(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "Enter" and node.loop_depth == self.condition.loop_depth]

    @property
    def cycles(self) -> dict[Node, tuple[Node, Node]]:
        """The Enter and the NextIteration of each Merge. A variable that only the condition reads may have no Switch."""
        return {user: ends for enter in self.enters for user in enter.users if (ends := _ends(user))}


def _ends(merge: Node) -> tuple[Node, Node] | None:
    sources = sorted((value.node for value in merge.inputs), key=lambda node: node.op)
    if merge.op != "Merge" or [node.op for node in sources] != ["Enter", "NextIteration"] or Value(merge, 1).users:
        return None
    enter, advance = sources
    return (enter, advance) if enter.users == advance.users == [merge] and not enter.attrs["is_constant"] else None

"""Builds a choice at run time, between two ways to compute a value of which the faster depends on a size."""

from collections.abc import Callable, Sequence
from typing import Any

from optihost import Builder, FunctionRef, Node, Value, closure

from ..reading.operands import shape_attr

Way = Callable[[], Value]


def choose(
    build: Builder, name: str, condition: Value | bool, arguments: Sequence[Value], then: Way, otherwise: Way
) -> Value:
    """What `then` builds if the condition holds, and else what `otherwise` does. They read only `arguments`."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    branches, declared = [], [shape_attr(value) for value in arguments]
    for suffix, way in (("then", then), ("else", otherwise)):
        result = way()
        nodes = closure([result.node], lambda node: (each.node for each in node.inputs if each not in arguments))
        function = build.graph.functions.define(f"{name}_{suffix}", list(nodes), arguments, [result], shapes=declared)
        branches.append(FunctionRef(function.name))
    attrs: dict[str, Any] = {"then_branch": branches[0], "else_branch": branches[1], "Tout": [result.dtype]}
    return build.node("StatelessIf", condition, list(arguments), output_shapes=[shape_attr(result)], **attrs).output


def is_otherwise(node: Node, name: str) -> bool:
    """Whether a node is in the second way of such a choice, which a rewrite must not give the same choice again."""
    return node.function is not None and node.function.name.startswith(f"{name}_else")

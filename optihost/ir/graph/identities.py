"""Looks through Identities, StopGradients and their kin, in both directions. A fed or otherwise opaque one is the end."""

from collections.abc import Callable

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.ops.traits import Trait


def is_identity(node: Node) -> bool:
    return node.has(Trait.IDENTITY) and node.is_pure


def origin(value: Value, passes: Callable[[Node], object] = is_identity) -> Value:
    """The value behind any Identities, or behind the first inputs of the nodes that `passes` accepts.

    It stops at an opaque node, as `readers` does.
    """
    while passes(value.node) and not value.node.is_opaque:
        value = value.node.inputs[0]
    return value


def readers(value: Value) -> list[Node]:
    """The users of a value, past any Identities. A preserved Identity counts as a reader too."""
    copies = closure([value], lambda each: (user.output for user in each.users if is_identity(user)))
    return [user for each in copies for user in each.users if user.is_preserved or not is_identity(user)]

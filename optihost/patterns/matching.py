"""What is gathered while a pattern is matched: the captures, the nodes, and the reasons for each miss."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from optihost.ir.graph.handles import Node, Value

Captures: TypeAlias = dict[str, Any]
"""By name. They are copied on each change, so that backtracking need not undo anything."""

LATE = 99
"""Added to the depth of a miss that comes after all inputs have matched, so that `explain` prefers it."""

_NODES = "<nodes>"  # a linked list among the captures: (node, whether others may use it, the rest)


class Search:
    """One attempt to match. With `shared`, every inner node may have other users."""

    __slots__ = ("misses", "shared")

    def __init__(self, *, shared: bool = False, explains: bool = False) -> None:
        self.shared = shared
        self.misses: list[tuple[int, str]] | None = [] if explains else None

    def inputs(self, node: Node) -> list[Value]:
        """What a node reads, as op patterns see it."""
        return node.inputs

    def number(self, value: Value) -> Any:
        """The number that a value is, as literals see it."""
        return value.number

    def miss(self, depth: int, node: Node | None, reason: str) -> None:
        """Note why a node does not match, and how far the match had come."""
        if self.misses is not None:
            self.misses.append((depth, reason if node is None else f"{node.name!r} {reason}"))

    def bind(self, found: Captures, name: str | None, captured: Any, depth: int) -> Captures | None:
        """The captures with one more, or None if its name already stands for something else."""
        if name is None or name == "_":
            return found
        if name not in found:
            return {**found, name: captured}
        if _is_same(found[name], captured):
            return found
        self.miss(depth, None, f"{name!r} would stand for two different things")
        return None

    def is_private(self, found: Captures, roots: Collection[Node] = ()) -> bool:
        """Whether the inner nodes of a whole match are used only inside it, but for those that may be shared."""
        inside, entry = None, None if self.shared else found.get(_NODES)
        while entry is not None:
            node, may_be_shared, entry = entry
            if may_be_shared or node.use_count < 2 or node in roots:
                continue
            inside = inside or set(matched_nodes(found))
            # Counting the edges inside spares listing the users of a node that has thousands.
            if sum(value.node == node for user in inside for value in user.inputs) < node.use_count:
                self.miss(LATE * LATE, node, "has other users, or is preserved")
                return False
        return True


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    return not isinstance(one, np.ndarray) and not isinstance(other, np.ndarray) and bool(one == other)


def with_node(found: Captures, node: Node, may_be_shared: bool) -> Captures:
    return {**found, _NODES: (node, may_be_shared, found.get(_NODES))}


def matched_nodes(found: Captures) -> list[Node]:
    """The nodes that op patterns have matched, each once, the root first."""
    nodes, entry = [], found.get(_NODES)
    while entry is not None:
        node, _, entry = entry
        nodes.append(node)
    return list(dict.fromkeys(reversed(nodes)))


class Match(Mapping[str, Any]):
    """A mapping from the names in a pattern to what they captured.

    It also has the `root`, and all `nodes` that its ops matched.
    """

    def __init__(self, root: Node, found: Captures, names: Collection[str]) -> None:
        self.root = root
        self.nodes = matched_nodes(found)
        self._captures = {name: found.get(name) for name in sorted(names) if name != "_"}

    def __getitem__(self, name: str) -> Any:
        return self._captures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._captures)

    def __len__(self) -> int:
        return len(self._captures)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Match at {self.root.name!r} {self._captures}>"

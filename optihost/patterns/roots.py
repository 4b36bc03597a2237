"""Rules with several roots: finding the further ones, and replacing all of them without a cycle."""

from collections.abc import Callable, Iterator, Sequence

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.patterns.candidates import root_parts
from optihost.patterns.matching import LATE, Captures, Search, matched_nodes
from optihost.patterns.syntax import Op, Pattern

_MAX_DISTANCE = 8
"""How far a root may be from a capture, where a sum, an element or a run of nodes leaves that open."""


def further_roots(
    patterns: Sequence[Pattern], roots: tuple[Node, ...], found: Captures, search: Search
) -> Iterator[tuple[tuple[Node, ...], Captures]]:
    """Each way to match the patterns after those that have their `roots`, downstream of something already captured."""
    if len(roots) == len(patterns):
        yield roots, found
        return
    pattern, first = patterns[len(roots)], roots[0]
    captured = [found.get(name) for name in sorted(pattern._names)]
    starts = [each.node if isinstance(each, Value) else each for each in captured if isinstance(each, Value | Node)]
    parts, seen = root_parts(pattern), set(roots)
    search.miss(LATE * len(roots), first, f"has no partner for the rule's pattern number {len(roots) + 1}")
    level = [min(starts, key=lambda node: node.use_count)] if starts else []
    for _ in range(_height(pattern) + 1):
        for node in level:
            is_beside = (node.loop_depth, node.placement) == (first.loop_depth, first.placement)
            if (
                is_beside
                and node not in seen
                and node.is_pure
                and node.use_count
                and any(p._covers(node) for p in parts)
            ):
                seen.add(node)
                for matched in pattern._match(Value(node, 0), None, found, search, LATE * len(roots)):
                    yield from further_roots(patterns, (*roots, node), matched, search)
        level = list(dict.fromkeys(user for node in level for user in node.users))


def _height(pattern: Pattern) -> int:
    below = max((_height(part) for part in pattern._parts() if isinstance(part, Pattern)), default=0)
    return below + (1 if isinstance(pattern, Op) else 0 if pattern._outline() is pattern else _MAX_DISTANCE)


def can_replace(roots: Sequence[Node], results: Sequence[Sequence[Value]], found: Captures, first_new: int) -> bool:
    """Whether each root may come to depend on all that its result reads. New nodes have rows from `first_new` on.

    It may not if that depends on a root, which could close a cycle, or is guarded and may not run when the root does.
    """
    inside = set(matched_nodes(found))
    read: set[Node] = set()
    for root, values in zip(roots, results, strict=True):
        old = _border(root.inputs, lambda node: node in inside and node not in roots, with_inner=True)
        new = _border(values, lambda node: node.row >= first_new, with_inner=False) - old
        if any(value.node.is_guarded for value in new):
            return False
        read.update(value.node for value in new)
    earliest = min(root.position for root in roots)
    return closure(read, lambda node: node.predecessors if node.position > earliest else ()).isdisjoint(roots)


def _border(values: Sequence[Value], is_inner: Callable[[Node], bool], *, with_inner: bool) -> set[Value]:
    """The values that these come from, by way of inner nodes."""
    seen = set(closure(values, lambda value: value.node.inputs if is_inner(value.node) else ()))
    return seen if with_inner else {value for value in seen if not is_inner(value.node)}

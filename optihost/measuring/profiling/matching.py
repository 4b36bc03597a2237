"""Which nodes of a second model do the work of which nodes of the first.

A rewrite keeps the name of the last node that it replaces. So a node that runs under one name in both models ends a
*stretch* in each, and any other node belongs to the stretch of one of its users.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optihost.measuring.profiling.results import Share

_WEIGHTS = ("Const", "VarHandleOp", "ReadVariableOp", "VariableV2", "NoOp")
_MOST_OPS = 6
_METRICS = ("seconds", "flops", "bytes")


@dataclass
class Match:
    """All the stretches that have the same ops as each other, in both models. Each pair is for the first and the second."""

    ops: tuple[str, str]
    places: int
    seconds: list[float]
    flops: list[float]
    bytes: list[float]


def spelled(nodes: Sequence["Share"], *, as_stored: bool = False) -> str:
    ops = [node._stored_op or node.op if as_stored else node.op for node in nodes]
    if len(ops) > _MOST_OPS:
        ops = list(dict.fromkeys(ops))
        return f"{len(nodes):,} nodes: {', '.join(ops[:_MOST_OPS])}{', …' * (len(ops) > _MOST_OPS)}"
    return " + ".join(ops)


def note_origins(fused: "Share", parts: Sequence["Share"]) -> None:
    """Say what a node was. Its time then counts for the layer that had most of the arithmetic."""
    fused.was = spelled(parts, as_stored=True)
    fused._stands_for = max(reversed(parts), key=lambda part: part.flops).name


def match(first: Sequence["Share"], second: Sequence["Share"]) -> list[Match]:
    """The costliest first. They add up to each model's totals. This also notes what the second's fused nodes were."""
    is_timed = any(node.seconds is not None for node in first)
    ran = [{node.name for node in side if node.seconds is not None or not is_timed} for side in (first, second)]
    weights = [_weights(side) for side in (first, second)]
    working = ran[0] - weights[0], ran[1] - weights[1]
    origins = _stretches(first, working[1])
    for node in second:
        parts = [each for each in origins[node.name] if each._inputs and each.name not in weights[0]]
        if len(parts) > 1 and node.op != (parts[-1]._stored_op or parts[-1].op):
            note_origins(node, parts)
    ends = working[0] & working[1]
    sides = _stretches(first, ends), _stretches(second, ends)
    found: dict[tuple[str, str], Match] = {}
    for end in {**sides[0], **sides[1]}:
        old, new = (spelled([node for node in sides[i][end] if node.name in working[i]]) for i in range(2))
        ops = (old, new) if end else ("(unmatched)", "(unmatched)")
        total = found.setdefault(ops, Match(ops, 0, [0, 0], [0, 0], [0, 0]))
        total.places += 1
        for metric in _METRICS:
            for index, side in enumerate(sides):
                getattr(total, metric)[index] += sum(getattr(node, metric) or 0 for node in side[end])
    return sorted(found.values(), key=lambda each: [-max(getattr(each, metric)) for metric in _METRICS])


def _weights(nodes: Sequence["Share"]) -> set[str]:
    """The names of the weights, and of what is computed from them alone."""
    places: set[int] = set()
    for place, node in enumerate(nodes):
        if node.op in _WEIGHTS or (node._inputs and places.issuperset(node._inputs)):
            places.add(place)
    return {nodes[place].name for place in places}


def _stretches(nodes: Sequence["Share"], ends: set[str]) -> defaultdict[str, list["Share"]]:
    """By the name of their last nodes. What leads to none of `ends` is under ""."""
    owners = [node.name if node.name in ends else "" for node in nodes]
    for place in reversed(range(len(nodes))):
        for source in nodes[place]._inputs:
            if owners[place] and nodes[source].name not in ends:
                owners[source] = owners[place]
    stretches = defaultdict(list)
    for owner, node in zip(owners, nodes, strict=True):
        stretches[owner].append(node)
    return stretches

"""How two graphs differ, node by node. Nodes are matched by their function and their name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.text import attr_text


@dataclass(frozen=True)
class Change:
    function: str
    """Empty at the top level."""
    name: str
    op: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Difference:
    added: list[Change]
    removed: list[Change]
    changed: list[Change]
    added_functions: list[str]
    removed_functions: list[str]
    ops: dict[str, tuple[int, int]]
    """The counts before and after, where they differ."""


def compare(old: Graph, new: Graph) -> Difference:
    before, after = dict(_named(old)), dict(_named(new))
    both = ((key, node, details(before[key], node)) for key, node in after.items() if key in before)
    counts = old.op_counts(), new.op_counts()
    pairs = {op: (counts[0].get(op, 0), counts[1].get(op, 0)) for op in sorted(counts[0] | counts[1])}
    return Difference(
        added=[Change(*key, node.op) for key, node in after.items() if key not in before],
        removed=[Change(*key, node.op) for key, node in before.items() if key not in after],
        changed=[Change(*key, node.op, found) for key, node, found in both if found],
        added_functions=[name for name in new.functions if name not in old.functions],
        removed_functions=[name for name in old.functions if name not in new.functions],
        ops={op: pair for op, pair in pairs.items() if pair[0] != pair[1]},
    )


def _named(graph: Graph) -> Iterator[tuple[tuple[str, str], Node]]:
    for node in graph.nodes(top_level=True):
        yield ("", node.name), node
    for name, function in graph.functions.items():
        for node in (*function.nodes(), *function.result_nodes):
            yield (name, node.name), node


def details(old: Node, new: Node) -> tuple[str, ...]:
    """What differs between two nodes. Spelling does not count: a default left out, or the order of control inputs."""
    aspects: dict[str, tuple[Any, Any]] = {
        "op": (old.op, new.op),
        "inputs": tuple([value.name.removesuffix(":0") for value in node.inputs] for node in (old, new)),
        "control inputs": tuple(sorted(other.name for other in node.control_inputs) for node in (old, new)),
        "device": (old.device, new.device),
        "colocation": tuple(sorted(other.name for other in node.colocation) for node in (old, new)),
        "value": (old.tensor, new.tensor),
    }
    if old.op == new.op and old.stored_attrs != new.stored_attrs:
        aspects |= {name: (old.attrs.get(name), new.attrs.get(name)) for name in sorted({*old.attrs, *new.attrs})}
    # NaN differs from itself, and so does a message, but their texts do not.
    return tuple(
        f"{name}: {attr_text(was)} -> {attr_text(now)}"
        for name, (was, now) in aspects.items()
        if was != now and (name == "value" or attr_text(was) != attr_text(now))
    )


def find(graph: Graph, function: str, name: str) -> Node | None:
    """A node by its function, which is "" for the top level, and its name."""
    if function and function not in graph.functions:
        return None
    scope = graph.functions[function] if function else graph
    return scope[name] if name in scope else None  # noqa: SIM401 (it has no `get`)


def namesake(node: Node, graph: Graph) -> Node | None:
    """The node of this name in another graph."""
    return find(graph, node.function.name if node.function else "", node.name)

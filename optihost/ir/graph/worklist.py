"""`Graph.worklist`: a loop over nodes that goes back only to those where something has changed.

A turn of the loop that leaves the graph alone is remembered with all that it read: each node that it had a handle on,
and each fact that it asked for. While those stay the same it would do the same again, so it is left out. A turn that
tries an edit, or asks about the whole graph, is always taken again. A loop that does edit is not remembered at all:
its edits touch most of what it has read, so that would cost more than it saves.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from optihost.ir.graph.handles import Node
from optihost.ir.store.journal import Journal
from optihost.kernels.tables import NODE_COUNT
from optihost.ops.facts import Fact

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

T = TypeVar("T", bound=Hashable)
_Reads = tuple[list[int], list[tuple[int, int, Fact]]]
"""The rows that a turn has read, and the row, the port and the fact for each value that it has asked about."""

_ROWS_FOR_A_TURN = 300
"""Writing the journal for this many rows takes as long as a short turn."""
_OTHER_TURNS = 10
"""Other loops share that work."""


class _Visit(NamedTuple):
    """One run of a loop."""

    journal: Journal
    time: int
    idle_turns: dict[Hashable, _Reads]


def worklist(graph: "Graph", name: Hashable, items: Sequence[T]) -> Iterator[T]:
    store, counter = graph._store, graph._counter
    pays = len(items) and (len(items) + _OTHER_TURNS) * _ROWS_FOR_A_TURN >= len(store.nodes)
    if not pays or counter.visits is None or graph._rows_read is not None:
        yield from items
        return
    journal, last, version = graph._journal, counter.visits.pop(name, None), store.version
    earlier = last.idle_turns if last and last.journal is journal else {}
    is_edited = journal.edited_since(last.time).__getitem__ if last and earlier else bool
    idle_turns: dict[Hashable, _Reads] = {}
    rest = iter(items)
    for item in rest:
        if (read := earlier.get(item)) and not any(map(is_edited, read[0])):
            fact_of = graph._inference.fact
            if all(fact_of(row, port) == fact for row, port, fact in read[1]):
                idle_turns[item] = read
                continue
        before = _activity(graph)
        read = graph._rows_read, graph._facts_read = [item.row] if isinstance(item, Node) else [], []
        try:
            yield item
        finally:
            graph._rows_read = graph._facts_read = None
        if store.version != version or graph._journal is not journal:
            yield from rest
            return
        if before == _activity(graph):
            idle_turns[item] = read
    if idle_turns:
        counter.visits[name] = _Visit(journal, journal.now(), idle_turns)


def _activity(graph: "Graph") -> tuple[int, ...]:
    """Counts that stay the same through a turn which only looks at some nodes."""
    store = graph._store
    return store.surveys, store.values_version, store.view.counts[NODE_COUNT], graph._counter.attempts

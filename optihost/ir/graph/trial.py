"""`Trial`: edits that are rolled back unless they are kept."""

import copy
from types import TracebackType
from typing import TYPE_CHECKING

from optihost.ir.store.snapshot import Snapshot

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


class Trial:
    """A context manager. When its block ends or raises, the graph is as it was, unless `keep` was called."""

    def __init__(self, graph: "Graph") -> None:
        self._graph, self._is_kept = graph, False

    def keep(self) -> None:
        """Let the edits stand if the block ends without an error."""
        self._is_kept = True

    def __enter__(self) -> "Trial":
        self._snapshot, counter = Snapshot(self._graph._store), self._graph._counter
        self._counted = {name: copy.copy(value) for name, value in vars(counter).items() if not callable(value)}
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None or not self._is_kept:
            vars(self._graph._counter).update(self._counted)
            self._graph._use(self._snapshot.restore(self._graph._store))

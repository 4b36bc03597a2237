"""Decides which of the evaluated results are worth storing."""

from collections.abc import Iterable

import numpy as np

from optihost import Graph, Node, Tensor
from optihost.kernels import FLAGS, KEPT, RANK, USES

from ._evaluation import Cone

_NODE_BYTES = 48  # a low estimate of what a node takes besides its tensor
_SMALL = 128  # constants up to this size are too widely shared to tie folds together

Fold = tuple[Node, list[Tensor | None]]


class _Entry:
    __slots__ = ("bytes", "outer_uses", "row", "sources", "users")

    def __init__(self, row: int, outer_uses: int, sources: list["_Entry"], stored: int) -> None:
        """A Const has no `sources`."""
        self.row, self.sources = row, sources
        self.bytes = _NODE_BYTES + (0 if sources else stored)
        self.outer_uses = outer_uses  # by nodes outside the cone
        self.users: list[int] = []  # the rows of those inside


def worthwhile(cone: Cone, max_growth: int) -> list[Fold]:
    """The folds to make, users first."""
    weighing, ranks = _Weighing(cone), cone.graph.tables.nodes[:, RANK]
    chosen = weighing.exposed if weighing.each_pays_alone() else weighing.choose(max_growth)
    return [(Node(cone.graph, row), weighing.tensors(row)) for row in sorted(chosen, key=ranks.item, reverse=True)]


class _Weighing:
    def __init__(self, cone: Cone) -> None:
        self._cone, nodes = cone, cone.graph.tables.nodes
        read = np.array([source for inputs in cone.inputs.values() for source, _ in inputs], np.int64)
        uses = nodes[:, USES] + (nodes[:, FLAGS] & KEPT != 0)
        self._uses, self._outer_uses = uses.data, (uses - np.bincount(read, minlength=len(nodes))).data
        self.exposed = [row for row in cone.inputs if self._outer_uses[row]]
        """The results that a node outside the cone reads."""
        self._results: dict[int, list[Tensor | None]] = {}
        self._joined: dict[_Entry, _Entry] = {}  # an entry that is nearer to the leader of its group

    def tensors(self, row: int) -> list[Tensor | None]:
        """What would replace a node: a tensor for each output that is used."""
        if row not in self._results:
            outputs = Node(self._cone.graph, row).outputs
            self._results[row] = [
                Tensor(array, value.dtype) if len(outputs) == 1 or value.is_fetched or value.users else None
                for array, value in zip(self._cone.arrays[row], outputs, strict=True)
            ]
        return self._results[row]

    def _cost(self, row: int) -> int:
        return sum([tensor.stored_bytes + _NODE_BYTES for tensor in self.tensors(row) if tensor])

    def each_pays_alone(self) -> bool:
        """The usual case, as for the vectors of batch norms: each result is smaller than what only it is computed from."""
        inputs, stored, uses = self._cone.inputs, self._cone.stored, self._uses
        owned: dict[int, int] = {}
        for row, sources in inputs.items():
            owned[row] = _NODE_BYTES
            for source, _ in sources:
                if uses[source] == 1:
                    owned[row] += owned.get(source) or _NODE_BYTES + stored[source]
        return all(self._cost(row) <= owned[row] for row in self.exposed)

    def _entries(self) -> Iterable[_Entry]:
        cone, entries = self._cone, dict[int, _Entry]()
        for row in cone.arrays:
            inputs = cone.inputs.get(row, [])
            sources = [entries[source] for source in dict(inputs)]
            entries[row] = entry = _Entry(row, self._outer_uses[row], sources, cone.stored[row])
            for each in sources:
                each.users.append(row)
            for source, port in inputs:
                if cone.arrays[source][port].nbytes > _SMALL and (leader := self._leader(entries[source])) is not entry:
                    self._joined[leader] = entry
        return entries.values()

    def _leader(self, entry: _Entry) -> _Entry:
        joined = self._joined
        while nearer := joined.get(entry):
            joined[entry] = entry = joined.get(nearer, nearer)
        return entry

    def choose(self, max_growth: int) -> list[int]:
        """The rows of the nodes to fold."""
        groups: dict[_Entry, list[_Entry]] = {}
        owned: dict[_Entry, int] = {}  # the bytes that go when an entry does
        for entry in self._entries():
            groups.setdefault(self._leader(entry), []).append(entry)
            owned[entry] = entry.bytes
            for source in entry.sources:
                if len(source.users) == 1 and not source.outer_uses:
                    owned[entry] += owned[source]
        options = [option for group in groups.values() for option in self._choose(group, owned, max_growth)]
        growth = sum(max(added, 0) for added, _ in options)
        # All or none, because a budget that each run spends anew would let a second run fold what the first left.
        if growth > max_growth and growth > _graph_bytes(self._cone.graph) // 100:
            options = [option for group in groups.values() for option in self._choose(group, owned, 0)]
        return list({entry.row for _, entries in options for entry in entries})

    def _choose(self, group: list[_Entry], owned: dict[_Entry, int], limit: int) -> Iterable[tuple[int, list[_Entry]]]:
        """Sets of entries to fold together, each with the bytes that it adds.

        Slices of one weight each add bytes, and only together free it. So a whole group is tried first, and then each
        result on its own, going upstream from those that are too large.
        """
        exposed = [entry for entry in group if entry.sources and entry.outer_uses]
        if len(exposed) > 1:
            members = {entry.row for entry in group}
            freed = sum(e.bytes for e in group if e.sources or (not e.outer_uses and members.issuperset(e.users)))
            if (added := sum(self._cost(entry.row) for entry in exposed) - freed) <= limit:
                yield added, exposed
                return
        wanted = set(exposed)
        for entry in reversed(group):
            if entry in wanted:
                if (added := self._cost(entry.row) - owned[entry]) <= limit:
                    yield added, [entry]
                else:
                    wanted.update(source for source in entry.sources if source.sources)
        for entry in wanted.difference(group):
            yield 0, [entry]  # it is in another group only because it is small


def _graph_bytes(graph: Graph) -> int:
    tensors = (node.tensor for node in graph.nodes("Const"))
    return _NODE_BYTES * len(graph) + sum(tensor.stored_bytes for tensor in tensors if tensor)

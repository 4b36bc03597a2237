"""Evaluates the part of a graph that depends only on constants, and decides which results are worth storing."""

import math
from collections.abc import Iterable

from optihost import Array, DType, Graph, Node, Tensor, Value

MAX_ELEMENTS = 1 << 22
"""The largest tensor that is worked on, unless the file really stores as many elements."""

_MAX_HELD_BYTES, _HELD_PER_STORED_BYTE = 256 << 20, 8  # how much is evaluated in one call
_NODE_BYTES = 48  # a low estimate of what a node takes besides its tensor
_SMALL = 128  # constants up to this size are too widely shared to tie folds together
_LARGE = 1 << 16

Fold = tuple[Node, list[Tensor | None]]


class _Entry:
    __slots__ = ("arrays", "bytes", "group", "node", "outer_uses", "sources", "stored", "users")

    def __init__(self, node: Node, arrays: list[Array], sources: list["_Entry"], stored: int) -> None:
        """A Const has no `sources`. `stored` is the bytes of the constants that the arrays are computed from."""
        self.node, self.arrays, self.sources, self.stored = node, arrays, sources, stored
        self.bytes = _NODE_BYTES + (0 if sources else stored)
        self.outer_uses = node.use_count  # by nodes outside the cone
        self.users: list[int] = []  # the rows of those inside
        self.group: _Entry | None = None

    def leader(self) -> "_Entry":
        entry = self
        while entry.group:
            entry.group = entry.group.group or entry.group
            entry = entry.group
        return entry


class Cone:
    """The values of the nodes that depend only on constants."""

    def __init__(self, graph: Graph, rows: Array) -> None:
        """`rows` are the pure nodes that depend only on constants, in topological order."""
        self._graph = graph
        self._entries: dict[int, _Entry] = {}
        self._results: dict[_Entry, list[Tensor | None]] = {}
        self._room = _MAX_HELD_BYTES
        for row in rows.tolist():
            self._evaluate(graph.node(row))

    def _constant(self, value: Value) -> _Entry | None:
        tensor = value.tensor
        if tensor is None or tensor.size > max(MAX_ELEMENTS, tensor.stored_bytes) or (array := value.constant) is None:
            return None
        self._room += _HELD_PER_STORED_BYTE * tensor.stored_bytes
        self._entries[value.node.row] = entry = _Entry(value.node, [array], [], tensor.stored_bytes)
        return entry

    def _evaluate(self, node: Node) -> None:
        uses: list[tuple[_Entry, int]] = []
        operands: list[Array] = []
        sources: list[_Entry] = []
        stored, elements = 0, 1
        for value in node.inputs:
            source = self._entries.get(value.node.row) or self._constant(value)
            if source is None:
                return
            uses.append((source, value.port))
            operands.append(operand := source.arrays[value.port])
            # Integers may be a shape. Without any, a result has at most the product of its operands' sizes.
            elements = min(elements * (operand.size if operand.dtype.kind == "f" else _LARGE**2), _LARGE**2)
            if not source.users or source.users[-1] != node.row:
                source.users.append(node.row)
                sources.append(source)
                stored += source.stored
        is_hopeless = self._room < 0 or (elements > MAX_ELEMENTS and _is_hopeless(node, stored))
        arrays = None if is_hopeless else self._graph.evaluate(node, operands)
        for array in arrays or ():
            self._room -= array.nbytes if all(array.strides) else 0
            is_hopeless = is_hopeless or array.size > max(MAX_ELEMENTS, stored)
        if arrays is None or is_hopeless:
            for source in sources:
                source.users.pop()
            return
        self._entries[node.row] = entry = _Entry(node, arrays, sources, min(stored, 1 << 31))
        for source, port in uses:
            source.outer_uses -= 1
            if source.arrays[port].nbytes > _SMALL and (leader := source.leader()) is not entry:
                leader.group = entry

    def _tensors(self, entry: _Entry) -> list[Tensor | None]:
        """What would replace an entry's node: a tensor for each output that is used."""
        if entry not in self._results:
            outputs = entry.node.outputs
            self._results[entry] = [
                Tensor(array, value.dtype) if len(outputs) == 1 or value.is_fetched or value.users else None
                for array, value in zip(entry.arrays, outputs, strict=True)
            ]
        return self._results[entry]

    def _cost(self, entry: _Entry) -> int:
        return sum(tensor.stored_bytes + _NODE_BYTES for tensor in self._tensors(entry) if tensor)

    def worthwhile(self, max_growth: int) -> list[Fold]:
        """The folds to make, users first."""
        groups: dict[_Entry, list[_Entry]] = {}
        owned: dict[_Entry, int] = {}  # the bytes that go when an entry does
        for entry in self._entries.values():
            groups.setdefault(entry.leader(), []).append(entry)
            owned[entry] = entry.bytes
            for source in entry.sources:
                if len(source.users) == 1 and not source.outer_uses:
                    owned[entry] += owned[source]
        options = [option for group in groups.values() for option in self._choose(group, owned, max_growth)]
        growth = sum(max(added, 0) for added, _ in options)
        # All or none, because a budget that each run spends anew would let a second run fold what the first left.
        if growth > max_growth and growth > _graph_bytes(self._graph) // 100:
            options = [option for group in groups.values() for option in self._choose(group, owned, 0)]
        chosen = {entry for _, entries in options for entry in entries}
        return [(entry.node, self._tensors(entry)) for entry in reversed(self._entries.values()) if entry in chosen]

    def _choose(self, group: list[_Entry], owned: dict[_Entry, int], limit: int) -> Iterable[tuple[int, list[_Entry]]]:
        """Sets of entries to fold together, each with the bytes that it adds.

        Slices of one weight each add bytes, and only together free it. So a whole group is tried first, and then each
        result on its own, going upstream from those that are too large.
        """
        exposed = [entry for entry in group if entry.sources and entry.outer_uses]
        if len(exposed) > 1:
            members = {entry.node.row for entry in group}
            freed = sum(e.bytes for e in group if e.sources or (not e.outer_uses and members.issuperset(e.users)))
            if (added := sum(map(self._cost, exposed)) - freed) <= limit:
                yield added, exposed
                return
        wanted = set(exposed)
        for entry in reversed(group):
            if entry in wanted:
                if (added := self._cost(entry) - owned[entry]) <= limit:
                    yield added, [entry]
                else:
                    wanted.update(source for source in entry.sources if source.sources)
        for entry in wanted.difference(group):
            yield 0, [entry]  # it is in another group only because it is small


def _is_hopeless(node: Node, stored: int) -> bool:
    """Whether the shape alone shows that a result is too large, which spares widening real weights in every round."""
    value = node.output
    shape = value.fact.static_shape
    if shape is None or value.dtype in (DType.unknown, DType.resource, DType.variant, DType.string):
        return False
    size = math.prod(shape)
    return size > MAX_ELEMENTS and size * value.dtype.numpy.itemsize > stored + _LARGE


def _graph_bytes(graph: Graph) -> int:
    tensors = (node.tensor for node in graph.nodes("Const"))
    return _NODE_BYTES * len(graph) + sum(tensor.stored_bytes for tensor in tensors if tensor)

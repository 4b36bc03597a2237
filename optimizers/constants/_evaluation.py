"""Evaluates the part of a graph that depends only on constants, and decides which results are worth storing."""

import math
from collections.abc import Iterable

from optihost import Array, DType, Graph, Node, Tensor, Trait, Value
from optihost.kernels import FIRST_INPUT, FLAGS, FORM, INPUTS, KEPT, PORT, RANK, SOURCE, USES

MAX_ELEMENTS = 1 << 22
"""The largest tensor that is worked on, unless the file really stores as many elements."""

_MAX_HELD_BYTES, _HELD_PER_STORED_BYTE = 256 << 20, 8  # how much is evaluated in one call
_NODE_BYTES = 48  # a low estimate of what a node takes besides its tensor
_SMALL = 128  # constants up to this size are too widely shared to tie folds together
_LARGE = 1 << 16
_VECTOR, _TOGETHER = 1 << 12, 256  # the largest result of the nodes that are evaluated together, and how many are

Fold = tuple[Node, list[Tensor | None]]


class _Entry:
    __slots__ = ("arrays", "bytes", "outer_uses", "row", "sources", "stored", "users")

    def __init__(self, row: int, uses: int, arrays: list[Array], sources: list["_Entry"], stored: int) -> None:
        """A Const has no `sources`. `stored` is the bytes of the constants that the arrays are computed from."""
        self.row, self.arrays, self.sources, self.stored = row, arrays, sources, stored
        self.bytes = _NODE_BYTES + (0 if sources else stored)
        self.outer_uses = uses  # by nodes outside the cone
        self.users: list[int] = []  # the rows of those inside


_Call = tuple[int, list[tuple[_Entry, int]], list[Array]]
"""A node's row, the entry and the port of each input, and the arrays that those give."""


class Cone:
    """The values of the nodes that depend only on constants."""

    def __init__(self, graph: Graph, rows: Array) -> None:
        """`rows` are the pure nodes that depend only on constants, in topological order."""
        self._graph, self._nodes = graph, graph.tables.nodes.data
        self._entries: dict[int, _Entry] = {}
        self._results: dict[_Entry, list[Tensor | None]] = {}
        self._joined: dict[_Entry, _Entry] = {}  # an entry that is nearer to the leader of its group
        self._room = _MAX_HELD_BYTES
        for _, members in sorted(_by_depth_and_form(graph, rows).items()):
            calls = [call for row, inputs in members if (call := self._call(row, inputs))]
            self._evaluate(graph.node(members[0][0]), calls)

    def _add(self, row: int, arrays: list[Array], sources: list[_Entry], stored: int) -> _Entry:
        uses = self._nodes[row, USES] + bool(self._nodes[row, FLAGS] & KEPT)
        self._entries[row] = entry = _Entry(row, uses, arrays, sources, stored)
        return entry

    def _constant(self, row: int) -> _Entry | None:
        value = Value(Node(self._graph, row), 0)
        tensor = value.tensor
        if tensor is None or tensor.size > max(MAX_ELEMENTS, tensor.stored_bytes) or (array := value.constant) is None:
            return None
        self._room += _HELD_PER_STORED_BYTE * (stored := tensor.stored_bytes)
        return self._add(row, [array], [], stored)

    def _call(self, row: int, inputs: list[tuple[int, int]]) -> _Call | None:
        uses, operands = [], []
        for source, port in inputs:
            if (entry := self._entries.get(source) or self._constant(source)) is None:
                return None
            uses.append((entry, port))
            operands.append(entry.arrays[port])
        return row, uses, operands

    def _evaluate(self, like: Node, calls: list[_Call]) -> None:
        """Evaluate nodes that have the op and the attributes of `like`. Those that make little do so together."""
        keeps_size, is_elementwise, small = like.has(Trait.RESHAPE), like.has(Trait.ELEMENTWISE), list[_Call]()
        for call in calls:
            elements = 1
            for operand in call[2][: 1 if keeps_size else None]:
                # Any operand of another op may give a size, as those of a Range do.
                elements *= operand.size if keeps_size or is_elementwise else _LARGE**2
                elements = min(elements, _LARGE**2)
            if elements <= _VECTOR or (is_elementwise and _is_vector_arithmetic(call[2])):
                small.append(call)
            elif self._room >= 0:
                node, stored = self._graph.node(call[0]), sum(entry.stored for entry in {use[0] for use in call[1]})
                if elements <= MAX_ELEMENTS or not _is_hopeless(node, stored):
                    self._keep(call, self._graph.evaluate(node, call[2]))
        for start in range(0, len(small), _TOGETHER):
            part = small[start : start + _TOGETHER] if self._room >= 0 else []
            for call, arrays in zip(part, self._graph.evaluate_all(like, [each[2] for each in part]), strict=True):
                self._keep(call, arrays)

    def _keep(self, call: _Call, arrays: list[Array] | None) -> None:
        if arrays is None:
            return
        row, uses, _ = call
        sources, stored = list[_Entry](), 0
        for source in dict(uses):
            sources.append(source)
            stored += source.stored
        for array in arrays:
            self._room -= array.nbytes if all(array.strides) else 0
            if array.size > MAX_ELEMENTS and array.size > stored:
                return
        entry = self._add(row, arrays, sources, min(stored, 1 << 31))
        for source in sources:
            source.users.append(row)
        for source, port in uses:
            source.outer_uses -= 1
            if source.arrays[port].nbytes > _SMALL and (leader := self._leader(source)) is not entry:
                self._joined[leader] = entry

    def _leader(self, entry: _Entry) -> _Entry:
        joined = self._joined
        while nearer := joined.get(entry):
            joined[entry] = entry = joined.get(nearer, nearer)
        return entry

    def _tensors(self, entry: _Entry) -> list[Tensor | None]:
        """What would replace an entry's node: a tensor for each output that is used."""
        if entry not in self._results:
            outputs = Node(self._graph, entry.row).outputs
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
            groups.setdefault(self._leader(entry), []).append(entry)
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
        users_first = sorted(chosen, key=lambda entry: -self._nodes[entry.row, RANK])
        return [(self._graph.node(entry.row), self._tensors(entry)) for entry in users_first]

    def _choose(self, group: list[_Entry], owned: dict[_Entry, int], limit: int) -> Iterable[tuple[int, list[_Entry]]]:
        """Sets of entries to fold together, each with the bytes that it adds.

        Slices of one weight each add bytes, and only together free it. So a whole group is tried first, and then each
        result on its own, going upstream from those that are too large.
        """
        exposed = [entry for entry in group if entry.sources and entry.outer_uses]
        if len(exposed) > 1:
            members = {entry.row for entry in group}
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


def _by_depth_and_form(graph: Graph, rows: Array) -> dict[tuple[int, int], list[tuple[int, list[tuple[int, int]]]]]:
    """The rows with their inputs. Nodes that are equally far from the constants do not depend on each other."""
    nodes, edges = graph.tables.nodes, graph.tables.edges.data
    depths: dict[int, int] = {}
    found: dict[tuple[int, int], list[tuple[int, list[tuple[int, int]]]]] = {}
    for row, (form, first, count) in zip(
        rows.tolist(), nodes[rows][:, [FORM, FIRST_INPUT, INPUTS]].tolist(), strict=True
    ):
        inputs, depth = [], 0
        for edge in range(first, first + count):
            inputs.append((source := edges[edge, SOURCE], edges[edge, PORT]))
            depth = max(depth, depths.get(source, 0))
        depths[row] = depth + 1
        found.setdefault((depth, form), []).append((row, inputs))
    return found


def _is_vector_arithmetic(operands: list[Array]) -> bool:
    return operands[0].size <= _VECTOR and all(each.shape == operands[0].shape for each in operands[1:])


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

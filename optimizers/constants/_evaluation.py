"""Evaluates the part of a graph that depends only on constants."""

import math

from optihost import Array, DType, Graph, InputError, Node, Trait, Value
from optihost.kernels import FIRST_INPUT, FORM, INPUTS, PORT, SOURCE

MAX_ELEMENTS = 1 << 22
"""The largest tensor that is worked on, unless the file really stores as many elements."""

_MAX_HELD_BYTES, _HELD_PER_STORED_BYTE = 256 << 20, 8  # how much is evaluated in one call
_LARGE = 1 << 16
_VECTOR, _TOGETHER = 1 << 12, 256  # the largest result of the nodes that are evaluated together, and how many are

_Call = tuple[int, list[tuple[int, int]], list[Array]]
"""A node's row, the row and the port of each input, and the arrays that those give."""


class Cone:
    """The values of the nodes that depend only on constants. Everything goes by row."""

    def __init__(self, graph: Graph, rows: Array) -> None:
        """`rows` are the pure nodes that depend only on constants, in topological order."""
        self.graph, self._room = graph, _MAX_HELD_BYTES
        self.arrays: dict[int, list[Array]] = {}
        """The outputs of the constants and of the nodes that could be evaluated, each after its inputs."""
        self.inputs: dict[int, list[tuple[int, int]]] = {}
        """Of the nodes that could be evaluated."""
        self.stored: dict[int, int] = {}
        """The bytes of the constants that the outputs are computed from."""
        arrays = self.arrays
        for _, members in sorted(_by_depth_and_form(graph, rows).items()):
            calls = []
            for row, inputs in members:
                operands = []
                for source, port in inputs:
                    if not (outputs := arrays.get(source) or self._constant(source)):
                        break
                    operands.append(outputs[port])
                else:
                    calls.append((row, inputs, operands))
            self._evaluate(graph.node(members[0][0]), calls)

    def _constant(self, row: int) -> list[Array] | None:
        if (tensor := Value(Node(self.graph, row), 0).tensor) is None:
            return None
        stored = tensor.stored_bytes
        if tensor.size > MAX_ELEMENTS and tensor.size > stored:
            return None
        try:
            self.arrays[row] = outputs = [tensor.numpy()]
        except InputError:
            return None  # TensorFlow will refuse it too, and should get the chance
        self.stored[row] = stored
        self._room += _HELD_PER_STORED_BYTE * stored
        return outputs

    def _evaluate(self, like: Node, calls: list[_Call]) -> None:
        """Evaluate nodes that have the op and the attributes of `like`. Those that make little do so together."""
        keeps_size, is_elementwise, small = like.has(Trait.RESHAPE), like.has(Trait.ELEMENTWISE), list[_Call]()
        for call in calls:
            row, inputs, operands = call
            if is_elementwise and _is_vector_arithmetic(operands):
                elements = operands[0].size
            elif is_elementwise:
                elements = math.prod([operand.size for operand in operands])
            else:  # any operand of another op may give a size, as those of a Range do
                elements = operands[0].size if keeps_size else _LARGE**2
            if elements <= _VECTOR:
                small.append(call)
            elif self._room >= 0:
                node, stored = self.graph.node(row), sum(self.stored[source] for source in dict(inputs))
                if elements <= MAX_ELEMENTS or not _is_hopeless(node, stored):
                    self._keep([call], [self.graph.evaluate(node, operands)])
        for start in range(0, len(small), _TOGETHER):
            part = small[start : start + _TOGETHER] if self._room >= 0 else []
            self._keep(part, self.graph.evaluate_all(like, [each[2] for each in part]))

    def _keep(self, calls: list[_Call], results: list[list[Array] | None]) -> None:
        for (row, inputs, _), outputs in zip(calls, results, strict=True):
            if outputs is None:
                continue
            stored = 0
            for source in dict(inputs):
                stored += self.stored[source]
            for array in outputs:
                self._room -= 0 if 0 in array.strides else array.nbytes
                if array.size > MAX_ELEMENTS and array.size > stored:
                    break
            else:
                self.arrays[row], self.inputs[row], self.stored[row] = outputs, inputs, min(stored, 1 << 31)


def _by_depth_and_form(graph: Graph, rows: Array) -> dict[tuple[int, int], list[tuple[int, list[tuple[int, int]]]]]:
    """The rows with their inputs. Nodes that are equally far from the constants do not depend on each other."""
    nodes, edges = graph.tables.nodes, graph.tables.edges.data
    depths: dict[int, int] = {}
    found: dict[tuple[int, int], list[tuple[int, list[tuple[int, int]]]]] = {}
    columns = (nodes[rows, column].tolist() for column in (FORM, FIRST_INPUT, INPUTS))
    for row, form, first, count in zip(rows.tolist(), *columns, strict=True):
        inputs, depth = [], 0
        for edge in range(first, first + count):
            inputs.append((source := edges[edge, SOURCE], edges[edge, PORT]))
            if source in depths and depths[source] > depth:
                depth = depths[source]
        depths[row] = depth + 1
        found.setdefault((depth, form), []).append((row, inputs))
    return found


def _is_vector_arithmetic(operands: list[Array]) -> bool:
    return operands[0].size <= _VECTOR and len({each.shape for each in operands}) == 1


def _is_hopeless(node: Node, stored: int) -> bool:
    """Whether the shape alone shows that a result is too large, which spares widening real weights in every round."""
    value = node.output
    shape = value.fact.static_shape
    if shape is None or value.dtype in (DType.unknown, DType.resource, DType.variant, DType.string):
        return False
    size = math.prod(shape)
    return size > MAX_ELEMENTS and size * value.dtype.numpy.itemsize > stored + _LARGE

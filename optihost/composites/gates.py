"""The gates of a recurrent cell: sums of products and biases, however they are merged, split and fused."""

from dataclasses import dataclass
from typing import NamedTuple

from optihost.composites.loops import Loop, is_op, operands
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Value
from optihost.ir.graph.identities import origin

Cut = slice | tuple[int, int]
"""Some columns: a slice, or the number of a piece and the number of equal pieces."""

_MAX_TERMS = 8


@dataclass(frozen=True)
class Part:
    """The share of a tensor that belongs to one gate."""

    value: Value
    columns: tuple[Cut, ...] = ()
    """Cuts of the last axis, to be made in this order."""
    rows: tuple[int | None, int | None] = (None, None)
    """The start and the stop in a matrix that serves both the input and the state, as multiples of the units."""

    def of(self, array: Array) -> Array | None:
        """That share of the value's elements. None if they cannot be cut so."""
        for cut in self.columns if array.ndim else ():
            if isinstance(cut, slice):
                array = array[..., cut]
            else:
                size, rest = divmod(array.shape[-1], cut[1])
                if rest:
                    return None
                array = array[..., cut[0] * size : (cut[0] + 1) * size]
        if self.rows == (None, None):
            return array
        return array[slice(*(end and end * array.shape[1] for end in self.rows))] if array.ndim == 2 else None


@dataclass(frozen=True)
class Gate:
    """What a gate's activation is applied to: `x @ kernel + h @ recurrent + peephole * c + sum(biases)`."""

    kernel: Part | None
    """None where the product with the input was computed before the loop."""
    recurrent: Part
    biases: tuple[Part, ...] = ()
    peephole: Part | None = None


class Product(NamedTuple):
    source: Value
    weights: Part
    side: int | None
    """The source's place, if it is one of two that are joined before the product."""

    def part(self, is_state: bool) -> Part:
        if self.side is None:
            return self.weights
        ends = [(None, 1), (-1, None)] if is_state else [(None, -1), (1, None)]
        return Part(self.weights.value, self.weights.columns, ends[self.side])


class Sum:
    """The terms of a value in a loop's body."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.products: list[Product] = []
        self.biases: list[Part] = []
        self.multiplied: list[tuple[Value, Value]] = []
        self.is_precomputed = False
        self._budget = 8 * _MAX_TERMS

    @classmethod
    def of(cls, loop: Loop, value: Value, activation: str | None = None) -> "Sum | None":
        """The terms of a value, or of what this activation was applied to in order to get it."""
        terms = cls(loop)
        return terms if terms._add(value, (), activation) else None

    def gate(self, state: Value, cell: Value | None = None) -> tuple[Gate, Value | None] | None:
        """These terms as a gate, with the input that it reads. `cell` is the cell state that a peephole may read."""
        recurrent = [each for each in self.products if each.source == state]
        others = [each for each in self.products if each.source != state]
        peepholes = [b if a == cell else a for a, b in self.multiplied if cell in (a, b)]
        if len(recurrent) != 1 or len(others) + self.is_precomputed != 1 or len(self.multiplied) > 1:
            return None
        if len(peepholes) != len(self.multiplied) or not all(map(self.loop.is_invariant, peepholes)):
            return None
        if others and others[0].side is not None and others[0].weights != recurrent[0].weights:
            return None
        peephole = Part(self.loop.outside(peepholes[0])) if peepholes else None
        kernel, x = (others[0].part(False), others[0].source) if others else (None, None)
        return Gate(kernel, recurrent[0].part(True), tuple(self.biases), peephole), x

    def _add(self, value: Value, cuts: tuple[Cut, ...], activation: str | None = None) -> bool:
        value, loop = origin(value), self.loop
        node, inputs = value.node, [origin(each) for each in value.node.inputs]
        self._budget -= 1
        if self._budget < 0 or node.is_opaque:
            return False
        if loop.is_invariant(value):
            self.biases.append(Part(loop.outside(value), cuts))
            return activation is None
        if (found := self._cut(value)) is not None:
            return self._add(found[0], (found[1], *cuts), activation)
        if node.op == "_FusedMatMul" and node.attrs["fused_ops"] == ("BiasAdd", *filter(None, [activation])):
            return self._add_product(value, cuts) and self._add(inputs[2], cuts)
        if activation is not None:
            return node.op == activation and self._add(inputs[0], cuts)
        if node.op in ("Add", "AddV2", "AddN") or (node.op == "BiasAdd" and node.attrs["data_format"] == "NHWC"):
            return all(self._add(each, cuts) for each in inputs)
        if node.op == "Mul" and not cuts:
            self.multiplied.append((inputs[0], inputs[1]))
            return True
        if loop.sequence(value) is not None:
            self.is_precomputed = True
            return True
        return node.op == "MatMul" and self._add_product(value, cuts)

    def _add_product(self, value: Value, cuts: tuple[Cut, ...]) -> bool:
        source, weights = (origin(each) for each in value.node.inputs[:2])
        if value.node.attrs["transpose_a"] or value.node.attrs["transpose_b"] or not self.loop.is_invariant(weights):
            return False
        match operands(source, "Mul"):
            case [plain, ones] if operands(ones, "OnesLike") == [plain]:
                source = plain  # tf-keras's dropout, when it is off
        part, joined = Part(self.loop.outside(weights), cuts), operands(source, "ConcatV2")
        states = {each.current for each in self.loop.states}
        has_state = any(each in states or states.intersection(operands(each, "Mul")) for each in joined)
        if len(joined) == 3 and has_state and self._is_last_axis(joined[2]):
            self.products += [Product(each, part, side) for side, each in enumerate(joined[:2])]
        else:
            self.products.append(Product(source, part, None))
        return True

    def _is_last_axis(self, axis: Value) -> bool:
        array = self.loop.outside(axis).constant
        return array is not None and array.size == 1 and array.item() in (1, -1)

    def _cut(self, value: Value) -> tuple[Value, Cut] | None:
        """The matrix of which a value is some columns."""
        node = value.node
        if is_op(value, "Split") and self._is_last_axis(node.inputs[0]):
            return node.inputs[1], (value.port, node.attrs["num_split"])
        if not is_op(value, "SplitV", "StridedSlice"):
            return None
        arrays = [self.loop.outside(each).constant for each in node.inputs[1:]]
        numbers = [each.ravel().tolist() for each in arrays if each is not None]
        if len(numbers) != len(arrays):
            return None
        if node.op == "SplitV":
            sizes = numbers[0][: value.port + 1]
            if min(sizes[:-1], default=0) < 0 or not self._is_last_axis(node.inputs[2]):
                return None
            if sizes[-1] < 0:
                return (node.inputs[0], slice(sum(sizes[:-1]), None)) if len(sizes) == len(numbers[0]) else None
            return node.inputs[0], slice(sum(sizes[:-1]), sum(sizes))
        (begin, end, strides), attrs = numbers, node.attrs
        has_all_rows = attrs["ellipsis_mask"] == 1 or attrs["begin_mask"] & attrs["end_mask"] & 1
        if strides != [1, 1] or not has_all_rows or attrs["ellipsis_mask"] > 1 or len(begin) != 2 or len(end) != 2:
            return None
        if attrs["new_axis_mask"] or attrs["shrink_axis_mask"]:
            return None
        start, stop = None if attrs["begin_mask"] & 2 else begin[1], None if attrs["end_mask"] & 2 else end[1]
        return node.inputs[0], slice(start, stop)

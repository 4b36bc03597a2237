"""LSTM and GRU loops. A loop that holds several stacked cells is one composite for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Self

from optihost.composites.base import Composite, nodes_between
from optihost.composites.gates import Gate, Part, Sum
from optihost.composites.loops import Loop, State, is_number, is_op, operands
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait


def _either_order(value: Value, *ops: str) -> Iterator[tuple[Value, ...]]:
    inputs = operands(value, *ops)
    return permutations(inputs) if len(inputs) == 2 else iter(())


def _terms(value: Value) -> Iterator[tuple[Value, ...]]:
    return _either_order(value, "Add", "AddV2", "AddN")


def _factors(value: Value) -> Iterator[tuple[Value, ...]]:
    return _either_order(value, "Mul")


def _factor_beside(value: Value, known: Value) -> Value | None:
    return next((other for one, other in _factors(value) if one == known), None)


def _gate(
    loop: Loop, value: Value, activation: str, state: Value, cell: Value | None = None
) -> tuple[Gate, Value | None] | None:
    terms = Sum.of(loop, value, activation)
    return None if terms is None else terms.gate(state, cell)


def _on_one_input(found: Sequence[tuple[Gate, Value | None] | None]) -> tuple[list[Gate], Value | None] | None:
    gates = [each for each in found if each is not None]
    if len(gates) < len(found) or len({x for _, x in gates}) != 1:
        return None
    return [gate for gate, _ in gates], gates[0][1]


def _block_gate(weights: Value, biases: Sequence[Part], piece: tuple[int, int], peephole: Value | None = None) -> Gate:
    """A gate of one of TensorFlow's own recurrent kernels."""
    kernel, recurrent = (Part(weights, (piece,), rows) for rows in ((None, -1), (-1, None)))
    return Gate(kernel, recurrent, tuple(biases), None if peephole is None else Part(peephole))


@dataclass(frozen=True, kw_only=True)
class _Cell(Composite):
    loop: Loop | None
    """None where one op runs all steps."""
    x: Value | None
    """The input of one step, or None if its products were computed before the loop. See `Loop.sequence`."""
    hidden: State

    @classmethod
    def within(cls, loop: Loop) -> list[Self]:
        """The cells of this kind in a loop, each after those that it reads."""
        cells = [cell for state in loop.states if (cell := cls._updating(loop, state)) is not None]
        return sorted(cells, key=lambda cell: cell.output.node.position)

    @classmethod
    def all_around(cls, anchor: Node) -> list[Self]:
        loop = Loop.of(anchor)
        return [] if loop is None else cls.within(loop)

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        return next(iter(cls.all_around(anchor)), None)

    @classmethod
    def at(cls, value: Value) -> Self | None:
        """Of the loops that share a body, this takes the first."""
        node, graph = value.node, value.node.graph
        if node.loop_depth:
            inside = graph.upstream([node], lambda each: each.loop_depth == node.loop_depth and each.op != "Merge")
            anchors = [each for each in inside if each.op == "LoopCond"]
        elif node.function and node.op not in cls.anchors:
            anchors = [
                each for each in graph.nodes(*ops_with(Trait.WHILE)) if node.function.name in each.called_functions
            ]
        else:
            anchors = [node]
        return next((cell for anchor in anchors for cell in cls.all_around(anchor) if cell.output == value), None)

    @classmethod
    def _updating(cls, loop: Loop, hidden: State) -> Self | None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Lstm(_Cell):
    """`c = sigmoid(forget_gate) * c + sigmoid(input_gate) * tanh(candidate)`, `h = sigmoid(output_gate) * tanh(c)`."""

    cell: State
    input_gate: Gate
    forget_gate: Gate
    candidate: Gate
    output_gate: Gate

    anchors = (*sorted(ops_with(Trait.WHILE)), "LoopCond", "BlockLSTMV2")
    last_ops = ("Mul", "BlockLSTMV2")

    @classmethod
    def all_around(cls, anchor: Node) -> list[Self]:
        if anchor.op != "BlockLSTMV2":
            return super().all_around(anchor)
        if anchor.is_opaque or anchor.attrs["cell_clip"] > 0:
            return []
        _, x, c, h, weights, input_peephole, forget_peephole, output_peephole, bias = map(origin, anchor.inputs)
        peepholes = [input_peephole, forget_peephole, None, output_peephole]
        gates = [
            _block_gate(
                weights, [Part(bias, ((index, 4),))], (index, 4), each if anchor.attrs["use_peephole"] else None
            )
            for index, each in enumerate(peepholes)
        ]
        cell, hidden = State(c, c, anchor.outputs[1], None), State(h, h, anchor.outputs[6], None)
        return [cls._of(None, x, hidden, cell, gates, (anchor,))]

    @classmethod
    def _updating(cls, loop: Loop, hidden: State) -> Self | None:
        for output_gate, squashed in _factors(hidden.update):
            for cell in loop.states:
                if operands(squashed, "Tanh") != [cell.update] or (cell.mask is None) != (hidden.mask is None):
                    continue
                h, c = hidden.current, cell.current
                for kept, added in _terms(cell.update):
                    forget_gate = _factor_beside(kept, c)
                    for input_gate, candidate in _factors(added) if forget_gate else ():
                        found = [
                            _gate(loop, input_gate, "Sigmoid", h, c),
                            _gate(loop, forget_gate or c, "Sigmoid", h, c),
                            _gate(loop, candidate, "Tanh", h),
                            _gate(loop, output_gate, "Sigmoid", h, cell.update),
                        ]
                        if gates := _on_one_input(found):
                            nodes = nodes_between([gates[1], h, c], hidden.update)
                            return cls._of(loop, gates[1], hidden, cell, gates[0], nodes)
        return None

    @classmethod
    def _of(
        cls, loop: Loop | None, x: Value | None, hidden: State, cell: State, gates: list[Gate], nodes: tuple[Node, ...]
    ) -> Self:
        named = dict(zip(("input_gate", "forget_gate", "candidate", "output_gate"), gates, strict=True))
        return cls(output=hidden.update, nodes=nodes, loop=loop, x=x, hidden=hidden, cell=cell, **named)


@dataclass(frozen=True, kw_only=True)
class Gru(_Cell):
    """`h = z * h + (1 - z) * tanh(candidate)`, where `z = sigmoid(update_gate)` and `r = sigmoid(reset_gate)`."""

    update_gate: Gate
    reset_gate: Gate
    candidate: Gate
    reset_after: bool
    """Whether the candidate holds `r * (h @ recurrent + sum(recurrent_biases))`, and not `(r * h) @ recurrent`."""
    recurrent_biases: tuple[Part, ...]

    anchors = (*sorted(ops_with(Trait.WHILE)), "LoopCond")
    last_ops = ("Add", "AddV2", "AddN", "GRUBlockCell")

    @classmethod
    def _updating(cls, loop: Loop, hidden: State) -> Self | None:
        h = hidden.current
        if is_op(hidden.update, "GRUBlockCell") and hidden.update.port == 3:
            x, previous, *weights = (loop.outside(each) for each in hidden.update.node.inputs)
            pieces = [(0, (1, 2)), (0, (0, 2)), (1, (0, 1))]
            gates = [_block_gate(weights[k], [Part(weights[k + 2], (piece,))], piece) for k, piece in pieces]
            return cls._of(loop, x, hidden, gates, None) if previous == h else None
        for update_gate, squashed in _blends(loop, hidden.update, h):
            terms = Sum.of(loop, squashed, "Tanh")
            for reset_gate, candidate, biases in _resets(loop, terms, h) if terms else ():
                found = [_gate(loop, update_gate, "Sigmoid", h), _gate(loop, reset_gate, "Sigmoid", h), candidate]
                if shared := _on_one_input(found):
                    return cls._of(loop, shared[1], hidden, shared[0], biases)
        return None

    @classmethod
    def _of(cls, loop: Loop, x: Value | None, hidden: State, gates: list[Gate], biases: list[Part] | None) -> Self:
        return cls(
            output=hidden.update,
            nodes=nodes_between([x, hidden.current], hidden.update),
            loop=loop,
            x=x,
            hidden=hidden,
            update_gate=gates[0],
            reset_gate=gates[1],
            candidate=gates[2],
            reset_after=biases is not None,
            recurrent_biases=tuple(biases or ()),
        )


def _blends(loop: Loop, value: Value, h: Value) -> Iterator[tuple[Value, Value]]:
    """(z, c) where the value is `z * h + (1 - z) * c`, or `c + z * (h - c)`."""
    for first, second in _terms(value):
        z = _factor_beside(first, h)
        for one, other in _factors(second):
            match operands(one, "Sub"):
                case [whole, share] if share == z and is_number(loop.outside(whole), 1):
                    yield share, other
                case [old, new] if old == h and new == first:
                    yield other, first


def _resets(
    loop: Loop, terms: Sum, h: Value
) -> Iterator[tuple[Value, tuple[Gate, Value | None] | None, list[Part] | None]]:
    """The ways to read a GRU's candidate: r, the gate, and the biases that r multiplies if it follows the product."""
    for product in terms.products:
        if (r := _factor_beside(product.source, h)) is not None:
            yield r, terms.gate(product.source), None
    if len(terms.multiplied) != 1:
        return
    for r, scaled in permutations(terms.multiplied[0]):
        inner = Sum.of(loop, scaled)
        if inner is None or inner.multiplied or [each.source for each in inner.products] != [h]:
            continue
        if terms.is_precomputed or not inner.is_precomputed:
            whole = Sum(loop)
            whole.products, whole.biases = terms.products + inner.products, terms.biases
            whole.is_precomputed = terms.is_precomputed
            yield r, whole.gate(h), inner.biases

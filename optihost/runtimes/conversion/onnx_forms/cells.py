"""The loop of an LSTM or a GRU as ONNX's one op, with any initial state, and a mask of any pattern."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optihost import shapes
from optihost.composites import Gate, Gru, Loop, Lstm, Part, State
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Value
from optihost.ir.graph.identities import origin
from optihost.ops.facts import Size
from optihost.runtimes.conversion.onnx_forms import marks

Dim = int | Size | None


class _Unfit(Exception):
    """The loop does something that the op has no place for, so it stays a loop."""


def fused(loop: Loop) -> dict[Value, Value]:
    """For each result of the loop that is used, what can take its place. Empty if the loop has to stay."""
    cells: list[Lstm | Gru] = [*Lstm.within(loop), *Gru.within(loop)]
    if not cells:
        return {}
    fusion = _Fusion(loop)
    try:
        for cell in sorted(cells, key=lambda cell: cell.output.node.position):
            fusion.add(cell)
        return fusion.results()
    except _Unfit:
        fusion.build.discard()
        return {}


def _is_zeros(value: Value) -> bool:
    node = origin(value).node
    array = node.inputs[1].constant if node.op == "Fill" else origin(value).constant
    return node.op == "ZerosLike" or (array is not None and not array.any())


def _number(count: Value) -> Dim:
    """`dynamic_rnn` writes its limit n as `min(n, max(1, n))`."""
    if count.node.op == "Minimum":
        first, second = map(origin, count.node.inputs)
        if second.node.op == "Maximum" and first in map(origin, second.node.inputs):
            count = first
    return (count.fact.elements or (None,))[0]


class _Fusion:
    def __init__(self, loop: Loop) -> None:
        self._loop, self.build = loop, loop.node.graph.builder(loop.node)
        self._stacked: dict[Value, Value] = {}
        """For a value of the body, its values in all steps."""
        self._finals: dict[Value | None, Value] = {}
        self._sizes: dict[Value, tuple[Dim, ...]] = {}
        """The shapes of the stacked values, which nothing infers through an ONNX op."""

    def add(self, cell: Lstm | Gru) -> None:
        build, hidden = self.build, cell.hidden
        states = [hidden, cell.cell] if isinstance(cell, Lstm) else [hidden]
        x = self._stacked[cell.x] if cell.x in self._stacked else self._sequence(cell.x)
        shape, state_shape = self._sizes.get(x) or x.shape or (), hidden.initial.shape or ()
        if x.dtype is not DType.float32 or (len(shape), len(state_shape)) != (3, 2) or not _share_a_mask(states):
            raise _Unfit
        (length, batch, depth), units = shape, state_shape[1]
        if not (isinstance(depth, int) and isinstance(units, int) and depth and units):
            raise _Unfit
        kept = self._kept_steps(hidden, x, length)
        x, kept, initials, batch = self._with_one_batch(x, batch, kept, [each.initial for each in states], units)

        lengths = counts = None
        if kept is not None:
            ones = build.Cast(kept, DstT=DType.int32)
            x, lengths, counts = self._kept_first(x, kept, depth), build.Sum(ones, 0), build.Cumsum(ones, 0)
        starts = [None if _is_zeros(each) else build.ExpandDims(each, 0) for each in initials]
        weights, peepholes, attrs = self._weights(cell, depth, units)
        y, *ends = marks.onnx_node(
            build,
            "LSTM" if isinstance(cell, Lstm) else "GRU",
            [x, *weights, lengths, *starts, *peepholes],
            [(length, 1, batch, units), *[(1, batch, units)] * len(states)],
            hidden_size=units,
            **attrs,
        )
        y = build.Squeeze(y, squeeze_dims=[1])
        steps = None if isinstance(length, int) and length else marks.size_of(build, x, 0)
        taken = steps if lengths is None else build.ExpandDims(lengths, 1)
        for state, initial, end in zip(states, initials, ends, strict=True):
            end = build.Squeeze(end, squeeze_dims=[0])
            self._finals[state.final] = end if taken is None else build.SelectV2(build.Greater(taken, 0), end, initial)
        if counts is None or kept is None:
            self._stacked[cell.output], self._sizes[y] = y, (length, batch, units)
        else:
            self._add_masked(cell, self._spread(y, initials[0], counts, units), kept, counts)

    def _add_masked(self, cell: Lstm | Gru, outputs: Value, kept: Value, counts: Value) -> None:
        """A masked step gives the state, or zeros, or the last output, which Keras keeps in a variable of its own."""
        build, hidden = self.build, cell.hidden
        self._stacked[hidden.following] = outputs
        for state in self._loop.states:
            if state != hidden and state.update == cell.output and _share_a_mask([hidden, state]):
                if not _is_zeros(state.initial):
                    raise _Unfit
                has_begun = build.ExpandDims(build.Greater(counts, 0), 2)
                self._stacked[state.following] = build.SelectV2(has_begun, outputs, 0.0)
        for node in cell.output.users:
            if node.op == hidden.following.node.op and not hidden.holds_on and node.output not in self._stacked:
                condition, output, filler = map(origin, node.inputs)
                is_masked = self._untiled(condition) == self._untiled(hidden.mask) and output == cell.output
                if is_masked and _is_zeros(self._loop.outside(filler)):
                    self._stacked[node.output] = build.SelectV2(build.ExpandDims(kept, 2), outputs, 0.0)

    def results(self) -> dict[Value, Value]:
        loop, build = self._loop, self.build
        found = {old: new for old, new in self._finals.items() if old is not None}
        found |= {each.final: each.initial for each in loop.invariants if each.final}
        for state in loop.states:
            if state.final and state.final not in found and state.following in self._stacked:
                found[state.final] = self._last(self._stacked[state.following])
        stacks = set()
        for collection in loop.collections:
            stacked = self._stacked.get(origin(collection.item))
            if stacked is None or not (collection.keeps_last or self._is_length(collection.size, loop.limits[0])):
                raise _Unfit
            found[collection.stacked] = build.ExpandDims(self._last(stacked), 0) if collection.keeps_last else stacked
            stacks.add(collection.stacked.node)
        if any(each not in found and not stacks.issuperset(each.users) for each in loop.node.outputs):
            raise _Unfit
        return found

    def _last(self, stacked: Value) -> Value:
        return self.build.StridedSlice(stacked, [-1], [0], [1], shrink_axis_mask=1)

    def _is_length(self, count: Value, other: Value) -> bool:
        return _number(count) is not None and _number(count) == _number(other)

    def _read(self, value: Value | None) -> tuple[Value, Dim]:
        """The tensor, steps first, of which each step reads this value, and its length."""
        loop = self._loop
        read = None if value is None else loop.sequence(value)
        if read is None or read[0].node.function != loop.node.function or read[0].shape is None:
            raise _Unfit
        sequence, axis = read
        shape = sequence.shape or ()
        return self.build.Transpose(sequence, [1, 0, *range(2, len(shape))]) if axis else sequence, shape[axis]

    def _sequence(self, value: Value | None) -> Value:
        """The same, if the loop takes all of its steps."""
        sequence, length = self._read(value)
        if length is None or any(_number(limit) != length for limit in self._loop.limits):
            raise _Unfit
        return sequence

    def _untiled(self, mask: Value | None) -> Value | None:
        """Keras repeats a row's mask for each unit."""
        if mask is not None and mask.node.op == "Tile":
            repeats = self._loop.outside(mask.node.inputs[1]).fact.elements
            if repeats and repeats[0] == 1:
                return origin(mask.node.inputs[0])
        return mask

    def _kept_steps(self, state: State, x: Value, length: Dim) -> Value | None:
        """For each step and row, whether the cell runs."""
        if state.mask is None:
            return None
        kept, own_length = self._read(self._untiled(state.mask))
        shape = kept.shape or ()
        if own_length != length:  # as when it is an input. The loop reads its first steps, and fails if it is too short
            steps = self.build.Range(0, marks.size_of(self.build, x, 0), 1)
            kept = self.build.GatherNd(kept, self.build.ExpandDims(steps, 1))  # a Gather would become a lenient Slice
        if len(shape) == 3 and shape[2] == 1:
            kept = self.build.Squeeze(kept, squeeze_dims=[2])
        elif len(shape) != 2 or state.following.node.op != "Select":
            raise _Unfit
        return self.build.LogicalNot(kept) if state.holds_on else kept

    def _with_one_batch(
        self, x: Value, batch: Dim, kept: Value | None, initials: list[Value], units: int
    ) -> tuple[Value, Value | None, list[Value], Dim]:
        """The loop broadcasts a batch of one, which the op does not."""
        build = self.build
        if any((each.shape or ())[1:] != (units,) for each in initials):
            raise _Unfit
        places = [*((each, 0) for each in initials), *([(kept, 1)] if kept else [])]
        others = [(each, axis) for each, axis in places if not shapes.same([(each.shape or ())[axis]], [batch])]
        if not others:
            return x, kept, initials, batch
        depth = (self._sizes.get(x) or x.shape or ())[2]
        for each, axis in others:
            x = marks.expanded(build, x, [marks.size_of(build, each, axis), 1], [None, None, depth])
        rows = marks.size_of(build, x, 1)
        initials = [marks.expanded(build, each, [rows, 1], [None, units]) for each in initials]
        return x, kept and marks.expanded(build, kept, [rows], [None, None]), initials, None

    def _rows(self, stacked: Value, steps: Value, width: int) -> Value:
        """For each step and row, that row of another step."""
        build = self.build
        batch = marks.size_of(build, steps, 1)
        places = build.AddV2(build.Mul(steps, batch), build.Range(0, batch, 1))
        return build.GatherV2(build.Reshape(stacked, [-1, width]), places, 0)

    def _kept_first(self, x: Value, kept: Value, depth: int) -> Value:
        """The op knows only lengths, so each row's kept steps move to the front, in their order."""
        build = self.build
        length = marks.size_of(build, kept, 0)
        bonus = build.Mul(build.Cast(build.Transpose(kept, [1, 0]), DstT=DType.int32), length)
        ranks = build.Cast(build.Sub(bonus, build.Range(0, length, 1)), DstT=DType.float32)
        return self._rows(x, build.Transpose(build.node("TopKV2", ranks, length).outputs[1], [1, 0]), depth)

    def _spread(self, packed: Value, initial: Value, counts: Value, units: int) -> Value:
        """For each step, the state after the last kept step up to it."""
        return self._rows(self.build.ConcatV2([self.build.ExpandDims(initial, 0), packed], 0), counts, units)

    def _weights(self, cell: Lstm | Gru, depth: int, units: int) -> tuple[list[Array], list[Array], dict[str, Any]]:
        """The op's W, R and B, its peepholes if it has any, and its other attributes."""
        gates: Sequence[Gate]
        inner: Sequence[Part]
        if isinstance(cell, Lstm):
            gates, inner, attrs = (cell.input_gate, cell.output_gate, cell.forget_gate, cell.candidate), (), {}
        else:
            gates, attrs = (
                (cell.update_gate, cell.reset_gate, cell.candidate),
                {"linear_before_reset": int(cell.reset_after)},
            )
            inner = cell.recurrent_biases
        kernel = np.concatenate([self._array(gate.kernel, (depth, units)).T for gate in gates])
        recurrent = np.concatenate([self._array(gate.recurrent, (units, units)).T for gate in gates])
        biases = [
            self._sum(parts, units) for parts in (*(gate.biases for gate in gates), *[()] * (len(gates) - 1), inner)
        ]
        peepholes = np.concatenate([self._sum([gate.peephole] if gate.peephole else [], units) for gate in gates[:3]])
        return (
            [kernel[None], recurrent[None], np.concatenate(biases)[None]],
            [peepholes[None]] if peepholes.any() else [],
            attrs,
        )

    def _array(self, part: Part | None, *allowed: tuple[int, ...]) -> Array:
        whole = None if part is None else self._constant(part.value)
        array = None if part is None or whole is None else part.of(whole)
        if array is None or array.shape not in allowed:
            raise _Unfit
        return array

    def _constant(self, value: Value) -> Array | None:
        """Keras cuts its weights apart in every step."""
        value = self._loop.outside(value)
        if value.constant is not None or not self._loop.is_invariant(value):
            return value.constant
        arrays = [array for each in value.node.inputs if (array := self._constant(each)) is not None]
        results = value.node.graph.evaluate(value.node, arrays) if len(arrays) == len(value.node.inputs) else None
        return None if results is None else results[value.port]

    def _sum(self, parts: Sequence[Part], units: int) -> Array:
        total = np.zeros(units, np.float32)
        for part in parts:
            total += self._array(part, (), (units,), (1, units)).reshape(-1)
        return total


def _share_a_mask(states: Sequence[State]) -> bool:
    return len({(each.mask, each.holds_on) for each in states}) == 1

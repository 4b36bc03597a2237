"""Run many steps of an LSTM in one op, TensorFlow's block kernel.

The kernel keeps seven tensors for each step. So unless the sizes are fixed and small, a loop gives it as many steps at
a time as fit in a megabyte, which for a small request is all of them.

It takes float32 loops with constant weights, as a While or as v1 nodes: in either direction, stacked, with initial and
returned states, peepholes, and a mask or lengths. Under a mask each row's unmasked steps are moved to the front, so
the mask may have any pattern and the kernel stops after the longest row. The op has no place for other activations, a
projection or a clipped cell, and a model that can still be trained stays as it is.

Before:
    x = Placeholder(dtype=float32, shape=<5, 1, 2>)
    start = Placeholder(dtype=float32, shape=<1, 2>)
    loop = StatelessWhile(int32[]{0}, x, start, start, cond=&more, body=&step)
    y = Neg(loop:2)
    def more(t: int32, xs: float32, h: float32, c: float32):
        r = Less(t, int32[]{5})
        return r
    def step(t: int32, xs: float32, h: float32, c: float32):
        now = GatherV2(xs, t, int32[]{0})
        both = ConcatV2(now, h, int32[]{1})
        product = MatMul(both, float32[4, 8]{0.5})
        gates = Split(int32[]{1}, product, num_split=4)
        i = Sigmoid(gates)
        f = Sigmoid(gates:1)
        g = Tanh(gates:2)
        o = Sigmoid(gates:3)
        kept = Mul(f, c)
        added = Mul(i, g)
        new_c = AddV2(kept, added)
        squashed = Tanh(new_c)
        new_h = Mul(o, squashed)
        later = AddV2(t, int32[]{1})
        return later, xs, new_h, new_c
After:
    x = Placeholder(dtype=float32, shape=<5, 1, 2>)
    start = Placeholder(dtype=float32, shape=<1, 2>)
    count = Cast(int32[]{5}, DstT=int64)
    w = Const(float32[4, 8]{0.5})
    b = Const(float32[8]{0.0})
    all = BlockLSTMV2(count, x, start, start, w, float32[2]{0.0}, float32[2]{0.0}, float32[2]{0.0}, b)
    last = StridedSlice(all:6, int32[1]{-1}, int32[1]{0}, int32[1]{1}, shrink_axis_mask=1)
    y = Neg(last)
"""

from typing import NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Value
from optihost.composites import Lstm, State

from ._chunks import fits_at_once, run_in_chunks
from ._loops import replace_loop, rewritable_loops
from ._needs import is_used
from ._steps import AllSteps
from ._weights import Weights, gate_weights

_KERNEL_OUTPUTS = 7


def optihost_optimize(graph: Graph, item: Item) -> None:
    for loop in rewritable_loops(graph, item):
        if not (cells := Lstm.within(loop)):
            continue
        for in_chunks in (False, True):
            steps = AllSteps(loop, assumes_fit=True, in_chunks=in_chunks)
            fusion = _Fusion(steps)
            results = fusion.results() if all(map(fusion.add, cells)) else None
            if results is not None and (in_chunks or fits_at_once(steps)):
                _replace(steps, results)
                break
            steps.build.discard()


def _replace(steps: AllSteps, results: dict[Value, Value]) -> None:
    node = steps.loop.node
    # The trial takes back a new loop's functions if the editor refuses.
    with node.graph.trial() as trial, node.graph.edit("block_lstm", node, same_values=False) as edit:
        if (whole := run_in_chunks(edit, steps, results)) is not None:
            replace_loop(edit, steps.loop, whole)
            if edit.commit():
                trial.keep()
    steps.build.discard()


class _Mask(NamedTuple):
    """The condition of a Select in the body, and its value in the steps that are left out."""

    condition: Value
    holds_on: bool


class _Fusion:
    """The block kernels for the cells of one loop."""

    def __init__(self, steps: AllSteps) -> None:
        self._steps, self.build = steps, steps.build
        self._given: dict[State, Value] = {}
        self._initials: dict[State, Value] = {}
        """The initial states as the kernel gets them: the given ones, broadcast to one batch size."""
        self._unmasked: dict[tuple[Value | None, _Mask | None], Value] = {}
        """Stacked values that are right only in the steps that a mask leaves."""
        steps.stack_counters()
        steps.advance()

    def add(self, lstm: Lstm) -> bool:
        steps, build, states = self._steps, self.build, (lstm.cell, lstm.hidden)
        mask = _mask_of(lstm.hidden)
        x = self._unmasked.get((lstm.x, mask)) or (lstm.x and steps.stacked.get(lstm.x))
        kept = None if mask is None else self._kept_steps(mask, lstm.hidden)
        if x is None or x.dtype is not DType.float32 or len(x.shape or ()) != 3 or _mask_of(lstm.cell) != mask:
            return False
        gates = (lstm.input_gate, lstm.forget_gate, lstm.candidate, lstm.output_gate)
        weights = gate_weights(steps, gates, x, lstm.hidden.initial)
        if weights is None or (mask is not None and kept is None):
            return False
        # Keras keeps the last unmasked output in a variable of its own.
        others = [each for each in steps.loop.states if each.update == lstm.output and each != lstm.hidden]
        others = [each for each in others if _mask_of(each) == mask]
        initials = [steps.start(steps.initial_value(each.initial)) for each in (*states, *others)]
        if any((each.shape or ())[1:] != weights[0].bias.shape for each in initials):
            return False
        self._given.update(zip((*states, *others), initials, strict=True))
        x, initials = _with_one_batch(build, x, initials, kept)
        self._initials.update(zip((*states, *others), initials, strict=True))
        if kept is None:
            cells, hiddens = _block(build, steps.count, x, initials, weights)
        else:
            x, longest, places = _close_gaps(build, x, kept)
            cells, hiddens = _block(build, longest, x, initials, weights)
        steps.copies[hiddens] = _KERNEL_OUTPUTS
        for state, initial in zip((*states, *others), initials, strict=True):
            stacked = cells if state == lstm.cell else hiddens
            steps.stacked[state.following] = stacked if kept is None else _spread(build, stacked, initial, places)
        if mask is not None:
            self._unmasked[lstm.output, mask] = steps.stacked[lstm.hidden.following]
            self._mask_outputs(lstm, mask, kept)
        steps.advance()
        return True

    def _kept_steps(self, mask: _Mask, state: State) -> Value | None:
        """For each step and row, whether the cell runs."""
        stacked = self._steps.stacked.get(mask.condition)
        shape = () if stacked is None else stacked.shape or ()
        if len(shape) == 3 and shape[2] == 1:
            stacked = self.build.Squeeze(stacked, squeeze_dims=[2])
        elif len(shape) != 2 or state.following.node.op != "Select":
            return None
        return self.build.LogicalNot(stacked) if mask.holds_on else stacked

    def _mask_outputs(self, lstm: Lstm, mask: _Mask, kept: Value | None) -> None:
        """Stack each Select that puts a filler in the place of the masked outputs."""
        steps, build = self._steps, self.build
        for node in lstm.output.users:
            if node.op != lstm.hidden.following.node.op or node.output in steps.stacked:
                continue
            condition, output, filler = node.inputs if not mask.holds_on else (node.inputs[i] for i in (0, 2, 1))
            if (condition, output) == (mask.condition, lstm.output) and filler in steps.fixed:
                filler = steps.fixed[filler]
                if filler.shape is not None and len(filler.shape) <= 2:
                    outputs = steps.stacked[lstm.hidden.following]
                    steps.stacked[node.output] = build.SelectV2(build.ExpandDims(kept, 2), outputs, filler)

    def results(self) -> dict[Value, Value] | None:
        """A value for all that the loop leaves. None if some of that needs a loop still."""
        steps = self._steps
        results = steps.plain_finals()
        for state in steps.loop.states:
            if state in self._initials:
                last, given = steps.last(steps.stacked[state.following], self._initials[state]), self._given[state]
                is_last = steps.takes_a_step or given == self._initials[state]
                end = last if is_last else _unless_no_step(self.build, steps.count, last, given)
                steps.hand_on(given, end)
                if state.final is not None and is_used(state.final):
                    results[state.final] = end
            elif is_used(state.final):
                return None
        for collection in steps.loop.collections:
            stacked = steps.stacked.get(collection.item)
            if stacked is None or stacked.shape is None:
                return None
            results[collection.stacked] = steps.collected(collection, stacked)
        return results


def _mask_of(state: State) -> _Mask | None:
    return None if state.mask is None else _Mask(state.mask, state.holds_on)


def _with_one_batch(build: Builder, x: Value, initials: list[Value], kept: Value | None) -> tuple[Value, list[Value]]:
    """The loop broadcasts a batch of one, which the kernel does not."""
    places = [(x, 1), *((each, 0) for each in initials), *([] if kept is None else [(kept, 1)])]
    by_size = {(value.shape or ())[axis]: (value, axis) for value, axis in places}
    if len(by_size) == 1:
        return x, initials
    batch, *others = (build.Slice(build.Shape(value), [axis], [1]) for value, axis in by_size.values())
    for other in others:
        batch = build.BroadcastArgs(batch, other)
    depth, units = (x.shape or ())[2], (initials[0].shape or ())[1]
    x = build.BroadcastTo(x, build.ConcatV2([build.Slice(build.Shape(x), [0], [1]), batch, [depth]], 0))
    return x, [build.BroadcastTo(each, build.ConcatV2([batch, [units]], 0)) for each in initials]


def _unless_no_step(build: Builder, count: Value, last: Value, initial: Value) -> Value:
    """A loop that takes no step returns its initial state, which nothing has broadcast."""
    rows, units = build.Neg(build.Minimum(count, 1)), (initial.shape or ())[1]  # a size of -1 takes every row
    stepped = build.Slice(last, [0, 0], build.Pack([rows, units]))
    return build.ConcatV2([stepped, build.Slice(initial, [0, 0], build.Pack([build.Sub(-1, rows), units]))], 0)


def _block(
    build: Builder, count: Value, x: Value, initials: list[Value], weights: list[Weights]
) -> tuple[Value, Value]:
    """The cell states and the hidden states of all steps."""
    depth, units = weights[0].kernel.shape
    # The kernel logs a warning in every call that has an odd size, so it gets one more input or unit that nothing reads.
    # The spare unit copies the last, so that it is NaN only if that is.
    more_inputs, more_units = depth % 2, units % 2

    def widened(array: Array) -> Array:
        return np.concatenate([array, array[..., units - more_units :]], -1)

    def stacked(gate: Weights) -> Array:
        gaps = [np.zeros((rows, units), np.float32) for rows in (more_inputs, more_units)]
        return widened(np.concatenate([gate.kernel, gaps[0], gate.recurrent, gaps[1]]))

    c, h = (build.Pad(each, [[0, 0], [0, 1]]) if more_units else each for each in initials[:2])
    outputs = build.node(
        "BlockLSTMV2",
        build.Cast(count, DstT=DType.int64),
        build.Pad(x, [[0, 0], [0, 0], [0, 1]]) if more_inputs else x,
        c,
        h,
        np.concatenate([stacked(gate) for gate in weights], 1),
        *(widened(weights[index].peephole) for index in (0, 1, 3)),
        np.concatenate([widened(gate.bias) for gate in weights]),
        use_peephole=any(gate.peephole.any() for gate in weights),
    ).outputs
    cells, hiddens = (
        build.Slice(outputs[port], [0, 0, 0], [-1, -1, units]) if more_units else outputs[port] for port in (1, 6)
    )
    return cells, hiddens


def _close_gaps(build: Builder, x: Value, kept: Value) -> tuple[Value, Value, Value]:
    """Move each row's kept steps to the front. Also gives the most that any row has, and the places for `_spread`."""
    shape = build.Shape(x)
    length, batch, _ = build.node("Unpack", shape, num=3).outputs
    counts = build.Cumsum(build.Cast(kept, DstT=DType.int32), 0)
    places = build.AddV2(build.Mul(counts, batch), build.Range(0, batch, 1))
    # Each segment gets at most one row, and a row with a negative number is dropped.
    packed = build.UnsortedSegmentSum(x, build.SelectV2(kept, build.Sub(places, batch), -1), build.Mul(length, batch))
    return build.Reshape(packed, shape), build.Maximum(build.Max(counts, [0, 1]), 0), places


def _spread(build: Builder, packed: Value, initial: Value, places: Value) -> Value:
    """For each step, the state after the last kept step up to it."""
    states = build.ConcatV2([build.ExpandDims(initial, 0), packed], 0)
    return build.GatherV2(build.Reshape(states, [-1, (initial.shape or ())[1]]), places, 0)

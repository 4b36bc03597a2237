"""A GRU's step in fewer ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Value
from optihost.composites import Gru

from ._steps import AllSteps
from ._weights import Weights, gate_weights, vector_sum

_MAX_BLOCK_KERNEL = 1 << 16
"""With more weights for the input than this, one large product before the loop saves more than the fused step does."""


class Shortcut(NamedTuple):
    """Another way to compute a value of a loop's body."""

    operands: list[Value]
    """Values of the body."""
    sequences: list[Value]
    """Values outside, of which each step reads one slice."""
    make: Callable[..., Value]
    """Takes a builder, the operands and the slices."""


def gru_shortcuts(steps: AllSteps) -> dict[Value, Shortcut]:
    """For the outputs of the loop's cells."""
    shortcuts = {}
    shapes = {value: (stacked.shape or ())[1:] for value, stacked in steps.stacked.items()}
    for gru in Gru.within(steps.loop):
        if found := _shortcut(steps, gru, shapes):
            shortcuts[gru.output] = found
            if not gru.reset_after:  # the next cell's input then has this one's batch
                shapes[gru.output] = gru.hidden.initial.shape or ()
    return shortcuts


def _shortcut(steps: AllSteps, gru: Gru, shapes: Mapping[Value, Sequence[object]]) -> Shortcut | None:
    if gru.x is None or gru.output.node.op == "GRUBlockCell" or gru.x.dtype not in (DType.float32, DType.float64):
        return None
    sequence, initial = steps.stacked.get(gru.x), gru.hidden.initial
    weights = gate_weights(steps, (gru.update_gate, gru.reset_gate, gru.candidate), sequence or gru.x, initial)
    if weights is None:
        return None
    if gru.reset_after:
        inner_bias = vector_sum(steps, gru.recurrent_biases, weights[2].bias)
        if sequence is None or inner_bias is None or len(sequence.shape or ()) != 3:
            return None
        return _resetting_after(steps, gru.hidden.current, sequence, weights, inner_bias)
    # The kernel broadcasts nothing, so the input and any mask that could widen the state must have the state's batch.
    operands = [gru.x, *([gru.hidden.mask] if gru.hidden.mask and gru.hidden.following.node.op == "SelectV2" else [])]
    sizes = [shapes.get(each, each.shape or ()) for each in operands]
    if gru.x.dtype is not DType.float32 or any(len(each) != 2 or each[0] != (initial.shape or ())[0] for each in sizes):
        return None
    if sequence is not None and 3 * weights[0].kernel.size > _MAX_BLOCK_KERNEL:
        return None
    update, reset, candidate = weights
    matrices = [np.concatenate([gate.kernel, gate.recurrent]) for gate in (reset, update, candidate)]
    constants = (np.hstack(matrices[:2]), matrices[2], np.hstack([reset.bias, update.bias]), candidate.bias)
    return Shortcut(
        [gru.x, gru.hidden.current], [], lambda build, x, h: build.node("GRUBlockCell", x, h, *constants).outputs[3]
    )


def _resetting_after(steps: AllSteps, h: Value, x: Value, weights: list[Weights], inner_bias: Array) -> Shortcut:
    """The input's products and all biases are summed before the loop, so a step adds one tensor to the state's product."""
    update, reset, candidate = weights
    units, build = len(inner_bias), steps.build
    gates = steps.product(x, np.hstack([update.kernel, reset.kernel]), 2 * units)
    gates = build.Pad(gates, [[0, 0], [0, 0], [0, units]])
    gates = build.BiasAdd(gates, np.hstack([update.bias, reset.bias, inner_bias]))
    proposals = build.BiasAdd(steps.product(x, np.ascontiguousarray(candidate.kernel), units), candidate.bias)
    recurrent = np.hstack([gate.recurrent for gate in weights])

    def make(build: Builder, h: Value, gates: Value, proposal: Value) -> Value:
        z, r, inner = build.node("Split", 1, build.AddV2(build.MatMul(h, recurrent), gates), num_split=3).outputs
        c = build.Tanh(build.AddV2(build.Mul(build.Sigmoid(r), inner), proposal))
        return build.AddV2(build.Mul(build.Sigmoid(z), build.Sub(h, c)), c)

    return Shortcut([h], [gates, proposals], make)

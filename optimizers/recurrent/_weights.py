"""The constant weights of a cell's gates, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optihost import Array, Value
from optihost.composites import Gate, Part

from ._steps import AllSteps


class Weights(NamedTuple):
    kernel: Array
    recurrent: Array
    bias: Array
    peephole: Array


def gate_weights(steps: AllSteps, gates: Sequence[Gate], x: Value, state: Value) -> list[Weights] | None:
    """None unless all are constant, and have the sizes of the input's and the state's last axes."""
    depth, units = ((each.shape or (None,))[-1] for each in (x, state))
    if not (isinstance(depth, int) and isinstance(units, int) and depth and units and len(state.shape or ()) == 2):
        return None
    found = []
    for gate in gates:
        kernel, recurrent = steps.array(gate.kernel), steps.array(gate.recurrent)
        if kernel is None or recurrent is None or (kernel.shape, recurrent.shape) != ((depth, units), (units, units)):
            return None
        bias = vector_sum(steps, gate.biases, recurrent[0])
        peephole = vector_sum(steps, [gate.peephole] if gate.peephole else [], recurrent[0])
        if bias is None or peephole is None:
            return None
        found.append(Weights(kernel, recurrent, bias, peephole))
    return found


def vector_sum(steps: AllSteps, parts: Sequence[Part], like: Array) -> Array | None:
    """The sum of scalars and of vectors with a number for each unit."""
    total = np.zeros_like(like)
    for part in parts:
        array = steps.array(part)
        if array is None or array.shape not in ((), like.shape, (1, *like.shape)):
            return None
        with np.errstate(all="ignore"):
            total = total + array.reshape(-1)
    return total if np.isfinite(total).all() else None

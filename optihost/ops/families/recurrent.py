"""TensorFlow's own kernels for recurrent cells."""

import math

from optihost.ops import sizes
from optihost.ops.facts import Fact, Shape
from optihost.ops.registry import Attrs, Dims, flops_rule, shape_rule


@shape_rule("BlockLSTM", "BlockLSTMV2")
def _all_steps(attrs: Attrs, count: Fact, x: Fact, cell: Fact, *_: Fact) -> list[Shape]:
    return [(*sizes.ranked(x, 3)[:2], sizes.ranked(cell, 2)[1])] * 7


@shape_rule("GRUBlockCell")
def _one_step(attrs: Attrs, x: Fact, hidden: Fact, *_: Fact) -> list[Shape]:
    return [sizes.ranked(hidden, 2)] * 4


@flops_rule("BlockLSTM", "BlockLSTMV2")
def _lstm_flops(attrs: Attrs, result: Dims, count: Dims, x: Dims, *others: Dims) -> int:
    """Four gates, each a product with the input and the state, and about 13 steps to activate and combine them."""
    return (8 * (x[2] + result[2]) + 13) * math.prod(result)


@flops_rule("GRUBlockCell")
def _gru_flops(attrs: Attrs, result: Dims, x: Dims, *others: Dims) -> int:
    return (6 * (x[1] + result[1]) + 11) * math.prod(result)

"""TensorFlow's own kernels for recurrent cells."""

from optihost.ops import sizes
from optihost.ops.facts import Fact, Shape
from optihost.ops.registry import Attrs, shape_rule


@shape_rule("BlockLSTM", "BlockLSTMV2")
def _all_steps(attrs: Attrs, count: Fact, x: Fact, cell: Fact, *_: Fact) -> list[Shape]:
    return [(*sizes.ranked(x, 3)[:2], sizes.ranked(cell, 2)[1])] * 7


@shape_rule("GRUBlockCell")
def _one_step(attrs: Attrs, x: Fact, hidden: Fact, *_: Fact) -> list[Shape]:
    return [sizes.ranked(hidden, 2)] * 4

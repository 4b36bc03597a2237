"""Round each weight to one of a few evenly spaced values. The file keeps its size, and compresses far better.

Flags: --set round_weights.minimum_size=4 --set round_weights.num_steps=2
Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, float32[2, 2]{0, 1, 3, 4})
After:
    x = Placeholder(dtype=float32)
    y = MatMul(x, float32[2, 2]{1, 1, 3, 3})
"""

from dataclasses import dataclass

import numpy as np

from optihost import Array, Graph, Item

from . import _candidates
from ._candidates import FLOAT32, Candidates


@dataclass(frozen=True)
class Options(_candidates.Options):
    minimum_size: int = 16
    """Tensors with fewer elements stay as they are."""
    num_steps: int = 256
    """How many distinct values each tensor may have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.num_steps < 2**31:
            raise ValueError("num_steps must be at least 1, and fit an int32")


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    weights, count = Candidates("round_weights", graph, item, options), options.num_steps
    for node, array, low, high in weights:
        width = np.float32(high - low) / np.float32(count)
        if width < FLOAT32.tiny:
            weights.out_of_range += 1
        elif _has_more_values(array, count):
            buckets = np.minimum(np.floor((array - np.float32(low)) / width), np.float32(count - 1))
            rounded = np.float32(low) + width * (buckets + np.float32(0.5))
            with graph.edit("round_weights", node, same_values=False) as edit:
                edit.change(node, tensor=rounded)
            weights.changed += edit.done
    weights.summarize(f"rounded to {count:,} values each")


def _has_more_values(array: Array, count: int) -> bool:
    """Masks, small tables and weights that are rounded already would lose accuracy for nothing."""
    return len(np.unique(array.flat[: 4 * count])) > count or len(np.unique(array)) > count

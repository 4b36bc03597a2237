"""Store weights in 8 bits with one range for each tensor, as the Graph Transform Tool did.

`int8_weights` is as small and more accurate.

Flags: --set quantize_weights.minimum_size=16
Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, float32[4, 4]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
After:
    x = Placeholder(dtype=float32)
    q = Const(quint8[4, 4]{0, 17, 34, 51, 68, 85, 102, 119, 136, 153, 170, 187, 204, 221, 238, 255})
    w = Dequantize(q, 0.0, 15.0, mode="MIN_FIRST")
    y = MatMul(x, w)
"""

import numpy as np

from optihost import Array, DType, Graph, Item

from ._candidates import FLOAT32, Candidates, Options


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    weights = Candidates("quantize_weights", graph, item, options)
    for node, array, low, high in weights:
        ends = np.float32(min(low, 0)), np.float32(max(high, 0))
        span = float(ends[1] - ends[0])
        if not 255 * float(FLOAT32.tiny) <= span <= float(FLOAT32.max) / 2:
            weights.out_of_range += 1
            continue
        # MIN_FIRST rounds the low end to a whole step, so that zero stays exact.
        scale = np.array([255 / span])  # NumPy 1 would not widen the weights for a scalar
        steps = _rounded(array * scale) - _rounded(ends[0] * scale)
        build = graph.builder(node)
        parts = [
            build.constant(steps.clip(0, 255).astype(np.uint8), DType.quint8, name=f"{node.name}_quantized_const"),
            build.constant(ends[0], name=f"{node.name}_quantized_min"),
            build.constant(ends[1], name=f"{node.name}_quantized_max"),
        ]
        weights.store(node, build, build.Dequantize(*parts, mode="MIN_FIRST"), *parts)
    weights.summarize()


def _rounded(numbers: Array) -> Array:
    """To the nearest integer, and a half away from zero. This overwrites `numbers`."""
    numbers += np.copysign(0.5, numbers)
    return numbers.astype(np.int16)

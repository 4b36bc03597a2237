"""Store weights in 8 bits, with a scale for each channel.

The op that uses a weight says which axis has the channels. Vectors, such as biases, stay in float32.

Flags: --set int8_weights.minimum_size=16
Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, float32[8, 2]{1, 4, 3, 8, 5, 12, 7, 16, 9, 16, 7, 12, 5, 8, 127, 254})
After:
    x = Placeholder(dtype=float32)
    q = Const(int8[8, 2]{1, 2, 3, 4, 5, 6, 7, 8, 9, 8, 7, 6, 5, 4, 127, 127})
    wide = Cast(q, DstT=float32)
    w = Mul(wide, float32[1, 2]{1, 2})
    y = MatMul(x, w)
"""

import numpy as np

from optihost import DType, Graph, Item

from ._candidates import FLOAT32, Candidates, Options
from ._channels import channel_axes


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    weights = Candidates("int8_weights", graph, item, options)
    for node, array, low, high in weights:
        if max(array.shape) == array.size:
            continue
        if not 127 * float(FLOAT32.tiny) <= max(-low, high) <= float(FLOAT32.max) / 2:
            weights.out_of_range += 1
            continue
        channels = channel_axes(node.output, array.ndim)
        others = tuple(axis for axis in range(array.ndim) if axis not in channels)
        # TensorFlow flushes denormal numbers to zero, and a channel of zeros must not be divided by.
        scales = np.maximum(np.abs(array).max(others, keepdims=True) / np.float32(127), FLOAT32.tiny)
        if scales.nbytes + array.size >= array.nbytes:
            continue
        build = graph.builder(node)
        narrow = build.constant(np.rint(array / scales).astype(np.int8), name=f"{node.name}/int8")
        factors = build.constant(scales, name=f"{node.name}/scales")
        weights.store(node, build, build.Mul(build.Cast(narrow, DstT=DType.float32), factors), narrow, factors)
    weights.summarize()

"""Store weights as float16, and cast them back for use. The arithmetic stays in float32.

Flags: --set float16_weights.minimum_size=4
Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, float32[2, 2]{1, 2, 3, 4})
After:
    x = Placeholder(dtype=float32)
    w = Cast(float16[2, 2]{1, 2, 3, 4}, DstT=float32)
    y = MatMul(x, w)
"""

import numpy as np

from optihost import DType, Graph, Item

from ._candidates import Candidates, Options


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    weights, limits = Candidates("float16_weights", graph, item, options), np.finfo(np.float16)
    for node, array, low, high in weights:
        if not float(limits.tiny) <= max(-low, high) <= float(limits.max):
            weights.out_of_range += 1
            continue
        build = graph.builder(node)
        narrow = build.constant(array.astype(np.float16), name=f"{node.name}/float16")
        weights.store(node, build, build.Cast(narrow, DstT=DType.float32), narrow)
    weights.summarize()

"""Write ConcatV2 as the older Concat, which takes its axis first.

Before:
    x = Placeholder(dtype=float32)
    y = ConcatV2(x, x, 1)
After:
    x = Placeholder(dtype=float32)
    y = Concat(1, x, x)
"""

import numpy as np

from optihost import DType, Graph

from ._attributes import editable


def optihost_optimize(graph: Graph) -> None:
    for node in editable(graph, "ConcatV2"):
        if len(node.inputs) < 2:
            continue
        with graph.rewrite("concat", node) as allowed:
            if not allowed:
                continue
            *parts, given = node.inputs
            axis, build = given, graph.builder(node)
            if given.dtype is DType.int64:
                known = None if given.node.is_guarded and not node.loop_depth else given.constant
                axis = build.Cast(given, DstT=DType.int32) if known is None else build.constant(known, DType.int32)
            graph.update(node, op="Concat", inputs=[axis, *parts], attrs={"Tidx": None}, same_values=True)
            if not given.node.use_count:
                graph.dissolve(np.array([given.node.row]))

"""Remove every node's device, so that the model runs wherever it is loaded.

Before:
    x = Placeholder(dtype=float32)
    y = Tanh(x) @ "/device:GPU:0"
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

from optihost import Graph, Item
from optihost.kernels import DEVICE, EMPTY


def optihost_optimize(graph: Graph, item: Item) -> None:
    rows = graph.rows()
    kept = False
    for node in map(graph.node, rows[graph.tables.nodes[rows, DEVICE] != EMPTY]):
        if node.communicates:
            kept = True
        else:
            with graph.edit("device", node) as edit:
                edit.change(node, device="")
    if kept:
        item.warn("clear_devices left collective and replicated ops on their devices: there they would hang or fail")

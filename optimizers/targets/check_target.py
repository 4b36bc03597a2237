"""Warn of the ops that the target's converter will reject. It changes nothing.

Before:
    x = Placeholder(dtype=float32)
    y = Lgamma(x)
After:
    x = Placeholder(dtype=float32)
    y = Lgamma(x)
"""

from optihost import Graph, Item, Node

from ..schedule import scheduled
from ._gelu import gelus_around

_LOOP_OPS = ("Enter", "Exit", "LoopCond", "NextIteration", "TensorArray")
_FLEX = "Convert with tf.lite.OpsSet.SELECT_TF_OPS, or replace it."


optihost_describe = scheduled(__name__, targets=("onnx", "tflite"))


def _where(nodes: list[Node]) -> str:
    return f"node {nodes[0].name!r}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")


def _check_onnx(graph: Graph, item: Item, ops: list[str]) -> None:
    if loops := graph.nodes("LoopCond"):
        item.warn(
            f"tf2onnx fails on most loops made of Switch and Merge ({_where(loops)}). "
            "Start from the SavedModel, or freeze with lower_control_flow=False."
        )
    for op in ops:
        if item.profile.reads(op) or (loops and op.startswith(_LOOP_OPS)):
            continue
        # tf2onnx drops control edges, and with them a node such as an Assert.
        if nodes := [node for node in graph.nodes(op) if node.use_count and node.outputs]:
            item.warn(f"tf2onnx cannot convert {op!r} ({_where(nodes)}), though it may exit as if it had.")


def _has_open_shape(made: Node) -> bool:
    sizes = made.inputs[0].fact.ints
    return sizes is None or min(sizes, default=0) < 0


def _check_tflite(graph: Graph, item: Item, ops: list[str]) -> None:
    for op in ops:
        if graph.signature(op) is None:
            item.warn(f"the TFLite converter does not know the custom op {op!r} ({_where(graph.nodes(op))}).")
        elif not item.profile.reads(op):
            nodes = [node for node in graph.nodes(op) if op not in ("Erf", "Erfc") or not gelus_around(node)]
            if nodes:
                item.warn(f"TFLite has no builtin for {op!r} ({_where(nodes)}). {_FLEX}")
    if lists := list(filter(_has_open_shape, graph.nodes("TensorListReserve", "EmptyTensorList"))):
        item.warn(
            f"the TFLite converter needs a static shape for the elements of a tensor list ({_where(lists)}). "
            "Pin the inputs' sizes, the batch included, with --input-shape."
        )


def optihost_optimize(graph: Graph, item: Item) -> None:
    ops = sorted(graph.op_counts().keys() - graph.functions.keys())
    if item.target == "onnx":
        _check_onnx(graph, item, ops)
    elif item.target == "tflite":
        _check_tflite(graph, item, ops)

"""What the rewrites for TensorFlow's CPU kernels share: where they apply."""

from collections.abc import Iterator

from optihost import Array, DType, Graph, Item, Node, Value

from ..functions._marks import XLA_MARKS


def cpu_nodes(graph: Graph, item: Item, *ops: str) -> Iterator[Node]:
    """The float32 nodes with these ops that a CPU kernel runs: on no other device, and not compiled by XLA."""
    nodes = graph.nodes(*ops)
    compiled = graph.call_graph.compiled if nodes and graph.functions else set()
    for node in nodes:
        if not (node.is_alive and node.is_pure) or node.output.dtype is not DType.float32:
            continue
        if any(map(node.attrs.get, XLA_MARKS)) or (compiled and node.function and node.function.name in compiled):
            continue
        if item.device_types == {"CPU"} or is_placed_on_cpu(node):
            yield node


def is_placed_on_cpu(node: Node) -> bool:
    return "CPU" in node.placement.upper().rpartition("/")[2].split(":")


def own_weights(value: Value) -> Array | None:
    """Constant float32 weights that can be written another way without growing the file."""
    if value.tensor is None or value.node.use_count != 1 or value.tensor.stored_bytes < 4 * value.tensor.size:
        return None
    return value.constant


def is_ungrouped(conv: Node) -> bool:
    """Whether a 2-D convolution has its channels last, and each of its filters provably reads all of them."""
    x, weights = (value.shape for value in conv.inputs[:2])
    if conv.attrs["data_format"] != "NHWC" or not x or not weights or not len(x) == len(weights) == 4:
        return False
    return isinstance(x[3], int) and x[3] == weights[2] != 0

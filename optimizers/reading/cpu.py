"""Which nodes TensorFlow's CPU kernels run, and what those kernels take."""

import functools
from collections.abc import Collection, Iterator

from optihost import DType, Graph, Item, Node

XLA_MARKS = ("_XlaMustCompile", "_XlaCompile", "jit_compile")
"""The attributes that have XLA compile a node or a function."""
WITHOUT_XLA_MARKS = dict.fromkeys((*XLA_MARKS, "_noinline"))
"""As the `attrs` of a change, this removes them, and the `_noinline` that tf.function adds beside them."""


class CpuKernels:
    """Ask it about many nodes: it looks at the whole graph once."""

    def __init__(self, graph: Graph, item: Item) -> None:
        self._graph, self._item = graph, item

    @functools.cached_property
    def _compiled(self) -> Collection[str]:
        return self._graph.call_graph.compiled

    @functools.cached_property
    def _has_only_cpus(self) -> bool:
        return self._item.device_types == {"CPU"}

    def is_compiled(self, node: Node) -> bool:
        """Whether XLA compiles the node, or a function that it calls."""
        names = (*node.called_functions, *([scope.name] if (scope := node.function) else []))
        return any(map(node.attrs.get, XLA_MARKS)) or any(name in self._compiled for name in names)

    def run(self, node: Node) -> bool:
        """Whether one is sure to run a node. If the model uses another device, TensorFlow puts unplaced nodes there."""
        return node.is_alive and (self._has_only_cpus or is_placed_on_cpu(node)) and not self.is_compiled(node)


def cpu_nodes(graph: Graph, item: Item, *ops: str) -> Iterator[Node]:
    """The pure float32 nodes with these ops that a CPU kernel runs."""
    nodes = filter(CpuKernels(graph, item).run, graph.nodes(*ops))
    return (node for node in nodes if node.is_pure and node.output.dtype is DType.float32)


def is_placed_on_cpu(node: Node) -> bool:
    return "CPU" in node.placement.upper().rpartition("/")[2].split(":")


def is_ungrouped(conv: Node) -> bool:
    """Whether a 2-D convolution has its channels last, and each of its filters provably reads all of them."""
    x, weights = (value.shape for value in conv.inputs[:2])
    if conv.attrs["data_format"] != "NHWC" or not x or not weights or not len(x) == len(weights) == 4:
        return False
    return isinstance(x[3], int) and x[3] == weights[2] != 0

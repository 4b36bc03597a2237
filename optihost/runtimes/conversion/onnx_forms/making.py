"""Adds nodes to tf2onnx's graph, in which a value is its name."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tf2onnx import utils
from tf2onnx.graph_builder import GraphBuilder


def graphs(graph: Any) -> Iterator[Any]:
    """tf2onnx's graph, and those inside it."""
    yield graph
    for node in graph.get_nodes():
        for body in (node.get_body_graphs() or {}).values():
            yield from graphs(body)


class Maker:
    """`make("Add", x, y)` gives the sum."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.builder = graph, GraphBuilder(graph)

    def __call__(self, op: str, *inputs: str, **attrs: Any) -> str:
        return str(self.graph.make_node(op, list(inputs), attrs).output[0])

    def constant(self, value: Any, kind: Any = np.int64) -> str:
        return str(self.graph.make_const(utils.make_name("constant"), np.array(value, kind)).output[0])

    def kind(self, value: str) -> np.dtype[Any]:
        kind: np.dtype[Any] = np.dtype(utils.map_onnx_to_numpy_type(self.graph.get_dtype(value)))
        return kind

    def cast(self, value: str, kind: Any) -> str:
        dtype = utils.map_numpy_to_onnx_dtype(np.dtype(kind))
        return value if self.graph.get_dtype(value) == dtype else self("Cast", value, to=dtype)

    def unsqueezed(self, value: str, axes: list[int]) -> str:
        return str(self.builder.make_unsqueeze({"data": value, "axes": axes}))

    def replace(self, node: Any, results: Sequence[str]) -> None:
        ends = list(zip(results, node.output, node.output_shapes, node.output_dtypes, strict=True))
        self.graph.remove_node(node.name)
        for result, name, shape, dtype in ends:
            self.graph.make_node("Identity", [result], outputs=[name], shapes=[shape], dtypes=[dtype])

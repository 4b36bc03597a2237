"""Exact comparisons. tf2onnx orders in float32, to which neighbours above 2**24 are equal, and reads text as numbers."""

from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils
from tf2onnx.graph_builder import GraphBuilder
from tf2onnx.onnx_opset import logical

_SORTED_AS = {
    TensorProto.DOUBLE: TensorProto.DOUBLE,
    TensorProto.INT32: TensorProto.INT32,
    TensorProto.INT64: TensorProto.INT64,
    TensorProto.UINT32: TensorProto.INT64,
    TensorProto.UINT64: TensorProto.UINT64,
}

_cast_for_order, _cast_for_equality = logical._add_cast_to_inputs, logical._add_cast_to_same_type_to_inputs


def _keep_integers(graph: Any, node: Any, kept: list[int], other: int) -> None:
    """Those of 32 bits are widened, because tf2onnx later does so to a loop's counter or its limit, one at a time."""
    is_narrow = graph.get_dtype(node.input[0]) in (TensorProto.INT32, TensorProto.UINT32)
    wide = [TensorProto.INT64, TensorProto.UINT64]
    _cast_for_order(graph, node, kept + wide, TensorProto.INT64 if is_narrow else other)


def _number_texts(graph: Any, node: Any, kept: list[int], other: int) -> None:
    """Equal takes text only from opset 19. So it gets each text's place among the different ones of both operands."""
    if graph.get_dtype(node.input[0]) != TensorProto.STRING:
        _cast_for_equality(graph, node, kept, other)
        return

    def make(op: str, *inputs: str, **attrs: Any) -> str:
        return str(graph.make_node(op, list(inputs), attrs).output[0])

    def constant(value: Any, kind: Any = np.int64) -> str:
        return str(graph.make_const(utils.make_name("texts"), np.array([value], kind)).output[0])

    rows = [make("Reshape", each, constant(-1)) for each in node.input]
    texts = make("Concat", *rows, constant("", object), axis=0)  # never empty
    dtypes = [TensorProto.STRING, TensorProto.INT64, TensorProto.INT64]
    places = graph.make_node("Unique", [texts], output_count=3, shapes=[[-1]] * 3, dtypes=dtypes).output[2]
    cuts = constant(0), make("Shape", rows[0]), constant(-1)
    parts = [make("Slice", places, *cuts[:2]), make("Slice", places, *cuts[1:])]
    numbers = [make("Reshape", part, make("Shape", each)) for part, each in zip(parts, node.input, strict=True)]
    for each in numbers:
        graph.get_node_by_output(each).set_attr("allowzero", 1)
    graph.replace_inputs(node, numbers)


logical._add_cast_to_inputs, logical._add_cast_to_same_type_to_inputs = _keep_integers, _number_texts


def top_k(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """A handler for tf2onnx."""
    (x, k), ends = node.input, list(zip(node.output, node.output_shapes, node.output_dtypes, strict=True))

    def cast(value: str, dtype: int) -> str:
        return (
            value if graph.get_dtype(value) == dtype else str(graph.make_node("Cast", [value], {"to": dtype}).output[0])
        )

    dtype = _SORTED_AS.get(graph.get_dtype(x), TensorProto.FLOAT)
    count = GraphBuilder(graph).make_unsqueeze({"data": cast(k, TensorProto.INT64), "axes": [0]})
    found = graph.make_node(
        "TopK", [cast(x, dtype), count], output_count=2, shapes=node.output_shapes, dtypes=[dtype, TensorProto.INT64]
    )
    graph.remove_node(name)
    for result, (output, shape, wanted) in zip(found.output, ends, strict=True):
        graph.make_node("Identity", [cast(result, wanted)], outputs=[output], shapes=[shape], dtypes=[wanted])

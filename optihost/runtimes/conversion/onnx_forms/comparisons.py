"""Exact comparisons. tf2onnx orders in float32, to which neighbours above 2**24 are equal, and reads text as numbers."""

from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils
from tf2onnx.onnx_opset import logical, math

from optihost.runtimes.conversion.onnx_forms.making import Maker

_SORTED_AS = {"float64": "float64", "int32": "int32", "int64": "int64", "uint32": "int64", "uint64": "uint64"}
_INTEGER_EXTREMES_OPSET = 12

_extreme_of_floats = math.make_min_or_max_op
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
    make = Maker(graph)
    rows = [make("Reshape", each, make.constant([-1])) for each in node.input]
    texts = make("Concat", *rows, make.constant([""], object), axis=0)  # never empty
    dtypes = [TensorProto.STRING, TensorProto.INT64, TensorProto.INT64]
    places = graph.make_node("Unique", [texts], output_count=3, shapes=[[-1]] * 3, dtypes=dtypes).output[2]
    cuts = make.constant([0]), make("Shape", rows[0]), make.constant([-1])
    parts = [make("Slice", places, *cuts[:2]), make("Slice", places, *cuts[1:])]
    numbers = [make("Reshape", part, make("Shape", each)) for part, each in zip(parts, node.input, strict=True)]
    for each in numbers:
        graph.get_node_by_output(each).set_attr("allowzero", 1)
    graph.replace_inputs(node, numbers)


def _extreme(graph: Any, op: str, inputs: list[str], outputs: list[str], shapes: Any = None, dtypes: Any = None) -> Any:
    """A Max or a Min, as tf2onnx writes it for opset 11 and for the ends of a slice."""
    make, (x, y) = Maker(graph), inputs
    if (kind := make.kind(x)).kind == "f":
        return _extreme_of_floats(graph, op, inputs, outputs, shapes, dtypes)
    if graph.opset >= _INTEGER_EXTREMES_OPSET:
        result = make(op, x, y)
    else:
        is_first = make("Greater" if op == "Max" else "Less", x, y)
        result = make.cast(make("Where", is_first, make.cast(x, np.int64), make.cast(y, np.int64)), kind)
    return graph.make_node("Identity", [result], outputs=outputs, shapes=shapes, dtypes=dtypes)


logical._add_cast_to_inputs, logical._add_cast_to_same_type_to_inputs = _keep_integers, _number_texts
math.make_min_or_max_op = _extreme


def clip(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """A handler for tf2onnx. Where the limits cross, TensorFlow gives the lower one, and ONNX's Clip the upper."""
    make, (x, low, high) = Maker(graph), node.input
    limits: list[Any] = [each.get_tensor_value() if each.is_const() else None for each in node.inputs[1:]]
    has_op = graph.opset >= _INTEGER_EXTREMES_OPSET
    if has_op and all(isinstance(each, int | float) for each in limits) and limits == sorted(limits):
        node.type = "Clip"
        return
    for op, limit in ("Min", high), ("Max", low):
        x = make(op, x, limit) if has_op else _extreme(graph, op, [x, limit], [utils.make_name(name)]).output[0]
    make.replace(node, [x])


def top_k(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """A handler for tf2onnx."""
    make, (x, k) = Maker(graph), node.input
    x = make.cast(x, _SORTED_AS.get(make.kind(x).name, np.float32))
    inputs, dtypes = [x, make.unsqueezed(make.cast(k, np.int64), [0])], [graph.get_dtype(x), TensorProto.INT64]
    found = graph.make_node("TopK", inputs, output_count=2, shapes=node.output_shapes, dtypes=dtypes)
    make.replace(node, [make.cast(new, make.kind(old)) for new, old in zip(found.output, node.output, strict=True)])

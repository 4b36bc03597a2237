"""Repairs a loop in which one state takes another's old value.

LiteRT copies a body's results onto its arguments one by one. A result that is itself an argument may be overwritten by
then. The converter removes any copy that the graph has, so one is added to the file.
"""

import copy
from typing import Any

from tensorflow.lite.python import schema_py_generated as schema

from optihost.runtimes.conversion.tflite.files import LiteFile, shape_of


def repaired(content: bytes) -> bytes:
    if schema.Model.GetRootAs(content).SubgraphsLength() == 1:
        return content
    file, is_changed = LiteFile(content), False
    for index in {each.stored.builtinOptions.bodySubgraphIndex for each in file.operators() if each.op == "WHILE"}:
        body = file.model.subgraphs[index]
        changing = {argument for argument, result in zip(body.inputs, body.outputs, strict=True) if argument != result}
        is_changed |= not changing.isdisjoint(body.outputs)
        body.outputs = [_copied(file, body, result) if result in changing else result for result in body.outputs]
    return file.to_bytes() if is_changed else content


def _copied(file: LiteFile, body: Any, source: int) -> int:
    """A reshape to its own shape, which takes a tensor of any type."""
    shape, sizes, result = schema.TensorT(), len(body.tensors), len(body.tensors) + 1
    shape.type, shape.shape = schema.TensorType.INT32, [len(shape_of(body.tensors[source]))]
    body.tensors += [shape, copy.copy(body.tensors[source])]
    measure = file.new_operator(schema.BuiltinOperator.SHAPE, [source], sizes)
    measure.builtinOptionsType, measure.builtinOptions = schema.BuiltinOptions.ShapeOptions, schema.ShapeOptionsT()
    measure.builtinOptions.outType = shape.type
    reshape = file.new_operator(schema.BuiltinOperator.RESHAPE, [source, sizes], result)
    body.operators = [*(body.operators or ()), measure, reshape]
    return result

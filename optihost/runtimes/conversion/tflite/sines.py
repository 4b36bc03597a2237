"""Keeps a sine or a cosine away from XNNPACK, LiteRT's default delegate.

XNNPACK's error is about 2e-11 of the argument, and from 1e8 its results are not even between -1 and 1. LiteRT's own kernel
is right for any number, and takes five times as long. It gets the tensors that have too many axes for XNNPACK.
"""

import math

from tensorflow.lite.python import schema_py_generated as schema

from optihost.runtimes.conversion.tflite.files import FLOAT, LiteFile, Operator, add_copy, listed, shape_of

_AXES = 7


def repaired(content: bytes) -> bytes:
    model = schema.Model.GetRootAs(content)
    codes = {model.OperatorCodes(index).BuiltinCode() for index in range(model.OperatorCodesLength())}
    if codes.isdisjoint((schema.BuiltinOperator.SIN, schema.BuiltinOperator.COS)):
        return content
    file = LiteFile(content)
    for each in [each for each in file.operators() if each.op in ("SIN", "COS")]:
        if (x := each.inputs[0]).type == FLOAT and len(shape_of(x)) < _AXES:
            _add_axes(file, each)
    return file.to_bytes()


def _add_axes(file: LiteFile, sine: Operator) -> None:
    graph, [x], [y] = sine.graph, listed(sine.stored.inputs), listed(sine.stored.outputs)
    ones = [1] * (_AXES - 1)
    before, after = add_copy(graph, y), add_copy(graph, y)
    for tensor in (graph.tensors[before], graph.tensors[after]):
        tensor.shape, tensor.shapeSignature = [*ones, math.prod(shape_of(tensor))], [*ones, -1]
        tensor.name = b"%s/%d" % (tensor.name or b"", graph.tensors.index(tensor))
    flatten = file.new_operator(schema.BuiltinOperator.RESHAPE, [x, file.add_sizes(graph, [*ones, -1])], before)
    sine.stored.inputs, sine.stored.outputs = [before], [after]
    at = graph.operators.index(sine.stored)
    graph.operators[at : at + 1] = [flatten, sine.stored, *file.new_reshape(graph, after, x, y)]

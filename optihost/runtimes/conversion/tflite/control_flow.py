"""Repairs the loops and branches that LiteRT would get wrong. The converter would remove these repairs from a graph."""

import copy
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from optihost.runtimes.conversion.tflite.files import LiteFile, Operator, listed, shape_of


def repaired(content: bytes) -> bytes:
    if schema.Model.GetRootAs(content).SubgraphsLength() == 1:
        return content
    file, repairs = LiteFile(content), {"WHILE": _repair_loop, "IF": _repair_branches}
    changes = [repairs[each.op](file, each) for each in list(file.operators()) if each.op in repairs]
    return file.to_bytes() if any(changes) else content


def _repair_loop(file: LiteFile, loop: Operator) -> bool:
    """LiteRT copies a body's results onto its arguments one by one, so one that is an argument may be gone by then.

    It also takes a state that grows from no row to one for a scalar, whose size is fixed.
    """
    body = file.model.subgraphs[loop.stored.builtinOptions.bodySubgraphIndex]
    changing = {argument for argument, result in zip(body.inputs, body.outputs, strict=True) if argument != result}
    takes_old_value = not changing.isdisjoint(body.outputs)
    body.outputs = [_copied(file, body, result) if result in changing else result for result in body.outputs]
    if starts_empty := any(shape_of(state)[:1] == [0] for state in loop.inputs):
        _open_sizes(file, body)
    return takes_old_value or starts_empty


def _repair_branches(file: LiteFile, choice: Operator) -> bool:
    """Where sizes are fixed, LiteRT has a branch write straight to the outputs of its IF.

    That leaves an output unwritten if the branch has a result twice, or has worked one out from sizes before it runs.
    """
    options = choice.stored.builtinOptions
    for branch in (file.model.subgraphs[index] for index in (options.thenSubgraphIndex, options.elseSubgraphIndex)):
        operators = [each for each in file.operators() if each.graph is branch]
        made = {tensor for each in operators for tensor in each.outputs}
        varying = set(branch.tensors or ()) - made - set(filter(file.is_constant, branch.tensors or ()))
        for each in operators:
            if each.op not in ("SHAPE", "RANK") and not varying.isdisjoint(each.inputs):
                varying.update(each.outputs)
        results = [branch.tensors[index] for index in listed(branch.outputs) if branch.tensors[index] in made]
        if len(varying.intersection(results)) < len(results):
            _open_sizes(file, branch)
            return True
    return False


def _open_sizes(file: LiteFile, graph: Any) -> None:
    """Add an op whose size is known only once it has run. LiteRT then copies each of this subgraph's results."""
    first = len(graph.tensors)
    graph.tensors += [schema.TensorT() for _ in range(3)]
    for tensor in graph.tensors[first:]:
        tensor.type, tensor.shape = schema.TensorType.INT32, [1]
    graph.tensors[first].buffer = file.add_buffer(np.zeros(1, np.int32))
    unique = file.new_operator(schema.BuiltinOperator.UNIQUE, [first], first + 1)
    unique.outputs.append(first + 2)
    unique.builtinOptionsType, unique.builtinOptions = schema.BuiltinOptions.UniqueOptions, schema.UniqueOptionsT()
    graph.operators = [*(graph.operators or ()), unique]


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

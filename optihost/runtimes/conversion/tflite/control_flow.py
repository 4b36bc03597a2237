"""Repairs the loops and branches that LiteRT would get wrong. The converter would remove these repairs from a graph."""

from typing import Any

from tensorflow.lite.python import schema_py_generated as schema

from optihost.runtimes.conversion.tflite.files import LiteFile, Operator, add_copy, listed, shape_of


def repaired(content: bytes) -> bytes:
    if schema.Model.GetRootAs(content).SubgraphsLength() == 1:
        return content
    file, repairs = LiteFile(content), {"WHILE": _repair_loop, "IF": _repair_branches}
    changes = [repairs[each.op](file, each) for each in list(file.operators()) if each.op in repairs]
    return file.to_bytes() if any(changes) else content


def _repair_loop(file: LiteFile, loop: Operator) -> bool:
    """LiteRT copies a body's results onto its arguments one by one, so one that is an argument may be gone by then.

    It also takes a state that goes from no row to one, or from one to none, for a scalar, whose size is fixed.
    """
    body = file.model.subgraphs[loop.stored.builtinOptions.bodySubgraphIndex]
    changing = {argument for argument, result in zip(body.inputs, body.outputs, strict=True) if argument != result}
    takes_old_value = not changing.isdisjoint(body.outputs)
    states = [
        tensor
        for start, argument, result in zip(loop.inputs, body.inputs, body.outputs, strict=True)
        if argument != result
        for tensor in (start, body.tensors[argument], body.tensors[result])
    ]
    body.outputs = [_copied(file, body, result) if result in changing else result for result in body.outputs]
    if may_be_empty := any(map(_may_have_no_row, states)):
        _open_sizes(file, body)
    return takes_old_value or may_be_empty


def _may_have_no_row(tensor: Any) -> bool:
    sizes = listed(tensor.shapeSignature) or shape_of(tensor)
    return sizes[0] <= 0 if sizes else not tensor.hasRank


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
    first = file.add_sizes(graph, [0])
    graph.tensors += [schema.TensorT() for _ in range(2)]
    for tensor in graph.tensors[first:]:
        tensor.type, tensor.shape = schema.TensorType.INT32, [1]
    unique = file.new_operator(schema.BuiltinOperator.UNIQUE, [first], first + 1)
    unique.outputs.append(first + 2)
    unique.builtinOptionsType, unique.builtinOptions = schema.BuiltinOptions.UniqueOptions, schema.UniqueOptionsT()
    graph.operators = [*(graph.operators or ()), unique]


def _copied(file: LiteFile, body: Any, source: int) -> int:
    """A reshape to its own shape, which takes a tensor of any type."""
    result = add_copy(body, source)
    body.operators = [*(body.operators or ()), *file.new_reshape(body, source, source, result)]
    return result

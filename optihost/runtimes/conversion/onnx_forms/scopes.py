"""tf2onnx gives a condition or a branch its operands before it renames its nodes, and so renames an operand too if a
node there has the same name. TensorFlow names the states of a loop alike in its condition and in its body.
"""

from typing import Any

from tf2onnx.onnx_opset import controlflow

_inline, _wire = controlflow.inline_subgraph, controlflow.wire_if_branch


def _named_apart(outer: Any, inner: Any, name: str) -> str:
    if inner.get_node_by_output_in_current_graph(name) is None:
        return name
    shapes, dtypes = [outer.get_shape(name)], [outer.get_dtype(name)]
    return str(outer.make_node("Identity", [name], shapes=shapes, dtypes=dtypes).output[0])


def _inline_condition(outer: Any, inner: Any, scope: str, operands: dict[str, str]) -> Any:
    return _inline(outer, inner, scope, {key: _named_apart(outer, inner, name) for key, name in operands.items()})


def _wire_branch(outer: Any, inner: Any, operands: list[str], *others: Any) -> Any:
    for index, name in enumerate(inner.outputs):
        if name in inner.outputs[:index]:  # it renames only the first of two equal results
            shapes, dtypes = [inner.get_shape(name)], [inner.get_dtype(name)]
            inner.outputs[index] = inner.make_node("Identity", [name], shapes=shapes, dtypes=dtypes).output[0]
    return _wire(outer, inner, [_named_apart(outer, inner, name) for name in operands], *others)


def keep_apart() -> None:
    controlflow.inline_subgraph, controlflow.wire_if_branch = _inline_condition, _wire_branch

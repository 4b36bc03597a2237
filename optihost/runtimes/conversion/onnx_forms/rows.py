"""Gives each row a range of its own, where ONNX Runtime's quantizer has one for a whole tensor.

With one range, a large example would leave the others of its batch only a few levels, and a NaN would spoil them all.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

_AXES_INPUT_OPSET = 18
_TINY = np.float32(1e-30)


def scale_tables(graph: Any, chosen: Collection[str]) -> None:
    """Before quantizing: each row of these lookups' tables is divided by its largest, which is looked up with it."""
    constants = {each.name: each for each in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Gather" or node.name not in chosen:
            continue
        (name, places), result = node.input, node.output[0]
        table = to_array(constants[name])
        axis = next((each.i for each in node.attribute if each.name == "axis"), 0) % table.ndim
        rows, scales = f"{name}/rows_{axis}", f"{name}/scales_{axis}"
        if rows not in constants:
            others = tuple(each for each in range(table.ndim) if each != axis)
            largest = np.maximum(np.abs(table).max(others, keepdims=True), _TINY)
            constants[rows] = from_array(table / largest, rows)
            graph.initializer.extend([constants[rows], from_array(largest, scales)])
        node.input[0], node.output[0] = rows, f"{result}/rows"
        found = make_node("Gather", [scales, places], [f"{result}/scales"], f"{node.name}/scales", axis=axis)
        graph.node.insert(index + 1, make_node("Mul", [*node.output, *found.output], [result], f"{node.name}/scaled"))
        graph.node.insert(index + 1, found)


def scale_inputs(model: Any) -> None:
    """After quantizing: each product's input is scaled row by row, in the request."""
    graph, nodes, steps, factors = model.graph, [], set(), {}
    has_axes_input = next(each.version for each in model.opset_import if not each.domain) >= _AXES_INPUT_OPSET
    constants = {
        "rows/axes": np.array([-1]),
        "rows/tiny": _TINY,
        "rows/step": np.float32(1 / 127),
        "rows/zero": np.uint8(128),
    }

    def add(op: str, inputs: list[str], output: str, **attrs: Any) -> str:
        nodes.append(make_node(op, inputs, [output], output, **attrs))
        return output

    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            [x], (levels, step, _) = node.input, node.output
            sizes = add("Abs", [x], f"{step}/sizes")
            operands, attrs = ([sizes, "rows/axes"], {}) if has_axes_input else ([sizes], {"axes": [-1]})
            largest = add("Max", [add("ReduceMax", operands, f"{step}/found", **attrs), "rows/tiny"], f"{step}/largest")
            add("QuantizeLinear", [add("Div", [x, largest], f"{step}/scaled"), "rows/step", "rows/zero"], levels)
            steps.add(add("Mul", [largest, "rows/step"], step))
        elif node.op_type == "Mul" and node.input[0] in steps:
            factors[node.output[0]] = node.input
        elif node.op_type == "Mul" and node.input[1] in factors:
            # Their product would be as large as the result, and ONNX Runtime would fuse it as if the step were one number.
            step, weight_steps = factors[node.input[1]]
            add("Mul", [add("Mul", [node.input[0], weight_steps], f"{node.output[0]}/rows"), step], node.output[0])
        else:
            if node.op_type == "MatMulInteger":
                node.input[2] = "rows/zero"
            nodes.append(node)
    graph.initializer.extend(from_array(np.asarray(each), name) for name, each in constants.items())
    used = {name for node in nodes for name in node.input}
    for each in [each for each in graph.initializer if each.name in constants and each.name not in used]:
        graph.initializer.remove(each)
    replacement = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(replacement.node)

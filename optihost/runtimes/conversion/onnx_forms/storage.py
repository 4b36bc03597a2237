"""Keeps weights in the file as narrow as the graph stores them.

tf2onnx has to see plain constants, to reorder them. So they are widened first, and narrowed again in the finished model,
wherever that loses nothing. ONNX Runtime widens them once, as it loads the file.
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node

_LEAST_SIZE = 128  # a smaller one saves less than its nodes take
_ROUNDING = 1e-4  # of one step
_OPS = ("Add", "Mul")
_STORED_AS = {"int8": DType.int8, "uint8": DType.quint8, "float16": DType.float16}


def widen(graph: Graph) -> set[DType]:
    """Turn each narrow weight into a constant of float32. Returns the types that they had."""
    found = set[DType]()
    for node in graph.nodes("Cast", "Dequantize"):
        stored = node.inputs[0].dtype
        if stored in (DType.int8, DType.quint8, DType.float16) and node.output.dtype is DType.float32:
            users = node.users
            if _fold(node):
                found.add(stored)
                if stored is DType.int8 and len(users) == 1 and users[0].op == "Mul":
                    _fold(users[0])
    return found


def _fold(node: Node) -> bool:
    arrays = [array for each in node.inputs if (array := each.constant) is not None]
    results = node.graph.evaluate(node, arrays) if len(arrays) == len(node.inputs) else None
    if results is not None:
        attrs = {"dtype": DType.float32, "value": Tensor(results[0])}
        node.graph.update(node, op="Const", inputs=[], attrs=attrs, keep_attrs=False)
    return results is not None


def narrow(graph: Any, types: Collection[DType]) -> None:
    """Narrow the weights of an ONNX graph, and of the graphs inside it."""
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        narrow(attribute.g, types)
    nodes, constants = [], []
    for weight in graph.initializer:
        if weight.data_type != onnx.TensorProto.FLOAT or np.prod(weight.dims) < _LEAST_SIZE:
            continue
        if (found := _narrowed(onnx.numpy_helper.to_array(weight), types)) is None:
            continue
        name, (stored, *operands) = weight.name, found
        steps = [f"{name}/stored", *(f"{name}/step_{index}" for index in range(len(operands))), name]
        weight.CopyFrom(onnx.numpy_helper.from_array(stored, steps[0]))
        nodes.append(onnx.helper.make_node("Cast", steps[:1], steps[1:2], f"{name}/Cast", to=onnx.TensorProto.FLOAT))
        for op, operand, given, made in zip(_OPS[-len(operands) :], operands, steps[1:], steps[2:], strict=False):
            constants.append(onnx.numpy_helper.from_array(operand, f"{name}/{op}_operand"))
            nodes.append(onnx.helper.make_node(op, [given, constants[-1].name], [made], f"{name}/{op}"))
    graph.initializer.extend(constants)
    for node in reversed(nodes):
        graph.node.insert(0, node)


def undo(graph: Any) -> set[DType]:
    """Widen what `narrow` has made of the outermost graph's weights. Returns the types that they had."""
    constants, makers = {each.name: each for each in graph.initializer}, {node.name: node for node in graph.node}
    found = set[DType]()
    for name in [each.removesuffix("/stored") for each in constants if each.endswith("/stored")]:
        if f"{name}/Cast" not in makers:
            continue
        stored = onnx.numpy_helper.to_array(constants[f"{name}/stored"])
        found.add(_STORED_AS[stored.dtype.name])
        array = stored.astype(np.float32)
        graph.node.remove(makers[f"{name}/Cast"])
        for op, apply in zip(_OPS, (np.add, np.multiply), strict=True):
            if operand := constants.get(f"{name}/{op}_operand"):
                array = apply(array, onnx.numpy_helper.to_array(operand))
                graph.node.remove(makers[f"{name}/{op}"])
                graph.initializer.remove(operand)
        constants[f"{name}/stored"].CopyFrom(onnx.numpy_helper.from_array(array, name))
    return found


def _narrowed(array: Array, types: Collection[DType]) -> list[Array] | None:
    """The narrow array, then a term and a factor, as far as they are needed."""
    if not np.isfinite(array).all():
        return None
    if DType.int8 in types:
        for count in range(array.ndim, 0, -1):
            for shared in itertools.combinations(range(array.ndim), count):
                scales = np.maximum(np.abs(array).max(shared, keepdims=True) / np.float32(127), np.finfo("f").tiny)
                if 2 * scales.nbytes <= array.nbytes and (levels := _levels(array, scales)) is not None:
                    return [levels.astype(np.int8), scales]
    step = (array.max() - array.min()) / np.float32(255)
    if DType.quint8 in types and step and (levels := _levels(array, step)) is not None:
        return [(levels - levels.min()).astype(np.uint8), np.asarray(levels.min()), np.asarray(step)]
    with np.errstate(over="ignore"):
        is_half = DType.float16 in types and np.array_equal(half := array.astype(np.float16), array)
    return [half] if is_half else None


def _levels(array: Array, step: Array) -> Array | None:
    """Each value in whole steps. Beside a mask's -1e9, all others would seem to be 0 steps."""
    numbers = array / step
    levels: Array = np.rint(numbers)
    is_whole = np.abs(numbers - levels).max() < _ROUNDING
    return levels if is_whole and np.count_nonzero(levels) == np.count_nonzero(array) else None

"""Reading and changing a TFLite file, as the objects of its schema."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from optihost.io.formats.tensors import Array

_OPS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
FLOAT, HALF, INT8 = schema.TensorType.FLOAT32, schema.TensorType.FLOAT16, schema.TensorType.INT8


class Operator(NamedTuple):
    op: str
    graph: Any
    stored: Any

    @property
    def inputs(self) -> list[Any]:
        """Its tensors, with None for one that is left out."""
        return [None if index < 0 else self.graph.tensors[index] for index in listed(self.stored.inputs)]

    @property
    def outputs(self) -> list[Any]:
        return [self.graph.tensors[index] for index in listed(self.stored.outputs)]


def listed(indices: Any) -> list[int]:
    return [] if indices is None else list(indices)


def shape_of(tensor: Any) -> list[int]:
    """An open size is 1."""
    return [int(size) for size in listed(tensor.shape)]


def add_copy(graph: Any, source: int) -> int:
    """Another tensor of the same type and shape."""
    graph.tensors.append(copy.copy(graph.tensors[source]))
    return len(graph.tensors) - 1


def name_of(tensor: Any) -> str:
    return bytes(tensor.name or b"").decode(errors="replace")


class LiteFile:
    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.convert_bytearray_to_object(content)

    def operators(self) -> Iterator[Operator]:
        """In the order in which each subgraph runs them."""
        for graph in self.model.subgraphs:
            for each in graph.operators or ():
                yield Operator(_OPS[self.model.operatorCodes[each.opcodeIndex].builtinCode], graph, each)

    def is_constant(self, tensor: Any) -> bool:
        return tensor is not None and self.data(tensor) is not None

    def data(self, tensor: Any) -> Array | None:
        """A constant's bytes."""
        data: Array | None = self.model.buffers[tensor.buffer].data
        return data

    def add_buffer(self, array: Array) -> int:
        buffer = schema.BufferT()
        buffer.data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.model.buffers.append(buffer)
        return len(self.model.buffers) - 1

    def new_operator(self, wanted: int, inputs: list[int], result: int, version: int = 1) -> Any:
        """One that is in no subgraph yet."""
        codes = self.model.operatorCodes
        if (wanted, version) not in (known := [(each.builtinCode, each.version) for each in codes]):
            codes.append(code := schema.OperatorCodeT())
            code.builtinCode, code.deprecatedBuiltinCode, code.version = wanted, wanted, version
            known.append((wanted, version))
        added = schema.OperatorT()
        added.opcodeIndex, added.inputs, added.outputs = known.index((wanted, version)), inputs, [result]
        return added

    def add_sizes(self, graph: Any, sizes: list[int]) -> int:
        """A constant vector of int32."""
        graph.tensors.append(tensor := schema.TensorT())
        tensor.type, tensor.shape = schema.TensorType.INT32, [len(sizes)]
        tensor.buffer = self.add_buffer(np.array(sizes, np.int32))
        return len(graph.tensors) - 1

    def new_reshape(self, graph: Any, source: int, like: int, result: int) -> list[Any]:
        """The operators that give `source` the shape of `like`. They are in no subgraph yet."""
        shape, sizes = schema.TensorT(), len(graph.tensors)
        shape.type, shape.shape = schema.TensorType.INT32, [len(shape_of(graph.tensors[like]))]
        graph.tensors.append(shape)
        measure = self.new_operator(schema.BuiltinOperator.SHAPE, [like], sizes)
        measure.builtinOptionsType, measure.builtinOptions = schema.BuiltinOptions.ShapeOptions, schema.ShapeOptionsT()
        measure.builtinOptions.outType = shape.type
        return [measure, self.new_operator(schema.BuiltinOperator.RESHAPE, [source, sizes], result)]

    def add_dequantize(self, graph: Any, source: int, result: int, version: int) -> None:
        """It runs first, so `source` must be a constant."""
        graph.operators.insert(0, self.new_operator(schema.BuiltinOperator.DEQUANTIZE, [source], result, version))

    def to_bytes(self) -> bytes:
        """Without the buffers that no tensor uses any more."""
        used = {tensor.buffer for graph in self.model.subgraphs for tensor in graph.tensors or ()}
        used |= {each.buffer for each in self.model.metadata or ()}
        for index in set(range(len(self.model.buffers))) - used:
            self.model.buffers[index].data = None
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

"""Stores weights as small as the graph did. The converter widens them, so each that fits in fewer bits is put back.

Nothing is rounded here. A DEQUANTIZE restores the floats, once, when the file is loaded.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from optihost.io.formats.tensors import Array
from optihost.runtimes.conversion.tflite.files import FLOAT, HALF, INT8, LiteFile, shape_of

_LEAST_SIZE = 64
"""An op and a tensor take about as many bytes as fewer elements would save."""
_LAST_DIGITS = 1e-6


class _Narrow(NamedTuple):
    array: Array
    quantization: Any = None

    @property
    def version(self) -> int:
        """Of the DEQUANTIZE that reads it."""
        return 3 if self.quantization is None else 2 if len(self.quantization.scale) == 1 else 5


def narrowed(content: bytes, sizes: Collection[int]) -> bytes:
    """`sizes` are the element counts of the graph's small weights. The converter keeps those, though not the names."""
    file = LiteFile(content)
    buffers: dict[tuple[int, ...], int] = {}
    for graph in file.model.subgraphs:
        for index, tensor in enumerate(list(graph.tensors or ())):
            data = file.data(tensor)
            if data is None or tensor.type != FLOAT or len(data) < 4 * _LEAST_SIZE or index in graph.outputs:
                continue
            weights = data.view(np.float32).reshape(shape_of(tensor))
            if (narrow := _narrowest(weights, _LAST_DIGITS if weights.size in sizes else 0.0)) is None:
                continue
            if (key := (tensor.buffer, *shape_of(tensor))) not in buffers:  # several subgraphs may share it
                buffers[key] = file.add_buffer(narrow.array)
            graph.tensors.append(stored := copy.copy(tensor))
            stored.type, stored.name = HALF if narrow.quantization is None else INT8, tensor.name + b"/stored"
            stored.buffer, stored.quantization, tensor.buffer = buffers[key], narrow.quantization, 0
            file.add_dequantize(graph, len(graph.tensors) - 1, index, narrow.version)
    return file.to_bytes()


def _narrowest(weights: Array, slack: float) -> _Narrow | None:
    with np.errstate(all="ignore"):
        for axis, scales, zero in _grids(weights):
            steps = np.rint(weights / scales)
            # One range is widened by a sum, whose last digits are those of its ends.
            size = np.abs(weights) if scales.size > 1 else np.abs(weights).max()
            is_exact = (np.abs(steps * scales - weights) <= slack * size).all()
            if is_exact and steps.min() + zero >= -128 and steps.max() + zero <= 127:
                quantization = schema.QuantizationParametersT()
                quantization.scale, quantization.quantizedDimension = scales.ravel(), axis
                quantization.zeroPoint = np.full(scales.size, zero, np.int64)
                return _Narrow((steps + zero).astype(np.int8), quantization)
        halves = weights.astype(np.float16)
    return _Narrow(halves) if (halves == weights).all() else None


def _grids(weights: Array) -> Iterator[tuple[int, Array, int]]:
    """The axis, the steps and the zero point of each grid that the weights may lie on."""
    tiny = np.finfo(np.float32).tiny
    for axis, count in enumerate(weights.shape):
        if 12 < 12 * count < weights.size:  # a channel's scale and zero point take twelve bytes
            others = tuple(each for each in range(weights.ndim) if each != axis)
            yield axis, np.maximum(np.abs(weights).max(others, keepdims=True) / np.float32(127), tiny), 0
    if 1 < len(levels := np.unique(weights)) <= 256 and np.isfinite(levels).all():
        span = levels[-1] - levels[0]
        step = np.float32(span / np.rint(span / np.diff(levels).min()))
        if np.isfinite(step) and step >= tiny and (lowest := np.rint(min(levels[0], 0) / step)) >= -255:
            yield 0, np.array([step]), -128 - int(lowest)

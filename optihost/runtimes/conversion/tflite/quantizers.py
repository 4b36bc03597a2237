"""The TFLite converter's own ways to compute in 8 bits, for the search that chooses the layers."""

import copy
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.optimize import calibrator

from optihost.errors import InputError
from optihost.runtimes import Refusal
from optihost.runtimes.conversion import to_tflite
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.conversion.tflite.files import FLOAT, INT8, LiteFile, Operator, name_of, shape_of
from optihost.runtimes.conversion.worker import gist
from optihost.runtimes.quantizers import Quantizer, Sample

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")
_BETWEEN_LAYERS = (
    *("ADD", "SUB", "MUL", "MEAN", "AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "LOGISTIC", "TANH", "HARD_SWISH", "SHAPE", "DEPTH_TO_SPACE"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "PAD", "CONCATENATION", "SPLIT", "SLICE", "STRIDED_SLICE"),
)
"""The ops that are in 8 bits if the layer before them is. Others, such as a softmax or a norm's root, lose too much."""


def quantizers(request: GraphRequest | SavedRequest, float_file: Path, samples: Sequence[Sample]) -> list[Quantizer]:
    """Convolutions want calibrated ranges, and so do integer ends. A transformer's rows are scaled in each request."""
    if isinstance(request, GraphRequest) and request.has_ranges and (own := _OwnRanges(request)).layers:
        return [own]
    is_narrowed = isinstance(request, GraphRequest) and request.small_weights
    content = to_tflite.translate(request) if is_narrowed else float_file.read_bytes()
    file = LiteFile(content)
    layers = list(_layers(file, FLOAT))
    # The calibrator crashes in a loop, and cannot run TensorFlow's ops.
    is_plain = len(file.model.subgraphs) == len(file.model.signatureDefs) and not to_tflite.tensorflow_ops(content)
    offered: list[Quantizer] = []
    if is_plain and (request.options.integer_ends or any(each.op in _CONVOLUTIONS for each in layers)):
        offered.append(_Calibrated(request, content, samples))
    in_products = sum(_work(each) for each in layers if each.op in _PRODUCTS)
    has_few_convolutions = 10 * in_products > sum(map(_work, layers))
    if layers and not request.options.integer_ends and (has_few_convolutions or not offered):
        offered.append(_Dynamic(request, content))
    return offered


def _layers(file: LiteFile, dtype: int, more_ops: Collection[str] = ()) -> Iterator[Operator]:
    """The operators with weights of this type."""
    for each in file.operators():
        if each.op in (*_CONVOLUTIONS, *_PRODUCTS, *more_ops):
            weights = each.inputs[_weights_at(each)]
            if file.is_constant(weights) and weights.type == dtype:
                yield each


def _weights_at(layer: Operator) -> int:
    return 0 if layer.op == "GATHER" else 1


def _work(layer: Operator) -> float:
    """Its products, with each open size taken for 1."""
    weights, result = shape_of(layer.inputs[_weights_at(layer)]), shape_of(layer.outputs[0])
    return math.prod(result) if layer.op == "GATHER" else math.prod(weights) * math.prod(result[:-1])


def _named(layers: Sequence[Operator]) -> dict[str, Operator]:
    """A result's name lists all the nodes that were fused into it. The first will do, unless it is taken."""
    named: dict[str, Operator] = {}
    for at, layer in enumerate(layers):
        name = name_of(layer.outputs[0]).partition(";")[0]
        named[f"{name}#{at}" if name in named else name] = layer
    return named


def _write(content: bytes, request: GraphRequest | SavedRequest, path: Path) -> None:
    try:
        to_tflite.write(content, request, path)
    except InputError as error:
        raise Refusal(str(error), False) from None


class _OwnRanges:
    name = "its own ranges"

    def __init__(self, request: GraphRequest) -> None:
        self._request, self._content = request, to_tflite.translate(request, in_8_bits=True)
        file = LiteFile(self._content)
        self.layers: Mapping[str, float] = {
            name: _work(each) for name, each in _named(list(_layers(file, INT8))).items()
        }
        self.unsuited: Mapping[str, str] = dict.fromkeys(
            _named(list(_layers(file, FLOAT))), "it was not trained with ranges"
        )

    def write(self, chosen: Collection[str], path: Path) -> None:
        if len(chosen) < len(self.layers):
            raise Refusal("the converter takes all of a model's ranges or none", False)
        _write(self._content, self._request, path)


class _Calibrated:
    name = "calibrated ranges"

    def __init__(self, request: GraphRequest | SavedRequest, content: bytes, samples: Sequence[Sample]) -> None:
        self._request, self._content, self._samples = request, content, samples
        self._file = LiteFile(content)
        self._layers = _named(list(_layers(self._file, FLOAT)))
        self.layers: Mapping[str, float] = {name: _work(each) for name, each in self._layers.items()}
        self.unsuited: Mapping[str, str] = {}

    @functools.cached_property
    def _calibrated(self) -> bytes:
        measuring = calibrator.Calibrator(calibrator.add_intermediate_tensors(self._content))
        model, signatures = (
            self._file.model,
            {each.signatureKey.decode(): each for each in self._file.model.signatureDefs},
        )
        shapes: dict[str | None, list[list[int]]] = {}
        # The wrapper's own loop sorts inputs by their tensors' numbers, and takes all samples to have the first one's shape.
        for key, values in self._samples:
            signature = signatures[key or ""]
            keys = {each.tensorIndex: each.name.decode() for each in signature.inputs}
            arrays = [np.asarray(values[keys[at]]) for at in model.subgraphs[signature.subgraphIndex].inputs]
            if shapes.get(key) != (sizes := [list(each.shape) for each in arrays]):
                shapes[key] = sizes
                measuring._calibrator.Prepare(sizes, key)
            measuring._calibrator.FeedTensor(arrays, key)
        return bytes(measuring._calibrator.Calibrate())

    def _in_float(self, chosen: Collection[str]) -> list[str]:
        """The results of the other layers and of what follows them. What leads to no 8-bit layer gains nothing in 8 bits."""
        operators = list(self._file.operators())
        is_chosen = {id(each.stored): name in chosen for name, each in self._layers.items()}
        if self._request.options.integer_ends:
            return [name_of(each.outputs[0]) for each in operators if not is_chosen.get(id(each.stored), True)]
        leading: set[Any] = set()
        for each in reversed(operators):
            if is_chosen.get(id(each.stored), each.op in _BETWEEN_LAYERS and not leading.isdisjoint(each.outputs)):
                leading.update(each.inputs)
        in_8_bits: set[Any] = set()
        for each in operators:
            follows = each.op in _BETWEEN_LAYERS and not in_8_bits.isdisjoint(each.inputs)
            if is_chosen.get(id(each.stored), follows and not leading.isdisjoint(each.outputs)):
                in_8_bits.update(each.outputs)
        return [name_of(tensor) for each in operators for tensor in each.outputs if tensor not in in_8_bits]

    def _with_ranges_for_the_rest(self, in_float: set[str]) -> bytes:
        """The quantizer rounds around some ops that it is told to leave. It cannot where it has no range."""
        file = LiteFile(self._calibrated)
        in_8_bits = (each for each in file.operators() if in_float.isdisjoint(map(name_of, each.outputs)))
        needed = {tensor for each in in_8_bits for tensor in (*each.inputs, *each.outputs)}
        for graph in file.model.subgraphs:
            for tensor in set(graph.tensors) - needed:
                if name_of(tensor) in in_float:
                    tensor.quantization = None
        return file.to_bytes()

    def write(self, chosen: Collection[str], path: Path) -> None:
        ends, in_float = tf.as_dtype(self._request.options.integer_ends or "float32"), self._in_float(chosen)
        try:
            ranged = self._with_ranges_for_the_rest(set(in_float))
            content = mlir_quantize(ranged, input_data_type=ends, output_data_type=ends, denylisted_nodes=in_float)
        except (RuntimeError, ValueError) as error:
            raise Refusal(f"TFLite's quantizer says: {gist(str(error))}", False) from None
        _write(content, self._request, path)


class _Dynamic:
    """The converter quantizes all weights or none, so a layer that stays in float gets its own back afterwards."""

    name = "rows scaled in each request"

    def __init__(self, request: GraphRequest | SavedRequest, content: bytes) -> None:
        self._request, self._float = request, LiteFile(content)
        self._content = to_tflite.translate(request, in_8_bits=True)
        named = _named(list(_layers(self._float, FLOAT, ["GATHER"])))
        found = {name_of(each.outputs[0]) for each in _layers(LiteFile(self._content), INT8, ["GATHER"])}
        self._layers = {name: each for name, each in named.items() if name_of(each.outputs[0]) in found}
        self.layers: Mapping[str, float] = {name: _work(each) for name, each in self._layers.items()}
        self.unsuited: Mapping[str, str] = {
            name: "it has too few weights" for name in named if name not in self._layers
        }

    def write(self, chosen: Collection[str], path: Path) -> None:
        others = {name_of(each.outputs[0]): each for name, each in self._layers.items() if name not in chosen}
        file = LiteFile(self._content)
        for layer in list(_layers(file, INT8, ["GATHER"])):
            if original := others.get(name_of(layer.outputs[0])):
                self._restore(file, layer, original)
        read = {tensor for each in file.operators() for tensor in each.inputs}
        for graph in file.model.subgraphs:
            for index, tensor in enumerate(graph.tensors or ()):
                if tensor not in read and index not in graph.outputs:
                    tensor.buffer = 0
        _write(file.to_bytes() if others else self._content, self._request, path)

    def _restore(self, file: LiteFile, layer: Operator, original: Operator) -> None:
        at = _weights_at(layer)
        data = self._float.data(original.inputs[at])
        assert data is not None
        layer.graph.tensors.append(weights := copy.copy(original.inputs[at]))
        weights.buffer = file.add_buffer(data)
        layer.stored.inputs = [*layer.stored.inputs[:at], len(layer.graph.tensors) - 1, *layer.stored.inputs[at + 1 :]]
        if layer.outputs[0].type == INT8:  # the rows of a table are widened by the next op
            [widening] = (each.stored for each in file.operators() if layer.outputs[0] in each.inputs)
            layer.stored.outputs = widening.outputs
            layer.graph.operators.remove(widening)

"""8-bit arithmetic in an ONNX file, by ONNX Runtime's own quantizers.

A convolution gets fixed ranges: the model's own, or else calibrated ones. Each row of a product is scaled in the request,
since a transformer's activations vary too much for a fixed range. Weights have a scale for each channel, and 7 bits,
because a processor without VNNI adds pairs of products in 16 bits.
"""

import collections
import copy
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorData, TensorsData

from optihost.errors import InputError
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes import onnx as runtime
from optihost.runtimes.conversion.onnx_forms import biases, rows, storage
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.conversion.worker import gist
from optihost.runtimes.quantizers import Quantizer, Sample

_WEIGHTS_AT = {"Conv": 1, "MatMul": 1, "Gemm": 1, "Gather": 0, "ConvTranspose": 1, "LSTM": 1, "GRU": 1}
_NO_STANDARD_OP = ("ConvTranspose", "LSTM", "GRU")
_CLIPS = ("Relu", "Clip")
_REARRANGES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "MaxPool")
_LINKS = (*_CLIPS, *_REARRANGES, "Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", "AveragePool", "GlobalAveragePool")
"""Between two 8-bit convolutions, these run in 8 bits too."""
_LEAST_OPSET = 13
_LEAST_WEIGHTS = 256
"""With fewer, a product saves less than it takes to quantize its input."""

Range = tuple[float, float]


def quantizers(request: GraphRequest | SavedRequest, float_file: Path, samples: Sequence[Sample]) -> list[Quantizer]:
    if (request.options.opset or _LEAST_OPSET) < _LEAST_OPSET:
        raise InputError(f"a scale for each channel needs --opset {_LEAST_OPSET} or later")
    return [_Quantizer(float_file, samples)]


class _Quantizer:
    def __init__(self, float_file: Path, samples: Sequence[Sample]) -> None:
        model = onnx.load(float_file)
        self._narrow_types = storage.undo(model.graph)
        if self._narrow_types:
            onnx.save(model, float_file := float_file.with_stem("wide"))
        self._own = _take_own_ranges(model.graph)
        self._model = onnx.shape_inference.infer_shapes(model)
        graph = self._model.graph
        self._weights = {each.name: each for each in graph.initializer}
        self._readers = _readers(graph)
        self._types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
        verdicts = {node.name: self._work_or_reason(node) for node in graph.node}
        self.layers: Mapping[str, float] = {name: each for name, each in verdicts.items() if isinstance(each, int)}
        self.unsuited: Mapping[str, str] = {name: each for name, each in verdicts.items() if isinstance(each, str)}
        self._convolutions = {node.name for node in graph.node if node.op_type == "Conv"}.intersection(self.layers)
        fixed = "the model's own ranges" if self._own else "calibrated ranges"
        self.name = fixed if self._convolutions else "rows scaled in the request"
        self._ranges = {
            name: TensorData(lowest=np.float32(low), highest=np.float32(high))
            for name, (low, high) in self._own.items()
        }
        self._means: Arrays = {}
        if self._convolutions and not self._own:
            program = runtime.load(float_file)
            feeds = [program.feeds(each.values) for each in samples]
            self._ranges = _calibrated(float_file, feeds)
            self._means = biases.input_means(self._model, self._convolutions, feeds)

    def _work_or_reason(self, node: Any) -> int | str | None:
        """A layer's work, or why it stays in float. None for any other node."""
        if node.op_type == "Loop":
            return "it is a loop"
        weights = self._weights.get(node.input[_WEIGHTS_AT[node.op_type]]) if node.op_type in _WEIGHTS_AT else None
        if weights is None or weights.data_type != onnx.TensorProto.FLOAT or len(weights.dims) < 2:
            return None
        size: int = math.prod(weights.dims)
        if node.op_type in _NO_STANDARD_OP:
            return f"ONNX has no 8-bit {node.op_type}"
        if node.op_type == "Conv":
            if self._own and not self._has_own_ranges(node):
                return "the model has no ranges for it"
            places = self._types[node.output[0]].shape.dim[2:] if node.output[0] in self._types else ()
            return size * math.prod(int(each.dim_value) or 1 for each in places)
        if size < _LEAST_WEIGHTS:
            return "it is too small to gain"
        return int(weights.dims[-1]) if node.op_type == "Gather" else size

    def _clip_after(self, node: Any) -> Any:
        """The activation that the node's output range can stand for, if there is one."""
        readers = self._readers[node.output[0]]
        return readers[0] if len(readers) == 1 and readers[0].op_type in _CLIPS else None

    def _has_own_ranges(self, node: Any) -> bool:
        ends = [
            *(name for name in node.input if name and name not in self._weights),
            (self._clip_after(node) or node).output[0],
        ]
        return all(name in self._own for name in ends)

    def write(self, chosen: Collection[str], path: Path) -> None:
        model = copy.deepcopy(self._model)
        fixed, others = self._convolutions.intersection(chosen), sorted(set(chosen) - self._convolutions)
        try:
            if fixed or self._own:
                model = self._with_fixed_ranges(model, fixed)
            if others:
                rows.scale_tables(model.graph, others)
                # It turns each Gemm into a MatMul of another name.
                names = [*others, *(f"{name}_MatMul" for name in others)]
                quantization.quantize_dynamic(
                    model,
                    path,
                    ["MatMul", "Gather"],
                    per_channel=True,
                    reduce_range=True,
                    nodes_to_quantize=names,
                    extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
                )
                model = onnx.load(path)
                rows.scale_inputs(model)
        except (ValueError, RuntimeError, TypeError) as error:
            raise Refusal(f"ONNX Runtime's quantizer says: {gist(str(error))}", False) from None
        storage.narrow(model.graph, self._narrow_types)
        onnx.save(model, path)

    def _with_fixed_ranges(self, model: Any, convolutions: Collection[str]) -> Any:
        nodes, ranges = self._region(convolutions), copy.deepcopy(self._ranges)
        for node in nodes:
            if (clip := self._clip_after(node)) and clip.output[0] in ranges:
                ranges[node.output[0]] = ranges[clip.output[0]]
        means = {name: mean for name, mean in self._means.items() if name in convolutions}
        exact = biases.separate(model.graph, means)
        quantizer = quantization.QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=True,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, ranges),
            nodes_to_quantize=[node.name for node in nodes] or [""],  # none would mean all
            nodes_to_exclude=[],
            op_types_to_quantize=["Conv", *_LINKS],
            extra_options={},
        )
        for name in self._own:  # the model rounds there, whichever layers are chosen
            quantizer.quantize_activation_tensor(name)
        quantizer.quantize_model()
        biases.correct(quantizer.model.model.graph, exact, means)
        quantizer.model.topological_sort()
        return quantizer.model.model

    def _region(self, convolutions: Collection[str]) -> list[Any]:
        """The convolutions with their activations, and the links on the way from one of them to another."""
        nodes = self._model.graph.node
        after, made = [], set[str]()
        for node in nodes:
            if node.name in convolutions or (made.intersection(node.input) and self._can_link(node)):
                after.append(node)
                made.update(node.output)
        region: dict[str, Any] = {}
        for node in reversed(after):
            if node.name in convolutions or any(each.name in region for each in self._readers[node.output[0]]):
                region |= {each.name: each for each in (node, self._clip_after(node)) if each}
        return list(region.values())

    def _can_link(self, node: Any) -> bool:
        if node.op_type not in _LINKS or len(node.output) > 1:
            return False
        if node.op_type in (*_CLIPS, *_REARRANGES):
            return node.output[0] in self._ranges
        return self._has_own_ranges(node) if self._own else node.output[0] in self._ranges


def _readers(graph: Any) -> dict[str, list[Any]]:
    readers = collections.defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


class _Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[Arrays]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def _calibrated(float_file: Path, feeds: Sequence[Arrays]) -> dict[str, Any]:
    calibrator = quantization.create_calibrator(float_file, ["Conv", *_LINKS], float_file.with_stem("calibrating"))
    calibrator.collect_data(_Feeds(feeds))
    return dict(calibrator.compute_data().data)


def _take_own_ranges(graph: Any) -> dict[str, Range]:
    """Take out the pairs of nodes that round a tensor to 8 bits, and return the range of each such tensor."""
    constants, readers = {each.name: each for each in graph.initializer}, _readers(graph)
    makers = {node.output[0]: node for node in graph.node}
    outputs, ranges, taken = {each.name for each in graph.output}, {}, set()
    for node in graph.node:
        if (
            node.op_type != "QuantizeLinear"
            or len(node.input) < 3
            or not all(each in constants for each in node.input[1:])
        ):
            continue
        given, following = node.input[0], readers[node.output[0]]
        step, zero = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:])
        if [each.op_type for each in following] != ["DequantizeLinear"] or step.size > 1:
            continue
        if len(readers[given]) > 1 or given in outputs or given in ranges or given in constants:
            continue
        name = following[0].output[0]
        if given in makers:
            makers[given].output[0] = name
        elif name in outputs:
            continue
        else:
            for reader in readers[name]:
                reader.input[:] = [given if each == name else each for each in reader.input]
            name = given
        levels = np.iinfo(zero.dtype)
        ranges[name] = (step.item() * (levels.min - zero.item()), step.item() * (levels.max - zero.item()))
        taken |= {node.name, following[0].name}
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name in taken:
            del graph.node[index]
    return _spread(graph, ranges)


def _spread(graph: Any, ranges: dict[str, Range]) -> dict[str, Range]:
    """With those of the tensors that only hold the same numbers in another order, as around each convolution."""
    nodes, readers = [node for node in graph.node if node.op_type in _REARRANGES], _readers(graph)
    outputs = {each.name for each in graph.output}
    for node in nodes:
        if node.input[0] in ranges:
            ranges.setdefault(node.output[0], ranges[node.input[0]])
    for node in reversed(nodes):
        if node.output[0] in ranges and len(readers[node.input[0]]) == 1 and node.input[0] not in outputs:
            ranges.setdefault(node.input[0], ranges[node.output[0]])
    return ranges

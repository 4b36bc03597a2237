"""Which layers can compute in 8 bits in TensorFlow, and what the samples or the model's own ranges say of their tensors."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optihost import Array, Graph, Item, Node, Value

from ..reading.cpu import cpu_nodes
from ._onednn_layers import Layer
from .use_onednn import KINDS

MARKS = ("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxArgs")
"""The ops with which a quantization-aware model states the range of a tensor."""
CLIPS = ("Relu", "Relu6")
_KEEPS_RANGE = ("MaxPool", "Pad", "GatherV2", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Identity")

_FEWEST_CHANNELS = 8
_LEAST_WORK = 50_000
"""In multiply-adds for a request. With fewer, the ops around the kernel cost more than it saves."""
_LEAST_TABLE = 1 << 16
_MOST_TERMS = 2**31 // (255 * 127)
_DEEP = 96
"""With fewer terms in each sum, converting to and from float may cost more than the kernel saves."""


class Coding(NamedTuple):
    """A byte `q` stands for `(q - zero) * step`."""

    step: float
    zero: int

    @classmethod
    def between(cls, low: float, high: float) -> "Coding":
        """Zero is one of the levels, so that padding is exact."""
        step = max(max(high, 0) - min(low, 0), 1e-12) / 255
        return cls(step, round(-min(low, 0) / step))

    @property
    def low(self) -> float:
        return -self.zero * self.step

    @property
    def span(self) -> float:
        return 255 * self.step


def marked(node: Node) -> Coding | None:
    """The levels to which a quantization-aware model rounds at this node, if it does."""
    if node.op not in MARKS or not node.is_pure or node.attrs["num_bits"] != 8 or node.attrs["narrow_range"]:
        return None
    low, high = [each.constant for each in node.inputs[1:]] or (node.attrs["min"], node.attrs["max"])
    return Coding.between(float(low), float(high)) if low is not None and high is not None and low <= 0 < high else None


def own_coding(value: Value) -> Coding | None:
    while value.node.op in _KEEPS_RANGE and value.node.is_pure:
        value = value.node.inputs[0]
    return marked(value.node)


def scales_rows(layer: Layer) -> bool:
    """Whether each row of the layer's input gets a range of its own in the request."""
    return layer.is_product and own_coding(layer.x) is None


def key_of(value: Value) -> tuple[str, str]:
    """It names a value in any copy of its graph."""
    return value.node.function.name if value.node.function else "", value.name


def layer_nodes(graph: Graph, item: Item) -> dict[str, Node]:
    """The nodes with weights, in the order in which they run, by the names that the user sees."""
    ops = (*KINDS["convolutions"], *KINDS["depthwise_convolutions"], *KINDS["products"], "Conv3D")
    found = {node for node in cpu_nodes(graph, item, *ops) if len(node.inputs) > 1 and node.inputs[1].tensor}
    found |= set(filter(_is_lookup, cpu_nodes(graph, item, "GatherV2")))
    nodes = [node for node in map(graph.node, graph.order.tolist()) if node in found]
    counts = Counter(node.name for node in nodes)
    return {
        f"{node.function.name}/{node.name}" if node.function and counts[node.name] > 1 else node.name: node
        for node in nodes
    }


def _is_lookup(node: Node) -> bool:
    table, axis = node.inputs[0].tensor, node.inputs[2].constant
    is_wide = table is not None and len(table.shape) == 2 and table.size >= _LEAST_TABLE and table.shape[1] >= 16
    return is_wide and axis is not None and axis == 0 and not node.attrs["batch_dims"]


class _Seen:
    """What is kept of the values of one tensor. It takes the same memory however many there are."""

    def __init__(self) -> None:
        self.low, self.high, self.elements, self.calls = 0.0, 0.0, 0, 0
        self.sums: dict[int, Array] = {}
        """By the number of last elements that a layer multiplies at once."""
        self.peaks: dict[int, float] = {}
        """The same for the largest magnitude of each row, if the layer scales its rows."""

    def add(self, array: Array) -> None:
        self.low, self.high = float(array.min(initial=self.low)), float(array.max(initial=self.high))
        self.elements, self.calls = self.elements + array.size, self.calls + 1
        for depth, sums in self.sums.items():
            sums += array.reshape(-1, depth).sum(0)
        for depth in self.peaks:
            self.peaks[depth] += float(np.abs(array.reshape(-1, depth)).max(1).sum())

    @property
    def is_usable(self) -> bool:
        """With the range of a tensor that was always zero, a layer would ignore its input."""
        return 0 < self.high - self.low < math.inf


class Survey:
    """Runs the model on the calibration samples, if there are any."""

    def __init__(self, graph: Graph, item: Item) -> None:
        nodes = layer_nodes(graph, item)
        self._layers = {
            name: Layer.at(node, True, (*CLIPS, "Add")) for name, node in nodes.items() if node.op != "GatherV2"
        }
        watched = {node.output: _Seen() for node in nodes.values() if node.op == "GatherV2"}
        for layer in filter(None, self._layers.values()):
            ends = [] if layer.is_product else [layer.root.output, *([layer.residual] if layer.residual else [])]
            for value in (layer.x, *ends):
                watched.setdefault(value, _Seen())
            if layer.order == sorted(layer.order):
                watched[layer.x].sums[_depth(layer)] = np.zeros(_depth(layer))
                if scales_rows(layer):
                    watched[layer.x].peaks[_depth(layer)] = 0.0
        for value, array in item.samples(list(watched), held_out=False) if item.has_samples and watched else ():
            watched[value].add(array)
        self._seen = {key_of(value): seen for value, seen in watched.items() if seen.is_usable}
        self._has_samples = item.has_samples
        self._work: dict[str, float] = {}
        self._unsuited: dict[str, str] = {}
        for name, node in nodes.items():
            if reason := self._objection(name, node):
                self._unsuited[name] = reason
            else:
                self._work[name] = self._work_of(name, node)

    def coding(self, value: Value) -> Coding | None:
        seen = self._seen.get(key_of(value))
        return own_coding(value) or (Coding.between(seen.low, seen.high) if seen else None)

    def mean(self, layer: Layer) -> Array | None:
        """Of each channel of the layer's input. If it scales its rows, this is a share of a row's largest magnitude."""
        seen, depth = self._seen.get(key_of(layer.x)), _depth(layer)
        if seen is None or depth not in seen.sums or layer.order != sorted(layer.order):
            return None
        return seen.sums[depth] / (seen.peaks[depth] if scales_rows(layer) else seen.elements / depth)

    def ways(self) -> Iterator[tuple[str, dict[str, float], dict[str, str]]]:
        """The name, the layers and the unsuited ones of each choice that may be the fastest."""
        yield "oneDNN", self._work, self._unsuited
        layers = {name: layer for name in self._work if (layer := self._layers.get(name)) and not layer.is_product}
        inputs = {value for layer in layers.values() for value in (layer.x, layer.residual)}
        shallow = [name for name, each in layers.items() if _terms(each) < _DEEP and each.root.output not in inputs]
        if len(shallow) > len(layers) / 10 and len(shallow) < len(self._work):
            reasons = dict.fromkeys(shallow, "converting its input and its result takes longer than it saves")
            work = {name: amount for name, amount in self._work.items() if name not in reasons}
            yield "oneDNN, deep layers only", work, self._unsuited | reasons

    def _objection(self, name: str, node: Node) -> str:
        layer = self._layers.get(name)
        if node.op != "GatherV2" and (layer is None or any(step.startswith("Gelu") for step in layer.steps)):
            return "TensorFlow has no fast 8-bit kernel for its form"
        if self.coding(layer.x if layer else node.output) is None:
            return "the samples give it no range" if self._has_samples else "the model has no range for its input"
        if not np.isfinite(np.asarray(node.inputs[layer is not None].constant)).all():
            return "its weights are not finite"
        if layer and _depth(layer) < _FEWEST_CHANNELS:
            return "it has too few input channels to gain"
        if layer and _terms(layer) > _MOST_TERMS:
            return "its sums could overflow"
        if layer and not own_coding(layer.x) and self._work_of(name, node) < _LEAST_WORK:
            return "it has too little work to gain"
        return ""

    def _work_of(self, name: str, node: Node) -> float:
        layer = self._layers.get(name)
        value = layer.x if layer else node.output
        seen = self._seen.get(key_of(value))
        sizes = (size for size in value.shape or () if isinstance(size, int))
        elements = seen.elements / seen.calls if seen else math.prod(sizes)
        if layer is None:
            return elements
        positions = elements / _depth(layer) / math.prod(layer.attrs.get("strides", ()))
        return max(positions, 1) * math.prod(_sizes(layer))


def _sizes(layer: Layer) -> tuple[int, ...]:
    sizes = layer.weights.fact.static_shape if isinstance(layer.weights, Value) else layer.weights.shape
    assert sizes is not None
    return sizes


def _terms(layer: Layer) -> int:
    """How many products are summed for one element of the result."""
    return math.prod(_sizes(layer)) // math.prod(layer.units)


def _depth(layer: Layer) -> int:
    return _terms(layer) if layer.is_product else _sizes(layer)[2]

"""How far a quantization-aware model's own rounding moves its answers, found by running it with finer steps.

A runtime that computes in integers ends some values one step off. Its answers then differ by about as much.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification import scales
from optihost.verification.requests import Request
from optihost.verification.results import difference, is_inexact

_QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize")
_WRITTEN_OUT = "_is_quantizer"
"""Marks the Floor of a quantizer that has been written as arithmetic."""
_FINEST = 16
_NUDGE = 1e-4
"""A quantizer with fewer than 8 bits rounds in floats. It ends a step off only where a value is this near to a tie."""
_FIXED_RANGES = {"Softmax": (0.0, 255 / 256), "Sigmoid": (0.0, 255 / 256), "Tanh": (-1.0, 127 / 128)}
_AVERAGES = ("Mean", "AvgPool", "ResizeBilinear")
"""In integers, these results keep the steps of their operand, and those before have a range of their own."""
_KEEP_STEPS = (
    *_AVERAGES,
    "Identity",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "Transpose",
    "MaxPool",
    "Pad",
    "StridedSlice",
)
_MARGIN = 4
"""Rounding moves a value by half a step at most. Each of two runtimes may be a whole step off, in opposite ways."""


class Allowed(NamedTuple):
    """The difference in an output. For integers, both are the share of elements that differ."""

    largest: float
    mean: float


def has_quantizers(original: Subject) -> bool:
    graph = original.meta.graph_def
    bodies = (graph.node, *(each.node_def for each in graph.library.function))
    return any(node.op.startswith(_QUANTIZERS) or _WRITTEN_OUT in node.attr for body in bodies for node in body)


def mean_difference(expected: Array, actual: Array) -> float:
    """Of two arrays with one shape."""
    return float((scales.magnitudes(expected - actual) if is_inexact(expected) else expected != actual).mean())


def _source(node: Node) -> Node:
    """What gives its operand the steps that it has."""
    node = node.inputs[0].node
    while node.op in _KEEP_STEPS:
        node = node.inputs[0].node
    return node


def _disturbed(graph: Graph, nudge: float) -> Graph:
    """Its own quantizers are finer or nudged, and it rounds where only a runtime does."""
    graph = graph.copy()
    own = graph.nodes("Floor", *(op for op in graph.op_counts() if op.startswith(_QUANTIZERS)))
    sources = {
        node: _source(node) for node in graph.nodes(*_FIXED_RANGES, *_AVERAGES) if node.output.dtype is DType.float32
    }
    for node, source in sources.items():
        if node.op in _AVERAGES and any(user.op.startswith(_QUANTIZERS) for user in node.users):
            continue  # it has a range of its own
        is_rounded = source.op.startswith(_QUANTIZERS) and source.attrs.get("num_bits") == 8
        build = graph.builder(node)
        if node.op in _FIXED_RANGES and (is_rounded or source.op == "_Arg" or source.call):
            low, high = _FIXED_RANGES[node.op]
            graph.update(
                node,
                op="FakeQuantWithMinMaxArgs",
                inputs=[build.copy(node, node.inputs).output],
                attrs={"min": low, "max": high},
                keep_attrs=False,
            )
        elif is_rounded and "PerChannel" not in source.op:
            graph.update(
                node,
                op=source.op,
                inputs=[build.copy(node, node.inputs).output, *source.inputs[1:]],
                attrs=dict(source.attrs),
                keep_attrs=False,
            )
    for node in own:
        if node.attrs.get("num_bits", 0) >= 8:
            graph.update(node, attrs={"num_bits": _FINEST})
        elif "num_bits" in node.attrs or node.attrs.get(_WRITTEN_OUT):
            graph.update(node, inputs=[graph.builder(node).Mul(node.inputs[0], 1 + nudge), *node.inputs[1:]])
    return graph


def measure(original: Subject, requests: Sequence[Request]) -> dict[tuple[str | None, str], Allowed]:
    """For each signature's output."""
    if original.index is None or not has_quantizers(original):
        return {}
    endpoints = list({id(each.endpoint): each.endpoint for each in requests}.values())
    allowed: dict[tuple[str | None, str], Allowed] = {}
    for nudge in (_NUDGE, -_NUDGE):
        with (
            loaders.start(loaders.SESSION, original, endpoints) as coarse,
            loaders.start(loaders.SESSION, original.with_graph(_disturbed(original.index, nudge)), endpoints) as fine,
        ):
            for request in requests:
                try:
                    want, got = (call(request.endpoint, request.values) for call in (coarse, fine))
                except Refusal:
                    continue
                for key, array in want.items():
                    if move := difference(array, got[key], 0.0, np.ones(()) if is_inexact(array) else None)[0]:
                        place = request.endpoint.signature, key
                        largest, mean = allowed.get(place, (0.0, 0.0))
                        mean = max(mean, _MARGIN * mean_difference(array, got[key]))
                        allowed[place] = Allowed(max(largest, _MARGIN * move), mean)
    return allowed

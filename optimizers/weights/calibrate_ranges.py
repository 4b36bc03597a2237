"""Measure the range of each layer's activations on sample inputs, and mark it with a FakeQuantWithMinMaxVars.

From these the TFLite converter, with `Optimize.DEFAULT`, makes a model that computes in int8, and needs no representative
dataset. Until then the marks round as int8 will, so `--verify` shows the error to expect from the activations.

It runs the model in TensorFlow, on the inputs of `--verify-inputs`. The marks go on the float32 inputs of convolutions,
products and residual sums, and on their results after any bias and Relu. A tensor that no sample reaches, or that is not
always finite, gets none. Nor does one that has a quantizer already.

Flags: --verify-inputs samples.npz
Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)  # the samples are [-1, 2] and [0, 1]
    product = MatMul(x, float32[2, 1]{1.0, 2.0})
    active = Relu(product)
    y = Neg(active)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    marked_x = FakeQuantWithMinMaxVars(x, -1.0, 2.0)
    product = MatMul(marked_x, float32[2, 1]{1.0, 2.0})
    active = Relu(product)
    marked = FakeQuantWithMinMaxVars(active, 0.0, 3.0)
    y = Neg(marked)
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from optihost import Array, DType, Graph, Item, Node, Trait, Value, composites, ops_with, origin, shapes

_MARK = "FakeQuantWithMinMaxVars"
_QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize")
_DROPPED_BITS = 17  # a histogram's bucket is a float32 without these, so it is narrower than 2% of its value


@dataclass(frozen=True)
class Options:
    method: Literal["minmax", "percentile"] = "minmax"
    """Whether a range holds all the values that were seen, or leaves out the rarest at each end."""
    percentile: float = 99.99
    """For that method: the share of values, in percent, that is not above the range. As many are not below it."""
    bits: int = 8
    """The width of the integers that the marks stand for."""
    batch_size: int = 16
    """How many samples run at once, if the model leaves that open."""

    def __post_init__(self) -> None:
        if not (50 < self.percentile <= 100 and 2 <= self.bits <= 16 and self.batch_size > 0):
            raise ValueError("percentile must be above 50 and at most 100, bits from 2 to 16, and batch_size positive")


class _Range:
    """What is kept of the values of one tensor. It takes the same memory however many there are."""

    def __init__(self, options: Options) -> None:
        self.low, self.high, self._options = 0.0, 0.0, options
        self._counts = np.zeros(2 ** (32 - _DROPPED_BITS), np.int64) if options.method == "percentile" else None

    def add(self, array: Array) -> None:
        self.low, self.high = float(array.min(initial=self.low)), float(array.max(initial=self.high))
        if self._counts is not None:
            buckets = np.ascontiguousarray(array).ravel().view(np.uint32) >> _DROPPED_BITS
            self._counts += np.bincount(buckets, minlength=len(self._counts))

    def limits(self) -> tuple[float, float]:
        """They always include zero, which padding needs to be exact."""
        if self._counts is None or not self._counts.any():
            return self.low, self.high
        used = np.flatnonzero(self._counts).astype(np.uint32)
        outer_edges = (used << _DROPPED_BITS | (1 << _DROPPED_BITS) - 1).view(np.float32)
        order = np.argsort(outer_edges)
        totals = np.cumsum(self._counts[used][order])
        left_out = int(totals[-1] * (100 - self._options.percentile) / 100)
        low, high = outer_edges[order][np.searchsorted(totals, [left_out + 1, totals[-1] - left_out])].tolist()
        return min(max(low, self.low), 0.0), max(min(high, self.high), 0.0)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    ranges = {value: _Range(options) for value in _activations(graph)}
    for value, array in item.samples(list(ranges), options.batch_size):
        ranges[value].add(array)
    rows = []
    for value, seen in ranges.items():
        low, high = seen.limits()
        if np.isfinite([seen.low, seen.high]).all() and low < high:
            rows.append({"tensor": value.name, "min": low, "max": high})
            _mark(value, low, high, options.bits)
    item.figure("Calibrated ranges", rows)


def _activations(graph: Graph) -> list[Value]:
    found: list[Value] = []
    for node in graph.nodes(*ops_with(Trait.PRODUCT | Trait.CONVOLUTION | Trait.ADD)):
        varying = [value for value in node.inputs if not _is_weight(value)]
        is_residual = len(varying) == 2 and shapes.same(*varying)
        if node.is_pure and (is_residual or not node.has(Trait.BINARY)):
            found += [*varying, _end_of_layer(node)]
    return [
        value
        for value in dict.fromkeys(found)
        if value.dtype is DType.float32
        and not any(node.op.startswith(_QUANTIZERS) for node in (origin(value).node, *value.users))
    ]


def _is_weight(value: Value) -> bool:
    """Also one that is rounded, widened or rearranged on its way."""
    while value.node.is_pure and value.node.inputs and not value.node.loop_depth and not _is_stored(value):
        if not all(map(_is_stored, value.node.inputs[1:])):
            return False
        value = value.node.inputs[0]
    return _is_stored(value)


def _is_stored(value: Value) -> bool:
    return value.tensor is not None or value.node.op == "ReadVariableOp"


def _end_of_layer(node: Node) -> Value:
    """An integer kernel adds the bias and applies a Relu before it rounds, so nothing between them is marked."""
    addition, _, activation = composites.Tail.after(node.output, node.output.fact.rank or 1)
    return (activation if activation and activation.op in ("Relu", "Relu6") else addition or node).output


def _mark(value: Value, low: float, high: float, bits: int) -> None:
    node = value.node
    with node.graph.edit("mark_range", node, same_values=False) as edit:
        if value.is_fetched and node.is_pure and len(node.outputs) == 1:
            # The output keeps its name, so the mark takes the node's place.
            copy = edit.build.copy(node, node.inputs, after=node.control_inputs).output
            edit.replace(node, edit.build.node(_MARK, copy, low, high, num_bits=bits))
        else:
            edit.reroute(value, edit.build.node(_MARK, value, low, high, num_bits=bits).output)

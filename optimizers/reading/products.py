"""Convolutions and matrix products, described alike: which axes of the weights meet which axes of input and output."""

import math
from typing import Any, NamedTuple

import numpy as np

from optihost import Array, Equation, Node, Trait, Value, ops_with

TRANSPOSED = ops_with(Trait.TRANSPOSED_CONVOLUTION) - {"DepthwiseConv2dNativeBackpropInput"}
LINEAR_OPS = ops_with(Trait.PRODUCT | Trait.CONVOLUTION) | {"Einsum", *TRANSPOSED}


class Side(NamedTuple):
    """The input or the output of a linear op."""

    rank: int | None
    axes: dict[int, int]
    """For each channel axis, counted from the end, the axis of the weights that it runs along."""
    view: tuple[int, ...]
    """The shape of the weights for that purpose."""

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether a constant of this shape varies only by channel, and leaves the shape of the tensor as it is."""
        return len(shape) <= (self.rank or -min(self.axes, default=0)) and all(
            size == 1 or size == self.size(axis) for axis, size in enumerate(shape, -len(shape))
        )

    def size(self, axis: int) -> int | None:
        return self.view[self.axes[axis]] if axis in self.axes else None

    def bias_axis(self, shape: tuple[int, ...]) -> int | None:
        """The axis along which BiasAdd can add a constant of this shape."""
        if self.rank is None or not 2 <= self.rank <= 5 or len(self.axes) != 1:
            return None
        [axis] = self.axes
        is_vector = all(size == 1 for place, size in enumerate(shape, -len(shape)) if place != axis)
        return axis if is_vector and axis in (-1, 1 - self.rank) else None

    def spread(self, factor: Array) -> Array:
        """An admitted constant, laid out to broadcast against the weights."""
        varying = [axis for axis in range(-factor.ndim, 0) if factor.shape[axis] != 1]
        places = [self.axes[axis] for axis in varying]
        shape = [size if place in places else 1 for place, size in enumerate(self.view)]
        return (factor.squeeze().transpose(np.argsort(places)) if len(places) > 1 else factor).reshape(shape)


class Linear(NamedTuple):
    node: Node
    data: Value
    weights: Value
    before: Side
    after: Side

    def inputs(self, data: Value, weights: Any) -> list[Any]:
        """The node's inputs, with other data and weights."""
        return [self.node.inputs[0], weights, data] if self.node.op in TRANSPOSED else [data, weights]


def read_linear(node: Node) -> Linear | None:
    """The description of a floating-point linear op whose weights have a known shape."""
    inputs, op = node.inputs, node.op
    if op not in LINEAR_OPS or not (node.is_alive and node.is_pure) or len(inputs) != 2 + (op in TRANSPOSED):
        return None
    data, weights, dtype = inputs[2 if op in TRANSPOSED else 0], inputs[1], node.output.dtype
    shape = weights.fact.static_shape if (tensor := weights.tensor) is None else tensor.shape
    if not shape or min(shape) <= 0 or not (dtype.is_float and data.dtype is weights.dtype is dtype):
        return None
    sides = (_convolution if "strides" in node.attrs else _product)(node, shape)
    return sides and Linear(node, data, weights, *sides)


def _convolution(node: Node, shape: tuple[int, ...]) -> tuple[Side, Side] | None:
    rank, layout = len(shape), node.attrs["data_format"]
    if len(layout) != rank or "C" not in layout:
        return None
    channel = layout.index("C") - rank
    inner, outer = Side(rank, {channel: rank - 2}, shape), Side(rank, {channel: rank - 1}, shape)
    if node.op == "DepthwiseConv2dNative":
        return inner, Side(rank, {channel: 2}, (*shape[:2], math.prod(shape[2:])))
    if node.op not in TRANSPOSED:
        return inner, outer
    # With groups, the result has a multiple of the channels that the weights show.
    result = node.output.shape
    is_plain = result is not None and len(result) == rank and result[channel] == shape[-2]
    return (outer, inner) if is_plain else None


def _product(node: Node, shape: tuple[int, ...]) -> tuple[Side, Side] | None:
    terms = Equation.of(node.attrs)
    if not terms.is_product or len(terms[1].replace(".", "")) > len(shape):
        return None
    weights = terms[1].replace(".", "." * (len(shape) - len(terms[1]) + 1))

    def side(labels: str, value: Value) -> Side:
        last = labels.rpartition(".")[2]
        axes = {axis: weights.index(label) for axis, label in enumerate(last, -len(last)) if label in weights}
        return Side(value.fact.rank if "." in labels else len(labels), axes, shape)

    return (side(terms[0], node.inputs[0]), side(terms[2], node.output)) if len(weights) == len(shape) else None


class Contraction(NamedTuple):
    """A product as a transpose of its first operand, a product of two matrices, and a transpose of the result."""

    order: list[int]
    """The axes of the first operand: those that become the rows, and then those that are summed over."""
    rows: int
    """How many become the rows."""
    last_order: list[int]
    """Empty if the result needs no transpose."""


def read_contraction(node: Node) -> Contraction | None:
    """None unless the summed axes come first in the weights, have known sizes, and every other axis is in the result."""
    shape, sizes = node.inputs[0].shape or (), node.inputs[-1].fact.static_shape or ()
    terms = Equation.of(node.attrs).expanded([len(shape), len(sizes)])
    if not terms.is_product or (len(terms[0]), len(terms[1])) != (len(shape), len(sizes)):
        return None
    left, right, result = terms
    rows = "".join(label for label in left if label not in right)
    summed, columns = right[: len(left) - len(rows)], right[len(left) - len(rows) :]
    if not (rows and summed and columns) or sorted(result) != sorted(rows + columns) or not set(summed) <= set(left):
        return None
    if tuple(shape[left.index(label)] for label in summed) != sizes[: len(summed)]:
        return None
    last_order = [] if result == rows + columns else [(rows + columns).index(label) for label in result]
    return Contraction([left.index(label) for label in rows + summed], len(rows), last_order)


def is_dense(node: Node) -> bool:
    """Whether a node multiplies the last axis of its first input by a matrix as it is, and keeps the other axes."""
    terms = Equation.of(node.attrs if node.op in LINEAR_OPS else {})
    if not terms.is_product or len(node.inputs) != 2 or node.inputs[1].fact.rank != 2:
        return False
    left, weights, result = terms[0], terms[1].removeprefix("."), terms[2]
    return len(weights) == 2 and (left, result) == (left[:-1] + weights[0], left[:-1] + weights[1])

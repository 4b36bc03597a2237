"""Convolutions and matrix products, described alike: which axes of the weights meet which axes of input and output."""

import math
from typing import Any, NamedTuple

import numpy as np

from optihost import Array, Node, Trait, Value, ops_with

from ..algebra._operands import transpose_flags

_TRANSPOSED = ops_with(Trait.TRANSPOSED_CONVOLUTION) - {"DepthwiseConv2dNativeBackpropInput"}
LINEAR_OPS = ops_with(Trait.PRODUCT | Trait.CONVOLUTION) | {"Einsum", *_TRANSPOSED}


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
        return [self.node.inputs[0], weights, data] if self.node.op in _TRANSPOSED else [data, weights]


def read_linear(node: Node) -> Linear | None:
    """The description of a floating-point linear op whose weights have a known shape."""
    inputs, op = node.inputs, node.op
    if op not in LINEAR_OPS or not (node.is_alive and node.is_pure) or len(inputs) != 2 + (op in _TRANSPOSED):
        return None
    data, weights, dtype = inputs[2 if op in _TRANSPOSED else 0], inputs[1], node.output.dtype
    shape = weights.fact.static_shape if (tensor := weights.tensor) is None else tensor.shape
    if not shape or min(shape) <= 0 or not (dtype.is_float and data.dtype is weights.dtype is dtype):
        return None
    sides = (_einsum if op == "Einsum" else _product if node.has(Trait.PRODUCT) else _convolution)(node, shape)
    return sides and Linear(node, data, weights, *sides)


def _convolution(node: Node, shape: tuple[int, ...]) -> tuple[Side, Side] | None:
    rank, layout = len(shape), node.attrs["data_format"]
    if len(layout) != rank or "C" not in layout:
        return None
    channel = layout.index("C") - rank
    inner, outer = Side(rank, {channel: rank - 2}, shape), Side(rank, {channel: rank - 1}, shape)
    if node.op == "DepthwiseConv2dNative":
        return inner, Side(rank, {channel: 2}, (*shape[:2], math.prod(shape[2:])))
    if node.op not in _TRANSPOSED:
        return inner, outer
    # With groups, the result has a multiple of the channels that the weights show.
    result = node.output.shape
    is_plain = result is not None and len(result) == rank and result[channel] == shape[-2]
    return (outer, inner) if is_plain else None


def _product(node: Node, shape: tuple[int, ...]) -> tuple[Side, Side] | None:
    if len(shape) < 2:
        return None
    flip_a, flip_b = (node.attrs[name] for name in transpose_flags(node))
    rank_in, rank_out = (node.inputs[0].fact.rank, node.output.fact.rank) if "adj_x" in node.attrs else (2, 2)
    rows, columns = len(shape) - 2 + flip_b, len(shape) - 1 - flip_b
    return Side(rank_in, {-2 if flip_a else -1: rows}, shape), Side(rank_out, {-1: columns}, shape)


def einsum_terms(node: Node) -> tuple[str, str, str] | None:
    """The labels of both operands and of the result. A "." stands for an ellipsis."""
    operands, arrow, result = node.attrs.get("equation", "").replace("...", ".").partition("->")
    left, comma, right = operands.partition(",")
    terms = (left, right, result)
    is_plain = all(len(set(term)) == len(term) and term.replace(".", "a").isalpha() for term in terms)
    return terms if arrow and comma and is_plain else None


def is_dense(node: Node) -> bool:
    """Whether a node multiplies the last axis of its first input by a matrix as it is, and keeps the other axes."""
    if len(node.inputs) != 2 or node.inputs[1].fact.rank != 2:
        return False
    if node.op != "Einsum":
        return node.has(Trait.PRODUCT) and not any(map(node.attrs.get, transpose_flags(node)))
    left, weights, result = einsum_terms(node) or ("", "", "")
    return (
        len(weights) == 2 and "." not in weights and (left, result) == (left[:-1] + weights[0], left[:-1] + weights[1])
    )


def _einsum(node: Node, shape: tuple[int, ...]) -> tuple[Side, Side] | None:
    terms = einsum_terms(node)
    if terms is None or "." in terms[1] or len(terms[1]) != len(shape):
        return None
    left, weights, result = terms

    def side(labels: str, value: Value) -> Side:
        last = labels.rpartition(".")[2]
        axes = {axis: weights.index(label) for axis, label in enumerate(last, -len(last)) if label in weights}
        return Side(value.fact.rank if "." in labels else len(labels), axes, shape)

    return side(left, node.inputs[0]), side(result, node.output)

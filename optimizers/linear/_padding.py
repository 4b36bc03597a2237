"""A convolution's zero padding as numbers: a (before, after) pair for each axis of its input."""

from typing import TypeAlias

import numpy as np

from optihost import Node, Value

from ..reading.steps import compact

Pairs: TypeAlias = list[tuple[int, int]]


def read_pairs(value: Value, count: int) -> Pairs | None:
    """A constant list of so many pairs, none negative."""
    array = value.constant
    if array is None or array.shape != (count, 2) or array.min() < 0:
        return None
    return [(before, after) for before, after in array.tolist()]


def spans(conv: Node) -> list[int] | None:
    """How many elements the dilated kernel covers along each axis of the input."""
    layout, dilations, weights = conv.attrs["data_format"], conv.attrs["dilations"], conv.inputs[1].tensor
    strides = conv.attrs.get("strides", ())
    if weights is None or not len(weights.shape) == len(layout) == len(dilations) == len(strides):
        return None
    if min(*weights.shape, *dilations, *strides) < 1 or layout.count("N") + layout.count("C") != 2:
        return None
    sizes = iter(weights.shape)
    return [1 if axis in "NC" else (next(sizes) - 1) * rate + 1 for axis, rate in zip(layout, dilations, strict=True)]


def own_padding(conv: Node, covered: list[int]) -> Pairs | None:
    """What a convolution pads by itself, where that does not depend on its input's size."""
    padding = conv.attrs.get("padding")
    if padding == "VALID":
        return [(0, 0)] * len(covered)
    if padding == "SAME":
        return same_padding(covered) if max(conv.attrs["strides"]) == 1 else None
    listed = conv.attrs.get("explicit_paddings", ())
    is_valid = len(listed) == 2 * len(covered) and min(listed) >= 0
    return list(zip(listed[::2], listed[1::2], strict=True)) if is_valid else None


def same_padding(covered: list[int]) -> Pairs:
    """What SAME pads at a stride of one."""
    return [((span - 1) // 2, span // 2) for span in covered]


def has_finite_weights(conv: Node) -> bool:
    """Some kernels multiply by their own padding and some skip it, which only a NaN or an infinity can tell apart."""
    weights = conv.inputs[1].constant
    return weights is not None and conv.output.dtype.is_float and bool(np.isfinite(compact(weights)).all())

"""Multiplies weights by factors for their channels, without losing a weight and with one trip through memory."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from optihost import Array, DType, Tensor, Value

from ..reading.steps import compact, narrowed

_CHUNK = 1 << 16
"""How many weights stay in the processor's cache between copying, scaling and checking them."""
_BLOCK = 1 << 24


class Memory:
    """Cuts new weights from large blocks. NumPy puts those on huge pages, which are several times as quick to fill."""

    _free: Array = np.empty(0, np.uint8)

    def empty_like(self, weights: Array) -> Array:
        size = weights.nbytes
        if not _CHUNK <= size <= _BLOCK:
            return np.empty(weights.shape, weights.dtype)
        block = self._free if size <= len(self._free) else np.empty(_BLOCK, np.uint8)
        self._free = block[size + -size % 64 :]
        return block[:size].view(weights.dtype).reshape(weights.shape)


def scaled(value: Value, factors: list[Array], room: int, memory: Memory) -> Tensor | None:
    """The weights times the factors, unless they would not fit in `room` bytes or in their type."""
    weights, dtype = value.constant, value.dtype
    if weights is None:
        return None
    working, rounded = np.dtype(np.float32 if dtype is DType.float32 else np.float64), []
    for factor in factors:
        if factor.ndim != weights.ndim:
            # A depthwise output channel is input channel times multiplier plus multiplier index.
            factor = factor.reshape((1, 1, *weights.shape[2:]) if factor.size > 1 else (1,) * 4)
        rounded.append(factor.astype(working))
        if np.count_nonzero(np.abs(rounded[-1]) >= _smallest(working)) != np.count_nonzero(factor):
            return None
    distinct = compact(weights)
    if distinct.size == 1 and all(factor.min() == factor.max() for factor in rounded):
        product = _checked(distinct, [factor.flat[:1] for factor in rounded], dtype)
    elif weights.nbytes > room:
        return None
    else:
        product = _quick(weights, rounded, memory) if weights.dtype == working else None
        product = _checked(distinct, rounded, dtype) if product is None else product
    if product is None:
        return None
    return Tensor(product if product.shape == weights.shape else np.broadcast_to(product, weights.shape))


def _smallest(dtype: np.dtype[Any]) -> float:
    """The smallest normal number. A half type is held to exactness instead."""
    return 2.0**-1022 if dtype == np.float64 else 2.0**-126


def _quick(weights: Array, factors: list[Array], memory: Memory) -> Array | None:
    """The product, if the processor's flags and its sum show that all is well."""
    first = min(next((axis for axis, size in enumerate(f.shape) if size > 1), f.ndim - 1) for f in factors)
    product, shape = memory.empty_like(weights), weights.shape[first:]
    old, new, count = weights.reshape(-1, *shape), product.reshape(-1, *shape), max(_CHUNK // math.prod(shape), 1)
    with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
        for start in range(0, len(new), count):
            # Weights in a file are rarely aligned, and NumPy copies those much faster than it multiplies them.
            part = new[start : start + count]
            part[...] = old[start : start + count]
            for factor in factors:
                part *= factor.reshape(factor.shape[first:])
            if not math.isfinite(np.einsum("i->", part.reshape(-1))):
                return None
        return product
    return None


def _checked(weights: Array, factors: list[Array], dtype: DType) -> Array | None:
    """The product, if every weight stays finite and none that counts is lost."""
    old, factor = weights.astype(np.float64), functools.reduce(np.multiply, factors, np.ones(1))
    new, tiny = old * factor, _smallest(dtype.numpy)
    is_lost = (np.abs(new) < tiny) & (np.abs(old) >= tiny) & (factor != 0)
    return None if is_lost.any() or not np.isfinite(new).all() else narrowed(new, dtype)

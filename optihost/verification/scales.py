"""What the difference in an element is measured against: the largest value near it that is no outlier."""

import numpy as np

from optihost.io.formats.tensors import Array

_GAP = 100
"""Outliers are this many times larger than every other element, and than `_SMALLEST_REST`."""
_SMALLEST_REST = 10
"""Without it, the winner of a softmax would be an outlier."""
_MASK_LEVELS = 3
"""Masks add up, as one for padding and a causal one do. Together they may fall on this many powers of two."""
_ROW_SPREAD = 30
"""The rows of a batch share a scale, up to this many times the lower quartile of their own."""


def magnitudes(array: Array) -> Array:
    """Each element's size as a float64, and 0 for NaN and infinity."""
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.abs(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))
    return np.where(np.isfinite(sizes), sizes, 0.0)


def _without_outliers(sizes: Array) -> Array:
    """`sizes` with zeros in place of outliers, which are either few or, like masks, of only a few magnitudes."""
    if sizes.max(initial=0) < _GAP * _SMALLEST_REST:
        return sizes
    ordered = np.sort(sizes, axis=None)
    for last in np.flatnonzero(ordered[1:] / _GAP >= np.maximum(ordered[:-1], _SMALLEST_REST)):
        outliers = ordered[last + 1 :]
        if 2 * len(outliers) <= len(ordered) or len(np.unique(np.frexp(outliers)[1])) <= _MASK_LEVELS:
            return np.where(sizes < outliers[0], sizes, 0.0)
    return sizes


def largest(array: Array) -> float:
    """The largest magnitude that is no outlier."""
    return float(_without_outliers(magnitudes(array)).max(initial=0))


def lower_quartile(values: Array | list[float]) -> float:
    return float(np.quantile(values, 0.25, method="lower"))


def scales(expected: Array, *, is_batch: bool = False, floor: float = 0.0) -> Array:
    """A scale for each element. An outlier is its own, and in a batch so is a row that dwarfs the others."""
    sizes = magnitudes(expected)
    rest = _without_outliers(sizes)
    scale = rest.max(initial=0)
    if is_batch and expected.ndim and expected.size:
        rows = rest.max(axis=tuple(range(1, expected.ndim)), keepdims=True)
        scale = np.maximum(rows, min(scale, max(1.0, _ROW_SPREAD * lower_quartile(rows))))
    scale = np.maximum(scale, floor)
    return np.asarray(np.maximum(sizes, np.where(scale > 0, scale, 1.0)))

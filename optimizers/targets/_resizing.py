"""Resizes an image of a fixed size with a weighted sum of gathered rows, and then one of columns.

ONNX has no resizing by area, and its cubic resizing has other weights than TensorFlow's.
"""

import numpy as np

from optihost import Array, Builder, DType, Node, Value
from optihost.patterns import const, op, rule, var

_TABLE_STEPS = 1024
"""TensorFlow looks the cubic weights up, at this many places between two pixels."""


def _area_taps(old: int, new: int, scale: np.float32) -> tuple[Array, Array]:
    """For each new pixel, the old ones that it covers, and their shares."""
    edges = np.arange(new + 1, dtype=np.float32)[:, None] * scale
    starts, ends = edges[:-1], edges[1:]
    taps = np.floor(starts) + np.arange((np.ceil(ends) - np.floor(starts)).max())
    overlaps = np.maximum(np.minimum(taps + 1, ends) - np.maximum(taps, starts), 0)
    return np.minimum(taps, old - 1), overlaps / scale


def _cubic_taps(old: int, new: int, scale: np.float32, is_centred: bool) -> tuple[Array, Array]:
    """For each new pixel, the four nearest old ones, and their weights in Keys's cubic kernel."""
    half, a = (np.float32(0.5), -0.5) if is_centred else (np.float32(0), -0.75)
    places = (np.arange(new, dtype=np.float32)[:, None] + half) * scale - half
    offsets, before = np.arange(-1, 3), np.floor(places)
    d = np.abs(offsets - np.rint((places - before) * _TABLE_STEPS) / _TABLE_STEPS)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    taps = np.clip(before + offsets, 0, old - 1)
    if is_centred:  # what lies outside the image does not count
        weights = weights * (taps == before + offsets)
        weights = weights / weights.sum(axis=1, keepdims=True)
    return taps, weights


@rule(op("ResizeArea", "ResizeBicubic")(var.image, const.size))
def resize_by_taps(build: Builder, root: Node, image: Value, size: Array) -> Value | None:
    olds = [each for each in (image.shape or ())[1:3] if isinstance(each, int)]
    is_aligned, is_centred = root.attrs["align_corners"], root.attrs.get("half_pixel_centers", False)
    if len(olds) != 2 or size.shape != (2,) or min(*olds, *size) < 1 or (is_aligned and (is_centred or 1 in olds)):
        return None
    image = image if image.dtype is DType.float32 else build.Cast(image, DstT=DType.float32)
    for axis, old, new in zip((1, 2), olds, size.tolist(), strict=True):
        corners = is_aligned and new > 1
        scale = np.float32(old - corners) / np.float32(new - corners)
        is_area = root.op == "ResizeArea"
        taps, weights = _area_taps(old, new, scale) if is_area else _cubic_taps(old, new, scale, is_centred)
        weights = weights.astype(np.float32).reshape(*taps.shape, *[1] * (3 - axis))
        gathered = build.GatherV2(image, taps.astype(np.int32), axis)
        if is_area and not weights.all():  # a pixel that is not covered must not pass on its NaN
            gathered = build.SelectV2(weights != 0, gathered, 0.0)
        image = build.Sum(gathered * weights, axis + 1)
    return image

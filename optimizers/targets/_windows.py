"""Sliding windows as lookups, for any size of image or signal."""

import numpy as np

from optihost import Builder, Node, Value
from optihost.patterns import op, rule, var


def size_of(build: Builder, x: Value, axis: int) -> Value:
    known = x.shape[axis] if x.shape else None
    return build.constant(np.int32(known)) if isinstance(known, int) else build.GatherV2(build.Shape(x), axis, 0)


def window_count(build: Builder, length: Value, reach: int, stride: int) -> Value:
    """How many whole windows fit."""
    return build.FloorDiv(build.Maximum(length + (stride - reach), 0), stride)


def window_places(build: Builder, count: Value, size: int, stride: int, rate: int = 1) -> Value:
    """A row of indices for each window."""
    return build.ExpandDims(build.Range(0, count, 1) * stride, 1) + np.arange(size, dtype=np.int32) * rate


@rule(op.ExtractImagePatches(var.x))
def image_patches(build: Builder, root: Node, x: Value) -> Value | None:
    """Each row and column is repeated once for each window that has it. The windows then lie side by side."""
    windows = [root.attrs[name] for name in ("ksizes", "strides", "rates")]
    if any(len(each) != 4 or (each[0], each[3]) != (1, 1) or min(each) < 1 for each in windows):
        return None
    batch, *lengths, channels = (size_of(build, x, axis) for axis in range(4))
    declared, counts = x.shape or (None,) * 4, []
    for axis, length in enumerate(lengths, 1):
        size, stride, rate = (each[axis] for each in windows)
        reach, known = (size - 1) * rate + 1, declared[axis]
        is_padded = root.attrs["padding"] == "SAME"
        counts.append(window_count(build, length, 1 if is_padded else reach, stride))
        if reach == size == stride and isinstance(known, int) and known % size == 0:
            continue
        if is_padded:
            missing = build.Maximum((counts[-1] - 1) * stride + reach - length, 0)
            before, none = build.FloorDiv(missing, 2), build.constant(np.zeros(2, np.int32))
            margins = [build.Pack([before, missing - before]) if each == axis else none for each in range(4)]
            x = build.Pad(x, build.Pack(margins))
        x = build.GatherV2(x, build.Reshape(window_places(build, counts[-1], size, stride, rate), [-1]), axis)
    (down, across), (_, height, width, _) = counts, windows[0]
    rows = build.Reshape(x, build.Pack([batch * down, height, across, channels * width]))
    shape = build.Pack([batch, down, across, channels * (height * width)])
    return build.Reshape(build.Transpose(rows, [0, 2, 1, 3]), shape)

"""Write the forms that OpenCV 4's importer reads rightly.

OpenCV ignores `dilations`, so such a convolution goes between SpaceToBatchND and BatchToSpaceND. That needs the input's
height and width: pin them with `--input-shape` if they are open. OpenCV also takes `c - x` for `x - c`.

Before:
    x = Placeholder(dtype=float32, shape=<1, 8, 8, 1>)
    w = Const(float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0})
    y = Conv2D(x, w, strides=[1, 1, 1, 1], padding="VALID", dilations=[1, 2, 2, 1])
After:
    x = Placeholder(dtype=float32, shape=<1, 8, 8, 1>)
    w = Const(float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0})
    spread = SpaceToBatchND(x, [2, 2], int32[2, 2]{0, 0, 0, 0})
    conv = Conv2D(spread, w, strides=[1, 1, 1, 1], padding="VALID")
    y = BatchToSpaceND(conv, [2, 2], int32[2, 2]{0, 0, 0, 0})
"""

from optihost import Builder, Node, Value
from optihost.patterns import op, rule, rules, var

_ONES = (1, 1, 1, 1)


@rule(op.Conv2D(var.x, var.weights, dilations=lambda rates: rates != _ONES, strides=_ONES, data_format="NHWC"))
def spread_into_batches(build: Builder, root: Node, x: Value, weights: Value) -> Value | None:
    """Convolving with holes in the kernel is convolving each phase of the image by itself."""
    rates, kernel, padding = root.attrs["dilations"][1:3], weights.fact.static_shape, root.attrs["padding"]
    sizes = [size for size in (x.shape or ())[1:3] if isinstance(size, int) and size]
    if len(sizes) != 2 or kernel is None or 0 in kernel or padding == "EXPLICIT":
        return None
    totals = [(window - 1) * rate if padding == "SAME" else 0 for window, rate in zip(kernel, rates, strict=False)]
    # OpenCV reads only the padding before each axis, and pads as much after it.
    if any(total % 2 for total in totals):
        x = build.Pad(x, [[0, 0], *([0, total % 2] for total in totals), [0, 0]])
    extra = [-(size + total) % rate for size, total, rate in zip(sizes, totals, rates, strict=True)]
    spread = build.SpaceToBatchND(
        x, rates, [[total // 2, total // 2 + more] for total, more in zip(totals, extra, strict=True)]
    )
    phases = build.copy(root, [spread, weights], padding="VALID", dilations=_ONES)
    return build.BatchToSpaceND(phases, rates, [[0, more] for more in extra])


@rule(op.Sub(var.constant.where(lambda each: each.tensor is not None), var.x))
def subtract_from_constant(constant: Value, x: Value) -> Value | None:
    return x * -1.0 + constant if x.dtype.is_float and x.tensor is None else None


optihost_optimize = rules(spread_into_batches, subtract_from_constant)

"""Fuses resizing and mirror padding into the convolution that follows them."""

import numpy as np

from optihost import Array, Builder, DType, Item, Node, Value
from optihost.patterns import op, var

_ROW_CACHE_BYTES = 8 << 20  # the fused kernels keep a filter's height of padded rows in a buffer of this size

_NO_PADDING = np.zeros((4, 2), np.int32)

RESIZED = op.ResizeBilinear(var.x, var.size).named("resize")


def _objection(conv: Node, x: Value, paddings: Array, resize: Node | None) -> str | None:
    """Why TensorFlow's fused kernel would not compute what the separate ones do."""
    attrs, image, kernel = conv.attrs, x.shape, conv.inputs[1].fact.static_shape
    if attrs["data_format"] != "NHWC" or attrs["padding"] == "EXPLICIT" or set(attrs["dilations"]) != {1}:
        return "the fused op has no dilation, explicit padding or other layout"
    if resize and resize.attrs["half_pixel_centers"]:
        return "the fused op has no half_pixel_centers"
    if x.dtype is not conv.output.dtype or x.dtype not in (DType.float32, DType.float64):
        return f"the fused op is not for {x.dtype} images"
    if "gpu" in conv.placement.lower():
        return "the fused op has no GPU kernel"
    if paddings.shape != (4, 2) or paddings[::3].any():
        return "the fused op pads only height and width"
    if image is None or len(image) != 4 or image[0] != 1:
        return "the fused op is wrong for every image of a batch but the first, and this batch is not known to be 1"
    if kernel is None or len(kernel) != 4 or image[3] != kernel[2]:
        return "the fused op has no groups, and the shapes do not rule those out"
    strides = attrs["strides"]
    if len(strides) != 4 or any(step > min(size + 1, 3) for step, size in zip(strides[1:3], kernel, strict=False)):
        return "the fused op misplaces its windows at such a stride"
    sampled = resize.output.shape if resize else image
    if sampled and isinstance(width := sampled[2], int):
        row = (width + int(paddings[2].sum()) + kernel[1]) * kernel[2] * x.dtype.numpy.itemsize
        if row * kernel[0] > _ROW_CACHE_BYTES:
            return "the image is too wide for the fused op"
    return None


def fuse(build: Builder, item: Item, conv: Node, x: Value, resize: Node | None, pad: Node | None) -> Value | None:
    paddings = pad.inputs[1].constant if pad else _NO_PADDING
    if paddings is None:
        return None
    if why := _objection(conv, x, paddings, resize):
        item.note(f"A convolution was not fused with its resizing or padding: {why}")
        return None
    attrs = {name: conv.attrs[name] for name in ("strides", "padding")}
    attrs["mode"] = pad.attrs["mode"] if pad else "REFLECT"
    margins = pad.inputs[1] if pad and paddings.dtype == np.int32 else paddings.astype(np.int32)
    if resize is None:
        return build.FusedPadConv2D(x, margins, conv.inputs[1], **attrs)
    attrs["resize_align_corners"] = resize.attrs["align_corners"]
    return build.FusedResizeAndPadConv2D(x, resize.inputs[1], margins, conv.inputs[1], **attrs)

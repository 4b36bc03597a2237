"""Run a convolution that has one group for each channel as a depthwise convolution.

TensorFlow's CPU kernel for groups runs a whole convolution for each of them. The depthwise kernel takes the same sums,
in one or two dimensions, but it does not dilate and has one stride for both axes. Half types stay, as it would lose digits.
It is the slower kernel for a long filter over few channels, and for many filters to a channel, so those stay too.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 2>)
    y = Conv2D(x, float32[1, 2, 1, 2]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="SAME")
After:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 2>)
    y = DepthwiseConv2dNative(x, float32[1, 2, 2, 1]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="SAME")
"""

from optihost import Graph, Item, Node

from ..reading.cpu import cpu_nodes
from ..reading.operands import own_weights
from ._padding import has_finite_weights

_MOST_TAPS, _MOST_FILTERS, _MANY_CHANNELS = 49, 8, 16


def optihost_optimize(graph: Graph, item: Item) -> None:
    for node in cpu_nodes(graph, item, "Conv2D"):
        x, weights = node.inputs
        kernel = weights.fact.static_shape or ()
        if len(kernel) != 4 or kernel[2] != 1 or 0 in kernel or x.shape is None or len(x.shape) != 4:
            continue
        channels, attrs, stride = x.shape[3], node.attrs, _one_stride(node)
        if not isinstance(channels, int) or channels < 2 or kernel[3] % channels or stride is None:
            continue
        filters, is_short = kernel[3] // channels, kernel[0] * kernel[1] <= _MOST_TAPS
        if not (filters <= _MOST_FILTERS if is_short else filters == 1 and channels >= _MANY_CHANNELS):
            continue
        if attrs["data_format"] != "NHWC" or attrs["dilations"] != (1, 1, 1, 1):
            continue
        if attrs["padding"] != "VALID" and not has_finite_weights(node):
            continue
        with graph.edit("depthwise", node) as edit:
            shape, own = [*kernel[:2], channels, filters], own_weights(weights)
            regrouped = edit.build.Reshape(weights, shape) if own is None else own.reshape(shape)
            padding = {name: attrs[name] for name in ("padding", "explicit_paddings") if attrs[name]}
            edit.become(node, "DepthwiseConv2dNative", [x, regrouped], strides=[1, stride, stride, 1], **padding)


def _one_stride(conv: Node) -> int | None:
    """A stride that serves both axes. Any does for an axis of one pixel, which is how a 1-D convolution is written."""
    strides, sizes = conv.attrs["strides"], conv.inputs[0].shape or ()
    if len(strides) != 4 or strides[::3] != (1, 1) or min(strides) < 1:
        return None
    is_flat = [sizes[axis] == 1 and conv.attrs["padding"] != "EXPLICIT" for axis in (1, 2)]
    needed = {stride for stride, flat in zip(strides[1:3], is_flat, strict=True) if not flat}
    return max(needed, default=1) if len(needed) < 2 else None

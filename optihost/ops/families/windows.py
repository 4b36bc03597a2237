"""Convolutions, pools and other ops that slide a window over an image."""

import math
from collections.abc import Sequence

from optihost.ops import sizes
from optihost.ops.facts import Dim, Fact, Shape, product
from optihost.ops.guards import require
from optihost.ops.registry import Attrs, Dims, declare, flops_rule, keeps_shape, shape_rule
from optihost.ops.sizes import listed_exactly, ranked
from optihost.ops.traits import Trait

declare(Trait.CONVOLUTION, "Conv2D", "Conv3D", "DepthwiseConv2dNative")
declare(
    Trait.TRANSPOSED_CONVOLUTION, "Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"
)
declare(Trait.LINEAR, "Conv2DBackpropInput")
declare(Trait.FUSED, "_FusedConv2D", "_FusedDepthwiseConv2dNative")


def _channel_axis(attrs: Attrs, rank: int) -> int:
    layout = attrs.get("data_format", "NHWC")
    require(layout in ("NHWC", "NDHWC", "NCHW", "NCDHW"))
    return 1 if layout[1] == "C" else rank - 1


def _positions(dim: Dim, window: Dim, stride: Dim, dilation: int, padding: str, extra: int) -> Dim:
    """How many times a window fits along an axis."""
    if not isinstance(stride, int):
        return None
    if padding == "SAME":
        return dim if stride == 1 else sizes.divide(sizes.add([dim, stride - 1]), stride)
    require(padding in ("VALID", "EXPLICIT") and dilation > 0)
    return sizes.divide(sizes.add([dim, extra + stride + dilation - 1], [product([window, dilation])]), stride)


def _slide(attrs: Attrs, shape: Sequence[Dim], window: Sequence[Dim], strides: Sequence[Dim], depth: Dim) -> Shape:
    """The output's shape. `window` has a size for each spatial axis, and `strides` one for every axis."""
    rank, padding = len(shape), attrs["padding"]
    channels = _channel_axis(attrs, rank)
    dilations = attrs.get("dilations") or attrs.get("rates") or (1,) * rank
    require(padding == "EXPLICIT" or not attrs.get("explicit_paddings"))  # oneDNN would use them all the same
    explicit = attrs["explicit_paddings"] if padding == "EXPLICIT" else (0,) * (2 * rank)
    result = list(shape)
    result[channels] = depth
    for axis, size in zip([axis for axis in range(1, rank) if axis != channels], window, strict=True):
        extra = explicit[2 * axis] + explicit[2 * axis + 1]
        result[axis] = _positions(shape[axis], size, strides[axis], dilations[axis], padding, extra)
    return tuple(result)


@shape_rule("Conv2D", "Conv3D", "_FusedConv2D")
def _convolution_shape(attrs: Attrs, x: Fact, weights: Fact, *_: Fact) -> Shape:
    rank = len(attrs["strides"])
    require(attrs.get("filter_format", "HWIO") == "HWIO")
    kernel = ranked(weights, rank)
    return _slide(attrs, ranked(x, rank), kernel[:-2], attrs["strides"], kernel[-1])


@shape_rule("QuantizedConv2D")
def _quantized_convolution_shapes(attrs: Attrs, x: Fact, weights: Fact, *limits: Fact) -> list[Shape]:
    return [_convolution_shape(attrs, x, weights), (), ()]


@shape_rule("DepthwiseConv2dNative", "_FusedDepthwiseConv2dNative")
def _depthwise_shape(attrs: Attrs, x: Fact, weights: Fact, *_: Fact) -> Shape:
    kernel = ranked(weights, 4)
    shape = _slide(attrs, ranked(x, 4), kernel[:2], attrs["strides"], product(kernel[2:]))
    # TensorFlow's own kernel ignores dilations and oneDNN's obeys them.
    plain = _slide({**attrs, "dilations": ()}, ranked(x, 4), kernel[:2], attrs["strides"], product(kernel[2:]))
    return tuple([one if one == other else None for one, other in zip(shape or (), plain or (), strict=True)])


@shape_rule("Dilation2D")
def _dilation_shape(attrs: Attrs, x: Fact, weights: Fact) -> Shape:
    shape = ranked(x, 4)
    return _slide(attrs, shape, ranked(weights, 3)[:2], attrs["strides"], shape[3])


@shape_rule("ExtractImagePatches")
def _patches_shape(attrs: Attrs, x: Fact) -> Shape:
    shape, window = ranked(x, 4), attrs["ksizes"][1:3]
    return _slide(attrs, shape, window, attrs["strides"], product([*window, shape[3]]))


@shape_rule("Conv2DBackpropInput")
def _transposed_shape(attrs: Attrs, given: Fact, weights: Fact, x: Fact) -> Shape:
    # The sizes may also be just the height and the width.
    shape, channels = sizes.listed(given), _channel_axis(attrs, 4)
    batch = ranked(x, 4)[0]
    if shape is None or len(shape) != 4:
        spatial = shape if shape is not None and len(shape) == 2 else (None, None)
        depth = None if shape is None else ranked(weights, 4)[2]
        return (batch, depth, *spatial) if channels == 1 else (batch, *spatial, depth)
    return (sizes.agree(shape[0], batch), *shape[1:])


@shape_rule("AvgPool3DGrad", "AvgPoolGrad", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def _first_gives_shape(attrs: Attrs, given: Fact, *_: Fact) -> Shape:
    return listed_exactly(given, len(attrs["strides"]))


@shape_rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def _second_gives_shape(attrs: Attrs, x: Fact, given: Fact, gradient: Fact) -> Shape:
    return listed_exactly(given, len(attrs["strides"]))


keeps_shape("MaxPool3DGrad", "MaxPoolGrad", "MaxPoolGradV2", "MaxPoolGradWithArgmax")


def _pooled(attrs: Attrs, x: Fact, window: Sequence[Dim], strides: Sequence[Dim], *, pools_channels: bool) -> Shape:
    shape = ranked(x, len(window))
    channels = _channel_axis(attrs, len(shape))
    if window[channels] == 1:
        return _slide(attrs, shape, sizes.replaced(window, channels)[1:], strides, shape[channels])
    # A MaxPool across channels keeps every position, whatever its strides say. Other pools raise, or keep the channels,
    # or give an empty image with oneDNN.
    require(pools_channels and isinstance(window[channels], int))
    return sizes.replaced(shape, channels, sizes.divide(shape[channels], window[channels]))


@shape_rule("AvgPool", "AvgPool3D", "MaxPool3D", traits=Trait.POOL)
def _pool_shape(attrs: Attrs, x: Fact) -> Shape:
    return _pooled(attrs, x, attrs["ksize"], attrs["strides"], pools_channels=False)


@shape_rule("MaxPool", traits=Trait.POOL)
def _max_pool_shape(attrs: Attrs, x: Fact) -> Shape:
    return _pooled(attrs, x, attrs["ksize"], attrs["strides"], pools_channels=True)


@shape_rule("QuantizedAvgPool", "QuantizedMaxPool")
def _quantized_pool_shapes(attrs: Attrs, x: Fact, *limits: Fact) -> list[Shape]:
    return [_pool_shape(attrs, x), (), ()]


@shape_rule("MaxPoolV2", traits=Trait.POOL)
def _pool_v2_shape(attrs: Attrs, x: Fact, window: Fact, strides: Fact) -> Shape:
    return _pooled(attrs, x, listed_exactly(window, 4), listed_exactly(strides, 4), pools_channels=True)


@shape_rule("MaxPoolWithArgmax")
def _pool_with_positions_shapes(attrs: Attrs, x: Fact) -> list[Shape]:
    return [_pool_shape(attrs, x)] * 2


def _blocks(x: Fact, block: Fact, margins: Fact) -> tuple[tuple[Dim, ...], tuple[Dim, ...], tuple[Dim, ...]]:
    factors = sizes.listed(block)
    if x.shape is None or factors is None or len(factors) >= len(x.shape):
        raise ValueError
    return x.shape, factors, listed_exactly(margins, 2 * len(factors))


@shape_rule("SpaceToBatchND", traits=Trait.MOVES_DATA)
def _to_batch_shape(attrs: Attrs, x: Fact, block: Fact, paddings: Fact) -> Shape:
    shape, factors, amounts = _blocks(x, block, paddings)
    padded = [sizes.add([shape[1 + axis], *amounts[2 * axis : 2 * axis + 2]]) for axis in range(len(factors))]
    return (product([shape[0], *factors]), *map(sizes.divide, padded, factors), *shape[1 + len(factors) :])


@shape_rule("BatchToSpaceND", traits=Trait.MOVES_DATA)
def _to_space_shape(attrs: Attrs, x: Fact, block: Fact, crops: Fact) -> Shape:
    shape, factors, amounts = _blocks(x, block, crops)
    spatial = [
        sizes.add([product([shape[1 + axis], factor])], amounts[2 * axis : 2 * axis + 2])
        for axis, factor in enumerate(factors)
    ]
    return (sizes.divide(shape[0], product(factors)), *spatial, *shape[1 + len(factors) :])


def _square_block(attrs: Attrs) -> Fact:
    return Fact(shape=(2,), elements=(attrs["block_size"],) * 2)


@shape_rule("SpaceToBatch", traits=Trait.MOVES_DATA)
def _old_to_batch_shape(attrs: Attrs, x: Fact, paddings: Fact) -> Shape:
    return _to_batch_shape(attrs, Fact(shape=ranked(x, 4)), _square_block(attrs), paddings)


@shape_rule("BatchToSpace", traits=Trait.MOVES_DATA)
def _old_to_space_shape(attrs: Attrs, x: Fact, crops: Fact) -> Shape:
    return _to_space_shape(attrs, Fact(shape=ranked(x, 4)), _square_block(attrs), crops)


@shape_rule("SpaceToDepth", traits=Trait.MOVES_DATA)
def _to_depth_shape(attrs: Attrs, x: Fact) -> Shape:
    shape, block, channels = ranked(x, 4), attrs["block_size"], _channel_axis(attrs, 4)
    rest = [product([shape[a], block**2]) if a == channels else sizes.divide(shape[a], block) for a in (1, 2, 3)]
    return (shape[0], *rest)


@shape_rule("DepthToSpace", traits=Trait.MOVES_DATA)
def _from_depth_shape(attrs: Attrs, x: Fact) -> Shape:
    shape, block, channels = ranked(x, 4), attrs["block_size"], _channel_axis(attrs, 4)
    rest = [sizes.divide(shape[a], block**2) if a == channels else product([shape[a], block]) for a in (1, 2, 3)]
    return (shape[0], *rest)


@flops_rule("Conv2D", "Conv3D", "QuantizedConv2D", "_FusedConv2D")
def _convolution_flops(attrs: Attrs, result: Dims, x: Dims, weights: Dims, *others: Dims) -> int:
    return (2 * math.prod(weights[:-1]) + len(attrs.get("fused_ops", ()))) * math.prod(result)


@flops_rule("DepthwiseConv2dNative", "Dilation2D", "_FusedDepthwiseConv2dNative")
def _depthwise_flops(attrs: Attrs, result: Dims, x: Dims, weights: Dims, *others: Dims) -> int:
    return (2 * math.prod(weights[:2]) + len(attrs.get("fused_ops", ()))) * math.prod(result)


@flops_rule("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_flops(attrs: Attrs, result: Dims, given: Dims, weights: Dims, x: Dims) -> int:
    return 2 * math.prod(weights[:-1]) * math.prod(x)


@flops_rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
def _filter_gradient_flops(attrs: Attrs, result: Dims, x: Dims, given: Dims, gradient: Dims) -> int:
    return 2 * math.prod(result[:-1]) * math.prod(gradient)


@flops_rule("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D", "MaxPoolWithArgmax")
def _pool_flops(attrs: Attrs, result: Dims, x: Dims) -> int:
    return math.prod([*attrs["ksize"], *result])

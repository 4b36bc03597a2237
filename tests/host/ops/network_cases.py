"""Inputs for convolutions, pools, normalizations, losses, and ops on images and sound."""

import numpy as np
from ops.inputs import f32, generates, i32, ints

from optihost.io.formats.dtypes import DType


def _window(draw, spatial=2, paddings=("SAME", "VALID"), dilates=False):
    """An image with 2 channels, a window's sizes, and the attributes, all with channels last."""
    image = draw.floats(draw.choice([0, 1, 2, 2]), *(draw.randint(1, 8) for _ in range(spatial)), 2)
    attrs = {"strides": [1, *(draw.randint(1, 3) for _ in range(spatial)), 1], "padding": draw.choice(paddings)}
    if dilates:
        attrs["dilations"] = [1, *(draw.randint(1, 2) for _ in range(spatial)), 1]
    if attrs["padding"] == "EXPLICIT":
        attrs["explicit_paddings"] = [0, 0, *(draw.randint(0, 1) for _ in range(2 * spatial)), 0, 0]
    return image, [draw.randint(1, 3) for _ in range(spatial)], attrs


_ALL_PADDINGS = ("SAME", "VALID", "EXPLICIT")


@generates("Conv2D", 150)
def _(draw):
    image, window, attrs = _window(draw, 2, _ALL_PADDINGS, dilates=True)
    return image, draw.floats(*window, draw.choice([2, 2, 1]), 4), attrs


@generates("Conv3D")
def _(draw):
    image, window, attrs = _window(draw, 3)
    return image, draw.floats(*window, 2, 4), attrs


@generates("_FusedConv2D", 10)
def _(draw):
    image, window, attrs = _window(draw)
    return image, draw.floats(*window, 2, 4), [draw.floats(4)], [], attrs | {"fused_ops": ["BiasAdd"], "num_args": 1}


@generates("DepthwiseConv2dNative", 100)
def _(draw):
    image, window, attrs = _window(draw, 2, _ALL_PADDINGS, dilates=draw.chance(0.3))
    attrs["strides"][2] = attrs["strides"][1]
    return image, draw.floats(*window, 2, 3), attrs


@generates("Dilation2D")
def _(draw):
    image, window, attrs = _window(draw, dilates=True)
    attrs["rates"] = attrs.pop("dilations")
    return image, draw.floats(*window, 2), attrs


@generates("ExtractImagePatches")
def _(draw):
    image, window, attrs = _window(draw, dilates=True)
    attrs["rates"] = attrs.pop("dilations")
    return image, attrs | {"ksizes": [1, *window, 1]}


@generates("AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax", 60)
def _(draw):
    paddings = _ALL_PADDINGS if draw.op == "MaxPool" else _ALL_PADDINGS[:2]
    image, window, attrs = _window(draw, 3 if "3D" in draw.op else 2, paddings)
    if draw.op == "MaxPoolV2":
        return image, ints(1, *window, 1), i32(attrs.pop("strides")), attrs
    if draw.op == "MaxPool" and draw.chance(0.2):
        return image, {"ksize": [1, 1, 1, 2], "strides": [*attrs["strides"][:3], 2], "padding": "VALID"}
    return image, attrs | {"ksize": [1, *window, 1]}


def _halving(draw):
    """An image, what a stride of 2 makes of it, a filter, and the attributes."""
    spatial = 3 if "3D" in draw.op else 2
    image, half = draw.floats(2, *[6, 4, 2][:spatial], 3), draw.floats(2, *[3, 2, 1][:spatial], 3)
    weights = draw.floats(*[2] * spatial, 3, 1 if "Depthwise" in draw.op else 3)
    attrs = {"strides": [1, *[2] * spatial, 1], "padding": "SAME"}
    return image, half, weights, attrs | ({"ksize": attrs["strides"]} if "Pool" in draw.op else {})


@generates("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", 20)
def _(draw):
    image, half, weights, attrs = _halving(draw)
    return (
        i32(image.shape[1:3] if draw.op == "Conv2DBackpropInput" and draw.flag() else image.shape),
        weights,
        half,
        attrs,
    )


@generates("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", 4)
def _(draw):
    image, half, weights, attrs = _halving(draw)
    return image, i32(weights.shape), half, attrs


@generates("AvgPool3DGrad AvgPoolGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 MaxPoolGradWithArgmax", 4)
def _(draw):
    image, half, _, attrs = _halving(draw)
    if draw.op.startswith("Avg"):
        return i32(image.shape), half, attrs
    if draw.op.endswith("V2"):
        return image, half, half, i32(attrs.pop("ksize")), i32(attrs.pop("strides")), attrs
    return image, half, np.zeros(half.shape, np.int64) if draw.op.endswith("Argmax") else half, attrs


@generates("BatchToSpace BatchToSpaceND SpaceToBatch SpaceToBatchND", 100)
def _(draw):
    block = [draw.randint(1, 2) for _ in range(draw.randint(1, 2))] if draw.op.endswith("ND") else [2, 2]
    x = draw.floats(draw.choice([0, 4, 8]), draw.size(), draw.size(), 3)
    margins = draw.below(2, [len(block), 2])
    return (x, i32(block), margins) if draw.op.endswith("ND") else (x, margins, {"block_size": 2})


@generates("DepthToSpace SpaceToDepth")
def _(draw):
    return draw.floats(draw.size(), 2 * draw.size(), 2 * draw.size(), 4 * draw.size()), {"block_size": 2}


def _normalized(draw):
    layout = draw.choice(["NHWC", "NCHW"])
    x = draw.floats(draw.size(), 2, 3, 4)
    return x, draw.floats(4 if layout == "NHWC" else 2), {"data_format": layout, "is_training": draw.flag()}


@generates("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", 12)
def _(draw):
    x, vector, attrs = _normalized(draw)
    return x, *[vector] * 4, attrs


@generates("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", 12)
def _(draw):
    x, vector, attrs = _normalized(draw)
    return x, x, *[vector] * (len(draw.signature.inputs) - 2), attrs


@generates("LRN LRNGrad", 4)
def _(draw):
    return (draw.floats(1, 2, 3, 4),) * len(draw.signature.inputs)


@generates("SoftmaxCrossEntropyWithLogits", 20)
def _(draw):
    shape = [draw.size(), 3]
    return draw.floats(*shape), draw.floats(*draw.broadcastable(shape))


@generates("InTopK InTopKV2 SparseSoftmaxCrossEntropyWithLogits", 8)
def _(draw):
    logits = draw.floats(draw.size(), 3)
    return logits, draw.below(3, [len(logits)]), *{"InTopK": [{"k": 1}], "InTopKV2": [i32(1)]}.get(draw.op, [])


@generates("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate", 12)
def _(draw):
    rest = [f32([1, 1]), f32([0, 0])] if draw.op == "ScaleAndTranslate" else []
    return draw.floats(draw.size(), 2, 3, 4), ints(draw.size(), 5), *rest


@generates("CropAndResize", 12)
def _(draw):
    count = draw.size()
    return draw.floats(2, 3, 3, 5), draw.floats(count, 4), draw.below(2, [count]), ints(6, 7)


@generates("AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB RGBToHSV", 4)
def _(draw):
    return draw.floats(2, 4, 3), *([f32(0.5)] if draw.op.startswith("Adjust") else [])


@generates("DecodeJpeg DecodePng", 8)
def _(draw):
    import tensorflow as tf

    encoded = draw.choice([tf.io.encode_png, tf.io.encode_jpeg])(np.zeros((4, 5, 3), np.uint8))
    return np.array(encoded.numpy(), object), {"channels": draw.choice([0, 1, 3])}


@generates("NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3", 4)
def _(draw):
    return draw.floats(5, 4), draw.floats(5), i32(3), *[f32(0.5)] * (len(draw.signature.inputs) - 3)


@generates("DecodeWav", 12)
def _(draw):
    import tensorflow as tf

    attrs = {"desired_samples": draw.choice([-1, 4, 20]), "desired_channels": draw.choice([-1, 1, 3])}
    return np.array(tf.audio.encode_wav(draw.floats(9, 2), 8000).numpy(), object), attrs


@generates("AudioSpectrogram")
def _(draw):
    return draw.floats(draw.randint(1, 30), 2), {"window_size": draw.randint(2, 9), "stride": draw.randint(1, 4)}


@generates("FFT IFFT IRFFT", 8)
def _(draw):
    spectrum = draw.floats(draw.randint(0, 2), 5).astype("complex64")
    return spectrum, *[i32([draw.choice([1, 4, 7, 8])])] * (draw.op == "IRFFT"), {}


@generates("RFFT", 12)
def _(draw):
    return draw.floats(draw.randint(0, 2), draw.choice([8, 9])), i32([draw.choice([1, 4, 7, 8])]), {}


@generates("Mfcc", 4)
def _(draw):
    return np.abs(draw.floats(2, 3, 129)), i32(16000), {"dct_coefficient_count": 7}


_BYTES = {"T": DType.quint8, "T1": DType.quint8, "T2": DType.quint8, "Tinput": DType.quint8, "Tfilter": DType.quint8}
_WINDOW = {"strides": [1, 2, 2, 1], "ksize": [1, 2, 2, 1], "padding": "SAME"}
_QUANTIZED = {
    "QuantizedAvgPool QuantizedMaxPool QuantizedRelu QuantizedRelu6": [(1, 4, 6, 3)],
    "QuantizedBiasAdd": [(2, 3), (3,)],
    "QuantizedConv2D": [(1, 4, 6, 3), (2, 2, 3, 5)],
    "QuantizedMatMul": [(2, 3), (3, 4)],
}


@generates(" ".join(_QUANTIZED), 4)
def _(draw):
    shapes = next(shapes for ops, shapes in _QUANTIZED.items() if draw.op in ops.split())
    attrs = {name: value for name, value in (_BYTES | _WINDOW).items() if name in draw.signature.attr_types}
    attrs |= {"out_type": DType.qint32} if draw.op == "QuantizedBiasAdd" else {}
    return *(np.ones(shape, np.uint8) for shape in shapes), *[f32(0), f32(1)] * len(shapes), attrs


@generates("QuantizedReshape", 4)
def _(draw):
    return np.ones((2, 3), np.uint8), ints(-1), f32(0), f32(1), {"T": DType.quint8}


@generates("RequantizationRange Requantize", 4)
def _(draw):
    attrs = {"Tinput": DType.qint32} | ({"out_type": DType.quint8} if draw.op == "Requantize" else {})
    return np.ones((2, 3), np.int32), *[f32(0), f32(1)] * (len(draw.signature.inputs) // 2), attrs

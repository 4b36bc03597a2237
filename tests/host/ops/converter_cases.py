"""More inputs for the ops that a converter takes: the attributes, repeats and gaps on which a shape does not depend."""

import numpy as np
from ops.inputs import f32, i32, ints

from optihost import DType

MORE = {}
"""For each op, a function from a Draw to its arguments, with a dict of attributes last."""


def more(ops):
    return lambda function: MORE.update(dict.fromkeys(ops.split(), function))


def _numbers(draw, *shape):
    return draw.tensor(shape, draw.choice([DType.float32, DType.float32, DType.int32]))


def _ids(draw, low, high, *shape):
    return i32([draw.randint(low, high) for _ in range(int(np.prod(shape)))]).reshape(shape)


@more("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor")
def _(draw):
    modes = [{}, {"align_corners": True}, *[{"half_pixel_centers": True}] * (draw.op != "ResizeArea")]
    image = draw.floats(1, draw.randint(1, 7), draw.randint(2, 7), 2)
    return image, ints(draw.randint(1, 9), draw.randint(1, 9)), draw.choice(modes)


@more("AvgPool MaxPool Conv2D DepthwiseConv2dNative")
def _(draw):
    window, stride = draw.randint(1, 2), draw.randint(2, 4)
    image, attrs = draw.floats(1, draw.randint(3, 8), 6, 2), {"strides": [1, stride, stride, 1], "padding": "SAME"}
    if "Pool" in draw.op:
        return image, attrs | {"ksize": [1, window, window, 1]}
    return image, draw.floats(window, window, 2, 2), attrs


@more("CropAndResize")
def _(draw):
    attrs = {"method": draw.choice(["bilinear", "nearest"]), "extrapolation_value": draw.choice([0.0, 2.0])}
    boxes = np.abs(draw.floats(2, 4)) * draw.choice([0.5, 0.7])
    return draw.floats(2, 5, 6, 2), boxes, ints(1, 0), ints(draw.randint(1, 4), 3), attrs


@more("Roll")
def _(draw):
    count = draw.randint(1, 2)
    return _numbers(draw, 3, 4), _ids(draw, -6, 6, count), _ids(draw, -2, 1, count), {}


@more("ReverseSequence")
def _(draw):
    batch, sequence = draw.sample(range(3), 2)
    return _numbers(draw, 3, 3, 3), _ids(draw, 0, 3, 3), {"seq_dim": sequence, "batch_dim": batch}


@more("ScatterNd")
def _(draw):
    return _ids(draw, 0, 3, 3, 1), _numbers(draw, 3, 2), ints(4, 2), {}


@more("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate")
def _(draw):
    x = _numbers(draw, 4, 2)
    return x, _ids(draw, 0, 3, 3, 1), draw.tensor([3, 2], DType.of(x.dtype)), {}


@more("SparseToDense")
def _(draw):
    places = sorted(draw.sample(range(6), 3))
    indices, shape = (i32(places), ints(6)) if draw.flag() else (i32([divmod(each, 3) for each in places]), ints(2, 3))
    values = _numbers(draw, *draw.choice([[], [3]]))
    return indices.astype(np.int64), shape.astype(np.int64), values, draw.tensor([], DType.of(values.dtype)), {}


@more("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum")
def _(draw):
    return _numbers(draw, 4, 2), np.sort(_ids(draw, 0, 3, 4)), {}


@more("SegmentMaxV2 SegmentMinV2 SegmentProdV2 SegmentSumV2")
def _(draw):
    return _numbers(draw, 4, 2), np.sort(_ids(draw, 0, 3, 4)), i32(5), {}


@more("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum")
def _(draw):
    return _numbers(draw, 4, 2), _ids(draw, -draw.flag(), 3, 4), i32(draw.randint(4, 5)), {}


@more(" ".join(f"SparseSegment{kind}{end}" for kind in ("Mean", "SqrtN", "Sum") for end in ("", "WithNumSegments")))
def _(draw):
    count = [i32(5)] * draw.op.endswith("Segments")
    return draw.floats(3, 2), _ids(draw, 0, 2, 4), np.sort(_ids(draw, 0, 3, 4)), *count, {}


@more("SparseFillEmptyRows")
def _(draw):
    indices = np.int64([divmod(each, 2) for each in sorted(draw.sample(range(8), 3))])
    return indices, draw.floats(3), np.int64([4, 2]), f32(7), {}


@more("SparseReshape")
def _(draw):
    indices = np.int64([divmod(each, 3) for each in sorted(draw.sample(range(12), 3))])
    return indices, np.int64([4, 3]), np.int64(draw.choice([[-1], [2, -1], [3, 2, 2]])), {}


@more("Bincount DenseBincount")
def _(draw):
    shape = [5] if draw.op == "Bincount" or draw.flag() else [2, 3]
    attrs = {"binary_output": draw.flag()} if draw.op == "DenseBincount" else {}
    weights = draw.floats(*shape) if draw.flag() and not any(attrs.values()) else np.zeros(0, draw.choice(["f", "i"]))
    return _ids(draw, 0, 5, *shape), i32(draw.randint(3, 7)), weights, attrs


@more("Unique UniqueWithCounts")
def _(draw):
    return _ids(draw, -2, 2, 6).astype(draw.choice([np.int32, np.int64, np.float32])), {}


@more("ArgMax ArgMin TopKV2")
def _(draw):
    return _ids(draw, -1, 1, 2, 6).astype(draw.choice([np.int32, np.float32])), i32(1 + 2 * ("K" in draw.op)), {}


@more("LRN")
def _(draw):
    return draw.floats(1, 2, 2, 5), {"depth_radius": draw.randint(1, 3), "bias": 2.0, "alpha": 0.5, "beta": 0.75}


@more("LeakyRelu")
def _(draw):
    return draw.floats(9), {"alpha": draw.choice([-0.5, 0.0, 0.3, 2.0])}


@more("MatrixDiag MatrixDiagPart")
def _(draw):
    return _numbers(draw, 2, draw.randint(1, 3), draw.randint(1, 3)), {}


@more("MatrixDiagPartV2 MatrixDiagPartV3")
def _(draw):
    return draw.floats(draw.randint(1, 2), 3, 4), i32(draw.choice([0, 0, 1, -1, [-1, 1]])), f32(draw.randint(0, 1)), {}


@more("MatrixDiagV2 MatrixDiagV3")
def _(draw):
    return (
        draw.floats(draw.randint(1, 2), draw.randint(1, 3)),
        i32(draw.choice([0, 0, 1, -1])),
        i32(-1),
        i32(-1),
        f32(draw.randint(0, 1)),
        {},
    )


@more("MatrixSetDiagV3")
def _(draw):
    offset = draw.choice([0, 1, -1])
    return draw.floats(2, 3, 4), draw.floats(2, 3 - (offset < 0)), i32(offset), {}


@more("MatrixDeterminant")
def _(draw):
    return draw.floats(2, 2, 2), {}


@more("BiasAddV1")
def _(draw):
    return draw.floats(2, 3), draw.floats(3), {}


@more("NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5")
def _(draw):
    version = int(draw.op[-1])
    limits = [f32(0.2), f32(-0.5), f32(draw.choice([0, 0.5]))][: {2: 1, 5: 3}.get(version, 2)]
    attrs = {"pad_to_max_output_size": draw.flag()} if version > 3 else {}
    return draw.floats(6, 4), draw.floats(6), i32(draw.randint(2, 7)), *limits, attrs


@more("CombinedNonMaxSuppression")
def _(draw):
    attrs = {"clip_boxes": draw.flag(), "pad_per_class": draw.flag()}
    return draw.floats(1, 4, draw.randint(1, 2), 4), draw.floats(1, 4, 2), i32(2), i32(5), f32(0.3), f32(0), attrs


@more("Conv2DBackpropInput")
def _(draw):
    size, window, stride, padding = (
        draw.randint(4, 7),
        draw.randint(1, 4),
        draw.randint(1, 3),
        draw.choice(["SAME", "VALID"]),
    )
    small = -(-(size if padding == "SAME" else size - window + 1) // stride)
    attrs = {"strides": [1, stride, stride, 1], "padding": padding}
    return ints(1, size, size, 2), draw.floats(window, window, 2, 3), draw.floats(1, small, small, 3), attrs


@more("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def _(draw):
    attrs = {"range_given": True, "signed_input": draw.flag(), "narrow_range": draw.flag()}
    return draw.floats(9), f32(-1 * attrs["signed_input"]), f32(1.5), *[i32(8)] * draw.op.endswith("3"), attrs


@more("RFFT RFFT2D")
def _(draw):
    return draw.floats(2, 4, 8), i32([4, draw.choice([4, 8, 16])][-1 - draw.op.endswith("2D") :]), {}


@more("StringToNumber")
def _(draw):
    dtype = draw.choice([DType.float32, DType.int32, DType.int64])
    texts = [b"-7", b" 12", b"007", b"16777217", *[b"1e-3", b"-.5"] * dtype.is_float]
    return np.array(texts, object), {"out_type": dtype}


@more("RaggedRange")
def _(draw):
    return _ids(draw, -2, 2, 3), _ids(draw, -2, 5, 3), i32(draw.choice([1, 2, -1])), {}


@more("ParallelDynamicStitch")
def _(draw):
    order = draw.sample(range(4), 4)
    return [i32(order[:1]), i32(order[1:])], [draw.floats(1, 2), draw.floats(3, 2)], {}

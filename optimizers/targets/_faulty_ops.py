"""Rules that write an op that a converter gets wrong with ops that it gets right. Each target's optimizer picks its own."""

import numpy as np

from optihost import Array, Builder, DType, Node, Value
from optihost.patterns import const, op, rest, rule, var

_IS_SOUND = "_has_sound_segments"
"""Marks a segment op whose ids are never negative, and whose empty segments are seen to."""


def _may_be_negative(x: Value) -> bool:
    """Of integers. An element that is a size never is."""
    if x.dtype.numpy.kind != "i":
        return False
    if x.constant is not None:
        return bool((x.constant < 0).any())
    return any(each is None or (isinstance(each, int) and each < 0) for each in x.fact.elements or [None])


@rule(op("FloorDiv", "FloorMod")(var.x, var.y))
def floor_division(build: Builder, root: Node, x: Value, y: Value) -> Value | None:
    """The truncated quotient is one too large where there is a remainder whose sign is not the divisor's."""
    if not (_may_be_negative(x) or _may_be_negative(y)):
        return None
    quotient = build.TruncateDiv(x, y)
    remainder = x - quotient * y
    signed = remainder * build.Sign(y) if _may_be_negative(y) else remainder
    excess = build.Cast(build.Less(signed, 0), DstT=x.dtype)
    return quotient - excess if root.op == "FloorDiv" else remainder + excess * y


@rule(op.OneHot(var.indices, var.depth, var.on, var.off))
def one_hot(build: Builder, root: Node, indices: Value, depth: Value, on: Value, off: Value) -> Value | None:
    axis, places = root.attrs["axis"], build.Range(0, depth, 1)
    if axis != -1:
        if indices.shape is None:
            return None
        places = build.Reshape(places, [-1] + [1] * (len(indices.shape) - axis))
    if indices.dtype is DType.int64:
        places = build.Cast(places, DstT=DType.int64)
    elif indices.dtype is not DType.int32:
        indices = build.Cast(indices, DstT=DType.int32)
    return build.SelectV2(build.Equal(build.ExpandDims(indices, axis), places), on, off)


@rule(op.BiasAdd(var.x, var.bias, data_format="NCHW"))
def bias_of_first_channels(build: Builder, x: Value, bias: Value) -> Value | None:
    if bias.constant is not None or x.shape is None:
        return None
    return x + build.Reshape(bias, [-1] + [1] * (len(x.shape) - 2))


@rule(op("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")(var.x, rest.others))
def diagonal_matrix(build: Builder, x: Value, others: list[Value]) -> Value | None:
    if others and [each.number for each in others[:3]] != [0, -1, -1]:
        return None
    shape = build.Shape(x)
    places = build.Range(0, build.GatherV2(shape, build.Size(shape) - 1, 0), 1)
    padding = others[3] if others else np.zeros((), x.dtype.numpy)
    return build.SelectV2(build.Equal(build.ExpandDims(places, 1), places), build.ExpandDims(x, -1), padding)


@rule(op.ScatterNd(var.indices, var.updates, var.shape))
def scatter_into_zeros(build: Builder, indices: Value, updates: Value, shape: Value) -> Value | None:
    """Updates of the same place add up."""
    if not (updates.dtype.is_float or updates.dtype.is_integer):
        return None
    return build.TensorScatterAdd(build.Fill(shape, np.zeros((), updates.dtype.numpy)), indices, updates)


def _segment_count(build: Builder, ids: Value) -> Value:
    return build.Max(build.ConcatV2([ids, [-1]], 0), 0) + 1


@rule(op("SparseSegmentMean", "SparseSegmentSqrtN")(var.x, var.rows, var.ids))
def counted_segments(build: Builder, root: Node, x: Value, rows: Value, ids: Value) -> Node:
    """tf2onnx divides an empty segment by zero, unless it is told how many there are."""
    return build.node(f"{root.op}WithNumSegments", x, rows, ids, _segment_count(build, ids))


@rule(op("SegmentMax", "SegmentMin", "SegmentMean")(var.x, var.ids))
def empty_segments(build: Builder, root: Node, x: Value, ids: Value) -> Value | None:
    """A segment with no rows is zero."""
    if x.shape is None or not (x.dtype.is_float or (x.dtype.is_integer and root.op != "SegmentMean")):
        return None
    count = _segment_count(build, ids)
    if root.op == "SegmentMean":
        return build.SparseSegmentMeanWithNumSegments(x, build.Range(0, build.Size(ids), 1), ids, count)
    ones = build.Fill(build.Shape(ids), 1.0)
    sizes = build.node("UnsortedSegmentSum", ones, ids, count, _has_sound_segments=True).output
    has_rows = build.Reshape(build.Greater(sizes, 0.0), [-1] + [1] * (len(x.shape) - 1))
    extremes = build.node(f"Unsorted{root.op}", x, ids, count, _has_sound_segments=True).output
    return build.SelectV2(has_rows, extremes, np.zeros((), x.dtype.numpy))


@rule(op(*(f"UnsortedSegment{kind}" for kind in ("Max", "Min", "Prod", "Sum")))(var.x, var.ids, var.count))
def unsorted_segments(build: Builder, root: Node, x: Value, ids: Value, count: Value) -> Value | None:
    """Rows with a negative id go to one more segment, which is dropped. An empty segment's extreme is a finite number."""
    if root.attrs.get(_IS_SOUND) or count.shape != ():
        return None
    spare = count if count.dtype is ids.dtype else build.Cast(count, DstT=ids.dtype)
    longer = build.copy(root, [x, build.SelectV2(build.Less(ids, 0), spare, ids), count + 1], _has_sound_segments=True)
    result = build.GatherV2(longer.output, build.Range(0, count, 1), 0)
    if x.dtype in (DType.float16, DType.float32, DType.float64) and root.op.endswith(("Max", "Min")):
        limits = np.finfo(x.dtype.numpy)
        return build.Maximum(result, limits.min) if root.op.endswith("Max") else build.Minimum(result, limits.max)
    return result


@rule(op("MaxPool", "MaxPoolV2", "MirrorPad", "Pad", "PadV2")(var.x, rest.others))
def wide_integers(build: Builder, root: Node, x: Value, others: list[Value]) -> Value | None:
    """tf2onnx pools and pads these in float32. It leaves alone another type that holds them."""
    is_pool = root.op.startswith("MaxPool")
    if x.dtype not in ((DType.int32,) if is_pool else (DType.uint32, DType.uint64)):
        return None
    wide = DType.float64 if is_pool else DType.int64
    if root.op == "PadV2":
        others = [others[0], build.Cast(others[1], DstT=wide)]
    return build.Cast(build.copy(root, [build.Cast(x, DstT=wide), *others], T=wide).output, DstT=x.dtype)


@rule(op.RightShift(var.x, var.places))
def signed_shift(build: Builder, x: Value, places: Value) -> Value | None:
    """tf2onnx shifts an int8 as a uint8, which loses its sign. As in TensorFlow, a shift is by 7 places at most."""
    if x.dtype is not DType.int8:
        return None
    x, places = (build.Cast(each, DstT=DType.int32) for each in (x, places))
    return build.Cast(build.RightShift(x, build.Minimum(places, 7)), DstT=DType.int8)


@rule(op.GatherV2(var.x, var.indices, const.axis))
def axes_from_the_front(build: Builder, root: Node, x: Value, indices: Value, axis: Array) -> Node | None:
    """With batch axes, tf2onnx cannot count from the end. ONNX Runtime may abort on what it writes."""
    batch, along = root.attrs["batch_dims"], axis.item(0)
    if not batch or min(batch, along) >= 0 or x.shape is None or indices.shape is None:
        return None
    batch, along = batch + len(indices.shape) * (batch < 0), along + len(x.shape) * (along < 0)
    return (
        build.copy(root, [x, indices, np.array(along, axis.dtype)], batch_dims=batch)
        if min(batch, along) >= 0
        else None
    )


@rule(op("Equal", "NotEqual")(var.x, var.y, incompatible_shape_error=False))
def unlike_shapes(build: Builder, root: Node, x: Value, y: Value) -> Value | None:
    """This is Python's `==`, which has one answer for shapes that do not broadcast. ONNX has an error."""
    pairs = zip((x.shape or ())[::-1], (y.shape or ())[::-1], strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and 1 not in (a, b) and a != b for a, b in pairs)
    return build.constant(np.array(root.op == "NotEqual")) if clash else None


@rule(op.Softplus(var.x))
def softplus(build: Builder, x: Value) -> Value:
    """TFLite computes log(1 + exp(x)), which overflows. With -|x| in the exponent it cannot."""
    is_positive = build.Greater(x, 0.0)
    return build.SelectV2(is_positive, x, 0.0) + build.Log(build.Exp(build.SelectV2(is_positive, -x, x)) + 1.0)


@rule(op.StridedSlice(var.x, const.begin, var.end, var.strides))
def unused_begin(build: Builder, root: Node, x: Value, begin: Array, end: Value, strides: Value) -> Node | None:
    """tf2onnx may read a start, or the stride of an ellipsis, that a mask says to ignore."""
    no_range = root.attrs["new_axis_mask"] | root.attrs["ellipsis_mask"]
    ignored = root.attrs["begin_mask"] & ~root.attrs["shrink_axis_mask"] | no_range

    def plain(given: Array, mask: int, idle: int) -> Array:
        return np.array([idle if mask >> at & 1 else each for at, each in enumerate(given.flat)], given.dtype)

    if begin.ndim != 1:
        return None
    starts, steps = plain(begin, ignored, 0), strides.constant
    if steps is not None and steps.ndim == 1 and (plain(steps, no_range, 1) != steps).any():
        return build.copy(root, [x, starts, end, plain(steps, no_range, 1)])
    return build.copy(root, [x, starts, end, strides]) if (starts != begin).any() else None


@rule(op.TruncateDiv(var.x, var.y))
def truncated_floats(build: Builder, x: Value, y: Value) -> Value | None:
    if not x.dtype.is_float:
        return None
    quotient = build.RealDiv(x, y)
    return build.SelectV2(build.Less(quotient, 0.0), build.Ceil(quotient), build.Floor(quotient))


@rule(op("NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5")(var.boxes, rest.others))
def suppression(build: Builder, root: Node, boxes: Value, others: list[Value]) -> list[Value] | None:
    """TFLite always pads its results, and selects a box with no area again and again.

    Such a box overlaps nothing, so it is exchanged for one that has an area and a place of its own beyond all others.
    TFLite also takes equal scores in any order, so it gets their ranks, in which the first of them is highest.
    It suppresses at the threshold too, so it gets the next float. None may follow 1, so then all boxes are exchanged.
    """
    if root.attrs.get("_has_sound_boxes") or boxes.dtype is not DType.float32:
        return None
    if root.op.endswith("V5") and others[-1].number != 0:  # soft suppression computes with the scores
        return None
    top, left, bottom, right = build.node("Split", 1, boxes, num_split=4).outputs
    has_area = build.Greater(build.Abs((bottom - top) * (right - left)), 0.0)
    beyond = build.Max(build.ConcatV2([build.Reshape(build.Abs(boxes), [-1]), [1.0]], 0), 0)
    scores, most, overlap, lowest, *softness = others
    size = build.Size(scores)
    rows = build.Cast(build.Range(1, size + 1, 1), DstT=DType.float32)
    step, first = np.array([[2, 0, 2, 0], [0, 0, 1, 1]], np.float32)
    apart = (build.ExpandDims(rows, 1) * step + first) * beyond
    sound = build.SelectV2(build.LogicalAnd(has_area, build.Less(overlap, 1.0)), boxes, apart)
    nudge = build.Maximum(overlap * (1.25 * 2.0**-24), 2.0**-126)  # rounds to one unit in the last place
    overlap = build.Minimum(overlap + nudge, 1.0)
    order = build.node("TopKV2", scores, size).outputs[1]
    places = build.node("TopKV2", -build.Cast(order, DstT=DType.float32), size).outputs[1]
    ranks = build.Cast(size - places, DstT=DType.float32) * build.Cast(
        build.Greater(scores, lowest), DstT=DType.float32
    )
    ranked = [sound, ranks, most, overlap, np.array(0.5, np.float32), *softness]
    kind = root.op.replace("V3", "V4")
    *padded, count = build.node(kind, *ranked, pad_to_max_output_size=True, _has_sound_boxes=True).outputs
    if softness:  # the second result is the selected boxes' scores, and then zeros
        selected = padded[0] + size * build.Cast(build.Less(padded[1], 0.5), DstT=DType.int32)
        padded[1] = build.GatherV2(build.ConcatV2([scores, [0.0]], 0), selected, 0)
    if root.attrs.get("pad_to_max_output_size"):
        return [*padded, count]
    return [*(build.Slice(each, [0], build.Pack([count])) for each in padded), count][: len(root.outputs)]


@rule(op.TensorScatterUpdate(var.x, var.indices, var.updates))
def last_update_wins(build: Builder, x: Value, indices: Value, updates: Value) -> Value | None:
    """TFLite adds up the updates of one place. Here each place takes its row from x, or from its last update."""
    depth = (indices.shape or (None,))[-1]
    if not isinstance(depth, int) or not depth or len(indices.shape or ()) < 2:
        return None
    shape = build.Shape(x)
    indices = indices if indices.dtype is DType.int32 else build.Cast(indices, DstT=DType.int32)
    places, *columns = build.node("Unpack", build.Reshape(indices, [-1, depth]), num=depth, axis=1).outputs
    size = build.GatherV2(shape, 0, 0)
    for axis, column in enumerate(columns, 1):
        length = build.GatherV2(shape, axis, 0)
        places, size = places * length + column, size * length
    count, tail = build.Size(places), build.Slice(shape, [depth], [-1])
    rows = [
        build.Reshape(each, build.ConcatV2([build.Pack([n]), tail], 0)) for each, n in ((x, size), (updates, count))
    ]
    last = build.UnsortedSegmentMax(build.Range(size, size + count, 1), places, size)
    chosen = build.Maximum(last, build.Range(0, size, 1))
    return build.Reshape(build.GatherV2(build.ConcatV2(rows, 0), chosen, 0), shape)


@rule(op("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")(var.x, rest.ends))
def other_widths(build: Builder, root: Node, x: Value, ends: list[Value]) -> Value | None:
    """TFLite cannot run what its converter makes of a quantizer with other than 8 bits. Floats can round as well.

    Its layers also want weights whose zero is the middle level. With another they fail, or ignore that.
    """
    given = [each.constant for each in ends] or [np.array(root.attrs[name], np.float32) for name in ("min", "max")]
    low, high = given
    if low is None or high is None or low.shape != high.shape or not np.all(low < high):
        return None
    first, last = np.float32(root.attrs["narrow_range"]), np.float32(2 ** root.attrs["num_bits"] - 1)
    step, half = np.asarray((high - low) / (last - first)), np.float32(0.5)
    zero = np.floor(np.clip(first - low / step, first, last) + half)  # the range moves a little, to have a level at 0
    is_weight = x.constant is not None and x.constant.ndim > 1 and not any("Gather" in each.op for each in root.users)
    if root.attrs["num_bits"] == 8 and not (is_weight and np.any(zero != 128)):
        return None
    levels = build.Maximum(build.Minimum(x / step, np.asarray(last - zero)), np.asarray(first - zero))
    # The mark tells verification that a runtime may end one step off here.
    return build.node("Floor", levels + 0.5, _is_quantizer=True).output * step

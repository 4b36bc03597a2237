"""Does with ops what XLA does and a CPU kernel does not: mostly, to bring an index or a number into its range."""

from collections.abc import Callable

import numpy as np

from optihost import Builder, DType, Edit, Node, Value

GATHERS = ("Gather", "GatherV2")
_TOTALS = ("Sum", "Mean", "Prod", "Cumsum", "Cumprod", "CumulativeLogsumexp", "DepthwiseConv2dNative")

Repair = Callable[[Edit, Node], None]


def repair_for(node: Node) -> Repair | None:
    """What makes a CPU kernel give this node's answers under XLA, if anything has to."""
    if node.op == "Cast":
        return _saturate if node.inputs[0].dtype.is_float and node.output.dtype.is_integer else None
    if node.op in GATHERS:
        return _clamp_indices if node.can_raise else None
    if node.op == "GatherNd" and node.inputs[1].dtype in (DType.int32, DType.int64):
        return None if is_made_of_sizes(node.inputs[1]) else _clamp_points
    if node.op == "ScatterNd" or node.op.startswith("TensorScatter"):
        return None if is_made_of_sizes(node.inputs[node.op != "ScatterNd"]) else _skip_points
    if node.op.startswith("UnsortedSegment"):
        return None if is_made_of_sizes(node.inputs[1]) else _skip_segments
    if node.op in _TOTALS and node.output.dtype in (DType.float16, DType.bfloat16):
        return _total_in_float32
    if node.op == "TopKV2" and not node.attrs["sorted"]:  # XLA sorts all the same
        return lambda edit, top: edit.change(top, attrs={"sorted": True})
    if node.op == "ClipByValue":
        return _clip_from_below_first
    # XLA too refuses the bounds of a slice if it can work them out as it compiles. It can for all but a loop's.
    if node.op == "Slice" and min(node.inputs[2].fact.ints or [-1]) >= 0:
        return _clamp_start if _varies_in_loop(node.inputs[1]) else None
    if node.op == "StridedSlice" and node.attrs["shrink_axis_mask"] and node.inputs[1].fact.static_shape:
        return _clamp_places if _varies_in_loop(node.inputs[1]) else None
    return None


def is_made_of_sizes(indices: Value) -> bool:
    """Whether no request can choose them, but by its shapes."""
    elements = indices.fact.elements
    return indices.tensor is not None or (elements is not None and None not in elements)


def _varies_in_loop(value: Value) -> bool:
    graph, body = value.node.graph, value.node.function
    if body is None or is_made_of_sizes(value):
        return False
    if not any(node.call and node.call.kind == "while" for node in graph.call_graph.callers(body.name)):
        return False
    sources = graph.upstream([value.node])
    return any(
        old.node in sources and _origin(new) != old for old, new in zip(body.arguments, body.results, strict=False)
    )


def _origin(value: Value) -> Value:
    while value.node.op == "Identity":
        value = value.node.inputs[0]
    return value


def _rank(build: Builder, x: Value) -> Value:
    """tf2onnx reads no Rank."""
    return build.GatherV2(build.Shape(build.Shape(x)), 0, 0)


def _sizes(build: Builder, x: Value, axes: Value, dtype: DType) -> Value:
    return build.GatherV2(build.Shape(x, out_type=dtype), build.FloorMod(axes, _rank(build, x)), 0)


def _clamp_indices(edit: Edit, gather: Node) -> None:
    build, (table, indices, *axis) = edit.build, gather.inputs
    along = build.Cast(axis[0], DstT=DType.int32) if axis else build.constant(0, DType.int32)
    clamped = build.Maximum(build.Minimum(indices, _sizes(build, table, along, indices.dtype) - 1), 0)
    edit.change(gather, inputs=[table, clamped, *axis])


def _axes_of(build: Builder, points: Value) -> Value:
    return build.Range(0, build.GatherV2(build.Shape(points), _rank(build, points) - 1, 0), 1)


def _skip_points(edit: Edit, scatter: Node) -> None:
    """XLA skips a point that is out of range. Here it goes to a spare row, which is then cut off."""
    build, is_new = edit.build, scatter.op == "ScatterNd"
    if is_new:
        points, updates, shape = scatter.inputs
    else:
        table, points, updates = scatter.inputs
        shape = build.Shape(table, out_type=points.dtype)

    def is_first(axes: Value) -> Value:
        return build.Cast(build.Equal(axes, 0), DstT=points.dtype)

    axes = _axes_of(build, points)
    sizes = build.GatherV2(shape, axes, 0)
    is_inside = build.All((points >= 0) & (points < sizes), -1, keep_dims=True)
    points = build.SelectV2(is_inside, points, sizes * is_first(axes))
    if is_new:
        inputs = [points, updates, shape + is_first(_axes_of(build, shape))]
    else:
        inputs = [build.ConcatV2([table, build.GatherV2(table, [0], 0)], 0), points, updates]
    grown = build.node(scatter.op, *inputs).output
    edit.forward(scatter, build.StridedSlice(grown, [0], [-1], [1]))


def _skip_segments(edit: Edit, node: Node) -> None:
    """XLA skips a row whose id is too large, as a CPU kernel does one whose id is negative."""
    build, (x, ids, count) = edit.build, node.inputs
    is_inside = ids < (count if count.dtype is ids.dtype else build.Cast(count, DstT=ids.dtype))
    edit.change(node, inputs=[x, build.SelectV2(is_inside, ids, -1), count])


def _total_in_float32(edit: Edit, node: Node) -> None:
    """A CPU kernel adds up in the half type itself, so that a sum of ones stops at 2048 or 256."""
    build, half = edit.build, node.output.dtype
    inputs = [build.Cast(each, DstT=DType.float32) if each.dtype is half else each for each in node.inputs]
    edit.replace(node, build.Cast(build.copy(node, inputs, T=DType.float32).output, DstT=half))


def _clamp_points(edit: Edit, gather: Node) -> None:
    build, (table, points) = edit.build, gather.inputs
    sizes = build.GatherV2(build.Shape(table, out_type=points.dtype), _axes_of(build, points), 0)
    edit.change(gather, inputs=[table, build.Maximum(build.Minimum(points, sizes - 1), 0)])


def _clip_from_below_first(edit: Edit, clip: Node) -> None:
    """Where the bounds cross, XLA gives the upper one and a CPU kernel the lower."""
    x, low, high = clip.inputs
    raised = edit.build.Maximum(x, low)
    edit.change(clip, op="Minimum", inputs=[raised, high])


def _clamp_start(edit: Edit, node: Node) -> None:
    build, (x, start, size) = edit.build, node.inputs
    last = build.Shape(x, out_type=start.dtype) - size
    edit.change(node, inputs=[x, build.Maximum(build.Minimum(start, last), 0), size])


def _clamp_places(edit: Edit, node: Node) -> None:
    """Each `i` of `x[i]`. It may be negative."""
    build, (x, start, *others) = edit.build, node.inputs
    bits = 1 << np.arange((start.fact.static_shape or [0])[0])
    shrinks, is_new, is_ellipsis = (
        bits & node.attrs[f"{name}_mask"] != 0 for name in ("shrink_axis", "new_axis", "ellipsis")
    )
    # After an ellipsis, axes count from the end.
    axes = np.cumsum(~is_new) - 1 - np.cumsum(is_ellipsis) * np.count_nonzero(~is_new)
    sizes = _sizes(build, x, build.constant(axes, DType.int32), start.dtype)
    clamped = build.Maximum(build.Minimum(start, sizes - 1), -sizes)
    edit.change(node, inputs=[x, build.SelectV2(shrinks, clamped, start), *others])


def _saturate(edit: Edit, cast: Node) -> None:
    """XLA takes a finite negative number to an unsigned type by way of a wider signed one, so that it wraps around."""
    build, [x], dtype = edit.build, cast.inputs, cast.output.dtype
    result = _saturated(build, x, dtype)
    if dtype.numpy.kind == "u":
        signed = _saturated(build, x, DType.of(f"int{min(16 * dtype.numpy.itemsize, 64)}"))
        result = build.SelectV2((x < 0) & (x > -np.inf), build.Cast(signed, DstT=dtype), result)
    edit.replace(cast, result)


def _saturated(build: Builder, x: Value, dtype: DType) -> Value:
    """A float beyond an integer type becomes that type's end, and NaN becomes 0."""
    ends = np.iinfo(dtype.numpy)
    with np.errstate(over="ignore"):  # each is 0 or a power of two, so it is exact or infinite
        low, high = np.array([float(ends.min), float(ends.max + 1)]).astype(x.dtype.numpy)
    least, most, zero = (build.constant(np.array(each, dtype.numpy)) for each in (ends.min, ends.max, 0))
    inside = build.SelectV2(x > low, build.Cast(x, DstT=dtype), build.SelectV2(x <= low, least, zero))
    return build.SelectV2(x >= high, most, inside)

"""Write the forms that the TFLite converter turns into builtin ops.

An exact GELU in any spelling gets the one that Keras exports. AddN becomes AddV2, which can be quantized and delegated.
Softplus, Expm1 and Log1p get formulas that neither overflow nor lose their digits, as the converter's own do.
Image patches become lookups and a transpose. A FakeQuant of other than 8 bits, or of weights with a lopsided range,
becomes arithmetic. A slice of open sizes adds its new axes afterwards, and a sum of no terms is set to zero.
A slice that ends at 0 gets a stride of 2, to stay empty. Bytes are compared as int32.
Tensor lists and loops get the static shapes that follow from the inputs', so pin the batch with `--input-shape`.

Before:
    x = Placeholder(dtype=float32, shape=<1, 8>)
    scaled = RealDiv(x, 1.4142135)
    erf = Erf(scaled)
    gate = AddV2(erf, 1.0)
    gated = Mul(x, gate)
    y = Mul(gated, 0.5)
After:
    x = Placeholder(dtype=float32, shape=<1, 8>)
    half = Mul(x, 0.5)
    minus = Neg(x)
    scaled = Mul(minus, 0.70710677)
    gate = Erfc(scaled)
    y = Mul(half, gate)
"""

import functools
from typing import Any

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, ShapeAttr, Trait, Value, composites, ops_with
from optihost.patterns import const, op, rest, rule, rules, var

from ..reading.operands import is_real
from ._faulty_ops import last_update_wins, other_widths, softplus, suppression
from ._missing_ops import clip, exact_gelu, expm1, has_sound_erf, log1p, negative_zero
from ._tensor_lists import written_shape
from ._windows import image_patches

# The converter fails to narrow the shapes in a body that two loops share.


@rule(composites.Gelu.pattern(x=var.x.where(has_sound_erf), approximate=False).named("whole").shared())
def gelu(build: Builder, root: Node, whole: composites.Gelu, x: Value) -> Value | None:
    """The converter finds a GELU only if nothing else reads its steps, and it merges equal steps first.

    So where something else may halve x too, the constants get a shape that others do not have.
    """
    found = (var.x * const.half.where(lambda half: np.all(half == 0.5)) * op.Erfc(-var.x * var._)).match(root, True)
    is_crowded = x.shape and (not whole.is_private or any(map(_halves, set(x.users).difference(whole.nodes))))
    if found and (not is_crowded or found["half"].shape == (1,)):
        return None
    if not is_crowded:
        return exact_gelu(build, x)
    half, slope = (np.array([each], x.dtype.numpy) for each in (0.5, 0.5**0.5))
    return x * half * build.Erfc(-x * slope)


def _halves(node: Node) -> bool:
    return node.op in ("Mul", "RealDiv") and any(each.number in (0.5, 2) for each in node.inputs)


@rule(op.AddN(rest.terms))
def pairwise_sum(build: Builder, terms: list[Value]) -> Value | None:
    return functools.reduce(build.AddV2, terms) if is_real(terms[0]) else None


@rule(op.Sum(var.x, const.axes))
def sum_of_nothing(build: Builder, root: Node, x: Value, axes: Array) -> Value | None:
    """The XNNPACK of TensorFlow 2.20 answers a sum of no terms with whatever its memory holds."""
    if root.attrs.get("_may_be_stale") or x.dtype is not DType.float32 or not x.shape or root.output.shape is None:
        return None
    if all(isinstance(x.shape[axis], int) and x.shape[axis] != 0 for axis in axes.flat):
        return None
    total = build.copy(root, [x, axes], _may_be_stale=True).output
    return build.SelectV2(build.Greater(build.Size(x), 0), total, 0.0)


@rule(op.StridedSlice(var.x, rest.bounds))
def new_axes(build: Builder, root: Node, x: Value, bounds: list[Value]) -> Value | None:
    """The converter adds a slice's new axes with a reshape, for which it must know all sizes but one."""
    dots, added, count = root.attrs["ellipsis_mask"], root.attrs["new_axis_mask"], (bounds[0].shape or (None,))[0]
    if not isinstance(count, int) or x.shape is None or sum(not isinstance(size, int) for size in x.shape) < 2:
        return None
    kept = [at for at in range(count) if not (added & ~dots) >> at & 1]
    if len(kept) == count:
        return None
    masks: dict[str, Any] = {
        name: sum((root.attrs[name] >> at & 1) << place for place, at in enumerate(kept))
        for name in ("begin_mask", "end_mask", "ellipsis_mask", "shrink_axis_mask")
    }
    result, axis = x, 0
    if kept:
        fewer = [build.GatherV2(each, kept, 0) if each.constant is None else each.constant[kept] for each in bounds]
        result = build.copy(root, [x, *fewer], new_axis_mask=0, **masks).output
    for at in range(count):
        if at not in kept:
            result, axis = build.ExpandDims(result, axis), axis + 1
        elif dots >> at & 1:
            axis += len(x.shape) - len(kept) + 1
        elif not root.attrs["shrink_axis_mask"] >> at & 1:
            axis += 1
    return result


@rule(op.StridedSlice(var.x, var.begin, const.end, const.strides))
def ends_at_zero(build: Builder, root: Node, x: Value, begin: Value, end: Array, strides: Array) -> Node | None:
    """XNNPACK reads `x[:0]` as `x[:]`. It leaves `x[:0:2]`, which is empty too, to LiteRT's own kernel."""
    if end.ndim != 1 or end.shape != strides.shape:
        return None
    no_end = root.attrs["end_mask"] | root.attrs["ellipsis_mask"] | root.attrs["new_axis_mask"]
    no_end |= root.attrs["shrink_axis_mask"]
    is_empty = (end == 0) & (strides == 1) & np.array([not no_end >> at & 1 for at in range(len(end))], bool)
    return build.copy(root, [x, begin, end, strides + is_empty]) if is_empty.any() else None


@rule(op("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")(var.x, var.y))
def compared_bytes(build: Builder, root: Node, x: Value, y: Value) -> Node | None:
    """LiteRT takes bytes for quantized floats, and may abort for want of their range."""
    if x.dtype not in (DType.uint8, DType.int8):
        return None
    return build.copy(root, [build.Cast(each, DstT=DType.int32) for each in (x, y)], T=DType.int32)


def _is_open(declared: Array) -> bool:
    return declared.ndim != 1 or bool((declared < 0).any())


def _narrowed(declared: Array, shape: tuple[int, ...] | None) -> Array | None:
    """A static shape, if it agrees with a declared one. In that, -1 is any size and a scalar is any shape."""
    if shape is None or (declared.ndim and declared.shape != (len(shape),)):
        return None
    return np.array(shape, declared.dtype) if ((declared == -1) | (declared == shape)).all() else None


@rule(op("TensorListReserve", "EmptyTensorList")(const.declared.where(_is_open), var.count))
def static_elements(build: Builder, root: Node, declared: Array, count: Value) -> Node | None:
    shape = _narrowed(declared, written_shape(root.output))
    return None if shape is None else build.copy(root, [shape, count])


_takes_shape_last = op("TensorListFromTensor", "TensorListGather", "TensorListGetItem", "TensorListStack")


@rule(_takes_shape_last(rest.others, const.declared.where(_is_open)))
def static_reads(build: Builder, root: Node, others: list[Value], declared: Array) -> Node | None:
    content = (root.output if root.op == "TensorListFromTensor" else others[0]).fact.content
    shape = _narrowed(declared, None if content is None else content.static_shape)
    return None if shape is None else build.copy(root, [*others, shape])


_apply_rules = rules(
    gelu,
    pairwise_sum,
    sum_of_nothing,
    new_axes,
    ends_at_zero,
    compared_bytes,
    clip,
    softplus,
    suppression,
    last_update_wins,
    expm1,
    log1p,
    negative_zero,
    image_patches,
    other_widths,
    static_elements,
    static_reads,
)


def _declare_loop_shapes(graph: Graph) -> None:
    for loop in graph.nodes(*ops_with(Trait.WHILE)):
        declared = loop.attrs["output_shapes"]
        if len(declared) == len(loop.outputs) and not loop.is_opaque:
            known = [value.fact.static_shape if is_real(value) else None for value in loop.outputs]
            shapes = tuple(old if new is None else ShapeAttr(new) for old, new in zip(declared, known, strict=True))
            if shapes != declared:
                with graph.edit("loop_shapes", loop) as edit:
                    edit.change(loop, attrs={"output_shapes": shapes})


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    _declare_loop_shapes(graph)

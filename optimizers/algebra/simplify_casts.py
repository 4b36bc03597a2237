"""Remove casts that change nothing, and merge two casts if the first loses nothing.

Before:
    x = Placeholder(dtype=uint8)
    wide = Cast(x, DstT=int32)
    y = Cast(wide, DstT=float32)
After:
    x = Placeholder(dtype=uint8)
    y = Cast(x, DstT=float32)
"""

import numpy as np

from optihost import Builder, DType, Item, Node, Value, shapes
from optihost.patterns import attr, op, rule, rules, var

from ..reading.operands import is_real

# The bits of the significand and of the exponent.
_FLOATS = {DType.float16: (11, 5), DType.bfloat16: (8, 8), DType.float32: (24, 8), DType.float64: (53, 11)}


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of the other."""
    if narrow is DType.bool:
        return wide is DType.bool or wide.is_integer or wide.is_float
    if narrow.is_float:
        return wide.is_float and all(a >= b for a, b in zip(_FLOATS[wide], _FLOATS[narrow], strict=True))
    if not narrow.is_integer:
        return False
    if wide.is_float:
        return int(np.iinfo(narrow.numpy).max).bit_length() <= _FLOATS[wide][0]
    return wide.is_integer and np.can_cast(narrow.numpy, wide.numpy)


@rule(op.Cast(var.x, SrcT=attr.same, DstT=attr.same), local="shapes")
def cast_to_same_type(x: Value) -> Value:
    return x


@rule(op.Cast(op.Cast(var.x, Truncate=False).shared().named("first"), Truncate=False))
def merge_casts(build: Builder, root: Node, first: Node, x: Value) -> Value | None:
    source, middle, target = x.dtype, first.output.dtype, root.output.dtype
    if not _holds(middle, source):
        return None
    # An integer that is out of range wraps, where a float does not, and the half types are rounded to in two steps.
    as_integer = middle.is_integer and (target.is_integer or target in (DType.bool, DType.float32, DType.float64))
    if not (as_integer or _holds(target, source)):
        return None
    return x if source is target else build.Cast(x, DstT=target)


@rule(op.Bitcast(op.Bitcast(var.x).shared().named("first").optional()))
def merge_bitcasts(build: Builder, root: Node, item: Item, first: Node | None, x: Value) -> Value | None:
    """Between types of different sizes a bitcast changes the shape. And no gradient passes one."""
    if x.dtype is root.output.dtype and (first is None or _has_size_of(x, first.output)):
        return None if item.trainable and not x.dtype.is_integer else x
    can_merge = first and _has_size_of(x, first.output) and _has_size_of(x, root.output)
    return build.Bitcast(x, type=root.output.dtype) if can_merge else None


def _has_size_of(one: Value, other: Value) -> bool:
    return is_real(one) and is_real(other) and one.dtype.numpy.itemsize == other.dtype.numpy.itemsize


@rule(op.Cast(op("ArgMax", "ArgMin")(var.x, var.axis).named("search"), DstT=DType.int32))
def narrow_index(build: Builder, search: Node, x: Value, axis: Value) -> Node | None:
    shape, index = x.shape, shapes.axis(axis, x.fact.rank)
    size = None if shape is None or index is None else shape[index]
    if not isinstance(size, int) or size >= 2**31 or search.output.dtype is not DType.int64:
        return None
    return build.copy(search, [x, axis], output_type=DType.int32) if x.dtype.is_float else None


optihost_optimize = rules(cast_to_same_type, merge_casts, merge_bitcasts, narrow_index)

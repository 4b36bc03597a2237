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

from optihost import Builder, DType, Node, Value
from optihost.patterns import op, rule, rules, var

from ..schedule import scheduled
from ._operands import axis_of, is_real

# The bits of the significand and of the exponent.
_FLOATS = {DType.float16: (11, 5), DType.bfloat16: (8, 8), DType.float32: (24, 8), DType.float64: (53, 11)}


optihost_describe = scheduled(__name__)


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


@rule(op("Cast", "Bitcast")(var.x), local=True)
def cast_to_same_type(root: Node, x: Value) -> Value | None:
    return x if x.dtype and x.dtype is root.output.dtype else None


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


@rule(op.Bitcast(op.Bitcast(var.x).shared().named("first")))
def merge_bitcasts(build: Builder, root: Node, first: Node, x: Value) -> Value | None:
    """Between types of different sizes a bitcast changes the shape."""
    values = (x, first.output, root.output)
    if not all(map(is_real, values)) or len({value.dtype.numpy.itemsize for value in values}) > 1:
        return None
    return build.Bitcast(x, type=root.output.dtype)


@rule(op.Cast(op("ArgMax", "ArgMin")(var.x, var.axis).named("search"), DstT=DType.int32))
def narrow_index(build: Builder, search: Node, x: Value, axis: Value) -> Node | None:
    shape, index = x.shape, axis_of(axis, x.fact.rank)
    size = None if shape is None or index is None else shape[index]
    if not isinstance(size, int) or size >= 2**31 or search.output.dtype is not DType.int64:
        return None
    return build.copy(search, [x, axis], output_type=DType.int32) if x.dtype.is_float else None


optihost_optimize = rules(cast_to_same_type, merge_casts, merge_bitcasts, narrow_index)

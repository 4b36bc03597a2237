"""Apply the arithmetic identities that hold for every input, NaN, infinities and signed zeros included.

It drops neutral operands that do not broadcast (`x * 1`, `x - 0`, and `x + 0` where `x` cannot be -0), absorbs negations,
collapses repeated activations and roundings, regroups integer constants, leaves broadcasting to the op that does it anyway,
and writes SquaredDifference, Relu6 and LeakyRelu where they are spelled out. The inexact identities are in `fast_math`.

Before:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    mean = Placeholder(dtype=float32, shape=<3>)
    scaled = Mul(x, 1.0)
    minus = Neg(mean)
    centred = AddV2(scaled, minus)
    y = Square(centred)
After:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    mean = Placeholder(dtype=float32, shape=<3>)
    y = SquaredDifference(x, mean)
"""

import math

import numpy as np

from optihost import Array, Builder, DType, Item, Node, Preference, Value
from optihost.patterns import const, op, rule, rules, var

from ..schedule import scheduled
from ._needless_shapes import implicit_broadcast, implicit_leading_axes, reduce_unflattened
from ._operands import (
    SMALL,
    fits,
    is_real,
    is_replaceable,
    keeps_shape,
    number,
)

add = op("Add", "AddV2")
_WIDE = (DType.float32, DType.float64, DType.int32, DType.int64)
_INTEGER_NEUTRALS = {
    **dict.fromkeys(("Add", "AddV2", "Sub", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"), 0),
    **dict.fromkeys(("Mul", "Div", "RealDiv", "FloorDiv", "TruncateDiv", "Pow"), 1),
}
_FLOAT_NEUTRALS = {"Add": -0.0, "AddV2": -0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0, "RealDiv": 1.0}
_ROUNDINGS = ("Floor", "Ceil", "Rint")
_UNCHANGED_BY = {
    "Relu": ("Relu", "Relu6", "Abs", "Sigmoid", "Exp"),
    "Relu6": ("Relu6", "Sigmoid"),
    "Abs": ("Abs", "Exp"),
    "Sign": ("Sign",),
    "Snapshot": ("Snapshot",),
    **dict.fromkeys(_ROUNDINGS, (*_ROUNDINGS, "Round")),
}


optihost_describe = scheduled(__name__)


def _is_integer(dtype: DType | None) -> bool:
    return dtype is not None and dtype.is_integer


# Neutral operands


@rule(op(*_INTEGER_NEUTRALS)(var.x, const._.named("c")), local=True)
def neutral_operand(root: Node, x: Value, c: Node) -> Value | None:
    value = number(c.output)
    neutral = (_FLOAT_NEUTRALS if x.dtype.is_float else _INTEGER_NEUTRALS).get(root.op)
    if neutral is None or value != neutral or math.copysign(1, value) != math.copysign(1, neutral):
        return None
    return x if keeps_shape(x, c.output) else None


@rule(add(op("Abs", "Square", "SquaredDifference", "Exp", "Cast")(...).shared().named("x"), const._.named("c")))
def zero_added_to_unsigned_zero(x: Node, c: Node) -> Value | None:
    """Adding +0 changes only -0, which these ops never give."""
    if number(c.output) != 0 or (
        x.op == "Cast" and not (x.inputs[0].dtype.is_integer or x.attrs["SrcT"] is DType.bool)
    ):
        return None
    return x.output if keeps_shape(x.output, c.output) else None


@rule(op.AddN(var.x))
def sum_of_one(x: Value) -> Value:
    return x


@rule(op("Maximum", "Minimum", "BitwiseAnd", "BitwiseOr")(var.x, var.x))
def same_operands(x: Value) -> Value:
    return x


@rule(op("Div", "RealDiv")(var.x, const._.named("c")))
def divide_by_power_of_two(build: Builder, x: Value, c: Node) -> Value | None:
    """The product is the same number if the reciprocal is exact. TensorFlow reads a subnormal one as zero."""
    value = number(c.output)
    if x.dtype not in (DType.float32, DType.float64) or value is None or c.tensor is None or c.use_count > 1:
        return None
    tiny = float(np.finfo(x.dtype.numpy).tiny)
    if abs(math.frexp(value)[0]) != 0.5 or not tiny <= abs(value) <= 1 / tiny:
        return None
    reciprocal = np.broadcast_to(np.array(1 / value, x.dtype.numpy), c.tensor.shape)
    return build.Mul(x, reciprocal)


# Negations


@rule(op.Neg(op.Neg(var.x).shared()) | op.Invert(op.Invert(var.x).shared()) | op.Conj(op.Conj(var.x).shared()))
def involution(x: Value) -> Value:
    return x


@rule(add(var.a, op.Neg(var.b).shared()))
def add_negation(build: Builder, a: Value, b: Value) -> Value:
    return build.Sub(a, b)


@rule(op.Sub(var.a, op.Neg(var.b).shared()))
def subtract_negation(build: Builder, a: Value, b: Value) -> Value:
    return build.AddV2(a, b)


@rule(op("Mul", "RealDiv")(op.Neg(var.a).shared(), op.Neg(var.b).shared()))
def two_negations(build: Builder, root: Node, a: Value, b: Value) -> Node | None:
    return build.copy(root, [a, b]) if a.dtype.is_float else None


@rule(add(var.a, op.Mul(op.Neg(var.b), var.c)))
def add_negated_product(build: Builder, a: Value, b: Value, c: Value) -> Value | None:
    return build.Sub(a, build.Mul(b, c)) if is_real(a) else None


@rule(
    op("Mul", "RealDiv")(op.Neg(var.x), const.c.named("factor")).named("product")
    | op.Neg(op("Mul", "RealDiv")(var.x, const.c.named("factor")).named("product"))
)
def negate_constant(build: Builder, item: Item, product: Node, x: Value, c: Array, factor: Node) -> Node | None:
    # The TFLite converter knows a GELU by its Neg.
    if not x.dtype.is_float or not is_replaceable(factor.output) or item.profile.wants(Preference.ERFC_GELU):
        return None
    single = number(factor.output)
    return build.copy(product, [x, -c if single is None else np.broadcast_to(np.array(-single, c.dtype), c.shape)])


@rule(op("Abs", "Square")(op("Neg", "Abs")(var.x).shared()))
def sign_ignored(build: Builder, root: Node, x: Value) -> Node | None:
    return build.copy(root, [x]) if is_real(x) else None


@rule(op.Neg(op.Sub(var.a, var.b), T=_is_integer))
def negated_difference(build: Builder, a: Value, b: Value) -> Value:
    """For floats the sign of a zero would change."""
    return build.Sub(b, a)


# Ops that have a name of their own


@rule(op.Square(op.Sub(var.a, var.b)) | op.Mul(op.Sub(var.a, var.b).named("same"), var._.named("same")))
def squared_difference(build: Builder, a: Value, b: Value) -> Value | None:
    return build.SquaredDifference(a, b) if a.dtype in _WIDE else None


_relu = op.Relu(var.x)
_six = const._.named("limit")


@rule(op.Minimum(_relu, _six) | op.Minimum(_six, _relu) | op.Relu(op.Minimum(var.x, _six)))
def relu6(build: Builder, item: Item, x: Value, limit: Node) -> Value | None:
    """The gradients differ at 6."""
    if number(limit.output) != 6 or not x.dtype.is_float or item.trainable or not keeps_shape(x, limit.output):
        return None
    return build.Relu6(x)


_sloped = op.Mul(var.x, const._.named("slope"))


@rule(op.Maximum(var.x, _sloped) | op.Maximum(_sloped, var.x))
def leaky_relu(build: Builder, item: Item, x: Value, slope: Node) -> Value | None:
    """The gradients differ at 0, and a slope of 0 would make NaN of infinity."""
    alpha = number(slope.output)
    if x.dtype is not DType.float32 or alpha is None or not 1e-30 < alpha < 1 or item.trainable:
        return None
    return build.LeakyRelu(x, alpha=alpha) if keeps_shape(x, slope.output) else None


@rule(op("Select", "SelectV2")(op.Greater(var.x, const._.named("zero")), var.x, _sloped, T=DType.float32))
def selected_leaky_relu(build: Builder, x: Value, zero: Node, slope: Node) -> Value | None:
    alpha = number(slope.output)
    if alpha is None or number(zero.output) != 0 or not 1e-30 < alpha < 1:
        return None
    return build.LeakyRelu(x, alpha=alpha) if keeps_shape(x, slope.output) and keeps_shape(x, zero.output) else None


@rule(op(*_UNCHANGED_BY)(op(*sorted({op for ops in _UNCHANGED_BY.values() for op in ops}))(...).shared().named("x")))
def idempotent(root: Node, x: Node) -> Value | None:
    if (root.op, x.op) == ("Relu", "Abs") and not x.output.dtype.is_float:
        return None  # the lowest integer is its own absolute value
    return x.output if x.op in _UNCHANGED_BY[root.op] and is_real(x.output) else None


@rule(op.Relu6(op.Relu(var.x)))
def relu6_of_relu(build: Builder, x: Value) -> Value:
    return build.Relu6(x)


# Integers, which wrap around and so can be regrouped at will


@rule(op.Mul(var.x, const._.named("c"), T=_is_integer) | op.Sub(var.x, var.x, T=_is_integer))
def integer_zero(build: Builder, x: Value, c: Node | None) -> Value | None:
    if c is not None and (number(c.output) != 0 or not keeps_shape(x, c.output)):
        return None
    return build.ZerosLike(x)


@rule(
    op("Add", "AddV2", "Sub", "Mul")(
        op("Add", "AddV2", "Sub", "Mul")(var.x, const.a).named("inner"), const.b, T=_is_integer
    )
)
def integer_constants(build: Builder, root: Node, inner: Node, x: Value, a: Array, b: Array) -> Value | None:
    if (root.op == "Mul") != (inner.op == "Mul") or max(a.size, b.size) > SMALL:
        return None
    if not (fits(a.shape, b.shape) or fits(b.shape, a.shape)):
        return None
    if root.op == "Mul":
        return build.Mul(x, np.multiply(a, b))
    if inner.op == root.op == "Sub":
        return build.Sub(x, np.add(a, b))
    return build.AddV2(
        x, np.subtract(b, a) if inner.op == "Sub" else (np.subtract if root.op == "Sub" else np.add)(a, b)
    )


@rule(
    op.Sub(add(var.x, var.y).shared(), var.y, T=_is_integer) | add(op.Sub(var.x, var.y).shared(), var.y, T=_is_integer)
)
def integer_cancellation(x: Value, y: Value) -> Value | None:
    return x if keeps_shape(x, y) else None


optihost_optimize = rules(
    neutral_operand,
    zero_added_to_unsigned_zero,
    sum_of_one,
    same_operands,
    divide_by_power_of_two,
    implicit_broadcast,
    implicit_leading_axes,
    reduce_unflattened,
    involution,
    add_negation,
    subtract_negation,
    two_negations,
    add_negated_product,
    negate_constant,
    idempotent,
    sign_ignored,
    negated_difference,
    squared_difference,
    relu6,
    leaky_relu,
    selected_leaky_relu,
    relu6_of_relu,
    integer_zero,
    integer_cancellation,
    integer_constants,
)

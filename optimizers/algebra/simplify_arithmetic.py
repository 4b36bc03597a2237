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

import itertools
import math

import numpy as np

from optihost import Array, Builder, DType, Item, Node, Preference, Trait, Value, op_info, ops_with, shapes
from optihost.patterns import Pattern, const, op, rule, rules, scalar, var

from ..reading.operands import SMALL, floats, integers, is_real, is_replaceable, rounds_by_position

x, a, b = var.x, var.a, var.b


# Neutral operands

_bits = op("BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")
_neutral_for_integers = (x // 1 | x**1 | op.TruncateDiv(x, 1) | _bits(x, 0)).having(T=integers)


@rule(x * 1 | x / 1 | x - 0.0 | x + -0.0 | _neutral_for_integers, local=True)
def neutral_operand(x: Value) -> Value:
    return x


_from_whole = op.Cast(..., SrcT=lambda dtype: dtype is DType.bool or integers(dtype))


@rule((op("Abs", "Square", "SquaredDifference", "Exp")(...) | _from_whole).shared().named("x") + 0)
def zero_added_to_unsigned_zero(x: Node) -> Node:
    """Adding +0 changes only -0, which these ops never give."""
    return x


@rule(op.AddN(x) | op("Maximum", "Minimum", "BitwiseAnd", "BitwiseOr")(x, x))
def same_operands(x: Value) -> Value:
    return x


@rule((x / const.c.named("divisor")).having(T=lambda dtype: dtype in (DType.float32, DType.float64)))
def divide_by_power_of_two(x: Value, c: Array, divisor: Node) -> Value | None:
    """The product is the same number if the reciprocal is exact. TensorFlow reads a subnormal one as zero."""
    value, tiny = divisor.output.number, float(np.finfo(c.dtype).tiny)
    if value is None or divisor.use_count > 1 or abs(math.frexp(value)[0]) != 0.5 or not tiny <= abs(value) <= 1 / tiny:
        return None
    return x * np.broadcast_to(np.array(1 / value, c.dtype), c.shape)


# Operands that are spread out or reshaped for an op that has no need of it

_spread = op("BroadcastTo", "Fill", "Tile", "ZerosLike", "OnesLike")(...).named("spread")


@rule(op(*ops_with(Trait.BINARY, Trait.EXACT))(x, _spread).either_way())
def implicit_broadcast(build: Builder, root: Node, x: Value, spread: Node) -> Node | None:
    """An operand need not be spread over a shape that the other one has. A Tile takes more axes than a broadcast does."""
    wide = spread.output
    if x == wide or not shapes.fits(wide, x) or not root.attrs.get("incompatible_shape_error", True):
        return None
    if spread.has(Trait.MEASURES):
        small = build.constant(np.array(spread.op == "OnesLike", x.dtype.numpy)) if is_real(x) else None
    else:
        small = spread.inputs[spread.op == "Fill"]
    if small is None or rounds_by_position(root) or not shapes.fits(small, () if spread.op == "Fill" else wide):
        return None
    if small.shape != () and not op_info(root.op).runs_on_cpu(x.fact.rank):
        return None
    return build.copy(root, [small if value == wide else value for value in root.inputs])


@rule(op(Trait.BINARY)(x, op("Reshape", "ExpandDims")(var.small, var._).named("reshape")).either_way())
def implicit_leading_axes(build: Builder, root: Node, x: Value, reshape: Node, small: Value) -> Node | None:
    """Broadcasting puts axes of size 1 in front by itself."""
    known = [shape for shape in (small.shape, reshape.output.shape, x.shape) if shape is not None]
    if len(known) < 3 or x == reshape.output or not len(known[0]) < len(known[1]) <= len(known[2]):
        return None
    if not shapes.same(*(tuple(itertools.dropwhile(lambda size: size == 1, shape)) for shape in known[:2])):
        return None
    return build.copy(root, [small if value == reshape.output else value for value in root.inputs])


@rule(op(Trait.REDUCTION)(op.Reshape(x, [-1]).shared().named("flat"), var.axes, keep_dims=False))
def reduce_unflattened(build: Builder, root: Node, flat: Node, x: Value, axes: Value) -> Node | None:
    """The kernel flattens its input itself when it reduces every axis, so even sums keep their order."""
    if not (rank := x.fact.rank) or axes.fact.ints not in ((0,), (-1,)) or flat.is_preserved or flat.use_count > SMALL:
        return None
    goes = all(user.has(Trait.REDUCTION) and not user.attrs["keep_dims"] for user in flat.users)
    return build.copy(root, [x, np.arange(rank, dtype=axes.dtype.numpy)]) if goes else None


# Negations


@rule(op.Neg((-x).shared()) | op.Invert(op.Invert(x).shared()) | op.Conj(op.Conj(x).shared()))
def involution(x: Value) -> Value:
    return x


@rule(a + (-b).shared())
def add_negation(a: Value, b: Value) -> Value:
    return a - b


@rule(a - (-b).shared())
def subtract_negation(a: Value, b: Value) -> Value:
    return a + b


@rule(op("Mul", "RealDiv")((-a).shared(), (-b).shared(), T=floats))
def two_negations(build: Builder, root: Node, a: Value, b: Value) -> Node:
    return build.copy(root, [a, b])


@rule(x + -a * b)
def add_negated_product(x: Value, a: Value, b: Value) -> Value | None:
    return x - a * b if is_real(x) else None


_scale, _factor = op("Mul", "RealDiv"), const.c.named("factor")


@rule(_scale(-x, _factor).named("product") | -_scale(x, _factor).named("product"))
def negate_constant(build: Builder, item: Item, product: Node, x: Value, c: Array, factor: Node) -> Node | None:
    if not x.dtype.is_float or not is_replaceable(factor.output) or item.profile.wants(Preference.ERFC_GELU):
        return None
    single = factor.output.number
    return build.copy(product, [x, -c if single is None else np.broadcast_to(np.array(-single, c.dtype), c.shape)])


@rule(op("Abs", "Square")((-x | abs(x)).shared()))
def sign_ignored(build: Builder, root: Node, x: Value) -> Node | None:
    return build.copy(root, [x]) if is_real(x) else None


@rule(op.Neg(a - b, T=integers))
def negated_difference(a: Value, b: Value) -> Value:
    """Only for integers: for floats the sign of a zero would change."""
    return b - a


# Ops that have a name of their own


@rule(op.Square(a - b) | (a - b).named("same") * var._.named("same"))
def squared_difference(build: Builder, a: Value, b: Value) -> Value | None:
    is_wide = a.dtype in (DType.float32, DType.float64, DType.int32, DType.int64)
    return build.SquaredDifference(a, b) if is_wide else None


@rule(op.Minimum(op.Relu(x), 6).either_way() | op.Relu(op.Minimum(x, 6)))
def relu6(build: Builder, item: Item, x: Value) -> Value | None:
    """Not in a model that can be trained, because the gradients differ at 6."""
    return build.Relu6(x) if x.dtype.is_float and not item.trainable else None


_sloped = x * scalar.slope.where(lambda slope: 1e-30 < slope < 1)  # a slope of 0 would make NaN of infinity


@rule(op.Maximum(x, _sloped, T=DType.float32).either_way())
def leaky_relu(build: Builder, item: Item, x: Value, slope: float) -> Value | None:
    """Not in a model that can be trained, because the gradients differ at 0."""
    return None if item.trainable else build.LeakyRelu(x, alpha=slope)


@rule(op(Trait.SELECT)(x > 0, x, _sloped, T=DType.float32))
def selected_leaky_relu(build: Builder, x: Value, slope: float) -> Value:
    return build.LeakyRelu(x, alpha=slope)


def _result_of(*ops: str | Trait) -> Pattern:
    return op(*ops)(...).shared().named("x")


@rule(
    op.Relu(_result_of("Relu", "Relu6", "Sigmoid", "Exp") | _result_of("Abs").having(T=floats))
    | op.Relu6(_result_of("Relu6", "Sigmoid"))
    | abs(_result_of("Abs", "Exp"))
    | op.Sign(_result_of("Sign"))
    | op.Snapshot(_result_of("Snapshot"))
    | op("Floor", "Ceil", "Rint")(_result_of(Trait.ROUNDING))
)
def idempotent(x: Node) -> Node | None:
    """These ops leave such a result as it is. Relu(Abs(x)) needs floats, because Abs leaves the lowest integer negative."""
    return x if is_real(x.output) else None


@rule(op.Relu6(op.Relu(x)))
def relu6_of_relu(build: Builder, x: Value) -> Value:
    return build.Relu6(x)


# Integers, which wrap around and so can be regrouped at will


@rule((x * 0 | x - x).having(T=integers))
def integer_zero(build: Builder, x: Value) -> Value:
    return build.ZerosLike(x)


@rule(((x + a).shared() - a | (x - a).shared() + a).having(T=integers))
def integer_cancellation(x: Value, a: Value) -> Value | None:
    return x if shapes.fits(a, x) else None


_shift = op(Trait.ADD, "Sub")
_m, _n = (each.where(lambda array: array.size <= SMALL and array.ndim <= 4) for each in (const.m, const.n))


@rule((_shift(_shift(x, _m).named("inner"), _n) | x * _m * _n).having(T=integers))
def integer_constants(root: Node, inner: Node | None, x: Value, m: Array, n: Array) -> Value | None:
    if not (shapes.fits(m.shape, n.shape) or shapes.fits(n.shape, m.shape)):
        return None
    if inner is None:
        return x * np.multiply(m, n)
    if inner.op == "Sub":
        return x - np.add(m, n) if root.op == "Sub" else x + np.subtract(n, m)
    return x + (np.subtract if root.op == "Sub" else np.add)(m, n)


optihost_optimize = rules(
    *(neutral_operand, zero_added_to_unsigned_zero, same_operands, divide_by_power_of_two),
    *(implicit_broadcast, implicit_leading_axes, reduce_unflattened),
    *(involution, add_negation, subtract_negation, two_negations, add_negated_product, negate_constant),
    *(idempotent, sign_ignored, negated_difference),
    *(squared_difference, relu6, leaky_relu, selected_leaky_relu, relu6_of_relu),
    *(integer_zero, integer_cancellation, integer_constants),
)

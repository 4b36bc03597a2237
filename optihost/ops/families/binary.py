"""Elementwise ops of several tensors: arithmetic, comparisons and selection."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import combined
from optihost.ops.facts import Dim, Fact, Shape, Size, derived, product, quotient
from optihost.ops.guards import INDICES, PLAIN, REALS, SIGNED, WIDE_FLOATS, finite, normal, pointwise, require
from optihost.ops.registry import Attrs, Dims, cannot_raise, declare, evaluator, flops_rule, keeps_shape, shape_rule
from optihost.ops.sizes import agree_shapes, broadcast_shapes
from optihost.ops.traits import Trait

_BOOL = frozenset({DType.bool})

_MAX_BROADCAST_RANK = 5

_MAX_OPERAND = 1 << 20
"""Arithmetic on sizes is taken not to overflow. One with a larger number, such as a hash, is not followed."""

declare(Trait.ELEMENTWISE, "AddN")
declare(Trait.COMPARISON | Trait.EXACT, "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
declare(Trait.EXACT, "Add", "AddV2", "Sub", "Mul", "RealDiv", "SquaredDifference")
declare(Trait.APPROXIMATE, "Atan2", "Igamma", "Igammac", "Polygamma", "Pow", "Xlog1py", "Xlogy", "Zeta")
# Maximum and Minimum are missing because their operands' order decides between 0 and -0.
declare(Trait.COMMUTATIVE, "Add", "AddV2", "Mul", "SquaredDifference", "Equal", "NotEqual")
declare(Trait.COMMUTATIVE | Trait.EXACT, "LogicalAnd", "LogicalOr", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
declare(Trait.ADD, "Add", "AddV2")
declare(Trait.SELECT, "Select", "SelectV2")
declare(Trait.LINEAR, "BiasAdd")
declare(Trait.STOPS_GRADIENT, "FloorDiv", "TruncateDiv")


@shape_rule(
    *("Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Complex", "DivNoNan", "Igamma", "Igammac", "LeftShift"),
    *("MulNoNan", "NextAfter", "Polygamma", "Pow", "RealDiv", "RightShift", "SquaredDifference", "Xdivy", "Xlog1py"),
    *("Xlogy", "Zeta"),
    traits=Trait.BINARY,
)
def _broadcast(attrs: Attrs, x: Fact, y: Fact) -> Shape:
    return broadcast_shapes(x.shape, y.shape)


keeps_shape("ReciprocalGrad", "InvGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad")


@shape_rule(
    *("AddN", "ApproximateEqual", "EluGrad", "LeakyReluGrad", "Relu6Grad", "ReluGrad", "SeluGrad"),
    *("SoftplusGrad", "SoftsignGrad"),
)
def _all_alike(attrs: Attrs, *inputs: Fact) -> Shape:
    return agree_shapes([x.shape for x in inputs])


def _follow(combine: Callable[[Any, Any], Dim], *ops: str) -> None:
    """Register a broadcasting op whose elements are `combine` of two numbers or sizes."""

    def element(one: Dim, other: Dim) -> Dim:
        if one is None or other is None:
            return None
        result = combine(one, other)
        if isinstance(result, Size):
            numbers = (result.factor, *(abs(dim) for dim in (one, other) if isinstance(dim, int)))
            return result if max(numbers) <= _MAX_OPERAND or result in (one, other) else None
        return result if result is None or -(2**31) <= result < 2**31 else None

    @shape_rule(*ops, traits=Trait.BINARY)
    def rule(attrs: Attrs, x: Fact, y: Fact) -> Fact | Shape:
        if not attrs.get("incompatible_shape_error", True) and not sizes.surely_broadcast(x.shape, y.shape):
            return None
        shape = broadcast_shapes(x.shape, y.shape)
        return shape if x.elements is None or y.elements is None else combined(shape, element, x, y)


def _is_negative(dim: Dim) -> bool:
    return isinstance(dim, int) and dim < 0


def _plus(one: Dim, other: Dim) -> Dim:
    if isinstance(one, int) and one < 0:
        return sizes.difference(other, -one)
    return sizes.difference(one, -other) if isinstance(other, int) and other < 0 else sizes.add([one, other])


def _over(one: Dim, other: Dim) -> Dim:
    return None if _is_negative(one) or _is_negative(other) or other == 0 else sizes.divide(one, other)


def _modulo(one: Dim, other: Dim) -> Dim:
    if _is_negative(one) or _is_negative(other) or other == 0:
        return None
    if isinstance(one, int) and isinstance(other, int):
        return one % other
    return 0 if quotient(one, other) is not None else derived("modulo", one, other)


def _comparison(compare: Callable[[int, int], bool]) -> Callable[[Dim, Dim], Dim]:
    def decide(one: Dim, other: Dim) -> Dim:
        if isinstance(one, int) and isinstance(other, int):
            return compare(one, other)
        if one == other:
            return compare(0, 0)
        # A size is 0 or more, so against a number up to 0 those two cases stand for all.
        if isinstance(other, int) and other <= 0:
            return compare(0, other) if compare(0, other) == compare(1, other) else None
        if isinstance(one, int) and one <= 0:
            return compare(one, 0) if compare(one, 0) == compare(one, 1) else None
        return None

    return decide


_follow(_plus, "Add", "AddV2")
_follow(sizes.difference, "Sub")
_follow(lambda one, other: product([one, other]), "Mul")
_follow(_over, "Div", "FloorDiv", "TruncateDiv")
_follow(_modulo, "FloorMod", "Mod", "TruncateMod")
_follow(sizes.maximum, "Maximum")
_follow(sizes.minimum, "Minimum")
_follow(_comparison(operator.eq), "Equal")
_follow(_comparison(operator.ne), "NotEqual")
_follow(_comparison(operator.lt), "Less")
_follow(_comparison(operator.le), "LessEqual")
_follow(_comparison(operator.gt), "Greater")
_follow(_comparison(operator.ge), "GreaterEqual")


def _logical(op: str, decisive: bool) -> None:
    def element(one: Dim, other: Dim) -> Dim:
        return decisive if decisive in (one, other) else None if None in (one, other) else not decisive

    @shape_rule(op, traits=Trait.BINARY)
    def rule(attrs: Attrs, x: Fact, y: Fact) -> Fact | Shape:
        return combined(broadcast_shapes(x.shape, y.shape), element, x, y)


_logical("LogicalAnd", False)
_logical("LogicalOr", True)


def _chosen(condition: Dim, one: Dim, other: Dim) -> Dim:
    if condition is None:
        return one if one == other else None
    return one if condition else other


@shape_rule("SelectV2", traits=Trait.EXACT)
def _select_v2_shape(attrs: Attrs, condition: Fact, x: Fact, y: Fact) -> Fact | Shape:
    return combined(broadcast_shapes(broadcast_shapes(x.shape, y.shape), condition.shape), _chosen, condition, x, y)


@shape_rule("Select")
def _select_shape(attrs: Attrs, condition: Fact, x: Fact, y: Fact) -> Fact | Shape:
    shape = agree_shapes([x.shape, y.shape])
    if shape is None or condition.rank not in (0, len(shape)):
        return shape
    return combined(shape, _chosen, condition, x, y)


keeps_shape("ClipByValue")


def _bias_axis(attrs: Attrs, rank: int) -> int:
    require(rank >= 2)
    return 1 if attrs.get("data_format", "NHWC").startswith("NC") else rank - 1


@shape_rule("BiasAdd")
def _bias_add_shape(attrs: Attrs, x: Fact, bias: Fact) -> Shape:
    if x.shape is None:
        return None
    axis = _bias_axis(attrs, len(x.shape))
    return sizes.replaced(x.shape, axis, sizes.agree(x.shape[axis], sizes.ranked(bias, 1)[0]))


@shape_rule("BiasAddGrad")
def _bias_grad_shape(attrs: Attrs, x: Fact) -> Shape:
    return (None if x.shape is None else x.shape[_bias_axis(attrs, len(x.shape))],)


# Evaluators


def _define(op: str, types: frozenset[DType], function: Callable[[Array, Array], Any], itemsize: int = 0) -> None:
    @evaluator(op)
    def evaluate(attrs: Attrs, x: Array, y: Array) -> Array:
        require(attrs.get("T", DType.bool) in types and x.dtype == y.dtype)
        return normal(pointwise(function, normal(x), normal(y), itemsize=itemsize))


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def _check_division(x: Array, y: Array) -> None:
    require(y.all() and (x.dtype.kind == "u" or not ((y == -1) & (x == np.iinfo(x.dtype).min)).any()))


def _divide(x: Array, y: Array) -> Any:
    if not _is_integer(x):
        return x / y
    _check_division(x, y)
    return (x - np.fmod(x, y)) // y


def _floor_divide(x: Array, y: Array) -> Any:
    if not _is_integer(x):
        return np.floor(normal(np.asarray(x / y)))
    _check_division(x, y)
    return x // y


def _truncate_modulo(x: Array, y: Array) -> Any:
    if _is_integer(x):
        _check_division(x, y)
    return np.fmod(x, y)


def _floor_modulo(x: Array, y: Array) -> Any:
    rest = normal(np.asarray(_truncate_modulo(x, y)))
    return np.where((rest != 0) & ((y < 0) != (rest < 0)), rest + y, rest)


def _extreme(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    def choose(x: Array, y: Array) -> Any:
        result = function(x, y)
        if not _is_integer(x) and not result.all():
            # Which of 0 and -0 wins depends on the kernel's path.
            require(not ((x == y) & (np.signbit(x) != np.signbit(y))).any())
        return result

    return choose


def _power(x: Array, y: Array) -> Any:
    if _is_integer(x):
        return np.power(x, y)
    require(not ((x == 0) & np.signbit(x)).any())
    return finite(np.asarray(np.power(finite(x).astype(np.float64), finite(y).astype(np.float64))).astype(x.dtype))


def _shift(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda x, y: function(x, np.clip(y, 0, 8 * x.itemsize - 1).astype(x.dtype))


def _squared_difference(x: Array, y: Array) -> Any:
    return np.square(normal(np.asarray(x - y)))


def _unless_zero(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda x, y: np.where(y == 0, x.dtype.type(0), function(x, y))


def _add(x: Array, y: Array) -> Any:
    if x.dtype.kind != "O":
        return x + y
    require(np.broadcast(x, y).size <= 1 << 12)
    require(max(map(len, x.flat), default=0) + max(map(len, y.flat), default=0) <= 1 << 16)
    return np.asarray(np.add(x, y), object)


_define("Add", FLOATS | SIGNED | {DType.uint8, DType.string}, _add)
_define("AddV2", REALS, np.add)
_define("Sub", REALS, np.subtract)
_define("Mul", REALS, np.multiply)
_define("RealDiv", FLOATS, np.divide)
_define("Div", REALS, _divide)
_define("TruncateDiv", INTEGERS, _divide)
_define("FloorDiv", WIDE_FLOATS | INTEGERS, _floor_divide)
_define("Mod", WIDE_FLOATS | INDICES, _truncate_modulo)
_define("TruncateMod", WIDE_FLOATS | INDICES, _truncate_modulo)
_define("FloorMod", WIDE_FLOATS | INTEGERS, _floor_modulo)
_define("DivNoNan", WIDE_FLOATS, _unless_zero(np.divide))
_define("MulNoNan", WIDE_FLOATS, _unless_zero(np.multiply))
_define("Maximum", REALS, _extreme(np.maximum))
_define("Minimum", REALS, _extreme(np.minimum))
_define("Pow", FLOATS | SIGNED, _power)
_define("SquaredDifference", FLOATS | INDICES, _squared_difference)
_define("Atan2", WIDE_FLOATS, lambda x, y: np.arctan2(finite(x), finite(y), dtype=np.float64).astype(x.dtype))
_define("BitwiseAnd", INTEGERS, np.bitwise_and)
_define("BitwiseOr", INTEGERS, np.bitwise_or)
_define("BitwiseXor", INTEGERS, np.bitwise_xor)
_define("LeftShift", INTEGERS, _shift(np.left_shift))
_define("RightShift", INTEGERS, _shift(np.right_shift))
_define("LogicalAnd", _BOOL, np.logical_and)
_define("LogicalOr", _BOOL, np.logical_or)
_define("Equal", REALS | _BOOL | {DType.string}, np.equal, 1)
_define("NotEqual", REALS | _BOOL | {DType.string}, np.not_equal, 1)
_define("Less", REALS, np.less, 1)
_define("LessEqual", REALS, np.less_equal, 1)
_define("Greater", REALS, np.greater, 1)
_define("GreaterEqual", REALS, np.greater_equal, 1)


@evaluator("Complex")
def _complex(attrs: Attrs, real: Array, imag: Array) -> Array:
    def join(real: Array, imag: Array) -> Array:
        result = np.empty(np.broadcast(real, imag).shape, attrs["Tout"].numpy)
        result.real, result.imag = real, imag
        return result

    require(attrs["T"] in WIDE_FLOATS and attrs["Tout"].numpy.itemsize == 2 * real.itemsize)
    return pointwise(join, real, imag, itemsize=2 * real.itemsize)


@evaluator("AddN")
def _add_n(attrs: Attrs, *inputs: Array) -> Array:
    require(attrs["T"] in REALS and all(x.shape == inputs[0].shape for x in inputs))
    # The kernel adds in groups of eight, starting from whichever input it can overwrite.
    require(len(inputs) <= 2 or attrs["T"] in INTEGERS | WIDE_FLOATS)
    return functools.reduce(lambda total, x: normal(pointwise(np.add, total, x)), map(normal, inputs))


@evaluator("BiasAdd")
def _bias_add(attrs: Attrs, x: Array, bias: Array) -> Array:
    axis = _bias_axis(attrs, x.ndim)
    require(attrs["T"] in REALS and bias.shape == (x.shape[axis],) and x.ndim <= 5)
    return normal(pointwise(np.add, normal(x), normal(bias).reshape(bias.shape + (1,) * (x.ndim - axis - 1))))


@evaluator("ClipByValue")
def _clip(attrs: Attrs, x: Array, low: Array, high: Array) -> Array:
    def clip(x: Array, low: Array, high: Array) -> Any:
        require((low <= high).all() and (x == x).all())
        return _extreme(np.maximum)(_extreme(np.minimum)(x, high), low)

    require(attrs["T"] in WIDE_FLOATS | INDICES and low.shape in ((), x.shape) and high.shape in ((), x.shape))
    return pointwise(clip, normal(x), normal(low), normal(high))


@evaluator("SelectV2")
def _select_v2(attrs: Attrs, condition: Array, x: Array, y: Array) -> Array:
    require(attrs["T"] in PLAIN)
    return pointwise(np.where, condition, x, y)


@evaluator("Select")
def _select(attrs: Attrs, condition: Array, x: Array, y: Array) -> Array:
    require(x.shape == y.shape and condition.shape in ((), x.shape[:1], x.shape))
    return _select_v2(attrs, condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


def _broadcasts(*inputs: Fact) -> bool:
    pairs = itertools.combinations([x.shape for x in inputs], 2)
    return (
        all(sizes.surely_broadcast(*pair) for pair in pairs) and max(x.rank or 0 for x in inputs) <= _MAX_BROADCAST_RANK
    )


@cannot_raise(
    *("Add", "AddV2", "DivNoNan", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd", "LogicalOr"),
    *("Maximum", "Minimum", "Mul", "MulNoNan", "NotEqual", "SelectV2", "SquaredDifference", "Sub"),
    *("Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Complex", "Igamma", "Igammac", "LeftShift", "NextAfter"),
    *("Polygamma", "RightShift", "Xdivy", "Xlog1py", "Xlogy", "Zeta"),
)
def _operands_fit(attrs: Attrs, *inputs: Fact) -> bool:
    return _broadcasts(*inputs)


@cannot_raise("Div", "FloorDiv", "FloorMod", "Mod", "Pow", "RealDiv", "TruncateDiv", "TruncateMod")
def _second_is_allowed(attrs: Attrs, x: Fact, y: Fact) -> bool:
    return _broadcasts(x, y) and (y.dtype.is_float or (y.ints is not None and min(y.ints, default=1) > 0))


@cannot_raise("AddN")
def _terms_fit(attrs: Attrs, *inputs: Fact) -> bool:
    return sizes.surely_equal([x.shape for x in inputs])


@cannot_raise("BiasAdd")
def _bias_fits(attrs: Attrs, x: Fact, bias: Fact) -> bool:
    return x.shape is not None and sizes.surely_equal([bias.shape, (x.shape[_bias_axis(attrs, len(x.shape))],)])


@flops_rule("SquaredDifference", "ClipByValue")
def _two_each(attrs: Attrs, result: Dims, *inputs: Dims) -> int:
    return 2 * math.prod(result)


@flops_rule("AddN", "BiasAdd")
def _additions(attrs: Attrs, result: Dims, *inputs: Dims) -> int:
    return (len(inputs) - 1) * math.prod(result)

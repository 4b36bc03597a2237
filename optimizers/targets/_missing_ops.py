"""Rules that write an op that some reader lacks with ops that it has. Each target's optimizer picks its own."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from optihost import Builder, DType, Node, Value
from optihost.patterns import op, rest, rule, var

_NEAR_ZERO = 0.125


def has_sound_erf(x: Value) -> bool:
    """TensorFlow's float64 Erf gives NaN for inf and past 1e154. Its Erfc does not, so neither can stand for the other."""
    return x.dtype is not DType.float64


def exact_gelu(build: Builder, x: Value) -> Value:
    """As Keras exports it."""
    return x * 0.5 * build.Erfc(-x * np.array(np.sqrt(0.5), x.dtype.numpy))


@rule(op.Erfc(var.x.where(has_sound_erf)))
def erfc(build: Builder, x: Value) -> Value:
    return 1.0 - build.Erf(x)


def _with_series(build: Builder, x: Value, formula: Value, coefficient: Callable[[int], float]) -> Value:
    """`formula`, except near zero, where it cancels its own digits. There a power series with no constant term is summed."""
    precision = 1e-16 if x.dtype is DType.float64 else 1e-7
    count = next(n for n in itertools.count(1) if abs(coefficient(n + 1)) * _NEAR_ZERO**n < precision)
    is_near = build.Less(build.Abs(x), _NEAR_ZERO)
    small = build.SelectV2(is_near, x, 0.0)
    total = small * coefficient(count)
    for power in range(count - 1, 0, -1):
        total = small * (total + coefficient(power))
    return build.SelectV2(is_near, total, formula)


@rule(op.Expm1(var.x))
def expm1(build: Builder, x: Value) -> Value | None:
    return _with_series(build, x, build.Exp(x) - 1.0, lambda n: 1 / math.factorial(n)) if x.dtype.is_float else None


@rule(op.Log1p(var.x))
def log1p(build: Builder, x: Value) -> Value | None:
    return _with_series(build, x, build.Log(x + 1.0), lambda n: (-1) ** (n + 1) / n) if x.dtype.is_float else None


@rule(op.Inv(var.x))
def inv(build: Builder, x: Value) -> Value:
    return build.Reciprocal(x)


@rule(op("Snapshot", "PreventGradient")(var.x))
def snapshot(x: Value) -> Value:
    return x


@rule(op.ShapeN(rest.tensors))
def shapes_one_by_one(build: Builder, root: Node, tensors: list[Value]) -> list[Value]:
    return [build.Shape(each, out_type=root.attrs["out_type"]) for each in tensors]


@rule(op.ClipByValue(var.x, var.low, var.high))
def clip(build: Builder, x: Value, low: Value, high: Value) -> Value | None:
    if not (x.dtype.is_float or x.dtype.is_integer):
        return None
    if low.constant is None or high.constant is None or low.shape or high.shape or not low.constant <= high.constant:
        return None
    return build.Maximum(build.Minimum(x, high), low)


_SIGN_BIT = op.Less(op.BitwiseAnd(op.Bitcast(var.x), -(2**31)), 0)


@rule(op.LogicalAnd(op.Equal(var.x, 0.0).named("is_zero").shared(), _SIGN_BIT))
def negative_zero(build: Builder, x: Value, is_zero: Value) -> Value | None:
    """Keras's argmax and argmin read the bits of a zero to learn its sign. Its reciprocal shows that too."""
    return build.LogicalAnd(is_zero, build.Less(1.0 / x, 0.0)) if x.dtype is DType.float32 else None


@rule(op.Bucketize(var.x))
def bucketize(build: Builder, root: Node, x: Value) -> Value | None:
    """The bucket is the number of boundaries less those above x, which puts a NaN in the last one, as the kernel does."""
    boundaries = np.array(root.attrs["boundaries"], np.float32)
    if not boundaries.size or not (boundaries[:-1] <= boundaries[1:]).all():
        return None
    x = x if x.dtype.is_float else build.Cast(x, DstT=DType.float32)
    above = build.Cast(build.Less(build.ExpandDims(x, -1), boundaries), DstT=DType.int32)
    return build.Sub(boundaries.size, build.Sum(above, -1))


@rule(op.XlaDynamicUpdateSlice(var.x, var.update, var.start))
def update_slice(build: Builder, x: Value, update: Value, start: Value) -> Value:
    """The update, padded out to its place, is chosen wherever it lies. A start that is out of range is clamped."""
    spare = build.Shape(x, out_type=start.dtype) - build.Shape(update, out_type=start.dtype)
    before = build.Minimum(build.Maximum(start, 0), spare)
    margins = build.Pack([before, spare - before], axis=1)
    covered = build.Pad(build.Fill(build.Shape(update), 1.0), margins)
    return build.SelectV2(build.Greater(covered, 0.0), build.Pad(update, margins), x)

"""The one way in which a norm is written: the mean is subtracted first, and the variance is taken of what is left."""

from typing import Any

from optihost import Builder, Value


def normalized(build: Builder, x: Value, axes: Any, epsilon: float, gamma: Value | None, beta: Value | None) -> Value:
    axes = build.constant(axes, "int32")
    centred = x - build.Mean(x, axes, keep_dims=True)
    result = centred * build.Rsqrt(build.Mean(build.Square(centred), axes, keep_dims=True) + epsilon)
    result = result if gamma is None else result * gamma
    return result if beta is None else result + beta

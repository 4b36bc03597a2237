"""Elementwise ops of one tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType
from optihost.io.formats.tensors import Array
from optihost.ops.elements import combined
from optihost.ops.facts import Fact, Shape, Size
from optihost.ops.guards import COMPLEX, REALS, SIGNED, WIDE_FLOATS, finite, normal, ordered, pointwise, require
from optihost.ops.registry import Attrs, Dims, declare, evaluator, flops_rule, keeps_shape, shape_rule
from optihost.ops.traits import Trait

_MAX_PYTHON_LOOP = 1 << 16

# Relu(-0) is 0 or -0 by its place, but the sign of an activation's zero is not promised.
declare(
    Trait.EXACT,
    *("Abs", "Ceil", "Floor", "Invert", "IsFinite", "IsInf", "IsNan", "LeakyRelu", "LogicalNot", "Neg", "Relu"),
    *("Relu6", "Rint", "Square"),
)
declare(
    Trait.APPROXIMATE,
    *("Acos", "Acosh", "Angle", "Asin", "Asinh", "Atan", "Atanh", "BesselI0", "BesselI0e", "BesselI1", "BesselI1e"),
    *("ComplexAbs", "Cos", "Cosh", "Digamma", "Elu", "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Inv", "Lgamma", "Log"),
    *("Log1p", "Ndtri", "Reciprocal", "Rsqrt", "Selu", "Sigmoid", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt"),
    *("Tan", "Tanh"),
)
declare(Trait.ACTIVATION, "Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh")
declare(
    Trait.INCREASING,
    *("Asinh", "Atan", "Elu", "Erf", "Exp", "Expm1", "Log", "Log1p", "Selu", "Sigmoid", "Sinh", "Softplus"),
    *("Softsign", "Sqrt", "Tanh"),
)
declare(Trait.DECREASING, "Neg", "Rsqrt")
declare(Trait.ROUNDING | Trait.STOPS_GRADIENT, "Ceil", "Floor", "Rint", "Round")


keeps_shape(
    *("Acos", "Acosh", "Angle", "Asin", "Asinh", "Atan", "Atanh", "BesselI0", "BesselI0e", "BesselI1", "BesselI1e"),
    *("Ceil", "ComplexAbs", "Conj", "Cos", "Cosh", "Digamma", "Elu", "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Floor"),
    *("Imag", "Inv", "Invert", "IsFinite", "IsInf", "IsNan", "LeakyRelu", "Lgamma", "Log", "Log1p", "Ndtri"),
    *("PopulationCount", "Real", "Reciprocal", "Relu", "Relu6", "Rint", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign"),
    *("Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Square", "Tan", "Tanh", "Neg"),
    traits=Trait.UNARY,
)


@shape_rule("Abs", traits=Trait.UNARY)
def _abs(attrs: Attrs, x: Fact) -> Fact | Shape:
    return combined(x.shape, lambda element: element if isinstance(element, Size) else None, x)


@shape_rule("LogicalNot", traits=Trait.UNARY)
def _not(attrs: Attrs, x: Fact) -> Fact | Shape:
    return combined(x.shape, lambda element: None if element is None else not element, x)


def _exact(op: str, types: frozenset[DType], function: Callable[[Array], Any]) -> None:
    @evaluator(op)
    def evaluate(attrs: Attrs, x: Array) -> Array:
        require(attrs.get("T", DType.bool) in types)
        return normal(pointwise(function, normal(x)))


def _rounded(op: str, function: Callable[[Array], Any], types: frozenset[DType] = FLOATS) -> None:
    """Work in float64, so that the answer hardly depends on which vector routines this machine's NumPy has."""

    def compute(x: Array) -> Array:
        result = np.asarray(function(finite(x).astype(np.float64))).astype(x.dtype)
        # Kernels differ in where they overflow and in what they give outside the domain. A pole at 0 is safe.
        require(np.isfinite(result).all() or (op in ("Log", "Rsqrt") and (np.isfinite(result) | (x == 0)).all()))
        return result

    _exact(op, types, compute)


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    def apply(x: Array) -> Array:
        require(x.size <= _MAX_PYTHON_LOOP)
        return np.array([function(element) for element in x.ravel().tolist()]).reshape(x.shape)

    return apply


def _moderate(x: Array) -> Array:
    """Refuse arguments so large that kernels clamp them, overflow or lose the period."""
    require(np.abs(x).max(initial=0) < 1e4)
    return x


_exact("Neg", FLOATS | SIGNED, np.negative)
_exact("Abs", FLOATS | SIGNED, np.abs)
_exact("Square", REALS, np.square)
_exact("Sqrt", FLOATS, np.sqrt)
_exact("Reciprocal", FLOATS, np.reciprocal)
_exact("Inv", FLOATS, np.reciprocal)
_exact("Floor", FLOATS, np.floor)
_exact("Ceil", FLOATS, np.ceil)
_exact("Rint", WIDE_FLOATS, np.rint)
_exact("Round", WIDE_FLOATS, lambda x: ordered(np.asarray(np.rint(x))))  # TensorFlow 2.20 rounds every integer to 0
_exact("Sign", FLOATS | SIGNED, lambda x: np.sign(ordered(x)))
_exact("Relu", REALS, lambda x: np.maximum(ordered(x), x.dtype.type(0)))
_exact("Relu6", REALS, lambda x: np.minimum(np.maximum(ordered(x), x.dtype.type(0)), x.dtype.type(6)))
_exact("IsNan", FLOATS, np.isnan)
_exact("IsInf", FLOATS, np.isinf)
_exact("IsFinite", FLOATS, np.isfinite)
_exact("Invert", INTEGERS, np.invert)
_exact("LogicalNot", frozenset({DType.bool}), np.logical_not)

_rounded("Rsqrt", lambda x: 1 / np.sqrt(ordered(x)))
_rounded("Exp", np.exp)
_rounded("Expm1", np.expm1)
_rounded("Log", np.log)
_rounded("Log1p", np.log1p)
_rounded("Sin", lambda x: np.sin(_moderate(x)))
_rounded("Cos", lambda x: np.cos(_moderate(x)))
_rounded("Tan", lambda x: np.tan(_moderate(x)))
_rounded("Tanh", np.tanh)
_rounded("Sinh", np.sinh, WIDE_FLOATS)
_rounded("Cosh", np.cosh, WIDE_FLOATS)
_rounded("Asin", np.arcsin, WIDE_FLOATS)
_rounded("Acos", np.arccos, WIDE_FLOATS)
_rounded("Atan", np.arctan, WIDE_FLOATS)
_rounded("Asinh", np.arcsinh, WIDE_FLOATS)
_rounded("Acosh", np.arccosh, WIDE_FLOATS)
_rounded("Atanh", np.arctanh, WIDE_FLOATS)
_rounded("Erf", lambda x: _each(math.erf)(_moderate(x)))
_rounded("Erfc", _each(math.erfc), WIDE_FLOATS)
_rounded("Lgamma", _each(math.lgamma), WIDE_FLOATS)
_rounded("Sigmoid", lambda x: 1 / (1 + np.exp(-x)))
_rounded("Softplus", lambda x: np.logaddexp(x, 0), WIDE_FLOATS)
_rounded("Softsign", lambda x: x / (1 + np.abs(x)), WIDE_FLOATS)
_rounded("Elu", lambda x: np.where(x < 0, np.exp(x) - 1, x), WIDE_FLOATS)
_rounded("Selu", lambda x: np.where(x < 0, 1.7580993408473768 * (np.exp(x) - 1), 1.0507009873554805 * x), WIDE_FLOATS)


@evaluator("LeakyRelu")
def _leaky_relu(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in WIDE_FLOATS)
    alpha = normal(np.array(attrs["alpha"], x.dtype))
    return normal(pointwise(lambda x: np.where(x > 0, x, x * alpha), normal(x)))


@evaluator("Real")
def _real(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in COMPLEX)
    return x.real


@evaluator("Imag")
def _imag(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in COMPLEX)
    return x.imag


@evaluator("Conj")
def _conj(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in COMPLEX)
    return pointwise(np.conj, x)


@flops_rule("Rsqrt")
def _root_and_reciprocal(attrs: Attrs, result: Dims, x: Dims) -> int:
    return 2 * math.prod(result)

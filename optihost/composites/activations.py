"""Activations that TensorFlow has no single op for."""

import math
from dataclasses import dataclass
from typing import Self

from optihost.composites.base import Composite, nodes_between
from optihost.composites.spelling import matches_after, times
from optihost.ir.graph.handles import Node, Value
from optihost.patterns import op, var

_x = var.x
_SLOPE, _TANH_SLOPE, _CUBIC = math.sqrt(1 / 2), math.sqrt(2 / math.pi), 0.044715

_EXACT_GATE = (
    op.Erfc(times(-_SLOPE, _x)).named("anchor")
    | 1 + op.Erf(times(_SLOPE, _x)).named("anchor")
    | 1 - op.Erf(times(-_SLOPE, _x)).named("anchor")
)
_POLYNOMIAL = (
    times(_TANH_SLOPE, _x + times(_CUBIC, _x, _x, _x))
    | times(_TANH_SLOPE, _x, 1 + times(_CUBIC, _x, _x))
    | times(_TANH_SLOPE, _x) + times(_TANH_SLOPE * _CUBIC, _x, _x, _x)
)
_GELU = times(0.5, _EXACT_GATE | 1 + op.Tanh(_POLYNOMIAL).named("anchor"), _x)
_SWISH = times(1, op.Sigmoid(times("beta", _x)).named("anchor"), _x)


@dataclass(frozen=True, kw_only=True)
class Gelu(Composite):
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its approximation with tanh."""

    x: Value
    approximate: bool

    anchors = ("Erf", "Erfc", "Tanh")
    last_ops = ("Mul", "RealDiv", "Div")

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        for match in matches_after(anchor, _GELU, steps=4):
            x, output = match["x"], match.root.output
            return cls(output=output, nodes=nodes_between([x], output), x=x, approximate=anchor.op == "Tanh")
        return None


@dataclass(frozen=True, kw_only=True)
class Swish(Composite):
    """`x * sigmoid(beta * x)`. With a beta of one it is also called SiLU."""

    x: Value
    beta: float

    anchors = ("Sigmoid",)
    last_ops = ("Mul",)

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        for match in matches_after(anchor, _SWISH, steps=2):
            x, output = match["x"], match.root.output
            return cls(output=output, nodes=nodes_between([x], output), x=x, beta=match["beta"])
        return None

"""Recognises the exact GELU, x * erfc(-x / sqrt(2)) / 2, however it is spelled, and writes it as Keras does."""

import math

import numpy as np

from optihost import Builder, DType, Node, Value, shapes

_SLOPE = math.sqrt(0.5)


def _is(node: Node, *ops: str) -> bool:
    return node.op in ops and node.is_pure


def has_sound_erf(x: Value) -> bool:
    """TensorFlow's float64 Erf gives NaN for inf and past 1e154. Its Erfc does not, so neither can stand for the other."""
    return x.dtype is not DType.float64


def exact_gelu(build: Builder, x: Value) -> Value:
    slope = np.array(_SLOPE, x.dtype.numpy)
    return build.Mul(build.Mul(x, 0.5), build.Erfc(build.Mul(build.Neg(x), slope)))


def _constant_operand(node: Node, *ops: str) -> tuple[Value, float, int] | None:
    """The other operand of an op with a uniform constant that does not broadcast, that number, and its position."""
    inputs = node.inputs if _is(node, *ops) else []
    for position, constant in enumerate(inputs):
        if (value := constant.number) is not None and shapes.fits(constant, inputs[1 - position]):
            return inputs[1 - position], value, position
    return None


def _scale(value: Value, x: Value) -> float | None:
    """The number that `x` is multiplied by to give `value`."""
    scale = 1.0
    for _ in range(3):
        if value == x:
            return scale
        if _is(value.node, "Neg"):
            value, scale = value.node.inputs[0], -scale
        elif found := _constant_operand(value.node, "Mul"):
            value, scale = found[0], scale * found[1]
        elif (found := _constant_operand(value.node, "RealDiv")) and found[1] and found[2] == 1:
            value, scale = found[0], scale / found[1]
        else:
            break
    return None


def _is_gate(value: Value, x: Value) -> bool:
    """Whether it is erfc(-x / sqrt(2)), 1 - erf(-x / sqrt(2)) or 1 + erf(x / sqrt(2))."""
    node, slope = value.node, -_SLOPE
    if not _is(node, "Erfc"):
        found = _constant_operand(node, "Add", "AddV2", "Sub")
        if found is None or found[1] != 1 or (node.op == "Sub" and found[2] == 1) or not _is(found[0].node, "Erf"):
            return False
        node, slope = found[0].node, -_SLOPE if node.op == "Sub" else _SLOPE
    scale = _scale(node.inputs[0], x)
    return scale is not None and math.isclose(scale, slope, rel_tol=1e-6)


def gelu_input(product: Node) -> Value | None:
    """The x of which a Mul is the GELU, whichever two of its three factors are multiplied first."""
    for outer, inner in (product.inputs, product.inputs[::-1]) if _is(product, "Mul") else ():
        factors = [outer, *inner.node.inputs] if _is(inner.node, "Mul") else []
        halves = [factor for factor in factors if factor.number == 0.5]
        others = [factor for factor in factors if factor not in halves]
        for x, gate in (others, others[::-1]) if len(others) == 2 else ():
            if _is_gate(gate, x) and shapes.fits(halves[0], x):
                return x
    return None


def is_as_exported(product: Node, x: Value) -> bool:
    """Whether a GELU has the very form that `exact_gelu` writes, but for the order of operands."""
    for gate in product.inputs:
        found = _constant_operand(gate.node.inputs[0].node, "Mul") if gate.node.op == "Erfc" else None
        if found and found[0].node.op == "Neg" and found[0].node.inputs == [x]:
            return True
    return False


def gelus_around(error_function: Node) -> list[tuple[Node, Value]]:
    """The GELUs, each with its input, that an Erf or Erfc may be part of."""
    found, layer = [], [error_function]
    for _ in range(3):
        users = (user for node in layer for user in node.users if user.op in ("Add", "AddV2", "Sub", "Mul"))
        layer = list(dict.fromkeys(users))
        found += [(node, x) for node in layer if (x := gelu_input(node)) is not None]
    return found

"""Follows what grows with a changed size, such as a sum along it, and refuses any number that is applied to that.

A model that sums 32 places and multiplies by 0.3 may mean `9.6 / length` as well as 0.3, so the value is no evidence.
A sum that is divided by another one, or weighted by a softmax, no longer grows. So a mean over a mask, and attention, pass.
"""

import math

from optihost.io.formats.dtypes import DType
from optihost.ir.graph.handles import Node
from optihost.models.surgery.resizing.counts import DIVISIONS, SCALINGS, constant_of, refuse_any_number
from optihost.models.surgery.resizing.step import Step
from optihost.ops.traits import Trait

_POWERS = {"Sqrt": 0.5, "Rsqrt": -0.5, "Square": 2, "SquaredDifference": 2, "Reciprocal": -1, "Inv": -1}
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "Erf", "Erfc", "Sign", "OneHot", "ZerosLike", "OnesLike")


def growth_of(step: Step) -> float:
    """The `Trace.growth` of a node's outputs. Raises Doubt if the node applies a number to something that grows."""
    node = step.node
    powers = [step.trace(value).growth for value in step.inputs[: 1 if "Gather" in node.op else None]]
    if not any(powers) or node.op in _BOUNDED or node.has(Trait.MEASURES) or not node.outputs:
        return step.growth
    if node.op == "Pow" and math.isfinite(powers[0]) and (exponent := _usual_exponent(node)):
        return powers[0] * exponent
    if node.has(Trait.BINARY | Trait.SELECT) or node.op == "ClipByValue":
        refuse_any_number(node)
    if node.outputs[0].dtype is DType.bool:
        return 0
    if node.op in SCALINGS and any(step.trace(value).is_measured for value in step.inputs):
        return 0  # the model reads the size as it runs
    if node.op in DIVISIONS:
        return powers[0] - powers[1]
    if node.op in (*SCALINGS, "Einsum") or node.has(Trait.PRODUCT):
        return sum(powers) + step.growth
    return max(powers, key=abs) * _POWERS.get(node.op, 1) + step.growth


def _usual_exponent(node: Node) -> float | None:
    array = constant_of(node.inputs[1])
    return array.item() if array is not None and array.size == 1 and abs(array.item()) in (0.5, 1, 2) else None

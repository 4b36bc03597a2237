"""How large the elements of a float tensor can be, whatever the request."""

import math

from optihost import DType, Trait, Value

from ..reading.steps import compact

_RANGES = {"Tanh": 1.0, "Sigmoid": 1.0, "Softmax": 1.0, "Relu6": 6.0}
_MAX_DEPTH = 12


def largest(value: Value, known: dict[Value, float], depth: int = 0) -> float:
    """No element but a NaN has a larger magnitude. `known` keeps the answers, since a table is read in full."""
    if value not in known:
        known[value] = _largest(value, known, depth)
    return known[value]


def _largest(value: Value, known: dict[Value, float], depth: int) -> float:
    node = value.node
    if (array := value.constant) is not None:
        bound = max(float(compact(array).max(initial=0)), -float(compact(array).min(initial=0)))
        return math.inf if math.isnan(bound) else bound
    if not node.is_pure or depth > _MAX_DEPTH:
        return math.inf
    if node.op == "Cast":
        return 1.0 if node.inputs[0].dtype is DType.bool else math.inf
    parts = (largest(each, known, depth + 1) for each in node.inputs if each.dtype is value.dtype)
    if node.has(Trait.MOVES_DATA | Trait.SELECT) or node.op in ("Relu", "Neg", "Abs"):
        return max(parts, default=math.inf)
    if node.has(Trait.ADD) or node.op in ("Sub", "BiasAdd"):
        return sum(parts)
    if node.op == "Mul":
        return math.prod(max(part, 1.0) for part in parts)
    return _RANGES.get(node.op, math.inf)

"""Whether a constant acts as a number in a pattern: by its value, and by its shape."""

import math

from optihost import shapes
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.handles import Node, Value
from optihost.ops import signatures
from optihost.ops.traits import Trait

_PRECISIONS = {DType.float16: 2.0**-10, DType.bfloat16: 2.0**-7}


def is_number(number: float, dtype: DType, wanted: float, tolerance: float) -> bool:
    if number == wanted:
        is_signed_zero = wanted == 0 and isinstance(wanted, float) and dtype.is_float and not tolerance
        return not is_signed_zero or math.copysign(1, number) == math.copysign(1, wanted)
    if not dtype.is_float or not math.isclose(number, wanted, rel_tol=max(tolerance, _PRECISIONS.get(dtype, 2.0**-23))):
        return False
    return bool(tolerance) or number == float(dtype.numpy.type(wanted))


def may_broadcast(constant: Value, user: Node) -> bool:
    """Whether an elementwise op may give a larger result for this operand than it would for a scalar."""
    # A scalar's own tensor spares inferring shapes, which a rule that changes values would set off at every match.
    if (tensor := constant.tensor) is not None and not tensor.shape:
        return False
    if shapes.fits(constant, ()) or not (user.has(Trait.ELEMENTWISE) or user.op not in signatures.table()):
        return False
    return not any(other.number is None and shapes.fits(constant, other) for other in user.inputs)

"""Rules that write an op that a converter gets wrong with ops that it gets right. Each target's optimizer picks its own."""

import numpy as np

from optihost import Builder, DType, Node, Value
from optihost.patterns import op, rest, rule, var


def _may_be_negative(x: Value) -> bool:
    """Of integers. An element that is a size never is."""
    if x.dtype.numpy.kind != "i":
        return False
    if x.constant is not None:
        return bool((x.constant < 0).any())
    return any(each is None or (isinstance(each, int) and each < 0) for each in x.fact.elements or [None])


@rule(op("FloorDiv", "FloorMod")(var.x, var.y))
def floor_division(build: Builder, root: Node, x: Value, y: Value) -> Value | None:
    """The truncated quotient is one too large where there is a remainder whose sign is not the divisor's."""
    if not (_may_be_negative(x) or _may_be_negative(y)):
        return None
    quotient = build.TruncateDiv(x, y)
    remainder = x - quotient * y
    signed = remainder * build.Sign(y) if _may_be_negative(y) else remainder
    excess = build.Cast(build.Less(signed, 0), DstT=x.dtype)
    return quotient - excess if root.op == "FloorDiv" else remainder + excess * y


@rule(op.OneHot(var.indices, var.depth, var.on, var.off))
def one_hot(build: Builder, root: Node, indices: Value, depth: Value, on: Value, off: Value) -> Value | None:
    axis, places = root.attrs["axis"], build.Range(0, depth, 1)
    if axis != -1:
        if indices.shape is None:
            return None
        places = build.Reshape(places, [-1] + [1] * (len(indices.shape) - axis))
    if indices.dtype is DType.int64:
        places = build.Cast(places, DstT=DType.int64)
    elif indices.dtype is not DType.int32:
        indices = build.Cast(indices, DstT=DType.int32)
    return build.SelectV2(build.Equal(build.ExpandDims(indices, axis), places), on, off)


@rule(op.BiasAdd(var.x, var.bias, data_format="NCHW"))
def bias_of_first_channels(build: Builder, x: Value, bias: Value) -> Value | None:
    if bias.constant is not None or x.shape is None:
        return None
    return x + build.Reshape(bias, [-1] + [1] * (len(x.shape) - 2))


@rule(op("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")(var.x, rest.others))
def diagonal_matrix(build: Builder, x: Value, others: list[Value]) -> Value | None:
    if others and [each.number for each in others[:3]] != [0, -1, -1]:
        return None
    places = build.Range(0, build.GatherV2(build.Shape(x), build.Rank(x) - 1, 0), 1)
    padding = others[3] if others else np.zeros((), x.dtype.numpy)
    return build.SelectV2(build.Equal(build.ExpandDims(places, 1), places), build.ExpandDims(x, -1), padding)

"""Ops that change a tensor's type."""

from typing import Any

import numpy as np

from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType
from optihost.io.formats.tensors import Array
from optihost.ops.elements import combined
from optihost.ops.facts import Dim, Fact, Shape, Size
from optihost.ops.guards import COMPLEX, REALS, WIDE_FLOATS, afford, normal, pointwise, require
from optihost.ops.registry import Attrs, evaluator, shape_rule
from optihost.ops.traits import Trait

_CASTABLE = REALS | {DType.bool}
_HALVES = (DType.float16, DType.bfloat16)


@shape_rule("Cast", traits=Trait.UNARY | Trait.EXACT)
def _cast_shape(attrs: Attrs, x: Fact) -> Fact | Shape:
    def element(dim: Dim) -> Dim:
        if attrs["DstT"] is DType.bool:
            return bool(dim) if isinstance(dim, int) else None
        if isinstance(dim, Size):
            return dim
        return int(dim) if dim is not None and (attrs["DstT"] is DType.int64 or -(2**31) <= dim < 2**31) else None

    return combined(x.shape, element, x)


@evaluator("Cast")
def _cast(attrs: Attrs, x: Array) -> Array:
    source, target = attrs["SrcT"], attrs["DstT"]
    if source is target:
        return x
    require(source in _CASTABLE and (target in _CASTABLE or (target in COMPLEX and source in WIDE_FLOATS)))
    kind = target.numpy
    require(not (attrs["Truncate"] and source in FLOATS and (target in FLOATS or target in COMPLEX)))

    def convert(x: Array) -> Array:
        if source in _HALVES or target in _HALVES:
            single = x.astype(np.float32)
            if source not in _HALVES and source is not DType.float32:
                # Builds differ in whether they round once or by way of float32.
                require(((single.astype(x.dtype) == x) | (x != x)).all())
            x = normal(single)
        if source in FLOATS and target in INTEGERS and x.size:
            limits = np.iinfo(kind)
            require(limits.min <= x.min().item() and x.max().item() < limits.max + 1)
        if target in COMPLEX:
            x = normal(x.astype(np.finfo(kind).dtype))
        return x.astype(kind)

    return normal(pointwise(convert, normal(x), itemsize=kind.itemsize))


@shape_rule("Bitcast", traits=Trait.STOPS_GRADIENT)
def _bitcast_shape(attrs: Attrs, x: Fact) -> Shape:
    before, after = attrs["T"].numpy.itemsize, attrs["type"].numpy.itemsize
    if x.shape is None or before == after:
        return x.shape
    return (*x.shape, before // after) if before > after else x.shape[:-1]


@evaluator("Bitcast")
def _bitcast(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in REALS and attrs["type"] in REALS)
    kind: np.dtype[Any] = attrs["type"].numpy
    if kind.itemsize == x.itemsize:
        return x.view(kind)
    afford(x.shape, x.itemsize, x)
    flat = np.ascontiguousarray(x).reshape(-1).view(kind)
    if kind.itemsize < x.itemsize:
        return flat.reshape(*x.shape, x.itemsize // kind.itemsize)
    require(x.shape[-1] == kind.itemsize // x.itemsize)
    return flat.reshape(x.shape[:-1])

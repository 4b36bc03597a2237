"""Matrix products and other ops on the last two axes."""

import math

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.equations import Equation
from optihost.ops.facts import Dim, Fact, Shape
from optihost.ops.guards import INDICES, WIDE_FLOATS, afford, compact, normal, require, scalar
from optihost.ops.registry import Attrs, Dims, cannot_raise, declare, evaluator, flops_rule, keeps_shape, shape_rule
from optihost.ops.sizes import ranked
from optihost.ops.traits import Trait

_MAX_MULTIPLICATIONS = 1 << 32

_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")

declare(Trait.PRODUCT, *_PRODUCTS)
declare(Trait.LINEAR, "Einsum")
declare(Trait.FUSED, "_FusedMatMul")


def _multiply(a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    require(a.ndim >= 2 and b.ndim >= 2 and a.dtype == b.dtype and max(a.ndim, b.ndim) <= 32)
    a, b = a.swapaxes(-1, -2) if flip_a else a, b.swapaxes(-1, -2) if flip_b else b
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    require(math.prod(shape) * a.shape[-1] <= _MAX_MULTIPLICATIONS >> (0 if a.dtype.kind == "f" else 4))
    for needed in (shape, a.shape, b.shape):
        afford(needed, 8, a, b)
    if a.dtype.kind != "f":
        return np.asarray(a @ b)
    largest = [float(np.abs(compact(normal(x))).max(initial=0)) for x in (a, b)]
    require(largest[0] * largest[1] * max(a.shape[-1], 1) < float(np.finfo(a.dtype).max))
    # In float64 the rounded answer hardly depends on this machine's BLAS.
    return normal((a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype))


@evaluator("MatMul")
def _matmul(attrs: Attrs, a: Array, b: Array) -> Array:
    require(attrs["T"] in WIDE_FLOATS | INDICES and a.ndim == b.ndim == 2)
    return _multiply(a, b, attrs["transpose_a"], attrs["transpose_b"])


@evaluator("BatchMatMulV2", "BatchMatMulV3")
def _broadcast_matmul(attrs: Attrs, a: Array, b: Array) -> Array:
    require(attrs["T" if "T" in attrs else "Ta"] in WIDE_FLOATS | INDICES)
    return _multiply(a, b, attrs["adj_x"], attrs["adj_y"])


@evaluator("BatchMatMul")
def _batch_matmul(attrs: Attrs, a: Array, b: Array) -> Array:
    require(a.shape[:-2] == b.shape[:-2])
    return _broadcast_matmul(attrs, a, b)


@shape_rule(*_PRODUCTS, "Einsum", "SparseMatMul", "_FusedMatMul")
def _product_shape(attrs: Attrs, *inputs: Fact) -> Shape:
    *operands, result = Equation.of(attrs)
    labelled: dict[str, Dim] = {}
    batch: Shape = ()
    for labels, x in zip(operands, inputs[: len(operands)], strict=True):
        before, dots, after = labels.partition(".")
        if dots and x.shape is None:
            batch = None
            continue
        shape = x.shape if dots and x.shape is not None else ranked(x, len(before))
        end = len(shape) - len(after)
        if end < len(before):
            raise ValueError
        batch = sizes.broadcast_shapes(batch, shape[len(before) : end])
        for label, dim in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            labelled[label] = sizes.agree(labelled.get(label), dim)
    before, dots, after = result.partition(".")
    if dots and batch is None:
        return None
    return (*map(labelled.get, before), *(batch or () if dots else ()), *map(labelled.get, after))


keeps_shape("Cholesky", "MatrixBandPart", "MatrixInverse", "MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")


@evaluator("MatrixBandPart")
def _band(attrs: Attrs, x: Array, lower: Array, upper: Array) -> Array:
    (rows, columns), below, above = x.shape[-2:], scalar(lower), scalar(upper)
    require(attrs["T"] in WIDE_FLOATS | INDICES | {DType.bool} and below <= rows and above <= columns and x.size)
    afford(x.shape, 8, x)
    offsets = np.arange(columns) - np.arange(rows)[:, None]
    inside = ((below < 0) | (offsets >= -below)) & ((above < 0) | (offsets <= above))
    return np.where(inside, x, np.zeros((), x.dtype))


@shape_rule("MatrixDeterminant")
def _determinant_shape(attrs: Attrs, x: Fact) -> Shape:
    return None if x.shape is None else x.shape[:-2]


@shape_rule("QuantizedMatMul")
def _quantized_matmul_shapes(attrs: Attrs, a: Fact, b: Fact, *limits: Fact) -> list[Shape]:
    return [_product_shape(attrs, a, b), (), ()]


@cannot_raise("BatchMatMul")
def _batches_are_equal(attrs: Attrs, a: Fact, b: Fact) -> bool:
    return _operands_fit(attrs, a, b) and sizes.surely_equal([(x.shape or ())[:-2] for x in (a, b)])


@cannot_raise("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _operands_fit(attrs: Attrs, a: Fact, b: Fact) -> bool:
    left, right, _ = Equation.of(attrs).expanded([a.rank, b.rank])
    if a.shape is None or b.shape is None or (a.rank, b.rank) != (len(left), len(right)):
        return False
    inner = (a.shape[left.index("k")],), (b.shape[right.index("k")],)
    return sizes.surely_equal(inner) and sizes.surely_broadcast(a.shape[:-2], b.shape[:-2])


@flops_rule(*_PRODUCTS, "Einsum", "QuantizedMatMul", "SparseMatMul", "_FusedMatMul")
def _product_flops(attrs: Attrs, result: Dims, *inputs: Dims) -> int:
    *operands, kept = Equation.of(attrs)
    summed: dict[str, int] = {}
    for labels, shape in zip(operands, inputs[: len(operands)], strict=True):
        before, _, after = labels.partition(".")
        summed |= dict(zip(before + after, shape[: len(before)] + shape[len(shape) - len(after) :], strict=True))
    terms = math.prod([size for label, size in summed.items() if label not in kept])
    return (2 * terms + len(attrs.get("fused_ops", ())) if len(inputs) > 1 else terms - 1) * math.prod(result)

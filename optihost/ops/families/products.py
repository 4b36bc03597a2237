"""Matrix products and other ops on the last two axes."""

import math

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.equations import Equation
from optihost.ops.facts import Dim, Fact, Shape
from optihost.ops.guards import INDICES, WIDE_FLOATS, afford, compact, normal, require, scalar
from optihost.ops.registry import Attrs, Dims, cannot_raise, declare, evaluator, flops_rule, shape_rule
from optihost.ops.sizes import ranked
from optihost.ops.traits import Trait

_MAX_MULTIPLICATIONS = 1 << 32

declare(Trait.PRODUCT, "MatMul")
declare(Trait.FUSED, "_FusedMatMul")


@shape_rule("MatMul", "SparseMatMul", "_FusedMatMul")
def _matmul_shape(attrs: Attrs, a: Fact, b: Fact, *_: Fact) -> Shape:
    return (ranked(a, 2)[int(attrs["transpose_a"])], ranked(b, 2)[1 - attrs["transpose_b"]])


@shape_rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", traits=Trait.PRODUCT)
def _batch_matmul_shape(attrs: Attrs, a: Fact, b: Fact) -> Shape:
    if a.shape is None or b.shape is None:
        return None
    batch = sizes.broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    return (*batch, a.shape[-1 if attrs["adj_x"] else -2], b.shape[-2 if attrs["adj_y"] else -1])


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


@shape_rule("Einsum", traits=Trait.LINEAR)
def _einsum_shape(attrs: Attrs, *inputs: Fact) -> Shape:
    *operands, result = Equation.of(attrs)
    labelled: dict[str, Dim] = {}
    batch: Shape = ()
    for labels, x in zip(operands, inputs, strict=True):
        before, dots, after = labels.partition(".")
        if dots and x.shape is None:
            batch = None
            continue
        shape = x.shape if dots and x.shape is not None else ranked(x, len(before))
        end = len(shape) - len(after)
        require(end >= len(before))
        batch = sizes.broadcast_shapes(batch, shape[len(before) : end])
        for label, dim in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            labelled[label] = sizes.agree(labelled.get(label), dim)
    before, dots, after = result.partition(".")
    if dots and batch is None:
        return None
    return (*map(labelled.get, before), *(batch or () if dots else ()), *map(labelled.get, after))


@shape_rule("Cholesky", "MatrixBandPart", "MatrixInverse", "MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def _same_shape(attrs: Attrs, x: Fact, *_: Fact) -> Shape:
    return x.shape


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
    return [_matmul_shape(attrs, a, b), (), ()]


@cannot_raise("MatMul")
def _matrices_fit(attrs: Attrs, a: Fact, b: Fact) -> bool:
    inner = ranked(a, 2)[1 - attrs["transpose_a"]], ranked(b, 2)[int(attrs["transpose_b"])]
    return a.rank == b.rank == 2 and sizes.surely_equal([inner[:1], inner[1:]])


@cannot_raise("BatchMatMulV2", "BatchMatMulV3")
def _batches_fit(attrs: Attrs, a: Fact, b: Fact) -> bool:
    if a.shape is None or b.shape is None or min(len(a.shape), len(b.shape)) < 2:
        return False
    inner = a.shape[-2 if attrs["adj_x"] else -1], b.shape[-1 if attrs["adj_y"] else -2]
    return sizes.surely_equal([inner[:1], inner[1:]]) and sizes.surely_broadcast(a.shape[:-2], b.shape[:-2])


@flops_rule(
    *("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul", "QuantizedMatMul", "SparseMatMul", "_FusedMatMul"),
)
def _product_flops(attrs: Attrs, result: Dims, a: Dims, *others: Dims) -> int:
    inner = a[-2 if attrs.get("transpose_a") or attrs.get("adj_x") else -1]
    return (2 * inner + len(attrs.get("fused_ops", ()))) * math.prod(result)


@flops_rule("Einsum")
def _einsum_flops(attrs: Attrs, result: Dims, *inputs: Dims) -> int:
    *operands, kept = Equation.of(attrs)
    summed: dict[str, int] = {}
    for labels, shape in zip(operands, inputs, strict=True):
        before, _, after = labels.partition(".")
        summed |= dict(zip(before + after, shape[: len(before)] + shape[len(shape) - len(after) :], strict=True))
    terms = math.prod([size for label, size in summed.items() if label not in kept])
    return (2 * terms if len(inputs) > 1 else terms - 1) * math.prod(result)

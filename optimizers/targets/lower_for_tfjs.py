"""Write the ops that TensorFlow.js lacks or runs slowly with ones that it runs well.

Erfc, which a GELU uses, becomes 1 - Erf. An Einsum of two operands becomes a matrix product, and a fused batch norm in
training mode, which is how tf-keras writes a layer norm, becomes its formula.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = Einsum(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0}, equation="ak,kn->an")
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
"""

import functools
import math
from typing import Any

import numpy as np

from optihost import Builder, Equation, Node, Trait, Value
from optihost.patterns import op, rule, rules, var

from ..reading.norms import normalized
from ._missing_ops import bucketize, erfc, inv, update_slice


def _in_order(build: Builder, x: Value, labels: list[Any], wanted: list[Any]) -> Value:
    return x if labels == wanted else build.Transpose(x, [labels.index(label) for label in wanted])


def _reshaped(build: Builder, x: Value, groups: list[list[int | Value]]) -> Value:
    """With one axis for each group of sizes."""
    sizes = []
    for group in groups:
        known = math.prod(size for size in group if isinstance(size, int))
        unknown = [size for size in group if isinstance(size, Value)]
        sizes.append(functools.reduce(build.Mul, unknown + [known] * (known != 1)) if unknown else known)
    is_open = any(isinstance(size, Value) for size in sizes)
    return build.Reshape(x, build.Pack(sizes) if is_open else np.array(sizes, np.int32))


@rule(op.Einsum(var.a, var.b))
def einsum_as_product(build: Builder, root: Node, a: Value, b: Value) -> Value | None:
    """Each operand is transposed and flattened to (batch, rows, sum) or (batch, sum, columns), and so is the result."""
    equation = Equation.of(root.attrs)
    labelled = equation.expanded([a.fact.rank, b.fact.rank])
    if not labelled.is_product or not a.dtype.is_float or [a.fact.rank, b.fact.rank] != list(map(len, labelled[:2])):
        return None
    left, right, result = map(list, labelled)
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    summed = [label for label in left if label not in result]
    may_broadcast = any(label not in equation[-1] for label in batch)
    if may_broadcast or {*summed} != {*right} - {*result}:
        return None

    def sizes(x: Value, labels: list[Any], group: list[Any]) -> list[int | Value]:
        found = ((axis, (x.shape or ())[axis]) for axis in map(labels.index, group))
        return [size if isinstance(size, int) else build.GatherV2(build.Shape(x), axis, 0) for axis, size in found]

    def operand(x: Value, labels: list[Any], first: list[Any], second: list[Any]) -> Value:
        ordered = _in_order(build, x, labels, [*batch, *first, *second])
        groups = [*([each] for each in batch), first, second]
        is_ready = len(first) == len(second) == 1
        return ordered if is_ready else _reshaped(build, ordered, [sizes(x, labels, group) for group in groups])

    multiply = build.BatchMatMulV2 if batch else build.MatMul
    product = multiply(operand(a, left, rows, summed), operand(b, right, summed, columns))
    if not len(rows) == len(columns) == 1:
        product = _reshaped(
            build, product, [[each] for each in sizes(a, left, batch + rows) + sizes(b, right, columns)]
        )
    return _in_order(build, product, [*batch, *rows, *columns], result)


@rule(op(Trait.BATCH_NORM)(var.x, var.scale, var.offset, ..., is_training=True))
def batch_statistics(build: Builder, root: Node, x: Value, scale: Value, offset: Value) -> list[Value] | None:
    """TensorFlow.js ignores `is_training`, which tf-keras relies on for its layer norm."""
    layout = root.attrs["data_format"]
    sizes = x.shape  # the kernel takes five axes as well as four, whatever the layout says
    if x.dtype is not scale.dtype or sizes is None or len(sizes) != len(layout):
        return None
    axes = [axis for axis, name in enumerate(layout) if name != "C" and sizes[axis] != 1]
    gamma, beta = (build.Reshape(each, [-1 if name == "C" else 1 for name in layout]) for each in (scale, offset))
    return [normalized(build, x, np.array(axes, np.int32), root.attrs["epsilon"], gamma, beta)]


optihost_optimize = rules(batch_statistics, erfc, inv, bucketize, update_slice, einsum_as_product)

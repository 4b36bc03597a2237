"""An Einsum as a plain MatMul, whose weights ONNX Runtime packs ahead of time, fuses with their bias, and quantizes."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from optihost.composites.products import labels
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value


def transposed(build: Builder, x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else build.Transpose(x, list(order))


def as_dense(einsum: Node) -> tuple[Value, Value] | None:
    """The output of the Einsum, or of the bias after it, and what can take its place."""
    terms = labels(einsum)
    if terms is None or (weights := einsum.inputs[1].constant) is None or not weights.size:
        return None
    x, (given, stored, result) = einsum.inputs[0], terms
    summed = [each for each in stored if each in given]
    rows, columns = ([each for each in term if each not in summed] for term in (given, stored))
    sizes = dict(zip(stored, weights.shape, strict=True))
    if not (summed and rows and columns) or sorted(result) != sorted(rows + columns) or x.shape is None:
        return None
    if any(x.shape[given.index(each)] != sizes[each] for each in summed):
        return None  # it may broadcast
    build, widths = einsum.graph.builder(einsum), [sizes[each] for each in columns]

    def with_last_sizes(value: Value, last: list[int]) -> Value:
        return build.Reshape(value, build.ConcatV2([build.Slice(build.Shape(value), [0], [len(rows)]), last], 0))

    matrix = weights.transpose([stored.index(each) for each in summed + columns]).reshape(-1, math.prod(widths))
    x = transposed(build, x, [given.index(each) for each in rows + summed])
    y = build.BatchMatMulV2(with_last_sizes(x, [len(matrix)]) if len(summed) > 1 else x, matrix, name=einsum.name)
    old, users = einsum.output, einsum.output.users
    if len(users) == 1 and users[0].op in ("Add", "AddV2") and (bias := users[0].inputs[1].constant) is not None:
        shape = (1,) * (len(result) - bias.ndim) + bias.shape
        if shape == tuple(sizes.get(each, 1) for each in result):
            ordered = bias.reshape(shape).transpose([result.index(each) for each in rows + columns])
            old, y = users[0].output, build.AddV2(y, ordered.reshape(-1))
    y = with_last_sizes(y, widths) if len(columns) > 1 else y
    return old, transposed(build, y, [(rows + columns).index(each) for each in result])


def as_product(einsum: Node) -> Value | None:
    """tf2onnx's own form has reshapes to a size of -1, which fail on an empty operand."""
    if (terms := labels(einsum)) is None or any(len(set(term)) < len(term) for term in terms):
        return None
    left, right, result = terms
    batch = [each for each in result if each in left and each in right]
    summed = [each for each in left if each in right and each not in result]
    rows, columns = ([each for each in term if each not in batch + summed] for term in (left, right))
    if not summed or sorted(result) != sorted(batch + rows + columns):
        return None
    build, (x, y) = einsum.graph.builder(einsum), einsum.inputs

    def sizes(value: Value, term: Sequence[object], group: Sequence[object]) -> list[Value]:
        return [build.GatherV2(build.Shape(value), term.index(each), 0) for each in group]

    def matrices(value: Value, term: Sequence[object], *groups: Sequence[object]) -> Value:
        turned = transposed(build, value, [term.index(each) for group in (batch, *groups) for each in group])
        if all(len(group) == 1 for group in groups):
            return turned
        joined = [functools.reduce(build.Mul, sizes(value, term, group), build.constant(1)) for group in groups]
        return build.Reshape(turned, build.Pack([*sizes(value, term, batch), *joined]))

    product = build.BatchMatMulV2(matrices(x, left, rows, summed), matrices(y, right, summed, columns))
    if len(rows) != 1 or len(columns) != 1:
        wanted = [*sizes(product, batch, batch), *sizes(x, left, rows), *sizes(y, right, columns)]
        product = build.Reshape(product, build.Pack(wanted) if wanted else np.zeros(0, np.int32))
    return transposed(build, product, [(batch + rows + columns).index(each) for each in result])

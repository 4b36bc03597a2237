"""An Einsum with weights as a plain MatMul, which ONNX Runtime packs ahead of time, fuses with its bias, and quantizes."""

import math
from collections.abc import Sequence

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

"""Follows an axis of an op's output back to its inputs, for the ops that treat each place along it alone."""

from optihost import Equation, Node, Trait

Axes = list[int | None]
"""For each input, the axis that stands for the output's. None if the input is the same all along it."""


def input_axes(node: Node, axis: int) -> Axes | None:
    """None if the op mixes the places along this axis, or if that is not known."""
    ranks = [-1 if value.fact.rank is None else value.fact.rank for value in node.inputs]
    rank = node.output.fact.rank
    if rank is None or min(ranks, default=-1) < 0 or len(node.outputs) != 1:
        return None
    aligned = [axis - rank + each if axis - rank + each >= 0 else None for each in ranks]
    if node.has(Trait.ELEMENTWISE | Trait.IDENTITY):
        return aligned
    if node.has(Trait.PRODUCT) or node.op == "Einsum":
        *operands, result = terms = Equation.of(node.attrs).expanded(ranks) or [""]
        if list(map(len, terms)) != [*ranks, rank] or any(term.count(result[axis]) > 1 for term in terms):
            return None
        return [term.index(result[axis]) if result[axis] in term else None for term in operands]
    if node.has(Trait.REDUCTION):
        reduced = node.inputs[1].fact.ints
        if reduced is None or not ranks[0]:
            return None
        kept = [each for each in range(ranks[0]) if each not in {index % ranks[0] for index in reduced}]
        source = axis if node.attrs["keep_dims"] else kept[axis]
        return [source, None] if source in kept else None
    match node.op:
        case "BiasAdd" if node.attrs["data_format"] == "NHWC":
            return aligned
        case "Softmax" | "LogSoftmax" if axis != rank - 1:
            return aligned
        case "Transpose" if (order := node.inputs[1].fact.ints) and min(order) >= 0:
            return [order[axis], None]
        case "ConcatV2" if (joined := node.inputs[-1].fact.ints) and joined[0] % rank != axis:
            return [*aligned[:-1], None]
        case "ExpandDims" if (added := node.inputs[1].fact.ints) and added[0] % rank != axis:
            return [axis - (added[0] % rank < axis), None]
        case "Pack" if node.attrs["axis"] % rank != axis:
            return [axis - (node.attrs["axis"] % rank < axis)] * len(ranks)
        case "Squeeze" if dropped := {each % ranks[0] for each in node.attrs["squeeze_dims"]}:
            return [[each for each in range(ranks[0]) if each not in dropped][axis]]
    return None

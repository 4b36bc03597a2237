"""Follows an axis of an op's output back to its inputs, for the ops that treat each place along it alone."""

import re

from optihost import Node, Trait

from ..algebra._operands import transpose_flags

Axes = list[int | None]
"""For each input, the axis that stands for the output's. None if the input is the same all along it."""

_EQUATION = re.compile(r"[a-zA-Z.,]*->[a-zA-Z.]*")


def input_axes(node: Node, axis: int) -> Axes | None:
    """None if the op mixes the places along this axis, or if that is not known."""
    ranks = [-1 if value.fact.rank is None else value.fact.rank for value in node.inputs]
    rank = node.output.fact.rank
    if rank is None or min(ranks, default=-1) < 0 or len(node.outputs) != 1:
        return None
    aligned = [axis - rank + each if axis - rank + each >= 0 else None for each in ranks]
    if node.has(Trait.ELEMENTWISE | Trait.IDENTITY):
        return aligned
    if node.has(Trait.PRODUCT):
        return aligned if axis < rank - 2 else _through_product(node, axis == rank - 2, ranks)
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
        case "Einsum":
            return _through_einsum(node, axis)
    return None


def _through_product(node: Node, is_rows: bool, ranks: list[int]) -> Axes:
    left, right = (node.attrs[flag] for flag in transpose_flags(node))
    return [ranks[0] - 2 + left, None] if is_rows else [None, ranks[1] - 1 - right]


def einsum_labels(node: Node) -> list[list[str | int]] | None:
    """A label for each axis of each operand of an Einsum, and then of its result."""
    equation, ranks = node.attrs["equation"], [value.fact.rank for value in (*node.inputs, node.output)]
    terms = re.split(",|->", equation) if _EQUATION.fullmatch(equation) else []
    if len(terms) != len(ranks) or None in ranks:
        return None
    labelled: list[list[str | int]] = []
    for term, rank in zip(terms, ranks, strict=True):
        # The axes of an ellipsis are numbered from the right, as they are when they broadcast.
        head, _, tail = term.partition("...")
        labelled.append([*head, *range(len(head) + len(tail) - (rank or 0), 0), *tail])
    return labelled


def _through_einsum(node: Node, axis: int) -> Axes | None:
    labelled = einsum_labels(node)
    if labelled is None:
        return None
    label = labelled[-1][axis]
    if any(labels.count(label) > 1 for labels in labelled):
        return None
    return [labels.index(label) if label in labels else None for labels in labelled[:-1]]

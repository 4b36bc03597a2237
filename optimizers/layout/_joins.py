"""Reads the ops that join tensors along an axis, and those that split them."""

from collections.abc import Sequence

from optihost import Item, Node, Value, shapes

from ..reading.operands import is_complex


def joined(concat: Node) -> tuple[list[Value], int] | None:
    """The parts of a concat or a Pack and its axis, counted from the front."""
    parts = concat.inputs
    axis = concat.attrs["axis"] if concat.op == "Pack" else parts.pop(0 if concat.op == "Concat" else -1).constant
    index = None if axis is None else shapes.axis(axis, concat.output.fact.rank)
    return None if index is None else (parts, index)


def split_up(split: Node) -> tuple[Value, int] | None:
    """What a split cuts up and along which axis, if it is sure to succeed."""
    inputs, count = split.inputs, split.attrs["num_split"]
    whole, axis = (inputs[1], inputs[0]) if split.op == "Split" else (inputs[0], inputs[2])
    shape, index = whole.shape, shapes.axis(axis, whole.fact.rank)
    if shape is None or index is None:
        return None
    total = shape[index]
    if split.op == "Split":
        known = total if isinstance(total, int) else 1 if total is None else total.factor
        return (whole, index) if count > 0 and known % count == 0 else None
    sizes = inputs[1].constant
    if sizes is None or sizes.shape != (count,) or sizes.min(initial=0) < -1:
        return None
    rests, fixed = int((sizes == -1).sum()), sum(size for size in sizes.tolist() if size > 0)
    least = total if isinstance(total, int) else 0
    return (whole, index) if (rests == 0 and total == fixed) or (rests == 1 and fixed <= least) else None


def carries_gradient(item: Item, value: Value) -> bool:
    """Whether a gradient may flow through it. Every part of a join then gets one, even if only of zeros."""
    return item.trainable and (value.dtype.is_float or is_complex(value))


def lines_up(parts: Sequence[Value], axis: int) -> bool:
    """Whether these are sure to agree in every size but that of one axis."""
    known = [part.shape for part in parts]
    others = [(*shape[:axis], *shape[axis + 1 :]) if shape and len(shape) > axis else None for shape in known]
    return all(shapes.same(each, others[0]) for each in others)

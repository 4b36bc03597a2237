"""Tells the margin of a window from a padding up to a fixed size, which holds the old size as a difference."""

from collections.abc import Iterable

from optihost.models.surgery.resizing.change import Doubt, Part, parts_of
from optihost.models.surgery.resizing.step import Step
from optihost.models.surgery.resizing.windows import WINDOWS, window_size
from optihost.ops.traits import Trait


def refuse_padding(parts: Iterable[Part]) -> None:
    """Raises Doubt if one of these has just been padded by a stored number."""
    for part in parts:
        if part.padding:
            raise Doubt(part.padding[0], f"adds {part.padding[1]} to the old size, which may fill it up to a fixed one")


def refuse_unexplained_padding(step: Step) -> None:
    """Raises Doubt if a node reads a padded axis, and neither hands it on nor shows why it was padded by that much."""
    node = step.node
    if node.has(Trait.IDENTITY | Trait.TRANSPOSE | Trait.MEASURES) or node.op in ("ExpandDims", "Squeeze", "Cast"):
        return
    for index, value in enumerate(step.inputs):
        for axis, factors in enumerate(step.trace(value).axes):
            for part in parts_of(factors):
                if part.padding and (index or not _explains(step, axis, part.padding[1])):
                    refuse_padding([part])


def _explains(step: Step, axis: int, amount: int) -> bool:
    node = step.node
    if node.op in ("Slice", "StridedSlice"):  # a shift by one place
        return amount == 1
    if node.op == "SpaceToBatchND":  # the margin of a dilated window
        block = dict(enumerate(step.numbers(step.inputs[1]), 1)).get(axis, 1)
        return block > 1 and amount % block == 0
    is_window = node.has(Trait.CONVOLUTION | Trait.POOL) or node.op in WINDOWS
    return is_window and axis > 0 and step.attrs["padding"] == "VALID" and amount < window_size(step, axis)

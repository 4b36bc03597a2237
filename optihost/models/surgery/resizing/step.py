"""One node that a change has reached, with the questions that the rules for its op ask."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing.change import (
    STAND_IN,
    UNTOUCHED,
    Axes,
    Change,
    Count,
    Doubt,
    Layout,
    Misfit,
    Part,
    Trace,
    elements_of,
    is_open,
    layout,
    old_size,
    outline,
    sizes_of,
)
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait

Rule: TypeAlias = "Callable[[Step], Axes | list[Axes]]"
"""Gives the axes of a node's first output, or a list with those of each. It may rewrite the node, or raise Misfit."""
R = TypeVar("R", bound=Rule)

RULES: dict[str, tuple[Rule, tuple[int, ...]]] = {}


def rule(*ops: str | Trait, sizes: tuple[int, ...] = ()) -> Callable[[R], R]:
    """Register how these ops treat a changed axis. `sizes` are the inputs that they read as sizes, and not as data."""

    def register(function: R) -> R:
        for op in ops:
            RULES.update(dict.fromkeys([op] if isinstance(op, str) else ops_with(op), (function, sizes)))
        return function

    return register


class Step:
    def __init__(self, change: Change, node: Node, traces: Mapping[Value, Trace]) -> None:
        self.node, self.inputs, self.attrs, self.is_batch = node, node.inputs, node.attrs, change.is_batch
        self._change, self._traces, self.opens = change, traces, change.opens
        self.counts: frozenset[Count] = frozenset()
        """What a rule adds to its outputs' `Trace.counts`."""
        self.growth = 0.0
        """What it adds to their `Trace.growth`."""

    def trace(self, value: Value) -> Trace:
        return self._traces.get(value, UNTOUCHED)

    def doubt_unless_width(self, size: int, doubt: Doubt) -> None:
        """The doubt holds unless an axis that stays has this size too, which a later node may yet show."""
        self._change.doubts.setdefault(size, doubt)

    def axes(self, value: Value) -> Axes:
        return self.trace(value).axes or ((),) * len(self.new(value))

    def old(self, value: Value) -> tuple[int, ...]:
        return self._known(self.old_if_known(value))

    def old_if_known(self, value: Value) -> tuple[int, ...] | None:
        return self._change.old_sizes[value] if value in self._change.old_sizes else sizes_of(value)

    def new_sizes_for(self, axis: int, old: int) -> set[int]:
        """What has become of this old size in the earlier tensors: at this axis, or at the only one that changes."""
        rank, found = len(self.old(self.node.outputs[0])), set[tuple[int, int]]()
        for image in self._change.images:
            changed = [pair for pair in image[1:] if any(pair)]  # a 1-D op puts its axis in several places
            found.update(changed if len(changed) == 1 else image[axis : axis + 1] if len(image) == rank else ())
        return {after for before, after in found if before == old}

    def is_root_of_a_size(self, number: float) -> bool:
        """Whether the model has a size that explains the number, as heads of 64 explain the 8 of attention."""
        return math.isclose(number**2, square := round(number**2)) and square in self._change.widths

    def new(self, value: Value) -> tuple[int, ...]:
        return self._known(sizes_of(value))

    def _known(self, sizes: tuple[int, ...] | None) -> tuple[int, ...]:
        if sizes is None:
            raise Doubt(self.node, "may have the old size in it, and works on a tensor whose shape is not known")
        return sizes

    def numbers(self, value: Value) -> list[int]:
        """What a small integer input held before the change."""
        elements = self._change.old_elements.get(value, elements_of(value))
        if elements is None or None in elements:
            raise Doubt(self.node, "has axes or bounds that are not known")
        return [each for each in elements if each is not None]

    def followed(self, value: Value) -> set[int]:
        """The positions at which a small integer input has followed the change."""
        old, new = self._change.old_elements.get(value), elements_of(value)
        if not self.trace(value).is_measured or new is None:
            return set()
        return {index for index, each in enumerate(new) if old is None or old[index] != each}

    def listed_axes(self, axes: Value | Iterable[int], rank: int) -> list[int]:
        given = self.numbers(axes) if isinstance(axes, Value) else list(axes)
        if not all(-rank <= axis < rank for axis in given):
            raise Doubt(self.node, "names an axis that its input does not have")
        return [axis % rank for axis in given]

    def acts_along(self, *layouts: Layout) -> None:
        """The node combines, moves or chooses among the places along these axes, however many there are."""
        if self.is_batch and any(layouts):
            raise Doubt(self.node, "would mix the examples of the new batch")

    def needs_fixed(self, *layouts: Layout) -> None:
        if any(layouts):
            raise Misfit(self.node, "is made for the old size")

    def resized(self, axis: int, *sources: Layout, port: int = 0) -> Layout:
        """An axis of an output whose size is some function of changed ones, such as a convolution's height."""
        output = self.node.outputs[port]
        old, new = self.old(output)[axis], self._fitting(output)[axis]
        if old == new and not any(sources):
            return ()
        if self.is_batch:
            raise Doubt(self.node, "would mix the examples of the new batch")
        if is_open(old) or is_open(new):
            raise Doubt(self.node, "gives a size that is not known")
        if old <= 1:
            raise Misfit(self.node, f"used to reduce the old size to {old}, and no longer would")
        return (Part(old, new),)

    def filled(self, axis: int) -> Layout:
        """An axis of the output that has a computed size, and the same values all along it."""
        old, new = self.old(self.node.outputs[0])[axis], self._fitting(self.node.outputs[0])[axis]
        if self.is_batch and old != new and old and new % old == 0:
            return layout([Part(1, new // old), old])
        if not self.is_batch and old != new and is_open(old) and is_open(new):
            return (STAND_IN, Part(old // STAND_IN, new // STAND_IN))
        return self.resized(axis)

    def _fitting(self, output: Value) -> tuple[int, ...]:
        if (sizes := sizes_of(output)) is None:
            raise Misfit(self.node, "does not fit the new size")
        return sizes

    def meet(self, operands: Iterable[tuple[Value, Sequence[Hashable]]], *, broadcasts: bool) -> dict[Any, Layout]:
        """The layout for each label, where axes with one label go together. Labels are given for the last axes."""
        met: dict[Any, Layout] = {}
        unchanged = []
        for value, labels in operands:
            trace, sizes = self.trace(value), sizes_of(value) or ()
            for back, label in enumerate(reversed(labels), 1):
                given = trace.axes[-back] if back <= len(trace.axes) else ()
                if not given and back <= len(sizes):
                    unchanged.append((label, sizes[-back]))
                met[label] = self._joined(met.get(label, ()), given)
        for label, size in unchanged:
            if met[label] and not is_open(size) and not (broadcasts and size == 1):
                raise Misfit(self.node, "has another operand of the old size")
        return met

    def _joined(self, one: Layout, other: Layout) -> Layout:
        if one and other and outline(one) != outline(other):
            self.acts_along(one)
            if old_size(one) == old_size(other):
                return max(one, other, key=len)
        return one or other

    def broadcast(self, values: Sequence[Value]) -> Axes:
        """The axes of an elementwise result."""
        ranks = [len(self.trace(value).axes or value.shape or ()) for value in values]
        met = self.meet(((value, range(-rank, 0)) for value, rank in zip(values, ranks, strict=True)), broadcasts=True)
        return tuple(met[axis] for axis in range(-max(ranks), 0))

    def set_input(self, index: int, value: Value) -> None:
        inputs = self.node.inputs
        self.node.graph.update(self.node, inputs=[*inputs[:index], value, *inputs[index + 1 :]])

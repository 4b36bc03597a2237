"""Reads a Tile or a BroadcastTo as a small tensor, its core, that is repeated along some axes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optihost import Builder, DType, Size, Trait, Value, shapes

REPEATING_OPS = ("Tile", "BroadcastTo")
TILED_TYPES = frozenset(
    DType[name]
    for name in (
        *("bool", "string", "int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
)
"""Tile's CPU kernel is registered for every type, and refuses the others as it runs."""


class Repeat(NamedTuple):
    value: Value
    axes: tuple[int, ...]
    sizes: tuple[int | Size | None, ...]
    """The core's own sizes along those axes. Only a Tile has others than one."""

    @property
    def is_broadcast(self) -> bool:
        return set(self.sizes) == {1}

    @property
    def source(self) -> Value:
        """The core, but perhaps with fewer leading axes."""
        return self.value.node.inputs[0]

    def core(self, build: Builder) -> Value:
        core = self.source
        for _ in range(len(self.value.shape or ()) - len(core.shape or ())):
            core = build.ExpandDims(core, 0)
        return core

    def copies(self, build: Builder, axis: int) -> int | Value:
        """How often the core is repeated along one of the axes."""
        counts = self.value.node.inputs[1]
        if counts.fact.elements and isinstance(known := counts.fact.elements[axis], int):
            return known
        return (
            counts.node.inputs[axis]
            if counts.node.op == "Pack" and counts.node.is_pure
            else build.GatherV2(counts, axis, 0)
        )

    def around(self, build: Builder, core: Value, places: Sequence[int]) -> Value:
        """Another core, repeated as often as this one. `places` has its axis for each of `axes`."""
        counts = dict(zip(places, (self.copies(build, axis) for axis in self.axes), strict=True))
        multiples = [counts.get(axis, 1) for axis in range(len(core.shape or ()))]
        dtype = self.value.node.inputs[1].dtype
        if not any(isinstance(each, Value) for each in multiples):
            return build.Tile(core, np.array(multiples, dtype.numpy))
        scalars = [each if isinstance(each, Value) else build.constant(each, dtype) for each in multiples]
        return build.Tile(core, build.Pack(scalars))


def read_repeat(value: Value) -> Repeat | None:
    node, outer = value.node, value.shape
    if node.op not in REPEATING_OPS or not node.is_pure or not outer or value.dtype is DType.variant:
        return None
    (x, counts), rank = node.inputs, len(outer)
    if x.shape is None or len(x.shape) > rank or counts.shape != (rank,):
        return None
    inner = (1,) * (rank - len(x.shape)) + x.shape
    axes = tuple(axis for axis in range(rank) if not shapes.same(inner[axis : axis + 1], outer[axis : axis + 1]))
    repeat = Repeat(value, axes, tuple(inner[axis] for axis in axes))
    return repeat if axes and None not in repeat.sizes and (node.op == "Tile" or repeat.is_broadcast) else None


def only_reshapes(value: Value) -> bool:
    """Whether a value has the elements of its node's first input in their order, as `x[:, None]` has too."""
    node = value.node
    if not node.is_pure or node.op != "StridedSlice":
        return node.is_pure and node.has(Trait.RESHAPE)
    before, after, strides = node.inputs[0].shape, value.shape, node.inputs[3].fact.ints
    if before is None or after is None or not strides or set(strides) != {1}:
        return False
    return shapes.same(*(tuple(size for size in shape if size != 1) for shape in (before, after)))


def same_count(one: Sequence[int | Size | None], other: Sequence[int | Size | None]) -> bool:
    """Whether two runs of axes hold equally many elements in every run."""
    return (count := Size.product(one)) is not None and count == Size.product(other)

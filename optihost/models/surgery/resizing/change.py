"""What is known while some axes of the inputs change: the old shapes, and where in each tensor those axes are."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from optihost.ir.graph.functions import Function
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ops.facts import Dim, Size

Dims: TypeAlias = tuple[int | None, ...]
Changes: TypeAlias = Mapping[Value, tuple[Dims, Dims]]
"""The old shape and the new one of each input."""

STAND_IN = 1_000_003
"""A prime that takes the place of a size which was open all along."""


class Misfit(Exception):
    """A node that does not work with the new sizes."""

    def __init__(self, node: Node, problem: str) -> None:
        place = f" in the function {node.function.name!r}" if node.function else ""
        super().__init__(f"the {node.op} {node.name!r}{place} {problem}")


class Doubt(Misfit):
    """A node that may give a wrong value with the new sizes. That does no harm if no result depends on its value."""


@dataclass(eq=False)
class Part:
    """One changed axis, wherever it goes. It equals only itself."""

    old: int
    new: int
    homes: dict[Function | None, tuple[Value, int]] = field(default_factory=dict)
    """For a function or the top level, a tensor and an axis that is this part and nothing else."""
    is_first: bool = True
    """False for an input's axis that is not its first."""
    padding: tuple[Node, int] | None = None
    """The node that has just added a stored number of places to it, and that number. Its next use must explain them."""


Layout: TypeAlias = tuple[Part | int, ...]
"""The parts and the fixed sizes that are merged in an axis, from the outermost on. It is empty if there is no part."""
Axes: TypeAlias = tuple[Layout, ...]


def layout(factors: Iterable[Part | int]) -> Layout:
    """These factors with the fixed sizes between parts multiplied, so that one layout has one spelling."""
    merged: list[Part | int] = []
    for factor in factors:
        if isinstance(factor, int) and merged and isinstance(merged[-1], int):
            merged[-1] *= factor
        elif factor != 1:
            merged.append(factor)
    return tuple(merged) if parts_of(merged) else ()


def parts_of(factors: Iterable[Part | int]) -> list[Part]:
    return [factor for factor in factors if isinstance(factor, Part)]


def old_size(factors: Iterable[Part | int]) -> int:
    return math.prod(factor if isinstance(factor, int) else factor.old for factor in factors)


def new_size(factors: Iterable[Part | int]) -> int:
    return math.prod(factor if isinstance(factor, int) else factor.new for factor in factors)


def outline(factors: Layout) -> tuple[int | tuple[int], ...]:
    """What two layouts have in common if their elements correspond."""
    return tuple(factor if isinstance(factor, int) else (factor.old,) for factor in factors)


def is_open(size: int) -> bool:
    return size != 0 and size % STAND_IN == 0


class Count(NamedTuple):
    """A number that would stand for how many places were combined along a changed axis."""

    number: float
    with_multiples: bool = False
    """So would any multiple of it, or the root of one, as the factor of a sum: a Gram matrix is divided by 4 * N * N."""


ANY_NUMBER = Count(math.inf)
"""What is computed from a position along a changed axis may use any share of the old size, such as its middle."""


class Trace(NamedTuple):
    """How one tensor depends on the change."""

    axes: Axes = ()
    """A layout for each axis, or nothing if no axis has a part."""
    is_measured: bool = False
    """Its elements are computed from a changed size."""
    is_drawn: bool = False
    """It is random, and has no axis for the batch."""
    is_lost: bool = False
    """No result depends on it, and it is not known where its changed axes are."""
    counts: frozenset[Count] = frozenset()
    """It comes from a sum over a changed axis. These numbers would stand for the old count of that sum's terms."""
    growth: float = 0
    """Its values go with this power of a changed size: 1 for a sum along it, and -1 for a softmax."""


UNTOUCHED = Trace()


def _number(dim: Dim) -> int | None:
    return dim.factor * STAND_IN**dim._degree if isinstance(dim, Size) else dim


def sizes_of(value: Value) -> tuple[int, ...] | None:
    """Its shape as it is inferred now, with the stand-in for each symbol."""
    shape = value.shape
    return None if shape is None else tuple(STAND_IN if (size := _number(dim)) is None else size for dim in shape)


def elements_of(value: Value) -> tuple[int | None, ...] | None:
    """The same for what a small integer tensor holds."""
    elements = value.fact.elements
    return None if elements is None else tuple(map(_number, elements))


class Change:
    def __init__(self, graph: Graph, is_batch: bool, opens: bool) -> None:
        """Takes the graph as it is before the change."""
        self.is_batch = is_batch
        """The axis had the size 1, so the graph does not show what is meant along it. Each place must stay by itself."""
        self.opens = opens
        """An axis is being opened, so its new size is only one example."""
        self.images: set[tuple[tuple[int, int], ...]] = set()
        """The old and the new size at each axis of the tensors so far, in any function. Both are 0 but for a part."""
        values = [value for row in graph.order.tolist() for value in graph.node(row).outputs]
        self.old_sizes = {value: sizes_of(value) for value in values}
        self.old_elements = {value: elements_of(value) for value in values}
        self.widths = {size for sizes in self.old_sizes.values() for size in sizes or ()}
        self.changed_axes: dict[tuple[int, ...], set[int]] = {}
        """For the old shape of each tensor that has changed so far, the axes at which it has."""
        self.fixed_widths: set[int] = set()
        """The sizes of their other axes."""
        self.doubts: dict[int, Doubt] = {}
        """Each holds unless its size turns out to be one of those."""

    def note(self, value: Value, axes: Axes) -> None:
        if axes and (old := self.old_sizes.get(value)):
            self.changed_axes.setdefault(old, set()).update(axis for axis, each in enumerate(axes) if each)
            self.fixed_widths.update(size for size, each in zip(old, axes, strict=False) if not each)
        self.images.add(tuple((old_size(each), new_size(each)) if len(each) == 1 else (0, 0) for each in axes))

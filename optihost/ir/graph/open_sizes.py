"""Makes an operand of a shape with open sizes, or of a list that has values in it: `build.Reshape(x, [batch, -1])`."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from optihost.errors import EditError
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.facts import Dim, Size, quotient

if TYPE_CHECKING:
    from optihost.ir.graph.builder import Builder

_MOST_VALUES = 256
"""How many values are searched for one that has a size."""


def is_open(given: Any) -> bool:
    """Whether it is only known when the graph runs, so that it cannot be a constant."""
    if type(given) is list or type(given) is tuple:
        return any(type(each) is not int and type(each) is not float and is_open(each) for each in given)
    return isinstance(given, Size | Value)


def operand(build: "Builder", given: Any, dtype: DType | None, beside: Sequence[Any]) -> Value:
    """`beside` are the other operands of the same node."""
    dtype = dtype or next((value.dtype for value in _values_in(given)), DType.int32)
    if isinstance(given, Size):
        given = _read(build, given, beside, DType.int64 if dtype is DType.int64 else DType.int32)
    if isinstance(given, Value):
        return given if given.dtype in (dtype, DType.unknown) else build.Cast(given, DstT=dtype)
    if not is_open(given):
        return build.constant(given, dtype)
    return build.Pack([operand(build, each, dtype, beside) for each in given])


def _values_in(given: Any) -> Iterator[Value]:
    if isinstance(given, Value):
        yield given
    elif isinstance(given, list | tuple):
        for each in given:
            yield from _values_in(each)


def _read(build: "Builder", size: Size, beside: Sequence[Any], dtype: DType) -> Value:
    """From the shape of a value that is at hand, or else as a product of such sizes."""
    places: dict[Size, tuple[Value, int, bool]] = {}
    for value in itertools.islice(_at_hand(build, beside), _MOST_VALUES):
        fact = value.fact
        for is_element, dims in ((True, fact.elements if fact.rank in (0, 1) else None), (False, fact.shape)):
            for index, dim in enumerate(dims or ()):
                if isinstance(dim, Size):
                    places.setdefault(dim, (value, index, is_element))
        if size in places:
            break
    factors: list[Value] = []
    left: Dim = size
    for part in [size] if size in places else places:
        while isinstance(left, Size) and (rest := quotient(left, part)) is not None:
            value, index, is_element = places[part]
            sizes = operand(build, value, dtype, ()) if is_element else build.Shape(value, out_type=dtype)
            is_whole = is_element and value.fact.rank == 0
            factors.append(
                sizes if is_whole else build.StridedSlice(sizes, [index], [index + 1], [1], shrink_axis_mask=1)
            )
            left = rest
    if isinstance(left, Size):
        raise EditError(
            f"the size {size} is open, and nothing that the new node may read has it. "
            "Compute it from an input, as in build.Shape(x)[1] // 2, or write -1 in a Reshape."
        )
    return functools.reduce(build.Mul, factors if left == 1 else [*factors, build.constant(left, dtype)])


def _at_hand(build: "Builder", beside: Sequence[Any]) -> Iterator[Value]:
    """Values that are there whenever the builder's node runs, and in its loop, nearest first."""
    graph = build.graph
    found = [*_values_in(beside), *(Node(graph, build._like).inputs if _needs_inputs(build, build._like) else ())]
    seen = set(found)
    for value in found:
        yield value
        if _needs_inputs(build, value.node.row) and not value.is_fed and not value.node.is_opaque:
            further = [each for each in value.node.inputs if each not in seen]
            seen.update(further)
            found += further


def _needs_inputs(build: "Builder", row: int) -> bool:
    return row != NONE and not build.graph._store.form_of(row).traits & c.ROUTES

"""The arithmetic that an op does and the bytes that it moves. Most ops need no rule, because their traits tell."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from optihost.io.formats.dtypes import HANDLES
from optihost.ops import registry
from optihost.ops.facts import Fact
from optihost.ops.registry import Attrs
from optihost.ops.traits import Trait


@functools.lru_cache(maxsize=1024)
def dims_of(fact: Fact) -> tuple[int, ...]:
    """A shape with 1 for each unknown size."""
    return tuple([dim if isinstance(dim, int) else 1 for dim in fact.shape or ()])


@functools.lru_cache(maxsize=1024)
def bytes_of(fact: Fact) -> float:
    return 0.0 if fact.dtype in HANDLES else math.prod(dims_of(fact), start=1.0) * fact.dtype.numpy.itemsize


def of(
    op: str,
    traits: Trait,
    attrs: Attrs,
    inputs: Sequence[Fact],
    outputs: Sequence[Fact],
    declared: Callable[..., Any] | None,
) -> tuple[float, float, bool]:
    """The flops and bytes of one run of a node, and whether all that they depend on was known."""
    written, read = sum(map(bytes_of, outputs)), sum(map(bytes_of, inputs))
    if Trait.MEASURES in traits:
        return 0, written, True
    is_known = all(fact.static_shape is not None or fact.dtype in HANDLES for fact in (*inputs, *outputs))
    if Trait.MOVES_DATA in traits:
        # A slice or a lookup reads only what it takes.
        read = min(read, written + read - max(map(bytes_of, inputs), default=0))
    result = dims_of(outputs[0]) if outputs else ()
    rule = registry.find_flops_rule(op)
    try:
        if declared:
            given = declared(attrs, *(Fact(fact.dtype, dims_of(fact), fact.elements) for fact in inputs))
            flops, moved = given if isinstance(given, tuple) else (given, read + written)
            return float(flops), float(moved), is_known
        flops = (
            rule(attrs, result, *map(dims_of, inputs)) if rule else math.prod(result) * (Trait.ELEMENTWISE in traits)
        )
        return max(float(flops), 0), read + written, is_known
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return 0, read + written, False  # a rank is unknown, or TensorFlow would refuse the node

"""Matches a formula as exporters write it: with Identities anywhere, constants unfolded, and factors in any order."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from optihost import shapes
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin, readers
from optihost.ops.traits import Trait
from optihost.patterns import Match, Pattern
from optihost.patterns.matching import Captures, Search

_MAX_DEPTH = 8
_MAX_ELEMENTS = 64
_KEEPS_RANK = Trait.ELEMENTWISE | Trait.IDENTITY | Trait.PRODUCT
_TOLERANCES = {DType.float16: 2.0**-9, DType.bfloat16: 2.0**-6}
_TOLERANCE = 1e-4
"""People write 0.7071 and 0.79788."""


def reader(value: Value) -> Node | None:
    """The one node that reads a value's elements, behind any Identities, provided that nobody else can see them."""
    few = readers(value) if value.node.use_count <= _MAX_DEPTH and not value.node.is_preserved else []
    users = [user for user in few if not user.has(Trait.MEASURES)]
    return users[0] if len(users) == 1 and users[0].is_pure and not users[0].has(Trait.IDENTITY) else None


def small_constant(value: Value, depth: int = _MAX_DEPTH) -> Array | None:
    """The elements of a constant, or of a small tensor that folding would make one."""
    node = value.node
    if value.tensor is not None:
        return value.constant
    if node.tensor is not None and not node.is_preserved:
        return node.tensor.numpy()  # a custom gradient makes its inputs opaque, but does not change them
    if value.dtype.is_integer:
        return value.fact.numpy()
    if not depth or value.port or not (node.is_pure and node.has(Trait.ELEMENTWISE | Trait.IDENTITY)):
        return None
    arrays = []
    for each in node.inputs:
        array = small_constant(each, depth - 1)
        if array is None or array.size > _MAX_ELEMENTS:
            return None
        arrays.append(array)
    results = node.graph.evaluate(node, arrays)
    return None if results is None else results[0]


def number(value: Value) -> float | None:
    """The number that every element of a constant is, folded or not."""
    if value.tensor is not None:
        return None if value.number is None else float(value.number)
    array = small_constant(value) if value.dtype.is_float else None
    return None if array is None or array.size != 1 else float(array.reshape(()))


def factor(value: Value, other: Value) -> float | None:
    """The number that a value is as an operand beside another, which it must not broadcast."""
    found, stored = number(value), value.node.tensor
    return found if found is not None and shapes.fits(value if stored is None else stored.shape, other) else None


def is_stored(value: Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether a value follows from constants and variables alone, as weights do."""
    node = value.node
    if value.tensor is not None or node.op == "ReadVariableOp" or node.has(Trait.VARIABLE):
        return not value.is_fed
    is_derived = node.is_pure or node.has(Trait.IDENTITY) or node.op == "Enter"
    if not (depth and is_derived and node.inputs) or value.is_fed:
        return False
    return all(is_stored(each, depth - 1) for each in node.inputs)


def rank_of(value: Value) -> int | None:
    """A value's rank. Inference loses it at a variable, so here variables are taken to add no axes to what they meet."""
    values, ranks = [value], []
    for each in values:
        node = each.node
        if each.fact.rank is not None:
            ranks.append(each.fact.rank)
        elif node.op == "Reshape" and (sizes := origin(node.inputs[1]).node).op == "Shape":
            values += [other for other in sizes.inputs if other not in values]
        elif node.op == "ResourceGather" and (indices := node.inputs[1].fact.rank) is not None:
            ranks.append(indices + 1)  # an embedding
        elif len(values) < _MAX_ELEMENTS and (node.has(_KEEPS_RANK) or node.op in ("Softmax", "BiasAdd")):
            values += [other for other in node.inputs if other not in values and not is_stored(other)]
    return max(ranks, default=None)


class _AsExported(Search):
    def inputs(self, node: Node) -> list[Value]:
        return [origin(value) for value in node.inputs]

    def number(self, value: Value) -> Any:
        return number(value)


def matches(pattern: Pattern, value: Value) -> Iterator[Match]:
    """Each way that a formula matches at a value. Others may use the nodes inside it."""
    for found in pattern._match(value, None, {}, _AsExported(shared=True), 0):
        yield Match(value.node, found, pattern._names)


def matches_after(anchor: Node, pattern: Pattern, steps: int) -> Iterator[Match]:
    """The matches that hold the anchor and end at most so many steps after it, the nearest first.

    The pattern captures its anchor as `anchor`.
    """
    layer, seen = [anchor], {anchor}
    for _ in range(steps):
        users = [user for node in layer if node.use_count <= _MAX_DEPTH for user in node.users]
        layer = [user for user in dict.fromkeys(users) if user not in seen and _is_arithmetic(user)]
        seen.update(layer)
        for node in layer:
            found = () if node.has(Trait.IDENTITY) else matches(pattern, node.output)
            yield from (match for match in found if match["anchor"] == anchor)


def _is_arithmetic(node: Node) -> bool:
    return node.is_pure and node.has(Trait.ELEMENTWISE | Trait.IDENTITY)


_Factors: TypeAlias = tuple[tuple[Value, int], ...]
"""Values, each with the exponent 1 or -1."""


@dataclass(frozen=True, eq=False)
class _Product(Pattern):
    coefficient: float | str
    factors: tuple[tuple[Pattern, int], ...]

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        tolerance = _TOLERANCES.get(value.dtype, _TOLERANCE)
        for coefficient, values in _factorings(value, len(self.factors), _MAX_DEPTH):
            if len(values) != len(self.factors):
                continue
            if isinstance(self.coefficient, str):
                yield from _pair_up(self.factors, values, value.node, {**found, self.coefficient: coefficient}, search)
            # A factor of one or a half is written exactly, and a formula that is only near it is another formula.
            elif math.isclose(coefficient, self.coefficient, rel_tol=tolerance * (self.coefficient % 0.5 != 0)):
                yield from _pair_up(self.factors, values, value.node, found, search)

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        own = [self.coefficient] if isinstance(self.coefficient, str) else []
        return frozenset(own).union(*(pattern._names for pattern, _ in self.factors))


def times(coefficient: float | str, *factors: Pattern, over: Pattern | None = None) -> Pattern:
    """Matches `coefficient * factors / over` in any order and grouping, however the number is split up.

    A name in place of the number captures it.
    """
    return _Product(coefficient, (*((each, 1) for each in factors), *([] if over is None else [(over, -1)])))


def _factorings(value: Value, most: int, depth: int) -> Iterator[tuple[float, _Factors]]:
    """Each way to read a value as a number times at most so many others. The value itself comes first."""
    node = value.node
    yield 1.0, ((value, 1),)
    if not depth or node.op not in _FACTORED or not node.is_pure:
        return
    left, right = origin(node.inputs[0]), origin(node.inputs[-1])
    power = -1 if node.op in ("RealDiv", "Div", "Reciprocal") else 1

    def scaled(scale: float, other: Value) -> Iterator[tuple[float, _Factors]]:
        return ((scale * coefficient, values) for coefficient, values in _factorings(other, most, depth - 1))

    if node.op == "Neg":
        yield from scaled(-1, left)
    elif node.op == "Reciprocal":
        yield 1.0, ((left, -1),)
    elif node.op in ("Square", "Pow"):
        if (exponent := 2 if node.op == "Square" else factor(right, left)) in (2, 3):
            yield 1.0, ((left, 1),) * int(exponent)
    elif constant := factor(right, left):
        yield from scaled(constant**power, left)
    elif constant := factor(left, right):
        yield from scaled(constant, right) if power == 1 else [(constant, ((right, -1),))]
    if node.op in ("Mul", "RealDiv", "Div") and most > 1:
        for first, some in _factorings(left, most - 1, depth - 1):
            others = _factorings(right, most - len(some), depth - 1) if power == 1 else [(1.0, ((right, -1),))]
            yield from ((first * second, some + more) for second, more in others if len(some + more) <= most)


_FACTORED = frozenset(("Mul", "RealDiv", "Div", "Neg", "Reciprocal", "Square", "Pow"))


def _pair_up(
    patterns: Sequence[tuple[Pattern, int]], values: _Factors, user: Node, found: Captures, search: Search
) -> Iterator[Captures]:
    if not patterns:
        yield found
        return
    pattern, exponent = patterns[0]
    for index, (value, own) in enumerate(values):
        if own == exponent and (value, own) not in values[:index]:
            for matched in pattern._match(value, user, found, search, 0):
                yield from _pair_up(patterns[1:], values[:index] + values[index + 1 :], user, matched, search)

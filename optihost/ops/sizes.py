"""Arithmetic on sizes and shapes that may be symbolic, for shape rules."""

from collections.abc import Iterable, Sequence
from typing import Any

from optihost.ops.facts import Dim, Fact, Shape, Size, derived, product, quotient, recipe_of

MAX_RANK = 254
_MAX_TERMS = 16
"""Longer sums and broadcasts are not taken apart, so that a long chain of them takes linear time."""


def add(dims: Iterable[Dim], minus: Iterable[Dim] = ()) -> Dim:
    """A sum less another, for a caller who knows that the result is not negative."""
    terms: dict[Any, int] = {}
    constant = 0
    for sign, group in ((1, dims), (-1, minus)):
        for dim in group:
            if dim is None:
                return None
            if isinstance(dim, int):
                constant += sign * dim
                continue
            recipe = recipe_of(dim)
            is_sum = recipe and recipe[0] == "sum" and len(recipe[1]) < _MAX_TERMS
            parts, offset = recipe[1:] if is_sum else (((dim._powers, dim.factor),), 0)
            constant += sign * offset
            for powers, factor in parts:
                terms[powers] = terms.get(powers, 0) + sign * factor
    left = [term for term in terms.items() if term[1]]
    if not left:
        return constant
    if len(left) == 1 and not constant and left[0][1] > 0:
        return Size(left[0][1], left[0][0])
    return derived("sum", frozenset(left), constant)


def difference(one: Dim, other: Dim) -> Dim:
    """`one - other` if that is a number or cannot be negative."""
    result = add([one], [other])
    recipe = recipe_of(result)
    if other != 0 and recipe and recipe[0] == "sum" and (recipe[2] < 0 or any(factor < 0 for _, factor in recipe[1])):
        return None
    return result


def divide(total: Dim, part: Dim) -> Dim:
    """Division that rounds toward zero, for an op that raises when `part` is 0."""
    if isinstance(part, int):
        if part <= 0:
            raise ValueError
        if isinstance(total, int):
            return total // part if total >= 0 else -(-total // part)
    exact = quotient(total, part)
    return derived("divide", total, part) if exact is None else exact


def minimum(one: Dim, other: Dim) -> Dim:
    if isinstance(one, int) and isinstance(other, int):
        return min(one, other)
    if one is None or other is None:
        return None
    if isinstance(one, int):
        one, other = other, one
    if isinstance(other, int):
        return other if other <= 0 else derived("at most", one, other)
    return one if one == other else derived("minimum", frozenset({one, other}))


def maximum(one: Dim, other: Dim) -> Dim:
    if isinstance(one, int) and isinstance(other, int):
        return max(one, other)
    if one is None or other is None:
        return None
    if isinstance(one, int):
        one, other = other, one
    if one == other or (isinstance(other, int) and other <= 0):
        return one
    return derived("maximum", frozenset({one, other}))


def one_if_empty(dim: Dim, others: frozenset[Dim]) -> Dim:
    """`dim`, except that it is 1 when both it and one of `others` are 0. Reshape solves for -1 with these."""
    recipe = recipe_of(dim)
    if recipe and recipe[0] == "one if empty" and recipe[2] == others:
        return dim
    return derived("one if empty", dim, others)


def broadcast(one: Dim, other: Dim) -> Dim:
    """The size that two sizes broadcast to. Neither order, grouping nor repetition changes the answer."""
    if one == other or other == 1:
        return one
    if isinstance(one, int):
        if isinstance(other, int) and one != 1:
            raise ValueError
        return other if one == 1 else one
    if isinstance(other, int):
        return other
    if one is None or other is None:
        return None
    members = _members(one) | _members(other)
    members = frozenset([member for member in members if not _gives_way(member, members)])
    return next(iter(members)) if len(members) == 1 else derived("broadcast", members)


def _members(dim: Dim) -> frozenset[Dim]:
    recipe = recipe_of(dim)
    return recipe[1] if recipe and recipe[0] == "broadcast" and len(recipe[1]) < _MAX_TERMS else frozenset({dim})


def _gives_way(dim: Dim, members: frozenset[Dim]) -> bool:
    """Whether a size is a variant of other members that equals them, is 1, or makes the broadcast fail."""
    recipe = recipe_of(dim)
    return bool(recipe) and recipe[0] in ("one if empty", "at most") and _members(recipe[1]) <= members


def broadcast_shapes(one: Shape, other: Shape) -> Shape:
    if one is None or other is None:
        return None
    if one == other or not other:
        return one
    extra = len(one) - len(other)
    if extra < 0:
        one, other, extra = other, one, -extra
    return (*one[:extra], *map(broadcast, one[extra:], other))


def agree(one: Dim, other: Dim) -> Dim:
    """The better known of two sizes that an op requires to be equal."""
    if isinstance(other, int):
        if isinstance(one, int) and one != other:
            raise ValueError
        return other
    return other if one is None else one


def agree_shapes(shapes: Iterable[Shape]) -> Shape:
    agreed: Shape = None
    for shape in shapes:
        if agreed is None:
            agreed = shape
        elif shape is not None and shape != agreed:
            agreed = tuple([agree(one, other) for one, other in zip(agreed, shape, strict=True)])
    return agreed


def ranked(fact: Fact, rank: int) -> tuple[Dim, ...]:
    """The shape of an input that must have this rank."""
    if fact.shape is None:
        return unknown(rank)
    if len(fact.shape) != rank:
        raise ValueError
    return fact.shape


def unknown(rank: int) -> tuple[Dim, ...]:
    if not 0 <= rank <= MAX_RANK:
        raise ValueError
    return (None,) * rank


def listed(fact: Fact) -> tuple[Dim, ...] | None:
    """The elements of a small tensor, such as a shape vector. None if not even their number is known."""
    if fact.elements is not None or fact.shape is None:
        return fact.elements
    count = product(fact.shape)
    return (None,) * count if isinstance(count, int) and count <= MAX_RANK else None


def listed_exactly(fact: Fact, count: int) -> tuple[Dim, ...]:
    """The elements of a tensor that must have this many."""
    elements = fact.elements or unknown(count)
    if len(elements) != count:
        raise ValueError
    return elements


def single(fact: Fact) -> Dim:
    """The only element of a tensor."""
    return fact.elements[0] if fact.elements and len(fact.elements) == 1 else None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError
    return axis + rank if axis < 0 else axis


def replaced(shape: Sequence[Dim], axis: int, *dims: Dim) -> tuple[Dim, ...]:
    """A shape with these sizes, which may be none, in place of the one at a non-negative axis."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def surely_broadcast(one: Shape, other: Shape) -> bool:
    """Whether two shapes broadcast in every run."""
    if one is None or other is None:
        return False
    return all(a == 1 or b == 1 or (a == b and a is not None) for a, b in zip(one[::-1], other[::-1], strict=False))


def are_axes(given: Fact, rank: int | None) -> bool:
    """Whether a scalar or a vector is known to list distinct axes of a tensor of this rank."""
    axes = given.ints
    if axes is None or rank is None or given.rank not in (0, 1):
        return False
    return all(-rank <= axis < rank for axis in axes) and len({axis % rank for axis in axes}) == len(axes)


def surely_equal(shapes: Sequence[Shape]) -> bool:
    """Whether these are one shape in every run."""
    return shapes[0] is not None and None not in shapes[0] and all(shape == shapes[0] for shape in shapes)

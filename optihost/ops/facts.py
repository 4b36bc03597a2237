"""What is known about a tensor before the graph runs: its type, its shape, and for small integers its elements."""

import math
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array

MAX_ELEMENTS = 64
TRACKED = frozenset({DType.int32, DType.int64, DType.bool})
"""A fact lists the elements of tensors of these types, up to MAX_ELEMENTS of them."""


class Symbol:
    """One unknown, non-negative size. It equals only itself."""

    __slots__ = ("__weakref__", "label", "recipe")

    def __init__(self, label: str = "?", recipe: tuple[Any, ...] = ()) -> None:
        self.label, self.recipe = label, recipe


class Size:
    """A size that is unknown but has a name: a positive number times a product of symbols.

    Equal sizes are equal in every run. Unequal ones may or may not be. Any of them may turn out to be 0 or 1.
    """

    __slots__ = ("_hash", "_powers", "factor")

    def __init__(self, factor: int, powers: frozenset[tuple[Symbol, int]]) -> None:
        self.factor, self._powers = factor, powers
        """A number of which the size is certain to be a multiple."""
        self._hash = hash((factor, powers))

    @classmethod
    def _fresh(cls, label: str = "?") -> "Size":
        return cls(1, frozenset({(Symbol(label), 1)}))

    @staticmethod
    def product(dims: "Iterable[Dim]") -> "Dim":
        """The product of numbers and sizes. None if it cannot be expressed, as when one of them is None."""
        return product(dims)

    @property
    def _degree(self) -> int:
        """How many symbols it multiplies."""
        return sum(power for _, power in self._powers)

    def __mul__(self, other: "int | Size") -> "int | Size":
        is_size = isinstance(other, Size) or (isinstance(other, int) and other >= 0)
        result = product((self, other)) if is_size else None
        return NotImplemented if result is None else result

    __rmul__ = __mul__

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.factor == other.factor and self._powers == other._powers

    def __repr__(self) -> str:
        names = sorted(symbol.label for symbol, power in self._powers for _ in range(power))
        return "*".join([str(self.factor)] * (self.factor != 1) + names)


Dim: TypeAlias = int | Size | None
"""A size or an element. In a shape, None is what a rule says for "unknown": inference then gives it a fresh symbol."""

Shape: TypeAlias = tuple[Dim, ...] | None
"""None is an unknown rank."""

_derived: "weakref.WeakValueDictionary[Hashable, Symbol]" = weakref.WeakValueDictionary()


def derived(*recipe: Hashable) -> Size | None:
    """A size that is some fixed function of others, such as `derived("ceil", height, 2)`. One recipe, one symbol."""
    if None in recipe:
        return None
    symbol = _derived.get(recipe) or _derived.setdefault(recipe, Symbol("?", recipe))
    return Size(1, frozenset({(symbol, 1)}))


def recipe_of(dim: Dim) -> tuple[Any, ...]:
    """What `derived` made this size from. Empty for any other size."""
    if isinstance(dim, Size) and dim.factor == 1 and len(dim._powers) == 1:
        ((symbol, power),) = dim._powers
        if power == 1:
            return symbol.recipe
    return ()


def product(dims: Iterable[Dim]) -> Dim:
    factor, known = 1, True
    powers: dict[Symbol, int] = {}
    for dim in dims:
        if dim is None:
            known = False
        elif isinstance(dim, Size):
            factor *= dim.factor
            for symbol, power in dim._powers:
                powers[symbol] = powers.get(symbol, 0) + power
        else:
            factor *= dim
    if factor == 0 or (known and not powers):
        return factor
    fits = known and 0 < factor < 2**63 and sum(powers.values()) <= 64
    return Size(factor, frozenset(powers.items())) if fits else None


def quotient(total: Dim, part: Dim) -> Dim:
    """The size that gives `total` when multiplied by `part`, provided that `part` is not 0 when the graph runs."""
    if total is None or part is None or (isinstance(part, int) and part <= 0):
        return None
    factor, powers = (total.factor, dict(total._powers)) if isinstance(total, Size) else (total, {})
    divisor, taken = (part.factor, part._powers) if isinstance(part, Size) else (part, frozenset())
    for symbol, power in taken:
        powers[symbol] = powers.get(symbol, 0) - power
    if factor % divisor or min(powers.values(), default=0) < 0:
        return None
    left = frozenset([pair for pair in powers.items() if pair[1]])
    return Size(factor // divisor, left) if left else factor // divisor


class Fact(NamedTuple):
    """What holds for a tensor in every run that computes it without an error.

    Facts are inferred when they are asked for, and kept current as the graph is edited. They state only what is
    certain, so a rewrite may rely on them.
    """

    dtype: DType = DType.unknown
    shape: Shape = None
    elements: tuple[Dim, ...] | None = None
    """For an int32, int64 or bool tensor of up to 64 elements: those, in row-major order. Otherwise None.

    Each is a number, a `Size`, or None if it is unknown.
    """
    content: "Fact | None" = None
    """For a tensor list or a TensorArray: the `Fact` that holds for every tensor inside.

    A variable's handle has none, except while a model is cut, because an assignment can change the variable's shape.
    """

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size is a number."""
        return _numbers(self.shape)

    @property
    def ints(self) -> tuple[int, ...] | None:
        """The elements, if every one is a number."""
        return _numbers(self.elements)

    def numpy(self) -> Array | None:
        """The tensor itself, if it is fully known."""
        ints, shape = self.ints, self.static_shape
        return None if ints is None or shape is None else np.array(ints, self.dtype.numpy).reshape(shape)

    @classmethod
    def of(cls, array: Array) -> "Fact":
        """The fact for an array."""
        dtype = DType.of(array.dtype)
        return cls(dtype, array.shape, tuple(array.ravel().tolist()) if is_tracked(dtype, array.shape) else None)


def is_tracked(dtype: DType, shape: Shape) -> bool:
    return dtype in TRACKED and (sizes := _numbers(shape)) is not None and math.prod(sizes) <= MAX_ELEMENTS


def _numbers(dims: tuple[Dim, ...] | None) -> tuple[int, ...] | None:
    if dims is None:
        return None
    for dim in dims:
        if not isinstance(dim, int):
            return None
    return dims  # type: ignore[return-value]


def common(one: Fact, other: Fact) -> Fact:
    """What holds for a tensor that is one or the other."""
    if one == other:
        return one
    shape = _agreed(one.shape, other.shape)
    elements = _agreed(one.elements, other.elements) if one.shape == other.shape else None
    content = common(one.content, other.content) if one.content and other.content else None
    return Fact(one.dtype, shape, elements, content)


def _agreed(one: tuple[Dim, ...] | None, other: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return tuple([a if a == b else None for a, b in zip(one, other, strict=True)])


def known_sizes(shape: Shape) -> tuple[int | None, ...] | None:
    """A shape as it can be declared: with None for each size that is not a number."""
    return None if shape is None else tuple([size if isinstance(size, int) else None for size in shape])

"""Scaled weights that are computed as they are written, so that they take no memory beside the source and the output."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optihost.io.formats.wire import Piece

BLOCK = 1 << 16
"""So many elements are worked on at once. They stay in the processor's cache."""

_Floats: TypeAlias = NDArray[Any]


class Scaled:
    """An array times some factors, one after the other. Its length is that of its bytes."""

    def __init__(self, array: _Floats, factors: tuple[_Floats, ...]) -> None:
        """Each factor has the array's type, and broadcasts to its shape."""
        self.array, self.factors = array, factors

    def __len__(self) -> int:
        return self.array.nbytes

    def whole(self) -> _Floats:
        return _multiply(self.array, self.factors, np.empty(self.array.shape, self.array.dtype))

    def blocks(self) -> Iterator[_Floats]:
        """The elements in order, as vectors. Each is overwritten by the next."""
        for part, factors, out in self._operands():
            yield _multiply(part, factors, out).reshape(-1)

    def checked_ends(self, count: int) -> tuple[_Floats, Any] | None:
        """The first `count` elements and the last one. None if `checked` refuses the last factor."""
        first = None
        for part, (*earlier, factor), out in self._operands():
            if checked(Scaled(part, tuple(earlier)), factor, out) is None:
                return None
            first = out.flat[:count] if first is None else first
        return None if first is None else (first, out.item(-1))

    def _operands(self) -> Iterator[tuple[_Floats, list[_Floats], _Floats]]:
        """For each block, its part of the array and of the factors, and a place for the result."""
        shape, scratch = self.array.shape, np.empty(BLOCK, self.array.dtype)
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= BLOCK)
        step = BLOCK // math.prod(shape[axis + 1 :])
        factors = [np.broadcast_to(factor, shape) for factor in self.factors]
        cuts = [slice(start, start + step) for start in range(0, shape[axis], step)]
        for outer, cut in itertools.product(itertools.product(*map(range, shape[:axis])), cuts):
            part = self.array[key := (*outer, cut)]
            yield part, [factor[key] for factor in factors], scratch[: part.size].reshape(part.shape)


def checked(old: Scaled, factor: _Floats, out: _Floats) -> _Floats | None:
    """`old * factor` in `out`. None if an element is not finite, or has become too small to keep its digits."""
    _multiply(old.array, old.factors, out)
    try:
        with np.errstate(all="ignore", under="raise"):
            out *= factor
    except FloatingPointError:
        tiny = np.finfo(out.dtype).tiny
        if ((np.abs(out) < tiny) & (np.abs(old.whole()) >= tiny) & (factor != 0)).any():
            return None
    return out if math.isfinite(np.einsum("i->", out.reshape(-1))) else None


def _multiply(array: _Floats, factors: Iterable[_Floats], out: _Floats) -> _Floats:
    out[...] = array  # weights in a file are rarely aligned, and are multiplied slowly where they lie
    for factor in factors:
        with np.errstate(all="ignore"):
            out *= factor
    return out


Chunk: TypeAlias = Piece | Scaled
"""A stretch of a file that is to be written."""


def in_pieces(chunks: Iterable[Chunk]) -> Iterator[Piece]:
    """The bytes of the chunks. Use each piece before asking for the next, which may take its memory."""
    for chunk in chunks:
        if isinstance(chunk, Scaled):
            yield from (block.data.cast("B") for block in chunk.blocks())
        else:
            yield chunk

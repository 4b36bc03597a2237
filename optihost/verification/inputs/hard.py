"""Hard inputs: the values that a rewrite's author forgets, put in place of those of an ordinary request."""

import enum
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optihost.io.formats.dtypes import FLOATS, DType
from optihost.io.formats.tensors import Array
from optihost.verification.inputs.drawing import Spec

_LARGE, _HUGE = 100.0, 1e6
_HUGE_INTEGER = 2**24 + 1  # the first that float32 rounds


class Rigor(enum.IntEnum):
    """Which hard inputs a model is held to. Each level includes those before it."""

    ORDINARY = enum.auto()
    LOSSY = enum.auto()
    """Negative integers and a large batch, which rounding has no part in."""
    FINITE = enum.auto()
    """Large floats."""
    EXACT = enum.auto()
    """Huge numbers, infinity and NaN."""


@dataclass(frozen=True)
class Hardship:
    name: str
    rigor: Rigor
    suits: Callable[[DType], bool]
    make: Callable[[Array, np.random.Generator], Array]

    def applies_to(self, spec: Spec) -> bool:
        """A switch stays off. An input that may become a size or a count stays small, or the run would have no end."""
        if spec.is_switch or not self.suits(spec.dtype):
            return False
        return self.rigor is Rigor.LOSSY or not spec.must_stay_small

    def values(self, key: str, ordinary: Array) -> Array:
        rng = np.random.default_rng(zlib.crc32(f"{self.name} {key}".encode(errors="replace")))
        return np.asarray(self.make(ordinary, rng)).astype(ordinary.dtype)


def _is_signed(dtype: DType) -> bool:
    return bool(re.fullmatch(r"int\d+", dtype.name)) and dtype.numpy.kind == "i"


def _negative(ordinary: Array, rng: np.random.Generator) -> Array:
    drawn = rng.integers(-99, 30, ordinary.size)
    drawn[:1] = -7
    return drawn.reshape(ordinary.shape)


def _with(*special: float) -> Callable[[Array, np.random.Generator], Array]:
    """Only the first row gets the special values, so that a value which spreads to the other rows shows."""

    def make(ordinary: Array, rng: np.random.Generator) -> Array:
        changed = ordinary.copy()
        row = ordinary[0].size if ordinary.ndim > 1 and ordinary.size else ordinary.size
        places = rng.choice(row, min(len(special), row), replace=False)
        changed.flat[places] = special[: len(places)]
        return changed

    return make


def _large(ordinary: Array, rng: np.random.Generator) -> Array:
    drawn = rng.uniform(-_LARGE, _LARGE, ordinary.size)
    drawn[:2] = (_LARGE, -_LARGE)[: ordinary.size]
    return drawn.reshape(ordinary.shape)


def _huge(ordinary: Array, rng: np.random.Generator) -> Array:
    return _large(ordinary, rng) * (10 if ordinary.dtype == np.float16 else _HUGE / _LARGE)


def _huge_integers(ordinary: Array, rng: np.random.Generator) -> Array:
    return _HUGE_INTEGER + rng.integers(0, 99, ordinary.shape) * 2


HARDSHIPS = (
    Hardship("-1 as an id", Rigor.LOSSY, _is_signed, _with(-1)),
    Hardship("negative integers", Rigor.LOSSY, _is_signed, _negative),
    Hardship("large inputs", Rigor.FINITE, FLOATS.__contains__, _large),
    Hardship("huge integers", Rigor.EXACT, (DType.int32, DType.int64).__contains__, _huge_integers),
    Hardship("huge inputs", Rigor.EXACT, FLOATS.__contains__, _huge),
    Hardship("infinite inputs", Rigor.EXACT, FLOATS.__contains__, _with(np.inf, -np.inf)),
    Hardship("a NaN input", Rigor.EXACT, FLOATS.__contains__, _with(np.nan)),
)
"""NaN comes last, because a model with state may never recover from it."""

"""How far a candidate's answers are from those in float, and how far they may be for inputs that nobody has tried."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.runtimes import Arrays
from optihost.verification import scales
from optihost.verification.results import difference, is_inexact

HOPELESS = 1e6
"""The noise of answers that cannot be compared."""
_SPREAD = 3
"""An output's answers share a scale, up to this many times the median of their own. So a huge one hides no error."""


class Layout(NamedTuple):
    """What a candidate's answers are to."""

    signatures: Sequence[str | None]
    held_out: int
    """So many come first. The others are to the probes."""
    are_drawn: bool = False
    """Drawn inputs say nothing of how a user's requests vary."""
    set_aside: int = 0
    """So many more answers follow, to samples that neither calibrate nor choose layers. `signatures` lists them too."""


class Errors(NamedTuple):
    error: float
    """On the held-out samples: the largest difference over the largest value, or the share of integers that differ."""
    bound: float
    """The error that few other requests like the samples exceed."""
    noise: float
    """The mean square of the differences on the probes."""


def compare(expected: Sequence[Arrays], actual: Sequence[Arrays], layout: Layout) -> Errors:
    """Without the samples that were set aside."""
    count = len(expected) - layout.set_aside
    return _compare(expected[:count], actual[:count], layout._replace(signatures=layout.signatures[:count]))


def set_aside_error(expected: Sequence[Arrays], actual: Sequence[Arrays], layout: Layout) -> float:
    if not layout.set_aside:
        return 0.0
    return _compare(expected[::-1], actual[::-1], Layout(layout.signatures[::-1], layout.set_aside)).error


def _compare(expected: Sequence[Arrays], actual: Sequence[Arrays], layout: Layout) -> Errors:
    outputs: dict[tuple[str | None, str], list[tuple[Array, Array, bool]]] = {}
    for at, (signature, want, got) in enumerate(zip(layout.signatures, expected, actual, strict=True)):
        for key, array in want.items():
            if key not in got or (got[key].shape, got[key].dtype) != (array.shape, array.dtype):
                return Errors(math.inf, math.inf, HOPELESS)
            if array.size:
                outputs.setdefault((signature, key), []).append((array.ravel(), got[key].ravel(), at < layout.held_out))
    found = [_of_output(*zip(*answers, strict=True)) for answers in outputs.values()] or [Errors(0.0, 0.0, 0.0)]
    errors, bounds, noises = zip(*found, strict=True)
    return Errors(
        max(errors), max(errors if layout.are_drawn else bounds), sum(noises) if sum(noises) < HOPELESS else HOPELESS
    )


def _of_output(expected: Sequence[Array], actual: Sequence[Array], is_held_out: Sequence[bool]) -> Errors:
    pairs, held_out = list(zip(expected, actual, strict=True)), np.array(is_held_out)
    if not is_inexact(expected[0]):
        unequal, sizes = np.array([(np.sum(want != got), want.size) for want, got in pairs]).T
        error, noise = (float(unequal[part].sum() / max(sizes[part].sum(), 1)) for part in (held_out, ~held_out))
        return Errors(error, max(error, float(unequal.sum() / sizes.sum())), noise)
    largest = [each for each in map(scales.largest, expected) if each] or [0.0]
    floor = min(max(largest), _SPREAD * float(np.median(largest)))
    found = np.array([_of_answer(want, got, scales.scales(want, floor=floor)) for want, got in pairs])
    errors, squares = found.T
    noise = float(squares[~held_out].sum() / max((~held_out).sum(), 1))
    return Errors(float(errors[held_out].max(initial=0)), _bound(errors, held_out), noise)


def _of_answer(want: Array, got: Array, scale: Array) -> tuple[float, float]:
    """Its error and its noise."""
    if (error := difference(want, got, 0, scale)[0]) is None:
        return math.inf, HOPELESS
    finite = np.isfinite(want)
    return error, float(np.sum((np.abs(got[finite] - want[finite]) / scale[finite]) ** 2)) / want.size


def _bound(errors: Array, held_out: Array) -> float:
    """One new request in nine exceeds the largest of eight errors, and more do if the luckiest candidate is taken.

    So there must be room for three standard deviations, and for more with fewer samples. Where ranges fit only the
    samples that they were calibrated on, the probes have smaller errors than the others, which widens the deviation.
    """
    if len(errors) < 2 or not held_out.any() or not np.isfinite(errors).all():
        return float(errors.max())
    return float(max(errors.max(), errors[held_out].mean() + (2 + (8 / held_out.sum()) ** 0.5) * errors.std(ddof=1)))

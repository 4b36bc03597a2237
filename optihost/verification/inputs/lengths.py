"""A signal that is shorter than one window has no frames. The answers are then empty, or the same for any input."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.runtimes import Arrays, Refusal
from optihost.verification.inputs.drawing import Spec, shape_of
from optihost.verification.inputs.elements import Style

_SIZES = (150, 700, 3100, 17_000, 70_000)
_MOST_ELEMENTS, _MOST_SECONDS = 2**20, 0.05
"""The next size may cost thirty times as much."""


def long_enough(
    style: Style, specs: Sequence[Spec], answers: list[Arrays], ask: Callable[[Style], list[Arrays]]
) -> Style:
    """The style, with longer open sizes if the answers then show more. `ask` gives those to two draws.

    There are no `answers` if the model has refused the style.
    """
    shapes = [spec.shape for spec in specs if spec.dtype is not DType.string]
    if not any(shape is None or None in shape for shape in shapes):
        return style
    has_batches = any(shape is None or None in shape[1:] for shape in shapes)  # or the first axis may be the signal's
    best, fewest = style, _blind_spots(*answers) if answers else math.inf
    for size in _SIZES:
        longer = dataclasses.replace(style, size=size)
        longer = longer if has_batches else dataclasses.replace(style, batches=(size, size + 1))
        if not fewest or max(math.prod(shape_of(spec, longer, 1)) for spec in specs) > _MOST_ELEMENTS:
            break
        started = time.process_time()
        with contextlib.suppress(Refusal):
            if (count := _blind_spots(*ask(longer))) < fewest:
                best, fewest = longer, count
        if time.process_time() - started > _MOST_SECONDS:
            break
    return best


def _blind_spots(first: Arrays, second: Arrays) -> int:
    """How many outputs are empty. Those of floats count too, if none of them has changed."""
    floats = [key for key, array in first.items() if array.size and array.dtype.kind == "f"]
    are_fixed = all(np.array_equal(np.unique(first[key]), np.unique(second[key]), equal_nan=True) for key in floats)
    return sum(not array.size for array in first.values()) + are_fixed * len(floats)

"""Which of two models is faster, on a machine whose speed drifts. They take turns, and each pair of turns is one vote."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

LEAST_GAIN = 1.02
"""Two processes with the same model differ by about this much, through the placement of their memory alone."""
LEAST_SECONDS = 30e-6
"""And by up to this much in a request, through the placement of their threads."""

_DISSENT = {8: 0, 16: 2, 32: 8, 64: 21, 128: 48}
"""After so many pairs, how many may disagree with a verdict. Chance would give so few less than once in 200 times."""
_HOPELESS = 3
_PATIENCE = 8  # seconds after which a close race gets no further pairs


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["faster", "slower", "no clear gain"]
    gain: float
    """The best's time over the candidate's."""
    best_seconds: float
    seconds: float


def race(best: Callable[[], float], candidate: Callable[[], float]) -> Outcome:
    """Each function times one turn."""
    pairs: list[tuple[float, float]] = []
    started = time.monotonic()
    while True:
        first, second = (best, candidate) if len(pairs) % 2 else (candidate, best)
        times = first(), second()
        pairs.append(times if first is best else (times[1], times[0]))
        gains = sorted(old / new for old, new in pairs)
        gain, dissent = statistics.median(gains), _DISSENT.get(len(pairs))
        medians = [statistics.median(side) for side in zip(*pairs, strict=True)]
        if dissent is not None and abs(medians[0] - medians[1]) < LEAST_SECONDS:
            return Outcome("no clear gain", gain, *medians)
        if len(pairs) == 3 and gains[-1] < 1 / _HOPELESS and medians[1] > 10 * LEAST_SECONDS:
            return Outcome("slower", gain, *medians)
        if dissent is None:
            continue
        if gains[dissent] > 1 and gain > LEAST_GAIN:
            return Outcome("faster", gain, *medians)
        if gains[-1 - dissent] < 1 and gain < 1 / LEAST_GAIN:
            return Outcome("slower", gain, *medians)
        is_out_of_time = len(pairs) > min(_DISSENT) and time.monotonic() - started > _PATIENCE
        if gains[-1 - dissent] < LEAST_GAIN or len(pairs) == max(_DISSENT) or is_out_of_time:
            return Outcome("no clear gain", gain, *medians)

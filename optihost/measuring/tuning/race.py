"""Which of two models is faster, on a machine whose speed drifts. They take turns, and each pair of turns is one vote."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

LEAST_GAIN = 1.02
"""Two processes with the same model differ by about this much, through the placement of their memory alone."""
LEAST_SECONDS = 30e-6
"""They also differ by up to this much in each request, through the placement of their threads."""

_MAX_DISAGREEING = {8: 0, 16: 2, 32: 8, 64: 21, 128: 48}
"""After so many pairs, how many may disagree with a verdict. Chance would give so few less than once in 200 times."""
_HOPELESS_RATIO = 3  # a candidate that is this many times as slow in its first turns gets no more
_MAX_SECONDS = 8  # seconds after which a close race gets no further pairs


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["faster", "slower", "no clear gain"]
    gain: float
    """The best's time over the candidate's."""
    best_seconds: float
    seconds: float


def combined(outcomes: Sequence[Outcome]) -> Outcome:
    """Of the races at several batch sizes. A candidate is faster if it wins one and falls behind in none."""
    if len(outcomes) == 1:
        return outcomes[0]
    verdicts = {each.verdict for each in outcomes}
    is_behind = any(
        each.gain < 1 / LEAST_GAIN and each.seconds - each.best_seconds > LEAST_SECONDS for each in outcomes
    )
    return Outcome(
        "slower" if "slower" in verdicts else "faster" if "faster" in verdicts and not is_behind else "no clear gain",
        statistics.geometric_mean(each.gain for each in outcomes),
        statistics.geometric_mean(each.best_seconds for each in outcomes),
        statistics.geometric_mean(each.seconds for each in outcomes),
    )


def race(best: Callable[[], float], candidate: Callable[[], float]) -> Outcome:
    """Each function times one turn."""
    pairs: list[tuple[float, float]] = []
    started = time.monotonic()
    while True:
        first, second = (best, candidate) if len(pairs) % 2 else (candidate, best)
        times = first(), second()
        pairs.append(times if first is best else (times[1], times[0]))
        gains = sorted(old / new for old, new in pairs)
        gain, disagreeing = statistics.median(gains), _MAX_DISAGREEING.get(len(pairs))
        medians = [statistics.median(side) for side in zip(*pairs, strict=True)]
        if disagreeing is not None and abs(medians[0] - medians[1]) < LEAST_SECONDS:
            return Outcome("no clear gain", gain, *medians)
        if len(pairs) == 3 and gains[-1] < 1 / _HOPELESS_RATIO and medians[1] > 10 * LEAST_SECONDS:
            return Outcome("slower", gain, *medians)
        if disagreeing is None:
            continue
        if gains[disagreeing] > 1 and gain > LEAST_GAIN:
            return Outcome("faster", gain, *medians)
        if gains[-1 - disagreeing] < 1 and gain < 1 / LEAST_GAIN:
            return Outcome("slower", gain, *medians)
        is_out_of_time = len(pairs) > min(_MAX_DISAGREEING) and time.monotonic() - started > _MAX_SECONDS
        if gains[-1 - disagreeing] < LEAST_GAIN or len(pairs) == max(_MAX_DISAGREEING) or is_out_of_time:
            return Outcome("no clear gain", gain, *medians)

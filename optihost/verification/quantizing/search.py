"""Finds the fastest set of 8-bit layers whose error is within the tolerance, with few candidates.

The noise that layers add to the answers, its mean square, about adds up. So the search halves the noisiest group of layers
a few times, which takes one candidate each, and then leaves in float the groups that add most noise for their work.
"""

import fnmatch
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from optihost.pipeline.reporting.progress import report_progress
from optihost.runtimes import Arrays, Refusal
from optihost.verification.quantizing.errors import HOPELESS, Layout, compare, set_aside_error

_SPLITS = 9
_SMALL_SHARE = 0.05
"""A group with less of the work than this is not worth a candidate."""
_ATTEMPTS = 5
_MARGIN = 0.8
"""The share of the tolerance to aim for, since the error follows the noise only roughly."""
_FEWEST_TURNS, _MOST_TURNS = 5, 21


class Form(NamedTuple):
    """One way to quantize a model. The fields are those of a `Quantizer`."""

    name: str
    layers: Mapping[str, float]
    unsuited: Mapping[str, str]


class Candidate(Protocol):
    """A model that has been written and loaded."""

    size: int
    answers: list[Arrays]
    """To the held-out samples, to the probes, and to the samples that were set aside."""

    def seconds(self) -> float:
        """The processor's time for a request to each signature, on one thread."""

    def close(self) -> None: ...


class Backend(Protocol):
    forms: Sequence[Form]
    original: Candidate
    """The model in float."""
    layout: Layout

    def candidate(self, form: int, chosen: frozenset[str]) -> Candidate:
        """With these layers in 8 bits. Raises Refusal if the runtime does not run it."""


@dataclass
class Choice:
    form: int
    chosen: frozenset[str]
    """The layers in 8 bits."""
    in_float: dict[str, str]
    """The reason for each of the others."""
    error: float = 0.0
    speed: float = 1.0
    """The time of the float model over that of this one. So for the size, but the other way round."""
    size: float = 1.0
    failure: str = ""
    """Why the whole model stays in float, if it does."""
    is_unbiased: bool = False
    """Whether the error is that of samples which had no part in the choice."""
    candidates: int = field(default=0, compare=False)


class _Trial(NamedTuple):
    error: float
    bound: float
    noise: float
    size: float
    speed: float | None


class _Group(NamedTuple):
    layers: list[str]
    noise: float


def search(backend: Backend, tolerance: float, exclude: Sequence[str] = ()) -> Choice:
    """`exclude` has glob patterns for the layers that must stay in float. The choice is the last candidate of its form."""
    searches = [_Search(backend, form, tolerance, exclude) for form in range(len(backend.forms))]
    if not searches:
        return Choice(0, frozenset(), {}, failure="it has no layer that can compute in 8 bits")
    for each in searches:
        each.start()
    # Layers in float only slow a form down, so one that is behind with none of them has lost.
    searches.sort(key=lambda each: -each.top_speed)
    best = searches[0].finish()
    for each in searches[1:]:
        if each.top_speed > best.speed and (other := each.finish()).speed > best.speed:
            best = other
    best.candidates = sum(each.count for each in searches)
    return best


class _Search:
    def __init__(self, backend: Backend, form: int, tolerance: float, exclude: Sequence[str]) -> None:
        self._backend, self._form, self._tolerance = backend, form, tolerance
        self._name, work, unsuited = backend.forms[form]
        excluded = [name for name in work if any(fnmatch.fnmatchcase(name, pattern) for pattern in exclude)]
        self._work = {name: max(amount, 1) for name, amount in work.items() if name not in excluded}
        self._reasons = dict(unsuited) | dict.fromkeys(excluded, "it was excluded")
        self._failure = "" if self._work else "it has no layer that can compute in 8 bits"
        self.count, self.top_speed = 0, 0.0
        signatures, aside = backend.layout.signatures, backend.layout.set_aside
        self._is_unbiased = set(signatures[len(signatures) - aside :]) == set(signatures)

    def start(self) -> None:
        if not self._failure:
            try:
                self._whole = self._try(list(self._work), "all layers", timed_below=math.inf)
                self.top_speed = self._whole.speed or 0.0
            except Refusal as refusal:
                self._failure = f"it does not run in 8 bits: {refusal.without_values()}"

    def finish(self) -> Choice:
        if self._failure:
            return self._in_float(self._failure)
        if self.top_speed < 1:
            return self._in_float(_slower(self.top_speed))
        trial, groups, kept = self._whole, [_Group(list(self._work), self._whole.noise)], 0
        best = trial
        if trial.bound > self._tolerance:
            groups = self._divided(groups)
        for _ in range(_ATTEMPTS):
            if trial.bound <= self._tolerance:
                break
            kept += self._enough(groups[kept:], trial.bound)
            if not (layers := [name for each in groups[kept:] for name in each.layers]):
                break
            trial = self._try_part(layers, f"{len(layers)} of {len(self._work)} layers", self._tolerance)
            best = min(best, trial, key=lambda each: each.bound)
        if trial.speed is None or trial.bound > self._tolerance:
            return self._in_float(_too_rough(best, self._tolerance))
        if trial.speed < 1:
            return self._in_float(f"within the tolerance, {_slower(trial.speed)}")
        total = sum(each.noise for each in groups) or 1.0
        sensitive = {name: _sensitive(each, total) for each in groups[:kept] for name in each.layers}
        chosen = frozenset(self._work.keys() - sensitive)
        in_order = {name: sensitive[name] for name in self._work if name in sensitive}
        in_float = in_order | self._reasons
        return Choice(self._form, chosen, in_float, trial.error, trial.speed, trial.size, is_unbiased=self._is_unbiased)

    def _in_float(self, reason: str) -> Choice:
        return Choice(self._form, frozenset(), dict.fromkeys(self._work, reason) | self._reasons, failure=reason)

    def _work_of(self, layers: Sequence[str]) -> float:
        return sum(self._work[name] for name in layers)

    def _enough(self, groups: Sequence[_Group], error: float) -> int:
        """How many of the first of these groups, which together give that error, should stay in float."""
        allowed, count = sum(each.noise for each in groups) * (_MARGIN * self._tolerance / error) ** 2, 1
        while count < len(groups) - 1 and sum(each.noise for each in groups[count:]) > allowed:
            count += 1
        return count

    def _divided(self, groups: list[_Group]) -> list[_Group]:
        """Smaller groups, those first that add most noise for their work."""
        small = _SMALL_SHARE * sum(self._work.values())
        for turn in range(_SPLITS):
            kept = groups[: self._enough(groups, self._whole.bound)]
            if not (large := [each for each in kept if len(each.layers) > 1 and self._work_of(each.layers) > small]):
                break
            layers, noise = group = max(large, key=lambda each: each.noise * self._work_of(each.layers))
            first, second = layers[: len(layers) // 2], layers[len(layers) // 2 :]
            step = f"measuring sensitivity, {turn + 1} of at most {_SPLITS}"
            own = self._try_part(first, step).noise
            # What is left of a difference of two large numbers says nothing.
            rest = noise - own if own < 0.9 * noise < HOPELESS / 2 else self._try_part(second, step).noise
            groups = [*(each for each in groups if each is not group), _Group(first, own), _Group(second, rest)]
            groups.sort(key=lambda each: -each.noise / self._work_of(each.layers))
        return groups

    def _try_part(self, layers: Sequence[str], step: str, timed_below: float = -1) -> _Trial:
        try:
            return self._try(layers, step, timed_below)
        except Refusal:
            return _Trial(math.inf, math.inf, HOPELESS, 1.0, None)

    def _try(self, layers: Sequence[str], step: str, timed_below: float) -> _Trial:
        report_progress(f"8 bits, {self._name}: {step}")
        self.count += 1
        original = self._backend.original
        candidate = self._backend.candidate(self._form, frozenset(layers))
        try:
            error, bound, noise = compare(original.answers, candidate.answers, self._backend.layout)
            if bound <= min(self._tolerance, timed_below):
                error, bound = self._confirmed(candidate, error, bound)
            speed = _speed(original, candidate) if bound <= timed_below else None
            return _Trial(error, bound, noise, candidate.size / original.size, speed)
        finally:
            candidate.close()

    def _confirmed(self, candidate: Candidate, error: float, bound: float) -> tuple[float, float]:
        """The samples set aside see only a candidate that would be chosen. Once they reject one, they have had a part."""
        own = set_aside_error(self._backend.original.answers, candidate.answers, self._backend.layout)
        if own > self._tolerance:
            self._is_unbiased, bound = False, own
        return own if self._is_unbiased else max(error, own), bound


def _too_rough(best: _Trial, tolerance: float) -> str:
    others = f" on the samples and may reach {best.bound:.2g} on others" if best.error <= tolerance else ""
    return f"the least error in 8 bits is {best.error:.2g}{others}, and --tolerance is {tolerance:g}"


def _slower(speed: float) -> str:
    return f"it takes {1 / speed:.2f} times as long in 8 bits on this processor"


def _sensitive(group: _Group, total: float) -> str:
    which = "it adds" if len(group.layers) == 1 else f"it is one of {len(group.layers)} neighbours that add"
    return f"{which} {group.noise / total:.0%} of the noise"


def _speed(original: Candidate, candidate: Candidate) -> float:
    """They take turns, so that a machine whose speed drifts slows both. A close race gets more turns."""
    gains: list[float] = []
    while len(gains) < _FEWEST_TURNS or (len(gains) < _MOST_TURNS and min(gains) < 1.1 and max(gains) > 0.9):
        gains.append(original.seconds() / candidate.seconds())
    return statistics.median(gains)

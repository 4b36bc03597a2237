"""How far rounding alone moves the original's answer, found by moving its inputs in their last digits.

On hard inputs, sums cancel and scores nearly tie. A second model that rounds in another order then differs by more
than the tolerance, and is no less right.
"""

from collections.abc import Iterator

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.requests import Request
from optihost.verification.results import difference, is_inexact

_PAIRS = 3
_MARGIN = 4
_SHARE_OF_TOLERANCE = 1 / 50  # 16 units in the last place of a float32


def measure(original: Subject, request: Request, tolerance: float) -> Arrays:
    """For each output, the difference to allow in each element. It is infinite where rounding decides the result."""
    if not any(map(is_inexact, request.values.values())):
        return {}
    try:
        first, *others = _answers(original, request, list(_nudged(request.values, tolerance)))
    except Refusal:
        return {}
    return {key: _allowance(array, [each[key] for each in others]) for key, array in first.items()}


def _nudged(values: Arrays, tolerance: float) -> Iterator[Arrays]:
    rng = np.random.default_rng(0)
    floats = {key: array for key, array in values.items() if is_inexact(array)}
    for _ in range(_PAIRS):
        directions = {key: rng.choice([-1.0, 1.0], array.shape) for key, array in floats.items()}
        for sign in (1, -1):
            yield values | {key: _moved(array, sign * directions[key], tolerance) for key, array in floats.items()}


def _moved(array: Array, direction: Array, tolerance: float) -> Array:
    last_place = {"float16": 2**-10, "bfloat16": 2**-7}.get(array.dtype.name, 0.0)
    if not array.shape and array in (0, 1):  # such as the probability to keep, which must not turn dropout on
        return array
    with np.errstate(all="ignore"):
        return np.asarray(array * (1 + direction * max(tolerance * _SHARE_OF_TOLERANCE, last_place))).astype(
            array.dtype
        )


def _answers(original: Subject, request: Request, nudged: list[Arrays]) -> list[Arrays]:
    """The answers to the request and to each of `nudged`, all from the same state."""
    endpoint = request.endpoint
    with loaders.start(loaders.SESSION, original, [endpoint]) as call:
        first, again = call(endpoint, request.values), call(endpoint, request.values)
        if not any(difference(first[key], again[key], 0.0)[1] for key in first):
            return [first, *(call(endpoint, values) for values in nudged)]
    answers = [first]
    for values in nudged:
        with loaders.start(loaders.SESSION, original, [endpoint]) as call:
            answers.append(call(endpoint, values))
    return answers


def _allowance(first: Array, others: list[Array]) -> Array:
    if any(each.shape != first.shape for each in others):
        return np.array(np.inf)
    if not is_inexact(first):
        return np.where(np.any([each != first for each in others], axis=0), np.inf, 0.0)
    kind = np.complex128 if first.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        want, got = first.astype(kind), np.stack(others).astype(kind)
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        moves = np.nan_to_num(np.where(is_same, 0.0, np.abs(got - want)), nan=np.inf, posinf=np.inf).max(axis=0)
        # A few tries understate the noise of some elements, so each gets at least what is common in its row.
        finite = np.where(np.isfinite(moves), moves, 0.0)
        common = np.quantile(finite, 0.9, axis=-1, keepdims=True, method="lower") if first.ndim and first.size else 0.0
        return np.asarray(_MARGIN * np.maximum(moves, common))

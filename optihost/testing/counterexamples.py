"""Searches for an input on which a graph and its optimized form differ, in value or in gradient."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ops.traits import Trait
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal, as_array
from optihost.runtimes.tensorflow import runtime, subjects
from optihost.runtimes.tensorflow.custom_ops import CustomOps
from optihost.runtimes.tensorflow.survey import tensor_name
from optihost.testing import hard_inputs
from optihost.testing.hard_inputs import Feeds
from optihost.verification.requests import FAILED_CHECK
from optihost.verification.results import TOLERANCES, describe, is_inexact

Outputs = dict[str, Array | None]
"""Values by what to call them. None is a gradient that does not exist."""

_NUDGES = 6
_CHOOSES_A_ZERO = Trait.LINEAR | Trait.ACTIVATION | Trait.BATCH_NORM | Trait.FUSED | Trait.POOL | Trait.REDUCTION


@dataclass(frozen=True)
class Counterexample:
    feeds: Feeds
    problem: str

    @property
    def size(self) -> int:
        return sum(array.size for array in self.feeds.values())

    def __str__(self) -> str:
        given = "; ".join(f"{name.removesuffix(':0')} = {_shown(array)}" for name, array in self.feeds.items())
        return f"{self.problem}\nwith {given}" if given else self.problem


def _shown(array: Array) -> str:
    values = [str(value) for value in array.flat]
    listed = values[:1] if len(set(values)) == 1 else values if len(values) <= 24 else [*values[:24], "..."]
    return f"{describe(array)}{{{', '.join(listed)}}}"


@contextlib.contextmanager
def program(
    graph: Graph, outputs: Sequence[str], task: Task, gradients_for: Sequence[str] = ()
) -> Iterator[Callable[[Feeds], Outputs]]:
    """A function that runs a graph, or its gradients. It raises Refusal for what TensorFlow does not take."""
    custom_ops = CustomOps(task)
    custom_ops.learn(graph)
    with runtime.quiet():
        subject = custom_ops.runnable(subjects.load(graph)[0])
        with runtime.refusals(), subject.graph.as_default() as imported:
            fetches = {repr(name): imported.get_tensor_by_name(tensor_name(name)) for name in outputs}
            if gradients_for:
                fetches = _gradients(fetches, [imported.get_tensor_by_name(name) for name in gradients_for])
        existing = {name: tensor for name, tensor in fetches.items() if tensor is not None}

        def run(feeds: Feeds) -> Outputs:
            with runtime.refusals():
                for target in task.selection.preserve:
                    session.run(target.partition(":")[0], feeds)
                values = session.run(existing, feeds)
            return {name: as_array(values[name]) if name in values else None for name in fetches}

        with subject.session() as session:
            yield run


def _gradients(outputs: dict[str, Any], inputs: list[Any]) -> dict[str, Any]:
    """Each element of an output has a weight of its own, since the plain sum of a Softmax has no slope."""
    tf = runtime.tensorflow()
    found = {}
    for name, output in outputs.items():
        if output.dtype.is_floating:
            weights = tf.reshape(tf.cast(tf.range(tf.size(output)) % 5 + 1, output.dtype), tf.shape(output))
            for source, slope in zip(inputs, tf.gradients(output, inputs, weights), strict=True):
                label = f"the gradient of {name} for {source.op.name!r}"
                found[label] = None if slope is None else tf.convert_to_tensor(slope)
    return found


class Search:
    """Compares the programs of a graph and of its optimized form.

    A float may differ by what a change of rounding explains: a share of the element itself, and of how far the
    original's answer moves when its inputs and constants move a little. With a `tolerance` the optimizer is an
    approximation, which is tried only on ordinary values and judged by the output's largest value.
    """

    def __init__(
        self,
        graph: Graph,
        before: Callable[[Feeds], Outputs],
        after: Callable[[Feeds], Outputs],
        tolerance: float | None,
        most_trials: int | None,
        keeps_checks: bool,
    ) -> None:
        self._graph, self._before, self._after, self._approximation = graph, before, after, tolerance
        types = {value.dtype for node in graph.nodes() for value in node.outputs}
        self._rounding = max(TOLERANCES.get(dtype, 0.0) for dtype in {DType.float64, *types})
        # TensorFlow's own kernels disagree on the sign of a zero from these.
        self._keeps_signs = not any(node.has(_CHOOSES_A_ZERO) or node.op in ("Maximum", "Minimum") for node in graph)
        self._most_trials, self._keeps_checks = most_trials, keeps_checks and tolerance is None
        self._steering = hard_inputs.steering(graph)

    def values(self, base: Feeds, *, only_finite: bool) -> Counterexample | None:
        pool = hard_inputs.finite_values if only_finite else hard_inputs.hard_values
        pool = pool if self._approximation is None else hard_inputs.ordinary_values
        return self._first(base, pool, only_finite=only_finite or self._approximation is not None)

    def gradients(self, base: Feeds) -> Counterexample | None:
        """Zero and equal inputs are where a slope has two sides."""
        count = 7 if self._approximation is None else 0
        return self._first(base, lambda dtype: hard_inputs.hard_values(dtype)[:count], only_finite=True)

    def _first(self, base: Feeds, pool: Callable[[Any], Array], *, only_finite: bool) -> Counterexample | None:
        pools = {name: pool(array.dtype) for name, array in base.items() if name not in self._steering and array.size}
        problem = functools.partial(self._problem, only_finite=only_finite)
        feeds = next(filter(problem, itertools.islice(hard_inputs.trials(base, pools), self._most_trials)), None)
        if feeds is None:
            return None
        while plainer := next(filter(problem, hard_inputs.simpler(feeds, pools)), None):
            feeds = plainer
        return Counterexample(feeds, problem(feeds))

    def _problem(self, feeds: Feeds, *, only_finite: bool) -> str:
        try:
            expected = self._before(feeds)
        except Refusal as refusal:
            if self._keeps_checks and FAILED_CHECK.search(str(refusal)):
                with contextlib.suppress(Refusal):
                    self._after(feeds)
                    return f"the result answers where the original raises {refusal}"
            return ""
        try:
            actual = self._after(feeds)
        except Refusal as refusal:
            return f"the result raises {refusal}"
        for name, want in expected.items():
            got = actual[name]
            if want is None or got is None:
                if want is not got:
                    return f"{name} {'is gone' if got is None else 'did not exist before'}"
            elif (want.dtype, want.shape) != (got.dtype, got.shape):
                return f"{name} is {describe(got)}, not {describe(want)}"
            elif (wrong := self._wrong(name, want, got, feeds, only_finite)).any():
                index = tuple(map(int, np.unravel_index(np.argmax(wrong), want.shape)))
                return f"{name}{f' at {list(index)}' if want.size > 1 else ''} is {got[index]!s}, not {want[index]!s}"
        return ""

    @np.errstate(all="ignore")
    def _wrong(self, name: str, want: Array, got: Array, feeds: Feeds, only_finite: bool) -> Array:
        if not is_inexact(want):
            return np.asarray(want != got)
        limits, want, got = ml_dtypes.finfo(want.dtype), _wide(want), _wide(got)
        finite, gaps = np.isfinite(want), np.abs(want - got)
        if self._approximation is not None:
            scale = np.abs(want[finite]).max(initial=0) or 1.0
            return np.asarray(finite & ~(gaps <= max(self._approximation, self._rounding) * scale))
        # Where a function levels off, its kernels are exact only to the last digit of its argument or of 1.
        sizes = [np.abs(_wide(array)) for array in feeds.values() if is_inexact(array)]
        largest = max((size[size < math.inf].max(initial=0) for size in sizes), default=1)
        allowed = self._rounding * np.abs(want) + 4 * float(limits.eps) * min(largest, 1) + float(limits.tiny)
        if (gaps > allowed).any():
            # An integer that is too long for the float is rounded, and a sum of such may cancel.
            longest = max((np.abs(_wide(a)).max(initial=0) for a in feeds.values() if a.dtype.kind in "iu"), default=0)
            allowed = allowed + 4 * float(limits.eps) * longest
            allowed = allowed + self._rounding * self._sensitivity(name, want, feeds)
        wrong = finite & ~(gaps <= allowed)
        if not only_finite:
            wrong |= ~finite & (want != got) & ~(np.isnan(want) & np.isnan(got))
            if self._keeps_signs and want.dtype.kind == "f":
                wrong |= (want == 0) & (got == 0) & (np.signbit(want) != np.signbit(got))
        return np.asarray(wrong)

    def _sensitivity(self, name: str, want: Array, feeds: Feeds) -> Array:
        """How far each element moves for each relative change in all floats. A wide step makes a jump count little."""
        constants = {
            f"{n.name}:0": n.output.constant for n in self._graph.nodes("Const", top_level=True) if not n.loop_depth
        }
        floats = {
            key: array
            for key, array in (constants | feeds).items()
            if array is not None and is_inexact(array) and key not in self._steering
        }
        step, random, moved = max(1 / 128, 4 * self._rounding), np.random.default_rng(0), np.zeros(want.shape)
        for _ in range(_NUDGES):
            nudged = {
                key: (_wide(a) * (1 + step * random.choice([-1, 1], a.shape))).astype(a.dtype)
                for key, a in floats.items()
            }
            with contextlib.suppress(Refusal):
                other = self._before(feeds | nudged)[name]
                if other is not None and other.shape == want.shape:
                    moved = np.fmax(moved, np.nan_to_num(np.abs(_wide(other) - want), posinf=0))
        return moved / step


def _wide(array: Array) -> Array:
    return np.asarray(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64)

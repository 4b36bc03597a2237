"""Comparing the gradients of two SavedModels, for a model that can still be trained after `tf.saved_model.load`."""

import collections
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.requests import Request
from optihost.verification.results import OutputCheck, Verification

TOLERANCE = 0.01
"""A share of a gradient's norm. Rounding can move a value across the kink of a Relu, which changes a few elements fully."""
_NEGLIGIBLE = 1e-4
"""A gradient this much smaller than the largest may be rounding alone, as that of a bias before a softmax is."""
_SHOWN = 3


class _Model:
    def __init__(self, subject: Subject) -> None:
        self._tf = tf = runtime.tensorflow()
        with runtime.refusals():
            self._loaded = tf.saved_model.load(str(subject.folder), tags=subject.tags)
            objects = [*tf.train.TrackableView(self._loaded).descendants(), *getattr(self._loaded, "variables", ())]
        self.variables: dict[str, Any] = {}
        counts: collections.Counter[str] = collections.Counter()
        for each in {id(each): each for each in objects}.values():
            if isinstance(each, tf.Variable) and each.trainable and each.dtype.is_floating:
                name = each.name.removesuffix(":0")
                counts[name] += 1
                self.variables[f"the variable {name}" + f" ({counts[name]})" * (counts[name] > 1)] = each

    def reads_variables(self, request: Request) -> bool:
        signature = self._loaded.signatures.get(request.endpoint.signature)
        captured = {id(each) for each in signature.captured_inputs} if signature else set()
        return any(id(each.handle) in captured for each in self.variables.values())

    def gradients(self, request: Request, outputs: Sequence[str]) -> dict[str, Array | None]:
        """Those of a weighted sum of the outputs. A plain sum of a softmax is constant."""
        tf, endpoint = self._tf, request.endpoint
        with runtime.refusals():
            signature = self._loaded.signatures[endpoint.signature]
            taken = signature.structured_input_signature[1]
            arguments = {key: tf.constant(value) for key, value in request.values.items() if key in taken}
            floats = {f"the input {key}": each for key, each in arguments.items() if each.dtype.is_floating}
            sources = self.variables | floats
            with tf.GradientTape() as tape:
                tape.watch(list(sources.values()))
                results = signature(**arguments)
            targets = {
                key: each
                for key in outputs
                if isinstance(each := results.get(key), tf.Tensor) and each.dtype.is_floating
            }
            if not targets:
                return {}
            weights = [tf.cast(_weights(key, each.shape), each.dtype) for key, each in targets.items()]
            found = tape.gradient(list(targets.values()), list(sources.values()), weights)
            dense = (None if each is None else tf.convert_to_tensor(each).numpy() for each in found)
            return dict(zip(sources, dense, strict=True))


def _weights(key: str, shape: Sequence[int]) -> Array:
    return np.random.default_rng(zlib.crc32(key.encode(errors="replace"))).uniform(-1, 1, tuple(shape))


def compare(
    original: Subject,
    other: Subject,
    calls: Sequence[tuple[Request, list[str]]],
    rounding: float,
    *,
    is_trainable: bool,
    same_variables: bool = True,
) -> Verification:
    """Each call is a request with the outputs that agree. Unless it `is_trainable`, `other` may have been frozen.

    Unless they have the `same_variables`, those that were removed or resized are left out.
    """
    verification, tolerance, count = Verification(), max(TOLERANCE, 5 * rounding), 0
    with runtime.plain_functions():
        first, second = _Model(original), _Model(other)
        left_out = set() if same_variables else _changed(first, second)
        for request, outputs in calls:
            if not (
                is_trainable or (first.variables.keys() == second.variables.keys() and second.reads_variables(request))
            ):
                continue
            where = request.endpoint.signature or ""
            try:
                expected = {key: each for key, each in first.gradients(request, outputs).items() if each is not None}
            except Refusal:  # the original cannot be trained either
                continue
            expected = {
                key: each
                for key, each in expected.items()
                if key.removeprefix("the input ") not in request.endpoint.pinned and key not in left_out
            }
            try:
                problems = _problems(expected, second.gradients(request, outputs), tolerance) if expected else []
            except Refusal as refusal:
                problems = [f"the second model raises {refusal}"]
            if problems:
                more = [f"and {len(problems) - _SHOWN:,} more"] * (len(problems) > _SHOWN)
                detail = "; ".join([*problems[:_SHOWN], *more])
                verification.outputs.append(OutputCheck(name="gradients", status="failed", detail=detail, where=where))
            count += len(expected)
    if count and not verification.failures:
        verification.notes.append(f"The gradients agree too: {count:,} compared")
    return verification


def _changed(first: _Model, second: _Model) -> set[str]:
    """Variables of one name are told apart by their order, so they count as changed together."""

    def shapes(model: _Model, name: str) -> list[Any]:
        return [each.shape for each in model.variables.values() if each.name == name]

    return {key for key, each in first.variables.items() if shapes(first, each.name) != shapes(second, each.name)}


def _problems(expected: dict[str, Array], actual: dict[str, Array | None], tolerance: float) -> list[str]:
    norms = {key: norm for key, each in expected.items() if np.isfinite(norm := _norm(each))}
    negligible, problems = _NEGLIGIBLE * max(norms.values(), default=0), []
    for key, norm in norms.items():
        if (got := actual.get(key)) is None:
            problems += [f"{key} has none any more"] if norm else []
        elif got.shape != expected[key].shape:
            problems.append(f"that of {key} has another shape")
        elif not (gap := _norm(got - expected[key])) <= max(tolerance * norm, negligible):
            problems.append(f"that of {key} is off by {gap / (norm or 1):.2g} of its norm")
    return problems


def _norm(array: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(array, dtype=np.float64).sum()))

"""A Keras model is verified by way of its export. Here that export is compared with the model itself."""

import contextlib
from typing import Any

from optihost.errors import Cancelled, InputError
from optihost.io.formats.dtypes import DType
from optihost.pipeline.task import Task
from optihost.runtimes.conversion.keras_inference import ORIGINALS, Original
from optihost.runtimes.tensorflow import loaders, runtime
from optihost.verification.baseline import Baseline
from optihost.verification.judging import rounding_of
from optihost.verification.reference import Reference
from optihost.verification.results import (
    TOLERANCES,
    OutputCheck,
    Verification,
    VerificationError,
    difference,
    is_inexact,
)
from optihost.verification.scales import scales

_WHERE = "the export, against Keras"
_MAX_REQUESTS = 8  # Keras runs them eagerly, and twice


def check(verification: Verification, source: Any, task: Task) -> None:
    """If `source` was exported from Keras, add how the two compare. Raises VerificationError unless both run and agree."""
    if not isinstance(source, str) or source not in ORIGINALS:
        return
    try:
        with runtime.quiet():
            verification.outputs += _compare(_baseline(source, task), ORIGINALS[source], task)
    except (Cancelled, MemoryError):
        raise
    except Exception as error:  # the model's own code may raise anything
        detail = f"the two could not be compared: {' '.join(str(error).split())[:300]}"
        verification.outputs.append(OutputCheck(name="the model", status="failed", detail=detail, where=_WHERE))
    if verification.failures:
        raise VerificationError(verification)


def _baseline(source: str, task: Task) -> Baseline:
    """Requests for the whole model. The user's inputs are used unless they fit only a cut or resized one."""
    plain = {"signatures": "serving_default", "op_libraries": task.checks.op_libraries}
    pins = {"input_shapes": task.selection.input_shapes, "input_values": task.selection.input_values}
    with contextlib.suppress(InputError):
        given = Task.of(plain | pins | {"verify_inputs": task.checks.verify_inputs})
        return Reference(source, given, timed=False).baseline()
    return Reference(source, Task.of(plain), timed=False).baseline()


def _compare(baseline: Baseline, original: Original, task: Task) -> list[OutputCheck]:
    requests = [each.values for each in baseline.requests if not each.variant][:_MAX_REQUESTS]
    endpoint = baseline.requests[0].endpoint
    with loaders.start(loaders.SESSION, baseline.original, [endpoint]) as call:
        exported = [call(endpoint, values) for values in requests]
    first, second = original(requests)
    rounding = rounding_of(endpoint.reach(baseline.original))

    def judge(key: str) -> OutputCheck:
        def verdict(status: Any, detail: str, **numbers: Any) -> OutputCheck:
            return OutputCheck(name=key, status=status, detail=detail, where=_WHERE, **numbers)

        if key not in first[0]:
            return verdict("unchecked", "Keras does not give it as a plain tensor")
        usual = max(TOLERANCES.get(DType.of(first[0][key].dtype), 0.0), rounding) * is_inexact(first[0][key])
        if any(difference(one[key], other[key], usual / 10)[1] for one, other in zip(first, second, strict=True)):
            return verdict("unchecked", "it is random in Keras")
        tolerance = usual if task.checks.tolerance is None else task.checks.tolerance
        found = [
            difference(want[key], got[key], tolerance, scales(want[key]) if is_inexact(want[key]) else None)
            for want, got in zip(first, exported, strict=True)
        ]
        error, problem = max(found, key=lambda each: (bool(each[1]), each[0] or 0.0))
        return verdict("failed" if problem else "passed", problem, error=error, tolerance=tolerance)

    return [judge(key) for key in endpoint.outputs]

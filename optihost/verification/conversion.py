"""Converting a model, with the check that every converted file gets unless it is turned off.

The file is compared with the model that the converter was given, so that no plugin or lossy step is blamed. That happens
in the converter's worker, which has imported TensorFlow already, and whose runtime may crash.
"""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from optihost.errors import InputError, OptihostWarning
from optihost.models.base import Model
from optihost.pipeline.options import Options
from optihost.runtimes.conversion import converting, worker
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.verification.reference import Reference
from optihost.verification.results import Verification, VerificationError

_QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize", "Dequantize")
_QUANTIZED_TOLERANCE = 0.25
"""A converter may compute in 8 bits where a model has quantizers, and a last digit may move a value by a whole level."""


def convert(
    model: Model, origin: Model, options: Options, started: float | None, fallback: Callable[[], Model] | None = None
) -> tuple[bytes, Verification | None]:
    """The converted file, and what its check found. Raises VerificationError if it gives other values."""
    found: list[Verification] = []
    is_quantized = any(op.startswith(_QUANTIZERS) for op in model.graph.op_counts())
    given = options.verify_inputs
    checking = Options(
        verify_inputs=os.path.abspath(given) if isinstance(given, str | os.PathLike) else given and dict(given),
        tolerance=max(options.tolerance or 0, _QUANTIZED_TOLERANCE) if is_quantized else options.tolerance,
    )

    def check(request: GraphRequest | SavedRequest, path: Path) -> None:
        if options.verify is False:
            return
        try:
            verification = worker.call(f"{__name__}:compare", request, path, checking, options=options, started=started)
        except InputError as error:
            raise InputError(f"while the file was verified, {error}. --no-verify skips that") from None
        if verification.failures:
            verification.notes.append(
                "The converted file differs from the model that the converter was given. If that is only rounding, "
                "raise --tolerance. --no-verify skips this check."
            )
            raise VerificationError(verification)
        found.append(verification)

    content = converting.convert(model, origin, options, started, fallback, check)
    if found and not found[-1].checked and not options.verify:
        reasons = [*(output.detail for output in found[-1].outputs), *found[-1].notes, "it has no outputs"]
        warnings.warn(f"the converted file was not verified: {reasons[0]}", OptihostWarning, stacklevel=2)
    return content, found[-1] if found else None


def compare(request: GraphRequest | SavedRequest, path: Path, options: Options) -> Verification:
    """The worker's side of the check."""
    from optihost.runtimes.conversion.as_saved import as_saved_model

    saved = as_saved_model(request)
    options = dataclasses.replace(options, tags=saved.tags, signatures=[saved.signature])
    try:
        return Reference(saved.path, options, timed=False, hard=True).compare(path)
    except InputError as error:
        if options.verify_inputs:  # they are for the original, whose inputs may have been cut, pinned or renamed
            return compare(saved, path, dataclasses.replace(options, verify_inputs=None))
        return Verification(notes=[" ".join(str(error).removeprefix("cannot verify, because ").split())])

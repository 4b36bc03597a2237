"""Runs two models in TensorFlow, with its own optimization off, and compares what they compute."""

import contextlib
import dataclasses
import warnings
from typing import Any

from optihost.errors import InputError, OptihostWarning
from optihost.io.locations import fetch_checkpoint, fetch_model
from optihost.ir.graph.graph import Graph
from optihost.pipeline.options import Options
from optihost.runtimes import Refusal
from optihost.verification import keras_model
from optihost.verification.reference import Reference
from optihost.verification.results import Verification, VerificationError

__all__ = ["Verification", "VerificationError", "check_new_batch", "check_result", "verify"]


def verify(original: Any, other: Any, /, **options: Any) -> Verification:
    """Compare two models: paths, URLs, bytes, GraphDef messages or Graphs. The second may be a `Result`.

    The keywords are those of `optimize`. These matter here: inputs, outputs, preserve, input_shapes, input_values,
    tags, signatures, checkpoint, verify_inputs, tolerance, fast_math, op_libraries, and plugins for their custom ops.
    Raises VerificationError if the models differ or no output can be compared, and InputError if the original
    cannot be run.
    """
    given = Options._of(options)
    with fetch_model(original, given) as first, fetch_model(other, given) as second, contextlib.ExitStack() as stack:
        options["checkpoint"] = stack.enter_context(fetch_checkpoint(options.get("checkpoint")))
        reference = Reference(first, Options._of(options), may_be_pinned=True, hard=True)
        if hasattr(second, "graph") and not isinstance(second, Graph):
            converted = getattr(second, "_converted", None)
            suffix = f".{second._options.target}" if converted else None
            second = stack.enter_context(reference.written(converted or second, suffix))
        verification = _accept(reference.compare(second))
        for each in (first, second):
            keras_model.check(verification, each, given)
        return verification


def check_result(
    source: Any, model: Any, options: Options, suffix: str | None = None, *, required: bool = True
) -> Verification:
    """`verify` for a model that was just optimized from `source` with `options`, and is still in memory.

    `suffix` is that of the model's format, if that is not the source's. A check that nobody asked for is not
    `required`, and only warns if nothing can be compared.
    """
    try:
        with fetch_model(source) as local:
            reference = Reference(local, options, hard=True)
            with reference.written(model, suffix) as written:
                verification = reference.compare(written)
    except InputError as error:
        if required or options.verify_inputs:
            raise
        verification = Verification(notes=[" ".join(str(error).split())])
    if required or verification.checked:
        return _accept(verification)
    reasons = [*(f"{each.name}: {each.detail}" for each in verification.outputs), *verification.notes, "no outputs"]
    warnings.warn(f"nothing was verified ({reasons[0]})", OptihostWarning, stacklevel=2)
    return verification


def check_new_batch(original: Any, resized: Any, options: Options) -> list[str]:
    """Compare a resized model with what it was before, on one example at a time. Returns lines for the report.

    Nothing is compared unless the batch is all that has changed. Raises VerificationError.
    """
    try:
        verification = Reference(original, options, timed=False).compare_new_batch(resized)
    except (Refusal, InputError) as error:
        if options.verify_inputs:  # they may fit only the new shapes
            return check_new_batch(original, resized, dataclasses.replace(options, verify_inputs=None))
        return [f"The new sizes were not compared with the original, which does not run: {error}"]
    if verification.failures:
        raise VerificationError(verification)
    return [each.line().strip() for each in verification.outputs]


def _accept(verification: Verification) -> Verification:
    if verification.status != "passed":
        raise VerificationError(verification)
    return verification

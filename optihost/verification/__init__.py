"""Runs two models in TensorFlow, with its own optimization off, and compares what they compute."""

import contextlib
from typing import Any

from optihost.io.locations import fetch_checkpoint
from optihost.pipeline.task import Task
from optihost.runtimes.fetching import fetch_model
from optihost.verification import keras_model
from optihost.verification.reference import Reference
from optihost.verification.results import Verification, VerificationError

__all__ = ["Verification", "VerificationError", "verify"]


def verify(original: Any, other: Any, /, **options: Any) -> Verification:
    """Compare the outputs of two models, and return a `Verification`. The second may be a `Result`.

    Of the keywords of `optimize`, it heeds those that `optihost verify` has as flags. Raises VerificationError if the
    models differ or no output can be compared, and InputError if the original cannot be run.
    """
    task = Task.of(options)
    with fetch_model(original, task) as first, fetch_model(other, task) as second, contextlib.ExitStack() as stack:
        task = task.variant(checkpoint=stack.enter_context(fetch_checkpoint(task.source.checkpoint)))
        reference = Reference(first, task, may_be_pinned=True, hard=True)
        if hasattr(second, "_model"):
            second = stack.enter_context(reference.written(second._model))
        verification = reference.compare(second)
        if verification.status != "passed":
            raise VerificationError(verification)
        for each in (first, second):
            keras_model.check(verification, each, task)
        return verification

"""Verifying a model that has just been optimized, and is still in memory, against its source."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import outputs
from optihost.models import model as models
from optihost.models.base import Break, Model, Plain
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.verification import keras_model
from optihost.verification.reference import Reference
from optihost.verification.results import Verification, VerificationError

_BISECT = "To find the rewrite at fault, run `optihost bisect` with the same model and flags."


def check(source: Any, model: Model, task: Task, notes: list[str]) -> Verification:
    """Raises VerificationError unless the two agree. `notes` gets the lines for the report."""
    with comparable(source, model, task, notes) as (original, compared):
        reference = Reference(original, compared, hard=True)
        with reference.written(model) as written:
            verification = reference.compare(written)
    if verification.failures:
        verification.notes.append(_BISECT)
    if verification.status != "passed":
        raise VerificationError(verification)
    keras_model.check(verification, source, task)
    notes.extend(verification.lines())
    return verification


@contextlib.contextmanager
def comparable(source: Any, model: Model, task: Task, notes: list[str]) -> Iterator[tuple[Any, Task]]:
    """What to verify against, and the task to call it by. After surgery, the source has another interface."""
    if model.breaks:
        source, task = _check_up_to_last_break(source, model.breaks, task, notes)
    if not isinstance(source, Model) and not any(part.is_altered for part in model.parts):
        yield source, task
        return
    with contextlib.ExitStack() as copies:

        def unoptimized(task: Task) -> Model:
            loaded = models.load(source, task, model.graph._custom_ops)
            loaded.finish(task)
            return loaded

        if isinstance(source, Model):  # a result that is being saved in another format
            yield copies.enter_context((source.copy() if source.format.converter else source).written()), task
            return
        notes.append("The original was given the same cuts, shapes and names, to verify the optimizing.")
        stays_frozen = task.pipeline.freeze and task.output.holds is not outputs.Holds.ANY_MODEL
        surgery = task.variant(freeze=stays_frozen, weights="graph")
        if any(
            isinstance(part, Plain) and part.joined for part in model.parts
        ):  # only a SavedModel has several signatures
            surgery = surgery.variant(freeze=False, output=outputs.AS_READ)
        altered = unoptimized(surgery)
        path, compared = copies.enter_context(altered.written()), altered.remaining(task)
        if task.selection.input_shapes:
            with contextlib.suppress(InputError):  # a cut or a pinned value may need the new shapes
                unresized = copies.enter_context(unoptimized(surgery.variant(input_shapes={})).written())
                notes.extend(_check_new_batch(unresized, path, compared))
        yield path, compared


def _check_up_to_last_break(source: Any, breaks: Sequence[Break], task: Task, notes: list[str]) -> tuple[Model, Task]:
    """Verify each stretch of the run that ends where a plugin changes the interface. Returns where the last one starts.

    Supplied inputs are used for each interface that they fit, and must fit one. Raises VerificationError.
    """
    were_used = False
    for optimizer, before, after, keeps_old in breaks:
        after.finish(task)
        if not keeps_old:
            before.finish(task)
        end = after if keeps_old else before
        with comparable(source, end, task, notes) as (original, compared):
            is_fit = takes_supplied(original, compared)
            compared = compared if is_fit else compared.variant(verify_inputs=None)
            reference = Reference(original, compared, timed=False, hard=True)
            with reference.written(end) as written:
                verification = reference.compare(written)
        if verification.failures:
            verification.notes.append(_BISECT)
            raise VerificationError(verification)
        unchecked = "added outputs, which" if keeps_old else "changed the interface, so its work"
        notes.append(f"{optimizer} {unchecked} could not be compared with the original. All other steps were verified.")
        source, task, were_used = after, after.remaining(task), were_used or is_fit
    if were_used:
        with source.written() as path:
            task = task if takes_supplied(path, task) else task.variant(verify_inputs=None)
    return source, task


def takes_supplied(source: Any, task: Task) -> bool:
    """Whether the user has supplied inputs, and a model takes them."""
    try:
        return bool(task.checks.verify_inputs and Reference(source, task, timed=False).baseline())
    except InputError:
        return False


def _check_new_batch(original: Path, resized: Path, task: Task) -> list[str]:
    """Compare a resized model with what it was before, on one example at a time. Returns lines for the report.

    Nothing is compared unless the batch is all that has changed. Raises VerificationError.
    """
    try:
        verification = Reference(original, task, timed=False).compare_new_batch(resized)
    except (Refusal, InputError) as error:
        if task.checks.verify_inputs:  # they may fit only the new shapes
            return _check_new_batch(original, resized, task.variant(verify_inputs=None))
        return [f"The new sizes were not compared with the original, which does not run: {error}"]
    if verification.failures:
        raise VerificationError(verification)
    return [each.line().strip() for each in verification.outputs]

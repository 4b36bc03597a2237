"""Converting a model, with the check that every converted file gets unless it is turned off.

The file is compared with the model that the converter was given, so that no plugin or lossy step is blamed. That happens
in the converter's worker, which has imported TensorFlow already, and whose runtime may crash.
"""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError, OptihostWarning
from optihost.hooks import Role
from optihost.io import locations
from optihost.io.formats import outputs
from optihost.ir.graph.graph import Graph
from optihost.models import model as models
from optihost.models.base import ConvertedModel, GraphModel, Model
from optihost.models.wording import listed
from optihost.pipeline.item import Item
from optihost.pipeline.reporting.report import PassRecord
from optihost.pipeline.runner import Runner
from optihost.pipeline.task import Task
from optihost.runtimes.conversion import converting, requesting, worker
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.verification.quantizing.converted import quantize
from optihost.verification.reference import Reference
from optihost.verification.results import Verification, VerificationError

_BEFORE_QUANTIZING = 1e-3
"""The float file that a quantizer starts from must leave nearly all of the tolerance to that."""
_DRAWN = "The supplied inputs do not fit the converted file, so drawn ones were used to check the converter's work."


def convert(
    model: Model, task: Task, fallback: Callable[[], Model] | None, item: Item
) -> tuple[ConvertedModel, Verification | None]:
    """The converted file, and what its check found. Raises VerificationError if it gives other values."""
    assert isinstance(model, GraphModel)
    found: list[Verification] = []
    given, tolerance = task.checks.verify_inputs, task.checks.tolerance
    has_ranges = requesting.has_ranges(model.graph)
    if quantizes := task.plan.chosen_for(Role.QUANTIZES):
        tolerance = None if has_ranges else tolerance and min(tolerance, _BEFORE_QUANTIZING)
    elif tolerance is None and task.plan.chosen_for(Role.CALIBRATES):  # it is the converter that rounds the weights
        tolerance = (task.plan.lossiest or (None,))[0]
    if isinstance(given, Mapping):
        given = dict(given)
    elif given and not locations.is_url(given):  # the worker may be in another folder
        given = os.path.abspath(os.path.expanduser(given))
    checking = {"verify_inputs": given or None, "tolerance": tolerance}

    def check(request: GraphRequest | SavedRequest, path: Path) -> None:
        if task.checks.verify is False:
            return
        try:
            verification = worker.call(f"{__name__}:compare", request, path, checking, clock=task.clock)
        except InputError as error:
            raise InputError(f"while the file was verified, {error}. --no-verify skips that") from None
        if verification.failures:
            verification.notes.append(
                "The converted file differs from the model that the converter was given. If that is only rounding, "
                "raise --tolerance. --no-verify skips this check."
            )
            raise VerificationError(verification)
        found.append(verification)

    def complete(request: GraphRequest | SavedRequest, path: Path) -> None:
        check(request, path)
        if quantizes:
            in_float = path.read_bytes() if task.conversion.integer_ends else None
            searching = task
            if has_ranges and task.checks.tolerance is None:  # the check has measured what the model's own steps do
                steps = (output.tolerance or 0.0 for each in found for output in each.outputs)
                searching = task.variant(tolerance=max([(task.plan.lossiest or (0.0,))[0], *steps]))
            quantize(request, path, searching, item, checking["verify_inputs"])
            if in_float is not None and in_float == path.read_bytes():
                raise InputError(f"--integer-ends needs a model in 8 bits, and {item._warnings[-1]}")
            for each in found:
                each.notes.append("These figures are for the float file, before it was quantized.")

    content = converting.convert(model, task, fallback, complete)
    if found and found[-1].checked and not quantizes and not task.checks.verify:
        item.note("In its own runtime, the file gives the answers of the model that the converter was given.")
    if found and _DRAWN in found[-1].notes:
        item.note(_DRAWN)
    if found and not found[-1].checked and not task.checks.verify:
        reasons = [*(output.detail for output in found[-1].outputs), *found[-1].notes, "it has no outputs"]
        warnings.warn(f"the converted file was not verified: {reasons[0]}", OptihostWarning, stacklevel=2)
    return ConvertedModel(model, task.output, content), found[-1] if found else None


def as_exported(source: Any, task: Task, optimized: Graph, passes: Sequence[PassRecord]) -> Callable[[], Model] | None:
    """How to get the model with its pins but with no optimizer's work, unless the user asked for such work."""
    plan, changers = task.plan, {record.name for record in passes if record.status == "changed"}
    has_plugins = any(not plugin.is_builtin and plugin.name in changers for plugin in plan.plugins)
    # An optimizer marks what the converter would get wrong as it was exported, where no test of a node shows that.
    is_repaired = any(node.attrs.get("_is_repaired") for node in optimized.nodes())
    if has_plugins or is_repaired or task.pipeline.enable or task.pipeline.passes is not None:
        return None

    def load() -> Model:
        whole = task.variant(output=outputs.AS_READ, freeze=False)
        model = models.read(source, plan.custom_ops(), whole)
        if model.format is outputs.SAVED_MODEL and not (task.selection.inputs or task.selection.outputs):
            return model.prepare(whole)
        model = model.prepare(task)
        Runner(model.graph, model.interface, plan.options, plan.profile).run_steps(plan.all_for(Role.PRUNES))
        return model

    return load


def compare(request: GraphRequest | SavedRequest, path: Path, options: dict[str, Any]) -> Verification:
    """The worker's side of the check."""
    from optihost.runtimes.conversion.as_saved import as_saved_model

    if request.options.tensorflow_ops:
        from optihost.runtimes.conversion.to_tflite import tensorflow_ops

        if ops := tensorflow_ops(path.read_bytes()):
            return Verification(
                notes=[f"it needs the Flex delegate for {listed(ops, 8)}, and LiteRT's package has none"]
            )
    saved = as_saved_model(request)
    task = Task.of(options | {"tags": saved.tags, "signatures": saved.signatures})
    try:
        reference = Reference(saved.path, task, timed=False, hard=True)
        reference.resets_state = isinstance(request, GraphRequest) and request.may_keep_state
        return reference.compare(path)
    except InputError as error:
        if task.checks.verify_inputs:  # they are for the original, whose inputs may have been cut, pinned or renamed
            verification = compare(request, path, options | {"verify_inputs": None})
            verification.notes.append(_DRAWN)
            return verification
        return Verification(notes=[" ".join(str(error).removeprefix("cannot verify, because ").split())])

"""`Reference`: an original model, run once, to compare any number of others with."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from optihost import runtimes
from optihost.errors import InputError
from optihost.hooks import Role
from optihost.io.formats import outputs
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Value
from optihost.models.base import Model
from optihost.models.signatures import DEFAULT_KEY
from optihost.pipeline.options import Selection
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.runtimes.litert import LiteProgram
from optihost.runtimes.tensorflow import functions, runtime, subjects
from optihost.runtimes.tensorflow.custom_ops import CustomOps
from optihost.runtimes.tensorflow.probes import Probes
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification import batches, steps
from optihost.verification.baseline import Baseline, cannot_run
from optihost.verification.inputs import read_supplied
from optihost.verification.inputs.hard import Rigor
from optihost.verification.judging import is_lossy, rigor_of
from optihost.verification.requests import Request
from optihost.verification.results import OutputCheck, Verification


class Reference:
    def __init__(
        self, source: Any, task: Task, *, may_be_pinned: bool = False, timed: bool = True, hard: bool = False
    ) -> None:
        """With `hard`, the others are also held to the hard inputs and the gradients that the task promises to keep.

        With `may_be_pinned`, nothing is known of how they were made, so the task need not tell all that has changed.
        """
        task = task.planned()
        self._task, self._hard, self._may_be_pinned = task, hard, may_be_pinned
        self._flags: dict[str, Any] = {"may_be_pinned": may_be_pinned, "timed": timed}
        self._supplied = read_supplied(task.checks.verify_inputs)
        self._custom_ops = CustomOps(task)
        with runtime.quiet():
            self._originals = [each.repaired() for each in self._load(source, None)]
        self.resets_state = False
        """Whether a converted file may keep state, because its user resets that before each call."""
        self._with_signatures: dict[Subject, Subject] = {}
        self.baselines: dict[Subject, Baseline] = {}
        self.checkpoint = self._originals[0].checkpoint

    def _rigor(self, *, is_converted: bool = False) -> Rigor:
        return rigor_of(self._task, is_converted=is_converted) if self._hard else Rigor.ORDINARY

    def _load(self, source: Any, checkpoint: str | None) -> list[Subject]:
        if isinstance(source, Graph):
            self._custom_ops.learn(source)
        return [self._custom_ops.runnable(each) for each in subjects.load(source, self._task, checkpoint)]

    def compare(self, source: Any) -> Verification:
        """Raises InputError if nothing of the original runs. A mismatch is in the result."""
        if runtimes.is_converted(source):
            with runtime.quiet():
                return self._compare_converted(source)
        total = Verification()
        refusals: list[Refusal] = []
        with runtime.quiet():
            others = self._load(source, self.checkpoint)
            for original, other in self._pairs(others):
                label = f"the meta graph {'+'.join(original.tags)}"
                if other is None:
                    detail = "the second model does not have it. If that is meant, choose with --tags"
                    total.outputs.append(OutputCheck(name=label, status="failed", detail=detail))
                    continue
                try:
                    part = self._compare_pair(original, other)
                except Refusal as refusal:
                    refusals.append(Refusal(str(refusal), False))
                    detail = f"the original does not load: {refusal}"
                    total.outputs.append(OutputCheck(name=label, status="unchecked", detail=detail))
                    continue
                total._extend(part)
        refusals += [refusal for baseline in self.baselines.values() for _, refusal in baseline.refusals]
        total.notes += self._custom_ops.notes
        if refusals and not total.checked and not any(baseline.requests for baseline in self.baselines.values()):
            raise cannot_run(refusals[0])
        return total

    def _compare_pair(self, original: Subject, other: Subject) -> Verification:
        """Raises Refusal if the original does not load."""
        if paths := self._functions_to_call(original, other):
            if original not in self._with_signatures:
                self._with_signatures[original] = functions.as_signatures(original, paths)
            try:
                original, other = self._with_signatures[original], functions.as_signatures(other, paths)
            except Refusal as refusal:
                detail = f"TensorFlow loads the original's functions, but not these: {refusal}"
                return Verification(outputs=[OutputCheck(name="the model", status="failed", detail=detail)])
        task = self._task
        new_batches = self._new_batches(original, other) if self._may_be_pinned else []
        verification = Verification()
        if all(each.takes_the_old for each in new_batches):
            if original not in self.baselines:
                self.baselines[original] = Baseline(
                    original,
                    other,
                    self._own_selection(original),
                    task,
                    self._supplied,
                    rigor=self._rigor(),
                    **self._flags,
                )
            verification = self.baselines[original].compare(other)
            keeps_gradients = (self._hard or self._may_be_pinned) and not (task.pipeline.freeze or is_lossy(task))
            if keeps_gradients and not self._custom_ops.has_evaluators and verification.status == "passed":
                same = not any(plugin.takes_model for plugin in task.plan.plugins)
                verification._extend(
                    self.baselines[original].compare_gradients(
                        other, is_trainable=not self._may_be_pinned, same_variables=same
                    )
                )
        for each in new_batches:
            verification._extend(batches.compare(original, other, each, task, self._supplied))
        return verification

    def _functions_to_call(self, original: Subject, other: Subject) -> list[tuple[str, ...]]:
        if original.signatures or self._task.selection.outputs or not (original.folder and other.folder):
            return []
        return functions.function_paths(original) if runtime.tensorflow().executing_eagerly() else []

    def _new_batches(self, original: Subject, other: Subject) -> list[batches.NewBatch]:
        try:
            return list(batches.find(original, other, self._own_selection(original)))
        except Refusal:  # the comparison of the values says which model does not load
            return []

    def compare_new_batch(self, source: Any) -> Verification:
        """Only the signatures of a model whose batch size is another than the original's. Raises Refusal."""
        total = Verification()
        with runtime.quiet():
            for original, other in self._pairs(self._load(source, self.checkpoint)):
                for each in self._new_batches(original, other) if other else ():
                    assert other is not None
                    total._extend(batches.compare(original, other, each, self._task, self._supplied))
        return total

    def _compare_converted(self, path: Any) -> Verification:
        try:
            program = runtimes.load_converted(path)
        except Refusal as refusal:
            detail = f"its runtime does not load it: {refusal}"
            return Verification(outputs=[OutputCheck(name="the model", status="failed", detail=detail)])
        if isinstance(program, LiteProgram):
            program.resets_state = self.resets_state or bool(self._task.plan.chosen_for(Role.KEEPS_STATE))
        original = subjects.serving(self._originals)
        shared = [key for key in program.signatures if key in original.signatures]
        # A converter may have fixed sizes that the original leaves open.
        signatures: Sequence[str | None] = program.signatures or (None,)
        shapes = {
            name.removesuffix(":0"): dims
            for signature in signatures
            for name, dims in program.inputs(signature).items()
            if dims is not None
        }
        selection = dataclasses.replace(
            self._task.selection,
            signatures=self._task.selection.signatures or shared or self._default_signature(original),
            input_shapes=shapes | dict(self._task.selection.input_shapes),
        )
        # A quantizer clips a hard input, so that little is left to compare.
        rigor = Rigor.ORDINARY if steps.has_quantizers(original) else self._rigor(is_converted=True)
        return self._alone(original, selection, rigor=rigor).compare_converted(program)

    def _default_signature(self, original: Subject) -> list[str]:
        """What a flat graph is made of, if the user has named no signature."""
        return [DEFAULT_KEY] if DEFAULT_KEY in original.signatures and not self._task.selection.outputs else []

    def baseline(self) -> Baseline:
        """What the original computes as it is served, for comparing with models that run somewhere else."""
        original, selection = subjects.serving(self._originals), self._task.selection
        if self._task.output.holds is not outputs.Holds.GRAPH:
            served = list(original.signatures) if original.folder else []
        else:
            served = self._default_signature(original)
        with runtime.quiet():
            selection = dataclasses.replace(selection, signatures=selection.signatures or served)
            baseline = self._alone(original, selection, batch_sizes=(sizes := self._task.measuring.batch_sizes))
            if sizes and baseline.requests:
                baseline.check_batch_sizes()
        if not baseline.requests:
            raise InputError("the model has no output that can be computed. Name some with --outputs.")
        return baseline

    def first_requests(self) -> tuple[list[Request], list[str]]:
        """Inputs that the original accepts, at each batch size if any is asked for, and remarks. Raises InputError."""
        baseline = self.baseline()
        first = baseline.requests[0]
        sized = [each for each in baseline.requests if each.rows and each.endpoint is first.endpoint]
        return sized or [first], [note for note in baseline.notes if "supplied" in note]

    def _alone(self, original: Subject, selection: Selection, **more: Any) -> Baseline:
        """A baseline whose requests are chosen with no second model to look at."""
        try:
            baseline = Baseline(original, None, selection, self._task, self._supplied, **more, **self._flags)
        except Refusal as refusal:
            raise cannot_run(Refusal(str(refusal), False)) from None
        if baseline.refusals and not baseline.requests:
            raise cannot_run(baseline.refusals[0][1])
        return baseline

    def replay(self, source: Any, probes: Probes) -> Iterator[list[tuple[Value, Array]]]:
        """Make the calls of `compare` on a model that has these probes in it, and give what they saw in each."""
        with runtime.quiet():
            for original, other in self._pairs(self._load(source, self.checkpoint)):
                if other is not None and original in self.baselines:
                    yield from self.baselines[original].replay(other, probes)

    def _own_selection(self, original: Subject) -> Selection:
        """A signature that was asked for need not be in every meta graph."""
        present = [key for key in self._task.selection.signatures if key in original.signatures]
        is_partial = present and len(self._originals) > 1
        return dataclasses.replace(self._task.selection, signatures=present) if is_partial else self._task.selection

    def _pairs(self, others: list[Subject]) -> list[tuple[Subject, Subject | None]]:
        wanted = set(self._task.selection.signatures)
        originals = [each for each in self._originals if wanted & each.signatures.keys()] or self._originals
        if originals[0].folder and others[0].folder:
            return [(each, next((other for other in others if other.tags == each.tags), None)) for each in originals]
        return [(subjects.serving(originals), subjects.serving(others))]

    def written(self, model: Model) -> contextlib.AbstractContextManager[Any]:
        """An optimized model in memory, as something to `compare`."""
        self._custom_ops.learn(model.graph)
        return contextlib.nullcontext(model.graph) if model.format is outputs.GRAPH else model.written()

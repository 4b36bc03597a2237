"""What `Item.quantize` does: the search's back end for a model that stays in TensorFlow.

Each candidate is packaged as the result will be, and runs as in serving, in a process of its own.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from optihost.errors import InputError
from optihost.hooks import Phase, Quantization
from optihost.models import model as models
from optihost.models.base import Model, Part
from optihost.pipeline.item import Item
from optihost.pipeline.runner import Runner, Step
from optihost.pipeline.task import Task
from optihost.pipeline.workers.process import Crashed
from optihost.pipeline.workers.process_state import no_warnings
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.served import Served
from optihost.runtimes.tensorflow import runtime, subjects
from optihost.runtimes.tensorflow.custom_ops import CustomOps
from optihost.verification.quantizing import samples, summary
from optihost.verification.quantizing.search import Candidate, Form


def quantize(
    model: Model, part: Part, task: Task, item: Item, ways: Sequence[Quantization], exclude: Sequence[str]
) -> None:
    with contextlib.ExitStack() as stack:
        try:
            backend = _Backend(model, part, task, ways, stack)
        except Refusal as refusal:
            raise InputError(f"TensorFlow does not run the model on the sample inputs. {refusal}") from None
        choice = summary.choose(backend, item, task, exclude, backend.split.held_out_as)
    if choice.chosen:
        ways[choice.form].rewrite(part.graph, item, choice.chosen)


class _Candidate:
    def __init__(self, path: Path, size: int, task: Task, split: samples.Split) -> None:
        self.size, self._served = size, Served(task.clock.check)
        try:
            self._served.start(path, task, [(each.endpoint, each.values) for each in split.tried], is_original=False)
            self.answers = list(map(_answered, self._served.answers()))
            self._served.choose_timed(split.timed)
        except BaseException as error:
            self.close()
            raise Refusal(str(error)) if isinstance(error, Crashed) else error from None

    def seconds(self) -> float:
        return self._served.latency()

    def close(self) -> None:
        self._served.close()


def _answered(answer: Arrays | Refusal) -> Arrays:
    if isinstance(answer, Refusal):
        raise answer
    return answer


class _Backend:
    def __init__(
        self, model: Model, part: Part, task: Task, ways: Sequence[Quantization], stack: contextlib.ExitStack
    ) -> None:
        self._task, self._ways, self._custom_ops = model.remaining(task), ways, part.graph._custom_ops
        self._index, self._source = list(model.parts).index(part), stack.enter_context(model.written())
        self.forms: Sequence[Form] = [Form(each.name, each.layers, each.unsuited) for each in ways]
        self.original: Candidate = self.candidate(0, frozenset())
        stack.callback(self.original.close)
        self.layout = self.split.layout

    def candidate(self, form: int, chosen: frozenset[str]) -> _Candidate:
        task = self._task
        model = models.load(self._source, task, self._custom_ops)
        part = model.parts[self._index]
        runner = Runner(part.graph, part.interface, task.plan.options, task.plan.profile, clock=task.clock)
        with no_warnings():
            if chosen:
                self._ways[form].rewrite(part.graph, runner.item, chosen)
            runner.run_steps(_last_steps(task, runner.item))
        model.finish(task)
        with model.written() as path:
            if not chosen:
                self._read(path, part)
            return _Candidate(path, model.size(), task.variant(threads=1, tags=self._tags), self.split)

    def _read(self, path: Path, part: Part) -> None:
        custom_ops = CustomOps(self._task)
        custom_ops.learn(part.graph)
        with runtime.quiet():
            subject = subjects.load(path, self._task)[self._index]
            self._tags = subject.tags if subject.folder else None
            self.split = samples.split(custom_ops.runnable(subject), self._task)


def _last_steps(task: Task, item: Item) -> list[Step]:
    """The built-ins that every result goes through in the end, so that the float model is as fast as it would be."""
    steps = task.plan.steps(item.device_types)[0]
    return [step for step in steps if step.is_optional and step.phase is Phase.FINISH]

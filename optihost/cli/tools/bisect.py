"""Finds the first pass, and the first rewrite in it, after which a model no longer verifies."""

import bisect
import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optihost.errors import OptimizerError
from optihost.ir.graph.graph import Graph
from optihost.models import editing
from optihost.models import model as models
from optihost.pipeline.clock import Clock
from optihost.pipeline.reporting.report import PassRecord
from optihost.pipeline.runner import Runner, Step
from optihost.pipeline.task import Task
from optihost.verification.optimized import takes_supplied
from optihost.verification.reference import Reference
from optihost.verification.results import Verification

_log = logging.getLogger("optihost")


@dataclass(frozen=True, kw_only=True)
class Culprit:
    step: Step
    position: int
    """Its number among all the passes that ran, from 1."""
    rewrite: int | None = None
    """Its number in the pass, from 1. None if the pass did not make its changes one by one."""
    rewrites: int = 0
    rule: str = ""
    function: str = ""
    node: str = ""
    before: Graph
    after: Graph
    verification: Verification


@dataclass(frozen=True)
class _Change:
    step: Step
    position: int
    rewrites: int
    graph: Graph


class _Failed(Exception):
    """The model is wrong already, so the run need not go on."""


class _Recorder(Runner):
    """Keeps the graph after each pass that changed it. A copy shares its weights, so this costs little."""

    changes: list[_Change]
    check: Callable[[Step | None], None]
    """Called before a step that takes `model`, and with that step after it has changed more than the graph."""

    def run(self, step: Step, limit: int | None = None) -> PassRecord:
        if step.plugin.takes_model and limit is None:
            self.check(None)
        interface = self.interface
        record = super().run(step, limit)
        if self.interface is not interface:
            self.check(step)
        elif record.status == "changed" and limit is None:
            self.changes.append(_Change(step, len(self.records), self.graph._counter.total, self.graph.copy()))
        return record


class Bisection:
    def __init__(self, source: Any, task: Task) -> None:
        """Optimize the model, keeping each stage. `source` must stay readable while this is in use."""
        self.task = task = task._replace(clock=Clock()).planned()
        plan = task.plan
        self.model = models.load(source, task, plan.custom_ops())
        self.remodeler: str | None = None
        """The plugin that made it fail by changing its variables, if one did."""
        self._copies, self._breaks, self._given = contextlib.ExitStack(), 0, task.checks.verify_inputs
        weakref.finalize(self, self._copies.close)
        self._refer_to(source, task)
        for part in self.model.parts:  # a SavedModel may hold several graphs
            self._runner = _Recorder(part.graph, part.interface, task.pipeline, plan.profile)
            self._runner.changes, self._runner.check = [], self._check
            self._runner.open_model = functools.partial(editing.open_model, self.model, part)
            self._start = part.graph.copy()
            with contextlib.suppress(_Failed):
                plan.run(self._runner)
            self.final = self.verify(part.graph.copy())
            if self.final.failures:
                break

    def _refer_to(self, source: Any, task: Task) -> None:
        task = task.variant(verify_inputs=self._given)
        if any(plugin.takes_model for plugin in task.plan.plugins) and not takes_supplied(source, task):
            task = task.variant(verify_inputs=None)
        self.task, self.reference = task, Reference(source, task, timed=False, hard=True)

    def _check(self, done: Step | None) -> None:
        """Earlier graphs do not fit a model that has other variables or another interface, so the search starts anew."""
        model = self.model
        has_new_interface = len(model.breaks) > self._breaks
        if not has_new_interface or model.breaks[-1].keeps_old:
            with self.reference.written(model) as written:
                if self.reference.compare(written).failures:
                    self.remodeler = done.name if done else None
                    raise _Failed
        if has_new_interface:
            self._breaks = len(model.breaks)
            self._refer_to(self._copies.enter_context(model.written()), model.remaining(self.task))
        if done:
            self._runner.changes, self._start = [], self._runner.graph.copy()

    def use(self, graph: Graph) -> None:
        """Put a stage into the model, to save it or to go on from it."""
        self._runner.graph._use(graph.copy()._store)

    def verify(self, graph: Graph) -> Verification:
        self.use(graph)
        with self.reference.written(self.model) as written:
            return self.reference.compare(written)

    def culprit(self) -> Culprit | None:
        """For a model that fails in the end: what made it fail. None if it fails before any pass has run."""
        changes = self._runner.changes
        stages = [self._start, *(change.graph for change in changes)]
        results = {len(changes): self.final}

        def fails(index: int) -> bool:
            results[index] = self.verify(stages[index])
            label = (
                f"after pass {changes[index - 1].position}, {changes[index - 1].step.name}" if index else "at the start"
            )
            _log.info(f"{label}: {'wrong' if results[index].failures else 'right'}")
            return bool(results[index].failures)

        index = bisect.bisect_left(range(len(changes)), True, key=fails)
        if not index:
            return None
        change = changes[index - 1]
        whole = Culprit(
            step=change.step,
            position=change.position,
            before=stages[index - 1],
            after=stages[index],
            verification=results[index],
        )
        return self._narrow(whole, change.rewrites)

    def _narrow(self, whole: Culprit, total: int) -> Culprit:
        if not total:
            return whole
        found: dict[int, Culprit] = {}

        def fails(limit: int) -> bool:
            self.use(whole.before)
            self._runner.run(dataclasses.replace(whole.step, keep_going=False), limit)
            rule, function, node = self._runner.graph._counter.last or ("", "", "")
            after = self._runner.graph.copy()
            found[limit] = dataclasses.replace(
                whole, rewrite=limit, rewrites=total, rule=rule, function=function, node=node, after=after,
                verification=self.verify(after),
            )  # fmt: skip
            is_wrong = bool(found[limit].verification.failures)
            _log.info(f"after {limit:,} of its {total:,} rewrites: {'wrong' if is_wrong else 'right'}")
            return is_wrong

        try:
            limit = bisect.bisect_left(range(total + 1), True, key=fails)
        except OptimizerError:
            _log.info(f"{whole.step.name} cannot stop halfway. Group its dependent edits with graph.rewrite().")
            return whole
        if not 0 < limit <= total:  # it changes the graph in ways that are not counted, or not the same way twice
            return whole
        return dataclasses.replace(found[limit], before=found[limit - 1].after)

"""Runs optimizers on a graph: one at a time, each result checked, to a bounded fixed point."""

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optihost.errors import Cancelled, EditError, InputError, OptihostError, OptimizerError
from optihost.hooks import Phase
from optihost.ir.graph.contract import Contract, check_nodes
from optihost.ir.graph.counter import RewriteCounter
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface
from optihost.ir.graph.model_editor import Changes, ModelEditor
from optihost.ir.graph.rollback import Moment, reread
from optihost.ir.graph.tally import Tally
from optihost.ops.info import ops_with
from optihost.ops.targets.profile import TargetProfile
from optihost.ops.traits import Trait
from optihost.pipeline.clock import Clock
from optihost.pipeline.item import Item
from optihost.pipeline.options import Pipeline
from optihost.pipeline.plugins import Plugin, explain
from optihost.pipeline.reporting.progress import report_progress
from optihost.pipeline.reporting.report import PassRecord


@dataclass(frozen=True, eq=False)
class Step:
    plugin: Plugin
    options: Any = None
    keep_going: bool = False
    moved_to: Phase | None = None
    """The phase that its `before` or `after` has put it in."""
    is_optional: bool = False
    """A built-in that the user has not named. If it fails, the run goes on without it."""

    @property
    def name(self) -> str:
        return self.plugin.name

    @property
    def phase(self) -> Phase:
        return self.moved_to or self.plugin.phase

    @property
    def repeats(self) -> bool:
        """Its own phase decides that, and not the one that it has been moved to."""
        return self.plugin.phase in (Phase.SIMPLIFY, Phase.LOWER)


class Runner:
    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        options: Pipeline,
        profile: TargetProfile,
        observers: Sequence[Plugin] = (),
        clock: Clock | None = None,
    ) -> None:
        interface.bind(graph)
        self.graph, self.interface, self.options = graph, interface, options
        self.item = Item(graph, interface, options, profile, clock)
        self.records: list[PassRecord] = []
        self.save_failed: Callable[[str, Graph | bytes], Path] | None = None
        """For a dump: it is given the optimizer's name and the graph that failed a check."""
        self.tallies: dict[str, defaultdict[str, Tally]] = {}  # for each plugin that has run, by rule
        self.open_model: Callable[[str], Changes] | None = None
        """Starts the turn of an optimizer that takes `model`, given its name."""
        self._contract = Contract(graph, interface)
        hooks = ("optihost_before_pass", "optihost_after_pass")
        self._observers = {hook: [plugin for plugin in observers if plugin.implements(hook)] for hook in hooks}
        self._changes = 0
        self._snapshot: Moment | None = None  # of the graph as the last pass that changed it has left it
        self._finished_at: dict[Step, int] = {}  # the count of changes at which each step last found nothing to do
        self._calls: dict[Step, int] = {}
        self._histories: dict[Step, dict[tuple[str, str], frozenset[Hashable]]] = {}
        self._visits: dict[Step, dict[Hashable, Any]] = {}

    def run_steps(self, steps: Sequence[Step]) -> None:
        """In order. Those that simplify or lower are repeated together until they find nothing more."""
        in_rounds = [Phase.SIMPLIFY, Phase.LOWER]
        if self.options.passes is None:  # in an order that the user has given, nothing goes back across a rewrite
            in_rounds.append(Phase.REWRITE)
        for together, group in itertools.groupby(steps, lambda step: step.repeats or step.phase in in_rounds):
            if together:
                self._to_fixed_point(list(group))
            else:
                for step in group:
                    self.run(step)
        # The last step's counter leads back to the graph, which would keep the weights until a garbage collection.
        self.graph._counter, self._snapshot = RewriteCounter(), None
        self._visits.clear()
        self.item.check_cancelled()

    def _to_fixed_point(self, steps: list[Step]) -> None:
        """Simplify until nothing changes, before each rewrite and before lowering. Start again if that changed anything."""
        phases = [(phase, list(group)) for phase, group in itertools.groupby(steps, lambda step: step.phase)]
        while any(map(self._is_due, steps)):
            for phase, group in phases:
                if phase is Phase.REWRITE and self._rewrite(group):
                    break
                while any(map(self._is_due, group)):
                    for step in filter(self._is_due, group):
                        self.run(step)
                    if phase is Phase.LOWER:
                        break
        if any(step.repeats and self._finished_at.get(step, 0) < self._changes for step in steps):
            self.item.note(f"No fixed point within {self.options.max_rounds} rounds of: {self._restless(steps)}")

    def _rewrite(self, steps: list[Step]) -> bool:
        """Run steps until one changes the graph. The steps that repeat then have a new graph, and all their rounds again."""
        for step in filter(self._is_due, steps):
            if self.run(step).status == "changed":
                if not step.repeats:
                    self._calls = {other: calls for other, calls in self._calls.items() if not other.repeats}
                return True
        return False

    def _restless(self, steps: list[Step]) -> str:
        """The optimizers that were still changing the graph when the rounds ran out, and not those that only waited."""
        last = {record.name: record for record in self.records}
        names = [step.name for step in steps if step.repeats and last[step.name].status == "changed"]
        return ", ".join(names or [record.name for record in self.records if record.status == "changed"][-1:])

    def _is_due(self, step: Step) -> bool:
        most = self.options.max_rounds if step.repeats else 1
        return self._finished_at.get(step, -1) < self._changes and self._calls.get(step, 0) < most

    def run(self, step: Step, limit: int | None = None) -> PassRecord:
        """Run one optimizer once. With a `limit`, the editor lets only that many rewrites through."""
        graph, item = self.graph, self.item
        item.check_cancelled()
        self._observe("optihost_before_pass", name=step.name)
        started, nodes_before = time.perf_counter(), len(graph)
        report_progress(f"{step.name}: {nodes_before:,} nodes")
        graph._counter = counter = RewriteCounter(item._clock.check, limit)
        counter.figure = item.figure
        counter.history, counter.visits = self._histories.setdefault(step, {}), self._visits.setdefault(step, {})
        if not step.plugin.is_builtin:
            counter.warn = lambda message: item.warn(f"optimizer {step.name!r}: {message}")
            counter.tallies = self.tallies.setdefault(step.name, defaultdict(Tally))
        described = step.plugin.description
        if described.within_profile and (not described.targets or item.target in described.targets):
            counter.profile = item.profile
            counter.keeps_gradients = item.trainable
        changed, error, before = False, None, self._take_snapshot()
        try:
            if _wakes(graph, described.wakes_on):
                changed = self._attempt_on_model(step) if step.plugin.takes_model else self._attempt(step)
        except OptimizerError as failure:
            if not step.keep_going and not (step.is_optional and os.environ.get("OPTIHOST_STRICT", "0") in ("", "0")):
                raise
            before.restore()
            self.tallies.pop(step.name, None)
            error, counter = failure.reason, RewriteCounter()
            item.warn(f"{failure}. It was rolled back.")
        self._calls[step] = self.options.max_rounds if error else self._calls.get(step, 0) + 1
        self._changes += changed
        if changed:
            self._snapshot = None  # it holds the weights that the pass has replaced
        if changed and counter.profile is None:
            item._allow_present_ops()
            self._visits = {step: self._visits[step]}  # the others may have asked the profile
        if not changed:
            self._finished_at[step] = 2**62 if error else self._changes
        record = PassRecord(
            name=step.name,
            phase=step.phase.value,
            status="rolled back" if error else "changed" if changed else "unchanged",
            seconds=time.perf_counter() - started,
            nodes_before=nodes_before,
            nodes_after=len(graph),
            rewrites=dict(counter.counts) or ({step.name: 1} if changed else {}),
            first_rewrites={rule: list(place) for rule, place in counter.first.items()},
            error=error,
        )
        self.records.append(record)
        self._observe("optihost_after_pass", record=record)
        return record

    def _take_snapshot(self) -> Moment:
        """Most passes change nothing, and so share one."""
        if self._snapshot is None or not self._snapshot.is_now:
            self._snapshot = Moment(self.graph)
        return self._snapshot

    def _attempt_on_model(self, step: Step) -> bool:
        """All that it does is one rewrite, because a part of it would leave no model that runs."""
        if self.open_model is None:
            raise OptimizerError(step.name, "it takes `model`, and there is none under --isolate or inside TensorFlow")
        if self.options.serialize_each:
            self._reparse(self.graph.to_bytes())
        with self.graph._rewrite(step.name, ("", "")) as allowed:
            if not allowed:
                return False
            changes = self.open_model(step.name)
            changed = self._attempt(step, changes.editor)
            try:
                interface = changes.commit()
            except (InputError, EditError) as error:
                raise OptimizerError(step.name, str(error)) from None
        if interface is not None:
            self.interface, self._contract = interface, Contract(self.graph, interface)
            self.item._describe(interface)
        return changed or interface is not None

    def _attempt(self, step: Step, model: ModelEditor | None = None) -> bool:
        """Call the hook and check what comes back. Returns whether the graph has changed."""
        graph = self.graph
        if self.options.serialize_each and model is None:  # an editor holds nodes of the graph as it is
            self._reparse(graph.to_bytes())
        before = self._take_snapshot()
        graph._inference.expire()
        given = graph.to_bytes() if "graph_buf" in step.plugin.loaded.arguments else None
        answer = self._call(step, given, model)
        try:
            if isinstance(answer, Graph):
                if answer is not graph and (data := answer.to_bytes()) != graph.to_bytes():
                    self._reparse(data)
            elif isinstance(answer, bytes | bytearray | memoryview):
                if answer != given:
                    self._reparse(bytes(answer))
            elif answer is not None and (given is not None or not isinstance(answer, bool)):
                expected = "None, having edited the graph in place, or a Graph" if given is None else "bytes or None"
                raise InputError(f"it returned a {type(answer).__name__}, where it should return {expected}")
            if before.is_now:
                return False
            self._contract.check(graph)
            if not step.plugin.description.checks_nodes:
                check_nodes(graph, before, step.plugin.is_builtin, graph._counter.warn or self.item.warn)
        except InputError as error:
            raise OptimizerError(step.name, f"{error}{self._dumped(step, answer)}") from None
        # A plugin that only parses and serializes returns other bytes for the same graph, and that is no change.
        return given is None or graph.to_bytes() != given or graph._assigned != before.assigned

    def _dumped(self, step: Step, answer: Any) -> str:
        """Save a graph that has failed a check, if there is a dump, and say where."""
        if self.save_failed is None:
            return ""
        failed = bytes(answer) if isinstance(answer, bytes | bytearray | memoryview) else answer
        try:
            path = self.save_failed(step.name, failed if isinstance(failed, bytes | Graph) else self.graph)
        except InputError:  # a graph with a cycle has no order to be written in
            return ""
        return f" (its graph is in {path})"

    def _call(self, step: Step, given: bytes | None, model: ModelEditor | None) -> Any:
        try:
            return step.plugin.optimize(step.options, graph_buf=given, graph=self.graph, item=self.item, model=model)
        except (Cancelled, OptimizerError):
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) and step.plugin.is_builtin and not step.keep_going:
                raise InputError(f"{step.name}: {error}") from None
            reason = str(error) if isinstance(error, OptihostError) and step.plugin.is_builtin else explain(error)
            raise OptimizerError(step.name, reason) from error

    def _reparse(self, data: bytes) -> None:
        reread(self.graph, data)
        self._contract.check_names(self.graph)
        self.interface.bind(self.graph)

    def _observe(self, hook: str, **arguments: Any) -> None:
        for plugin in self._observers[hook]:
            before = self._take_snapshot()
            try:
                getattr(plugin.hook, hook)(graph=self.graph, item=self.item, **arguments)
            except OptihostError:
                raise
            except (Exception, SystemExit) as error:
                failure = OptimizerError(plugin.name, f"{hook} raised {explain(error)}")
                if not self.options.keep_going:
                    raise failure from error
                self.item.warn(str(failure))
            if not before.is_now:
                raise OptimizerError(plugin.name, f"{hook} changed the graph, which only an optimizer may do")


def _wakes(graph: Graph, wakes_on: Sequence[str | Trait]) -> bool:
    """Whether the graph has something for an optimizer to work on."""
    if not wakes_on or ("functions" in wakes_on and len(graph.functions)):
        return True
    present = graph._ops()
    for each in wakes_on:
        if isinstance(each, str):
            if each in present:
                return True
        elif not present.isdisjoint(ops_with(each)) or any(
            op.name in present and (found := graph.signature(op.name)) and found.traits & each
            for op in graph._custom_ops
        ):
            return True
    return False

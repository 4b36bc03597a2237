"""The one road that every model takes, whichever command or function it comes in by:

resolve the options -> fetch and load -> select and freeze -> optimize -> package -> verify -> write
"""

import contextlib
import dataclasses
import functools
import os
import pkgutil
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optihost.errors import InputError
from optihost.hooks import Role
from optihost.io import locations
from optihost.io.formats import files, outputs, provenance, replacing
from optihost.io.formats.joining import join
from optihost.io.formats.outputs import Format, Holds
from optihost.io.formats.protos import Message
from optihost.ir.graph.graph import Graph
from optihost.models import model as models
from optihost.models.base import Model
from optihost.models.serving import jax
from optihost.pipeline.clock import Clock
from optihost.pipeline.garbage import rarely_collected
from optihost.pipeline.options import RUN_BY_TENSORFLOW
from optihost.pipeline.plan import Plan
from optihost.pipeline.plugins import Plugin
from optihost.pipeline.reporting import rules
from optihost.pipeline.reporting.costs import Costs, Shapes
from optihost.pipeline.reporting.report import Report, Totals, model_name
from optihost.pipeline.runner import Runner
from optihost.pipeline.task import Task
from optihost.runtimes.fetching import fetch

if TYPE_CHECKING:
    from optihost.pipeline.reporting.tuning import Tuning
    from optihost.verification import Verification


def optimize(model: Any, **options: Any) -> "Result":
    """Optimize a model, and return a `Result`. The keywords are the fields of `Options`.

    The model is a path or a URL, as the command takes it, a GraphDef's bytes, a GraphDef or MetaGraphDef message, or a
    `Graph`. It is not changed. Several threads may call this at once.
    """
    return run(model, Task.of(options))


@provenance.tracked()
@rarely_collected()
def run(model: Any, task: Task, make: "Callable[[Any, Task], Result] | None" = None) -> "Result":
    """Fetch the model, and `build` its result. `make` stands in for that, to build it several times or by a script."""
    with contextlib.ExitStack() as copies:
        notes: list[str] = []
        source, task = copies.enter_context(fetch(model, task, notes))
        result = (make or build)(source, task)
        result.report = dataclasses.replace(result.report, model=model_name(model), notes=notes + result.report.notes)
        # In a command, a SavedModel's other files are copied only when it is saved.
        weakref.finalize(result, copies.pop_all().close)
    return result


def build(source: Any, task: Task, script: Callable[[Runner], None] | None = None) -> "Result":
    """From a local model to a result that is ready to be written. A `script` runs its own steps, in place of the plan."""
    observers = _observers(task)
    plan = task.variant(plugins=[*task.pipeline.plugins, *observers], kept_plan=None).plan
    task = task._replace(kept_plan=plan)

    # Load, select and freeze.
    with provenance.reading(mapped=False):
        model = models.read(source, plan.custom_ops(), task)
        before = _totals(model, 0)
        model = models.prepare(model, task)
    prepared_nodes = sum(len(part.graph) for part in model.parts) + sum(each.ops.total() for each in model.skipped)

    # Optimize.
    runners = [
        Runner(part.graph, part.interface, plan.options, plan.profile, plan.plugins, task.clock) for part in model.parts
    ]
    costs = Costs()
    costs.note("before", model.graph, model.main_outputs(), shapes := _supplied_shapes(model, task))
    for runner, part in zip(runners, model.parts, strict=True):
        runner.item._sampler = functools.partial(_samples, model, part, task)
        runner.item._quantizer = functools.partial(_quantize, model, part, task)
        runner.item.has_samples = bool(task.checks.verify_inputs)
        runner.save_failed = next((each.save_failed for each in observers if hasattr(each, "save_failed")), None)
        runner.open_model = functools.partial(_open_model, model, part)
        for line in part.warnings:
            runner.item.warn(line)
        if script is None:
            plan.run(runner)
        else:
            script(runner)

    # Package.
    model.finish(task)
    costs.note("after", model.graph, model.main_outputs(), shapes)
    verification, seconds = None, task.clock.seconds
    if task.output.converter:
        from optihost.verification import conversion

        fallback = conversion.as_exported(source, task, model.graph, runners[0].records)
        model, verification = conversion.convert(model, task, fallback, runners[0].item)
    elif task.pipeline.target not in RUN_BY_TENSORFLOW and (steps := plan.chosen_for(Role.QUANTIZES)):
        runners[0].item.warn(f"{steps[0].name} takes effect only when the result is written as .onnx or .tflite")
    report = _report(model, runners, before, prepared_nodes, seconds, costs, observers)
    report.notes.extend([*_idle_plugins(plan, report), *jax.remarks(model.graph)])

    # Verify.
    if task.checks.verify:
        from optihost.verification import optimized

        verification = optimized.check(source, model, task, report.notes)
    add_warmup_requests(model, task, report.notes)
    result = Result(model, report, task._replace(done=_done(plan, report), imported=plan.imported, kept_plan=None))
    result._note(verification)
    return result


def add_warmup_requests(model: Model, task: Task, notes: list[str]) -> None:
    """If they are asked for. A model of another kind gets them when it is saved as a SavedModel."""
    if task.pipeline.warmup_requests and model.format is outputs.SAVED_MODEL:
        from optihost.models.saved import SavedModel
        from optihost.verification import warmup_requests

        assert isinstance(model, SavedModel)
        warmup_requests.add(model, task, notes)


def _supplied_shapes(model: Model, task: Task) -> Shapes:
    if task.checks.verify_inputs:
        from optihost.verification.inputs import shapes

        with contextlib.suppress(InputError):  # whatever runs the model says what is wrong with them
            return shapes.of_model(task.checks.verify_inputs, model)
    return {}


class Result:
    """An optimized model that has not been written yet.

    It holds its weights and assets, so the original may change or go.
    """

    def __init__(self, model: Model, report: Report, options: Task) -> None:
        self._model, self._task = model, options
        self._provenance = provenance.current()
        for part in model.parts:
            part.graph._provenance = self._provenance
        self.report = report
        self.verification: Verification | None = None
        """The `Verification` if the result was verified, and otherwise None."""
        self.tuning: Tuning | None = None
        """The `Tuning` if the result came from `tune`, and otherwise None."""

    def _note(self, verification: "Verification | None") -> None:
        if verification is not None:
            self.verification = verification
            self.report = dataclasses.replace(self.report, verification=verification.to_dict())

    @property
    def graph(self) -> Graph:
        """The optimized graph. Of several meta graphs, it is the first one's."""
        return self._model.graph

    def to_bytes(self) -> bytes:
        """The model in binary form: a GraphDef, a MetaGraphDef, a SavedModel's saved_model.pb, or a converted file."""
        return join(self._model.pieces())

    def to_proto(self, message_class: Any = None) -> Message:
        """The graph as a GraphDef. Pass `tf.compat.v1.GraphDef` for one of TensorFlow's class."""
        return self.graph.to_proto() if message_class is None else message_class.FromString(self.graph.to_bytes())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, to a path or a URL, in the format that the suffix names. A failure leaves it as it was.

        "-" is standard output, where a SavedModel becomes a GraphDef.
        """
        self._write(path, outputs.for_destination(path))

    def _write(self, destination: str | os.PathLike[str], output: Format) -> None:
        model = self._model
        if output is outputs.AS_READ:
            must_be_file = locations.is_stdout(destination) and model.format is outputs.SAVED_MODEL
            output = outputs.GRAPH if must_be_file else model.format
        self._task.check_fits(output)
        with provenance.applied(self._provenance.with_data() if output.converter else self._provenance):
            is_packaged = not output.converter and output.holds in (Holds.ANY_MODEL, model.format.holds)
            if output is not model.format and not is_packaged:
                with replacing.before_swap(None):
                    model = self._rebuilt(output)._model
            locations.publish(functools.partial(_write_file, model, output), destination)

    def _rebuilt(self, output: Format) -> "Result":
        """The result takes the road again, as the source, with the same settings and checks."""
        task = self._model.remaining(self._task).writing(output)
        # Putting a SavedModel around a graph shows the optimizers nothing new.
        ran = {each.name for each in self.report.passes} if output.holds is Holds.SAVED_MODEL else set()
        clock = Clock(task.checks.deadline, task.checks.cancel)
        return build(self._model, task._replace(clock=clock, done=task.done | ran))


def _write_file(model: Model, output: Format, path: str) -> None:
    if output is model.format or output.encode is None:
        model.save(path)
    else:
        files.write(Path(path), pkgutil.resolve_name(output.encode)(model))


def _done(plan: Plan, report: Report) -> frozenset[str]:
    """What must not run on the result again: the user's plugins, and what has made a change that had to be asked for."""
    ran, changers = ({each.name for each in report.passes if each.status != other} for other in (None, "unchanged"))

    def is_done(plugin: Plugin) -> bool:
        described = plugin.description
        if Role.IDEMPOTENT in described.roles:
            return False
        if plugin.is_builtin:
            return plugin.name in changers and not described.default
        # One for another target still has its turn if a format brings that target.
        return plugin.name in ran or not described.targets or plan.options.target in described.targets

    return frozenset(plugin.name for plugin in plan.plugins if is_done(plugin))


def _observers(task: Task) -> list[Any]:
    if not (task.checks.dump or task.checks.illustrate):
        return []
    from optihost.pipeline.reporting.observers import Dump, Illustrator

    return [
        *([Dump(task.checks.dump, task.checks.dump_text)] if task.checks.dump else []),
        *([Illustrator()] if task.checks.illustrate else []),
    ]


def _open_model(*arguments: Any) -> Any:
    from optihost.models import editing

    return editing.open_model(*arguments)


def _samples(*arguments: Any) -> Any:
    from optihost.verification import calibration

    return calibration.samples(*arguments)


def _quantize(*arguments: Any) -> None:
    from optihost.verification.quantizing import served

    served.quantize(*arguments)


def _report(
    model: Model,
    runners: Sequence[Runner],
    before: Totals,
    prepared_nodes: int,
    seconds: float,
    costs: Costs,
    observers: Sequence[Any],
) -> Report:
    passes = [record for runner in runners for record in runner.records]
    return Report(
        before=dataclasses.replace(before, bytes=model.original_bytes),
        after=_totals(model, model.size()),
        prepared_nodes=prepared_nodes,
        seconds=seconds,
        inputs=list(dict.fromkeys(name for part in model.parts for name in part.interface.inputs)),
        outputs=list(dict.fromkeys(name for part in model.parts for name in part.interface.outputs)),
        passes=passes,
        rules=rules.records(passes, (runner.tallies for runner in runners), before.ops),
        warnings=list(dict.fromkeys(line for runner in runners for line in runner.item._warnings)),
        notes=list(dict.fromkeys([*model.notes, *(line for runner in runners for line in runner.item._notes)])),
        figures={title: figure for runner in runners for title, figure in runner.item._figures.items()},
        _illustrations=[found for each in observers for found in getattr(each, "found", {}).values()],
        _costs=costs,
    )


def _idle_plugins(plan: Plan, report: Report) -> list[str]:
    """A plugin whose pattern never matches, or that needs a setting to do anything, would otherwise pass for a success."""
    ran, acted = ({each.name for each in report.passes if each.status != other} for other in (None, "unchanged"))
    idle = (plugin.name for plugin in plan.plugins if not plugin.is_builtin and plugin.name in ran - acted)
    notes = [f"The plugin {name} ran and changed nothing" for name in idle]
    busy = {plugin.origin for plugin in plan.given if plugin.name in ran}  # a bundle may have a member for each target
    for plugin in plan.plugins:
        described = plugin.description
        if plugin.is_optimizer and not plugin.is_builtin and plugin.origin not in busy:
            if not described.default:
                if plugin in plan.given:
                    notes.append(f"The plugin {plugin.name} did not run: it needs --enable {plugin.name}")
            elif described.targets and plan.options.target not in described.targets:
                notes.append(
                    f"The plugin {plugin.name} did not run: it is for --target {' or '.join(described.targets)}"
                )
            elif described.fast_math and not plan.options.fast_math:
                notes.append(f"The plugin {plugin.name} did not run: it needs --fast-math")
    return notes


def _totals(model: Model, size: int) -> Totals:
    parts = [Totals.of(part.graph, 0) for part in model.parts]
    parts += [Totals(nodes=s.ops.total(), functions=s.functions, bytes=0, ops=s.ops) for s in model.skipped]
    ops = sum((Counter(part.ops) for part in parts), Counter[str]())
    nodes, functions = sum(part.nodes for part in parts), sum(part.functions for part in parts)
    return Totals(nodes=nodes, functions=functions, bytes=size, ops=dict(ops.most_common()))


def demo_model() -> bytes:
    """The small model that scripts/make_demo_model.py builds."""
    return Path(__file__).with_name("demo.pb").read_bytes()

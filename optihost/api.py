"""`optihost.optimize`, and its result."""

import contextlib
import copy
import dataclasses
import functools
import os
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optihost.errors import InputError
from optihost.io import locations
from optihost.io.formats import files, provenance
from optihost.io.formats.joining import join
from optihost.io.formats.protos import Message
from optihost.ir.graph.graph import Graph
from optihost.models import destinations
from optihost.models import model as models
from optihost.models.base import GraphModel, Plain
from optihost.models.model import Model
from optihost.pipeline.interface import Interface
from optihost.pipeline.options import Options
from optihost.pipeline.plan import Plan
from optihost.pipeline.reporting.costs import Costs
from optihost.pipeline.reporting.report import Report, Totals
from optihost.pipeline.runner import Runner

if TYPE_CHECKING:
    from optihost.measuring.tuning.record import Tuning
    from optihost.verification import Verification


class Result:
    """An optimized model. It holds all that it needs, so the original may change or go."""

    def __init__(self, model: Model, report: Report, options: Options, origin: Model | None = None) -> None:
        self._model, self._options, self._origin = model, options, origin or model
        self._converted: bytes | None = None
        self._provenance = provenance.current()
        for part in model.parts:
            part.graph._provenance = self._provenance
        self.report = report
        self.verification: Verification | None = None
        """What `verify=True` found."""
        self.tuning: Tuning | None = None
        """What `tune` tried and chose."""

    @property
    def graph(self) -> Graph:
        """The optimized graph. Of several meta graphs, it is the first one's."""
        return self._model.graph

    @property
    def _suffix(self) -> str:
        """That of a name under which it is saved as the kind of model that it is."""
        return "" if self._model.is_folder else ".pb" if isinstance(self._model, GraphModel) else ".meta"

    def to_bytes(self) -> bytes:
        """The model in binary form: a GraphDef, a MetaGraphDef, a SavedModel's saved_model.pb, or a converted file."""
        return join(self._model.pieces()) if self._converted is None else self._converted

    def to_proto(self, message_class: Any = None) -> Message:
        """The graph as a GraphDef. Pass `tf.compat.v1.GraphDef` for one of TensorFlow's class."""
        return self.graph.to_proto() if message_class is None else message_class.FromString(self.graph.to_bytes())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, to a path or a URL, in the format that the suffix names. A failure leaves it as it was.

        "-" is standard output, where a SavedModel becomes a GraphDef.
        """
        destinations.check_name(path)
        suffix = f".{self._options.target}" if self._converted else ".pb" * self._model.is_folder
        holds_assets = self._converted or destinations.converted_to(path)
        with provenance.applied(self._provenance.with_data() if holds_assets else self._provenance):
            locations.publish(self._save, path, f"model{suffix}")

    def _write_binary(self, path: str) -> None:
        """Write what `to_bytes` gives, whatever the path's suffix says."""
        files.write(Path(path), [self.to_bytes()])

    def _save(self, path: str | os.PathLike[str]) -> None:
        if destinations.is_saved_model(path) and not self._model.is_folder:
            from optihost.models.wrapping import as_saved_model

            wrapped = as_saved_model(self._model, self._options)
            wrapped.finish()
            return wrapped.save(path)
        target = destinations.converted_to(path)
        if target is None:
            is_flattened = not isinstance(self._model, GraphModel) and destinations.is_graph(path)
            return (self._as_graph()[0] if is_flattened else self._model).save(path)
        content = self._converted if target == self._options.target else None
        if content is None:
            from optihost.verification.conversion import convert

            checks = {name: getattr(self._options, name) for name in ("verify_inputs", "tolerance")}
            model, options = self._as_graph(target=target, convert=True, verify=self._options.verify and None, **checks)
            content, _ = convert(model, self._origin, options, None)
        files.write(Path(path), [content])

    def _as_graph(self, **changes: Any) -> tuple[Model, Options]:
        """A copy as one GraphDef. The pins and the plugins have had their turn, so only built-in optimizers run."""
        from optihost.models.saved import MetaModel

        kept = ("inputs", "outputs", "preserve", "signatures", "freeze", "target", "fast_math", "device_type")
        options = _for_conversion(Options(**{name: getattr(self._options, name) for name in kept} | changes))
        model = self._model
        if isinstance(model, MetaModel):
            model = model.copy().to_graph(options)
        else:
            part = copy.copy(model.parts[0])
            assert isinstance(part, Plain)
            part.graph = part.graph.copy()
            model = GraphModel(part, model.original_bytes)
        is_default = self._options.passes is None and not self._options.disable
        _run(model, Plan(options if is_default else dataclasses.replace(options, passes=["prune"])), None)
        return model, options


@provenance.tracked()
def optimize(model: Any, **options: Any) -> Result:
    """Optimize a model. The keywords are the fields of `Options`.

    The model is a path or a URL, as the command takes it, or a GraphDef's bytes or message.
    Raises InputError for a bad model or option, OptimizerError if an optimizer fails, VerificationError if `verify` finds
    a difference, and Cancelled if told to stop.
    """
    started = time.monotonic()
    given = _for_conversion(Options._of(options))
    with contextlib.ExitStack() as copies:
        notes: list[str] = []
        source, given = _fetch(model, given, copies, notes)
        result = _optimize(source, given, started)
        result.report.notes[:0] = notes
        # In a command, a SavedModel's other files are copied only when it is saved.
        weakref.finalize(result, copies.pop_all().close)
    return result


def _fetch(model: Any, given: Options, copies: contextlib.ExitStack, notes: list[str]) -> tuple[Any, Options]:
    """The model as a local source, and the options with a local checkpoint, for as long as `copies` is open."""
    locations.note_model(model)
    locations.note_checkpoint(given.checkpoint)
    source = copies.enter_context(locations.fetch_model(model, given, notes))
    needs_values = given.freeze or given.as_saved_model
    checkpoint = given.checkpoint or (needs_values and locations.implied_checkpoint(model, source)) or None
    given = dataclasses.replace(given, checkpoint=copies.enter_context(locations.fetch_checkpoint(checkpoint)))
    return source, given


def _optimize(source: Any, options: Options, started: float) -> Result:
    observers: list[Any] = []
    illustrations: dict[Any, Any] = {}
    if options.dump or options.illustrate:
        from optihost.pipeline.reporting.observers import Dump, Illustrator

        illustrator = Illustrator()
        observers = [*([Dump(options.dump)] if options.dump else []), *([illustrator] if options.illustrate else [])]
        illustrations = illustrator.found
    plan = Plan(dataclasses.replace(options, plugins=[*options.plugins, *observers]))
    with provenance.reading(mapped=False):
        original = models.read(source, plan.custom_ops(), plan.options)
        before = _totals(original, original.original_bytes)
        loaded = models.prepare(original, plan.options)
    costs = Costs()
    runners = _run(loaded, plan, started, lambda: costs.note("before", loaded.graph, loaded.main_outputs()))
    loaded.finish()
    costs.note("after", loaded.graph, loaded.main_outputs())
    report = Report(
        before=dataclasses.replace(before, bytes=loaded.original_bytes),
        after=_totals(loaded, loaded.size()),
        seconds=time.monotonic() - started,
        inputs=list(dict.fromkeys(name for part in loaded.parts for name in part.interface.inputs)),
        outputs=list(dict.fromkeys(name for part in loaded.parts for name in part.interface.outputs)),
        passes=[record for runner in runners for record in runner.records],
        warnings=list(dict.fromkeys(line for runner in runners for line in runner.item._warnings)),
        notes=list(dict.fromkeys([*loaded.notes, *(line for runner in runners for line in runner.item._notes)])),
        figures={title: figure for runner in runners for title, figure in runner.item._figures.items()},
        _illustrations=list(illustrations.values()),
        _costs=costs,
    )
    report.notes.extend(_idle_plugins(plan, report))
    result = Result(loaded, report, options, original)
    if options.convert:
        from optihost.verification.conversion import convert

        fallback = _as_exported(source, plan, report)
        result._converted, result.verification = convert(loaded, original, options, started, fallback)
        after = dataclasses.replace(report.after, bytes=len(result._converted))
        checked = result.verification and result.verification.to_dict()
        result.report = report = dataclasses.replace(report, after=after, verification=checked or None)
    if options.verify:
        from optihost.verification import check_result, keras_model

        suffix = None if loaded is original else "" if loaded.is_folder else ".pb"
        made, suffix = (loaded, suffix) if result._converted is None else (result._converted, f".{options.target}")
        with _comparable(source, loaded, plan, options, report) as (reference, compared):
            result.verification = check_result(reference, made, compared, suffix)
        keras_model.check(result.verification, source, options)
        report.notes.extend(result.verification.lines())
        result.report = dataclasses.replace(report, verification=result.verification.to_dict())
    return result


def _for_conversion(options: Options) -> Options:
    """Fail early if the converter is missing. It will say for itself what it rejects, so nothing has to guess."""
    if not options.convert:
        return options
    from optihost.runtimes.conversion.converting import require

    require(options.target)
    is_named = options.passes is not None or "check_target" in options.enable
    return options if is_named else dataclasses.replace(options, disable=[*options.disable, "check_target"])


def _as_exported(source: Any, plan: Plan, report: Report) -> Callable[[], Model] | None:
    """How to get the model with its pins but with no optimizer's work, unless the user asked for such work."""
    options = plan.options
    changers = {record.name for record in report.passes if record.status == "changed"}
    has_plugins = any(not plugin.is_builtin and plugin.name in changers for plugin in plan.plugins)
    # tf2onnx would convert such a loop as it was exported, and get it wrong.
    is_repaired = any("append_to_list" in record.rewrites for record in report.passes)
    if has_plugins or is_repaired or options.enable or options.passes is not None:
        return None

    def load() -> Model:
        is_cut = bool(options.inputs or options.outputs)
        model = models.read(
            source, plan.custom_ops(), Options(follow_links=options.follow_links, checkpoint=options.checkpoint)
        )
        if model.is_folder and not is_cut:
            return model.prepare(dataclasses.replace(options, convert=False, as_graph=False, freeze=False))
        model = model.prepare(options)
        _run(model, Plan(Options(passes=["prune"])), None)
        return model

    return load


def _run(model: Model, plan: Plan, started: float | None, on_bound: Callable[[], None] = lambda: None) -> list[Runner]:
    runners = [Runner(part.graph, part.interface, plan.options, plan.plugins, started) for part in model.parts]
    on_bound()
    for runner, part in zip(runners, model.parts, strict=True):
        runner.item._sampler = functools.partial(_samples, model, part, plan.options)
        for line in part.warnings:
            runner.item.warn(line)
        runner.run_plan(plan)
    return runners


def _samples(*arguments: Any) -> Any:
    from optihost.verification import calibration

    return calibration.samples(*arguments)


@contextlib.contextmanager
def _comparable(
    source: Any, loaded: Model, plan: Plan, options: Options, report: Report
) -> Iterator[tuple[Any, Options]]:
    """What to verify against, and with which options. After surgery, the original no longer has the result's interface."""
    if not any(part.is_altered for part in loaded.parts):
        yield source, options
        return
    report.notes.append("The original was given the same cuts, shapes and names, to verify the optimizing.")
    is_graph = isinstance(loaded, GraphModel)
    stays_frozen = options.freeze and (is_graph or options.as_saved_model)
    surgery = dataclasses.replace(options, freeze=stays_frozen, weights="graph")
    model = models.load(source, surgery, plan.custom_ops())
    model.finish()
    ends = model.interface if is_graph else Interface() if options.as_saved_model else options
    names: dict[str, Any] = {"inputs": ends.inputs, "outputs": ends.outputs, "preserve": ends.preserve}
    cleared: dict[str, Any] = {"input_values": {}, "input_shapes": {}, "rename": {}}
    cleared |= {"tags": None, "signatures": (), "checkpoint": None} if is_graph else {}
    with tempfile.TemporaryDirectory(prefix="optihost-") as folder:
        name = "model.pb" if is_graph else "model" if model.is_folder else "model.meta"
        model.save(path := os.path.join(folder, name))
        compared = dataclasses.replace(options, **(names | cleared))
        if options.input_shapes:
            from optihost.verification import check_new_batch

            with contextlib.suppress(InputError):  # a cut or a pinned value may need the new shapes
                model = models.load(source, dataclasses.replace(surgery, input_shapes={}), plan.custom_ops())
                model.finish()
                model.save(unresized := os.path.join(folder, f"unresized_{name}"))
                report.notes.extend(check_new_batch(unresized, path, compared))
        yield path, compared


def _idle_plugins(plan: Plan, report: Report) -> list[str]:
    """A plugin whose pattern never matches, or that needs a setting to do anything, would otherwise pass for a success."""
    ran, acted = ({each.name for each in report.passes if each.status != other} for other in (None, "unchanged"))
    idle = (plugin.name for plugin in plan.plugins if not plugin.is_builtin and plugin.name in ran - acted)
    return [f"The plugin {name} ran and changed nothing" for name in idle]


def _totals(model: Model, size: int) -> Totals:
    parts = [Totals.of(part.graph, 0) for part in model.parts]
    parts += [Totals(nodes=s.ops.total(), functions=s.functions, bytes=0, ops=s.ops) for s in model.skipped]
    ops = sum((Counter(part.ops) for part in parts), Counter[str]())
    nodes, functions = sum(part.nodes for part in parts), sum(part.functions for part in parts)
    return Totals(nodes=nodes, functions=functions, bytes=size, ops=dict(ops.most_common()))


def demo_model() -> bytes:
    """The small model that scripts/make_demo_model.py builds."""
    return Path(__file__).with_name("demo.pb").read_bytes()

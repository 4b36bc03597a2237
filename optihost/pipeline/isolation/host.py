"""The host's side of `--isolate`: stand-ins for Python plugins that are imported and run only in a worker."""

import dataclasses
import functools
import os
import pickle
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from optihost.errors import EditError, InputError, OptimizerError
from optihost.hooks import Alternative
from optihost.ir.graph import references
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Value
from optihost.ops.custom import CustomOp
from optihost.ops.facts import Symbol
from optihost.ops.registry import Unfoldable
from optihost.patterns import Rule
from optihost.pipeline import plugins
from optihost.pipeline.isolation import pickling
from optihost.pipeline.isolation.guest import PARTS, Address, Declaration, Outcome, Situation, Source
from optihost.pipeline.item import Item
from optihost.pipeline.plugins import Plugin
from optihost.pipeline.reporting.report import PassRecord, Report
from optihost.pipeline.workers.process import Crashed, Worker


class Isolation:
    """One run's isolated plugins. They share a worker, so that each sees the others' custom ops."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._worker = Worker()
        self._loaded = 0

    def close(self) -> None:
        self._worker.close()

    def load(self, given: Any) -> list[Plugin]:
        if isinstance(given, str | os.PathLike):
            source = Source(
                self._loaded, "text", os.fspath(given) if isinstance(given, str) else os.path.abspath(given)
            )
        else:
            here = plugins.load(given)
            if not any(plugin.is_optimizer for plugin in here):
                return here  # an object that only observes is there to collect things in this process
            source = self._source_of(given)
        source = source._replace(name=plugins.name_of(given))
        self._loaded += 1
        try:
            declarations: list[Declaration] = self._worker.call(
                self._check, "optihost.pipeline.isolation.guest:declarations", source
            )
        except Crashed as crash:
            raise OptimizerError(source.name, f"while it was being imported, {crash}") from None
        return [
            _Remote(self._worker, Address(source, index), each, self._check) for index, each in enumerate(declarations)
        ]

    def _source_of(self, given: Any) -> Source:
        try:
            if isinstance(given, types.ModuleType):
                if given.__name__ == "__main__" or not getattr(given, "__file__", None):
                    raise pickle.PicklingError("it is not a module that can be imported")
                return Source(self._loaded, "text", given.__name__ if given.__package__ else given.__file__)
            if isinstance(given, Rule):
                return Source(self._loaded, "name", f"{given._function.__module__}:{given._function.__qualname__}")
            return Source(self._loaded, "pickle", pickle.dumps(given))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"plugin {plugins.name_of(given)!r} cannot be sent to a worker process: {error}. "
                "To isolate it, put it in a file or a module."
            ) from None


class _Remote(Plugin):
    def __init__(self, worker: Worker, address: Address, declaration: Declaration, check: Callable[[], None]) -> None:
        self._worker, self._address, self._check = worker, address, check
        hooks = {
            "optihost_describe": lambda: declaration.description,
            "optihost_optimize": self._optimize,
            "optihost_ops": lambda: [self._adopt(op) for op in declaration.ops],
            "optihost_targets": lambda: declaration.targets,
            "optihost_alternatives": self._alternatives,
            "optihost_before_pass": self._before,
            "optihost_after_pass": self._after,
        }
        holder = types.ModuleType("plugin", "")
        vars(holder).update({name: hooks[name] for name in hooks.keys() & {"optihost_describe", *declaration.hooks}})
        super().__init__(holder, str(declaration.description.name), declaration.origin)

    def configure(self, values: Mapping[str, Any]) -> Any:
        """The options class lives in the worker, so the values are checked there and travel as they were given."""
        self._call(self._check, "configure", dict(values))
        return dict(values)

    def _call(self, check: Callable[[], None], function: str, *arguments: Any) -> Any:
        try:
            return self._worker.call(check, f"optihost.pipeline.isolation.guest:{function}", self._address, *arguments)
        except Crashed as crash:
            raise OptimizerError(self.name, str(crash)) from None

    def _run(self, function: str, graph_buf: bytes, graph: Graph, item: Item, *arguments: Any) -> Outcome:
        ops = [_portable(op) for op in graph._custom_ops]
        # The worker gets what an item shows. A failure is for this side to roll back.
        options = dataclasses.replace(item._options, plugins=(), settings={}, keep_going=False, serialize_each=False)
        situation = Situation(
            graph_buf, ops, item._interface, options, item.profile, item.device_types, item.seconds_left
        )
        outcome: Outcome = self._call(item.check_cancelled, function, situation, *arguments)
        for message in outcome.warnings:
            item.warn(message)
        for message in outcome.notes:
            item.note(message)
        item._figures |= outcome.figures
        for message, category, file, line in outcome.python_warnings:
            warnings.warn_explicit(message, category, file, line)
        if outcome.error is not None:
            item.check_cancelled()
            raise outcome.error
        return outcome

    def _optimize(self, graph_buf: bytes, graph: Graph, item: Item, options: Any) -> bytes | None:
        outcome = self._run("optimize", graph_buf, graph, item, options or {}, graph._counter.limit)
        vars(graph._counter).update(outcome.counted)
        assert graph._counter.tallies is not None
        graph._counter.tallies.update(outcome.tallies)
        return outcome.graph_buf

    def _alternatives(self, graph: Graph, item: Item, report: Report) -> list[Alternative]:
        return self._run("alternatives", graph.to_bytes(), graph, item, report).alternatives

    def _before(self, name: str, graph: Graph, item: Item) -> None:
        self._observe(graph, item, "optihost_before_pass", {"name": name})

    def _after(self, record: PassRecord, graph: Graph, item: Item) -> None:
        self._observe(graph, item, "optihost_after_pass", {"record": record})

    def _observe(self, graph: Graph, item: Item, hook: str, arguments: dict[str, Any]) -> None:
        try:
            self._run("observe", graph.to_bytes(), graph, item, hook, arguments)
        except OptimizerError as failure:
            if not item._options.keep_going:
                raise
            item.warn(str(failure))

    def _adopt(self, op: CustomOp) -> CustomOp:
        """The op with each of its functions, which the worker has left as True, standing for a call to the worker."""
        parts: dict[str, Any] = {
            part: _Part(self._address, op.name, part, functools.partial(self._call, self._check))
            for part in PARTS
            if getattr(op, part)
        }
        return dataclasses.replace(op, **parts)


@dataclasses.dataclass(frozen=True)
class _Part:
    address: Address
    op: str
    part: str
    call: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        if self.part == "reference":
            return self._build(*arguments)
        symbols: list[Symbol] = []
        answer = self.call("apply", self.op, self.part, pickling.pack(arguments, symbols))
        if answer is None:
            raise Unfoldable
        return pickling.unpack(answer, symbols)

    def _build(self, build: Builder, attrs: Mapping[str, Any], *inputs: Value) -> list[Value]:
        """A builder cannot travel, so the worker builds the reference in a graph of its own, which is copied here."""
        data, failure = self.call("example", self.op, pickling.pack((attrs, *(value.fact for value in inputs)), []))
        if failure:
            raise EditError(failure)
        return references.copy_example(Graph(data, build.graph._custom_ops), build, inputs)


def _portable(op: CustomOp) -> CustomOp | tuple[Address, str]:
    """A custom op as the worker can get it: from the plugin that it has loaded, or else as much as can be pickled."""
    for part in (op.shape, op.evaluate, op.reference, op.cost):
        if isinstance(part, _Part):
            return part.address, op.name
    try:
        is_sendable = b"__main__" not in pickle.dumps(op)
    except (pickle.PicklingError, TypeError, AttributeError):
        is_sendable = False
    return op if is_sendable else dataclasses.replace(op, shape=None, evaluate=None, reference=None, cost=None)

"""The worker's side of `--isolate`, and the messages that pass between it and the host."""

import contextlib
import dataclasses
import functools
import pickle
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from optihost.errors import Cancelled, InputError, OptihostError, OptihostWarning, OptimizerError
from optihost.hooks import Alternative, Optimizer
from optihost.ir.analysis.rules import _REFUSALS
from optihost.ir.graph import references
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface
from optihost.ir.graph.tally import Tally
from optihost.ops.custom import CustomOp
from optihost.ops.facts import Symbol
from optihost.ops.targets.profile import TargetProfile
from optihost.pipeline import plugins
from optihost.pipeline.clock import Clock
from optihost.pipeline.isolation import pickling
from optihost.pipeline.options import Pipeline
from optihost.pipeline.plugins import Plugin, explain
from optihost.pipeline.reporting.report import Report
from optihost.pipeline.runner import Runner, Step

PARTS = ("shape", "evaluate", "reference", "cost")
"""The fields of a CustomOp that are functions."""


class Source(NamedTuple):
    """How to load a plugin. It comes with every request, so that a worker that was started again needs no past."""

    serial: int
    kind: str
    content: Any
    name: str = ""


class Address(NamedTuple):
    source: Source
    member: int


class Declaration(NamedTuple):
    description: Optimizer
    origin: str
    hooks: list[str]
    ops: list[CustomOp]
    targets: list[TargetProfile]


class Situation(NamedTuple):
    graph_buf: bytes
    ops: list[CustomOp | tuple[Address, str]]
    interface: Interface
    options: Pipeline
    profile: TargetProfile
    device_types: frozenset[str]
    seconds_left: float | None


@dataclasses.dataclass
class Outcome:
    graph_buf: bytes | None = None
    counted: dict[str, Any] = dataclasses.field(default_factory=dict)
    tallies: dict[str, Tally] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    python_warnings: list[tuple[str, type[Warning], str, int]] = dataclasses.field(default_factory=list)
    alternatives: list[Alternative] = dataclasses.field(default_factory=list)
    error: OptihostError | None = None


@functools.cache
def _load(source: Source) -> list[Plugin]:
    if source.kind == "text":
        return [plugin.loaded for plugin in plugins.load(source.content, name=source.name)]
    try:
        given = (pickle.loads if source.kind == "pickle" else pkgutil.resolve_name)(source.content)
    except Exception as error:
        raise InputError(
            f"plugin {source.name!r} cannot be sent to a worker process: {explain(error)}. "
            "To isolate it, put it in a file or a module."
        ) from None
    return [plugin.loaded for plugin in plugins.load(given)]


def _plugin(address: Address) -> Plugin:
    return _load(address.source)[address.member]


@functools.cache
def _ops(address: Address) -> dict[str, CustomOp]:
    return {op.name: op for op in _plugin(address).custom_ops()}


def declarations(source: Source) -> list[Declaration]:
    found = []
    for member, plugin in enumerate(_load(source)):
        ops = []
        for op in _ops(Address(source, member)).values():
            has: dict[str, Any] = {part: getattr(op, part) and True for part in PARTS}
            ops.append(CustomOp(**{**vars(op), **has}))
        hooks = [hook for hook in vars(plugin.hook) if plugin.implements(hook)]
        described = dataclasses.replace(plugin.description, options=None, phase=plugin.phase)
        found.append(Declaration(described, plugin.origin, hooks, ops, plugin.targets()))
    return found


def configure(address: Address, values: dict[str, Any]) -> None:
    _plugin(address).configure(values)


def apply(address: Address, op: str, part: str, arguments: bytes) -> bytes | None:
    """A custom op's shape or value, or None if it has none for these inputs."""
    symbols: list[Symbol] = []
    try:
        return pickling.pack(getattr(_ops(address)[op], part)(*pickling.unpack(arguments, symbols)), symbols)
    except _REFUSALS:
        return None
    except Exception as error:
        raise OptimizerError(_plugin(address).name, f"the {part} function of {op} raised {explain(error)}") from error


def example(address: Address, op: str, arguments: bytes) -> tuple[bytes, str]:
    """A custom op's reference as a graph, or else why there is none for these inputs."""
    attrs, *facts = pickling.unpack(arguments, [])
    others = [other for other in _ops(address).values() if other.name != op]
    try:
        return references.example(_ops(address)[op], others, attrs, facts).to_bytes(), ""
    except Exception as error:
        return b"", explain(error)


@contextlib.contextmanager
def _running(situation: Situation, outcome: Outcome, observers: list[Plugin]) -> Iterator[Runner]:
    ops = [op if isinstance(op, CustomOp) else _ops(op[0])[op[1]] for op in situation.ops]
    clock = Clock(situation.seconds_left)
    runner = Runner(
        Graph(situation.graph_buf, ops), situation.interface, situation.options, situation.profile, observers, clock
    )
    runner.item.device_types = situation.device_types
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield runner
        except (Cancelled, OptimizerError) as error:
            outcome.error = error
    outcome.warnings, outcome.notes, outcome.figures = runner.item._warnings, runner.item._notes, runner.item._figures
    for each in caught:
        if each.category is not OptihostWarning or str(each.message) not in outcome.warnings:
            category = next(
                kind for kind in each.category.__mro__ if kind.__module__ in ("builtins", "optihost.errors")
            )
            outcome.python_warnings.append((str(each.message), category, each.filename, each.lineno))


def optimize(address: Address, situation: Situation, values: dict[str, Any], limit: int | None) -> Outcome:
    plugin, outcome = _plugin(address), Outcome()
    with _running(situation, outcome, []) as runner:
        if runner.run(Step(plugin, plugin.configure(values)), limit).status == "changed":
            outcome.graph_buf = runner.graph.to_bytes()
        outcome.counted = {name: getattr(runner.graph._counter, name) for name in ("total", "counts", "first", "last")}
        outcome.tallies = runner.tallies[plugin.name]
    return outcome


def alternatives(address: Address, situation: Situation, report: Report) -> Outcome:
    plugin, outcome = _plugin(address), Outcome()
    with _running(situation, outcome, []) as runner:
        outcome.alternatives = plugin.alternatives(runner.graph, runner.item, report)
    return outcome


def observe(address: Address, situation: Situation, hook: str, arguments: dict[str, Any]) -> Outcome:
    outcome = Outcome()
    with _running(situation, outcome, [_plugin(address)]) as runner:
        runner._observe(hook, **arguments)
    return outcome

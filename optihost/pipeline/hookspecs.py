"""The hooks that a plugin may implement."""

from collections.abc import Iterable
from typing import Any

import pluggy

from optihost.hooks import Alternative, Optimizer
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.model_editor import ModelEditor
from optihost.ops.custom import CustomOp
from optihost.ops.targets.profile import TargetProfile
from optihost.pipeline.item import Item
from optihost.pipeline.reporting.report import PassRecord, Report

hookspec = pluggy.HookspecMarker("optihost")


@hookspec(firstresult=True)
def optihost_optimize(
    graph_buf: bytes, graph: Graph, item: Item, options: Any, model: ModelEditor
) -> bytes | Graph | None:
    """Optimize the graph. Take only the arguments that you need.

    With `graph_buf`, a binary GraphDef, return the new one, or None for no change. With `graph`, edit it in place,
    or return another `Graph` to take its place. Taking `model` declares that it may change the model's inputs,
    outputs and variables.
    """


@hookspec(firstresult=True)
def optihost_describe() -> Optimizer | None:
    """Give this plugin's optimizer a name, a phase, options and conditions."""


@hookspec(firstresult=True)
def optihost_ops() -> Iterable[CustomOp] | None:
    """Declare custom ops."""


@hookspec(firstresult=True)
def optihost_targets() -> Iterable[TargetProfile] | None:
    """Add targets, for `--target` to name."""


@hookspec(firstresult=True)
def optihost_plugins(only_default: bool, target: str) -> Iterable[Any] | None:
    """Bundle further plugins: modules, objects, functions, or descriptions that name their `module`."""


@hookspec(firstresult=True)
def optihost_alternatives(graph: Graph, item: Item, report: Report) -> Iterable[Alternative] | None:
    """Offer `tune` other ways to optimize a model. The graph and the report are those of the default way."""


@hookspec
def optihost_before_pass(name: str, graph: Graph, item: Item) -> None:
    """Observe the graph before an optimizer runs. An observer may not change it."""


@hookspec
def optihost_after_pass(record: PassRecord, graph: Graph, item: Item) -> None:
    """Observe the graph after an optimizer has run and its result has been checked."""

"""Optimizers that are imported only when a graph has something for them to work on."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from optihost import Graph, Item, Trait, ops_with

from .schedule import scheduled

FUNCTIONS = "functions"
"""As a trigger: the graph has a library."""

TRIGGERS: dict[str, tuple[str | Trait, ...]] = {
    "algebra.simplify_casts": ("Cast", "Bitcast"),
    "algebra.simplify_logic": ("Equal", "NotEqual", "Greater", "LogicalAnd", "LogicalOr", "LogicalNot", Trait.SELECT),
    "algebra.simplify_spectra": ("Sqrt", "ComplexAbs", "RFFT"),
    "batching.simplify_features": ("SelectV2", "SparseFillEmptyRows", "SparseToDense"),
    "control_flow.fold_branches": (Trait.SWITCH, Trait.CONDITIONAL),
    "control_flow.raise_control_flow": (Trait.MERGE,),
    "control_flow.repair_frozen_references": (
        *("RefSwitch", "RefMerge", "RefEnter", "RefExit", "RefNextIteration", "RefIdentity"),
        *("Assign", "AssignAdd", "AssignSub"),
    ),
    "control_flow.simplify_loops": ("LoopCond", Trait.WHILE),
    "functions.inline_functions": (FUNCTIONS,),
    "functions.merge_functions": (FUNCTIONS,),
    "functions.trim_functions": (FUNCTIONS,),
    "layout.delay_repeats": ("Tile", "BroadcastTo"),
    "layout.simplify_concats": (Trait.CONCAT, "Pack"),
    "layout.simplify_transposes": (Trait.TRANSPOSE,),
    "linear.absorb_padding": (Trait.CONVOLUTION,),
    "linear.flatten_atrous": ("BatchToSpaceND",),
    "linear.hoist_strides": ("Conv2D",),
    "linear.keep_groups_unfused": ("Conv2D",),
    "linear.resize_first": ("ResizeBilinear",),
    "linear.split_products": ("Tile", "BroadcastTo"),
    "linear.use_depthwise": ("Conv2D",),
    "recurrent.choose_implementations": (FUNCTIONS,),
    "recurrent.fuse_lstms": ("LoopCond", Trait.WHILE),
    "recurrent.hoist_invariants": (Trait.WHILE,),
    "recurrent.streamline_loops": ("LoopCond", Trait.WHILE),
}
"""For each of them, the ops and traits of which a graph needs one for it to do anything."""


def trigger_ops(name: str) -> frozenset[str]:
    named = [each for each in TRIGGERS[name] if each != FUNCTIONS]
    return frozenset().union(*(ops_with(each) if isinstance(each, Trait) else [each] for each in named))


class OnDemand:
    """A plugin that takes an optimizer's place in a run that gives it no settings and declares no custom op."""

    def __init__(self, name: str) -> None:
        self.__name__ = f"{__package__}.{name}"
        self._ops, self._needs_functions = trigger_ops(name), FUNCTIONS in TRIGGERS[name]
        self.optihost_describe = scheduled(name)

    def optihost_optimize(self, graph: Graph, item: Item) -> None:
        if len(graph.functions if self._needs_functions else graph.rows(*self._ops)):
            optimize, parameters, options = _load(self.__name__)
            given = {"graph": graph, "item": item, "options": options}
            optimize(*[given[name] for name in parameters])


@functools.cache
def _load(module_name: str) -> tuple[Callable[..., None], tuple[str, ...], Any]:
    """An optimizer's hook, the names of its parameters, and its default options."""
    module = importlib.import_module(module_name)
    options = module.optihost_describe().options
    return (
        module.optihost_optimize,
        tuple(inspect.signature(module.optihost_optimize).parameters),
        options and options(),
    )

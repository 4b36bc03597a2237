"""Freezes and folds in turn. A frozen flag decides a branch, and what only the dead branch wrote can then be frozen."""

from collections.abc import Callable
from typing import Any

from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.tensors import Tensor
from optihost.models import collections
from optihost.models.freezing import dropped_tables
from optihost.models.freezing.account import Account
from optihost.models.freezing.dropped_tables import Uses
from optihost.models.freezing.freezer import Freezer, Leftovers
from optihost.models.freezing.handles import WRITES
from optihost.models.meta_graph import MetaGraph
from optihost.models.simplifying import simplify
from optihost.ops.traits import Trait
from optihost.pipeline.task import Task

# The optimizers that find a predicate's value and remove what it rules out. None of them loses digits.
_DECIDING = (
    *("prune", "remove_controls", "remove_identities", "simplify_logic", "fold_branches"),
    *("inline_functions", "trim_functions", "fold_constants"),
)
# It finds a batch norm's moving statistics through their updates, which freezing drops.
_ON_UPDATES = "remove_training"


def freeze(
    meta: MetaGraph,
    checkpoint: Checkpoint | None,
    task: Task,
    dropped: Callable[[MetaGraph], Uses | None] = lambda meta: None,
    *,
    to_checkpoint: bool = False,
) -> Leftovers:
    """`dropped` gives what the signatures used that the model no longer has.

    With `to_checkpoint`, the large constants will go back into a checkpoint once they are optimized.
    """
    account = Account()
    if _ON_UPDATES in (*task.pipeline.enable, *(task.pipeline.passes or ())):
        _run(meta, task, [_ON_UPDATES])
    leftovers = Freezer(meta, checkpoint, to_checkpoint, account).run()
    while account.state and _has_branches(meta) and _fold(meta, task):
        state = len(account.state)
        checkpoint = _revised(checkpoint, leftovers)
        leftovers = Freezer(meta, checkpoint, to_checkpoint, account).run()
        if len(account.state) == state:
            break
    if (uses := dropped(meta)) and dropped_tables.drop(meta, uses):
        leftovers = Freezer(meta, _revised(checkpoint, leftovers), to_checkpoint, account).run()
    meta.notes += account.lines()
    return leftovers


def _revised(checkpoint: Checkpoint | None, leftovers: Leftovers) -> Checkpoint | None:
    """The checkpoint as the next round must see it."""
    if leftovers.object_graph:
        return Revision(checkpoint, leftovers.keys, {OBJECT_GRAPH_KEY: Tensor(leftovers.object_graph)})
    return None if checkpoint is None else Revision(checkpoint, leftovers.keys, {})


def _has_branches(meta: MetaGraph) -> bool:
    graph = meta.graph
    has_switch = any((found := graph.signature(op)) and Trait.SWITCH in found.traits for op in graph.op_counts())
    return has_switch or any(node.call and node.call.selector for node in graph.call_graph.nodes)


def _forget_updates(meta: MetaGraph) -> None:
    """A collection such as `update_ops` would keep a write alive, and with it the dead branch that it is in."""

    def is_wanted(key: str, entry: Any) -> bool:
        names = collections.nodes_of(entry, meta.graph) if isinstance(entry, str) else []
        return key in collections.INITIALIZERS or not any(meta.graph[name].op in WRITES for name in names)

    collections.keep(meta.proto, is_wanted)


def _fold(meta: MetaGraph, task: Task) -> bool:
    """Run those of the deciding optimizers that the user has not turned off. Returns whether the graph has changed."""
    pipeline = task.pipeline
    allowed = _DECIDING if pipeline.passes is None else (*pipeline.passes, *pipeline.enable)
    return _run(meta, task, [name for name in _DECIDING if name in allowed and name not in pipeline.disable])


def _run(meta: MetaGraph, task: Task, passes: list[str]) -> bool:
    _forget_updates(meta)
    return simplify(meta, task, passes, task.pipeline.settings)

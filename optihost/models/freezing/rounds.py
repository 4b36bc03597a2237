"""Freezes and folds in turn. A frozen flag decides a branch, and what only the dead branch wrote can then be frozen."""

from collections.abc import Callable
from typing import Any

from optihost.hooks import Role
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
    account, task = Account(), task.planned()
    _run(meta, task, Role.READS_UPDATES)
    leftovers = Freezer(meta, checkpoint, to_checkpoint, account).run()
    while account.state and _has_branches(meta) and _run(meta, task, Role.DECIDES_BRANCHES):
        state = len(account.state)
        checkpoint = _revised(checkpoint, leftovers)
        leftovers = Freezer(meta, checkpoint, to_checkpoint, account).run()
        if len(account.state) == state:
            break
    if uses := dropped(meta):
        unrestored = dropped_tables.stop_restoring(meta, uses)
        if dropped_tables.drop(meta, uses) or unrestored:
            leftovers = Freezer(meta, _revised(checkpoint, leftovers), to_checkpoint, account).run().without(unrestored)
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


def _run(meta: MetaGraph, task: Task, role: Role) -> bool:
    """Returns whether the graph has changed."""
    if not (steps := task.plan.chosen_for(role)):
        return False
    _forget_updates(meta)
    return simplify(meta, task, steps)

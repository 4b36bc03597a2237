"""Runs a few optimizers on a meta graph while it is being prepared, before the pipeline sees it."""

from collections.abc import Sequence

from optihost.ir.graph.interface import release
from optihost.models.meta_graph import MetaGraph
from optihost.pipeline.runner import Runner, Step
from optihost.pipeline.task import Task


def simplify(meta: MetaGraph, task: Task, steps: Sequence[Step]) -> bool:
    """Returns whether the graph has changed. It is left with no interface bound."""
    meta.derive_interface(trainable=False)
    runner = Runner(meta.graph, meta.interface, task.pipeline, task.plan.profile, clock=task.clock)
    runner.run_steps(steps)
    release(meta.graph)
    return any(record.status == "changed" for record in runner.records)

"""Runs a few built-in optimizers on a meta graph while it is being prepared, before any plugin sees it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from optihost.models.meta_graph import MetaGraph
from optihost.pipeline.interface import release
from optihost.pipeline.plan import Plan
from optihost.pipeline.runner import Runner
from optihost.pipeline.task import Task


def simplify(meta: MetaGraph, task: Task, passes: Sequence[str], settings: Mapping[str, Any]) -> bool:
    """Returns whether the graph has changed. It is left with no interface bound."""
    own = {key: value for key, value in settings.items() if key.partition(".")[0] in passes}
    plan = Plan(dataclasses.replace(task.pipeline, passes=passes, enable=(), disable=(), plugins=(), settings=own))
    meta.derive_interface(trainable=False)
    runner = Runner(meta.graph, meta.interface, plan.options, clock=task.clock)
    runner.run_plan(plan)
    release(meta.graph)
    return any(record.status == "changed" for record in runner.records)

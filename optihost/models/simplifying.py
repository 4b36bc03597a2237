"""Runs a few built-in optimizers on a meta graph while it is being prepared, before any plugin sees it."""

import dataclasses
from collections.abc import Sequence

from optihost.models.meta_graph import MetaGraph
from optihost.pipeline.interface import release
from optihost.pipeline.options import Options
from optihost.pipeline.plan import Plan
from optihost.pipeline.runner import Runner


def simplify(meta: MetaGraph, options: Options, passes: Sequence[str]) -> bool:
    """Returns whether the graph has changed. It is left with no interface bound."""
    settings = {key: value for key, value in options.settings.items() if key.partition(".")[0] in passes}
    plan = Plan(dataclasses.replace(options, passes=passes, enable=(), disable=(), plugins=(), settings=settings))
    meta.derive_interface(options, trainable=False)
    runner = Runner(meta.graph, meta.interface, plan.options)
    runner.run_plan(plan)
    release(meta.graph)
    return any(record.status == "changed" for record in runner.records)

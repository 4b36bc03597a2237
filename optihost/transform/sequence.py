"""Applies a list of transforms to a graph."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from optihost import api
from optihost.errors import InputError, OptihostWarning
from optihost.io.formats import outputs as formats
from optihost.ir.graph.graph import Graph
from optihost.pipeline.plan import Catalog
from optihost.pipeline.runner import Runner
from optihost.pipeline.task import Task
from optihost.transform import grammar, names


def transform(model: Any, inputs: Sequence[str], outputs: Sequence[str], transforms: Sequence[str]) -> api.Result:
    parts = [transforms] if isinstance(transforms, str) else list(transforms)
    if not all(isinstance(part, str) for part in parts):
        raise InputError("transforms are given as strings")
    parsed = grammar.parse("\n".join(parts))
    stages = names.stages(parsed, Catalog(), lambda message: warnings.warn(message, OptihostWarning, stacklevel=2))
    unchecked = sum(each.name in names.CHECKED_AT_THE_END for each in parsed) > 1

    def script(runner: Runner) -> None:
        missing_before = _missing_attrs(runner.graph) if unchecked else {}
        for steps in stages:
            runner.run_steps(steps)
        for (op, attr), node in (_missing_attrs(runner.graph) if unchecked else {}).items():
            if (op, attr) not in missing_before:
                raise InputError(f"the transforms leave {node!r} invalid: {op} needs the attribute {attr!r}")

    task = Task.of({"inputs": inputs, "outputs": outputs, "passes": ()}, formats.GRAPH)
    return api.run(model, task, functools.partial(api.build, script=script))


def _missing_attrs(graph: Graph) -> dict[tuple[str, str], str]:
    """For each op and attribute, a node that needs it and lacks it."""
    missing: dict[tuple[str, str], str] = {}
    for node in graph:
        signature = graph.signature(node.op)
        for attr in signature.attr_types if signature else ():
            if attr not in node.attrs and not (attr == "value" and node.tensor is not None):
                missing.setdefault((node.op, attr), node.name)
    return missing

"""A small graph, with real input values, on which a pass is shown to go wrong again."""

import dataclasses
import io
import os
import shlex
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from optihost import api
from optihost.cli.flags import spelled
from optihost.cli.tools.bisect import Bisection, Culprit
from optihost.cli.tools.bisect_cutting import around, changed_nodes, record
from optihost.errors import OptihostError
from optihost.io.formats import files, outputs
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.regions import Region
from optihost.pipeline import plugins
from optihost.pipeline.options import Options
from optihost.pipeline.reporting.changes import find, namesake
from optihost.pipeline.task import Task
from optihost.verification.inputs.supplied import LENGTHS
from optihost.verification.reference import Reference
from optihost.verification.results import TOLERANCES, difference

_REACHES = ((0, 0), (1, 0), (2, 0), (1, 1), (3, 1), (4, 2), (8, 4))  # steps up and down from the rewrite
_MAX_SEEDS = 50
_MAX_WATCHED = 400


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    before: Graph
    after: Graph
    values: Mapping[str, Array]
    options: dict[str, Any]
    is_cut: bool
    """False if no small part shows the fault, so that this is the whole model just before the rewrite."""


def locate(bisection: Bisection, culprit: Culprit) -> Culprit:
    """For a pass that does not name its rewrites: the first node whose value it changed."""
    if culprit.node:
        return culprit
    before, after = culprit.before, culprit.after
    changed = changed_nodes(before, after)
    near = {*changed, *(user for node in changed for user in node.users)}
    watched = [n for n in before.nodes() if n in near and n.tensor is None and namesake(n, after)][:_MAX_WATCHED]
    values = [value for node in watched for value in node.outputs]
    runs = list(zip(record(bisection, before, values), record(bisection, after, values), strict=False))

    def differs(node: Node) -> bool:
        pairs = [(old[v], new[v]) for old, new in runs for v in node.outputs if v in old and v in new]
        return any(difference(old, new, TOLERANCES.get(DType.of(old.dtype), 0.0))[1] for old, new in pairs)

    # A value that no node reads is not recorded, so such a node is a suspect too.
    suspects = [*filter(differs, watched), *(node for node in watched if not node.users), *changed]
    if not suspects:
        return culprit
    function = suspects[0].function
    return dataclasses.replace(culprit, function=function.name if function else "", node=suspects[0].name)


def reproduce(bisection: Bisection, culprit: Culprit) -> Reproducer:
    """The smallest of some cuts around the rewrite on which the pass, run alone, fails verification."""
    options = _replay_options(bisection.task, culprit)
    cuts = list(filter(_is_closed, _cuts(culprit)))
    calls = (
        record(bisection, culprit.before, list(dict.fromkeys(v for cut in cuts for v in cut.inputs))) if cuts else []
    )
    for cut in cuts:
        inputs = {f"input_{index}": value for index, value in enumerate(cut.inputs)}
        ends = options | {"inputs": list(inputs), "outputs": [f"output_{index}" for index in range(len(cut.outputs))]}
        data = cut.to_graph().to_bytes()
        for recorded in calls:
            if all(value in recorded for value in cut.inputs):
                values = {name: recorded[value] for name, value in inputs.items()}
                if (after := _wrong_result(data, ends, values)) is not None:
                    return Reproducer(before=Graph(data), after=after, values=values, options=ends, is_cut=True)
    given, interface = bisection.task.selection, bisection.model.interface
    if bisection.model.format is outputs.GRAPH:
        options |= {"inputs": interface.inputs, "outputs": interface.outputs, "preserve": given.preserve}
    else:
        options |= {"inputs": given.inputs, "outputs": given.outputs, "checkpoint": bisection.reference.checkpoint}
    samples = bisection.task.checks.verify_inputs
    supplied = {"verify_inputs": samples} if isinstance(samples, str | os.PathLike) else {}
    return Reproducer(before=culprit.before, after=culprit.after, values={}, options=options | supplied, is_cut=False)


def _is_closed(cut: Region) -> bool:
    """Whether arrays can stand for all that goes in and comes out."""
    return bool(cut.outputs) and all(value.dtype not in HANDLES for value in (*cut.inputs, *cut.outputs))


def _cuts(culprit: Culprit) -> Iterator[Region]:
    site = find(culprit.before, culprit.function, culprit.node)
    changed = changed_nodes(culprit.before, culprit.after)
    site = site or next(iter(changed), None)
    if site is None or site.op in ("_Arg", "_Retval"):
        return
    near = [node for node in changed if node.function == site.function and node.is_pure]
    groups = [[site], *([[site, *near]] if 0 < len(near) <= _MAX_SEEDS else [])]
    distinct = dict.fromkeys(around(seeds, *reach) for seeds in groups for reach in _REACHES)
    yield from map(Region, sorted(distinct, key=len))


def _replay_options(task: Task, culprit: Culprit) -> dict[str, Any]:
    name, given = culprit.step.name, task.pipeline

    def is_needed(source: Any) -> bool:
        return any(
            plugin.name == name or not plugin.is_optimizer or plugin.custom_ops() for plugin in plugins.load(source)
        )

    options = {key: getattr(given, key) for key in ("target", "fast_math", "device_type", "isolate")}
    return {key: value for key, value in options.items() if value != getattr(Options, key)} | {
        "passes": [name],
        "tolerance": task.checks.tolerance,
        "op_libraries": task.checks.op_libraries,
        "plugins": [source for source in given.plugins if is_needed(source)],
        "settings": {key: value for key, value in given.settings.items() if key.partition(".")[0] == name},
    }


def _wrong_result(data: bytes, options: dict[str, Any], values: Mapping[str, Array]) -> Graph | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            after = api.optimize(data, **options).graph
        verification = Reference(data, Task.of(options | {"verify_inputs": values}), timed=False).compare(after)
    except OptihostError:
        return None
    return after if verification.failures else None


def save(bisection: Bisection, reproducer: Reproducer, folder: Path) -> str:
    """Write the graph before and after, the inputs, and replay.sh. Returns the command in that."""
    suffix = ".pb" if reproducer.is_cut else bisection.model.format.suffix
    options = dict(reproducer.options)
    for name, graph in (("before", reproducer.before), ("after", reproducer.after)):
        if reproducer.is_cut:
            graph.save(folder / f"{name}.pb")
        else:
            bisection.use(graph)
            bisection.model.save(folder / f"{name}{suffix}")
    if reproducer.is_cut:
        files.write(folder / "inputs.npz", [_npz(reproducer.values)])
        options["verify_inputs"] = folder / "inputs.npz"
    words = ["optihost", "optimize", folder / f"before{suffix}", "-o", folder / f"replayed{suffix}", "--verify"]
    command = shlex.join(map(str, [*words, *spelled(options)]))
    files.write(folder / "replay.sh", [os.fsencode(f"#!/bin/sh\ncd {shlex.quote(os.getcwd())} &&\n{command}\n")])
    return command


def _npz(values: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    texts = {name: array for name, array in values.items() if array.dtype == object}
    lengths = {name + LENGTHS: np.vectorize(len, [np.int64])(array) for name, array in texts.items()}
    arrays: dict[str, Any] = {**values, **lengths} | {name: array.astype(bytes) for name, array in texts.items()}
    np.savez(buffer, **arrays)
    return buffer.getvalue()

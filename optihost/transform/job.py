"""One graph on its way through an exact sequence of steps."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optihost.hooks import Phase
from optihost.io import locations
from optihost.io.formats import files, provenance
from optihost.ir.graph.graph import Graph
from optihost.ir.store import writer
from optihost.pipeline.interface import Interface, pin_inputs
from optihost.pipeline.options import Options
from optihost.pipeline.plan import Step
from optihost.pipeline.reporting.report import Report, Totals
from optihost.pipeline.runner import Runner


def load(model: Any) -> Graph:
    """A GraphDef from a message, bytes, a path or a URL."""
    with provenance.tracked() as sources:
        locations.note_model(model)
        with locations.localize(model) as local:
            graph = Graph.load(local)
    graph._provenance = sources
    return graph


class Job:
    def __init__(self, graph: Graph, options: Options, started: float, pinned: Mapping[str, str] | None = None) -> None:
        self.graph, self._started = graph, started
        self._before = Totals.of(graph, len(graph._store.source))
        interface = Interface(inputs=tuple(options.inputs), outputs=tuple(options.outputs)).with_default_outputs(graph)
        self.runner = Runner(graph, pin_inputs(graph, interface, {}, pinned or {}), options, started=started)
        if not options.outputs:
            self.runner.item.note("No outputs were named, so every terminal node is kept")

    def run(self, steps: Sequence[Step]) -> None:
        """Run one transform's steps. Those that simplify are repeated until they find nothing more."""
        changes, unchanged_at = 0, dict[Step, int]()
        for _ in range(self.runner.options.max_rounds):
            for step in steps:
                if unchanged_at.get(step) == changes:
                    continue
                status = self.runner.run(step).status
                if status == "rolled back":
                    return
                changes += status == "changed"
                if status == "unchanged":
                    unchanged_at[step] = changes
            steps = [step for step in steps if step.phase is Phase.SIMPLIFY]

    def save(self, path: str | os.PathLike[str], as_text: bool) -> None:
        """Write the graph in the format that is asked for, whatever the suffix says."""
        pieces = [files.format_text(self.graph.to_proto())] if as_text else writer.pieces(self.graph._store)
        files.write(Path(path), pieces)

    def report(self) -> Report:
        runner = self.runner
        return Report(
            before=self._before,
            after=Totals.of(self.graph, sum(map(len, writer.pieces(self.graph._store)))),
            seconds=time.monotonic() - self._started,
            inputs=list(runner.interface.inputs),
            outputs=list(runner.interface.outputs),
            passes=runner.records,
            warnings=runner.item._warnings,
            notes=runner.item._notes,
        )

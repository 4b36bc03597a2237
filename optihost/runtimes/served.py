"""`Served`: this process's handle on a model that a server process has loaded."""

import os
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from optihost.io.formats import files
from optihost.ir.graph.graph import Graph
from optihost.models.model import format_of
from optihost.pipeline.task import Task
from optihost.pipeline.workers.forks import Fork
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.endpoints import Endpoint
from optihost.runtimes.tensorflow.server import NodeTime, Server, Start


class Served(Fork):
    """Its methods raise Refusal for TensorFlow's errors, and Crashed if the process ends or passes a limit."""

    def __init__(self, check: Callable[[], None], max_bytes: float | None = None) -> None:
        super().__init__(f"{Server.__module__}:{Server.__name__}", check, max_bytes)

    def start(
        self,
        path: str | os.PathLike[str],
        task: Task,
        requests: Sequence[tuple[Endpoint, Arrays]],
        *,
        is_original: bool,
        seconds: float | None = None,
    ) -> Start:
        plugins = (
            getattr(each, "__file__", None) if isinstance(each, types.ModuleType) else each
            for each in task.pipeline.plugins
        )
        named = (each for each in plugins if isinstance(each, str | os.PathLike))
        portable = {
            "tags": task.selection.tags,
            "threads": task.measuring.threads,
            "checkpoint": task.source.checkpoint and os.path.abspath(task.source.checkpoint),
            "op_libraries": list(map(os.path.abspath, task.checks.op_libraries)),
            "plugins": [os.path.abspath(each) if os.path.exists(each) else each for each in named],
        }
        started: Start = self.call("start", os.path.abspath(path), portable, requests, is_original, seconds=seconds)
        return started

    def answers(self, seconds: float | None = None) -> list[Arrays | Refusal]:
        return list(self.call("answers", seconds=seconds))

    def answer(self, signature: str | None, values: Arrays) -> Arrays:
        return dict(self.call("answer", signature, values, seconds=2 * runtime.TIMEOUT))

    def choose_timed(self, positions: Sequence[int]) -> None:
        self.call("choose_timed", positions)

    def latency(self) -> float:
        return float(self.call("latency", seconds=2 * runtime.TIMEOUT))

    def peak_bytes(self) -> int | None:
        peak: int | None = self.call("peak_bytes")
        return peak

    def trace(self, count: int) -> dict[str, NodeTime]:
        return dict(self.call("trace", count))


def as_path(source: Any, path: Path) -> str:
    """A server reads a file, so a model that is in memory is written to `path`, with the suffix that fits it."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    path, given = path.with_suffix(format_of(source).suffix), source.to_bytes() if isinstance(source, Graph) else source
    files.write(path, [files.binary_message(given, files.message_name(given) or "GraphDef")[0]])
    return str(path)

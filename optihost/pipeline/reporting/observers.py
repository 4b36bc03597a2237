"""The observers behind `--dump` and the HTML report. They are plugins like any other."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from optihost.errors import os_errors
from optihost.io.formats import files
from optihost.ir.graph import text
from optihost.ir.graph.graph import Graph
from optihost.pipeline.reporting.changes import details, find

_DUMPED = re.compile(r"\d{3,}-[\w.-]*\.(pb|graph)")
_MAX_BOXES, _MAX_INPUTS = 12, 4


class Dump:
    """Saves the graph as it starts, and after each pass that changed it."""

    def __init__(self, folder: str | os.PathLike[str], as_text: bool) -> None:
        self._folder, self._as_text = Path(folder), as_text
        with os_errors(f"cannot dump to {folder}"):
            earlier = [int(path.name.split("-")[0]) for path in self._folder.glob("*") if _DUMPED.fullmatch(path.name)]
        self._next = max(earlier, default=-1) + 1  # nothing in the folder is ever overwritten
        self._graph: Graph | None = None

    def _path(self, label: str, suffix: str) -> Path:
        self._next += 1
        return self._folder / f"{self._next - 1:03}-{re.sub(r'[^A-Za-z0-9_.-]', '_', label)[:80]}{suffix}"

    def _save(self, graph: Graph, label: str, shapes: bool = True) -> Path:
        if not self._as_text:
            graph.save(path := self._path(label, ".pb"))
            return path
        written = "".join(f"{line}\n" for line in text.lines(graph, as_file=True, shapes=shapes))
        files.write(path := self._path(label, ".graph"), [written.encode()])
        return path

    def save_failed(self, name: str, graph: Graph | bytes) -> Path:
        """Save what an optimizer gave back and a check refused. Its bytes may be no graph at all."""
        if isinstance(graph, Graph):
            return self._save(graph, f"{name}-failed", shapes=False)
        files.write(path := self._path(f"{name}-failed", ".pb"), [graph])
        return path

    def optihost_before_pass(self, graph: Graph) -> None:
        if graph is not self._graph:
            self._graph = graph
            self._save(graph, "input")

    def optihost_after_pass(self, record: Any, graph: Graph) -> None:
        if record.status == "changed":
            self._save(graph, record.name)


@dataclass(frozen=True)
class Box:
    """A node in a picture."""

    name: str
    op: str
    status: Literal["same", "changed", "unmatched"]
    note: str = ""
    inputs: list[tuple[str, bool]] = field(default_factory=list)
    """Names, each with whether the edge is a control edge."""


@dataclass(frozen=True)
class Illustration:
    """One place where a rule fired."""

    optimizer: str
    rule: str
    function: str
    node: str
    before: list[Box]
    after: list[Box]


class Illustrator:
    """Keeps the surroundings of each rule's first rewrite, as they were before and after its pass."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Illustration] = {}
        self._graph: Graph | None = None
        self._before: Graph | None = None

    def optihost_before_pass(self, graph: Graph) -> None:
        if self._before is None or graph is not self._graph:
            self._graph, self._before = graph, graph.copy()

    def optihost_after_pass(self, record: Any, graph: Graph) -> None:
        if record.status != "changed" or self._before is None:
            return
        before, self._before = self._before, None
        for rule in record.rewrites:
            if (record.name, rule) not in self.found:
                function, name = record.first_rewrites.get(rule) or _first_difference(before, graph)
                old, new = find(before, function, name), find(graph, function, name)
                # If the node is gone, one of its users shows what took its place.
                path = [] if new or not old else [old]
                while path and len(path) < _MAX_BOXES // 2 and not find(graph, function, path[-1].name):
                    if not (users := path[-1].users or path[-1].control_users):
                        break
                    path.append(users[0])
                starts = [node.name for node in reversed(path)] or [name]
                sides = _surroundings(before, graph, function, starts), _surroundings(graph, before, function, starts)
                self.found[record.name, rule] = Illustration(record.name, rule, function, name, *sides)


def _first_difference(old: Graph, new: Graph) -> tuple[str, str]:
    """Where to look for a plugin that returned bytes, and so did not say."""
    for graph, other in ((old, new), (new, old)):
        for node in graph:
            function = node.function.name if node.function else ""
            namesake = find(other, function, node.name)
            if namesake is None or details(node, namesake):
                return function, node.name
    return "", ""


def _surroundings(graph: Graph, other: Graph, function: str, starts: Iterable[str]) -> list[Box]:
    """The nodes named, those upstream that `other` does not have alike, and the unchanged ones that they start from."""
    pending = [node for name in starts if (node := find(graph, function, name))]
    opened, boxes = set(pending), []
    for node in pending:
        namesake = find(other, function, node.name)
        status: Any = "unmatched" if namesake is None else "changed" if details(node, namesake) else "same"
        edges = [
            *((value.node, False) for value in node.inputs[:_MAX_INPUTS]),
            *((n, True) for n in node.control_inputs[:2]),
        ]
        edges = edges if status != "same" or node in opened else []
        pending += [source for source in dict(edges) if source not in pending][: max(_MAX_BOXES - len(pending), 0)]
        note = f"{node.tensor.dtype}{list(node.tensor.shape)}" if node.tensor else ""
        boxes.append(
            Box(node.name, node.op, status, note, [(n.name, is_control) for n, is_control in edges if n in pending])
        )
    return boxes

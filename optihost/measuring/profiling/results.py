"""`Profile`: where a model's time, arithmetic and memory go, as objects and as versioned JSON."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import files, provenance
from optihost.measuring.profiling.matching import Match
from optihost.measuring.speedups import require_speedup

FORMAT_VERSION = 1
_LARGEST_LAYER = 0.2  # the share of the nodes above which a name scope is no layer, but a group of them
_SMALLEST_GROUP = 12


@dataclass(slots=True)
class Share:
    """What a node, an op type or a layer takes of one request."""

    name: str
    op: str = ""
    """For a node: the op that ran, which Grappler may have fused it into."""
    nodes: int = 1
    """How many nodes it covers."""
    seconds: float | None = None
    """Its time, or None if it did not run. `flops` and `bytes` are its static cost."""
    flops: float = 0
    bytes: float = 0
    _inputs: list[int] = field(default_factory=list, repr=False)
    was: str = ""
    """For a fused node: the ops whose work it does. In the second of two models, they are those of the first."""
    _stored_op: str = field(default="", repr=False)
    """What the file has, if another op ran."""
    _stands_for: str = field(default="", repr=False)
    """For a fused node: the name of the one with most arithmetic among those that it was."""

    def _data(self, is_node: bool) -> dict[str, Any]:
        kind: dict[str, Any] = {"op": self.op, "was": self.was} if is_node else {"nodes": self.nodes}
        return {"name": self.name, **kind, "seconds": self.seconds, "flops": self.flops, "bytes": self.bytes}


@dataclass(kw_only=True)
class Profile:
    """Where a model's time goes. `flops`, `bytes`, `live_bytes` and `weight_bytes` are its static `Cost`."""

    model: str
    signature: str | None
    input_shapes: dict[str, list[int | None] | None]
    nodes: list[Share]
    """A `Share` for each node in topological order, with the bodies of calls and loops in their places."""
    flops: float
    bytes: float
    live_bytes: float
    """The most that its tensors take at once, by static count."""
    weight_bytes: float
    threads: int | None = None
    """This and the measurements are None if it was not run."""
    seconds: float | None = None
    """The time of a request. `load_seconds`, `first_answer_seconds` and `peak_bytes` are measured too."""
    load_seconds: float | None = None
    first_answer_seconds: float | None = None
    peak_bytes: int | None = None
    notes: list[str] = field(default_factory=list)
    other: "Profile | None" = None
    """The second model's profile, on the same inputs."""
    batch_size: int | None = None
    """Its own batch size, if `batch_sizes` was given."""
    batches: "list[Profile]" = field(default_factory=list, repr=False, compare=False)
    """With `batch_sizes`, the profile at each of them. This one is the first."""
    _groups: set[str] = field(default_factory=set, repr=False)
    """The name scopes that hold layers. Two models that are compared have the same ones."""
    _matches: list[Match] = field(default_factory=list, repr=False, compare=False)
    _provenance: provenance.Provenance = field(default_factory=provenance.current, repr=False, compare=False)

    def __post_init__(self) -> None:
        counts = Counter(scope for node in self.nodes for scope in _scopes(node.name))
        limit = max(_LARGEST_LAYER * len(self.nodes), _SMALLEST_GROUP)
        self._groups |= {scope for scope, count in counts.items() if count > limit}

    @property
    def speedup(self) -> float | None:
        """How many times as fast the other model answers. None unless two were run."""
        return self.seconds / self.other.seconds if self.seconds and self.other and self.other.seconds else None

    def _speedups(self) -> dict[int | None, float]:
        return {each.batch_size: each.speedup for each in self.batches or [self] if each.speedup}

    def _require_speedup(self, least: float | None) -> None:
        if least is not None and self.other is not None:
            if self.speedup is None:
                raise InputError(f"--min-speedup needs a measurement. {self.notes[0]}")
            require_speedup(self.other.model, self._speedups(), least)

    def by_op(self) -> list[Share]:
        """A `Share` for each op, the costliest first: by time, or by arithmetic if it was not run. `by_node` is alike."""
        return self._grouped(lambda node: node.op)

    def by_layer(self) -> list[Share]:
        """The same for layers: the outermost name scopes that are not a large part of the model."""

        def layer(node: Share) -> str:
            scopes = list(_scopes(node._stands_for or node.name))
            return next((scope for scope in scopes if scope not in self._groups), scopes[-1] if scopes else "(top)")

        return self._grouped(layer)

    def by_node(self) -> list[Share]:
        return sorted(self.nodes, key=_costliest_first)

    def _by_origin(self) -> list[Share]:
        """The nodes, with a fused one under the name of its main part, so that two models can be set side by side."""
        return self._grouped(lambda node: node._stands_for or node.name)

    def _grouped(self, key: Callable[[Share], str]) -> list[Share]:
        groups: dict[str, Share] = {}
        for node in self.nodes:
            name = key(node)
            group = groups.setdefault(name, Share(name, nodes=0, seconds=None if self.seconds is None else 0.0))
            group.nodes, group.flops, group.bytes = group.nodes + 1, group.flops + node.flops, group.bytes + node.bytes
            if group.seconds is not None:
                group.seconds += node.seconds or 0.0
        return sorted(groups.values(), key=_costliest_first)

    def _both(self) -> list["Profile"]:
        return [self, *([self.other] if self.other else [])]

    def _summary(self) -> dict[str, Any]:
        names = (
            *("model", "signature", "input_shapes", "flops", "bytes", "live_bytes", "weight_bytes", "threads"),
            *("seconds", "load_seconds", "first_answer_seconds", "peak_bytes", "notes", "batch_size"),
        )
        return {name: getattr(self, name) for name in names}

    def to_json(self) -> str:
        models = [
            each._summary()
            | {"by_op": [share._data(False) for share in each.by_op()]}
            | {"by_layer": [share._data(False) for share in each.by_layer()]}
            | {"by_node": [share._data(True) for share in each.by_node()]}
            for each in self._both()
        ]
        batches = [
            {
                "batch_size": each.batch_size,
                "speedup": each.speedup,
                "models": [side._summary() for side in each._both()],
            }
            for each in self.batches
        ]
        found = {"models": models, "speedup": self.speedup, "batches": batches}
        return json.dumps({"format": "optihost-profile", "version": FORMAT_VERSION, **found}, indent=1)

    def to_html(self) -> str:
        """One self-contained page."""
        from optihost.measuring.profiling.html_page import page

        return page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as a page if the suffix is .html, and else as JSON."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        with provenance.applied(self._provenance):
            files.write(Path(path), [(self.to_html() if is_page else self.to_json() + "\n").encode()])


def _costliest_first(share: Share) -> tuple[float, float, float]:
    return -(share.seconds or 0), -share.flops, -share.bytes


def _scopes(name: str) -> Iterator[str]:
    """The name scopes around a node, from the outermost in."""
    end = name.find("/")
    while end > 0:
        yield name[:end]
        end = name.find("/", end + 1)

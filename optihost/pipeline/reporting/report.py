"""The record of a run, as objects and as versioned JSON."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from optihost.errors import InputError, without_secrets
from optihost.io.formats import files, provenance
from optihost.ir.graph.graph import Graph
from optihost.pipeline.reporting.costs import Costs
from optihost.pipeline.reporting.rules import RuleRecord

if TYPE_CHECKING:
    from optihost.pipeline.reporting.observers import Illustration

FORMAT_VERSION = 1


def model_name(model: Any) -> str | None:
    """A path or a URL as it may be shown to others: with no password, no query and no home folder."""
    if not isinstance(model, str | os.PathLike):
        return None
    name = os.fspath(model)
    if "://" in name:
        return re.split("[?#]", without_secrets(name))[0]
    return "standard input" if name == "-" else _shareable(name)


def _shareable(text: str) -> str:
    """With no URL's secrets, and with ~ again where the shell has put the home folder."""
    home, text = os.path.expanduser("~").rstrip(os.sep), without_secrets(text)
    return re.sub(rf"(?<![\w/.~-]){re.escape(home)}(?![\w.-])", "~", text) if home else text


def _all_shareable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _all_shareable(each) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_all_shareable, data))
    return _shareable(data) if isinstance(data, str) else data


@dataclass(frozen=True, kw_only=True)
class Totals:
    """A model before or after. Nodes and ops include function bodies."""

    nodes: int
    functions: int
    bytes: int
    ops: dict[str, int]

    @classmethod
    def of(cls, graph: Graph, size: int) -> "Totals":
        return cls(nodes=len(graph), functions=len(graph.functions), bytes=size, ops=graph.op_counts())


@dataclass(frozen=True, kw_only=True)
class PassRecord:
    """One call of one optimizer. An optimizer that is repeated has several records."""

    name: str
    phase: str
    status: Literal["changed", "unchanged", "rolled back"]
    """Either "changed", "unchanged" or "rolled back". For the last, `error` says why."""
    seconds: float
    nodes_before: int
    nodes_after: int
    rewrites: dict[str, int] = field(default_factory=dict)
    """How often each rule fired. A plugin that returns bytes counts as one rewrite."""
    first_rewrites: dict[str, list[str]] = field(default_factory=dict)
    """For each rule, the function ("" at the top level) and the node where it first fired."""
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """What one run did. It holds the same data as the file that `--report` writes."""

    before: Totals
    """The original's `nodes`, `functions`, `bytes`, and `ops`, which is a count for each op. `after` has the result's."""
    after: Totals
    seconds: float
    inputs: list[str]
    outputs: list[str]
    passes: list[PassRecord]
    """A `PassRecord` for each pass."""
    warnings: list[str]
    notes: list[str]
    figures: dict[str, Any] = field(default_factory=dict)
    """What plugins gave to `item.figure`, by title."""
    verification: dict[str, Any] | None = None
    """What verification found, as plain data. None if it did not run."""
    rules: list[RuleRecord] = field(default_factory=list)
    """A `RuleRecord` for each rule of a plugin."""
    model: str | None = None
    """What the user called the model. None for one that was in memory."""
    prepared_nodes: int | None = None
    """How many nodes the first optimizer saw, after selecting and freezing."""
    _illustrations: "Sequence[Illustration]" = field(default=(), repr=False, compare=False)
    """What the HTML page draws, if the run had `illustrate=True`. JSON leaves it out."""
    _costs: Costs = field(default_factory=Costs, repr=False, compare=False)
    _provenance: provenance.Provenance = field(default_factory=provenance.current, repr=False, compare=False)

    @property
    def cost(self) -> dict[str, Any] | None:
        """`Cost.to_dict()` for "before" and "after", with a batch of one. None for a very large graph."""
        return self._costs.figures

    def _for_others(self) -> "Report":
        """Messages quote paths and URLs."""
        return dataclasses.replace(
            self,
            warnings=_all_shareable(self.warnings),
            notes=_all_shareable(self.notes),
            figures=_all_shareable(self.figures),
            verification=_all_shareable(self.verification),
            passes=[dataclasses.replace(each, error=_all_shareable(each.error)) for each in self.passes],
        )

    def to_html(self) -> str:
        """One self-contained page."""
        from optihost.pipeline.reporting.page import page

        return page(self._for_others())

    def to_json(self) -> str:
        fields = dataclasses.asdict(dataclasses.replace(self._for_others(), _illustrations=()))
        del fields["_illustrations"], fields["_costs"], fields["_provenance"]
        fields["cost"] = self.cost
        return json.dumps({"format": "optihost-report", "version": FORMAT_VERSION, **fields}, indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a page if the suffix is .html, and else as JSON."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        with provenance.applied(self._provenance.with_data()):
            files.write(Path(path), [(self.to_html() if is_page else self.to_json() + "\n").encode()])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a JSON report of this or any earlier version."""
        try:
            data: dict[str, Any] = json.loads(bytes(files.read(Path(path))))
            if data.pop("format") != "optihost-report":
                raise ValueError
            if (version := data.pop("version")) > FORMAT_VERSION:
                raise InputError(f"{path} is a report of version {version}, and needs a newer optihost")
            data |= {side: Totals(**data[side]) for side in ("before", "after")}
            data["passes"] = [PassRecord(**record) for record in data["passes"]]
            data["rules"] = [RuleRecord(**record) for record in data.get("rules", ())]
            costs = Costs.of(data.pop("cost", None))
            with provenance.tracked() as sources:
                sources.note([Path(path)])
                return cls(**data, _costs=costs)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is not an optihost report") from None

"""How each of the user's rules fared, as records and as lines of the summary."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from optihost.ir.graph.tally import Tally

if TYPE_CHECKING:
    from optihost.pipeline.reporting.report import PassRecord

_MOST_REASONS = 5


@dataclass(frozen=True, kw_only=True)
class RuleRecord:
    """One rule of a plugin, over the whole run. An edit's `rule=` counts as a rule too."""

    name: str
    optimizer: str
    fired: int
    declined: dict[str, int] = field(default_factory=dict)
    """The commonest reasons for which a node that matched stayed as it was, each with the number of such nodes."""
    nearest_miss: str | None = None
    """If it never fired: where it came nearest, and what stood in the way."""
    hints: list[str] = field(default_factory=list)
    """If it never fired: what might make it."""


def records(
    passes: Iterable["PassRecord"],
    tallies: Iterable[Mapping[str, Mapping[str, Tally]]],
    original_ops: Mapping[str, int],
) -> list[RuleRecord]:
    """`tallies` has an entry for each graph of the model, by optimizer and rule. Only plugins are in it."""
    by_rule: dict[tuple[str, str], list[Tally]] = {}
    plugins = set()
    for optimizer, rules in (pair for graph in tallies for pair in graph.items()):
        plugins.add(optimizer)
        for name, tally in rules.items():
            by_rule.setdefault((optimizer, name), []).append(tally)
    fired: Counter[tuple[str, str]] = Counter()
    for record in passes:
        if record.name in plugins:
            fired.update({(record.name, name): count for name, count in record.rewrites.items()})
    return [
        _record(*key, fired[key], by_rule.get(key, []), original_ops)
        for key in {**by_rule, **fired}
        if fired[key] or not any(tally.has_acted for tally in by_rule[key])
    ]


def _record(optimizer: str, name: str, fired: int, tallies: list[Tally], original_ops: Mapping[str, int]) -> RuleRecord:
    counts = sum((Counter({why: len(at) for why, at in each.declined.items()}) for each in tallies), Counter[str]())
    declined = dict(counts.most_common(_MOST_REASONS))
    if fired:
        return RuleRecord(name=name, optimizer=optimizer, fired=fired, declined=declined)
    nearest = max(tallies, key=lambda tally: tally.nearness)
    miss, hints = nearest.nearest_miss, list(nearest.hints)
    if declined:
        _, node = next(place for each in tallies for place in each.declined.get(next(iter(declined)), ()))
        miss, hints = f"{node!r} matches, and is declined", hints if nearest.nearness else []
    elif gone := [f"{original_ops[op]:,} {op}" for op in sorted(nearest.absent_ops) if op in original_ops]:
        hints.append(
            f"the original has {' and '.join(gone)}, which other rules replaced first: "
            "use an earlier phase, or Optimizer(before=...)"
        )
    return RuleRecord(name=name, optimizer=optimizer, fired=0, declined=declined, nearest_miss=miss, hints=hints)


def lines(rules: Iterable[RuleRecord]) -> Iterator[str]:
    for rule in rules:
        title = f"rule {rule.name}" if rule.name == rule.optimizer else f"rule {rule.name} of {rule.optimizer}"
        if rule.fired:
            yield f"{title} fired {'once' if rule.fired == 1 else f'{rule.fired:,} times'}"
            continue
        yield f"{title} never fired"
        yield from (f"  {line}" for line in reasons(rule))


def reasons(rule: RuleRecord) -> Iterator[str]:
    """Why it did not fire, or not more often."""
    if rule.nearest_miss:
        yield f"nearest miss: {rule.nearest_miss}"
    for reason, count in rule.declined.items():
        yield f"declined at {count:,} node{'s' * (count > 1)}: {reason}"
    for hint in rule.hints:
        yield f"hint: {hint}"

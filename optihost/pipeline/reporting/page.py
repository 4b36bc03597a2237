"""A report as one self-contained HTML page. Its size depends on the passes and the ops, not on the nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from optihost.pipeline.reporting import costs
from optihost.pipeline.reporting.drawing import draw, text
from optihost.pipeline.reporting.figures import as_table, spelled

if TYPE_CHECKING:
    from optihost.pipeline.reporting.report import Report

_MAX_OPS, _MAX_ROWS, _MAX_NAMES = 200, 200, 12

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --soft: #667085; --line: #dfe3ea; --paper: #fff; --card: #f6f7f9;
  --blue: #3b6fd4; --red: #c2413b; --green: #22804a; --amber: #a86a00; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #98a2b3; --line: #333b49; --paper: #14181f;
  --card: #1c222c; --blue: #7aa2f7; --red: #f08780; --green: #62c58a; --amber: #e5b04e; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1100px;
  margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; } h2 { font-size: 16px; margin: 26px 0 8px; } h3 { font-size: 14px; margin: 0; }
p { margin: 4px 0; } small, th, .gone, figcaption { color: var(--soft); font-weight: normal; }
.cards, .columns, .pair { display: flex; gap: 14px; flex-wrap: wrap; } .cards { margin: 16px 0; }
.cards div, article { background: var(--card); border-radius: 8px; padding: 10px 14px; } .cards div { flex: 1 1 160px; }
.cards b { display: block; font-size: 20px; } .columns { gap: 0 36px; } .columns section { flex: 1 1 420px; }
table { border-collapse: collapse; width: 100%; } th { text-align: left; }
td, th { padding: 2px 10px 2px 0; border-bottom: 1px solid var(--line); }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.chart { width: 38%; } .bar { height: 10px; min-width: 1px; border-radius: 2px; background: var(--blue); }
.less { color: var(--green); } .more, .warning { color: var(--red); }
article { margin: 10px 0; } figure { flex: 1 1 300px; margin: 4px 0; text-align: center; min-width: 0; }
svg { max-width: 100%; } svg text { text-anchor: middle; font-size: 10px; fill: var(--soft); }
svg .op { font-size: 12px; font-weight: 600; fill: var(--ink); } rect { fill: var(--paper); stroke: var(--line); }
.removed rect { stroke: var(--red); } .added rect { stroke: var(--green); } .changed rect { stroke: var(--amber); }
path { fill: none; stroke: var(--soft); } .control { stroke-dasharray: 3 3; }
"""


def page(report: "Report") -> str:
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>optihost report</title><style>{_STYLE}</style></head><body>
<h1>optihost report</h1>
<p><small>From {_names(report.inputs) or "its placeholders"} to {_names(report.outputs)}</small></p>
{"".join(f'<p class="warning">{text(line[:2000])}</p>' for line in report.warnings)}
{"".join(f"<p>{text(line[:2000])}</p>" for line in report.notes)}
<div class="cards">{_cards(report)}</div>
<div class="columns">
<section><h2>Nodes after each pass that changed the graph</h2>{_node_chart(report)}</section>
<section><h2>Time in each optimizer</h2>{_time_chart(report)}</section>
</div>
{"".join(_figure(title, figure) for title, figure in report.figures.items())}
<h2>Rules</h2>{_rules(report)}
<h2>Ops</h2>{_ops(report)}
</body></html>
"""


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(text(name[:200]) for name in names[:_MAX_NAMES]) + more


def _change(old: int, new: int) -> str:
    return f'<span class="{"less" if new < old else "more"}">{new - old:+,}</span>' if new != old else ""


def _cards(report: "Report") -> str:
    totals = [
        (side, getattr(report.before, side), getattr(report.after, side)) for side in ("nodes", "bytes", "functions")
    ]
    cards = [
        f"<div><small>{label}</small><b>{new:,}</b>from {old:,} {_change(old, new)}</div>"
        for label, old, new in (*totals, *costs.rows(report.cost))
    ]
    rewrites = sum(sum(record.rewrites.values()) for record in report.passes)
    return "".join(cards) + f"<div><small>time</small><b>{report.seconds:.2f} s</b>for {rewrites:,} rewrites</div>"


def _table(headings: Sequence[str], rows: Iterable[tuple[str, Sequence[str], float]]) -> str:
    """Each row is a label from outside, cells of our own markup, and the length of its bar."""
    listed = list(rows)
    longest = max((length for *_, length in listed), default=0) or 1
    head = f"<th>{headings[0]}</th>" + "".join(f'<th class="number">{heading}</th>' for heading in headings[1:])
    body = "".join(
        f"<tr><td>{text(label[:200])}</td>"
        + "".join(f'<td class="number">{cell}</td>' for cell in cells)
        + f'<td class="chart"><div class="bar" style="width:{100 * length / longest:.1f}%"></div></td></tr>'
        for label, cells, length in listed
    )
    return f"<table><tr>{head}<th></th></tr>{body}</table>"


def _figure(title: str, figure: Any) -> str:
    table = as_table(figure)
    if table is None:
        return f"<h2>{text(title[:200])}</h2><p>{text(spelled(figure)[:2000])}</p>"
    kinds = [' class="number"' * table.is_numeric(column) for column in range(len(table.headings))]

    def row(tag: str, cells: Sequence[Any]) -> str:
        shown = (f"<{tag}{kind}>{text(spelled(cell)[:400])}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(shown)}</tr>"

    head = row("th", table.headings) if any(table.headings) else ""
    body = "".join(row("td", cells) for cells in table.rows[:_MAX_ROWS])
    more = f"<p>and {len(table.rows) - _MAX_ROWS:,} more</p>" if len(table.rows) > _MAX_ROWS else ""
    return f"<h2>{text(title[:200])}</h2><table>{head}{body}</table>{more}"


def _node_chart(report: "Report") -> str:
    rows = [("(as read)", [f"{report.before.nodes:,}", ""], report.before.nodes)]
    for record in report.passes:
        if record.status != "unchanged":
            change = "rolled back" if record.error else _change(record.nodes_before, record.nodes_after)
            rows.append((record.name, [f"{record.nodes_after:,}", change], record.nodes_after))
    return _table(("pass", "nodes", "change"), rows)


def _time_chart(report: "Report") -> str:
    calls, seconds = Counter(record.name for record in report.passes), dict[str, float]()
    for record in report.passes:
        seconds[record.name] = seconds.get(record.name, 0) + record.seconds
    ranked = sorted(seconds.items(), key=lambda entry: -entry[1])
    return _table(
        ("optimizer", "calls", "ms"), ((name, [str(calls[name]), f"{t * 1000:,.1f}"], t) for name, t in ranked)
    )


def _ops(report: "Report") -> str:
    old, new = Counter(report.before.ops), Counter(report.after.ops)
    ops = sorted(old | new, key=lambda op: (-abs(old[op] - new[op]), op))
    rows = (
        (op, [f"{old[op]:,}", f"{new[op]:,}", _change(old[op], new[op])], abs(old[op] - new[op]))
        for op in ops[:_MAX_OPS]
    )
    more = f"<p>and {len(ops) - _MAX_OPS:,} more</p>" if len(ops) > _MAX_OPS else ""
    return _table(("op", "before", "after", "change"), rows) + more


def _rules(report: "Report") -> str:
    counts: Counter[tuple[str, str]] = Counter()
    for record in report.passes:
        counts.update({(record.name, rule): count for rule, count in record.rewrites.items()})
    shown = {(each.optimizer, each.rule): each for each in report._illustrations}
    articles = []
    for (optimizer, rule), count in counts.items():
        picture = ""
        if (each := shown.get((optimizer, rule))) and (each.before or each.after):
            place = text(each.node[:300]) + (f" in {text(each.function[:300])}" if each.function else "")
            picture = (
                f'<small>first at {place}</small><div class="pair">'
                f"<figure><figcaption>before</figcaption>{draw(each.before, 'removed')}</figure>"
                f"<figure><figcaption>after</figcaption>{draw(each.after, 'added')}</figure></div>"
            )
        times = "once" if count == 1 else f"{count:,} times"
        articles.append(f"<article><h3>{text(optimizer)}: {text(rule)} <small>{times}</small></h3>{picture}</article>")
    return "".join(articles) or "<p>No rule fired.</p>"

"""A report as one self-contained HTML page. Its size depends on the passes and the ops, not on the nodes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optihost.pipeline.reporting import costs, rules
from optihost.pipeline.reporting.drawing import draw, text
from optihost.pipeline.reporting.figures import EIGHT_BITS, FLOAT_LAYERS, amount, as_table, spelled

if TYPE_CHECKING:
    from optihost.pipeline.reporting.report import Report

_MAX_ROWS, _MAX_NAMES, _MAX_TIMED = 200, 12, 15

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --soft: #667085; --line: #dfe3ea; --paper: #fff; --card: #f6f7f9;
  --blue: #3b6fd4; --red: #c2413b; --green: #22804a; --amber: #a86a00; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #98a2b3; --line: #333b49; --paper: #14181f;
  --card: #1c222c; --blue: #7aa2f7; --red: #f08780; --green: #62c58a; --amber: #e5b04e; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1100px;
  margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; } h2 { font-size: 16px; margin: 26px 0 8px; } h3 { font-size: 14px; margin: 0; }
p { margin: 4px 0; } small, th, .gone, figcaption { color: var(--soft); font-weight: normal; }
.columns, .pair { display: flex; gap: 14px; flex-wrap: wrap; } .cards { margin: 16px 0; }
.cards div, article { background: var(--card); border-radius: 8px; padding: 10px 14px; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(max(140px, 22%), 1fr)); gap: 10px; }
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
ul { margin: 4px 0; padding-left: 20px; } summary { cursor: pointer; margin: 4px 0; } .note { white-space: pre-wrap; }
.wide { overflow-x: auto; } .wide table { overflow-wrap: break-word; } .wide td { vertical-align: top; }
.wide td:not(.number) { min-width: 11em; }
@media (max-width: 600px) { body { padding: 0 12px; } .chart { width: 14%; } }
path { fill: none; stroke: var(--soft); } .control { stroke-dasharray: 3 3; }
"""


def page(report: "Report") -> str:
    name = text((report.model or "A model in memory")[:500])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: optihost report</title><style>{_STYLE}</style></head><body>
<small>optihost report</small><h1>{name}</h1>
<div class="cards" id="totals">{_cards(report)}</div>
{"".join(f'<p class="warning">{text(line[:2000])}</p>' for line in report.warnings)}
{_own_rules(report)}
{_figures(report.figures)}
<h2>Notes</h2>
{"".join(f'<p class="note">{text(line[:2000])}</p>' for line in report.notes)}
<p><small>Inputs: {_names(report.inputs) or "its placeholders"}<br>Outputs: {_names(report.outputs)}</small></p>
<div class="columns">
<section id="nodes"><h2>Nodes after each step that changed the graph</h2>{_node_chart(report)}</section>
<section><h2>Time in each optimizer</h2>{_time_chart(report)}</section>
</div>
<h2>Ops</h2>{_ops(report)}
<h2>Built-in rules</h2>{_built_in_rules(report)}
</body></html>
"""


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(text(name[:200]) for name in names[:_MAX_NAMES]) + more


def _change(old: int, new: int) -> str:
    return f'<span class="{"less" if new < old else "more"}">{new - old:+,}</span>' if new != old else ""


def _card(label: str, value: str, remark: str) -> str:
    return f"<div><small>{label}</small><b>{value}</b>{remark}</div>"


def _cards(report: "Report") -> str:
    def compared(label: str, old: int, new: int, unit: str = "") -> str:
        was, now = (amount(each, unit) if unit else f"{each:,}" for each in (old, new))
        share = round(100 * (new - old) / old) if old else 0
        change = f' <span class="{"less" if new < old else "more"}">{share:+}%</span>' if share else ""
        return _card(label, now, f"from {was}{change}")

    before, after = report.before, report.after
    cards = [compared("size", before.bytes, after.bytes, "B"), compared("nodes", before.nodes, after.nodes)]
    if before.functions or after.functions:
        cards.append(compared("functions", before.functions, after.functions))
    for label, old, new in costs.rows(report.cost):
        cards.append(compared(label.replace("flops", "arithmetic"), old, new, "B" if "bytes" in label else "flop"))
    rewrites = sum(sum(record.rewrites.values()) for record in report.passes)
    cards.append(_card("optimized in", f"{report.seconds:.2f} s", f"with {rewrites:,} rewrites"))
    return "".join(cards) + _verdict(report.verification)


def _verdict(verification: Mapping[str, Any] | None) -> str:
    if verification is None:
        return _card("verification", "not run", "--verify runs it")
    errors = [each["error"] for each in verification["outputs"] if each["error"] is not None]
    return _card("verification", text(verification["status"]), f"error {max(errors):.2g}" if errors else "")


def _figures(figures: Mapping[str, Any]) -> str:
    sections = []
    for title, figure in figures.items():
        match figure:
            case {"layers_in_8_bits": int(), "speed": float(), "error": float()} if title == EIGHT_BITS:
                body = _eight_bits(figure)
            case [{"layer": str(), "reason": str()}, *_] if title == FLOAT_LAYERS:
                body = _float_layers(figure)
            case _:
                body = _figure(figure)
        sections.append(f"<h2>{text(title[:200])}</h2>{body}")
    return "".join(sections)


def _eight_bits(figure: Mapping[str, Any]) -> str:
    if not (count := figure["layers_in_8_bits"]):
        return "<p>The whole model stays in float.</p>"
    cards = (
        _card("speed", f"{figure['speed']:.2f} times", "that of optimized float"),
        _card("size", f"{figure['size']:.0%}", "of optimized float"),
        _card("error", f"{figure['error']:.2g}", f"with {text(spelled(figure['tolerance']))} allowed"),
        _card("layers in 8 bits", f"{count:,} of {count + figure['layers_in_float']:,}", text(figure["method"])),
    )
    return f'<div class="cards" id="eight-bits">{"".join(cards)}</div>'


def _float_layers(rows: Sequence[Mapping[str, str]]) -> str:
    """Many layers stay for one reason, which is said once."""
    by_reason: dict[str, list[str]] = {}
    for row in rows:
        by_reason.setdefault(row["reason"], []).append(row["layer"])
    return "".join(
        f"<details{' open' * (len(names) <= _MAX_NAMES)}><summary>{text(reason[:400])} "
        f"<small>{len(names):,} layer{'s' * (len(names) > 1)}</small></summary>"
        f"<ul>{''.join(f'<li>{text(name[:200])}</li>' for name in names[:_MAX_ROWS])}</ul>{_more(names)}</details>"
        for reason, names in list(by_reason.items())[:_MAX_ROWS]
    )


def _more(rows: Sequence[Any]) -> str:
    return f"<p>and {len(rows) - _MAX_ROWS:,} more</p>" if len(rows) > _MAX_ROWS else ""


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


def _figure(figure: Any) -> str:
    table = as_table(figure)
    if table is None:
        return f"<p>{text(spelled(figure)[:2000])}</p>"
    kinds = [' class="number"' * table.is_numeric(column) for column in range(len(table.headings))]

    def row(tag: str, cells: Sequence[Any]) -> str:
        shown = (f"<{tag}{kind}>{text(spelled(cell)[:400])}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(shown)}</tr>"

    head = row("th", table.headings) if any(table.headings) else ""
    body = "".join(row("td", cells) for cells in table.rows[:_MAX_ROWS])
    return f'<div class="wide"><table>{head}{body}</table></div>{_more(table.rows)}'


def _node_chart(report: "Report") -> str:
    """A running total of the whole model, since a pass counts only the nodes of its own meta graph."""
    nodes = report.before.nodes
    rows = [("(as read)", [f"{nodes:,}", ""], nodes)]

    def add(label: str, change: int, remark: str = "") -> None:
        nonlocal nodes
        nodes += change
        rows.append((label, [f"{nodes:,}", remark or _change(0, change) or "0"], nodes))

    if report.prepared_nodes not in (None, nodes):
        add("(selecting and freezing)", (report.prepared_nodes or 0) - nodes)
    for record in report.passes:
        if record.status != "unchanged":
            add(record.name, record.nodes_after - record.nodes_before, "rolled back" if record.error else "")
    if packaged := report.after.nodes - nodes:
        add("(packaging)", packaged)
    remark = "<p><small>Packaging adds such nodes as those that load the weights and check the inputs.</small></p>"
    return _table(("step", "nodes", "change"), rows) + remark * (packaged > 0)


def _time_chart(report: "Report") -> str:
    calls, seconds = Counter(record.name for record in report.passes), dict[str, float]()
    for record in report.passes:
        seconds[record.name] = seconds.get(record.name, 0) + record.seconds
    ranked = [(name, calls[name], t) for name, t in sorted(seconds.items(), key=lambda entry: -entry[1])]
    if len(rest := ranked[_MAX_TIMED:]) > 1:
        ranked[_MAX_TIMED:] = [(f"({len(rest)} others)", sum(each[1] for each in rest), sum(each[2] for each in rest))]
    return _table(("optimizer", "calls", "ms"), ((name, [str(n), f"{t * 1000:,.1f}"], t) for name, n, t in ranked))


def _ops(report: "Report") -> str:
    old, new = Counter(report.before.ops), Counter(report.after.ops)
    ops = sorted(old | new, key=lambda op: (-abs(old[op] - new[op]), op))
    rows = (
        (op, [f"{old[op]:,}", f"{new[op]:,}", _change(old[op], new[op])], abs(old[op] - new[op]))
        for op in ops[:_MAX_ROWS]
    )
    return _table(("op", "before", "after", "change"), rows) + _more(ops)


def _own_rules(report: "Report") -> str:
    articles = []
    for rule in report.rules:
        reasons = "".join(f"<li>{text(line[:2000])}</li>" for line in rules.reasons(rule))
        body = f"<ul>{reasons}</ul>" if reasons else ""
        articles.append(_rule(report, rule.optimizer, rule.name, rule.fired, body, is_open=len(report.rules) <= 3))
    return f'<section id="rules"><h2>Your rules</h2>{"".join(articles)}</section>' if articles else ""


def _built_in_rules(report: "Report") -> str:
    plugins, counts = {rule.optimizer for rule in report.rules}, Counter[tuple[str, str]]()
    for record in report.passes:
        if record.name not in plugins:
            counts.update({(record.name, rule): count for rule, count in record.rewrites.items()})
    return "".join(_rule(report, *key, count) for key, count in counts.items()) or "<p>None fired.</p>"


def _rule(report: "Report", optimizer: str, rule: str, count: int, body: str = "", is_open: bool = True) -> str:
    each = next((each for each in report._illustrations if (each.optimizer, each.rule) == (optimizer, rule)), None)
    if each and (each.before or each.after):
        place = text(each.node[:300]) + (f" in {text(each.function[:300])}" if each.function else "")
        body += (
            f'<details{" open" * is_open}><summary><small>first at {place}</small></summary><div class="pair">'
            f"<figure><figcaption>before</figcaption>{draw(each.before, 'removed')}</figure>"
            f"<figure><figcaption>after</figcaption>{draw(each.after, 'added')}</figure></div></details>"
        )
    times = f"<small>fired {'once' if count == 1 else f'{count:,} times'}</small>"
    title = text(rule if rule == optimizer else f"{optimizer}: {rule}")
    return f"<article><h3>{title} {times if count else '<small class=warning>never fired</small>'}</h3>{body}</article>"

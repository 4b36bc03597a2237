"""What the commands show at a terminal. Names from a model are only ever plain text here."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optihost.errors import printable
from optihost.pipeline.reporting.progress import LISTENER

if TYPE_CHECKING:
    from optihost.pipeline.reporting.report import Report

_SHOWN_OPS, _SHOWN_ROWS = 20, 12
_PATIENCE = 0.5  # seconds of work before a progress bar is worth its flicker
_REFRESH = 0.1


def line(text: str) -> None:
    print(printable(text))


def table(headings: Sequence[str], *sections: Iterable[Sequence[Any]], numeric: Sequence[int] = ()) -> None:
    groups = [
        [[f"{cell:,}" if type(cell) is int else printable(str(cell)) for cell in row] for row in section]
        for section in sections
    ]
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    draw = _fitted if is_terminal else _unwrapped
    print(draw(list(map(printable, headings)), list(filter(None, groups)), numeric), end="")


def _fitted(headings: list[str], groups: list[list[list[str]]], numeric: Sequence[int]) -> str:
    """A table within the terminal's width."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for index, heading in enumerate(headings):
        shown.add_column(Text(heading), justify="right" if index in numeric else "left", overflow="fold")
    for group in groups:
        for row in group:
            shown.add_row(*map(Text, row))
        shown.add_section()
    # Left to print by itself, rich would end the process at a closed pipe.
    with (screen := Console(markup=False, highlight=False, emoji=False)).capture() as captured:
        screen.print(shown)
    return captured.get()


def _unwrapped(headings: list[str], groups: list[list[list[str]]], numeric: Sequence[int]) -> str:
    """For a pipe or a log, where each row has to stay one line. It also spares a script the time to import rich."""
    columns = itertools.zip_longest(headings, *itertools.chain(*groups), fillvalue="")
    widths = [max(map(len, column)) for column in columns]

    def spaced(row: list[str]) -> str:
        cells = ((str.rjust if index in numeric else str.ljust)(cell, widths[index]) for index, cell in enumerate(row))
        return "   ".join(cells).rstrip() + "\n"

    head = spaced(headings) + "\u2500" * (sum(widths) + 3 * len(widths) - 3) + "\n" if any(headings) else ""
    return head + "\n".join("".join(map(spaced, group)) for group in groups)


def _gains(report: "Report") -> None:
    from optihost.pipeline.reporting.figures import amount

    def gain(label: str, old: int, new: int, unit: str) -> None:
        sides = [amount(each, unit) if unit else f"{each:,}" for each in (old, new)]
        share = round(100 * (new - old) / old) if old else 0
        line(f"{label:11}{sides[0]:>11} -> {sides[1]:<11}{f' {share:+}%' if share else ''}".rstrip())

    gain("size", report.before.bytes, report.after.bytes, "B")
    if report.cost:
        gain("arithmetic", report.cost["before"]["flops"], report.cost["after"]["flops"], "flop")
    gain("nodes", report.before.nodes, report.after.nodes, "")


def next_step(options: Mapping[str, Any], *, is_converted: bool) -> str:
    """The one thing that is most worth trying after a run with these options."""
    if options.get("target", "portable") == "portable" and not is_converted:
        return "name what will run it, as in --target serving, for a faster model"
    if not options.get("verify"):
        return "add --verify to compare its answers with the original's"
    return "optihost profile IN OUT shows what it gains in time and memory"


def summary(report: "Report", advice: str = "", *, with_ops: bool = False) -> None:
    """What was gained, and what the optimizers had to say."""
    from optihost.models.wording import counted
    from optihost.pipeline.reporting import rules

    _gains(report)
    if with_ops:
        line("")
        _ops(report)
    rewrites = sum(sum(record.rewrites.values()) for record in report.passes)
    line(f"time: {report.seconds:.2f} s, for {counted(rewrites, 'rewrite')} in {len(report.passes)} passes")
    for title, figure in report.figures.items():
        _figure(title, figure)
    for note in (*rules.lines(report.rules), *report.notes):
        line(note)
    if advice:
        line(f"next: {advice}")


def _ops(report: "Report") -> None:
    from optihost.pipeline.reporting import costs

    before, after = report.before, report.after

    def row(label: str, old: int, new: int) -> tuple[str, int, int, str]:
        return label, old, new, f"{new - old:+,}" if new != old else ""

    ops = sorted(before.ops | after.ops, key=lambda op: (-abs(before.ops.get(op, 0) - after.ops.get(op, 0)), op))
    rows = [row(op, before.ops.get(op, 0), after.ops.get(op, 0)) for op in ops[:_SHOWN_OPS]]
    if others := ops[_SHOWN_OPS:]:
        rows.append(row(f"{len(others)} other ops", *(sum(s.ops.get(op, 0) for op in others) for s in (before, after))))
    totals = [row("nodes", before.nodes, after.nodes), row("bytes", before.bytes, after.bytes)]
    if before.functions or after.functions:
        totals.insert(1, row("functions", before.functions, after.functions))
    table(
        ("op", "before", "after", "change"),
        rows,
        totals,
        [row(*each) for each in costs.rows(report.cost)],
        numeric=(1, 2, 3),
    )


def tuning(report: "Report") -> None:
    """What `tune` tried, all of it."""
    _figure("Tuning", report.figures["Tuning"], limit=None)
    for note in report.notes:
        line(note)


def _figure(title: str, figure: Any, limit: int | None = _SHOWN_ROWS) -> None:
    from optihost.pipeline.reporting.figures import as_table, spelled

    found = as_table(figure)
    if found is None:
        line(f"{title}: {spelled(figure)[:1000]}")
        return
    print()
    line(f"{title}:")
    rows = [[spelled(cell)[:200] for cell in row] for row in found.rows[:limit]]
    table(found.headings, rows, numeric=list(filter(found.is_numeric, range(len(found.headings)))))
    if len(found.rows) > len(rows):
        line(f"and {len(found.rows) - len(rows):,} more, which --report has")


def brief(destination: str, report: "Report") -> None:
    """One model among several."""
    from optihost.pipeline.reporting import rules

    before, after = report.before, report.after
    line(f"wrote {destination}: {before.nodes:,} -> {after.nodes:,} nodes, {before.bytes:,} -> {after.bytes:,} bytes")
    for note in (*rules.lines(report.rules), *report.notes):
        line(f"  {note}")


@contextlib.contextmanager
def progress(seconds: float | None = None) -> Iterator[None]:
    """At a terminal, show what `report_progress` is told. With `seconds`, the bar fills as they pass.

    It appears, and rich is imported, only once the work has turned out long.
    """
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    started, step, ended = time.monotonic(), "reading", threading.Event()

    def listen(new: str) -> None:
        nonlocal step
        step = new

    def show() -> None:
        if ended.wait(_PATIENCE):
            return
        from rich import console, progress

        text = progress.TextColumn("{task.description}", markup=False)
        columns = progress.BarColumn(), progress.TimeElapsedColumn(), text
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task(printable(step), total=seconds or None)
            while not ended.wait(_REFRESH):
                spent = min(time.monotonic() - started, 0.99 * (seconds or 0))  # a full bar would stop its clock
                bar.update(task, description=printable(step), completed=spent)

    listening, thread = LISTENER.set(listen), threading.Thread(target=show)
    thread.start()
    try:
        yield
    finally:
        LISTENER.reset(listening)
        ended.set()
        thread.join()


def shape(dims: Sequence[int | None] | None) -> str:
    return "unknown" if dims is None else f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"

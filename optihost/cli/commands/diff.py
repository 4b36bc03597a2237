"""`optihost diff`."""

import contextlib
import dataclasses
import json

import click

from optihost.cli import helping

FORMAT_VERSION = 1


@click.command("diff", cls=helping.Command)
@click.argument("old", metavar="A")
@click.argument("new", metavar="B")
@click.option(
    "--limit", type=click.IntRange(0), default=50, show_default=True, help="Nodes to list of each kind; 0: all."
)
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
def command(old: str, new: str, limit: int, as_json: bool) -> None:
    """Show the nodes that B adds, removes and changes, and how the op counts differ."""
    from optihost.cli import display
    from optihost.models import model
    from optihost.pipeline.reporting.changes import compare
    from optihost.runtimes.fetching import fetch_model

    with contextlib.ExitStack() as copies:
        found = compare(*(model.read(copies.enter_context(fetch_model(source))).graph for source in (old, new)))
    if as_json:
        print(json.dumps({"format": "optihost-diff", "version": FORMAT_VERSION, **dataclasses.asdict(found)}, indent=1))
        return
    for mark, functions in (("-", found.removed_functions), ("+", found.added_functions)):
        for name in functions[: limit or None]:
            display.line(f"{mark} function {name}")
    for mark, changes in (("-", found.removed), ("+", found.added), ("~", found.changed)):
        for change in changes[: limit or None]:
            display.line(f"{mark} {change.name} ({change.op}){f' in {change.function}' if change.function else ''}")
            for detail in change.details:
                display.line(f"      {detail if len(detail) < 300 else detail[:300] + '...'}")
        if limit and len(changes) > limit:
            display.line(f"{mark} and {len(changes) - limit:,} more")
    if found.ops:
        display.line("")
        rows = [(op, was, now, f"{now - was:+,}") for op, (was, now) in found.ops.items()]
        display.table(("op", "A", "B", "change"), rows, numeric=(1, 2, 3))
    display.line(f"{len(found.added):,} nodes added, {len(found.removed):,} removed, {len(found.changed):,} changed")

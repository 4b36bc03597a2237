"""`optihost bisect`."""

from pathlib import Path
from typing import Any

import click

from optihost.cli import helping
from optihost.cli.flags import PIPELINE, given, option_flags

_SHOWN_NODES = 24


@click.command("bisect", cls=helping.Command)
@click.argument("source", metavar="IN")
@click.option(
    "-o", "--output", "folder", default="reproducer", metavar="DIR", type=click.Path(file_okay=False, path_type=Path),
    help="Where to save the reproducer. Default: reproducer.",
)  # fmt: skip
@option_flags(name for name in PIPELINE if name not in ("dump", "deadline"))
@click.option("--as-graph", is_flag=True, help="Make a GraphDef of a SavedModel, as `optimize -o model.pb` does.")
@click.pass_context
def command(context: click.Context, /, source: str, folder: Path, **flags: Any) -> None:
    """Find the first pass, and the first rewrite in it, that makes the model IN fail verification.

    Give it the flags of the `optimize` that failed. Exit status 1 means that it found a fault, and 0 that there is none.
    """
    from optihost.cli.display import line
    from optihost.cli.tools import bisect_reproducer as reproducers
    from optihost.cli.tools.bisect import Bisection
    from optihost.io import locations
    from optihost.io.formats import provenance
    from optihost.pipeline.task import Task
    from optihost.runtimes.fetching import fetch

    locations.check_destination(str(folder / "replay.sh"), may_be_folder=False)
    task = Task.of(given(flags))
    sources = context.with_resource(provenance.tracked())
    with fetch(source, task) as (local, task):
        locations.note_model(task.checks.verify_inputs)  # a reproducer holds real inputs, and values from assets
        sources.include(sources.with_data())
        bisection = Bisection(local, task)
        culprit = bisection.culprit() if bisection.final.failures and not bisection.remodeler else None
        for text in (culprit.verification if culprit else bisection.final).lines():
            line(text)
        if not bisection.final.failures:
            line("No pass makes verification fail.")
            return
        if bisection.remodeler:
            line(f"first wrong pass: {bisection.remodeler} (it changes the whole model in one step)")
            context.exit(1)
        if culprit is None:
            line("It fails before any pass has run, so the fault is in reading, pinning or freezing the model.")
            context.exit(1)
        culprit = reproducers.locate(bisection, culprit)
        place = f"{culprit.node!r}" + (f" in the function {culprit.function!r}" if culprit.function else "")
        line(f"first wrong pass: {culprit.step.name} (pass {culprit.position} of the run)")
        if culprit.rewrite:
            line(f"first wrong rewrite: {culprit.rule} at {place} ({culprit.rewrite:,} of {culprit.rewrites:,})")
        elif culprit.node:
            line(f"first wrong node: {place} (the pass makes all its changes at once)")
        reproducer = reproducers.reproduce(bisection, culprit)
        replay = reproducers.save(bisection, reproducer, folder)
    if not reproducer.is_cut:
        line(f"No small part shows the fault alone, so {folder} has the whole model, just before it.")
    else:
        line(f"reproducer: {len(reproducer.before):,} nodes and their real inputs, in {folder}")
        for label, graph in (("before", reproducer.before), ("after", reproducer.after)):
            for text in [f"  {label}:", *(f"    {each}" for each in graph.to_text().splitlines())]:
                if len(reproducer.before) <= _SHOWN_NODES:
                    line(text)
    line(f"replay: {replay}")
    context.exit(1)

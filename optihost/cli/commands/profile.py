"""`optihost profile`."""

import itertools
import os
from typing import TYPE_CHECKING, Any

import click

from optihost.cli import display, helping
from optihost.cli.flags import given, option_flags

if TYPE_CHECKING:
    from optihost.measuring.profiling.results import Profile, Share

_HELP = {
    "inputs": "Tensors to feed, besides the placeholders.",
    "outputs": "Tensors to fetch. Default: those of the signature, or every terminal node.",
    "preserve": "Nodes to run first, such as an initializer.",
    "input_shapes": "The shape to draw an input in.",
    "input_values": "The value to feed an input.",
    "tags": "The meta graph to run.",
    "signatures": "The signature to run. Default: serving_default.",
    "checkpoint": "The checkpoint of a .meta file. Default: the one beside it.",
    "plugins": "A plugin that declares the model's custom ops.",
}
_TOTALS = (
    ("request", "seconds", "s"),
    ("load", "load_seconds", "s"),
    ("first answer", "first_answer_seconds", "s"),
    ("peak memory", "peak_bytes", "B"),
    ("arithmetic", "flops", "FLOP"),
    ("bytes moved", "bytes", "B"),
    ("live tensors", "live_bytes", "B"),
    ("weights", "weight_bytes", "B"),
)


@click.command("profile", cls=helping.Command)
@click.argument("model", metavar="MODEL")
@click.argument("other", metavar="[OTHER]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the whole profile as JSON.")
@click.option("--report", metavar="FILE", help="Write the profile as an .html page, or as JSON.")
@click.option("--limit", type=click.IntRange(0), default=10, help="Rows to show in each table. 0 shows all.")
@option_flags(["verify_inputs", "op_libraries", "threads", "batch_sizes", "min_speedup"], **_HELP)
def command(model: str, other: str | None, as_json: bool, report: str | None, limit: int, **flags: Any) -> None:
    """Run MODEL as serving does, and show where the time, the arithmetic and the memory go. OTHER is one to compare."""
    from optihost.cli.job import check_side_file
    from optihost.io import locations
    from optihost.measuring.profiling import profile

    model, report = os.path.expanduser(model), report and os.path.expanduser(report)
    other = other and os.path.expanduser(other)
    check_side_file("the report", report, {"MODEL": model, "OTHER": other})
    options = given(flags)
    if other is None and flags["min_speedup"] is not None:
        raise click.UsageError("--min-speedup needs OTHER, the model that must be faster")
    least = options.pop("min_speedup", None)  # the profile is shown and written even if it falls short
    found = profile(model, other, **options)
    if report:
        locations.publish(found.save, report)
    if as_json:
        print(found.to_json())
    elif not locations.is_stdout(report):
        _show(found._both(), limit or None)
        _show_batches(found)
    found._require_speedup(least)


def _show(profiles: "list[Profile]", limit: int | None) -> None:
    if len(profiles) == 2:
        _matches(profiles[0], limit)
        print()
    for heading, shares in (
        ("op", [each.by_op() for each in profiles]),
        ("layer", [each.by_layer() for each in profiles]),
        ("node", [each.by_node() if len(profiles) == 1 else each._by_origin() for each in profiles]),
    ):
        if len(profiles) == 1:
            _shares(heading, shares[0], limit)
        else:
            _compared(heading, *shares, limit=limit, is_timed=profiles[0].seconds is not None)
        print()
    rows = []
    for label, name, unit in _TOTALS:
        numbers = [getattr(each, name) for each in profiles]
        if None not in numbers:
            ratio = [f"{numbers[1] / numbers[0]:.2f}" if numbers[0] else ""] if len(numbers) == 2 else []
            rows.append([label, *(_amount(number, unit) for number in numbers), *ratio])
    sides = (
        [profiles[0].model]
        if len(profiles) == 1
        else [*(f"{s}: {p.model}" for s, p in zip("AB", profiles, strict=True)), "B / A"]
    )
    display.table(["", *sides], rows, numeric=(1, 2, 3))
    first = profiles[0]
    shapes = [f"{key} {display.shape(dims)}" for key, dims in itertools.islice(first.input_shapes.items(), 6)]
    more = f" and {len(first.input_shapes) - len(shapes)} more" * (len(first.input_shapes) > len(shapes))
    display.line(f"inputs: {', '.join(shapes) or 'none'}{more}")
    for note in dict.fromkeys(note for each in profiles for note in each.notes):
        display.line(note)


def _show_batches(found: "Profile") -> None:
    from optihost.cli import display
    from optihost.measuring.speedups import spelled

    if len(found.batches) > 1:
        columns = [each for each in _TOTALS if each[1] in ("seconds", "peak_bytes", "flops")]
        sides = [" A", " B"] if found.other else [""]
        rows = [
            [
                each.batch_size,
                *(_amount(getattr(side, name), unit) for _, name, unit in columns for side in each._both()),
            ]
            for each in found.batches
        ]
        print()
        display.table(["batch", *(label + side for label, *_ in columns for side in sides)], rows, numeric=range(7))
    if found.speedup:
        display.line(f"B is {spelled(found._speedups())}")


def _shares(heading: str, shares: "list[Share]", limit: int | None) -> None:
    total = sum(share.seconds or 0 for share in shares)
    rows = [
        [
            share.name,
            share.op + f" ({share.was})" * bool(share.was) if heading == "node" else share.nodes,
            *([_amount(share.seconds, "s"), f"{(share.seconds or 0) / total:.1%}"] if total else []),
            _amount(share.flops, "FLOP"),
            _amount(share.bytes, "B"),
        ]
        for share in shares[:limit]
    ]
    headings = [heading, "op" if heading == "node" else "nodes", *(["time", "share"] if total else [])]
    display.table([*headings, "arithmetic", "bytes moved"], rows, numeric=range(1 + (heading == "node"), 6))


def _matches(first: "Profile", limit: int | None) -> None:
    label, field, unit = ("arithmetic", "flops", "FLOP") if first.seconds is None else ("time", "seconds", "s")
    rows = [
        [*each.ops, each.places, *(_amount(number, unit) for number in getattr(each, field))]
        for each in first._matches[:limit]
    ]
    display.table(["ops in A", "are in B", "places", f"{label} A", f"{label} B"], rows, numeric=(2, 3, 4))


def _compared(heading: str, *sides: "list[Share]", limit: int | None, is_timed: bool) -> None:
    named = [{share.name: share for share in side} for side in sides]
    names = dict.fromkeys(share.name for pair in itertools.zip_longest(*sides) for share in pair if share)
    columns = [("time", "seconds", "s")] * is_timed + [("arithmetic", "flops", "FLOP")]
    rows = [
        [name, *(_amount(getattr(side.get(name), field, None), unit) for _, field, unit in columns for side in named)]
        for name in itertools.islice(names, limit)
    ]
    display.table([heading, *(f"{label} {side}" for label, *_ in columns for side in "AB")], rows, numeric=range(1, 5))


def _amount(number: float | None, unit: str) -> str:
    from optihost.pipeline.reporting.figures import amount

    return amount(number, unit) if number else ""

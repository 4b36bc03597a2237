"""Draws a few nodes as inline SVG, with data flowing downwards."""

from collections.abc import Sequence
from html import escape

from optihost.errors import printable
from optihost.pipeline.reporting.observers import Box

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 132, 38, 12, 26


def text(value: object) -> str:
    """Anything from a model or a plugin, as text that no browser takes for markup."""
    return escape(printable(str(value)))


def draw(boxes: Sequence[Box], unmatched: str) -> str:
    """`unmatched` is the CSS class for nodes that the other side does not have."""
    if not boxes:
        return '<p class="gone">nothing</p>'
    depths = dict.fromkeys((box.name for box in boxes), 0)
    for _ in boxes:  # as many rounds as the longest path can need, which also ends a loop's cycle
        for box in boxes:
            for name, _ in box.inputs:
                depths[name] = min(max(depths[name], depths[box.name] + 1), len(boxes))
    readers = [name for box in boxes for name, _ in box.inputs]
    ordered = sorted(boxes, key=lambda box: readers.index(box.name) if box.name in readers else -1)  # fewer crossings
    rows = [
        [box for box in ordered if depths[box.name] == depth] for depth in sorted(set(depths.values()), reverse=True)
    ]
    width, height = max(map(len, rows)) * (_WIDTH + _GAP_X), len(rows) * (_HEIGHT + _GAP_Y) - _GAP_Y + 4
    places = {
        box.name: (
            (width - len(row) * (_WIDTH + _GAP_X) + _GAP_X) // 2 + column * (_WIDTH + _GAP_X),
            2 + level * (_HEIGHT + _GAP_Y),
        )
        for level, row in enumerate(rows)
        for column, box in enumerate(row)
    }
    parts = []
    for box in boxes:
        for index, (name, is_control) in enumerate(box.inputs):
            x1, y1 = places[name][0] + _WIDTH // 2, places[name][1] + _HEIGHT
            x2, y2 = places[box.name][0] + _WIDTH * (index + 1) // (len(box.inputs) + 1), places[box.name][1]
            curve = f"M{x1} {y1}C{x1} {y1 + _GAP_Y // 2} {x2} {y2 - _GAP_Y // 2} {x2} {y2}"
            parts.append(f'<path class="{"control" if is_control else "data"}" d="{curve}"/>')
    for box in boxes:
        (x, y), kind = places[box.name], unmatched if box.status == "unmatched" else box.status
        parts.append(
            f'<g class="{kind}" transform="translate({x} {y})"><title>{text(box.name[:300])}</title>'
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
            f'<text class="op" x="{_WIDTH // 2}" y="16">{text(_end(box.op, 19))}</text>'
            f'<text x="{_WIDTH // 2}" y="30">{text(_end(box.note or box.name, 21))}</text></g>'
        )
    return f'<svg role="img" viewBox="0 0 {width} {height}" width="{width}">{"".join(parts)}</svg>'


def _end(label: str, room: int) -> str:
    return label if len(label) <= room else "…" + label[1 - room :]

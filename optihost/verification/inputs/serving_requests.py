"""Reading the JSON bodies of TensorFlow Serving's predict requests: one to a file, or one to a line."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array

UNNAMED = "arr_0"
"""The name of a request's only value if it gives none. It is NumPy's for the first unnamed array."""

_SPACE = re.compile(r"\s*")


class Body(NamedTuple):
    signature: str | None
    arrays: dict[str, Array]


def is_json(start: bytes) -> bool:
    return start.decode(json.detect_encoding(start), "ignore").lstrip()[:1] in ("{", "[")


def read(data: bytes) -> list[Body]:
    """Raises ValueError, which names the line of a bad request."""
    text, bodies = data.decode(json.detect_encoding(data)), []
    for start, document in _documents(text):
        try:
            bodies.append(_body(document))
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            raise ValueError(f"in the request at line {line}, {error}") from None
    return bodies


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    decoder, end = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        try:
            document, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise ValueError("its lists are nested too deeply") from None
        yield start, document


def _body(document: Any) -> Body:
    if not isinstance(document, dict) or ("instances" in document) == ("inputs" in document):
        raise ValueError('there must be either "instances" or "inputs", as in {"instances": [[1.0, 2.0]]}')
    signature = document.get("signature_name") or None
    if not isinstance(signature, str | None):
        raise ValueError('"signature_name" is not a string')
    if "inputs" in document:
        columns = document["inputs"] if _is_named(document["inputs"]) else {UNNAMED: document["inputs"]}
    elif not isinstance(rows := document["instances"], list) or not rows:
        raise ValueError('"instances" is not a list with an instance in it')
    elif not any(map(_is_named, rows)):
        columns = {UNNAMED: rows}
    elif all(_is_named(row) and row.keys() == rows[0].keys() for row in rows):
        columns = {name: [row[name] for row in rows] for name in rows[0]}
    else:
        raise ValueError("the instances do not all name the same inputs")
    if not columns:
        raise ValueError("there is no value")
    return Body(signature, {name: _array(name, value) for name, value in columns.items()})


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _array(name: str, value: Any) -> Array:
    subject = "the values" if name == UNNAMED else f"the values of {name!r}"
    cells = np.array(value, object)
    kinds = set(map(type, cells.ravel()))
    if list in kinds:
        raise ValueError(f"{subject} are lists of different lengths")
    if kinds and kinds <= {str, dict}:
        return np.array([_bytes(cell) for cell in cells.ravel()], object).reshape(cells.shape)
    if not (kinds <= {int, float} or kinds == {bool}) or (array := np.array(value)).dtype == object:
        raise ValueError(f"{subject} are not all numbers of up to 64 bits, all strings or all bools")
    return array


def _bytes(cell: str | dict[str, Any]) -> bytes:
    if isinstance(cell, str):
        return cell.encode()
    if _is_named(cell) or not isinstance(cell["b64"], str):
        raise ValueError('an object among the values must be {"b64": "..."}')
    return base64.b64decode(cell["b64"], altchars=b"-_")

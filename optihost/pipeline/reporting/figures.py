"""Figures: structured results that a plugin adds to the report, as plain data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optihost.errors import OptihostError

EIGHT_BITS, FLOAT_LAYERS = "8-bit arithmetic", "Layers in float"
"""The titles of what the search for 8-bit layers reports."""


def plain(value: Any) -> Any:
    """A copy made of what JSON has. A number that is not finite becomes None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    raise OptihostError(f"a figure is made of numbers, text, lists and dicts, not of a {type(value).__name__}")


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[Any]]

    def is_numeric(self, column: int) -> bool:
        return all(type(row[column]) in (int, float, type(None)) for row in self.rows)


def as_table(figure: Any) -> Table | None:
    """A list of dicts has a row for each dict, and a dict has one for each entry. Anything else is one line."""
    if isinstance(figure, dict) and figure:
        return Table(["", ""], [list(entry) for entry in figure.items()])
    if isinstance(figure, list) and figure and all(isinstance(row, dict) for row in figure):
        headings = list(dict.fromkeys(key for row in figure for key in row))
        return Table(headings, [[row.get(key) for key in headings] for row in figure])
    return None


def amount(number: float, unit: str) -> str:
    scales = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1} if unit != "s" else {"": 1, "m": 1e-3, "µ": 1e-6}
    prefix = next((each for each, size in scales.items() if number >= 0.9995 * size), list(scales)[-1])
    return f"{number / scales[prefix]:.3g} {prefix}{unit}"


def spelled(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {spelled(each)}" for key, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(spelled, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)

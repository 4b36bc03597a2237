"""Ops that map floats to a few integer levels and back. Each step is in float32 and in the kernel's order."""

from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops.facts import Fact, Shape
from optihost.ops.guards import afford, finite, normal, require
from optihost.ops.registry import Attrs, evaluator, keeps_shape, shape_rule

_NARROW = frozenset({DType.qint8, DType.quint8, DType.qint16, DType.quint16})
_HALF = np.float32(0.5)  # NumPy 1 would widen a float32 scalar that meets a Python number


keeps_shape(
    *("Dequantize", "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"),
    *("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4"),
)


@shape_rule("QuantizeV2", "QuantizedBiasAdd", "QuantizedRelu", "QuantizedRelu6", "Requantize")
def _with_range(attrs: Attrs, x: Fact, *_: Fact) -> list[Shape]:
    limits = () if attrs.get("axis", -1) == -1 else None
    return [x.shape, limits, limits]


@shape_rule("RequantizationRange")
def _range_shapes(attrs: Attrs, *_: Fact) -> list[Shape]:
    return [(), ()]


def _checked(x: Any) -> Array:
    return finite(normal(np.asarray(x)))


def _round(x: Any) -> Any:
    """To the nearest whole number, and away from zero on a tie."""
    whole = np.trunc(x)
    return whole + np.trunc((x - whole) / _HALF)


def _levels(attrs: Attrs, x: Array, low: Array, high: Array) -> tuple[np.float32, np.float32]:
    """The lowest and highest integer of the op's type."""
    require(attrs["T"] in _NARROW and attrs["axis"] == -1 and low.ndim == high.ndim == 0)
    require(_checked(low) <= _checked(high))
    afford(x.shape, 4, x)
    limits = np.iinfo(attrs["T"].numpy)
    return np.float32(limits.min), np.float32(limits.max)


@evaluator("Dequantize")
def _dequantize(attrs: Attrs, x: Array, low: Array, high: Array) -> Array:
    require(attrs["dtype"] is DType.float32)
    first, last = _levels(attrs, x, low, high)
    values = x.astype(np.float32)
    if attrs["mode"] == "SCALED":
        scale = max(low / (first + attrs["narrow_range"]), high / last) if first else high / last
        return _checked(values * _checked(scale))
    scale = _checked((high - low) / (last - first))
    if attrs["mode"] == "MIN_COMBINED":
        return _checked((values - first) * scale + low)
    require(attrs["mode"] == "MIN_FIRST")
    start = _round(low / scale) * scale if high != low else low
    return _checked((start - first * scale) + values * scale)


@evaluator("QuantizeV2")
def _quantize(attrs: Attrs, x: Array, given_low: Array, given_high: Array) -> list[Array]:
    first, last = _levels(attrs, _checked(x), given_low, given_high)
    require(
        attrs["round_mode"] == "HALF_AWAY_FROM_ZERO"
        or (attrs["round_mode"], attrs["mode"]) == ("HALF_TO_EVEN", "SCALED")
    )
    zero, one = np.float32(0), np.float32(1)
    low: Any = min(zero, given_low[()])
    margin = np.maximum(one, np.maximum(np.abs(given_low), np.abs(given_high))) * np.float32(
        attrs["ensure_minimum_range"]
    )
    high: Any = max(zero, max(given_high[()], low + margin))
    require(low < high)
    if attrs["mode"] == "SCALED":
        first += attrs["narrow_range"]
        scale = min([level / end for level, end in ((first, low), (last, high)) if level * end > 0])
        low, high = first / scale, last / scale
        levels = (np.rint if attrs["round_mode"] == "HALF_TO_EVEN" else _round)(np.clip(x, low, high) * scale)
    elif attrs["mode"] == "MIN_FIRST":
        scale = (last - first) / (high - low)
        levels = np.clip(_round(x * scale) - (_round(low * scale) - first), first, last)
    else:
        require(attrs["mode"] == "MIN_COMBINED")
        scale = (last - first) / (high - low)
        scaled = (np.clip(x, low, high) - low) * scale
        levels = _round(scaled + first) if first else np.trunc(scaled + _HALF)
    require(_checked(scale) and ((first <= levels) & (levels <= last)).all())
    return [np.asarray(levels).astype(attrs["T"].numpy), _checked(low), _checked(high)]


def _fake_quantize(attrs: Attrs, x: Array, low: Array, high: Array, divides: bool = False) -> Array:
    """One kernel divides by the scale where the others multiply by its inverse, which is a whole level at a tie."""
    require(2 <= attrs["num_bits"] <= 16 and (_checked(low) < _checked(high)).all())
    afford(x.shape, 4, x)
    first, last = np.float32(attrs["narrow_range"]), np.float32(2 ** attrs["num_bits"] - 1)
    scale, inverse = _checked((high - low) / (last - first)), _checked((last - first) / (high - low))
    # The range moves a little, so that 0 is one of the levels.
    zero_level = _round(np.clip(first - low / scale, first, last))
    low, high = (first - zero_level) * scale, (last - zero_level) * scale
    shifted = np.clip(_checked(x), low, high) - low
    steps = shifted / scale if divides else shifted * inverse
    return _checked(np.floor(steps - np.floor(-low * inverse + _HALF) + _HALF) * scale)


@evaluator("FakeQuantWithMinMaxArgs")
def _fake_with_attrs(attrs: Attrs, x: Array) -> Array:
    return _fake_quantize(attrs, x, np.array(attrs["min"], np.float32), np.array(attrs["max"], np.float32))


@evaluator("FakeQuantWithMinMaxVars")
def _fake_with_inputs(attrs: Attrs, x: Array, low: Array, high: Array) -> Array:
    require(low.ndim == high.ndim == 0)
    return _fake_quantize(attrs, x, low, high, divides=True)


@evaluator("FakeQuantWithMinMaxVarsPerChannel")
def _fake_per_channel(attrs: Attrs, x: Array, low: Array, high: Array) -> Array:
    require(x.ndim and low.shape == high.shape == x.shape[-1:])
    return _fake_quantize(attrs, x, low, high)

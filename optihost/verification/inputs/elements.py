"""Draws an input's elements so that they meet the model's demand: keys that it knows, indices in range, real files."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.runtimes.tensorflow import runtime
from optihost.verification.inputs import media
from optihost.verification.inputs.demands import Demand, Feature

_WORDS = (b"the", b"a", b"of", b"cat", b"dog", b"hello", b"world", b"good", b"bad", b"movie", b"1", b"2")
_UNKNOWN_KEY_EVERY = 5  # what a table does with a key that it lacks is part of the model too
_WORDS_IN_A_TEXT = 3


@dataclass(frozen=True)
class Style:
    """One way to draw inputs. `batches` has an open first size for each call, and `size` is any other open size."""

    batches: tuple[int, int]
    size: int
    rank: int
    floats: tuple[float, float]
    integers: tuple[int, int]
    strings: str
    channels: int | None = None
    """The last size of an input of rank 4 or more, if it is open."""
    spans_indices: bool = False
    """Whether an index takes its whole range, and not only the part of it that is among `integers`."""

    def shape(self, dims: tuple[int | None, ...], call: int) -> tuple[int, ...]:
        """The sizes to draw for a declared shape."""
        return tuple((self.size if axis else self.batches[call % 2]) if d is None else d for axis, d in enumerate(dims))


def keys_needed(count: int) -> int:
    """How many elements must be drawn for this many keys to be among them."""
    return count + count // (_UNKNOWN_KEY_EVERY - 1)


def numbers(dtype: DType, count: int, demand: Demand, style: Style, rng: np.random.Generator) -> Array:
    kind, (low, high) = dtype.numpy, style.integers
    if demand.keys and style.spans_indices:
        return np.array(_keys(demand, list(rng.integers(low, high, count, endpoint=True)), rng)).astype(kind)
    if demand.limit and style.spans_indices:
        last = min(demand.limit - 1, np.iinfo(kind).max if dtype.is_integer else 2**24)
        drawn = rng.integers(0, last, count, endpoint=True)
        drawn[1:2] = last  # a table that has lost rows has lost this one
        return drawn.astype(kind)
    if "int" in kind.name:
        high = min(high, demand.limit - 1) if demand.limit else high
        return rng.integers(min(low, high), high, count, endpoint=True).astype(kind)
    values: Any = rng.uniform(*style.floats, count)
    return np.asarray(values + 1j * rng.uniform(*style.floats, count) if kind.kind == "c" else values).astype(kind)


def strings(count: int, demand: Demand, style: Style, rng: np.random.Generator) -> list[bytes]:
    if style.strings == "empty":
        return [b""] * count
    if style.strings == "numbers" or demand.is_number:
        return [str(number).encode() for number in rng.integers(demand.limit or 10, size=count)]
    if demand.features is not None:
        return _examples(count, demand.features, style, rng)
    if demand.base64:
        return list(map(base64.urlsafe_b64encode, strings(count, demand.base64, style, rng)))
    if demand.decoder:
        return [_encoded(demand, style, rng) for _ in range(count)]
    if demand.columns:
        columns = [_values(column, count, style, rng) for column in demand.columns]
        cells = [[cell if isinstance(cell, bytes) else str(cell).encode() for cell in column] for column in columns]
        return [demand.delimiter.join(row) for row in zip(*cells, strict=True)]
    if demand.keys:
        step = _WORDS_IN_A_TEXT if demand.is_split else 1
        words = _keys(demand, [_WORDS[index] for index in rng.integers(len(_WORDS), size=count * step)], rng)
        return [b" ".join(words[start : start + step]) for start in range(0, len(words), step)]
    return [b" ".join(_WORDS[at] for at in rng.integers(len(_WORDS), size=rng.integers(1, 4))) for _ in range(count)]


def _keys(demand: Demand, unknown_keys: list[Any], rng: np.random.Generator) -> list[Any]:
    """`unknown_keys`, with most of them replaced by the table's own. No key comes twice until all have come."""
    order, drawn = rng.permutation(len(demand.keys)), list(unknown_keys)
    places = (place for place in range(len(drawn)) if (place + 1) % _UNKNOWN_KEY_EVERY)
    for turn, place in enumerate(places):
        drawn[place] = demand.keys[order[turn % len(order)]]
    return drawn


def _values(feature: Feature, count: int, style: Style, rng: np.random.Generator) -> list[Any]:
    if feature.dtype is DType.string:
        return strings(count * feature.length, feature.demand, style, rng)
    return list(numbers(feature.dtype, count * feature.length, feature.demand, style, rng).tolist())


def _examples(count: int, features: dict[bytes, Feature], style: Style, rng: np.random.Generator) -> list[bytes]:
    examples = [runtime.tensorflow().train.Example() for _ in range(count)]
    for key, feature in features.items():
        kind = {DType.string: "bytes_list", DType.int64: "int64_list"}.get(feature.dtype, "float_list")
        values = _values(feature, count, style, rng)
        for index, example in enumerate(examples):
            listed = getattr(example.features.feature[key.decode(errors="replace")], kind)
            listed.value.extend(values[index * feature.length : (index + 1) * feature.length])
    return [example.SerializeToString(deterministic=True) for example in examples]


def _encoded(demand: Demand, style: Style, rng: np.random.Generator) -> bytes:
    assert demand.decoder is not None
    op, attrs, shape = demand.decoder.op, demand.decoder.attrs, demand.decoded_shape or ()
    if op == "DecodeWav":
        return media.sound(max(shape, default=None), max(attrs["desired_channels"], 1), rng)
    if op.endswith("Raw"):
        count = math.prod(shape) if shape else style.size
        return numbers(attrs["out_type"], count, Demand(), style, rng).tobytes()
    channels = attrs.get("channels") or style.channels or 3
    if shape and shape[-1] <= 4:
        *sizes, channels = shape
        shape = tuple(sizes)
    height, width = shape[-2:] if len(shape) >= 2 else (style.size, style.size)
    return media.image(op, height, width, channels, rng)

"""Ops on strings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.facts import Fact, Shape
from optihost.ops.guards import INDICES, MAX_RESULT_BYTES, require, scalar
from optihost.ops.registry import Attrs, declare, evaluator, keeps_shape, shape_rule
from optihost.ops.traits import Trait

_MAX_STRINGS = 1 << 16

declare(
    Trait.UNARY | Trait.EXACT,
    *("AsString", "StaticRegexFullMatch", "StaticRegexReplace", "StringLength", "StringLower", "StringStrip"),
    *("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong", "StringToNumber", "StringUpper"),
)


keeps_shape(
    *("AsString", "DecodeBase64", "EncodeBase64", "RegexFullMatch", "RegexReplace", "StaticRegexFullMatch"),
    *("StaticRegexReplace", "StringLength", "StringLower", "StringStrip", "StringToHashBucket"),
    *("StringToHashBucketFast", "StringToHashBucketStrong", "StringToNumber", "StringUpper"),
)


@shape_rule("ShardedFilename", "ShardedFilespec", "StringFormat")
def _scalar(attrs: Attrs, *_: Fact) -> Shape:
    return ()


@shape_rule("StringJoin")
def _join_shape(attrs: Attrs, *inputs: Fact) -> Shape:
    shapes = [x.shape for x in inputs if x.shape != ()]
    return sizes.agree_shapes(shapes) if shapes else ()


@shape_rule("StringSplit", "StringSplitV2")
def _split_shapes(attrs: Attrs, *_: Fact) -> list[Shape]:
    return [(None, 2), (None,), (2,)]


@shape_rule("StringNGrams")
def _ngram_shapes(attrs: Attrs, words: Fact, splits: Fact) -> list[Shape]:
    return [(None,), splits.shape]


@shape_rule("DecodeRaw")
def _raw_shape(attrs: Attrs, x: Fact) -> Shape:
    return None if x.shape is None else (*x.shape, None)


def _each(function: Callable[..., Any], *inputs: Array) -> Array:
    elements = np.broadcast(*inputs)
    require(elements.size <= _MAX_STRINGS)
    return np.array([function(*parts) for parts in elements], object).reshape(elements.shape)


@evaluator("StringJoin")
def _join(attrs: Attrs, *inputs: Array) -> Array:
    separator = attrs["separator"].encode(errors="surrogateescape")
    count = max(x.size for x in inputs)
    require(len({x.shape for x in inputs if x.ndim}) <= 1 and count <= _MAX_STRINGS)
    require(count * sum(len(separator) + max(map(len, x.flat), default=0) for x in inputs) <= MAX_RESULT_BYTES)
    return _each(lambda *parts: separator.join(parts), *inputs)


@evaluator("StringLength")
def _length(attrs: Attrs, x: Array) -> Array:
    require(attrs["unit"] == "BYTE")
    return _each(len, x).astype(np.int32)


@evaluator("AsString")
def _as_string(attrs: Attrs, x: Array) -> Array:
    require(
        attrs["precision"] == attrs["width"] == -1 and not (attrs["scientific"] or attrs["shortest"] or attrs["fill"])
    )
    if attrs["T"] is DType.bool:
        return _each(lambda value: b"true" if value else b"false", x)
    require(attrs["T"] in INDICES)
    return _each(lambda value: b"%d" % value, x)


@evaluator("ShardedFilename")
def _sharded_name(attrs: Attrs, base: Array, shard: Array, count: Array) -> Array:
    require(b"\0" not in scalar(base))
    return np.array(b"%s-%05d-of-%05d" % (scalar(base), scalar(shard), scalar(count)), object)


@evaluator("ShardedFilespec")
def _sharded_pattern(attrs: Attrs, base: Array, count: Array) -> Array:
    require(b"\0" not in scalar(base))
    return np.array(b"%s-?????-of-%05d" % (scalar(base), scalar(count)), object)

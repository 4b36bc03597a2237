"""Ops that make a tensor from a shape or a few numbers."""

import math

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import is_small
from optihost.ops.facts import Dim, Fact, Shape, Size, derived, product
from optihost.ops.guards import (
    INDICES,
    PLAIN,
    REALS,
    WIDE_FLOATS,
    afford,
    finite,
    normal,
    require,
    scalar,
    vector,
    zero,
)
from optihost.ops.registry import Attrs, cannot_raise, evaluator, keeps_shape, shape_rule
from optihost.ops.sizes import axis_of, listed, single
from optihost.ops.traits import Trait


def _filled(shape: Shape, element: Dim) -> Fact | Shape:
    if element is None or shape is None or not is_small(shape):
        return shape
    count = product(shape)
    return Fact(shape=shape, elements=(element,) * count) if isinstance(count, int) else shape


@shape_rule("Fill")
def _fill_shape(attrs: Attrs, dims: Fact, value: Fact) -> Fact | Shape:
    return _filled(listed(dims), single(value))


@evaluator("Fill")
def _fill(attrs: Attrs, dims: Array, value: Array) -> Array:
    require(attrs["T"] in PLAIN and value.shape in ((), (1,)))
    return np.broadcast_to(value.reshape(()), vector(dims))


@shape_rule("ZerosLike", traits=Trait.MEASURES)
def _zeros_shape(attrs: Attrs, x: Fact) -> Fact | Shape:
    return _filled(x.shape, False if attrs["T"] is DType.bool else 0)


@evaluator("ZerosLike")
def _zeros(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in PLAIN)
    return np.broadcast_to(zero(x.dtype), x.shape)


@shape_rule("OnesLike", traits=Trait.MEASURES)
def _ones_shape(attrs: Attrs, x: Fact) -> Fact | Shape:
    return _filled(x.shape, True if attrs["T"] is DType.bool else 1)


@evaluator("OnesLike")
def _ones(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in PLAIN and attrs["T"] is not DType.string)
    return np.broadcast_to(np.ones((), x.dtype), x.shape)


@shape_rule("Range")
def _range_shape(attrs: Attrs, start: Fact, limit: Fact, delta: Fact) -> Shape:
    first, last, step = single(start), single(limit), single(delta)
    if isinstance(first, int) and isinstance(last, int) and isinstance(step, int):
        return (len(range(first, last, step)),)
    if isinstance(step, int) and step > 0:
        # Range raises if the limit is below the start.
        return (sizes.divide(sizes.add([last, step - 1], [first]), step),)
    return (derived("range", first, last, step) if isinstance(first, Size) or isinstance(last, Size) else None,)


@evaluator("Range")
def _range(attrs: Attrs, start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = scalar(start), scalar(limit), scalar(delta)
    require(step != 0 and (first <= last if step > 0 else first >= last))
    if attrs["Tidx"] in INDICES:
        count = len(range(first, last, step))
        require(abs(last - first) + abs(step) <= np.iinfo(start.dtype).max)
        afford([count], start.itemsize)
        return np.asarray(np.arange(count, dtype=start.dtype) * delta + start)
    require(attrs["Tidx"] in WIDE_FLOATS)
    count = math.ceil(abs((normal(limit) - normal(start)) / normal(delta)))
    # Releases of TensorFlow differ in how they round the count, and in whether they multiply or keep adding.
    require(count == math.ceil(abs((last - first) / step)) == math.ceil(abs(limit / delta - start / delta)))
    afford([count], 8)
    result = np.arange(count).astype(start.dtype) * delta + start
    result[:1] = start
    return normal(result)


@shape_rule("LinSpace")
def _lin_space_shape(attrs: Attrs, start: Fact, stop: Fact, count: Fact) -> Shape:
    return (single(count),)


@evaluator("LinSpace")
def _lin_space(attrs: Attrs, start: Array, stop: Array, count: Array) -> Array:
    length = scalar(count)
    require(attrs["T"] in WIDE_FLOATS and length > 0 and start.ndim == stop.ndim == 0)
    afford([length], 8)
    step = (normal(stop) - normal(start)) / start.dtype.type(max(length - 1, 1))
    result = start + normal(np.asarray(step)) * np.arange(length).astype(start.dtype)
    result[-1], result[0] = stop, start
    return finite(normal(result))


def _with_depth(attrs: Attrs, shape: tuple[Dim, ...], depth: Dim) -> tuple[Dim, ...]:
    require(attrs["axis"] >= -1)
    axis = axis_of(attrs["axis"], len(shape) + 1)
    return (*shape[:axis], depth, *shape[axis:])


@shape_rule("OneHot")
def _one_hot_shape(attrs: Attrs, indices: Fact, depth: Fact, on: Fact, off: Fact) -> Shape:
    return None if indices.shape is None else _with_depth(attrs, indices.shape, single(depth))


@evaluator("OneHot")
def _one_hot(attrs: Attrs, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    count = scalar(depth)
    require(attrs["T"] in REALS | {DType.bool} and attrs["TI"] in INDICES and count >= 0 and on.ndim == off.ndim == 0)
    require(attrs["axis"] >= -1)
    afford([max(indices.size, 1), max(count, 1)], 8)
    return np.moveaxis(np.where(indices[..., None] == np.arange(count), on, off), -1, attrs["axis"])


@shape_rule(
    *("Empty", "ParameterizedTruncatedNormal", "RandomStandardNormal", "RandomUniform", "RandomUniformInt"),
    *("StatelessRandomBinomial", "StatelessRandomGammaV2", "StatelessRandomGammaV3", "StatelessRandomNormal"),
    *("StatelessRandomNormalV2", "StatelessRandomPoisson", "StatelessRandomUniform", "StatelessRandomUniformFullInt"),
    *("StatelessRandomUniformFullIntV2", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"),
    *("StatelessRandomUniformV2", "StatelessTruncatedNormal", "StatelessTruncatedNormalV2", "TruncatedNormal"),
)
def _given_shape(attrs: Attrs, shape: Fact, *_: Fact) -> Shape:
    return listed(shape)


@shape_rule("RandomGamma", "RandomPoissonV2")
def _samples_shape(attrs: Attrs, shape: Fact, parameter: Fact) -> Shape:
    samples = listed(shape)
    return None if samples is None or parameter.shape is None else samples + parameter.shape


@shape_rule("Multinomial", "StatelessMultinomial")
def _multinomial_shape(attrs: Attrs, logits: Fact, count: Fact, *_: Fact) -> Shape:
    return (sizes.ranked(logits, 2)[0], single(count))


keeps_shape("RandomShuffle")


@shape_rule("StatelessRandomGetKeyCounter")
def _key_counter_shapes(attrs: Attrs, seed: Fact) -> list[Shape]:
    return [(1,), (2,)]


@cannot_raise("Fill")
def _sizes_are_valid(attrs: Attrs, dims: Fact, value: Fact) -> bool:
    given = dims.elements if dims.rank == 1 and value.rank == 0 else None
    return given is not None and all(isinstance(dim, Size) or (dim is not None and dim >= 0) for dim in given)

"""Ops that read or write at indices held in a tensor."""

import math
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import QUANTIZED, DType
from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.elements import boxed, is_small, known, moved
from optihost.ops.facts import Fact, Shape
from optihost.ops.guards import (
    INDICES,
    PLAIN,
    WIDE_FLOATS,
    afford,
    compact,
    is_uniform,
    normal,
    require,
    scalar,
    uniform,
    vector,
)
from optihost.ops.registry import Attrs, cannot_raise, evaluator, keeps_shape, shape_rule
from optihost.ops.sizes import axis_of, listed, single, unknown
from optihost.ops.traits import Trait

_FIRST_AXIS = Fact(DType.int32, (), (0,))


def _batch_dims(attrs: Attrs, indices_rank: int) -> int:
    count: int = attrs.get("batch_dims", 0)
    require(abs(count) <= indices_rank)
    return count + indices_rank if count < 0 else count


def _within(indices: Array, limit: int) -> None:
    stored = compact(indices)
    require(not stored.size or (stored.min() >= 0 and stored.max() < limit))


@shape_rule("Gather", "GatherV2", traits=Trait.MOVES_DATA)
def _gather_shape(attrs: Attrs, x: Fact, indices: Fact, along: Fact = _FIRST_AXIS) -> Fact | Shape:
    if x.shape is None or indices.shape is None:
        return None
    axis, batch = single(along), _batch_dims(attrs, len(indices.shape))
    if not isinstance(axis, int):
        return unknown(len(x.shape) + len(indices.shape) - batch - 1)
    axis = axis_of(axis, len(x.shape))
    require(batch <= axis)
    shape = sizes.replaced(x.shape, axis, *indices.shape[batch:])
    return moved(shape, x, lambda array: _gather(attrs, array, known(indices), known(along)))


@evaluator("Gather", "GatherV2")
def _gather(attrs: Attrs, x: Array, indices: Array, along: Array | None = None) -> Array:
    axis, batch = axis_of(0 if along is None else scalar(along), x.ndim), _batch_dims(attrs, indices.ndim)
    require((attrs["Tparams"] in PLAIN or attrs["Tparams"] in QUANTIZED) and attrs["Tindices"] in INDICES)
    require(batch <= axis and x.shape[:batch] == indices.shape[:batch])
    _within(indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :])
    if is_uniform(x):
        return uniform(x, shape)
    afford(shape, x.itemsize, x)
    afford(indices.shape, 8, indices)
    if not math.prod(shape):
        return np.empty(shape, x.dtype)
    if not batch:
        return _take(x, indices, axis).reshape(shape)
    require(math.prod(x.shape[:batch]) <= 1 << 12)
    return np.stack([_take(x[at], indices[at], axis - batch) for at in np.ndindex(x.shape[:batch])]).reshape(shape)


def _take(x: Array, indices: Array, axis: int) -> Array:
    """Unlike np.take, this does not first copy a table that is a view."""
    index: list[Any] = [*[slice(None)] * axis, indices.reshape(-1)]
    return np.asarray(x[tuple(index)])


@shape_rule("GatherNd", traits=Trait.MOVES_DATA)
def _gather_nd_shape(attrs: Attrs, x: Fact, indices: Fact) -> Shape:
    if x.shape is None or indices.shape is None or not isinstance(depth := indices.shape[-1], int):
        return None
    return indices.shape[:-1] + x.shape[depth:]


@evaluator("GatherNd")
def _gather_nd(attrs: Attrs, x: Array, indices: Array) -> Array:
    depth = indices.shape[-1]
    require(attrs["Tparams"] in PLAIN and attrs["Tindices"] in INDICES and 0 < depth <= min(x.ndim, 7) and x.size)
    shape = indices.shape[:-1] + x.shape[depth:]
    afford(shape, x.itemsize, x)
    afford(indices.shape, 8, indices)
    columns = indices.reshape(-1, depth).T
    for column, limit in zip(columns, x.shape, strict=False):
        _within(column, limit)
    return x[tuple(columns)].reshape(shape)


@shape_rule("DynamicStitch", traits=Trait.MOVES_DATA)
def _stitch_shape(attrs: Attrs, *inputs: Fact) -> Fact | Shape:
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    pairs = zip(indices, data, strict=True)
    rest = sizes.agree_shapes([x.shape[at.rank :] for at, x in pairs if x.shape is not None and at.rank is not None])
    if rest is None:
        return None
    if any(at.ints is None for at in indices):
        return (None, *rest)
    positions = [position for at in indices for position in at.ints or ()]
    shape = (max(positions, default=-1) + 1, *rest)
    is_complete = len(set(positions)) == shape[0]
    if attrs["T"] not in INDICES or not (is_complete and is_small(shape) and all(is_small(x.shape) for x in data)):
        return shape
    result = _stitch(attrs, *map(known, indices), *map(boxed, data))
    return Fact(shape=result.shape, elements=tuple(result.ravel().tolist()))


@evaluator("DynamicStitch")
def _stitch(attrs: Attrs, *inputs: Array) -> Array:
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    rest = data[0].shape[indices[0].ndim :]
    require(attrs["T"] in PLAIN and sum(at.size for at in indices) <= 1 << 16)
    require(all(x.shape == at.shape + rest for at, x in zip(indices, data, strict=True)))
    positions = [position for at in indices for position in at.ravel().tolist()]
    last = {position: index for index, position in enumerate(positions)}
    # A row that no index names is left uninitialized.
    require(sorted(last) == list(range(len(last))))
    afford((len(positions), *rest), data[0].itemsize, *data)
    rows = np.concatenate([x.reshape((at.size, *rest)) for at, x in zip(indices, data, strict=True)])
    return rows[np.array([last[position] for position in range(len(last))], np.intp)]


@shape_rule("DynamicPartition", traits=Trait.MOVES_DATA)
def _partition_shapes(attrs: Attrs, x: Fact, partitions: Fact) -> list[Shape]:
    require(attrs["num_partitions"] <= 1 << 20)
    if x.shape is None or partitions.shape is None:
        return []
    shape: Shape = (None, *x.shape[len(partitions.shape) :])
    return [shape] * int(attrs["num_partitions"])


@shape_rule("Where")
def _where_shape(attrs: Attrs, x: Fact) -> Shape:
    return (None if x.ints is None else sum(map(bool, x.ints)), x.rank)


@evaluator("Where")
def _where(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in WIDE_FLOATS | INDICES | {DType.bool} and 0 < x.ndim <= 8)
    afford(x.shape, 8 * x.ndim)
    return np.argwhere(normal(x)).astype(np.int64)


@shape_rule("Unique")
def _unique_shapes(attrs: Attrs, x: Fact) -> list[Shape]:
    return [(None,), sizes.ranked(x, 1)]


@evaluator("Unique")
def _unique(attrs: Attrs, x: Array) -> list[Array]:
    require(attrs["T"] in INDICES | {DType.string})
    seen: dict[object, int] = {}
    positions = [seen.setdefault(value, len(seen)) for value in vector(x)]
    return [np.array(list(seen), x.dtype), np.array(positions, attrs["out_idx"].numpy)]


@shape_rule("ScatterNd")
def _scatter_shape(attrs: Attrs, indices: Fact, updates: Fact, shape: Fact) -> Shape:
    return listed(shape)


keeps_shape("TensorScatterAdd", "TensorScatterMax", "TensorScatterMin", "TensorScatterSub", "TensorScatterUpdate")


@shape_rule("SparseToDense")
def _dense_shape(attrs: Attrs, indices: Fact, shape: Fact, *_: Fact) -> Shape:
    return listed(shape)


@shape_rule("SegmentMax", "SegmentMean", "SegmentMin", "SegmentProd", "SegmentSum")
def _segment_shape(attrs: Attrs, x: Fact, segments: Fact) -> Shape:
    return None if x.shape is None else (None, *x.shape[1:])


@shape_rule("SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum")
def _sparse_segment_shape(attrs: Attrs, x: Fact, indices: Fact, segments: Fact) -> Shape:
    return _segment_shape(attrs, x, segments)


@shape_rule("UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentProd", "UnsortedSegmentSum")
def _unsorted_segment_shape(attrs: Attrs, x: Fact, segments: Fact, count: Fact) -> Shape:
    return None if x.shape is None or segments.shape is None else (single(count), *x.shape[len(segments.shape) :])


@shape_rule("LowerBound", "UpperBound")
def _bound_shape(attrs: Attrs, ordered: Fact, values: Fact) -> Shape:
    return sizes.ranked(values, 2)


keeps_shape("Bucketize", traits=Trait.UNARY | Trait.EXACT)


@cannot_raise("GatherV2")
def _indices_are_inside(attrs: Attrs, x: Fact, indices: Fact, along: Fact) -> bool:
    axis = single(along)
    if x.shape is None or indices.ints is None or not isinstance(axis, int) or along.rank != 0 or attrs["batch_dims"]:
        return False
    return isinstance(limit := x.shape[axis], int) and all(0 <= index < limit for index in indices.ints)

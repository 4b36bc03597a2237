"""Runs what was built for many steps at once on a few steps at a time, so that its temporaries stay small.

A chunk has as many steps as fit in `CHUNK_BYTES`, which is worked out from each request's sizes. So a small request is
one chunk, and the largest takes one step at a time, as the loop did.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from optihost import Builder, DType, Edit, Size, Value, closure, shapes
from optihost.composites import Collection

from ._steps import AllSteps, given_shape
from ._whiles import counted_while

CHUNK_BYTES = 1 << 19
"""For the largest temporary. Larger ones leave the cache, and their memory has to be mapped anew in each request."""

_Dims = Sequence[int | Size | None]


def steps_in_a_chunk(steps: AllSteps) -> int:
    """The most steps that a chunk can have, which it has if each unknown size is 1."""
    largest = max((_known_bytes(value) * copies for value, copies in steps.temporaries().items()), default=0)
    return max(CHUNK_BYTES // max(largest, 1), 1)


def fits_at_once(steps: AllSteps) -> bool:
    """Whether all steps together take little memory in any request, or no more than the loop's own lists did."""
    temporaries = steps.temporaries()
    if all(each.fact.static_shape is not None for each in temporaries) and isinstance(steps.length, int):
        return steps.length <= steps_in_a_chunk(steps)
    items = [each.item for each in steps.loop.collections if not each.keeps_last]
    return all(copies == 1 and any(_is_within(value, item) for item in items) for value, copies in temporaries.items())


def _is_within(stacked: Value, item: Value) -> bool:
    is_narrow = stacked.dtype.numpy.itemsize <= item.dtype.numpy.itemsize
    return is_narrow and stacked.shape is not None and shapes.fits(stacked.shape[1:], item)


def _known_bytes(stacked: Value) -> int:
    return stacked.dtype.numpy.itemsize * math.prod(dim for dim in (stacked.shape or ())[1:] if isinstance(dim, int))


def run_in_chunks(
    edit: Edit, steps: AllSteps, results: Mapping[Value, Value], *, in_order: bool = True
) -> dict[Value, Value] | None:
    """What the loop leaves, given what one chunk does. None if a list's items have an unknown rank."""
    build, chunk = steps.build, steps.chunk
    if chunk is None:
        return dict(results)
    entries = [chunk.first, steps.count, *chunk.ends]
    within = closure((each.node for each in entries), lambda node: node.users)
    varying = {old: new for old, new in results.items() if new.node in within}
    collections = [each for each in steps.loop.collections if each.stacked in varying]
    item_shapes = {each: shape for each in collections if (shape := steps.item_shape(each)) is not None}
    if len(item_shapes) < len(collections):
        return None

    def sources(value: Value) -> Sequence[Value]:
        if value in entries:
            return [chunk.ends[value]] if value in chunk.ends else []
        return value.node.inputs if value.node in within else []

    needed = closure(varying.values(), sources)
    nodes = sorted({each.node for each in needed if each.node in within and each not in entries}, key=lambda n: n.row)
    outer = [each for each in needed if each.node not in within]
    invariants = [each for each in outer if each.tensor is None]
    carried = [each for each, end in chunk.ends.items() if each in needed or end in needed]

    sizes = _Sizes(build, [*invariants, *(each.node.inputs[0] for each in carried)])
    starts = [build.constant(0), *(each.node.inputs[0] for each in carried)]
    starts += [_before_any_step(steps, each, dims, sizes) for each, dims in item_shapes.items()]

    def one_chunk(inner: Builder, variables: list[Value], given: list[Value]) -> list[Value]:
        (first, *states), (total, most, *rest) = variables, given
        values = dict(zip([*carried, *invariants], [*states[: len(carried)], *rest], strict=True))
        values |= {each: inner.constant(each.tensor) for each in outer if each.tensor is not None}
        values |= {chunk.first: first, steps.count: inner.Minimum(most, inner.Sub(total, first))}
        for node in nodes:
            values.update(zip(node.outputs, inner.copy(node, [values[v] for v in node.inputs]).outputs, strict=True))
        following = [inner.AddV2(first, values[steps.count])]
        following += [values[chunk.ends[each]] for each in carried]
        for each, held in zip(collections, states[len(carried) :], strict=True):
            items = values[varying[each.stacked]]
            following.append(items if each.keeps_last else inner.TensorListPushBack(held, items))
        return following

    rows = sizes.most_rows([*chunk.sequences, *((each.node.inputs[0], None) for each in carried)])
    most = build.Maximum(build.FloorDiv(steps_in_a_chunk(steps), rows), 1)
    loop = counted_while(
        edit,
        build,
        "chunk",
        starts,
        [steps.total, most, *invariants],
        one_chunk,
        like=[None] * len(starts),
        parallel_iterations=0 if in_order else 1,
    )
    finals = dict(zip((chunk.ends[each] for each in carried), loop.outputs[1:], strict=False))
    whole = {old: finals.get(new, new) for old, new in results.items()}
    for index, each in enumerate(collections, 1 + len(carried)):
        whole[each.stacked] = final = loop.outputs[index]
        if not each.keeps_last:
            given, lengths = starts[index].node.inputs[0], np.zeros(0, np.int64)
            joined = build.node("TensorListConcatV2", final, given, lengths, element_dtype=each.item.dtype).outputs[0]
            whole[each.stacked] = steps.padded(each, joined, len(item_shapes[each]))
    return whole


def _before_any_step(steps: AllSteps, collection: Collection, dims: _Dims, sizes: "_Sizes") -> Value:
    """An empty list for the chunks of a collection, or zeros where only the last item is kept."""
    build, dtype = steps.build, collection.item.dtype
    shape = sizes.vector([1 if collection.keeps_last else None, *dims])
    for given in (given_shape(build, node) for node in (collection.creation, collection.stacked.node)):
        if given.tensor is None and given.shape == (len(dims),):  # it may have sizes that are -1 so far
            shape = build.Maximum(shape, build.ConcatV2([[-1], steps.cast(given, DType.int32)], 0))
    if not collection.keeps_last:
        return build.EmptyTensorList(shape, -1, element_dtype=dtype)
    if not all(map(sizes.knows, dims)):
        shape = build.Maximum(shape, 0)
    return build.Fill(shape, build.constant(b"" if dtype is DType.string else 0, dtype))


class _Sizes:
    """Reads symbolic sizes off the values that have them, when the graph runs."""

    def __init__(self, build: Builder, values: Sequence[Value]) -> None:
        self._build = build
        self._places: dict[object, tuple[Value, int]] = {
            dim: (value, axis)
            for value in reversed(values)
            for axis, dim in enumerate(value.shape or ())
            if isinstance(dim, Size)
        }

    def _size(self, value: Value, axis: int) -> Value:
        return self._build.GatherV2(self._build.Shape(value), axis, 0)

    def knows(self, dim: int | Size | None) -> bool:
        return isinstance(dim, int) or dim in self._places

    def vector(self, dims: _Dims) -> Value:
        """A shape, with -1 for each size that is not known."""
        known = [self._size(*self._places[dim]) if dim in self._places else dim for dim in dims]
        return self._build.Pack([each if isinstance(each, int | Value) else -1 for each in known], T=DType.int32)

    def most_rows(self, values: Sequence[tuple[Value, int | None]]) -> Value:
        """The largest product of one value's unknown sizes, and at least 1. Each value comes with an axis to leave out."""
        build, products = self._build, dict[object, Value]()
        for value, skipped in values:
            dims = {k: dim for k, dim in enumerate(value.shape or ()) if k != skipped and not isinstance(dim, int)}
            if dims and (key := Size.product(dims.values()) or value) not in products:
                products[key] = functools.reduce(build.Mul, [self._size(value, axis) for axis in dims])
        return functools.reduce(build.Maximum, products.values(), build.constant(1))

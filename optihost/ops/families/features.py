"""Parsed examples, sparse tensors and table lookups: the ops that turn a request into features."""

from optihost.ops import sizes
from optihost.ops.facts import Dim, Fact, Shape
from optihost.ops.registry import Attrs, shape_rule


def _parsed(attrs: Attrs, batch: tuple[Dim, ...]) -> list[Fact | Shape]:
    """The indices, values and shapes of the sparse features, and then the dense ones."""
    count, rank = len(attrs["sparse_types"]), len(batch) + 1
    sparse = ((None, rank), (None,), Fact(shape=(rank,), elements=(*batch, None)))
    dense = [None if each.dims is None else (*batch, *each.dims) for each in attrs["dense_shapes"]]
    return [*(part for part in sparse for _ in range(count)), *dense]


@shape_rule("ParseExample")
def _parsed_batch(attrs: Attrs, serialized: Fact, *_: Fact) -> list[Fact | Shape]:
    return _parsed(attrs, sizes.ranked(serialized, 1))


@shape_rule("ParseExampleV2")
def _parsed_any(attrs: Attrs, serialized: Fact, *_: Fact) -> list[Fact | Shape]:
    if serialized.shape is None or len(serialized.shape) > 1:
        raise ValueError
    return _parsed(attrs, serialized.shape) + [(None,)] * 2 * len(attrs["ragged_value_types"])


@shape_rule("SparseReshape")
def _sparse_reshaped(attrs: Attrs, indices: Fact, shape: Fact, new_shape: Fact) -> list[Fact | Shape]:
    [rank] = sizes.ranked(new_shape, 1)
    known = new_shape.elements and tuple(None if each == -1 else each for each in new_shape.elements)
    return [(sizes.ranked(indices, 2)[0], rank), Fact(shape=(rank,), elements=known)]


@shape_rule("SparseSegmentMeanWithNumSegments", "SparseSegmentSqrtNWithNumSegments", "SparseSegmentSumWithNumSegments")
def _segments(attrs: Attrs, x: Fact, indices: Fact, segments: Fact, count: Fact) -> Shape:
    return None if x.shape is None else (sizes.single(count), *x.shape[1:])


@shape_rule("DenseBincount")
def _counts(attrs: Attrs, ids: Fact, size: Fact, weights: Fact) -> Shape:
    return None if ids.shape is None or len(ids.shape) not in (1, 2) else (*ids.shape[:-1], sizes.single(size))


@shape_rule("RaggedBincount")
def _ragged_counts(attrs: Attrs, splits: Fact, ids: Fact, size: Fact, weights: Fact) -> Shape:
    return (None, sizes.single(size))


@shape_rule("LookupTableFindV2")
def _found(attrs: Attrs, table: Fact, keys: Fact, default: Fact) -> Shape:
    """This holds for a table whose keys are scalars. Inference asks only where the graph has no other kind."""
    return keys.shape if default.shape == () else None

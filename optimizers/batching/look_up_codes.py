"""Turn one-hot, multi-hot, count or TF-IDF vectors times a matrix into a sum of the matrix's rows.

The vectors may be joined with other features before the product. The matrix must be a large constant, and finite, since
a zero times infinity is NaN. Ids outside the vocabulary add nothing or raise, as they did. Where the number of ids is
open, the model chooses in each request, and still multiplies if the ids are many.

Flags: --set look_up_codes.min_weights=0
Before:
    words = Placeholder(dtype=string, shape=<?>)
    ids = StringToHashBucketFast(words, num_buckets=3)
    codes = OneHot(ids, 3, 1.0, 0.0)
    y = MatMul(codes, float32[3, 2]{1.0, 2.0, 3.0, 4.0, 5.0, 6.0})
After:
    words = Placeholder(dtype=string, shape=<?>)
    ids = StringToHashBucketFast(words, num_buckets=3)
    rows = GatherV2(float32[3, 2]{1.0, 2.0, 3.0, 4.0, 5.0, 6.0}, ids, int32[]{0})
    y = Identity(rows)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optihost import Array, Builder, DType, FunctionRef, Graph, Item, Node, Value, closure, shapes
from optihost.patterns import op, var

from ..reading.cpu import CpuKernels
from ..reading.operands import is_read_otherwise
from ._bounds import bounds
from ._entries import PARSERS, first_column, run_numbers

_BINCOUNTS = ("DenseBincount", "RaggedBincount")
_INDICES, _FLOATS = (DType.int32, DType.int64), (DType.float32, DType.float64)
_COLUMNS_PER_ID = 16
"""Looking up one row takes no longer than multiplying by this many."""


@dataclass(frozen=True)
class Options:
    min_weights: int = 1 << 15
    """Leave a product with fewer weights than this, which is faster than the ops that would replace it."""


class _Codes(NamedTuple):
    """A matrix that says how often each id occurs in each row."""

    source: Node
    """The op that reads the ids."""
    ids: Value
    is_binary: bool
    """Whether an id counts only once in a row."""
    scale: Array
    """What each column is multiplied by."""
    nodes: list[Node]


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if not len(graph.rows("OneHot", *_BINCOUNTS)):
        return
    kernels = CpuKernels(graph, item)
    for node in graph.nodes("MatMul"):
        weights = node.inputs[1].tensor
        if weights is None or len(weights.shape) != 2 or weights.size < max(options.min_weights, 1):
            continue
        is_plain = node.is_pure and not node.attrs["transpose_a"] and node.output.dtype in _FLOATS
        if is_plain and kernels.run(node):
            _rewrite(node, options)


def _rewrite(product: Node, options: Options) -> None:
    x, weights = product.inputs
    parts = x.node.inputs[:-1] if _is(x, "ConcatV2") and shapes.axis(x.node.inputs[-1], x.fact.rank) == 1 else [x]
    found = {part: codes for part in parts if (codes := _codes(part))}
    widths = [size for part in parts if part.fact.rank == 2 and isinstance(size := (part.shape or ())[1], int)]
    if not found or len(widths) < len(parts):
        return
    matrix = np.asarray(weights.constant).T if product.attrs["transpose_b"] else np.asarray(weights.constant)
    if sum(widths) != len(matrix):
        return
    lookups, others = [], []
    for part, block in zip(parts, np.split(matrix, np.cumsum(widths[:-1], dtype=int)), strict=True):
        codes = found.get(part)
        if codes and block.size >= max(options.min_weights, 1) and (table := _table(codes, block)) is not None:
            lookups.append((codes, table))
        else:
            others.append((part, block))
    is_same = len(parts) == len(lookups) == 1 and not product.attrs["transpose_b"] and (found[x].scale == 1).all()
    # No weight may come to be stored twice.
    if not lookups or (not is_same and (weights.node.use_count > 1 or is_read_otherwise(weights))):
        return
    library = product.graph.functions
    known = set(library)
    with product.graph.edit("sum_of_rows", product) as edit:
        build = edit.build
        terms = [_product(build, codes, weights if is_same else build.constant(table)) for codes, table in lookups]
        if others:
            rest = build.ConcatV2([part for part, _ in others], 1) if len(others) > 1 else others[0][0]
            terms.append(build.MatMul(rest, np.concatenate([block for _, block in others])))
        # AddN fails for different batches, as the concat did.
        result = build.AddN(terms) if len(terms) > 1 else terms[0]
        edit.forward(product, result, instead_of=[x.node, *(node for codes, _ in lookups for node in codes.nodes)])
    if not edit.done:
        library.remove(set(library) - known)


def _is(value: Value, *ops: str) -> bool:
    return value.node.op in ops and value.node.is_pure and not value.node.is_opaque


def _codes(value: Value) -> _Codes | None:
    nodes, scale, is_binary = [], np.ones(()), False
    while _is(value, "Mul"):
        nodes.append(value.node)
        value, factor = sorted(value.node.inputs, key=lambda each: each.tensor is not None)
        if factor.constant is None or not shapes.fits(factor, (1, *(value.shape or ())[1:])):
            return None
        scale = scale * factor.constant.ravel()
    if _is(value, "Cast") and value.node.inputs[0].dtype in (*_INDICES, *_FLOATS):
        nodes.append(value.node)
        value = value.node.inputs[0]
    if _is(value, *_BINCOUNTS):
        ids, weights = value.node.inputs[-3], value.node.inputs[-1]
        is_known = ids.fact.rank == 2 if value.node.op == "DenseBincount" else _are_splits(value.node.inputs[0], ids)
        if not is_known or 0 not in (weights.shape or ()):
            return None
        return _Codes(value.node, ids, value.node.attrs["binary_output"], scale, [*nodes, value.node])
    rank = 1
    if _is(value, "Sum", "Max") and not value.node.attrs["keep_dims"]:
        nodes.append(value.node)
        is_binary, rank, (value, axes) = value.node.op == "Max", 2, value.node.inputs
        if axes.fact.ints not in ((1,), (-2,)):
            return None
    if not _is(value, "OneHot") or value.node.attrs["axis"] not in (-1, rank):
        return None
    ids, _, on, off = value.node.inputs
    if ids.fact.rank != rank or ids.dtype not in _INDICES or on.number != 1 or off.number != 0:
        return None
    length = (ids.shape or ())[-1]
    if is_binary and not (isinstance(length, int) and length > 0):  # the greatest of no values is not zero
        return None
    return _Codes(value.node, ids, is_binary, scale, [*nodes, value.node])


def _are_splits(splits: Value, ids: Value) -> bool:
    """Whether these start at zero and never fall, as the row splits of a ragged tensor should."""
    if ids.fact.rank != 1 or splits.fact.rank != 1 or not splits.node.is_pure:
        return False
    if splits.node.op in ("StringNGrams", *PARSERS):
        node = splits.node
        if node.op == "StringNGrams":
            return splits.port == 1
        return splits.port >= len(node.outputs) - len(node.attrs.get("ragged_split_types", ()))
    counts = op("Bincount", "DenseBincount")(..., var._.where(lambda weights: 0 in (weights.shape or ())))
    return op.ConcatV2([0], op.Cumsum(counts, 0, reverse=False), 0).match(splits, shared=True) is not None


def _table(codes: _Codes, block: Array) -> Array | None:
    """The row to add for each id. None if the sum would be wrong or slow."""
    length = (codes.ids.shape or ())[-1]
    if codes.source.op == "DenseBincount" and isinstance(length, int):
        if length * _COLUMNS_PER_ID > len(block):
            return None
    elif codes.source.op == "OneHot" and codes.ids.fact.rank == 2 and block.shape[1] > len(block):
        return None
    with np.errstate(all="ignore"):
        table = block if (codes.scale == 1).all() else block * codes.scale.astype(block.dtype).reshape(-1, 1)
    return table if np.isfinite(table).all() else None


def _product(build: Builder, codes: _Codes, table: Value) -> Value:
    source, size = codes.source, (table.fact.static_shape or ())[0]
    low, high = bounds(codes.ids)
    if source.op == "OneHot" and codes.ids.fact.rank == 1 and low >= 0 and high < size:
        return build.GatherV2(table, codes.ids, 0)
    if source.op == "RaggedBincount":
        arguments, count = source.inputs[:2], build.Size(source.inputs[0], out_type=DType.int64) - 1
    else:
        arguments, count = [codes.ids], build.GatherV2(build.Shape(codes.ids, out_type=DType.int64), 0, 0)
    if source.op == "OneHot" or (source.op == "DenseBincount" and isinstance((codes.ids.shape or ())[1], int)):
        return _sum_of_rows(build, codes, table, count)

    def multiplied(build: Builder) -> Value:
        inputs = [*arguments, build.constant(size, codes.ids.dtype), build.constant(np.zeros(0), table.dtype)]
        return build.MatMul(build.node(source.op, *inputs, binary_output=codes.is_binary).output, table)

    def branch(name: str, compute: Callable[[Builder], Value]) -> FunctionRef:
        with build.graph.builder(count.node) as inner:
            result = compute(inner)
            nodes = closure([result.node], lambda node: [each.node for each in node.inputs if each not in given])
            function = build.graph.functions.define(name, nodes, given, [result])
        return FunctionRef(function.name)

    given = [*arguments, table, count]
    are_few = build.Size(codes.ids, out_type=DType.int64) * _COLUMNS_PER_ID <= count * size
    return build.StatelessIf(
        are_few,
        given,
        then_branch=branch("sum_of_rows", lambda build: _sum_of_rows(build, codes, table, count)),
        else_branch=branch("counts_times_rows", multiplied),
        Tout=[table.dtype],
    )


def _sum_of_rows(build: Builder, codes: _Codes, table: Value, count: Value) -> Value:
    """A bincount raises for a negative id, and so does the segment sum. Every other id outside the table is dropped."""
    source, ids = codes.source, codes.ids
    is_kept = ids < (table.fact.static_shape or ())[0]
    if source.op == "OneHot":
        is_kept &= ids >= 0
    elif source.op == "DenseBincount" and ids.dtype is DType.int64:
        is_kept &= ids >= np.iinfo(np.int32).min  # its kernel tests an id's sign in 32 bits, and may skip these
    places = build.Where(is_kept)
    rows, kept = first_column(build, places), build.GatherNd(ids, places)
    if source.op == "RaggedBincount":
        rows = build.GatherV2(run_numbers(build, build.Slice(source.inputs[0], [1], [-1]), ids), rows, 0)
    if codes.is_binary:
        kept = build.Maximum(kept if kept.dtype is DType.int64 else build.Cast(kept, DstT=DType.int64), -1)
        pairs = build.Unique(kept * count + rows)
        kept, rows = pairs // count, pairs % count
    return build.SparseSegmentSumWithNumSegments(table, kept, rows, count)

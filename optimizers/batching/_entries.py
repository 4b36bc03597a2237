"""What the rewrites of sparse features share. The *entries* of a feature are its values, listed row after row."""

from optihost import Builder, DType, Node, Value
from optihost.patterns import Pattern, op

PARSERS = ("ParseExample", "ParseExampleV2")
COMBINERS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


def first_column(build: Builder, matrix: Value) -> Value:
    return build.StridedSlice(matrix, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)


def first_column_of(matrix: Pattern) -> Pattern:
    """`matrix[:, 0]`, perhaps cast to another type of index."""
    column = op.StridedSlice(matrix, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
    return op.Cast(column.having(ellipsis_mask=0, new_axis_mask=0)).optional()


def run_numbers(build: Builder, ends: Value, entries: Value) -> Value:
    """For each entry, the number of the run that it lies in, given where each run ends."""
    places = build.Range(build.constant(0, ends.dtype), build.Size(entries, out_type=ends.dtype), 1)
    found = build.UpperBound(build.ExpandDims(ends, 0), build.ExpandDims(places, 0), out_type=DType.int64)
    return build.Reshape(found, [-1])


def parsed_parts(indices: Value) -> tuple[Value, Value] | None:
    """The values and the shape that go with these indices, if they are a sparse feature of a batch of examples."""
    parser: Node = indices.node
    if parser.op not in PARSERS or parser.inputs[0].fact.rank != 1 or not parser.is_pure:
        return None
    count = len(parser.attrs["sparse_types"])
    if indices.port >= count:
        return None
    values, shape = Value(parser, indices.port + count), Value(parser, indices.port + 2 * count)
    return None if indices.is_fed or values.is_fed or shape.is_fed else (values, shape)

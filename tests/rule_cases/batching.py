from . import Case

_FOR_TENSORFLOW = {"target": "tensorflow"}

_CHAINS = "".join(f"x{i}: float32<?, 1>; a{i} = Abs(x{i}); b{i} = Sub(a{i}, {i}.5); " for i in range(8))
_ENTRIES = """
    words: string<?, 1>; present = NotEqual(words, string[]{""}); places = Where(present); values = GatherNd(words, places)
    ids = StringToHashBucketFast(values, num_buckets=2); shape = Shape(words, out_type=int64)
"""
_EMBEDDING = """
    fill = SparseFillEmptyRows(places, ids, shape, int64[]{0}); unique = Unique(fill:1)
    vectors = GatherV2(float32[2, 2]{1.0, 2.0, 3.0, 4.0}, unique, 0)
    rows = StridedSlice(fill, int32[2]{0}, int32[2]{0, 1}, int32[2]{1}, begin_mask=1, end_mask=1, shrink_axis_mask=2)
    mean = SparseSegmentMean(vectors, unique:1, rows); zeros = ZerosLike(mean)
    column = Reshape(fill:2, int32[2]{-1, 1}); empty = Tile(column, int32[2]{1, 2}); y = Select(empty, zeros, mean)
"""

CASES = {
    "parallel_chains": Case(
        "batch_chains",
        _CHAINS + "y = ConcatV2(b0, b1, b2, b3, b4, b5, b6, b7, 1)",
        ("b7, 1)", "b7, 0)"),
        _FOR_TENSORFLOW,
    ),
    "never_negative": Case(
        "simplify_features",
        "x: float32<?>; ids = Bucketize(x, boundaries=[0.5]); low = Less(ids, 0); up = AddV2(ids, 2); "
        "y = SelectV2(low, up, ids)",
        ("Bucketize(x, boundaries=[0.5])", "Cast(x, DstT=int32)"),
        _FOR_TENSORFLOW,
    ),
    "dense_feature": Case(
        "simplify_features",
        _ENTRIES + "y = SparseToDense(places, shape, ids, int64[]{-1})",
        ("StringToHashBucketFast(values, num_buckets=2)", "StringToNumber(values, out_type=int64)"),
        _FOR_TENSORFLOW,
    ),
    "feature_controls": Case(
        "simplify_features",
        _ENTRIES + "y = SparseToDense(places, shape, ids, int64[]{-1}); z = Identity(shape, ^ids)",
        ("^ids", "^present"),
        _FOR_TENSORFLOW,
    ),
    "short_embedding": Case(
        "simplify_features",
        _ENTRIES + _EMBEDDING,
        ("places = Where(present)", "places: int64<?, 2>"),  # they may come in any order
        _FOR_TENSORFLOW,
    ),
}

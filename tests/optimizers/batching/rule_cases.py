from support.rewrite_cases import Case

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
_PARSED = """
    examples: string<?>; batch = Size(examples, out_type=int64)
    p = ParseExample(examples, string[0]{}, string[]{"a"}, string[]{"b"}, Nsparse=2, sparse_types=[int64, int64], Tdense=[], dense_shapes=[])
"""  # noqa: E501
_COLUMN = "int32[2]{0}, int32[2]{0, 1}, int32[2]{1}, begin_mask=1, end_mask=1, shrink_axis_mask=2"
_AT_ANY_COST = {**_FOR_TENSORFLOW, "settings": {"batch_parsed.min_saving": -99}}

CASES = {
    "sum_of_rows": Case(
        "look_up_codes",
        "ids: int32<?>; codes = OneHot(ids, 2, 1.0, 0.0); y = MatMul(codes, float32[2, 2]{1.0, 2.0, 3.0, 4.0})",
        ("4.0", "inf"),
        {**_FOR_TENSORFLOW, "settings": {"look_up_codes.min_weights": 0}},
    ),
    "filled_features": Case(
        "batch_parsed",
        _PARSED + "shape = Pack(batch, int64[]{2}); a = SparseToDense(p, shape, p:2, int64[]{0}); "
        "b = SparseToDense(p:1, shape, p:3, int64[]{0}); y = Sub(a, b)",
        ("y = Sub(a, b)", "y = Sub(a, b); z = Neg(a)"),
        _AT_ANY_COST,
    ),
    "embedded_lists": Case(
        "batch_parsed",
        _PARSED + f"i = StridedSlice(p, {_COLUMN}); j = StridedSlice(p:1, {_COLUMN}); "
        "a = SparseSegmentSumWithNumSegments(float32[2, 1]{1.0, 2.0}, p:2, i, batch); "
        "b = SparseSegmentSumWithNumSegments(float32[3, 1]{3.0, 4.0, 5.0}, p:3, j, batch); y = Sub(a, b)",
        ("j, batch", "j, int64[]{1}"),
        _AT_ANY_COST,
    ),
    "same_sparse_shape": Case(
        "simplify_features",
        _PARSED + "width = GatherV2(p:4, 1, 0); new = Pack(batch, width); r = SparseReshape(p, p:4, new); y = Neg(r)",
        ("Pack(batch, width)", "Pack(width, batch)"),
        _FOR_TENSORFLOW,
    ),
    "fixed_size": Case(
        "simplify_features",
        "x: int32<>; large = Maximum(5, x); y = Minimum(5, large)",
        ("Maximum(5", "Maximum(4"),
        _FOR_TENSORFLOW,
    ),
    "uniform_choice": Case(
        "simplify_features",
        "x: float32<?>; zeros = ZerosLike(x); ones = AddV2(zeros, 1.0); test = Cast(ones, DstT=bool); "
        "other = Neg(x); y = SelectV2(test, x, other)",
        ("ZerosLike", "Abs"),
        _FOR_TENSORFLOW,
    ),
    "search_as_buckets": Case(
        "simplify_features",
        "x: float32<?>; row = Reshape(x, [1, -1]); found = UpperBound(float32[1, 2]{0.0, 1.0}, row); "
        "y = Reshape(found, [-1])",
        ("0.0, 1.0", "1.0, 0.0"),
        _FOR_TENSORFLOW,
    ),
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

from support.rewrite_cases import Case

X = "x: float32<?, 6>; "
BATCH = "s = Shape(x); n = StridedSlice(s, [0], [1], [1], shrink_axis_mask=1); "
SHAPES = "simplify_shapes"

CASES = {
    "evaluate": Case("fold_constants", "y = Sqrt(float32[2]{1, 4})", ("Sqrt", "Digamma")),
    "known_value": Case("fold_constants", "x: float32<2, 6>; y = Shape(x)", ("<2", "<?")),
    "reshape_to_same": Case(SHAPES, X + "y = Reshape(x, [-1, 6])", ("-1, 6", "-1, 3")),
    "reduce_nothing": Case(SHAPES, "x: float32<?, 1>; y = Sum(x, [1], keep_dims=true)", ("[1]", "[0]")),
    "unbroadcast_nothing": Case(
        SHAPES,
        X + "g = Neg(x); s = Shape(x); axes = BroadcastGradientArgs(s, [6]); t = Sum(g, axes); y = Reshape(t, s)",
        ("Neg(x)", "Tile(x, [2, 1])"),
    ),
    "dense_without_scaffolding": Case(
        SHAPES,
        "x: float32<2, 3, 4>; w: float32<4, 5>; f = Reshape(x, [6, 4]); p = MatMul(f, w); y = Reshape(p, [2, 3, 5])",
        ("float32", "bfloat16"),
        {"target": "tensorflow"},
    ),
    "merge_reshapes": Case(SHAPES, X + "a = Reshape(x, [-1]); y = Reshape(a, [-1, 3])", ("-1, 3", "-1, 0")),
    "merge_into_reshape": Case(SHAPES, X + "a = Reshape(x, [-1, 3]); y = ExpandDims(a, 0)", ("<?, 6>", "<*>")),
    "constant_target": Case(SHAPES, X + BATCH + "t = Pack(n, 2, 3); y = Reshape(x, t)", ("n, 2, 3", "n, n, 3")),
    "recomputed_sizes": Case(SHAPES, X + BATCH + "y = Pack(n, 6)", ("n, 6", "6, n")),
    "shape_from_upstream": Case(SHAPES, X + "a = Neg(x); y = Shape(a)", ("Neg(x)", "Tile(x, [2, 1])")),
    "shape_of_transposed": Case(
        SHAPES, X + "a = Transpose(x, [1, 0]); y = Shape(a)", ("y = Shape(a)", "s = Shape(a); y = Reshape(a, s)")
    ),
    "uniform_like": Case(SHAPES, "x: float32<2, 6>; y = ZerosLike(x)", ("<2", "<?")),
    "equal_sizes": Case(
        SHAPES,
        X + BATCH + "t = Tile(x, [1, 2]); u = Shape(t); m = GatherV2(u, 0, 0); y = Mul(n, m)",
        ("[1, 2]", "[2, 1]"),
    ),
}

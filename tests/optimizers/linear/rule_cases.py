from support.rewrite_cases import Case

CPU = {"target": "tensorflow"}
IMAGE = "x: float32<?, 8, 8, 2>; w = Const(float32[3, 3, 2, 2]{0.5}); b = Const(float32[2]{1, 2}); "
PLAIN = 'strides=[1, 1, 1, 1], padding="VALID"'
ROWS = "x: float32<?, 2>; w = Const(float32[2, 2]{1, 2, 3, 4}); b = Const(float32[2]{1, 2}); "
NORM = IMAGE + "n = FusedBatchNormV3(x, b, b, b, b, is_training=false); y = Neg(n)"
ATROUS = IMAGE + f"s = SpaceToBatchND(x, [2, 2], int32[2, 2]{{2}}); c = Conv2D(s, w, {PLAIN}); "
STRIDED = 'y = Conv2D(r, float32[1, 1, 2, 2]{2}, strides=[1, 2, 2, 1], padding="SAME")'

CASES = {
    "pad_into_convolution": Case(
        "absorb_padding",
        IMAGE + f"p = Pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]); y = Conv2D(p, w, {PLAIN})",
        ("[[0, 0]", "[[1, 0]"),
    ),
    "dilate_convolution": Case(
        "flatten_atrous", ATROUS + "y = BatchToSpaceND(c, [2, 2], int32[2, 2]{0})", ("c, [2, 2]", "c, [4, 1]"), CPU
    ),
    "fold_affine.into_linear": Case("fold_affine", ROWS + "p = MatMul(x, w); y = Mul(p, b)", {"preserve": ["p"]}),
    "fold_batch_norms.into_linear": Case(
        "fold_batch_norms",
        NORM.replace("n = FusedBatchNormV3(x", f"c = Conv2D(x, w, {PLAIN}); n = FusedBatchNormV3(c"),
        ("false", "true"),
    ),
    "scale_before": Case("fold_affine", ROWS + "m = Mul(x, 3.0); r = Relu(m); y = MatMul(r, w)", ("3.0", "-3.0")),
    "multiply_and_add": Case(
        "fold_batch_norms",
        ROWS + "s = Sub(x, b); i = Mul(s, b); g = Mul(i, b); y = AddV2(g, b)",
        {"preserve": ["s", "i"]},
    ),
    "conv2d": Case(
        "fuse_activations",
        IMAGE + f"p = Conv2D(x, w, {PLAIN}); a = BiasAdd(p, b); y = Relu(a)",
        {"preserve": ["p"]},
        CPU,
    ),
    "matmul": Case(
        "fuse_activations", ROWS + "p = MatMul(x, w); a = BiasAdd(p, b); y = Relu(a)", {"device_type": "GPU"}, CPU
    ),
    "hoist_stride": Case(
        "hoist_strides",
        IMAGE + f"p = Conv2D(x, w, {PLAIN}); r = Relu(p); {STRIDED}",
        ("[1, 1, 2, 2]{2}", "[2, 2, 2, 2]{2}"),
        CPU,
    ),
    "store_transposed": Case("tune_products", ROWS + "y = MatMul(x, w, transpose_b=true)", ("x, w", "x, x"), CPU),
    "multiply_once": Case(
        "tune_products", ROWS + "v: float32<?, 3, 2>; y = BatchMatMulV2(v, w)", ("v, w", "v, v"), CPU
    ),
    "transpose_once": Case(
        "tune_products",
        "x: float32<?, 3, 4, 5>; t = Transpose(x, [0, 2, 3, 1]); y = BatchMatMulV2(t, float32[4, 5, 2]{2}, adj_x=true)",
        {"preserve": ["t"]},
        CPU,
    ),
    "order_operands": Case(
        "tune_products",
        'x: float32<2, 3>; u: float32<4, 3>; y = Einsum(x, u, equation="ak,bk->ba")',
        (">ba", ">ab"),
        CPU,
    ),
    "einsum": Case(
        "fuse_activations",
        ROWS.replace("<?", "<?, ?") + 'p = Einsum(x, w, equation="abk,kn->abn"); y = BiasAdd(p, b)',
        ("[2]{1, 2}", "[2]{0, 0}"),
        {**CPU, "settings": {"fuse_activations.flatten_bytes": 0}},
    ),
    "widen": Case(
        "stagger_weights",
        ROWS + "y = MatMul(x, w)",
        ("(x, w)", "(x, w, transpose_b=true)"),
        {**CPU, "settings": {"stagger_weights": {"min_bytes": 0, "multiple": 2}}},
    ),
    "past_activation": Case(
        "sink_reshapes",
        ROWS + "p = MatMul(x, w); r = Reshape(p, [-1, 3, 2]); a = BiasAdd(r, b); y = Reshape(a, [-1, 6])",
        ("Reshape(a, [-1, 6])", "Softmax(a)"),
    ),
    "depthwise": Case(
        "use_depthwise",
        f"x: float32<?, 5, 5, 2>; y = Conv2D(x, float32[2, 1, 1, 4]{{1, -2, 3, 4, 5, -6, 7, 8}}, {PLAIN})",
        ("<?, 5, 5, 2>", "<?, 5, 5, 1>"),
        CPU,
    ),
    "plain_bias": Case(
        "keep_groups_unfused",
        IMAGE.replace("8, 2>", "8, 4>") + f"c = Conv2D(x, w, {PLAIN}); y = BiasAdd(c, b)",
        ("8, 4>", "8, 2>"),
    ),
    "plain_norm": Case(
        "keep_groups_unfused",
        IMAGE.replace("8, 2>", "8, 4>") + f"c = Conv2D(x, w, {PLAIN}); v = Abs(b); "
        "n = FusedBatchNormV3(c, b, b, b, v, is_training=false); y = Neg(n)",
        ("8, 4>", "8, 2>"),
        CPU,
    ),
    "keep_reshape": Case(
        "keep_reshapes_apart",
        "x: float32<?, 4>; s = Shape(x); n = GatherV2(s, 0, 0); r = Reshape(x, [-1, 2, 2]); t = Pack(n, -1, 2); "
        "y = Reshape(r, t)",
        ("n, -1, 2", "n, 2, 2"),
    ),
    "resize_first": Case(
        "resize_first",
        "x: uint8<1, ?, ?, 3>; c = Cast(x, DstT=float32); s = Mul(c, 0.3); y = ResizeBilinear(s, [2, 2])",
        ("<1, ?, ?, 3>", "<1, 1, 2, 3>"),
        CPU,
    ),
    "split_product": Case(
        "split_products",
        "u: float32<1, 8>; x: float32<4, 1>; t = Tile(u, [4, 1]); c = ConcatV2(t, x, 1); "
        "y = MatMul(c, float32[9, 1]{0.1, -0.2, 0.03, 0.04, -0.05, 0.06, 0.07, 0.08, 0.09})",
        ("<1, 8>; x: float32<4, 1>; t = Tile(u, [4, 1])", "<2, 8>; x: float32<4, 1>; t = Tile(u, [2, 1])"),
        CPU,
    ),
    "layer_norm": Case(
        "shorten_norms",
        ROWS + "m = Mean(x, [1], keep_dims=true); s = SquaredDifference(x, m); v = Mean(s, [1], keep_dims=true); "
        "e = AddV2(v, 0.001); r = Rsqrt(e); p = Mul(x, r); c = Mul(m, r); y = Sub(p, c)",
        {"preserve": ["r"]},
        CPU,
    ),
}

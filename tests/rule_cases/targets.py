from . import Case

IMAGE = "x: float32<1, 8, 8, 1>; w: float32<2, 2, 1, 1>; "
DILATED = 'y = Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME", dilations=[1, 2, 2, 1])'
NORM = "x: float32<1, 2, 2, 2>; v: float32<2>; n = FusedBatchNormV3(x, v, v, v, v, is_training=true); y = Neg(n)"

CASES = {
    "onednn_layer": Case(
        "use_onednn",
        "x: float32<?, 2>; y = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})",
        ("float32[2, 2]{1.0, 2.0, 3.0, 4.0}", "x"),
        {"target": "tensorflow"},
    ),
    "onednn_kernel": Case("use_onednn", "x: float32<?, 2>; y = Softmax(x)", ("32", "64"), {"target": "tensorflow"}),
    "erfc": Case("lower_for_onnx", "x: float32<2>; y = Erfc(x)", ("float32", "float64")),
    "expm1": Case("lower_for_onnx", "x: float32<2>; y = Expm1(x)", {"inputs": ["x", "y"]}),
    "log1p": Case("lower_for_onnx", "x: float32<2>; y = Log1p(x)", {"inputs": ["x", "y"]}),
    "inv": Case("lower_for_onnx", "x: float32<2>; y = Inv(x)", {"inputs": ["x", "y"]}),
    "snapshot": Case("lower_for_onnx", "x: float32<2>; s = Snapshot(x); y = Neg(s)", {"preserve": ["s"]}),
    "shapes_one_by_one": Case(
        "lower_for_onnx", "x: float32<?>; s = ShapeN(x, x); y = AddV2(s, s:1)", {"preserve": ["s"]}
    ),
    "bucketize": Case("lower_for_onnx", "x: float32<2>; y = Bucketize(x, boundaries=[0.0, 1.0])", ("0.0", "2.0")),
    "update_slice": Case(
        "lower_for_onnx",
        "x: float32<4>; u: float32<2>; i: int32<1>; y = XlaDynamicUpdateSlice(x, u, i)",
        {"inputs": ["y"]},
    ),
    "clip": Case("lower_for_tflite", "x: float32<2>; y = ClipByValue(x, 0.0, 1.0)", ("0.0", "2.0")),
    "einsum_as_product": Case(
        "lower_for_tfjs", 'x: float32<2, 2>; y = Einsum(x, x, equation="ij,jk->ik")', ("ij,", "ii,")
    ),
    "batch_statistics": Case("lower_for_tfjs", NORM, ("true", "false")),
    "spread_into_batches": Case("lower_for_opencv", IMAGE + DILATED, ("1, 8, 8", "1, ?, 8")),
    "subtract_from_constant": Case("lower_for_opencv", "x: float32<2>; y = Sub(1.0, x)", ("1.0, x", "x, 1.0")),
    "every_element": Case(
        "expand_constants", "x: float32<20>; y = Mul(x, float32[20]{2})", {"target": "onnx"}, {"target": "opencv"}
    ),
}

import numpy as np
from support.rewrite_cases import Case

import optihost

IMAGE = "x: float32<1, 8, 8, 1>; w: float32<2, 2, 1, 1>; "
DILATED = 'y = Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME", dilations=[1, 2, 2, 1])'
NORM = "x: float32<1, 2, 2, 2>; v: float32<2>; n = FusedBatchNormV3(x, v, v, v, v, is_training=true); y = Neg(n)"

CASES = {
    "remove_xla_mark": Case(
        "remove_xla_marks",
        "x: float32<2>; y = PartitionedCall(x, f=&f, _XlaMustCompile=true); def f(a: float32):; r = Neg(a); return r",
        ("Neg(a)", "XlaSharding(a)"),
        {"target": "serving"},
    ),
    "compile_region": Case(
        "compile_xla",
        "x: float32<4>; a = Exp(x); y = Sin(a)",
        ("<4>", "<400, 400>"),
        {"settings": {"compile_xla.min_size": 2}},
    ),
    "onednn_layer": Case(
        "use_onednn",
        "x: float32<?, 2>; y = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})",
        ("float32[2, 2]{1.0, 2.0, 3.0, 4.0}", "x"),
        {"target": "tensorflow"},
    ),
    "onednn_kernel": Case(
        "use_onednn", "x: float32<?, 2>; y = Softmax(x)", ("32", "64"), {"target": "tensorflow", "fast_math": True}
    ),
    "erfc": Case("lower_for_onnx", "x: float32<2>; y = Erfc(x)", ("float32", "float64")),
    "expm1": Case("lower_for_onnx", "x: float32<2>; y = Expm1(x)", {"inputs": ["x", "y"]}),
    "log1p": Case("lower_for_onnx", "x: float32<2>; y = Log1p(x)", {"inputs": ["x", "y"]}),
    "inv": Case("lower_for_onnx", "x: float32<2>; y = Inv(x)", {"inputs": ["x", "y"]}),
    "snapshot": Case("lower_for_onnx", "x: float32<2>; s = Snapshot(x); y = Neg(s)", {"preserve": ["s"]}),
    "shapes_one_by_one": Case(
        "lower_for_onnx", "x: float32<?>; s = ShapeN(x, x); y = AddV2(s, s:1)", {"preserve": ["s"]}
    ),
    "negative_zero": Case(
        "lower_for_onnx",
        "x: float32<16>; z0 = Equal(x, 0.0); b = Bitcast(x, type=int32); s = BitwiseAnd(b, -2147483648); "
        "n = Less(s, 0); y = LogicalAnd(z0, n)",
        ("Equal(x, 0.0)", "Equal(x, 1.0)"),
    ),
    "image_patches": Case(
        "lower_for_onnx",
        "x: float32<1, 4, 5, 2>; "
        'y = ExtractImagePatches(x, ksizes=[1, 2, 3, 1], strides=[1, 2, 2, 1], rates=[1, 1, 1, 1], padding="SAME")',
        {"inputs": ["x", "y"]},
    ),
    "other_widths": Case(
        "lower_for_tflite", "x: float32<8>; y = FakeQuantWithMinMaxVars(x, -1.1, 3.0, num_bits=4)", ("=4", "=8")
    ),
    "real_arithmetic": Case(
        "lower_spectra",
        "x: float32<8>; n = Neg(x); c = Complex(x, n); d = Conj(c); y = Imag(d)",
        ("Conj", "Sqrt"),
        {"target": "onnx"},
    ),
    "spectrogram": Case(
        "lower_spectra",
        "x: float32<9, 1>; y = AudioSpectrogram(x, window_size=4, stride=2)",
        ("<9, 1>", "<*>"),
        {"target": "tflite"},
    ),
    "mfcc": Case("lower_spectra", "x: float32<1, 2, 129>; y = Mfcc(x, 16000)", ("129", "?"), {"target": "tflite"}),
    "bucketize": Case("lower_for_onnx", "x: float32<2>; y = Bucketize(x, boundaries=[0.0, 1.0])", ("0.0", "2.0")),
    "update_slice": Case(
        "lower_for_onnx",
        "x: float32<4>; u: float32<2>; i: int32<1>; y = XlaDynamicUpdateSlice(x, u, i)",
        {"inputs": ["y"]},
    ),
    "floor_division": Case("lower_for_onnx", "x: int32<2>; y = FloorDiv(x, 3)", "x: float32<2>; y = FloorDiv(x, 3.0)"),
    "one_hot": Case("lower_for_onnx", "x: int32<2>; y = OneHot(x, 3, 1.0, 0.0, axis=0)", ("<2>", "<*>")),
    "bias_of_first_channels": Case(
        "lower_for_onnx", 'x: float32<1, 2, 3>; b: float32<2>; y = BiasAdd(x, b, data_format="NCHW")', ("NCHW", "NHWC")
    ),
    "diagonal_matrix": Case(
        "lower_for_onnx", "x: float32<1, 2>; y = MatrixDiagV3(x, 0, -1, -1, 0.0)", ("x, 0, -1", "x, 1, -1")
    ),
    "resize_by_taps": Case("lower_for_onnx", "x: float32<1, 5, 5, 1>; y = ResizeArea(x, [2, 3])", ("5, 5", "?, 5")),
    "scatter_into_zeros": Case(
        "lower_for_onnx", "x: float32<2>; y = ScatterNd(int32[2, 1]{1, 1}, x, [3])", ("float32", "complex64")
    ),
    "counted_segments": Case(
        "lower_for_onnx", "x: float32<2>; y = SparseSegmentMean(x, [1, 0], [0, 2])", ("Mean", "Sum")
    ),
    "empty_segments": Case("lower_for_onnx", "x: float32<2>; y = SegmentMax(x, [0, 2])", ("Max", "Sum")),
    "unsorted_segments": Case(
        "lower_for_onnx", "x: float32<2>; y = UnsortedSegmentMax(x, [-1, 1], 3)", {"inputs": ["x", "y"]}
    ),
    "softplus": Case("lower_for_tflite", "x: float32<2>; y = Softplus(x)", {"inputs": ["x", "y"]}),
    "unused_begin": Case(
        "lower_for_onnx", "x: float32<4>; y = StridedSlice(x, [1], [4], [2], begin_mask=1)", ("[1]", "[0]")
    ),
    "truncated_floats": Case(
        "lower_for_onnx", "x: float32<2>; w: float32<2>; y = TruncateDiv(x, w)", ("float32", "int32")
    ),
    "suppression": Case(
        "lower_for_tflite",
        "x: float32<3, 4>; s: float32<3>; n = NonMaxSuppressionV4(x, s, 2, 0.5, 0.0); y = Neg(n)",
        {"preserve": ["n"]},
    ),
    "last_update_wins": Case(
        "lower_for_tflite",
        "x: float32<3>; u: float32<2>; y = TensorScatterUpdate(x, int32[2, 1]{1, 1}, u)",
        ("Update", "Add"),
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

LIST = "x: float32<2>; a = TensorListReserve(-1, 3, element_dtype=float32); b = TensorListSetItem(a, 0, x); "
STACK = "y = TensorListStack(b, -1, element_dtype=float32)"
LOOP = """
    x: float32<2>; y = While(x, body=&step, cond=&test, output_shapes=[<?>], _lower_using_switch_merge=true)
    def step(a: float32):; r = Neg(a); return r
    def test(a: float32):; r = Const(bool[]{false}); return r
"""
FILLING = """
    x: float32<2>; a = TensorListReserve([2], 3, element_dtype=float32); w = While(0, a, x, body=&step, cond=&test)
    y = TensorListStack(w:1, [2], element_dtype=float32)
    def step(i: int32, rows: variant, x: float32):; j = AddV2(i, 1); r = TensorListSetItem(rows, i, x); return j, r, x
    def test(i: int32, rows: variant, x: float32):; r = Less(i, 2); return r
"""
SIDES = "; def f(a: float32):; r = Neg(a); return r; def g(a: float32):; r = Abs(a); return r"
GELU = "x: float32<2>; s = Mul(x, 0.70710678); e = Erf(s); g = AddV2(e, 1.0); p = Mul(x, g); y = Mul(p, 0.5)"
DENSE = "x: float32<?, 2>; w = Const(float32[2, 2]{1, 2, 3, 4}); b = Const(float32[2]{1, 2}); "
ONEDNN = {"target": "tensorflow"}

CASES |= {
    "keep_functional": Case("lower_for_onnx", LOOP, ("=true", "=false")),
    "append_to_list": Case("lower_for_onnx", FILLING, ("Less(i, 2)", "Less(i, 3)")),
    "mark_doubtful_write": Case(
        "lower_for_onnx", FILLING.replace("y = ", "z = TensorListLength(w:1); y = "), ("Less(i, 2)", "Less(i, 3)")
    ),
    "wide_integers": Case("lower_for_onnx", "x: uint32<2>; y = Pad(x, int32[1, 2]{1, 1})", ("uint32", "int64")),
    "signed_shift": Case("lower_for_onnx", "x: int8<2>; n: int8<2>; y = RightShift(x, n)", ("int8", "int16")),
    "axes_from_the_front": Case(
        "lower_for_onnx", "x: float32<2, 3>; y = GatherV2(x, int32[2, 1]{2, 0}, -1, batch_dims=1)", ("-1", "1")
    ),
    "unlike_shapes": Case(
        "lower_for_onnx",
        "x: float32<2>; w: float32<3>; y = Equal(x, w, incompatible_shape_error=false)",
        ("<3>", "<1>"),
    ),
    "chain_cases": Case(
        "lower_for_onnx",
        "i: int32<>; x: float32<2>; y = Case(i, x, branches=[&f, &g, &f], Tout=[float32])" + SIDES,
        ("Case(i, x, branches=[&f, &g, &f]", "If(i, x, then_branch=&f, else_branch=&g"),
    ),
    "separate_functions": Case(
        "lower_for_onnx",
        "c: bool<>; x: float32<2>; y = If(c, x, then_branch=&f, else_branch=&f, Tout=[float32])" + SIDES,
        ("else_branch=&f", "else_branch=&g"),
    ),
    "separate_lists": Case("lower_for_onnx", LIST + "z = TensorListLength(a); " + STACK, ("Length(a)", "Length(b)")),
    "sum_of_nothing": Case("lower_for_tflite", "x: float32<2, ?>; y = Sum(x, 1)", ("?", "3")),
    "new_axes": Case(
        "lower_for_tflite",
        "x: float32<?, ?>; y = StridedSlice(x, [0, 1], [0, 3], [1, 1], new_axis_mask=1)",
        ("?, ?", "?, 3"),
    ),
    "ends_at_zero": Case(
        "lower_for_tflite", "x: float32<?, 3>; y = StridedSlice(x, [0, 0], [1, 0], [1, 1])", ("[1, 0]", "[1, 2]")
    ),
    "compared_bytes": Case("lower_for_tflite", "x: uint8<2>; z: uint8<2>; y = Equal(x, z)", ("uint8", "int64")),
    "pairwise_sum": Case("lower_for_tflite", "x: float32<2>; y = AddN(x, x, x)", ("float32", "variant")),
    "static_elements": Case("lower_for_tflite", LIST + STACK, ("<2>", "<?>")),
    "static_reads": Case("lower_for_tflite", LIST + STACK, ("<2>", "<?>")),
    "loop_shapes": Case("lower_for_tflite", LOOP, ("<2>", "<?>")),
    "gelu": Case("lower_for_tflite", GELU, ("0.70710678", "0.7")),
    "unfuse": Case("unfuse_ops", DENSE + 'y = _FusedMatMul(x, w, b, fused_ops=["BiasAdd", "Relu"])', ("Relu", "Other")),
    "onednn_layer": Case("use_onednn", DENSE + "p = MatMul(x, w); y = BiasAdd(p, b)", {"target": "portable"}, ONEDNN),
    "onednn_kernel": Case(
        "use_onednn", "x: float32<2>; y = Softmax(x)", ("float32", "float64"), ONEDNN | {"fast_math": True}
    ),
}


def wide_layers():
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
    return optihost.Graph.parse("x: float32<?, 32, 64>; y = BatchMatMulV2(x, w)", w=weights)


CASES["int8_layer"] = Case(
    "int8_arithmetic",
    wide_layers,
    {"settings": {"int8_arithmetic.exclude": ["*"]}},
    ONEDNN | {"verify_inputs": {"x": np.random.default_rng(1).normal(size=(8, 32, 64)).astype("float32")}},
)

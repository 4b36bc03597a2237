from support.rewrite_cases import SHARED, table

T, BACK = "n = Transpose(x, [1, 0]); ", "; y = Transpose(m, [1, 0])"
POOL = 'v: float32; n = MaxPool(v, ksize=[1, 1, 2, 2], strides=[1, 1, 2, 2], padding="SAME", data_format="NCHW"); '

CASES = table(
    "simplify_concats",
    simplify_parts=("n = ConcatV2(a, b, 0); y = ConcatV2(n, x, 0)", SHARED),
    concat_of_expanded=("m = ExpandDims(a, 0); n = ExpandDims(b, 0); y = ConcatV2(m, n, 0)", ("n, 0", "n, 1")),
    pack_of_unpack=("n = Unpack(x, num=3); y = Pack(n, n:1, n:2)", ("n:1, n:2", "n:2, n:1")),
    common_unary=("m = Abs(a); n = Abs(b); y = Pack(m, n)", SHARED),
)
CASES |= table(
    "simplify_slices",
    whole_slice=("y = Slice(x, [0, 0], [3, -1])", ("<3, 4>", "<?, 4>")),
    split_in_one=("y = SplitV(x, [4], 1, num_split=1)", ("], 1", "], 0")),
    tile_once=("y = Tile(x, [1, 1])", ("[1, 1]", "[1]")),
    empty_padding=("y = Pad(i, [[0, 0]])", ("0]", "1]")),
    merge_paddings=("n = Pad(i, [[1, 0]]); y = Pad(n, [[2, 1]])", ("[[2", "[[-1")),
    empty_reversal=("v: float32<2, 1>; y = ReverseV2(v, [1])", ("[1]", "[0]")),
    merge_reversals=("n = ReverseV2(x, [1]); y = ReverseV2(n, [0])", ("[1]", "[1, 1]")),
    broadcast_to_own_shape=("y = BroadcastTo(x, [3, 4])", ("<3, 4>", "<?, 4>")),
    gather_of_everything=("y = GatherV2(x, [0, 1, 2], 0)", ("], 0", "], 1")),
    gather_of_unique=("u = Unique(i); n = GatherV2(x, u, 0); y = GatherV2(n, u:1, 0)", (", 0)", ", 1)")),
    unpack_of_pack=("n = Pack(a, b, x); y = Unpack(n, num=3)", ("num=3", "num=3, axis=1")),
    split_of_concat=("n = ConcatV2(a, b, 1); y = SplitV(n, [4, 4], 1, num_split=2)", ("[4, 4]", "[3, 5]")),
    part_of_join=("n = ConcatV2(a, b, 1); y = Slice(n, [0, 4], [-1, 4])", ("[0, 4]", "[0, 3]")),
    slices_to_split=("m = Slice(i, [0], [2]); n = Slice(i, [2], [2]); y = Sub(m, n)", ("[2], [2]", "[1], [2]")),
)
CASES |= table(
    "simplify_transposes",
    identity_transpose=("y = Transpose(x, [0, 1])", ("x: float32<3, 4>", "x: float32")),
    merge_transposes=(T + "y = Transpose(n, [1, 0])", ("n, [1, 0]", "n, [1, 1]")),
    conjugate_transpose=("c: complex64<2, 3>; m = Conj(c)" + BACK, {"target": "onnx"}),
    reshape_of_transpose=("v: float32<1, 4>; n = Transpose(v, [1, 0]); y = Reshape(n, [-1])", ("<1, 4>", "<2, 4>")),
    transpose_of_reshape=("m = Reshape(x, [1, 12])" + BACK, ("[1, 12]", "[2, 6]")),
    transposed_factor=(T + "y = BatchMatMulV3(a, n, Tout=float32)", ("[1, 0]", "[0, 0]")),
    transposed_product=("m = MatMul(a, b, transpose_b=true)" + BACK, ("a, b", "a, float32[3, 4]{2.0}")),
    transposed_einsum_operand=(T + 'y = Einsum(a, n, equation="ij,jk->ik")', ("float32", "bfloat16")),
    transposed_einsum=('m = Einsum(a, b, equation="ij,kj->ik")' + BACK, ("float32", "bfloat16")),
    move_transpose=(T + "m = Relu(n)" + BACK, ("Relu", "Tanh")),
)
CASES |= table(
    "convert_layout",
    convert_layer=(POOL + "y = Relu(n)", {"device_type": "GPU"}),
    uncompile_convolution=(
        "v: float32<1, 2, 4, 4>; y = PartitionedCall(v, f=&f, _XlaMustCompile=true); def f(v: float32):; "
        'r = Conv2D(v, float32[1, 1, 2, 2]{2}, strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW"); return r',
        ("[1, 1, 2, 2]", "[1, 1, 1, 2]"),
    ),
    follow_layout=(POOL + "y = Relu(n)", ("Relu", "Softmax")),
)
CASES |= table(
    "push_slices",
    select_earlier=("n = MatMul(x, float32[4, 99]{2}); y = GatherV2(n, 1, 0)", SHARED),
    matrix_in_place=("v: float32<5, 2, 3>; n = Pack(x); y = BatchMatMulV2(v, n)", ("<5, 2, 3>", "<2, 3>")),
)

CASES |= table(
    "delay_repeats",
    delay_repeat=("u: float32<1, 4>; n = Tile(u, [3, 1]); y = Softmax(n)", ("Softmax(n)", "Sum(n, [0])")),
    broadcast_product=(
        "u: float32<1, 4, 2>; v: float32<3, 2, 4>; n = Tile(u, [3, 1, 1]); y = BatchMatMulV2(v, n)",
        ("<3, 2, 4>", "<1, 2, 4>"),
    ),
)

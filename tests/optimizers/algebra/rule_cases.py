from support.rewrite_cases import SHARED, table

CASES = table(
    "simplify_arithmetic",
    neutral_operand=("y = Mul(x, 1.0)", ("1.0", "float32[2, 1, 1]{1.0}")),
    zero_added_to_unsigned_zero=("n = Abs(x); y = AddV2(n, 0.0)", ("Abs", "Relu")),
    same_operands=("y = Maximum(x, x)", ("Maximum", "AddV2")),
    divide_by_power_of_two=("y = RealDiv(x, 8.0)", ("8.0", "6.0")),
    implicit_broadcast=("n = Fill([3, 4], 2.0); y = Sub(n, x)", ("[3, 4]", "[2, 3, 4]")),
    implicit_leading_axes=("n = ExpandDims(i, 0); k: int32<4, 4>; y = Sub(n, k)", ("i, 0", "i, 1")),
    reduce_unflattened=("n = Reshape(x, [-1]); y = Sum(n, 0)", SHARED),
    involution=("n = Neg(x); y = Neg(n)", ("Neg", "Reciprocal")),
    add_negation=("n = Neg(b); y = AddV2(n, a)", ("AddV2", "Sub")),
    subtract_negation=("n = Neg(b); y = Sub(a, n)", ("a, n", "n, a")),
    two_negations=("m = Neg(a); n = Neg(b); y = RealDiv(m, n)", ("float32", "complex64")),
    add_negated_product=("m = Neg(b); n = Mul(m, a); y = AddV2(n, x)", SHARED),
    negate_constant=("n = Neg(x); y = Mul(n, 3.0)", {"target": "tflite"}),
    sign_ignored=("n = Neg(x); y = Square(n)", ("float32", "complex64")),
    negated_difference=("n = Sub(i, j); y = Neg(n)", ("i, j", "a, b")),
    squared_difference=("n = Sub(a, b); y = Square(n)", ("float32", "float16")),
    relu6=("n = Relu(x); y = Minimum(6.0, n)", ("6.0", "5.0")),
    leaky_relu=("n = Mul(x, 0.25); y = Maximum(n, x)", ("0.25", "0.0")),
    selected_leaky_relu=("t = Greater(x, 0.0); n = Mul(x, 0.25); y = Select(t, x, n)", ("x, 0.0", "x, 1.0")),
    idempotent=("n = Abs(x); y = Relu(n)", ("Abs(x)", "Abs(i)")),
    relu6_of_relu=("n = Relu(x); y = Relu6(n)", SHARED),
    integer_zero=("y = Sub(i, i)", ("i, i", "x, x")),
    integer_cancellation=("n = AddV2(i, j); y = Sub(n, j)", ("j: int32<4>", "j: int32<2, 4>")),
    integer_constants=("n = Mul(i, 2); y = Mul(n, 3)", ("Mul(n", "AddV2(n")),
)
CASES |= table(
    "simplify_casts",
    cast_to_same_type=("y = Cast(x, DstT=float32)", ("=float32", "=float64")),
    merge_casts=("n = Cast(x, DstT=float64); y = Cast(n, DstT=float32)", ("float64", "float16")),
    merge_bitcasts=("n = Bitcast(x, type=int32); y = Bitcast(n, type=uint32)", ("=uint32", "=uint8")),
    narrow_index=("n = ArgMax(x, 0); y = Cast(n, DstT=int32)", ("<3, 4>", "<?, 4>")),
)
CASES |= table(
    "simplify_logic",
    repeated_logic=("y = LogicalOr(p, p)", ("p, p", "p, q")),
    constant_operand=("y = LogicalAnd(p, true)", ("true", "false")),
    de_morgan=("m = LogicalNot(p); n = LogicalNot(q); y = LogicalAnd(m, n)", "; z = Identity(n)"),
    negated_comparison=("n = Less(i, j); y = LogicalNot(n)", ("i, j", "a, b")),
    compared_flag=("n = Cast(p, DstT=int32); y = Equal(n, 1)", ("n, 1", "n, 2")),
    known_choice=("y = SelectV2(true, a, 1.0)", ("true", "false")),
    equal_branches=("y = SelectV2(p, a, a)", ("a, a", "i, i")),
    negated_choice=("n = LogicalNot(p); y = Select(n, a, b)", ("LogicalNot", "Identity")),
    choice_of_one_or_zero=("y = SelectV2(p, 1.0, 0.0)", ("0.0", "-0.0")),
)
CASES |= table(
    "fast_math",
    add_zero=("y = AddV2(x, 0.0)", ("0.0", "float32[2, 1, 1]{0.0}")),
    inverse=("y = RealDiv(1.0, x)", ("1.0", "2.0")),
    zero_product=("y = Mul(x, 0.0)", ("0.0", "float32[2, 1, 1]{0.0}")),
    against_itself=("y = Div(x, x)", ("x, x", "i, i")),
    divide_by_constant=("y = RealDiv(x, 3.0)", ("3.0", "0.0")),
    regroup_constants=("n = Mul(x, 3.0); y = Mul(n, 3.0)", ("3.0", "1e30")),
    common_factor=("m = RealDiv(a, x); n = RealDiv(b, x); y = Sub(m, n)", ("b, x", "x, b")),
    cancellation=("n = AddV2(a, b); y = Sub(n, b)", ("a: float32<3, 4>", "a: float32<4>")),
    negated_difference=("n = Sub(a, b); y = Neg(n)", SHARED),
    gather_sums=("n = AddV2(a, b); y = AddV2(n, x)", ("a: float32<3, 4>", "a: float32<4>")),
    log_of_one_plus=("n = AddV2(x, 1.0); y = Log(n)", ("1.0", "2.0")),
    exp_minus_one=("n = Exp(x); y = Sub(n, 1.0)", ("n, 1.0", "1.0, n")),
    sigmoid=("m = Neg(x); e = Exp(m); n = AddV2(e, 1.0); y = Reciprocal(n)", ("1.0", "2.0")),
    log_softmax=("n = Softmax(x); y = Log(n)", SHARED),
    known_power=("y = Pow(x, 0.5)", ("0.5", "1.5")),
    inverse_functions=("n = Exp(x); y = Log(n)", ("Log", "Log1p")),
    root_of_square=("n = Square(x); y = Sqrt(n)", ("float32", "complex64")),
    reciprocal_root=("n = Sqrt(x); y = Reciprocal(n)", SHARED),
    divide_by_root=("n = Sqrt(x); y = RealDiv(a, n)", ("a, n", "n, a")),
    reciprocal_operand=("n = Reciprocal(x); y = RealDiv(a, n)", ("a, n", "n, a")),
    maximum_with_zero=("y = Maximum(0.0, x)", ("0.0", "1.0")),
    negated_comparison=("n = Less(a, b); y = LogicalNot(n)", "; z = Identity(n)"),
    position_of_extreme=("n = Tanh(x); y = ArgMin(n, 1)", ("Tanh", "Relu")),
    position_of_likeliest=("n = Softmax(x); y = ArgMax(n, 1)", ("n, 1", "n, 0")),
    extreme_first=("n = Tanh(x); y = Max(n, [0])", ("<3, 4>", "<?, 4>")),
)

BANK = "w = Const(float32[3, 4]{0, 0, 0, 0, 0.5, 0.25, 0, 0, 0, 0, 0.5, 0.25}); "
POWER = BANK + "f = RFFT(x, [4]); m = ComplexAbs(f); s = Square(m); "

CASES |= table(
    "simplify_spectra",
    square_of_root=("s = Square(x); n = Sqrt(s); y = Square(n)", ("Square(x)", "Neg(x)")),
    square_of_magnitude=(POWER + "y = MatMul(s, w)", ("{0, 0, 0, 0,", "{1, 1, 1, 1,")),
    transform_as_product=(
        POWER + "n = MatMul(s, w); e = AddV2(n, 0.01); l = Log(e); t = RFFT(l, [4]); y = Real(t)",
        ("0.01", "0.0"),
    ),
)

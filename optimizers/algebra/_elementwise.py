"""The ops that treat each element alone, so that they commute with any rearrangement of the elements."""

from optihost import DType, Node

EXACT_UNARY = frozenset(
    "Abs Cast Ceil Floor Invert IsFinite IsInf IsNan LeakyRelu LogicalNot Neg Relu Relu6 Rint Square".split()  # noqa: SIM905
)
"""Their kernels give the same bits for an element wherever it stands in a tensor, but for the sign of Relu(-0)."""

UNARY = EXACT_UNARY | frozenset(
    """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Elu Erf Erfc Exp Expm1 Inv Log Log1p Reciprocal Round Rsqrt Selu Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh""".split()  # noqa: SIM905
)

COMPARISONS = frozenset({"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"})

EXACT_BINARY = COMPARISONS | {"Add", "AddV2", "Sub", "Mul", "RealDiv", "SquaredDifference", "LogicalAnd", "LogicalOr"}
"""Their kernels give the same bits whether or not they broadcast."""

BINARY = EXACT_BINARY | {"Div", "DivNoNan", "FloorDiv", "FloorMod", "Maximum", "Minimum", "MulNoNan", "Pow"}

OPPOSITES = {"Less": "GreaterEqual", "LessEqual": "Greater", "Greater": "LessEqual", "GreaterEqual": "Less"}
"""The comparison that holds when another does not, unless an operand is NaN."""

LINEAR = frozenset(
    """BiasAdd Conv2D Conv2DBackpropInput Conv3D DepthwiseConv2dNative FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3
    MatMul BatchMatMul BatchMatMulV2 Einsum""".split()  # noqa: SIM905
)
"""The ops that take in a scale, a shift or an activation that follows them."""

_APPROXIMATED = (UNARY - EXACT_UNARY - {"Round", "Sign"}) | {"Pow"}


def rounds_by_position(node: Node) -> bool:
    """Whether TensorFlow's vector code, and the scalar code that takes a tensor's last elements, may round differently."""
    if node.output.dtype in (DType.complex64, DType.complex128):
        return (node.op in UNARY or node.op in BINARY) and node.op not in ("Add", "AddV2", "Sub", "Neg", "Cast")
    return node.op in _APPROXIMATED

"""Inputs for elementwise ops, reductions, products, quantization and strings."""

import numpy as np
from ops.inputs import EVERY, f32, generates, i32

from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType


@generates(
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Conj Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv Invert IsFinite IsInf IsNan
    LeakyRelu Lgamma Log Log1p LogSoftmax Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax
    Softplus Softsign Sqrt Square Tan Tanh""",
    80,
)
def _(draw):
    x = draw.tensor([19] if draw.chance(0.2) else None, wild=0.4)
    return (x + 1 if draw.op == "Acosh" and x.dtype.kind == "f" else x,)


@generates("BesselI0 BesselI0e BesselI1 BesselI1e Digamma Erfinv L2Loss Ndtri", 6)
def _(draw):
    return (draw.floats(*draw.shape()),)


@generates("Angle ComplexAbs Imag Real", 10)
def _(draw):
    return (draw.tensor(dtype=DType.complex64),)


@generates("LogicalNot")
def _(draw):
    return (draw.tensor(dtype=DType.bool),)


@generates("PopulationCount", 6)
def _(draw):
    return (draw.tensor(dtype=DType.int32),)


def _pair(draw, dtype, wild=0.3):
    shape = [19] if draw.chance(0.1) else draw.shape()
    return draw.tensor(draw.broadcastable(shape), dtype, wild), draw.tensor(draw.broadcastable(shape), dtype, wild)


@generates(
    """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Div DivNoNan FloorDiv FloorMod Greater GreaterEqual LeftShift Less
    LessEqual Maximum Minimum Mod Mul MulNoNan Pow RealDiv RightShift SquaredDifference Sub TruncateDiv TruncateMod""",
    120,
)
def _(draw):
    return _pair(draw, draw.dtype())


@generates("Equal NotEqual", 150)
def _(draw):
    other = draw.tensor()
    pair = _pair(draw, draw.dtype()) if draw.chance(0.8) else (other, draw.tensor(dtype=DType.of(other.dtype)))
    return *pair, {"incompatible_shape_error": draw.flag()}


@generates("LogicalAnd LogicalOr")
def _(draw):
    return _pair(draw, DType.bool)


@generates("Complex Igamma Igammac NextAfter Polygamma Xdivy Xlog1py Xlogy Zeta", 10)
def _(draw):
    return _pair(draw, DType.float32, wild=0)


@generates(
    """ApproximateEqual EluGrad InvGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad""",
    6,
)
def _(draw):
    shape = draw.shape()
    return draw.floats(*shape), draw.floats(*shape)


@generates("AddN", 80)
def _(draw):
    shape, dtype = draw.shape(), draw.dtype()
    return ([draw.tensor(shape, dtype, 0.1) for _ in range(draw.choice([1, 2, 3, 10]))],)


@generates("BiasAdd", 80)
def _(draw):
    x, layout = draw.tensor(draw.shape(1, 5), wild=0.2), draw.choice(["NHWC", "NCHW"])
    depth = x.shape[1 if layout == "NCHW" and x.ndim > 1 else -1] + draw.chance(0.05)
    return x, draw.tensor([depth], DType.of(x.dtype)), {"data_format": layout}


@generates("BiasAddGrad")
def _(draw):
    return draw.floats(*draw.shape(2, 4)), {"data_format": draw.choice(["NHWC", "NCHW"])}


@generates("ClipByValue")
def _(draw):
    x = draw.tensor(wild=0.3)
    low, high = (np.full(draw.choice([(), x.shape]), end, x.dtype) for end in (draw.choice([0, 1]), 3))
    return x, low, high


@generates("Select", 100)
def _(draw):
    shape, dtype = draw.shape(), draw.dtype()
    condition = draw.tensor(draw.choice([[], shape[:1], shape, shape[-1:]]), DType.bool)
    return condition, draw.tensor(shape, dtype, 0.3), draw.tensor(shape, dtype)


@generates("SelectV2", 100)
def _(draw):
    shape, dtype = draw.shape(), draw.dtype()
    return tuple(draw.tensor(draw.broadcastable(shape), kind, 0.3) for kind in (DType.bool, dtype, dtype))


@generates("Cast", 900)
def _(draw):
    draw.allowed = EVERY
    return draw.tensor(wild=0.5), {"DstT": draw.dtype(), "Truncate": draw.chance(0.2)}


@generates("Bitcast", 100)
def _(draw):
    draw.allowed = sorted(FLOATS | INTEGERS)
    return draw.tensor([*draw.shape(0, 2), draw.choice([1, 2, 4])]), {"type": draw.dtype()}


@generates("All Any EuclideanNorm Max Mean Min Prod ReduceJoin Sum", 150)
def _(draw):
    dtype = {"All": DType.bool, "Any": DType.bool, "ReduceJoin": DType.string}.get(draw.op)
    x = draw.tensor(dtype=dtype, wild=0.25)
    axes = [draw.axis(x.ndim) for _ in range(draw.randint(0, x.ndim))]
    return x, i32(axes[0] if len(axes) == 1 and draw.flag() else axes), {"keep_dims": draw.flag()}


@generates("ArgMax ArgMin", 80)
def _(draw):
    x = draw.tensor(wild=0.2)
    return x, i32(draw.axis(x.ndim)), {"output_type": draw.choice([DType.int32, DType.int64])}


@generates("Cumprod Cumsum CumulativeLogsumexp", 80)
def _(draw):
    x = draw.tensor(wild=0.2)
    return x, i32(draw.axis(x.ndim)), {"exclusive": draw.flag(), "reverse": draw.flag()}


@generates("TopKV2", 80)
def _(draw):
    return draw.tensor(wild=0.2), i32(draw.randint(0, 3))


def _matrices(draw, batch_a, batch_b):
    rows, inner, columns, flip_a, flip_b = draw.size(), draw.size(), draw.size(), draw.flag(), draw.flag()
    dtype = DType.float32 if draw.op == "SparseMatMul" else draw.dtype()
    a = draw.tensor([*batch_a, *[rows, inner][:: -1 if flip_a else 1]], dtype, 0.1)
    b = draw.tensor([*batch_b, *[inner + draw.chance(0.05), columns][:: -1 if flip_b else 1]], dtype, 0.1)
    return a, b, flip_a, flip_b


@generates("MatMul SparseMatMul", 60)
def _(draw):
    a, b, flip_a, flip_b = _matrices(draw, [], [])
    return a, b, {"transpose_a": flip_a, "transpose_b": flip_b}


@generates("BatchMatMul BatchMatMulV2 BatchMatMulV3", 80)
def _(draw):
    batch = draw.shape(0, 2)
    a, b, flip_a, flip_b = _matrices(draw, draw.broadcastable(batch), draw.broadcastable(batch))
    return a, b, {"adj_x": flip_a, "adj_y": flip_b} | ({"Tout": DType.of(a.dtype)} if draw.op.endswith("3") else {})


@generates("_FusedMatMul", 6)
def _(draw):
    return draw.floats(2, 3), draw.floats(3, 4), [draw.floats(4)], {"fused_ops": ["BiasAdd"]}


@generates("Einsum", 80)
def _(draw):
    equations = [
        "ab,bc->ac",
        "abc,cde->abde",
        "...ab,...bc->...ac",
        "a...b,b->...a",
        "aa->a",
        "ab->ba",
        "a...,a...->...",
        "a->aa",
    ]
    equation, batch = draw.choice(equations), draw.shape(0, 2)
    sizes = {label: [draw.size()] for label in "abcde"}
    operands = equation.replace("...", ".").split("->")[0].split(",")
    shapes = [
        [size for label in labels for size in sizes.get(label) or draw.broadcastable(batch)] for labels in operands
    ]
    return [draw.floats(*shape) for shape in shapes], {"equation": equation}


@generates("Cholesky MatrixDeterminant MatrixInverse", 6)
def _(draw):
    return (np.broadcast_to(np.eye(3, dtype=np.float32), (*draw.shape(0, 2), 3, 3)),)


@generates("MatrixBandPart")
def _(draw):
    return draw.tensor(draw.shape(2, 3), wild=0.2), i32(draw.randint(-1, 2)), i32(draw.randint(-1, 2))


@generates("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", 4)
def _(draw):
    return draw.floats(2, 3, 4), draw.floats(2, 3), *([] if draw.op == "MatrixSetDiag" else [i32(0)])


def _range(draw, shape=()):
    low = draw.floats(*shape) * 3 * draw.chance(0.8)
    return f32(low), f32(low + np.abs(draw.floats(*shape)) * 4 * draw.chance(0.95))


def _quantized(draw):
    mode = draw.choice(["MIN_COMBINED", "MIN_FIRST", "SCALED"])
    dtype = draw.choice([DType.qint8, DType.quint8, DType.qint16, DType.quint16])
    return {"T": dtype, "mode": mode, "narrow_range": draw.flag()}


@generates("Dequantize", 150)
def _(draw):
    attrs = _quantized(draw)
    return draw.tensor(dtype=DType.of(attrs["T"].numpy), wild=0.7), *_range(draw), attrs


@generates("QuantizeV2", 150)
def _(draw):
    attrs = _quantized(draw)
    rounding = "HALF_TO_EVEN" if attrs["mode"] == "SCALED" and draw.flag() else "HALF_AWAY_FROM_ZERO"
    return draw.tensor(dtype=DType.float32, wild=0.2), *_range(draw), attrs | {"round_mode": rounding}


@generates("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel", 100)
def _(draw):
    x = draw.tensor(draw.shape(1, 4), DType.float32, 0.2)
    low, high = _range(draw, x.shape[-1:] if draw.op.endswith("Channel") else ())
    attrs = {"num_bits": draw.choice([2, 4, 8, 16]), "narrow_range": draw.flag()}
    if draw.flag():
        # Halfway between two levels, where the order of a kernel's steps decides.
        levels = 2 ** attrs["num_bits"] - 1 - attrs["narrow_range"]
        halves = f32([draw.randint(-levels, levels) + 0.5 for _ in range(8 * max(low.size, 1))])
        x = f32(halves.reshape(8, -1)[:, : low.size] * ((high - low) / np.float32(levels)))
    return (x, attrs | {"min": float(low), "max": float(high)}) if draw.op.endswith("Args") else (x, low, high, attrs)


@generates("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4", 4)
def _(draw):
    return draw.floats(2, 3), f32(-1), f32(1), *([i32(8)] if draw.op.endswith("3") else [])


@generates(
    """DecodeBase64 EncodeBase64 StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper StaticRegexFullMatch StaticRegexReplace DecodeRaw""",
    8,
)
def _(draw):
    attrs = {"num_buckets": 5, "key": [1, 2], "pattern": "1", "rewrite": "2"}
    attrs = {name: value for name, value in attrs.items() if name in draw.signature.attr_types}
    x = draw.tensor(dtype=DType.string) if draw.op == "StringLength" else np.full(draw.shape(), b"1234", object)
    return x, attrs | ({"out_type": DType.uint8} if draw.op == "DecodeRaw" else {})


@generates("RegexFullMatch RegexReplace StringSplit StringSplitV2", 4)
def _(draw):
    pattern = np.array(b"b", object)
    return np.full([draw.size()], b"abc", object), *[pattern] * (2 if draw.op == "RegexReplace" else 1)


@generates("AsString", 80)
def _(draw):
    return draw.tensor(wild=0.3), {"width": draw.choice([-1, -1, -1, 4])}


@generates("StringJoin")
def _(draw):
    shape = draw.shape()
    parts = [draw.tensor(draw.choice([[], shape]), DType.string) for _ in range(draw.randint(1, 3))]
    return parts, {"separator": draw.choice(["", "/"])}


@generates("StringFormat", 3)
def _(draw):
    return ([draw.floats(2)],)


@generates("ShardedFilename ShardedFilespec", 20)
def _(draw):
    numbers = [i32(draw.choice([-1, 0, 7, 123456])) for _ in draw.signature.inputs[1:]]
    return draw.tensor([], DType.string), *numbers

"""Inputs for ops that measure, make, reshape, join, slice and gather tensors."""

import math

import numpy as np
from ops.inputs import f32, generates, i32, ints

from optihost.io.formats.dtypes import DType


@generates("DeepCopy GuaranteeConst Identity OnesLike PreventGradient Rank Snapshot StopGradient Where ZerosLike")
def _(draw):
    return (draw.tensor(wild=0.3),)


@generates("CheckNumerics CheckNumericsV2", 4)
def _(draw):
    return draw.floats(*draw.shape()), {"message": ""}


@generates("EnsureShape", 20)
def _(draw):
    x = draw.tensor()
    return x, {"shape": None if draw.chance(0.2) else [draw.choice([size, None]) for size in x.shape]}


@generates("Shape Size")
def _(draw):
    return draw.tensor(), {"out_type": draw.choice([DType.int32, DType.int64])}


@generates("IdentityN ShapeN", 20)
def _(draw):
    dtype = draw.dtype()
    return ([draw.tensor(dtype=dtype) for _ in range(draw.randint(1, 3))],)


@generates("BroadcastArgs BroadcastGradientArgs", 400)
def _(draw):
    shape = draw.shape()
    return tuple(i32(shape if draw.chance(0.3) else draw.broadcastable(shape)) for _ in range(2))


@generates("ConcatOffset")
def _(draw):
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    shapes = [[draw.size() if at == axis % len(shape) else size for at, size in enumerate(shape)] for _ in range(3)]
    return i32(axis), [i32(shape) for shape in shapes]


@generates("InvertPermutation")
def _(draw):
    count = draw.size()
    return (draw.index(draw.sample(range(count + draw.chance(0.1)), count)),)


@generates("ListDiff")
def _(draw):
    dtype = draw.dtype()
    return draw.tensor([draw.size()], dtype), draw.tensor([draw.size()], dtype)


@generates("Unique")
def _(draw):
    return (draw.tensor([2 * draw.size()]),)


@generates("DataFormatDimMap DataFormatVecPermute")
def _(draw):
    source, target = ("".join(draw.sample("NHWC", 4)) for _ in range(2))
    x = draw.below(8, draw.choice([[4], [4, 2], [2], []])) - 4
    return i32(x), {"src_format": source, "dst_format": target}


@generates("Reshape", 900)
def _(draw):
    x = draw.tensor(draw.shape(0, 4), draw.dtype() if draw.chance(0.2) else DType.int32)
    target = list(x.shape)
    draw.shuffle(target)
    if len(target) > 1 and draw.flag():
        target[:2] = [target[0] * target[1]]
    if draw.chance(0.3):
        target.insert(draw.randint(0, len(target)), draw.size())
    if target and draw.chance(0.8):
        target[draw.randrange(len(target))] = -1
    return x, draw.index(target)


@generates("ExpandDims")
def _(draw):
    x = draw.tensor()
    return x, draw.index(draw.axis(x.ndim + 1)).reshape(draw.choice([(), (1,)]))


@generates("Squeeze", 100)
def _(draw):
    x = draw.tensor([draw.choice([1, draw.size()]) for _ in range(draw.randint(0, 4))])
    return x, {"squeeze_dims": [draw.axis(x.ndim) for _ in range(draw.randint(0, 2))]}


@generates("ConjugateTranspose Transpose", 80)
def _(draw):
    # ConjugateTranspose aborts the process when it is given strings.
    x = draw.tensor(draw.shape(0, 4), None if draw.op == "Transpose" else DType.complex64)
    return x, draw.index([axis - x.ndim * draw.chance(0.05) for axis in draw.sample(range(x.ndim), x.ndim)])


@generates("ReverseV2", 80)
def _(draw):
    x = draw.tensor()
    return x, draw.index([draw.axis(x.ndim) for _ in range(draw.randint(0, 2))])


@generates("Reverse", 4)
def _(draw):
    return draw.floats(2, 3), np.array([True, False])


@generates("ReverseSequence", 4)
def _(draw):
    return draw.floats(2, 3), ints(1, 2), {"seq_dim": 1}


@generates("Roll", 4)
def _(draw):
    return draw.floats(2, 3), i32(1), i32(0)


@generates("BroadcastTo", 80)
def _(draw):
    shape = draw.shape()
    return draw.tensor(draw.broadcastable(shape)), draw.index(shape)


@generates("Tile", 100)
def _(draw):
    x = draw.tensor()
    return x, draw.index([draw.choice([0, 1, 1, 2, 3]) - draw.chance(0.03) for _ in x.shape])


@generates("Fill", 80)
def _(draw):
    return draw.index([size - draw.chance(0.05) for size in draw.shape()]), draw.tensor([], wild=0.3)


@generates("Range", 250)
def _(draw):
    dtype = draw.choice([DType.int32, DType.int32, DType.int64, DType.float32, DType.float64])
    start, limit, delta = (draw.tensor([], dtype) for _ in range(3))
    return start, limit, np.ones_like(delta) if draw.chance(0.3) else delta


@generates("LinSpace")
def _(draw):
    return draw.floats(), draw.floats(), i32(draw.size())


@generates("OneHot", 80)
def _(draw):
    indices, dtype = draw.tensor(dtype=draw.choice([DType.int32, DType.int64, DType.uint8])), draw.dtype()
    axis = draw.randint(-1, indices.ndim + draw.chance(0.1))
    return indices, i32(draw.size()), draw.tensor([], dtype), draw.tensor([], dtype), {"axis": axis}


_KEY, _COUNTER, _PHILOX, _SEED = ints(1, dtype=np.uint64), ints(1, 2, dtype=np.uint64), i32(1), ints(1, 2)
_RANDOM = {
    "Empty RandomStandardNormal RandomUniform TruncatedNormal": [],
    "ParameterizedTruncatedNormal": [f32(0), f32(1), f32(-1), f32(1)],
    "RandomGamma RandomPoissonV2": [f32([1, 2])],
    "RandomUniformInt": [i32(0), i32(5)],
    "StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformFullInt StatelessTruncatedNormal": [_SEED],
    "StatelessRandomUniformInt": [_SEED, i32(0), i32(5)],
    "StatelessRandomNormalV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2": [_KEY, _COUNTER, _PHILOX],
    "StatelessRandomUniformFullIntV2": [_KEY, _COUNTER, _PHILOX],
    "StatelessRandomUniformIntV2": [_KEY, _COUNTER, _PHILOX, i32(0), i32(5)],
    "StatelessRandomBinomial": [_SEED, f32(3), f32(0.5)],
    "StatelessRandomGammaV2 StatelessRandomPoisson": [_SEED, f32(1)],
    "StatelessRandomGammaV3": [_KEY, _COUNTER, _PHILOX, f32(1)],
}


@generates(" ".join(_RANDOM), 6)
def _(draw):
    rest = next(arguments for ops, arguments in _RANDOM.items() if draw.op in ops.split())
    needs_type = "dtype" in draw.signature.attr_types and "dtype" not in draw.signature.defaults
    attrs = {"dtype": DType.int32 if "Int" in draw.op else DType.float32} if needs_type else {}
    return i32([size + 1 for size in draw.shape(1)]), *rest, attrs


@generates("Multinomial StatelessMultinomial", 6)
def _(draw):
    return draw.floats(draw.size(), 3), i32(draw.size()), *([_SEED] if "Stateless" in draw.op else [])


@generates("RandomShuffle StatelessRandomGetKeyCounter", 3)
def _(draw):
    return (_SEED,)


@generates("Pack", 100)
def _(draw):
    shape, dtype = draw.shape(0, 2), draw.dtype()
    return [draw.tensor(shape, dtype) for _ in range(draw.randint(1, 3))], {"axis": draw.axis(len(shape) + 1)}


@generates("Concat ConcatV2", 150)
def _(draw):
    shape, dtype = draw.shape(), draw.dtype()
    axis = draw.axis(len(shape))
    parts = [
        draw.tensor([draw.size() if axis in (at, at - len(shape)) else size for at, size in enumerate(shape)], dtype)
        for _ in range(draw.randint(2, 3))
    ]
    return (i32(axis), parts) if draw.op == "Concat" else (parts, draw.index(axis))


@generates("Unpack", 80)
def _(draw):
    x = draw.tensor(draw.shape(1))
    axis = draw.axis(x.ndim)
    return x, {"axis": axis, "num": max(x.shape[axis % x.ndim], 1)}


@generates("Split", 100)
def _(draw):
    x = draw.tensor()
    return i32(draw.axis(x.ndim)), x, {"num_split": draw.randint(1, 3)}


@generates("SplitV", 150)
def _(draw):
    x = draw.tensor(draw.shape(1))
    axis = draw.axis(x.ndim)
    total = x.shape[axis % x.ndim]
    lengths = np.diff([0, *sorted(draw.randint(0, total) for _ in range(draw.randint(0, 2))), total]).tolist()
    if draw.flag():
        lengths[draw.randrange(len(lengths))] = draw.choice([-1, -1, -1, 1])
    return x, draw.index(lengths), i32(axis), {"num_split": len(lengths)}


@generates("MirrorPad Pad PadV2", 100)
def _(draw):
    x = draw.tensor()
    paddings = draw.below(3, [x.ndim, 2])
    if draw.op == "MirrorPad":
        return x, paddings, {"mode": draw.choice(["REFLECT", "SYMMETRIC"])}
    return x, paddings, *([draw.tensor([], DType.of(x.dtype))] if draw.op == "PadV2" else [])


@generates("Slice", 150)
def _(draw):
    x = draw.tensor()
    begin = [draw.randint(0, size) - draw.chance(0.03) for size in x.shape]
    size = [draw.randint(-1, size - start) + draw.chance(0.03) for size, start in zip(x.shape, begin, strict=True)]
    return x, i32(begin), i32(size)


@generates("StridedSlice", 1500)
def _(draw):
    x = draw.tensor(draw.shape(0, 4), draw.dtype() if draw.chance(0.1) else DType.int32)
    count = draw.randint(0, x.ndim + 1)
    begin, end = ([draw.choice([0, 0, 1, draw.randint(-5, 5), *x.shape]) for _ in range(count)] for _ in range(2))
    strides = [draw.choice([1] * 12 + [-1, -1, -1, 2, 2, -2, 3, 0]) for _ in range(count)]
    odds = {"begin_mask": 0.4, "end_mask": 0.4, "ellipsis_mask": 0.12, "new_axis_mask": 0.15, "shrink_axis_mask": 0.2}
    bits = count + draw.chance(0.1)
    masks = {name: sum(draw.chance(chance) << bit for bit in range(bits)) for name, chance in odds.items()}
    return x, i32(begin), i32(end), i32(strides), masks


@generates("StridedSliceGrad TensorStridedSliceUpdate", 4)
def _(draw):
    first = ints(3, 2) if draw.op == "StridedSliceGrad" else draw.floats(3, 2)
    return first, ints(1), ints(3), ints(1), draw.floats(2, 2)


@generates("Gather")
def _(draw):
    x = draw.tensor(draw.shape(1))
    return x, draw.below(len(x), draw.shape(0, 2))


@generates("GatherV2", 300)
def _(draw):
    x = draw.tensor(draw.shape(1))
    axis = draw.axis(x.ndim)
    batch = draw.randint(0, axis % x.ndim)
    indices = draw.below(x.shape[axis % x.ndim], [*x.shape[:batch], *draw.shape(0, 2)])
    return x, indices, i32(axis), {"batch_dims": batch - indices.ndim * draw.chance(0.2)}


@generates("GatherNd", 100)
def _(draw):
    x = draw.tensor(draw.shape(1))
    return x, draw.below(min(x.shape), [*draw.shape(0, 2), draw.randint(0, x.ndim)])


@generates("DynamicStitch", 100)
def _(draw):
    rest, dtype, shapes = draw.shape(0, 1), draw.dtype(), [draw.shape(0, 1) for _ in range(2)]
    counts = [math.prod(shape) for shape in shapes]
    positions = draw.sample(range(sum(counts)), sum(counts))
    if draw.chance(0.3):
        positions = [min(position, 2) for position in positions]
    indices = [part.reshape(shape) for part, shape in zip(np.split(i32(positions), counts[:1]), shapes, strict=True)]
    return indices, [draw.tensor(shape + rest, dtype) for shape in shapes]


@generates("DynamicPartition", 10)
def _(draw):
    x = draw.floats(*draw.shape(1))
    return x, draw.below(2, x.shape[: draw.randint(0, x.ndim)]), {"num_partitions": 2}


@generates("ScatterNd", 4)
def _(draw):
    return i32([[1]]), draw.floats(1, 3), ints(4, 3)


@generates("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate", 4)
def _(draw):
    return draw.floats(4, 3), i32([[1]]), draw.floats(1, 3)


@generates("SparseToDense", 4)
def _(draw):
    return i32([[1, 2]]), ints(4, 3), f32(1), f32(0)


@generates("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum", 4)
def _(draw):
    return draw.floats(3, 2), ints(0, 0, 1)


@generates("SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum", 4)
def _(draw):
    return draw.floats(3, 2), ints(2, 0), ints(0, 3)


@generates("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum", 10)
def _(draw):
    x = draw.floats(*draw.shape(1))
    return x, draw.below(2, x.shape[: draw.randint(1, x.ndim)]), i32(5)


@generates("LowerBound UpperBound", 4)
def _(draw):
    return f32([[1, 2], [3, 4]]), draw.floats(2, 3)


@generates("Bucketize", 4)
def _(draw):
    return draw.floats(*draw.shape()), {"boundaries": [0.0, 1.0]}

"""Motifs around products and convolutions."""

import numpy as np

from random_graphs.values import BATCH, Raw, Rejected, Value

_ONES = [1, 1, 1, 1]


def _input(g, *ranks):
    return g.pick(*["float32"] * 8, "float64", ranks=ranks)


def _image(g, channels=None):
    shape = (g.one(BATCH, BATCH, 1, 2), g.one(3, 4, 5, 6), g.one(1, 4, 5, 6), channels or g.one(1, 2, 3))
    if channels is None and g.chance(0.5):
        return g.pick("float32", ranks=(4,), where=lambda value: value.size)
    return g.pick("float32", shape=shape)


def _per_channel(g, x, style="tame"):
    last = x.shape[-1:]
    shape = g.one(last, last, last, (), (*[1] * (x.rank - 1), *last), (1,))
    if x.rank > 1 and g.accident(0.08):
        shape = g.one((x.shape[-2], 1), (*[1] * x.rank, *last))
    return g.weights(shape, x.dtype, style)


def _norm(g, x):
    gamma, beta, mean, variance = (g.weights(x.shape[-1:], x.dtype, style) for style in ["tame"] * 3 + ["positive"])
    if x.rank == 4 and x.size and g.chance(0.7):
        op = g.one("FusedBatchNorm", "FusedBatchNormV3")
        return g.op(op, x, gamma, beta, mean, variance, epsilon=0.001, is_training=False)[0]
    scale = g.Mul(g.Rsqrt(g.AddV2(variance, np.array(0.001))), gamma)
    if g.chance(0.5):
        result = g.AddV2(g.Mul(g.Sub(x, mean), scale), beta)
    else:
        result = g.AddV2(g.Mul(x, scale), g.Sub(beta, g.Mul(mean, scale)))
    result.loose = True
    return result


def _activation(g, x):
    op = g.one("Relu", "Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid")
    return g.op(op, x, **{"alpha": g.one(0.25, 1.5, -0.5)} if op == "LeakyRelu" else {})


def tail(g, x):
    for _ in range(g.one(0, 1, 1, 2, 3)):
        match g.one("bias", "bias", "step", "step", "divide", "norm"):
            case "bias":
                x = g.BiasAdd(x, g.weights(x.shape[-1:], x.dtype))
            case "step":
                x = g.op(g.one("Mul", "Mul", "AddV2", "Add", "Sub"), x, _per_channel(g, x))
            case "divide":
                x = g.RealDiv(x, _per_channel(g, x, "positive"), smooth=True)
            case "norm":
                x = _norm(g, x)
    return _activation(g, x) if g.chance(0.5) else x


def _head(g, x):
    if g.chance(0.25):
        x = g.Mul(x, _per_channel(g, x, g.one("tame", "positive")))
        return g.Relu(x) if g.chance(0.3) else x
    return x


def _conv(g, x, padding=None, strides=None, kernel=None, channels=None, **attrs):
    if not x.size:
        raise Rejected("TensorFlow's convolutions abort on some empty inputs")
    op = g.one("Conv2D", "Conv2D", "Conv2D", "DepthwiseConv2dNative") if kernel is None else "Conv2D"
    kernel = kernel or (g.one(1, 2, 3), g.one(1, 2, 3))
    stride = g.one(1, 1, 2)
    if op == "Conv2D" and stride == 1 and not strides and g.chance(0.15):
        attrs["dilations"] = [1, 2, 2, 1]
    padding = padding or g.one("SAME", "VALID")
    if padding == "VALID" and any(size < span for size, span in zip(x.shape[1:3], kernel, strict=True)):
        raise Rejected("the kernel is larger than the image")
    weights = g.weights((*kernel, x.shape[-1], channels or g.one(1, 2, 3)), x.dtype)
    return g.op(op, x, weights, strides=strides or [1, stride, stride, 1], padding=padding, **attrs)


def dense(g):
    x, flipped = _head(g, _input(g, 2, 2, 3)), g.chance(0.3)
    weights = g.weights((x.shape[-1], g.one(1, 2, 3))[:: -1 if flipped else 1], x.dtype)
    if x.rank == 2:
        return tail(g, g.MatMul(x, weights, transpose_b=flipped))
    if x.rank == 3 and g.chance(0.3):
        return tail(g, g.Einsum([x, weights], equation="abk,nk->abn" if flipped else "abk,kn->abn"))
    return tail(g, g.BatchMatMulV2(x, weights, adj_y=flipped))


def tensordot(g):
    x, columns = _input(g, 3, 4), g.one(1, 2, 3)
    shape = g.Shape(x)
    free = g.GatherV2(shape, list(range(x.rank - 1)), 0)
    flat = g.one([-1, x.shape[-1]], None) or g.Pack(
        [g.Prod(free, [0]), g.Prod(g.GatherV2(shape, [x.rank - 1], 0), [0])]
    )
    product = g.MatMul(g.Reshape(x, flat), g.weights((x.shape[-1], columns), x.dtype))
    if g.chance(0.3):
        product = g.BiasAdd(product, g.weights((columns,), x.dtype))
    return tail(g, g.Reshape(product, g.ConcatV2([free, [columns]], 0)))


def transposed_product(g):
    x = g.pick(*["float32"] * 5, "complex64", "int32", ranks=(2, 3))
    swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    op, flags = ("MatMul", ("transpose_a", "transpose_b")) if x.rank == 2 else ("BatchMatMulV2", ("adj_x", "adj_y"))
    turned = [g.chance(0.5), g.chance(0.5)]
    first = g.chance(0.5)
    attrs = {flags[0]: turned[0] != first, flags[1]: turned[1] == first}
    factors = [g.op(g.one("Transpose", "ConjugateTranspose"), g.like(x), swap) if turn else x for turn in turned]
    product = g.op(op, *factors, **attrs)
    return g.Transpose(product, swap) if g.chance(0.5) else product


def attention(g):
    x = g.pick("float32", ranks=(4,))
    left, right = (g.Transpose(each, [0, 2, 1, 3]) for each in (x, g.like(x)))
    return g.BatchMatMulV2(left, right, adj_x=True)


def einsum(g):
    x = _input(g, 3)
    order = g.random.sample(range(3), 3)
    labels = "".join("abc"[axis] for axis in order)
    equation = f"{labels},abc->{g.one('ab', 'abc', 'cb', 'ca')}"
    result = g.Einsum([g.Transpose(x, order), g.like(x)], equation=equation)
    return g.Transpose(result, g.random.sample(range(result.rank), result.rank)) if g.chance(0.5) else result


def convolution(g):
    return tail(g, _conv(g, _head(g, _image(g))))


def batch_norm(g):
    return _norm(g, _input(g, 2, 4, 4))


def padded_convolution(g):
    x, kernel = _image(g, g.one(None, None, 8)), g.one(2, 3)
    pair = g.one([(kernel - 1) // 2, kernel // 2], [g.one(0, 1), g.one(0, 1, 2)])
    amounts = [[0, 0], pair, pair, [0, int(g.accident(0.05))]]
    padded = g.Pad(x, amounts) if g.chance(0.7) else g.PadV2(x, amounts, np.array(g.one(0.0, -0.0, 1.0)))
    return tail(g, _conv(g, padded, g.one("VALID", "VALID", "SAME"), kernel=g.one((kernel, kernel), None)))


def atrous(g):
    x, pad = _image(g), g.one(0, 1, 2, 2)
    extra = [(size + 2 * pad) % 2 for size in x.shape[1:3]]
    spread = g.SpaceToBatchND(x, [2, 2], [[pad, pad + more] for more in extra])
    result = _conv(g, spread, g.one("VALID", "VALID", "SAME"), _ONES, (g.one(1, 2, 3), g.one(2, 3)))
    result = tail(g, result) if g.chance(0.4) else result
    return g.BatchToSpaceND(result, [2, 2], [[int(g.accident(0.1)), more] for more in extra])


def strided_stage(g):
    x = _image(g)
    full = _conv(g, x, g.one("SAME", "SAME", "VALID"), _ONES, g.one((1, 1), (2, 2), (3, 3)), x.shape[-1])
    full = g.BiasAdd(full, g.weights(x.shape[-1:])) if g.chance(0.5) else full
    full = g.AddV2(full, x) if full.shape == x.shape and g.chance(0.5) else full
    active, strides = _activation(g, full), [1, 2, g.one(1, 2, 3), 1]
    return [_conv(g, active, None, strides, (1, 1)) for _ in range(g.one(1, 2))]


def fused(g):
    x = g.pick("float32", ranks=(2,), where=lambda value: value.size)
    if not x.size:
        raise Rejected("the fused kernel leaves its result unset")
    weights, bias = g.weights((x.shape[1], 3)), g.weights((3,))
    steps = ["BiasAdd", *g.one([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"], ["Tanh"])]
    name = g.write("_FusedMatMul", [x, weights, bias], T=Raw("float32"), num_args=1, fused_ops=steps)
    return Value(name, g, x.sample @ weights.sample, loose=True)


MOTIFS = [
    *(dense, dense, dense, convolution, convolution, convolution, tensordot, transposed_product, transposed_product),
    *(einsum, attention, batch_norm, padded_convolution, padded_convolution, atrous, strided_stage, fused),
]

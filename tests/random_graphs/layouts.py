"""Motifs with channels first. A batch norm is the one layer that TensorFlow runs that way on any CPU."""

import numpy as np

from random_graphs.values import BATCH


def channels_first(g):
    x = g.pick("float32", shape=(g.one(BATCH, 1, 2), g.one(2, 4), g.one(1, 3), g.one(2, 5)))
    channels = x.shape[1]
    statistics = [g.weights((channels,), "float32", style) for style in ["tame"] * 3 + ["positive"]]
    y = g.op("FusedBatchNormV3", x, *statistics, epsilon=0.001, is_training=False, data_format="NCHW")[0]
    for _ in range(g.one(1, 2, 3)):
        match g.one("bias", "scale", "residual", "concat", "pad", "slice"):
            case "bias":
                y = g.BiasAdd(y, g.weights(y.shape[1:2]), data_format="NCHW")
            case "scale":
                y = g.Mul(y, g.pick("float32", shape=g.one((y.shape[1], 1, 1), y.shape[2:], y.shape[3:])))
            case "residual":
                y = g.AddV2(g.Relu(y), x if x.shape == y.shape else y)
            case "concat":
                y = g.ConcatV2([y, g.Neg(y)], g.one(1, -1, 2))
            case "pad":
                y = g.Pad(y, np.int32([[0, 0], [1, 0], [0, 2], [1, 1]]))
            case "slice":
                y = g.Slice(y, np.int32([0, 1, 0, 0]), np.int32([-1, -1, 1, -1]))
    return g.Mean(y, g.one([2, 3], [1], [2]), keep_dims=g.chance(0.5)) if g.chance(0.4) else y


MOTIFS = [channels_first]

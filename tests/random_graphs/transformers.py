"""Motifs from transformers: layer norms, attention's products, and dense layers with leading axes."""

import numpy as np

FOR_SMALL_WEIGHTS = {"stagger_weights": {"min_bytes": 0}, "fuse_activations": {"flatten_bytes": 0}}
"""Settings under which the rules for large weights fire on those of a random graph."""


def layer_norm(g):
    x = g.pick("float32", ranks=(2, 3))
    mean = g.Mean(x, [-1], keep_dims=True)
    variance = g.Mean(g.SquaredDifference(x, mean), [g.one(-1, -1, -1, 0)], keep_dims=True)
    scale = g.Mul(g.Rsqrt(g.AddV2(variance, np.array(0.5))), g.weights(x.shape[-1:]))
    result = g.AddV2(g.Mul(x, scale), g.Sub(g.weights(x.shape[-1:]), g.Mul(mean, scale)))
    result.loose = True
    return result


def scores(g):
    x = g.pick("float32", ranks=(3,))
    return g.Einsum([x, g.like(x)], equation=g.one("aec,abc->abe", "aec,abc->aeb", "aec,abc->bea"))


def heads(g):
    x, features = g.pick("float32", ranks=(3,)), g.one((2,), (2, 2))
    equation = "abc,cd->abd" if len(features) == 1 else g.one("abc,cde->abde", "abc,cde->bade", "abc,cde->adbe")
    product = g.Einsum([x, g.weights((x.shape[-1], *features))], equation=equation)
    return g.AddV2(product, g.weights(features[-1:] if "adbe" in equation else features))


def wide(g):
    x = g.pick("float32", ranks=(2,))
    return g.BiasAdd(g.MatMul(x, g.weights((x.shape[1], 512))), g.weights((512,)))


def feed_forward(g):
    x = g.pick("float32", ranks=(2,))
    whole = g.Reshape(g.MatMul(x, g.weights((x.shape[1], 2))), g.one([-1, 1, 2], [1, -1, 2], [-1, 2, 1]))
    whole = g.BiasAdd(whole, g.weights(whole.shape[-1:]))
    return g.Reshape(g.Mul(whole, g.Sigmoid(whole)) if g.chance(0.5) else whole, [-1, 2])


MOTIFS = [layer_norm, scores, heads, heads, wide, feed_forward]

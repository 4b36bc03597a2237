"""Batch normalization, softmax and losses."""

import math

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ops import sizes
from optihost.ops.facts import Fact, Shape
from optihost.ops.guards import WIDE_FLOATS, afford, finite, normal, require
from optihost.ops.registry import Attrs, Dims, cannot_raise, declare, evaluator, flops_rule, keeps_shape, shape_rule
from optihost.ops.sizes import ranked
from optihost.ops.traits import Trait

declare(Trait.BATCH_NORM, "BatchNormWithGlobalNormalization", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")


@shape_rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm_shapes(attrs: Attrs, x: Fact, scale: Fact, *_: Fact) -> list[Shape]:
    # The remaining outputs are scratch space, whose shapes differ from device to device.
    return [x.shape, ranked(scale, 1), ranked(scale, 1)]


@shape_rule("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def _batch_norm_gradient_shapes(attrs: Attrs, gradient: Fact, x: Fact, scale: Fact, *_: Fact) -> list[Shape]:
    return [sizes.agree_shapes([x.shape, gradient.shape]), ranked(scale, 1), ranked(scale, 1)]


keeps_shape("LRN", "LRNGrad", "LogSoftmax", "Softmax")


def _shifted(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] in WIDE_FLOATS and x.ndim)
    afford(x.shape, 8, x)
    return finite(np.asarray(finite(normal(x)) - x.max(-1, keepdims=True))).astype(np.float64)


@evaluator("Softmax")
def _softmax(attrs: Attrs, x: Array) -> Array:
    powers = np.exp(_shifted(attrs, x))
    return normal((powers / powers.sum(-1, keepdims=True)).astype(x.dtype))


@evaluator("LogSoftmax")
def _log_softmax(attrs: Attrs, x: Array) -> Array:
    shifted = _shifted(attrs, x)
    return normal((shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))).astype(x.dtype))


@shape_rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy_shapes(attrs: Attrs, logits: Fact, labels: Fact) -> list[Shape]:
    shape = ranked(Fact(shape=sizes.broadcast_shapes(logits.shape, labels.shape)), 2)
    return [shape[:1], shape]


@shape_rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy_shapes(attrs: Attrs, logits: Fact, labels: Fact) -> list[Shape]:
    shape = ranked(logits, 2)
    return [shape[:1], shape]


@shape_rule("InTopK", "InTopKV2")
def _in_top_shape(attrs: Attrs, predictions: Fact, targets: Fact, *_: Fact) -> Shape:
    return ranked(targets, 1)


@cannot_raise("LogSoftmax", "Softmax")
def _has_an_axis(attrs: Attrs, x: Fact) -> bool:
    return bool(x.shape)


@flops_rule("LogSoftmax", "Softmax")
def _softmax_flops(attrs: Attrs, result: Dims, x: Dims) -> int:
    return 5 * math.prod(x)


@flops_rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm_flops(attrs: Attrs, result: Dims, x: Dims, *statistics: Dims) -> int:
    return (6 if attrs["is_training"] else 2) * math.prod(x)

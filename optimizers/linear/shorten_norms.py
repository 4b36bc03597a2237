"""Compute each layer norm in as few passes over its input as TensorFlow's CPU kernels allow.

Exporters centre the input twice, or scale it and its mean separately, or use a batch norm in training mode, which takes
several times as long. The result subtracts the mean first and takes the variance of what is left, which is no less precise.
A model that can still be trained stays as it is.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8>)
    mean = Mean(x, [1], keep_dims=true)
    squares = SquaredDifference(x, mean)
    variance = Mean(squares, [1], keep_dims=true)
    guarded = AddV2(variance, 0.001)
    inverse = Rsqrt(guarded)
    scaled = Mul(x, inverse)
    centre = Mul(mean, inverse)
    y = Sub(scaled, centre)
After:
    x = Placeholder(dtype=float32, shape=<?, 8>)
    axes = Const(int32[1]{-1})
    mean = Mean(x, axes, keep_dims=true)
    centred = Sub(x, mean)
    squares = Square(centred)
    variance = Mean(squares, axes, keep_dims=true)
    guarded = AddV2(variance, 0.001)
    inverse = Rsqrt(guarded)
    norm = Mul(centred, inverse)
    y = Identity(norm)
"""

from optihost import Graph, Item, Region, Trait, composites, ops_with

from ..reading.cpu import cpu_nodes
from ..reading.norms import normalized

_FEWEST_NODES = 7
"""Without gamma and beta."""


def _is_wasteful(norm: "composites.LayerNorm") -> bool:
    if not norm.epsilon > 0:  # with no variance either, one spelling gives NaN and the other infinity
        return False
    fewest = _FEWEST_NODES + (norm.gamma is not None) + (norm.beta is not None)
    return len(norm.nodes) > fewest or any(node.has(Trait.BATCH_NORM) for node in norm.nodes)


def optihost_optimize(graph: Graph, item: Item) -> None:
    anchors = () if item.trainable else cpu_nodes(graph, item, "Rsqrt", "Sqrt", *ops_with(Trait.BATCH_NORM))
    norms = [
        norm for norm in map(composites.LayerNorm.around, anchors) if norm and norm.is_private and _is_wasteful(norm)
    ]
    # The last goes first, because its input may be the output of an earlier one.
    for norm, region in [(norm, Region(norm.nodes)) for norm in reversed(norms)]:
        if all(node.is_alive for node in norm.nodes):
            with region.builder() as build:
                result = normalized(build, norm.x, norm.axes, norm.epsilon, norm.gamma, norm.beta)
                region.replace(result, rule="layer_norm")
            build.discard()

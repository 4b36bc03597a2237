"""Give large weights a few columns of zeros where their rows are a multiple of 2 KB long, and cut those off the result.

TensorFlow's CPU kernels read such weights down the rows. Rows of that length all compete for the same few sets of the
processor's cache, which can halve the speed of a product or a convolution. The weights grow by at most one part in 32.

Flags: --set stagger_weights.multiple=2 --set stagger_weights.min_bytes=0
Before:
    x = Placeholder(dtype=float32, shape=<?, 1>)
    y = MatMul(x, float32[1, 2]{1.0, 2.0})
After:
    x = Placeholder(dtype=float32, shape=<?, 1>)
    wide = MatMul(x, float32[1, 18]{1.0, 2.0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0})
    y = Slice(wide, [0, 0], [-1, 2])
"""

import math
from dataclasses import dataclass

import numpy as np

from optihost import Array, Graph, Item, Node, Size

from ._linear import einsum_terms
from ._lowering import cpu_nodes, is_ungrouped, own_weights
from ._steps import sole_user

_CACHE_LINE = 16
"""In columns of float32."""
_FEW_ROWS = 4
"""With fewer rows to multiply, the kernel reads the weights along their rows."""


@dataclass(frozen=True)
class Options:
    min_bytes: int = 1 << 20
    """The size from which weights are widened. Smaller ones stay in the cache anyway."""
    multiple: int = 512
    """Weights are widened if their number of columns is a multiple of this. 0 widens none."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    for node in cpu_nodes(graph, item, "MatMul", "_FusedMatMul", "Einsum", "Conv2D", "_FusedConv2D"):
        weights = own_weights(node.inputs[1]) if len(node.inputs) > 1 else None
        if weights is None or weights.ndim < 2 or weights.nbytes < max(options.min_bytes, 1):
            continue
        shape, columns = node.output.shape, weights.shape[-1]
        if (
            math.gcd(columns, options.multiple) != options.multiple
            or not shape
            or shape[-1] != columns
            or not _has_columns_last(node)
        ):
            continue
        rows, arguments = Size.product(shape[:-1]), [value.constant for value in node.inputs[2:]]
        vectors = [each for each in arguments if each is not None and each.shape == (columns,)]
        if len(vectors) == len(arguments) and not (isinstance(rows, int) and rows < _FEW_ROWS):
            _widen(node, [weights, *vectors], len(shape))


def _has_columns_last(node: Node) -> bool:
    """Whether the last axis of the weights gives the last axis of the result, and is nothing else."""
    if node.op == "Einsum":
        left, right, result = einsum_terms(node) or ("", "", "")
        return len(right) == 2 and right[-1] == result[-1] and right[-1] not in left
    return is_ungrouped(node) if "strides" in node.attrs else not node.attrs["transpose_b"]


def _widened(array: Array) -> Array:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, _CACHE_LINE)])


def _widen(node: Node, constants: list[Array], rank: int) -> None:
    # A bias stays next to its product, where TensorFlow fuses the two when it loads the model.
    user, columns = sole_user(node), constants[0].shape[-1]
    is_biased = user is not None and user.op == "BiasAdd" and user.is_pure and user.attrs["data_format"] == "NHWC"
    bias = user.inputs[1].constant if user and is_biased else None
    root = user if user and bias is not None and bias.shape == (columns,) else node
    build = node.graph.builder(root)
    wide = build.copy(node, [node.inputs[0], *map(_widened, constants)]).output
    wide = wide if root == node or bias is None else build.BiasAdd(wide, _widened(bias))
    node.graph.replace(root, build.Slice(wide, [0] * rank, [-1] * (rank - 1) + [columns]), rule="widen")
    build.discard()

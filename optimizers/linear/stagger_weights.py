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

from optihost import Array, Equation, Graph, Item, Node, Size, composites

from ..reading.cpu import cpu_nodes, is_ungrouped
from ..reading.operands import own_weights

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
    if "strides" in node.attrs:
        return is_ungrouped(node)
    left, right, result = terms if (terms := Equation.of(node.attrs)).is_product else ("", "", "")
    return len(right) == 2 and right[-1] == result[-1:] and right[-1] not in left


def _widened(array: Array) -> Array:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, _CACHE_LINE)])


def _widen(node: Node, constants: list[Array], rank: int) -> None:
    # A bias stays next to its product, where TensorFlow fuses the two when it loads the model.
    (addition, added, _), columns = composites.Tail.after(node.output), constants[0].shape[-1]
    bias = added.constant if added else None
    root = addition if addition and addition.op == "BiasAdd" and bias is not None and bias.shape == (columns,) else node
    with node.graph.edit("widen", root) as edit:
        wide = edit.build.copy(node, [node.inputs[0], *map(_widened, constants)]).output
        wide = wide if root == node or bias is None else edit.build.BiasAdd(wide, _widened(bias))
        edit.replace(root, edit.build.Slice(wide, [0] * rank, [-1] * (rank - 1) + [columns]))

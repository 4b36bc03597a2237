"""Fold constant scales and shifts into the weights and the bias of a convolution or a matrix product.

It takes any run of Mul, RealDiv, Add, Sub and BiasAdd by a scalar or by one value for each channel after the op, and a
scale before it, which passes through a Relu if it is positive. Nothing is folded if the weights would leave their
type's range, or if copying shared or uniform weights would grow the file. A half type has neither digits nor range to
spare, so there only a shift alone is folded, or a scale of at most one that leaves the weights exact.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    shifted = AddV2(product, float32[2]{1.0, -1.0})
    y = Mul(shifted, float32[2]{0.5, 2.0})
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{0.5, 4.0, 1.5, 8.0})
    y = BiasAdd(product, float32[2]{0.5, -2.0})
"""

from dataclasses import dataclass

from optihost import Graph

from ._folding import fold_chains


@dataclass(frozen=True)
class Options:
    max_growth: int = 1024
    """How many bytes a fold may add, net of the constants that it frees."""


def optihost_optimize(graph: Graph, options: Options) -> None:
    fold_chains(graph, "into_linear", options.max_growth, lambda steps: True)

"""Lay out constant weights, and pick the op, so that TensorFlow's CPU kernels multiply faster.

- Weights that a product would transpose in every run are stored transposed.
- A left operand that comes from a Transpose is not transposed again by the product.
- A BatchMatMulV2 by one matrix becomes an Einsum, which multiplies once instead of once for each example.

Before:
    x = Placeholder(dtype=float32, shape=<?, ?, 2>)
    y = BatchMatMulV2(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0}, adj_y=true)
After:
    x = Placeholder(dtype=float32, shape=<?, ?, 2>)
    y = Einsum(x, float32[2, 2]{1.0, 3.0, 2.0, 4.0}, equation="abk,kn->abn")
"""

import numpy as np

from optihost import Array, Graph, Item, Node, Size

from ..schedule import scheduled
from ._lowering import cpu_nodes

optihost_describe = scheduled(__name__, targets=("tensorflow",))


def optihost_optimize(graph: Graph, item: Item) -> None:
    for node in cpu_nodes(graph, item, "MatMul", "BatchMatMulV2"):
        _store_transposed(node)
    for node in cpu_nodes(graph, item, "BatchMatMulV2"):
        _transpose_once(node)
        _multiply_once(node)


def _own_weights(node: Node) -> Array | None:
    """Constant weights that can be written another way without growing the file."""
    value = node.inputs[1]
    if value.tensor is None or value.node.use_count != 1 or value.tensor.stored_bytes < 4 * value.tensor.size:
        return None
    return value.constant


def _store_transposed(node: Node) -> None:
    flag = "transpose_b" if node.op == "MatMul" else "adj_y"
    weights = _own_weights(node) if node.attrs[flag] else None
    if weights is not None and weights.ndim == 2:
        build, attrs = node.graph.builder(node), dict.fromkeys([flag], False)
        product = build.copy(node, [node.inputs[0], np.ascontiguousarray(weights.T)], name=None, after=(), **attrs)
        node.graph.replace(node, product, rule="store_transposed")
        build.discard()


def _transpose_once(node: Node) -> None:
    left, right = node.inputs
    transpose = left.node
    if not node.attrs["adj_x"] or transpose.op != "Transpose" or transpose.use_count > 1 or transpose.is_opaque:
        return
    x, order = transpose.inputs[0], transpose.inputs[1].fact.ints
    if order is not None and len(order) > 2 and sorted(order) == list(range(len(order))) != list(order):
        build = node.graph.builder(node)
        turned = build.Transpose(x, [*order[:-2], order[-1], order[-2]])
        node.graph.replace(node, build.copy(node, [turned, right], adj_x=False), rule="transpose_once")
        build.discard()


def _multiply_once(node: Node) -> None:
    x, weights = node.inputs
    shape = x.shape if weights.fact.rank == 2 and not node.attrs["adj_x"] and not node.attrs["adj_y"] else None
    if shape is not None and 3 <= len(shape) <= 6 and Size.product(shape[:-2]) != 1:
        build, rows = node.graph.builder(node), "abcde"[: len(shape) - 1]
        node.graph.replace(node, build.Einsum([x, weights], equation=f"{rows}k,kn->{rows}n"), rule="multiply_once")
        build.discard()

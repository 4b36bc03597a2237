"""Lay out the operands of matrix products, and pick the op, so that TensorFlow's CPU kernels multiply faster.

- Weights that a product would transpose in every run are stored transposed.
- An operand that comes from a Transpose is not transposed again by the product.
- A batched product by one matrix becomes an Einsum, which multiplies once instead of once for each example.
- An Einsum takes its operands in the order that spares it transposing its result.

Before:
    x = Placeholder(dtype=float32, shape=<?, ?, 2>)
    y = BatchMatMulV2(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0}, adj_y=true)
After:
    x = Placeholder(dtype=float32, shape=<?, ?, 2>)
    y = Einsum(x, float32[2, 2]{1.0, 3.0, 2.0, 4.0}, equation="abk,kn->abn")
"""

from typing import Any

import numpy as np

from optihost import Equation, Graph, Item, Node, Size, Trait, ops_with

from ..reading.cpu import cpu_nodes
from ..reading.operands import own_weights, transpose_flags
from ..reading.products import is_dense


def optihost_optimize(graph: Graph, item: Item) -> None:
    for node in cpu_nodes(graph, item, *ops_with(Trait.PRODUCT)):
        if all(value.dtype is node.output.dtype for value in node.inputs):
            _store_transposed(node)
            _transpose_once(node, 0)
            _transpose_once(node, 1)
            _multiply_once(node)
    for node in cpu_nodes(graph, item, "Einsum"):
        _order_operands(node)


def _unflagged(node: Node, side: int, operand: object, rule: str) -> None:
    """Give a product an operand that is transposed already."""
    inputs = [operand if index == side else value for index, value in enumerate(node.inputs)]
    attrs: dict[str, Any] = {**node.stored_attrs, transpose_flags(node)[side]: False}
    node.graph.become(node, node.op, inputs, rule=rule, **attrs)


def _store_transposed(node: Node) -> None:
    weights = own_weights(node.inputs[1]) if node.attrs[transpose_flags(node)[1]] else None
    if weights is not None and weights.ndim == 2:
        _unflagged(node, 1, np.ascontiguousarray(weights.T), rule="store_transposed")


def _transpose_once(node: Node, side: int) -> None:
    transpose = node.inputs[side].node
    if node.attrs[transpose_flags(node)[side]] and transpose.op == "Transpose" and transpose.is_pure:
        x, order = transpose.inputs[0], transpose.inputs[1].fact.ints or ()
        if transpose.use_count == 1 and len(order) > 2 and sorted(order) == list(range(len(order))) != list(order):
            build = node.graph.builder(node)
            _unflagged(node, side, build.Transpose(x, [*order[:-2], order[-1], order[-2]]), rule="transpose_once")
            build.discard()


def _multiply_once(node: Node) -> None:
    x, weights = node.inputs
    # MatMul and the first BatchMatMul refuse operands of different ranks.
    shape = x.shape if node.op not in ("MatMul", "BatchMatMul") and is_dense(node) else None
    if shape is not None and 3 <= len(shape) <= 6 and Size.product(shape[:-2]) != 1:
        rows = "abcde"[: len(shape) - 1]
        node.graph.become(node, "Einsum", [[x, weights]], equation=f"{rows}k,kn->{rows}n", rule="multiply_once")


def _order_operands(node: Node) -> None:
    """The kernel gives the batch axes, then the left operand's own axes, and then the right one's."""
    terms = Equation.of(node.attrs)
    left, right, result = terms if terms.is_product else ("", "", "")
    own = ["".join(label for label in result if label not in other) for other in (left, right)]
    if all(own) and "." not in left + right and result.endswith("".join(own)):
        equation = str(Equation((right, left, result)))
        if node.inputs[1].tensor is None:  # weights stay second, where the other rules look for them
            node.graph.become(node, "Einsum", [node.inputs[::-1]], equation=equation, rule="order_operands")

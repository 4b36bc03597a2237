"""Fuse a Conv2D or a MatMul with its bias and its activation into one of TensorFlow's own CPU kernels.

It takes float32 with the channels last, and Relu, Relu6, Elu and LeakyRelu, and after a MatMul also Tanh and Sigmoid.
The fused ops have no gradient, so a model that can still be trained stays as it is. With oneDNN on, a fused Relu or
Relu6 turns NaN into zero, as it does when TensorFlow fuses them by itself.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    biased = BiasAdd(product, float32[2]{1.0, -1.0})
    y = Relu(biased)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    w = Const(float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    y = _FusedMatMul(x, w, float32[2]{1.0, -1.0}, T=float32, num_args=1, fused_ops=["BiasAdd", "Relu"])
"""

from typing import Any

from optihost import Graph, Item, Node

from ..schedule import scheduled
from ._lowering import cpu_nodes, is_ungrouped
from ._steps import sole_user

_ACTIVATIONS = {
    "Conv2D": ("Relu", "Relu6", "Elu", "LeakyRelu"),
    "MatMul": ("Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid"),
}
_CARRIED = ("strides", "padding", "explicit_paddings", "dilations", "transpose_b")
_FUSED_AT_LOAD = ("Add", "AddV2", "AddN", "Mul", "Sigmoid", "Softplus")
"""With oneDNN on, TensorFlow fuses a residual sum, a swish or a GELU too, but only into ops that are not yet fused."""


optihost_describe = scheduled(__name__, targets=("tensorflow",))


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.trainable or not len(graph.rows("BiasAdd")):
        return
    for node in cpu_nodes(graph, item, "Conv2D", "MatMul"):
        tail = _fusable_tail(node)
        if len(tail) == 2 or (tail and not any(user.op in _FUSED_AT_LOAD for user in tail[0].users)):
            _fuse(node, tail)


def _fusable_tail(node: Node) -> list[Node]:
    """The BiasAdd after a Conv2D or a MatMul, and the activation after that, as far as one kernel can do them all."""
    bias = _next(node)
    if node.op not in _ACTIVATIONS or bias is None or bias.op != "BiasAdd" or bias.attrs["data_format"] != "NHWC":
        return []
    if len(bias.inputs) != 2 or (not is_ungrouped(node) if node.op == "Conv2D" else node.attrs["transpose_a"]):
        return []
    # The fused kernels neither check the bias as BiasAdd does, nor add it to a sum of no terms.
    weights = node.inputs[1].fact.static_shape
    if not weights or 0 in weights or bias.inputs[1].shape != (weights[0 if node.attrs.get("transpose_b") else -1],):
        return []
    activation = _next(bias)
    return [bias, activation] if activation is not None and activation.op in _ACTIVATIONS[node.op] else [bias]


def _next(node: Node) -> Node | None:
    user = sole_user(node)
    if user is None or user.is_opaque or user.inputs[0] != node.output or user.placement != node.placement:
        return None
    return user


def _fuse(node: Node, tail: list[Node]) -> None:
    root, bias = tail[-1], tail[0].inputs[1]
    attrs: dict[str, Any] = {name: value for name, value in node.stored_attrs.items() if name in _CARRIED}
    attrs |= {"fused_ops": [each.op for each in tail], "num_args": 1}
    if root.op == "LeakyRelu":
        attrs["leakyrelu_alpha"] = root.attrs["alpha"]
    build = node.graph.builder(root)
    extra = [[bias], []] if node.op == "Conv2D" else [[bias]]
    node.graph.replace(root, build.node(f"_Fused{node.op}", *node.inputs, *extra, **attrs), rule=node.op.lower())
    build.discard()

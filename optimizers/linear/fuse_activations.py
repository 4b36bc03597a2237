"""Fuse a Conv2D or a MatMul with its bias and its activation into one of TensorFlow's own CPU kernels.

It takes float32 with the channels last, and writes only what TensorFlow 2.15 runs on both a CPU and a GPU: a bias with
Relu, and after a MatMul also a bias alone. A node that is placed on a CPU also takes Relu6, Elu, LeakyRelu or no
activation. TensorFlow fuses the rest when it loads the model and knows the device.
An Einsum that is a large dense layer with a bias is flattened to be fused as well.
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

from dataclasses import dataclass
from typing import Any

from optihost import Array, Graph, Item, Node, composites

from ..reading.cpu import cpu_nodes, is_placed_on_cpu, is_ungrouped
from ..reading.operands import own_weights, replace_chain
from ..reading.products import read_contraction

_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu")
_ON_ANY_DEVICE = (("Conv2D", "BiasAdd", "Relu"), ("MatMul", "BiasAdd", "Relu"), ("MatMul", "BiasAdd"))
_CARRIED = ("strides", "padding", "explicit_paddings", "dilations", "transpose_b")
_FUSED_AT_LOAD = ("Add", "AddV2", "AddN", "Mul", "Sigmoid", "Tanh", "Softplus", "Slice")
"""With oneDNN on, TensorFlow fuses a residual sum, a swish, a GELU or a Tanh too, but only into unfused ops.
A Slice is what `stagger_weights` has put before one of those, and optimizing again should change nothing."""


@dataclass(frozen=True)
class Options:
    flatten_bytes: int = 1 << 18
    """The size of an Einsum's weights from which the fused kernel saves more than the reshapes around it cost."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if item.trainable:
        return
    for node in cpu_nodes(graph, item, "Einsum"):
        weights = own_weights(node.inputs[-1])
        if weights is not None and weights.nbytes >= max(options.flatten_bytes, 1):
            _flatten(node, weights)
    for node in cpu_nodes(graph, item, "Conv2D", "MatMul"):
        tail = _fusable_tail(node)
        if not tail or (len(tail) == 1 and any(user.op in _FUSED_AT_LOAD for user in tail[0].users)):
            continue
        if is_placed_on_cpu(node) or tuple(each.op for each in (node, *tail)) in _ON_ANY_DEVICE:
            _fuse(node, tail)


def _flatten(einsum: Node, weights: Array) -> None:
    """A dense layer with leading axes, or with several axes of features, is one product of two matrices."""
    if (contraction := read_contraction(einsum)) is None or contraction.last_order:
        return
    (order, rows, _), x = contraction, einsum.inputs[0]
    features = weights.shape[len(order) - rows :]
    addition, added, _ = composites.Tail.after(einsum.output, len(features))
    bias = added.constant if added else None
    # TensorFlow drops a bias of zeros by itself.
    if addition is None or bias is None or not bias.any() or bias.shape[-len(features) :] != features:
        return
    with einsum.graph.edit("einsum", addition) as edit:
        build, depth = edit.build, weights.size // bias.size
        x = x if order == sorted(order) else build.Transpose(x, order)
        operands = build.Reshape(x, [-1, depth]), weights.reshape(depth, -1), [bias.reshape(-1)]
        product = build.node("_FusedMatMul", *operands, fused_ops=["BiasAdd"]).output
        shape = build.ConcatV2([build.Slice(build.Shape(x), [0], [rows]), list(features)], 0)
        replace_chain(edit, [einsum, addition], build.Reshape(product, shape))


def _fusable_tail(node: Node) -> list[Node]:
    """The BiasAdd after a Conv2D or a MatMul, and the activation after that, as far as one kernel can do them all."""
    addition, bias, activation = composites.Tail.after(node.output)
    is_plain = is_ungrouped(node) if node.op == "Conv2D" else not node.attrs["transpose_a"]
    if not (addition and bias and addition.op == "BiasAdd" and is_plain):
        return []
    # The fused kernels neither check the bias as BiasAdd does, nor add it to a sum of no terms.
    weights = node.inputs[1].fact.static_shape
    if not weights or 0 in weights or bias.shape != (weights[0 if node.attrs.get("transpose_b") else -1],):
        return []
    return [addition, activation] if activation and activation.op in _ACTIVATIONS else [addition]


def _fuse(node: Node, tail: list[Node]) -> None:
    root, bias = tail[-1], tail[0].inputs[1]
    if any(each.control_users for each in (node, *tail[:-1])):
        return  # it would have to stay for those, and run a second time
    attrs: dict[str, Any] = {name: value for name, value in node.stored_attrs.items() if name in _CARRIED}
    attrs |= {"fused_ops": [each.op for each in tail], "num_args": 1}
    if root.op == "LeakyRelu":
        attrs["leakyrelu_alpha"] = root.attrs["alpha"]
    extra = [[bias], []] if node.op == "Conv2D" else [[bias]]
    with node.graph.edit(node.op.lower(), root) as edit:
        fused = edit.build.node(f"_Fused{node.op}", *node.inputs, *extra, **attrs)
        edit.change(root, op=fused.op, inputs=fused.inputs, attrs=fused.stored_attrs, keep_attrs=False)
        # The kernel makes their checks too. Otherwise the product would stay for the sake of the root's control users.
        edit.remove([node, *tail[:-1]])

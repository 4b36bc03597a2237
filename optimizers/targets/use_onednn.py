"""Name oneDNN's kernels in the graph, so that they run whether or not TensorFlow has oneDNN switched on.

A float32 convolution or product with constant weights takes in its bias, a residual sum and its activation, a swish or
a GELU included. The kernel keeps a second copy of the weights, in the layout that it wants.

The result needs an x86 build of TensorFlow with oneDNN, and has no gradient. oneDNN's Relu, Relu6, Softmax and GELU differ
for NaN or infinity, so they are used only with `--fast-math`. A Reshape after a convolution gives an empty batch its shape.
Each kind is faster on some processors and slower on others, so let `optihost tune` choose.

Flags: --target tensorflow --fast-math
Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    biased = BiasAdd(product, float32[2]{1.0, -1.0})
    y = Relu(biased)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    w = Const(float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    b = Const(float32[2]{1.0, -1.0})
    y = _MklNativeFusedMatMul(x, w, b, _kernel="MklNameChangeOp", fused_ops=["BiasAdd", "Relu"], is_filter_const=true)
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost import Graph, Item, Node, Preference, Value, composites

from ..reading.cpu import cpu_nodes
from ._onednn_layers import KERNEL, Layer

KINDS = {
    "convolutions": ("Conv2D", "_FusedConv2D"),
    "products": ("MatMul", "_FusedMatMul", "Einsum", "BatchMatMulV2"),
    "depthwise_convolutions": ("DepthwiseConv2dNative",),
    "normalizations": ("Softmax", "Rsqrt", "FusedBatchNormV3"),
    "batched_products": ("BatchMatMulV2", "Einsum"),
    "swishes": ("Sigmoid",),
}
"""For each kind of kernel, the ops of which a graph must have one for it to apply."""


@dataclass(frozen=True)
class Options:
    kinds: tuple[str, ...] = tuple(KINDS)
    """Which kernels to use. `products` have constant weights, and `normalizations` are softmax and layer norm."""

    def __post_init__(self) -> None:
        if strange := [kind for kind in self.kinds if kind not in KINDS]:
            raise ValueError(f"there is no kind {strange[0]!r}. Choose from: {', '.join(KINDS)}")


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if not item.profile.wants(Preference.CPU_KERNELS) or item.trainable or item.device_types != {"CPU"}:
        item.warn("use_onednn did nothing: it needs --target serving or tensorflow, a frozen model, and only CPUs")
        return
    name_kernels(graph, item, options.kinds, item.fast_math)


def name_kernels(graph: Graph, item: Item, kinds: Collection[str], fast_math: bool) -> None:
    def nodes(kind: str, *ops: str) -> Iterable[Node]:
        return cpu_nodes(graph, item, *ops or KINDS[kind]) if kind in kinds else ()

    for kind in ("convolutions", "depthwise_convolutions", "products"):
        for node in nodes(kind):
            if layer := Layer.at(node, fast_math):
                with graph.edit("onednn_layer", layer.root) as edit:
                    edit.replace(layer.root, layer.build(edit.build))
    for node in nodes("batched_products"):
        if len(node.inputs) == 2:
            inputs = [node.inputs] if node.op == "Einsum" else node.inputs
            attrs = {name: node.attrs[name] for name in ("adj_x", "adj_y", "equation") if name in node.attrs}
            _name_kernel(node.output, f"_Mkl{node.op}", inputs, attrs | KERNEL)
    for node in nodes("normalizations", "Softmax"):
        if fast_math and 1 <= (node.output.fact.rank or 0) <= 5:
            _name_kernel(node.output, "_MklSoftmax", node.inputs, KERNEL)
    for norm in map(composites.LayerNorm.around, nodes("normalizations", *composites.LayerNorm.anchors)):
        if norm and (inputs := _norm_inputs(norm)):
            _name_kernel(norm.output, "_MklLayerNorm", inputs, {"epsilon": norm.epsilon})
    for swish in map(composites.Swish.around, nodes("swishes")):
        if swish and swish.is_private and swish.beta == 1 and 1 <= (swish.x.fact.rank or 0) <= 5:
            _name_kernel(swish.output, "_MklSwish", [swish.x], {})


def _name_kernel(output: Value, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> None:
    with output.node.graph.edit("onednn_kernel", output.node) as edit:
        edit.replace(output.node, edit.build.node(op, *inputs, **attrs))


def _norm_inputs(norm: composites.LayerNorm) -> list[Any]:
    """The kernel normalizes the last of two or three axes, and needs both a scale and a shift."""
    shape = norm.x.shape or ()
    if not norm.is_private or tuple(norm.axes) != (-1,) or len(shape) not in (2, 3) or not isinstance(shape[-1], int):
        return []
    parameters = [
        np.full(shape[-1], absent, np.float32) if value is None else value.constant
        for value, absent in ((norm.gamma, 1), (norm.beta, 0))
    ]
    rows = [
        each.ravel()
        for each in parameters
        if each is not None and each.size == shape[-1] and each.shape[-1:] == shape[-1:]
    ]
    return [norm.x, *rows] if len(rows) == 2 and norm.output.fact.rank == len(shape) else []

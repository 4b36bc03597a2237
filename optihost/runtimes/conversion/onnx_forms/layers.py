"""Layer norms, GELUs, attention and pools. Each function gives what can take the place of a layer's output, or None."""

import math
from typing import Any

import numpy as np

from optihost import shapes
from optihost.composites import Attention, Gelu, LayerNorm
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.ops.traits import Trait
from optihost.runtimes.conversion.onnx_forms import marks
from optihost.runtimes.conversion.onnx_forms.products import transposed

LAYER_NORM_OPSET, GELU_OPSET, ATTENTION_OPSET = 17, 20, 23


def _builder(value: Value) -> Builder:
    return value.node.graph.builder(value.node)


def layer_norm(norm: LayerNorm, opset: int) -> Value | None:
    shape, count = norm.x.shape, len(norm.axes)
    if opset < LAYER_NORM_OPSET or shape is None or norm.axes != tuple(range(-count, 0)):
        return None
    row = [size for size in shape[-count:] if isinstance(size, int) and size]
    given = [np.float32(idle) if each is None else each.constant for each, idle in ((norm.gamma, 1), (norm.beta, 0))]
    parameters = [each for each in given if each is not None]
    if len(row) < count or len(parameters) < len(given):
        return None
    gamma, beta = (np.broadcast_to(each.reshape(each.shape[-count:]), row).copy() for each in parameters)
    build, epsilon = _builder(norm.output), float(norm.epsilon)
    return marks.onnx_node(build, "LayerNormalization", [norm.x, gamma, beta], [shape], axis=-count, epsilon=epsilon)[0]


def gelu(layer: Gelu, opset: int) -> Value | None:
    """Before it was an op, ONNX Runtime knew it by these spellings."""
    build, x = _builder(layer.output), layer.x
    if x.shape is None:
        return None
    if opset >= GELU_OPSET:
        kind = "tanh" if layer.approximate else "none"
        return marks.onnx_node(build, "Gelu", [x], [x.shape], domain=marks.LATER_DOMAIN, approximate=kind)[0]
    if layer.approximate:
        cubic = build.AddV2(x, build.Mul(build.Pow(x, 3.0), 0.044715))
        gate = build.Tanh(build.Mul(cubic, math.sqrt(2 / math.pi)))
    else:  # Grappler would make a product of TensorFlow's division
        gate = build.Erf(marks.onnx_node(build, "Div", [x, np.array(math.sqrt(2), np.float32)], [x.shape])[0])
    return build.Mul(build.Mul(x, 0.5), build.AddV2(gate, 1.0))


def attention(layer: Attention, opset: int, onnxruntime_ops: bool) -> Value | None:
    """ONNX Runtime fuses attention by itself only up to opset 12, so it takes an op to have its kernel."""
    operands = [(layer.query, layer.query_axes), (layer.key, layer.key_axes), (layer.value, layer.value_axes)]
    if any(len(each.shape or ()) != 4 for each, _ in operands):
        return None
    q, k, v = (list[Any]((each.shape or ())[axis] for axis in axes) for each, axes in operands)
    if not all(isinstance(size, int) and size for size in (q[1], q[3], v[3])):
        return None
    if not (shapes.same(q[:2], k[:2]) and shapes.same(q[:2], v[:2]) and q[3] == k[3]):
        return None
    if any(mask.after_softmax or mask.kind not in ("add", "subtract") for mask in layer.masks):
        return None
    build = _builder(layer.output)
    if (opset < ATTENTION_OPSET and not onnxruntime_ops) or not np.float32(layer.scale) > 0:
        return _plain_attention(build, layer)
    if len(layer.masks) > 1 or any(mask.value.shape is None or len(mask.value.shape) > 4 for mask in layer.masks):
        return None
    inputs: list[Value | None] = []  # each operand as (batch, length, heads * depth)
    for (each, axes), (batch, _, length, depth) in zip(operands, (q, k, v), strict=True):
        by_head = transposed(build, each, [axes[0], axes[2], axes[1], axes[3]])
        inputs.append(marks.reshaped(build, by_head, [batch, length, q[1] * depth], 2))
    attrs: dict[str, Any]
    if opset >= ATTENTION_OPSET:
        op, attrs = "Attention", {"domain": marks.LATER_DOMAIN, "q_num_heads": q[1], "kv_num_heads": q[1]}
    else:
        op, attrs = "MultiHeadAttention", {"domain": marks.RUNTIME_DOMAIN, "num_heads": q[1]}
        inputs += [None, None]
    hidden = None
    for mask in layer.masks:  # the kernels broadcast it only over the batch and the heads
        queries, keys = (marks.size_of(build, each, axes[2]) for each, axes in operands[:2])
        added = mask.value if mask.kind == "add" else build.Neg(mask.value)
        if op == "Attention":
            added, hidden = _without_hidden_rows(build, added)
        inputs.append(marks.expanded(build, added, [1, 1, queries, keys], [None] * 4))
    [y] = marks.onnx_node(build, op, inputs, [(q[0], q[2], None)], scale=float(layer.scale), **attrs)
    y = marks.reshaped(build, y, [q[0], q[2], q[1], v[3]], 2)
    y = y if hidden is None else build.SelectV2(build.Transpose(hidden, [0, 2, 1, 3]), np.float32("nan"), y)
    return transposed(build, y, [(0, 2, 1, 3)[axis] for axis in np.argsort(layer.output_axes)])


def _without_hidden_rows(build: Builder, mask: Value) -> tuple[Value, Value]:
    """ONNX's op gives zeros for a row that is all -inf, or all the lowest float. A softmax gives NaN, and the mean.

    Returns the mask without that float, and the rows that are all -inf.
    """
    for _ in range(4 - len(mask.shape or ())):
        mask = build.ExpandDims(mask, 0)
    lowest = np.finfo(np.float32).min
    share = build.Mean(build.Cast(build.Less(mask, lowest), DstT=DType.float32), 3, keep_dims=True)
    return build.SelectV2(build.Equal(mask, lowest), np.nextafter(lowest, np.float32(0)), mask), build.Equal(share, 1.0)


def _plain_attention(build: Builder, layer: Attention) -> Value:
    """With one transpose for each operand, and a scale that ONNX Runtime takes into the product."""
    *batch, length, depth = layer.key_axes
    scores = build.BatchMatMulV2(
        transposed(build, layer.query, layer.query_axes), transposed(build, layer.key, [*batch, depth, length])
    )
    scores = scores if layer.scale == 1 else build.Mul(scores, layer.scale)
    for mask in layer.masks:
        scores = build.AddV2(scores, mask.value) if mask.kind == "add" else build.Sub(scores, mask.value)
    y = build.BatchMatMulV2(build.Softmax(scores), transposed(build, layer.value, layer.value_axes))
    return transposed(build, y, np.argsort(layer.output_axes).tolist())


def global_pool(mean: Node) -> tuple[Value, Value] | None:
    """The mean of each channel after a convolution. It gives the output too, which may be that of a Reshape after it."""
    x, axes = mean.inputs[0], mean.inputs[1].fact.ints
    shape = x.shape or ()
    if len(shape) != 4 or sorted(axis % 4 for axis in axes or ()) != [1, 2] or not _follows_convolution(x):
        return None
    build, kept = mean.graph.builder(mean), (shape[0], 1, 1, shape[3])
    [pooled] = marks.onnx_node(build, "GlobalAveragePool", [build.Transpose(x, [0, 3, 1, 2])], [(*kept[::3], 1, 1)])
    users = mean.output.users
    old = users[0].output if len(users) == 1 and users[0].op == "Reshape" else mean.output
    if shapes.same(old, kept) or mean.attrs["keep_dims"]:
        return old if shapes.same(old, kept) else mean.output, build.Transpose(pooled, [0, 2, 3, 1])
    return mean.output, marks.onnx_node(build, "Flatten", [pooled], [kept[::3]])[0]


def _follows_convolution(x: Value) -> bool:
    """Only then does ONNX have the channels first already."""
    before = x.node.graph.upstream([x.node], lambda node: len(node.output.shape or ()) == 4 if node.outputs else False)
    return any(node.has(Trait.CONVOLUTION) for node in before)


def reshape(node: Node) -> Value | None:
    """One that splits or joins the last axes needs no arithmetic on shapes."""
    x, shape = node.inputs[0], node.output.shape
    if x.shape is None or shape is None or node.inputs[1].constant is not None:
        return None
    kept = max((axis + 1 for axis, size in enumerate(shape) if not (isinstance(size, int) and size)), default=0)
    if not kept or not shapes.same(x.shape[:kept], shape[:kept]):
        return None
    return marks.reshaped(node.graph.builder(node), x, shape, kept)

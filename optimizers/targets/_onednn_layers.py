"""A convolution or a product together with all that one of oneDNN's kernels can do after it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optihost import Array, Builder, Node, Trait, Value, composites, shapes

from ..reading.cpu import is_ungrouped
from ..reading.products import read_contraction

KERNEL = {"_kernel": "MklNameChangeOp"}
"""The label under which TensorFlow registers the kernels that it would otherwise pick by itself."""

_CONVOLUTION, _DEPTHWISE, _PRODUCT = (
    "_MklNativeFusedConv2D",
    "_MklNativeFusedDepthwiseConv2dNative",
    "_MklNativeFusedMatMul",
)
_RELUS = ("Relu", "Relu6", "Elu", "LeakyRelu")
_STEPS = {
    _CONVOLUTION: {(), ("Add",), ("_MklSwish",), *((*start, op) for op in _RELUS for start in ((), ("Add",)))},
    _DEPTHWISE: {(), ("Relu",), ("Relu6",), ("Elu",)},
    _PRODUCT: {(), *((op,) for op in (*_RELUS, "Add", "Tanh", "Sigmoid", "GeluExact", "GeluApproximate"))},
}
"""What each kernel can do after adding the bias."""
_INEXACT = ("Relu", "Relu6", "GeluExact", "GeluApproximate")
"""The steps that turn a NaN into zero, or that differ for infinity."""


@dataclass
class Layer:
    kernel: str
    root: Node
    """The last node that it stands for."""
    x: Value
    weights: Value | Array
    units: tuple[int, ...]
    """The last sizes of the result, which the weights give."""
    attrs: dict[str, Any] = field(default_factory=dict)
    rows: int | None = None
    """For a product that is not of matrices: how many of the first axes of `x` are its rows."""
    leading: list[int] = field(default_factory=list)
    """Their sizes, with -1 for an open one."""
    order: list[int] = field(default_factory=list)
    """How `x` must be transposed first."""
    last_order: list[int] = field(default_factory=list)
    """How the result must be transposed in the end, if at all."""
    bias: Array | None = None
    steps: tuple[str, ...] = ()
    residual: Value | None = None
    reshape: Node | None = None
    """A Reshape between the product and a step. It is made last instead."""
    fast_math: bool = False
    apart: str | None = None
    """An activation that the node had fused, and that must follow the kernel as an op of its own."""

    @property
    def is_product(self) -> bool:
        return self.kernel == _PRODUCT

    @property
    def is_depthwise(self) -> bool:
        return self.kernel == _DEPTHWISE

    @staticmethod
    def at(node: Node, fast_math: bool, only: Collection[str] | None = None) -> "Layer | None":
        """`only` limits the steps that it takes in, beyond those that the node has fused."""
        weights = node.inputs[1].tensor if len(node.inputs) > 1 else None
        if weights is None or not weights.size:
            return None
        layer = _convolution(node, weights.shape) if "Conv2" in node.op else _product(node, weights.shape)
        if layer is None or not layer.take_bias():
            return None
        layer.fast_math = fast_math
        if layer.steps and layer.steps[-1] in _INEXACT and not fast_math:
            if layer.steps[-1] not in _RELUS:
                return None
            layer.steps, layer.apart = layer.steps[:-1], layer.steps[-1]
            return layer
        while layer.take_step(only):
            pass
        return layer

    def _next(self) -> Node | None:
        root = self.root
        return root.users[0] if root.use_count == 1 and root.users and self._may_join(root.users[0]) else None

    def _may_join(self, node: Node) -> bool:
        return node.is_pure and node.placement == self.root.placement

    def take_bias(self) -> bool:
        """False if the node is fused already, in a way that the kernel cannot repeat."""
        node = self.root
        if fused := node.attrs.get("fused_ops"):
            self.bias, self.steps = node.inputs[2].constant, tuple(fused[1:])
            self.attrs["leakyrelu_alpha"] = node.attrs["leakyrelu_alpha"]
            is_usable = self.bias is not None and self.bias.shape == self.units and len(node.inputs) == 3
            return is_usable and fused[0] == "BiasAdd" and self.steps in _STEPS[self.kernel]
        addition, added, _ = composites.Tail.after(node.output, len(self.last_order or self.units))
        bias = added.constant if added else None
        if bias is not None and bias.ndim <= (rank := len(self.last_order)):
            bias = bias.reshape((1,) * (rank - bias.ndim) + bias.shape).transpose(np.argsort(self.last_order))
            bias = bias.reshape(self.units) if bias.shape == (1,) * (self.rows or 0) + self.units else None
        if addition and bias is not None and bias.shape == self.units:
            self.root, self.bias = addition, bias
        return True

    def take_step(self, only: Collection[str] | None) -> bool:
        before, user = self.root, self._next()
        is_view = (
            user is not None
            and user.op == "Reshape"
            and self.kernel == _PRODUCT
            and not (self.steps or self.last_order)
        )
        if user and is_view:
            self.root = user
        step, last = self._following()
        is_allowed = (only is None or step in only) and (self.fast_math or step not in _INEXACT)
        if last is None or (*self.steps, step) not in _STEPS[self.kernel] or not is_allowed:
            self.root = before
            return False
        if step == "Add":
            self.residual = _other(last, self.root.output)
        elif step == "LeakyRelu":
            self.attrs["leakyrelu_alpha"] = last.attrs["alpha"]
        self.reshape = user if is_view else None
        self.root, self.steps = last, (*self.steps, step)
        return True

    def _following(self) -> tuple[str, Node | None]:
        """The step that is all that reads the root, and the step's last node."""
        output, user = self.root.output, self._next()
        if user and user.has(Trait.ADD):
            return "Add", user if shapes.same(output, _other(user, output)) and not self.last_order else None
        if user:
            return user.op, user
        near = [*output.users, *(node for user in output.users for node in user.users)]
        near += [node for user in near for node in user.users]
        for kind in (composites.Gelu, composites.Swish):
            for found in (kind.around(node) for node in dict.fromkeys(near) if node.op in kind.anchors):
                if not found or found.x != output or not found.is_private or self.root.is_preserved:
                    continue
                if all(user in found.nodes for user in output.users) and all(map(self._may_join, found.nodes)):
                    if isinstance(found, composites.Gelu):
                        return "GeluApproximate" if found.approximate else "GeluExact", found.output.node
                    return "_MklSwish", found.output.node if found.beta == 1 else None
        return "", None

    def build(self, build: Builder) -> Value:
        y = self._build_kernel(build)
        return build.node(self.apart, y).output if self.apart else y

    def _build_kernel(self, build: Builder) -> Value:
        width, residual = math.prod(self.units), self.residual
        x = whole = self.ordered(build, self.x)
        if self.rows is not None:
            x = build.Reshape(x, [-1, (self.weights.shape or ())[0]])
        if residual and (self.rows is not None or self.reshape):
            residual = build.Reshape(residual, [-1, width])
        bias = build.constant(np.zeros(width, np.float32) if self.bias is None else self.bias.ravel())
        extras = [bias, *([residual] if residual else [])]
        attrs: dict[str, Any] = self.attrs | KERNEL | {"fused_ops": ["BiasAdd", *self.steps], "is_filter_const": True}
        if self.kernel == _CONVOLUTION:
            y = build.node(self.kernel, x, self.weights, extras, [], num_args=len(extras), **attrs).output
        else:
            y = build.node(self.kernel, x, self.weights, extras, **attrs).output
        return self.shaped(build, y, whole) if self.is_product else right_when_empty(build, y)

    def ordered(self, build: Builder, x: Value) -> Value:
        """The input with the summed axes last."""
        return x if self.order == sorted(self.order) else build.Transpose(x, self.order)

    def shaped(self, build: Builder, y: Value, whole: Value) -> Value:
        """A kernel's result in the shape of the root. `whole` is what `ordered` gave."""
        if self.reshape:
            return build.Reshape(y, self.reshape.inputs[1])
        if self.rows is None:
            return y
        if self.leading.count(-1) <= 1 and 0 not in self.leading:
            y = build.Reshape(y, [*self.leading, *self.units])
        else:
            leading = build.Slice(build.Shape(whole), [0], [self.rows])
            y = build.Reshape(y, build.ConcatV2([leading, list(self.units)], 0))
        return build.Transpose(y, self.last_order) if self.last_order else y


def right_when_empty(build: Builder, y: Value) -> Value:
    """Where the result of a convolution is empty, the kernel gives it the shape of its input."""
    (x, filters), attrs = y.node.inputs[:2], y.node.attrs
    if shapes.same(x, y) or 0 not in (y.fact.static_shape or [0]):
        return y
    # The shape is computed in each request, because a server lets through sizes other than the declared ones.
    *window, depth, units = filters.fact.static_shape or ()
    padding = np.reshape(attrs.get("explicit_paddings") or [0] * 8, (4, 2)).sum(1)
    gained = 0 if "Depthwise" in y.node.op else units - depth
    lost = [1, *([1, 1] if attrs["padding"] == "SAME" else window), 1 - gained]
    shape = build.AddV2(build.Shape(x), (padding + attrs["strides"] - lost).tolist())
    shape = build.TruncateDiv(shape, list(attrs["strides"])) if max(attrs["strides"]) > 1 else shape
    # By the op's declared shapes this Reshape does nothing, so Grappler would remove it as the model is loaded.
    return build.node("Reshape", y, shape, _grappler_do_not_remove=True).output


def _other(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] == value]


def _convolution(node: Node, filters: tuple[int, ...]) -> Layer | None:
    x, attrs, is_depthwise = node.inputs[0], node.attrs, node.op.startswith("Depthwise")
    if not is_ungrouped(node) or set(attrs["dilations"]) != {1}:
        return None
    if is_depthwise and (attrs["padding"] == "EXPLICIT" or filters[3] != 1):
        return None
    carried = {name: attrs[name] for name in ("strides", "padding", *(() if is_depthwise else ("explicit_paddings",)))}
    kernel, units = (_DEPTHWISE, filters[2:3]) if is_depthwise else (_CONVOLUTION, filters[3:])
    return Layer(kernel, node, x, node.inputs[1], units, carried)


def _product(node: Node, sizes: tuple[int, ...]) -> Layer | None:
    """A product in which some axes of `x` meet the first axes of the weights."""
    (x, weights), attrs = node.inputs[:2], node.attrs
    if node.op.endswith("MatMul"):
        is_transposed = attrs["transpose_b"]
        if attrs["transpose_a"] or len(sizes) != 2:
            return None
        return Layer(_PRODUCT, node, x, weights, (sizes[not is_transposed],), {"transpose_b": is_transposed})
    if (contraction := read_contraction(node)) is None:
        return None
    assert weights.constant is not None
    order, rows, last_order = contraction
    summed = len(order) - rows
    matrix = weights if len(sizes) == 2 else weights.constant.reshape(math.prod(sizes[:summed]), -1)
    leading = [size if isinstance(size := (x.shape or ())[axis], int) else -1 for axis in order[:rows]]
    return Layer(_PRODUCT, node, x, matrix, sizes[summed:], {}, rows, leading, order, last_order)

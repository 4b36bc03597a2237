"""Write TensorFlow's private fused convolutions and products as the public ops that converters know.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = _FusedMatMul(x, [[1.0, 2.0], [3.0, 4.0]], [0.5, 0.25], fused_ops=["BiasAdd", "Relu"])
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, [[1.0, 2.0], [3.0, 4.0]])
    biased = BiasAdd(product, [0.5, 0.25])
    y = Relu(biased)
"""

import math

import numpy as np

from optihost import Builder, DType, Node, Value
from optihost.patterns import op, rest, rule, rules, var

from ._missing_ops import exact_gelu

_PUBLIC = {"_FusedConv2D": "Conv2D", "_FusedMatMul": "MatMul", "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative"}
_ARGUMENTS = {
    "BiasAdd": 1,
    "Add": 1,
    "FusedBatchNorm": 4,
    **dict.fromkeys(("Relu", "Relu6", "Elu", "Tanh", "Sigmoid", "LeakyRelu", "GeluExact", "GeluApproximate"), 0),
}


def _approximate_gelu(build: Builder, x: Value) -> Value:
    cubic = build.AddV2(x, build.Mul(build.Pow(x, 3.0), 0.044715))
    gate = build.AddV2(build.Tanh(build.Mul(cubic, np.array(math.sqrt(2 / math.pi), x.dtype.numpy))), 1.0)
    return build.Mul(build.Mul(x, 0.5), gate)


def _step(build: Builder, fused: Node, name: str, x: Value, arguments: list[Value]) -> Value:
    layout = fused.attrs.get("data_format", "NHWC")
    match name:
        case "BiasAdd":
            return build.BiasAdd(x, *arguments, data_format=layout)
        case "Add":
            return build.AddV2(x, *arguments)
        case "FusedBatchNorm":
            epsilon = fused.attrs["epsilon"]
            return build.FusedBatchNormV3(x, *arguments, epsilon=epsilon, data_format=layout, is_training=False)
        case "LeakyRelu":
            return build.LeakyRelu(x, alpha=fused.attrs["leakyrelu_alpha"])
        case "GeluExact":
            return exact_gelu(build, x)
        case "GeluApproximate":
            return _approximate_gelu(build, x)
    return build.node(name, x).output


@rule(op(*_PUBLIC)(var.x, var.weights, rest.arguments))
def unfuse(build: Builder, root: Node, x: Value, weights: Value, arguments: list[Value]) -> Value | None:
    steps, signature = root.attrs["fused_ops"], root.graph.signature(_PUBLIC[root.op])
    if signature is None or not x.dtype.is_float or any(each.dtype is not x.dtype for each in arguments):
        return None
    if not steps or not set(steps) <= _ARGUMENTS.keys() or sum(_ARGUMENTS[name] for name in steps) != len(arguments):
        return None
    if root.attrs.get("filter_format", "HWIO") != "HWIO" or (
        "FusedBatchNorm" in steps and x.dtype is not DType.float32
    ):
        return None
    attrs = {name: root.attrs[name] for name in signature.attr_types if name in root.attrs}
    result, remaining = build.node(signature.name, x, weights, **attrs).output, iter(arguments)
    for name in steps:
        result = _step(build, root, name, result, [next(remaining) for _ in range(_ARGUMENTS[name])])
    return result


optihost_optimize = rules(unfuse)

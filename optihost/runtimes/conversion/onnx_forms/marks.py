"""Carries an ONNX op through TensorFlow and tf2onnx, as a node whose token spells it out."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Value

RUNTIME_DOMAIN = "com.microsoft"
LATER_DOMAIN = "optihost.later"
"""That of a standard op from a later opset than tf2onnx writes, until the model has been brought to that opset."""

_CARRIER = "PyFuncStateless"  # TensorFlow takes it with any inputs and outputs, and no converter looks into it
_PREFIX = "onnx "

Sizes = Sequence[object]


def onnx_node(
    build: Builder,
    op: str,
    inputs: Sequence[Value | Array | None],
    shapes: Sequence[Sizes],
    *,
    domain: str = "",
    dtype: DType = DType.float32,
    **attrs: Any,
) -> list[Value]:
    """The outputs, which have these shapes. None stands for an optional input that is left out."""
    given = [each if isinstance(each, Value) else build.constant(each) for each in inputs if each is not None]
    gaps = [index for index, each in enumerate(inputs) if each is None]
    known = [[size if isinstance(size, int) else -1 for size in each] for each in shapes]
    token = _PREFIX + json.dumps([op, domain, gaps, attrs, known])
    return list(build.node(_CARRIER, given, name=op, token=token, Tout=[dtype] * len(shapes)).outputs)


def reshaped(build: Builder, x: Value, shape: Sizes, kept: int) -> Value:
    """The first `kept` sizes are those of x, which ONNX writes as 0. ONNX Runtime follows open sizes through that."""
    sizes = np.array([*[0] * kept, *shape[kept:]], np.int64)
    return onnx_node(build, "Reshape", [x, sizes], [shape], dtype=x.dtype)[0]


def expanded(build: Builder, x: Value, sizes: Sequence[Value | int], shape: Sizes) -> Value:
    """x, broadcast against a tensor of these sizes."""
    wanted = build.Cast(build.Pack(list(sizes)), DstT=DType.int64)
    return onnx_node(build, "Expand", [x, wanted], [shape], dtype=x.dtype)[0]


def size_of(build: Builder, x: Value, axis: int) -> Value:
    return build.GatherV2(build.Shape(x), axis, 0)


def declare_shapes(node: Any) -> None:
    """If a NodeDef is a carrier, tell TensorFlow its shapes. tf2onnx needs them for the ops that follow."""
    token = node.attr["token"].s.decode(errors="replace") if node.op == _CARRIER else ""
    if token.startswith(_PREFIX):
        node.attr.pop("_output_shapes", None)
        for sizes in json.loads(token.removeprefix(_PREFIX))[-1]:
            shape = node.attr["_output_shapes"].list.shape.add()
            for size in sizes:
                shape.dim.add(size=size)


def unpack(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter for tf2onnx, which turns each carrier into its op."""
    for node in nodes:
        token = node.get_attr_str("token") if node.type == _CARRIER else ""
        if not token.startswith(_PREFIX):
            continue
        node.type, node.domain, gaps, attrs, _ = json.loads(token.removeprefix(_PREFIX))
        node.attr.clear()
        for name, value in attrs.items():
            node.set_attr(name, value)
        inputs = list(node.input)
        for index in gaps:
            inputs.insert(index, "")
        graph.replace_inputs(node, inputs)
        node.skip_conversion = True
    return nodes

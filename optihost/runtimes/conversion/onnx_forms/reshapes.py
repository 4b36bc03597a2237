"""To TensorFlow a size of 0 is an empty axis. To ONNX it means "as the input has it", and tf2onnx mixes the two up."""

from typing import Any

from onnx import TensorProto
from tf2onnx import optimizer
from tf2onnx.optimizer import back_to_back_optimizer

from optihost.runtimes.conversion.onnx_forms.making import Maker, graphs

_ALLOWZERO_OPSET = 14
_FAIL_WHEN_EMPTY = ("reshape_optimizer", "global_pool_optimizer")
"""The first guesses a constant with 0 and -1 for a computed shape. The second takes any mean for a pool."""

_merge = back_to_back_optimizer._func_map[("Reshape",)]


def _merge_unless_copied(graph: Any, first: Any, following: list[Any]) -> Any:
    """A Reshape that copies sizes needs the one before it."""
    copies = any(each.inputs[1].is_const() and 0 in each.inputs[1].get_tensor_value() for each in following)
    return [] if copies else _merge(graph, first, following)


back_to_back_optimizer._func_map[("Reshape",)] = _merge_unless_copied


def keep_zeros(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter for tf2onnx, which has to see TensorFlow's own Reshapes and no others."""
    for node in nodes:
        if node.type == "Reshape" and not node.skip_conversion:
            sizes = node.inputs[1]
            if sizes is None or not sizes.is_const() or not sizes.get_tensor_value(as_list=False).all():
                node.set_attr("allowzero", 1)
    return nodes


def optimized(graph: Any) -> Any:
    """After tf2onnx's optimizers. One writes a Transpose of axes of size 1 as a Reshape to the permuted shape."""
    chosen = {name: each for name, each in optimizer._get_optimizers().items() if name not in _FAIL_WHEN_EMPTY}
    graph = optimizer.optimize_graph(graph, optimizers=chosen)
    for node in [node for each in graphs(graph) for node in each.get_nodes() if node.type == "Reshape"]:
        sizes = node.inputs[1]
        if sizes and (sizes.inputs[0] if sizes.type == "Gather" else sizes).type == "Shape":
            node.set_attr("allowzero", 1)
        if graph.opset < _ALLOWZERO_OPSET and node.attr.pop("allowzero", None):
            _infer_zeros(node)
    return graph


def _infer_zeros(reshape: Any) -> None:
    """A 0 that would copy another size becomes -1. The runtime then infers 0, or raises if a second size is 0 or -1."""
    graph, (x, sizes) = reshape.graph, reshape.input
    make = Maker(graph)
    zero = make.constant([0])
    copied = make("Slice", make("Concat", make("Shape", x), sizes, axis=0), zero, make("Shape", sizes))
    is_wrong = make("And", make("Equal", sizes, zero), make("Greater", copied, zero))
    graph.replace_inputs(reshape, [x, make("Sub", sizes, make("Cast", is_wrong, to=TensorProto.INT64))])

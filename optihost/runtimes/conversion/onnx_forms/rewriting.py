"""Gives tf2onnx's copy of the graph all of these forms."""

from collections.abc import Collection, Iterator
from typing import TypeVar

import numpy as np

from optihost import composites
from optihost.composites import Attention, Composite, Gelu, LayerNorm, Loop
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import find_value
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait
from optihost.runtimes.conversion.onnx_forms import cells, layers, products

Kind = TypeVar("Kind", bound=Composite)

_KEPT_APART = "_grappler_do_not_dedup"
"""Two loops' equal lists have this for tf2onnx's sake, and it hides them from `Loop`."""


def rewrite(graph: Graph, ends: Collection[str], roots: Collection[str], opset: int, onnxruntime_ops: bool) -> None:
    """`ends` are the tensors that are fed and fetched, and `roots` other nodes that have to stay."""
    named = {find_value(graph, name, "output") for name in ends}
    kept = np.array([*(each.node.row for each in named), *(graph[name].row for name in roots)], np.int32)
    given = graph.order.max() + 1

    def replace(pairs: list[tuple[Value, Value]]) -> None:
        loops = {old.node.inputs[0].node if old.node.op == "TensorListStack" else old.node for old, _ in pairs}
        for old, new in reversed(pairs):
            if old not in named:
                graph.reroute(old, new, same_values=True)
            elif len(old.node.outputs) == 1:
                graph.update(old.node, op="Identity", inputs=[new], attrs={"T": old.dtype}, keep_attrs=False)
        # A control edge would keep a loop that has been replaced.
        for loop in loops:
            if loop.has(Trait.WHILE):
                _empty_if_unread([*(user for user in loop.users if user.op == "TensorListStack"), loop], named)
        _prune(graph, kept)

    # Some of TensorFlow's own ops come first. No shape is inferred through ONNX's, so those go in all at once.
    replace([pair for node in graph.nodes("Einsum") if (pair := products.as_dense(node))])
    apart = [node for node in graph.nodes("TensorListReserve") if node.attrs.get(_KEPT_APART)]
    for node in apart:
        graph.update(node, attrs={_KEPT_APART: None}, same_values=True)
    replace(list(_forms(graph, opset, onnxruntime_ops)))
    for node in apart:
        if node.is_alive:
            graph.update(node, attrs={_KEPT_APART: True}, same_values=True)
    for node in graph.nodes():
        if node.row >= given and node.function is not None:  # in ONNX a name must differ from all those outside
            graph.update(node, name=f"{node.name}/{node.row}")


def _forms(graph: Graph, opset: int, onnxruntime_ops: bool) -> Iterator[tuple[Value, Value]]:
    def found(kind: type[Kind]) -> list[Kind]:
        return [each for each in composites.find(graph, kind) if _is_plain_float(each.output) and each.is_private]

    reshapes, means = ([each for each in graph.nodes(op) if _is_plain_float(each.output)] for op in ("Reshape", "Mean"))
    loops = [loop for node in graph.nodes(*ops_with(Trait.WHILE)) if not node.loop_depth and (loop := Loop.of(node))]
    norms, gelus, attentions = found(LayerNorm), found(Gelu), found(Attention)
    forms = {each.output: layers.reshape(each) for each in reshapes}
    forms |= {each.output: layers.layer_norm(each, opset) for each in norms}
    forms |= {each.output: layers.gelu(each, opset) for each in gelus}
    forms |= {each.output: layers.attention(each, opset, onnxruntime_ops) for each in attentions}
    forms.update(pair for mean in means if (pair := layers.global_pool(mean)))
    for loop in loops:
        forms.update(cells.fused(loop))
    for einsum in graph.nodes("Einsum"):
        if forms.get(einsum.output) is None and _is_plain_float(einsum.output):
            forms[einsum.output] = products.as_product(einsum)
    return ((old, new) for old, new in forms.items() if new is not None)


def _is_plain_float(value: Value) -> bool:
    """tf2onnx finds a loop of Switch and Merge by its exact nodes."""
    return value.dtype is DType.float32 and not value.node.loop_depth


def _empty_if_unread(nodes: list[Node], named: set[Value]) -> None:
    for node in dict.fromkeys(nodes):
        if not any(each.users or each in named for each in node.outputs):
            node.graph.update(node, op="NoOp", inputs=[], keep_attrs=False)


def _prune(graph: Graph, kept: np.ndarray) -> None:
    inner = [node.row for each in graph.functions.values() for node in each.result_nodes]
    inner += [value.node.row for each in graph.functions.values() for value in each.arguments]
    inner += [node.row for node in graph.nodes() if node.is_preserved]
    needed = graph.reachable(np.concatenate([kept, np.array(inner, np.int32)]))
    graph.delete(graph.order[~needed[graph.order]])
    calls = graph.call_graph
    graph.functions.remove(graph.functions.keys() - calls.reachable(calls.callees[""], companions=True))

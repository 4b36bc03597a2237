"""Compute ahead of time what depends only on constants and known shapes, where that does not bloat the file.

A fold is weighed by the bytes that it adds less those that it frees, so a short recipe for a large tensor stays a
recipe, and weights that are stored narrow stay narrow.

Before:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    root = Sqrt(float32[3]{1, 4, 9})
    y = Mul(x, root)
After:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    root = Const(float32[3]{1, 2, 3})
    y = Mul(x, root)
"""

from dataclasses import dataclass

import numpy as np

from optihost import Array, DType, Graph, Item, Node, Preference, Tensor, Value
from optihost.kernels import (
    FIRST_INPUT,
    FLAGS,
    FORM,
    INPUTS,
    KEPT,
    NONE,
    OPAQUE,
    OUTPUT_COUNT,
    SOURCE,
    TENSOR,
    USES,
    Ints,
    Tables,
    is_pure,
    kernel,
    output_type,
)

from ._evaluation import Cone
from ._weighing import worthwhile

_INT32, _INT64, _BOOL = int(DType.int32), int(DType.int64), int(DType.bool)
_CONSTANT, _FOLDABLE, _INTEGRAL = 1, 2, 3
_NARROW = (DType.float16, DType.int8, DType.quint8)
_QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize")
_FEW = 32  # with fewer elements, the node that widens them takes more room than they save


@dataclass(frozen=True)
class Options:
    max_growth: int = 1024
    """The most bytes that one fold may add. Folds that add any are made only if all of them together add no more than
    this or a hundredth of the graph. Raising it also lets float16 and 8-bit weights be widened."""
    exclude: tuple[str, ...] = ()
    """Ops and names of nodes to leave as they are."""


@kernel
def classify(t: Tables, order: Ints, kinds: Ints) -> None:
    """Set `kinds` for constants, for pure nodes that depend on nothing else, and for other pure nodes of integers."""
    nodes = t.nodes
    for node in order:
        if nodes[node, TENSOR] != NONE:
            kinds[node] = 0 if nodes[node, FLAGS] & OPAQUE else _CONSTANT
        elif is_pure(t, node) and (nodes[node, USES] or nodes[node, FLAGS] & KEPT):
            first, last = nodes[node, FIRST_INPUT], nodes[node, FIRST_INPUT] + nodes[node, INPUTS]
            edge = first
            while edge < last and _CONSTANT <= kinds[t.edges[edge, SOURCE]] <= _FOLDABLE:
                edge += 1
            dtype = output_type(t, node, 0)
            if edge == last and last > first and t.forms[nodes[node, FORM], OUTPUT_COUNT] > 0:
                kinds[node] = _FOLDABLE
            elif dtype == _INT32 or dtype == _INT64 or dtype == _BOOL:  # noqa: SIM109
                kinds[node] = _INTEGRAL


def _rows_of(graph: Graph, kind: int, exclude: tuple[str, ...]) -> Array:
    order = graph.order
    kinds = np.zeros(len(graph.tables.nodes), np.int32)
    classify(graph.tables, order, kinds)
    rows: Array = order[kinds[order] == kind]
    if exclude:
        rows = rows[np.array([n.op not in exclude and n.name not in exclude for n in map(graph.node, rows)], bool)]
    return rows


def _widening_rows(graph: Graph) -> list[int]:
    """The nodes that turn compactly stored weights into float32. Small ones would fit in the allowance for growth."""
    rows = []
    for node in graph.nodes("Cast", "Dequantize"):
        if node.attrs.get("SrcT", node.attrs.get("T")) in _NARROW and node.output.dtype is DType.float32:
            tensor = node.inputs[0].tensor if node.inputs else None
            if tensor is not None and min(tensor.size, tensor.stored_bytes) >= _FEW:
                rows.append(node.row)
    return rows


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    # Users come first, so that a chain of shape arithmetic goes at once with its end.
    for group in reversed(graph.alike(_rows_of(graph, _INTEGRAL, options.exclude))):
        _fold_known(graph, group)
    rows = _rows_of(graph, _FOLDABLE, options.exclude)
    if len(rows):
        spared = np.zeros(len(graph.tables.nodes), bool)
        spared[_widening_rows(graph) if options.max_growth <= Options.max_growth else []] = True
        if item.profile.wants(Preference.QUANTIZERS):
            spared[graph.rows(*(op for op in graph.op_counts() if op.startswith(_QUANTIZERS)), "")] = True
        folds = worthwhile(Cone(graph, rows[~spared[rows]]), options.max_growth)
        single = {node.row: tensors[0] for node, tensors in folds if len(tensors) == 1 and tensors[0] is not None}
        graph.replace_by_constants(np.array(list(single), np.int32), list(single.values()), rule="evaluate")
        for node, tensors in (fold for fold in folds if fold[0].row not in single):
            build = graph.builder(node)
            constants = [None if tensor is None else build.constant(tensor) for tensor in tensors]
            graph.replace(node, constants, rule="evaluate")
            build.discard()


def _fold_known(graph: Graph, group: Array) -> None:
    """Replace outputs whose elements inference knows, such as the shape of a tensor that is not itself constant."""
    first = graph.node(group[0])
    tensors = [None if (array := value.fact.numpy()) is None else Tensor(array) for value in first.outputs]
    if all(tensor is None for tensor in tensors):
        return
    nodes = [node for node in map(graph.node, group) if node.is_alive and node.use_count]
    shared: Value | None = None
    for node in nodes:
        if node.control_users and (node.can_raise or (node.op == "Identity" and not node.inputs[0].node.is_pure)):
            continue  # a check, or a branch's pivot, would have to stay beside the constant
        if len(tensors) > 1:
            _fold_some_outputs(graph, node, tensors)
        elif node.is_alive and not (
            shared and shared.node.is_alive and graph.replace(node, shared, rule="known_value")
        ):
            build = graph.builder(node)
            if graph.replace(node, build.constant(tensors[0]), rule="known_value") and not node.is_guarded:
                shared = node.output
            build.discard()


def _fold_some_outputs(graph: Graph, node: Node, tensors: list[Tensor | None]) -> None:
    build, outputs = graph.builder(node), node.outputs
    used = [value for value in outputs if value.is_fetched or value.users]
    if all(tensors[value.port] is not None for value in used):
        constants = [build.constant(tensors[value.port]) if value in used else None for value in outputs]
        graph.replace(node, constants, rule="known_value")
    else:
        for value in used:
            if tensors[value.port] is not None and value.users:
                with graph.edit("known_value", node) as edit:
                    edit.reroute(value, build.constant(tensors[value.port]))
    build.discard()

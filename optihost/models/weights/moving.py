"""Chooses the constants that go into the checkpoint, and turns each into a read of a variable."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import tables as c
from optihost.models import objects
from optihost.models.freezing.reach import Reach, scope_of
from optihost.models.meta_graph import MetaGraph
from optihost.models.weights import loading
from optihost.models.weights.loading import Weight
from optihost.models.weights.passing import Routes
from optihost.models.wording import counted
from optihost.ops.traits import Trait
from optihost.pipeline.reporting.figures import amount

LARGE = 4096
"""A constant of more bytes than this costs a loader more than the few nodes that a variable takes."""

_OTHER_TYPES = (DType.string, DType.bool, DType.complex64, DType.complex128, DType.qint8, DType.quint8, DType.qint32)
"""With the plain numbers, these are the types that a variable can have."""


def large_constants(graph: Graph) -> dict[Node, Tensor]:
    """The constants that are better off as variables."""
    tensors = ((node, node.output.tensor) for node in graph.nodes("Const"))
    return {
        node: tensor
        for node, tensor in tensors
        if tensor is not None and tensor.stored_bytes > LARGE
        if tensor.dtype.is_float or tensor.dtype.is_integer or tensor.dtype in _OTHER_TYPES
    }


def move_to_checkpoint(metas: Sequence[MetaGraph], old: Checkpoint | None) -> Revision | None:
    """Returns the new checkpoint, which has all of `old` too. None if there is nothing to move."""
    routes = [find_routes(meta) for meta in metas]
    constants = [_movable(meta, each) for meta, each in zip(metas, routes, strict=True)]
    weights = _name_weights(metas, constants, old)
    if not weights:
        return None
    added = {weight.key: tensor for tensor, weight in weights.items()}
    for meta, each, found in zip(metas, routes, constants, strict=True):
        # The loader pairs any meta graph's objects with the one object graph of the checkpoint.
        used = list(weights.values()) if meta.objects.nodes else [weights[t] for t in dict.fromkeys(found.values())]
        if used:
            ids = loading.add_objects(meta, used) if meta.objects.nodes else {}
            read_variables(meta, each, {node: weights[tensor] for node, tensor in found.items()}, used, ids)
        if meta.objects.nodes and OBJECT_GRAPH_KEY not in added:
            added[OBJECT_GRAPH_KEY] = Tensor(loading.compact_objects(meta, old, ids))
        meta.derive_interface(trainable=False)
        meta.interface.bind(meta.graph)
    size = sum(tensor.stored_bytes for tensor in weights)
    metas[0].notes.append(f"Stored {counted(len(weights), 'weight')} of {amount(size, 'B')} in the checkpoint.")
    return Revision(old, old.types if old else (), added)


def find_routes(meta: MetaGraph) -> Routes:
    interface = meta.interface
    # The object graph is the only outside caller, and it is changed together with its functions.
    dataclasses.replace(interface, functions=()).bind(meta.graph)
    reach = Reach(meta.graph, [*interface.outputs, *interface.preserve], meta.objects.concrete_functions)
    return Routes(reach, objects.resource_functions(meta.objects, filling=False))


def _movable(meta: MetaGraph, routes: Routes) -> dict[Node, Tensor]:
    """The large constants that a request or a table needs. What restoring needs cannot wait for the checkpoint."""
    graph, saver = meta.graph, meta.proto.saver_def
    roots = [*meta.signature_outputs(), *meta.named.outputs, *meta.present(meta.initializers())]
    served = Reach(graph, roots, meta.objects.concrete_functions).mask
    restored = Reach(graph, meta.present([saver.restore_op_name])).mask
    compiled = graph.call_graph.compiled  # XLA has no variables of strings
    return {
        node: tensor
        for node, tensor in large_constants(graph).items()
        if tensor.dtype is not DType.string or scope_of(node) not in compiled
        if served[node.row] and not restored[node.row] and routes.is_open(scope_of(node))
    }


def _name_weights(
    metas: Sequence[MetaGraph], constants: Sequence[dict[Node, Tensor]], old: Checkpoint | None
) -> dict[Tensor, Weight]:
    """One weight for all equal constants, named after the first of them."""
    keys = set(old.types if old else ())
    taken = keys | {
        str(node.attrs.get("shared_name") or node.name)
        for meta, found in zip(metas, constants, strict=True)
        for node in meta.graph.nodes(top_level=True)
        if node not in found or node.is_preserved
    }
    has_objects = any(meta.objects.nodes for meta in metas)
    numbers = (number for number in itertools.count() if loading.object_key(number) not in keys)
    weights: dict[Tensor, Weight] = {}
    for node, tensor in itertools.chain.from_iterable(found.items() for found in constants):
        if tensor not in weights:
            # A resource's name cannot start with an underscore, and a top-level node's cannot either.
            base = node.name.lstrip("_") or "weight"
            names = (f"{base}_{count}" if count else base for count in itertools.count())
            name, number = next(name for name in names if name not in taken), next(numbers)
            taken.add(name)
            weights[tensor] = Weight(number, name, loading.object_key(number) if has_objects else name, tensor)
    return weights


def read_variables(
    meta: MetaGraph, routes: Routes, constants: dict[Node, Weight], used: list[Weight], ids: dict[Weight, int]
) -> None:
    graph = meta.graph
    for node, weight in constants.items():
        if not node.is_preserved:
            _rename(node, f"{weight.name}/read")
    variables = {weight: _variable(graph, weight) for weight in used}
    save = loading.find_save(meta, routes)
    wanted = [(scope_of(node), weight) for node, weight in constants.items()]
    handles = routes.supply(variables, [*wanted, *((scope_of(save), weight) for weight in used if save)])
    for name, function in meta.objects.concrete_functions.items():
        function.bound_inputs.extend(ids[weight] for weight in handles.get(name, ()))
    _leave_groups(graph, constants)
    for node, weight in constants.items():
        handle = _enter_loops(handles[scope_of(node)][weight], node)
        attrs = {"dtype": weight.tensor.dtype, "_output_shapes": None}
        # A read runs where its variable is, and other readers may be on other devices.
        graph.update(
            node, op="ReadVariableOp", inputs=[handle], attrs=attrs, keep_attrs=False, device="", same_values=True
        )
    loading.add_to_saver(meta, variables, save, handles)


def _leave_groups(graph: Graph, constants: Collection[Node]) -> None:
    """Whatever shared a constant's device need not share that of its variable, which other readers have too."""
    edges = graph.tables.edges
    is_tied = (edges[:, c.PORT] == c.COLOCATION) & np.isin(edges[:, c.SOURCE], [node.row for node in constants])
    for node in (*map(graph.node, sorted(set(edges[is_tied, c.TARGET].tolist()))), *constants):
        if node.is_alive and node.colocation:
            others = [] if node in constants else [other for other in node.colocation if other not in constants]
            graph.update(node, colocation=others, same_values=True)


def _variable(graph: Graph, weight: Weight) -> Value:
    tensor = weight.tensor
    attrs = {"dtype": tensor.dtype, "shape": ShapeAttr(tensor.shape), "shared_name": weight.name}
    return graph.builder().VarHandleOp(name=weight.name, **attrs)


def _rename(node: Node, base: str) -> None:
    """Freezing names a constant after its variable. Leaving that name free lets a second run give the same bytes."""
    taken = node.graph if node.function is None else node.function
    names = (f"{base}_{count}" if count else base for count in itertools.count())
    node.graph.update(node, name=next(n for n in names if n == node.name or n not in taken), same_values=True)


def _enter_loops(handle: Value, inner: Node) -> Value:
    """The handle as it is seen inside the v1 loops that a node is in."""
    if not inner.loop_depth:
        return handle
    enters = (node for node in inner.graph.upstream([inner]) if node.has(Trait.ENTER))
    node = next(node for node in enters if node.loop_depth == inner.loop_depth)
    frame = {name: node.attrs[name] for name in ("frame_name", "parallel_iterations")}
    outer = _enter_loops(handle, node.inputs[0].node)
    return node.graph.builder(node.function).Enter(outer, is_constant=True, **frame)

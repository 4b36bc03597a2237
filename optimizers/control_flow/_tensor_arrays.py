"""Turns a TensorArray into a tensor list. The scalar that ordered the array's ops, its flow, becomes the list itself."""

from collections.abc import Collection, Iterator

import numpy as np

from optihost import DType, Node, ShapeAttr, Trait, Value, closure, ops_with

_CARRIERS = ops_with(Trait.FORWARDS) | {"Identity"}
_WRITES = ("TensorArrayWriteV3", "TensorArrayScatterV3")
_READS = ("TensorArrayReadV3", "TensorArrayGatherV3", "TensorArraySizeV3")


def _uses(array: Node) -> tuple[Collection[Value], Collection[Value], set[Node], set[Node]]:
    """The values that are its handle and its flow, the ops on it, and the nodes that only hand the flow on."""
    handles, flows = (closure([value], _onward) for value in array.outputs)
    users = {user for value in handles for user in value.users if user.op not in _CARRIERS}
    return handles, flows, users, {value.node for value in flows if value.node.op in _CARRIERS}


def can_be_list(array: Node) -> bool:
    """Whether the flow leads through all of the array's ops, with the writes one after another."""
    handles, flows, users, carriers = _uses(array)
    if array.attrs["dynamic_size"] or any(v.is_fetched or not v.node.is_movable for v in (*handles, *flows)):
        return False
    if users != {user for value in flows for user in value.users} - carriers:
        return False
    if any(value not in flows for node in carriers for value in node.inputs[: None if node.has(Trait.MERGE) else 1]):
        return False
    if not all(user.inputs[-1] in flows and _is_plain(user, array, users) for user in users):
        return False
    return all(v.node.op in (array.op, "Enter", "Switch", "Identity") and not v.node.control_users for v in handles)


def make_list(array: Node) -> bool:
    """False if the editor has refused a step. The graph must then be rolled back."""
    handles, _, users, carriers = _uses(array)
    graph, shape = array.graph, _element_shape(array.attrs["element_shape"])
    typed = {"element_dtype": array.attrs["dtype"]}
    scatters = [node for node in users if node.op == "TensorArrayScatterV3"]
    # Where fewer rows are scattered than the array has places, the other places read as zeros.
    ranks = {node: len(node.inputs[2].shape or ()) for node in scatters if not _has_every_place(node.inputs[1], array)}
    [size], controls, ordered = array.inputs, array.control_inputs, sorted(users, key=lambda node: node.row)
    # The handles go first, because a new constant is tied to its loop by the first input of the node beside it.
    with graph.edit("tensor_arrays", array, same_values=False) as edit:
        for node in sorted(carriers, key=lambda node: node.row):
            edit.change(node, attrs={"T": DType.variant})
        for node in ordered:
            edit.change(node, inputs=[node.inputs[-1], *node.inputs[1:-1]], after=controls if node in scatters else ())
        edit.reroute(Value(array, 1), edit.build.TensorListReserve(shape, size, after=controls, **typed))
        edit.remove(value.node for value in handles)
    if not edit.done:
        return False
    with graph.edit("tensor_arrays", array, same_values=False) as edit:
        for node in ordered:
            (flow, *operands), build, attrs = node.inputs, graph.builder(node), typed
            if node.op == "TensorArrayWriteV3":
                op, inputs = "TensorListSetItem", [flow, *operands]
            elif node.op == "TensorArrayScatterV3":
                rows, attrs = operands[1], typed | {"shape_type": DType.int32}
                if node in ranks:
                    rest = build.Pack([0, build.Sub(size, build.Size(operands[0]))])
                    rows = build.Pad(rows, build.Pack([rest, *[[0, 0]] * (ranks[node] - 1)]))
                op, inputs = "TensorListFromTensor", [rows, build.constant(shape)]
            elif node.op == "TensorArrayReadV3":
                op, inputs = "TensorListGetItem", [flow, *operands, build.constant(shape)]
            elif node.op == "TensorArrayGatherV3":
                op, inputs = "TensorListStack", [flow, build.constant(_element_shape(node.attrs["element_shape"]))]
            else:
                op, inputs, attrs = "TensorListLength", [flow], {}
            edit.change(node, op=op, inputs=inputs, attrs=attrs, keep_attrs=False)
    return not edit.refused


def _onward(value: Value) -> Iterator[Value]:
    for user in value.users:
        if user.op in _WRITES and value.dtype is not DType.resource:
            yield user.output
        elif user.op in _CARRIERS:
            yield from user.outputs if user.has(Trait.SWITCH) else user.outputs[:1]


def _is_plain(node: Node, array: Node, users: set[Node]) -> bool:
    if node.op not in (*_READS, *_WRITES) or not node.is_movable:
        return False
    flow = node.inputs[-1]
    if node.op in _WRITES:
        rivals = [user for user in flow.users if user != node and user.op not in _READS and user.users]
        if rivals or not node.output.users:
            return False
    if node.op == "TensorArrayScatterV3":
        only_reads = all(user == node or user.op == "TensorArrayReadV3" for user in users)
        can_fill = _has_every_place(node.inputs[1], array) or bool(node.inputs[2].shape)
        return flow.node == array and only_reads and can_fill and _range_limit(node.inputs[1]) != (None, None)
    if node.op == "TensorArrayGatherV3":
        source = _range_limit(node.inputs[1])[1]
        is_measured = source is not None and source.node in users and source.node.op == "TensorArraySizeV3"
        return is_measured or _has_every_place(node.inputs[1], array)
    return True


def _has_every_place(indices: Value, array: Node) -> bool:
    (limit, source), size = _range_limit(indices), array.inputs[0]
    return source == size or (limit is not None and size.fact.elements == (limit,))


def _range_limit(indices: Value) -> tuple[object, Value | None]:
    """For indices that count from 0 by 1, what is known of their number, and the value that gives it."""
    if (known := indices.constant) is not None:
        return len(known) if known.ndim == 1 and np.array_equal(known, range(len(known))) else None, None
    if indices.node.op != "Range" or not indices.node.is_pure:
        return None, None
    start, limit, step = indices.node.inputs
    is_counting = (start.fact.ints, step.fact.ints) == ((0,), (1,))
    return ((limit.fact.elements or (None,))[0], limit) if is_counting else (None, None)


def _element_shape(shape: ShapeAttr) -> object:
    return np.array(-1 if shape.dims is None else [-1 if size is None else size for size in shape.dims], np.int32)

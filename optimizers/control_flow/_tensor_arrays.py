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


def make_list(array: Node) -> None:
    handles, _, users, carriers = _uses(array)
    graph, shape = array.graph, _element_shape(array.attrs["element_shape"])
    typed = {"element_dtype": array.attrs["dtype"]}
    scatters = [node for node in users if node.op == "TensorArrayScatterV3"]
    # Where fewer rows are scattered than the array has places, the other places read as zeros.
    ranks = {node: len(node.inputs[2].shape or ()) for node in scatters if not _has_every_place(node.inputs[1], array)}
    for node in sorted(carriers, key=lambda node: node.row):
        graph.update(node, attrs={"T": DType.variant})
    for node in sorted(users, key=lambda node: node.row):
        _, *operands, flow = node.inputs
        graph.update(node, inputs=[flow])  # a new constant is tied to the loop by the first input, and the handle goes
        build = graph.builder(node)
        if node.op == "TensorArrayWriteV3":
            _set_op(node, "TensorListSetItem", [flow, *operands], typed)
        elif node.op == "TensorArrayScatterV3":
            graph.update(node, control_inputs=[*node.control_inputs, *array.control_inputs], same_values=True)
            rows = operands[1]
            if node in ranks:
                rest = build.Pack([0, build.Sub(array.inputs[0], build.Size(operands[0]))])
                rows = build.Pad(rows, build.Pack([rest, *[[0, 0]] * (ranks[node] - 1)]))
            _set_op(node, "TensorListFromTensor", [rows, build.constant(shape)], typed | {"shape_type": DType.int32})
        elif node.op == "TensorArrayReadV3":
            _set_op(node, "TensorListGetItem", [flow, *operands, build.constant(shape)], typed)
        elif node.op == "TensorArrayGatherV3":
            _set_op(node, "TensorListStack", [flow, build.constant(_element_shape(node.attrs["element_shape"]))], typed)
        else:
            _set_op(node, "TensorListLength", [flow], {})
    if (first := Value(array, 1)).users:
        graph.reroute(
            first, graph.builder(array).TensorListReserve(shape, *array.inputs, after=array.control_inputs, **typed)
        )
    graph.delete({value.node for value in handles})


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


def _set_op(node: Node, op: str, inputs: list[Value], attrs: dict[str, DType]) -> None:
    node.graph.update(node, op=op, inputs=inputs, attrs=attrs, keep_attrs=False)

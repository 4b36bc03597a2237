"""Finds the shape of a tensor list's elements from all that is written to it, through loops."""

from optihost import Node, Trait, Value, closure

_WRITES = {"TensorListSetItem": 2, "TensorListPushBack": 1}
"""The position of the element among each op's inputs. Its first input and its output are the list."""
_READS = ("TensorListGetItem", "TensorListStack", "TensorListLength", "TensorListGather")


def written_shape(made: Value) -> tuple[int, ...] | None:
    """The static shape of everything that is written to a new list. None if the list goes where it cannot be followed."""
    shapes: dict[tuple[int, ...] | None, None] = {}
    for handle in closure([made], lambda each: (later for user in each.users for later in _onward(user, each) or ())):
        if handle.is_fetched or handle.is_fed:
            return None
        for user in handle.users:
            if _onward(user, handle) is None:
                return None
            if user.op in _WRITES:
                shapes[user.inputs[_WRITES[user.op]].fact.static_shape] = None
    return next(iter(shapes)) if len(shapes) == 1 else None


def _onward(user: Node, handle: Value) -> list[Value] | None:
    """What a list becomes in one of its users."""
    positions = [index for index, value in enumerate(user.inputs) if value == handle]
    if (call := user.call) and call.kind == "while":
        inside = [function.arguments[index] for function in call.functions for index in positions]
        return [*inside, *(user.outputs[index] for index in positions)]
    if (function := user.function) is not None and user in function.result_nodes:
        # A loop's output is followed from its input, which is right if the body hands the list back in its place.
        index = function.result_nodes.index(user)
        return [] if function.arguments[index : index + 1] == [_origin(handle)] else None
    if positions != [0]:
        return None
    return [user.output] if user.op in ("Identity", *_WRITES) else [] if user.op in _READS else None


def _origin(handle: Value) -> Value:
    while handle.node.has(Trait.WHILE) or handle.node.op in ("Identity", *_WRITES):
        handle = handle.node.inputs[handle.node.outputs.index(handle)]
    return handle

"""Finds the ops that use a weight, and the axes along which they keep its channels apart."""

from collections.abc import Iterator

from optihost import Node, Trait, Value, closure, ops_with

_TRANSPOSED = ops_with(Trait.TRANSPOSED_CONVOLUTION) - {"DepthwiseConv2dNativeBackpropInput"}
_DEPTHWISE = {"DepthwiseConv2dNative", "_FusedDepthwiseConv2dNative"}


def uses(weight: Value, rank: int) -> Iterator[tuple[Node, int, tuple[int, ...]]]:
    """Each user, also past copies, transposes and calls, with its input's index and the weight's axes as it sees them."""
    for value, axes in closure([(weight, tuple(range(rank)))], lambda view: _onward(*view)):
        yield from ((user, user.inputs.index(value), axes) for user in value.users)


def _onward(value: Value, axes: tuple[int, ...]) -> Iterator[tuple[Value, tuple[int, ...]]]:
    for user in value.users:
        if user.has(Trait.IDENTITY | Trait.ENTER) or user.op == "Cast":
            yield user.output, axes
        elif user.op == "Transpose" and (order := user.inputs[1].fact.ints):
            if sorted(order) == list(range(len(axes))):
                yield user.output, tuple(axes[axis] for axis in order)
        elif (call := user.call) and (index := user.inputs.index(value) - call.skipped) >= 0:
            yield from ((body.arguments[index], axes) for body in call.callees)


def channel_axes(weight: Value, rank: int) -> tuple[int, ...]:
    """The axes that the weight's first linear op does not sum over. Without one, the last axis. `rank` is at least 2."""
    for user, index, axes in uses(weight, rank):
        if user.is_pure and (kept := _kept_apart(user, index, rank)):
            return tuple(axes[axis] for axis in kept)
    return (rank - 1,)


def _kept_apart(user: Node, index: int, rank: int) -> list[int]:
    op, attrs = user.op, user.attrs
    if (user.has(Trait.PRODUCT) or op == "_FusedMatMul") and index < 2:
        flags = ("transpose_b", "adj_y") if index else ("transpose_a", "adj_x")
        return [-1 if any(map(attrs.get, flags)) != bool(index) else -2]
    if op in _DEPTHWISE and index == 1:
        return [-2, -1]
    if op in _TRANSPOSED and index == 1:
        return [-2]
    if op in ("Gather", "GatherNd") and index == 0:
        return [0]
    if op == "GatherV2" and index == 0:
        axis = user.inputs[2].constant
        return [axis.item()] if axis is not None and axis.size == 1 and -rank <= axis.item() < rank else []
    if op == "Einsum":
        operands, _, result = attrs["equation"].partition("->")
        labels = "".join(operands.split(",")[index : index + 1])
        return [axis for axis, label in enumerate(labels) if label in result] if len(labels) == rank else []
    return []

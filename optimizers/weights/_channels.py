"""Finds the ops that use a weight, and the axes along which they keep its channels apart."""

from collections.abc import Iterator

from optihost import Node, Trait, Value, ops_with

_TRANSPOSED = ops_with(Trait.TRANSPOSED_CONVOLUTION) - {"DepthwiseConv2dNativeBackpropInput"}
_DEPTHWISE = {"DepthwiseConv2dNative", "_FusedDepthwiseConv2dNative"}


def uses(weight: Value, rank: int) -> Iterator[tuple[Node, int, tuple[int, ...]]]:
    """Each user, also past copies, transposes and calls, with its input's index and the weight's axes as it sees them."""
    pending, seen = [(weight, tuple(range(rank)))], {weight}
    for value, axes in pending:
        for user in value.users:
            index = user.inputs.index(value)
            yield user, index, axes
            for onward in _onward(user, index, axes):
                if onward[0] not in seen:
                    seen.add(onward[0])
                    pending.append(onward)


def _onward(user: Node, index: int, axes: tuple[int, ...]) -> Iterator[tuple[Value, tuple[int, ...]]]:
    if user.has(Trait.IDENTITY) or user.op in ("Enter", "Cast"):
        yield user.output, axes
    elif user.op == "Transpose" and (order := user.inputs[1].fact.ints):
        if sorted(order) == list(range(len(axes))):
            yield user.output, tuple(axes[axis] for axis in order)
    elif (call := user.call) and index >= call.skipped:
        yield from ((body.arguments[index - call.skipped], axes) for body in call.callees)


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

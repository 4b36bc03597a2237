"""Finds the ops that use a weight, and the axes along which they keep its channels apart."""

from collections.abc import Iterator

from optihost import Equation, Node, Trait, Value, closure

from ..reading.products import TRANSPOSED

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
    op = user.op
    if index < len(terms := Equation.of(user.attrs)) - 1:
        labels = enumerate(terms[index].rpartition(".")[2][::-1], 1)
        return sorted(-place for place, label in labels if label in terms[-1] and place <= rank)
    if op in _DEPTHWISE and index == 1:
        return [-2, -1]
    if op in TRANSPOSED and index == 1:
        return [-2]
    if op in ("Gather", "GatherNd") and index == 0:
        return [0]
    if op == "GatherV2" and index == 0:
        axis = user.inputs[2].constant
        return [axis.item()] if axis is not None and axis.size == 1 and -rank <= axis.item() < rank else []
    return []

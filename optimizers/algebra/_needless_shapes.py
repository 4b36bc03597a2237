"""Rules for operands that are spread out or reshaped for an op that has no need of it."""

import itertools

import numpy as np

from optihost import Array, Builder, Node, Value
from optihost.patterns import const, op, rule, var

from ._elementwise import BINARY, EXACT_BINARY, rounds_by_position
from ._operands import axis_of, fits, is_real, keeps_shape, same_shape

_REDUCTIONS = ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
_MAX_BROADCAST_RANK = 5
"""A Tile takes more axes than the kernels that broadcast do."""
_spread = op("BroadcastTo", "Fill", "Tile", "ZerosLike", "OnesLike")(...).named("spread")


@rule(op(*sorted(EXACT_BINARY))(var.x, _spread) | op(*sorted(EXACT_BINARY))(_spread, var.x))
def implicit_broadcast(build: Builder, root: Node, x: Value, spread: Node) -> Node | None:
    """An operand need not be spread over a shape that the other one has."""
    if not keeps_shape(x, spread.output) or x == spread.output or not root.attrs.get("incompatible_shape_error", True):
        return None
    if rounds_by_position(root):
        return None
    if spread.op in ("ZerosLike", "OnesLike"):
        if not is_real(x):
            return None
        small = build.constant(np.array(spread.op == "OnesLike", x.dtype.numpy))
    else:
        small = spread.inputs[spread.op == "Fill"]
        if not (small.shape == () if spread.op == "Fill" else fits(small.shape, spread.output.shape)):
            return None
        if small.shape != () and len(x.shape or ()) > _MAX_BROADCAST_RANK:
            return None
    return build.copy(root, [small if value == spread.output else value for value in root.inputs])


_reshaped = op("Reshape", "ExpandDims")(var.small, var._).named("reshape")


@rule(op(*sorted(BINARY))(var.x, _reshaped) | op(*sorted(BINARY))(_reshaped, var.x))
def implicit_leading_axes(build: Builder, root: Node, x: Value, reshape: Node, small: Value) -> Node | None:
    """Broadcasting puts axes of size 1 in front by itself."""
    shapes = [shape for shape in (small.shape, reshape.output.shape, x.shape) if shape is not None]
    if len(shapes) < 3 or x == reshape.output or not len(shapes[0]) < len(shapes[1]) <= len(shapes[2]):
        return None
    before, after = (tuple(itertools.dropwhile(lambda size: size == 1, shape)) for shape in shapes[:2])
    if not same_shape(before, after):
        return None
    return build.copy(root, [small if value == reshape.output else value for value in root.inputs])


_flattened = op.Reshape(var.x, const.shape).shared().named("flat")


@rule(op(*_REDUCTIONS)(_flattened, var.axes, keep_dims=False))
def reduce_unflattened(build: Builder, root: Node, flat: Node, x: Value, shape: Array, axes: Value) -> Node | None:
    """The kernel flattens its input itself when it reduces every axis, so even sums keep their order."""
    rank, given = x.fact.rank, axes.fact.ints
    if not rank or shape.tolist() != [-1] or given is None or len(given) != 1 or axis_of(given[0], 1) is None:
        return None
    if flat.is_preserved or not all(user.op in _REDUCTIONS and not user.attrs["keep_dims"] for user in flat.users):
        return None
    return build.copy(root, [x, np.arange(rank, dtype=axes.dtype.numpy)])

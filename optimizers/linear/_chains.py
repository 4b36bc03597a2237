"""Finds the runs of scales and shifts around a linear op that its weights and one bias can stand for."""

import math
from collections.abc import Iterator

import numpy as np

import optihost
from optihost import Array, Graph, Node, Trait, Value, ops_with, shapes
from optihost.kernels import FIRST_INPUT, INPUTS, NONE, SOURCE, TENSOR, USES

from ..reading.operands import sole_user
from ..reading.products import LINEAR_OPS, Linear, Side
from ..reading.steps import BIAS_ADDS, SCALES, STEP_OPS, Step, read_step

_CARRIERS = ops_with(Trait.RESHAPE) | {"BatchToSpaceND"}
"""Ops that only move elements, and that a run may pass through if they leave the last axis alone."""
_LOOKAHEAD = 4
_GUARD = 2.0**-16
"""A scalar this much smaller than what it is added to was put there to be added last."""
_CARRIER, _RELU, _BIAS, _SHIFT, _SCALE = range(1, 6)


def candidates(graph: Graph) -> list[Node]:
    """The linear ops with a constant scale before them or more than a bias after them, found for all layers at once."""
    linear = graph.rows(*LINEAR_OPS)
    if not len(linear):
        return []
    nodes, sources = graph.tables.nodes, graph.tables.edges[:, SOURCE]
    # Each array has a last entry for NONE, where a run that has ended stays.
    role, (earlier, later) = np.zeros(len(nodes) + 1, np.int8), np.full((2, len(nodes) + 1), NONE, np.int32)
    for kind, ops in (
        (_SHIFT, STEP_OPS),
        (_SCALE, SCALES),
        (_BIAS, BIAS_ADDS),
        (_CARRIER, _CARRIERS),
        (_RELU, ["Relu"]),
    ):
        role[graph.rows(*ops)] = kind
    steps = np.flatnonzero(role)
    first, computes = nodes[steps, FIRST_INPUT], role[steps] >= _BIAS
    left, right = sources.take(first, mode="clip"), sources.take(first + computes, mode="clip")
    source = np.where(nodes[left, TENSOR] == NONE, left, right)
    is_step = ~computes | ((nodes[left, TENSOR] == NONE) != (nodes[right, TENSOR] == NONE))
    role[steps[~is_step]] = 0
    is_link = is_step & (nodes[source, USES] == 1)
    earlier[steps[is_link]] = source[is_link]
    is_link &= role[steps] != _RELU
    later[source[is_link]] = steps[is_link]

    # The data is the first input, or the last for a transposed convolution.
    data = sources.take(nodes[linear, FIRST_INPUT] + 2 * (nodes[linear, INPUTS] == 3), mode="clip")
    data = np.where(nodes[data, USES] == 1, data, NONE)
    above = np.where(role[data] == _RELU, earlier[data], NONE)
    is_scaled = (role[data] == _SCALE) | (role[above] == _SCALE)
    is_scaled |= (role[above] >= _BIAS) & (role[earlier[above]] == _SCALE)
    work, ends = np.zeros(len(linear), np.int8), linear
    for _ in range(_LOOKAHEAD):
        ends = later[ends]
        work += np.maximum(role[ends] - _RELU, 0)  # one for a bias, and more for any other step
    return [graph.node(row) for row in linear[is_scaled | (work > 1)].tolist()]


def following(linear: Linear) -> Iterator[tuple[Step, Array | None, Array | None]]:
    """The steps after a linear op that act on its channels, each with the scale and the shift up to there."""
    node, side, scale, shift = linear.node, linear.after, None, None
    while user := sole_user(node):
        if user.op in _CARRIERS and _keeps_channels(user, node.output, side):
            step: Step | None = Step(user, node.output)
            side = side._replace(rank=user.output.fact.rank)
        else:
            step = read_step(user, side.rank)
        if step is None or step.source != node.output or not _fits(step, side) or _is_deliberate(shift, step):
            return
        node, (scale, shift) = user, step.after(scale, shift)
        yield step, scale, shift


def _keeps_channels(carrier: Node, source: Value, side: Side) -> bool:
    shape = carrier.output.shape if list(side.axes) == [-1] and carrier.is_pure else None
    if shape is None or len(shape) < 2 or shape[-1] != side.size(-1) or carrier.inputs[0] != source:
        return False
    block = carrier.inputs[1].fact.static_shape if carrier.op == "BatchToSpaceND" else (0,)
    return block is not None and math.prod(block) < len(shape) - 1


def _fits(step: Step, side: Side) -> bool:
    return side.admits(step.shape) and (step.axis is None or step.shape[0] == side.size(step.axis))


def _is_deliberate(earlier: Array | None, step: Step) -> bool:
    """Whether the order of two shifts is the point: a tiny guard term, or a huge one that is there to round."""
    if earlier is None or step.shift is None or step.axis is not None or not step.shift.any():
        return False
    old, new = earlier if step.scale is None else earlier * step.scale, step.shift
    if new.min() != new.max():
        return bool((np.abs(new) < _GUARD * np.abs(old)).all())
    epsilon = 2.0**-6 if step.source.dtype.numpy.itemsize == 2 else _GUARD
    return bool((np.abs(new) < epsilon * np.abs(old)).any() or (np.abs(old + new) < epsilon * np.abs(old)).all())


def preceding(linear: Linear, taken: set[Node]) -> list[Step]:
    """The scales that a linear op has to itself, in order, with the Relus between and a shift before each of those."""
    value, steps, has_relu = linear.data, list[Step](), False
    while (node := value.node).use_count == 1 and node not in taken:
        is_relu = node.op == "Relu" and node.is_pure
        step = Step(node, node.inputs[0]) if is_relu else read_step(node, linear.before.rank)
        if step is None or not _fits(step, linear.before) or not shapes.fits(step.shape, step.source):
            break
        if step.shift is not None and (step.scale is not None or not steps or steps[-1].constants):
            break
        # Only a positive scale commutes with a Relu.
        if step.scale is not None and (not (step.scale > 0 if has_relu else step.scale).all() or _ends_gelu(step)):
            break
        steps.append(step)
        value, has_relu = step.source, has_relu or is_relu
    while steps and steps[-1].scale is None:
        steps.pop()
    return steps[::-1]


def _ends_gelu(step: Step) -> bool:
    """Without its half, neither a converter nor a back end would know a GELU."""
    # Naming the composites only here spares most runs their import.
    return not step.shape and step.scale == 0.5 and optihost.composites.Gelu.at(step.node.output) is not None

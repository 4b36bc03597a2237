"""Folds the scales and shifts around a linear op into its weights and one bias, touching the weights once."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from optihost import Array, Builder, DType, Graph, Node, Tensor, Value, composites

from ._chains import CARRIERS, candidates
from ._linear import Linear, Side, read_linear
from ._steps import (
    BIAS_ADDS,
    SCALES,
    Step,
    combine,
    compact,
    narrowed,
    read_step,
    sole_user,
    stored_bytes,
)

_SMALLEST_NORMAL = {DType.float16: 2.0**-14, DType.float64: 2.0**-1022}
_MAX_STEPS = 16
_GUARD = 2.0**-16
"""A scalar this much smaller than what it is added to was put there to be added last."""


def fold_chains(graph: Graph, rule: str, max_growth: int, wanted: Callable[[list[Step]], bool]) -> None:
    """Fold as much as is safe around each linear op whose following steps are `wanted`."""
    with np.errstate(all="ignore"):
        for node in map(graph.node, candidates(graph)):
            linear = read_linear(node) if node.is_alive else None
            if linear is None:
                continue
            steps = list(_following(linear))
            if not wanted(steps):
                continue
            first = _preceding(linear)
            for before, after in _attempts(first, steps, linear.after):
                if _fold(linear, before, after, rule, max_growth):
                    break


def _following(linear: Linear) -> Iterator[Step]:
    """The steps after a linear op that act on its channels. A carrier is a step without constants."""
    node, side, shift = linear.node, linear.after, None
    for _ in range(_MAX_STEPS):
        user = sole_user(node)
        if user is None:
            return
        if user.op in CARRIERS:
            if not _keeps_channels(user, node.output, side):
                return
            side = side._replace(rank=user.output.fact.rank)
            yield Step(user, node.output, [], (), None, None)
        else:
            step = read_step(user, side.rank)
            if step is None or step.source != node.output or not _fits(step, side) or _is_deliberate(shift, step):
                return
            shift = combine([step._replace(scale=None, shift=shift), step])[1]
            yield step
        node = user


def _keeps_channels(carrier: Node, source: Value, side: Side) -> bool:
    if list(side.axes) != [-1] or carrier.is_opaque or not carrier.is_pure or carrier.inputs[0] != source:
        return False
    shape = carrier.output.shape
    if shape is None or len(shape) < 2 or shape[-1] != side.size(-1):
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


def _preceding(linear: Linear) -> list[Step]:
    """The scale before a linear op, if it has one to itself, with any shift and Relu between the two."""
    node, between = linear.node.inputs[linear.operand].node, list[Step]()
    if node.op == "Relu" and node.use_count == 1 and node.is_pure and not node.is_opaque and node.inputs:
        between.append(Step(node, node.inputs[0], [], (), None, None))
        node = node.inputs[0].node
        shift = read_step(node, linear.before.rank) if node.use_count == 1 else None
        if shift is not None and shift.scale is None:
            between.insert(0, shift)
            node = shift.source.node
    step = read_step(node, None) if node.op in SCALES and node.use_count == 1 else None
    # Only a positive scale commutes with a Relu.
    if step is None or step.scale is None or not (step.scale > 0 if between else step.scale).all():
        return []
    if not step.shape and step.scale == 0.5 and composites.Gelu.at(node.output):
        return []  # without its half, neither a converter nor a back end would know it
    steps = [step, *between]
    return steps if all(_fits(each, linear.before) and _keeps_shape(each) for each in steps) else []


def _keeps_shape(step: Step) -> bool:
    shape = step.source.shape if step.shape else ()
    if shape is None or len(shape) < len(step.shape):
        return False
    return all(size in (1, own) for size, own in zip(step.shape[::-1], shape[::-1], strict=False))


def _unscaled(build: Builder, before: list[Step]) -> Value | None:
    """The linear op's input without the scale: `relu(x * s + b)` is `relu(x + b / s) * s`."""
    value, scale = before[0].source, np.asarray(before[0].scale)
    for step in before[1:]:
        if step.shift is None:
            value = build.copy(step.node, [value]).output
            continue
        shift = narrowed(np.asarray(step.shift / scale), value.dtype.numpy)
        if shift is None or np.count_nonzero(np.abs(shift * scale - step.shift) > 2.0**-8 * np.abs(step.shift)):
            return None
        value = build.AddV2(value, shift)
    return value


def _attempts(first: list[Step], steps: list[Step], side: Side) -> Iterator[tuple[list[Step], list[Step]]]:
    """The chains worth folding, longest first."""
    for before in (first, []) if first else ([],):
        for count in range(len(steps), -1, -1):
            after = steps[:count]
            if after and not after[-1].constants:
                continue
            active = [step for step in after if step.constants]
            if before or len(active) > 1 or (active and not _is_final(active[0], side)):
                yield before, after


def _is_final(step: Step, side: Side) -> bool:
    """Whether a lone step already is the bias that folding would write."""
    if step.scale is not None or step.shift is None:
        return False
    return step.node.op in BIAS_ADDS or _bias_axis(step.shift, side) is None


def _bias_axis(shift: Array, side: Side) -> int | None:
    """The axis along which BiasAdd can add this shift."""
    varying = {axis for axis in range(-shift.ndim, 0) if shift.shape[axis] != 1}
    if side.rank is None or not 2 <= side.rank <= 5 or len(side.axes) != 1:
        return None
    return next((axis for axis in (-1, 1 - side.rank) if axis in side.axes and varying <= {axis}), None)


def _fold(linear: Linear, before: list[Step], after: list[Step], rule: str, max_growth: int) -> bool:
    node, dtype = linear.node, linear.weights.dtype
    scale, shift = combine(after)
    bias = None if shift is None else narrowed(shift, dtype.numpy)
    # A zero scale makes zeros of both signs, which only a bias evens out.
    if (bias is None) != (shift is None) or (scale is not None and bias is None and not scale.all()):
        return False
    factors = [(linear.before, step.scale) for step in before if step.scale is not None]
    factors += [] if scale is None else [(linear.after, scale)]
    freed = [value for step in (*before, *after) for value in step.constants]
    room = sum(stored_bytes(value) for value in freed if value.node.use_count == 1) - (
        0 if bias is None else bias.nbytes
    )
    if len(before) == 3:
        room -= np.size(np.asarray(combine(before)[1])) * dtype.numpy.itemsize
    inputs: list[Value | Tensor] = [*node.inputs]
    if factors:
        users = linear.weights.node.use_count
        # Each user of shared weights may come to want its own copy, so they share the allowance too.
        room += max_growth + stored_bytes(linear.weights) if users == 1 else max_growth // max(users - 1, 1)
        weights = _scaled(linear.weights, factors, room)
        if weights is None:
            return False
        inputs[1] = weights
    elif room + max_growth < 0:
        return False
    root, side = after[-1].node if after else node, linear.after
    build = node.graph.builder(root)
    operand = _unscaled(build, before) if before else inputs[linear.operand]
    if operand is None:
        return False
    inputs[linear.operand] = operand
    result = build.copy(node, inputs).output
    for step in after:
        if not step.constants:
            result = build.copy(step.node, [result, *step.node.inputs[1:]]).output
            side = side._replace(rank=step.node.output.fact.rank)
    if bias is not None:
        result = _add_bias(build, result, bias, side)
    done = node.graph.replace(root, result, rule=rule)
    build.discard()
    return done


def _add_bias(build: Builder, value: Value, bias: Array, side: Side) -> Value:
    axis = _bias_axis(bias, side)
    if axis is None:
        return build.AddV2(value, bias)
    size = side.size(axis) or 0
    vector = bias.reshape(-1) if bias.size == size else np.broadcast_to(bias.reshape(-1), size)
    return build.BiasAdd(value, vector, data_format="NHWC" if axis == -1 else "NCHW")


def _scaled(value: Value, factors: list[tuple[Side, Array]], room: int) -> Tensor | None:
    """The weights times the factors, unless they would not fit in `room` bytes or in their type."""
    weights, dtype = value.constant, value.dtype
    if weights is None:
        return None
    working = np.dtype(np.float64 if dtype is DType.float64 else np.float32)
    factor = np.ones((1,) * weights.ndim)
    for side, part in factors:
        spread = side.spread(part)
        if spread.ndim != weights.ndim:
            # A depthwise output channel is input channel times multiplier plus multiplier index.
            spread = spread.reshape((1, 1, *weights.shape[2:]) if spread.size > 1 else ())
        if spread.size * factor.size > 1 and np.broadcast(factor, spread).size > room:
            return None
        factor = factor * spread
    rounded = narrowed(factor, working)
    if (
        rounded is None
        or ((np.abs(rounded) < _SMALLEST_NORMAL.get(DType.of(working), 2.0**-126)) & (factor != 0)).any()
    ):
        return None
    distinct = compact(weights)
    is_uniform = distinct.size == 1 and rounded.min() == rounded.max()
    if not is_uniform and weights.nbytes > room:
        return None
    product = _product(distinct, rounded.flat[:1] if is_uniform else rounded, dtype)
    if product is None:
        return None
    return Tensor(product if product.shape == weights.shape else np.broadcast_to(product, weights.shape))


def _product(weights: Array, factor: Array, dtype: DType) -> Array | None:
    """`weights * factor` if every weight stays finite and none that counts is lost."""
    if weights.dtype == factor.dtype:
        # The processor's flags spare a search for lost weights.
        with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
            # Weights in a file are rarely aligned, and NumPy copies those much faster than it multiplies them.
            product: Array = np.empty(np.broadcast(weights, factor).shape, weights.dtype)
            product[...] = weights
            product *= factor
            if math.isfinite(np.einsum("i->", product.reshape(-1))):
                return product
    old = weights.astype(factor.dtype)
    product = old * factor
    old, new = np.abs(np.broadcast_to(old, product.shape)), np.abs(product)
    tiny = _SMALLEST_NORMAL.get(dtype, 2.0**-126)
    if dtype is DType.float16:
        # Ordinary half weights reach below the normal range, so only each channel's largest has to stay in it.
        others = tuple(axis for axis in range(-new.ndim, 0) if axis < -factor.ndim or factor.shape[axis] == 1)
        old, new = old.max(others, keepdims=True), new.max(others, keepdims=True)
    return None if ((new < tiny) & (old >= tiny) & (factor != 0)).any() else narrowed(product, dtype.numpy)

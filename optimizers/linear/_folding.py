"""Folds the scales and shifts around a linear op into its weights and one bias, touching the weights once.

linear(x * before, weights) * scale + shift  =  linear(x, before * weights * scale) + shift
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Graph, Node, Tensor, Value

from ..reading.products import Linear, Side, read_linear
from ..reading.steps import BIAS_ADDS, Step, freed_bytes, narrowed
from ._chains import candidates, following, preceding
from ._scaling import Memory, scaled

_LARGEST_SHIFT = 2.0**100
"""Less than the last digit of the largest float32. A sum that such a shift brings into range was in range already."""
_EVERY_LENGTH = 8
"""Where a run cannot be folded whole, a long one is halved, and of a short one every length is tried."""
_MOST_AT_ONCE = 64


class _Plan(NamedTuple):
    """One way to fold the steps around a linear op, with all that can be known without touching the weights."""

    linear: Linear
    before: list[Step]
    after: list[Step]
    factors: list[Array]
    bias: Array | None
    room: int
    """How many bytes the new weights may take."""
    steps_left: int


def fold_chains(graph: Graph, rule: str, max_growth: int, wanted: Callable[[list[Step]], bool]) -> None:
    """Fold as much as is safe around each linear op whose following steps are `wanted`.

    A layer's weights push everything else out of the processor's caches. So many layers are planned, then their weights
    are scaled, and then they are edited. Where a plan fails, the layers after it are planned again, and in fewer at once.
    """
    with np.errstate(all="ignore"):
        pending, memory, size = candidates(graph)[::-1], Memory(), _MOST_AT_ONCE
        while pending:
            batch = _next_batch(pending, size, max_growth, wanted)
            scaled_weights = [_weights(plan, memory) for plan, _ in batch]
            size = min(2 * size, _MOST_AT_ONCE)
            for index, ((plan, others), weights) in enumerate(zip(batch, scaled_weights, strict=True)):
                if _apply(plan, weights, rule, pending):
                    continue
                pending += [later.linear.node for later, _ in reversed(batch[index + 1 :])]
                any(_apply(other, _weights(other, memory), rule, pending) for other in others)
                size = 1
                break


def _next_batch(
    pending: list[Node], size: int, max_growth: int, wanted: Callable[[list[Step]], bool]
) -> list[tuple[_Plan, Iterator[_Plan]]]:
    """Take layers that share no step and no weights. Each comes with its best plan, and those to try if that fails."""
    batch, taken = list[tuple[_Plan, Iterator[_Plan]]](), set[Node]()
    while pending and len(batch) < size:
        if (linear := read_linear(pending.pop())) is None:
            continue
        plans = _plans(linear, taken, max_growth, wanted)
        if (plan := next(plans, None)) is not None:
            batch.append((plan, plans))
            taken.update(step.node for step in plan.after)
            if linear.weights.node.use_count > 1 or plan.steps_left > _EVERY_LENGTH:
                break
    return batch


def _plans(linear: Linear, taken: set[Node], max_growth: int, wanted: Callable[[list[Step]], bool]) -> Iterator[_Plan]:
    """The ways to fold around a linear op that are safe as far as the vectors tell. The fullest comes first."""
    run, old = list(following(linear)), linear.weights
    steps = [step for step, _, _ in run]
    for before, count in _attempts(linear, preceding(linear, taken), steps) if wanted(steps) else ():
        _, scale, shift = run[count - 1] if count else (None, None, None)
        bias = None if shift is None else narrowed(shift, old.dtype)
        if (bias is None) != (shift is None) or (scale is not None and not _may_scale(scale, shift, old.dtype)):
            continue
        scales = [step.scale for step in before if step.scale is not None]
        factors = [linear.before.spread(functools.reduce(np.multiply, scales))] if scales else []
        factors += [] if scale is None else [linear.after.spread(scale)]
        room = freed_bytes([step for step in before if step.shift is None] + steps[:count]) - getattr(bias, "nbytes", 0)
        # Each user of shared weights may come to want its own copy, so they share the allowance too.
        users, stored = old.node.use_count if factors else 1, old.tensor.stored_bytes if factors and old.tensor else 0
        room += max_growth + stored if users == 1 else max_growth // (users - 1)
        if room >= 0:
            yield _Plan(linear, before, steps[:count], factors, bias, room, len(steps) - count)


def _attempts(linear: Linear, first: list[Step], steps: list[Step]) -> Iterator[tuple[list[Step], int]]:
    """The steps before, and the numbers of steps after, that are worth folding. The most come first."""
    for before in (first, []) if first else ([],):
        count = len(steps)
        while count >= 0:
            active = [step for step in steps[:count] if step.constants]
            is_done = not active or (len(active) == 1 and _is_bias(active[0], linear.after))
            if (before or not is_done) and (not count or steps[count - 1].constants):
                yield before, count
            count = count // 2 if count > 2 * _EVERY_LENGTH else count - 1


def _is_bias(step: Step, side: Side) -> bool:
    """Whether a lone step already is the bias that folding would write."""
    is_shift = step.scale is None and step.shift is not None
    return is_shift and (step.node.op in BIAS_ADDS or side.bias_axis(np.shape(np.asarray(step.shift))) is None)


def _weights(plan: _Plan, memory: Memory) -> Tensor | Value | None:
    old = plan.linear.weights
    return scaled(old, plan.factors, plan.room, memory) if plan.factors else old


def _apply(plan: _Plan, weights: Tensor | Value | None, rule: str, pending: list[Node]) -> bool:
    product = None if weights is None else _edit(plan, weights, rule)
    if product and plan.steps_left > _EVERY_LENGTH:
        pending.append(product.node)  # of a long run, more may fit than the length that halving has found
    return product is not None


def _edit(plan: _Plan, weights: Tensor | Value, rule: str) -> Value | None:
    """Returns the result of the new linear op, or None if the editor refuses."""
    linear, before, after, factors, bias, _, _ = plan
    node, old, graph = linear.node, linear.weights, linear.node.graph
    root, side = after[-1].node if after else node, linear.after
    carriers = [step.node for step in after if not step.constants]
    if bias is not None and not before and not carriers and (not factors or old.node.use_count == 1):
        # This is the usual layer. Nobody else sees its product or its weights, so they change in place.
        with graph.edit(rule, root) as edit:
            op, addend, attrs = _addition(bias, side)
            edit.become(root, op, [node.output, addend], **attrs)
            if factors:
                edit.change(old.node, tensor=weights)
        return node.output if edit.done else None
    build = graph.builder(root)
    data = _unscaled(build, before) if before else linear.data
    product = result = data and build.copy(node, linear.inputs(data, weights)).output
    for carrier in carriers if result else ():
        result = build.copy(carrier, [result, *carrier.inputs[1:]]).output
        side = side._replace(rank=carrier.output.fact.rank)
    if result and bias is not None:
        op, addend, attrs = _addition(bias, side)
        result = build.node(op, result, addend, **attrs).output
    done = result is not None and graph.replace(root, result, rule=rule)
    build.discard()
    return (product if product and product.node.is_alive else root.output) if done else None


def _may_scale(scale: Array, shift: Array | None, dtype: DType) -> bool:
    if dtype.numpy.itemsize == 2:
        # In a half type a larger sum may overflow, though the shift or its own later terms would bring it back.
        return shift is None and bool(((np.abs(scale) <= 1) & (scale != 0)).all())
    # A zero scale makes zeros of both signs, which only a bias evens out.
    return bool(scale.all() if shift is None else np.abs(shift).max() < _LARGEST_SHIFT)


def _unscaled(build: Builder, before: list[Step]) -> Value | None:
    """The linear op's input without the scales: `relu(x * s + b)` is `relu(x + b / s) * s`."""
    value, scale = before[0].source, np.ones(())
    for step in before:
        if step.scale is not None:
            scale = scale * step.scale
        elif step.shift is None:
            value = build.copy(step.node, [value]).output
        else:
            shift = narrowed(np.asarray(step.shift / scale), value.dtype)
            if shift is None or not _may_scale(scale, shift, value.dtype):
                return None
            if np.count_nonzero(np.abs(shift * scale - step.shift) > 2.0**-8 * np.abs(step.shift)):
                return None
            value = build.AddV2(value, shift)
    return value


def _addition(bias: Array, side: Side) -> tuple[str, Array, dict[str, Any]]:
    """The op that adds a bias, its constant and its attributes."""
    axis = side.bias_axis(bias.shape)
    if axis is None:
        return "AddV2", bias, {}
    size = side.size(axis) or 0
    vector = bias.reshape(-1) if bias.size == size else np.broadcast_to(bias.reshape(-1), size)
    return "BiasAdd", vector, {"data_format": "NHWC" if axis == -1 else "NCHW"}

"""Fold constant scales and shifts into the weights and the bias of a convolution or a matrix product.

    linear(x, weights) * scale + shift  =  linear(x, weights * scale) + shift
    linear(relu(x * scale + shift), weights)  =  linear(relu(x + shift / scale), scale * weights)

The first takes any run of Mul, RealDiv, Add, Sub and BiasAdd by a scalar or by one value for each channel. The second needs
a positive scale, or no Relu. No scale is folded in a half type, if the weights would leave their type's range, or if
copying shared or uniform weights would grow the file.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    shifted = AddV2(product, float32[2]{1.0, -1.0})
    y = Mul(shifted, float32[2]{0.5, 2.0})
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{0.5, 4.0, 1.5, 8.0})
    y = BiasAdd(product, float32[2]{0.5, -2.0})
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import optihost
from optihost import Array, Builder, DType, Graph, InputError, Item, Node, Tensor, Value, shapes
from optihost.patterns import const, op, rule, rules, var

from ..reading.operands import is_read_otherwise, replace_chain, sole_user
from ..reading.products import LINEAR_OPS, TRANSPOSED, Linear, Side, read_linear
from ..reading.steps import BIAS_ADDS, SCALES, SHIFTS, Step, narrowed, read_step
from ._followed import RESHAPES, followed_layers

_GUARD = 2.0**-16
"""A scalar this much smaller than what it is added to was put there to be added last."""
_LARGEST_SHIFT = 2.0**100
"""Less than the last digit of the largest float32. A sum that such a shift brings into range was in range already."""

_product = op(*SCALES)(var._, const._).named("product")
_activated = op.Relu(op(*SHIFTS, *BIAS_ADDS)(_product, const._).named("addition").optional()).named("relu")


@dataclass(frozen=True)
class Options:
    max_growth: int = 1024
    """How many bytes a fold may add, net of the constants that it frees."""


class _Run(NamedTuple):
    """Steps after a linear op, and the one scale and the one shift that they come to."""

    all_steps: list[Step]
    length: int
    scale: Array | None
    shift: Array | None

    @property
    def steps(self) -> list[Step]:
        return self.all_steps[: self.length]


class _Plan(NamedTuple):
    """What a run becomes, apart from the weights."""

    linear: Linear
    run: _Run
    bias: Array | None
    freed: int
    """The bytes of the constants that go, less those of the bias."""
    is_plain: bool
    """Whether the bias must not be a BiasAdd."""
    is_in_place: bool
    """Whether nobody else sees the product or the weights, as in the usual layer."""


def fold_following(graph: Graph, options: Options, wanted: Callable[[list[Step]], bool], *, needs_scale: bool) -> None:
    """After each linear op, fold the longest run that is safe and `wanted`, or else the shifts before its first scale.

    `needs_scale` says that a run of additions alone is never wanted, which spares reading those.
    """
    usual: list[list[_Plan]] = []
    for node in graph.worklist("layers", followed_layers(graph, needs_scale)):
        if (linear := read_linear(node)) is None:
            continue
        runs = [run for run in _runs(linear) if _stays_in_range(run, linear.weights.dtype)]
        runs = runs[-1:] + [run for run in runs[:-1] if run.scale is None][-1:]
        plans = [_plan(linear, run) for run in runs if wanted(run.steps) and not _is_bias(run, linear)]
        plans = [plan for plan in plans if plan.freed + options.max_growth >= 0]
        if plans and all(plan.is_in_place for plan in plans):
            usual.append(plans)
        else:
            _fold_first(plans, options)
    # These do not affect each other. Going through all the weights at once keeps the rest in the processor's cache.
    scaled = [_weights_for(plans[0], options) for plans in usual]
    for (first, *others), weights in zip(usual, scaled, strict=True):
        if not _fold(first, weights):
            _fold_first(others, options)


def _runs(linear: Linear) -> Iterator[_Run]:
    """Longer and longer runs of steps that act on a linear op's channels."""
    node, side, run = linear.node, linear.after, _Run([], 0, None, None)
    while user := sole_user(node):
        if _keeps_channels(user, side):
            step: Step | None = Step(user, user.inputs[0])
            side = side._replace(rank=user.output.fact.rank)
        else:
            step = read_step(user, side.rank)
        if step is None or step.source != node.output or not _fits(step, side) or _is_deliberate(run.shift, step):
            return
        run.all_steps.append(step)
        node, run = user, _Run(run.all_steps, run.length + 1, *step.after(run.scale, run.shift))
        if step.constants:
            yield run


def _keeps_channels(node: Node, side: Side) -> bool:
    shape = node.output.shape if node.op in RESHAPES and node.is_pure and list(side.axes) == [-1] else None
    if shape is None or len(shape) < 2 or shape[-1] != side.size(-1):
        return False
    block = node.inputs[1].fact.static_shape if node.op == "BatchToSpaceND" else (0,)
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


def _stays_in_range(run: _Run, dtype: DType) -> bool:
    if run.scale is None:
        return narrowed(np.asarray(run.shift), dtype) is not None
    # A zero scale makes zeros of both signs, which only a bias evens out.
    return bool(run.scale.all() if run.shift is None else np.abs(run.shift).max() < _LARGEST_SHIFT)


def _may_hide_groups(linear: Linear, run: _Run) -> bool:
    """TensorFlow fuses a BiasAdd into a Conv2D that then refuses groups, and `keep_groups_unfused` must see them to help."""
    if linear.node.op != "Conv2D" or any(step.axis for step in run.steps):
        return False
    [axis], shape = linear.before.axes, linear.data.shape or ()
    return len(shape) < -axis or not isinstance(shape[axis], int)


def _is_bias(run: _Run, linear: Linear) -> bool:
    """Whether a lone shift already is the bias that folding would write."""
    if run.scale is not None or sum(bool(step.constants) for step in run.steps) > 1:
        return False
    if run.steps[-1].node.op in BIAS_ADDS or _may_hide_groups(linear, run):
        return True
    return linear.after.bias_axis(np.shape(np.asarray(run.shift))) is None


def _plan(linear: Linear, run: _Run) -> _Plan:
    old = linear.weights
    bias = None if run.shift is None else run.shift.astype(old.dtype.numpy)
    freed = _freed_bytes(run.steps) - (0 if bias is None else bias.nbytes)
    is_in_place = bias is not None and all(step.constants for step in run.steps)
    is_in_place = is_in_place and (run.scale is None or old.node.use_count == 1)
    return _Plan(linear, run, bias, freed, _may_hide_groups(linear, run), is_in_place)


def _weights_for(plan: _Plan, options: Options) -> Tensor | None:
    linear, scale = plan.linear, plan.run.scale
    return None if scale is None else _scaled(linear.weights, linear.after, scale, plan.freed, options)


def _fold_first(plans: list[_Plan], options: Options) -> None:
    for plan in plans:
        if _fold(plan, _weights_for(plan, options)):
            return


def _fold(plan: _Plan, weights: Tensor | None) -> bool:
    linear, run, bias, _, is_plain, is_in_place = plan
    old, root, side = linear.weights, run.steps[-1].node, linear.after
    if (weights is None) != (run.scale is None):
        return False
    with root.graph.edit("into_linear", root) as edit:
        if is_in_place and bias is not None:
            name, addend, attrs = _addition(bias, side, is_plain)
            edit.become(root, name, [linear.node.output, addend], **attrs)
            if weights is not None:
                edit.change(old.node, tensor=weights)
        else:
            result = edit.build.copy(linear.node, linear.inputs(linear.data, old if weights is None else weights))
            for node in (step.node for step in run.steps if not step.constants):
                result = edit.build.copy(node, [result, *node.inputs[1:]])
                side = side._replace(rank=node.output.fact.rank)
            if bias is not None:
                name, addend, attrs = _addition(bias, side, is_plain)
                result = edit.build.node(name, result, addend, **attrs)
            replace_chain(edit, [linear.node, *(step.node for step in run.steps)], result.output)
    return edit.done


def _addition(bias: Array, side: Side, is_plain: bool) -> tuple[str, Array, dict[str, Any]]:
    """The op that adds a bias, its constant and its attributes."""
    if is_plain or (axis := side.bias_axis(bias.shape)) is None:
        return "AddV2", bias, {}
    size = side.size(axis) or 0
    vector = bias.reshape(-1) if bias.size == size else np.broadcast_to(bias.reshape(-1), size)
    return "BiasAdd", vector, {"data_format": "NHWC" if axis == -1 else "NCHW"}


def _freed_bytes(steps: list[Step]) -> int:
    """The size of the constants that only these steps use."""
    tensors = (value.tensor for step in steps for value in step.constants if value.node.use_count == 1)
    return sum(tensor.stored_bytes for tensor in tensors if tensor is not None)


def _scaled(weights: Value, side: Side, scale: Array, freed: int, options: Options) -> Tensor | None:
    """The weights times a scale for one side's channels, if they stay finite, none is lost, and the file has room."""
    old, users = weights.tensor, weights.node.use_count + is_read_otherwise(weights)
    if old is None or old.dtype not in (DType.float32, DType.float64):
        return None
    # Each user of shared weights may come to want its own copy, so they share the allowance too.
    room = options.max_growth + old.stored_bytes if users == 1 else options.max_growth // (users - 1)
    factor = side.spread(scale).astype(old.dtype.numpy)
    is_lost = np.count_nonzero(np.abs(factor) >= np.finfo(factor.dtype).tiny) != np.count_nonzero(scale)
    try:
        return None if is_lost or old.size * factor.itemsize > room + freed else old.scaled(factor, side.view)
    except InputError:
        return None  # TensorFlow will refuse these weights too, and should get the chance


@rule(op(*LINEAR_OPS - TRANSPOSED)(_activated | _product, const._))
def scale_before(
    build: Builder, root: Node, options: Options, product: Node, addition: Node | None, relu: Node | None
) -> Node | None:
    """`relu(x * s + b)` is `relu(x + b / s) * s` if s is positive, and the weights take a scale of their input."""
    if (linear := read_linear(root)) is None:
        return None
    found = [read_step(node, linear.before.rank) for node in (product, addition) if node]
    steps = [step for step in found if step and _fits(step, linear.before) and shapes.fits(step.shape, step.source)]
    if len(steps) < len(found) or (scale := steps[0].scale) is None or not (scale > 0 if relu else scale).all():
        return None
    # Without its half, neither a converter nor a back end would know a GELU. Naming it only here spares an import.
    if not steps[0].shape and scale == 0.5 and optihost.composites.Gelu.at(product.output):
        return None
    x = steps[0].source
    if addition:
        old = np.asarray(steps[1].shift)
        new = np.asarray(old / scale).astype(x.dtype.numpy)
        if not (np.abs(new * scale - old) <= 2.0**-8 * np.abs(old)).all() or np.abs(new).max() >= _LARGEST_SHIFT:
            return None
        x = build.AddV2(x, new)
    weights = _scaled(linear.weights, linear.before, scale, _freed_bytes(steps[:1]), options)
    return None if weights is None else build.copy(root, [build.copy(relu, [x]) if relu else x, weights])


_apply_rules = rules(scale_before)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    with np.errstate(all="ignore"):
        fold_following(graph, options, lambda steps: True, needs_scale=False)
        _apply_rules(graph, item, options)

"""Places the changed axes in the result of a reshape, and rewrites a shape that spells out their old sizes."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing.change import (
    Axes,
    Layout,
    Misfit,
    Part,
    elements_of,
    is_open,
    layout,
    new_size,
    parts_of,
    sizes_of,
)
from optihost.models.surgery.resizing.step import Step, rule
from optihost.ops.traits import Trait

_UNCLEAR = "has a shape in which it is not clear where the changed size belongs"


def size_of(step: Step, x: Value, axis: int, like: Value) -> Value:
    """The size of an axis when the graph runs, in the type of `like`."""
    build = step.node.graph.builder(step.node)
    return build.StridedSlice(build.Shape(x, out_type=like.dtype), [axis], [axis + 1], [1], shrink_axis_mask=1)


def set_elements(step: Step, index: int, changed: Mapping[int, int | Value]) -> None:
    """Put numbers or scalars at some positions of an input that is a list of sizes."""
    build, given = step.node.graph.builder(step.node), step.inputs[index]
    known, elements = step.numbers(given), list[Any]()
    for position, number in enumerate(known):
        if position in changed:
            elements.append(changed[position])
        elif is_open(number) or position in step.followed(given):
            elements.append(build.StridedSlice(given, [position], [position + 1], [1], shrink_axis_mask=1))
        else:
            elements.append(number)
    is_constant = all(isinstance(each, int) for each in elements)
    step.set_input(index, build.constant(elements, given.dtype) if is_constant else build.Pack(elements, T=given.dtype))


def is_layer_norm(node: Node) -> bool:
    """tf-keras writes a layer norm as a batch norm in training mode, with one channel for each row."""
    if not (node.has(Trait.BATCH_NORM) and node.attrs.get("is_training") and node.attrs["data_format"] == "NCHW"):
        return False
    return node.inputs[0].node.op == "Reshape" and not any(value.users for value in node.outputs[1:])


@rule("ExpandDims")
def _expand(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    [at] = step.listed_axes(step.inputs[1], len(axes) + 1)
    return (*axes[:at], (), *axes[at:])


@rule("Squeeze")
def _squeeze(step: Step) -> Axes:
    x, axes, given = step.inputs[0], step.axes(step.inputs[0]), step.attrs["squeeze_dims"]
    dropped = step.listed_axes(given, len(axes)) or [axis for axis, size in enumerate(step.old(x)) if size == 1]
    step.needs_fixed(*(axes[axis] for axis in dropped))
    if dropped and not given and any(axes):  # a changed axis stays, even at the size 1
        step.node.graph.update(step.node, attrs={"squeeze_dims": dropped})
    return tuple(factors for axis, factors in enumerate(axes) if axis not in dropped)


@rule("BroadcastTo", sizes=(1,))
def _broadcast_to(step: Step) -> Axes:
    (x, shape), target = step.inputs, step.numbers(step.inputs[1])
    added = len(target) - len(step.axes(x))
    axes = ((),) * added + step.axes(x)
    baked = [axis for axis, factors in enumerate(axes) if factors and axis not in step.followed(shape)]
    step.needs_fixed(*(axes[axis] for axis in baked if target[axis] != step.old(x)[axis - added]))
    if baked:
        set_elements(step, 1, {axis: size_of(step, x, axis - added, shape) for axis in baked})
    return tuple(factors or step.filled(axis) for axis, factors in enumerate(axes))


@rule("Reshape", sizes=(1,))
def _reshape(step: Step) -> Axes:
    x, shape = step.inputs
    if not step.trace(x).axes and not step.trace(shape).is_measured:
        return ()
    old, spans, count = step.old(step.node.output), list[tuple[Part, int]](), 1
    for factors, size in zip(step.axes(x), step.old(x), strict=True):
        for factor in factors or (size,):
            if isinstance(factor, Part):
                spans.append((factor, count))
            count *= factor if isinstance(factor, int) else factor.old
    if count != math.prod(old) or not count:
        raise Misfit(step.node, "may have the old size in its shape, and its input's shape is not known")
    bounds = list(itertools.pairwise(itertools.accumulate(old, operator.mul, initial=1)))
    places = [_place(step, part, outer, bounds) for part, outer in spans]
    if None not in places:
        axes = tuple(
            _merged([span for span, place in zip(spans, places, strict=True) if place == axis], *bound)
            for axis, bound in enumerate(bounds)
        )
        if _fit_shape(step, axes):
            return axes
    return _as_computed(step, spans, bounds)


def _place(step: Step, part: Part, outer: int, bounds: list[tuple[int, int]]) -> int | None:
    """The axis of the result that holds all of a part, with `outer` elements outside it. None if it is split."""
    found = [axis for axis, (low, high) in enumerate(bounds) if outer % low == 0 and high % (outer * part.old) == 0]
    if len(found) < 2:
        return next(iter(found), None)
    # A size of 1 fits at several axes. Each keeps the order of the elements, and the ops that follow are checked for it.
    shape = step.inputs[1]
    computed = [axis for axis in found if axis in step.followed(shape)]
    rows = [1] if 1 in found and any(map(is_layer_norm, step.node.users)) else []
    ones = [axis for axis in found if bounds[axis][0] == bounds[axis][1]]
    inferred = [axis for axis in found if step.numbers(shape)[axis] == -1]
    if not (computed or rows or part.is_first) and len(ones) > 1:
        raise Misfit(step.node, _UNCLEAR)  # a batch comes first, and nothing says where any other axis does
    return (computed or rows or ones or inferred or found)[0]


def _merged(spans: list[tuple[Part, int]], low: int, high: int) -> Layout:
    factors: list[Part | int] = []
    for part, outer in spans:
        factors += [outer // low, part]
        low = outer * part.old
    return layout([*factors, high // low])


def _fit_shape(step: Step, axes: Axes) -> bool:
    """Have the shape give these axes. Returns False if it computes sizes that say otherwise."""
    shape, old = step.inputs[1], step.old(step.node.output)
    wanted = tuple(new_size(factors) if factors else size for factors, size in zip(axes, old, strict=True))
    if sizes_of(step.node.output) == wanted:
        return True
    target, followed, now = step.numbers(shape), step.followed(shape), elements_of(shape) or ()
    wrong = [axis for axis in followed if now[axis] != wanted[axis]]
    if wrong and math.prod(size or 0 for size in now) == math.prod(wanted):
        return False
    if any(not axes[axis] for axis in wrong):
        return False
    stale = [axis for axis, factors in enumerate(axes) if factors and now[axis] != wanted[axis]]
    # One size is left for the op to work out: the one that nothing else can give, or else the only one that is needed.
    unknown = [axis for axis, size in enumerate(wanted) if is_open(size) and (axis in stale or target[axis] == -1)]
    unknown += [
        axis for axis in stale if axis not in unknown and not all(_home(step, part) for part in parts_of(axes[axis]))
    ]
    if len(unknown) > 1:
        raise Misfit(step.node, _UNCLEAR)
    # Beside an open size, which may be 0, neither the op nor inference can work one out.
    left = unknown or stale[: len(stale) == 1 and not any(map(is_open, wanted))]
    changed: dict[int, int | Value] = {axis: old[axis] for axis, size in enumerate(target) if size == -1}
    changed |= {axis: _product(step, axes[axis]) for axis in stale if axis not in left}
    set_elements(step, 1, changed | dict.fromkeys(left, -1))
    return True


def _home(step: Step, part: Part) -> tuple[Value, int] | None:
    """A tensor from whose shape the node can read the size of a part."""
    x = step.inputs[0]
    if (part,) in step.axes(x):
        return x, step.axes(x).index((part,))
    return None if step.node.loop_depth else part.homes.get(step.node.function)


def _product(step: Step, factors: Layout) -> Value:
    sizes: list[Any] = [
        size_of(step, *home, step.inputs[1]) for part in parts_of(factors) if (home := _home(step, part))
    ]
    sizes += [factor for factor in factors if isinstance(factor, int)]
    product: Value = functools.reduce(step.node.graph.builder(step.node).Mul, sizes)
    return product


def _as_computed(step: Step, spans: list[tuple[Part, int]], bounds: list[tuple[int, int]]) -> Axes:
    """The model's own shape decides, if it has followed the change at axes that hold the parts, and at no others."""
    old, new = step.old(step.node.output), sizes_of(step.node.output)
    if step.is_batch or new is None or math.prod(new) != math.prod(step.new(step.inputs[0])):
        raise Misfit(step.node, _UNCLEAR)
    changed = [bound for bound, before, after in zip(bounds, old, new, strict=True) if before != after]
    meetings = [[max(low, outer) < min(high, outer * part.old) for low, high in changed] for part, outer in spans]
    if not all(map(any, meetings)) or not all(map(any, zip(*meetings, strict=True))):
        raise Misfit(step.node, _UNCLEAR)
    return tuple(map(step.resized, range(len(old))))

"""Fold an inference batch norm into the linear op before it, or else into one multiply and one add.

With `scale = gamma / sqrt(variance + epsilon)`, a batch norm is `x * scale + (beta - mean * scale)`, and a linear op takes
the scale into its weights and the rest into its bias.

It takes the FusedBatchNorm ops, BatchNormWithGlobalNormalization, and the decomposed forms `x * scale + shift` and
`(x - mean) * scale + beta` once `fold_constants` has computed their vectors. A batch norm stays if it is in training
mode or its statistics are read.

Before:
    x = Placeholder(dtype=float32, shape=<?, 4, 4, 1>)
    conv = Conv2D(x, float32[1, 1, 1, 2]{1.0, 2.0}, strides=[1, 1, 1, 1], padding="SAME")
    gamma = Const(float32[2]{2.0, 3.0})
    beta = Const(float32[2]{0.5, 1.0})
    mean = Const(float32[2]{1.0, 0.0})
    variance = Const(float32[2]{4.0, 1.0})
    norm = FusedBatchNormV3(conv, gamma, beta, mean, variance, epsilon=0.0, is_training=false)
    y = Relu(norm)
After:
    x = Placeholder(dtype=float32, shape=<?, 4, 4, 1>)
    conv = Conv2D(x, float32[1, 1, 1, 2]{1.0, 6.0}, strides=[1, 1, 1, 1], padding="SAME")
    norm = BiasAdd(conv, float32[2]{-0.5, 1.0})
    y = Relu(norm)
"""

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, Trait, Value, shapes
from optihost.patterns import const, op, rule, rules, var

from ..reading.steps import SCALES, Step, narrowed, read_step
from .fold_affine import Options, fold_following

_scaled = op(*SCALES)
BATCH_NORM = op(Trait.BATCH_NORM)(var.x, ...) | op(Trait.ADD, "BiasAdd", "Sub")(
    _scaled(_scaled(var.x - const.mean, const.inverse), const.gamma).optional(), const.beta
)

_MAX_DEVIATIONS = 64
"""How far from zero a scaled mean may be. Beyond that, subtracting it first is what keeps the precision."""
_MAX_SHIFT = 1024
"""For a fused batch norm. A larger shift cancels most of the product, and the digits of the result with it."""
_SMALLEST_BETA = 2.0**-14
"""Relative to the scaled mean. A smaller term is a guard, which regrouping would round away."""


def _has_batch_norm(steps: list[Step]) -> bool:
    """Whether a scale for each channel is followed by a shift."""
    scales = [index for index, step in enumerate(steps) if step.scale is not None and step.shape]
    return bool(scales) and any(step.shift is not None for step in steps[scales[0] :])


@rule(BATCH_NORM)
def multiply_and_add(build: Builder, root: Node, options: Options, x: Value) -> Value | None:
    """Without a linear op before it, a batch norm is still only `x * scale + shift`."""
    # In a half type the two ops would round more than the batch norm did.
    steps = _steps_between(x, root) if x.dtype in (DType.float32, DType.float64) else []
    scale, shift, centre = None, None, None
    for step in steps:
        centre, (scale, shift) = shift, step.after(scale, shift)
    if scale is None or shift is None or not _keeps_digits(steps, centre):
        return None
    factor, addend = narrowed(scale, x.dtype), narrowed(shift, x.dtype)
    if factor is None or addend is None or ((np.abs(factor) < np.finfo(np.float32).tiny) & (scale != 0)).any():
        return None
    constants = [value for step in steps for value in step.constants]
    freed = [v.tensor.stored_bytes for v in set(constants) if v.tensor and v.node.use_count == constants.count(v)]
    if len(steps) + len(freed) < 4 or factor.nbytes + addend.nbytes - sum(freed) > options.max_growth:
        return None
    shape = steps[0].shape
    factor, addend = (np.broadcast_to(part.reshape(-1, *_trimmed(shape)[1:]), shape) for part in (factor, addend))
    return build.AddV2(build.Mul(x, factor), addend)


def _steps_between(x: Value, root: Node) -> list[Step]:
    """The steps from x to the root, if all of their constants are vectors along one axis of a batch."""
    steps, value, shape = list[Step](), root.output, x.shape or ()
    while value != x and (step := read_step(value.node, len(shape))):
        steps, value = [step, *steps], step.source
    axes = {_trimmed(step.shape) for step in steps}
    if value != x or len(axes) != 1 or any(len(step.shape) > len(shape) for step in steps):
        return []
    if len(steps) == 1:
        return steps if shapes.same(shape[steps[0].axis :][:1], steps[0].shape[:1]) else []
    [vector] = axes
    return steps if len(vector) < len(shape) and sum(size > 1 for size in vector) == 1 else []


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def _keeps_digits(steps: list[Step], centre: Array | None) -> bool:
    """Whether the scaled mean, which is `centre`, and the last shift may be added to each other first."""
    last = np.abs(np.asarray(steps[-1].shift))
    if centre is None:
        return bool(last.max() <= _MAX_SHIFT)
    is_guard = (last != 0) & (last < _SMALLEST_BETA * np.abs(centre))
    return bool(np.abs(centre).max() <= _MAX_DEVIATIONS) and not is_guard.any()


_apply_rules = rules(multiply_and_add)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    with np.errstate(all="ignore"):
        fold_following(graph, options, _has_batch_norm, needs_scale=True)
        _apply_rules(graph, item, options)

"""Fold an inference batch norm into the linear op before it, or else into one multiply and one add.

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

from dataclasses import dataclass

import numpy as np

from optihost import DType, Graph, Node

from ..schedule import scheduled
from ._folding import fold_chains
from ._steps import (
    BATCH_NORMS,
    SCALES,
    Step,
    combine,
    narrowed,
    read_step,
    sole_user,
    stored_bytes,
    with_constant_operand,
)

_MAX_DEVIATIONS = 64
"""How far from zero a scaled mean may be. Beyond that, subtracting it first is what keeps the precision."""
_MAX_SHIFT = 1024
"""For a fused batch norm. A larger shift cancels most of the product, and the digits of the result with it."""
_SMALLEST_BETA = 2.0**-14
"""Relative to the scaled mean. A smaller term is a guard, which regrouping would round away."""


@dataclass(frozen=True)
class Options:
    max_growth: int = 1024
    """How many bytes a fold may add, net of the constants that it frees."""


optihost_describe = scheduled(__name__, options=Options)


def optihost_optimize(graph: Graph, options: Options) -> None:
    fold_chains(graph, "into_linear", options.max_growth, _has_batch_norm)
    subtractions, _ = with_constant_operand(graph, "Sub")
    if len(subtractions):
        subtractions = subtractions[np.isin(subtractions, with_constant_operand(graph, *SCALES)[1])]
    with np.errstate(all="ignore"):
        for node in (*graph.nodes(*BATCH_NORMS), *map(graph.node, subtractions)):
            # In a half type the two ops would round more than the batch norm did.
            if node.is_alive and node.output.dtype in (DType.float32, DType.float64):
                _multiply_and_add(_fused(node) if node.op in BATCH_NORMS else _decomposed(node), options.max_growth)


def _has_batch_norm(steps: list[Step]) -> bool:
    """Whether a scale for each channel is followed by a shift."""
    scales = [index for index, step in enumerate(steps) if step.scale is not None and step.shape]
    return bool(scales) and any(step.shift is not None for step in steps[scales[0] :])


def _fused(node: Node) -> list[Step]:
    shape = None if node.attrs.get("is_training") else node.inputs[0].shape
    step = read_step(node, len(shape)) if shape else None
    if not (shape and step and step.axis and shape[step.axis] == step.shape[0]):
        return []
    return [step] if np.abs(np.asarray(step.shift)).max() <= _MAX_SHIFT else []


def _decomposed(node: Node) -> list[Step]:
    """The steps of `(x - mean) * inverse * gamma + beta`, with one or two scales and all along one axis of a batch."""
    first = read_step(node, None)
    if first is None or first.scale is not None or sum(size > 1 for size in first.shape) != 1:
        return []
    steps, rank = [first], first.source.fact.rank
    while len(steps) < 4 and (len(steps) == 1 or steps[-1].shift is None) and (user := sole_user(steps[-1].node)):
        step = read_step(user, rank)
        if step is None or _trimmed(step.shape) != _trimmed(first.shape):
            return []
        steps.append(step)
    beta = steps[-1].shift
    if len(steps) < 3 or beta is None or steps[-1].scale is not None or (rank or 0) <= len(_trimmed(first.shape)):
        return []
    centre = np.abs(np.asarray(combine(steps[:-1])[1]))
    is_safe = centre.max() <= _MAX_DEVIATIONS and not ((beta != 0) & (np.abs(beta) < _SMALLEST_BETA * centre)).any()
    return steps if is_safe and all(len(step.shape) <= (rank or 0) for step in steps) else []


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def _multiply_and_add(steps: list[Step], max_growth: int) -> None:
    scale, shift = combine(steps)
    if scale is None or shift is None:
        return
    root, dtype = steps[-1].node, steps[0].source.dtype.numpy
    constants = [value for step in steps for value in step.constants]
    freed = {value for value in constants if value.node.use_count == constants.count(value)}
    factor, addend = narrowed(scale, dtype), narrowed(shift, dtype)
    if factor is None or addend is None or ((np.abs(factor) < np.finfo(np.float32).tiny) & (scale != 0)).any():
        return
    growth = factor.nbytes + addend.nbytes - sum(map(stored_bytes, freed))
    if len(steps) + len(freed) < 4 or growth > max_growth:
        return
    build, shape = root.graph.builder(root), steps[0].shape
    factor, addend = (np.broadcast_to(part.reshape(-1, *_trimmed(shape)[1:]), shape) for part in (factor, addend))
    root.graph.replace(root, build.AddV2(build.Mul(steps[0].source, factor), addend), rule="multiply_and_add")
    build.discard()

"""Turn SpaceToBatchND, a convolution and BatchToSpaceND into one dilated convolution.

A bias, a batch norm or an activation may stand in between. The input's height and width must be known, so pin them
with `--input-shape` if they are not. Depthwise and 3-D convolutions stay, because TensorFlow's CPU kernels for those
do not dilate. It does not run for the default target, because OpenCV ignores `dilations` without a word.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 1>)
    spread = SpaceToBatchND(x, [2, 2], int32[2, 2]{1, 1, 1, 1})
    conv = Conv2D(spread, float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="VALID")
    y = BatchToSpaceND(conv, [2, 2], int32[2, 2]{0, 0, 0, 0})
After:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 1>)
    w = Const(float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0})
    y = Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME", dilations=[1, 2, 2, 1])
"""

import math
from typing import Any

from optihost import Builder, Item, Node, Trait, Value
from optihost.patterns import const, op, rule, rules, var

from ..reading.operands import sole_user
from ..reading.steps import read_step
from ._padding import has_finite_weights, own_padding, read_pairs, same_padding, spans

_MAX_NODES = 12


@rule(op.BatchToSpaceND(var.last, const._, var.crops))
def dilate_convolution(build: Builder, item: Item, last: Value, crops: Value, root: Node) -> Value | None:
    """Convolving each phase of an image by itself is convolving the whole with holes in the kernel."""
    path = _path_from_batches(last)
    convs = [node for node, _ in path if node.op == "Conv2D"]
    if item.trainable or len(convs) != 1 or not has_finite_weights(convs[0]):
        return None  # not every CPU build has the gradient of a dilated convolution
    [conv], (x, block, amounts) = convs, path[0][0].inputs
    rates, shape, covered = block.fact.ints, x.shape, spans(conv)
    if not rates or min(rates) < 1 or rates != root.inputs[1].fact.ints or not shape or len(shape) != len(rates) + 2:
        return None
    if not covered or conv.attrs["data_format"] != "NHWC" or max(*conv.attrs["strides"], *conv.attrs["dilations"]) > 1:
        return None
    added, cropped, own = read_pairs(amounts, len(rates)), read_pairs(crops, len(rates)), own_padding(conv, covered)
    ops = [node.op for node, _ in path]
    # A 1-D convolution is a 2-D one of height 1, between an ExpandDims and a Squeeze.
    lift = 2 - len(rates)
    if not (added and cropped and own) or lift < 0 or ops[1 : 2 + lift] != ["ExpandDims"] * lift + ["Conv2D"]:
        return None
    if {ops.count("ExpandDims"), ops.count("Squeeze")} != {lift} or (lift and (covered[1], own[1]) != (1, (0, 0))):
        return None
    total = [(0, 0)]
    axes = zip(shape[1:], rates, covered[1 + lift :], added, own[1 + lift :], cropped, strict=False)
    for size, rate, span, pad, inner, crop in axes:
        before, after = (pad[end] + rate * inner[end] - crop[end] for end in (0, 1))
        if not isinstance(size, int) or (size + sum(pad)) % rate or min(before, after) < 0:
            return None
        if size < 1 or size + before + after <= (span - 1) * rate:
            return None
        total.append((before, after))
    total.append((0, 0))
    dilated = [(span - 1) * rate + 1 for span, rate in zip(covered[1 + lift : 3], rates, strict=True)]
    is_same = total == same_padding([1, *dilated, 1])
    result = build.Pad(x, total) if not is_same and any(map(any, total)) else x
    attrs: dict[str, Any] = {"padding": "SAME" if is_same else "VALID", "dilations": [1, *[1] * lift, *rates, 1]}
    attrs |= {"explicit_paddings": []} if conv.attrs["explicit_paddings"] else {}
    for node, source in path[1:]:
        inputs = [result if value == source else value for value in node.inputs]
        result = (build.copy(node, inputs, **attrs) if node == conv else build.copy(node, inputs)).output
    return result


def _path_from_batches(value: Value) -> list[tuple[Node, Value]]:
    """The nodes from a SpaceToBatchND to this value, each with the input that the path enters it by."""
    path: list[tuple[Node, Value]] = []
    for _ in range(_MAX_NODES):
        node = value.node
        if value.port or sole_user(node) is None or not node.is_pure or not node.inputs:
            break
        source = node.inputs[0]
        if node.op == "SpaceToBatchND" and len(node.inputs) == 3:
            return [(node, source), *path]
        if node.op in ("ExpandDims", "Squeeze"):
            axes = node.inputs[-1].fact.ints if node.op == "ExpandDims" else node.attrs["squeeze_dims"]
            if axes not in ((1,), (-3,)):
                break
        elif node.op != "Conv2D" and not node.has(Trait.ACTIVATION):
            rank = value.fact.rank
            step = read_step(node, rank)
            if step is None or math.prod(step.shape[:-1]) != 1 or step.axis not in (None, -1):
                break
            source = step.source
            if source.fact.rank != rank:
                break
        path.insert(0, (node, source))
        value = source
    return []


optihost_optimize = rules(dilate_convolution)

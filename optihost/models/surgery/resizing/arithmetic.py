"""How elementwise ops, reductions, products and the ops that make or measure tensors treat a changed axis."""

import math
from collections.abc import Hashable, Sequence

from optihost.ir.graph.handles import Value
from optihost.models.surgery.resizing.change import Axes, Doubt, Misfit, is_open, new_size, old_size
from optihost.models.surgery.resizing.counts import note_total
from optihost.models.surgery.resizing.step import Step, rule
from optihost.ops.equations import Equation
from optihost.ops.traits import Trait

_LAST_AXES = {
    **dict.fromkeys(("LRN", "FakeQuantWithMinMaxVarsPerChannel", "HSVToRGB", "RGBToHSV", "AdjustHue"), 1),
    **dict.fromkeys(("AdjustSaturation", "FFT", "IFFT", "RFFT", "IRFFT", "Mfcc", "TopKV2"), 1),
    **dict.fromkeys(("FFT2D", "IFFT2D", "RFFT2D", "IRFFT2D", "Cholesky", "MatrixInverse"), 2),
    "AdjustContrastv2": 3,
}
"""Ops that work on so many last axes of their first input, and treat each place along the others by itself."""
_BY_ROW = {
    **dict.fromkeys(("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "InTopK", "InTopKV2"), 2),
    **dict.fromkeys(("CombinedNonMaxSuppression", "LowerBound", "UpperBound", "ReverseSequence"), 2),
    **dict.fromkeys(("ParseExample", "ParseExampleV2", "Multinomial"), 1),
}
"""Ops that take one row from each of so many first inputs, and give one row of each output."""


@rule(Trait.ELEMENTWISE, "ApproximateEqual", "ClipByValue", "StringJoin", "RegexFullMatch", "RegexReplace")
def _elementwise(step: Step) -> Axes:
    return step.broadcast(step.inputs)


@rule(Trait.IDENTITY, Trait.DEBUG, Trait.ENTER, Trait.EXIT, Trait.NEXT_ITERATION, "ZerosLike", "OnesLike", "LoopCond")
@rule("DeepCopy", "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "DecodeBase64", "EncodeBase64")
def _like_first(step: Step) -> Axes:
    return step.trace(step.inputs[0]).axes


@rule("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def _rounded(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    if not step.attrs["range_given"]:
        step.acts_along(*axes)
    if step.attrs["axis"] != -1:
        step.needs_fixed(axes[step.attrs["axis"]])
    return axes


@rule("IdentityN")
def _like_each(step: Step) -> list[Axes]:
    return [step.trace(value).axes for value in step.inputs]


@rule("Switch")
def _switch(step: Step) -> list[Axes]:
    return [_like_first(step)] * 2


@rule("Merge")
def _merge(step: Step) -> Axes:
    entering = [value for value in step.inputs if not value.node.has(Trait.NEXT_ITERATION)]
    rank = len(step.broadcast(entering))
    return tuple(map(step.meet([(x, range(rank)) for x in entering], broadcasts=False).__getitem__, range(rank)))


@rule("EnsureShape")
def _ensured(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    step.needs_fixed(*(each for each, size in zip(axes, step.attrs["shape"].dims or (), strict=False) if size))
    return axes


@rule("Select")
def _select(step: Step) -> Axes:
    """A condition that is a vector chooses whole rows."""
    rank = len(step.axes(step.inputs[1]))
    met = step.meet([(value, range(len(step.axes(value)))) for value in step.inputs], broadcasts=False)
    return tuple(met[axis] for axis in range(rank))


@rule("BiasAdd")
def _bias(step: Step) -> Axes:
    x, bias = step.inputs
    labels = range(len(step.axes(x)))
    channels = labels[1 if step.attrs["data_format"] == "NCHW" else -1]
    return tuple(map(step.meet([(x, labels), (bias, [channels])], broadcasts=False).__getitem__, labels))


@rule("LookupTableFindV2")
def _lookup(step: Step) -> Axes:
    _, keys, default = step.inputs
    step.needs_fixed(*step.axes(default))
    return (*step.axes(keys), *step.axes(default))


@rule("OneHot", sizes=(1,))
def _one_hot(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    at = step.attrs["axis"] % (len(axes) + 1)
    return (*axes[:at], step.resized(at), *axes[at:])


@rule(*_LAST_AXES)
def _over_last_axes(step: Step) -> list[Axes]:
    axes, count = step.axes(step.inputs[0]), _LAST_AXES[step.node.op]
    step.needs_fixed(*axes[-count:], *(each for value in step.inputs[1:] for each in step.trace(value).axes))
    return [axes] * len(step.node.outputs)


@rule(*_BY_ROW)
def _by_row(step: Step) -> list[Axes]:
    attrs, count = step.attrs, _BY_ROW[step.node.op]
    if attrs.get("sparse_types") or attrs.get("ragged_value_types") or attrs.get("batch_dim"):
        raise Doubt(step.node, "is not known to work with another size")
    for index, value in enumerate(step.inputs):
        step.needs_fixed(*step.trace(value).axes[index < count :])
    rows = step.meet([(x, range(len(step.axes(x)))) for x in step.inputs[:count]], broadcasts=False)
    return [(rows.get(0, ()), *[()] * (len(step.new(value)) - 1)) for value in step.node.outputs]


@rule("Softmax", "LogSoftmax", "MatrixBandPart")
def _along_last(step: Step) -> Axes:
    axes = step.axes(step.inputs[0])
    step.acts_along(*axes[-2 if step.node.op == "MatrixBandPart" else -1 :])
    if step.node.op in ("Softmax", "LogSoftmax") and axes[-1]:
        step.growth = -1
    if any(step.numbers(width)[0] > 1 and not step.followed(width) for width in step.inputs[1:]):
        step.needs_fixed(*axes[-2:])
    return axes


@rule("Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2")
def _along_listed(step: Step) -> Axes:
    x, axes = step.inputs[0], step.axes(step.inputs[0])
    along = [axes[axis] for axis in step.listed_axes(step.inputs[1], len(axes))]
    step.acts_along(*along)
    if step.node.op == "Cumsum":
        note_total(step, x, along, old_size(along[0]))
    return axes


@rule(Trait.REDUCTION, "ArgMax", "ArgMin", "EuclideanNorm", "ReduceJoin", "L2Loss")
def _reduction(step: Step) -> Axes:
    x, axes = step.inputs[0], step.axes(step.inputs[0])
    reduced = step.listed_axes(step.inputs[1], len(axes)) if step.inputs[1:] else range(len(axes))
    combined = [axes[axis] for axis in reduced]
    step.acts_along(*combined)
    if any(combined) and step.node.op not in ("All", "Any", "Max", "Min"):
        note_total(step, x, combined, math.prod(step.old(x)[axis] for axis in reduced))
    keeps = step.attrs.get("keep_dims")
    return tuple(() if axis in reduced else each for axis, each in enumerate(axes) if keeps or axis not in reduced)


def _contracted(step: Step, operands: list[tuple[Value, Sequence[Hashable]]], result: Sequence[Hashable]) -> Axes:
    met = step.meet(operands, broadcasts=True)
    for value, labels in operands:
        # Only the axes of an ellipsis, which have numbers for labels, broadcast.
        for label, own, size in zip(labels, step.axes(value), step.new(value), strict=True):
            if met[label] and not own and isinstance(label, str) and size == 1:
                raise Misfit(step.node, "has another operand of the old size")
    summed = [factors for label, factors in met.items() if label not in result]
    step.acts_along(*summed)
    for value, _ in reversed(operands):
        note_total(step, value, summed, math.prod(map(old_size, summed)))
    return tuple(met[label] for label in result)


@rule(Trait.PRODUCT, "_FusedMatMul", "SparseMatMul")
def _product(step: Step) -> Axes:
    operands: list[tuple[Value, Sequence[Hashable]]] = []
    flags = (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))
    for value, labels, names in zip(step.inputs, ("ik", "kj"), flags, strict=False):
        matrix = labels[::-1] if any(map(step.attrs.get, names)) else labels
        operands.append((value, [*range(2 - len(step.axes(value)), 0), *matrix]))
    axes = _contracted(step, operands, [*range(2 - max(len(labels) for _, labels in operands), 0), *"ij"])
    if step.inputs[2:]:
        step.needs_fixed(axes[-1])
    return axes


@rule("Einsum")
def _einsum(step: Step) -> Axes:
    labelled = Equation.of(step.attrs).expanded([len(step.old(value)) for value in step.inputs])
    return _contracted(step, list(zip(step.inputs, labelled, strict=False)), labelled[-1])


@rule("Shape", "ShapeN", "Size", "Rank")
def _measure(step: Step) -> Axes:
    for value in step.inputs:
        for factors, size in zip(step.axes(value), step.new(value), strict=True):
            if factors and is_open(size) and size != new_size(factors):
                raise Doubt(step.node, "measures a tensor whose shape is not known")
    return ()


@rule("Fill", "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", sizes=(0,))
@rule(
    "StatelessRandomUniform", "StatelessRandomUniformV2", "StatelessRandomNormal", "StatelessRandomNormalV2", sizes=(0,)
)
def _fill(step: Step) -> Axes:
    return tuple(map(step.filled, range(len(step.old(step.node.output)))))


@rule("Range", "LinSpace", sizes=(0, 1, 2))
def _range(step: Step) -> Axes:
    places = step.resized(0)
    note_total(step, step.node.output, [places], old_size(places))
    return (places,)


@rule("BroadcastArgs", "ListDiff", "DynamicStitch", "InvertPermutation", "DataFormatVecPermute")
def _on_sizes(step: Step) -> Axes:
    if any(step.trace(value).axes for value in step.inputs):
        raise Doubt(step.node, "is not known to work with another size")
    return ()

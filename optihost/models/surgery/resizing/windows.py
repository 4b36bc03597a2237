"""How convolutions, pools, batch norms and the other ops on images treat a changed axis."""

import math

import numpy as np

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing.change import Axes, Doubt, Layout, Misfit, layout, new_size, sizes_of
from optihost.models.surgery.resizing.counts import constant_of
from optihost.models.surgery.resizing.reshapes import is_layer_norm, set_elements, size_of
from optihost.models.surgery.resizing.step import Step, rule
from optihost.ops.traits import Trait

WINDOWS = ("_FusedConv2D", "_FusedDepthwiseConv2dNative", "Dilation2D", "ExtractImagePatches")
"""The ops that slide a window over an image, beside convolutions and pools."""
_USUAL_WINDOW, _FEW_PLACES = 3, 8
"""A pool with a wider window that leaves so few places may be an adaptive one, whose window is a share of the old size."""


def _channels(step: Step, axes: Axes) -> int:
    return 1 if step.attrs.get("data_format", "NHWC").startswith("NC") else len(axes) - 1


def _image(step: Step, index: int = 0) -> tuple[Axes, list[int]]:
    """The axes of the input that is an image, and which are spatial. Its channels and the other inputs cannot change."""
    axes = step.axes(step.inputs[index])
    channels, others = _channels(step, axes), step.inputs[:index] + step.inputs[index + 1 :]
    step.needs_fixed(*(factors for value in others for factors in step.trace(value).axes))
    if not step.node.has(Trait.POOL) and not step.node.op.startswith("Resize"):
        step.needs_fixed(axes[channels])
    return axes, [axis for axis in range(1, len(axes)) if axis != channels]


@rule(Trait.CONVOLUTION, Trait.POOL, *WINDOWS)
def _window(step: Step) -> Axes:
    axes, spatial = _image(step)
    if step.attrs.get("ksize", (0,) * len(axes))[_channels(step, axes)] != 1:
        step.needs_fixed(axes[_channels(step, axes)])
    for axis in spatial:
        is_wide = not step.inputs[1:] and max(window_size(step, axis), step.attrs["strides"][axis]) > _USUAL_WINDOW
        is_sliding = step.attrs["strides"][axis] == 1 and step.attrs["padding"] == "SAME"
        if is_wide and not is_sliding and step.old(step.node.outputs[0])[axis] <= _FEW_PLACES:
            step.needs_fixed(axes[axis])
    return tuple(step.resized(axis, each) if axis in spatial and each else each for axis, each in enumerate(axes))


def window_size(step: Step, axis: int) -> int:
    """How many places along a spatial axis one window of a convolution or a pool spans."""
    attrs = step.attrs
    if sizes := attrs.get("ksize") or attrs.get("ksizes"):
        taps = sizes[axis]
    else:
        taps = step.new(step.inputs[1])[axis - (2 if _channels(step, step.axes(step.inputs[0])) == 1 else 1)]
    rates = attrs.get("dilations") or attrs.get("rates")
    return int((taps - 1) * (rates[axis] if rates else 1) + 1)


@rule("MaxPoolWithArgmax")
def _pool_with_positions(step: Step) -> list[Axes]:
    """A position is counted through the whole image, so whatever decodes it needs the old sizes."""
    axes = _window(step)
    if step.node.outputs[1].users:
        step.needs_fixed(*axes[not step.attrs["include_batch_in_index"] :])
    return [axes] * 2


def _sized_by(step: Step, axes: Axes, spatial: list[int], followed: list[bool]) -> Axes:
    """The axes of a result whose spatial sizes an input gives. A constant may be a fixed size or a multiple of the old."""
    result = list(axes)
    for axis, has_followed in zip(spatial, followed, strict=True):
        step.acts_along(axes[axis])
        if not has_followed:
            step.needs_fixed(axes[axis])
        result[axis] = step.resized(axis, axes[axis])
    return tuple(result)


@rule("ResizeArea", "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor", sizes=(1,))
def _resize(step: Step) -> Axes:
    (axes, spatial), (x, size) = _image(step), step.inputs
    followed, grown = step.followed(size), {}
    for at, axis in enumerate(spatial):
        if axes[axis] and at not in followed and not step.is_batch:
            factor, rest = divmod(step.old(step.node.output)[axis], step.old(x)[axis])
            if factor > 1 and not rest and _meets_changed_size(step, axis):
                grown[at] = _grown(step, x, size, axis, factor)
    if grown:
        set_elements(step, 1, grown)
    return _sized_by(step, axes, spatial, [at in followed or at in grown for at in (0, 1)])


def _meets_changed_size(step: Step, axis: int) -> bool:
    """Whether the result is joined to an image whose size has changed, as in a U-Net. Then its own is no fixed one."""
    old = step.old(step.node.output)

    def is_alike(value: Value) -> bool:
        sizes = step.old_if_known(value) or ()
        return len(sizes) == len(old) and sizes[axis] == old[axis]

    def keeps_size(node: Node) -> bool:
        return node.has(Trait.ELEMENTWISE | Trait.IDENTITY | Trait.CONVOLUTION | Trait.BATCH_NORM | Trait.CONCAT)

    later = closure(
        [step.node],
        lambda node: (
            user for user in node.users if (keeps_size(user) or user.op == "BiasAdd") and is_alike(user.outputs[0])
        ),
    )
    joined = [x for node in later for x in node.inputs if node != step.node and x.node not in later and is_alike(x)]
    return any((sizes_of(x) or old)[axis] != old[axis] for x in joined)


def _grown(step: Step, x: Value, like: Value, axis: int, factor: int) -> Value:
    """A stored size of the output, which gets `factor` more places for each one more of x.

    The exporter may as well have copied it from an earlier image, so none of that old size may now have another.
    """
    old = step.old(step.node.output)[axis]
    margin = old - step.old(x)[axis] * factor
    earlier, new = step.new_sizes_for(axis, old), step.new(x)[axis] * factor + margin
    # A join fails for a request whose size does not divide. Nothing else would notice one.
    if earlier and step.opens and factor > 1 and not _meets_changed_size(step, axis):
        raise Misfit(step.node, f"gave the size {old} of an earlier image, and an open size may not divide as evenly")
    if earlier - {new}:
        raise Misfit(step.node, f"gave the size {old} of an earlier image, and the new size does not divide as evenly")
    build = step.node.graph.builder(step.node)
    size = build.Mul(size_of(step, x, axis, like), factor)
    return build.AddV2(size, margin) if margin else size


@rule(Trait.TRANSPOSED_CONVOLUTION, sizes=(0,))
def _transposed_convolution(step: Step) -> Axes:
    (axes, spatial), shape = _image(step, 2), step.inputs[0]
    followed, is_whole = step.followed(shape), step.old(shape) == (len(axes),)
    x, places, grown = step.inputs[2], spatial if is_whole else [0, 1], {}
    if axes[0] and is_whole and 0 not in followed:
        grown[0] = size_of(step, x, 0, shape)
    for at, axis in zip(places, spatial, strict=True):
        # The op takes no size but one that its strides reduce to the input's, so this is no fixed size.
        if axes[axis] and at not in followed and not step.is_batch:
            grown[at] = _grown(step, x, shape, axis, step.attrs["strides"][axis])
    if grown:
        set_elements(step, 0, grown)
    return _sized_by(step, axes, spatial, [at in followed or at in grown for at in places])


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "BatchNormWithGlobalNormalization")
def _batch_norm(step: Step) -> list[Axes]:
    x, axes = step.inputs[0], step.axes(step.inputs[0])
    channels = _channels(step, axes)
    if step.attrs.get("is_training"):
        step.acts_along(*axes[:channels], *axes[channels + 1 :])
    for index in (1, 2) if axes[channels] and is_layer_norm(step.node) else ():
        vector = constant_of(step.inputs[index])
        if vector is not None and vector.size and (vector == vector.flat[0]).all():
            build = step.node.graph.builder(step.node)
            count = build.StridedSlice(build.Shape(x), [channels], [channels + 1], [1])
            step.set_input(index, build.Fill(count, build.constant(np.asarray(vector.flat[0]))))
        else:
            step.meet([(x, range(len(axes))), (step.inputs[index], [channels])], broadcasts=False)
    if not is_layer_norm(step.node):
        _image(step)
    return [axes, *[(axes[channels],)] * 4][: len(step.node.outputs)]


@rule("DepthToSpace", "SpaceToDepth")
def _blocks(step: Step) -> Axes:
    (axes, spatial), block = _image(step), step.attrs["block_size"]
    step.acts_along(*(axes[axis] for axis in spatial))
    if step.node.op == "DepthToSpace":
        return tuple(layout([*each, block]) if axis in spatial else each for axis, each in enumerate(axes))
    if any(new_size(axes[axis]) % block for axis in spatial if axes[axis]):
        raise Misfit(step.node, "does not fit the new size")
    return tuple(step.resized(axis, each) if axis in spatial and each else each for axis, each in enumerate(axes))


def _end_of_dilation(start: Node) -> Node | None:
    """The BatchToSpaceND of a dilated convolution or pool, given its SpaceToBatchND."""
    node = start
    while len(node.users) == 1:
        [node] = node.users
        if node.op == "BatchToSpaceND":
            return node
        is_window = node.has(Trait.CONVOLUTION | Trait.POOL) and set(node.attrs.get("strides", ())) == {1}
        if not (is_window and node.attrs["padding"] == "VALID") and node.op not in ("ExpandDims", "Squeeze", "BiasAdd"):
            break
    return None


def _pad_to_blocks(step: Step, axes: list[int], block: list[int]) -> None:
    """The paddings made the old sizes multiples of the block. Add what the new ones lack, and crop that off again."""
    (x, _, paddings), end = step.inputs, _end_of_dilation(step.node)
    if end is None or end.inputs[1].fact.ints != tuple(block) or end.inputs[2].dtype is not paddings.dtype:
        raise Misfit(step.node, "is made for the old size")
    build, amounts = step.node.graph.builder(step.node), step.numbers(paddings)
    lacks = [
        build.FloorMod(build.Sub(-sum(amounts[2 * index : 2 * index + 2]), size_of(step, x, index + 1, paddings)), size)
        if index + 1 in axes
        else 0
        for index, size in enumerate(block)
    ]
    extra = build.Pad(build.ExpandDims(build.Pack(lacks, T=paddings.dtype), 1), [[0, 0], [1, 0]])
    step.set_input(2, build.AddV2(paddings, extra))
    end.graph.update(end, inputs=[*end.inputs[:2], build.AddV2(end.inputs[2], extra)])


def _blocked(step: Step, batch: Layout, count: int) -> Axes:
    axes = step.axes(step.inputs[0])
    spatial = (step.resized(axis, axes[axis]) if axes[axis] else () for axis in range(1, count + 1))
    return (batch, *spatial, *axes[count + 1 :])


@rule("SpaceToBatchND", sizes=(2,))
def _to_batch(step: Step) -> Axes:
    axes, block = step.axes(step.inputs[0]), step.numbers(step.inputs[1])
    step.acts_along(*axes[1 : len(block) + 1])
    changed = [axis for axis, size in enumerate(block, 1) if axes[axis] and size > 1]
    if changed and constant_of(step.inputs[2]) is not None:
        _pad_to_blocks(step, changed, block)
    return _blocked(step, layout([math.prod(block), *axes[0]]), len(block))


@rule("BatchToSpaceND", sizes=(2,))
def _to_space(step: Step) -> Axes:
    batch, block = step.axes(step.inputs[0])[0], step.numbers(step.inputs[1])
    outer = batch[0] if batch and isinstance(batch[0], int) else 1
    if batch and outer % math.prod(block):
        raise Doubt(step.node, "would mix the places along the changed axis")
    return _blocked(step, layout([outer // math.prod(block), *batch[outer > 1 :]]), len(block))


@rule("AudioSpectrogram")
def _spectrogram(step: Step) -> Axes:
    samples, channels = step.axes(step.inputs[0])
    return (channels, step.resized(1, samples), ())

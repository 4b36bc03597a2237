"""Stop computing the pixels that strided 1x1 convolutions skip, by moving their stride to the convolutions before.

A residual network ends each stage this way. The stride passes through biases, activations and residual sums, in
images of a known size with the channels last.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 1>)
    full = Conv2D(x, float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="VALID")
    active = Relu(full)
    y = Conv2D(active, float32[1, 1, 1, 2]{1.0, 2.0}, strides=[1, 2, 2, 1], padding="VALID")
After:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 1>)
    quarter = Conv2D(x, float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0}, strides=[1, 2, 2, 1], padding="VALID")
    active = Relu(quarter)
    y = Conv2D(active, float32[1, 1, 1, 2]{1.0, 2.0}, strides=[1, 1, 1, 1], padding="VALID")
"""

from typing import Any

import numpy as np

from optihost import Builder, Graph, Item, Node, Trait, Value

from ..reading.cpu import cpu_nodes, is_ungrouped
from ._padding import has_finite_weights, own_padding, spans

_ONES = (1, 1, 1, 1)
_MAX_DEPTH = 12
_MAX_SIZE = 4096


def optihost_optimize(graph: Graph, item: Item) -> None:
    for node in cpu_nodes(graph, item, "Conv2D"):
        strides, source = node.attrs["strides"], node.inputs[0]
        if strides == _ONES or not _is_pointwise(node) or not _has_known_size(source):
            continue
        readers = source.users
        if source.node.use_count != len(readers) or not all(
            _is_pointwise(each) and each.attrs["strides"] == strides and each.inputs[0] == source for each in readers
        ):
            continue
        if not _reaches_convolution(source, 0):
            continue
        with graph.edit("hoist_stride", node) as edit:
            thinned = _thinned(graph.builder(source.node), source, strides, 0)
            for each in readers:
                edit.replace(each, graph.builder(each).copy(each, [thinned, each.inputs[1]], strides=_ONES))


def _is_pointwise(node: Node) -> bool:
    if node.op != "Conv2D" or not node.is_pure or spans(node) != list(_ONES) or node.attrs["padding"] == "EXPLICIT":
        return False
    return node.attrs["strides"][::3] == (1, 1) and is_ungrouped(node)


def _has_known_size(value: Value) -> bool:
    shape = value.shape or ()
    return len(shape) == 4 and all(isinstance(size, int) and 0 < size <= _MAX_SIZE for size in shape[1:3])


def _images(value: Value, depth: int) -> list[Value] | None:
    """The inputs whose pixels are those of this value. None unless its node could as well compute only some pixels."""
    node = value.node
    if depth > _MAX_DEPTH or (depth and node.use_count > 1) or node.is_preserved or not node.is_pure:
        return None
    inputs = node.inputs
    if node.has(Trait.ACTIVATION) or (node.op == "BiasAdd" and node.attrs["data_format"] == "NHWC"):
        return inputs[:1]
    if node.has(Trait.ADD):
        is_residual = all(_has_known_size(each) and each.shape == value.shape for each in inputs)
        return inputs if is_residual else None
    covered = spans(node) if node.op == "Conv2D" and node.attrs["strides"] == node.attrs["dilations"] == _ONES else None
    if covered is None or not is_ungrouped(node) or own_padding(node, covered) is None:
        return None
    if _is_pointwise(node):
        return inputs[:1]
    return [] if node.attrs["padding"] != "SAME" or has_finite_weights(node) else None


def _reaches_convolution(value: Value, depth: int) -> bool:
    images = _images(value, depth)
    if images is None:
        return False
    return value.node.op == "Conv2D" or any(_reaches_convolution(image, depth + 1) for image in images)


def _thinned(build: Builder, value: Value, strides: tuple[int, ...], depth: int) -> Value:
    """The pixels of `value` that these strides read."""
    node, images = value.node, _images(value, depth)
    if images is None or not _reaches_convolution(value, depth):
        # Gathering rows and columns is many times faster than a StridedSlice.
        for axis, size in enumerate((value.shape or ())[1:3], 1):
            if isinstance(size, int) and strides[axis] > 1:
                value = build.GatherV2(value, np.arange(0, size, strides[axis], dtype=np.int32), axis)
        return value
    if node.op == "Conv2D" and not (images and _reaches_convolution(images[0], depth + 1)):
        pairs = own_padding(node, spans(node) or []) or []
        attrs: dict[str, Any] = {"strides": strides}
        if any(map(any, pairs)):
            attrs |= {"padding": "EXPLICIT", "explicit_paddings": [amount for pair in pairs for amount in pair]}
        return build.copy(node, node.inputs, **attrs).output
    inputs = [_thinned(build, image, strides, depth + 1) for image in images]
    return build.copy(node, [*inputs, *node.inputs[len(inputs) :]]).output

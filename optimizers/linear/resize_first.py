"""Resize an image while it is still integers, and scale the pixels that are left.

A server decodes a large photo, turns all of it into floats, scales them, and then keeps a few in a bilinear resize.
The scales and shifts move behind a resize that shrinks. The cast goes too where the image is several times as large as
the result, since the kernel reads integers more slowly. If the size is open, each request chooses between that and the
original order. Integers of up to 16 bits cannot overflow in either order. A large shift stays, as it would cost digits.

Before:
    x = Placeholder(dtype=uint8, shape=<1, 64, 64, 3>)
    floats = Cast(x, DstT=float32)
    scaled = Mul(floats, 0.004)
    y = ResizeBilinear(scaled, [8, 8])
After:
    x = Placeholder(dtype=uint8, shape=<1, 64, 64, 3>)
    small = ResizeBilinear(x, [8, 8])
    y = Mul(small, 0.004)
"""

import math

import numpy as np

from optihost import Builder, DType, Graph, Item, Node, Size, Value, shapes

from ..reading.cpu import cpu_nodes
from ..reading.repeats import only_reshapes
from ..reading.steps import BATCH_NORMS, Step, read_step
from ._choosing import choose, is_otherwise

_PIXEL_TYPES = (DType.uint8, DType.int8, DType.uint16, DType.int16)
_LARGEST_PIXEL, _LARGEST_RESULT = 2.0**16, 2.0**100
_LARGEST_SHIFT = 2.0**9
"""In steps of a pixel's value. A larger one is there to round, or to take off what all pixels have in common."""
_SHRINKS_ENOUGH = 4
"""With this many pixels for each one of the result, casting them all costs what reading integers does."""
_MAX_NODES = 12


def optihost_optimize(graph: Graph, item: Item) -> None:
    for node in cpu_nodes(graph, item, "ResizeBilinear"):
        path = _path_from_cast(node.inputs[0])
        if not path or not _keeps_digits(path):
            continue
        before, after = (Size.product((value.shape or (None,) * 4)[1:3]) for value in (node.inputs[0], node.output))
        is_scaled = any(step.constants for step in path)
        if isinstance(before, int) and isinstance(after, int):
            is_large = before >= _SHRINKS_ENOUGH * after
            if is_large or (is_scaled and before > after):
                _resize_first(node, path, is_large)
        elif is_scaled and not is_otherwise(node, "resize"):
            _resize_first(node, path, None)


def _path_from_cast(value: Value) -> list[Step]:
    """The cast of integer pixels, and the reshapes, scales and shifts by which only this value comes from it."""
    path: list[Step] = []
    channels = (value.shape or ())[-1:]
    while len(path) < _MAX_NODES and _has_one_reader(value.node) and value.dtype is DType.float32:
        node = value.node
        if node.op == "Cast":
            return [Step(node, node.inputs[0]), *path] if node.inputs[0].dtype in _PIXEL_TYPES else []
        step = Step(node, node.inputs[0]) if only_reshapes(value) else read_step(node, value.fact.rank)
        if step is None or node.op in BATCH_NORMS or step.axis not in (None, -1) or math.prod(step.shape[:-1]) != 1:
            break
        if step.constants and (len(step.shape) > 4 or (step.shape and not shapes.fits(step.shape, step.source))):
            break
        if (math.prod(step.shape) > 1 or step.axis) and not shapes.same(step.shape[-1:], channels):
            break
        if step.scale is not None and step.scale.min() <= 0:
            break  # a black pixel would be a zero of the other sign
        path.insert(0, step)
        value = step.source
    return []


def _has_one_reader(node: Node) -> bool:
    """A Shape does not count, since the integers have that shape too."""
    shape_readers = sum(user.op == "Shape" and user.is_pure for user in node.users)
    return node.is_pure and not node.is_preserved and node.use_count - shape_readers == 1


def _keeps_digits(path: list[Step]) -> bool:
    scale, shift = np.ones(1), np.zeros(1)
    for step in path:
        factor = np.ones(1) if step.scale is None else step.scale.reshape(-1)
        scale, shift = scale * factor, shift * factor + (0 if step.shift is None else step.shift.reshape(-1))
        if scale.max() * _LARGEST_PIXEL > _LARGEST_RESULT or (np.abs(shift) > _LARGEST_SHIFT * scale).any():
            return False
    return True


def _resize_first(resize: Node, path: list[Step], is_large: bool | None) -> None:
    with resize.graph.edit("resize_first", resize) as edit:
        build, pixels, size = edit.build, path[0].source, resize.inputs[1]
        for step in path:
            if not step.constants and step.node.op != "Cast":
                pixels = build.copy(step.node, [pixels, *step.node.inputs[1:]], T=pixels.dtype).output
            for user in step.node.users:
                if user.op == "Shape":
                    edit.change(user, inputs=[pixels], attrs={"T": pixels.dtype})

        def resized(x: Value) -> Value:
            return build.copy(resize, [x, size], T=x.dtype).output

        def scaled(x: Value) -> Value:
            for step in (step for step in path if step.constants):
                x = build.copy(step.node, [x if each == step.source else each for each in step.node.inputs]).output
            return x

        if is_large is None:
            result = choose(
                build,
                "resize",
                _is_large(build, pixels, size),
                [pixels] if size.tensor is not None else [pixels, size],
                lambda: scaled(resized(pixels)),
                lambda: resized(scaled(build.Cast(pixels, DstT=DType.float32))),
            )
        else:
            result = scaled(resized(pixels if is_large else build.Cast(pixels, DstT=DType.float32)))
        edit.replace(resize, result)


def _is_large(build: Builder, pixels: Value, size: Value) -> Value:
    area = build.Prod(build.Slice(build.Shape(pixels), [1], [2]), 0)
    return build.GreaterEqual(area, build.Mul(build.Prod(size, 0), _SHRINKS_ENOUGH))

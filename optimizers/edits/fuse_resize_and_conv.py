"""Fuse ResizeBilinear and Conv2D into one op, where the batch is known to be 1.

Before:
    x = Placeholder(dtype=float32, shape=<1, 4, 4, 1>)
    w = Placeholder(dtype=float32, shape=<3, 3, 1, 2>)
    r = ResizeBilinear(x, int32[2]{8, 8})
    y = Conv2D(r, w, strides=[1, 1, 1, 1], padding="SAME")
After:
    x = Placeholder(dtype=float32, shape=<1, 4, 4, 1>)
    w = Placeholder(dtype=float32, shape=<3, 3, 1, 2>)
    pads = Const(int32[4, 2]{0, 0, 0, 0, 0, 0, 0, 0})
    y = FusedResizeAndPadConv2D(x, int32[2]{8, 8}, pads, w, mode="REFLECT", strides=[1, 1, 1, 1], padding="SAME")
"""

from optihost import Builder, Item, Node, Value
from optihost.patterns import op, rule, rules, var

from ._image_fusion import RESIZED, fuse


@rule(op.Conv2D(RESIZED, var._))
def resize_and_conv(build: Builder, item: Item, root: Node, x: Value, resize: Node) -> Value | None:
    return fuse(build, item, root, x, resize, None)


optihost_optimize = rules(resize_and_conv)

"""Fuse MirrorPad and Conv2D into one op, where the batch is known to be 1.

Before:
    x = Placeholder(dtype=float32, shape=<1, 4, 4, 1>)
    w = Placeholder(dtype=float32, shape=<3, 3, 1, 2>)
    p = MirrorPad(x, int32[4, 2]{0, 0, 1, 1, 1, 1, 0, 0}, mode="REFLECT")
    y = Conv2D(p, w, strides=[1, 1, 1, 1], padding="VALID")
After:
    x = Placeholder(dtype=float32, shape=<1, 4, 4, 1>)
    w = Placeholder(dtype=float32, shape=<3, 3, 1, 2>)
    pads = Const(int32[4, 2]{0, 0, 1, 1, 1, 1, 0, 0})
    y = FusedPadConv2D(x, pads, w, mode="REFLECT", strides=[1, 1, 1, 1], padding="VALID")
"""

from optihost import Builder, Item, Node, Value
from optihost.patterns import const, op, rule, rules, var

from ._image_fusion import fuse


@rule(op.Conv2D(op.MirrorPad(var.x, const._).named("pad"), var._))
def pad_and_conv(build: Builder, item: Item, root: Node, x: Value, pad: Node) -> Value | None:
    return fuse(build, item, root, x, None, pad)


optihost_optimize = rules(pad_and_conv)

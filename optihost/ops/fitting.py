"""The sizes that an op requires to be equal though its result has neither, so that its shape rule never compares them."""

import math
from collections.abc import Sequence

from optihost.ops.facts import Dim, Fact
from optihost.ops.registry import Attrs
from optihost.ops.sizes import agree, ranked


def require_fit(op: str, attrs: Attrs, inputs: Sequence[Fact]) -> None:
    """Raise ValueError or IndexError if known sizes of these inputs clash."""
    if op in ("BiasAdd", "BiasAddV1"):
        agree(_channels(attrs, inputs[0]), ranked(inputs[1], 1)[0])
    elif op.startswith("FusedBatchNorm") and "Grad" not in op:
        for each in inputs[1:3]:
            agree(_channels(attrs, inputs[0]), ranked(each, 1)[0])
    elif op in ("DepthwiseConv2dNative", "_FusedDepthwiseConv2dNative"):
        agree(_channels(attrs, inputs[0]), _size(inputs[1], -2))
    elif op in ("Conv2D", "Conv3D", "_FusedConv2D"):
        channels, group = _channels(attrs, inputs[0]), _size(inputs[1], -2)
        if isinstance(channels, int) and isinstance(group, int) and group:
            agree(channels % group, 0)
    elif op == "Reshape" and (old := inputs[0].static_shape) is not None and (new := inputs[1].ints) is not None:
        if -1 not in new:
            agree(math.prod(old), math.prod(new))
        elif known := -math.prod(new):
            agree(math.prod(old) % known, 0)


def _size(x: Fact, axis: int) -> Dim:
    return None if x.shape is None else x.shape[axis]


def _channels(attrs: Attrs, x: Fact) -> Dim:
    layout = attrs.get("data_format", "NHWC")
    return None if "VECT" in layout else _size(x, 1 if layout.startswith("NC") else -1)

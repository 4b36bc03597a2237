"""Write every element of a constant that stores one value for all, where the reader cannot fill them in.

OpenCV is such a reader. So this acts for the target `opencv`, and for `portable` on a convolutional network that OpenCV
may be able to read.

Before:
    x = Placeholder(dtype=float32, shape=<1, 4, 4, 20>)
    pooled = Conv2D(x, x, strides=[1, 1, 1, 1], padding="SAME")
    y = BiasAdd(pooled, float32[20]{0.5})
After:
    x = Placeholder(dtype=float32, shape=<1, 4, 4, 20>)
    pooled = Conv2D(x, x, strides=[1, 1, 1, 1], padding="SAME")
    y = BiasAdd(pooled, float32[20]{0.5})
"""

from dataclasses import dataclass

from optihost import DType, Graph, Item, Preference, Tensor

_LARGEST = 2**26


@dataclass(frozen=True)
class Options:
    max_size: int = 4096
    """For `portable`, a constant with more elements than this stays as it is."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    limit = options.max_size if item.target == "portable" else _LARGEST
    for node in graph.nodes("Const") if item.profile.wants(Preference.FULL_CONSTANTS) else ():
        tensor = node.tensor
        if tensor is None or not 0 < tensor.size <= limit or tensor.dtype not in (DType.float32, DType.int32):
            continue
        if tensor.size > 32 and tensor.stored_bytes >= 4 * tensor.size:
            continue
        proto = node.to_proto().attr["value"].tensor
        if not proto.tensor_content and len(proto.float_val) + len(proto.int_val) < tensor.size:
            del proto.float_val[:], proto.int_val[:]
            if tensor.size == 1:  # an axis is read only from the list of values
                (proto.float_val if tensor.dtype.is_float else proto.int_val).append(tensor.numpy().item())
            else:
                proto.tensor_content = tensor.numpy().tobytes()
            with graph.edit("every_element", node) as edit:
                edit.change(node, tensor=Tensor.from_proto(proto))

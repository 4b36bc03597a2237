"""Put every node on one device. In a function, a node without a device goes on following its caller.

Flags: --set set_device.device=/device:CPU:0
Before:
    x = Placeholder(dtype=float32)
    y = Tanh(x) @ "/device:GPU:0"
After:
    x = Placeholder(dtype=float32) @ "/device:CPU:0"
    y = Tanh(x) @ "/device:CPU:0"
"""

import re
from dataclasses import dataclass

from optihost import Graph, InputError, Item

from ._attributes import editable

_DEVICE = r"(/?(job:\w+|(replica|task):\d+|device:\w+(:(\d+|\*))?|(?i:cpu|gpu):(\d+|\*))(/|$))*"


@dataclass(frozen=True)
class Options:
    device: str | None = None
    """Such as /device:CPU:0."""
    if_default: bool = False
    """Place only the nodes that have no device."""

    def __post_init__(self) -> None:
        if self.device and not re.fullmatch(_DEVICE, self.device):
            raise ValueError(f"{self.device!r} is not a device's name. Write it like /device:CPU:0")


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if options.device is None:
        raise InputError("it needs the argument device")
    # Placing a node that is colocated with a placed one would contradict that, so this is decided before any edit.
    nodes = [node for node in editable(graph) if not (options.if_default and node.placement)]
    for node in nodes:
        if node.communicates and node.device:
            item.warn("set_device left collective and replicated ops on their devices: moved, they would hang")
        elif node.device or node.function is None:
            graph.update(node, device=options.device, rule="device", same_values=True)

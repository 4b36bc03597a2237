"""How tf-keras's LSTM and GRU treat another length.

Each is a call of a function that TensorFlow may swap for another, so no shapes are inferred inside it. What the
function computes is known from its name for the interface, though: it takes the sequence first, and gives it second.
"""

import contextlib
from collections.abc import Iterator

from optihost.ir.graph.functions import Function
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing.step import Step
from optihost.ops.traits import Trait


def layer_of(node: Node) -> Function | None:
    """The function of such a layer, if the node calls one whose loop runs for as many steps as it is given."""
    function = node.call.callees[0] if node.call and node.call.kind == "call" else None
    if function is None or not str(function.attrs.get("api_implements", "")).startswith(("lstm_", "gru_")):
        return None
    tests = [each.call.condition for each in function.nodes() if each.has(Trait.WHILE) and each.call]
    if len(tests) != 1 or tests[0] is None or _stacked(function) > 1:
        return None
    limits = [each.inputs[1] for each in tests[0].nodes() if each.op == "Less"]
    return function if limits and all(limit.fact.ints is None for limit in limits) else None


def _stacked(layer: Function) -> int:
    """How many steps it gives, or -1 if that is not fixed."""
    return max((int(node.attrs["num_elements"]) for node in layer.nodes() if node.op == "TensorListStack"), default=-1)


def check_layer(step: Step, layer: Function) -> None:
    """Only the length may change, of the sequence and of its mask."""
    time = 0 if layer.attrs.get("time_major") else 1
    for index, value in enumerate(step.inputs):
        axes = step.trace(value).axes
        has_steps = index == 0 or not value.dtype.is_float
        step.acts_along(*axes)
        step.needs_fixed(*(factors for axis, factors in enumerate(axes) if axis != time or not has_steps))


@contextlib.contextmanager
def with_known_lengths(graph: Graph) -> Iterator[None]:
    """In the block, each layer's sequence passes through a slice of its whole size, from which inference learns that."""
    slices: list[Value] = []
    for node in graph.nodes("PartitionedCall", "StatefulPartitionedCall"):
        if (layer := layer_of(node)) is None or not (sequence := node.outputs[1]).users:
            continue
        if _stacked(layer) == 1:  # it gives only its last step
            continue
        build = graph.builder(node)
        sizes = build.ConcatV2([build.Slice(build.Shape(node.inputs[0]), [0], [2]), [-1]], 0)
        slices.append(build.Slice(sequence, [0, 0, 0], sizes))
        graph.reroute(sequence, slices[-1])
    yield
    for each in slices:
        graph.reroute(each, each.node.inputs[0], same_values=True)

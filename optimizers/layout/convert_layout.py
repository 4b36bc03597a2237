"""Move convolutions, pools, batch norms and biases between channels first and channels last, in 2-D and 3-D.

TensorFlow has no CPU kernel for most of them with channels first, so this lets a model that was trained that way run at all.
The elementwise ops, pads, concats, splits, slices and reductions between them move too, which leaves transposes only
at the model's ends and before an op that depends on the order of elements, such as a Reshape. The same goes for the
transposes that an exporter has put around each layer. Inputs and outputs keep their layout.

With channels last, a CPU adds some half types in that type and loses digits. Such a layer computes in float32, and such a
reduction keeps its layout.

Before:
    x = Placeholder(dtype=float32, shape=<?, 3, 8, 8>)
    pool = MaxPool(x, ksize=[1, 1, 2, 2], strides=[1, 1, 2, 2], padding="VALID", data_format="NCHW")
    gate = Sigmoid(pool)
    y = Mul(pool, gate)
After:
    x = Placeholder(dtype=float32, shape=<?, 3, 8, 8>)
    last = Transpose(x, [0, 2, 3, 1])
    pool = MaxPool(last, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID", data_format="NHWC")
    gate = Sigmoid(pool)
    product = Mul(pool, gate)
    y = Transpose(product, [0, 3, 1, 2])
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from optihost import CallGraph, Graph, Item, Node, Trait, ops_with

from ..reading.cpu import WITHOUT_XLA_MARKS, CpuKernels
from ._channels import FORMATS, converted, followed, way_back
from ._permutations import Permutation, permutation


@dataclass(frozen=True)
class Options:
    to: Literal["channels_last", "channels_first"] | None = None
    """The layout for all such ops. By default those on a CPU get their channels last, and the others stay."""


def _incoming_transpose(node: Node, to_last: bool) -> Permutation | None:
    """The permutation of an input that comes straight from the new layout, if there is one."""
    orders = (permutation(value.node) for value in node.inputs if value.node.op == "Transpose")
    return next(
        (order for order in orders if order and len(order) in (4, 5) and order == way_back(len(order), to_last)), None
    )


def _needs_channels_last(node: Node, item: Item) -> bool:
    """tf-keras writes a layer norm as a batch norm of a reshaped tensor. That runs on a CPU as it is."""
    is_layer_norm = node.has(Trait.BATCH_NORM) and node.attrs["is_training"] and node.inputs[0].node.op == "Reshape"
    return item.device_type_of(node) == "CPU" and not is_layer_norm


def _convert(graph: Graph, item: Item, starts: Iterable[Node], layers: Collection[Node], to_last: bool) -> None:
    """Convert the layers, and let each node after the `starts` that reads the new layout compute in it too."""
    for node in sorted(graph.downstream(starts), key=lambda node: node.position):
        if not (node.is_alive and node.is_pure):
            continue
        build, perm = graph.builder(node), _incoming_transpose(node, to_last)
        if node in layers or (perm and node.op == "BiasAdd"):
            if outputs := converted(build, node, to_last, item.device_type_of(node) == "CPU"):
                graph.replace(node, outputs, rule="convert_layer")
        elif perm and (result := followed(build, node, perm)):
            graph.replace(node, result, rule="follow_layout")
        build.discard()


def _join_layers(graph: Graph, item: Item, layers: list[Node], to_last: bool) -> None:
    """An exporter may have put transposes around each layer itself. Carry those on to the next, if that leaves fewer."""
    transposes = [node for node in graph.nodes("Transpose") if node.use_count]
    starts = {node for node in transposes if permutation(node) in (way_back(4, to_last), way_back(5, to_last))}
    if len(transposes) > 2 and starts and (starts := starts.intersection(graph.downstream(layers))):
        with graph.trial() as trial:
            _convert(graph, item, starts, (), to_last)
            if sum(node.use_count > 0 for node in graph.nodes("Transpose")) < len(transposes):
                trial.keep()


def _uncompile(graph: Graph, calls: CallGraph, convolution: Node) -> None:
    """Keras has XLA compile each convolution with channels first, only because the CPU has no kernel for it."""
    function, (x, weights) = convolution.function, (value.shape for value in convolution.inputs)
    if function is None or not (x and weights and len(x) == len(weights) == 4 and x[1] == weights[2]):
        return
    if all(node == convolution or node.op in ("Const", "Identity") for node in function.nodes()):
        with graph.edit("uncompile_convolution", convolution) as edit:
            edit.mark(function, WITHOUT_XLA_MARKS)
            for call in calls.callers(function.name):
                edit.change(call, attrs=WITHOUT_XLA_MARKS)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    to_last = options.to != "channels_first"
    layer_ops = ops_with(Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION | Trait.POOL | Trait.BATCH_NORM)
    ops = {*layer_ops, "DepthToSpace", "SpaceToDepth"}
    old = (FORMATS[not to_last, 4], FORMATS[not to_last, 5])
    # A bias runs anywhere in either layout, so by default it moves only with the op before it.
    found = graph.nodes(*ops, *["BiasAdd"] * (options.to is not None))
    layers = {node for node in found if node.attrs.get("data_format") in old}
    if layers and options.to is None:
        layers = {node for node in layers if _needs_channels_last(node, item)}
        calls, kernels = graph.call_graph, CpuKernels(graph, item)
        for node in [node for node in found if node in layers and kernels.is_compiled(node)]:
            layers.remove(node)  # XLA chooses its own layout
            if node.op == "Conv2D" and not item.trainable:
                _uncompile(graph, calls, node)
    if layers:
        _convert(graph, item, layers, layers, to_last)
    elif found and (options.to or item.device_types == {"CPU"}):
        _join_layers(graph, item, found, to_last)
    if stuck := [node.name for node in layers if node.is_alive and node.attrs.get("data_format") in old]:
        item.warn(f"convert_layout could not convert {min(stuck)!r}: it is fed or preserved, or reads a v1 variable")

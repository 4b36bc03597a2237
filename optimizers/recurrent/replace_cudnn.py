"""Write cuDNN's LSTM or GRU, which runs only on a GPU, as a loop that a CPU runs.

Keras 3 exports the op in place of its loop whenever it sees a GPU. It stays in a model that can still be trained or
that names any device but a CPU, and where one op has several layers, both directions or a projection. The example shows
what the other optimizers then make of the loop.

Flags: --set replace_cudnn.library=cudnn --enable merge_duplicates,remove_identities,simplify_shapes,fold_constants,simplify_loops,fuse_lstms
Before:
    x = Placeholder(dtype=float32, shape=<5, 1, 2>)
    start = Placeholder(dtype=float32, shape=<1, 1, 2>)
    layer = CudnnRNN(x, start, start, float32[48]{0.5}, rnn_mode="lstm")
    y = Neg(layer)
After:
    x = Placeholder(dtype=float32, shape=<5, 1, 2>)
    start = Placeholder(dtype=float32, shape=<1, 1, 2>)
    h = Squeeze(start, squeeze_dims=[0])
    w = Const(float32[4, 8]{0.5})
    none = Const(float32[2]{0.0})
    all = BlockLSTMV2(int64[]{5}, x, h, h, w, none, none, none, float32[8]{1.0})
    y = Neg(all:6)
"""  # noqa: E501

from dataclasses import dataclass
from typing import Literal

from optihost import Builder, Edit, Graph, Item, Node, Value

from ._needs import is_used
from ._whiles import counted_while

_GATES = {"lstm": 4, "gru": 3}
_ORDERS = {"cudnn": {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2)}, "miopen": {"lstm": (0, 1, 3, 2), "gru": (0, 1, 2)}}
"""Where each library expects Keras's gates. AMD's, which runs the same op, differs from NVIDIA's."""


@dataclass(frozen=True)
class Options:
    library: Literal["cudnn", "miopen"] | None = None
    """Whose order the gates have, NVIDIA's or AMD's, if the weights are already one vector. Without it such an op stays."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if item.trainable or item.device_types != {"CPU"}:
        return
    # A layer of tf-keras has its own loop beside the op.
    marked = [each.name for each in graph.functions.values() if "api_implements" in each.attrs]
    spare = graph.call_graph.reachable(marked)
    for node in graph.nodes("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"):
        if not _is_one_plain_layer(node) or (node.function and node.function.name in spare):
            continue
        order = _shown_order(node) or (_ORDERS[options.library][node.attrs["rnn_mode"]] if options.library else None)
        if order is None:
            item.warn(
                f"the {node.op} {node.name!r} stays and needs a GPU, because its weights do not show the order of their "
                "gates. Add --set replace_cudnn.library=cudnn if the model was made for NVIDIA's GPUs, or =miopen for AMD's."
            )
            continue
        # The trial takes back the loop's functions if the editor refuses.
        with graph.trial() as trial, graph.edit("cudnn_as_loop", node, same_values=False) as edit:
            edit.replace_loop([node], dict(zip(node.outputs, _as_loop(edit, node, order), strict=False)))
            if edit.commit():
                trial.keep()


def _layer_axis(node: Node) -> int:
    """That of the layers in a state, which is also that of the steps in a sequence."""
    return 0 if node.attrs.get("time_major", True) else 1


def _is_one_plain_layer(node: Node) -> bool:
    attrs, state = node.attrs, node.inputs[1].shape
    is_plain = (attrs["input_mode"], attrs["direction"]) == ("linear_input", "unidirectional")
    is_plain &= attrs["rnn_mode"] in _GATES and not attrs.get("num_proj")
    has_one_layer = state is not None and len(state) == 3 and state[_layer_axis(node)] == 1
    return is_plain and has_one_layer and not any(map(is_used, node.outputs[2 + (attrs["rnn_mode"] == "lstm") :]))


def _as_loop(edit: Edit, node: Node, order: tuple[int, ...]) -> list[Value]:
    """The outputs of all steps, and then each last state."""
    build, mode, axis, x = edit.build, node.attrs["rnn_mode"], _layer_axis(node), node.inputs[0]
    starts = [build.Squeeze(each, squeeze_dims=[axis]) for each in node.inputs[1 : 2 + (mode == "lstm")]]
    length, depth = (build.GatherV2(build.Shape(x), each, 0) for each in (axis, 2))
    shape = build.Shape(starts[0])
    weights = _weights(build, node, order, depth, build.GatherV2(shape, 1, 0))
    sequences = [build.Transpose(x, [1, 0, 2]) if axis else x]
    if node.op == "CudnnRNNV3" and not _is_whole(node.inputs[4], x, axis):
        kept = build.Less(build.ExpandDims(build.Range(0, length, 1), 1), node.inputs[4])
        sequences.append(build.ExpandDims(kept, 2))

    def step(inner: Builder, variables: list[Value], invariants: list[Value]) -> list[Value]:
        count, limit, time, outputs, *states = variables
        row, *masks = (inner.GatherV2(each, time, 0) for each in invariants[1 : 1 + len(sequences)])
        following = _cell(inner, mode, row, states, invariants[1 + len(sequences) :])
        output = following[0]
        for mask in masks:  # past its length a row keeps its states, and gives zeros
            following = [inner.SelectV2(mask, new, old) for new, old in zip(following, states, strict=True)]
            output = inner.SelectV2(mask, output, 0.0)
        written = inner.TensorListSetItem(outputs, time, output)
        return [inner.AddV2(count, 1), limit, inner.AddV2(time, 1), written, *following]

    # The converters expect a counter and a limit first, as tf.while_loop has them.
    zero, outputs = build.constant(0), build.TensorListReserve(shape, length, element_dtype=x.dtype)
    variables, invariants = [zero, length, zero, outputs, *starts], [length, *sequences, *weights]
    loop = counted_while(edit, build, "step", variables, invariants, step, counter=2, parallel_iterations=32)
    stacked = build.TensorListStack(loop.outputs[3], shape, element_dtype=x.dtype)
    finals = [build.ExpandDims(each, axis) for each in loop.outputs[4 : len(variables)]]
    return [build.Transpose(stacked, [1, 0, 2]) if axis else stacked, *finals]


def _is_whole(lengths: Value, x: Value, axis: int) -> bool:
    """Whether each row is known to have all of the steps."""
    given = (lengths.node.inputs[1] if lengths.node.op == "Fill" and lengths.node.is_pure else lengths).fact.elements
    return bool(given and x.shape and None not in given and set(given) == {x.shape[axis]})


def _weights(build: Builder, node: Node, order: tuple[int, ...], depth: Value, units: Value) -> list[Value]:
    """The input's and the state's matrix, and then their biases, each with its gates side by side in Keras's order.

    The op has them in one vector, in the same order, but each gate's matrix whole and transposed.
    """
    count = len(order)
    sizes = [build.Mul(build.Mul(units, count), each) for each in (depth, units, 1, 1)]
    parts = build.node("SplitV", node.inputs[3], build.Pack(sizes), 0, num_split=4).outputs

    def ordered(part: Value, *shape: Value | int) -> Value:
        gates = build.GatherV2(build.Reshape(part, build.Pack([count, units, *shape])), order, 0)
        return build.Reshape(gates, build.Pack([build.Mul(units, count), *shape]))

    matrices = [build.Transpose(ordered(part, rows), [1, 0]) for part, rows in zip(parts, (depth, units), strict=False)]
    biases = [ordered(part) for part in parts[2:]]
    return [*matrices, *(biases if node.attrs["rnn_mode"] == "gru" else [build.AddV2(*biases)])]


def _shown_order(node: Node) -> tuple[int, ...] | None:
    """Keras lays the weights out for the library that it was built with, which shows in how it joins them."""
    mode, joined = node.attrs["rnn_mode"], node.inputs[3].node
    pieces = (
        joined.inputs[: _GATES[mode]] if joined.op == "ConcatV2" and len(joined.inputs) == 4 * _GATES[mode] + 1 else []
    )
    for op in ("Reshape", "Transpose"):
        pieces = [each.node.inputs[0] for each in pieces if each.node.op == op]
    ports = tuple(each.port for each in pieces if each.node.op == "Split" and each.node == pieces[0].node)
    return ports if any(ports == orders[mode] for orders in _ORDERS.values()) else None


def _cell(build: Builder, mode: str, x: Value, states: list[Value], weights: list[Value]) -> list[Value]:
    def split(value: Value) -> list[Value]:
        return list(build.node("Split", 1, value, num_split=_GATES[mode]).outputs)

    h = states[0]
    given, kept = build.BiasAdd(build.MatMul(x, weights[0]), weights[2]), build.MatMul(h, weights[1])
    if mode == "gru":
        (xz, xr, xc), (hz, hr, hc) = split(given), split(build.BiasAdd(kept, weights[3]))
        z, r = build.Sigmoid(build.AddV2(xz, hz)), build.Sigmoid(build.AddV2(xr, hr))
        candidate = build.Tanh(build.AddV2(xc, build.Mul(r, hc)))
        return [build.AddV2(build.Mul(z, h), build.Mul(build.Sub(1.0, z), candidate))]
    i, f, g, o = split(build.AddV2(given, kept))
    c = build.AddV2(build.Mul(build.Sigmoid(f), states[1]), build.Mul(build.Sigmoid(i), build.Tanh(g)))
    return [build.Mul(build.Sigmoid(o), build.Tanh(c)), c]

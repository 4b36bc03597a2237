"""Have the TFLite converter write each LSTM as one fused op, which keeps its state from call to call.

Call `interpreter.reset_all_variables()` before each sequence.
The converter knows an LSTM by its function's `api_implements`, and fuses it if its shapes are static and it has no mask.
A loop without that mark gets it, if its states also start at zero. Any other recurrent layer stays a loop, and loses the
mark, so that it is inlined and the pinned shapes reach it. `--fused-lstm` turns this on.

Flags: --target tflite
Before:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&layer)
    def layer(a: float32, api_implements="gru_1", api_preferred_device="CPU"):
        r = Tanh(a)
        return r
After:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&layer)
    def layer(a: float32):
        r = Tanh(a)
        return r
"""

from optihost import Graph, Item, Node

from ._marked_lstms import mark_loops

_MARKS = ("api_implements", "api_preferred_device", "forward_function_name", "backward_function_name")
_UNMASKED_ARGUMENTS = 6  # the sequence, two states, two kernels and a bias


def _is_fused_by_its_mark(call: Node, interface: str) -> bool:
    """The fused op keeps its states in tensors of a fixed size."""
    is_plain_lstm = interface.startswith("lstm_") and len(call.inputs) == _UNMASKED_ARGUMENTS
    return is_plain_lstm and all(value.fact.static_shape is not None for value in call.inputs)


def _declare_sequence_shape(graph: Graph, call: Node) -> None:
    """No shape shows through a marked function, and the next layer needs that of this one's sequence."""
    steps, state, sequence = call.inputs[0].fact.static_shape, call.inputs[1].fact.static_shape, call.outputs[1]
    users = [user for user in sequence.users if user.op != "Reshape"]
    if steps and state and users and sequence.fact.static_shape is None:
        with graph.edit("sequence_shape", call, same_values=False) as edit:
            shaped = edit.build.Reshape(sequence, [*steps[:2], state[1]])
            for user in users:
                edit.change(user, inputs=[shaped if value == sequence else value for value in user.inputs])


def _allow_state(graph: Graph, call: Node) -> None:
    """Without this attribute, a file with a fused LSTM is not written."""
    if not call.attrs.get("_may_keep_state"):
        with graph.edit("allow_state", at=call) as edit:
            edit.change(call, attrs={"_may_keep_state": True})


def optihost_optimize(graph: Graph, item: Item) -> None:
    mark_loops(graph, item)
    marked = [name for name in graph.functions if graph.functions[name].attrs.get("api_preferred_device") == "CPU"]
    if item.trainable or not marked:
        return
    calls = [call for name in marked for call in graph.call_graph.callers(name)]
    position = {row: index for index, row in enumerate(graph.order.tolist())}
    for call in sorted(calls, key=lambda call: position[call.row]):
        function = graph.functions[call.called_functions[0]]
        interface = function.attrs.get("api_implements", "")
        if _is_fused_by_its_mark(call, interface):
            _declare_sequence_shape(graph, call)
            _allow_state(graph, call)
        elif interface:
            with graph.edit("open_layer", call) as edit:
                edit.mark(function, dict.fromkeys(_MARKS))

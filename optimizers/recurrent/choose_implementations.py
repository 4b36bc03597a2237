"""Keep only the CPU one of a function's several implementations, so that it can be inlined and optimized.

tf-keras saves each LSTM and GRU twice, as a loop and as a cuDNN op, and TensorFlow picks one when it loads the model.
Both stay in a model that can still be trained, or that names any device but a CPU.

Before:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&on_gpu)
    def on_cpu(a: float32, api_implements="layer", api_preferred_device="CPU"):
        r = Tanh(a)
        return r
    def on_gpu(a: float32, api_implements="layer", api_preferred_device="GPU"):
        r = Snapshot(a)
        s = Tanh(r)
        return s
After:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&on_cpu)
    def on_cpu(a: float32):
        r = Tanh(a)
        return r
"""

from optihost import DType, Function, FunctionRef, Graph, Item


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.trainable or item.device_types != {"CPU"}:
        return
    interfaces: dict[str, list[Function]] = {}
    for function in graph.functions.values():
        if "api_implements" in function.attrs:
            interfaces.setdefault(function.attrs["api_implements"], []).append(function)
    if not interfaces:
        return
    call_graph = graph.call_graph
    callers = {each: call_graph.callers(each.name) for group in interfaces.values() for each in group}
    for group in interfaces.values():
        on_cpu = {_types(each): each for each in group if each.attrs.get("api_preferred_device") == "CPU"}
        moves = {
            call: on_cpu.get(_types(each))
            for each in group
            if each.attrs.get("api_preferred_device") != "CPU"
            for call in callers[each]
        }
        calls = [call for each in group for call in callers[each]]
        if not on_cpu or not calls or not all(chosen and "f" in call.attrs for call, chosen in moves.items()):
            continue
        with graph.edit("cpu_implementation", calls[0]) as edit:
            for call, chosen in moves.items():
                edit.change(call, attrs={"f": chosen and FunctionRef(chosen.name)})
            for function in group:
                edit.mark(function, {"api_implements": None, "api_preferred_device": None})


def _types(function: Function) -> tuple[tuple[DType, ...], ...]:
    return tuple(value.dtype for value in function.arguments), tuple(value.dtype for value in function.results)

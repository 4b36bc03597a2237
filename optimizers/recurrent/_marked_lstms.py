"""Puts an LSTM's loop, such as Keras 3 exports, into a function as tf-keras marks it for the TFLite converter."""

import numpy as np

from optihost import Builder, DType, Edit, FunctionRef, Graph, Item, ShapeAttr, Value, closure
from optihost.composites import Lstm

from ._loops import replace_loop, rewritable_loops
from ._needs import is_used
from ._steps import AllSteps, is_zeros
from ._weights import Weights, gate_weights


def mark_loops(graph: Graph, item: Item) -> None:
    for loop in rewritable_loops(graph, item):
        if len(cells := Lstm.within(loop)) == 1:
            steps = AllSteps(loop)
            # The trial takes back the new function if the loop has to stay.
            with graph.trial() as trial, graph.edit("marked_lstm", loop.node, same_values=False) as edit:
                if (results := _results(edit, steps, cells[0])) is not None:
                    replace_loop(edit, loop, results)
                    if edit.commit():
                        trial.keep()
            steps.build.discard()


def _results(edit: Edit, steps: AllSteps, lstm: Lstm) -> dict[Value, Value] | None:
    steps.stack_counters()
    steps.advance()
    x, states = lstm.x and steps.stacked.get(lstm.x), (lstm.hidden, lstm.cell)
    if x is None or x.dtype is not DType.float32 or len(shape := x.fact.static_shape or ()) != 3 or 0 in shape:
        return None
    gates = (lstm.input_gate, lstm.forget_gate, lstm.candidate, lstm.output_gate)
    weights = gate_weights(steps, gates, x, lstm.hidden.initial)
    if weights is None or any(each.peephole.any() for each in weights):
        return None
    sizes = (shape[1], len(weights[0].bias))
    if any(each.mask is not None or not is_zeros(each.initial) or each.initial.shape != sizes for each in states):
        return None
    steps.stacked[lstm.hidden.following] = hiddens = _layer(edit, steps.build, x, shape, weights)
    steps.advance()
    results = steps.plain_finals()
    for state in steps.loop.states:
        if state.final is not None and is_used(state.final):
            if state != lstm.hidden:
                return None
            results[state.final] = steps.build.GatherV2(hiddens, shape[0] - 1, 0)
    for collection in steps.loop.collections:
        if (stacked := steps.stacked.get(collection.item)) is None or stacked.shape is None:
            return None
        results[collection.stacked] = steps.collected(collection, stacked)
    return results


def _layer(edit: Edit, build: Builder, x: Value, shape: tuple[int, ...], weights: list[Weights]) -> Value:
    """The hidden states of all steps, from a function with the arguments and the results of tf-keras's own."""
    (length, batch, _), units = shape, len(weights[0].bias)
    start, none = np.zeros((batch, units), np.float32), np.zeros(units, np.float32)
    joined = (np.concatenate([each[part] for each in weights], -1) for part in range(3))
    given = [build.Transpose(x, [1, 0, 2]), *map(build.constant, (start, start, *joined))]
    rows, h, c, kernel, recurrent, bias = given
    both = build.ConcatV2([kernel, recurrent], 0)
    block = build.node("BlockLSTMV2", length, build.Transpose(rows, [1, 0, 2]), c, h, both, none, none, none, bias)
    last_c, last_h = (build.GatherV2(block.outputs[port], length - 1, 0) for port in (1, 6))
    results = [
        last_h,
        build.Transpose(block.outputs[6], [1, 0, 2]),
        build.Identity(last_h),
        last_c,
        build.constant(0.0),
    ]
    nodes = closure(
        (each.node for each in results), lambda node: [each.node for each in node.inputs if each not in given]
    )
    declared = [ShapeAttr(each.fact.static_shape) for each in given]
    function = build.graph.functions.define("lstm", list(nodes), given, results, shapes=declared)
    marks = {"api_implements": f"lstm_{function.name}", "api_preferred_device": "CPU"}
    edit.mark(function, marks | {"time_major": False, "go_backwards": False})
    call = build.node("PartitionedCall", given, f=FunctionRef(function.name), Tout=[DType.float32] * len(results))
    return build.Transpose(build.Reshape(call.outputs[1], [batch, length, units]), [1, 0, 2])

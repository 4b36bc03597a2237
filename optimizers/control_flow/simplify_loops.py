"""Move constants into the loops that use them, and remove the loop variables that nothing needs.

A large constant moves only if it is then stored once. A While keeps its first two variables, the counter and the
limit, which converters and gradients rely on, unless the target is TensorFlow and the model will not be trained.
A loop of Enter, Merge and Switch nodes also loses the variables that never change or that equal another, and the
control edges that order nothing.

Before:
    x = Placeholder(dtype=float32)
    loop = StatelessWhile(x, float32[]{2.0}, x, cond=&small, body=&step)
    y = Neg(loop)
    def small(a: float32, factor: float32, unused: float32):
        r = Less(a, float32[]{100.0})
        return r
    def step(a: float32, factor: float32, unused: float32):
        r = Mul(a, factor)
        s = Sin(unused)
        return r, factor, s
After:
    x = Placeholder(dtype=float32)
    loop = StatelessWhile(x, cond=&small, body=&step)
    y = Neg(loop)
    def small(a: float32):
        r = Less(a, float32[]{100.0})
        return r
    def step(a: float32):
        r = Mul(a, float32[]{2.0})
        return r
"""

from collections import Counter

from optihost import DType, Family, Graph, Item, Node, Preference, Trait, Value, closure, ops_with, origin

from ..reading.operands import SMALL_CONSTANT
from ..reading.trimming import unused_ends, used_results
from ._frames import simplify_frames


def optihost_optimize(graph: Graph, item: Item) -> None:
    # A v1 loop's gradient is built from a record of its nodes, and tf2onnx recognises recurrent cells by their Enters.
    if len(graph.rows("LoopCond")) and not item.trainable and not item.profile.wants(Preference.EXPORTED_FRAMES):
        simplify_frames(graph)
    if not len(graph.rows(*ops_with(Trait.WHILE))):
        return
    effects = graph.effects
    for family in graph.call_graph.families():
        bodies = {call.callees[0] for call in family.calls}
        if all(call.kind == "while" for call in family.calls) and bodies.isdisjoint(family.conditions):
            fixed = used_results(family) | _conventional(family.calls[0].node, item)
            if not item.profile.wants(Preference.WEIGHTS_AS_LOOP_INPUTS):
                _move_constants(graph, family, fixed)
            unused = unused_ends(family, effects, fixed)[1]
            if unused and len(unused) == len(family.calls[0].arguments):
                unused = unused_ends(family, effects, {0})[1]  # a While needs a variable
            if unused:
                graph.change_signature(family, drop_arguments=unused, drop_results=unused, rule="unused_variable")


def _conventional(loop: Node, item: Item) -> set[int]:
    """The positions of the counter and the limit that tf.while_loop puts first."""
    has_both = [value.dtype in (DType.int32, DType.int64) for value in loop.inputs[:2]] == [True, True]
    return {0, 1} if has_both and (item.trainable or item.profile.wants(Preference.LOOP_COUNTERS)) else set()


def _carriers(argument: Value, result: Node) -> list[Node] | None:
    """The nodes that hand an argument on to the next iteration, or None if the body returns something else."""
    if origin(result.inputs[0]) != argument:
        return None
    return list(closure([result], lambda node: (value.node for value in node.inputs if value != argument)))


def _move_constants(graph: Graph, family: Family, fixed: set[int]) -> None:
    loops, conditions = [call.node for call in family.calls], dict.fromkeys(family.conditions)
    bodies = [function for function in family.functions if function not in conditions]
    results = [body.result_nodes for body in bodies]
    columns = zip(*(function.arguments for function in (*bodies, *conditions)), strict=True)
    for index, starts in enumerate(zip(*(loop.inputs for loop in loops), strict=True)):
        arguments, tensor = next(columns), starts[0].tensor
        if tensor is None or any(start.tensor != tensor for start in starts[1:]):
            continue
        paths = [_carriers(argument, ends[index]) for argument, ends in zip(arguments, results, strict=False)]
        if not all(paths) or any(argument.node.is_opaque for argument in arguments):
            continue
        carriers = {node for path in paths for node in path or ()}
        readers = {value: found for value in arguments if (found := [n for n in value.users if n not in carriers])}
        if index in fixed and all(value.node.function in conditions for value in readers):
            continue  # a loop's limit: it would be stored twice, and nothing would fold
        if tensor.stored_bytes > SMALL_CONSTANT:
            # The variable, and with it the constant outside, must be sure to go.
            is_needed = index in fixed or any(value.node.control_users for value in arguments)
            is_needed |= any(node.use_count > 1 or node.control_users for node in carriers)
            is_needed |= any(
                start.node.use_count > count or start.node.placement for start, count in Counter(starts).items()
            )
            if is_needed or len(readers) > 1:
                continue
        for argument, found in readers.items():
            with graph.edit("invariant_constant", loops[0]) as edit:
                constant = graph.builder(argument.node).constant(tensor)
                for node in found:
                    edit.change(node, inputs=[constant if value == argument else value for value in node.inputs])

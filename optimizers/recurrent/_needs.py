"""What each output needs of a loop.

TensorFlow runs only those variables of a loop that the fetched outputs need, and what replaces a loop runs as a whole.
"""

from collections.abc import Collection, Iterable, Iterator

from optihost import DType, Item, Node, Trait, Value, closure
from optihost.composites import Loop

_BOOKKEEPING = ("TensorList", "TensorArray", "Range", "LoopCond", "_Retval")


def is_used(value: Value | None) -> bool:
    if value is None:
        return False
    return bool(value.users) or value.is_fetched or (value.node.op == "Exit" and bool(value.node.control_users))


def is_needed_whole(loop: Loop, item: Item) -> bool:
    """Whether an output that needs some of the loop already needs all of it that takes an input or may fail."""
    graph, function = loop.node.graph, loop.node.function
    results = [each.final for each in (*loop.states, *loop.counters, *loop.invariants) if is_used(each.final)]
    results += [each.stacked for each in loop.collections]
    ends = function.result_nodes if function else [graph[name] for name in sorted(item.nodes_to_preserve)]
    if len(results) < 2:
        return True
    after = graph.downstream([each.node for each in results if each])
    ends = [end for end in ends if end in after and end != loop.node]
    if len(ends) < 2:
        return True
    risks = [node for node in _needed(loop, [], filter(None, results)) if _is_risk(node, loop)]
    return all(node in needed for needed in (_needed(loop, [end]) for end in ends) for node in risks)


def _needed(loop: Loop, nodes: Iterable[Node], values: Iterable[Value] = ()) -> Collection[Node]:
    """All that these need. A While is followed variable by variable."""
    call = loop.node.call
    carried: dict[Node, list[Node]] = {}
    leaving: dict[Value, list[Node]] = {}
    if call is not None and call.condition is not None:
        body, condition = call.callees[0], call.condition
        columns = (loop.node.inputs, condition.arguments, body.arguments, body.result_nodes, loop.node.outputs)
        for initial, tested, current, following, final in zip(*columns, strict=True):
            carried[tested.node] = carried[current.node] = [initial.node, following]
            leaving[final] = [current.node, *condition.result_nodes, *loop.node.control_inputs]

    def givers(values: Iterable[Value]) -> Iterator[Node]:
        return (node for value in values for node in leaving.get(value, [value.node]))

    def sources(node: Node) -> list[Node]:
        return [*givers(node.inputs), *node.control_inputs, *carried.get(node, ())]

    return closure([*nodes, *givers(values)], sources)


def _is_risk(node: Node, loop: Loop) -> bool:
    """Whether a node is an input, or may fail for a reason of its own, as an index does."""
    if node.has(Trait.PLACEHOLDER) or any(value.is_fed for value in node.outputs):
        return True
    if node.op == "_Arg":
        return node.function == loop.node.function
    if node.has(Trait.FORWARDS) or node.op.startswith(_BOOKKEEPING):
        return False
    computed = [value.dtype for value in node.inputs if value.tensor is None]
    return not all(dtype.is_float or dtype is DType.bool for dtype in computed) and node.can_raise

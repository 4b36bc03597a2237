"""Which loops may be rewritten, and how new values take a loop's place."""

from collections.abc import Iterator, Mapping

from optihost import Edit, Graph, Item, Node, Trait, Value, ops_with, origin
from optihost.composites import Loop

from ..reading.cpu import CpuKernels
from ._needs import is_needed_whole, is_used


def rewritable_loops(graph: Graph, item: Item) -> Iterator[Loop]:
    """The counted loops that run on a CPU and do nothing but compute."""
    anchors = graph.nodes(*ops_with(Trait.WHILE), "LoopCond")
    if not anchors or item.trainable:
        return
    branches = graph.branches if len(graph.rows(*ops_with(Trait.SWITCH))) else None
    for node in filter(CpuKernels(graph, item).run, anchors):
        loop = Loop.of(node)
        if loop is None or not _only_computes(loop) or _has_check(loop) or not is_needed_whole(loop, item):
            continue
        # Inside a v1 branch or loop, what replaces a loop might run where the loop did not.
        entries = [each for each in loop.nodes if each.op == "Enter"] if node.op == "LoopCond" else [node]
        if branches is None or not any(map(branches.context, entries)):
            yield loop


def _only_computes(loop: Loop) -> bool:
    writes = {each.write for each in loop.collections}
    # A list may have no reader but its stack, not even an Identity, because nothing will stand for it.
    finals = [each.stacked.node.inputs[0] for each in loop.collections if loop.node.op != "LoopCond"]
    if any(each.node != loop.node or len(each.users) > 1 for each in finals):
        return False
    for node in loop.nodes:
        if node.has(Trait.FORWARDS) or node.op in ("LoopCond", "Identity", "Const", "NoOp"):
            if node.is_preserved and node.function is None and node.op != "Exit":
                return False
            continue
        is_read = node.op == "TensorArrayReadV3" and loop.sequence(node.output) is not None
        if node.is_preserved or node.control_users or not (node.is_pure or is_read or node in writes):
            return False
    arrays = _arrays(loop)
    stacks = {each.stacked.node for each in loop.collections}
    inside = {*loop.nodes, *arrays, *stacks}
    return not any(
        node.is_preserved
        or node.control_users
        or (node.op != "TensorArraySizeV3" and not inside.issuperset(node.users))
        for node in arrays
    )


def _has_check(loop: Loop) -> bool:
    """Whether a control edge in the body comes from a value that may be a check, and that a new loop might not compute."""
    idle = {each.current for each in loop.states if not is_used(each.final)}
    for node in loop.nodes:
        if any(each.op == "_Arg" for each in node.control_inputs):
            return True
        if node.has(Trait.IDENTITY) and (node.control_users or node.is_preserved):
            value = origin(node.inputs[0])
            if value in idle or (value.node.inputs and not value.node.has(Trait.FORWARDS) and value.node.can_raise):
                return True
    return False


def _arrays(loop: Loop) -> list[Node]:
    """The nodes around a v1 loop that make, fill and measure its TensorArrays."""
    entering = [node.inputs[0].node for node in loop.nodes if node.op == "Enter"]
    arrays = [node for node in entering if node.op == "TensorArrayV3"]
    others = [
        user for node in arrays for user in node.users if user.op in ("TensorArrayScatterV3", "TensorArraySizeV3")
    ]
    return list(dict.fromkeys(arrays + others))


def replace_loop(edit: Edit, loop: Loop, results: Mapping[Value, Value]) -> None:
    """Let new values stand for what a loop leaves, and for what is stacked after it. The loop is removed."""
    if loop.node.op != "LoopCond":
        edit.replace_loop([loop.node], results)
        return
    arrays = _arrays(loop)
    for node in arrays:
        if node.op == "TensorArraySizeV3":
            edit.forward(node, node.inputs[0].node.inputs[0])
    edit.replace_loop([*loop.nodes, *arrays], results)

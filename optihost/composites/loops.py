"""One view of a While and of a loop of Enter, Merge and Switch nodes, for loops that count their steps."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from optihost.ir.graph.frames import Frame
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin, readers
from optihost.ops.traits import Trait


def is_op(value: Value, *ops: str) -> bool:
    return value.node.op in ops and not value.node.is_opaque


def operands(value: Value, *ops: str) -> list[Value]:
    """The inputs of the node that gives a value, past any Identities. Empty unless it is one of these ops."""
    return [origin(each) for each in value.node.inputs] if is_op(value, *ops) else []


def is_number(value: Value, number: float) -> bool:
    array = origin(value).constant
    return array is not None and array.ndim == 0 and bool(array == number)


@dataclass(frozen=True)
class State:
    """A variable of a loop."""

    initial: Value
    current: Value
    """What a step starts from."""
    following: Value
    """What a step hands to the next."""
    final: Value | None
    """What the loop leaves. None in a v1 loop that has no Exit for it."""

    @property
    def update(self) -> Value:
        """`following` without its mask."""
        return self._masking[0]

    @property
    def mask(self) -> Value | None:
        """The condition of a Select that chooses between `update` and `current`."""
        return self._masking[1]

    @property
    def holds_on(self) -> bool:
        """The value of `mask` at which the state stays as it is."""
        return self._masking[2]

    @property
    def _masking(self) -> tuple[Value, Value | None, bool]:
        match operands(self.following, "Select", "SelectV2"):
            case [mask, update, self.current]:
                return update, mask, False
            case [mask, self.current, update]:
                return update, mask, True
        return self.following, None, False


class Collection(NamedTuple):
    """A value of each step that the loop writes to a TensorList or a TensorArray, and that is stacked afterwards."""

    item: Value
    stacked: Value
    size: Value
    """The length of the list. The steps fill it from the front, and the rest is zeros."""
    keeps_last: bool
    """Whether the list has one place, which every step overwrites."""
    creation: Node
    write: Node


class _Parts(NamedTuple):
    variables: dict[Value, State]
    """By the value that the condition sees."""
    condition: Value
    entering: dict[Value, Value]
    nodes: list[Node]


class Loop:
    """A loop that counts from zero to a limit that is known when it starts. It is valid until its nodes are edited."""

    node: Node
    """The While, or the LoopCond of a v1 loop."""
    nodes: tuple[Node, ...]
    """The nodes of its condition and its body, each after its inputs."""
    limits: tuple[Value, ...]
    """It takes as many steps as the least of these. The condition may compute one from invariants."""
    counters: tuple[State, ...]
    invariants: tuple[State, ...]
    collections: tuple[Collection, ...]
    states: tuple[State, ...]
    """The variables that are none of the three kinds above."""

    def __init__(self, node: Node, parts: _Parts) -> None:
        self.node, self.nodes = node, tuple(parts.nodes)
        variables = parts.variables.values()
        self.invariants = tuple(each for each in variables if each.following == each.current)
        self._outside = parts.entering | {
            value: each.initial
            for tested, each in parts.variables.items()
            if each.following == each.current
            for value in (tested, each.current)
        }
        self._unchanging: set[Node] = set()
        for each in self.nodes:
            if (each.is_pure or each.op == "ReadVariableOp") and all(map(self.is_invariant, each.inputs)):
                self._unchanging.add(each)
        self.counters = tuple(filter(self._counts, variables))
        self._times = {each.current for each in self.counters}
        others = [each for each in variables if each.following != each.current and each.current not in self._times]
        collected = {each: self._collection(each) for each in others}
        self.collections = tuple(filter(None, collected.values()))
        self.states = tuple(each for each in others if collected[each] is None)
        counted = {tested for tested, each in parts.variables.items() if each.current in self._times}
        self.limits = tuple(dict.fromkeys(self._limits(parts.condition, counted)))

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """The loop of a While or a LoopCond. None if it does not count its steps, or holds other v1 control flow."""
        parts = _while_parts(node) if node.has(Trait.WHILE) else _frame_parts(node) if node.op == "LoopCond" else None
        loop = None if parts is None else cls(node, parts)
        return loop if loop is not None and loop.limits else None

    def outside(self, value: Value) -> Value:
        """What an invariant is before it enters the loop. Any other value is returned as it is."""
        value = origin(value)
        return origin(self._outside.get(value, value))

    def is_invariant(self, value: Value) -> bool:
        """Whether a value of the body follows from constants, weights and invariants alone."""
        return value in self._outside or value.node in self._unchanging

    def sequence(self, value: Value) -> tuple[Value, int] | None:
        """If step t reads this value as slice t of an invariant tensor: that tensor, and the axis of the steps."""
        value = origin(value)
        node, inputs = value.node, [self.outside(each) for each in value.node.inputs]
        if is_op(value, "StridedSlice") and self.is_invariant(origin(node.inputs[0])):
            axis = self._sliced_axis(node)
            return None if axis is None else (inputs[0], axis)
        if len(inputs) < 2 or inputs[1] not in self._times or not self.is_invariant(origin(node.inputs[0])):
            return None
        if is_op(value, "TensorListGetItem") and is_op(inputs[0], "TensorListFromTensor"):
            return origin(inputs[0].node.inputs[0]), 0
        if is_op(value, "TensorArrayReadV3") and (scatter := operands(inputs[2], "TensorArrayScatterV3")):
            is_fresh = scatter[0] == inputs[0] and scatter[3].node == inputs[0].node
            # An array that is longer than what is scattered into it has zeros in its other places.
            size = operands(inputs[0], "TensorArrayV3")
            return (scatter[2], 0) if is_fresh and size and _is_equal(_range_end(scatter[1]), size[0]) else None
        if is_op(value, "GatherV2") and not node.attrs["batch_dims"]:
            axis = next((axis for axis in (0, 1) if is_number(inputs[2], axis)), None)
            return None if axis is None else (inputs[0], axis)
        return None

    def _sliced_axis(self, node: Node) -> int | None:
        """The axis of `t` in `x[t]` or `x[:, t]`."""
        attrs, begin = node.attrs, operands(origin(node.inputs[1]), "Pack")
        axis, strides = {1: 0, 2: 1}.get(attrs["shrink_axis_mask"]), origin(node.inputs[3]).constant
        if axis is None or len(begin) <= axis or begin[axis] not in self._times or strides is None:
            return None
        others = (1 << len(begin)) - 1 - (1 << axis)
        is_whole = attrs["begin_mask"] == attrs["end_mask"] == others and (strides == 1).all()
        return axis if is_whole and not attrs["ellipsis_mask"] and not attrs["new_axis_mask"] else None

    def _counts(self, variable: State) -> bool:
        terms = operands(variable.following, "Add", "AddV2")
        if not variable.initial.dtype.is_integer or not is_number(variable.initial, 0) or variable.current not in terms:
            return False
        return is_number(self.outside(terms[1 - terms.index(variable.current)]), 1)

    def _limits(self, condition: Value, counters: set[Value]) -> list[Value]:
        if both := operands(origin(condition), "LogicalAnd"):
            first, second = (self._limits(each, counters) for each in both)
            return first + second if first and second else []
        match operands(origin(condition), "Less"):
            case [counter, limit] if counter in counters and self.is_invariant(limit):
                return [self.outside(limit)] if self.outside(limit).shape == () else []
        return []

    def _collection(self, variable: State) -> Collection | None:
        creation, write, final = origin(variable.initial), variable.following, variable.final
        if final is None or final.is_fetched or readers(variable.current) != [write.node]:
            return None
        if write.is_fetched or any(user.op not in ("_Retval", "NextIteration") for user in readers(write)):
            return None
        if is_op(creation, "TensorListReserve") and is_op(write, "TensorListSetItem"):
            held, index, item = operands(write, "TensorListSetItem")
            size, stacks = origin(creation.node.inputs[1]), readers(final)
            if [each.op for each in stacks] != ["TensorListStack"] or write.node.attrs["resize_if_index_out_of_bounds"]:
                return None
        elif is_op(creation, "TensorArrayV3") and is_op(write, "TensorArrayWriteV3"):
            handle, index, item, held = operands(write, "TensorArrayWriteV3")
            size, stacks = origin(creation.node.inputs[0]), _whole_gathers(creation.node, final)
            if len(stacks) != 1 or self.outside(handle) != creation.node.output:
                return None
        else:
            return None
        keeps_last = is_number(size, 1) and is_number(self.outside(index), 0) and write.node.op == "TensorListSetItem"
        if held != variable.current or not (keeps_last or index in self._times) or stacks[0].is_opaque:
            return None
        return Collection(item, stacks[0].output, size, keeps_last, creation.node, write.node)


def _range_end(indices: Value) -> Value | int | None:
    """n, if these are the numbers from 0 to n - 1."""
    if (array := indices.constant) is not None:
        return array.size if np.array_equal(array, np.arange(array.size)) else None
    match operands(indices, "Range"):
        case [start, end, step] if is_number(start, 0) and is_number(step, 1):
            return end
    return None


def _is_equal(count: Value | int | None, size: Value) -> bool:
    known = count.fact.elements if isinstance(count, Value) else (count,)
    return count == size or (known is not None and None not in known and known == size.fact.elements)


def _whole_gathers(array: Node, flow: Value) -> list[Node]:
    """The nodes that stack all of a TensorArray, if nothing else reads it."""
    gathers = [each for each in readers(flow) if each.op != "TensorArraySizeV3"]
    size = origin(array.inputs[0])
    for gather in gathers:
        if gather.op != "TensorArrayGatherV3" or origin(gather.inputs[0]) != array.output:
            return []
        end = _range_end(origin(gather.inputs[1]))
        if isinstance(end, Value):
            is_whole = end == size or operands(end, "TensorArraySizeV3")[:1] == [array.output]
        else:
            is_whole = end is not None and is_number(size, end)
        if not is_whole or array.attrs["dynamic_size"]:
            return []
    return gathers


def _is_constant(initial: Value, following: Value) -> bool:
    """Whether a body returns the constant that the variable starts as."""
    return origin(initial).tensor is not None and origin(initial).tensor == origin(following).tensor


def _while_parts(node: Node) -> _Parts | None:
    call = node.call
    if call is None or call.condition is None or any(each.is_generic for each in call.functions) or node.is_opaque:
        return None
    condition, body = call.condition, call.callees[0]
    columns = (condition.arguments, node.inputs, body.arguments, body.results, node.outputs)
    variables = {
        tested: State(initial, current, current if _is_constant(initial, following) else origin(following), final)
        for tested, initial, current, following, final in zip(*columns, strict=True)
    }
    return _Parts(variables, condition.results[0], {}, condition.nodes() + body.nodes())


def _frame_parts(loop_cond: Node) -> _Parts | None:
    if (frame := Frame.of(loop_cond)) is None or any(len(each.exits) > 1 for each in frame.variables):
        return None
    entering = {node.output: node.inputs[0] for node in frame.enters if node.attrs["is_constant"]}
    variables, routing = {}, {loop_cond, *(value.node for value in entering)}
    for each in frame.variables:
        final = each.exits[0].output if each.exits else None
        variables[each.merge.output] = State(each.enter.inputs[0], each.current, origin(each.advance.inputs[0]), final)
        routing.update(each, each.exits)
    nodes = {other for node in frame.nodes for other in (node, *node.successors)}  # with the Exits
    if any(node.is_opaque or (node.has(Trait.ROUTES) and node not in routing) for node in nodes):
        return None
    return _Parts(variables, loop_cond.inputs[0], entering, sorted(nodes, key=lambda node: node.position))

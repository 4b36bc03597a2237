"""Holds the requests of a SavedModel to the shapes that its inputs declare.

The optimizers rely on those shapes, and a server checks none of them. So each input of a signature gets a guard when
the optimizers have run, and loses it when the model is read again. A guard raises for any other shape. Where the
original is seen to make the same of a request in any layout, such as `[batch]` for `[batch, 1]`, it reshapes instead.

A fully convolutional model takes images of any size. For the default target, inference is told to forget the declared
height and width, so that no optimizer can rely on them, and the guard leaves them open.
"""

import copy
import enum
import functools
import re
from collections.abc import Callable, Container, Iterator

import numpy as np

from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import HANDLES
from optihost.ir.analysis.closure import closure
from optihost.ir.analysis.inference import OPEN_SIZES
from optihost.ir.graph.functions import Function
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import find_value
from optihost.models.meta_graph import MetaGraph
from optihost.ops.facts import known_sizes
from optihost.ops.info import op_info
from optihost.ops.traits import Trait
from optihost.pipeline.task import Task

Dims = tuple[int | None, ...]

_GUARD_NAME = re.compile(r".*/takes_(declared_shape|same_batch|any_layout|any_size)(_[0-9]+)?", re.DOTALL)


class _Takes(enum.IntEnum):
    """The requests that give what the original gave, once they are reshaped as declared."""

    declared_shape = 0
    same_batch = 1
    any_layout = 2
    any_size = 3
    """It is not reshaped, since nothing relies on the sizes between its first and its last."""


class ShapeGuards:
    """The guards of one meta graph."""

    def __init__(self, meta: MetaGraph) -> None:
        """Takes the guards out that an earlier run has put in."""
        self._meta, self._takes = meta, remove_guards(meta.graph)
        self._needs: dict[str, list[str]] = {}
        """For each input, the outputs that needed it before the optimizers ran."""
        self._unchanged: object = None

    def moved_to(self, meta: MetaGraph) -> "ShapeGuards":
        """The same guards for a copy of the meta graph."""
        other = copy.copy(self)
        other._meta = meta
        return other

    def study(self) -> None:
        """Look at the graph as the optimizers are about to get it."""
        graph, inputs, outputs = self._meta.graph, self._inputs(), self._outputs()
        self._unchanged = None if self._takes else graph._stamp
        for value in inputs:
            if value.node.name not in self._takes and (takes := _what_it_takes(value, outputs)) is not None:
                self._takes[value.node.name] = takes
        self.note_needs()
        self._needs = {name: needing for name, needing in self._needs.items() if name in self._takes}

    def open_sizes(self, task: Task) -> None:
        """Call it before anything is rewritten. Other targets, plugins and a pinned shape all ask for fixed sizes."""
        is_default = task.pipeline.target == "portable" and all(each.is_builtin for each in task.plan.plugins)
        if not is_default or task.selection.input_shapes:
            return
        for value in self._inputs():
            # What an earlier run has relied on no longer shows in the graph.
            if self._takes.get(value.node.name, _Takes.any_size) is _Takes.any_size and _is_only_convolved(value):
                self._meta.graph.update(value.node, attrs={OPEN_SIZES: True})

    def note_needs(self) -> None:
        """All that can be learned from a graph that may have been optimized before. Each guard is then strict."""
        inputs = self._inputs()
        for output in self._outputs():
            reached = self._meta.graph.reachable(np.array([output.row]), past_feeds=False)
            for name in (value.node.name for value in inputs if reached[value.node.row]):
                self._needs.setdefault(name, []).append(output.name)

    def add(self) -> None:
        self._add()
        for value in self._inputs():
            if OPEN_SIZES in value.node.attrs:
                self._meta.graph.update(value.node, attrs={OPEN_SIZES: None}, same_values=True)

    def _taken_by(self, node: Node) -> _Takes:
        if OPEN_SIZES in node.attrs:
            return _Takes.any_size
        takes = self._takes.get(node.name, _Takes.declared_shape)
        return _Takes.declared_shape if takes is _Takes.any_size else takes

    def _add(self) -> None:
        graph = self._meta.graph
        if self._unchanged == graph._stamp:
            return
        inputs = {value: dims for value in self._inputs() if (dims := _relied_on(value)) is not None}
        control_inputs: dict[Node, list[Value]] = {}
        for output in self._outputs():
            # An output that has been worked out from an input's shape alone no longer reads that input.
            reached = graph.reachable(np.array([output.row]))
            lost = [each for each in inputs if not reached[each.node.row]]
            control_inputs[output] = [each for each in lost if output.name in self._needs.get(each.node.name, ())]
        controls = dict.fromkeys(value for values in control_inputs.values() for value in values)
        guarded, packs = _places({each: (dims, self._taken_by(each.node)) for each, dims in inputs.items()}, controls)
        users = dict.fromkeys(user for value in guarded for user in value.users)
        guards = {value: _guard(value, *each) for value, each in guarded.items()}
        for user in users:
            keeps = user in packs and user.output in guards
            graph.update(user, inputs=[v if keeps else guards.get(v, v) for v in user.inputs], same_values=True)
        for value in controls:
            # Grappler would turn a node whose value nobody reads into a NoOp.
            graph.update(guards[value].node, attrs={"_grappler_do_not_remove": True}, same_values=True)
        for output, values in control_inputs.items():
            if values:
                after = [*output.control_inputs, *(guards[value].node for value in values)]
                graph.update(output, control_inputs=after, same_values=True)

    def _inputs(self) -> list[Value]:
        names = self._meta.signature_inputs()
        values = (find_value(self._meta.graph, name, "input") for name in self._meta.present(dict.fromkeys(names)))
        return [each for each in values if each.node.op.startswith("Placeholder") and each.dtype not in HANDLES]

    def _outputs(self) -> list[Node]:
        names = self._meta.present(self._meta.signature_outputs())
        return list(dict.fromkeys(find_value(self._meta.graph, name, "output").node for name in names))


def _places(
    wanted: dict[Value, tuple[Dims, _Takes]], controls: Container[Value]
) -> tuple[dict[Value, tuple[int, Dims, _Takes]], set[Node]]:
    """The values to guard, each with the axis of its batch, and the Packs among them.

    A Pack fails unless its inputs have one shape, so one guard after it does for all of them.
    """
    is_needed = functools.cache(_is_needed_by_results)
    reads = {value: _as_argument(value, is_needed) for value in wanted}
    alike: dict[Value, tuple[Dims, _Takes] | None] = {}
    for value, read in reads.items():
        # The guard also meets what a function's other callers pass, and inference gives what all have in common.
        is_agreed = alike.get(read, wanted[value]) == wanted[value] and (
            read == value or known_sizes(read.shape) == wanted[value][0]
        )
        alike[read] = wanted[value] if is_agreed else None
    users = dict.fromkeys(user for read in alike for user in read.users)
    packs = {user for user in users if _packs_alike(user, alike) and is_needed(user)}
    guarded = {
        value: (0, *wanted[value]) for value, read in reads.items() if value in controls or set(read.users) - packs
    }
    unguarded = {read for value, read in reads.items() if value not in guarded}
    for pack in (user for user in users if user in packs and not unguarded.isdisjoint(user.inputs)):
        dims, takes = alike[pack.inputs[0]] or ((), _Takes.declared_shape)
        guarded[pack.output] = (1, (len(pack.inputs), *dims), takes)
    return guarded, packs


def _is_needed_by_results(node: Node) -> bool:
    ends = node.function.result_nodes if node.function else []
    return all(node.graph.reachable(np.array([end.row]))[node.row] for end in ends)


def _as_argument(value: Value, is_needed: Callable[[Node], bool]) -> Value:
    """An input in the innermost function that it is only handed to. A guard there still comes before every result."""
    seen = set[Value]()
    while value not in seen and value.node.use_count - value.node.is_preserved == 1 and not value.is_fetched:
        seen.add(value)
        call = value.users[0].call if value.users else None
        if call is None or call.kind != "call" or call.is_unit or call.callees[0].is_unit or not is_needed(call.node):
            break
        argument = call.callees[0].arguments[call.node.inputs.index(value)]
        if not argument.users:
            break
        value = argument
    return value


def _given_by(value: Value) -> list[Value]:
    """The values of the top level that are handed down to this one."""

    def passed(each: Value) -> list[Value]:
        function = each.node.function
        if function is None or each.node.op != "_Arg":
            return []
        calls = (node.call for node in each.node.graph.call_graph.callers(function.name))
        return [call.arguments[function.arguments.index(each)] for call in calls if call]

    return [each for each in closure([value], passed) if each.node.function is None]


def _guards(graph: Graph) -> Iterator[tuple[Node, Value, dict[str, _Takes]]]:
    """Each guard, the value that it reads, and what the inputs behind that take."""
    for node in graph.nodes("EnsureShape", "Reshape"):
        if named := _GUARD_NAME.fullmatch(node.name):
            source = node.inputs[0].node.inputs[0] if node.inputs[0].node.op == "Slice" else node.inputs[0]
            inputs = source.node.inputs if source.node.op == "Pack" else [source]
            yield node, source, {value.node.name: _Takes[named[1]] for each in inputs for value in _given_by(each)}


def reshaped_inputs(graph: Graph) -> set[str]:
    """The placeholders whose guards take other shapes than the declared one."""
    reshaped = (_Takes.same_batch, _Takes.any_layout)
    return {name for _, _, inputs in _guards(graph) for name, takes in inputs.items() if takes in reshaped}


def remove_guards(graph: Graph) -> dict[str, _Takes]:
    """Returns what each input that had a guard took."""
    found: dict[str, _Takes] = {}
    for node, source, inputs in list(_guards(graph)):
        found |= inputs
        for user in node.control_users:
            after = [source.node if each == node else each for each in user.control_inputs]
            graph.update(user, control_inputs=after, same_values=True)
        graph.reroute(node.output, source, same_values=True)
        if node.is_alive:
            graph.delete([node])
    return found


def _relied_on(value: Value) -> Dims | None:
    """What inference takes an input's shape to be. A default need not have the declared one."""
    return known_sizes(value.shape) if value.node.inputs or OPEN_SIZES in value.node.attrs else value.declared_shape


def _is_only_convolved(fed: Value) -> bool:
    """Whether an input with fixed sizes is convolved, and is neither measured nor reshaped before it is reduced."""
    dims, met = fed.declared_shape or (), set[str]()
    if len(dims) < 3 or all(size is None for size in dims[1:-1]) or fed.node.inputs:
        return False

    def follow(value: Value) -> Iterator[Value]:
        for user in value.users:
            if user.has(Trait.CONVOLUTION):
                met.add("fixed" if user.attrs.get("data_format", "").startswith("NC") else "convolution")
            if (call := user.call) and call.kind == "call":
                yield from (
                    each
                    for each, given in zip(call.callees[0].arguments, call.arguments, strict=True)
                    if given == value
                )
            elif call or user.op == "Reshape" or user.has(Trait.MEASURES | Trait.ROUTES):
                met.add("fixed")
            elif user.op == "_Retval" and user.function:
                port, callers = user.function.result_nodes.index(user), call_graph.callers(user.function.name)
                yield from (each for node in callers for each in node.outputs[port : port + 1])
            elif not user.has(Trait.REDUCTION) and "fixed" not in met:
                yield from user.outputs

    call_graph = fed.node.graph.call_graph
    closure([fed], follow)
    return met == {"convolution"}


def _packs_alike(node: Node, wanted: dict[Value, tuple[Dims, _Takes] | None]) -> bool:
    if node.op != "Pack" or node.attrs["axis"] != 0 or node.is_preserved or not node.users:
        return False
    kinds = {wanted.get(each) for each in node.inputs}
    return len(kinds) == 1 and None not in kinds


def _guard(value: Value, batch_axis: int, dims: Dims, takes: _Takes) -> Value:
    graph = value.node.graph
    build, sizes = graph.builder(value.node), [-1 if size is None else size for size in dims]
    row = sizes[batch_axis + 1 :]
    is_open = not row or min(row) <= 0
    if (is_open and takes is not _Takes.any_size) or (takes is _Takes.same_batch and dims[batch_axis] is not None):
        takes = _Takes.declared_shape
    name = f"{value.node.name}/takes_{takes.name}"
    if takes is _Takes.any_layout:
        return build.Reshape(value, sizes, name=name)
    if takes is _Takes.same_batch:
        return build.Reshape(
            value, build.ConcatV2([build.Slice(build.Shape(value), [0], [batch_axis + 1]), row], 0), name=name
        )
    if graph.producer >= op_info("EnsureShape").since:
        return build.EnsureShape(value, shape=ShapeAttr(dims), name=name)
    # For a TensorFlow that lacks that op: the slice fails for another rank or less, and the reshape for more.
    begin, size = (build.constant(each, "int32") for each in ([0] * len(sizes), sizes))
    return build.Reshape(build.Slice(value, begin, size), build.Shape(value), name=name)


def _what_it_takes(fed: Value, outputs: Container[Node]) -> _Takes | None:
    """Follows an input through the ops that ignore its layout, up to those that end it. None if nothing uses it."""
    shaped_alike: dict[Value, Value] = {fed: fed}
    """For each value that is reached, the first one that has the same shape in every run."""
    demands, mixing, callers = set[_Takes](), set[Node](), dict[Function, Node]()

    def follow(value: Value) -> Iterator[Value]:
        if value.node in outputs:
            demands.add(_Takes.declared_shape)
        elif value.node.control_users:
            demands.add(_Takes.any_layout)
        for user in value.users:
            positions = [index for index, each in enumerate(user.inputs) if each == value]
            first, onward = shaped_alike[value], []
            if (call := user.call) and call.kind == "call" and callers.setdefault(call.callees[0], user) == user:
                onward = [each for index, each in enumerate(call.callees[0].arguments) if index in positions]
            elif user.op == "_Retval" and user.function in callers:
                onward = callers[user.function].outputs[user.function.result_nodes.index(user) :][:1]
            elif user.has(Trait.UNARY | Trait.IDENTITY) or (user.op == "LookupTableFindV2" and positions == [1]):
                onward = user.outputs[:1]
            elif user.has(Trait.BINARY) or user.op == "SelectV2":
                onward = user.outputs
                mixing.add(user)
            elif _is_lookup(user) and positions == [1]:
                onward, first = user.outputs, user.output
            elif user.op == "Reshape" and positions == [0]:
                demands.add(_Takes.any_layout if _has_no_zero(user.inputs[1]) else _Takes.same_batch)
            elif user.op == "Shape" and all(map(_takes_first, user.users)):
                demands.add(_Takes.same_batch)
            else:
                demands.add(_Takes.declared_shape)
            for each in onward:
                shaped_alike.setdefault(each, first)
            if _Takes.declared_shape not in demands:
                yield from onward

    closure([fed], follow)
    for node in mixing if _Takes.declared_shape not in demands else ():
        if any(shaped_alike.get(each) != shaped_alike[node.output] and each.shape != () for each in node.inputs):
            return _Takes.declared_shape
    return min(demands, default=None)


def _is_lookup(node: Node) -> bool:
    """Whether a node gives a row of a table for each index."""
    is_gather = node.op in ("Gather", "ResourceGather") or (node.op == "GatherV2" and node.inputs[2].number == 0)
    return is_gather and not node.attrs.get("batch_dims")


def _has_no_zero(shape: Value) -> bool:
    return shape.constant is not None and bool(shape.constant.all())


def _takes_first(node: Node) -> bool:
    """Whether a node is `shape[0]`."""
    if node.op != "StridedSlice" or (begin := node.inputs[1].constant) is None:
        return False
    masks = [node.attrs[f"{name}_mask"] for name in ("shrink_axis", "ellipsis", "new_axis")]
    return begin.tolist() == [0] and masks == [1, 0, 0]

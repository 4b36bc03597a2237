"""Changes or opens sizes that an input has fixed, if the graph can be shown to work with the new ones.

Shapes are inferred for the old sizes and for the new ones, and each node that sees a difference must carry it on. An open
size is tried as a multiple of the old one. `baked` rewrites the constants that spell an old size out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from optihost.errors import InputError
from optihost.io.formats.attrs import ShapeAttr
from optihost.ir.graph.functions import Function
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery import baked
from optihost.models.surgery.differences import Differences, Dims, Misfit, dims_of
from optihost.ops.traits import Trait
from optihost.pipeline.interface import Interface, find_value, forget_shapes, pin_inputs

_MULTIPLES = (2, 3, 5, 7)
"""For each axis in turn. Inputs that share an axis must grow alike, and different axes must be told apart."""
_JOINS = ("Concat", "ConcatV2", "Pack", "AddN")
_SUMMARIES = ("ArgMax", "ArgMin", "L2Loss", "_Retval", "Assert", "PrintV2")


@dataclass
class Resized:
    inputs: set[Value] = field(default_factory=set)
    """Those that now take a size which they did not take before."""
    warnings: list[str] = field(default_factory=list)


def resize_inputs(graph: Graph, shapes: Mapping[str, Sequence[int | None]]) -> Resized:
    """Give inputs these shapes where they contradict the present ones. `pin_inputs` does, and checks, all the rest."""
    changes: dict[Value, tuple[Dims, Dims]] = {}
    cuts = set()
    for name, given in shapes.items():
        value, new = find_value(graph, name, "input"), tuple(None if size == -1 else size for size in given)
        with graph._trusting_variables():
            old = value.declared_shape if value.node.op.startswith("Placeholder") else dims_of(value)
        is_valid = all(size is None or (type(size) is int and 0 < size < 2**31) for size in new)
        if not is_valid or old is None or len(old) != len(new) or value.node.op == "PlaceholderWithDefault":
            continue
        if any(before not in (None, after) for before, after in zip(old, new, strict=True)):
            changes[value] = (
                old,
                tuple(None if before is None else after for before, after in zip(old, new, strict=True)),
            )
            if value.node.op != "Placeholder":
                cuts.add(value)
                pin_inputs(graph, Interface(), {name: old}, {})
    if not changes or not (misfit := _attempt(graph, changes)):
        return Resized(set(changes))
    if cuts == changes.keys():  # the old sizes were only inferred, and the caller may know better
        for value, (_, new) in changes.items():
            _declare(value, new)
        return Resized(cuts, [f"the new shape of {_names(changes)} may not work: {misfit}"])
    closed = {
        value: (old, tuple(before if after is None else after for before, after in zip(old, new, strict=True)))
        for value, (old, new) in changes.items()
    }
    kept = _names({value: change for value, change in changes.items() if change != closed[value]})
    closed = {value: (old, new) for value, (old, new) in closed.items() if old != new}
    if closed and (refusal := _attempt(graph, closed) if kept else misfit):
        raise InputError(f"cannot change the shape of {_names(closed)}: {refusal}")
    return Resized(set(closed), [f"{kept} keeps its old size where -1 was given: {misfit}"])


def _names(changes: Mapping[Value, object]) -> str:
    return ", ".join(repr(value.node.name) for value in changes)


def _declare(value: Value, dims: Dims) -> None:
    value.node.graph.update(value.node, attrs={"shape": ShapeAttr(dims)})


def _attempt(graph: Graph, changes: Mapping[Value, tuple[Dims, Dims]]) -> Misfit | None:
    """Make the changes, or leave the graph as it is and return why not."""
    try:
        with graph.trial() as trial, graph._trusting_variables():
            for value in changes:
                forget_shapes(value)
            differences = Differences(graph)
            for value, (old, new) in changes.items():
                tried = (
                    size * _MULTIPLES[axis % len(_MULTIPLES)] if size and after is None else after
                    for axis, (size, after) in enumerate(zip(old, new, strict=True))
                )
                _declare(value, tuple(tried))
            for value in changes:
                differences.note_input(value)
            _follow_all(graph.nodes(top_level=True), differences, set())
            for value, (_, new) in changes.items():
                _declare(value, new)
            trial.keep()
    except Misfit as misfit:
        return misfit
    return None


def _follow_all(nodes: list[Node], differences: Differences, seen: set[Function]) -> None:
    """Go through nodes in the order in which they run. A call's shapes follow from the bodies of its functions."""
    for node in nodes:
        for function in node.call.functions if node.call else ():
            _check_arguments(node, function, differences)
            if function not in seen:
                seen.add(function)
                _follow_all(function.nodes(), differences, seen)
        _follow(node, differences)


def _check_arguments(node: Node, function: Function, differences: Differences) -> None:
    assert node.call is not None
    for argument, given in zip(function.arguments, node.call.arguments, strict=True):
        differences.check_known(argument, node)
        if differences.is_affected(given) and len(differences.axes(argument)) < max(len(differences.axes(given)), 1):
            differences.untracked.add(argument)


def _follow(node: Node, differences: Differences) -> None:
    """Raise Misfit unless the node works with the new shapes of its inputs, perhaps after a rewrite."""
    inputs = node.inputs
    if node.op == "Assert" and differences.elements(inputs[0]) != inputs[0].fact.elements == (False,):
        raise Misfit(node, "checks for the old size")
    if not any(map(differences.is_affected, inputs)):
        return
    is_handled = baked.rewrite(node, differences)
    for value in node.outputs:
        differences.check_known(value, node)
    if any(value in differences.untracked for value in inputs):
        differences.untracked.update(value for value in node.outputs if None in (differences.old(value) or (None,)))
    if not is_handled and not node.call:
        _check_operands(node, differences)
        _check_carried(node, differences)


def _check_operands(node: Node, differences: Differences) -> None:
    """Sizes that had to agree must still agree."""
    is_join, inputs = node.op in _JOINS, node.inputs
    if not is_join and not node.has(Trait.ELEMENTWISE):
        return
    joined = inputs.pop(0 if node.op == "Concat" else -1).fact.ints if node.op.startswith("Concat") else None
    shapes = [dims for dims in map(dims_of, inputs) if dims]
    rank = max(map(len, shapes), default=0)
    for axis in range(-rank, 0):
        sizes = {dims[axis] for dims in shapes if len(dims) >= -axis} - ({None} if is_join else {None, 1})
        if len(sizes) > 1 and not (joined and joined[0] % rank == axis % rank):
            raise Misfit(node, "has another operand of the old size")


def _check_carried(node: Node, differences: Differences) -> None:
    """A changed size must come out again, unless the node is one that takes any size and gives a summary."""
    taken = [differences.axes(value) for value in node.inputs]
    outputs = node.outputs
    was_one = any(differences.size(v, axis) == 1 for v, axes in zip(node.inputs, taken, strict=True) for axis in axes)
    if not was_one and any(differences.size(v, axis) == 1 for v in outputs for axis in differences.axes(v)):
        raise Misfit(node, "used to reduce the old size to 1, and no longer would")
    if max((len(differences.axes(value)) for value in outputs), default=0) >= max(map(len, taken)):
        return
    is_contracted = (node.has(Trait.PRODUCT) or node.op == "Einsum") and all(taken)
    if is_contracted or node.has(Trait.REDUCTION | Trait.MEASURES) or node.op in _SUMMARIES:
        return
    if node.op == "StridedSlice" and baked.picks_an_end(node, differences):
        return
    unknown = max((differences.old(value) or ()).count(None) for value in node.inputs)
    hidden = [value for value in outputs if (old := differences.old(value)) is None or old.count(None) > unknown]
    if not hidden:
        raise Misfit(node, "is made for the old size")
    differences.untracked.update(hidden)

"""Gives inputs their new sizes, one kind of axis at a time, and takes all of it back if a node does not fit."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from optihost.errors import InputError
from optihost.io.formats.attrs import ShapeAttr
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import Interface, find_value, forget_shapes, pin_inputs, split_name
from optihost.models.surgery.resizing.change import Change, Changes, Misfit, Part, Trace
from optihost.models.surgery.resizing.following import follow
from optihost.models.surgery.resizing.outputs import refuse_stored_outputs
from optihost.models.surgery.resizing.recurrent import with_known_lengths
from optihost.ops.facts import known_sizes

_MULTIPLES = (2, 3, 5, 7)
"""Shapes are inferred with an open size at a multiple of the old one. Inputs that share an axis must grow alike."""


@dataclass
class Resized:
    inputs: set[Value] = field(default_factory=set)
    """Those that now take a size which they did not take before."""
    warnings: list[str] = field(default_factory=list)


def resize_inputs(
    graph: Graph, shapes: Mapping[str, Sequence[int | None]], outputs: Collection[str], kept: Iterable[str]
) -> Resized:
    """Give inputs these shapes where they contradict the present ones. `pin_inputs` does, and checks, all the rest.

    The `outputs` that are fetched with these inputs and the `kept` nodes must stay right, and other nodes must only fit.
    With neither, every node counts as kept.
    """
    changes = {}
    for name, given in shapes.items():
        value, new = find_value(graph, name, "input"), tuple(None if size == -1 else size for size in given)
        with graph._trusting_variables():
            old = value.declared_shape if value.node.op.startswith("Placeholder") else known_sizes(value.shape)
        is_valid = all(size is None or (type(size) is int and 0 < size < 2**31) for size in new)
        if not is_valid or old is None or len(old) != len(new) or value.node.op == "PlaceholderWithDefault":
            continue
        if any(before not in (None, after) for before, after in zip(old, new, strict=True)):
            if value.node.op != "Placeholder":
                pin_inputs(graph, Interface(), {name: old}, {})
            pairs = zip(old, new, strict=True)
            changes[value] = (old, tuple(None if before is None else after for before, after in pairs))
    roots = [graph[name] for each in (*outputs, *kept) if (name := split_name(each)[0]) in graph]
    ends = [(graph[name], port or 0) for name, port in map(split_name, outputs) if name in graph]
    fetched = [value for node, port in ends for value in node.outputs[port : port + 1]]
    if not changes or not (misfit := _attempt(graph, changes, roots, fetched)):
        return Resized(set(changes))
    closed = {
        value: (old, tuple(before if after is None else after for before, after in zip(old, new, strict=True)))
        for value, (old, new) in changes.items()
    }
    unopened = _names({value: change for value, change in changes.items() if change != closed[value]})
    closed = {value: (old, new) for value, (old, new) in closed.items() if old != new}
    if closed and (refusal := _attempt(graph, closed, roots, fetched) if unopened else misfit):
        raise InputError(f"cannot change the shape of {_names(closed)}: {refusal}")
    return Resized(set(closed), [f"{unopened} keeps its old size where -1 was given: {misfit}"])


def _names(changes: Mapping[Value, object]) -> str:
    return ", ".join(repr(value.node.name) for value in changes)


def _declare(value: Value, sizes: Mapping[int, int | None]) -> None:
    dims = tuple(sizes.get(axis, size) for axis, size in enumerate(value.declared_shape or ()))
    value.node.graph.update(value.node, attrs={"shape": ShapeAttr(dims)})


def _stages(changes: Changes) -> list[dict[Value, list[int]]]:
    """The axes that change together: first each batch, which is an axis of size 1, and then all the others."""
    batches: dict[tuple[int | None, int], dict[Value, list[int]]] = {}
    others: dict[Value, list[int]] = {}
    for value, (old, new) in changes.items():
        changed = [axis for axis in range(len(old)) if old[axis] != new[axis]]
        for count, axis in enumerate(axis for axis in changed if old[axis] == 1):
            batches.setdefault((new[axis], count), {})[value] = [axis]
        if lengths := [axis for axis in changed if old[axis] != 1]:
            others[value] = lengths
    return [*batches.values(), *filter(None, [others])]


def _attempt(graph: Graph, changes: Changes, roots: list[Node], fetched: list[Value]) -> Misfit | None:
    """Make the changes, or leave the graph as it is and return why not."""
    try:
        with graph.trial() as trial, graph._trusting_variables():
            for value in changes:
                forget_shapes(value)
            with with_known_lengths(graph):
                for stage in _stages(changes):
                    _resize(graph, stage, changes, roots)
            refuse_stored_outputs(fetched, changes)
            trial.keep()
    except Misfit as misfit:
        return misfit
    return None


def _resize(graph: Graph, stage: Mapping[Value, list[int]], changes: Changes, roots: list[Node]) -> None:
    is_batch = all(changes[value][0][axes[0]] == 1 for value, axes in stage.items())
    opens = any(changes[value][1][axis] is None for value, axes in stage.items() for axis in axes)
    change, traces = Change(graph, is_batch, opens), {}
    for value, axes in stage.items():
        old, new = changes[value]
        parts = {
            axis: Part(
                size, new[axis] or size * _MULTIPLES[0 if is_batch else axis % len(_MULTIPLES)], is_first=axis == 0
            )
            for axis in axes
            if (size := old[axis])
        }
        _declare(value, {axis: part.new for axis, part in parts.items()})
        traces[value] = Trace(tuple((parts[axis],) if axis in parts else () for axis in range(len(old))))
    follow(change, graph.nodes(top_level=True), traces, roots)
    for value, axes in stage.items():
        _declare(value, {axis: changes[value][1][axis] for axis in axes})

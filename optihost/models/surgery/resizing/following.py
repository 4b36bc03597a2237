"""Carries the changed axes through a graph and its functions, and holds each answer against the inferred shapes."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.calls import Call
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing import arithmetic, moves, reshapes, windows  # noqa: F401 (they register rules)
from optihost.models.surgery.resizing.change import (
    UNTOUCHED,
    Change,
    Count,
    Doubt,
    Misfit,
    Part,
    Trace,
    elements_of,
    is_open,
    new_size,
    outline,
    parts_of,
    sizes_of,
)
from optihost.models.surgery.resizing.counts import (
    carried_counts,
    refuse_stored_shape,
    refuse_stored_size,
    refuse_stored_steps,
)
from optihost.models.surgery.resizing.growth import growth_of
from optihost.models.surgery.resizing.paddings import refuse_padding, refuse_unexplained_padding
from optihost.models.surgery.resizing.recurrent import check_layer, layer_of
from optihost.models.surgery.resizing.step import RULES, Step
from optihost.ops.traits import Trait

_REPORTS = ("Assert", "PrintV2", "NoOp")
_LOST = Trace(is_lost=True)


def follow(change: Change, nodes: list[Node], inputs: dict[Value, Trace], roots: list[Node]) -> None:
    """Rewrite the nodes that hold an old size. Raises Misfit for the first one that cannot be shown to be right."""
    running = roots[0].graph.upstream(roots) if roots else nodes
    ends = roots or [node for node in nodes if not node.use_count and node.op not in _REPORTS]
    follower = _Follower(change, _parts_in(inputs.values()))
    follower.walk(nodes, inputs, _deciding(ends, running))
    for cast in follower.casts:
        refuse_stored_shape(cast, change)
    for size, doubt in change.doubts.items():
        if size not in change.fixed_widths:
            raise doubt
    refuse_padding(_parts_in(inputs.get(value, UNTOUCHED) for node in ends for value in node.outputs))


def _has_lasting_effects(node: Node) -> bool:
    if not node.call:
        return node.has_effects and node.op not in _REPORTS
    calls = node.graph.call_graph
    bodies = (node.graph.functions[name].nodes() for name in calls.reachable(node.called_functions))
    return any(not each.call and _has_lasting_effects(each) for body in bodies for each in body)


def _deciding(ends: list[Node], running: Collection[Node]) -> Collection[Node]:
    """The nodes whose values reach a result or a state. A check may well look at all examples at once."""
    starts = [*ends, *filter(_has_lasting_effects, running)]
    return closure(starts, lambda node: (value.node for value in node.inputs))


def _is_draw(node: Node) -> bool:
    return "Random" in node.op or "TruncatedNormal" in node.op


class _Follower:
    def __init__(self, change: Change, parts: Collection[Part]) -> None:
        self._change, self._parts = change, parts
        self.casts: list[Node] = []
        self._results: dict[tuple[Function, tuple[Trace, ...], bool], tuple[list[Part], list[Trace]]] = {}

    def walk(self, nodes: list[Node], traces: dict[Value, Trace], deciding: Collection[Node]) -> None:
        given = {value.node for value in traces}
        for node in nodes:
            step = Step(self._change, node, traces)
            if node in deciding:
                refuse_stored_size(step, self._parts)
                refuse_stored_steps(step, self._parts)
                if node.op == "Cast":
                    self.casts.append(node)
            if node not in given and (any(value in traces for value in step.inputs) or _is_draw(node)):
                outputs = self._outputs(step, node in deciding)
                traces.update(pair for pair in zip(node.outputs, outputs, strict=False) if pair[1] != UNTOUCHED)
            for value in node.outputs if not node.loop_depth else ():
                self._change.note(value, step.trace(value).axes)
                for axis, factors in enumerate(step.trace(value).axes):
                    if len(factors) == 1 and isinstance(factors[0], Part):
                        factors[0].homes.setdefault(node.function, (value, axis))

    def _outputs(self, step: Step, decides: bool) -> list[Trace]:
        node = step.node
        outputs = [_LOST] * len(node.outputs)
        try:
            if not any(step.trace(value).is_lost for value in step.inputs):
                outputs = self._call(step, node.call, decides) if node.call else self._apply(step)
        except Doubt:
            if decides:
                raise
        for value, trace in zip(node.outputs, outputs, strict=False):
            self._check(value, trace)
        return outputs

    def _apply(self, step: Step) -> list[Trace]:
        node, given = step.node, list(map(step.trace, step.inputs))
        is_drawn = step.is_batch and (_is_draw(node) or any(trace.is_drawn for trace in given))
        if not any(trace.axes or trace.is_measured for trace in given):
            return [Trace(is_drawn=is_drawn, counts=carried_counts(step), growth=growth_of(step))] * len(node.outputs)
        if node.op == "Assert" and self._change.old_elements[step.inputs[0]] != elements_of(step.inputs[0]) == (False,):
            raise Misfit(node, "checks for the old size")
        if node.op in (*_REPORTS, "_Retval"):
            return []
        if node.has(Trait.NEXT_ITERATION):
            for head in node.users:
                _check_same(node, step.trace(head.outputs[0]), given[0])
        if node.op not in RULES:
            raise Doubt(node, "is not known to work with another size")
        refuse_unexplained_padding(step)
        function, sizes = RULES[node.op]
        answer = function(step)
        answers = answer if isinstance(answer, list) else [answer]
        answers += [()] * (len(node.outputs) - len(answers))
        reads_size = any(trace.is_measured for index, trace in enumerate(given) if index not in sizes)
        if step.is_batch and any(map(any, answers)):
            if reads_size:
                raise Doubt(node, "computes with the size of the batch")
            if any(trace.is_drawn for index, trace in enumerate(given) if index not in sizes) and not _is_draw(node):
                raise Doubt(node, "would give all examples the same random numbers")
            if any(len(parts_of(factor for each in axes for factor in each)) > 1 for axes in answers):
                raise Doubt(node, "would pair each example of the new batch with every other")
        is_measured = node.has(Trait.MEASURES) or any(trace.is_measured for trace in given)
        counts, growth = step.counts | carried_counts(step), growth_of(step)
        return [
            Trace(axes, counts=counts, growth=growth)
            if any(axes)
            else Trace((), is_measured and not self._is_unchanged(value), is_drawn, counts=counts, growth=growth)
            for value, axes in zip(node.outputs, answers, strict=True)
        ]

    def _is_unchanged(self, value: Value) -> bool:
        elements = elements_of(value)
        return elements is not None and None not in elements and elements == self._change.old_elements.get(value)

    def _check(self, value: Value, trace: Trace) -> None:
        """Inference gives up on a node whose operands do not fit, so knowing less than before is a fault too."""
        old, new = self._change.old_sizes.get(value), sizes_of(value)
        if old is None:
            return
        axes = trace.axes or ((),) * len(old)
        if new is None or not len(new) == len(old) == len(axes):
            raise Misfit(value.node, "does not fit the new size")
        for before, after, factors in zip(old, new, axes, strict=True):
            wanted = after if trace.is_lost else new_size(factors) if factors else before
            if not is_open(before) and (after != wanted or is_open(after) or (before and not after)):
                raise Misfit(value.node, "does not fit the new size")
        given = sizes_of(value.node.inputs[0]) if trace.is_lost and value.node.op == "Reshape" else None
        if given and not is_open(math.prod(given + new)) and math.prod(given) != math.prod(new):
            raise Misfit(value.node, "has the old size in its shape")

    def _call(self, step: Step, call: Call, decides: bool) -> list[Trace]:
        node, arguments = step.node, tuple(map(step.trace, call.arguments))
        if any(function.name in node.graph.call_graph.recursive for function in call.functions):
            raise Doubt(node, "calls a function that calls itself")
        if layer := layer_of(node):
            refuse_padding(_parts_in(arguments))
            check_layer(step, layer)
            return [UNTOUCHED] * len(node.outputs)
        results = [self._body(function, arguments, decides) for function in call.callees]
        if call.condition:
            results.append(list(arguments))
        choices = self._body(call.condition, arguments, decides) if call.condition else []
        choices = [step.trace(call.selector)] if call.selector else choices
        if any(choice.axes or (step.is_batch and choice.is_measured) for choice in choices):
            raise Doubt(node, "chooses what to run by the changed size")
        outputs = []
        for first, *others in zip(*results, strict=True):
            if _LOST in (first, *others):
                outputs.append(_LOST)
                continue
            for other in others:
                _check_same(node, other, first)
            alike = (first, *others)
            is_measured = any(each.is_measured for each in (*alike, *choices)) and not first.axes
            counts = frozenset[Count]().union(*(each.counts for each in alike))
            is_drawn, growth = any(each.is_drawn for each in alike), max((each.growth for each in alike), key=abs)
            outputs.append(Trace(first.axes, is_measured, is_drawn, counts=counts, growth=growth))
        return outputs

    def _body(self, function: Function, arguments: Sequence[Trace], decides: bool) -> list[Trace]:
        """A body is rewritten as it is walked, so calls that differ only in whose axes they pass share one walk."""
        parts = _parts_in(arguments)
        outlines = {part: (index, part.old, part.new, part.is_first, part.padding) for index, part in enumerate(parts)}
        pattern = tuple(_with_parts(trace, outlines) for trace in arguments)
        key = (function, pattern, decides)
        if key not in self._results:
            traces = {
                value: trace for value, trace in zip(function.arguments, arguments, strict=True) if trace != UNTOUCHED
            }
            nodes = function.nodes()
            self.walk(nodes, traces, _deciding(function.result_nodes, nodes) if decides else ())
            self._results[key] = parts, [traces.get(value, UNTOUCHED) for value in function.results]
        walked, results = self._results[key]
        if walked == parts:
            return results
        own = {part: dataclasses.replace(part, homes={}) for part in _parts_in(results)}
        own |= dict(zip(walked, parts, strict=True))
        return [_with_parts(trace, own) for trace in results]


def _parts_in(traces: Iterable[Trace]) -> list[Part]:
    return list(dict.fromkeys(part for trace in traces for factors in trace.axes for part in parts_of(factors)))


def _with_parts(trace: Trace, others: Mapping[Any, Any]) -> Trace:
    return trace._replace(axes=tuple(tuple(others.get(factor, factor) for factor in each) for each in trace.axes))


def _check_same(node: Node, expected: Trace, given: Trace) -> None:
    """All branches must give, and each round of a loop must hand on, tensors that have changed in the same way."""
    if list(map(outline, expected.axes)) != list(map(outline, given.axes)):
        raise Misfit(node, "has a branch or a state that keeps the old size")
    if node.has(Trait.WHILE | Trait.NEXT_ITERATION) and given.is_measured and not expected.is_measured:
        raise Doubt(node, "has a state that depends on the changed size")

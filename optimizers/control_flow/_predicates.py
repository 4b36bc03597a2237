"""Computes the predicates that follow from constants, also through the branches and calls that come before them.

Folding would get there too, but with a round of the pipeline for each branch whose result decides the next.
"""

import functools
import math
from typing import TypeAlias

from optihost import Array, Branches, Call, Graph, Node, Trait, Value

_MAX_ELEMENTS, _MAX_DEPTH = 1024, 48

Stack: TypeAlias = tuple[Node, ...]
"""The calls through which a function's value is looked at, innermost last."""


class Predicates:
    """Ask about the earliest first, and before any edit."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._known = graph, dict[tuple[Value, Stack], Array | None]()

    @functools.cached_property
    def branches(self) -> Branches:
        return self._graph.branches

    @functools.cached_property
    def _only_calls(self) -> dict[Node, Value]:
        """For each argument of a function that only one call or branch runs, what is passed."""
        return {
            argument.node: given
            for family in self._graph.call_graph.families()
            if len(family.calls) == 1 and not family.conditions
            for function in family.functions
            for argument, given in zip(function.arguments, family.calls[0].arguments, strict=True)
        }

    def scalar(self, value: Value, stack: Stack = (), depth: int = 0) -> float | None:
        """A value's number, if it is a real scalar and the same whenever it is live."""
        array = self._array(value, stack, depth)
        return array.item() if array is not None and array.shape == () and array.dtype.kind in "biuf" else None

    def _array(self, value: Value, stack: Stack, depth: int) -> Array | None:
        if depth > _MAX_DEPTH:
            return None
        if (value, stack) not in self._known:
            array = value.fact.numpy()
            is_open = array is None and not value.node.is_opaque
            self._known[value, stack] = self._compute(value, stack, depth + 1) if is_open else array
        return self._known[value, stack]

    def _compute(self, value: Value, stack: Stack, depth: int) -> Array | None:
        node = value.node
        if call := node.call:
            return self._returned(call, value.port, stack, depth)
        if node.op == "_Arg" and stack and (call := stack[-1].call) and node.function:
            return self._array(call.arguments[node.function.arguments.index(value)], stack[:-1], depth)
        if node.op == "_Arg":
            return self._array(self._only_calls[node], (), depth) if node in self._only_calls else None
        if node.has(Trait.SWITCH):
            return self._array(node.inputs[0], stack, depth)
        if node.has(Trait.MERGE) and value.port == 0 and not node.loop_depth:
            live = [each for each in node.inputs if not self._is_dead(each, stack, depth)]
            return self._array(live[0], stack, depth) if len(live) == 1 else None
        shape = value.fact.static_shape
        if not node.is_pure or shape is None or math.prod(shape) > _MAX_ELEMENTS:
            return None
        arrays = []
        for each in node.inputs:
            if (array := self._array(each, stack, depth)) is None:
                return None
            arrays.append(array)
        outputs = self._graph.evaluate(node, arrays) if arrays else None
        return outputs[value.port] if outputs else value.constant

    def _returned(self, call: Call, port: int, stack: Stack, depth: int) -> Array | None:
        selector = 0 if call.selector is None else self.scalar(call.selector, stack, depth)
        if selector is None or call.kind == "while":
            return None
        function = call.branch(selector) if call.selector else call.callees[0]
        if call.is_unit or function.is_unit:
            return None
        return self._array(function.result_nodes[port].inputs[0], (*stack, call.node), depth)

    def _is_dead(self, value: Value, stack: Stack, depth: int) -> bool:
        decisions = self.branches.decisions(value)
        return any(self.scalar(predicate, stack, depth) not in (None, taken) for predicate, taken in decisions)

"""Hands variables down from the top level, through calls, branches and loops, to the functions that read them."""

import functools
from collections import defaultdict
from collections.abc import Iterable, KeysView, Mapping
from typing import TYPE_CHECKING

from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.calls import Call, Family
from optihost.ir.graph.handles import Node, Value
from optihost.models.freezing.reach import Reach, scope_of

if TYPE_CHECKING:
    from optihost.models.weights.loading import Weight

_READ_ONLY = "_read_only_resource_inputs"
_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    **{f"Stateless{op}": op for op in ("If", "Case", "While")},
}


class Routes:
    def __init__(self, reach: Reach, closed: Iterable[str]) -> None:
        """The `closed` functions must keep their arguments."""
        self._graph = reach.graph
        self._families = reach.families(name for name in reach.callees if name)
        self._closed = {*closed, *reach.hidden}
        self._chains: dict[str, KeysView[str]] = {}

    def _callers(self, name: str) -> list[str]:
        """The functions that call this one or another of its family, with their own families."""
        scopes = {scope_of(call.node) for call in self._families[name].calls} & self._families.keys()
        return [function.name for scope in sorted(scopes) for function in self._families[scope].functions]

    def _above(self, name: str) -> KeysView[str]:
        if name not in self._chains:
            self._chains[name] = closure(self._callers(name), self._callers)
        return self._chains[name]

    def _chain(self, name: str) -> list[str]:
        """The functions that have to take a handle for this one to get it."""
        return [*(function.name for function in self._families[name].functions), *self._above(name)] if name else []

    def is_open(self, name: str) -> bool:
        """Whether a handle can be brought to this function. One that its own family calls would have to come first."""
        return (not name or name in self._families) and all(
            each not in self._closed
            and each not in self._above(each)
            and self._families[each].is_known
            and all(scope_of(call.node) in ("", *self._above(each)) for call in self._families[each].calls)
            for each in self._chain(name)
        )

    def supply(
        self, variables: Mapping["Weight", Value], wanted: Iterable[tuple[str, "Weight"]]
    ) -> dict[str, dict["Weight", Value]]:
        """Bring each handle to the function that wants it. Returns all that each one has, in the order of its arguments."""
        needs: dict[str, set[Weight]] = defaultdict(set)
        for name, weight in wanted:
            for each in self._chain(name):
                needs[each].add(weight)
        handles = {"": dict(variables)}
        # A function has more above it than any of its callers has.
        for name in sorted(needs, key=lambda name: (len(self._above(name)), name)):
            if name not in handles:
                self._extend(self._families[name], sorted(needs[name], key=lambda weight: weight.number), handles)
        return handles

    def _extend(self, family: Family, weights: list["Weight"], handles: dict[str, dict["Weight", Value]]) -> None:
        def given(weight: "Weight", call: Call) -> Value:
            return handles[scope_of(call.node)][weight]

        added = [(f"weight_{weight.number}", DType.resource, functools.partial(given, weight)) for weight in weights]
        is_changed = self._graph.change_signature(family, new_arguments=added, external=True)
        assert is_changed, "is_open has vouched for the family"
        contents = [(weight.tensor.dtype, ShapeAttr(weight.tensor.shape)) for weight in weights]
        for function in family.functions:
            first = len(function.arguments) - len(weights)
            function.update(is_stateful=True, variables=dict(enumerate(contents, first)))
            handles[function.name] = dict(zip(weights, function.arguments[first:], strict=True))
        for call in family.calls:
            _mark_reading(call.node, len(weights))


def _mark_reading(node: Node, count: int) -> None:
    """Say that a call reads state, and that it only reads the variables that it takes last."""
    inputs = len(node.inputs)
    attrs = {_READ_ONLY: [*node.attrs.get(_READ_ONLY, ()), *range(inputs - count, inputs)]}
    node.graph.update(node, op=_STATEFUL.get(node.op, node.op), attrs=attrs, same_values=True)

"""Hands variables down from the top level, through calls, branches and loops, to the functions that read them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from optihost.graph.handles import Node, Value
from optihost.models.calls import append_handles, pass_handles
from optihost.models.freezing.reach import Reach

if TYPE_CHECKING:
    from optihost.models.weights.loading import Weight


def scope_of(node: Node) -> str:
    """The name of its function, or "" for the top level."""
    return "" if node.function is None else node.function.name


class Routes:
    def __init__(self, reach: Reach, closed: Iterable[str]) -> None:
        """The `closed` functions must keep their arguments."""
        self._reach = reach
        self._suppliers: dict[str, set[str]] = defaultdict(set)
        """For each function, those that must have whatever it takes: its callers, and its other branches."""
        for node, call in reach.calls.items():
            names = [function.name for function in call.functions]
            for name in names:
                self._suppliers[name].update(names, [scope_of(node)])
        library = reach.graph.functions
        self._closed = {*closed, *reach.hidden, *(name for name in library if library[name].is_generic)}
        self._chains: dict[str, set[str]] = {}

    def _chain(self, name: str) -> set[str]:
        """The functions that have to take a handle for this one to get it."""
        if name not in self._chains:
            found, pending = {name}, [name]
            for each in pending:
                pending += self._suppliers[each] - found
                found |= self._suppliers[each]
            self._chains[name] = found - {""}
        return self._chains[name]

    def is_open(self, name: str) -> bool:
        """Whether a handle can be brought to this function."""
        return self._closed.isdisjoint(self._chain(name))

    def supply(
        self, variables: Mapping["Weight", Value], wanted: Iterable[tuple[str, "Weight"]]
    ) -> dict[str, dict["Weight", Value]]:
        """Bring each handle to the function that wants it. Returns all that each one has, in the order of its arguments."""
        needs: dict[str, set[Weight]] = defaultdict(set)
        for name, weight in wanted:
            for each in self._chain(name):
                needs[each].add(weight)
        library, handles = self._reach.graph.functions, {"": dict(variables)}
        bodies = {function.name for call in self._reach.calls.values() if call.condition for function in call.callees}
        for name in sorted(needs):
            weights = sorted(needs[name], key=lambda weight: weight.number)
            contents = {f"weight_{weight.number}": weight.tensor for weight in weights}
            handles[name] = dict(zip(weights, append_handles(library[name], contents, name in bodies), strict=True))
        for node, call in self._reach.calls.items():
            if taken := handles.get(call.callees[0].name):
                pass_handles(node, [handles[scope_of(node)][weight] for weight in taken])
        return handles

"""Takes arguments and results out of functions, together with the nodes that call them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from optihost import Function, Graph, Node, Value

from ._calls import CASES, IFS, WHILES, callees, is_unit, unlisted_effects, waits_for

READ_ONLY = "_read_only_resource_inputs"
_KNOWN_LISTS = (READ_ONLY, "_collective_manager_ids")


class Family(NamedTuple):
    """Functions whose signatures must match, and all the nodes that name them."""

    functions: list[Function]
    callers: list[Node]


def families(graph: Graph, users: dict[str, list[Node]], order: Iterable[str]) -> Iterator[Family]:
    """The families whose signatures may change: all of their uses are in sight, and understood."""
    library, seen = graph.functions, set[str]()
    external = library.external()
    for first in order:
        if first in seen or first in external or not users[first]:
            continue
        names, callers = [first], dict[Node, None]()
        seen.add(first)
        for name in names:
            for node in users[name]:
                callers[node] = None
                fresh = [
                    other for other in dict.fromkeys(node.called_functions) if other in users and other not in seen
                ]
                seen.update(fresh)
                names += fresh
        functions = [library[name] for name in names]
        if external.isdisjoint(names) and not any(map(is_unit, functions)) and all(map(_is_plain, callers)):
            yield Family(functions, list(callers))


def _is_plain(call: Node) -> bool:
    """A private list of numbers may count the call's inputs or outputs."""
    lists = (name for name, value in call.attrs.items() if name.startswith("_") and isinstance(value, tuple))
    return bool(callees(call)) and not is_unit(call) and all(name in _KNOWN_LISTS for name in lists)


def used_results(callers: Iterable[Node]) -> set[int]:
    """The positions that some caller needs. A fetched output keeps its number, and so do those before it."""
    used: set[int] = set()
    for call in callers:
        for value in call.outputs:
            if value.is_fetched:
                used.update(range(value.port + 1))
            elif value.users:
                used.add(value.port)
    return used


class Needs:
    """What a function must still compute, as more and more of its results turn out to be used."""

    def __init__(self, function: Function, nodes: list[Node]) -> None:
        self.function, self._nodes = function, nodes
        self._positions = {value.node: index for index, value in enumerate(function.arguments)}
        self._needed: set[Node] = set()
        self.arguments: set[int] = set()
        effects = [node for node in nodes if node.is_preserved or node.is_opaque or node.has_effects]
        behind = _downstream(unlisted_effects(function, effects))
        self.results = {index for index, value in enumerate(function.results) if value.node in behind}
        """The results that must stay, used or not, because they are what makes an effect run."""
        returned = function.results
        self.add([*effects, *(returned[index].node for index in self.results)])

    def add(self, roots: Iterable[Node]) -> list[int]:
        """Need these nodes too. Returns the arguments that were not needed before."""
        pending, fresh = list(roots), []
        while pending:
            node = pending.pop()
            if node not in self._needed:
                self._needed.add(node)
                pending += [*(value.node for value in node.inputs), *node.control_inputs]
                if node in self._positions:
                    fresh.append(self._positions[node])
        self.arguments.update(fresh)
        return fresh

    def trim(self, arguments: Collection[int], results: Collection[int]) -> None:
        function = self.function
        if results:
            function.trim(results=results)
        if idle := [node for node in self._nodes if node.is_alive and node not in self._needed]:
            function.graph.delete(idle)
        if arguments:
            function.trim(arguments=arguments)


def _downstream(roots: set[Node]) -> set[Node]:
    found, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        fresh = {*node.users, *node.control_users} - found
        found |= fresh
        pending += fresh
    return found


def trim_call(call: Node, arguments: Collection[int], results: Collection[int], output_count: int) -> None:
    """Follow a change to the functions of a call, an If, a Case or a While."""
    graph, attrs, inputs = call.graph, call.attrs, call.inputs
    skipped = call.op in IFS + CASES
    dropped = {index + skipped for index in arguments}
    kept = [index for index in range(len(inputs)) if index not in dropped]
    changes: dict[str, Any] = {}
    for name, gone in (("Tin", arguments), ("Tout", results), ("T", results), ("output_shapes", results)):
        if attrs.get(name) and gone and call.op not in graph.functions:
            changes[name] = _without(attrs[name], gone)
    if attrs.get(READ_ONLY):
        changes[READ_ONLY] = [new for new, old in enumerate(kept) if old in attrs[READ_ONLY]]
    if call.op in WHILES and isinstance(original := attrs.get("_num_original_outputs"), int):
        changes["_num_original_outputs"] = original - sum(index < original for index in results)
    if results:
        changes["_output_shapes"] = None
    after = waits_for(call, [inputs[index] for index in sorted(dropped)])
    graph.update(call, inputs=[inputs[index] for index in kept], control_inputs=after, attrs=changes, same_values=True)
    for new, old in enumerate(_without(range(output_count), results)):
        if new != old:
            graph.reroute(Value(call, old), Value(call, new), same_values=True)


def _without(items: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [item for index, item in enumerate(items) if index not in positions]

"""`Call`, `Family` and `CallGraph`: how nodes and functions call each other."""

import functools
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optihost.ir.analysis.calls import UNIT_MARKS, XLA_MARKS, Kind, branch_taken, call_index, decode
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


@dataclass(frozen=True)
class Call:
    """One view of a call, an If, a Case or a While: a node that passes its inputs to functions and gives their results."""

    node: Node
    kind: Kind
    """One of "call", "if", "case" and "while", or "region" for a custom op that holds a function."""
    callees: tuple[Function, ...]
    """The functions whose results are the node's outputs: the one that it calls, its branches, or a loop's body."""
    condition: Function | None
    """A loop's condition function, and otherwise None."""
    skipped: int
    """How many leading inputs choose the function and are not passed to it."""

    @staticmethod
    def _of(node: Node) -> "Call | None":
        graph, found = node.graph, decode(node.graph._store, node.row)
        if found is None:
            return None
        condition = None if found.condition is None else Function(graph, found.condition)
        return Call(node, found.kind, tuple(Function(graph, name) for name in found.names), condition, found.skipped)

    @property
    def functions(self) -> tuple[Function, ...]:
        """The callees and the condition."""
        return self.callees if self.condition is None else (*self.callees, self.condition)

    @property
    def selector(self) -> Value | None:
        """The input that chooses a branch."""
        return self.node.inputs[0] if self.skipped else None

    @property
    def arguments(self) -> list[Value]:
        """The inputs that are passed to the functions, position by position."""
        return self.node.inputs[self.skipped :]

    def branch(self, selector: float) -> Function:
        """The branch that an If or a Case takes when its selector is this scalar."""
        return self.callees[branch_taken(self.kind, len(self.callees), selector)]

    @property
    def is_unit(self) -> bool:
        """Whether the node is marked to be compiled or otherwise handled as a whole."""
        return self.kind == "region" or any(map(self.node.attrs.get, UNIT_MARKS))


@dataclass(frozen=True)
class Family:
    """Functions whose signatures must match, such as the branches of an If, and all the calls of them."""

    functions: tuple[Function, ...]
    calls: tuple[Call, ...]
    is_known: bool
    """Whether each node that names one of the functions is among the calls."""
    is_internal: bool
    """Whether nothing else depends on their signatures: no outside caller, compiler, recursion or unknown attribute."""

    @property
    def conditions(self) -> list[Function]:
        """The functions that are conditions of loops, and so have results of their own."""
        return list(dict.fromkeys(call.condition for call in self.calls if call.condition))


class CallGraph:
    """Which function calls which, as it was when the graph was asked. The name "" stands for the top level."""

    def __init__(self, graph: "Graph") -> None:
        self._graph, self._index = graph, call_index(graph._store)

    @property
    def callees(self) -> Mapping[str, Sequence[str]]:
        """For each function and the top level, the functions of the library that its nodes name."""
        return self._index.callees

    @property
    def order(self) -> Sequence[str]:
        """All functions, with callers before their callees."""
        return self._index.order

    @property
    def recursive(self) -> frozenset[str]:
        """The functions that are part of a cycle of calls, or lie between two."""
        return self._index.recursive

    @property
    def nodes(self) -> list[Node]:
        """The nodes that name a function, in order."""
        return [Node(self._graph, row) for row in self._index.rows.tolist()]

    def callers(self, name: str) -> list[Node]:
        """The nodes that name this function, in order."""
        return [Node(self._graph, row) for row in self._index.callers[name]]

    def reachable(self, names: Iterable[str], *, companions: bool = False) -> KeysView[str]:
        """These functions and all that they may call. With `companions`, also those that TensorFlow may use with them."""
        callees, others = self.callees, self._companions if companions else {}
        return closure(filter(callees.__contains__, names), lambda name: (*callees[name], *others.get(name, ())))

    @property
    def compiled(self) -> KeysView[str]:
        """The functions whose nodes XLA compiles, so that TensorFlow's own kernels do not run them."""
        marked = [name for name, function in self._graph.functions.items() if function._is_marked(XLA_MARKS)]
        for node in self.nodes:
            if node.op.lstrip("_").startswith(("Xla", "TPU")) or any(map(node.attrs.get, XLA_MARKS)):
                marked += node.called_functions
        return self.reachable(marked)

    def family(self, function: Function) -> Family:
        """The function with all whose signatures must match it: through their calls, or as other implementations."""
        graph, callers, library = self._graph, self._index.callers, self._graph.functions
        rows: dict[int, None] = {}

        def partners(name: str) -> Iterator[str]:
            for row in callers[name]:
                if row not in rows:
                    rows[row] = None
                    yield from filter(callers.__contains__, Node(graph, row).called_functions)
            yield from (other for other in self._companions[name] if _is_alternative(library[name], library[other]))

        names = closure([function.name], partners)
        functions = tuple(library[name] for name in names)
        calls = tuple(call for row in rows if (call := Node(graph, row).call))
        is_known = len(calls) == len(rows)
        is_internal = is_known and all(map(_is_plain, calls)) and not any(each.is_unit for each in functions)
        is_internal = is_internal and not any(name in self._external or name in self.recursive for name in names)
        return Family(functions, calls, is_known, is_internal)

    def families(self) -> list[Family]:
        """The internal families that are called, callers first. Their signatures may change."""
        found, seen = [], set(self._external)
        for name in self.order:
            if name not in seen and self._index.callers[name]:
                found.append(self.family(Function(self._graph, name)))
                seen.update(function.name for function in found[-1].functions)
        return [family for family in found if family.is_internal]

    @functools.cached_property
    def _companions(self) -> dict[str, list[str]]:
        return self._graph.functions.companions()

    @functools.cached_property
    def _external(self) -> set[str]:
        return self._graph.functions._external(self._companions)


def _is_plain(call: Call) -> bool:
    """A private list of numbers may count the call's inputs or outputs."""
    lists = {name for name, value in call.node.attrs.items() if name.startswith("_") and isinstance(value, tuple)}
    return not (
        call.is_unit or call.node.is_opaque or lists - {"_read_only_resource_inputs", "_collective_manager_ids"}
    )


def _is_alternative(function: Function, other: Function) -> bool:
    """Whether TensorFlow may call the other in the function's place."""
    described = {
        (each.attrs.get("api_implements"), *(tuple(end.dtype for end in ends) for ends in (s.inputs, s.outputs)))
        for each in (function, other)
        for s in [each.signature]
    }
    return len(described) == 1 and "api_implements" in function.attrs

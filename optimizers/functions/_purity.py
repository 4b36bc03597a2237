"""Which functions only compute, and which at most read state as well."""

import numpy as np

from optihost import Graph, Node
from optihost.kernels import (
    CALLS,
    ENTRY,
    FALLIBLE,
    FLAGS,
    FORM,
    HARMLESS,
    KEPT,
    OPAQUE,
    PURE,
    RESULT,
    ROUTES,
    SCOPE,
    TRAITS,
    USES,
)

from ._calls import callees, callers_first, calling_nodes, has_memory

_COMPUTES, _READS, _ACTS = range(3)


class Purity:
    def __init__(self, graph: Graph) -> None:
        library, order, tables = graph.functions, graph.order, graph.tables
        flags, traits = tables.nodes[order, FLAGS], tables.forms[tables.nodes[order, FORM], TRAITS]
        levels = np.where(traits & HARMLESS, _READS, _ACTS)
        levels[(traits & (PURE | ENTRY | ROUTES | CALLS) != 0) | (flags & RESULT != 0)] = _COMPUTES
        is_check = (traits & FALLIBLE != 0) & ((flags & KEPT != 0) | (tables.nodes[order, USES] == 0))
        levels[is_check | (flags & OPAQUE != 0)] = _ACTS
        # A seeded draw in one call changes what the function's other calls draw.
        forms = tables.nodes[order, FORM]
        readers = order[levels == _READS]
        kinds, firsts = np.unique(tables.nodes[readers, FORM], return_index=True)
        remembers = np.array([has_memory(graph.node(row)) for row in readers[firsts].tolist()], bool)
        levels[np.isin(forms, kinds[remembers])] = _ACTS
        scopes = tables.nodes[order, SCOPE]
        by_scope = np.zeros(max((function.scope for function in library.values()), default=0) + 1, np.int64)
        for level in (_READS, _ACTS):
            by_scope[scopes[levels == level]] = level
        self._levels = {name: int(by_scope[function.scope]) for name, function in library.items()}
        calls: dict[str, list[Node]] = {name: [] for name in library}
        for node in calling_nodes(graph):
            if node.function and self._levels[node.function.name] != _ACTS:
                calls[node.function.name].append(node)
        names, recursive = callers_first(library.calls())
        self._levels |= dict.fromkeys(recursive, _ACTS)
        for name in reversed(names):
            self._levels[name] = max([self._levels[name], *map(self._level, calls[name])])

    def _level(self, call: Node) -> int:
        return max((self._levels[function.name] for function in callees(call)), default=_ACTS)

    def is_pure(self, call: Node) -> bool:
        """Whether the results of a call, a branch or a loop follow from its inputs, and it does nothing else."""
        return self._level(call) == _COMPUTES

    def has_effects(self, call: Node) -> bool:
        return self._level(call) == _ACTS

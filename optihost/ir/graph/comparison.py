"""`Library.equal`: finds the functions that differ only in names."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from optihost.io.formats import attrs as attr_codec
from optihost.io.formats import protos
from optihost.io.formats.attrs import FunctionRef
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.functions import Function
    from optihost.ir.graph.graph import Graph


def first_equals(graph: "Graph", names: Iterable[str], ignoring: Collection[str]) -> dict[str, str]:
    library, calls, wanted = graph.functions, graph.call_graph, set(names)
    firsts = {name: name for name in reversed(calls.order) if name in wanted}
    headers = {name: _header(library[name], ignoring) for name in firsts if name not in calls.recursive}
    counts = Counter(headers.values())
    comparer, seen = _Comparer(graph, firsts, ignoring), dict[Hashable, str]()
    # Callees come first, so that callers which differ only in them are seen to be equal.
    for name, header in headers.items():
        if counts[header] > 1:
            firsts[name] = seen.setdefault((header, *comparer.body(library[name])), name)
    return firsts


def _header(function: "Function", ignoring: Collection[str]) -> Hashable:
    outline = function.outline
    if ignoring:
        header = protos.FunctionDef.FromString(outline)
        for name in ignoring:
            header.attr.pop(name, None)
        outline = header.SerializeToString(deterministic=True)
    return function.size, outline


class _Comparer:
    def __init__(self, graph: "Graph", firsts: Mapping[str, str], ignoring: Collection[str]) -> None:
        self._store, self._firsts, self._ignoring = graph._store, firsts, ignoring
        self._kinds: dict[int, Hashable] = {}

    def body(self, function: "Function") -> list[Hashable]:
        """Its ops, constants, devices and edges, with positions for names."""
        store, rows = self._store, function._rows().tolist()
        nodes, edges = store.view.nodes, store.view.edges
        places = {row: place for place, row in enumerate(rows)}
        return [
            (
                self._kind(nodes[row, c.FORM]),
                None if nodes[row, c.TENSOR] == c.NONE else store.tensor(nodes[row, c.TENSOR]),
                *(nodes[row, c.DEVICE], nodes[row, c.HINTS], nodes[row, c.FLAGS] & c.KEPT),
                tuple((places[source], port) for source, port in store.sources(row)),
                frozenset(places[edges[edge, c.SOURCE]] for edge in store.listed(row, c.FIRST_CONTROL)),
                frozenset(places.get(edges[edge, c.SOURCE]) for edge in store.listed(row, c.FIRST_COLOCATION)),
            )
            for row in rows
        ]

    def _kind(self, row: int) -> Hashable:
        if row not in self._kinds:
            form = self._store.forms[row]
            op, attrs = form.op, list[Any](form.identity[1:])
            # Each call that tf.function writes has a name of its own for the same gradient.
            ignored = {*self._ignoring, *(["_gradient_op_type"] if op.endswith("PartitionedCall") else [])}
            self._kinds[row] = (
                self._firsts.get(op, op),
                *((name, self._encoded(form.attrs[name], data)) for name, data in attrs if name not in ignored),
            )
        return self._kinds[row]

    def _encoded(self, value: Any, data: bytes) -> Hashable:
        if not any(attr_codec.functions_in(value)):
            return data
        encoded: bytes = attr_codec.encode(renamed(value, self._firsts)).SerializeToString(deterministic=True)
        return encoded


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """An attribute's value with other names for the functions in it."""
    if isinstance(value, tuple):
        return tuple(renamed(each, names) for each in value)
    if isinstance(value, FunctionRef):
        attrs = {name: renamed(inner, names) for name, inner in value.attrs.items()}
        return dataclasses.replace(value, name=names.get(value.name, value.name), attrs=attrs)
    return value

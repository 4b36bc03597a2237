"""Encodes a store as a binary GraphDef, in pieces, so that weights go from the source to the output in one copy."""

from collections.abc import Iterator

import numpy as np

from optihost.io.formats import files, wire
from optihost.io.formats.joining import join
from optihost.io.formats.scaling import Chunk
from optihost.io.formats.tensors import Array
from optihost.ir.store.settle import scope_rows, settle
from optihost.ir.store.store import WORDS, Scope, Store
from optihost.kernels import tables as c
from optihost.kernels import write

_FUNCTION_FIELD, _LIBRARY_FIELD = 1, 2


def pieces(store: Store) -> list[Chunk]:
    settle(store)
    writer = _Writer(store, store.order)
    out = list(writer.nodes(scope_rows(store, 0)))
    library: list[Chunk] = []
    for scope in store.functions.values():
        body = writer.function(scope)
        library += [wire.header(_FUNCTION_FIELD, sum(map(len, body))), *body]
    library.append(store.library.SerializeToString(deterministic=True))
    if size := sum(map(len, library)):
        out += [wire.header(_LIBRARY_FIELD, size), *library]
    out.append(store.trailer)
    files.check_size(sum(map(len, out)), "the result")
    return out


def function_bytes(store: Store, scope: Scope) -> bytes:
    """One function as a FunctionDef."""
    settle(store)
    return join(_Writer(store, scope_rows(store, scope.number)).function(scope))


def node_bytes(store: Store, node: int) -> bytes:
    """One node as a NodeDef."""
    rows = np.array([node], np.int32)
    field = join(list(_Writer(store, rows).nodes(rows)))
    return field[next(wire.fields(field))[2] :]


class _Writer:
    def __init__(self, store: Store, rows: Array) -> None:
        """Takes enough room for `rows`, which `nodes` then fills from the end."""
        self.store = store
        tables = store.tables
        sizes = tables.strings[:, c.SIZE]
        nodes = store.nodes
        room = write.NODE_OVERHEAD * len(rows)
        for strings in (
            *(nodes[rows, column] for column in (c.NAME, c.DEVICE, c.HINTS, c.REST)),
            tables.forms[nodes[rows, c.FORM], c.ENCODING],
        ):
            room += int(sizes[strings].sum(dtype=np.int64))
        room += c.INLINE_LIMIT * int((nodes[rows, c.TENSOR] != c.NONE).sum())
        self.at = room + write.measure_edges.run(len(rows), tables, rows)
        self.out = np.empty(self.at, np.uint8)

    def nodes(self, rows: Array) -> Iterator[Chunk]:
        store, end = self.store, self.at
        gaps = np.empty((len(rows), 2), np.int64)
        self.at, count = write.write_nodes(store.tables, WORDS, rows, self.out, end, gaps)
        out, start = self.out.data, self.at
        for position, tensor in reversed(gaps[:count].tolist()):
            yield out[start:position]
            yield from store.tensor(tensor)._chunks
            start = position
        yield out[start:end]

    def function(self, scope: Scope) -> list[Chunk]:
        return [scope.header.SerializeToString(deterministic=True), *self.nodes(scope_rows(self.store, scope.number))]

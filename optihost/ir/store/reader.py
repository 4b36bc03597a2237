"""Builds a store from a binary GraphDef. Kernels read the nodes, and the protobuf library checks all that they copy."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from optihost.errors import InputError, suggest
from optihost.io.formats import protos, wire
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array, Tensor
from optihost.io.formats.wire import Piece
from optihost.ir.store.settle import settle
from optihost.ir.store.store import WORDS, Scope, Store
from optihost.kernels import jit, scan
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.kernels.write import RESULT_PREFIX
from optihost.ops.custom import CustomOp
from optihost.ops.signatures import Signature

_NODE, _LIBRARY, _FUNCTION, _BODY_NODE = 0x0A, 0x12, 0x0A, 0x1A


class _Unusual(Exception):
    """The bytes are broken, or are valid in a way that no ordinary writer produces."""


def read(data: Piece, custom_ops: Iterable[CustomOp] = ()) -> Store:
    """Index and check a binary GraphDef."""
    custom_ops = tuple(custom_ops)
    try:
        return _Reader(Store(data, custom_ops), data).read_graph()
    except (_Unusual, DecodeError):
        pass
    try:
        graph = protos.GraphDef.FromString(bytes(data))
        for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def)):
            if not node.name or not node.op:
                raise InputError(f"node {node.name!r} has no op" if node.name else "a node has no name")
        plain = graph.SerializeToString(deterministic=True)
        return _Reader(Store(plain, custom_ops), plain).read_graph()
    except (_Unusual, DecodeError):
        raise InputError("it does not parse as a GraphDef: it is truncated, corrupt, or another kind of file") from None


def add_functions(store: Store, functions: Sequence[Message]) -> None:
    """Add FunctionDefs to a store's library."""
    data = b"".join(wire.field(1, function.SerializeToString(deterministic=True)) for function in functions)
    reader = _Reader(store, data)
    reader.read_bodies(np.zeros((0, scan.FIELD_COLUMNS), np.int64), reader.fields(0, len(data)))
    for function in functions:
        store.redefine(function.signature.name)
    store.version += 1


class _Reader:
    def __init__(self, store: Store, data: Piece) -> None:
        self.store, self.data = store, memoryview(data)
        self.array = _read_only(data)
        self.is_source = not store.forms and not store.functions and len(store.source) == len(data)
        self.size = 0  # fields so far, which says when compiled kernels start to pay

    def read_graph(self) -> Store:
        store = self.store
        top = self.fields(0, len(self.data))
        tags = top[:, scan.TAG]
        store.trailer = self.join(top[(tags != _NODE) & (tags != _LIBRARY)])
        store.producer = protos.GraphDef.FromString(store.trailer).versions.producer
        entries = self.members(top[tags == _LIBRARY])
        is_function = entries[:, scan.TAG] == _FUNCTION
        store.library.MergeFromString(self.join(entries[~is_function]))
        self.read_bodies(top[tags == _NODE], entries[is_function])
        settle(store)
        return store

    def fields(self, start: int, end: int) -> Array:
        """The fields of the message between two positions."""
        whole = np.zeros((1, scan.FIELD_COLUMNS), np.int64)
        whole[0, [scan.PAYLOAD, scan.END]] = start, end
        return self.members(whole)

    def members(self, messages: Array) -> Array:
        """The fields of all these messages, which are fields themselves and are in the order of the bytes."""
        parts, index, at = [messages[:0]], 0, 0
        while index < len(messages):
            part = np.empty((max(jit.LOAD_FROM, self.size), scan.FIELD_COLUMNS), np.int64)
            count, index, at = scan.list_fields.run(self.size, self.array, messages, index, at, part)
            if count == NONE:
                raise _Unusual
            parts.append(part[:count])
            self.size += count
        return np.concatenate(parts)

    def join(self, fields: Array) -> bytes:
        return b"".join([self.data[start:end] for start, end in fields[:, [scan.FIELD_START, scan.END]].tolist()])

    def read_bodies(self, top_nodes: Array, functions: Array) -> None:
        store = self.store
        before = store.tables.counts.tolist()
        fields = self.members(functions)
        owners = np.searchsorted(functions[:, scan.END], fields[:, scan.END])
        is_node = fields[:, scan.TAG] == _BODY_NODE
        headers = self.new_headers(functions, fields[~is_node], owners[~is_node])
        numbers = np.zeros(len(functions), np.int64)  # it stays 0 for a function that is there twice
        numbers[list(headers)] = np.arange(len(headers)) + len(store.scope_names)
        is_node &= numbers[owners] != 0
        spans = np.concatenate([top_nodes, fields[is_node]])
        scopes = np.concatenate([np.zeros(len(top_nodes), np.int64), numbers[owners[is_node]]])
        del fields, owners
        first_end = before[c.NODE_COUNT] + len(spans)
        added, ends = self.add_scopes(headers.values(), first_end)
        self.scan(self.array, spans, scopes)
        self.check_tensors(before[c.TENSOR_COUNT])
        if added:
            self.scan_ends(added, ends, first_end)
        store.decode_new_forms()
        self.check_strings(before[c.STRING_COUNT])
        self.link(before[c.EDGE_COUNT])
        self.seal(added)

    def new_headers(self, functions: Array, fields: Array, owners: Array) -> dict[int, Message]:
        """By position, each distinct function without its nodes. `owners` has the position for each of their `fields`."""
        pieces = [self.data[start:end] for start, end in fields[:, [scan.FIELD_START, scan.END]].tolist()]
        bounds = np.searchsorted(owners, np.arange(len(functions) + 1)).tolist()
        headers, firsts = {}, dict[str, int]()
        for index in range(len(functions)):
            header = protos.FunctionDef.FromString(b"".join(pieces[bounds[index] : bounds[index + 1]]))
            name = header.signature.name
            first = firsts.setdefault(name, index)
            if name in self.store.functions or (first != index and not self.are_equal(functions[[first, index]])):
                raise InputError(f"two different functions are named {name!r}")
            if first == index:
                headers[index] = header
        return headers

    def are_equal(self, functions: Array) -> bool:
        spans = functions[:, [scan.PAYLOAD, scan.END]].tolist()
        one, other = (protos.FunctionDef.FromString(bytes(self.data[start:end])) for start, end in spans)
        return bool(one == other)

    def add_scopes(self, headers: Iterable[Message], row: int) -> tuple[list[Scope], bytes]:
        """Enter functions into the store. Also returns a GraphDef of their ends, which are to get the rows from `row` on."""
        store, added, ends = self.store, [], list[bytes]()
        for header in headers:
            signature = Signature._of(header.signature)
            ends += _take_ends(header)
            middle = row + len(signature.inputs)
            last = middle + len(signature.outputs)
            scope = Scope(len(store.scope_names), header, signature, (*range(row, middle),), (*range(middle, last),))
            store.functions[signature.name], row = scope, last
            store.scope_names.append(signature.name)
            added.append(scope)
        return added, b"".join(ends)

    def scan(self, data: Array, spans: Array, scopes: Array) -> None:
        store, count = self.store, len(spans)
        store.reserve(nodes=count + count // 4, edges=2 * count, strings=count + count // 2, pool=64 * count)
        scratch, index = np.zeros((64, scan.FIELD_COLUMNS), np.int64), 0
        while True:
            status, index, detail, rows = scan.scan_nodes.run(
                count, store.tables, data, WORDS, spans, scopes, index, scratch
            )
            if status == scan.SCANNED:
                return
            if status == scan.UNUSUAL:
                raise _Unusual
            if status == scan.NO_ROOM:
                store.reserve(nodes=1, forms=1, tensors=1, edges=rows, strings=rows, pool=detail)
                scratch = np.zeros((max(rows, 64), scan.FIELD_COLUMNS), np.int64)
                continue
            place = f" in function {store.scope_names[scopes[index]]!r}" if scopes[index] else ""
            if status == scan.DUPLICATE_NAME:
                raise InputError(f"two nodes{place} are named {store.text(detail)!r}; a duplicate name is not allowed")
            raise InputError(f"node {store.text(detail)!r}{place} has a data input after a control input")

    def scan_ends(self, scopes: list[Scope], ends: bytes, first: int) -> None:
        """Add the argument and result nodes, from row `first` on, and flag them and the control results."""
        store, encoded = self.store, _Reader(self.store, ends)
        counts = np.array([(len(scope.arguments), len(scope.results)) for scope in scopes])
        numbers = np.repeat(np.array([scope.number for scope in scopes], np.int64), counts.sum(axis=1))
        self.scan(encoded.array, encoded.fields(0, len(ends)), numbers)
        store.nodes[first:, c.FLAGS] |= np.repeat(np.tile([c.ARGUMENT, c.RESULT], len(scopes)), counts.ravel())
        for scope in scopes:
            for name in sorted(scope.header.control_ret.values()) if scope.header.control_ret else ():
                node = store.find(name, scope.number)
                if node == NONE:
                    raise InputError(f"function {scope.signature.name!r} must run node {name!r}, which does not exist")
                store.view.nodes[node, c.FLAGS] |= c.KEPT | c.FETCHED

    def check_tensors(self, first: int) -> None:
        store = self.store
        rows = store.tables.tensors[first : store.view.counts[c.TENSOR_COUNT]].tolist()
        for row, (inline, offset, size) in enumerate(rows, first):
            if inline != NONE:
                protos.AttrValue.FromString(store.string(inline))
            elif self.is_source:
                store.tensor(row)
            else:
                store.keep_tensor(row, Tensor._from_attr(self.data[offset : offset + size]))

    def check_strings(self, first: int) -> None:
        """Refuse what the protobuf library would: names that are not UTF-8, and broken fields that were only copied."""
        store = self.store
        strings = store.tables.strings[first : store.view.counts[c.STRING_COUNT]]
        if not len(strings):
            return
        base = strings[0, c.START]
        pool = store.tables.pool[base : store.view.counts[c.POOL_COUNT]]
        kinds = strings[:, c.KIND]
        if (kinds == c.FIELDS_KIND).any():
            protos.NodeDef.FromString(pool[np.repeat(kinds == c.FIELDS_KIND, strings[:, c.SIZE])].tobytes())
        suspects = np.searchsorted(strings[:, c.START], np.flatnonzero(pool > 127) + base, side="right") - 1
        for row in set(suspects[kinds[suspects] >= c.TEXT_KIND].tolist()):
            try:
                store.string(first + row).decode()
            except UnicodeDecodeError:
                raise _Unusual from None

    def link(self, first_edge: int) -> None:
        store = self.store
        status, edge = scan.link_nodes(store.tables, first_edge)
        if status == scan.SCANNED:
            return
        name = store.text(store.view.edges[edge, c.LOOSE_NAME])
        user, port = store.view.edges[edge, c.TARGET], store.view.edges[edge, c.PORT]
        if status == scan.DANGLING:
            hint = suggest(name, store.names(store.view.nodes[user, c.SCOPE]))
            raise InputError(f"{store.describe(user)} has a dangling input: there is no node {name!r}.{hint}")
        output = store.text(port - c.LABELLED) if port >= c.LABELLED else str(port)
        raise InputError(f"{store.describe(user)} reads output {output!r} of {name!r}, which has no such output")

    def seal(self, scopes: list[Scope]) -> None:
        """Generic functions are kept as they are: their types and list lengths depend on the call."""
        nodes = self.store.nodes
        sealed = [
            scope.number
            for scope in scopes
            if scope.signature.attr_types
            or not all(end.dtype for end in (*scope.signature.inputs, *scope.signature.outputs))
        ]
        sealed += nodes[nodes[:, c.FLAGS] & c.SEALED != 0, c.SCOPE].tolist()
        if sealed:
            nodes[np.isin(nodes[:, c.SCOPE], sealed), c.FLAGS] |= c.SEALED


def _read_only(data: Piece) -> Array:
    """numba compiles again for a writable array, so every source is made to look the same."""
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)


def _take_ends(header: Message) -> Iterator[bytes]:
    """The nodes that stand for a function's arguments and results. This takes `ret` out of its header."""
    signature, returned = header.signature, header.ret
    for argument in signature.input_arg:
        yield _encode_end(argument.name, "_Arg", argument.type, None)
    for output in signature.output_arg:
        name = output.name
        if name not in returned:
            raise InputError(f"function {signature.name!r} does not say what it returns as {name!r}")
        value = returned[name]
        if value.startswith("^"):
            raise InputError(f"function {signature.name!r} returns a control edge as {name!r}")
        yield _encode_end(RESULT_PREFIX + name, "_Retval", output.type, value)
        del returned[name]


@functools.lru_cache(maxsize=1024)
def _encode_end(name: str, op: str, dtype: int, value: str | None) -> bytes:
    """A GraphDef with that one node."""
    graph = protos.GraphDef()
    node = graph.node.add(name=name, op=op, input=[] if value is None else [value])
    node.attr["T"].type = dtype
    node.attr["index"].i = 0  # the function's record has the real position, and this way all share a form
    encoded: bytes = graph.SerializeToString()
    return encoded

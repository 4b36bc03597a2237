"""The store: the tables, the Python objects that their rows stand for, and the room that they grow into."""

import copy
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from optihost.io.formats import protos
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array, Tensor
from optihost.io.formats.wire import MAX_MESSAGE, Piece
from optihost.ir.store import forms
from optihost.ir.store.forms import Form
from optihost.kernels import jit, links, scan, single, strings
from optihost.kernels import tables as c
from optihost.kernels.editing import MAX_CONTROLS
from optihost.kernels.tables import NONE, Tables
from optihost.ops import signatures
from optihost.ops.custom import CustomOp
from optihost.ops.signatures import Run, Signature

T = TypeVar("T")

_COUNTS = {
    "nodes": c.NODE_COUNT,
    "edges": c.EDGE_COUNT,
    "forms": c.FORM_COUNT,
    "runs": c.RUN_COUNT,
    "tensors": c.TENSOR_COUNT,
    "strings": c.STRING_COUNT,
    "pool": c.POOL_COUNT,
}
_COLUMNS = {
    "nodes": c.NODE_COLUMNS,
    "edges": c.EDGE_COLUMNS,
    "forms": c.FORM_COLUMNS,
    "runs": c.RUN_COLUMNS,
    "tensors": c.TENSOR_COLUMNS,
    "strings": c.STRING_COLUMNS,
}
_SCALAR_PLACEHOLDERS_FROM = 22  # before this producer version, a Placeholder's shape [] means unknown
_PLAIN = frozenset({int, bool, str, DType, NoneType})

WORDS = np.frombuffer(scan.WORDS, np.uint8)


class Scope(NamedTuple):
    """A function. Edits replace the whole record, so that a snapshot can share it."""

    number: int
    header: Message
    """The FunctionDef without its nodes and `ret`."""
    signature: Signature
    arguments: tuple[int, ...] = ()
    results: tuple[int, ...] = ()


_DECLARE_A_SHAPE = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "Variable", "VariableV2")


class Store:
    def __init__(self, source: Piece, custom_ops: Iterable[CustomOp] = ()) -> None:
        jit.read_mode()
        self.source = memoryview(source)
        self.custom_ops = {op.name: op for op in custom_ops}
        self._custom_signatures = {name: op._signature() for name, op in self.custom_ops.items()}
        self._adopt(
            Tables(
                **{name: np.zeros((64, columns), np.int32) for name, columns in _COLUMNS.items()},
                slots=np.full(128, NONE, np.int32),
                pool=np.zeros(1024, np.uint8),
                counts=np.zeros(c.COUNT_COLUMNS, np.int64),
                queue=np.zeros(256, np.int32),
            )
        )
        self.view.counts[c.WORK] = NONE
        self.spare_controls = np.zeros(MAX_CONTROLS, np.int32)  # scratch for the editor's kernels
        self.intern(b"", c.TEXT_KIND)
        self.forms: list[Form] = []
        self._form_rows: dict[Any, int] = {}
        self._constant_forms: dict[DType, int] = {}
        self._forms_of: dict[str, list[int]] = {}
        self._canonical: dict[Any, int] = {}
        self._words: dict[str, int] = {}
        self._name_strings: dict[tuple[str, int], int] = {}
        self._attr_values: dict[bytes, Any] = {}
        self._run_rows: dict[tuple[Any, ...], tuple[int, int]] = {}
        self._tensors: dict[int, Tensor] = {}
        self.functions: dict[str, Scope] = {}
        self.scope_names = [""]
        self.library: Message = protos.FunctionDefLibrary()  # all but the functions
        self.trailer = b""  # the GraphDef's fields besides its nodes and library
        self.producer = 0
        self.name_counts: dict[tuple[int, str], int] = {}  # the last suffix that each base name was given
        self.fetched_ports: dict[int, frozenset[int]] = {}
        self.assigned: dict[str, Tensor] = {}  # new values for the checkpoint, by their variables' names
        self.order: Array = np.zeros(0, np.int32)
        self.version = 0  # counts edits
        self.values_version = 0  # counts the edits that may have changed what a node computes
        self.surveys = 0  # counts the questions whose answers may depend on any node
        self.settled_version = -1
        self.settled_rows = 0
        self.decoded_calls: dict[int, Any] = {}  # by form. It holds until a function is added, removed or changed
        self._derived: dict[Any, Any] = {}
        self._uses_by_port: dict[int, tuple[int, dict[int, list[int]]]] = {}

    def derived(self, analysis: Callable[["Store"], T]) -> T:
        """What an analysis makes of the settled store. It is kept until the next edit is settled."""
        if analysis not in self._derived:
            self._derived[analysis] = analysis(self)
        result: T = self._derived[analysis]
        return result

    def forget_derived(self) -> None:
        self._derived, self._uses_by_port = {}, {}

    def _adopt(self, tables: Tables) -> None:
        self.tables = tables
        self.view = jit.views(tables)
        self._bound: dict[Any, Callable[..., Any]] = {}

    def bound(self, kernel: jit.Kernel[..., T], *arrays: Array) -> Callable[..., T]:
        """A kernel that has been given the tables and these arrays, which are always the same, and takes integers."""
        call = self._bound.get(kernel)
        if call is None:
            call = self._bound[kernel] = kernel._bound(self.view.counts[c.NODE_COUNT], self.tables, *arrays)
        return call

    def copy(self) -> "Store":
        """A snapshot. It shares the source and every weight."""
        snapshot = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | dict):
                setattr(snapshot, name, value.copy())
        snapshot._forms_of = {op: rows.copy() for op, rows in self._forms_of.items()}
        snapshot.spare_controls = self.spare_controls.copy()
        snapshot.library = copy.deepcopy(self.library)
        tables = self.tables._asdict()
        snapshot._adopt(
            Tables(
                **{
                    name: self._resized(name, len(table)) if name in _COUNTS else table.copy()
                    for name, table in tables.items()
                }
            )
        )
        return snapshot

    def _resized(self, name: str, capacity: int) -> Array:
        old, used = getattr(self.tables, name), self.view.counts[_COUNTS[name]]
        new = np.zeros((capacity, *old.shape[1:]), old.dtype)
        new[:used] = old[:used]
        return new

    def reserve(self, **rows: int) -> None:
        """Make room for this many more rows in the named tables. That may replace `tables` and `view`."""
        for name, more in rows.items():
            needed, capacity = self.view.counts[_COUNTS[name]] + more, len(getattr(self.view, name))
            if needed > capacity:
                capacity = max(needed, 2 * capacity)
                grown = {name: self._resized(name, capacity)}
                if name == "strings":
                    grown["slots"] = np.full(1 << (2 * capacity - 1).bit_length(), NONE, np.int32)
                self._adopt(self.tables._replace(**grown))
                if name == "strings":
                    strings.rehash(self.tables)

    @property
    def nodes(self) -> Array:
        """The rows of the node table that are in use, dead ones included."""
        used: Array = self.tables.nodes[: self.view.counts[c.NODE_COUNT]]
        return used

    @property
    def edges(self) -> Array:
        used: Array = self.tables.edges[: self.view.counts[c.EDGE_COUNT]]
        return used

    def intern(self, data: bytes, kind: int) -> int:
        self.put_spare_bytes(data)
        return self.bound(single.intern_spare)(len(data), kind)

    def word(self, text: str) -> int:
        """The string for an op's or an output's name."""
        if text not in self._words:
            self._words[text] = self.intern(text.encode(), c.TEXT_KIND)
        return self._words[text]

    def put_spare_bytes(self, data: bytes) -> None:
        """Write bytes after the end of the pool, for a kernel to make a string of."""
        view = self.view
        start = view.counts[c.POOL_COUNT]
        if view.counts[c.STRING_COUNT] == len(view.strings) or start + len(data) > len(view.pool):
            self.reserve(strings=1, pool=len(data))
        self.view.pool[start : start + len(data)] = data

    def string(self, row: int) -> bytes:
        start = self.view.strings[row, c.START]
        return bytes(self.view.pool[start : start + self.view.strings[row, c.SIZE]])

    def text(self, row: int) -> str:
        return self.string(row).decode(errors="replace")

    def name(self, node: int) -> str:
        view = self.view
        row = view.nodes[node, c.NAME]
        start = view.strings[row, c.START]
        return str(view.pool[start : start + view.strings[row, c.SIZE]], "utf-8", "replace")

    def describe(self, node: int) -> str:
        """How a message names a node."""
        scope = self.view.nodes[node, c.SCOPE]
        return f"node {self.name(node)!r}" + (f" in function {self.scope_names[scope]!r}" if scope else "")

    def find(self, name: str, scope: int = 0) -> int:
        """The row of the live node with this name, or NONE."""
        self.surveys += 1
        if (string := self._name_strings.get((name, scope))) is None:
            data = name.encode(errors="replace")
            if (string := strings.lookup(self.view, data, 0, len(data), scope)) == NONE:
                return NONE
            self._name_strings[name, scope] = string
        return links.named(self.view, string)

    def names(self, scope: int = 0) -> list[str]:
        live = (self.nodes[:, c.SCOPE] == scope) & (self.nodes[:, c.FLAGS] & c.DEAD == 0)
        return [self.name(node) for node in np.flatnonzero(live).tolist()]

    def sources(self, node: int) -> list[tuple[int, int]]:
        """The node and the port of each data input."""
        nodes, edges = self.view.nodes, self.view.edges
        first, count = nodes[node, c.FIRST_INPUT], nodes[node, c.INPUTS]
        if count <= 1:  # a comprehension takes longer to start than one or two inputs take to read
            return [(edges[first, c.SOURCE], edges[first, c.PORT])] if count else []
        if count == 2:
            return [
                (edges[first, c.SOURCE], edges[first, c.PORT]),
                (edges[first + 1, c.SOURCE], edges[first + 1, c.PORT]),
            ]
        return [(edges[edge, c.SOURCE], edges[edge, c.PORT]) for edge in range(first, first + count)]

    def listed(self, node: int, head: int) -> list[int]:
        """The edges in a node's list of controls, colocations or uses."""
        edges, link = self.view.edges, c.NEXT_USE if head == c.FIRST_USE else c.NEXT
        found, edge = [], self.view.nodes[node, head]
        while edge != NONE:
            found.append(edge)
            edge = edges[edge, link]
        return found

    def uses(self, node: int, port: int) -> list[int]:
        """The edges that leave one output. Asking about each of a node's outputs in turn takes one walk over its uses."""
        edges, attached = self.view.edges, self.view.nodes[node, c.ATTACHED]
        known = self._uses_by_port.get(node)
        if known is None or known[0] != attached:
            known = self._uses_by_port[node] = (attached, {})
            for edge in self.listed(node, c.FIRST_USE):
                known[1].setdefault(edges[edge, c.PORT], []).append(edge)
        return [edge for edge in known[1].get(port, ()) if edges[edge, c.SOURCE] == node]

    def signature(self, op: str) -> Signature | None:
        if op in self.functions:
            return self.functions[op].signature
        return signatures.standard(op) or self._custom_signatures.get(op)

    def form_of(self, node: int) -> Form:
        form: Form = self.forms[self.view.nodes[node, c.FORM]]
        return form

    def declared_shape(self, node: int, port: int) -> tuple[int | None, ...] | None:
        """The shape that a source's own attributes promise for an output. TensorFlow holds a feed to it."""
        form = self.form_of(node)
        if form.op in ("IteratorGetNext", "IteratorGetNextSync"):
            shapes = form.attrs.get("output_shapes", ())
        else:
            shapes = (form.attrs.get("shape"),) if form.op in _DECLARE_A_SHAPE else ()
        shape = shapes[port] if isinstance(shapes, tuple) and port < len(shapes) else None
        if not isinstance(shape, ShapeAttr):
            return None
        is_legacy = form.op == "Variable" or (form.op == "Placeholder" and self.producer < _SCALAR_PLACEHOLDERS_FROM)
        return None if is_legacy and shape.dims == () else shape.dims

    def form_row(self, op: str, attrs: Mapping[str, Any]) -> int:
        """The form for an op with these attributes, added if it is new."""
        key = _key(op, attrs)
        if key in self._form_rows:
            return self._form_rows[key]
        encoding, op_bytes = forms.encode(op, attrs, self.signature(op))
        string = self.intern(encoding, c.FORM_KIND)
        self.reserve(forms=1)
        row = scan.form_row(self.view, string, op_bytes)
        self.decode_new_forms()
        if key is not None:
            self._form_rows[key] = row
        return row

    def constant_form(self, dtype: DType) -> int:
        if dtype not in self._constant_forms:
            self._constant_forms[dtype] = self.form_row("Const", {"dtype": dtype})
        return self._constant_forms[dtype]

    def changed_form(self, row: int, op: str, changes: Mapping[str, Any]) -> int:
        """A form with another op and some other attributes. None removes one."""
        key = _key(op, changes)
        if (row, key) in self._form_rows:
            return self._form_rows[row, key]
        attrs = {**self.forms[row].proto.attr, **changes}
        changed = self.form_row(op, {name: value for name, value in attrs.items() if value is not None})
        if key is not None:
            self._form_rows[row, key] = changed
        return changed

    def decode_new_forms(self) -> None:
        for row in range(len(self.forms), self.view.counts[c.FORM_COUNT]):
            self.forms.append(self._fill_form(row))
            self._forms_of.setdefault(self.forms[row].op, []).append(row)

    def redefine(self, op: str) -> None:
        """Follow a change to the signature that an op's name stands for."""
        self.decoded_calls.clear()
        for row in self._forms_of.get(op, ()):
            self.forms[row] = self._fill_form(row)

    def _fill_form(self, row: int) -> Form:
        table = self.view.forms  # nothing here adds a form, so this table stays
        encoding = self.string(table[row, c.ENCODING])
        form = forms.shared(encoding) if len(encoding) <= forms.LONGEST_SHARED else None
        if form is None or form.op in self.functions:
            proto = forms.decode(encoding)
            form = Form(proto, self.signature(proto.op), proto.op in self.functions, self._attr_values)
        table[row, c.OP], table[row, c.TRAITS] = self.word(form.op), form.traits
        table[row, c.CANONICAL] = self._canonical.setdefault(form.identity, row)
        table[row, c.FIRST_INPUT_RUN], table[row, c.INPUT_COUNT] = self._runs(form.inputs, labelled=False)
        table[row, c.FIRST_OUTPUT_RUN], table[row, c.OUTPUT_COUNT] = self._runs(form.outputs, labelled=True)
        table[row, c.OUTPUT_RUNS] = len(form.outputs or ())
        return form

    def _runs(self, runs: list[Run] | None, labelled: bool) -> tuple[int, int]:
        """The first row of these runs, which forms share, and the number of tensors in them."""
        if runs is None:
            return 0, NONE
        key = (*runs,) if labelled else tuple([run[1:] for run in runs])
        if key not in self._run_rows:
            self._run_rows[key] = self._add_runs(runs, labelled)
        return self._run_rows[key]

    def _add_runs(self, runs: list[Run], labelled: bool) -> tuple[int, int]:
        first = self.view.counts[c.RUN_COUNT]
        self.reserve(runs=len(runs))
        port, keys = 0, []
        for row, run in enumerate(runs, first):
            label = self.word(run.label) if labelled else c.EMPTY
            table = self.view.runs
            table[row, c.LABEL], table[row, c.FIRST_INDEX] = label, run.first_index
            table[row, c.LENGTH], table[row, c.DTYPE], table[row, c.FIRST_PORT] = run.length, run.dtype, port
            port = min(port + run.length, c.LABELLED - 1)
            keys.append((label, run.first_index, row))
        for row, key in enumerate(sorted(keys), first):
            self.view.runs[row, c.BY_LABEL] = key[-1]
        self.view.counts[c.RUN_COUNT] += len(runs)
        return first, port

    def tensor(self, row: int) -> Tensor:
        if row not in self._tensors:
            table = self.view.tensors
            inline, offset = table[row, c.INLINE], table[row, c.OFFSET]
            encoded = self.source[offset : offset + table[row, c.BYTES]] if inline == NONE else self.string(inline)
            self._tensors[row] = Tensor._from_attr(encoded)
        return self._tensors[row]

    def tensor_row(self, tensor: Tensor) -> int:
        # A larger one may yet move to a checkpoint. If it does not, the writer refuses the graph.
        size = min(tensor.stored_bytes, MAX_MESSAGE)
        inline = self.intern(b"".join(tensor._encoded), c.TENSOR_KIND) if size <= c.INLINE_LIMIT else NONE
        if self.view.counts[c.TENSOR_COUNT] == len(self.view.tensors):
            self.reserve(tensors=1)
        row = scan.tensor_row(self.view, inline, NONE, size)
        self._tensors.setdefault(row, tensor)
        return row

    def keep_tensor(self, row: int, tensor: Tensor) -> None:
        """Hold a large tensor that was scanned from other bytes than the source."""
        self._tensors[row] = tensor
        self.view.tensors[row, c.OFFSET] = NONE

    def free_tensors(self) -> None:
        """Let go of the large tensors that only dead nodes hold."""
        count = self.view.counts[c.TENSOR_COUNT]
        unused = np.zeros(count + 1, bool)  # the last stands for NONE
        unused[:count] = self.tables.tensors[:count, c.INLINE] == NONE
        unused[self.tables.nodes[self.order, c.TENSOR]] = False
        for row in self._tensors.keys() & unused.nonzero()[0].tolist():
            del self._tensors[row]


def _key(op: str, attrs: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """A quick stand-in for a form's bytes, if its attributes are simple. Types are in it because True == 1 == float32."""
    key: list[Any] = [op]
    for name, value in attrs.items():
        kind = type(value)
        if kind is float:
            value = value.hex()
        elif kind in (tuple, list) and _PLAIN.issuperset(types := tuple(map(type, value))):
            value = (types, *value)
        elif kind not in _PLAIN:
            return None
        key += (name, kind, value)
    return tuple(key)

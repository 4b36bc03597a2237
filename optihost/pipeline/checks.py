"""What the host requires of every optimizer's result."""

from optihost.errors import InputError
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ir.store.op_index import op_index
from optihost.kernels import tables as c
from optihost.pipeline.interface import Interface, split_name


class Contract:
    """Remembers the original graph's interface, and the faults that it came with and that no optimizer is blamed for."""

    def __init__(self, graph: Graph, interface: Interface) -> None:
        store = graph._store
        self._names = dict.fromkeys(
            split_name(name)[0] for name in (*interface.inputs, *interface.outputs, *interface.preserve)
        )
        ports = [(store.name(row), port) for row, ports in store.fetched_ports.items() for port in sorted(ports)]
        ports += [(node, port or 0) for node, port in map(split_name, interface.inputs)]
        self._types = {(name, port): store.form_of(store.find(name)).output_type(port) for name, port in ports}
        self._signatures = {name: _ends(graph, name) for name in graph._preserved_functions}
        self._functions = set(store.functions)
        self._missing = self._missing_functions(graph)
        self._malformed = {store.form_of(row).op for row in _malformed(graph)}

    def check_names(self, graph: Graph) -> None:
        """Raise InputError if a preserved node, or a fed or fetched tensor, is gone or has changed its type."""
        store = graph._store
        rows = {name: store.find(name) for name in self._names}
        for name, row in rows.items():
            if row == c.NONE:
                raise InputError(f"it lost the preserved node {name!r}")
        for (name, port), dtype in self._types.items():
            form = store.form_of(rows[name] if name in rows else store.find(name))
            if form.output_count is not None and port >= form.output_count:
                raise InputError(f"the preserved node {name!r} lost its output {port}")
            if DType.unknown not in (dtype, form.output_type(port)) and dtype is not form.output_type(port):
                raise InputError(f"it changed the type of '{name}:{port}' from {dtype} to {form.output_type(port)}")

    def check(self, graph: Graph) -> None:
        """Raise InputError for the first fault. Sorting has already found dangling inputs and cycles."""
        self.check_names(graph)
        store = graph._store
        for name, ends in self._signatures.items():
            if name not in store.functions or _ends(graph, name) != ends:
                raise InputError(f"it removed the preserved function {name!r}, or changed its signature")
        self._functions.update(store.functions)
        if missing := self._missing_functions(graph) - self._missing:
            raise InputError(f"the function {min(missing)!r} is called but is not in the library")
        for row in _malformed(graph):
            if (op := store.form_of(row).op) not in self._malformed:
                raise InputError(f"the inputs of {store.describe(row)} do not fit {op} in number or in type")

    def _missing_functions(self, graph: Graph) -> set[str]:
        store = graph._store
        if not self._functions and not (store.tables.forms[:, c.TRAITS] & c.CALLS).any():
            return set()
        found = op_index(store)
        named = {name for row in found.forms_in_use for name in store.forms[row].functions}
        named |= found.op_counts.keys() & self._functions
        return {name for name in named if store.signature(name) is None}


def _malformed(graph: Graph) -> list[int]:
    rows = graph.order
    found: list[int] = rows[graph._store.nodes[rows, c.FLAGS] & (c.MALFORMED | c.SEALED) == c.MALFORMED].tolist()
    return found


def _ends(graph: Graph, function: str) -> tuple[list[DType], ...]:
    signature = graph.functions[function].signature
    return tuple([argument.dtype for argument in side] for side in (signature.inputs, signature.outputs))

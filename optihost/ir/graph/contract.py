"""What the host requires of every optimizer's result."""

import functools
from collections.abc import Callable

from optihost.errors import InputError
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.validity import attribute_fault, shapes_fit
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface, release, split_name
from optihost.ir.graph.rollback import Moment
from optihost.ir.store.op_index import op_index
from optihost.kernels import tables as c
from optihost.ops import signatures
from optihost.ops.facts import Shape

_NO_SHAPE_RULE = c.CALLS | c.UNKNOWN | c.SPECIAL | c.ROUTES | c.ENTRY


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


def check_nodes(graph: Graph, before: Moment, is_builtin: bool, warn: Callable[[str], None]) -> None:
    """Raise InputError for a node that TensorFlow would not load, unless the graph had such a fault before the pass."""
    store = graph._store
    if not len(changed := before.changed_rows()) and is_builtin:
        return
    for fault, row in _attribute_faults(graph, changed).items():
        if fault not in _attribute_faults(before.graph, before.graph.rows()):
            raise InputError(f"{store.describe(row)} would not load: {fault}")
    # Inference takes a sweep, which a built-in that has only moved or copied nodes is spared.
    if graph._counter.has_built or not is_builtin:
        for op, row in _misfits(graph, changed).items():
            # In a branch that never runs, shapes need not fit, and a rewrite there may move the clash to another op.
            if not (earlier := _misfits(before.graph, before.graph.rows())) or not (is_builtin or op in earlier):
                raise InputError(_clash(graph, op, row))
    if not is_builtin:
        for op in op_index(store).op_counts:
            if store.signature(op) is None and (near := _one_letter_from(op)) and not len(before.graph.rows(op)):
                warn(f"it wrote the unknown op {op!r}. Did you mean {near!r}? Declare a custom op with optihost_ops.")


def check_variable_shapes(graph: Graph, before: Graph) -> None:
    """Raise InputError for a node that does not fit the shapes that the variables declare, unless one did not before."""

    def clashes(original: Graph) -> dict[str, str]:
        release(copy := original.copy())  # so that a function's arguments are inferred from its calls
        with copy._trusting_variables():
            return {op: _clash(copy, op, row) for op, row in _misfits(copy, copy.rows()).items()}

    if (found := clashes(graph)) and (new := found.keys() - clashes(before).keys()):
        raise InputError(found[min(new)])


def _clash(graph: Graph, op: str, row: int) -> str:
    shapes = " and ".join(_shown(value.shape) for value in graph.node(row).inputs)
    return f"{graph._store.describe(row)} would not load: the shapes {shapes} do not fit this {op}"


def _attribute_faults(graph: Graph, rows: Array) -> dict[str, int]:
    """Each fault, with a node that has it."""
    store = graph._store
    rows = rows[store.nodes[rows, c.FLAGS] & c.SEALED == 0]
    examples = dict(zip(store.nodes[rows, c.FORM].tolist(), rows.tolist(), strict=True))
    forms = {store.forms[form]: examples[form] for form in sorted(examples)}
    return {
        fault: row for form, row in forms.items() if form.op not in store.functions and (fault := attribute_fault(form))
    }


def _misfits(graph: Graph, rows: Array) -> dict[str, int]:
    """The ops of the nodes whose inputs' shapes cannot fit, each with such a node."""
    store, found = graph._store, dict[str, int]()
    rows = rows[(store.nodes[rows, c.INPUTS] > 0) & (store.nodes[rows, c.FLAGS] & (c.MALFORMED | c.SEALED) == 0)]
    forms = store.tables.forms[store.nodes[rows, c.FORM]]
    rows = rows[(forms[:, c.TRAITS] & _NO_SHAPE_RULE == 0) & (forms[:, c.OP] != store.word("Identity"))]
    if len(rows):
        for row in dict(zip(graph._inference.keys(rows, ignores_floats=True), rows.tolist(), strict=True)).values():
            if not shapes_fit(store.form_of(row), [value.fact for value in graph.node(row).inputs]):
                found[store.form_of(row).op] = row
    return found


def _shown(shape: Shape) -> str:
    return "?" if shape is None else f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


@functools.lru_cache(maxsize=256)
def _one_letter_from(op: str) -> str | None:
    """One of TensorFlow's ops that differs only in case, in one letter more, less or other, or in two that are swapped."""

    def is_near(name: str) -> bool:
        one, other = op.lower(), name.lower()
        while one and one[:1] == other[:1]:
            one, other = one[1:], other[1:]
        return one[1:] in (other[1:], other) or one == other[1:] or one[1::-1] + one[2:] == other

    near = (name for name in signatures.table() if abs(len(name) - len(op)) < 2 and is_near(name))
    return min(near, key=lambda name: (name.lower() != op.lower(), abs(len(name) - len(op))), default=None)


def _malformed(graph: Graph) -> list[int]:
    rows = graph.order
    found: list[int] = rows[graph._store.nodes[rows, c.FLAGS] & (c.MALFORMED | c.SEALED) == c.MALFORMED].tolist()
    return found


def _ends(graph: Graph, function: str) -> tuple[list[DType], ...]:
    signature = graph.functions[function].signature
    return tuple([argument.dtype for argument in side] for side in (signature.inputs, signature.outputs))

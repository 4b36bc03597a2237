"""`Graph.run_kernel`: lets a plugin's kernel read ops, attributes and constants, and makes the replacements it asks for.

The first of each group of alike replacements goes through the builder and the editor, and so does any that is not plain.
A kernel makes the others from the first one's recipe.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optihost.errors import EditError
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.recipes import MAX_OLD_NODES, NotingBuilder, Recipe, RecipeBook, make_room
from optihost.ir.graph.wiring import Output
from optihost.kernels import building
from optihost.kernels import requests as k
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.facts import Fact

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_MOST_ELEMENTS = 32
_EXACT_BELOW = 2**53

Request = tuple[int, ...]
"""A row of requests. An old value is its place among the old nodes, and a new one counts from the replacement's start."""


def run_kernel(
    graph: "Graph", kernel: Callable[..., Any], arguments: Sequence[Any], rule: str, same_values: bool
) -> int:
    tables, batch = graph.tables, _batch_of(graph)
    while True:
        kernel(tables, batch, *arguments)
        if (count := int(batch.counts[0])) <= len(batch.requests):
            return _Replacements(graph, batch.requests[:count], batch.numbers[:count], rule, same_values).make()
        requests = np.empty((count, k.REQUEST_COLUMNS), np.int32)
        batch = batch._replace(requests=requests, numbers=np.empty(count), counts=np.zeros(1, np.int64))


def _batch_of(graph: "Graph") -> k.Batch:
    store, codes = graph._store, {name: code for code, name in k.NAMES.items()}
    elements: list[float] = []
    spans, firsts = [], [0]
    for form in store.forms:
        for name in (name for name in form.attrs if name in codes):
            given = form.attrs[name] if type(form.attrs[name]) is tuple else (form.attrs[name],)
            spans.append((codes[name], len(elements), len(given)))
            elements += [_as_number(codes.get(each) if isinstance(each, str) else each) for each in given]
        firsts.append(len(spans))
    constants = np.full((store.view.counts[c.TENSOR_COUNT], 3), NONE, np.int32)
    rows = graph.rows("Const")
    rows = rows[(store.nodes[rows, c.FLAGS] & c.OPAQUE == 0) & (store.nodes[rows, c.TENSOR] != NONE)]
    for row in rows[np.unique(store.nodes[rows, c.TENSOR], return_index=True)[1]].tolist():
        value = graph._value(row, 0)
        is_small = value.tensor is not None and value.tensor.size <= _MOST_ELEMENTS
        is_real = value.dtype.is_float or value.dtype.is_integer or value.dtype is DType.bool
        if is_small and is_real and (array := value.constant) is not None:
            constants[value.node._cell(c.TENSOR)] = array.ndim, len(elements), array.size
            elements += map(_as_number, (array.astype(float) if value.dtype.is_float else array).ravel().tolist())
    room = len(store.order)
    return k.Batch(
        ops=np.array([codes.get(form.op, NONE) for form in store.forms], np.int32),
        attribute_spans=np.array(spans, np.int32).reshape(-1, 3),
        first_attributes=np.array(firsts, np.int32),
        constants=constants,
        elements=np.array(elements, float),
        requests=np.empty((room, k.REQUEST_COLUMNS), np.int32),
        numbers=np.empty(room),
        counts=np.zeros(1, np.int64),
    )


def _as_number(given: Any) -> float:
    return (
        float(given) if isinstance(given, float) or (isinstance(given, int) and abs(given) < _EXACT_BELOW) else math.nan
    )


class _Replacements:
    def __init__(self, graph: "Graph", requests: Array, numbers: Array, rule: str, same_values: bool) -> None:
        self._graph, self._rule, self._same_values, self._numbers = graph, rule, same_values, numbers.tolist()
        self._keys: dict[tuple[Any, ...], int] = {}
        self._starts: list[int] = []
        self._olds: list[list[Output]] = []
        self._compares_shapes = bool(graph._counter.warn) and same_values and not graph._counter.has_changed_values
        self._outline = functools.cache(_outline)
        groups, start, rows = [], 0, requests.tolist()
        for end in np.flatnonzero(requests[:, k.WHAT] == k.A_REPLACEMENT).tolist():
            groups.append(self._group(rows, start, end))
            start = end + 1
        self._listed, self._book = list(self._keys), RecipeBook()
        self._recipes: dict[int, Recipe] = {}
        width = min(max(map(len, self._olds), default=0), MAX_OLD_NODES)
        plans = [
            [group, *(row for row, _ in old[:width]), *[0] * (width - len(old))]
            for group, old in zip(groups, self._olds, strict=True)
        ]
        self._plans = np.array(plans, np.int32).reshape(-1, k.PLAN_COLUMNS + width)
        self._tensors = np.full((len(plans), building.MAX_STEPS), NONE, np.int32)
        self._groups = np.zeros((len(self._keys), k.GROUP_COLUMNS), np.int32)
        self._ports, self._sizes = np.zeros(0, np.int32), Counter(groups)

    def _group(self, rows: list[list[int]], start: int, end: int) -> int:
        """The number of a replacement's group: those with the same requests, for values of the same types and shapes."""
        store, root = self._graph._store, rows[end][k.FIRST_VALUE + 1]
        nodes, edges, counts = store.view.nodes, store.view.edges, store.view.counts
        if not 0 <= root < counts[c.NODE_COUNT]:
            raise EditError(f"the kernel has asked to replace {root}, which is not a row of the node table")
        places, requests, attributes = {(root, NONE): 0}, [], []
        for index in range(start, end + 1):
            what, *values = rows[index]
            for position in range(1 if what < NONE else len(values)):
                edge = (value := values[position]) - k.FIRST_OLD
                if what == k.AN_ATTRIBUTE and not (
                    0 <= (new := k.FIRST_NEW - value) < index and rows[new][k.WHAT] >= 0
                ):
                    raise EditError(f"for {store.describe(root)}, set_attribute was not given what add_node returned")
                if 0 <= edge < counts[c.EDGE_COUNT] and edges[edge, c.PORT] >= 0 and edges[edge, c.SOURCE] != NONE:
                    values[position] = places.setdefault((edges[edge, c.SOURCE], edges[edge, c.PORT]), len(places))
                elif start <= k.FIRST_NEW - value < index and rows[k.FIRST_NEW - value][k.WHAT] != k.AN_ATTRIBUTE:
                    values[position] = value + start
                elif value != NONE or what < k.A_NUMBER:
                    raise EditError(
                        f"for {store.describe(root)}, the kernel has given {value} as a value. "
                        "A value comes from input_of, or from add_node or add_number since the last replace."
                    )
            requests.append((what, *values) if index < end else (what, values[0]))
            # A whole number may be an axis or a size, and where its type is open, it gets another than a fraction.
            if what == k.AN_ATTRIBUTE or (what == k.A_NUMBER and self._numbers[index].is_integer()):
                attributes.append((index - start, self._numbers[index].hex()))
        self._starts.append(start)
        self._olds.append(list(places))
        types: tuple[Any, ...] = tuple([(store.form_of(row).output_type(max(port, 0)), port) for row, port in places])
        if self._compares_shapes and not nodes[root, c.FLAGS] & c.DEAD:  # the editor does that for a group's first
            types += tuple([self._outline(self._graph._fact(row, max(port, 0))) for row, port in places])
        return self._keys.setdefault((tuple(requests), types, nodes[root, c.FORM], *attributes), len(self._keys))

    def make(self) -> int:
        graph, counter, index, done = self._graph, self._graph._counter, 0, 0
        while index < len(self._plans) and (allowed := counter.allowance(len(self._plans) - index)):
            store, end = graph._store, index + allowed
            stale = c.STALE * (not self._same_values or self._rule in counter.untrusted)
            make_room(store)
            arrays = self._plans, self._tensors, self._groups, self._ports, store.spare_controls
            stop = k.follow_plans(store.tables, self._book.tables, *arrays, stale, index, end)
            graph._editor.collect()
            self._count(self._plans[index:stop], bool(stale))
            done += stop - index + (stop < end and self._make_one(stop))
            index = stop + (stop < end)
        return done

    def _count(self, plans: Array, changes_values: bool) -> None:
        graph = self._graph
        graph._count(self._rule, plans[:, k.PLAN_COLUMNS])
        graph._editor.end_edit()
        if changes_values and len(plans):
            graph._store.values_version += 1
            graph._counter.has_changed_values = True
        for group, root in plans[:, : k.PLAN_COLUMNS + 1].tolist():
            if (recipe := self._recipes.get(group)) and recipe.numbered:
                recipe.note_names(graph._store, root)

    def _make_one(self, index: int) -> bool:
        graph, counter, group = self._graph, self._graph._counter, int(self._plans[index, k.GROUP])
        root, *outputs = self._olds[index]
        node, old = Node(graph, root[0]), [graph._value(*graph._editor._current(each)) for each in outputs]
        if not node.is_alive or node.is_opaque or not all(value.node.is_alive for value in old):
            return False
        build = NotingBuilder(node)
        result, constants = self._build(build, index, [node.output, *old])
        # Whether gradients survive depends on more of the graph than a group shares.
        is_new = not self._groups[group, k.OLD_NODES] and not (counter.keeps_gradients and self._same_values)
        places = {value.node.row: place for place, value in enumerate([node.output, *old])}
        is_new = is_new and self._sizes[group] > 2 and len(places) == 1 + len(old) <= MAX_OLD_NODES
        is_bypass = result.node.row < build._first_row
        recipe = build.recipe((result.node.row, 0), places, len(places)) if is_new and not is_bypass else None
        has_fired = graph.replace(node, result, rule=self._rule, same_values=self._same_values)
        build.discard()
        if has_fired and is_new and (recipe or (is_bypass and len(old) == 1)):
            self._groups[group, [k.OLD_NODES, k.FIRST_PORT_ROW]] = len(places), len(self._ports)
            self._ports = np.append(self._ports, np.array([0, *(port for _, port in outputs)], np.int32))
            if recipe and [value.port for value in old] == [port for _, port in outputs]:
                self._keep(group, recipe, constants)
            elif recipe:
                self._groups[group] = 0
        return has_fired

    def _keep(self, group: int, recipe: Recipe, constants: dict[int, tuple[int, DType]]) -> None:
        store, members = self._graph._store, np.flatnonzero(self._plans[:, k.GROUP] == group)
        self._recipes[group] = recipe
        self._groups[group, [k.FIRST_STEP, k.STEPS]] = self._book.add(recipe), len(recipe.steps)
        for step, (request, dtype) in constants.items():
            numbers = [self._numbers[self._starts[member] + request] for member in members.tolist()]
            distinct = {number.hex(): number for number in numbers}
            rows = {key: store.tensor_row(Tensor(_plain(number), dtype)) for key, number in distinct.items()}
            self._tensors[members, step] = [rows[number.hex()] for number in numbers]

    def _build(self, build: NotingBuilder, index: int, old: list[Value]) -> tuple[Value, dict[int, tuple[int, DType]]]:
        """A replacement, and for each step that is a constant its request and its type."""
        requests: tuple[Request, ...] = self._listed[self._plans[index, k.GROUP]][0]
        numbers = self._numbers[self._starts[index] : self._starts[index] + len(requests)]
        built: dict[int, Value] = {}
        constants: dict[int, tuple[int, DType]] = {}

        def note(given: int, value: Value) -> Value:
            if given < 0 and requests[k.FIRST_NEW - given][k.WHAT] == k.A_NUMBER:
                if value.dtype.is_integer or value.dtype is DType.bool:
                    _require_exact(value, numbers[k.FIRST_NEW - given])
                constants[value.node.row - build._first_row] = k.FIRST_NEW - given, value.dtype
            return value

        def operand(given: int) -> Any:
            if given >= 0:
                return old[given]
            what, *values = requests[k.FIRST_NEW - given]
            if what == k.A_NUMBER:
                return _plain(numbers[k.FIRST_NEW - given])
            if given not in built:
                values = [each for each in values if each != NONE]
                attrs = [
                    (each[2], number)
                    for each, number in zip(requests, numbers, strict=True)
                    if each[:2] == (k.AN_ATTRIBUTE, given)
                ]
                node = _add(build, _name(what), list(map(operand, values)), attrs)
                for each, value in zip(values, node.inputs, strict=True):
                    note(each, value)
                built[given] = node.output
            return built[given]

        result = operand(given := requests[-1][k.FIRST_VALUE])
        return note(given, result if isinstance(result, Value) else build.constant(result, old[0].dtype)), constants


def _outline(fact: Fact) -> tuple[Any, ...]:
    """What tells whether two shapes are sure to differ. Each layer may have open sizes of its own."""
    return fact.shape and tuple([size if type(size) is int else None for size in fact.shape]), fact.ints


def _require_exact(constant: Value, number: float) -> None:
    if constant.number != number:
        raise EditError(f"the kernel has asked for the number {number}, which {constant.dtype} cannot hold")


def _add(build: NotingBuilder, op: str, inputs: list[Any], given: list[tuple[int, float]]) -> Node:
    if (signature := build.graph.signature(op)) is None:
        raise EditError(f"there is no op {op!r}. Declare a custom op with optihost_ops.")
    attrs: dict[str, Any] = {}
    for code, number in given:
        kind = signature.attr_types.get(name := _name(code), "float")
        if (read := _READERS.get(kind.removeprefix("list(").removesuffix(")"))) is None:
            raise EditError(f"a kernel cannot set {name!r} of {op}, which is a {kind}")
        attrs[name] = (*attrs.get(name, ()), read(number)) if kind.startswith("list(") else read(number)
    for at, argument in enumerate(signature.inputs):
        if argument.number_attr or argument.type_list_attr:  # a list takes the values that the others leave
            end = len(inputs) - (len(signature.inputs) - at - 1)
            inputs[at:end] = [inputs[at:end]]
    return build.node(op, *inputs, **attrs)


def _name(code: float) -> str:
    if code not in k.NAMES:
        raise EditError(f"the kernel has given {code} as a name. A name comes from code_of.")
    return k.NAMES[int(code)]


def _plain(number: float) -> float:
    """A whole number as an int, which an operand of any type takes."""
    return int(number) if (number.is_integer() and 0 < abs(number) < 2**31) or number.hex() == "0x0.0p+0" else number


_READERS: dict[str, Callable[[float], Any]] = {
    "float": float,
    "int": int,
    "bool": bool,
    "type": lambda number: DType(int(number)),
    "string": _name,
}

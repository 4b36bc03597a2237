"""A model's interface: what its users feed, fetch and run by name."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.errors import InputError, suggest
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import HANDLES, INTEGERS, DType
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import order
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE

_PORT = re.compile(r"(.+):([0-9]{1,9})", re.DOTALL)


def split_name(name: str) -> tuple[str, int | None]:
    """The node and the port in "x:1". The port of "x" is None."""
    match = _PORT.fullmatch(name)
    return (match[1], int(match[2])) if match else (name.removeprefix("^"), None)


@dataclass(frozen=True, kw_only=True)
class Interface:
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """A name without a port stands for all of the node's outputs, and for running it."""
    preserve: tuple[str, ...] = ()
    maybe_fed: tuple[str, ...] = ()
    """Kept nodes whose outputs may or may not be fed: nothing is assumed of their values, and nothing is cut at them."""
    functions: tuple[str, ...] = ()
    """Functions that are called from outside the graph."""
    argument_shapes: Mapping[str, Sequence[tuple[int | None, ...] | None]] = dataclasses.field(default_factory=dict)
    """For some of those functions, the shapes that outside callers must give their first arguments."""
    trainable: bool = False
    """Whether gradients may yet be taken through the graph."""

    def bind(self, graph: Graph) -> None:
        """Flag the interface's nodes, so that the editor protects them."""
        store = graph._store
        sorted_rows = graph.order
        nodes = store.view.nodes
        for name in self.inputs:
            value = find_value(graph, name, "input")
            nodes[value.node.row, c.FLAGS] |= c.KEPT
            nodes[value.node.row, c.FED] |= 1 << min(value.port, c.LAST_FED_BIT)
        for name in self.outputs:
            node = find_node(graph, name, "output")
            values = node.outputs if split_name(name)[1] is None else [find_value(graph, name, "output")]
            nodes[node.row, c.FLAGS] |= c.KEPT | c.FETCHED
            store.fetched_ports[node.row] = store.fetched_ports.get(node.row, frozenset()) | {v.port for v in values}
        for name in self.preserve:
            row = find_node(graph, name, "preserved node").row
            nodes[row, c.FLAGS] = nodes[row, c.FLAGS] & ~c.FETCHED | c.KEPT
        for name in self.maybe_fed:
            node = find_node(graph, name, "input")
            for value in node.outputs:
                nodes[node.row, c.FED] |= 1 << min(value.port, c.LAST_FED_BIT)
        graph._preserved_functions = frozenset(self.functions) & store.functions.keys()
        graph._argument_shapes = self.argument_shapes
        order.derive_all(store.tables, sorted_rows)
        store.values_version += 1

    def with_default_outputs(self, graph: Graph) -> "Interface":
        """If nothing is named to keep, keep every node that nothing uses."""
        if self.outputs or self.functions:
            return self
        kept = {split_name(name)[0] for name in (*self.inputs, *self.preserve)}
        return dataclasses.replace(self, outputs=tuple(n.name for n in terminal_nodes(graph) if n.name not in kept))


def hold(graph: Graph, nodes: Iterable[Node]) -> None:
    """Keep just these top-level nodes from being removed as unused. It costs far less than binding an interface."""
    flags = graph._store.nodes[:, c.FLAGS]
    flags[graph._store.nodes[:, c.SCOPE] == 0] &= ~(c.KEPT | c.FETCHED)
    flags[[node.row for node in nodes]] |= c.KEPT | c.FETCHED


def keep(node: Node) -> None:
    """Have the editor keep one more node, and its name, until the next `hold` or `release`."""
    node.graph._store.view.nodes[node.row, c.FLAGS] |= c.KEPT


def release(graph: Graph) -> None:
    """Undo `Interface.bind`."""
    hold(graph, [])
    graph._store.nodes[:, c.FED] = 0
    graph._store.fetched_ports.clear()
    Interface().bind(graph)


def terminal_nodes(graph: Graph) -> list[Node]:
    """The top-level nodes that have neither users nor control users."""
    rows, store = graph.rows(), graph._store
    edges = store.edges
    used = np.zeros(len(store.nodes), bool)
    used[edges[(edges[:, c.SOURCE] != NONE) & (edges[:, c.PORT] != c.COLOCATION), c.SOURCE]] = True
    return [graph.node(row) for row in rows[~used[rows] & (store.nodes[rows, c.SCOPE] == 0)]]


def find_node(graph: Graph, name: str, role: str) -> Node:
    base = split_name(name)[0]
    if base not in graph:
        raise InputError(f"the {role} {name!r} is not in the graph.{suggest(base, graph._store.names())}")
    return graph[base]


def find_value(graph: Graph, name: str, role: str) -> Value:
    node, port = find_node(graph, name, role), split_name(name)[1] or 0
    count = graph._store.form_of(node.row).output_count
    if count is not None and port >= count:
        raise InputError(f"the {role} {name!r} does not exist: that {node.op} has {count} output{'s' * (count != 1)}")
    return Value(node, port)


def pin_inputs(
    graph: Graph, interface: Interface, shapes: Mapping[str, Sequence[int | None]], values: Mapping[str, Any]
) -> Interface:
    """Give inputs fixed shapes or values. Returns the interface, which has the first kind and lacks the second."""
    inputs = list(interface.inputs)
    for name, dims in shapes.items():
        value = _source(graph, name)
        shape = _narrowed(value, [None if dim is None or dim == -1 else dim for dim in dims])
        if value.node.op == "PlaceholderWithDefault":
            graph.update(value.node, attrs={"shape": ShapeAttr(shape)}, same_values=True)
        else:
            _become(value, "Placeholder", {"shape": ShapeAttr(shape)})
        if all(split_name(other)[0] != value.node.name for other in inputs):
            inputs.append(value.name)
    for name, given in values.items():
        value = _source(graph, name)
        array = _parse(given, value)
        declared = value.declared_shape
        if array.ndim == 0 and declared and None not in declared:
            array = np.broadcast_to(array, np.array(declared))
        _narrowed(value, array.shape)
        _become(value, "Const", {"value": Tensor(array, value.dtype)})
        inputs = [other for other in inputs if split_name(other)[0] != value.node.name]
    return dataclasses.replace(interface, inputs=tuple(inputs))


def _source(graph: Graph, name: str) -> Value:
    value = find_value(graph, name, "input")
    if value.port or any(other.users for other in value.node.outputs[1:]) or value.dtype in HANDLES:
        raise InputError(f"cannot pin {name!r}: only a plain tensor that is its node's one used output can be pinned")
    return value


def _become(value: Value, op: str, attrs: dict[str, Any]) -> None:
    node = value.node
    if node.op != "Placeholder":
        forget_shapes(value)  # the graph is cut here, so what is given need not have the shape that was computed
    kept = {} if node.op == op else dict.fromkeys(node.stored_attrs)
    changes = kept | {"value": None, "_output_shapes": None, "dtype": value.dtype} | attrs
    node.graph.update(node, op=op, inputs=[], control_inputs=[], attrs=changes, same_values=True)


def forget_shapes(value: Value) -> None:
    """Drop the shapes recorded for all that depends on a value. TensorFlow refuses a graph that contradicts them."""
    graph = value.node.graph
    nodes = list(graph.downstream([value.node]))
    called = [name for node in nodes for name in node.called_functions]
    for name in graph.call_graph.reachable(called, companions=True):
        function = graph.functions[name]
        if not function.is_generic:
            function._forget_shapes()
            nodes += function.nodes()
    forget_node_shapes(nodes)


def forget_node_shapes(nodes: Iterable[Node]) -> None:
    for node in nodes:
        attrs: dict[str, Any] = {"_output_shapes": None}
        if node.call and (shapes := node.attrs.get("output_shapes")):
            attrs["output_shapes"] = [shape if shape.dims == () else ShapeAttr(None) for shape in shapes]
        node.graph.update(node, attrs=attrs, same_values=True)


def _narrowed(value: Value, dims: Sequence[int | None]) -> tuple[int | None, ...]:
    declared = value.declared_shape
    if not all(dim is None or (isinstance(dim, int | np.integer) and 0 <= dim < 2**63) for dim in dims):
        raise InputError(f"cannot pin {value.node.name!r} to the shape {list(dims)}: a size is a whole number or -1")
    if declared is None:
        return tuple(dims)
    if len(declared) != len(dims) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(declared, dims, strict=True)
    ):
        raise InputError(
            f"cannot pin {value.node.name!r} to the shape {list(dims)}: it is declared as {list(declared)}"
        )
    return tuple(old if new is None else new for old, new in zip(declared, dims, strict=True))


def _parse(given: Any, value: Value) -> Array:
    """A value from Python, or from text such as "false", "0.5" or "[1, 2]"."""
    dtype = value.dtype
    if isinstance(given, str) and re.fullmatch(r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*", given):
        takes_a_pair = value.shape == (2,) or (value.fact.rank == 1 and dtype in INTEGERS)
        if not takes_a_pair and dtype is not DType.string:
            raise InputError(
                f"cannot pin {value.node.name!r} to {given!r}, which may be one number or two. "
                f"Write a fraction with a point, as {given.replace(',', '.')}, and a list in brackets, as [{given}]."
            )
    try:
        if dtype is DType.string:
            if (strings := Tensor(given)).dtype is not dtype and strings.size:
                raise ValueError
            return strings.numpy()
        if isinstance(given, str):
            is_number = re.fullmatch(r"[-+]?(\d*\.\d*|inf|nan)", given.lower())
            given = (
                float(given)
                if is_number
                else json.loads(given.lower() if given.startswith("[") or "," not in given else f"[{given.lower()}]")
            )
        exact = np.asarray(given)
        array = exact.astype(dtype.numpy)
        if exact.dtype.kind in "OSU" or ((dtype in INTEGERS or dtype is DType.bool) and (array != exact).any()):
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"cannot pin {value.node.name!r} to {given!r}: it takes {dtype} values") from None
    return array

"""`Function`: a handle on one function of a graph's library."""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optihost.io.formats import attrs as attr_codec
from optihost.io.formats import protos
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.calls import UNIT_MARKS
from optihost.ir.graph import wiring
from optihost.ir.graph.handles import Node, Value
from optihost.ir.store import writer
from optihost.ir.store.settle import scope_rows, settle
from optihost.ir.store.store import Scope
from optihost.kernels import tables as c
from optihost.kernels.write import RESULT_PREFIX
from optihost.ops.signatures import Signature

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


class Function:
    """A handle on a function of the library. `function[name]` is a node of its body.

    Its body is ordinary nodes, between an `_Arg` node for each argument and a `_Retval` node for each result.
    """

    __slots__ = ("graph", "name")

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph = graph
        self.name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.name == other.name and self.graph is other.graph

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Function {self.name!r}>"

    def __getitem__(self, name: str) -> Node:
        return self.graph._node(name, self.scope)

    def __contains__(self, name: str) -> bool:
        return self.graph._store.find(name, self.scope) != c.NONE

    @property
    def _record(self) -> Scope:
        return self.graph._store.functions[self.name]

    @property
    def scope(self) -> int:
        """Its number in the SCOPE column."""
        return self._record.number

    @property
    def signature(self) -> Signature:
        return self._record.signature

    @property
    def attrs(self) -> Mapping[str, Any]:
        stored = self._record.header.attr
        return {name: attr_codec.decode(stored[name]) for name in sorted(stored)}

    @property
    def arguments(self) -> list[Value]:
        return [Value(Node(self.graph, row), 0) for row in self._record.arguments]

    @property
    def results(self) -> list[Value]:
        """The values that it returns."""
        return [Node(self.graph, row).inputs[0] for row in self._record.results]

    @property
    def result_nodes(self) -> list[Node]:
        """The `_Retval` nodes. To return something else, update one's input."""
        return [Node(self.graph, row) for row in self._record.results]

    @property
    def control_results(self) -> list[Node]:
        """The nodes that must run in every call. TensorFlow calls them control outputs."""
        return [self[name] for name in sorted(set(self._record.header.control_ret.values()))]

    @property
    def is_generic(self) -> bool:
        """Whether its types depend on the call. Such a function is kept as it is."""
        rows = self._rows()
        return bool(len(rows) and self.graph._store.view.nodes[rows[0], c.FLAGS] & c.SEALED)

    @property
    def is_unit(self) -> bool:
        """Whether it is marked to be handled as a whole: compiled, swapped for another implementation or run by tf.data."""
        return self._is_marked(UNIT_MARKS)

    def _is_marked(self, marks: Iterable[str]) -> bool:
        stored = self._record.header.attr
        return len(stored) > 0 and any(mark in stored and attr_codec.decode(stored[mark]) for mark in marks)

    @property
    def size(self) -> int:
        """The number of nodes in its body."""
        return len(self._rows()) - len(self._record.arguments) - len(self._record.results)

    @property
    def outline(self) -> bytes:
        """Its signature and attributes without any names. Functions that can stand for each other have equal outlines."""
        header = copy.deepcopy(self._record.header)
        signature = header.signature
        signature.name = ""
        del signature.control_output[:]
        header.ClearField("control_ret")
        for argument in (*signature.input_arg, *signature.output_arg):
            argument.name = ""
        for index in list(header.arg_attr):
            header.arg_attr[index].attr.pop("_user_specified_name", None)
            if not header.arg_attr[index].attr:
                del header.arg_attr[index]
        outline: bytes = header.SerializeToString(deterministic=True)
        return outline

    def _rows(self) -> Array:
        settle(self.graph._store)
        return scope_rows(self.graph._store, self.scope)

    def nodes(self) -> list[Node]:
        """Its body in topological order, without the arguments and results."""
        record = self._record
        rows = self._rows()
        return [Node(self.graph, row) for row in rows[len(record.arguments) : len(rows) - len(record.results)].tolist()]

    def to_proto(self) -> Message:
        """A copy as a FunctionDef."""
        return protos.FunctionDef.FromString(writer.function_bytes(self.graph._store, self._record))

    def trim(
        self, *, arguments: Collection[int] = (), results: Collection[int] = (), control_results: Collection[str] = ()
    ) -> None:
        """Take out unused arguments and any results, by position, and control results, by their nodes' names.

        Every node that calls the function must then be updated to match. `Graph.change_signature` does both.
        """
        store, record = self.graph._store, self._record
        gone = [record.results[index] for index in results] + [record.arguments[index] for index in arguments]
        self.graph._editor.delete_all(np.array(gone, np.int32))
        arguments, results, control_results, removed = set(arguments), set(results), set(control_results), set(gone)
        header = copy.deepcopy(record.header)
        kept = [index for index in range(len(record.arguments)) if index not in arguments]
        keep_positions(header.signature.input_arg, kept)
        keep_positions(
            header.signature.output_arg, [index for index in range(len(record.results)) if index not in results]
        )
        if "_input_shapes" in header.attr and len(header.attr["_input_shapes"].list.shape) == len(record.arguments):
            keep_positions(header.attr["_input_shapes"].list.shape, kept)
        header.ClearField("arg_attr")
        header.ClearField("resource_arg_unique_id")
        for new, old in enumerate(kept):
            if old in record.header.arg_attr:
                header.arg_attr[new].CopyFrom(record.header.arg_attr[old])
            if old in record.header.resource_arg_unique_id:
                header.resource_arg_unique_id[new] = record.header.resource_arg_unique_id[old]
        released = {output: name for output, name in record.header.control_ret.items() if name in control_results}
        for output, name in released.items():
            del header.control_ret[output]
            store.view.nodes[self[name].row, c.FLAGS] &= ~(c.KEPT | c.FETCHED)
        header.signature.control_output[:] = [o for o in header.signature.control_output if o not in released]
        self._set(
            header,
            arguments=tuple(row for row in record.arguments if row not in removed),
            results=tuple(row for row in record.results if row not in removed),
        )

    def add_control_result(self, node: Node, *more: Node) -> None:
        """Make nodes of the body run in every call."""
        if nodes := [each for each in dict.fromkeys((node, *more)) if not each.is_preserved]:
            header = copy.deepcopy(self._record.header)
            for each in nodes:
                output = each.name
                while output in header.control_ret:
                    output += "_"
                header.control_ret[output] = each.name
                header.signature.control_output.append(output)
                self.graph._store.view.nodes[each.row, c.FLAGS] |= c.KEPT | c.FETCHED
            self._set(header, changes_values=False)

    def update(
        self,
        *,
        attrs: Mapping[str, Any] | None = None,
        is_stateful: bool | None = None,
        variables: Mapping[int, tuple[DType, attr_codec.ShapeAttr]] | None = None,
    ) -> None:
        """Change its header directly. `attrs` are merged into its own, and None removes one.

        `variables` declares, by position, the type and shape that an argument's variable holds.
        """
        header = copy.deepcopy(self._record.header)
        for index, (dtype, shape) in (variables or {}).items():
            del header.signature.input_arg[index].handle_data[:]
            header.signature.input_arg[index].handle_data.add(dtype=int(dtype), shape=attr_codec.encode(shape).shape)
        for name, value in (attrs or {}).items():
            if value is None:
                header.attr.pop(name, None)
            else:
                header.attr[name].CopyFrom(attr_codec.encode(value))
        if is_stateful is not None:
            header.signature.is_stateful = is_stateful
        if header != self._record.header:
            self._set(header, changes_values=False)

    def _forget_shapes(self) -> None:
        """Drop the shapes that the header records for the arguments."""
        header = copy.deepcopy(self._record.header)
        header.attr.pop("_input_shapes", None)
        for attrs in header.arg_attr.values():
            attrs.attr.pop("_output_shapes", None)
        self._set(header)

    def _add_argument(self, header: Message, name: str, dtype: DType) -> int:
        """Add a node for an argument, and declare it in a header that the caller then sets."""
        row = self._add_end(_end_name(name), "_Arg", dtype, [], c.ARGUMENT)
        header.signature.input_arg.add(name=self.graph._store.name(row), type=int(dtype))
        return row

    def _add_result(self, header: Message, name: str, value: wiring.Output, dtype: DType) -> int:
        name = _end_name(name)
        while self.graph._store.find(name, self.scope) != c.NONE:
            name += "_"
        row = self._add_end(RESULT_PREFIX + name, "_Retval", dtype, [value], c.RESULT)
        header.signature.output_arg.add(name=self.graph._store.name(row).removeprefix(RESULT_PREFIX), type=int(dtype))
        return row

    def _add_end(self, name: str, op: str, dtype: DType, inputs: list[wiring.Output], flag: int) -> int:
        store = self.graph._store
        row = wiring.add_node(store, name, store.form_row(op, {"T": dtype, "index": 0}), self.scope, inputs)
        store.view.nodes[row, c.FLAGS] |= flag
        return row

    def _set(self, header: Message, changes_values: bool = True, **ends: Any) -> None:
        store = self.graph._store
        signature = Signature._of(header.signature)
        store.functions[self.name] = self._record._replace(header=header, signature=signature, **ends)
        store.redefine(self.name)
        store.version += 1
        store.values_version += changes_values


def _end_name(name: str) -> str:
    """TensorFlow allows fewer names for a function's arguments and results than for nodes."""
    return re.sub(r"^(?![a-z])", "x", re.sub(r"[^a-z0-9_]", "_", name.lower()))


def keep_positions(repeated: Any, positions: list[int]) -> None:
    for index in sorted(set(range(len(repeated))) - set(positions), reverse=True):
        del repeated[index]

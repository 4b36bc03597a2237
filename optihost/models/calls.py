"""How values pass through calls, branches and loops, and the edits that change what passes."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from optihost.formats import attrs as attr_codec
from optihost.formats.attrs import ShapeAttr
from optihost.formats.dtypes import DType
from optihost.formats.tensors import Tensor
from optihost.graph import wiring
from optihost.graph.functions import Function
from optihost.graph.handles import Node, Value
from optihost.kernels import tables as c
from optihost.kernels.write import RESULT_PREFIX

PLAIN_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_READ_ONLY = "_read_only_resource_inputs"

Typed: TypeAlias = tuple[DType, ShapeAttr]


@dataclass(frozen=True)
class Call:
    """A node that hands its inputs to functions, position by position, and gives their results."""

    callees: tuple[Function, ...]
    """The functions whose results are the node's outputs."""
    condition: Function | None = None
    """A loop's other function."""
    skipped: int = 0
    """How many leading inputs choose the function and are not passed to it."""

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.callees if self.condition is None else (*self.callees, self.condition)

    @staticmethod
    def of(node: Node) -> "Call | None":
        """None for any other node, and for one that does not fit its functions."""
        names, op = node.called_functions, node.op
        if not names:
            return None
        library = node.graph.functions
        if not all(name in library and not library[name].signature.attr_types for name in names):
            return None
        if op in LOOPS and len(names) == 2:
            call = Call((library[node.attrs["body"].name],), library[node.attrs["cond"].name])
        elif op in _BRANCHES:
            call = Call(tuple(library[name] for name in names), skipped=1)
        elif (op in PLAIN_CALLS or op in library) and len(names) == 1:
            call = Call((library[names[0]],))
        else:
            return None
        given, taken = len(node.inputs) - call.skipped, len(node.outputs)
        fits = all(len(function.signature.inputs) == given for function in call.functions)
        fits = fits and all(len(function.signature.outputs) == taken for function in call.callees)
        return call if fits and (call.condition is None or given == taken) else None


def retype_function(function: Function, arguments: Mapping[int, Typed], results: Mapping[int, DType]) -> None:
    """Change the types and shapes of some arguments, and the types of some results."""
    graph, header = function.graph, copy.deepcopy(function._record.header)
    argument_values, result_nodes = function.arguments, function.result_nodes
    ends = [(header.signature.input_arg[i], argument_values[i].node, dtype) for i, (dtype, _) in arguments.items()]
    ends += [(header.signature.output_arg[i], result_nodes[i], dtype) for i, dtype in results.items()]
    for declared, node, dtype in ends:
        if declared.type != dtype:
            declared.type = int(dtype)
            declared.ClearField("handle_data")
            declared.ClearField("experimental_full_type")
            graph.update(node, attrs={"T": dtype}, same_values=True)
    for index, (_, shape) in arguments.items():
        encoded = attr_codec.encode([shape])
        if "_input_shapes" in header.attr and index < len(header.attr["_input_shapes"].list.shape):
            header.attr["_input_shapes"].list.shape[index].CopyFrom(encoded.list.shape[0])
        if index in header.arg_attr and "_output_shapes" in header.arg_attr[index].attr:
            header.arg_attr[index].attr["_output_shapes"].CopyFrom(encoded)
        header.resource_arg_unique_id.pop(index, None)
    function._set(header)


def retype_call(node: Node, inputs: Mapping[int, Typed], outputs: Mapping[int, Typed]) -> None:
    """Change the types that a call declares. Inputs are counted as the callee's arguments are."""
    attrs: dict[str, Any] = {}
    for name, changes in (("Tin", inputs), ("Tout", outputs), ("T", inputs)):
        if name in node.stored_attrs:
            attrs[name] = [changes[i][0] if i in changes else dtype for i, dtype in enumerate(node.attrs[name])]
    if shapes := node.attrs.get("output_shapes"):
        attrs["output_shapes"] = [outputs[i][1] if i in outputs else shape for i, shape in enumerate(shapes)]
    if read_only := node.attrs.get(_READ_ONLY):
        attrs[_READ_ONLY] = [index for index in read_only if index - (node.op in _BRANCHES) not in inputs]
    _update(node, attrs | ({"_output_shapes": None} if outputs else {}), None)


def drop_positions(node: Node, inputs: Collection[int], outputs: Collection[int]) -> None:
    """Take inputs and unused outputs out of a call. Inputs are counted as the callee's arguments are."""
    skipped = int(node.op in _BRANCHES)
    attrs: dict[str, Any] = {}
    for name, gone in (("Tin", inputs), ("Tout", outputs), ("T", inputs), ("output_shapes", outputs)):
        if name in node.stored_attrs:
            attrs[name] = [each for index, each in enumerate(node.attrs[name]) if index not in gone]
    kept = {index: value for index, value in enumerate(node.inputs) if index - skipped not in inputs}
    if read_only := set(node.attrs.get(_READ_ONLY, ())):
        attrs[_READ_ONLY] = [new for new, old in enumerate(kept) if old in read_only]
    if outputs and "_num_original_outputs" in node.attrs:
        count = node.attrs["_num_original_outputs"]
        attrs["_num_original_outputs"] = count - sum(port < count for port in outputs)
    remaining = [value for value in node.outputs if value.port not in outputs] if outputs else []
    for port, value in enumerate(remaining):
        if port != value.port:
            move_users(value, Value(node, port))
    _update(node, attrs, list(kept.values()))


def append_handles(function: Function, contents: Mapping[str, Tensor], is_loop_body: bool) -> list[Value]:
    """Add an argument for each of these variables, by name. A loop's body also returns them."""
    graph, record = function.graph, function._record
    store, header = graph._store, copy.deepcopy(record.header)
    signature, ends = header.signature, {"arguments": record.arguments, "results": record.results}
    forms = {op: store.form_row(op, {"T": DType.resource, "index": 0}) for op in ("_Arg", "_Retval")}
    signature.is_stateful = True
    for name, tensor in contents.items():
        row = wiring.add_node(store, name, forms["_Arg"], record.number, [])
        store.view.nodes[row, c.FLAGS] |= c.ARGUMENT
        ends["arguments"] += (row,)
        content = {"dtype": int(tensor.dtype), "shape": {"dim": [{"size": size} for size in tensor.shape]}}
        declared = {"type": int(DType.resource), "handle_data": [content]}
        signature.input_arg.add(name=store.name(row), **declared)
        if "_input_shapes" in header.attr:
            header.attr["_input_shapes"].list.shape.add()
        if is_loop_body:
            result = wiring.add_node(store, f"{RESULT_PREFIX}{name}_0", forms["_Retval"], record.number, [(row, 0)])
            store.view.nodes[result, c.FLAGS] |= c.RESULT
            ends["results"] += (result,)
            signature.output_arg.add(name=store.name(result).removeprefix(RESULT_PREFIX), **declared)
    function._set(header, **ends)
    return function.arguments[len(record.arguments) :]


def pass_handles(node: Node, handles: list[Value]) -> None:
    """Give a call the variables that `append_handles` has made its functions take, to read only."""
    inputs, attrs = node.inputs, dict[str, Any]()
    for name in ("Tin", "T"):
        if name in node.attrs:
            attrs[name] = [*node.attrs[name], *[DType.resource] * len(handles)]
    if node.op in LOOPS and (shapes := node.attrs.get("output_shapes")):
        attrs["output_shapes"] = [*shapes, *[ShapeAttr(())] * len(handles)]
    attrs[_READ_ONLY] = [*node.attrs.get(_READ_ONLY, ()), *range(len(inputs), len(inputs) + len(handles))]
    if node.op in (*PLAIN_CALLS, *LOOPS, *_BRANCHES):
        op = "StatefulPartitionedCall" if node.op in PLAIN_CALLS else node.op.removeprefix("Stateless")
        node.graph.update(node, op=op, same_values=True)
    _update(node, attrs, [*inputs, *handles])


def become(node: Node, op: str, inputs: list[Value], attrs: Mapping[str, Any], tensor: Any = None) -> None:
    """Turn a node into another op, with none of its old attributes."""
    changes = dict.fromkeys(node.stored_attrs) | {"value": None} | dict(attrs)
    if op == "Const":
        changes["_output_shapes"] = None
    node.graph.update(node, op=op, inputs=inputs, attrs=changes, tensor=tensor, same_values=True)


def move_users(old: Value, new: Value) -> None:
    """Like `Graph.reroute`, but between any two values, even of one node or of different types."""
    store = old.node.graph._store
    wiring.move_uses(store, wiring.data_uses(store, old.node.row).get(old.port, ()), new.node.row, new.port)
    store.version += 1
    store.values_version += 1


def _update(node: Node, attrs: dict[str, Any], inputs: list[Value] | None) -> None:
    node.graph.update(node, attrs=attrs, inputs=inputs, same_values=True)
    node.graph._store.view.nodes[node.row, c.REST] = c.EMPTY  # its full type listed the old outputs

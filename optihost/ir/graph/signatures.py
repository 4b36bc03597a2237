"""`Graph.change_signature`: drops, retypes and adds the arguments and results of functions, and of all their calls."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optihost.errors import EditError
from optihost.io.formats import attrs as attr_codec
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.ir.graph import wiring
from optihost.ir.graph.calls import Call, Family
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import tables as c

Typed: TypeAlias = tuple[DType, ShapeAttr | None]
"""With None for a shape, the declared one stays."""
NewArgument: TypeAlias = tuple[str, DType, Callable[[Call], Value]]

_READ_ONLY = "_read_only_resource_inputs"


class SignatureChange(NamedTuple):
    """Positions are those before the change."""

    family: Family
    drop_arguments: frozenset[int]
    drop_results: frozenset[int]
    argument_types: Mapping[int, Typed]
    result_types: Mapping[int, Typed]
    new_arguments: Sequence[NewArgument]

    def plan(self) -> dict[Function, list[Node]] | None:
        """For each function, the nodes that go with the dropped arguments. None if something needs what is dropped."""
        family, conditions = self.family, set(self.family.conditions)
        callees = {function for call in family.calls for function in call.callees}
        if not family.is_known or callees & conditions or any(call.kind == "region" for call in family.calls):
            return None
        self._check_positions(next(function for function in family.functions if function not in conditions), conditions)
        if self.new_arguments and conditions and any(call.kind != "while" for call in family.calls):
            return None
        for call in family.calls if self.drop_results else ():
            store, row = call.node.graph._store, call.node.row
            # A fetched output keeps its number, and so do those before it.
            if min(self.drop_results) <= max(store.fetched_ports.get(row, ()), default=-1):
                return None
            if not self.drop_results.isdisjoint(wiring.data_uses(store, row)):
                return None
        idle = {}
        for function in family.functions:
            arguments, results = function.arguments, function.result_nodes
            ends = {arguments[index].node for index in self.drop_arguments}
            ends.update(results[index] for index in self.drop_results if function not in conditions)
            idle[function] = [node for node in function.graph.downstream(ends) if node not in ends]
            if any(node.is_preserved or node.has_effects or node.is_opaque for node in idle[function]):
                return None
        return idle

    def _check_positions(self, function: Function, conditions: Collection[Function]) -> None:
        signature = function.signature
        for what, positions, ends in (
            ("argument", {*self.drop_arguments, *self.argument_types}, signature.inputs),
            ("result", {*self.drop_results, *self.result_types}, signature.outputs),
        ):
            if missing := positions.difference(range(len(ends))):
                raise EditError(f"function {function.name!r} has no {what} {min(missing)}")
        if conditions and self.drop_arguments != self.drop_results:
            raise EditError(f"{function.name!r} is a loop's body, so it must lose the same arguments and results")

    def apply(self, idle: Mapping[Function, list[Node]]) -> None:
        conditions = set(self.family.conditions)
        added = {call.node: [given(call) for _, _, given in self.new_arguments] for call in self.family.calls}
        for function, nodes in idle.items():
            is_condition = function in conditions
            _retype(function, self.argument_types, {} if is_condition else self.result_types)
            if self.drop_results and not is_condition:
                function.trim(results=self.drop_results)
            if rows := [node.row for node in nodes if node.is_alive]:
                function.graph._editor.delete_all(np.array(rows, np.int32))
            if self.drop_arguments:
                function.trim(arguments=self.drop_arguments)
            if self.new_arguments:
                _append(function, self.new_arguments, are_returned=bool(conditions) and not is_condition)
        for call in self.family.calls:
            if call.node.is_alive:
                self._change_call(call, added[call.node])

    def _change_call(self, call: Call, added: list[Value]) -> None:
        node, graph, inputs = call.node, call.node.graph, call.node.inputs
        store = graph._store
        kept = [index for index in range(len(inputs)) if index - call.skipped not in self.drop_arguments]
        dropped = [inputs[index + call.skipped] for index in sorted(self.drop_arguments)]
        attrs = {} if node.op in graph.functions else self._attrs(call)
        if read_only := set(node.attrs.get(_READ_ONLY, ())):
            read_only -= {index + call.skipped for index in self.argument_types}
            attrs[_READ_ONLY] = [new for new, old in enumerate(kept) if old in read_only]
        if self.drop_results or self.result_types:
            attrs["_output_shapes"] = None
            store.view.nodes[node.row, c.REST] = c.EMPTY  # its full type lists the old outputs
        after = graph._editor.controls_for(node.row, [(value.node.row, value.port) for value in dropped])
        inputs = [*(inputs[index] for index in kept), *added]
        graph.update(node, inputs=inputs, control_inputs=list(map(graph.node, after)), attrs=attrs, same_values=True)
        gone = sorted(self.drop_results)
        for port, uses in wiring.data_uses(store, node.row).items() if gone else ():
            wiring.move_uses(store, uses, node.row, port - int(np.searchsorted(gone, port)))

    def _attrs(self, call: Call) -> dict[str, Any]:
        old, new_types = call.node.attrs, [dtype for _, dtype, _ in self.new_arguments]
        attrs: dict[str, Any] = {}
        attrs["T" if call.kind == "while" else "Tin"] = [
            *_changed(old["T" if call.kind == "while" else "Tin"], self.argument_types, 0, self.drop_arguments),
            *new_types,
        ]
        if call.kind != "while":
            attrs["Tout"] = _changed(old["Tout"], self.result_types, 0, self.drop_results)
        if old.get("output_shapes"):
            attrs["output_shapes"] = _changed(old["output_shapes"], self.result_types, 1, self.drop_results)
            attrs["output_shapes"] += [ShapeAttr(None)] * len(new_types) if call.kind == "while" else []
        if call.kind == "while" and isinstance(count := old.get("_num_original_outputs"), int):
            count -= sum(index < count for index in self.drop_results)
            # TensorFlow gives a gradient only to so many loop variables, and the new ones come last.
            attrs["_num_original_outputs"] = len(attrs["T"]) if new_types else count
        return attrs


def _changed(items: Sequence[Any], types: Mapping[int, Typed], part: int, dropped: Collection[int]) -> list[Any]:
    return [types.get(index, (None, None))[part] or item for index, item in enumerate(items) if index not in dropped]


def _retype(function: Function, arguments: Mapping[int, Typed], results: Mapping[int, Typed]) -> None:
    if not arguments and not results:
        return
    graph, record = function.graph, function._record
    header = copy.deepcopy(record.header)
    ends = [(header.signature.input_arg[i], record.arguments[i], dtype) for i, (dtype, _) in arguments.items()]
    ends += [(header.signature.output_arg[i], record.results[i], dtype) for i, (dtype, _) in results.items()]
    for declared, row, dtype in ends:
        if declared.type != dtype:
            declared.type = int(dtype)
            declared.ClearField("handle_data")
            declared.ClearField("experimental_full_type")
            graph.update(graph.node(row), attrs={"T": dtype}, same_values=True)
    for index, (_, shape) in arguments.items():
        header.resource_arg_unique_id.pop(index, None)
        if shape is None:
            continue
        encoded = attr_codec.encode([shape])
        if "_input_shapes" in header.attr and index < len(header.attr["_input_shapes"].list.shape):
            header.attr["_input_shapes"].list.shape[index].CopyFrom(encoded.list.shape[0])
        if index in header.arg_attr and "_output_shapes" in header.arg_attr[index].attr:
            header.arg_attr[index].attr["_output_shapes"].CopyFrom(encoded)
    function._set(header)


def _append(function: Function, arguments: Sequence[NewArgument], are_returned: bool) -> None:
    record = function._record
    header, taken, returned = copy.deepcopy(record.header), list(record.arguments), list(record.results)
    for name, dtype, _ in arguments:
        if "_input_shapes" in header.attr and len(header.attr["_input_shapes"].list.shape) == len(taken):
            header.attr["_input_shapes"].list.shape.add(unknown_rank=True)
        taken.append(function._add_argument(header, name, dtype))
        if are_returned:
            returned.append(function._add_result(header, f"{name}_next", (taken[-1], 0), dtype))
    function._set(header, arguments=tuple(taken), results=tuple(returned))

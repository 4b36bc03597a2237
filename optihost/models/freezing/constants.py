"""Turns webs of handles into constants, each stored once and as near to its readers as that allows.

A constant goes into the innermost function that every way to a reader leads through. Above that function its handle is
no longer passed, and below it the value is passed in the handle's place. If only the top level is common to all readers,
the object graph gets a constant to pass.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.calls import Family
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.models.freezing.handles import Variable, Web
from optihost.models.freezing.reach import Reach, scope_of
from optihost.ops.traits import Trait

SMALL = 64
"""A variable of at most this many bytes costs less than a node, so every function that reads it gets a copy."""


@dataclass(frozen=True)
class _Placement:
    dtype: DType
    shape: ShapeAttr
    homes: frozenset[str]
    """The functions, or "" for the top level, that hold the constant."""
    takers: frozenset[str] = frozenset()
    """The functions that are passed its value."""


class Rewriter:
    def __init__(self, reach: Reach, tensors: Mapping[Variable, Tensor], objects: Message, may_copy: bool) -> None:
        """A variable without a tensor is one whose value nothing uses.

        With `may_copy`, every function that reads a variable gets its own constant to fold: equal ones are joined later.
        """
        self._may_copy = may_copy
        self._reach, self._tensors, self._objects = reach, tensors, objects
        self._graph = reach.graph

    def rewrite(self, webs: Sequence[Web], bound: Mapping[tuple[str, int], Variable]) -> None:
        placements = {web: self._place(web) for web in webs}
        families = self._reach.families(function.name for web in webs for function, _ in web.arguments)
        arguments: dict[Function, dict[int, Web]] = defaultdict(dict)
        results: dict[Function, dict[int, Web]] = defaultdict(dict)
        for web, placement in placements.items():
            for ends, listed in ((arguments, web.arguments), (results, web.results)):
                for function, index in listed:
                    ends[function][index] = web
            self._convert(web, placement)
        self._release([node for web in webs for node in web.reads])
        constants: dict[Variable, int] = {}
        for function, taken in arguments.items():
            kept = {index for index, web in taken.items() if function.name in placements[web].takers}
            if function.name in self._reach.entries:
                self._rebind(function, taken, kept, bound, constants)
            self._replace_arguments(function, {i: web for i, web in taken.items() if i not in kept}, placements)
        for family in {id(each): each for each in families.values()}.values():
            callee = next(function for function in family.functions if function not in family.conditions)
            self._change_signature(family, arguments[callee], results[callee], placements)

    @functools.cached_property
    def _dominators(self) -> dict[str, set[str]]:
        return self._reach.dominators()

    def _place(self, web: Web) -> _Placement:
        first = next(iter(web.variables))
        dtype, tensor = web.variables[first][0].attrs["dtype"], self._tensors.get(first)
        passed = frozenset(function.name for function, _ in web.arguments)
        shape = ShapeAttr(tensor.shape if tensor is not None and len(web.variables) == 1 else None)
        everywhere = _Placement(dtype, shape, frozenset({""}), passed)
        if len(web.variables) > 1:
            return everywhere
        readers = frozenset(scope_of(node) for node in web.reads if is_used(node))
        if not passed or web.variables[first][0].gives_reference:
            return everywhere
        if self._may_copy or tensor is None or len(readers) < 2 or tensor.stored_bytes <= SMALL:
            return _Placement(dtype, shape, readers)
        common = set.intersection(*(self._dominators[name] for name in readers))
        home = max(sorted(common), key=lambda name: len(self._dominators[name]))
        takers = frozenset(name for name in passed if name != home and home in self._dominators[name])
        # The branches of an If, and both functions of a While, take the same arguments.
        groups = ({function.name for function in call.functions} for call in self._reach.calls.values())
        if any(group & takers and group - takers for group in groups):
            return everywhere
        return _Placement(dtype, shape, frozenset({home}), takers)

    def _tensor(self, variable: Variable, placement: _Placement, scope: str) -> Tensor:
        """Where the value is not read, anything of its type keeps the graph valid until it is pruned."""
        if scope in placement.homes and variable in self._tensors:
            return self._tensors[variable]
        return _stand_in(placement.dtype)

    def _convert(self, web: Web, placement: _Placement) -> None:
        dtype = placement.dtype
        for variable, nodes in web.variables.items():
            for node in nodes:
                overwrite(node, "Const", [], {"dtype": dtype}, self._tensor(variable, placement, ""))
        for node in web.routers:
            attrs: dict[str, Any] = {"T": dtype, "_output_shapes": None}
            self._graph.update(node, op=node.op.removeprefix("Ref"), attrs=attrs, same_values=True)
        for node in web.reads:
            _read_value(node, dtype)
        for node in web.writes:
            _drop_write(node, dtype)

    def _release(self, reads: list[Node]) -> None:
        """A function had to run each read before it returned. Now that matters only for what the read depends on."""
        idle: dict[Function, set[str]] = defaultdict(set)
        for node in reads:
            if node.is_preserved and not node.control_inputs and node.function is not None:
                idle[node.function].add(node.name)
        for function, names in idle.items():
            function.trim(control_results=names)

    def _replace_arguments(
        self, function: Function, unpassed: dict[int, Web], placements: dict[Web, _Placement]
    ) -> None:
        """Give the users of the arguments that are no longer passed a constant."""
        graph, build, values = self._graph, self._graph.builder(function), function.arguments
        constants: dict[Web, Value] = {}
        for index, web in unpassed.items():
            if values[index].node.successors:
                if web not in constants:
                    variable = next(iter(web.variables))
                    tensor = self._tensor(variable, placements[web], function.name)
                    constants[web] = build.constant(tensor, name=web.variables[variable][0].name)
                graph.reroute(values[index], constants[web], same_values=True)
                for user in values[index].node.control_users:
                    control_inputs = [other for other in user.control_inputs if other != values[index].node]
                    graph.update(user, control_inputs=control_inputs, same_values=True)

    def _change_signature(
        self, family: Family, taken: dict[int, Web], returned: dict[int, Web], placements: dict[Web, _Placement]
    ) -> None:
        """Pass a value in the place of each handle, or nothing."""
        name = family.functions[0].name
        arguments, results = (
            {
                i: (placements[web].dtype, placements[web].shape)
                for i, web in ends.items()
                if name in placements[web].takers
            }
            for ends in (taken, returned)
        )
        positions = {web: index for index, web in taken.items()}
        for call in family.calls:
            for port in sorted(returned.keys() - results.keys()):
                self._graph.reroute(Value(call.node, port), call.arguments[positions[returned[port]]], same_values=True)
        is_changed = self._graph.change_signature(
            family,
            drop_arguments=taken.keys() - arguments.keys(),
            drop_results=returned.keys() - results.keys(),
            argument_types=arguments,
            result_types=results,
            external=True,
        )
        if not is_changed:
            raise InputError(f"cannot freeze the variables that the function {name!r} takes: its calls cannot change")

    def _rebind(
        self,
        function: Function,
        taken: dict[int, Web],
        kept: set[int],
        bound: Mapping[tuple[str, int], Variable],
        constants: dict[Variable, int],
    ) -> None:
        objects = self._objects
        ids = objects.concrete_functions[function.name].bound_inputs
        remaining = []
        for index, old in enumerate(ids, len(function.signature.inputs) - len(ids)):
            if index in kept:
                variable = bound[function.name, index]
                if variable not in constants:
                    constants[variable] = len(objects.nodes)
                    objects.nodes.add().constant.operation = taken[index].variables[variable][0].name
                remaining.append(constants[variable])
            elif index not in taken:
                remaining.append(old)
        ids[:] = remaining


def is_used(read: Node) -> bool:
    """Whether anything may look at what a read gives."""
    return read.op != "DisableCopyOnRead" and (read.function is None or bool(read.users))


def overwrite(node: Node, op: str, inputs: list[Value], attrs: Mapping[str, Any], tensor: Any = None) -> None:
    """Turn a node into another op. `Graph.become` would rightly refuse: until all is frozen, the types do not fit."""
    attrs = {**attrs, "_output_shapes": None} if op == "Const" else attrs
    node.graph.update(node, op=op, inputs=inputs, attrs=attrs, keep_attrs=False, tensor=tensor, same_values=True)


@functools.cache
def _stand_in(dtype: DType) -> Tensor:
    return Tensor(b"") if dtype is DType.string else Tensor(np.zeros((), dtype.numpy), dtype)


def _read_value(node: Node, dtype: DType) -> None:
    """Turn an op on a handle into the same op on a value."""
    op, attrs, inputs = node.op, node.attrs, node.inputs
    if not is_used(node):
        overwrite(node, "NoOp", [], {})
    elif op == "ReadVariableOp":
        overwrite(node, "Identity", inputs, {"T": dtype})
    elif op == "VariableShape":
        overwrite(node, "Shape", inputs, {"T": dtype, "out_type": attrs["out_type"]})
    elif op == "ResourceGatherNd":
        overwrite(node, "GatherNd", inputs, {"Tparams": dtype, "Tindices": attrs["Tindices"]})
    elif op == "ResourceGather":
        axis = node.graph.builder(node).constant(attrs["batch_dims"], DType.int32)
        types = {"Tparams": dtype, "Tindices": attrs["Tindices"], "Taxis": DType.int32}
        overwrite(node, "GatherV2", [*inputs, axis], types | {"batch_dims": attrs["batch_dims"]})
    else:
        # It is initialized. Unlike a Const, this is true in just the branches and iterations where the question ran.
        rank = node.graph.builder(node).Rank(inputs[0], T=dtype)
        overwrite(node, "Equal", [rank, rank], {"T": DType.int32})


def _drop_write(node: Node, dtype: DType) -> None:
    """The write's control users still run after all that the write depended on."""
    graph, build = node.graph, node.graph.builder(node)
    # A control edge cannot say which branch of a Switch it means, and does not depend on the results of a call.
    control_inputs = [
        (build.Identity(value) if value.node.has(Trait.SWITCH) or value.node.called_functions else value).node
        for value in node.inputs[1:]
    ]
    graph.update(node, control_inputs=[*node.control_inputs, *control_inputs], same_values=True)
    if node.outputs:
        overwrite(node, "Identity", node.inputs[:1], {"T": dtype})
    else:
        overwrite(node, "NoOp", [], {})

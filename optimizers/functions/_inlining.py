"""Puts a function's body in the place of one call, keeping all that the call's boundary stood for.

A call starts when all of its inputs are there, runs nothing if one is dead, and ends when all of its effects are done.
"""

import functools
import re

from optihost import Builder, Function, Graph, Node, Value
from optihost.kernels import ENTRY, ROUTES, traits_of

from ._calls import (
    PLAIN_CALLS,
    SWITCHES,
    has_memory,
    is_stateful,
    is_unit,
    unlisted_effects,
    upstream,
    waits_for,
)

_FIRST_CPU = re.compile(r"(/job:localhost)?(/replica:0)?(/task:0)?(/(device:)?cpu:[0*])?", re.IGNORECASE)
_GRAPH_OPTIONS = 10  # the field of ConfigProto that says how a function is to be rewritten
_DEFAULT_OPTIONS = (b"", b"R\0")  # an option that was set and set back leaves an empty `rewrite_options`


class Body:
    """A function's nodes, and what decides whether and how they can be copied."""

    def __init__(self, function: Function) -> None:
        self.function, self.nodes = function, function.nodes()
        nodes, tables = self.nodes, function.graph.tables
        self.impure = [node for node in nodes if not node.is_pure]
        self.routers = {node for node in self.impure if traits_of(tables, node.row) & ROUTES}
        self._has_entries = any(traits_of(tables, node.row) & ENTRY for node in self.impure)
        self.devices = {node.device for node in nodes} - {""}
        # A read that nothing uses need not run, even as a control result.
        controls = [n for n in function.control_results if n.has_effects or n.is_pure or n.control_inputs]
        self.effects = list(dict.fromkeys([*(n for n in self.impure if n.has_effects and is_stateful(n)), *controls]))
        unlisted = unlisted_effects(function, self.impure)
        self._has_loose_effects = bool(unlisted and unlisted - upstream(value.node for value in function.results))
        self.has_memory = any(map(has_memory, self.impure))

    def is_movable(self) -> bool:
        """Whether its nodes mean the same in another scope, under other names."""
        if self._has_entries or is_unit(self.function):
            return False
        for node in self.impure:
            if node.is_opaque or node.communicates or node.gives_reference or node.graph.signature(node.op) is None:
                return False
            if node.attrs.get("shared_name") == "":
                return False  # its resource may go by the node's name
        if any(other.op.endswith("NextIteration") for node in self.routers for other in node.control_inputs):
            return False
        # An effect in a branch or a loop can be waited for only through the results that it leads to.
        return not self.routers or upstream(value.node for value in self.function.results).issuperset(self.effects)

    def fits(self, call: Node) -> bool:
        """Whether this call does nothing but run the body."""
        attrs = call.attrs
        if is_unit(call) or attrs.get("config") or attrs.get("executor_type"):
            return False
        if self._has_loose_effects and call.op in PLAIN_CALLS:
            return False
        if self.effects and call.function and not is_stateful(call) and any(map(is_stateful, self.effects)):
            return False  # TensorFlow skips such a call if nothing uses it, but would not skip its nodes
        is_placed = call.device or call.colocation or call.op not in PLAIN_CALLS
        if is_placed and self.devices - {call.placement}:
            return False
        config = attrs.get("config_proto")
        # The call's own configuration may be all that lets a node run without the device that it asks for.
        return not config or (all(map(_FIRST_CPU.fullmatch, (*self.devices, call.placement))) and _is_plain(config))


@functools.lru_cache(maxsize=16)
def _is_plain(config: str) -> bool:
    from google.protobuf import empty_pb2, message, unknown_fields

    try:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(config.encode(errors="surrogateescape")))
    except message.DecodeError:
        return False
    options = (fields[at].data for at in range(len(fields)) if fields[at].field_number == _GRAPH_OPTIONS)
    return all(each in _DEFAULT_OPTIONS for each in options)


class Inliner:
    """Inlines any number of calls without having the graph sorted in between."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        routers = graph.nodes(*SWITCHES, "Enter", "RefEnter")
        self._routed = {node.function for node in routers}
        self._frames = {node.attrs.get("frame_name") for node in routers}

    def inline(self, call: Node, body: Body) -> list[Node]:
        """Replace a call. Returns the new nodes that name functions."""
        build, outputs = self.graph.builder(call), call.outputs
        wanted = {value.port for value in outputs if value.is_fetched or value.users}
        # Results are dead or alive together where the body has branches, and effects may hide behind any of them.
        if body.routers:
            wanted = set(range(len(outputs)))
        results = {port: value for port, value in enumerate(body.function.results) if port in wanted}
        gate = _gate(build, call)
        copies, values = self._copy(build, call, body, gate, [value.node for value in results.values()])
        if body.routers:
            self._routed.add(call.function)
        effects = [] if body.routers else _last_effects(body, [value.node for value in results.values()])
        ends = {port: values.get(old) or Value(copies[old.node], old.port) for port, old in results.items()}
        self._close(call, ends, [*(copies[node] for node in effects), *gate])
        return [copies[node] for node in body.impure if node in copies and node.called_functions]

    def _copy(
        self, build: Builder, call: Node, body: Body, gate: list[Node], results: list[Node]
    ) -> tuple[dict[Node, Node], dict[Value, Value]]:
        """Copy what the results and effects need. Returns the copy of each node, and what stands for each argument."""
        needed = upstream([*results, *body.effects])
        may_be_dead = bool(gate) and call.function in self._routed
        arguments = dict(zip(body.function.arguments, call.inputs, strict=True))
        copies: dict[Node, Node] = {}
        behind_gate: set[Node] = set()
        for argument, given in arguments.items():
            holds_back = may_be_dead or bool(gate and (call.control_inputs or body.routers))
            if argument.node in needed and (holds_back or argument.node.control_users):
                copies[argument.node] = build.node(
                    "Identity", given, name=argument.node.name, after=gate, T=argument.dtype
                )
                arguments[argument] = copies[argument.node].output
                behind_gate.add(argument.node)
        frames: dict[str, str] = {}
        loop_heads = []
        for node in body.nodes:
            if node not in needed:
                continue
            sources, controls = node.inputs, node.control_inputs
            inputs = [arguments.get(old) or Value(copies.get(old.node, call), old.port) for old in sources]
            after = [copies[other] for other in controls]
            if gate:
                if not behind_gate.isdisjoint((*controls, *(old.node for old in sources))):
                    behind_gate.add(node)
                elif may_be_dead or body.routers or not node.is_pure:
                    after += gate
                    behind_gate.add(node)
            attrs = {}
            if node in body.routers:
                if "frame_name" in node.attrs:
                    attrs["frame_name"] = self._frame(node.attrs["frame_name"], frames)
                if any(value.node == call for value in inputs):
                    loop_heads.append(node)
                    inputs = [next(value for value in inputs if value.node != call)] * len(inputs)
            copies[node] = build.copy(node, inputs, name=node.name, after=after, **attrs)
        for node in loop_heads:
            inputs = [arguments.get(old) or Value(copies[old.node], old.port) for old in node.inputs]
            self.graph.update(copies[node], inputs=inputs)
        for node in body.nodes:
            if node in copies and (group := [copies[other] for other in node.colocation if other in copies]):
                self.graph.update(copies[node], colocation=[*copies[node].colocation, *group])
        return copies, arguments

    def _frame(self, name: str, renamed: dict[str, str]) -> str:
        """TensorFlow tells loops apart by the names of their frames."""
        if name not in renamed:
            number = len(self._frames)
            while f"{name}_{number}" in self._frames:
                number += 1
            renamed[name] = f"{name}_{number}"
            self._frames.add(renamed[name])
        return renamed[name]

    def _close(self, call: Node, results: dict[int, Value], after: list[Node]) -> None:
        """Turn the call into a node that hands the results on once all else is done, and bypass that if possible."""
        inputs = [results.get(port) or results[min(results)] for port in range(max(results, default=-1) + 1)]
        attrs: dict[str, object] = dict.fromkeys(call.stored_attrs)
        if inputs:
            outputs = call.outputs
            types = [outputs[port if port in results else min(results)].dtype for port in range(len(inputs))]
            attrs["T"] = types if len(types) > 1 else types[0]
        if len(inputs) != len(results):
            attrs["_output_shapes"] = None
        op = ("NoOp", "Identity", "IdentityN")[min(len(inputs), 2)]
        self.graph.update(call, op=op, inputs=inputs, control_inputs=after, attrs=attrs, same_values=True)
        is_free = not after and not any(value.node.is_guarded for value in inputs)
        if not call.is_preserved and (len(results) == 1 or (results and is_free)):
            self.graph.replace(call, inputs)


def _gate(build: Builder, call: Node) -> list[Node]:
    """One node that runs once the call could start, or none if nobody could tell an earlier start."""
    waits = waits_for(call, call.inputs)
    return waits if len(waits) < 2 else [build.node("NoOp", name=f"{call.name}/start", after=waits)]


def _last_effects(body: Body, results: list[Node]) -> list[Node]:
    """The effects that neither a result nor another effect waits for."""
    effects = set(body.effects)
    awaited = set(results) if effects else set()
    last = []
    for node in reversed(body.nodes):
        # TensorFlow may inline a call, and then a result is no proof that all of the call has run.
        if node in effects and (node not in awaited or node.called_functions):
            last.append(node)
            awaited.add(node)
        if node in awaited and not node.called_functions:
            awaited.update(node.control_inputs, (value.node for value in node.inputs))
    return last[::-1]

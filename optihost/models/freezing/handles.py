"""Where each variable's handle goes, through calls, branches and loops, and what is done with it there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from optihost.io.formats.dtypes import HANDLES, DType
from optihost.ir.graph.calls import Call
from optihost.ir.graph.functions import Function
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.store.forms import Form
from optihost.kernels import tables as c
from optihost.models.freezing.reach import Reach

VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
READS = (
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead"),
)
"""Ops that take a handle or a reference first, and leave the variable as it is."""
WRITES = (
    *("Assign", "AssignAdd", "AssignSub", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
    *(f"{kind}Scatter{how}" for kind in ("", "Resource") for how in ("Update", "Add", "Sub", "NdUpdate", "NdAdd")),
)
"""Ops that do nothing but change the variable that they take first."""
_ROUTERS = {"Identity": 1, "Enter": 1, "Exit": 1, "NextIteration": 1, "Switch": 2, "Merge": 1}
"""How many outputs of each carry what it was given."""

Variable: TypeAlias = tuple[str, str]
"""A container and a name in it. All nodes that give these stand for the same variable."""
Slot: TypeAlias = tuple[int, int] | Variable
"""A node's row and a port, or a variable itself."""


def variable_of(node: Node) -> Variable:
    return str(node.attrs.get("container", "")), str(node.attrs.get("shared_name") or node.name)


def variable_nodes(graph: Graph) -> dict[Variable, list[Node]]:
    found: dict[Variable, list[Node]] = {}
    for node in graph.nodes(*VARIABLE_OPS):
        found.setdefault(variable_of(node), []).append(node)
    return found


@dataclass(eq=False)
class Web:
    """Values that may be the same handle. They all become constants together, or none does."""

    variables: dict[Variable, list[Node]] = field(default_factory=dict)
    reads: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    routers: list[Node] = field(default_factory=list)
    arguments: list[tuple[Function, int]] = field(default_factory=list)
    results: list[tuple[Function, int]] = field(default_factory=list)
    obstacle: str = ""
    """Why it has to stay a variable, whatever depends on it."""


class Handles:
    def __init__(
        self,
        reach: Reach,
        variables: Mapping[Variable, list[Node]],
        bound: Mapping[tuple[str, int], Variable],
        untouchable: Collection[str],
    ) -> None:
        """`bound` is what the object graph passes to its functions, and `untouchable` are nodes to leave as they are."""
        self._reach, self._graph = reach, reach.graph
        self._parents: dict[Slot, Slot] = {}
        self._members: list[tuple[Slot, str, object]] = []
        self._obstacles: list[tuple[Slot, str]] = []
        self._kept = {node.row for node in reach.roots}
        for name in reach.callees:
            if name:
                self._add_function(reach.graph.functions[name], bound)
        for node, call in reach.calls.items():
            self._add_call(node, call)
        for node in self.handlers():
            self._add_node(node)
        for node in map(reach.graph.__getitem__, untouchable):
            self._obstacles.append(((node.row, 0), "it is fed or preserved"))
        self._webs: dict[Slot, Web] = {}
        for variable, nodes in variables.items():
            if variable in self._parents:
                self._webs.setdefault(self._find(variable), Web()).variables[variable] = nodes
        for slot, kind, member in self._members:
            if web := self.web_of(slot):
                getattr(web, kind).append(member)
        for slot, obstacle in self._obstacles:
            if web := self.web_of(slot):
                web.obstacle = web.obstacle or obstacle
        self.webs = list(self._webs.values())
        for web in self.webs:
            types = {node.attrs.get("dtype", DType.unknown) for nodes in web.variables.values() for node in nodes}
            if len(types) != 1 or types & HANDLES:
                web.obstacle = web.obstacle or "no constant has its type"

    def web_of(self, slot: Slot) -> Web | None:
        return self._webs.get(self._find(slot)) if slot in self._parents else None

    def _find(self, slot: Slot) -> Slot:
        parents = self._parents
        parent = parents.setdefault(slot, slot)
        while parent != slot:
            parents[slot] = parents[parent]
            slot, parent = parent, parents[parent]
        return slot

    def _join(self, one: Slot, other: Slot) -> None:
        self._parents[self._find(one)] = self._find(other)

    def _add_function(self, function: Function, bound: Mapping[tuple[str, int], Variable]) -> None:
        record, name = function._record, function.name
        is_hidden = name in self._reach.hidden or function.is_generic
        is_entry = name in self._reach.entries
        for index, argument in enumerate(record.signature.inputs):
            if argument.dtype is DType.resource:
                slot = (record.arguments[index], 0)
                self._join(slot, bound.get((name, index), slot))
                self._members.append((slot, "arguments", (function, index)))
                if is_hidden or (is_entry and (name, index) not in bound):
                    self._obstacles.append((slot, f"the callers of {name} cannot all be changed"))
        for index, result in enumerate(record.signature.outputs):
            if result.dtype is DType.resource:
                slot = (record.results[index], 0)
                self._join(slot, self._graph._sources(slot[0])[0])
                self._members.append((slot, "results", (function, index)))
                if is_hidden or is_entry:
                    self._obstacles.append((slot, f"{name} returns its handle"))

    def _add_call(self, node: Node, call: Call) -> None:
        given = self._graph._sources(node.row)[call.skipped :]
        for function in call.functions:
            record = function._record
            for index, argument in enumerate(record.signature.inputs):
                if argument.dtype is DType.resource:
                    self._join((record.arguments[index], 0), given[index])
                    if self._graph.node(given[index][0])._form.outputs is None:
                        self._obstacles.append((given[index], "an unknown op gives a handle in its place"))
            for port, result in enumerate(record.signature.outputs if function in call.callees else ()):
                if result.dtype is DType.resource:
                    self._join((node.row, port), (record.results[port], 0))
                    if call.condition is not None:
                        self._join((node.row, port), given[port])
                    if node.row in self._kept:
                        self._obstacles.append(((node.row, port), "its handle is fetched"))

    def handlers(self) -> list[Node]:
        """The nodes that give or take a handle or a reference, other than calls and the ends of functions."""
        tables, rows = self._graph.tables, self._reach.rows()
        gives = self._graph._has_form(_gives_handle) & self._reach.mask
        edges = tables.edges[: tables.counts[c.EDGE_COUNT]]
        edges = edges[(edges[:, c.PORT] >= 0) & (edges[:, c.SOURCE] != c.NONE)]
        involved = gives.copy()
        involved[edges[gives[edges[:, c.SOURCE]], c.TARGET]] = True
        rows = rows[involved[rows] & (tables.nodes[rows, c.FLAGS] & (c.ARGUMENT | c.RESULT) == 0)]
        return [node for node in map(self._reach.graph.node, rows.tolist()) if node not in self._reach.calls]

    def _add_node(self, node: Node) -> None:
        graph, row = self._graph, node.row
        form, sources = node._form, graph._sources(row)
        op, carried = form.op, _ROUTERS.get(form.op.removeprefix("Ref"), 0)
        # An op that does not ask for a reference is given the variable's value, which a constant serves as well.
        takes_reference = form.signature is None or any(argument.is_ref for argument in form.signature.inputs)
        taken = [
            slot
            for slot in sources
            if graph.node(slot[0])._form.output_type(slot[1]) is DType.resource
            or (takes_reference and graph.node(slot[0])._form.traits & c.REFERENCE)
        ]
        given = [(row, value.port) for value in node.outputs if value.dtype is DType.resource]
        if op in VARIABLE_OPS:
            self._join((row, 0), variable_of(node))
            if node.function is not None:
                self._obstacles.append(((row, 0), "a function opens it by name"))
            given = given if row in self._kept else []
        elif carried and taken:
            for slot in (*((row, port) for port in range(carried)), *sources[: None if op.endswith("Merge") else 1]):
                self._join(slot, (row, 0))
            self._members.append(((row, 0), "routers", node))
            given, taken = given if row in self._kept else [], []
        elif op in (*READS, *WRITES) and taken == sources[:1] and taken and node.attrs.get("batch_dims", 0) >= 0:
            self._members.append((taken.pop(), "reads" if op in READS else "writes", node))
        for slot in taken:
            self._obstacles.append((slot, f"{op} uses it"))
        for slot in given:
            self._obstacles.append((slot, "its handle is fetched, or mixed with another kind"))


def _gives_handle(form: Form) -> bool:
    return bool(form.traits & c.REFERENCE) or any(run.dtype is DType.resource for run in form.outputs or ())

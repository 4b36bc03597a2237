"""`Region`: a set of nodes that is replaced, copied or moved into a function as a whole."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optihost.errors import EditError
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.graph import guards, outlining, wiring
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.copying import copy_rows, rim
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.wiring import Output
from optihost.ir.store.settle import settle
from optihost.kernels import dependencies, editing, links
from optihost.kernels import tables as c
from optihost.ops.custom import CustomOp
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_COMPARED_OUTPUTS = 8  # with more new nodes at its end, a replacement is taken to lose every input


class Region:
    """Nodes of one function, or of the top level. A constant among them stays where it is if other nodes use it too.

    Making a region after an edit sorts the graph again, so make all of your regions first. `replace` and `outline` are
    safe edits. They decline if one of the nodes is opaque or is v1 control flow, if a path leaves the region and enters
    it again, or if its nodes run in different branches.
    """

    graph: "Graph"

    def __init__(self, nodes: Iterable[Node]) -> None:
        """Making a region after an edit sorts the graph, so make all regions first."""
        members = list(nodes)
        if not members or not all(node.is_alive and node.function == members[0].function for node in members):
            raise EditError("a region is one or more live nodes, all in one function or all at the top level")
        settle(members[0].graph._store)
        self._set(members[0].graph, np.array(sorted({node.row for node in members}), np.int32))
        self._judged: tuple[int | None, bool] = (self.graph._store.version, self._can_contract())

    def _set(self, graph: "Graph", rows: Array) -> None:
        self.graph, table = graph, graph._store.tables.nodes
        self._rows = rows = rows[np.argsort(table[rows, c.RANK])]
        self._is_constant = is_plain_constant(table[rows])
        self._working: Array = rows[~self._is_constant]
        self._first_built = len(graph._store.nodes)

    @classmethod
    def _found(cls, graph: "Graph", rows: Array) -> "Region":
        """A region of a partition. It can be contracted to one node, whatever happens to the others."""
        region = cls.__new__(cls)
        region._set(graph, rows)
        region._judged = (None, True)
        return region

    @staticmethod
    def op(name: str, *, pure: bool = True) -> CustomOp:
        """The `CustomOp` for `outline`, whose attribute `body` names the function.

        Unless `pure`, the region may touch state.
        """
        attrs = ["Tin: list(type)", "Tout: list(type)", "body: func"]
        return CustomOp(name, ["args: Tin"], ["output: Tout"], attrs, pure=pure, region="body")

    def __len__(self) -> int:
        return len(self._working)

    def __repr__(self) -> str:
        return f"<Region of {len(self)} nodes>"

    @property
    def nodes(self) -> list[Node]:
        """Its nodes in order, without the constants. `len(region)` counts these."""
        return [Node(self.graph, row) for row in self._working.tolist()]

    @property
    def constants(self) -> dict[Value, Tensor]:
        """The `Tensor` for the `Value` of each of its constants."""
        nodes = (Node(self.graph, row) for row in self._rows[self._is_constant].tolist())
        return {node.output: tensor for node in nodes if (tensor := node.tensor) is not None}

    @property
    def function(self) -> Function | None:
        return Node(self.graph, int(self._rows[0])).function

    @property
    def inputs(self) -> list[Value]:
        """The values of other nodes that it reads, in the order of their first use."""
        return [self.graph._value(*output) for output in self._inputs()]

    @property
    def control_inputs(self) -> list[Node]:
        """The control inputs that its nodes have from other nodes."""
        table = self.graph._store.edges[rim(self.graph._store, self._rows, leaving=False)]
        return [Node(self.graph, row) for row in dict.fromkeys(table[table[:, c.PORT] < 0, c.SOURCE].tolist())]

    @property
    def outputs(self) -> list[Value]:
        """The values of its nodes that are used outside or fetched, in the order of the nodes."""
        return [self.graph._value(*output) for output in self._outputs]

    def _inputs(self) -> dict[Output, DType]:
        """An unknown op's output has the type that its user expects."""
        store, found = self.graph._store, dict[Output, DType]()
        edges = rim(store, self._rows, leaving=False)
        for edge, (source, port, user) in zip(edges.tolist(), store.edges[edges, :3].tolist(), strict=True):
            if port >= 0 and not found.get((source, port)):
                dtype = store.form_of(source).output_type(port)
                found[source, port] = dtype or store.form_of(user).input_type(
                    edge - store.view.nodes[user, c.FIRST_INPUT]
                )
        return found

    def _leaving(self) -> Array:
        """The edges from its working nodes to other nodes."""
        return rim(self.graph._store, self._working, leaving=True)

    @functools.cached_property
    def _named(self) -> dict[int, list[int]]:
        """The nodes whose names must stay, with their fetched ports. So must a top-level node that nothing uses."""
        store = self.graph._store
        table = store.tables.nodes[self._working]
        is_last = (table[:, c.FIRST_USE] == c.NONE) & (table[:, c.SCOPE] == 0)
        kept = self._working[table[:, c.FLAGS] & c.KEPT != 0].tolist()
        named = {row: sorted(store.fetched_ports.get(row, ())) for row in kept}
        for row in self._working[is_last].tolist():
            named.setdefault(row, [value.port for value in Node(self.graph, row).outputs])
        return named

    @functools.cached_property
    def _outputs(self) -> list[Output]:
        used = {(source, port) for source, port in self.graph._store.edges[self._leaving(), :2].tolist() if port >= 0}
        used.update((row, port) for row, ports in self._named.items() for port in ports)
        places = dict(zip(self._working.tolist(), range(len(self._working)), strict=True))
        return sorted(used, key=lambda output: (places[output[0]], output[1]))

    def _can_contract(self) -> bool:
        """Whether one node can stand for all: no path leaves and comes back, and they run in the same branch and loop."""
        graph, store = self.graph, self.graph._store
        leaving = store.edges[self._leaving()]
        is_unused = store.tables.nodes[self._working, c.FIRST_USE] == c.NONE
        if len({*leaving[:, c.SOURCE].tolist(), *self._named, *self._working[is_unused].tolist()}) < 2:
            return True
        settle(store)
        members, last = set(self._working.tolist()), int(store.nodes[self._working, c.RANK].max())
        users = [Node(graph, row) for row in leaving[:, c.TARGET].tolist()]

        def is_between(node: Node) -> bool:
            return node.position <= last and not store.form_of(node.row).traits & c.NEXT_ITERATION

        if any(node.row in members for node in graph.downstream(filter(is_between, users), is_between)):
            return False
        if not len(graph.rows(*ops_with(Trait.SWITCH | Trait.ENTER))):
            return True
        return (
            len(set(zip(graph.branches.contexts[self._working], store.nodes[self._working, c.DEPTH], strict=True))) == 1
        )

    def _is_replaceable(self) -> bool:
        store = self.graph._store
        table = store.tables.nodes[self._working]
        if not len(table) or (table[:, c.FLAGS] & (c.DEAD | c.OPAQUE | c.ARGUMENT | c.RESULT)).any():
            return False
        if (store.tables.forms[table[:, c.FORM], c.TRAITS] & (c.ROUTES | c.ENTRY | c.REFERENCE | c.UNKNOWN)).any():
            return False
        outputs = set(self._outputs)
        if any(port >= 0 and (row, port) not in outputs for row, port in store.edges[self._leaving(), :2].tolist()):
            return False  # an edit has given it another output
        if self._judged[0] not in (None, store.version):
            self._judged = (store.version, self._can_contract())
        return self._judged[1]

    def _impure(self) -> list[Node]:
        store = self.graph._store
        traits = store.tables.forms[store.tables.nodes[self._working, c.FORM], c.TRAITS]
        return [Node(self.graph, row) for row in self._working[traits & c.PURE == 0].tolist()]

    def builder(self) -> Builder:
        """A builder of its replacement: in its function and loop, and on its device."""
        self._outputs  # noqa: B018 (they are listed before new nodes can be taken for users)
        return self.graph.builder(Node(self.graph, int((self._working if len(self) else self._rows)[0])))

    def to_graph(self) -> "Graph":
        """A graph of its own, from the Placeholders input_0, input_1 and so on to the nodes output_0, output_1..."""
        return outlining.as_graph(self)

    def outline(
        self, name: str = "region", *, op: str | None = None, rule: str = "outline", **attrs: Any
    ) -> Node | None:
        """Move it into a new function, and return the node that calls that. None if that is not safe.

        `op` is a custom op that holds a region, in place of a plain call. `attrs` are that node's other attributes.
        """
        return outlining.outline(self, name, op, rule, attrs) if self._is_replaceable() else None

    def copy(self, inputs: Sequence[Value], *, beside: Node | Function | None = None) -> list[Value]:
        """Add a copy that reads other inputs, in one compiled batch. Returns the copies of its outputs.

        The copy is placed as by `Graph.builder`, or else like the original. It has the original's control inputs if it
        is in the same function. Nothing depends on it yet, and an edit that uses it makes it count.
        """
        store, old, outputs = self.graph._store, self._inputs(), self._outputs
        build = self.graph.builder(beside or self.function)
        if len(inputs) != len(old):
            raise EditError(f"the region has {len(old)} inputs, not {len(inputs)}")
        for value, dtype in zip(inputs, old.values(), strict=True):
            if (
                not value.node.is_alive
                or value.node._cell(c.SCOPE) != build._scope
                or value.dtype not in (dtype, DType.unknown)
            ):
                raise EditError(
                    f"the copy needs a live {dtype} value of its own function in the place of {value.name!r}"
                )
        if (store.tables.nodes[self._rows, c.FLAGS] & (c.DEAD | c.ARGUMENT | c.RESULT)).any():
            raise EditError("a removed node, and a function's arguments and results, cannot be copied")
        substitutes = {output: (value.node.row, value.port) for output, value in zip(old, inputs, strict=True)}
        gates = [build._frame_pivot] if isinstance(beside, Node) and beside.loop_depth else []
        copies = copy_rows(store, self._rows, build._scope, build._like, substitutes, gates)
        return [self.graph._value(copies[row], port) for row, port in outputs]

    def replace(
        self, by: Value | Node | Sequence[Value], *, effects: Sequence[Node] = (), rule: str = "replace"
    ) -> bool:
        """Let new values stand for its outputs, and remove its nodes. False if that is not safe.

        The new nodes depend on its control inputs, whoever depended on any of its nodes depends on them, and fetched names
        stay. If it touches state, so must they: `effects` are the new nodes that no output leads to.
        """
        return self._replace(by, effects, rule, is_moved=False)

    def _replace(self, by: Value | Node | Sequence[Value], effects: Sequence[Node], rule: str, is_moved: bool) -> bool:
        """If the region `is_moved` into a function, it has passed the guards as a whole, and its gradients go with it."""
        graph, store = self.graph, self.graph._store
        values = [by] if isinstance(by, Value) else by.outputs if isinstance(by, Node) else list(by)
        if len(values) != len(self._outputs):
            raise EditError(f"the region has {len(self._outputs)} outputs, not {len(values)}")
        given = {old: (value.node.row, value.port) for old, value in zip(self._outputs, values, strict=True)}
        extra = [node.row for node in (*effects, *([by] if isinstance(by, Node) and not values else []))]
        ends = list(dict.fromkeys([*(row for row, _ in given.values()), *extra]))
        inputs = list(self._inputs())
        built = self._built(ends, {row for row, _ in inputs})
        members = set(self._working.tolist())
        if not members.isdisjoint([*ends, *(source for row in built for source, _ in store.sources(row))]):
            raise EditError("a region's replacement may use its inputs and its constants, but not its other nodes")
        if not ends or not self._is_replaceable():
            return False
        if not is_moved and not self._is_allowed(given, extra):
            return False
        for (row, port), value in given.items():
            graph._editor._check(row, port, value)
        if self._impure() and all(links.is_pure(store.view, row) for row in built):
            return False
        with graph.rewrite(rule, Node(graph, int(self._working[-1]))) as allowed:
            if allowed:
                self._swap(given, extra, built, self._controls_needed(ends, inputs))
        return allowed

    def _is_allowed(self, given: dict[Output, Output], effects: list[int]) -> bool:
        graph, last = self.graph, int(self._working[-1])
        if not given:
            return guards.allow_values(graph, last, [], effects, True)
        return all(guards.allow_values(graph, row, [(port, new)], effects, True) for (row, port), new in given.items())

    def _built(self, ends: Iterable[int], stops: set[int]) -> list[int]:
        return list(self.graph._editor.built_for(ends, self._first_built, stops))

    def _controls_needed(self, ends: list[int], inputs: list[Output]) -> list[int]:
        """What the replacement must depend on: the control inputs, and the inputs that some end of it does not read."""
        store, stops = self.graph._store, {row for row, _ in inputs}
        entering = rim(store, self._rows, leaving=False).tolist()
        controls = [
            e for e in entering if store.view.edges[e, c.PORT] == c.CONTROL and dependencies.matters(store.view, e)
        ]
        found = [store.view.edges[edge, c.SOURCE] for edge in controls]
        kept = set(inputs) if len(ends) <= _COMPARED_OUTPUTS else set()
        for end in ends if kept else ():
            kept &= {source for row in self._built([end], stops) for source in store.sources(row)}
        return list(
            dict.fromkeys([*found, *self.graph._editor.controls_for_outputs(o for o in inputs if o not in kept)])
        )

    def _swap(self, given: dict[Output, Output], effects: list[int], built: list[int], controls: list[int]) -> None:
        graph, store, build = self.graph, self.graph._store, self.builder()
        members, is_new = set(self._working.tolist()), set(built)
        leaders = [row for row in built if store.view.nodes[row, c.TENSOR] == c.NONE or (row, 0) in given.values()]
        behind = set(leaders)
        for row in built:
            own = [other for other in wiring.controls(store, row) if other not in members]
            is_first = row in behind and behind.isdisjoint(source for source, _ in store.sources(row))
            wiring.set_list(store, row, c.CONTROL, [*own, *(controls if is_first else ())])
            wiring.rederive(store, row)
        ends = [row for row, _ in given.values()]
        effects = [row for row in effects if row not in ends]
        for old, (row, port) in given.items():
            if after := [*effects, *(() if row in is_new else controls)]:
                carrier = build.node("Identity", graph._value(row, port), after=[Node(graph, each) for each in after])
                given[old] = (carrier.row, 0)
        # A call's results may be there before its side effects and checks have run.
        calls = [row for row in ends if row in is_new and store.form_of(row).traits & c.CALLS]
        results = [wiring.control_source(store, *value) for value in given.values()]
        finished = list(dict.fromkeys([*results, *calls, *effects]))
        uses: dict[Output, list[int]] = {}
        leaving = self._leaving()
        for edge, (source, port) in zip(leaving.tolist(), store.edges[leaving, :2].tolist(), strict=True):
            uses.setdefault((source, port), []).append(edge)
        if len(finished) > 1 and any(port == c.CONTROL for _, port in uses):
            finished = [build.node("NoOp", after=[Node(graph, row) for row in finished]).row]
        for (source, port), edges in uses.items():
            wiring.redirect(store, edges, *(given[source, port] if port >= 0 else (finished[0], c.CONTROL)))
        for row, ports in self._named.items():
            values = [given.get((row, port), given[row, ports[0]]) for port in range(max(ports, default=-1) + 1)]
            self._keep_name(row, values, finished)
        store.version += 1
        graph._editor.delete_all(np.array([row for row in self._working.tolist() if row not in self._named], np.int32))

    def _keep_name(self, row: int, values: list[Output], finished: list[int]) -> None:
        """Turn a fetched or preserved node into one that gives these values, or for none, depends on the replacement."""
        store = self.graph._store
        types = tuple(store.form_of(source).output_type(port) for source, port in values)
        op = ("NoOp", "Identity", "IdentityN")[min(len(values), 2)]
        editing.clear_inputs(store.view, row)
        editing.clear_list(store.view, row, c.FIRST_CONTROL)
        form = store.form_row(op, {"T": types if len(types) > 1 else types[0]} if types else {})
        self.graph._editor._become(row, form, values, [] if values else finished)


def is_plain_constant(table: Array) -> Array:
    """For rows of the node table, whether each is a Const that depends on nothing, and so can be copied anywhere."""
    plain: Array = (table[:, c.TENSOR] != c.NONE) & (table[:, c.FIRST_CONTROL] == c.NONE)
    plain &= table[:, c.FLAGS] & c.OPAQUE == 0
    return plain

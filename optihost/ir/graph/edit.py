"""`Edit`: changes that are made together, and only if all of them pass the guards."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optihost.errors import EditError
from optihost.ir.analysis.closure import closure
from optihost.ir.analysis.needs import dependencies, lost_effects
from optihost.ir.graph import batches, guards, wiring
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.replacing import Become, Replace, Replacement, note_refusal
from optihost.ir.graph.wiring import Output
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_OUTSIDE_THE_FORM = ("value", "_class", "_output_shapes")


class _Change(NamedTuple):
    node: Node
    op: str
    attrs: dict[str, Any]
    inputs: Sequence[Value] | None
    control_inputs: Sequence[Node] | None
    after: Sequence[Node]
    tensor: Any
    device: str | None


class Edit:
    """A transaction, from `Graph.edit`. Its methods only note what to do, so the graph reads as before until the commit.

    The end of its block commits it, unless the block raises, and removes the new nodes that have found no use.
    """

    def __init__(self, graph: "Graph", rule: str, at: Node, same_values: bool, keeps_needs: bool) -> None:
        self._graph, self._rule, self._at, self._same_values = graph, rule, at, same_values
        self._keeps_needs = keeps_needs
        self.build: Builder = graph.builder(at)
        """A `Builder` beside the node `at`."""
        self.done = False
        """Whether the commit has changed the graph."""
        self.refused = False
        """Whether the editor, or a bisection, has declined it."""
        self._is_open = True
        self._rewirings: list[_Change | tuple[Value, Value]] = []
        self._steps: list[Replace | Become] = []
        self._moves: dict[Node, Sequence[Node]] = {}
        self._headers: list[Callable[[], None]] = []
        self._removed: dict[Node, None] = {}
        self._reads: dict[int, Collection[Output]] = {}
        self._replaced: set[int] = set()  # the nodes whose work, with their checks, the new ones take over

    def __enter__(self) -> "Edit":
        self.build.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.build.__exit__()
        if kind is None:
            self.commit()
        self.build.discard()

    def replace(self, node: Node, by: Replacement, *, effects: Sequence[Node] = ()) -> None:
        """As `Graph.replace`."""
        self._steps.append(Replace.of(node, by, effects))
        self._replaced.add(node.row)

    def become(
        self, node: Node, op: str, inputs: Sequence[Any] = (), /, *, after: Sequence[Node] = (), **attrs: Any
    ) -> None:
        """As `Graph.become`."""
        self._steps.append(Become.of(self._graph.builder(node), node, op, inputs, after, attrs))

    def change(
        self,
        node: Node,
        *,
        op: str | None = None,
        inputs: Sequence[Value] | None = None,
        attrs: Mapping[str, Any] | None = None,
        keep_attrs: bool = True,
        after: Sequence[Node] = (),
        control_inputs: Sequence[Node] | None = None,
        tensor: Any = None,
        device: str | None = None,
    ) -> None:
        """Change some parts of a node, which may be opaque, given as to `Graph.update`. `after` adds control inputs.

        It still runs after the side effects and checks behind what it loses. For a v1 control-flow op, name those in
        `after`.
        """
        dropped = {} if keep_attrs else dict.fromkeys([*node._form.proto.attr, "value"])
        changes = {**dropped, **(attrs or {})}
        self._rewirings.append(_Change(node, op or node.op, changes, inputs, control_inputs, after, tensor, device))
        if op not in (None, node.op):
            self._replaced.add(node.row)

    def forward(self, node: Node, value: Value, *, after: Sequence[Node] = (), instead_of: Iterable[Node] = ()) -> None:
        """Make a node an Identity of a value, which does the work of the nodes `instead_of` too, with their checks."""
        attrs = {"T": value.dtype or node.output.dtype}
        self.change(node, op="Identity", inputs=[value], attrs=attrs, keep_attrs=False, after=after)
        self._replaced.update(each.row for each in instead_of)

    def replace_loop(self, nodes: Collection[Node], results: Mapping[Value, Value]) -> None:
        """Remove a loop that only computes: a While, or all nodes of a v1 loop and those that serve it.

        `results` has new values for what it leaves: outputs of the While, or the only outputs of Exits and later nodes.
        """
        graph, inside, first = self._graph, {node.row for node in nodes}, next(iter(nodes))
        self._replaced |= inside
        if len(nodes) == 1:
            used = {old: new for old, new in results.items() if old.users or old.is_fetched}
            effects = [self.build.Identity(new).node for new in used.values()]
            self.replace(first, [used.get(value) for value in first.outputs], effects=effects)
            for old in (value for value in results if value.node != first):
                self.forward(old.node, results[old])
            return
        entering = [each for node in nodes for each in dependencies(graph._store, node.row) if each[0] not in inside]
        for old, new in results.items():
            self.forward(old.node, new, after=self._lost(entering, _outputs([new])))
        changed = {each.node for each in self._rewirings if isinstance(each, _Change)}
        self.remove(node for node in nodes if node not in changed)

    def reroute(self, old: Value, new: Value) -> None:
        """Give the users of one output another value, which may be built from it."""
        self._rewirings.append((old, new))

    def move_control_users(self, replacements: Mapping[Node, Node | Sequence[Node]]) -> None:
        """Give each node's control users, and its place as a control result, to the nodes that take over its work."""
        self._moves |= {old: [new] if isinstance(new, Node) else new for old, new in replacements.items()}
        self._replaced.update(node.row for node in replacements)

    def move_control_results(self, function: Function, old: Collection[Node], new: Sequence[Node]) -> None:
        """Let other nodes of a function be the ones that run in every call."""
        self._headers.append(functools.partial(_move_control_results, function, old, new))

    def mark(self, function: Function, attrs: Mapping[str, Any]) -> None:
        """Merge attributes into a function's own. None removes one."""
        self._headers.append(functools.partial(function.update, attrs=attrs))

    def remove(self, nodes: Iterable[Node]) -> None:
        """Remove nodes, of any kind, that nothing else uses once the other changes are made."""
        self._removed |= dict.fromkeys(nodes)

    def commit(self) -> bool:
        """Run the guards, and make all of the changes or none. Returns `done`. It need not be called in a block."""
        if not self._is_open:
            return self.done
        graph, self._is_open = self._graph, False
        if not (self._steps or self._rewirings or self._moves or self._headers or self._removed):
            return False
        self._replaced.update(node.row for node in self._removed)
        counter = graph._counter
        counter.keeps_needs = self._keeps_needs
        try:
            is_allowed = counter.allowance() and self._is_allowed()
        finally:
            counter.keeps_needs = True
        if not self._keeps_needs:
            counter.needed_inputs = None
        self.refused = not is_allowed
        if is_allowed:
            version = graph._store.version
            with graph.rewrite(self._rule, self._at):
                self._apply()
            self.done = graph._store.version != version
        else:
            note_refusal(self._at, self._rule)
        return self.done

    def _is_allowed(self) -> bool:
        graph, same_values = self._graph, self._same_values
        for node in self._removed:
            if node._cell(c.FLAGS) & (c.ARGUMENT | c.RESULT) or (node.is_preserved and node not in self._moves):
                return False
        for each in self._rewirings:
            if not (self._allows_change(each) if isinstance(each, _Change) else self._allows_reroute(*each)):
                return False
        for old, new in self._moves.items():
            reads = [(node.row, c.CONTROL) for node in new]
            if not all(guards.allow_reads(graph, user.row, reads, same_values) for user in self._staying_users(old)):
                return False
        return all(step.is_allowed(same_values) for step in self._steps)

    def _allows_change(self, change: _Change) -> bool:
        node, store = change.node, self._graph._store
        if not node.is_alive:
            raise EditError(f"{store.describe(node.row)} has been removed")
        is_same_node = change.op == node.op and not change.attrs and change.inputs is None
        if _is_cut(change) or (is_same_node and not change.control_inputs and not change.after):
            return True
        attrs = {name: value for name, value in change.attrs.items() if name not in _OUTSIDE_THE_FORM}
        form = node._cell(c.FORM)
        if attrs or change.op != node.op:
            form = store.changed_form(form, change.op, attrs)
        inputs = store.sources(node.row) if change.inputs is None else _outputs(change.inputs)
        after = [each.row for each in (*(change.control_inputs or ()), *change.after)]
        return guards.allow_node(self._graph, node.row, form, inputs, after, self._same_values)

    def _allows_reroute(self, old: Value, new: Value) -> bool:
        if old.dtype and new.dtype and old.dtype is not new.dtype and old.node not in self._removed:
            raise EditError(f"cannot give the users of the {old.dtype} value {old.name!r} one of type {new.dtype}")
        values = [(old.port, (new.node.row, new.port))]
        return guards.allow_values(self._graph, old.node.row, values, (), self._same_values)

    def _staying_users(self, node: Node) -> list[Node]:
        return [user for user in node.control_users if user not in self._removed]

    def _apply(self) -> None:
        graph = self._graph
        # What each one must still run after is read off the old graph, before any of them is made.
        planned = [
            self._plan(each) if isinstance(each, _Change) else self._plan_reroute(*each) for each in self._rewirings
        ]
        for make in planned:
            make()
        self._move_control_users()
        for make in self._headers:
            make()
        self._apply_steps()
        if rows := [node.row for node in self._removed if node.is_alive]:
            batches.delete(graph, np.array(rows, np.int32), self._rule)
        graph._editor.end_edit()

    def _plan(self, change: _Change) -> Callable[[], None]:
        node, store, controls = change.node, self._graph._store, None
        if change.inputs is not None or change.control_inputs is not None or change.after:
            own = node.control_inputs
            controls = [*(own if change.control_inputs is None else change.control_inputs), *change.after]
            controls = [each for each in controls if each not in self._removed or each in self._moves]
            if not (_is_cut(change) or store.form_of(node.row).traits & c.ROUTES):
                inputs = node.inputs if change.inputs is None else change.inputs
                old = [*store.sources(node.row), *((each.row, c.CONTROL) for each in own)]
                controls += self._lost(old, [*_outputs(inputs), *((each.row, c.CONTROL) for each in controls)])
        return functools.partial(
            self._graph.update,
            node,
            op=None if change.op == node.op else change.op,
            inputs=change.inputs,
            control_inputs=controls,
            attrs=change.attrs,
            tensor=change.tensor,
            device=change.device,
            same_values=self._same_values,
        )

    def _plan_reroute(self, old: Value, new: Value) -> Callable[[], None]:
        if after := self._lost(_outputs([old]), _outputs([new])):
            new = self._graph.builder(old.node).Identity(new, after=after)
        return functools.partial(self._graph.reroute, old, new, same_values=self._same_values)

    def _lost(self, old: Sequence[Output], new: Sequence[Output]) -> list[Node]:
        graph, kept = self._graph, set(new)
        old = [each for each in old if each not in kept]
        if not old or self._is_read_anyway(old, new):
            return []
        lost = lost_effects(graph._store, old, new, self._replaced, graph._can_raise)
        return [Node(graph, wiring.control_source(graph._store, *each)) for each in lost]

    def _is_read_anyway(self, old: Sequence[Output], new: Sequence[Output]) -> bool:
        """Whether the new nodes read all that the replaced ones did. One wide node may serve thousands of users."""
        store, first_new = self._graph._store, self.build._first_row

        def behind_new(value: Output) -> list[Output]:
            is_plain = value[0] >= first_new and store.form_of(value[0]).traits & c.PURE
            return dependencies(store, value[0]) if is_plain else []

        def behind_replaced(value: Output) -> list[Output]:
            is_passed = value[0] in self._replaced and not store.form_of(value[0]).traits & c.ROUTES
            return dependencies(store, value[0]) if is_passed else []

        for row, port in new:
            if row not in self._reads:
                self._reads[row] = closure(behind_new((row, port)), behind_new)
        read = [set(new), *(self._reads[row] for row in {row for row, _ in new} if self._reads[row])]
        return all(
            row in self._replaced
            or (port >= 0 and not store.view.nodes[row, c.FLAGS] & c.GUARDED)
            or any((row, port) in each for each in read)
            for row, port in closure(old, behind_replaced)
        )

    def _move_control_users(self) -> None:
        moves = self._moves
        for user in dict.fromkeys(user for node in moves for user in self._staying_users(node)):
            controls = [new for old in user.control_inputs for new in moves.get(old, [old])]
            self._graph.update(user, control_inputs=controls, same_values=True)
        listed: dict[Function, list[Node]] = {}
        for node in moves:
            if node.is_preserved and node.function:
                listed.setdefault(node.function, []).append(node)
        for function, nodes in listed.items():
            _move_control_results(function, nodes, [new for old in nodes for new in moves[old]])

    def _apply_steps(self) -> None:
        """The editor turns a node into a new one of which it is the only user, so first outputs go last."""
        absorbed: dict[int, int] = {}
        graph = self._graph
        for step in sorted(self._steps, key=lambda step: isinstance(step, Replace) and not _reads_later_output(step)):
            if isinstance(step, Become):
                if step.node.is_alive:
                    step.apply(self._rule, self._same_values)
                continue
            values = [(port, (absorbed.get(row, row), output)) for port, (row, output) in step.values]
            rows = [row for _, (row, _) in values]
            if _are_alive(graph, rows) and step._replace(values=values).apply(self._rule, self._same_values):
                absorbed |= {row: step.node.row for row in rows if not _are_alive(graph, [row])}


def _move_control_results(function: Function, old: Collection[Node], new: Sequence[Node]) -> None:
    function.trim(control_results={node.name for node in old})
    if new:
        function.add_control_result(*new)


def _reads_later_output(step: Replace) -> bool:
    return any(port for _, (_, port) in step.values)


def _are_alive(graph: "Graph", rows: Collection[int]) -> bool:
    return all(Node(graph, row).is_alive for row in rows)


def _is_cut(change: _Change) -> bool:
    """Whether a fed node becomes a stand-in. It never ran, so nothing comes after what it read."""
    return bool(change.node._cell(c.FED)) and change.op in ("Placeholder", "IdentityN") and change.control_inputs == []


def _outputs(values: Iterable[Value]) -> list[Output]:
    return [(value.node.row, value.port) for value in values]

"""`Graph.replace` and `Graph.become`: transactions of one step. An `Edit` is made of the same steps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from optihost.ir.graph import guards, updates
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.wiring import Output
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.builder import Builder

Replacement: TypeAlias = Value | Node | Sequence[Value | None]


class Replace(NamedTuple):
    node: Node
    values: list[tuple[int, Output]]
    """Each port, with the value that is to stand for it."""
    effects: list[int]

    @classmethod
    def of(cls, node: Node, by: Replacement, effects: Sequence[Node]) -> "Replace":
        values = [by] if isinstance(by, Value) else by.outputs if isinstance(by, Node) else by
        is_single = node.graph._store.form_of(node.row).output_count == 1
        ports = [0] if is_single else [value.port for value in node.outputs]
        pairs = [
            (port, (value.node.row, value.port))
            for port, value in zip(ports, values, strict=False)
            if value is not None
        ]
        return cls(node, pairs, [effect.row for effect in effects])

    def is_allowed(self, same_values: bool) -> bool:
        node = self.node
        if node._cell(c.FLAGS) & (c.DEAD | c.OPAQUE):
            return False
        return guards.allow_values(node.graph, node.row, self.values, self.effects, same_values)

    def apply(self, rule: str, same_values: bool) -> bool:
        graph, counter = self.node.graph, self.node.graph._counter
        clash = self._shape_clash() if same_values and counter.warn else None
        if not graph._editor.replace(self.node.row, self.values, self.effects):
            return False
        if clash and counter.warn:
            counter.warn(f"rule {rule!r} claims the same values, but {clash}. Give it same_values=False.")
            counter.untrusted.add(rule)
        if not same_values or rule in counter.untrusted:
            counter.has_changed_values = True
            for row in (self.node.row, *(row for _, (row, _) in self.values)):
                updates.void_hints(graph._store, row)
        graph._count(rule, [self.node.row])
        return True

    def _shape_clash(self) -> str | None:
        """How a replacement is sure to have another shape. After one that changed values, asking would take a sweep each."""
        node = self.node
        if not node.is_alive or node.graph._counter.has_changed_values:
            return None
        for port, value in self.values:
            old, new = Value(node, port).shape, node.graph._value(*value).shape
            if old is None or new is None:
                continue
            if len(old) != len(new) or any(type(a) is type(b) is int and a != b for a, b in zip(old, new, strict=True)):
                return f"changes the shape of {node.name!r} from {old} to {new}"
        return None


class Become(NamedTuple):
    node: Node
    form: int
    inputs: list[Output]
    tensor: int
    after: list[int]

    @classmethod
    def of(
        cls, build: "Builder", node: Node, op: str, inputs: Sequence[Any], after: Sequence[Node], attrs: dict[str, Any]
    ) -> "Become":
        form, values, tensor = build._describe(op, inputs, attrs)
        return cls(node, form, [(value.node.row, value.port) for value in values], tensor, [each.row for each in after])

    def is_allowed(self, same_values: bool) -> bool:
        node = self.node
        if not node.graph._editor.can_become(node.row, self.form):
            return False
        return guards.allow_node(node.graph, node.row, self.form, self.inputs, self.after, same_values)

    def apply(self, rule: str, same_values: bool) -> bool:
        graph, row = self.node.graph, self.node.row
        graph._editor.become(row, self.form, self.inputs, self.after)
        graph._store.view.nodes[row, c.TENSOR] = self.tensor
        graph._counter.has_built = True
        if not same_values:
            updates.void_hints(graph._store, row)
        graph._count(rule, [row])
        return True


def commit(step: Replace | Become, rule: str, same_values: bool) -> bool:
    graph = step.node.graph
    if not graph._counter.allowance():
        return False
    if not step.is_allowed(same_values):
        note_refusal(step.node, rule)
    elif step.apply(rule, same_values):
        return True
    else:
        note_refusal(step.node, rule, "it is the node itself, lacks an output that is used, or replaces an unused node")
    return False


def note_refusal(node: Node, rule: str, why: str = "") -> None:
    """Keep for the report why the editor has refused a plugin's edit. Without a reason, it was one of the guards."""
    counter = node.graph._counter
    if counter.tallies is None or not node.is_alive:
        return
    if node.is_opaque:
        why = "the node is fed or preserved, reads a v1 variable, or has an attribute that protects it"
    elif not why and counter.profile:
        why = "the target lacks a new op, a gradient would be lost, or an output would need a further input"
    elif not why:
        why = "a preserved node would change, or an output would need a further input, which takes same_values=False"
    counter.tallies[rule].decline(f"the editor refused the replacement: {why}", node.graph._place(node.row))

"""Turn loops and conds of Switch and Merge into While and If, and their TensorArrays into tensor lists.

Converters take only these forms, so it runs for their targets. What does not have the shape that `tf.while_loop` and
`tf.cond` gave it stays as it is, and so does a model that can still be trained.

Flags: --target onnx
Before:
    x = Placeholder(dtype=float32)
    p = Placeholder(dtype=bool, shape=<>)
    gate = Switch(x, p)
    if_false = Exp(gate)
    if_true = Tanh(gate:1)
    either = Merge(if_false, if_true)
    y = Neg(either)
After:
    x = Placeholder(dtype=float32)
    p = Placeholder(dtype=bool, shape=<>)
    branch = StatelessIf(p, x, then_branch=&either_then, else_branch=&either_else, output_shapes=[<*>])
    either = Identity(branch)
    y = Neg(either)
    def either_else(either_else_0: float32, _input_shapes=[<*>]):
        if_false = Exp(either_else_0)
        return if_false
    def either_then(either_then_0: float32, _input_shapes=[<*>]):
        if_true = Tanh(either_then_0)
        return if_true
"""

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from optihost import (
    Branches,
    DType,
    Edit,
    Frame,
    Function,
    FunctionRef,
    Graph,
    Item,
    Node,
    Preference,
    ShapeAttr,
    Value,
)

from ..reading.operands import shape_attr
from ._tensor_arrays import can_be_list, make_list


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.trainable or not item.profile.wants(Preference.FUNCTIONAL_CONTROL_FLOW) or not len(graph.rows("Merge")):
        return
    if arrays := graph.nodes("TensorArrayV3"):
        # A converter may know a v1 loop with TensorArrays, but no mixture of the two generations.
        with graph.rewrite("tensor_arrays", arrays[0]) as allowed, graph.trial() as trial:
            if allowed and all(map(can_be_list, arrays)) and all(map(make_list, arrays)):
                _raise_all(graph)
                if not len(graph.rows("LoopCond")):
                    trial.keep()
    _raise_all(graph)


def _raise_all(graph: Graph) -> None:
    """Raise the outermost loops and conds first. The nested ones are then outermost in the new functions."""
    changed = True
    while changed and len(graph.rows("Merge")):
        branches, changed = graph.branches, False
        found: list[_Loop | _Cond] = [*_loops(graph, branches), *_conds(graph, branches)]
        for each in found:
            rule, first = "raise_loop" if isinstance(each, _Loop) else "raise_cond", each.merges[0]
            # Each result of a While or an If needs all of its inputs, and a converted model is given all in any case.
            with graph.rewrite(rule, first) as allowed, graph.edit(rule, first, keeps_needs=False) as edit:
                if allowed:
                    each.replace(graph, edit)
            changed |= edit.done
        if changed:
            old = {node: None for each in found for node in each.nodes if node.is_alive}
            with graph.edit("raised_node", found[0].merges[0]) as edit:
                edit.remove(old.keys() - _staying(old))


def _can_move(node: Node) -> bool:
    """Converters know TensorArrays and stacks only in v1 loops."""
    return node.is_movable and not node.is_preserved and not node.op.startswith(("TensorArray", "Stack", "_Retval"))


def _staying(nodes: Collection[Node], ends: Collection[Node] = ()) -> Collection[Node]:
    """Those of these nodes that something else needs, other than by way of `ends`."""
    held = [n for n in nodes if n.is_preserved or any(user not in nodes and user not in ends for user in n.successors)]
    return held[0].graph.upstream(held, nodes.__contains__) if held else ()


def _shapes(values: Iterable[Value]) -> list[ShapeAttr]:
    return [ShapeAttr(()) if value.dtype is DType.variant else shape_attr(value) for value in values]


def _op(name: str, *functions: Function) -> str:
    return name if any(function.signature.is_stateful for function in functions) else f"Stateless{name}"


@dataclass
class _Loop:
    condition: Node
    starts: list[Node]
    """The Enter of each variable, in the order of `merges` and `advances`."""
    merges: list[Node]
    advances: list[Node]
    constants: list[Node]
    nodes: Collection[Node]
    """All the nodes in its frame."""
    test: Collection[Node]
    body: Collection[Node]
    shapes: list[ShapeAttr]

    def replace(self, graph: Graph, edit: Edit) -> None:
        enters, switches = [*self.starts, *self.constants], self.condition.users
        build, name = graph.builder(self.condition.function), self.condition.name.rpartition("/")[0] or "while"
        # Converters expect the counter and the limit that tf.while_loop puts first.
        counter, limit, one = (build.constant(number, name=f"{name}/count") for number in (0, -1, 1))
        step = build.AddV2(counter, one, name=f"{name}/count")
        unchanged = [node.output for node in self.constants]
        arguments = [counter, limit, *(node.output for node in self.merges), *unchanged]
        aliases = {Value(switch, 1): switch.inputs[0] for switch in switches}
        results = [step, limit, *(node.inputs[0] for node in self.advances), *unchanged]
        controls = [other for node in self.advances for other in node.control_inputs if other in self.body]
        nodes, shapes = [*self.body, one.node, step.node], [ShapeAttr(()), ShapeAttr(()), *self.shapes]
        define = functools.partial(graph.functions.define, shapes=shapes)
        test = define(f"{name}_cond", self.test, arguments, self.condition.inputs)
        body = define(f"{name}_body", nodes, arguments, results, aliases=aliases, control_results=controls)
        loop = build.node(
            _op("While", test, body),
            [counter, limit, *(node.inputs[0] for node in enters)],
            name=name,
            after=[other for node in enters for other in node.control_inputs],
            cond=FunctionRef(test.name),
            body=FunctionRef(body.name),
            output_shapes=shapes,
        )
        ports = {merge: port for port, merge in enumerate(self.merges, 2)}
        for switch in switches:
            for end in Value(switch, 0).users:
                edit.forward(end, Value(loop, ports[switch.inputs[0].node]))
        edit.remove([step.node, one.node])


def _loops(graph: Graph, branches: Branches) -> Iterator[_Loop]:
    for frame in (Frame.of(node) for node in graph.nodes("LoopCond") if node.loop_depth == 1):
        if frame and not any(map(branches.context, frame.enters)) and (loop := _loop(graph, frame)):
            yield loop


def _loop(graph: Graph, frame: Frame) -> _Loop | None:
    condition, enters, nodes = frame.condition, frame.enters, dict.fromkeys(frame.nodes).keys()
    merges, switches = list(frame.cycles), condition.users
    starts, advances = ([ends[side] for ends in frame.cycles.values()] for side in (0, 1))
    constants = [node for node in enters if node.attrs["is_constant"]]
    ends = [end for each in frame.variables for end in each.exits]
    if len(starts) + len(constants) != len(enters) or not all(map(_can_move, nodes)):
        return None
    if any(node.control_inputs or not node.is_movable for node in (condition, *merges, *switches, *ends)):
        return None
    inner = nodes - {*enters, *merges, *advances, *switches, condition}
    test = graph.upstream(filter(inner.__contains__, condition.predecessors), inner.__contains__)
    last = [other for node in advances for other in node.predecessors if other in inner]
    body, stepping = graph.upstream(last, inner.__contains__), graph.downstream(switches, inner.__contains__)
    # What the body computes before its Switches also runs in the last test, and may be computed twice.
    if any((node.has_effects or node.is_stateful) and (node in body) != (node in stepping) for node in inner):
        return None
    if any(other not in nodes for node in (*inner, *advances) for other in node.predecessors):
        return None
    shapes = _shapes(node.output for node in (*merges, *constants))
    return _Loop(condition, starts, merges, advances, constants, nodes, test, body, shapes)


@dataclass
class _Cond:
    predicate: Value
    merges: list[Node] = field(default_factory=list)
    results: tuple[list[Value], list[Value]] = field(default_factory=lambda: ([], []))
    """What each Merge gets if the predicate is false, and if it is true."""
    sides: tuple[dict[Node, None], dict[Node, None]] = field(default_factory=lambda: ({}, {}))
    switches: dict[Node, None] = field(default_factory=dict)
    arguments: dict[Value, ShapeAttr] = field(default_factory=dict)
    shapes: list[ShapeAttr] = field(default_factory=list)

    @property
    def nodes(self) -> Collection[Node]:
        return self.sides[0] | self.sides[1] | self.switches

    def replace(self, graph: Graph, edit: Edit) -> None:
        nodes, first = self.nodes, self.merges[0]
        arguments, shapes = list(self.arguments), list(self.arguments.values())
        aliases = {value: switch.inputs[0] for switch in self.switches for value in switch.outputs}
        other, then = (
            graph.functions.define(f"{first.name}_{name}", side, arguments, results, aliases=aliases, shapes=shapes)
            for name, side, results in zip(("else", "then"), self.sides, self.results, strict=True)
        )
        controls = [each for node in nodes for each in node.control_inputs if each not in nodes]
        unread = {switch.inputs[0] for switch in self.switches}.difference(arguments, [self.predicate])
        build = graph.builder(first)
        guarded = sorted((each for each in unread if each.node.is_guarded), key=lambda each: (each.node.row, each.port))
        controls += [(build.Identity(each) if each.node.called_functions else each).node for each in guarded]
        branch = build.node(
            _op("If", then, other),
            self.predicate,
            arguments,
            after=controls,
            then_branch=FunctionRef(then.name),
            else_branch=FunctionRef(other.name),
            Tout=[merge.output.dtype for merge in self.merges],
            output_shapes=self.shapes,
        )
        for merge, value in zip(self.merges, branch.outputs, strict=True):
            edit.forward(merge, value)


def _conds(graph: Graph, branches: Branches) -> list[_Cond]:
    """Merges of one predicate share an If for as long as all that they read comes before the first of them."""
    found: list[_Cond] = []
    latest: dict[Value, _Cond] = {}
    for merge in graph.nodes("Merge"):
        if (alone := _cond(graph, branches, merge)) is None:
            continue
        cond = latest.get(alone.predicate)
        nodes = alone.nodes
        sources = [other for node in nodes for other in node.predecessors if other not in nodes]
        if cond is None or any(node.position >= cond.merges[0].position for node in sources):
            found.append(alone)
            latest[alone.predicate] = alone
            continue
        cond.merges += alone.merges
        cond.shapes += alone.shapes
        cond.switches |= alone.switches
        cond.arguments |= alone.arguments
        for side in (0, 1):
            cond.results[side].extend(alone.results[side])
            cond.sides[side].update(alone.sides[side])
    # A node that two Ifs share is computed in both, so it must be pure.
    return [
        cond for cond in found if all(n.is_pure or n in cond.switches for n in _staying(cond.nodes, set(cond.merges)))
    ]


def _cond(graph: Graph, branches: Branches, merge: Node) -> _Cond | None:
    """The If for one Merge that is outside of all branches and loops."""
    index, inputs = Value(merge, 1), sorted(merge.inputs, key=branches.context)
    if merge.loop_depth or branches.context(merge) or not merge.is_movable or merge.control_inputs or len(inputs) != 2:
        return None
    decisions = [branches.decisions(value) for value in inputs]
    if index.users or index.is_fetched or any(len(each) != 1 for each in decisions):
        return None
    cond = _Cond(decisions[0][0][0], [merge], ([inputs[0]], [inputs[1]]), shapes=_shapes([merge.output]))
    for value, side in zip(inputs, cond.sides, strict=True):
        context = branches.context(value)

        def is_inside(node: Node, context: int = context) -> bool:
            return branches.implies(branches.context(node), context)

        side.update(dict.fromkeys(graph.upstream(filter(is_inside, [value.node]), is_inside)))
        read = [each for each in (*(each for node in side for each in node.inputs), value) if each.node not in side]
        given = [each.node.inputs[0] if each.node.op == "Switch" else each for each in read]
        cond.arguments |= zip(given, _shapes(given), strict=True)
        for source in (value.node, *(other for node in side for other in node.predecessors)):
            if source not in side and branches.context(source):
                return None
            if source.op == "Switch" and source not in side:
                cond.switches[source] = None
    is_decided = all(switch.inputs[1] == cond.predicate for switch in cond.switches)
    return (
        cond if is_decided and all(_can_move(n) or (n in cond.switches and n.is_movable) for n in cond.nodes) else None
    )

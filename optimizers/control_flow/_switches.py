"""Folds conditionals that are made of Switch and Merge."""

from collections.abc import Iterable, Sequence

from optihost import Graph, Node, Value

from ._flow import ACTS, Flow

_MERGES = ("Merge", "RefMerge", "_XlaMerge")
_ADVANCES = ("NextIteration", "RefNextIteration")


def truth(predicate: Value) -> int | None:
    """The value of a scalar boolean or integer, if it is the same in every run."""
    fact = predicate.fact
    return int(fact.ints[0]) if fact.shape == () and fact.ints else None


def fold_switches(graph: Graph, may_reshape: bool) -> None:
    """Unless `may_reshape`, a conditional that stays keeps the form that TensorFlow gave it."""
    switches = [node for node in graph.nodes("Switch", "RefSwitch") if _is_conditional(node)]
    if not switches:
        return
    flow = Flow(graph)
    decided: dict[tuple[Value, int], list[Node]] = {}
    known = {predicate: truth(predicate) for predicate in dict.fromkeys(node.inputs[1] for node in switches)}
    for switch in switches:
        predicate = switch.inputs[1]
        taken = known[predicate] if known[predicate] is not None else _decided(switch, flow)
        if taken is not None:
            decided.setdefault((predicate, taken), []).append(switch)
    changed = False
    for (_, taken), group in decided.items():
        if group := [switch for switch in group if switch.is_alive]:
            changed |= _fold(graph, flow, group, taken)
    if may_reshape and not changed:
        flow.drop_idle_controls()
        for switch in switches:
            _bypass_constant(graph, flow, switch)


def _is_conditional(switch: Node) -> bool:
    inputs = switch.inputs
    if len(inputs) != 2 or inputs[1].node.op == "LoopCond" or any(value.is_fed for value in switch.outputs):
        return False
    data = inputs[0].node
    return not (data.op in _MERGES and any(value.node.op in _ADVANCES for value in data.inputs))


def _origin(value: Value) -> Value:
    """The first of the tensors that have this one's value whenever it is live."""
    node = value.node
    while not node.is_opaque and (node.op in ("Identity", "Switch") or node.attrs.get("is_constant") is True):
        value = node.inputs[0]
        node = value.node
    return value


def _decided(switch: Node, flow: Flow) -> int | None:
    """The branch that a Switch takes because it is inside a branch of the same predicate."""
    decisions = flow.decisions(switch)
    origin = _origin(switch.inputs[1]) if decisions else None
    return next((taken for predicate, taken in decisions if _origin(predicate) == origin), None)


def _fold(graph: Graph, flow: Flow, switches: list[Node], taken: int) -> bool:
    """Returns whether the graph has changed."""
    untaken = {Value(switch, 1 - taken) for switch in switches}
    dead, merges = _find_dead(untaken)

    def is_dead(value: Value) -> bool:
        return value in untaken or (value.node in dead and not value.is_fed)

    # What is upstream of a dead branch still ran, so effects there must stay needed.
    is_loud = any(_acts(flow, source) for node in dead for source in _sources(node) if source not in dead)
    plans = {merge: _plan(flow, merge, [is_dead(v) for v in merge.inputs], dead if is_loud else {}) for merge in merges}
    with graph.rewrite("constant_switch", switches[0]) as allowed:
        if not allowed:
            return False
        changed = False
        for merge, plan in plans.items():
            if plan and merge.is_alive:
                changed |= _close(graph, merge, *plan)
        remaining = [node for node in dead if node.is_alive]
        # A dead node stays if it is preserved, or if a node that cannot do without it is not dead itself.
        held = [
            node
            for node in remaining
            if node.is_preserved or node.op == "_Retval" or any(u not in dead for u in _users(node))
        ]
        staying = _upstream(held, dead)
        if doomed := [node for node in remaining if node not in staying]:
            graph.delete(doomed)
        for switch in switches:
            lost = Value(switch, 1 - taken)
            if switch.is_alive and switch.op == "Switch" and not lost.users and not lost.is_fetched:
                changed |= graph.replace(switch, [None] * taken + [switch.inputs[0]])
    return changed or bool(doomed)


def _sources(node: Node) -> list[Node]:
    return [*(value.node for value in node.inputs), *node.control_inputs]


def _users(node: Node) -> list[Node]:
    return [*node.users, *node.control_users]


def _acts(flow: Flow, node: Node) -> bool:
    return not flow.knows(node) or flow.loudness(node) == ACTS


def _upstream(roots: Iterable[Node], within: dict[Node, None]) -> dict[Node, None]:
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for source in _sources(pending.pop()):
            if source in within and source not in found:
                found[source] = None
                pending.append(source)
    return found


def _find_dead(untaken: set[Value]) -> tuple[dict[Node, None], list[Node]]:
    """The nodes that never run if these values are dead, and the live Merges that they lead to."""
    dead: dict[Node, None] = {}
    reached: dict[Node, None] = {}
    gone = set(untaken)
    pending = [(user, True) for value in sorted(untaken, key=lambda v: v.node.row) for user in value.users]
    while pending:
        node, by_data = pending.pop()
        if node in dead or node.op == "ControlTrigger":
            continue
        if node.op in _MERGES:
            if not by_data:
                continue
            reached[node] = None
            if not all(value in gone or value.node.op in _ADVANCES for value in node.inputs):
                continue
        if any(value.is_fed for value in node.outputs):
            continue
        dead[node] = None
        gone.update(node.outputs)
        pending += [(user, True) for user in node.users]
        pending += [(user, False) for user in node.control_users]
    return dead, [merge for merge in reached if merge not in dead]


def _plan(flow: Flow, merge: Node, is_dead: list[bool], dead: dict[Node, None]) -> tuple[list[int], list[Node]] | None:
    """The inputs that a Merge keeps and the effects that it takes over, or None if it must stay as it is."""
    inputs = merge.inputs
    live = [index for index, gone in enumerate(is_dead) if not gone]
    if merge.is_opaque or merge.op != "Merge" or any(value.node.op in _ADVANCES for value in inputs):
        return None
    branch = _upstream((value.node for value in inputs if value.node in dead), dead)
    outside = [source for node in branch for source in _sources(node) if source not in dead]
    outside += [value.node for value, gone in zip(inputs, is_dead, strict=True) if gone and value.node not in branch]
    effects = [node for node in dict.fromkeys(outside) if _acts(flow, node)]
    if len(live) > 1:
        index = Value(merge, 1)
        return None if effects or index.users or index.is_fetched else (live, [])
    # Any other node dies of a dead control input, so each must be live whenever the Merge is.
    for node in (*effects, *merge.control_inputs):
        if not flow.knows(node) or node.loop_depth != merge.loop_depth:
            return None
        if not flow.implies(flow.context(merge), flow.context(node)):
            return None
    return live, effects


def _close(graph: Graph, merge: Node, live: Sequence[int], effects: list[Node]) -> bool:
    inputs = [merge.inputs[index] for index in live]
    if len(inputs) > 1:
        graph.update(merge, inputs=inputs, attrs={"N": len(inputs)}, same_values=True)
        return True
    index, build = Value(merge, 1), graph.builder(merge)
    if index.users or index.is_fetched:
        value = build.Identity(inputs[0])
        inputs = [value, build.constant(live[0], index.dtype, after=[value.node])]
    changed = graph.replace(merge, inputs, effects=[node for node in effects if node.is_alive])
    build.discard()
    return changed


def _bypass_constant(graph: Graph, flow: Flow, switch: Node) -> None:
    """A constant needs no Switch on its way to nodes that another input already keeps in their branch."""
    if not switch.is_alive or switch.is_opaque or switch.is_preserved:
        return
    constant = switch.inputs[0]
    if constant.tensor is None or switch.control_inputs or switch.control_users:
        return
    for value in switch.outputs:
        for user in value.users:
            contexts = [flow.context(other) for other in user.inputs if other.node != switch]
            contexts += map(flow.context, user.control_inputs)
            if not user.is_pure or not any(flow.implies(context, flow.context(value)) for context in contexts):
                return
    with graph.rewrite("switched_constant", switch) as allowed:
        if allowed:
            for value in switch.outputs:
                graph.reroute(value, constant, same_values=True)
            graph.delete([switch])

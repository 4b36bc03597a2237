"""Folds conditionals that are made of Switch and Merge."""

from collections.abc import Collection, Iterable

from optihost import Branches, Effect, Effects, Graph, Node, Trait, Value, closure, origin

from ._predicates import Predicates


def fold_switches(graph: Graph, may_reshape: bool) -> None:
    """Unless `may_reshape`, a conditional that stays keeps the form that TensorFlow gave it."""
    switches = [node for node in graph.nodes("Switch", "RefSwitch") if _is_conditional(node)]
    if not switches:
        return
    predicates = Predicates(graph)
    branches, decided = predicates.branches, dict[tuple[Value, int], list[Node]]()
    for switch in switches:
        known = predicates.scalar(switch.inputs[1])
        if (taken := _decided(switch, branches) if known is None else int(known)) is not None:
            decided.setdefault((switch.inputs[1], taken), []).append(switch)
    changed = False
    if decided:
        effects = graph.effects
        for (_, taken), group in decided.items():
            if group := [switch for switch in group if switch.is_alive]:
                changed |= _fold(graph, branches, effects, group, taken)
    if may_reshape and not changed:
        graph.drop_controls(branches.idle_controls(), rule="idle_control", guarded=True)
        for switch in switches:
            _bypass_constant(graph, branches, switch)


def _is_conditional(switch: Node) -> bool:
    inputs = switch.inputs
    if len(inputs) != 2 or inputs[1].node.op == "LoopCond" or any(value.is_fed for value in switch.outputs):
        return False
    data = inputs[0].node
    return not (data.has(Trait.MERGE) and any(value.node.has(Trait.NEXT_ITERATION) for value in data.inputs))


def _keeps_value(node: Node) -> bool:
    """Whether its outputs, whenever they are live, are its first input."""
    return node.has(Trait.IDENTITY | Trait.SWITCH) or node.attrs.get("is_constant") is True


def _decided(switch: Node, branches: Branches) -> int | None:
    """The branch that a Switch takes because it is inside a branch of the same predicate."""
    decisions = branches.decisions(switch)
    own = origin(switch.inputs[1], _keeps_value) if decisions else None
    return next((taken for predicate, taken in decisions if origin(predicate, _keeps_value) == own), None)


def _fold(graph: Graph, branches: Branches, effects: Effects, switches: list[Node], taken: int) -> bool:
    """Returns whether the graph has changed."""
    untaken = {Value(switch, 1 - taken) for switch in switches}
    dead, merges = _find_dead(untaken)
    # What is upstream of a dead branch still ran, so effects there must stay needed.
    follows_effects = any(
        effects.upstream(n) == Effect.ACTS for node in dead for n in node.predecessors if n not in dead
    )
    plans = []
    for merge in merges:
        live = [i for i, v in enumerate(merge.inputs) if v not in untaken and (v.node not in dead or v.is_fed)]
        controls = _controls_needed(effects, merge, live, dead, follows_effects)
        plans += [(merge, live, controls)] if _may_close(branches, merge, live, controls) else []
    with graph.rewrite("constant_switch", switches[0]) as allowed:
        if not allowed:
            return False
        changed = True in [merge.is_alive and _close(graph, merge, live, controls) for merge, live, controls in plans]
        remaining = [node for node in dead if node.is_alive]
        # A dead node stays if it is preserved, or if a node that cannot do without it is not dead itself.
        held = [n for n in remaining if n.is_preserved or n.op == "_Retval" or any(u not in dead for u in n.successors)]
        staying = graph.upstream(held, dead.__contains__)
        with graph.edit("constant_switch", switches[0]) as edit:
            edit.remove(node for node in remaining if node not in staying)
        for switch in switches:
            lost = Value(switch, 1 - taken)
            if switch.is_alive and not lost.users and not lost.is_fetched:
                changed |= _pass_through(graph, Value(switch, taken), switch.inputs[0], [])
    return changed or edit.done


def _find_dead(untaken: set[Value]) -> tuple[Collection[Node], list[Node]]:
    """The nodes that never run if these values are dead, and the live Merges that they lead to."""
    gone = set(untaken)

    def dies(node: Node) -> bool:
        """A Merge needs only one live input, and any other node needs them all."""
        if node.has(Trait.MERGE) and not all(v in gone or v.node.has(Trait.NEXT_ITERATION) for v in node.inputs):
            return False
        return node.op != "ControlTrigger" and not any(value.is_fed for value in node.outputs)

    def dying_after(node: Node) -> Iterable[Node]:
        gone.update(node.outputs)
        return filter(dies, node.successors)

    first = [user for value in sorted(untaken, key=lambda value: value.node.row) for user in value.users]
    dead = closure(filter(dies, first), dying_after)
    reached = dict.fromkeys([*first, *(user for node in dead for user in node.users)])
    return dead, [node for node in reached if node.has(Trait.MERGE) and node not in dead]


def _controls_needed(
    effects: Effects, merge: Node, live: list[int], dead: Collection[Node], follows_effects: bool
) -> list[Node]:
    """The effects that a Merge makes needed only through its dead inputs."""
    lost = [value.node for index, value in enumerate(merge.inputs) if index not in live]
    branch = merge.graph.upstream((node for node in lost if node in dead), dead.__contains__) if follows_effects else ()
    outside = [source for node in branch for source in node.predecessors if source not in dead]
    outside += [node for node in lost if node not in dead]
    return [node for node in dict.fromkeys(outside) if effects.upstream(node) == Effect.ACTS]


def _may_close(branches: Branches, merge: Node, live: list[int], controls: list[Node]) -> bool:
    index = Value(merge, 1)
    if merge.op == "_XlaMerge" or any(value.node.has(Trait.NEXT_ITERATION) for value in merge.inputs):
        return False
    if len(live) > 1:
        return not (controls or index.users or index.is_fetched)
    # Any other node dies of a dead control input, so each must be live whenever the Merge is.
    return all(
        branches.knows(node)
        and node.loop_depth == merge.loop_depth
        and branches.implies(branches.context(merge), branches.context(node))
        for node in (*controls, *merge.control_inputs)
    )


def _close(graph: Graph, merge: Node, live: list[int], controls: list[Node]) -> bool:
    inputs = [value for index, value in enumerate(merge.inputs) if index in live]
    if len(inputs) > 1:
        return graph.become(merge, "Merge", [inputs])
    index, build, controls = Value(merge, 1), graph.builder(merge), [node for node in controls if node.is_alive]
    if not index.users and not index.is_fetched:
        return _pass_through(graph, merge.output, inputs[0], controls)
    value = build.Identity(inputs[0])
    changed = graph.replace(merge, [value, build.constant(live[0], index.dtype, after=[value.node])], effects=controls)
    build.discard()
    return changed


def _pass_through(graph: Graph, old: Value, new: Value, controls: list[Node]) -> bool:
    """Let an input of a Switch or a Merge stand for its one output that is in use."""
    node = old.node
    if not node.gives_reference and not any(value.node.gives_reference for value in node.inputs):
        return graph.replace(node, [None] * old.port + [new], effects=controls)
    # The editor refuses to replace a v1 variable's reader. This one only forwards the variable, and so will an Identity.
    if node.is_preserved or any(value.is_fed for value in node.outputs):
        return False
    with graph.edit("constant_switch", node) as edit:
        if node.has(Trait.SWITCH) and (predicate := node.inputs[1]).node.is_guarded and not predicate.is_fed:
            controls = [*controls, edit.build.Identity(predicate).node]
        op = "RefIdentity" if node.gives_reference and new.node.gives_reference else "Identity"
        if op == "RefIdentity" and not (controls or node.control_inputs or node.control_users):
            edit.reroute(old, new)
            edit.remove([node])
        else:
            edit.reroute(old, node.output)
            edit.change(node, op=op, inputs=[new], after=controls, attrs={"T": old.dtype}, keep_attrs=False)
    return edit.done


def _bypass_constant(graph: Graph, branches: Branches, switch: Node) -> None:
    """A constant needs no Switch on its way to nodes that another input already keeps in their branch."""
    if not switch.is_alive or not switch.is_movable or switch.is_preserved:
        return
    constant = switch.inputs[0]
    if constant.tensor is None or switch.control_inputs or switch.control_users:
        return
    for value in switch.outputs:
        for user in value.users:
            contexts = [branches.context(other) for other in user.inputs if other.node != switch]
            contexts += map(branches.context, user.control_inputs)
            if not user.is_pure or not any(branches.implies(context, branches.context(value)) for context in contexts):
                return
    with graph.edit("switched_constant", switch) as edit:
        for value in switch.outputs:
            edit.reroute(value, constant)
        edit.remove([switch])

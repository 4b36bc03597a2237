"""Simplifies loops that are made of Enter, Merge, Switch, NextIteration and Exit."""

from collections import Counter
from collections.abc import Hashable

from optihost import Branches, Effect, Effects, Frame, Function, Graph, LoopVariable, Node, Value, closure, origin

from ..reading.operands import SMALL_CONSTANT


def _is_free(variable: LoopVariable) -> bool:
    """Whether it carries its value and nothing else: no name that must stay, and no order of effects."""
    enter, *inner = variable
    if enter.is_preserved or any(node.is_preserved or node.control_inputs for node in inner):
        return False
    return not (enter.control_users or variable.advance.control_users)


def _pivot(variable: LoopVariable) -> Node | None:
    """A node that runs in just those iterations in which the body does."""
    return next((node for node in variable.current.users if node.control_users and _is_copy(node)), None)


def simplify_frames(graph: Graph) -> None:
    """Remove idle control edges, then equal and invariant variables, then the Enters of constants."""
    branches, effects = graph.branches, graph.effects
    conditions, constants = graph.nodes("LoopCond"), dict[tuple[Function | None, str], list[Node]]()
    for enter in graph.nodes("Enter"):
        if enter.is_movable and enter.attrs["is_constant"]:
            constants.setdefault((enter.function, enter.attrs["frame_name"]), []).append(enter)
    graph.drop_controls(branches.idle_controls(), rule="idle_control", guarded=True)
    for condition in conditions:
        if (frame := Frame.of(condition)) is None:
            continue
        variables = frame.variables
        entering = constants.get((condition.function, variables[0].enter.attrs["frame_name"]), [])
        if not (_may_simplify(variables, entering) and all(_is_usual(each, condition, branches) for each in variables)):
            continue
        variables = _merge_equal(graph, variables)
        invariant = {v: None for v in variables if _step(v) == v.current}
        # A control edge from a variable that the condition reads makes nothing run that did not have to.
        tested = closure([condition], lambda n: () if n.op in ("Merge", "Enter") else (v.node for v in n.inputs))
        leaders = [v for v in variables if v.merge in tested and v not in invariant]
        if not leaders:
            continue
        leader = next((v for v in leaders if _pivot(v)), leaders[0])
        for variable in invariant:
            if _is_free(variable) and _make_constant(graph, variable, leader):
                entering.append(variable.enter)
        for enter in entering:
            if enter.is_alive and (enter.use_count or enter.control_users):
                _pull_in(graph, enter, leader, branches, effects)


def _may_simplify(variables: list[LoopVariable], entering: list[Node]) -> bool:
    """Whether a constant enters, a variable never changes, or two start alike and take steps of one op."""
    kinds = set()
    for variable in variables:
        step = _step(variable)
        if step.node.row == variable.switch.row:
            return True
        kinds.add((variable.enter.inputs[0].node.row, step.node.op))
    return len(kinds) < len(variables) or any(enter.inputs[0].tensor is not None for enter in entering)


def _is_usual(variable: LoopVariable, condition: Node, branches: Branches) -> bool:
    if not all(node.is_movable for node in (*variable, *variable.exits)):
        return False
    if any(node.control_inputs for node in variable.exits):
        return False
    return branches.context(variable.merge) == branches.context(condition)


def _is_copy(node: Node) -> bool:
    """An Identity with a control input is more than a copy: it orders an effect."""
    return node.op == "Identity" and node.is_pure and not node.control_inputs


def _step(variable: LoopVariable) -> Value:
    return origin(variable.advance.inputs[0], _is_copy)


def _merge_equal(graph: Graph, variables: list[LoopVariable]) -> list[LoopVariable]:
    """Keep one of the variables that start equal and take the same step, such as a loop's counter and its time."""
    firsts: dict[Hashable, LoopVariable] = {}
    kept, starts = [], Counter(variable.enter.inputs[0] for variable in variables)
    for variable in sorted(variables, key=lambda variable: not variable.merge.control_users):
        step = _step(variable)
        if starts[variable.enter.inputs[0]] < 2 or not (step.node.is_pure and _is_free(variable)):
            kept.append(variable)
            continue
        current = variable.current
        operands = tuple([None if (v := origin(value, _is_copy)) == current else v for value in step.node.inputs])
        start = (*variable.enter.inputs, *variable.enter.control_inputs)
        key = (start, step.node.op, step.port, step.node.tensor, operands, *step.node.control_inputs)
        first = firsts.setdefault(key, variable)
        is_equal = first != variable and _step(first).node.attrs == step.node.attrs
        if not is_equal or variable.merge.control_users or variable.switch.control_users:
            kept.append(variable)
            continue
        with graph.edit("equal_variable", variable.merge) as edit:
            for node in variable.exits:
                if first.exits:
                    edit.forward(node, first.exits[0].output)
                else:
                    edit.change(node, inputs=[Value(first.switch, 0)])
            edit.reroute(variable.merge.output, first.merge.output)
            edit.reroute(variable.current, first.current)
            edit.remove(variable)
        if not edit.done:
            kept.append(variable)
    return kept


def _make_constant(graph: Graph, variable: LoopVariable, leader: LoopVariable) -> bool:
    """A variable that never changes needs only its Enter. Its other nodes go, or turn into copies to be bypassed."""
    enter, merge, switch, advance = variable
    with graph.edit("invariant_variable", merge) as edit:
        build = graph.builder(leader.switch)
        if variable.exits:
            end = leader.exits[0] if leader.exits else build.Exit(Value(leader.switch, 0)).node
            for node in variable.exits:
                edit.forward(node, enter.inputs[0], after=[end, *enter.control_inputs])
        pivot = _pivot(leader) or build.Identity(leader.current).node
        edit.reroute(variable.current, graph.builder(switch).Identity(enter.output, after=[pivot]))
        # Without this attribute, which lowering a While leaves, it can merge with an equal Enter.
        edit.change(enter, attrs={"is_constant": True, "_has_manual_control_dependencies": None})
        edit.remove([advance])
        for node, control in ((switch, switch.inputs[1].node), (merge, leader.merge)):
            if node.control_users or (node == merge and merge.users != [switch]):
                edit.forward(node, enter.output, after=[control])
            else:
                edit.remove([node])
    return edit.done


def _pull_in(graph: Graph, enter: Node, leader: LoopVariable, branches: Branches, effects: Effects) -> None:
    """Put a constant in the place of its Enter, where folding can reach it."""
    source = enter.inputs[0]
    tensor = source.tensor
    if tensor is None or enter.is_preserved or source.node.placement != enter.placement:
        return
    if tensor.stored_bytes > SMALL_CONSTANT and (source.node.use_count > 1 or source.node.control_users):
        return
    if effects.upstream(enter) != Effect.NONE or not branches.implies(
        branches.context(leader.merge), branches.context(enter)
    ):
        return
    # Under the same control input as the body's own constants, it can merge with them.
    body = branches.context(leader.current)
    users = (*enter.users, *enter.control_users)
    in_body = all(branches.knows(user) and branches.implies(branches.context(user), body) for user in users)
    pivot, attrs = (_pivot(leader) if in_body else None) or leader.merge, {"dtype": tensor.dtype}
    with graph.edit("entering_constant", enter) as edit:
        edit.change(enter, op="Const", inputs=[], control_inputs=[pivot], attrs=attrs, keep_attrs=False, tensor=tensor)

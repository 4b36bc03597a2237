"""Keeps a model's checks in its converted file. Neither format has an Assert, and both converters drop control edges.

Each check gets a *token*: the lookup of 0 in a table of one row, at index 0 if the check holds and at index 1 if it does
not, which every runtime refuses. A function returns the sum of its tokens. An output is passed through a lookup at the
sum of the tokens upstream of it, so that no converter can drop them.
"""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from optihost.errors import InputError
from optihost.hooks import Role
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.calls import Call
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin
from optihost.models.freezing.reach import Reach
from optihost.pipeline.plugins import flag_for

_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2", "EnsureShape")
_LOOKUPS = ("Gather", "GatherV2", "GatherNd")


def find(reach: Reach) -> list[Node]:
    """The checks that can fail. A lookup is one if it runs only for the sake of a control edge."""
    lookups = [node for node in reach.nodes(*_LOOKUPS) if _gives_nothing(node) and node.can_raise]
    return [node for node in reach.nodes(*_CHECKS) if not _always_holds(node)] + lookups


def _gives_nothing(node: Node) -> bool:
    """Whether it has control users, and its value reaches no result and no other check."""
    users = closure([node], lambda each: each.users)
    is_read = any(not each.is_pure or each.op in (*_CHECKS, "_Retval") or each.output.is_fetched for each in users)
    return not is_read and any(each.control_users for each in users)


def _always_holds(check: Node) -> bool:
    if check.op == "Assert":
        return check.inputs[0].number is True
    if check.op != "EnsureShape":
        return False
    wanted, shape = check.attrs["shape"].dims, check.inputs[0].shape
    if wanted is None or shape is None or len(wanted) != len(shape):
        return wanted is None
    return all(size is None or size == known for size, known in zip(wanted, shape, strict=True))


def guard(graph: Graph, outputs: Sequence[Value]) -> list[Value]:
    """For each output, a value that is equal to it, and that cannot be computed if a check upstream of it fails."""
    checks = find(Reach(graph, [each.node.name for each in outputs]))
    if not checks:
        return list(outputs)
    given = graph.order.max() + 1
    tokens = _Tokens(graph, checks)
    top = tokens.in_scope("")
    guarded = []
    for output in outputs:
        upstream = graph.reachable(np.array([output.node.row], np.int32))
        own = [token for node, token in top.items() if upstream[node.row]]
        guarded.append(_tied(graph.builder(), output, own) if own else output)
    _remove_asserts(graph, tokens.guards)
    for check in checks:
        if check.is_alive and check.op == "EnsureShape":  # TFLite takes one only if it knows the shape
            _as_reshape(graph, check)
    for node in graph.nodes():
        if node.row >= given and node.function is not None:  # in ONNX a name must differ from all those outside
            graph.update(node, name=f"checks/{node.row}/{node.name}")
    return guarded


def _remove_asserts(graph: Graph, guards: Sequence[Node]) -> None:
    """The tokens stand for them now. What only went into their messages is then unused, so it need not be converted."""
    for node in guards:
        if not node.outputs:
            graph.update(node, op="NoOp", inputs=[], keep_attrs=False)
        elif [each.dtype for each in node.outputs] == [DType.bool] and _is_only_waited_for(node):
            graph.update(node, op="Identity", inputs=node.inputs[:1], attrs={"T": DType.bool}, keep_attrs=False)
    for node in graph.nodes("Assert"):
        graph.update(node, op="NoOp", inputs=[], keep_attrs=False)
    graph.functions.remove(
        graph.functions.keys() - graph.call_graph.reachable(graph.call_graph.callees[""], companions=True)
    )


def _as_reshape(graph: Graph, check: Node) -> None:
    """The converter still learns the sizes that were asked for."""
    build, [x] = graph.builder(check), check.inputs
    sizes = [
        build.GatherV2(build.Shape(x), axis, 0) if size is None else size
        for axis, size in enumerate(check.attrs["shape"].dims)
    ]
    shape = build.Pack(sizes) if None in check.attrs["shape"].dims else build.constant(sizes, DType.int32)
    graph.update(check, op="Reshape", inputs=[x, shape], attrs={"T": x.dtype}, keep_attrs=False)


def _is_only_waited_for(node: Node) -> bool:
    return not node.output.is_fetched and all(
        user.op == "Identity" and _is_only_waited_for(user) for user in node.users
    )


def _tied(build: Builder, value: Value, tokens: Sequence[Value]) -> Value:
    zero = functools.reduce(build.AddV2, tokens)
    if value.dtype is DType.string:  # TFLite looks strings up only in a vector
        return build.Reshape(value, build.AddV2(build.Shape(value), zero))
    return build.GatherV2(build.ExpandDims(value, 0), zero, 0)


def _cannot_keep(node: Node) -> InputError:
    return InputError(
        f"the check in {node.name!r} would be lost, since it lies in control flow that cannot be rewritten. "
        f"To convert the model without its checks, add {flag_for(Role.REMOVES_CHECKS)}"
    )


class _Tokens:
    def __init__(self, graph: Graph, checks: Sequence[Node]) -> None:
        self._graph = graph
        self._found: dict[str, dict[Node, Value]] = {}
        """For each function, and "" for the top level, the token of each node that checks something."""
        calls, branches = graph.call_graph, graph.branches
        order, recursive = list(reversed(calls.order)), calls.recursive
        guards = {check: self._guarding_ifs(check) for check in checks}
        self.guards = list(dict.fromkeys(node for nodes in guards.values() for node in nodes))
        """The Ifs that run an Assert only when it fails."""
        decisions = {check: branches.decisions(check) for check in checks}
        for check in checks:
            if check.loop_depth or decisions[check]:
                self._add(check, self._v1_condition(check, decisions[check]))
            elif guards[check]:
                for node in guards[check]:
                    self._add(node, node.inputs[0])
            else:
                self._add(check, _condition(self._beside(check), check))
        done: set[str] = set()
        for name in order:
            if name in self._found and name not in done:
                family = graph.call_graph.family(graph.functions[name])
                # The tokens of all the family's functions must be there, so it comes after the last of them.
                if any(order.index(each.name) > order.index(name) for each in family.functions):
                    last = max((each.name for each in family.functions), key=order.index)
                    self._found.setdefault(last, {})
                    continue
                if name in recursive or not family.is_known:
                    raise _cannot_keep(next(iter(self._found[name]), checks[0]))
                done.update(each.name for each in family.functions)
                self._hand_out(name, family.calls)

    def in_scope(self, name: str) -> dict[Node, Value]:
        return self._found.get(name, {})

    def _beside(self, node: Node) -> Builder:
        return self._graph.builder(node.function)

    def _note(self, node: Node, token: Value) -> None:
        tokens = self._found.setdefault("" if node.function is None else node.function.name, {})
        tokens[node] = self._beside(node).AddV2(tokens[node], token) if node in tokens else token

    def _add(self, node: Node, holds: Value) -> None:
        build = self._beside(node)
        index = build.Cast(build.LogicalNot(build.Reshape(holds, np.zeros(0, np.int32))), DstT=DType.int32)
        self._note(node, build.GatherV2(np.zeros(1, np.int32), index, 0, name=f"{node.name}/check_failed"))

    def _guarding_ifs(self, check: Node) -> list[Node]:
        """`tf.debugging` puts an Assert in a branch that runs only if it will fail. The If can stand for it."""
        function = check.function
        if check.op != "Assert" or function is None or (tested := origin(check.inputs[0])) not in function.arguments:
            return []
        position, callers = function.arguments.index(tested), self._graph.call_graph.callers(function.name)
        are_guards = all(
            node.op in ("If", "StatelessIf")
            and (call := node.call) is not None
            and call.branch(0) == function != call.branch(1)
            and origin(call.arguments[position]) == origin(node.inputs[0])
            and not (node.loop_depth or self._graph.branches.decisions(node))
            for node in callers
        )
        return callers if are_guards else []

    def _v1_condition(self, check: Node, decisions: list[tuple[Value, int]]) -> Value:
        """The same guard, made of Switch and Merge."""
        switch = origin(check.inputs[0])
        is_guard = check.op == "Assert" and switch.node.op == "Switch" and switch.port == 0 and len(decisions) == 1
        if check.loop_depth or not is_guard or len(set(map(origin, switch.node.inputs))) > 1:
            raise _cannot_keep(check)
        return origin(switch.node.inputs[0])

    def _sum(self, name: str, *more: Value) -> Value:
        build = self._graph.builder(self._graph.functions[name])
        terms = [*more, *self.in_scope(name).values()]
        return functools.reduce(build.AddV2, terms) if terms else build.constant(0, DType.int32)

    def _hand_out(self, name: str, calls: Sequence[Call]) -> None:
        """Give the functions of a family one more result, which becomes the token of each of their calls."""
        graph, callees = self._graph, dict.fromkeys(function for call in calls for function in call.callees)
        if lost := [call.node for call in calls if call.node.loop_depth or graph.branches.decisions(call.node)]:
            raise _cannot_keep(lost[0])
        if any(call.kind == "while" for call in calls):
            start = ("checks", DType.int32, lambda call: self._beside(call.node).constant(0, DType.int32))
            if not graph.change_signature(graph.functions[name], new_arguments=[start], external=True):
                raise _cannot_keep(calls[0].node)
            for body in callees:
                graph.update(body.result_nodes[-1], inputs=[self._sum(body.name, body.arguments[-1])])
            for test in dict.fromkeys(call.condition for call in calls):
                if test is not None and (own := list(self.in_scope(test.name).values())):
                    graph.update(test.result_nodes[0], inputs=[_tied(graph.builder(test), test.results[0], own)])
        else:
            for function in callees:
                token, header = self._sum(function.name), copy.deepcopy(function._record.header)
                result = function._add_result(header, "checks", (token.node.row, token.port), DType.int32)
                function._set(header, results=(*function._record.results, result))
        for node in (call.node for call in calls):
            attrs = {"Tout": [*node.attrs["Tout"], DType.int32]} if "Tout" in node.attrs else {}
            if shapes := node.attrs.get("output_shapes"):
                attrs["output_shapes"] = [*(shapes if attrs else shapes[:-1]), ShapeAttr(())]
            graph.update(node, attrs=attrs | {"_output_shapes": None})
            self._note(node, node.outputs[-1])


def _condition(build: Builder, check: Node) -> Value:
    """A bool of one element, which is true if the check passes."""
    x = check.inputs[0]
    if check.op == "Assert":
        return x
    if check.op in _LOOKUPS:  # it holds whatever was looked up, and no converter can tell
        rows = build.Reshape(check.output, [-1])
        return build.GreaterEqual(build.Sum(build.Cast(build.Equal(rows, rows), DstT=DType.int32), 0), 0)
    if check.op != "EnsureShape":
        x = x if x.dtype in (DType.float32, DType.float64) else build.Cast(x, DstT=DType.float32)
        return build.All(build.IsFinite(build.Reshape(x, [-1])), 0)
    # The sizes are followed by -1, so that another rank differs from the wanted one in some place.
    wanted = [*check.attrs["shape"].dims, -1]
    sizes = build.Slice(build.ConcatV2([build.Shape(x), [-1] * len(wanted)], 0), [0], [len(wanted)])
    least = np.array([0 if size is None else size for size in wanted], np.int32)
    most = np.array([2**31 - 1 if size is None else size for size in wanted], np.int32)
    return build.All(build.LogicalAnd(build.GreaterEqual(sizes, least), build.LessEqual(sizes, most)), 0)

"""What the passes on functions need to know about calls, and about the functions that must be left alone."""

from collections.abc import Iterable, Mapping, Sequence

from optihost import DType, Function, Graph, Node, Value
from optihost.kernels import CALLS, FORM, TRAITS

PLAIN_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
IFS = ("If", "StatelessIf")
CASES = ("Case", "StatelessCase")
WHILES = ("While", "StatelessWhile")
SWITCHES = ("Switch", "RefSwitch", "_SwitchN")

SMALL_CONSTANT = 128
"""A constant of at most this many bytes may be stored a second time, where it is used."""

# These have a function compiled, swapped for another implementation or run by tf.data, all as one unit.
_UNIT_MARKS = (
    *("_XlaMustCompile", "_XlaCompile", "jit_compile", "_noinline", "_tf_data_function"),
    *("api_implements", "_implements", "_reference"),
)
_STATEFUL_WITHOUT_MEMORY = ("Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2", "Timestamp", "SaveV2", "RestoreV2")


def calling_nodes(graph: Graph) -> list[Node]:
    """The nodes that name a function, in order."""
    order, tables = graph.order, graph.tables
    return [graph.node(row) for row in order[tables.forms[tables.nodes[order, FORM], TRAITS] & CALLS != 0].tolist()]


def users_by_function(graph: Graph) -> dict[str, list[Node]]:
    """For each function of the library, the nodes that name it."""
    users: dict[str, list[Node]] = {name: [] for name in graph.functions}
    for node in calling_nodes(graph):
        for name in dict.fromkeys(node.called_functions):
            if name in users:
                users[name].append(node)
    return users


def callees(node: Node) -> list[Function]:
    """What a call, an If, a Case or a While runs. Empty for any other node, and for one that does not fit its functions."""
    op, attrs, library = node.op, node.attrs, node.graph.functions
    if node.is_opaque:
        return []
    if op in library:
        names = [op]
    elif op in PLAIN_CALLS:
        names = [attrs["f"].name]
    elif op in IFS:
        names = [attrs["then_branch"].name, attrs["else_branch"].name]
    elif op in CASES:
        names = [branch.name for branch in attrs["branches"]]
    elif op in WHILES:
        names = [attrs["cond"].name, attrs["body"].name]
    else:
        return []
    if sorted(names) != sorted(node.called_functions) or not all(name in library for name in names):
        return []
    functions = [library[name] for name in names]
    given = [value.dtype for value in node.inputs[op in IFS + CASES :]]
    taken = [value.dtype for value in node.outputs]
    for index, function in enumerate(functions):
        signature = function.signature
        results = [result.dtype for result in signature.outputs]
        is_condition = op in WHILES and index == 0
        if signature.attr_types or (len(results) != 1 if is_condition else results != taken):
            return []
        if len(given) != len(signature.inputs) or any(
            argument.is_ref or dtype not in (argument.dtype, DType.unknown)
            for dtype, argument in zip(given, signature.inputs, strict=True)
        ):
            return []
    return functions


def is_unit(holder: Function | Node) -> bool:
    """Whether a function, or a call of one, is marked to be handled as a whole."""
    attrs = holder.attrs
    return any(attrs.get(mark) for mark in _UNIT_MARKS)


def is_stateful(node: Node) -> bool:
    """Whether TensorFlow runs this node in a function even if nothing uses it."""
    signature = node.graph.signature(node.op)
    return signature is None or signature.is_stateful


def upstream(roots: Iterable[Node]) -> set[Node]:
    """These nodes and all that they wait for."""
    found = set(roots)
    pending = list(found)
    while pending:
        node = pending.pop()
        for source in (*(value.node for value in node.inputs), *node.control_inputs):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def unlisted_effects(function: Function, nodes: Iterable[Node]) -> set[Node]:
    """The effects that no control result waits for. Whether they run depends on how the function is called.

    A call by op name runs them all, a PartitionedCall those that any result needs, and an If or a While that TensorFlow
    lowers only those that a used result needs. tf.function lists every effect, but older writers did not.
    """
    effects = {node for node in nodes if node.has_effects and not node.is_preserved and is_stateful(node)}
    return effects - upstream(function.control_results) if effects else effects


def has_memory(node: Node) -> bool:
    """Whether a node's kernel may remember something from run to run, which all calls of its function then share."""
    if not is_stateful(node) or node.op in _STATEFUL_WITHOUT_MEMORY or callees(node):
        return False
    attrs = node.attrs
    if "seed" in attrs:
        return bool(attrs["seed"] or attrs.get("seed2"))
    if "shared_name" in attrs:
        return not attrs["shared_name"]
    return node.graph.signature(node.op) is None or all(value.dtype is not DType.resource for value in node.inputs)


def waits_for(call: Node, values: Iterable[Value]) -> list[Node]:
    """The control inputs that stand for a call's own and for these of its inputs, as far as anyone could tell."""
    waits = call.control_inputs
    for value in dict.fromkeys(values):
        source = value.node
        if not source.is_guarded or value.is_fed:
            continue
        if source.op in SWITCHES:
            # A control edge from a Switch cannot say which branch it means.
            waits.append(call.graph.builder(call).Identity(value).node)
        elif source.has_effects or source.inputs or source.control_inputs:
            waits.append(source)
    return list(dict.fromkeys(waits))


def callers_first(calls: Mapping[str, Sequence[str]]) -> tuple[list[str], set[str]]:
    """All functions with callers before their callees, and the recursive ones, for which there is no such order."""
    callers: dict[str, list[str]] = {name: [] for name in calls}
    for name, called in calls.items():
        for callee in called:
            callers[callee].append(name)
    first = _peel(callers, calls)
    settled = set(first)
    last = [name for name in _peel(calls, callers) if name not in settled]
    settled.update(last)
    recursive = [name for name in calls if name not in settled]
    return [name for name in (*first, *recursive, *reversed(last)) if name], set(recursive)


def _peel(before: Mapping[str, Sequence[str]], after: Mapping[str, Sequence[str]]) -> list[str]:
    """A topological order of the names that no cycle comes before."""
    waiting = {name: len(others) for name, others in before.items()}
    order = [name for name, count in waiting.items() if not count]
    for name in order:
        for other in after[name]:
            waiting[other] -= 1
            if not waiting[other]:
                order.append(other)
    return order

"""What is done for a plugin's rule and not for a built-in's: its answers are checked and noted, and it cannot run away."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optihost.errors import EditError
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.results import Outputs
from optihost.kernels.tables import NODE_COUNT
from optihost.patterns.matching import matched_nodes

if TYPE_CHECKING:
    from optihost.patterns.rules import Proposal, Rule

_RETURNS = "Return what replaces the node, such as `x` or `build.Relu6(x)`, or None to leave it."

_ADVICE = {
    "'Size'": "That size is open: test for isinstance(size, int), or compute with build.Shape(x)[axis]",
    "'Node'": "A node's value is node.output",
    "'Value'": "`var.w` captures a value of the graph, `const.w` a constant's array, and `scalar.w` a number",
    "make a tensor of array([None": "For an open size, write -1 or x.shape[0]",
}

_BUILT_AS = {"Add": "AddV2", "Div": "RealDiv"} | dict.fromkeys(
    ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), "MatMul"
)
"""An operator in a pattern matches all of these, so a rule that builds another of them meets its own result."""


class Declined(NamedTuple):
    reason: str


def ask(rule: "Rule", root: Node, arguments: Iterable[Any]) -> Any:
    """Call a rule's function."""
    counter = root.graph._counter
    assert counter.tallies is not None
    edits = counter.total
    try:
        result = rule._function(*arguments)
    except (AttributeError, TypeError) as error:
        if advice := _advice(error):
            error.args = (f"{error}. {advice}",)
        raise
    if counter.total != edits:
        counter.tallies[rule.name].has_acted = True
    if result is None or type(result) is Declined:
        reason = "its function returned None" if result is None else str(result.reason)
        counter.tallies[rule.name].decline(reason, root.graph._place(root.row))
    elif type(result) is Outputs and [each.dtype for each in result] == [each.dtype for each in root.outputs]:
        return list(result) if len(rule._patterns) == 1 else result
    elif not isinstance(result, Value):
        _check_result(rule, root, result)
    return result


def _advice(error: AttributeError | TypeError) -> str | None:
    """What to write, if one of Python's own errors comes of taking a value, a node or a size for something else."""
    if isinstance(error, AttributeError):
        name = str(error.name)
        if isinstance(error.obj, Value) and hasattr(Node, name):
            return f"Write x.node.{name}"
        if isinstance(error.obj, Node) and hasattr(Value, name):
            return f"Write node.output.{name}"
        is_for_arrays = isinstance(error.obj, Value) and (name == "numpy" or hasattr(np.ndarray, name))
        return _ADVICE["'Value'"] if is_for_arrays else None
    return next((advice for word, advice in _ADVICE.items() if word in str(error)), None)


def _check_result(rule: "Rule", root: Node, result: Any) -> None:
    if isinstance(result, tuple | list):
        if len(rule._patterns) == 1 and len(result) > len(root.outputs):
            raise EditError(
                f"rule {rule.name!r} returned {len(result)} values, and a {root.op} has {len(root.outputs)}. "
                "For a constant, return a NumPy array."
            )
        for each in result:
            if each is not None and not isinstance(each, tuple | list):
                _check_result(rule, root, each)
    elif isinstance(result, str):
        raise EditError(f"rule {rule.name!r} returned a string. To give a reason, return decline({result!r}).")
    elif isinstance(result, bool) or (isinstance(result, np.bool_) and root.output.dtype.name != "bool"):
        raise EditError(f"rule {rule.name!r} returned {result}. {_RETURNS}")
    elif not isinstance(result, Value | Node | np.ndarray | np.generic):
        if isinstance(result, int | float):
            advice = f"For a constant, return an array of the node's shape, or build.Fill(x.shape, {result!r})."
            raise EditError(f"rule {rule.name!r} returned the number {result!r}. {advice}")
        raise EditError(f"rule {rule.name!r} returned an object of type {type(result).__name__}. {_RETURNS}")


def fire(rule: "Rule", proposal: "Proposal") -> bool:
    """Put a proposal in place, unless the rule has fired there on the same ops and inputs, but for their constants.

    That is its own result, and each further time would change the constants again.
    """
    root = proposal.roots[0]
    graph, counter = root.graph, root.graph._counter
    assert counter.tallies is not None and counter.warn is not None
    # The sweep shows a rule that changes values its own result only if that has fewer nodes.
    if not rule._same_values or (matched := site_of(proposal)) is None:
        return rule._commit(proposal)
    stopped = counter.tallies[rule.name].stopped
    site = (rule, root.row, *matched)
    if site in counter.sites or (stopped and graph._place(root.row) in stopped):
        if not stopped:
            counter.warn(
                f"rule {rule.name!r} would keep firing at {root.name!r}, and was stopped. If it changes what the graph "
                "computes, give it same_values=False. Otherwise have it do all of its work at once, "
                "and return None for its own result."
            )
        stopped.add(graph._place(root.row))
        return False
    if has_fired := rule._commit(proposal):
        counter.sites.add(site)
    return has_fired


def site_of(proposal: "Proposal") -> tuple[tuple[str, ...], frozenset[tuple[int, int]]] | None:
    """The ops of a match, and the outputs that it reads which are not constants.

    None if the replacement has fewer inputs or axes than the match. That cannot go on for ever.
    """
    nodes, graph = matched_nodes(proposal.found), proposal.build.graph
    rows = range(proposal.build._first_row, graph._store.view.counts[NODE_COUNT])
    built = [node for row in rows if (node := Node(graph, row)).is_alive and node.op != "Const"]
    if _kinds(built) == _kinds(nodes) and _extent(built) < _extent(nodes):
        return None
    read = (value for node in nodes for value in node.inputs if value.node not in nodes and value.node.op != "Const")
    return _kinds(nodes), frozenset((each.node.row, each.port) for each in read)


def _kinds(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted(_BUILT_AS.get(node.op, node.op) for node in nodes))


def _extent(nodes: Iterable[Node]) -> int:
    """How many inputs these nodes have. A list of integers counts by its length, and weights do not."""
    inputs = [value.tensor for node in nodes for value in node.inputs]
    return len(inputs) + sum(each.size for each in inputs if each and each.dtype.is_integer and len(each.shape) == 1)

"""What is done for a plugin's rule and not for a built-in's: its answers are checked and noted, and it cannot run away."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optihost.errors import EditError
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.results import Outputs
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
    if not rule._same_values:  # the sweep shows such a rule its own result only if that has fewer nodes
        return rule._commit(proposal)
    stopped = counter.tallies[rule.name].stopped
    site = (rule, root.row, *site_of(proposal))
    if site in counter.sites or (stopped and graph._place(root.row) in stopped):
        if not stopped:
            counter.warn(
                f"rule {rule.name!r} would keep firing at {root.name!r}, and was stopped. If it changes what the graph "
                "computes, give it same_values=False. Otherwise have it return None for its own result."
            )
        stopped.add(graph._place(root.row))
        return False
    if has_fired := rule._commit(proposal):
        counter.sites.add(site)
    return has_fired


def site_of(proposal: "Proposal") -> tuple[tuple[str, ...], frozenset[tuple[int, int]]]:
    """The ops of a match, and the outputs that it reads which are not constants."""
    nodes = matched_nodes(proposal.found)
    read = (value for node in nodes for value in node.inputs if value.node not in nodes and value.node.op != "Const")
    return tuple(sorted(node.op for node in nodes)), frozenset((each.node.row, each.port) for each in read)

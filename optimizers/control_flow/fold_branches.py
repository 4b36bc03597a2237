"""Keep only the branch that a known predicate takes, in If, in Case, and between Switch and Merge.

A predicate is known if it follows from constants, perhaps through `--input-value` or the branches before it, or if an
enclosing branch has decided it.
An If or a Case becomes a call, which `inline_functions` then removes. A node in a dead branch stays if it is fetched.
Constants on their way into a branch that stays lose their Switches, so that folding can reach them.

Before:
    x = Placeholder(dtype=float32)
    gate = Switch(x, bool[]{true})
    if_false = Exp(gate)
    if_true = Tanh(gate:1)
    either = Merge(if_false, if_true)
    y = Neg(either)
After:
    x = Placeholder(dtype=float32)
    if_true = Tanh(x)
    y = Neg(if_true)
"""

from optihost import Call, Effects, Function, FunctionRef, Graph, Item, Preference, Trait, ops_with

from ._predicates import Predicates
from ._switches import fold_switches


def optihost_optimize(graph: Graph, item: Item) -> None:
    fold_switches(graph, may_reshape=not item.trainable and not item.profile.wants(Preference.EXPORTED_CONTROL_FLOW))
    if nodes := graph.nodes(*ops_with(Trait.CONDITIONAL)):
        predicates, calls = Predicates(graph), (node.call for node in nodes)
        selected = [(call, predicates.scalar(call.selector)) for call in calls if call and call.selector]
        if decided := [(call, call.branch(number)) for call, number in selected if number is not None]:
            effects = graph.effects
            for call, branch in [each for each in decided if _runs_alike(*each, effects)]:
                _call_branch(graph, call, branch)


def _runs_alike(call: Call, branch: Function, effects: Effects) -> bool:
    """Whether a plain call of the branch has just the effects that it has now."""
    if not (unlisted := effects.unlisted(branch)):
        return True
    is_lowered = call.node.attrs.get("_lower_using_switch_merge")
    pairs = zip(branch.result_nodes, call.node.outputs, strict=True)
    needed = branch.graph.upstream(
        result for result, value in pairs if not is_lowered or value.users or value.is_fetched
    )
    return all(node in needed for node in unlisted)


def _call_branch(graph: Graph, call: Call, branch: Function) -> None:
    node, old = call.node, call.node.attrs
    attrs = {name: old[name] for name in node.stored_attrs if name.startswith("_Xla") or name in ("Tin", "Tout")}
    if read_only := old.get("_read_only_resource_inputs"):
        attrs["_read_only_resource_inputs"] = [position - 1 for position in read_only]
    op = "StatefulPartitionedCall" if node.is_stateful else "PartitionedCall"
    graph.become(node, op, [call.arguments], rule="constant_branch", f=FunctionRef(branch.name), **attrs)

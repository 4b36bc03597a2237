"""Keep only the branch that a known predicate takes, in If, in Case, and between Switch and Merge.

A predicate is known if it is constant, perhaps through `--input-value`, or if an enclosing branch has decided it.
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

from optihost import DType, Graph, Item, Node, Preference

from ..functions._calls import CASES, IFS, callees, unlisted_effects, upstream, waits_for
from ..functions._trimming import READ_ONLY
from ..schedule import scheduled
from ._switches import fold_switches, truth

_FLOATS = (DType.float16, DType.float32, DType.float64)


optihost_describe = scheduled(__name__)


def optihost_optimize(graph: Graph, item: Item) -> None:
    fold_switches(graph, may_reshape=not item.trainable and not item.profile.wants(Preference.EXPORTED_CONTROL_FLOW))
    if graph.functions:
        choices = [(node, _choice(node)) for node in graph.nodes(*IFS, *CASES) if callees(node)]
        for node, index in [(node, index) for node, index in choices if index is not None and _runs_alike(node, index)]:
            _call_branch(graph, node, index)


def _runs_alike(node: Node, index: int) -> bool:
    """Whether a call of the branch has just the effects that it has now."""
    branch = callees(node)[index]
    unlisted = unlisted_effects(branch, branch.nodes())
    is_lowered = node.attrs.get("_lower_using_switch_merge")
    needed = [
        result.node
        for result, value in zip(branch.results, node.outputs, strict=True)
        if not is_lowered or value.users or value.is_fetched
    ]
    return not unlisted or upstream(needed).issuperset(unlisted)


def _choice(node: Node) -> int | None:
    """The position among `callees` of the branch that is always taken."""
    selector = node.inputs[0]
    value = truth(selector)
    if node.op in CASES:
        last = len(node.attrs["branches"]) - 1
        return None if value is None else value if 0 <= value <= last else last
    if selector.dtype in _FLOATS and selector.shape == () and (number := selector.constant) is not None:
        value = int(number != 0)
    return None if value is None else int(not value)


def _call_branch(graph: Graph, node: Node, index: int) -> None:
    old, (selector, *inputs) = node.attrs, node.inputs
    attrs = {name: None for name in node.stored_attrs if not name.startswith("_Xla")} | {
        "f": old["branches"][index] if node.op in CASES else old[("then_branch", "else_branch")[index]],
        "Tin": old["Tin"],
        "Tout": old["Tout"],
    }
    if old.get(READ_ONLY):
        attrs[READ_ONLY] = [position - 1 for position in old[READ_ONLY]]
    op = "PartitionedCall" if node.op.startswith("Stateless") else "StatefulPartitionedCall"
    with graph.rewrite("constant_branch", node) as allowed:
        if allowed:
            after = waits_for(node, [selector])
            graph.update(node, op=op, inputs=inputs, control_inputs=after, attrs=attrs, same_values=True)

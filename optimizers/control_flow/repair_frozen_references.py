"""Make a graph importable in which TensorFlow's freezer left constants where ops need v1 variables.

RefSwitch and its kin become the same ops on values. An assignment becomes the arithmetic that gives its result, and
stores nothing. No graph that TensorFlow can import is changed.

Before:
    x = Placeholder(dtype=float32)
    training = Placeholder(dtype=bool)
    gate = RefSwitch(float32[]{1.0}, training)
    y = AssignSub(gate:1, x)
After:
    x = Placeholder(dtype=float32)
    training = Placeholder(dtype=bool)
    gate = Switch(float32[]{1.0}, training)
    y = Sub(gate:1, x)
"""

from optihost import Graph, Item, Node

_ON_VALUES = {
    **{f"Ref{op}": op for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration", "Identity")},
    "Assign": "Identity",
    "AssignAdd": "Add",
    "AssignSub": "Sub",
}


def optihost_optimize(graph: Graph, item: Item) -> None:
    repaired = set[Node]()
    for node in graph.nodes(*_ON_VALUES):
        inputs = node.inputs
        sources = inputs if node.op == "RefMerge" else inputs[:1]
        if any(value.node.tensor is not None or value.node in repaired for value in sources):
            with graph.edit("frozen_reference", node, same_values=False) as edit:
                attrs = dict.fromkeys(("use_locking", "validate_shape"))
                edit.change(node, op=_ON_VALUES[node.op], inputs=inputs[node.op == "Assign" :], attrs=attrs)
            if edit.done:
                repaired.add(node)
    if repaired:
        item.note(
            f"Repaired {len(repaired)} ops that took a frozen variable by reference. They no longer store anything."
        )

"""Repair a graph in which TensorFlow's freezer left a constant where an op needs a variable, so that it can be imported.

Such an op gives the value that the variable would have had after it, and writes nothing.

Before:
    x = Placeholder(dtype=float32)
    mean = Const(0.5)
    y = AssignSub(mean, x)
After:
    x = Placeholder(dtype=float32)
    mean = Const(0.5)
    y = Sub(mean, x)
"""

from optihost import Graph, Item

from ..schedule import scheduled

optihost_describe = scheduled(__name__)

_WITHOUT_A_VARIABLE = {
    **{f"Ref{op}": op for op in ("Switch", "Identity", "Enter", "Exit", "Merge", "NextIteration")},
    "AssignSub": "Sub",
    "AssignAdd": "Add",
    "Assign": "Identity",
}


def optihost_optimize(graph: Graph, item: Item) -> None:
    for node in graph.nodes(*_WITHOUT_A_VARIABLE):
        source = node.inputs[0].node if node.inputs else node
        if source.gives_reference or graph.signature(source.op) is None:
            continue
        inputs = node.inputs[1:] if node.op == "Assign" else node.inputs
        dropped = dict.fromkeys(("use_locking", "validate_shape"))
        if node.op.startswith("Assign"):
            item.note("Repaired the updates of variables that had been frozen. They now write nothing.")
        graph.update(node, op=_WITHOUT_A_VARIABLE[node.op], inputs=inputs, attrs=dropped, rule="no_variable")

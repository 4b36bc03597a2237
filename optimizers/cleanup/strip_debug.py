"""Remove assertions, numeric checks and printing. The model then no longer raises where they would have.

Before:
    x = Placeholder(dtype=float32)
    checked = CheckNumerics(x, message="x")
    y = Tanh(checked)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

from optihost import Graph, Trait, ops_with


def optihost_optimize(graph: Graph) -> None:
    for node in graph.nodes(*ops_with(Trait.DEBUG), "Assert", "PrintV2"):
        handed_on = node.inputs[:1] if node.has(Trait.DEBUG) else []
        reads_variable = any(value.node.gives_reference for value in handed_on)
        if not graph.replace(node, handed_on, rule="debug_op") and reads_variable and not node.is_preserved:
            # The editor keeps whatever reads a v1 variable, and an Identity reads it at the same moment.
            with graph.edit("debug_op", node) as edit:
                edit.forward(node, handed_on[0])

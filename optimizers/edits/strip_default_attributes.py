"""Leave out the attributes that hold their defaults, for older readers that reject an attribute that they do not know.

Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, x, transpose_b=true, grad_a=false, grad_b=false)
After:
    x = Placeholder(dtype=float32)
    y = MatMul(x, x, transpose_b=true)
"""

from optihost import Graph

from ._attributes import editable


def optihost_optimize(graph: Graph) -> None:
    for op in sorted(graph.op_counts().keys() - graph.functions.keys()):
        signature = graph.signature(op)
        defaults = signature.defaults if signature else {}
        for node in editable(graph, op) if defaults else ():
            if idle := [name for name in node.stored_attrs if name in defaults and node.attrs[name] == defaults[name]]:
                graph.update(node, attrs=dict.fromkeys(idle), rule="default_attribute", same_values=True)

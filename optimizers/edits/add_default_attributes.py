"""Write out the attributes that nodes leave to their defaults, for readers that do not know the defaults.

Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, x)
After:
    x = Placeholder(dtype=float32)
    y = MatMul(x, x, transpose_a=false, transpose_b=false, grad_a=false, grad_b=false)
"""

from optihost import Graph

from ._attributes import editable, has_attr


def optihost_optimize(graph: Graph) -> None:
    for op in graph.op_counts():
        signature = graph.signature(op)
        declared = signature.proto.attr if signature else ()
        defaults = {attr.name: attr.default_value for attr in declared if attr.HasField("default_value")}
        for node in editable(graph, op) if defaults else ():
            if missing := {name: value for name, value in defaults.items() if not has_attr(node, name)}:
                graph.update(node, attrs=missing, rule="default_attribute", same_values=True)

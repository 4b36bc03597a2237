"""Remove an attribute from the nodes that have it.

Flags: --set remove_attribute.attribute_name=grad_a
Before:
    x = Placeholder(dtype=float32)
    y = MatMul(x, x, grad_a=false)
After:
    x = Placeholder(dtype=float32)
    y = MatMul(x, x)
"""

from dataclasses import dataclass

from optihost import Graph, Item
from optihost.kernels import EMPTY, FIRST_COLOCATION, HINTS, NONE

from ._attributes import NOT_STORED, check_attrs, editable, has_attr, require, warn_of_default


@dataclass(frozen=True)
class Options:
    attribute_name: str = ""
    """The attribute to remove."""
    op_name: str = ""
    """Remove it only from nodes with this op."""
    check: bool = True
    """Refuse to leave a node invalid. Turn this off if a later step repairs it."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    require(options, "attribute_name")
    name = options.attribute_name
    if name in NOT_STORED:
        rows = graph.rows(options.op_name) if options.op_name else graph.rows()
        column, absent = (FIRST_COLOCATION, NONE) if name == "_class" else (HINTS, EMPTY)
        for row in rows[graph.tables.nodes[rows, column] != absent].tolist():
            graph.update(graph.node(row), attrs={name: None}, rule="attribute", same_values=True)
        return
    for node in editable(graph, options.op_name):
        if has_attr(node, name):
            warn_of_default(node, name, item)
            graph.update(node, attrs={name: None}, rule="attribute")
            if options.check:
                check_attrs(node, item)

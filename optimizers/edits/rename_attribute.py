"""Give an attribute another name.

Flags: --set rename_attribute.old_attribute_name=slope --set rename_attribute.new_attribute_name=alpha
Before:
    x = Placeholder(dtype=float32)
    y = LeakyRelu(x, slope=0.5)
After:
    x = Placeholder(dtype=float32)
    y = LeakyRelu(x, alpha=0.5)
"""

from dataclasses import dataclass

from optihost import Graph, InputError, Item

from ._attributes import NOT_STORED, check_attrs, editable, has_attr, require, warn_of_default


@dataclass(frozen=True)
class Options:
    old_attribute_name: str = ""
    """The name that the attribute has."""
    new_attribute_name: str = ""
    """The name to give it."""
    op_name: str = ""
    """Rename it only in nodes with this op."""
    check: bool = True
    """Refuse to leave a node invalid. Turn this off if a later step repairs it."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    require(options, "old_attribute_name", "new_attribute_name")
    old, new = options.old_attribute_name, options.new_attribute_name
    if old in NOT_STORED or new in NOT_STORED:
        raise InputError(f"{' and '.join(NOT_STORED)} can be removed, but not renamed")
    for node in editable(graph, options.op_name):
        if old != new and has_attr(node, old):
            if node.op == "Const" and "value" in (old, new):
                raise InputError(f"it would leave {node.name!r} invalid: a Const's tensor must be its 'value'")
            warn_of_default(node, old, item)
            graph.update(node, attrs={old: None, new: node.stored_attrs[old]}, rule="attribute")
            if options.check:
                check_attrs(node, item)

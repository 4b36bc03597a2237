"""Change one op into another in every node.

Flags: --set rename_op.old_op_name=AddV2 --set rename_op.new_op_name=Add
Before:
    x = Placeholder(dtype=float32)
    y = AddV2(x, x)
After:
    x = Placeholder(dtype=float32)
    y = Add(x, x)
"""

from dataclasses import dataclass

from optihost import Graph, InputError, Item

from ._attributes import check_attrs, editable, require


@dataclass(frozen=True)
class Options:
    old_op_name: str = ""
    """The op to replace."""
    new_op_name: str = ""
    """The op to put in its place, with the same inputs and attributes."""
    check: bool = True
    """Refuse to leave a node invalid. Turn this off if a later step repairs it."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    require(options, "old_op_name", "new_op_name")
    op, signature = options.new_op_name, graph.signature(options.new_op_name)
    is_fixed = signature and not any(each.number_attr or each.type_list_attr for each in signature.inputs)
    for node in editable(graph, options.old_op_name):
        if signature is None:
            item.warn(f"TensorFlow has no op {op!r}, so the result loads only where that is a custom op")
        elif is_fixed and len(signature.inputs) != len(node.inputs):
            raise InputError(
                f"it would leave {node.name!r} invalid: that has {len(node.inputs)} inputs, "
                f"and {op} takes {len(signature.inputs)}"
            )
        graph.update(node, op=op, rule="op")
        if options.check:
            check_attrs(node, item)

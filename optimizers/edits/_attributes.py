"""What the optimizers that edit ops and attributes share: finding nodes, and checking what they become."""

from optihost import Graph, InputError, Item, Node
from optihost.kernels import FLAGS, SEALED

NOT_STORED = ("_class", "_output_shapes")


def editable(graph: Graph, op: str = "") -> list[Node]:
    """The nodes with this op, or all, apart from those of generic functions."""
    rows = graph.rows(op) if op else graph.rows()
    return [graph.node(row) for row in rows[graph.tables.nodes[rows, FLAGS] & SEALED == 0].tolist()]


def has_attr(node: Node, attr: str) -> bool:
    return attr in node.stored_attrs or (attr == "value" and node.tensor is not None)


def require(options: object, *names: str) -> None:
    for name in names:
        if not getattr(options, name):
            raise InputError(f"it needs the argument {name}")


def check_attrs(node: Node, item: Item) -> None:
    """Raise if TensorFlow would refuse the node's attributes."""
    signature = node.graph.signature(node.op)
    if signature is None:
        return
    for attr in signature.proto.attr:
        if not has_attr(node, attr.name) and attr.name not in signature.defaults:
            raise InputError(f"it would leave {node.name!r} invalid: {node.op} needs the attribute {attr.name!r}")
        allowed = attr.allowed_values.list.type
        if attr.type == "type" and allowed and node.attrs[attr.name] not in list(allowed):
            raise InputError(
                f"it would leave {node.name!r} invalid: {node.op} cannot have {attr.name}={node.attrs[attr.name]}"
            )
    for name in sorted(node.stored_attrs):
        if name not in signature.attr_types and not name.startswith("_"):
            item.warn(f"{node.op} nodes have the attribute {name!r}, which TensorFlow does not know for that op")


def warn_of_default(node: Node, attr: str, item: Item) -> None:
    signature = node.graph.signature(node.op)
    if signature and attr in signature.defaults and node.attrs[attr] != signature.defaults[attr]:
        item.warn(f"{node.op} nodes lose a value of {attr!r} that is not the default, which may change the results")

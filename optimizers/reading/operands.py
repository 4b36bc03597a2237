"""What rules of several subjects ask about an operand: its type, its flags, and what it costs to change."""

from optihost import Array, DType, Edit, Node, ShapeAttr, Trait, Value
from optihost.kernels import BYTES, TENSOR

SMALL = 16
"""The most elements of a constant that a rule may copy while the original stays. Removing one node pays for that."""

SMALL_CONSTANT = 128
"""A constant of at most this many bytes may be stored a second time, where it is used."""

_WORTH_SHARING = 1 << 16

OPPOSITES = {"Less": "GreaterEqual", "LessEqual": "Greater", "Greater": "LessEqual", "GreaterEqual": "Less"}
"""The comparison that holds when another does not, unless an operand is NaN."""


def floats(dtype: DType | None) -> bool:
    """For a pattern's `T=floats`."""
    return dtype is not None and dtype.is_float


def integers(dtype: DType | None) -> bool:
    return dtype is not None and dtype.is_integer


def is_real(value: Value) -> bool:
    """Whether it holds floats or integers. Few identities hold for complex numbers, where inf * 1 has a NaN part."""
    return value.dtype.is_float or value.dtype.is_integer


def is_complex(value: Value) -> bool:
    return value.dtype in (DType.complex64, DType.complex128)


def shape_attr(value: Value) -> ShapeAttr:
    """As much of its inferred shape as an attribute can state."""
    shape = value.shape
    return ShapeAttr(None if shape is None else tuple(size if isinstance(size, int) else None for size in shape))


def is_replaceable(constant: Value) -> bool:
    """Whether a changed copy of a constant leaves the file no larger."""
    return constant.tensor is not None and (constant.node.use_count == 1 or constant.tensor.size <= SMALL)


def transpose_flags(product: Node) -> tuple[str, str]:
    """The attributes that transpose the operands of a matrix product."""
    return ("adj_x", "adj_y") if "adj_x" in product.attrs else ("transpose_a", "transpose_b")


def rounds_by_position(node: Node) -> bool:
    """Whether TensorFlow's vector code, and the scalar code that takes a tensor's last elements, may round differently."""
    if is_complex(node.output):
        return node.has(Trait.UNARY | Trait.BINARY) and node.op not in ("Add", "AddV2", "Sub", "Neg", "Cast")
    return node.has(Trait.APPROXIMATE)


def raises_for_some_values(node: Node) -> bool:
    """Whether an elementwise op raises though its shapes fit, as parsing a number and an integer division or power do."""
    is_division = node.has(Trait.BINARY) and node.output.dtype.is_integer and not node.has(Trait.COMMUTATIVE)
    return node.has(Trait.CAN_RAISE) and (is_division or node.has(Trait.UNARY))


def sole_user(node: Node) -> Node | None:
    """The one node that reads this one, provided that nobody else can see its value."""
    return node.users[0] if node.use_count == 1 and not node.is_preserved else None


def replace_chain(edit: Edit, chain: list[Node], result: Value) -> None:
    """Replace the last node of a chain by new nodes that do the work of all of it, with its checks."""
    root = chain[-1]
    if root.control_users or (root.function and root.is_preserved):
        # A plain replacement would keep the chain running, as a check that those come after.
        edit.forward(root, result, instead_of=chain)
    else:
        edit.replace(root, result)


def own_weights(value: Value) -> Array | None:
    """Constant float32 weights that can be written another way without growing the file."""
    if value.tensor is None or value.node.use_count != 1 or value.tensor.stored_bytes < 4 * value.tensor.size:
        return None
    return None if is_read_otherwise(value) else value.constant


def is_read_otherwise(weights: Value) -> bool:
    """Whether another function reads a copy of these weights with other ops, as a second signature may.

    Equal copies are stored once in the end. They stay equal only if each is rewritten the same way, or none is.
    """
    if not (copies := copies_of(weights)):
        return False
    ops = {user.op for user in weights.users}
    return any(user.op not in ops for node in copies for user in node.users)


def copies_of(weights: Value) -> list[Node]:
    """The other constants with these weights, if they are large and the graph has functions."""
    graph, tensor = weights.node.graph, weights.tensor
    if tensor is None or not is_large(weights) or not graph.functions:
        return []
    rows, tables = graph.rows("Const"), graph.tables
    alike = rows[tables.tensors[tables.nodes[rows, TENSOR], BYTES] == tensor.stored_bytes]
    return [node for node in map(graph.node, alike.tolist()) if node != weights.node and node.tensor == tensor]


def is_large(weights: Value) -> bool:
    """Whether storing these weights twice would do harm."""
    return weights.tensor is not None and weights.tensor.stored_bytes >= _WORTH_SHARING

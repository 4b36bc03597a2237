"""Remove, merge and move transposes, and let a matrix product do them with its flags.

A transpose moves through elementwise ops, pads and concats only where that leaves fewer nodes. It passes
functions such as Tanh only with `--fast-math`, because their last bit depends on where an element stands.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 3>)
    first = Transpose(x, [0, 3, 1, 2])
    active = Relu(first)
    last = Transpose(active, [0, 2, 3, 1])
    y = Softmax(last)
After:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 3>)
    active = Relu(x)
    y = Softmax(active)
"""

from typing import Any

from optihost import Builder, Equation, Graph, Item, Node, Preference, Trait, Value, op_info, ops_with
from optihost.patterns import op, rule, rules, var

from ..reading.operands import SMALL, is_complex, transpose_flags
from ._permutations import compose, invert, is_identity, permutation
from ._transposed_regions import move_transposes

transpose = op(Trait.TRANSPOSE)
_inner = transpose(var.x, var._).shared().named("inner")


def _conjugates(node: Node) -> bool:
    return node.op == "ConjugateTranspose" and is_complex(node.output)


def _keeps_order(node: Node) -> bool:
    """Whether a transpose moves only axes of size 1, and so leaves the elements where they are."""
    perm, shape = permutation(node), node.inputs[0].shape
    if perm is None or shape is None or len(shape) != len(perm) or _conjugates(node):
        return False
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


@rule(transpose(var.x, var._), local="shapes")
def identity_transpose(root: Node, x: Value) -> Value | None:
    perm, shape = permutation(root), x.shape
    if perm is None or shape is None or not _keeps_order(root):
        return None
    return x if all(shape[axis] == 1 == shape[place] for place, axis in enumerate(perm) if place != axis) else None


@rule(transpose(_inner, var.order))
def merge_transposes(build: Builder, root: Node, inner: Node, x: Value, order: Value) -> Value | None:
    first, second = permutation(inner), permutation(root)
    if first is None or second is None or len(first) != len(second):
        return None
    perm = compose(first, second)
    if _conjugates(root) != _conjugates(inner):
        return build.ConjugateTranspose(x, list(perm)) if inner.is_private else None
    if is_identity(perm) and x.fact.rank == len(perm):
        return x
    # Where the first one stays, the second only trades its constant for another.
    goes = (
        not inner.is_preserved and inner.use_count <= SMALL and all(user.has(Trait.TRANSPOSE) for user in inner.users)
    )
    return build.Transpose(x, list(perm)) if goes or order.node.use_count == 1 else None


@rule(transpose(op.Conj(var.x), var._).named("inner") | op.Conj(transpose(var.x, var._).named("inner")))
def conjugate_transpose(build: Builder, inner: Node, x: Value) -> Node | None:
    if not is_complex(x):
        return None
    return build.node("Transpose" if _conjugates(inner) else "ConjugateTranspose", x, inner.inputs[1])


@rule(op.Reshape(_inner, var.shape))
def reshape_of_transpose(build: Builder, root: Node, inner: Node, x: Value, shape: Value) -> Node | None:
    return build.copy(root, [x, shape]) if _keeps_order(inner) else None


@rule(transpose(op(Trait.RESHAPE)(...).named("reshape"), var._))
def transpose_of_reshape(build: Builder, root: Node, reshape: Node) -> Value | None:
    shape = root.output.shape
    if shape is None or not _keeps_order(root):
        return None
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if sizes.count(-1) > 1 or 0 in sizes or max(sizes, default=0) >= 2**31:
        return None
    # The old shape may have been a check on the number of elements, which a -1 would give up.
    is_checked = (
        reshape.inputs[1].constant is None if reshape.op == "Reshape" else reshape.op == "Squeeze" and reshape.can_raise
    )
    if -1 in sizes and is_checked:
        return None
    return build.Reshape(reshape.inputs[0], sizes)


def _is_flag(node: Node, product: Node) -> bool:
    """Whether a transpose does what a flag of this product does. Those of a batched product also conjugate."""
    perm = permutation(node)
    if perm is None or len(perm) < 2 or perm != (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2):
        return False
    if product.op != "MatMul":
        return node.inputs[0].fact.rank == len(perm) and _conjugates(node) == is_complex(node.output)
    return len(perm) == 2 and not _conjugates(node)


_product = op(Trait.PRODUCT)


@rule(_product(_inner, var._).either_way())
def transposed_factor(build: Builder, root: Node, inner: Node, x: Value) -> Node | None:
    if not _is_flag(inner, root):
        return None
    pairs = zip(transpose_flags(root), root.inputs, strict=True)
    flags: dict[str, Any] = {flag: root.attrs[flag] != (factor.node == inner) for flag, factor in pairs}
    return build.copy(root, [x if factor.node == inner else factor for factor in root.inputs], **flags)


@rule(transpose(_product(var.a, var.b).named("product"), var._))
def transposed_product(build: Builder, root: Node, item: Item, product: Node, a: Value, b: Value) -> Node | None:
    """Weights stay on the right, where converters and kernels look for them. TFLite has no flag for the left."""
    if (
        not _is_flag(root, product)
        or b.tensor is not None
        or a.dtype is not b.dtype
        or item.profile.wants(Preference.PLAIN_PRODUCTS)
    ):
        return None
    left, right = transpose_flags(product)
    flags: dict[str, Any] = {left: not product.attrs[right], right: not product.attrs[left]}
    return build.copy(product, [b, a], **flags)


def _takes_transposes(node: Node, item: Item) -> bool:
    """Whether it is an Einsum whose labels may change places. In a half type, the order of its sums matters too much."""
    if node.op != "Einsum" or not node.is_pure or item.profile.wants(Preference.PLAIN_PRODUCTS):
        return False
    terms = Equation.of(node.attrs)
    return bool(terms) and "." not in "".join(terms) and node.output.dtype not in op_info("Einsum").imprecise_types


def _relabelled(einsum: Node, position: int, transpose: Node, item: Item) -> str | None:
    """An Einsum's equation if it does a transpose itself: that of an operand, or at position -1 that of its result."""
    perm = None if _conjugates(transpose) or not _takes_transposes(einsum, item) else permutation(transpose)
    terms = list(Equation.of(einsum.attrs))
    if perm is None or len(terms) != len(einsum.inputs) + 1 or len(terms[position]) != len(perm):
        return None
    terms[position] = "".join(terms[position][axis] for axis in (perm if position < 0 else invert(perm)))
    return str(Equation(terms))


@rule(op.Einsum(_inner, ...) | op.Einsum(var._, _inner))
def transposed_einsum_operand(build: Builder, root: Node, item: Item, inner: Node, x: Value) -> Node | None:
    inputs = root.inputs
    inputs[position := inputs.index(inner.output)] = x
    equation = _relabelled(root, position, inner, item)
    return None if equation is None else build.copy(root, inputs, equation=equation)


@rule(transpose(op.Einsum(...).named("einsum"), var._))
def transposed_einsum(build: Builder, root: Node, item: Item, einsum: Node) -> Node | None:
    equation = _relabelled(einsum, -1, root, item)
    return None if equation is None else build.copy(einsum, einsum.inputs, equation=equation)


_apply_rules = rules(
    *(identity_transpose, merge_transposes, conjugate_transpose, reshape_of_transpose, transpose_of_reshape),
    *(transposed_factor, transposed_product, transposed_einsum_operand, transposed_einsum),
)


def optihost_optimize(graph: Graph, item: Item) -> None:
    if len(graph.rows(*ops_with(Trait.TRANSPOSE))):
        _apply_rules(graph, item, None)
        if move_transposes(graph, lambda node: _takes_transposes(node, item), exact=not item.fast_math):
            _apply_rules(graph, item, None)

"""Collapse shape arithmetic, and merge or drop reshapes, even where sizes such as the batch are unknown.

This includes the scaffolding that `tensordot` puts around the product in a Dense layer of three or more dimensions.
A size that is read from many tensors is read once.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2, 3>)
    shape = Shape(x)
    batch = StridedSlice(shape, [0], [1], [1], shrink_axis_mask=1)
    flat = Pack(batch, 6)
    y = Reshape(x, flat)
After:
    x = Placeholder(dtype=float32, shape=<?, 2, 3>)
    flat = Const(int32[2]{-1, 6})
    y = Reshape(x, flat)
"""

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, Preference, Size, Trait, Value, op_info, shapes
from optihost.patterns import op, rule, rules, var

from ._sizes import ARITHMETIC, merge_equal_sizes

_SHAPE_ARITHMETIC = op(*(name for name in ARITHMETIC if name != "GatherV2"), "Squeeze", "Reshape")
_LEADING_AXES = "abcdefgh"
_SEARCHED_NODES = 24
_MAX_UNIFORM = 1 << 22


@rule(op("Reshape", "Squeeze")(var.x, ...), local="shapes")
def reshape_to_same(root: Node, x: Value) -> Value | None:
    """A reshape to the shape that a tensor already has does nothing."""
    return x if _restores(x, root) else None


def _restores(x: Value, reshape: Node) -> bool:
    return shapes.same(x, reshape.output) and _cannot_fail(reshape)


def _cannot_fail(reshape: Node) -> bool:
    """Inference solves for a size that it does not know, on the grounds that any other would raise. So that one may."""
    return reshape.op != "Reshape" or None not in (reshape.inputs[1].fact.elements or (None,)) or not reshape.can_raise


@rule(op(Trait.REDUCTION)(var.x, var.axes), local="shapes")
def reduce_nothing(root: Node, x: Value, axes: Value) -> Value | None:
    """A reduction over no axes does nothing, nor does one over axes of size one that it keeps."""
    listed = [shapes.axis(axis, x.fact.rank) for axis in axes.fact.ints or [None]]
    ones = {axis for axis, size in enumerate(x.shape or ()) if size == 1 and root.attrs["keep_dims"]}
    return x if axes.shape == (0,) or (len(set(listed)) == len(listed) and ones.issuperset(listed)) else None


@rule(
    op.Reshape(op.Sum(var.x, op.BroadcastGradientArgs(var.shape, var._).shared()), var.shape)
    | op.Reshape(op.Sum(var.x, op.BroadcastGradientArgs(var._, var.shape).shared()[1]), var.shape)
)
def unbroadcast_nothing(x: Value, shape: Value) -> Value | None:
    """The gradient for an operand that was not broadcast is summed over axes of size one at most."""
    return x if shapes.same(x, shape.fact.elements) else None


_flat_product = op.MatMul(op.Reshape(var.x, var._).shared(), var.weights, transpose_a=False).named("product")


@rule(op.Reshape(_flat_product, var._))
def dense_without_scaffolding(
    build: Builder, item: Item, root: Node, product: Node, x: Value, weights: Value
) -> Value | None:
    """Flattening the leading axes, multiplying by a matrix and restoring them is a product that broadcasts the matrix.

    A product with a bias before the last reshape stays flat, because the runtimes fuse the two only in that form.
    """
    before, flat, after = x.shape, product.inputs[0].shape, root.output.shape
    if not (before and flat and after and len(before) > 2 and x.dtype.is_float and weights.fact.rank == 2):
        return None
    if before[:-1] != after[:-1] or before[-1] != flat[-1] or after[-1] != (product.output.shape or (None,))[-1]:
        return None
    transposed = product.attrs["transpose_b"]
    if item.profile.wants(Preference.BROADCAST_PRODUCTS):
        return build.BatchMatMulV2(x, weights, adj_y=transposed)
    is_precise = x.dtype not in op_info("Einsum").imprecise_types
    if item.profile.wants(Preference.CPU_KERNELS) and is_precise and len(before) <= len(_LEADING_AXES):
        # TensorFlow's BatchMatMulV2 packs the matrix again for each element of the batch, and its Einsum does not.
        leading = _LEADING_AXES[: len(before) - 1]
        return build.Einsum([x, weights], equation=f"{leading}k,{'nk' if transposed else 'kn'}->{leading}n")
    return None


@rule(op.Reshape(op(Trait.RESHAPE)(var.x, ...).shared().named("inner"), var.shape))
def merge_reshapes(build: Builder, root: Node, inner: Node, x: Value, shape: Value) -> Value | None:
    """Only the last of several reshapes matters."""
    if _restores(x, root):
        return x
    # For an empty tensor, TensorFlow works out a -1 beside a 0 from the input's other sizes, so there they matter.
    sizes = shape.fact.elements
    has_no_gap = sizes is not None and -1 not in sizes and None not in sizes
    has_no_zero = sizes is not None and all(size == -1 or _is_positive(size) for size in sizes)
    keeps_sizes = inner.op != "Reshape" or (x.shape is not None and all(map(_is_positive, x.shape)))
    return build.Reshape(x, shape) if has_no_gap or has_no_zero or keeps_sizes else None


@rule(op("ExpandDims", "Squeeze")(op(Trait.RESHAPE)(var.x, ...), ...))
def merge_into_reshape(build: Builder, root: Node, x: Value) -> Value | None:
    """Adding or dropping axes after a reshape is one reshape, if a constant can say its shape."""
    if _restores(x, root):
        return x
    target = _constant_target(x, root.output)
    return None if target is None else build.Reshape(x, target)


@rule(op.Reshape(var.x, var.shape), local="shapes")
def constant_target(build: Builder, root: Node, x: Value, shape: Value) -> Value | None:
    """A shape with one unknown size needs no arithmetic: -1 stands for that size."""
    target = None if shape.tensor is not None or not _cannot_fail(root) else _constant_target(x, root.output)
    return None if target is None else build.Reshape(x, target)


def _constant_target(x: Value, result: Value) -> Array | None:
    """The constant that reshapes `x` like `result`, if the two provably have as many elements, so no check is lost."""
    if x.shape is None or result.shape is None:
        return None
    count, unknown = Size.product(x.shape), [dim for dim in result.shape if not isinstance(dim, int)]
    if count is None or count != Size.product(result.shape) or len(unknown) > 1 or (unknown and 0 in result.shape):
        return None
    sizes = [dim if isinstance(dim, int) else -1 for dim in result.shape]
    return np.array(sizes, np.int32 if max(sizes, default=0) < 2**31 else np.int64)


def _is_positive(size: object) -> bool:
    return isinstance(size, int) and size > 0


@rule(op.Shape(var.x))
def shape_from_upstream(build: Builder, root: Node, x: Value) -> Value | None:
    """A shape can be read from the earliest input that has it, where equal reads then merge."""
    shape, earliest = x.shape, x
    if shape is None or x.fact.static_shape is not None or x.node.is_guarded:
        return None
    for _ in range(_SEARCHED_NODES):
        same = [value for value in earliest.node.inputs[:4] if value.shape == shape] if earliest.node.is_pure else []
        if not same:
            break
        earliest = min(same, key=lambda value: value.node.position)
    return None if earliest == x else build.Shape(earliest, out_type=root.output.dtype)


@rule(op.Shape(op.Transpose(var.x, var.order).shared().named("transpose")))
def shape_of_transposed(build: Builder, root: Node, transpose: Node, x: Value, order: Value) -> Value | None:
    """A tensor is not transposed only for its shape."""
    if order.tensor is None or transpose.can_raise or any(user.op != "Shape" for user in transpose.users):
        return None
    return build.GatherV2(build.Shape(x, out_type=root.output.dtype), order, 0)


def _is_index(dtype: DType) -> bool:
    return dtype in (DType.int32, DType.int64)


@rule(
    _SHAPE_ARITHMETIC(..., T=_is_index) | op.GatherV2(..., Tparams=_is_index) | op.Cast(..., DstT=_is_index), local=True
)
def recomputed_sizes(root: Node) -> Value | None:
    """Arithmetic that takes a shape apart and puts it together again gives what it started from."""
    fact = root.output.fact
    if not fact.elements or None in fact.elements or fact.ints is not None:
        return None
    pending, found = root.inputs, None
    for value in pending:
        if value.fact == fact:
            found = value
        if value.node.is_pure and len(pending) < _SEARCHED_NODES:
            pending += [other for other in value.node.inputs if other.tensor is None and other.fact.elements]
    return found


@rule(op("ZerosLike", "OnesLike")(var.x), local="shapes")
def uniform_like(root: Node, x: Value) -> Array | None:
    """Zeros or ones in a known shape are a constant, which stores just one of them."""
    shape = x.fact.static_shape
    if shape is None or not (x.dtype.is_float or x.dtype.is_integer) or np.prod(shape, dtype=float) > _MAX_UNIFORM:
        return None
    return np.broadcast_to(np.array(root.op == "OnesLike", x.dtype.numpy), shape)


_FIRST = (reshape_to_same, reduce_nothing, unbroadcast_nothing, shape_of_transposed)
_LAST = (merge_reshapes, merge_into_reshape, constant_target, recomputed_sizes, shape_from_upstream, uniform_like)
_with_flat_products, _with_whole_products = rules(*_FIRST, *_LAST), rules(*_FIRST, dense_without_scaffolding, *_LAST)


def optihost_optimize(graph: Graph, item: Item) -> None:
    is_whole = item.profile.wants(Preference.BROADCAST_PRODUCTS) or item.profile.wants(Preference.CPU_KERNELS)
    merge_equal_sizes(graph)
    (_with_whole_products if is_whole else _with_flat_products)(graph, item, None)

"""Compute an audio front end without a root that is squared again, and its cosine transform as one product.

- The square of a root of squares is those squares.
- The square of a complex magnitude is the sum of the squares of its two parts. They are squared where they lie, and the
  product after them adds them up, so that no copy of the spectrum is made.
- A short RFFT, with the padding, slices and constant factors that make it a real transform such as the DCT of
  MFCCs, becomes a product with a matrix that is computed in float64.

The last two may give NaN for infinity, or the reverse. So without `--fast-math` they fire only on either side of a
filter bank, whose zeros turn a frame with an infinity into NaN anyway. A model that can still be trained stays as it is.

Before:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    squares = Square(x)
    total = Sum(squares, [1])
    norm = Sqrt(total)
    y = Square(norm)
After:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    squares = Square(x)
    total = Sum(squares, [1])
    y = Identity(total)
"""

import numpy as np

from optihost import Array, DType, Graph, Item, Node, Trait, Value, shapes
from optihost.patterns import Pattern, op, rule, rules, var

from ..reading.operands import sole_user
from ..reading.products import is_dense, read_linear
from ..reading.repeats import only_reshapes
from ..reading.steps import read_step

_MAX_NODES = 12
_MOST_WEIGHTS = 128 * 128
"""With more, a Fourier transform is faster than a product, and smaller."""
_MOST_BANDS = 80
"""With more, a product of twice the length may cost more than the roots did."""
_LONGEST_TRANSFORM = 1024
_LARGEST_CONSTANT = 1 << 20


def _squared(inner: Pattern) -> Pattern:
    return op.Square(inner) | inner**2 | inner.named("same") * var._.named("same")


@rule(_squared(op.Sqrt(var.x).shared()))
def square_of_root(x: Value) -> Value | None:
    return x if _is_never_negative(x, _MAX_NODES // 3) else None


def _is_never_negative(value: Value, depth: int) -> bool:
    node = value.node
    if not node.is_pure or not value.dtype.is_float or not depth:
        return False
    if node.has(Trait.ADD) or node.op in ("Sum", "Mean"):
        return all(_is_never_negative(each, depth - 1) for each in node.inputs if each.dtype is value.dtype)
    return node.op in ("Square", "SquaredDifference") or (node.op == "Mul" and node.inputs[0] == node.inputs[1])


_POWER = _squared(op.ComplexAbs(var.z))


def _sum_parts_in_product(power: Node, z: Value, item: Item) -> None:
    """The magnitude of (inf, NaN) is infinite, where the sum is NaN. One such bin means that none of its frame is finite."""
    x, product = power.output, sole_user(power)
    if product and product.op == "Reshape" and _keeps_frames(product) and product.output.fact.rank == 2:
        x, product = product.output, sole_user(product)
    if product is None or not product.is_pure or not is_dense(product) or product.inputs[0] != x:
        return
    weights = product.inputs[1]
    if not (item.fast_math or (z.node.op == "RFFT" and z.node.is_pure and _is_filter_bank(product))):
        return
    if not (sizes := weights.fact.static_shape) or 0 in sizes or not shapes.same((z.shape or ())[-1:], sizes[:1]):
        return
    bins, bands = sizes
    if bands > _MOST_BANDS or sum(not user.has(Trait.MEASURES) for user in z.users) > 1:
        return
    with power.graph.edit("square_of_magnitude", product) as edit:
        build = edit.build
        squares = build.Square(build.Bitcast(z, type=x.dtype))
        leading = [-1] if x.fact.rank == 2 else build.Slice(build.Shape(z), [0], [(x.fact.rank or 0) - 1])
        parts = build.Reshape(squares, build.ConcatV2([leading, [2 * bins]], 0))
        twice = build.Reshape(build.ConcatV2([weights, weights], 1), [2 * bins, bands])
        edit.replace(product, build.copy(product, [parts, twice]))


def _is_log_of_filter_bank(value: Value) -> bool:
    """Whether this is the logarithm of a filter bank's result, which a positive constant keeps away from zero."""
    if value.node.op != "Log" or not value.node.is_pure:
        return False
    floor = value.node.inputs[0].node
    if not floor.is_pure or not (floor.has(Trait.ADD) or floor.op in ("BiasAdd", "Maximum")):
        return False
    x, least = sorted(floor.inputs, key=lambda each: each.tensor is not None)
    while _keeps_frames(x.node):
        x = x.node.inputs[0]
    return least.constant is not None and bool((least.constant > 0).all()) and _is_filter_bank(x.node)


def _keeps_frames(node: Node) -> bool:
    """Whether a node only scales or reshapes its first input, and leaves the last axis whole."""
    if not node.inputs or not shapes.same((node.inputs[0].shape or (None,))[-1:], (node.output.shape or (None,))[-1:]):
        return False
    step = read_step(node, node.output.fact.rank)
    return only_reshapes(node.output) if step is None else step.shift is None and step.source == node.inputs[0]


def _is_filter_bank(node: Node) -> bool:
    """Whether this is a product with a finite constant matrix that has a zero in every row and in every column."""
    linear = read_linear(node)
    if linear is None or list(linear.before.axes) != [-1] or list(linear.after.axes) != [-1]:
        return False
    weights = _evaluated(linear.weights, _MAX_NODES)
    if weights is None or weights.ndim != 2 or not np.isfinite(weights).all():
        return False
    return not (weights.all(0).any() or weights.all(1).any())


def _evaluated(value: Value, depth: int) -> Array | None:
    """A constant, or what a short recipe for one gives, which `fold_constants` leaves as it is."""
    node, shape = value.node, value.fact.static_shape
    if value.tensor is not None:
        return value.constant
    if (
        not depth
        or not node.is_pure
        or not 0 < len(node.inputs) <= 4
        or shape is None
        or np.prod(shape) > _LARGEST_CONSTANT
    ):
        return None
    inputs = []
    for each in node.inputs:
        if (array := _evaluated(each, depth - 1)) is None:
            return None
        inputs.append(array)
    if node.op in ("Exp", "Mul") and value.dtype is DType.complex64:  # the twiddle factors, which are never folded
        return np.asarray(np.exp(inputs[0]) if node.op == "Exp" else inputs[0] * inputs[1])
    outputs = node.graph.evaluate(node, inputs)
    return outputs[value.port] if outputs else None


def _transform_as_product(rfft: Node, item: Item) -> None:
    x, (length,) = rfft.inputs[0], rfft.inputs[1].fact.ints or (0,)
    if x.node.op == "Pad" and x.node.is_pure and (amounts := x.node.inputs[1].fact.ints) and not any(amounts[:-1]):
        x, padded = x.node.inputs[0], x
    else:
        padded = x
    if not x.shape or len(x.shape) < 2 or x.dtype is not DType.float32 or not padded.shape:
        return
    size, given = x.shape[-1], padded.shape[-1]
    if not (isinstance(size, int) and isinstance(given, int) and 0 < size <= length <= min(given, _LONGEST_TRANSFORM)):
        return
    if not (item.fast_math or _is_log_of_filter_bank(x)):
        return
    # Each row is what the nodes so far make of one unit vector.
    node, rows, best = rfft, np.fft.rfft(np.eye(size), length), None
    while (user := sole_user(node)) and (after := _along_last_axis(user, node.output, rows)) is not None:
        node, rows = user, after
        if (
            node.output.dtype is DType.float32
            and 0 < rows.size <= _MOST_WEIGHTS
            and np.abs(rows).max() < _LARGEST_CONSTANT
        ):
            best = node, rows.astype(np.float32)
    if best:
        with rfft.graph.edit("transform_as_product", best[0]) as edit:
            edit.replace(best[0], edit.build.node("MatMul" if len(x.shape) == 2 else "BatchMatMulV2", x, best[1]))


def _along_last_axis(node: Node, x: Value, rows: Array) -> Array | None:
    """What a node makes of these rows, if it is linear and treats every row of `x` alike."""
    before, after = x.shape, node.output.shape if node.is_pure and node.outputs else None
    if not before or not after or not shapes.same(before[:-1], after[:-1]):
        return None
    if node.op in ("Real", "Imag", "Neg"):
        return np.asarray(rows.real if node.op == "Real" else rows.imag if node.op == "Imag" else -rows)
    if node.op == "Mul":
        factor = _evaluated(node.inputs[node.inputs[0] == x], _MAX_NODES)
        is_row = (
            factor is not None and factor.shape[-1:] in ((), (1,), rows.shape[-1:]) and set(factor.shape[:-1]) <= {1}
        )
        return rows * factor.reshape(-1) if factor is not None and is_row else None
    bounds = [array for each in node.inputs[1:] if (array := each.constant) is not None]
    if not node.has(Trait.SLICE) or len(bounds) < len(node.inputs) - 1 or node.inputs[0] != x:
        return None
    if node.op == "StridedSlice" and (node.attrs["new_axis_mask"] or set(node.inputs[3].fact.ints or ()) != {1}):
        return None
    # A slice that keeps the leading sizes keeps those axes whole, so one row tells which columns it takes.
    places = np.arange(rows.shape[1]).astype(x.dtype.numpy)
    leading = [size if isinstance(size, int) else 1 for size in before[:-1]]
    taken = node.graph.evaluate(node, [np.broadcast_to(places, [*leading, len(places)]), *bounds])
    return rows[:, taken[0][(0,) * len(leading)].real.astype(int)] if taken and taken[0].size else None


_squares = rules(square_of_root)


def optihost_optimize(graph: Graph, item: Item) -> None:
    if not item.trainable:
        for node in graph.nodes("RFFT"):
            if node.is_alive and node.is_pure:
                _transform_as_product(node, item)
        for match in _POWER.find(graph):
            _sum_parts_in_product(match.root, match["z"], item)
        _squares(graph, item, None)

"""Apply the identities of real numbers that floats do not obey, so that results may change.

They can differ in rounding, in the sign of a zero, and wherever a NaN, an infinity or an overflow arises. A tie in
ArgMax may fall another way. Types and shapes stay as they were.

Flags: --target tensorflow
Before:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    shifted = AddV2(x, 0.0)
    third = RealDiv(shifted, 3.0)
    scaled = Mul(third, 5.0)
    above = AddV2(scaled, 1.0)
    y = Log(above)
After:
    x = Placeholder(dtype=float32, shape=<?, 3>)
    scaled = Mul(x, 1.6666667)
    y = Log1p(scaled)
"""

import numpy as np

from optihost import Array, Builder, Item, Node, Value
from optihost.patterns import Pattern, const, op, rule, rules, var

from ..schedule import scheduled
from ._elementwise import OPPOSITES
from ._operands import (
    axis_of,
    fits,
    is_plain,
    is_replaceable,
    keeps_shape,
    needs_gradient,
    number,
    same_shape,
)

add = op("Add", "AddV2")
divide = op("Div", "RealDiv")
reciprocal = op("Reciprocal", "Inv")
_c = const._.named("c")
_RISING = (
    *("Asinh", "Atan", "Elu", "Erf", "Exp", "Expm1", "Log", "Log1p"),
    *("Selu", "Sigmoid", "Sinh", "Softplus", "Softsign", "Sqrt", "Tanh"),
)
_FALLING = ("Neg", "Rsqrt")
_MIRRORS = {"ArgMax": "ArgMin", "ArgMin": "ArgMax", "Max": "Min", "Min": "Max"}
_POWERS = {2.0: "Square", 0.5: "Sqrt", -0.5: "Rsqrt", -1.0: "Reciprocal"}


optihost_describe = scheduled(__name__, fast_math=True)


def floats(pattern: Pattern) -> Pattern:
    return pattern.where(lambda node: node.inputs[0].dtype.is_float)


def _is(value: float, c: Node, x: Value) -> bool:
    """Whether a constant is this number throughout, and does not broadcast `x`."""
    return number(c.output) == value and keeps_shape(x, c.output)


def _compact(c: Node) -> Array | None:
    """A constant's elements, with one for all if they are equal, so that arithmetic does not spread them out."""
    tensor = c.output.tensor
    if tensor is None or not is_replaceable(c.output):
        return None
    single = tensor.single_value()
    return tensor.numpy() if single is None else single


def _is_normal(array: Array) -> bool:
    tiny = 2.0**-14 if array.dtype == np.float16 else 2.0**-126
    return bool((np.isfinite(array) & (np.abs(array.astype(np.float64)) >= tiny)).all())


@rule(floats(op("Add", "AddV2", "Sub")(var.x, _c)), local=True)
def add_zero(x: Value, c: Node) -> Value | None:
    return x if _is(0, c, x) else None


@rule(floats(op.Sub(_c, var.x) | divide(_c, var.x)))
def inverse(build: Builder, root: Node, x: Value, c: Node) -> Value | None:
    if root.op == "Sub":
        return build.Neg(x) if _is(0, c, x) else None
    return build.Reciprocal(x) if _is(1, c, x) else None


@rule(floats(op.Mul(var.x, _c) | divide(_c, var.x)), local=True)
def zero_product(build: Builder, item: Item, x: Value, c: Node) -> Value | None:
    return build.ZerosLike(x) if _is(0, c, x) and not needs_gradient(item, x) else None


@rule(floats(op.Sub(var.x, var.x) | divide(var.x, var.x)))
def against_itself(build: Builder, root: Node, item: Item, x: Value) -> Node | None:
    return None if needs_gradient(item, x) else build.node("ZerosLike" if root.op == "Sub" else "OnesLike", x)


@rule(floats(divide(var.x, const.divisor.named("c"))))
def divide_by_constant(build: Builder, x: Value, divisor: Array, c: Node) -> Value | None:
    if (values := _compact(c)) is None:
        return None
    with np.errstate(all="ignore"):
        factor = np.asarray(np.ones_like(values) / values)
    return build.Mul(x, np.broadcast_to(factor, divisor.shape)) if _is_normal(factor) else None


_shift = op("Add", "AddV2", "Sub")
_first, _second = const.a.named("first"), const.b.named("second")


@rule(
    floats(
        _shift(_shift(var.x, _first).named("inner"), _second) | op.Mul(op.Mul(var.x, _first).named("inner"), _second)
    )
)
def regroup_constants(
    build: Builder, root: Node, inner: Node, x: Value, a: Array, b: Array, first: Node, second: Node
) -> Value | None:
    one, other = _compact(first), _compact(second)
    shape = b.shape if fits(a.shape, b.shape) else a.shape if fits(b.shape, a.shape) else None
    if one is None or other is None or shape is None:
        return None
    with np.errstate(all="ignore"):
        if root.op == "Mul":
            joint = np.asarray(one * other)
        else:
            joint = np.asarray((-one if inner.op == "Sub" else one) + (-other if root.op == "Sub" else other))
    if not (_is_normal(joint) if root.op == "Mul" else np.isfinite(joint).all()):
        return None
    if joint.ndim and joint.shape != shape:
        return None
    return (build.Mul if root.op == "Mul" else build.AddV2)(x, np.broadcast_to(joint, shape))


@rule(floats(_shift(op.Mul(var.a, var.k), op.Mul(var.b, var.k))))
def common_factor(build: Builder, root: Node, a: Value, b: Value, k: Value) -> Value:
    return build.Mul(build.copy(root, [a, b]).output, k)


@rule(floats(_shift(divide(var.a, var.k), divide(var.b, var.k))))
def common_divisor(build: Builder, root: Node, a: Value, b: Value, k: Value) -> Value:
    return build.RealDiv(build.copy(root, [a, b]).output, k)


@rule(floats(op.Sub(add(var.x, var.y).shared(), var.y) | add(op.Sub(var.x, var.y).shared(), var.y)))
def cancellation(item: Item, x: Value, y: Value) -> Value | None:
    return x if keeps_shape(x, y) and not needs_gradient(item, y) else None


@rule(floats(op.Neg(op.Sub(var.a, var.b))))
def negated_difference(build: Builder, a: Value, b: Value) -> Value:
    return build.Sub(b, a)


_sum = op("Add", "AddV2", "AddN")


@rule(floats(_sum(_sum(...), ...)))
def gather_sums(build: Builder, root: Node) -> Value | None:
    """AddN does not broadcast."""
    terms = []
    for term in root.inputs:
        is_inner = is_plain(term.node, "Add", "AddV2", "AddN") and term.node.use_count == 1
        terms += term.node.inputs if is_inner else [term]
    if not len(root.inputs) < len(terms) <= 64:
        return None
    return build.AddN(terms) if all(same_shape(each.shape, terms[0].shape) for each in terms) else None


# Functions


@rule(floats(op.Log(add(var.x, _c))))
def log_of_one_plus(build: Builder, x: Value, c: Node) -> Value | None:
    return build.Log1p(x) if _is(1, c, x) else None


@rule(floats(op.Sub(op.Exp(var.x), _c)))
def exp_minus_one(build: Builder, x: Value, c: Node) -> Value | None:
    return build.Expm1(x) if _is(1, c, x) else None


@rule(floats(reciprocal(add(op.Exp(op.Neg(var.x)), _c))))
def sigmoid(build: Builder, x: Value, c: Node) -> Value | None:
    return build.Sigmoid(x) if _is(1, c, x) else None


@rule(op.Log(op.Softmax(var.x)))
def log_softmax(build: Builder, x: Value) -> Value:
    return build.LogSoftmax(x)


@rule(floats(op.Pow(var.x, _c)))
def known_power(build: Builder, item: Item, x: Value, c: Node) -> Value | None:
    exponent = number(c.output)
    if exponent not in (0, 1, *_POWERS) or not keeps_shape(x, c.output):
        return None
    if exponent == 0:
        return None if needs_gradient(item, x) else build.OnesLike(x)
    return x if exponent == 1 else build.node(_POWERS[exponent], x).output


@rule(
    floats(
        reciprocal(reciprocal(var.x).shared())
        | op.Log(op.Exp(var.x).shared())
        | op.Exp(op.Log(var.x).shared())
        | op.Square(op.Sqrt(var.x).shared())
    )
)
def inverse_functions(x: Value) -> Value:
    return x


@rule(floats(op.Sqrt(op.Square(var.x))))
def root_of_square(build: Builder, x: Value) -> Value:
    return build.Abs(x)


@rule(floats(reciprocal(op.Sqrt(var.x)) | op.Sqrt(reciprocal(var.x))))
def reciprocal_root(build: Builder, x: Value) -> Value:
    return build.Rsqrt(x)


@rule(floats(divide(var.a, op.Sqrt(var.x))))
def divide_by_root(build: Builder, a: Value, x: Value) -> Value:
    return build.Mul(a, build.Rsqrt(x))


@rule(floats(op.Mul(var.a, reciprocal(var.b)) | divide(var.a, reciprocal(var.b))))
def reciprocal_operand(build: Builder, root: Node, a: Value, b: Value) -> Value:
    return build.RealDiv(a, b) if root.op == "Mul" else build.Mul(a, b)


@rule(floats(op.Maximum(var.x, _c) | op.Maximum(_c, var.x)))
def maximum_with_zero(build: Builder, item: Item, x: Value, c: Node) -> Value | None:
    """The gradients differ at 0."""
    return build.Relu(x) if _is(0, c, x) and not item.trainable else None


# Order


@rule(op.LogicalNot(op(*OPPOSITES)(var.a, var.b).named("test")))
def negated_comparison(build: Builder, test: Node, a: Value, b: Value) -> Node:
    return build.node(OPPOSITES[test.op], a, b)


_monotonic = op(*_RISING, *_FALLING)(var.x).named("function")


@rule(floats(op("ArgMax", "ArgMin")(_monotonic.shared(), var.axis)))
def position_of_extreme(build: Builder, root: Node, function: Node, x: Value, axis: Value) -> Node:
    """Functions with a flat part, such as Relu, stay: they make ties of inputs that are far apart."""
    return build.node(_MIRRORS[root.op] if function.op in _FALLING else root.op, x, axis, **root.attrs)


@rule(op("ArgMax", "ArgMin")(op("Softmax", "LogSoftmax")(var.x).shared(), var.axis))
def position_of_likeliest(build: Builder, root: Node, x: Value, axis: Value) -> Node | None:
    rank = x.fact.rank
    return build.copy(root, [x, axis]) if rank and axis_of(axis, rank) == rank - 1 else None


@rule(floats(op("Max", "Min")(_monotonic, var.axes)))
def extreme_first(build: Builder, root: Node, function: Node, x: Value, axes: Value) -> Node | None:
    """The function then sees fewer elements. The extreme of none at all is an infinity, which it must not see."""
    shape = x.shape
    reduced = [axis_of(axis, x.fact.rank) for axis in axes.fact.ints or (None,)]
    if shape is None or not all(axis is not None and isinstance(shape[axis], int) and shape[axis] for axis in reduced):
        return None
    extreme = build.node(_MIRRORS[root.op] if function.op in _FALLING else root.op, x, axes, **root.attrs)
    return build.copy(function, [extreme.output])


optihost_optimize = rules(
    add_zero,
    inverse,
    zero_product,
    against_itself,
    divide_by_constant,
    regroup_constants,
    common_factor,
    common_divisor,
    cancellation,
    negated_difference,
    gather_sums,
    log_of_one_plus,
    exp_minus_one,
    sigmoid,
    log_softmax,
    known_power,
    inverse_functions,
    root_of_square,
    reciprocal_root,
    divide_by_root,
    reciprocal_operand,
    maximum_with_zero,
    negated_comparison,
    position_of_extreme,
    position_of_likeliest,
    extreme_first,
)

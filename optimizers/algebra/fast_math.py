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

from optihost import Array, Builder, Item, Node, Trait, Value, op_info, shapes
from optihost.patterns import const, op, rule, rules, scalar, var

from ..reading.operands import OPPOSITES, floats, is_replaceable

x, a, b, k = var.x, var.a, var.b, var.k
reciprocal, shift = op("Reciprocal", "Inv"), op(Trait.ADD, "Sub")
_MIRRORS = {"ArgMax": "ArgMin", "ArgMin": "ArgMax", "Max": "Min", "Min": "Max"}
_POWERS = {0: "OnesLike", 2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal"}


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


@rule(shift(x, 0, T=floats), local=True)
def add_zero(x: Value) -> Value:
    return x


@rule((0 - x | 1 / x).having(T=floats))
def inverse(build: Builder, root: Node, x: Value) -> Value:
    return -x if root.op == "Sub" else build.Reciprocal(x)


@rule((x * 0 | 0 / x).having(T=floats), local=True)
def zero_product(build: Builder, x: Value) -> Value:
    return build.ZerosLike(x)


@rule((x - x | x / x).having(T=floats))
def against_itself(build: Builder, root: Node, x: Value) -> Value:
    return build.ZerosLike(x) if root.op == "Sub" else build.OnesLike(x)


@rule((x / const.divisor.named("c")).having(T=floats))
def divide_by_constant(x: Value, divisor: Array, c: Node) -> Value | None:
    if (values := _compact(c)) is None:
        return None
    with np.errstate(all="ignore"):
        factor = np.asarray(np.ones_like(values) / values)
    return x * np.broadcast_to(factor, divisor.shape) if _is_normal(factor) else None


_m, _n = const.m.named("first"), const.n.named("second")


@rule((shift(shift(x, _m).named("inner"), _n) | x * _m * _n).having(T=floats))
def regroup_constants(
    root: Node, inner: Node | None, x: Value, m: Array, n: Array, first: Node, second: Node
) -> Value | None:
    one, other = _compact(first), _compact(second)
    shape = n.shape if shapes.fits(m.shape, n.shape) else m.shape if shapes.fits(n.shape, m.shape) else None
    if one is None or other is None or shape is None or not op_info(root.op).runs_on_cpu(len(shape)):
        return None
    with np.errstate(all="ignore"):
        joint = np.asarray(
            (-one if inner.op == "Sub" else one) + (-other if root.op == "Sub" else other) if inner else one * other
        )
    if not (np.isfinite(joint).all() if inner else _is_normal(joint)) or joint.shape not in ((), shape):
        return None
    return x + np.broadcast_to(joint, shape) if inner else x * np.broadcast_to(joint, shape)


@rule(shift(a * k, b * k, T=floats) | shift((a / k).named("quotient"), b / k, T=floats))
def common_factor(build: Builder, root: Node, quotient: Node | None, a: Value, b: Value, k: Value) -> Value | None:
    joint = build.copy(root, [a, b]).output
    return (joint / k if quotient else joint * k) if op_info(root.op).runs_on_cpu(joint.fact.rank) else None


@rule(((x + a).shared() - a | (x - a).shared() + a).having(T=floats))
def cancellation(x: Value, a: Value) -> Value | None:
    return x if shapes.fits(a, x) else None


@rule(op.Neg(a - b, T=floats))
def negated_difference(a: Value, b: Value) -> Value:
    return b - a


_SUMS = ("Add", "AddV2", "AddN")


@rule(op(*_SUMS)(op(*_SUMS)(...), ..., T=floats))
def gather_sums(build: Builder, root: Node) -> Value | None:
    """Nested sums are one AddN if all terms have one shape, since AddN does not broadcast."""
    terms = []
    for term in root.inputs:
        is_inner = term.node.op in _SUMS and term.node.is_pure and term.node.use_count == 1
        terms += term.node.inputs if is_inner else [term]
    is_worthwhile = len(root.inputs) < len(terms) <= 64
    return build.AddN(terms) if is_worthwhile and all(shapes.same(each, terms[0]) for each in terms) else None


# Functions


@rule(op.Log(1 + x, T=floats))
def log_of_one_plus(build: Builder, x: Value) -> Value:
    return build.Log1p(x)


@rule(op.Exp(x, T=floats) - 1)
def exp_minus_one(build: Builder, x: Value) -> Value:
    return build.Expm1(x)


@rule(reciprocal(1 + op.Exp(-x), T=floats))
def sigmoid(build: Builder, x: Value) -> Value:
    return build.Sigmoid(x)


@rule(op.Log(op.Softmax(x)))
def log_softmax(build: Builder, x: Value) -> Value:
    return build.LogSoftmax(x)


@rule(op.Pow(x, scalar.n, T=floats))
def known_power(build: Builder, x: Value, n: float) -> Value | None:
    return x if n == 1 else build.node(_POWERS[n], x).output if n in _POWERS else None


_undone = op.Log(op.Exp(x).shared()) | op.Exp(op.Log(x).shared()) | op.Square(op.Sqrt(x).shared())


@rule((_undone | reciprocal(reciprocal(x).shared())).having(T=floats))
def inverse_functions(x: Value) -> Value:
    return x


@rule(op.Sqrt(op.Square(x), T=floats))
def root_of_square(x: Value) -> Value:
    return abs(x)


@rule((reciprocal(op.Sqrt(x)) | op.Sqrt(reciprocal(x))).having(T=floats))
def reciprocal_root(build: Builder, x: Value) -> Value:
    return build.Rsqrt(x)


@rule(a / op.Sqrt(x, T=floats))
def divide_by_root(build: Builder, a: Value, x: Value) -> Value:
    return a * build.Rsqrt(x)


@rule((a * reciprocal(b) | a / reciprocal(b)).having(T=floats))
def reciprocal_operand(root: Node, a: Value, b: Value) -> Value:
    return a / b if root.op == "Mul" else a * b


@rule(op.Maximum(x, 0, T=floats).either_way())
def maximum_with_zero(build: Builder, item: Item, x: Value) -> Value | None:
    """Not in a model that can be trained, because the gradients differ at 0."""
    return None if item.trainable else build.Relu(x)


# Order


@rule(~op(*OPPOSITES)(a, b).named("test"))
def negated_comparison(build: Builder, test: Node, a: Value, b: Value) -> Node:
    return build.node(OPPOSITES[test.op], a, b)


_monotonic = op(Trait.INCREASING, Trait.DECREASING)(x, T=floats).named("function")


@rule(op("ArgMax", "ArgMin")(_monotonic.shared(), var.axis))
def position_of_extreme(build: Builder, root: Node, function: Node, x: Value, axis: Value) -> Node:
    """Functions with a flat part, such as Relu, stay: they make ties of inputs that are far apart."""
    return build.node(_MIRRORS[root.op] if function.has(Trait.DECREASING) else root.op, x, axis, **root.attrs)


@rule(op("ArgMax", "ArgMin")(op("Softmax", "LogSoftmax")(x).shared(), var.axis))
def position_of_likeliest(build: Builder, root: Node, x: Value, axis: Value) -> Node | None:
    rank = x.fact.rank
    return build.copy(root, [x, axis]) if rank and shapes.axis(axis, rank) == rank - 1 else None


@rule(op("Max", "Min")(_monotonic, var.axes))
def extreme_first(build: Builder, root: Node, function: Node, x: Value, axes: Value) -> Node | None:
    """The function then sees fewer elements. The extreme of none at all is an infinity, which it must not see."""
    shape, reduced = x.shape, [shapes.axis(axis, x.fact.rank) for axis in axes.fact.ints or (None,)]
    if shape is None or not all(axis is not None and isinstance(shape[axis], int) and shape[axis] for axis in reduced):
        return None
    extreme = build.node(_MIRRORS[root.op] if function.has(Trait.DECREASING) else root.op, x, axes, **root.attrs)
    return build.copy(function, [extreme.output])


optihost_optimize = rules(
    *(add_zero, inverse, zero_product, against_itself, divide_by_constant, regroup_constants, common_factor),
    *(cancellation, negated_difference, gather_sums),
    *(log_of_one_plus, exp_minus_one, sigmoid, log_softmax, known_power, inverse_functions, root_of_square),
    *(reciprocal_root, divide_by_root, reciprocal_operand, maximum_with_zero),
    *(negated_comparison, position_of_extreme, position_of_likeliest, extreme_first),
)

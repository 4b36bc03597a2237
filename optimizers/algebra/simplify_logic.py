"""Simplify boolean ops, negated comparisons, and Selects whose choice is known or makes no difference.

A negated float comparison stays, because a NaN makes both it and its opposite false.

Before:
    x = Placeholder(dtype=int32, shape=<3>)
    z = Placeholder(dtype=int32, shape=<3>)
    less = Less(x, z)
    other = LogicalNot(less)
    both = LogicalAnd(other, true)
    y = Cast(both, DstT=float32)
After:
    x = Placeholder(dtype=int32, shape=<3>)
    z = Placeholder(dtype=int32, shape=<3>)
    other = GreaterEqual(x, z)
    y = Cast(other, DstT=float32)
"""

from optihost import Builder, DType, Node, Trait, Value, shapes
from optihost.patterns import const, op, rule, rules, scalar, var

from ..reading.operands import OPPOSITES, is_real

x, a, b = var.x, var.a, var.b
both, select = op("LogicalAnd", "LogicalOr"), op(Trait.SELECT)


@rule(~(~x).shared() | both(x, x))
def repeated_logic(x: Value) -> Value:
    return x


@rule(both(x, const._.named("c")))
def constant_operand(root: Node, x: Value, c: Node) -> Value | None:
    result, other = (x, c.output) if c.output.number == (root.op == "LogicalAnd") else (c.output, x)
    return result if c.output.number is not None and shapes.fits(other, result) else None


@rule(both(~a, ~b))
def de_morgan(root: Node, a: Value, b: Value) -> Value:
    return ~(a | b) if root.op == "LogicalAnd" else ~(a & b)


@rule(~op(Trait.COMPARISON)(a, b).named("test"))
def negated_comparison(build: Builder, test: Node, a: Value, b: Value) -> Node | None:
    if test.op in ("Equal", "NotEqual"):
        return build.node("Equal" if test.op == "NotEqual" else "NotEqual", a, b, **test.attrs)
    return build.node(OPPOSITES[test.op], a, b) if test.op in OPPOSITES and a.dtype.is_integer else None


_number, _equality = op.Cast(x, SrcT=DType.bool).shared(), op("Equal", "NotEqual")
_bit = scalar.bit.where(lambda bit: bit in (0, 1))


@rule(_equality(_number, _bit) | _equality(x, _bit, T=DType.bool) | op.Greater(_number, 0))
def compared_flag(root: Node, x: Value, bit: float | None) -> Value:
    """A flag that is compared with a constant is the flag or its negation."""
    return x if (root.op == "Equal") == bool(bit) else ~x


def _gives_shape(root: Node, chosen: Value) -> bool:
    """Whether a Select is sure to succeed, with the shape of one of its branches."""
    if root.op == "SelectV2":
        return all(shapes.fits(other, chosen) for other in root.inputs)
    (condition, a, b), shape = root.inputs, chosen.shape
    return shapes.same(a, b) and any(shapes.same(condition, each) for each in ((), shape, shape and shape[:1]))


@rule(select(const._.named("condition"), a, b))
def known_choice(root: Node, condition: Node, a: Value, b: Value) -> Value | None:
    value = condition.output.number
    return (a if value else b) if value is not None and _gives_shape(root, a if value else b) else None


@rule(select(var._, x, x))
def equal_branches(root: Node, x: Value) -> Value | None:
    return x if _gives_shape(root, x) else None


@rule(select((~x).shared(), a, b))
def negated_choice(build: Builder, root: Node, x: Value, a: Value, b: Value) -> Node:
    return build.copy(root, [x, b, a])


@rule(op.SelectV2(x, 1, 0.0))
def choice_of_one_or_zero(build: Builder, root: Node, x: Value) -> Value:
    return build.Cast(x, DstT=root.output.dtype) if is_real(root.output) else x


optihost_optimize = rules(
    *(repeated_logic, constant_operand, de_morgan, negated_comparison, compared_flag),
    *(known_choice, equal_branches, negated_choice, choice_of_one_or_zero),
)

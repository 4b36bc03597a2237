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

from optihost import Builder, DType, Item, Node, Optimizer, Phase, Value, hookimpl
from optihost.patterns import const, op, rule, rules, var

from ._elementwise import COMPARISONS, OPPOSITES
from ._operands import is_real, keeps_shape, needs_gradient, number, same_shape

both = op("LogicalAnd", "LogicalOr")
select = op("Select", "SelectV2")


@hookimpl
def optihost_describe() -> Optimizer:
    # Merging duplicates shows which operands are equal, and folding branches needs the simplest predicates.
    return Optimizer(phase=Phase.SIMPLIFY, order=35)


@rule(op.LogicalNot(op.LogicalNot(var.x).shared()) | both(var.x, var.x))
def repeated_logic(x: Value) -> Value:
    return x


@rule(both(var.x, const._.named("c")))
def constant_operand(root: Node, x: Value, c: Node) -> Value | None:
    value = number(c.output)
    if value is None:
        return None
    result, other = (x, c.output) if value == (root.op == "LogicalAnd") else (c.output, x)
    return result if keeps_shape(result, other) else None


@rule(both(op.LogicalNot(var.a), op.LogicalNot(var.b)))
def de_morgan(build: Builder, root: Node, a: Value, b: Value) -> Value:
    return build.LogicalNot(build.LogicalOr(a, b) if root.op == "LogicalAnd" else build.LogicalAnd(a, b))


@rule(op.LogicalNot(op(*sorted(COMPARISONS))(var.a, var.b).named("test")))
def negated_comparison(build: Builder, test: Node, a: Value, b: Value) -> Node | None:
    if test.op in OPPOSITES:
        return build.node(OPPOSITES[test.op], a, b) if a.dtype.is_integer else None
    return build.node("Equal" if test.op == "NotEqual" else "NotEqual", a, b, **test.attrs)


@rule(
    op("Equal", "NotEqual", "Greater")(op.Cast(var.x, SrcT=DType.bool).shared(), const._.named("c"))
    | op("Equal", "NotEqual")(var.x, const._.named("c"), T=DType.bool)
)
def compared_flag(build: Builder, root: Node, x: Value, c: Node) -> Value | None:
    """A flag that is compared with a constant is the flag or its negation."""
    value = number(c.output)
    if value not in ((0,) if root.op == "Greater" else (0, 1)) or not keeps_shape(x, c.output):
        return None
    return x if (root.op == "Equal") == bool(value) else build.LogicalNot(x)


def _gives_shape(root: Node, chosen: Value) -> bool:
    """Whether a Select is sure to succeed, with the shape of one of its branches."""
    condition, *branches = root.inputs
    if root.op == "SelectV2":
        return all(keeps_shape(chosen, other) for other in root.inputs)
    if branches[0] != branches[1] and not same_shape(branches[0].shape, branches[1].shape):
        return False
    shape = chosen.shape
    return condition.shape == () or any(same_shape(condition.shape, each) for each in (shape, shape and shape[:1]))


@rule(select(const._.named("condition"), var.a, var.b))
def known_choice(root: Node, item: Item, condition: Node, a: Value, b: Value) -> Value | None:
    value = number(condition.output)
    chosen, other = (a, b) if value else (b, a)
    if value is None or (needs_gradient(item, other) and other.tensor is None):
        return None
    return chosen if _gives_shape(root, chosen) else None


@rule(select(var._, var.x, var.x))
def equal_branches(root: Node, x: Value) -> Value | None:
    return x if _gives_shape(root, x) else None


@rule(select(op.LogicalNot(var.condition).shared(), var.a, var.b))
def negated_choice(build: Builder, root: Node, condition: Value, a: Value, b: Value) -> Node:
    return build.copy(root, [condition, b, a])


@rule(op.SelectV2(var.condition, const._.named("a"), const._.named("b")))
def choice_of_one_or_zero(build: Builder, condition: Value, a: Node, b: Node) -> Value | None:
    one, zero = a.output, b.output
    if number(one) != 1 or number(zero) != 0 or str(number(zero)).startswith("-"):
        return None
    if not (keeps_shape(condition, one) and keeps_shape(condition, zero)):
        return None
    return build.Cast(condition, DstT=one.dtype) if is_real(one) else condition


optihost_optimize = rules(
    repeated_logic,
    constant_operand,
    de_morgan,
    negated_comparison,
    compared_flag,
    known_choice,
    equal_branches,
    negated_choice,
    choice_of_one_or_zero,
)

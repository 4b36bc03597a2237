"""Dense layers, and every product op read as an Einsum."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from optihost import shapes
from optihost.composites.base import Composite, nodes_between
from optihost.composites.spelling import is_stored, rank_of, reader
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin
from optihost.ops.equations import Equation
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait

PRODUCTS = (*sorted(ops_with(Trait.PRODUCT)), "Einsum")


def labels(node: Node) -> list[str] | None:
    """One letter for each axis of a real product's two inputs and of its output. None where a rank is unknown."""
    terms = Equation.of(node.attrs).expanded([rank_of(value) for value in node.inputs])
    return list(terms) if terms.is_product and node.is_pure and node.output.dtype.is_float else None


class Tail(NamedTuple):
    """What follows a product or a convolution in its layer: the node that adds a bias, and then an activation."""

    addition: Node | None
    bias: Value | None
    activation: Node | None

    @classmethod
    def after(cls, product: Value, features: int = 1, *, as_exported: bool = False) -> Self:
        """A bias varies only along the last `features` axes. Each node is all that reads the one before, on its device.

        With `as_exported`, Identities may stand between them, and others may read their shapes.
        """
        following = reader if as_exported else _fusible_user
        user = following(product)
        bias = _bias(user, product, features) if user else None
        addition, user = (user, following(user.output)) if user and bias else (None, user)
        return cls(addition, bias, user if user and user.has(Trait.ACTIVATION) else None)


def _fusible_user(value: Value) -> Node | None:
    users = value.users if value.node.use_count == 1 else []
    return users[0] if users and users[0].is_pure and users[0].placement == value.node.placement else None


def _bias(user: Node, product: Value, features: int) -> Value | None:
    if not (user.has(Trait.ADD) or (user.op == "BiasAdd" and user.attrs["data_format"] == "NHWC")):
        return None
    first, second = map(origin, user.inputs)
    if user.op == "BiasAdd":
        return second if first == product != second else None
    bias = second if first == product else first
    shape = bias.shape or ()
    fits = all(size == 1 for size in shape[: max(len(shape) - features, 0)])
    return bias if fits and len(shape) <= (product.fact.rank or len(shape)) and is_stored(bias) else None


@dataclass(frozen=True, kw_only=True)
class Dense(Composite):
    """`einsum(equation, x, weights) + bias`, where the weights and the bias come from constants or variables."""

    x: Value
    weights: Value
    bias: Value | None
    equation: str
    """It is "...k,kn->...n" for the usual layer, whichever ops compute that."""
    activation: str | None
    """The activation that a fused op goes on to apply. One that is a node of its own is no part of the layer."""

    anchors = (*PRODUCTS, "_FusedMatMul")
    last_ops = (*anchors, "Reshape", "BiasAdd", "Add", "AddV2")

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        if len(anchor.inputs) < 2 or not (anchor.is_pure and anchor.output.dtype.is_float):
            return None
        x, weights, *arguments = map(origin, anchor.inputs)
        steps = anchor.attrs.get("fused_ops", ())
        if not is_stored(weights) or is_stored(x) or (terms := _layer_equation(anchor, weights)) is None:
            return None
        if (steps or arguments) and (steps[:1] != ("BiasAdd",) or len(arguments) != 1 or len(steps) > 2):
            return None
        output, bias = (anchor.output, arguments[0]) if steps else _biased(anchor.output, terms)
        if terms[0] == ".k" and (whole := _unflattened(x, output)):
            x, output = whole
            output, bias = (output, bias) if bias else _biased(output, terms)
        flat = anchor.inputs[0] if anchor.inputs[0].node.use_count > 1 else None  # several layers may share it
        nodes, activation = nodes_between([x, flat, weights, bias], output), steps[1] if len(steps) > 1 else None
        return cls(
            output=output, nodes=nodes, x=x, weights=weights, bias=bias, equation=str(terms), activation=activation
        )


def _layer_equation(node: Node, weights: Value) -> Equation | None:
    """The product's equation, with one spelling for the usual layer. None unless it sums over an axis of the weights."""
    terms = Equation.of(node.attrs)
    left, right, result = terms if terms.is_product else ("", "", "")
    if weights.fact.rank in (2, None) and node.has(Trait.PRODUCT):
        right = right.removeprefix(".")
    summed = set(left) & set(right) - set(result)
    if not summed or "." in right:
        return None
    if len(right) == 2 and summed == {left[-1]} and result == left[:-1] + right.replace(left[-1], ""):
        return Equation((".k", "kn" if right[0] == left[-1] else "nk", ".n"))
    return Equation((left, right, result))


def _biased(product: Value, terms: Equation) -> tuple[Value, Value | None]:
    """The product with its bias, and the bias, if the next node adds one stored number for each output feature."""
    addition, bias, _ = Tail.after(product, len(terms[2]) - len(terms[2].rstrip(terms[1])), as_exported=True)
    return (addition.output, bias) if addition and bias and is_stored(bias) else (product, None)


def _unflattened(flat: Value, product: Value) -> tuple[Value, Value] | None:
    """The input and the output with all of their axes, where Reshapes only flatten and restore the leading ones."""
    back = reader(product)
    if flat.node.op != "Reshape" or not flat.node.is_pure or back is None or back.op != "Reshape":
        return None
    x = origin(flat.node.inputs[0])
    before, rows, after = x.shape, flat.shape, back.output.shape
    if not (before and rows and after and shapes.same(before[:-1], after[:-1]) and shapes.same(before[-1:], rows[-1:])):
        return None
    return x, back.output

"""Dense layers, and every product op read as an Einsum."""

import string
from dataclasses import dataclass
from typing import Self

from optihost import shapes
from optihost.composites.base import Composite, nodes_between
from optihost.composites.spelling import is_stored, rank_of, reader, source
from optihost.ir.graph.handles import Node, Value
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait

PRODUCTS = (*sorted(ops_with(Trait.PRODUCT)), "Einsum")


def equation(node: Node) -> str:
    """The Einsum equation of a product op."""
    attrs = node.attrs
    if node.op == "Einsum":
        return str(attrs["equation"])
    left = "km" if attrs.get("transpose_a") or attrs.get("adj_x") else "mk"
    right = "nk" if attrs.get("transpose_b") or attrs.get("adj_y") else "kn"
    return f"...{left},...{right}->...mn" if "adj_x" in attrs else f"{left},{right}->mn"


def labels(node: Node) -> list[str] | None:
    """One letter for each axis of a real product's two inputs and of its output. None where a rank is unknown."""
    terms = equation(node).replace("->", ",").split(",")
    if len(terms) != 3 or len(node.inputs) != 2 or not (node.is_pure and node.output.dtype.is_float):
        return None
    spare = "".join(letter for letter in string.ascii_letters if letter not in "".join(terms))
    counts = [0, 0]
    for index, (term, value) in enumerate(zip(terms, node.inputs, strict=False)):
        if "..." in term:
            if (rank := rank_of(value)) is None or rank < len(term) - 3:
                return None
            counts[index] = rank - len(term) + 3
    terms = [
        term.replace("...", spare[:count][::-1]) for term, count in zip(terms, [*counts, max(counts)], strict=True)
    ]
    return terms if all(len(set(term)) == len(term) for term in terms) else None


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
        x, weights, *arguments = map(source, anchor.inputs)
        steps = anchor.attrs.get("fused_ops", ())
        if not is_stored(weights) or is_stored(x) or (text := _layer_equation(anchor, weights)) is None:
            return None
        if (steps or arguments) and (steps[:1] != ("BiasAdd",) or len(arguments) != 1 or len(steps) > 2):
            return None
        output, bias = (anchor.output, arguments[0]) if steps else _biased(anchor.output, text)
        if text.startswith("...k,") and (whole := _unflattened(x, output)):
            x, output = whole
            output, bias = (output, bias) if bias else _biased(output, text)
        flat = anchor.inputs[0] if anchor.inputs[0].node.use_count > 1 else None  # several layers may share it
        nodes, activation = nodes_between([x, flat, weights, bias], output), steps[1] if len(steps) > 1 else None
        return cls(output=output, nodes=nodes, x=x, weights=weights, bias=bias, equation=text, activation=activation)


def _layer_equation(node: Node, weights: Value) -> str | None:
    """The product's equation, with one spelling for the usual layer. None unless it sums over an axis of the weights."""
    text = equation(node)
    left, _, right = text.partition("->")[0].partition(",")
    result = text.partition("->")[2]
    if weights.fact.rank in (2, None) and node.has(Trait.PRODUCT):
        right = right.removeprefix("...")
    summed = set(left) & set(right) - set(result) - {"."}
    if not summed or "..." in right:
        return None
    if len(right) == 2 and summed == {left[-1]} and result == left[:-1] + right.replace(left[-1], ""):
        return "...k,kn->...n" if right[0] == left[-1] else "...k,nk->...n"
    return f"{left},{right}->{result}"


def _biased(product: Value, text: str) -> tuple[Value, Value | None]:
    """The product with its bias, and the bias, if the next node adds one stored number for each output feature."""
    user = reader(product)
    if user is None or user.op not in ("BiasAdd", *ops_with(Trait.ADD)) or user.attrs.get("data_format") == "NCHW":
        return product, None
    others = [each for each in map(source, user.inputs) if each != product]
    if len(others) != 1 or not is_stored(others[0]):
        return product, None
    weights, result = text.partition(",")[2].split("->")
    shape, features = others[0].shape or (), len(result) - len(result.rstrip(weights))
    rank = product.fact.rank
    is_bias = all(size == 1 for size in shape[: len(shape) - features]) and len(shape) <= (rank or len(shape))
    return (user.output, others[0]) if is_bias else (product, None)


def _unflattened(flat: Value, product: Value) -> tuple[Value, Value] | None:
    """The input and the output with all of their axes, where Reshapes only flatten and restore the leading ones."""
    back = reader(product)
    if flat.node.op != "Reshape" or not flat.node.is_pure or back is None or back.op != "Reshape":
        return None
    x = source(flat.node.inputs[0])
    before, rows, after = x.shape, flat.shape, back.output.shape
    if not (before and rows and after and shapes.same(before[:-1], after[:-1]) and shapes.same(before[-1:], rows[-1:])):
        return None
    return x, back.output

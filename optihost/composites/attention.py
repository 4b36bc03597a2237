"""Dot-product attention."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from optihost import shapes
from optihost.composites.base import Composite, nodes_between
from optihost.composites.products import PRODUCTS, labels
from optihost.composites.spelling import factor, reader
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin, readers

_MAX_STEPS = 10
_NEGLIGIBLE = 1e-6
"""Hugging Face adds 1e-9 to all scores, which the softmax does not notice."""


class Mask(NamedTuple):
    """One step that changes the scores, or the probabilities. Its values broadcast against (..., queries, keys)."""

    kind: Literal["add", "subtract", "multiply", "keep", "drop"]
    """The last two select: `fill` is taken where `value` is false for "keep", and where it is true for "drop"."""
    value: Value
    fill: Value | None = None
    after_softmax: bool = False


class _Scores(NamedTuple):
    product: Node
    terms: list[str]
    """The labels of the product's inputs, and of the scores as they are now."""
    scale: float = 1.0
    masks: tuple[Mask, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Attention(Composite):
    """`softmax(masks(scale * query @ keyᵀ)) @ value`, without the dense layers around it."""

    query: Value
    key: Value
    value: Value
    scale: float
    """It is 1 once it has been folded into the weights of the query."""
    masks: tuple[Mask, ...]
    """In the order in which they apply."""
    query_axes: tuple[int, ...]
    """The permutation that transposes the query to (..., length, depth). The next three do the same for the others."""
    key_axes: tuple[int, ...]
    value_axes: tuple[int, ...]
    output_axes: tuple[int, ...]

    anchors = ("Softmax",)
    last_ops = (*PRODUCTS, "Transpose")

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        logits, probabilities = _softmax_ends(anchor)
        scores = _scores(logits, _MAX_STEPS) if anchor.is_pure else None
        if scores is None or len(order := scores.terms[2]) < 2:
            return None
        batch, queries, keys = order[:-2], order[-2], order[-1]
        first, second = zip(scores.product.inputs, scores.terms, strict=False)
        (query, query_term), (key, key_term) = (second, first) if keys in first[1] else (first, second)
        depth = "".join(set(query_term) & set(key_term) - set(order))
        if len(depth) != 1 or queries in key_term or keys in query_term:
            return None
        masks, probabilities, product = _weighted(probabilities)
        terms = None if product is None else labels(product)
        if product is None or terms is None:
            return None
        side = [origin(each) for each in product.inputs].index(origin(probabilities))
        own, value_term, result = terms[side], terms[1 - side], terms[2]
        width = "".join(set(value_term) - set(own))
        if len(own) != len(order) or len(width) != 1 or own[-1] in result or own[-2] in value_term:
            return None
        query, query_axes, query_scale = _operand(query, query_term, batch + queries + depth, scaled=True)
        key, key_axes, key_scale = _operand(key, key_term, batch + keys + depth, scaled=True)
        value, value_axes, _ = _operand(product.inputs[1 - side], value_term, own[:-2] + own[-1] + width, scaled=False)
        output = product.output
        if (user := reader(output)) and (turned := _transposed(user, result)):
            output, result = user.output, turned
        output_axes = _axes(result, own[:-1] + width)
        if not (query_axes and key_axes and value_axes and output_axes) or len(result) != len(own):
            return None
        masks = (*scores.masks, *masks)
        operands = [query, key, value, *(mask.value for mask in masks), *(mask.fill for mask in masks)]
        return cls(
            output=output,
            nodes=nodes_between(operands, output),
            query=query,
            key=key,
            value=value,
            scale=scores.scale * query_scale * key_scale,
            masks=masks,
            query_axes=query_axes,
            key_axes=key_axes,
            value_axes=value_axes,
            output_axes=output_axes,
        )


def _softmax_ends(softmax: Node) -> tuple[Value, Value]:
    """Its input and its output. Old versions of TensorFlow flatten the leading axes around it."""
    flat, back = origin(softmax.inputs[0]), reader(softmax.output)
    if flat.node.op == "Reshape" and flat.node.is_pure and back is not None and back.op == "Reshape":
        whole = flat.node.inputs[0]
        if whole.shape and flat.shape and shapes.same(whole, back.output) and whole.shape[-1] == flat.shape[-1]:
            return whole, back.output
    return flat, softmax.output


def _scores(value: Value, steps: int) -> _Scores | None:
    """The product that a value comes from, with what has been done to it since."""
    node = origin(value).node
    if not steps or not node.is_pure:
        return None
    if node.op in PRODUCTS:
        terms = labels(node)
        return None if terms is None else _Scores(node, terms)
    if node.op == "Transpose":
        scores = _scores(node.inputs[0], steps - 1)
        order = scores and not scores.masks and _transposed(node, scores.terms[2])
        return scores._replace(terms=[*scores.terms[:2], order]) if scores and order else None
    if (scaled := _scaled(node)) and (scores := _scores(scaled[0], steps - 1)) and not scores.masks:
        return scores._replace(scale=scores.scale * scaled[1])
    for inner, mask in _masks(node):
        if scores := _scores(inner, steps - 1):
            shift = factor(mask.value, inner) if mask.kind == "add" and steps == _MAX_STEPS else None
            is_negligible = shift is not None and abs(shift) < _NEGLIGIBLE
            return scores if is_negligible else scores._replace(masks=(*scores.masks, mask))
    return None


def _masks(node: Node) -> list[tuple[Value, Mask]]:
    """Each way to read a node as a mask, with the input that it is applied to."""
    inputs = [origin(each) for each in node.inputs]
    match node.op, inputs:
        case ("Add" | "AddV2" | "Mul", [left, right]):
            kind: Literal["add", "multiply"] = "multiply" if node.op == "Mul" else "add"
            return [(left, Mask(kind, right)), (right, Mask(kind, left))]
        case ("Sub", [left, right]):
            return [(left, Mask("subtract", right))]
        # The old Select lines up a vector of conditions with the first axis.
        case ("SelectV2" | "Select", [where, left, right]) if node.op == "SelectV2" or shapes.same(where, left):
            return [(left, Mask("keep", where, right)), (right, Mask("drop", where, left))]
    return []


def _weighted(probabilities: Value) -> tuple[tuple[Mask, ...], Value, Node | None]:
    """The masks after the softmax, what they give, and the product that weights the values by that."""
    masks: list[Mask] = []
    for _ in range(_MAX_STEPS):
        users = [user for user in readers(probabilities) if user.op in PRODUCTS or _masks(user)]
        if products := [user for user in users if user.op in PRODUCTS]:
            return tuple(masks), probabilities, products[0]
        found = [mask for inner, mask in _masks(users[0]) if inner == probabilities] if len(users) == 1 else []
        if not found or found[0].kind in ("add", "subtract") or not users[0].is_pure:
            break
        masks.append(found[0]._replace(after_softmax=True))
        probabilities = users[0].output
    return (), probabilities, None


def _scaled(node: Node) -> tuple[Value, float] | None:
    """The input of a node that multiplies or divides by a number, and the factor."""
    if node.op not in ("Mul", "RealDiv", "Div") or not node.is_pure:
        return None
    left, right = node.inputs
    if number := factor(origin(right), left):
        return left, number if node.op == "Mul" else 1 / number
    return (right, number) if node.op == "Mul" and (number := factor(origin(left), right)) else None


def _transposed(node: Node, term: str) -> str | None:
    """The labels of a Transpose's output, given those of its input."""
    order = node.inputs[1].fact.ints if node.op == "Transpose" and node.is_pure else None
    return "".join(term[axis] for axis in order) if order and sorted(order) == list(range(len(term))) else None


def _axes(term: str, wanted: str) -> tuple[int, ...]:
    """The permutation from one order of labels to another, in which an operand may lack leading batch axes."""
    wanted = wanted[-len(term) :]
    return tuple(map(term.index, wanted)) if sorted(term) == sorted(wanted) else ()


def _operand(value: Value, term: str, wanted: str, scaled: bool) -> tuple[Value, tuple[int, ...], float]:
    """An operand before the Transposes and the scales that only it uses, with its permutation and their factor."""
    value, axes, scale = origin(value), _axes(term, wanted), 1.0
    while axes and reader(value):
        node = value.node
        if order := _transposed(node, "".join(map(chr, range(len(axes))))):
            value, axes = origin(node.inputs[0]), tuple(ord(order[axis]) for axis in axes)
        elif scaled and (found := _scaled(node)):
            value, scale = origin(found[0]), scale * found[1]
        else:
            break
    return value, axes, scale

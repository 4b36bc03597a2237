"""Split a dense layer over the parts of its concat, so that a repeated part is multiplied once and never copied.

    concat(tile(user), item) @ [a; b]  =  item @ b + user @ a

That only reorders the product's sum. An attention over a history goes further, with a query `q` and keys `k`:

    concat(q, k, q - k, q * k) @ [a; b; c; d]  =  q @ (a + c + k * d) + k @ (b - c)

This regroups the terms, so without `--fast-math` both must be known to be small, as the rows of a constant table are.
A difference is merged only where that does not raise the bound on the rounding error. Weights are made from the keys only
for a request with enough queries, which is chosen at run time. A model that can still be trained stays as it is.

Before:
    user = Placeholder(dtype=float32, shape=<1, 8>)
    items = Placeholder(dtype=float32, shape=<100, 1>)
    users = Tile(user, [100, 1])
    both = ConcatV2(users, items, 1)
    y = MatMul(both, float32[9, 1]{1, 2, 3, 4, 5, 6, 7, 8, 9})
After:
    user = Placeholder(dtype=float32, shape=<1, 8>)
    items = Placeholder(dtype=float32, shape=<100, 1>)
    own = MatMul(items, float32[1, 1]{9})
    shared = MatMul(user, float32[8, 1]{1, 2, 3, 4, 5, 6, 7, 8})
    bias = Reshape(shared, [1])
    y = BiasAdd(own, bias)
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, Size, Trait, Value, composites, shapes

from ..reading.cpu import cpu_nodes
from ..reading.operands import own_weights
from ..reading.products import is_dense
from ..reading.repeats import read_repeat
from ._bounds import largest
from ._choosing import choose

_WIDTH_FOR_A_BIAS, _WIDTH_FOR_A_SUM = 8, 32
"""How many repeated columns pay for a product of their own: if that becomes the bias, and if it takes another pass."""
_FEWEST_COPIES = 4
_FEWEST_QUERIES = 32
"""From this many queries on, making weights from the keys costs less than it saves."""
_MOST_MADE_WEIGHTS = 1 << 21
_SMALL = 2.0**20
"""No sum of products of three such numbers overflows."""
_LARGEST_SUBTRACTED = 2.0**5
"""A feature that is larger than those of an embedding may count only by its difference, whose digits merging would lose."""

_Axes = frozenset[tuple[int, int | Size | None]]
"""The axes along which a core is repeated, each with the core's own size there."""


@dataclass(eq=False)
class _Term:
    """One part of the concat, with its rows of the weights."""

    value: Value
    core: Value
    """The same without its copies."""
    axes: _Axes
    weights: Array


_AreSmall = Callable[[Sequence[_Term], float], bool]
"""Whether the terms' values are known to be within a limit, and their weights are small."""


def optihost_optimize(graph: Graph, item: Item) -> None:
    bounds: dict[Value, float] = {}

    def are_small(terms: Sequence[_Term], limit: float) -> bool:
        return item.fast_math or all(
            np.abs(t.weights).max() <= _SMALL and largest(t.core, bounds) <= limit for t in terms
        )

    for node in [] if item.trainable else cpu_nodes(graph, item, "MatMul", "BatchMatMulV2", "Einsum"):
        if (concat := _concat_before(node)) and (terms := _terms(concat, node)):
            _split(node, concat, terms, are_small)


def _concat_before(product: Node) -> Node | None:
    """The concat along the last axis that a product reads, perhaps with its leading axes flattened."""
    x = product.inputs[0]
    node = x.node
    if node.op == "Reshape" and node.is_pure and x.shape and len(x.shape) == 2:
        node = node.inputs[0].node
    if node.op != "ConcatV2" or not node.is_pure or not is_dense(product):
        return None
    shape = node.output.shape or ()
    is_last = 2 <= len(shape) <= 5 and shapes.axis(node.inputs[-1], len(shape)) == len(shape) - 1
    return node if is_last and shapes.same(shape[-1:], (x.shape or ())[-1:]) else None


def _terms(concat: Node, product: Node) -> list[_Term]:
    parts, rank = concat.inputs[:-1], len(concat.output.shape or ())
    repeats = [read_repeat(part) for part in parts]
    widths = [part.shape[-1] if part.shape and len(part.shape) == rank else None for part in parts]
    weights = own_weights(product.inputs[1]) if any(repeats) else None
    if weights is None or weights.ndim != 2 or not weights.size or not np.isfinite(weights).all():
        return []
    ends = np.cumsum([width if isinstance(width, int) and width else -len(weights) for width in widths])
    if ends[-1] != len(weights) or not all(isinstance(width, int) and width for width in widths):
        return []
    terms = []
    for part, repeat, rows in zip(parts, repeats, np.split(weights, ends[:-1]), strict=True):
        total = Size.product([(part.shape or ())[axis] for axis in repeat.axes]) if repeat else 0
        own = Size.product(repeat.sizes) if repeat else 0
        are_few = isinstance(total, int) and isinstance(own, int) and total < _FEWEST_COPIES * own
        if repeat is None or rank - 1 in repeat.axes or are_few:
            terms.append(_Term(part, part, frozenset(), rows))
        else:
            terms.append(_Term(part, repeat.source, frozenset(zip(repeat.axes, repeat.sizes, strict=True)), rows))
    return terms


def _operands(term: _Term, terms: Sequence[_Term]) -> tuple[_Term, _Term] | None:
    """The two other parts of which this one is an elementwise function, if one of them is repeated."""
    if not term.value.node.is_pure or len(term.value.node.inputs) != 2:
        return None
    found = [
        next(
            (each for each in terms if value in (each.value, each.core) and len(each.weights) == len(term.weights)),
            None,
        )
        for value in term.value.node.inputs
    ]
    left, right = found
    return (left, right) if left and right and left is not right and (left.axes or right.axes) else None


def _merge_differences(terms: list[_Term], are_small: _AreSmall) -> list[_Term]:
    """Fold the weights of `a - b` and `a + b` into those of `a` and `b`.

    The error of a product is bounded by its length times the sum of its terms' magnitudes. So that does not grow while
    the folded weights stay within the factor by which an attention's product gets shorter.
    """
    for term in list(terms):
        node = term.value.node
        if not (node.op == "Sub" or node.has(Trait.ADD)) or not (pair := _operands(term, terms)):
            continue
        merged = pair[0].weights + term.weights, pair[1].weights + term.weights * (-1 if node.op == "Sub" else 1)
        pairs = list(zip(pair, merged, strict=True))
        keeps_bound = all((np.abs(new).sum(0) <= 4 * np.abs(old.weights).sum(0)).all() for old, new in pairs)
        if keeps_bound and are_small([*pair, term], _LARGEST_SUBTRACTED):
            for old, new in pairs:
                old.weights = new
            terms.remove(term)
    return terms


def _split(product: Node, concat: Node, terms: list[_Term], are_small: _AreSmall) -> None:
    shape, count = concat.output.shape or (), len(terms)
    terms = _merge_differences(terms, are_small)
    attention = _attention(terms, shape, are_small)
    groups = _groups(terms, shape, keeps_all=attention is not None)
    if (len(groups) < 2 and len(terms) == count) or frozenset.intersection(*groups):
        return
    tail, bias = _tail(product)
    root, is_flat = (product, *tail)[-1], product.inputs[0].node != concat
    activation = root if root.has(Trait.ACTIVATION) else None
    with product.graph.edit("split_product", root) as edit:
        build = edit.build

        def finished(value: Value) -> Value:
            return build.copy(activation, [value]).output if activation else value

        if attention is None:
            result = finished(_summed(build, groups, len(shape), bias))
        else:
            result = _attend(build, attention, bias, finished)
        if is_flat and len(shape) > 2:
            result = build.Reshape(result, [-1, terms[0].weights.shape[1]])
        edit.replace(root, result)


def _tail(product: Node) -> tuple[list[Node], Array | None]:
    """The bias's node and the activation that follow a product, and that constant bias."""
    addition, added, activation = composites.Tail.after(product.output)
    bias = added.constant if added else None
    if addition and (bias is None or bias.shape != (product.inputs[1].shape or ())[-1:]):
        return [], None
    return [node for node in (addition, activation) if node], bias


def _groups(terms: list[_Term], shape: Sequence[object], *, keeps_all: bool) -> dict[_Axes, list[_Term]]:
    """The terms by the axes along which they are repeated, the least repeated first. Too few columns keep their copies."""
    groups: dict[_Axes, list[_Term]] = {}
    for term in terms:
        fewest = (
            0 if keeps_all else _WIDTH_FOR_A_BIAS if len(shape) == 2 and term.axes == {(0, 1)} else _WIDTH_FOR_A_SUM
        )
        if sum(len(each.weights) for each in terms if each.axes == term.axes) >= fewest:
            groups.setdefault(term.axes, []).append(term)
        else:
            groups.setdefault(frozenset(), []).append(_Term(term.value, term.value, frozenset(), term.weights))
    return dict(sorted(groups.items(), key=lambda each: len(each[0])))


def _dense(build: Builder, x: Value, weights: Array, bias: Array | Value | None) -> Value:
    matrix = np.ascontiguousarray(weights)
    product = build.MatMul(x, matrix) if x.fact.rank == 2 else build.BatchMatMulV2(x, matrix)
    return product if bias is None else build.BiasAdd(product, bias)


def _summed(build: Builder, groups: dict[_Axes, list[_Term]], rank: int, bias: Array | Value | None) -> Value:
    """The sum of one product for each group. The smallest takes the bias, and one of a single row is the next one's."""
    total: Value | None = None
    for terms in reversed(groups.values()):
        repeats = [repeat for term in terms if term.axes and (repeat := read_repeat(term.value))]
        cores = [repeat.core(build) for repeat in repeats] or [term.core for term in terms]
        x = build.ConcatV2(cores, rank - 1) if len(cores) > 1 else cores[0]
        weights = np.concatenate([term.weights for term in terms])
        if total is not None and set((total.shape or (None, None))[:-1]) == {1}:
            bias, total = build.Reshape(total, [weights.shape[1]]), None
        product = _dense(build, x, weights, bias)
        if repeats and not repeats[0].is_broadcast:
            product = repeats[0].around(build, product, repeats[0].axes)
        bias, total = None, product if total is None else build.AddV2(product, total)
    assert total is not None
    return total


def _attention(terms: list[_Term], shape: Sequence[object], are_small: _AreSmall) -> tuple[_Term, _Term, _Term] | None:
    """Queries, keys and their products, if those are all of the terms and every query meets the same few keys."""
    for term in terms if len(terms) == len(shape) == 3 else []:
        pair = _operands(term, terms) if term.value.node.op == "Mul" else None
        if pair is None:
            continue
        queries, keys = sorted(pair, key=lambda each: (0, 1) in each.axes)
        steps = shape[1] if isinstance(shape[1], int) else math.inf
        is_few = 0 < steps * term.weights.size <= _MOST_MADE_WEIGHTS
        if queries.axes == {(1, 1)} and keys.axes == {(0, 1)} and is_few and are_small(terms, _SMALL):
            return queries, keys, term
    return None


def _attend(
    build: Builder, attention: tuple[_Term, _Term, _Term], bias: Array | None, finished: Callable[[Value], Value]
) -> Value:
    queries, keys, products = attention
    (count, steps, _), (depth, width) = products.value.shape or (), products.weights.shape
    assert isinstance(steps, int)
    q, k = (build.Reshape(each.core, [size, depth]) for each, size in ((queries, -1), (keys, steps)))
    shift = _dense(build, k, keys.weights, bias)
    # As arguments, the weights are stored once, and the choice stays stateless when they become variables.
    a, d = (build.constant(np.ascontiguousarray(each.weights)) for each in (queries, products))

    def with_made_weights() -> Value:
        # For each column of the queries, [key, 1] @ [d; a] gives k * d + a for all keys in one pass.
        pairs = build.Pack([build.Transpose(k, [1, 0]), build.Fill([depth, steps], np.float32(1))], axis=2)
        weights = build.BatchMatMulV2(pairs, build.Pack([d, a], axis=1))
        wide = build.MatMul(q, build.Reshape(weights, [depth, steps * width]))
        return build.Reshape(finished(build.BiasAdd(wide, build.Reshape(shift, [steps * width]))), [-1, steps, width])

    def with_given_weights() -> Value:
        pairs = build.Reshape(build.Mul(build.ExpandDims(q, 1), k), [-1, depth])
        joint = build.Reshape(build.MatMul(pairs, d), [-1, steps, width])
        return finished(build.AddV2(build.AddV2(joint, build.ExpandDims(build.MatMul(q, a), 1)), shift))

    are_many: bool | Value
    if isinstance(count, int):
        are_many = count >= _FEWEST_QUERIES
    else:
        are_many = build.GreaterEqual(build.Size(q, out_type=DType.int64), np.int64(_FEWEST_QUERIES * depth))
    return choose(build, "attention", are_many, [q, k, shift, a, d], with_made_weights, with_given_weights)

"""Recognises the layers that act differently in training: dropout, and a batch norm that uses the batch's statistics."""

import numpy as np

from optihost import Graph, Node, Trait, Value, closure, ops_with, origin
from optihost.patterns import op, var

DRAWS = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
DIVISIONS = ("RealDiv", "Div", "DivNoNan")
_LONGEST_MASK = 6


def _is_uniform(node: Node) -> bool:
    """Whether it gives numbers from 0 up to 1. tf.random.uniform may scale and shift a draw to that same range."""
    for neutral, ops in ((0, ops_with(Trait.ADD)), (1, ("Mul",))):
        if node.op in ops and len(node.inputs) == 2 and known_number(node.inputs[1].node) == neutral:
            node = node.inputs[0].node
    return node.op in DRAWS and not node.output.is_fed


def known_number(node: Node, depth: int = 4) -> float | None:
    """The number that a node gives, if it is a constant or a little arithmetic on constants."""
    if (array := node.output.constant if len(node.outputs) == 1 else None) is not None:
        return float(array.item()) if array.size == 1 and array.dtype != object else None
    if not depth or not node.has(Trait.ELEMENTWISE | Trait.IDENTITY) or node.output.is_fed:
        return None
    numbers = [known_number(value.node, depth - 1) for value in node.inputs]
    if None in numbers:
        return None
    arrays = [np.array(number, value.dtype.numpy) for number, value in zip(numbers, node.inputs, strict=True)]
    results = node.graph.evaluate(node, arrays)
    return None if results is None else float(results[0])


uniform = var.draw.where(lambda value: _is_uniform(value.node))
is_kept = op.GreaterEqual(uniform, var.rate)
"""The mask since TensorFlow 1.14, which is true where an element is kept."""
old_mask = op.Floor(var.keep + uniform)
"""The mask before that, which is 1 or 0."""

_mask = op.Cast(is_kept.shared()).shared() | old_mask.shared()
dropout = (
    op(Trait.SELECT)(
        is_kept.shared(),
        var.scaled,
        var._.where(lambda zero: known_number(zero.node) == 0 or zero.node.op == "ZerosLike"),
    )
    | var.scaled * _mask
)
_kept = op.Cast(is_kept.shared()).shared()
alpha_dropout = var.scale * (var.x * _kept + var.low * (var.one - _kept)) + var.shift
"""It puts `low` in the place of what it drops, and then restores the mean and the variance."""


def only_drops(draw: Value) -> bool:
    """Whether all that is computed from a draw is dropout. With a mask's other uses, it is a part of some other layer."""

    def leads_to_mask(node: Node) -> bool:
        return node.op in ("GreaterEqual", "Cast", "Floor") or node.has(Trait.ADD)

    steps = closure([draw.node], lambda node: filter(leads_to_mask, node.users))
    ends = {user for node in steps for user in node.users if user not in steps}
    return all(
        end.has(Trait.MEASURES) or not (end.use_count or end.is_preserved) or dropout.match(end.output, shared=True)
        for end in ends
        if end.outputs
    )


_corrected = op.Maximum(var.mean_square - op.Square(op.Mean(...)), var._)


def before_casts(value: Value) -> Value:
    """The value before any ops that only change its type or drop its axes."""
    return origin(value, lambda node: node.has(Trait.IDENTITY) or node.op in ("Cast", "Squeeze"))


def moment_of(value: Value) -> Value:
    """The mean or the variance that a value stands for, where tf.nn.moments has corrected it for rounding."""
    match = _corrected.match(before_casts(value), shared=True)
    return before_casts(match["mean_square"] if match else value)


def reduction_of(value: Value) -> Node | None:
    """The Mean that a moment is, or the Sum that it divides by the sum of a mask."""
    node = moment_of(value).node
    if node.op in DIVISIONS and node.inputs[0].node.op == "Sum":
        return node.inputs[0].node
    return node if node.op == "Mean" else None


def unmasked(value: Value) -> list[Value]:
    """A value, and what it is made of if it may only apply a mask."""
    value = before_casts(value)
    is_masked = value.node.op == "Mul" or value.node.has(Trait.SELECT)
    return [value, *map(before_casts, value.node.inputs if is_masked else ())]


def squares_in(reduction: Node) -> list[Node]:
    return [each.node for each in unmasked(reduction.inputs[0]) if each.node.op in ("SquaredDifference", "Square")]


def _is_batch_variance(value: Value) -> bool:
    node = reduction_of(value)
    if node is None or 0 not in (node.inputs[1].fact.ints or ()):
        return False
    return (node.inputs[0].fact.rank or 0) > 1 and bool(squares_in(node))


spelled_out_norm = op.Rsqrt(var._.where(_is_batch_variance) + var._)
"""A batch norm in training mode that is written with plain ops."""


def training_norms(graph: Graph) -> list[Node]:
    """The fused batch norms in training mode. A layer norm may be written as one too, of a reshaped tensor."""
    return [
        node
        for node in graph.nodes(*ops_with(Trait.BATCH_NORM))
        if node.attrs.get("is_training")
        and not (node.attrs["data_format"] == "NCHW" and node.inputs[0].node.op == "Reshape")
    ]


def remove_unread_draws(graph: Graph) -> None:
    """Each random op has a state of its own, so nobody can tell whether one ran if its numbers go nowhere."""
    for draw in graph.nodes(*DRAWS):
        chain = [draw]
        while len(chain) <= _LONGEST_MASK and len(users := chain[-1].users) == 1 and users[0].is_pure:
            chain += users
        if not chain[-1].use_count:
            graph.dissolve(np.array([node.row for node in reversed(chain[1:])], np.int32), rule="unread_draw")
            if draw.is_alive and not draw.use_count:
                graph.become(draw, "NoOp", rule="unread_draw")

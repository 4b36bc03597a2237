"""Make an inference graph of one that was saved in training mode: no dropout, and batch norms on their moving statistics.

This changes the results, so it runs only when named. A batch norm's moving statistics are its own inputs, or are found
through the updates that it makes to them, which are removed. One whose statistics are no longer in the model stays, as
does a dropout whose mask has other uses, and `check_training` warns of them.

Flags: --passes remove_training,remove_controls,remove_identities,prune
Before:
    x = Placeholder(dtype=float32, shape=<2>)
    draw = RandomUniform([2], dtype=float32)
    kept = GreaterEqual(draw, 0.5)
    scaled = Mul(x, 2.0)
    dropped = SelectV2(kept, scaled, 0.0)
    y = Relu(dropped)
After:
    x = Placeholder(dtype=float32, shape=<2>)
    y = Relu(x)
"""

import math
from typing import NamedTuple

from optihost import Builder, Edit, Graph, Item, Node, Trait, Value, closure
from optihost.patterns import rule, rules, var

from ._layers import (
    DIVISIONS,
    alpha_dropout,
    before_casts,
    dropout,
    known_number,
    only_drops,
    reduction_of,
    remove_unread_draws,
    squares_in,
    training_norms,
    unmasked,
)

_NOISE = ("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")


@rule(dropout, same_values=False)
def no_dropout(build: Builder, draw: Value, scaled: Value, rate: Value | None, keep: Value | None) -> Value | None:
    """Dropout scales by 1 / keep and then keeps that share, so on average it gives its input."""
    if not only_drops(draw):
        return None
    number = known_number((keep or rate).node)  # type: ignore[union-attr]
    share = number if keep or number is None else 1 - number
    if scaled.node.op in ("Mul", "RealDiv", "Div"):
        x, factor = scaled.node.inputs
        known, power = known_number(factor.node), -1 if scaled.node.op == "Mul" else 1
        is_keep = factor == keep or {**((1 - var.rate).match(factor, shared=True) or {})} == {"rate": rate}
        if (power == 1 and is_keep) or (known and share and math.isclose(known**power, share, rel_tol=1e-2)):
            return x
    return scaled * (keep or build.Sub(1.0, rate))


@rule(alpha_dropout, same_values=False)
def no_alpha_dropout(x: Value, rate: Value, low: Value, one: Value, scale: Value, shift: Value) -> Value | None:
    """Its scale and its shift are those that give the result the mean 0 and the variance 1, if the input has them."""
    numbers = [known_number(value.node) for value in (rate, low, one, scale, shift)]
    if len(known := [number for number in numbers if number is not None]) < len(numbers) or not 0 < known[0] < 1:
        return None
    share, dropped, *given = known
    factor = ((1 - share) * (1 + share * dropped**2)) ** -0.5
    wanted = (1, factor, -factor * dropped * share)
    return x if all(math.isclose(*pair, rel_tol=2e-2) for pair in zip(given, wanted, strict=True)) else None


class _Update(NamedTuple):
    """A write that moves a variable toward a statistic of the batch."""

    write: Node
    moving: Value
    statistic: Value


def _reads(value: Value, variable: Value) -> bool:
    source = before_casts(value)
    return variable in (source, *source.node.inputs[: source.node.op in ("ReadVariableOp", "Identity")])


def _fits(statistic: Value, moving: Value) -> bool:
    """A function's argument may not show its shape, and a moving average has the shape of its statistic."""
    return statistic.dtype is moving.dtype and (moving.shape is None or statistic.fact.rank in (None, moving.fact.rank))


def _is_statistic(value: Value) -> bool:
    return reduction_of(value) is not None or before_casts(value).node.has(Trait.BATCH_NORM)


def _operands(value: Value, depth: int) -> list[Value]:
    """What a few binary ops combine into a value."""
    if not depth or _is_statistic(value) or not before_casts(value).node.has(Trait.BINARY):
        return [value]
    return [each for operand in before_casts(value).node.inputs for each in _operands(operand, depth - 1)]


def _updates(graph: Graph) -> list[_Update]:
    """`moving -= (moving - statistic) * rate`, or `moving = moving * decay + statistic * rate`."""
    found = []
    for write in graph.nodes("AssignSub", "AssignSubVariableOp", "Assign", "AssignVariableOp"):
        variable, change = write.inputs
        operands = _operands(change, 2)
        moving, statistics = (
            [each for each in operands if _reads(each, variable)],
            list(filter(_is_statistic, operands)),
        )
        if len(moving) == len(statistics) == 1:
            found.append(_Update(write, moving[0], statistics[0]))
    return found


def _remove_write(edit: Edit, write: Node) -> None:
    """What is left only passes the control edges on, and gives the variable to whoever read the result."""
    if write.outputs:
        edit.forward(write, write.inputs[0])
    else:
        edit.change(write, op="NoOp", inputs=[], keep_attrs=False)


def _use_moving_statistics(graph: Graph, norm: Node, updates: list[_Update]) -> None:
    own = {before_casts(each.statistic).port: each for each in updates if before_casts(each.statistic).node == norm}
    given = norm.inputs[3:]
    if own.keys() == {1, 2}:
        given = [own[1].moving, own[2].moving]
    elif any(0 in (value.shape or ()) for value in given):
        return
    # With a factor, the op averages by itself, and its outputs are written as they are.
    writes = [user for value in norm.outputs[1:3] for user in value.users if user.op in ("Assign", "AssignVariableOp")]
    with graph.edit("moving_statistics", norm, same_values=False) as edit:
        for write in dict.fromkeys([*writes, *(each.write for each in own.values())]):
            _remove_write(edit, write)
        edit.change(
            norm, inputs=[*norm.inputs[:3], *given], attrs={"is_training": False, "exponential_avg_factor": None}
        )


def _divides(variance: Value) -> bool:
    """Whether something is divided by its root."""

    def passes_on(node: Node) -> bool:
        return node.has(Trait.IDENTITY | Trait.RESHAPE | Trait.ADD) or node.op in ("Cast", "Maximum", "Sqrt")

    steps = closure([variance.node], lambda node: filter(passes_on, node.users))
    return any(
        user.op in ("Rsqrt", "Reciprocal", "Pow") or (user.op in DIVISIONS and user.inputs[1].node in steps)
        for node in steps
        for user in node.users
    )


def _spelled_out_norms(updates: list[_Update]) -> list[tuple[_Update, _Update]]:
    """The updates of a mean and of a variance that normalize the tensor that both are taken from.

    A moving average alone makes no batch norm: a model may keep one only to be monitored.
    """
    moments = [
        (each, reduction)
        for each in updates
        if (reduction := reduction_of(each.statistic))
        and len(each.statistic.users) > 1
        and _fits(each.statistic, each.moving)
    ]
    means: dict[Value, list[_Update]] = {}
    for update, reduction in moments:
        for x in unmasked(reduction.inputs[0]):
            means.setdefault(x, []).append(update)
    pairs = []
    for variance, reduction in moments:
        for square in squares_in(reduction) if _divides(variance.statistic) else ():
            squared = unmasked(square.inputs[0])
            sources = [squared[0], *(before_casts(x.node.inputs[0]) for x in squared if x.node.op == "Sub")]
            found = next((means[x] for x in sources if x in means), [])
            if len(found) == 1:
                pairs.append((found[0], variance))
    return pairs


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    remove_unread_draws(graph)
    updates = _updates(graph)
    for norm in training_norms(graph):
        _use_moving_statistics(graph, norm, updates)
    for pair in _spelled_out_norms(updates):
        with graph.edit("moving_moments", pair[0].write, same_values=False) as edit:
            for write, moving, statistic in pair:
                _remove_write(edit, write)
                edit.reroute(statistic, moving)
    # Nothing tells the noise of a regularizer from the sampling that a generative model needs.
    if noise := [node for node in graph.nodes(*_NOISE) if node.output.users]:
        item.warn(
            f"remove_training leaves the Gaussian noise {noise[0].name!r}, so the model is still random. "
            "If that noise is only for training, export the model again with training=False."
        )


_apply_rules = rules(no_alpha_dropout, no_dropout)

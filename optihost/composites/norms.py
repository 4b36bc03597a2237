"""Layer normalization and RMS normalization."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from optihost import shapes
from optihost.composites.base import Composite, nodes_between
from optihost.composites.spelling import is_stored, matches, matches_after, number, rank_of, reader, times
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.identities import origin
from optihost.ops.facts import Size
from optihost.ops.traits import Trait
from optihost.patterns import Match, Pattern, attr, op, scalar, var

_x, _gamma, _beta = var.x, var.gamma, var.beta


def _mean(of: Pattern, name: str) -> Pattern:
    """Exporters give each mean a constant of its own for the axes, so these are compared after matching."""
    return op.Mean(of, getattr(var, f"{name}_axes"), keep_dims=True)


def _square(of: Pattern) -> Pattern:
    return times(1, of, of)


def _divided(of: Pattern, by: Pattern, *gamma: Pattern, sign: int = 1) -> Pattern:
    """`sign * of * gamma / sqrt(by + epsilon)`."""
    inverse, root = (each(by + scalar.epsilon).named("anchor") for each in (op.Rsqrt, op.Sqrt))
    return times(sign, inverse, of, *gamma) | times(sign, of, *gamma, over=root)


def _variance() -> Pattern:
    mean = _mean(_x, "inner")
    squares = _mean(op.SquaredDifference(_x, mean) | _square(_x - mean), "squares")
    difference = squares - _square(_mean(_x - mean, "rest")) | _mean(_square(_x), "squares") - _square(mean)
    return squares | op.Maximum(difference, 0) | difference


def _layer_norm(*gamma: Pattern) -> Pattern:
    mean, variance = _mean(_x, "outer"), _variance()
    # `tf.nn.batch_normalization` scales x and its mean separately.
    scaled, centre = _divided(_x, variance, *gamma), _divided(mean, variance, *gamma)
    negated = _divided(mean, variance, *gamma, sign=-1)
    shift = _beta - centre | negated + _beta | negated
    return _divided(_x - mean, variance, *gamma) | scaled + shift | scaled - centre


_LAYER_NORM = _layer_norm() | _layer_norm(_gamma)
_RMS_NORM = _divided(_x, _mean(_square(_x), "squares")) | _divided(_x, _mean(_square(_x), "squares"), _gamma)
# tf-keras makes each row a channel of a batch norm in training mode.
_WIDTH = op.Prod(op.StridedSlice(op.Shape(_x), var.first, var._, [1], begin_mask=0, end_mask=1), [0])
_ROWS = op.Reshape(_x, op.Pack(1, var._, _WIDTH, 1) | var._)
_ROWS_AS_CHANNELS = op.Reshape(
    op(Trait.BATCH_NORM)(_ROWS, var.ones, var.zeros, ..., is_training=True, data_format="NCHW", epsilon=attr.epsilon),
    op.Shape(_x).named("restored") | var._,
)


class _Norm(NamedTuple):
    output: Value
    x: Value
    axes: tuple[int, ...]
    epsilon: float
    gamma: Value | None = None
    beta: Value | None = None

    def is_parameter(self, value: Value) -> bool:
        """Whether a value can be gamma or beta: it is the same for every row."""
        shape, whole = value.shape, self.x.shape
        if shape is None:
            return is_stored(value)
        if whole is None:
            return is_stored(value) and sum(size != 1 for size in shape) <= len(self.axes)
        sizes = enumerate(shape, -len(shape))
        return len(shape) <= len(whole) and all(
            size == 1 or (axis in self.axes and (size == whole[axis] or _may_be(whole[axis], size, value)))
            for axis, size in sizes
        )

    def extended(self, field: str, *ops: str) -> "_Norm":
        """With the next node as well, if it applies gamma or beta."""
        user = reader(self.output)
        if (
            self.beta
            or getattr(self, field)
            or not user
            or user.op not in ops
            or user.attrs.get("data_format") == "NCHW"
        ):
            return self
        others = [each for each in map(origin, user.inputs) if each != self.output]
        changes: dict[str, Any] = {field: others[0]} if len(others) == 1 and self.is_parameter(others[0]) else {}
        return self._replace(output=user.output, **changes) if changes else self

    def fields(self) -> dict[str, Any]:
        nodes = nodes_between([self.x, self.gamma, self.beta], self.output)
        return {"nodes": nodes, **self._asdict()}


def _may_be(unknown: object, size: object, parameter: Value) -> bool:
    """Where a model leaves its width open, as it does before freezing, its stored parameters tell it."""
    return not isinstance(unknown, int) and isinstance(size, int) and is_stored(parameter)


def _read(match: Match) -> _Norm | None:
    """The norm that a formula has matched, if its means agree, are over rows, and its parameters are the same for each."""
    x, rank = match["x"], match["x"].fact.rank
    listed = [value.fact.ints for name, value in match.items() if name.endswith("_axes") and value is not None]
    choices = {ints and tuple(sorted(a - rank if rank and a >= 0 else a for a in ints)) for ints in listed}
    if len(choices) != 1 or not (axes := choices.pop()) or (axes[0] == -(rank or 0) and rank != 1):
        return None
    if len(axes) > 1 and axes != tuple(range(-len(axes), 0)):
        return None  # an instance norm or a group norm
    norm = _Norm(match.root.output, x, axes, match["epsilon"], match["gamma"], match.get("beta"))
    if not all(norm.is_parameter(each) for each in (norm.gamma, norm.beta) if each):
        return None
    return norm


def _formula(anchor: Node, pattern: Pattern) -> _Norm | None:
    return next(filter(None, map(_read, matches_after(anchor, pattern, steps=4))), None)


def _by_batch_norm(anchor: Node) -> _Norm | None:
    back = reader(anchor.output)
    match = back and next(matches(_ROWS_AS_CHANNELS, back.output), None)
    if not match or (_filling(match["ones"]), _filling(match["zeros"])) != (1, 0):
        return None
    x, output, flat = match["x"], match.root.output, anchor.inputs[0].shape
    if not flat or len(flat) != 4 or (flat[0], flat[3]) != (1, 1) or not (match["restored"] or shapes.same(x, output)):
        return None
    if match["first"] and (first := match["first"].fact.ints) and (rank := rank_of(x)):
        counts = [rank - first[0]] if 0 < first[0] < rank else []
    else:
        counts = [count for count in range(1, len(x.shape or ())) if Size.product(x.shape[-count:]) == flat[2]]
    return _Norm(output, x, tuple(range(-counts[0], 0)), match["epsilon"]) if counts else None


def _filling(value: Value) -> float | None:
    return number(value.node.inputs[1] if value.node.op == "Fill" and value.node.is_pure else value)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Composite):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with the mean and the variance of x along `axes`."""

    x: Value
    axes: tuple[int, ...]
    """Counted from the end, unless the rank is unknown: then they are as the model gives them."""
    epsilon: float
    gamma: Value | None
    beta: Value | None

    anchors = ("Rsqrt", "Sqrt", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
    last_ops = ("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Div", "Reshape")

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        norm = _by_batch_norm(anchor) if anchor.has(Trait.BATCH_NORM) else _formula(anchor, _LAYER_NORM)
        return norm and cls(**norm.extended("gamma", "Mul").extended("beta", "Add", "AddV2", "BiasAdd").fields())


@dataclass(frozen=True, kw_only=True)
class RMSNorm(Composite):
    """`x / sqrt(mean(x * x) + epsilon) * gamma`, with the mean along `axes`."""

    x: Value
    axes: tuple[int, ...]
    """As for `LayerNorm`."""
    epsilon: float
    gamma: Value | None

    anchors = ("Rsqrt", "Sqrt")
    last_ops = ("Mul", "RealDiv", "Div")

    @classmethod
    def around(cls, anchor: Node) -> Self | None:
        norm = _formula(anchor, _RMS_NORM)
        # A layer norm may be written as the RMS norm of a centred tensor.
        if norm is None or (norm.x.node.op == "Sub" and LayerNorm.around(anchor)):
            return None
        fields = norm.extended("gamma", "Mul").fields()
        del fields["beta"]
        return cls(**fields)

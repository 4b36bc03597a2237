"""Drawing a whole input from a fixed seed, in a shape that the model is likely to accept."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface, pin_inputs
from optihost.runtimes import Dims, Refusal
from optihost.verification.inputs import elements
from optihost.verification.inputs.demands import Demand
from optihost.verification.inputs.elements import Style

_MAX_ELEMENTS = 2**28
# For an op that reads an input beside its weights: the input's rank, and the weights' axis that gives its last size.
_WEIGHTED = {"MatMul": (2, 0), "Conv2D": (4, 2), "DepthwiseConv2dNative": (4, 2), "Conv3D": (5, 3)}


STYLES = (
    Style((2, 3), 32, 2, (-1, 1), (0, 99), "words", spans_indices=True),
    Style((2, 3), 32, 2, (0.1, 1), (0, 9), "words", spans_indices=True),
    Style((2, 3), 32, 2, (0.1, 1), (0, 9), "examples"),
    Style((2, 2), 2, 1, (0.1, 1), (0, 1), "numbers"),
    Style((1, 1), 32, 4, (0, 1), (0, 9), "words", channels=3),
    Style((1, 1), 32, 4, (0, 1), (0, 9), "words", channels=1),
    Style((1, 1), 224, 4, (0.1, 1), (1, 1), "examples", channels=3),
    Style((1, 1), 3, 3, (0.1, 1), (0, 1), "words"),
    Style((1, 1), 1, 0, (0.1, 1), (1, 1), "empty"),
    Style((1, 1), 1, 2, (1, 1), (0, 0), "empty"),
)
"""From the most searching to the tamest. Verification uses the first that the original model accepts."""


@dataclass(frozen=True)
class Spec:
    key: str
    dtype: DType
    shape: Dims
    demand: Demand = field(default_factory=Demand, compare=False)
    must_stay_small: bool = field(default=False, compare=False)
    """Whether its values may become sizes or counts, or be cast from floats to integers."""

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.key} ({self.dtype}[{sizes}])"

    @property
    def is_flag(self) -> bool:
        return self.dtype is DType.bool and not self.shape

    @property
    def is_switch(self) -> bool:
        """Whether it turns training or dropout on."""
        is_rate = self.dtype.is_float and not self.shape and re.search("keep|drop", self.key.lower())
        return self.is_flag or bool(is_rate)

    def narrowed(self, dims: Sequence[int | None] | None) -> "Spec":
        """With its open sizes taken from `dims`, if that has the same rank."""
        if dims is None or (self.shape is not None and len(dims) != len(self.shape)):
            return self
        given = [None if dim is None or dim < 0 else dim for dim in dims]
        pairs = zip(self.shape or given, given, strict=True)
        return replace(self, shape=tuple(new if old is None else old for old, new in pairs))


def dims_of(tensor: Any) -> Dims:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def implied_dims(tensor: Any) -> Iterator[Dims]:
    """Shapes that would suit the ops which read a `tf.Tensor`."""
    for user in (user for user in tensor.consumers() if user.inputs[0] is tensor):
        if user.type == "Reshape" and (target := dims_of(user.outputs[0])):
            yield target
            yield None if None in target else 1, math.prod(size for size in target if size is not None)
        elif user.type in _WEIGHTED and (weights := dims_of(user.inputs[1])):
            rank, axis = _WEIGHTED[user.type]
            if user.type == "MatMul" and not user.get_attr("transpose_a"):
                yield None, weights[int(user.get_attr("transpose_b"))]
            elif user.type != "MatMul" and user.get_attr("data_format").endswith(b"C"):
                yield (*[None] * (rank - 1), weights[axis])


def shape_of(spec: Spec, style: Style, call: int) -> tuple[int, ...]:
    is_encoded = spec.demand.features is not None or spec.demand.decoder
    rank = 0 if spec.is_switch else min(style.rank, 1) if is_encoded else style.rank
    dims = spec.shape if spec.shape is not None else (None,) * rank
    if len(dims) >= 4 and dims[-1] is None:
        dims = (*dims[:-1], style.channels)
    return style.shape(dims, call)


def draw(spec: Spec, style: Style, call: int) -> Array:
    """A seeded value. It depends on the input's own key, and not on which other inputs there are."""
    if spec.dtype in HANDLES:
        raise Refusal(f"the input {spec.key!r} is a {spec.dtype} handle, which no array can hold", False)
    key, dtype, shape = spec.key.lower(), spec.dtype.numpy, shape_of(spec, style, call)
    if math.prod(shape) > _MAX_ELEMENTS:
        raise Refusal(f"the input {spec.key!r} would have the shape {list(shape)}, which is too large to draw")
    rng = np.random.default_rng([zlib.crc32(spec.key.encode(errors="replace")), call])
    if spec.is_switch:  # training off, and dropout keeping everything
        return np.asarray("keep" in key and not spec.is_flag).astype(dtype)
    if spec.dtype is DType.string:
        return np.array(elements.strings(math.prod(shape), spec.demand, style, rng), object).reshape(shape)
    if spec.dtype is DType.bool:
        return np.asarray(rng.random(shape) < 0.5)
    demand = spec.demand
    if "int" in dtype.name and not (demand.keys or demand.limit) and re.search("mask|segment|type", key):
        demand = Demand(limit=2)
    return elements.numbers(spec.dtype, math.prod(shape), demand, style, rng).reshape(shape)


def pinned_value(spec: Spec, given: Any) -> Array:
    """The value that `--input-value` gives an input. It is read by the same code that pins it."""
    graph = Graph()
    name = graph.builder().node("Placeholder", name=spec.key, dtype=spec.dtype, shape=spec.shape).name
    pin_inputs(graph, Interface(), {}, {name: given})
    tensor = graph[name].tensor
    assert tensor is not None
    return np.array(tensor.numpy())

"""The input values that authors forget: large, tiny, negative, zero, NaN, infinite, and the ends of integer types."""

from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ops.traits import Trait
from optihost.verification.results import is_inexact

Feeds = dict[str, Array]

_ORDINARY = (1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 1.5, -1.5)
_PAIRS, _MIXTURES = 32, 10
_DATA_TYPES = ("T", "SrcT", "Tparams", "Tindices", "Ta", "Tb", "dtype", "element_dtype")
"""The type attributes of the arguments that an op computes with. Any other integer may be a size."""


def hard_values(dtype: np.dtype[Any]) -> Array:
    """Values of a type, the plainest first. Empty for a type that is no number, string or truth value."""
    if dtype.kind == "O":
        return np.array([b"", b"a", b" A b ", b"a,b", b"-1", "É".encode(), b"\xff"], object)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        ends = np.iinfo(dtype)
        values = dict.fromkeys((0, 1, -1, 2, -2, 7, -7, 100, ends.max, ends.min, ends.max - 1, ends.min + 1))
        return np.array([value for value in values if value >= ends.min], dtype)
    if not is_inexact(np.zeros((), dtype)):
        return np.empty(0, dtype)
    limits = ml_dtypes.finfo(dtype)
    # Large enough that a square overflows, and yet so far from the end that a sum in another order does not.
    large, tiny, small = float(limits.max) ** 0.7, float(limits.tiny) ** 0.7, float(limits.eps) / 8
    sizes = [1.0, 0.5, 2.5, 7.0, 100.0, 1000.0, small, tiny, large, np.inf]
    reals = [0.0, *(sign * size for size in sizes for sign in (1, -1)), -0.0, np.nan]
    if dtype.kind == "c":  # whose infinities no two of TensorFlow's kernels treat alike
        return np.array([*reals[:9], 1j, -1j, 1 + 2j, -2 - 0.5j], dtype)
    return np.array(reals).astype(dtype)


def finite_values(dtype: np.dtype[Any]) -> Array:
    values = hard_values(dtype)
    return values[np.isfinite(values)] if is_inexact(values) else values


def ordinary_values(dtype: np.dtype[Any]) -> Array:
    """Values of both signs on which even an approximation must hold."""
    return np.array(_ORDINARY).astype(dtype) if is_inexact(np.zeros((), dtype)) else hard_values(dtype)[:7]


def trials(base: Feeds, pools: Mapping[str, Array]) -> Iterator[Feeds]:
    """Feeds with the shapes of `base` and elements from each input's pool. Those that try the most at once come first."""
    random = np.random.default_rng(0)
    names = [name for name, pool in pools.items() if pool.size]

    def filled(choices: Mapping[str, Any]) -> Feeds:
        return base | {name: np.broadcast_to(pools[name][i], base[name].shape).copy() for name, i in choices.items()}

    def anywhere(name: str) -> Array:
        return random.integers(len(pools[name]), size=base[name].shape)

    yield base
    if not names:
        return
    for _ in range(_MIXTURES):
        yield filled({name: anywhere(name) for name in names})
    for index in range(max(len(pools[name]) for name in names)):
        yield filled({name: index % len(pools[name]) for name in names})
    if len(names) > 1:
        for name in names:
            yield from (filled({name: index}) for index in range(len(pools[name])))
        for _ in range(_PAIRS):
            yield filled({name: random.integers(len(pools[name])) for name in names})
    for name in names:
        for value in pools[name] if base[name].size > 1 else ():
            one = base[name].copy()
            one.flat[random.integers(one.size)] = value
            yield base | {name: one}


def simpler(feeds: Feeds, pools: Mapping[str, Array]) -> Iterator[Feeds]:
    """Feeds in which an input has one value throughout, and a plainer one than it has now."""
    for name, pool in pools.items():
        for value in pool:
            filled = np.full_like(feeds[name], value)
            if (filled == feeds[name]).all() if pool.dtype.kind == "O" else filled.tobytes() == feeds[name].tobytes():
                break
            yield feeds | {name: filled}


def steering(graph: Graph) -> set[str]:
    """The tensors that decide a size or how long a loop runs. A hard value there would exhaust the memory or hang."""
    ends = [value for node in graph.nodes() for value in _deciding_inputs(node)]
    return {f"{value.node.name}:{value.port}" for value in closure(ends, _sources) if value.node.function is None}


def _deciding_inputs(node: Node) -> list[Value]:
    signature = node.graph.signature(node.op)
    if node.call:
        return node.call.condition.results if node.call.condition else []
    if node.op in ("LoopCond", "Range", "RaggedRange") or signature is None:
        return node.inputs
    if node.has_effects and node.op != "Assert" and any(value.dtype is DType.string for value in node.inputs):
        return node.inputs  # such as the path of a file to write
    if node.has(Trait.ELEMENTWISE | Trait.ROUTES):
        return []
    data = {node.attrs.get(argument.type_attr) for argument in signature.inputs if argument.type_attr in _DATA_TYPES}
    if len(signature.inputs) != len(node.inputs):  # a list of data, as in a concat
        return [value for value in node.inputs if value.dtype.is_integer and value.dtype not in data]
    pairs = zip(node.inputs, signature.inputs, strict=True)
    return [value for value, argument in pairs if value.dtype.is_integer and argument.type_attr not in _DATA_TYPES]


def _sources(value: Value) -> Iterator[Value]:
    """The values that this one is computed from, through calls and round loops."""
    node, function = value.node, value.node.function
    if function is not None and value in function.arguments:
        index = function.arguments.index(value)
        for caller in node.graph.call_graph.callers(function.name):
            if caller.call is None:
                yield from caller.inputs
                continue
            yield from caller.call.arguments[index : index + 1]
            if caller.call.condition:
                yield from caller.call.callees[0].results[index : index + 1]
    elif call := node.call:
        yield from (result for callee in call.callees for result in callee.results[value.port : value.port + 1])
        yield from node.inputs[value.port : value.port + 1] if call.condition else node.inputs[: call.skipped]
    elif not node.has(Trait.MEASURES):
        yield from node.inputs

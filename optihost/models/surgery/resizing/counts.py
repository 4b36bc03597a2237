"""Finds an old size that is stored as a plain number, as in a mean that was exported as a sum divided by 32.

No shape shows such a number, and nothing tells it from any other 32. So it is looked for in the arithmetic around
an op that combines the places along a changed axis, and where it scales or limits a result, as in `boxes * 224`. It is
refused and not rewritten. `growth` refuses numbers of any value.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing.change import (
    ANY_NUMBER,
    Change,
    Count,
    Doubt,
    Layout,
    Part,
    elements_of,
    old_size,
    parts_of,
)
from optihost.models.surgery.resizing.step import Step
from optihost.ops.traits import Trait

DIVISIONS = ("Div", "RealDiv", "DivNoNan", "FloorDiv")
SCALINGS = ("Mul", "MulNoNan", *DIVISIONS)
_LIMITS = ("Minimum", "ClipByValue", "Select", "SelectV2")
_ERFS = ("Erf", "Erfc")
_PICKS = ("StridedSlice", "Slice", "GatherV2")
_SPREADERS = ("Tile", "BroadcastTo", "OneHot", "ResizeBilinear", "ResizeNearestNeighbor")
_MAX_NUMBERS, _MAX_DEPTH = 8, 6
_MIN_SIZE = 17
"""Smaller numbers are in many formulas, so their multiples and shares mean nothing."""
_MAX_COMMON = 6
"""Up to this one, such as the 6 of a hard swish, they are in too many to mean anything, unless they are a size itself."""
_PIXELS = {127, 127.5, 128, 255, 256}
"""The ends and the middle of the range of pixels, which these are far more often than a share of an image's side."""
_EPSILON, _ENDLESS = 1.001e-3, 1e9
"""A number beyond these that is added or compared only guards a division, or stands for infinity."""


def _is_rare(step: Step, number: float) -> bool:
    return number >= _MIN_SIZE or (number > _MAX_COMMON and not step.is_root_of_a_size(number))


def note_total(step: Step, x: Value, combined: Iterable[Layout], count: int) -> None:
    """The node adds, counts or numbers `count` places of x, which lie along these axes."""
    parts = [part for factors in combined for part in parts_of(factors)]
    if not parts:
        return
    if step.node.op == "Mean":
        step.counts = frozenset({Count(count), Count(count / max(count - 1, 1))})
        for node in closure([step.node], lambda node: filter(_keeps_scale, node.users)):
            for user in (user for user in node.users if user.op in SCALINGS):
                refuse_any_number(user, at_most=1)
        return
    sizes = step.old(x)
    whole = {
        count,
        count - 1,
        math.sqrt(count),
        old_size(parts),
        math.prod(sizes),
        *(count * size for size in sizes[-1:]),
    }
    whole |= {part.old for part in parts}
    if count >= _MIN_SIZE:  # a majority, and the mean of exponentials
        whole |= {count / 2 if count >= 2 * _MIN_SIZE else count, math.log(count)}
    step.counts = frozenset({*map(Count, whole), Count(count, with_multiples=count >= _MIN_SIZE)})

    def scaled_from(node: Node) -> list[Node]:
        is_linear = node.op in (*SCALINGS, "Cast") or node.has(Trait.MOVES_DATA)
        return [value.node for value in node.inputs if is_linear and step.trace(value).axes]

    if step.node.op not in ("Range", "LinSpace"):
        step.growth = {"Prod": math.inf, "EuclideanNorm": 0.5}.get(step.node.op, 1)
    is_weighted = step.growth + sum(step.trace(value).growth for value in step.inputs) == 0
    is_mean = is_weighted or all(_is_ratio(user) for user in step.node.users)
    for node in closure([x.node], scaled_from):
        if node.op in SCALINGS:
            _refuse_counts(node, step.counts)
            if not is_mean and step.node.op not in ("ArgMax", "ArgMin"):
                refuse_any_number(node)
    if step.node.op in ("ArgMax", "ArgMin"):
        step.counts |= {ANY_NUMBER}


def _keeps_scale(node: Node) -> bool:
    return node.op in ("Cast", "Sqrt", "Reshape", "Squeeze", "ExpandDims") or node.has(Trait.IDENTITY | Trait.TRANSPOSE)


def _is_ratio(node: Node) -> bool:
    return node.op in DIVISIONS and all(constant_of(value) is None for value in node.inputs)


def refuse_any_number(node: Node, at_most: int = _MAX_NUMBERS) -> None:
    """Raises Doubt if a node computes with a stored number, whatever that is. Longer lists of them are weights."""
    for number in _numbers(node, at_most):
        if (node.op in (*SCALINGS, "Pow") or _EPSILON < abs(number) < _ENDLESS) and not _is_of_gelu(node, number):
            raise _doubt(node, number)


def _is_of_gelu(node: Node, number: float) -> bool:
    """Whether it is one of the two numbers of `0.5 * x * (1 + erf(x / sqrt(2)))`, in its place there."""
    if number == 0.5 and node.op == "Mul":
        factors = (value.node for each in (node, *node.users) if each.op == "Mul" for value in each.inputs)
        return any(each.op in _ERFS for factor in factors for each in (factor, *factor.predecessors))
    is_root = math.isclose(max(number, 1 / number), math.sqrt(2), rel_tol=1e-3)
    return is_root and node.op in SCALINGS and all(user.op in _ERFS for user in node.users)


def refuse_stored_size(step: Step, parts: Collection[Part]) -> None:
    """Raises Doubt if a node scales, limits or spreads something to the old size of one of these axes of the inputs."""
    node = step.node
    is_scale = node.op in (*SCALINGS, *_LIMITS)
    is_listed = node.op in ("ConcatV2", "Pack") and node.output.dtype.is_float
    if not (is_scale or is_listed or node.op in _SPREADERS or (node.has(Trait.BINARY) and node.op != "BiasAdd")):
        return
    is_reached = any(step.trace(value).axes for value in step.inputs)
    if node.op in _SPREADERS and (is_reached or constant_of(step.inputs[0]) is not None):
        return  # the op's own rule decides, or its users' do
    # Arithmetic on sizes shows in the shapes that come of it.
    if (elements := elements_of(node.output)) is not None and None not in elements:
        return
    sizes = {size for part in parts for size in (part.old, part.old - 1) if _is_rare(step, size)}
    # So may the number of places in an image, at the inputs or here.
    here = ([part for factors in step.trace(value).axes for part in parts_of(factors)] for value in step.inputs)
    sizes |= {old_size(each) for each in (parts, *here) if len(each) > 1 and old_size(each) >= _MIN_SIZE}
    # Along the first axis each row keeps the original's answer, so only a rare number is reason to refuse a batch.
    lengths = {part.old for part in parts if not part.is_first and part.old > 1} if is_scale else set()
    small = {size for old in lengths for size in (old, max(old - 1, min(old, 3))) if size <= _MAX_COMMON}
    sizes |= {size for size in small if not step.is_root_of_a_size(size) or size in lengths}
    shares = {each for old in lengths for each in (old + 1, 2 * old, old / 2, (old - 1) / 2, old * old)}
    numbers = {*sizes, *(each for each in shares if _is_rare(step, each))} - (_PIXELS - {part.old for part in parts})
    if _is_near_relu6(node):
        numbers -= {6}
    # Constants alone make a table, such as a mel matrix from a sample rate that equals the length.
    if (numbers or lengths) and any(constant_of(value) is None for value in node.inputs):
        _refuse_counts(node, frozenset(map(Count, numbers)))
        for old in lengths - {2}:  # the root of 2 is in a GELU, and any other may be that of a head's width
            roots = (each for each in _numbers(node) if _stands_for(Count(math.sqrt(old)), each, node))
            if (root := next(roots, None)) and (math.isqrt(old) ** 2 != old or old > _MAX_COMMON**2):
                step.doubt_unless_width(old, _doubt(node, root))


def _is_near_relu6(node: Node) -> bool:
    """A hard sigmoid or a hard swish divides by 6."""
    return any(each.node.op == "Relu6" for value in node.inputs for each in (value, *value.node.inputs))


def refuse_stored_shape(cast: Node, change: Change) -> None:
    """Raises Doubt if a node makes a float of a stored old size. tf.shape of a tensor with fixed sizes is a constant."""
    if change.is_batch or not cast.output.dtype.is_float or elements_of(cast.inputs[0]) is None:
        return

    def sources(value: Value) -> Sequence[Value]:
        node = value.node
        if node.has(Trait.MEASURES) or (node.op in _PICKS and _picks_fixed_sizes(node, change)):
            return ()
        return node.inputs[:1] if node.op in _PICKS or node.has(Trait.REDUCTION) else node.inputs

    for value in closure(cast.inputs, sources):
        if value.node.op == "Const" and (shape := value.fact.ints) and shape in change.changed_axes:
            raise Doubt(cast, f"computes with the stored shape {list(shape)}, which may stand for the old size")


def _picks_fixed_sizes(node: Node, change: Change) -> bool:
    """Whether it takes from a stored shape only sizes that stay, as `tf.shape(keys)[-1]` does."""
    shape, *others = map(constant_of, node.inputs)
    if shape is None or shape.ndim != 1 or len(known := [each for each in others if each is not None]) < len(others):
        return False
    axes = node.graph.evaluate(node, [np.arange(len(shape), dtype=shape.dtype), *known])
    changed = change.changed_axes.get(tuple(shape.tolist()))
    return axes is not None and changed is not None and changed.isdisjoint(axes[0].flat)


def refuse_stored_steps(step: Step, parts: Collection[Part]) -> None:
    """Raises Doubt for a loop that counts to the old length, as tf.foldl does over an input whose length is fixed."""
    node = step.node
    if step.is_batch or not (node.op == "LoopCond" or node.has(Trait.WHILE)):
        return
    if node.call and node.call.condition:
        tests = node.call.condition.nodes()
        passed = dict(zip(node.call.condition.arguments, node.call.arguments, strict=True))
    else:
        tests, passed = list(closure([node], _tested_nodes)), {}
    for value in (value for test in tests if test.has(Trait.COMPARISON) for value in test.inputs):
        limit = passed.get(value, value)
        while limit.node.has(Trait.ENTER):
            limit = limit.node.inputs[0]
        if (
            (array := constant_of(limit)) is not None
            and array.size == 1
            and array.item() in {p.old for p in parts} - {1}
        ):
            raise Doubt(node, f"runs for {array.item()} steps, which may stand for the old size")


def _tested_nodes(node: Node) -> list[Node]:
    return [value.node for value in node.inputs if value.dtype is DType.bool]


def carried_counts(step: Step) -> frozenset[Count]:
    """The counts that a node's outputs take over from its inputs. Raises Doubt if it computes with one."""
    node = step.node
    if node.has(Trait.PRODUCT | Trait.CONVOLUTION) or node.op in ("Einsum", "BiasAdd"):
        # The sum may be scaled only after this. So may anything else, so only the numbers that are rare go on.
        numbers = (count.number for value in step.inputs for count in step.trace(value).counts)
        return frozenset(Count(number) for number in numbers if number < math.inf and _is_rare(step, number))
    if not node.has(Trait.ELEMENTWISE | Trait.MOVES_DATA | Trait.REDUCTION | Trait.FORWARDS):
        return frozenset()
    sources = step.inputs[:1] if "Gather" in node.op else step.inputs
    counts = frozenset[Count]().union(*(step.trace(value).counts for value in sources))
    if counts and node.has(Trait.BINARY) and node.op != "Pow":
        _refuse_counts(node, counts)
    return counts


def _numbers(node: Node, at_most: int = _MAX_NUMBERS) -> Iterator[float]:
    """Those of its constant operands that have few numbers, or one all over. 0 and 1 hold no size."""
    for value in node.inputs:
        array = constant_of(value) if value.dtype.is_float or value.dtype.is_integer else None
        if array is not None and (array.size <= at_most or array.min() == array.max()):
            numbers = map(float, array.flat[:at_most])
            yield from (each for each in numbers if abs(each) not in (0, 1) and math.isfinite(each))


def _doubt(node: Node, number: float) -> Doubt:
    return Doubt(node, f"computes with the number {number:g}, which may stand for the old size")


def _refuse_counts(node: Node, counts: frozenset[Count]) -> None:
    for number in _numbers(node):
        if any(_stands_for(count, number, node) for count in counts):
            raise _doubt(node, number)


def _stands_for(count: Count, number: float, node: Node) -> bool:
    if count == ANY_NUMBER:
        return True
    is_half = any(value.dtype.is_float and value.dtype.numpy.itemsize < 4 for value in node.inputs)
    number, tolerance = max(abs(number), 1 / abs(number)), 4e-3 if is_half else 1e-6
    if count.with_multiples and node.op in SCALINGS:
        pairs = [(each, round(each / count.number) * count.number) for each in (number, number * number)]
    else:
        pairs = [(number, count.number)]
    return any(math.isclose(*pair, rel_tol=2 * tolerance) for pair in pairs)


def constant_of(value: Value, depth: int = _MAX_DEPTH) -> Array | None:
    """What a value holds, if it is a constant or a little arithmetic on constants."""
    node = value.node
    if value.constant is not None or not depth or not node.is_pure or not node.inputs:
        return value.constant
    arrays = []
    for each in node.inputs:
        if (array := constant_of(each, depth - 1)) is None:
            return None
        arrays.append(array)
    results = node.graph.evaluate(node, arrays)
    return None if results is None else results[value.port]

"""Finds an old size that is stored as a plain number, as in a mean that was exported as a sum divided by 32.

No shape shows such a number, and nothing tells it from any other 32. So it is looked for in the arithmetic around
an op that combines the places along a changed axis, and where it scales or limits a result, as in `boxes * 224`. It is
refused and not rewritten.
"""

import math
from collections.abc import Collection, Iterable

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.models.surgery.resizing.change import (
    ANY_NUMBER,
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

_SCALINGS = ("Mul", "Div", "RealDiv", "DivNoNan")
_SPREADERS = ("Tile", "BroadcastTo", "OneHot", "ResizeBilinear", "ResizeNearestNeighbor")
_MAX_NUMBERS, _MAX_DEPTH = 8, 6
_MIN_SIZE = 17
"""Smaller numbers are in many formulas, so their multiples and shares mean nothing."""
_MAX_COMMON = 6
"""Up to this one, such as the 6 of a hard swish, they are in too many to mean anything themselves."""


def _is_rare(step: Step, number: float) -> bool:
    return number >= _MIN_SIZE or (number > _MAX_COMMON and not step.is_root_of_a_size(number))


def note_total(step: Step, x: Value, combined: Iterable[Layout], count: int) -> None:
    """The node adds, counts or numbers `count` places of x, which lie along these axes."""
    parts = [part for factors in combined for part in parts_of(factors)]
    if not parts:
        return
    if step.node.op == "Mean":
        step.counts = frozenset({Count(count), Count(count / max(count - 1, 1))})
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
        is_linear = node.op in (*_SCALINGS, "Cast") or node.has(Trait.MOVES_DATA)
        return [value.node for value in node.inputs if is_linear and step.trace(value).axes]

    for node in closure([x.node], scaled_from):
        if node.op in _SCALINGS:
            _refuse_counts(node, step.counts)
    if step.node.op in ("ArgMax", "ArgMin"):
        step.counts |= {ANY_NUMBER}


def refuse_stored_size(step: Step, parts: Collection[Part]) -> None:
    """Raises Doubt if a node scales, limits or spreads something to the old size of one of these axes of the inputs."""
    node = step.node
    if node.op not in (*_SCALINGS, "Minimum", "ClipByValue", "Select", "SelectV2", *_SPREADERS):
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
    # 255 and 127 are the ends of the ranges of pixels, far more often than the last place of an image.
    sizes -= {127, 255} - {part.old for part in parts}
    # Constants alone make a table, such as a mel matrix from a sample rate that equals the length.
    if sizes and any(constant_of(value) is None for value in node.inputs):
        _refuse_counts(node, frozenset(map(Count, sizes)))


def refuse_stored_shape(step: Step) -> None:
    """Raises Doubt if a node makes a float of a stored shape. tf.shape of a tensor with fixed sizes is a constant."""
    node = step.node
    if node.op != "Cast" or not node.output.dtype.is_float or elements_of(node.inputs[0]) is None:
        return
    sources = closure(node.inputs, lambda value: () if value.node.has(Trait.MEASURES) else value.node.inputs)
    stored = {value.fact.ints for value in sources if value.node.op == "Const" and value.fact.ints}
    if found := stored & step.changed_shapes():
        raise Doubt(node, f"computes with the stored shape {list(min(found))}, which may stand for the old size")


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


def _refuse_counts(node: Node, counts: frozenset[Count]) -> None:
    for value in node.inputs:
        array = constant_of(value) if value.dtype.is_float or value.dtype.is_integer else None
        tolerance = 4e-3 if value.dtype.is_float and value.dtype.numpy.itemsize < 4 else 1e-6
        for number in map(float, () if array is None or array.size > _MAX_NUMBERS else array.flat):
            if abs(number) in (0, 1) or not math.isfinite(number):
                continue
            if any(_stands_for(count, abs(number), node, tolerance) for count in counts):
                raise Doubt(node, f"computes with the number {number:g}, which may stand for the old size")


def _stands_for(count: Count, number: float, node: Node, tolerance: float) -> bool:
    if count == ANY_NUMBER:
        return True
    number = max(number, 1 / number)
    if count.with_multiples and node.op in _SCALINGS:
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

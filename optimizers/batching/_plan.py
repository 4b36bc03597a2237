"""Decides which nodes of several chains run as one op.

The values that stand at the same place in their chains are *lanes*. Each has the same batch as its first axis and a
fixed shape after that, so they can be stacked along a new first axis.
"""

import math
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from optihost import Array, DType, Node, Trait, Value, shapes

from ..reading.operands import copies_of, is_large
from ._bounds import HASHES

GATHERS = ("Gather", "GatherV2")
JOINS = ("ConcatV2", "Pack", "AddN")

_MAX_WIDTH = 256
"""The most elements that a lane may have in one row. Wider ops spend their time on arithmetic."""
_MAX_FIXED_BATCH = 1024
_MAX_RANK = 4
"""Stacked lanes have one more axis, and TensorFlow broadcasts over at most five."""
_MAX_DEPTH = 48
_MAX_MATRIX = 1 << 14
_MAX_JOINED_BYTES = 128 << 20
"""Joining copies the tables, so this bounds the memory that each join takes."""
_MAX_COPIED_BYTES = 1024
_MAX_STEPS_TO_JOIN = 6
_WIDTH_PER_OP = 48
"""For a batch of some tens of rows, copying a lane this wide takes as long as running a small op."""

RowShape = tuple[int, ...]


def row_shape(value: Value) -> RowShape | None:
    """The shape of one row, if the value can be a lane."""
    shape = value.shape
    if not shape or len(shape) > _MAX_RANK or (isinstance(shape[0], int) and shape[0] > _MAX_FIXED_BATCH):
        return None
    sizes = tuple(size for size in shape[1:] if isinstance(size, int))
    is_plain = value.dtype.is_float or value.dtype.is_integer or value.dtype in (DType.bool, DType.string)
    return sizes if is_plain and len(sizes) == len(shape) - 1 and 0 < math.prod(sizes) <= _MAX_WIDTH else None


def shares_batch(value: Value, other: Value) -> bool:
    return value.tensor is None and row_shape(value) is not None and (value.shape or ())[0] == (other.shape or ())[0]


def copying_cost(lanes: Sequence[Value]) -> float:
    """The time that packing or unpacking these lanes takes, as a number of small ops."""
    width = math.prod(row_shape(lanes[0]) or ())
    return len(lanes) * (0.1 + width / (4 if lanes[0].dtype is DType.string else _WIDTH_PER_OP))


@dataclass(eq=False)
class Part:
    """Lanes that one op computes, or that are packed as they are."""

    values: tuple[Value, ...]
    places: list[int]
    """Where each stands among the lanes of the bundle."""
    operands: "dict[int, Bundle]" = field(default_factory=dict)
    """The inputs that are lanes themselves, by position. Empty if the values are packed."""

    @property
    def whole(self) -> Value | None:
        """The tensor that the values were unpacked from, if packing them gives it again."""
        node = self.values[0].node
        is_plain = node.op == "Unpack" and node.is_pure and node.attrs["axis"] == 0 and not node.control_inputs
        return node.inputs[0] if is_plain and self.values == tuple(node.outputs) else None


@dataclass(eq=False)
class Bundle:
    """Lanes of one type and shape, by how they are computed."""

    values: tuple[Value, ...]
    parts: list[Part]
    reshapes: list[Node]
    """The nodes between the parts' values and these."""
    saving: float
    """The time saved over computing each lane alone, as a number of small ops."""

    def tree(self, seen: "set[Bundle]") -> "Iterator[Bundle]":
        """This one and all below it that have not been seen."""
        if self not in seen:
            seen.add(self)
            yield self
            for part in self.parts:
                for operand in part.operands.values():
                    yield from operand.tree(seen)


class Planner:
    def __init__(self, excluded: Container[Node]) -> None:
        self._excluded = excluded
        self._bundles: dict[tuple[Value, ...], Bundle] = {}
        self._keys: dict[Value, Hashable | None] = {}

    def kind(self, value: Value) -> Hashable | None:
        """Equal for the lanes that one op could compute."""
        source, between = self._source(value)
        key = self._key(source) or (_unpacked_by(source) if between else None)
        return key and (row_shape(value), key)

    def bundle(self, values: tuple[Value, ...], depth: int = 0) -> Bundle:
        sources, reshapes = zip(*map(self._source, values), strict=True)
        places: dict[Hashable, list[int]] = {}
        for place, source in enumerate(sources):
            places.setdefault(self._key(source) if depth < _MAX_DEPTH else None, []).append(place)
        parts, saving, packed = [], 0.0, places.pop(None, [])
        for run in (run for alike in places.values() for run in _runs(sources, alike)):
            lanes = tuple(sources[place] for place in run)
            part, saved = self._part(lanes, run, depth) if len(run) > 1 else (None, 0.0)
            if part is None or saved <= -copying_cost(lanes):
                packed += run
            else:
                parts.append(part)
                saving += saved
        by_origin: dict[Hashable, list[int]] = {}
        for place in sorted(packed):
            by_origin.setdefault(_unpacked_by(sources[place]), []).append(place)
        by_shape: dict[RowShape | None, list[int]] = {}
        for run in by_origin.values():
            part = Part(tuple(sources[place] for place in run), run)
            if part.whole is not None:
                parts.append(part)
            for place in run if part.whole is None else ():
                by_shape.setdefault(row_shape(sources[place]), []).append(place)
        for run in map(sorted, by_shape.values()):
            parts.append(Part(tuple(sources[place] for place in run), run))
            saving -= 1 + copying_cost(parts[-1].values)
        parts.sort(key=lambda part: part.places[0])
        between = [node for nodes in reshapes for node in nodes]
        saving += len(between) - bool(between) - (2 + copying_cost(values) if len(parts) > 1 else 0)
        return Bundle(values, parts, between, saving)

    def _part(self, lanes: tuple[Value, ...], places: list[int], depth: int) -> tuple[Part, float]:
        part, inputs = Part(lanes, places), [lane.node.inputs for lane in lanes]
        saving = len(set(lanes)) - 2.0
        for index in _lane_inputs(lanes[0]):
            operands = tuple(each[index] for each in inputs)
            if operands not in self._bundles:
                self._bundles[operands] = self.bundle(operands, depth + 1)
                saving += self._bundles[operands].saving
            part.operands[index] = self._bundles[operands]
        return part, saving

    def _can_batch(self, node: Node) -> bool:
        if node in self._excluded or node.control_inputs:
            return False
        # The wide op does not read the old constants and shapes, so it would not depend on what they depend on.
        unread = (
            node.inputs[1:] if node.has(Trait.RESHAPE) else [each for each in node.inputs if each.tensor is not None]
        )
        if any(each.node.is_guarded for each in unread):
            return False
        is_named = node.is_preserved and node.function is None
        return only_computes(node) and not is_named and "_gradient_op_type" not in node.attrs

    def _source(self, value: Value) -> tuple[Value, list[Node]]:
        """A lane before its rows were given another shape."""
        between: list[Node] = []
        while _keeps_order(value.node) and self._can_batch(value.node):
            inner = value.node.inputs[0]
            if not shares_batch(inner, value) or (between and value.node.use_count > 1):
                break
            if math.prod(row_shape(inner) or ()) != math.prod(row_shape(value) or ()):
                break
            between.append(value.node)
            value = inner
        return value, between

    def _key(self, value: Value) -> Hashable | None:
        if value not in self._keys:
            node = value.node
            lanes = _lane_inputs(value) if node.op != "Placeholder" and self._can_batch(node) else []
            details = _details(value, lanes) if lanes else None
            inputs = tuple((index, node.inputs[index].dtype, row_shape(node.inputs[index])) for index in lanes)
            key = (node.op, node.placement, value.dtype, row_shape(value), inputs, details)
            self._keys[value] = None if details is None else key
        return self._keys[value]


def only_computes(node: Node) -> bool:
    """Whether its output follows from its inputs, or from those and a table's contents."""
    return node.is_pure or (node.op == "LookupTableFindV2" and not node.has_effects and not node.output.is_fed)


def _keeps_order(node: Node) -> bool:
    """Whether it is a reshape, given that it keeps all elements, as `x[:, None]` does."""
    if node.op == "StridedSlice":
        return all(each.tensor is not None for each in node.inputs[1:]) and node.inputs[3].number == 1
    return node.has(Trait.RESHAPE)


def _unpacked_by(value: Value) -> Node | None:
    return value.node if value.node.op == "Unpack" else None


def is_elementwise(node: Node) -> bool:
    is_bias = node.op == "BiasAdd" and node.attrs["data_format"] == "NHWC"
    return is_bias or node.op == "SelectV2" or node.has(Trait.UNARY | Trait.BINARY)


def _lane_inputs(value: Value) -> list[int]:
    """The positions of the inputs that have a row for each of the value's."""
    node = value.node
    if is_elementwise(node):
        rank = len(value.shape or ())
        return [i for i, each in enumerate(node.inputs) if shares_batch(each, value) and len(each.shape or ()) == rank]
    if node.op in (*GATHERS, "LookupTableFindV2"):
        return [1] if shares_batch(node.inputs[1], value) else []
    if node.op in ("MatMul", "OneHot") or node.has(Trait.REDUCTION):
        return [0] if shares_batch(node.inputs[0], value) else []
    return []


def _details(value: Value, lanes: list[int]) -> Hashable | None:
    """What else must be equal in the nodes that run as one. None if this one cannot."""
    node, rank = value.node, len(value.shape or ())
    others = [each for index, each in enumerate(node.inputs) if index not in lanes]
    merged = "num_buckets" if node.op in HASHES else "boundaries"
    attrs = tuple((name, each) for name, each in node.attrs.items() if name != merged and not name.startswith("_"))
    if node.op == "Bucketize" and not is_sorted(node.attrs["boundaries"]):
        return None
    if node.op == "BiasAdd" and (rank < 2 or not shapes.same(others[0], (value.shape or ())[-1:])):
        return None
    if is_elementwise(node):
        if not all(shapes.fits(each, (1, *(row_shape(value) or ()))) for each in others):
            return None
        return attrs, tuple(each if each.constant is None else each.dtype for each in others)
    if node.op == "LookupTableFindV2":
        return (others[0], others[1].tensor or others[1]) if shapes.same(value, node.inputs[1]) else None
    arrays = [each.tensor for each in others if each.tensor is not None]
    if len(arrays) != len(others):
        return None
    if node.op in GATHERS:
        table, is_plain = arrays[0], not node.attrs.get("batch_dims") and all(each.number == 0 for each in others[1:])
        return table.shape[1:] if is_plain and table.shape and _bytes(others[0]) <= _MAX_JOINED_BYTES // 2 else None
    if node.op == "MatMul":
        is_small = arrays[0].size <= _MAX_MATRIX and value.dtype in (DType.float32, DType.float64)
        return (attrs, arrays[0].shape) if is_small and not node.attrs["transpose_a"] else None
    if node.op == "OneHot":
        return (attrs, *arrays) if node.attrs["axis"] == -1 else None
    axes = [shapes.axis(each, len(node.inputs[0].shape or ())) for each in arrays[0].numpy().ravel()]
    return (attrs, tuple(axes)) if all(axes) and len(arrays[0].shape) < 2 else None


def is_sorted(boundaries: Sequence[float] | Array) -> bool:
    array = np.array(boundaries)
    return bool(len(array) and not np.isnan(array).any() and (array[1:] >= array[:-1]).all())


def _bytes(table: Value) -> int:
    return math.prod(table.fact.static_shape or ()) * table.dtype.numpy.itemsize


def _runs(sources: Sequence[Value], places: list[int]) -> list[list[int]]:
    """Split lanes of one kind where one op has no room for all."""
    op = sources[places[0]].node.op
    if op in HASHES:
        return _with_common_multiple({place: sources[place].node.attrs["num_buckets"] for place in places})
    if op in GATHERS:
        return with_joined_tables({place: sources[place].node for place in places})
    return [places]


def _with_common_multiple(buckets: dict[int, int]) -> list[list[int]]:
    """A hash modulo a multiple of a lane's buckets gives that lane's too, and the multiple must be an int64."""
    runs: list[list[int]] = []
    multiple = 0
    for place in sorted(buckets, key=buckets.__getitem__):
        multiple = math.lcm(multiple, buckets[place])
        if not 0 < multiple < 1 << 63:
            runs.append([])
            multiple = buckets[place]
        runs[-1].append(place)
    return [sorted(run) for run in runs]


def with_joined_tables(gathers: dict[int, Node]) -> list[list[int]]:
    by_table: dict[Value, list[int]] = {}
    for place, node in gathers.items():
        by_table.setdefault(node.inputs[0], []).append(place)
    alone, joined, total, elsewhere = [], [list[int]()], 0, _joined_otherwise(list(by_table))
    for table, places in by_table.items():
        size = _bytes(table)
        is_shared = table.node.use_count > len({gathers[place] for place in places}) or table in elsewhere
        is_compact = table.tensor is not None and size > max(4 * table.tensor.stored_bytes, _MAX_COPIED_BYTES)
        if is_compact or (is_shared and size > _MAX_COPIED_BYTES):
            alone.append(places)  # joined to others, it would be stored twice or be spelled out
            continue
        if total + size > _MAX_JOINED_BYTES:
            joined.append([])
            total = 0
        joined[-1] += places
        total += size
    return [sorted(run) for run in joined + alone if run]


def _joined_otherwise(tables: list[Value]) -> set[Value]:
    """The tables with a copy in another function, as a second signature has, that may not make the same joined table."""
    copies = {table: copies_of(table) for table in tables if is_large(table)}
    has_same_readers = len({frozenset(node.function for node in nodes) for nodes in copies.values()}) == 1
    copied = {table for table, nodes in copies.items() if nodes}
    is_alike = has_same_readers and all(_uses(node.output) == _uses(each) for each in copied for node in copies[each])
    return set() if is_alike else copied


def _uses(value: Value, steps: int = _MAX_STEPS_TO_JOIN) -> Hashable:
    """The ops that lead from a value to a join, and its place in each."""
    found = set()
    for user in value.users if steps else ():
        inputs, onward = user.inputs, [] if user.op in JOINS else user.outputs
        found.add((user.op, inputs.index(value), len(inputs), *(_uses(each, steps - 1) for each in onward)))
    return frozenset(found)

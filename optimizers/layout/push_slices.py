"""Compute only what is kept: move a slice or a gather up through the ops that treat each row alone.

It passes elementwise ops, products, norms, softmax, reshapes and an attention's queries, and stops at a value that
something else needs whole. So `logits[:, -1]` projects one token, and a classifier runs most of its last layer on one.
A matrix that is given a leading axis only to be broadcast in a product is read in place.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    all = Tanh(product)
    y = GatherV2(all, [3], 0)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    kept = GatherV2(x, [3], 0)
    product = MatMul(kept, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    y = Tanh(product)
"""

import heapq
from typing import Any, NamedTuple

from optihost import Builder, DType, Item, Node, Trait, Value, closure
from optihost.composites import LayerNorm
from optihost.patterns import op, rule, rules, var

from ..reading.norms import normalized
from ..reading.operands import raises_for_some_values
from ..reading.repeats import same_count
from ._axes import input_axes
from ._selections import Selection, selections

_MAX_ATTEMPTS = 8


class _Place(NamedTuple):
    """Where the axis that is selected from lies in one tensor."""

    axis: int
    length: Any = None
    """If a reshape has flattened earlier axes into it, its own size. It is then the innermost part of axis 0."""
    flattened_by: tuple[Node, ...] = ()


def _shape(value: Value) -> tuple[Any, ...]:
    return value.shape or ()


def _batch_is_multiple(value: Value, size: Any) -> bool:
    """Whether the first axis is `size` long, or was broadcast from one that is."""

    def sources(each: Value) -> list[Value]:
        axes = None if _shape(each)[0] == size else input_axes(each.node, 0)
        return [source for source, axis in zip(each.node.inputs, axes or (), strict=False) if axis == 0]

    return any(_shape(each)[0] == size for each in closure([value], sources))


class _Plan:
    """The nodes above a selection that can run on the selected places alone."""

    def __init__(self, root: Node, selection: Selection, barred: set[Node]) -> None:
        self.root, self.selection = root, selection
        self.moved: dict[Node, tuple[_Place, list[_Place | None]]] = {}
        """Users first, each with the place in its output and the places in its inputs."""
        self.entries: set[tuple[Value, _Place]] = set()
        """The values from outside, in which the selection is made."""
        self._norms: dict[Node, LayerNorm] = {}  # by their last nodes, those that are not row-wise op by op
        self._unproven: set[Node] = set()  # they broadcast sizes that are not known to be equal
        self._regrouping: set[Node] = set()  # reshapes that may merge examples along the axis
        asked = {root.inputs[0].node: [(root.inputs[0], _Place(selection.axis))]}
        pending = [(-node.position, node.row, node) for node in asked]
        while pending:
            node = heapq.heappop(pending)[-1]
            wanted = asked[node]
            is_ours = len(wanted) == node.use_count and len({place[:2] for _, place in wanted}) == 1
            place = wanted[0][1]._replace(flattened_by=tuple({n for _, each in wanted for n in each.flattened_by}))
            is_free = is_ours and node not in barred and _can_move(node)
            if is_free and (norm := _fused_norm(node, place)):
                self._norms[node] = norm
                inputs = [value for each in norm.nodes for value in each.inputs if value == norm.x]
                places: list[_Place | None] | None = [place] * len(inputs)
            else:
                inputs, places = node.inputs, self._input_places(node, place) if is_free else None
            if places is None:
                self.entries.update(wanted)
                continue
            self.moved[node] = place, places
            for value, each in zip(inputs, places, strict=True):
                if value.node not in asked and each is not None:
                    heapq.heappush(pending, (-value.node.position, value.node.row, value.node))
                if each is not None:
                    asked.setdefault(value.node, []).append((value, each))

    def _input_places(self, node: Node, place: _Place) -> list[_Place | None] | None:
        if node.op == "Reshape":
            found = self._before_reshape(node, place)
            return None if found is None else [found, None]
        axes = input_axes(node, place.axis)
        batch_axes = input_axes(node, 0) if self.selection.by_example else axes
        if axes is None or batch_axes is None:
            return None
        shape = _shape(node.output)
        places: list[_Place | None] = []
        for value, axis, batch_axis in zip(node.inputs, axes, batch_axes, strict=True):
            if axis is None or _shape(value)[axis] == 1:
                places.append(None)
                continue
            if shape[place.axis] is None or _shape(value)[axis] != shape[place.axis]:
                if place.length is not None or not self.selection.is_end:
                    return None
                self._unproven.add(node)
            if (self.selection.by_example and (batch_axis, _shape(value)[0]) != (0, shape[0])) or (
                place.length and axis
            ):
                return None
            places.append(place._replace(axis=axis))
        return places if any(each is not None for each in places) else None

    def _before_reshape(self, node: Node, place: _Place) -> _Place | None:
        old, new, selection = _shape(node.inputs[0]), _shape(node.output), self.selection
        length = new[place.axis] if place.length is None else place.length
        if length is None or 0 in new or self._new_sizes(node, place) is None:
            return None
        matching = [axis for axis in range(len(old)) if same_count(old[axis + 1 :], new[place.axis + 1 :])]
        for axis in matching:
            if old[axis] == length and (not selection.by_example or (axis and self._has_batch(old))):
                return _Place(axis)
        if matching[:1] == [0] and (place.axis or place.length is not None):
            return _Place(0, length, (*place.flattened_by, node))
        # Reshape(x, [batch, -1, depth]) with a batch that x's was broadcast from: an end of it is an end of x's.
        is_end = selection.is_end and selection.count == 1
        if not (is_end and place.axis == 1 and 1 in matching and old[1] != 1):
            return None
        if old[0] is not None and old[0] == new[0]:
            return _Place(1)
        # The axis must take up the examples that are merged into it, so no other size may be left to be worked out.
        asked = list(node.inputs[1].fact.elements or ())
        if -1 not in asked[:1] + asked[2:] and _batch_is_multiple(node.inputs[0], new[0]):
            self._regrouping.add(node)
            return _Place(1)
        return None

    def _has_batch(self, shape: tuple[Any, ...]) -> bool:
        return shape[0] is not None and shape[0] == _shape(self.root.inputs[0])[0]

    def _new_sizes(self, reshape: Node, place: _Place) -> list[int | None] | None:
        """What a Reshape asks for once the selection is made. None stands for the size that it asked for before."""
        asked = reshape.inputs[1].fact.elements
        if asked is None or None in asked or reshape.inputs[1].fact.rank != 1:
            return None
        sizes = [size if isinstance(size, int) else None for size in asked]
        has_gap = -1 in sizes[: place.axis] + sizes[place.axis + 1 :]
        count = self.selection.count if place.length is None else None
        sizes[place.axis] = count if has_gap or (count and sizes[place.axis] != -1) else -1
        return None if sizes[place.axis] is None else sizes

    def obstacles(self) -> set[Node]:
        """The nodes that turn out not to be movable, now that it is known where the selection would be made."""
        found = {node for _, place in self.entries for node in place.flattened_by}
        lengths = {_shape(value)[place.axis] for value, place in self.entries}
        return found or (self._unproven if len(lengths) > 1 or None in lengths else set())

    def saves_work(self) -> bool:
        computing = [node for node in self.moved if not node.has(Trait.MOVES_DATA)]
        return len(computing) >= len(self.entries) or any(node.has(Trait.LINEAR) for node in computing)

    def build(self, build: Builder) -> Value:
        take = self.selection.take
        narrow: dict[tuple[Value, int], Value] = {}

        def of(value: Value, place: _Place | None) -> Value:
            if place is not None and (value, place.axis) not in narrow:
                narrow[value, place.axis] = take(build, value, place.axis)
            return value if place is None else narrow[value, place.axis]

        for node, (place, places) in reversed(self.moved.items()):
            if norm := self._norms.get(node):
                x = of(norm.x, place)
                narrow[node.output, place.axis] = normalized(build, x, norm.axes, norm.epsilon, norm.gamma, norm.beta)
                continue
            inputs: list[Any] = [of(value, each) for value, each in zip(node.inputs, places, strict=True)]
            if node.op == "Reshape":
                sizes = self._new_sizes(node, place) or []
                if node in self._regrouping:
                    sizes[1] = -1
                inputs[1] = _sizes_vector(build, node.inputs[1], sizes)
            result = build.copy(node, inputs, name=f"{node.name}/kept").output
            narrow[node.output, place.axis] = take(build, result, 1) if node in self._regrouping else result
        return self.selection.finish(build, of(self.root.inputs[0], _Place(self.selection.axis)))


def _can_move(node: Node) -> bool:
    if not node.is_pure or node.is_preserved or node.control_inputs or node.control_users or len(node.outputs) != 1:
        return False
    return not raises_for_some_values(node)  # it would no longer do so for the rows that are not kept


def _fused_norm(node: Node, place: _Place) -> LayerNorm | None:
    """A layer norm of the last axis that is written as a batch norm of the flattened rows, as tf-keras does."""
    norm = LayerNorm.at(node.output) if node.op in LayerNorm.last_ops else None
    if norm is None or norm.axes != (-1,) or not norm.is_private or place.axis == len(_shape(norm.x)) - 1:
        return None
    has_vectors = all(each is None or each.fact.rank == 1 for each in (norm.gamma, norm.beta))
    is_plain = norm.x.dtype is DType.float32 and _shape(norm.x) == _shape(node.output) and has_vectors
    is_free = all(not (each.control_inputs or each.control_users) for each in norm.nodes)
    return norm if is_plain and is_free and any(each.has(Trait.BATCH_NORM) for each in norm.nodes) else None


def _sizes_vector(build: Builder, old: Value, sizes: list[int | None]) -> Value:
    if None not in sizes:
        return build.constant(sizes, old.dtype)
    parts = old.node.inputs if old.node.op == "Pack" else build.node("Unpack", old, num=len(sizes)).outputs
    return build.Pack([part if size is None else size for part, size in zip(parts, sizes, strict=True)], T=old.dtype)


@rule(op(Trait.SLICE, "GatherV2")(var.x.where(lambda x: x.node.use_count == 1 and x.tensor is None), ...))
def select_earlier(build: Builder, item: Item, root: Node) -> Value | None:
    """f(x)[rows] is f(x[rows]) if f treats each row alone."""
    for selection in () if item.trainable else selections(root):
        barred: set[Node] = set()
        for _ in range(_MAX_ATTEMPTS):
            plan = _Plan(root, selection, barred)
            if obstacles := plan.obstacles():
                barred |= obstacles
            elif plan.saves_work():
                return plan.build(build)
            else:
                break
    return None


_with_leading_axis = op.Pack(var.matrix, axis=0).shared() | op(Trait.RESHAPE)(var.matrix, ...).shared()


@rule(op("BatchMatMulV2", "BatchMatMulV3")(var.x, _with_leading_axis))
def matrix_in_place(build: Builder, root: Node, x: Value, matrix: Value) -> Node | None:
    """A product broadcasts a matrix by itself."""
    lifted = _shape(root.inputs[1])
    is_same = len(_shape(matrix)) == 2 and None not in lifted and lifted == (1, *_shape(matrix))
    return build.copy(root, [x, matrix]) if is_same and len(_shape(x)) > 2 else None


optihost_optimize = rules(matrix_in_place, select_earlier)

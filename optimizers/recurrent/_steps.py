"""Computes before a loop, for many steps at once, what its body computes without the state."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Node, Size, Trait, Value, closure, shapes
from optihost.composites import Collection, Loop, Part

_MAX_BROADCAST_RANK = 5
_MAX_STEPS = 2**31 - 1


class Chunk(NamedTuple):
    """Where the nodes that are built for some of the steps meet the loop that will run them."""

    first: Value
    """The number of the chunk's first step."""
    times: Value
    ends: dict[Value, Value]
    """For a state as the chunk gets it, which is an Identity of its initial value: what the chunk hands on."""
    sequences: list[tuple[Value, int]]
    """The tensors of which it reads its steps, with their axes."""


class AllSteps:
    """Values outside a loop that stand for values of its body. Discard what finds no use, through `build`."""

    def __init__(self, loop: Loop, *, assumes_fit: bool = False, in_chunks: bool = False) -> None:
        """With `assumes_fit`, sizes need not be known to fit: ones that do not then fail even if there is no step.

        With `in_chunks`, "all steps" are those of one chunk, and the results have to go through `run_in_chunks`.
        """
        self.loop, self._assumes_fit = loop, assumes_fit
        beside = loop.counters[0].initial.node if loop.node.op == "LoopCond" else loop.node
        self.build = loop.node.graph.builder(beside)
        self.fixed: dict[Value, Value] = {}
        """For a value that is the same in every step."""
        self.stacked: dict[Value, Value] = {}
        """For one that is not: its values along a new first axis."""
        self.computed: set[Value] = set()
        """The keys of `fixed` and `stacked` that take more work than a read or a constant."""
        self.copies: dict[Value, int] = {}
        """For a stacked value that its kernel makes together with others of its size: how many there are."""
        self.as_given: set[Value] = set()
        """The stacked values that were there before."""
        self._total_length, self.total = self._count()
        self.length, self.count = self._total_length, self.total
        self.chunk: Chunk | None = None
        if in_chunks:
            first, self.length, self.count = self.build.Identity(0), None, self.build.Identity(self.total)
            self.chunk = Chunk(first, self.build.Range(first, self.build.AddV2(first, self.count), 1), {}, [])
        self._done: set[Node] = set()
        for each in loop.invariants:
            self.fixed[each.current] = self.outer(self.initial_value(each.initial))

    def initial_value(self, start: Value) -> Value:
        """A variable's first value, without the whole step that Keras runs before the loop only to learn a shape."""
        if start.node.op == "ZerosLike" and start.node.is_pure:
            for other in (each.initial for each in self.loop.states):
                if other.node.op != "ZerosLike" and other.dtype is start.dtype and shapes.same(start, other):
                    return other if is_zeros(other) else self.build.ZerosLike(other)
        return start

    @property
    def takes_a_step(self) -> bool:
        return self.chunk is not None or (isinstance(self.length, int) and self.length > 0)

    def start(self, initial: Value) -> Value:
        """A state as the first of the steps gets it. Tell `hand_on` what becomes of it."""
        return self.build.Identity(initial) if self.chunk else initial

    def hand_on(self, start: Value, end: Value) -> None:
        if self.chunk:
            self.chunk.ends[start] = end

    def temporaries(self) -> dict[Value, int]:
        """The stacked values that have to be computed, each with the number of tensors that it stands for."""
        return {each: 1 for each in self.stacked.values() if each not in self.as_given} | self.copies

    def item_shape(self, collection: Collection) -> Sequence[int | Size | None] | None:
        """All that is known of the shape of a list's items."""
        computed = self.stacked[collection.item].shape if collection.item in self.stacked else None
        dims, declared = collection.item.shape if computed is None else computed[1:], collection.stacked.shape
        if dims is None or declared is None or len(declared) != 1 + len(dims):
            return dims
        return [given if isinstance(given, int) else dim for dim, given in zip(dims, declared[1:], strict=True)]

    def outer(self, value: Value) -> Value:
        """A value from outside the loop, or a constant of its body, for use outside."""
        return value if value.tensor is None else self.build.constant(value.tensor)

    def _limits(self) -> list[Value]:
        """The condition runs at least once, so whatever it computes of them can be computed before the loop."""
        loop, copies = self.loop, dict[Value, Value]()
        inside = {node for node in loop.nodes if node.op != "Const"}
        needed = closure(
            (each.node for each in loop.limits),
            lambda node: [loop.outside(each).node for each in node.inputs] if node in inside else [],
        )
        for node in loop.nodes:
            if node in needed and node in inside:
                inputs = [copies.get(each) or self.outer(each) for each in map(loop.outside, node.inputs)]
                copies.update(zip(node.outputs, self.build.copy(node, inputs).outputs, strict=True))
        return [copies.get(each) or self.outer(each) for each in loop.limits]

    def _count(self) -> tuple[int | Size | None, Value]:
        """The number of steps: as it is inferred, and as an int32."""
        limits, build = self._limits(), self.build
        known = {_number(each) for each in limits}
        length = known.pop() if len(known) == 1 else None
        if length is not None and not (isinstance(length, int) and not 0 <= length <= _MAX_STEPS):
            return length, self.cast(limits[0], DType.int32)
        return None, functools.reduce(build.Minimum, map(self._clamped, limits))

    def _clamped(self, limit: Value) -> Value:
        """A limit as an int32 that is not negative. The largest int64 is a common way to say that there is none."""
        if np.iinfo(limit.dtype.numpy).max > _MAX_STEPS:
            limit = self.build.Minimum(limit, _MAX_STEPS)
        return self.cast(self.build.Maximum(limit, 0), DType.int32)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.build.Cast(value, DstT=dtype)

    def array(self, part: Part | None) -> Array | None:
        """A gate's weights, if they are constant."""
        whole = None if part is None else self.fixed.get(part.value, part.value).constant
        return None if part is None or whole is None else part.of(whole)

    def stack_counters(self) -> None:
        for each in self.loop.counters:
            times = self.chunk.times if self.chunk else self.build.Range(0, self.count, 1)
            self.stacked[each.current] = self.cast(times, each.current.dtype)

    def advance(self) -> None:
        """Add all that follows from what is known so far."""
        for node in self.loop.nodes:
            if node in self._done or not node.outputs or node.output in self.stacked:
                continue
            value, inputs = node.output, node.inputs
            if node.op == "Const" or (node.op == "Enter" and self.loop.is_invariant(value)):
                self.fixed[value] = self.outer(self.loop.outside(value))
            elif node.op != "Identity" and (read := self.loop.sequence(value)):
                self._read(value, *read)
            elif not node.is_pure or not all(each in self.fixed or each in self.stacked for each in inputs):
                continue
            elif node.op == "Identity":
                known = self.fixed if inputs[0] in self.fixed else self.stacked
                known[value] = known[inputs[0]]
            elif inputs and all(each in self.fixed for each in inputs):
                self._hoist(node)
            elif inputs and (stacked := self._stack(node)) is not None:
                self.stacked[value] = stacked
                self.computed.add(value)
            self._done.add(node)

    def _read(self, value: Value, sequence: Value, axis: int) -> None:
        build = self.build
        if sequence in self.fixed:
            sequence = self.fixed[sequence]
        elif self.loop.is_invariant(sequence) and sequence.tensor is None:
            return  # the body computes it, in a way that cannot be moved
        shape = sequence.shape
        if shape is None or len(shape) <= axis:
            return
        sequence = self.outer(sequence)
        if self.chunk:
            if not axis and _is_swapped_for_the_loop(sequence):
                sequence, axis = self.outer(sequence.node.inputs[0]), 1
            self.chunk.sequences.append((sequence, axis))
            sequence = build.GatherV2(sequence, self.chunk.times, axis)
        elif self.length is None or shape[axis] != self.length:
            count = self.count
            if self.length is None:  # one index past the end raises as the loop did, and a huge limit takes no memory
                count = build.Minimum(count, build.AddV2(build.GatherV2(build.Shape(sequence), axis, 0), 1))
            sequence = build.GatherV2(sequence, build.Range(0, count, 1), axis)
        elif not axis:
            self.as_given.add(sequence)
        self.stacked[value] = build.Transpose(sequence, [1, 0, *range(2, len(shape))]) if axis else sequence

    def _hoist(self, node: Node) -> None:
        inputs = [self.fixed[each] for each in node.inputs]
        arrays = [array for each in inputs if (array := each.constant) is not None]
        results = node.graph.evaluate(node, arrays) if len(arrays) == len(inputs) else None
        if results is not None and sum(each.size for each in results) <= 2 * sum(each.size for each in arrays):
            made = [self.build.constant(each, old.dtype) for each, old in zip(results, node.outputs, strict=True)]
        elif copy := hoisted(self.build, node, inputs):
            made = copy.outputs
            self.computed.update(node.outputs)
        else:
            return
        self.fixed.update(zip(node.outputs, made, strict=True))

    def _stack(self, node: Node) -> Value | None:
        build, inputs = self.build, node.inputs
        known = [self.stacked.get(each) or self.fixed[each] for each in inputs]
        varies = [each in self.stacked for each in inputs]
        if any(each.shape is None for each in known):
            return None
        sizes = [(each.shape or ())[is_stacked:] for each, is_stacked in zip(known, varies, strict=True)]
        if node.has(Trait.UNARY):
            return build.copy(node, known).output
        if node.has(Trait.BINARY | Trait.SELECT):
            return self._stack_elementwise(node, known, varies)
        if node.op == "ConcatV2" and all(varies[:-1]) and not varies[-1]:
            is_last = shapes.axis(known[-1], len(sizes[0])) == len(sizes[0]) - 1
            fit = self._assumes_fit or all(shapes.same(each[:-1], sizes[0][:-1]) for each in sizes[:-1])
            return build.ConcatV2(known[:-1], -1) if is_last and fit else None
        if node.op == "GatherV2" and varies == [False, True, False] and not node.attrs["batch_dims"]:
            return build.GatherV2(*known) if shapes.axis(known[2], len(sizes[0])) == 0 else None
        if varies != [True, False]:
            return None
        if node.op == "ExpandDims" and (axis := shapes.axis(known[1], len(sizes[0]) + 1)) is not None:
            return build.ExpandDims(known[0], axis + 1)
        if node.op == "BiasAdd" and node.attrs["data_format"] == "NHWC" and len(sizes[0]) > 1:
            return build.BiasAdd(*known) if shapes.same(sizes[0][-1:], sizes[1]) else None
        if node.op == "MatMul" and not node.attrs["transpose_a"] and list(map(len, sizes)) == [2, 2]:
            depth, width = sizes[1][:: -1 if node.attrs["transpose_b"] else 1]
            if isinstance(depth, int) and isinstance(width, int) and depth == sizes[0][1] != 0:
                return self.product(known[0], known[1], width, transpose_b=node.attrs["transpose_b"])
        return None

    def _stack_elementwise(self, node: Node, known: list[Value], varies: list[bool]) -> Value | None:
        build = self.build
        ranks = [len(each.shape or ()) - is_stacked for each, is_stacked in zip(known, varies, strict=True)]
        rank = max(ranks)
        if rank >= _MAX_BROADCAST_RANK or (node.op == "Select" and not (varies[0] and self._assumes_fit)):
            return None
        for index in np.flatnonzero(varies).tolist():
            for _ in range(rank - ranks[index]):
                # The old Select lines its condition up with the first axis, and every other op with the last.
                known[index] = build.ExpandDims(known[index], -1 if node.op == "Select" and not index else 1)
        # One that changes must have the whole shape, or all steps together could take far more memory than the inputs.
        wholes = [each for each, is_stacked in zip(known, varies, strict=True) if is_stacked]
        if not self._assumes_fit and not any(all(shapes.fits(each, whole) for each in known) for whole in wholes):
            return None
        return build.SelectV2(*known) if node.has(Trait.SELECT) else build.copy(node, known).output

    def product(self, sequence: Value, weights: Value | Array, width: int, *, transpose_b: bool = False) -> Value:
        """The product of each step's matrix with the weights, as one product."""
        build = self.build
        rows = build.Reshape(sequence, [-1, (sequence.shape or ())[-1]])
        shape = build.ConcatV2([build.Slice(build.Shape(sequence), [0], [2]), [width]], 0)
        return build.Reshape(build.MatMul(rows, weights, transpose_b=transpose_b), shape)

    def last(self, stacked: Value, initial: Value | None = None) -> Value:
        """The last step's value. If there is no step, the initial value, or else zeros."""
        build = self.build
        if not self.takes_a_step:
            stacked = build.StridedSlice(stacked, [-1], [0], [1], end_mask=1)
            if initial is None:
                stacked = build.Pad(stacked, [[1, 0], *[[0, 0]] * (len(stacked.shape or ()) - 1)])
            else:
                stacked = build.ConcatV2([build.ExpandDims(initial, 0), stacked], 0)
        return build.StridedSlice(stacked, [-1], [0], [1], shrink_axis_mask=1)

    def collected(self, collection: Collection, stacked: Value) -> Value:
        """What is stacked after the loop, given the items of all steps."""
        if collection.keeps_last:
            return self.build.ExpandDims(self.last(stacked), 0)
        return stacked if self.chunk else self.padded(collection, stacked, len(stacked.shape or ()) - 1)

    def padded(self, collection: Collection, stacked: Value, item_rank: int) -> Value:
        """The items of the whole loop, with zeros for the places of the list that it does not fill."""
        build = self.build
        if self._total_length is not None and _number(collection.size) == self._total_length:
            return stacked
        rest = build.Pack([0, build.Sub(collection.size, self.total)])
        return build.Pad(stacked, build.Pack([rest, *[[0, 0]] * item_rank]))

    def plain_finals(self) -> dict[Value, Value]:
        """What the loop leaves of its counters and its invariants."""
        finals = [(each.final, self.cast(self.total, each.current.dtype)) for each in self.loop.counters]
        finals += [(each.final, each.initial) for each in self.loop.invariants]
        return {old: new for old, new in finals if old is not None}


def _is_swapped_for_the_loop(sequence: Value) -> bool:
    """Whether a Transpose swaps the first two axes only to make a list. Each chunk can swap its own steps instead."""
    node, rank = sequence.node, len(sequence.shape or ())
    if node.op != "Transpose" or not node.is_pure or node.inputs[0].shape is None:
        return False
    readers = [user.op for user in node.users if user.op != "Shape"]
    return readers == ["TensorListFromTensor"] and node.inputs[1].fact.ints == (1, 0, *range(2, rank))


def given_shape(build: Builder, node: Node) -> Value:
    """The shape of a list's items, as the node that makes or stacks it was told."""
    if node.op.startswith("TensorList"):
        return node.inputs[node.op == "TensorListStack"]
    dims = node.attrs["element_shape"].dims
    return build.constant(-1 if dims is None else [-1 if each is None else each for each in dims], DType.int32)


def is_zeros(value: Value) -> bool:
    node = value.node
    array = node.inputs[1].constant if node.op == "Fill" and node.is_pure else value.constant
    return not array.tobytes().strip(b"\0") if array is not None else node.op == "ZerosLike" and node.is_pure


def _number(scalar: Value) -> int | Size | None:
    elements = scalar.fact.elements
    return elements[0] if elements else None


def hoisted(build: Builder, node: Node, inputs: list[Value]) -> Node | None:
    """A copy of some arithmetic for use before its loop. The loop may take no step, so the copy must not raise."""
    is_arithmetic = node.has(Trait.UNARY | Trait.BINARY | Trait.PRODUCT) or node.op in ("Transpose", "BiasAdd")
    copy = build.copy(node, inputs) if is_arithmetic else None
    return None if copy is None or copy.can_raise else copy

"""Builds the ops that compute many lanes at once, stacked along a new first axis."""

import math
from collections.abc import Sequence

import numpy as np

from optihost import Array, Builder, DType, Node, Trait, Value

from ._bounds import HASHES, bounds
from ._plan import GATHERS, Bundle, Part, is_elementwise, row_shape


class Wide:
    def __init__(self, build: Builder) -> None:
        self._build = build
        self._built: dict[Bundle | Part, Value] = {}
        self.replacements: dict[Part, Node] = {}
        """The op that does the work of a part's nodes, and raises where they did."""
        self.packs: list[Node] = []

    def stacked(self, bundle: Bundle) -> Value:
        """Of shape (lanes, batch, ...)."""
        if bundle not in self._built:
            build, rest = self._build, row_shape(bundle.values[0]) or ()
            parts = [self._reshaped(self.part(part), [len(part.places), -1], rest) for part in bundle.parts]
            joined = build.ConcatV2(parts, 0) if len(parts) > 1 else parts[0]
            order = np.argsort([place for part in bundle.parts for place in part.places]).astype(np.int32)
            self._built[bundle] = joined if (np.diff(order) == 1).all() else build.GatherV2(joined, order, 0)
        return self._built[bundle]

    def by_rows(self, bundle: Bundle, rest: Sequence[int]) -> Value:
        """The lanes of each row side by side, in this shape."""
        part, *others = bundle.parts
        if not others and part.operands and part.values[0].node.op in GATHERS and part not in self._built:
            # It is cheaper to transpose the indices than what they select.
            table, indices = self._joined_table(part)
            rows = self._build.GatherV2(table, self._transposed(indices), 0)
            self.replacements[part] = rows.node
        else:
            rows = self._transposed(self.stacked(bundle))
        return self._build.Reshape(rows, [-1, *rest])

    def _transposed(self, stacked: Value) -> Value:
        return self._build.Transpose(stacked, [1, 0, *range(2, len(stacked.shape or ()))])

    def _reshaped(self, stacked: Value, first: list[int], rest: Sequence[int]) -> Value:
        is_right = stacked.shape is not None and stacked.shape[2:] == tuple(rest)
        return stacked if is_right else self._build.Reshape(stacked, [*first, *rest])

    def part(self, part: Part) -> Value:
        if part not in self._built:
            made = self._compute(part) if part.operands else part.whole
            if made is None:
                made = self._build.Pack(part.values)
                self.packs.append(made.node)
            self._built[part] = made
            self.replacements.setdefault(part, made.node)
        return self._built[part]

    def _compute(self, part: Part) -> Value:
        build, nodes = self._build, [each.node for each in part.values]
        first, rank = nodes[0], len(part.values[0].shape or ())
        if first.op in GATHERS:
            return build.GatherV2(*self._joined_table(part), 0)
        inputs = first.inputs
        for index, bundle in part.operands.items():
            inputs[index] = self.stacked(bundle)
        if first.op in HASHES:
            return self._hashes(nodes, inputs[0], rank)
        if first.op == "Bucketize" and len({node.attrs["boundaries"] for node in nodes}) > 1:
            return self._buckets(nodes, inputs[0])
        if first.op == "MatMul":
            matrices = [_array(node.inputs[1]) for node in nodes]
            return build.BatchMatMulV2(
                inputs[0], np.stack([m.T if first.attrs["transpose_b"] else m for m in matrices])
            )
        if first.has(Trait.REDUCTION):
            axes = _array(inputs[1])
            inputs[1] = build.constant(np.where(axes < 0, axes, axes + 1), inputs[1].dtype)
        elif is_elementwise(first):
            for index, each in enumerate(inputs):
                if index not in part.operands and len({node.inputs[index].tensor for node in nodes}) > 1:
                    inputs[index] = build.constant(
                        _per_lane([_array(n.inputs[index]) for n in nodes], rank), each.dtype
                    )
        return build.AddV2(*inputs) if first.op == "BiasAdd" else build.copy(first, inputs).output

    def _hashes(self, nodes: list[Node], strings: Value, rank: int) -> Value:
        buckets = [node.attrs["num_buckets"] for node in nodes]
        hashed = self._build.copy(nodes[0], [strings], num_buckets=math.lcm(*buckets)).output
        return hashed if len(set(buckets)) == 1 else self._build.FloorMod(hashed, _per_lane(buckets, rank))

    def _buckets(self, nodes: list[Node], numbers: Value) -> Value:
        """Bucketize compares a double as it is, and every other type as a float32."""
        build, counts = self._build, [len(node.attrs["boundaries"]) for node in nodes]
        dtype = DType.float64 if numbers.dtype is DType.float64 else DType.float32
        boundaries = np.full((len(nodes), max(counts)), np.inf, dtype.numpy)
        for row, node, count in zip(boundaries, nodes, counts, strict=True):
            row[:count] = np.array(node.attrs["boundaries"], np.float32)
        flat = build.Reshape(numbers if numbers.dtype is dtype else build.Cast(numbers, DstT=dtype), [len(nodes), -1])
        found = build.UpperBound(boundaries, flat)
        if len(set(counts)) > 1:
            found = build.Minimum(found, _per_lane(counts, 1).astype(np.int32))  # infinity and NaN pass the padding
        return build.Reshape(found, [len(nodes), -1, *(row_shape(nodes[0].output) or ())])

    def _joined_table(self, part: Part) -> tuple[Value, Value]:
        """One table for all lanes, and their indices in it."""
        build, nodes, indices = self._build, [each.node for each in part.values], self.stacked(part.operands[1])
        tables = {node.inputs[0]: _array(node.inputs[0]) for node in nodes}
        if len(tables) == 1:
            return next(iter(tables)), indices
        starts = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]).tolist(), strict=False))
        sizes, rank = [len(tables[node.inputs[0]]) for node in nodes], len(indices.shape or ()) - 1
        if indices.dtype not in (DType.int32, DType.int64):
            indices = build.Cast(indices, DstT=DType.int32)
        moved = build.AddV2(indices, _per_lane([starts[node.inputs[0]] for node in nodes], rank))
        lows, highs = zip(*(bounds(node.inputs[1]) for node in nodes), strict=True)
        if min(lows) < 0 or any(high >= size for high, size in zip(highs, sizes, strict=True)):
            # An index outside its own table must not land in a neighbour's.
            is_inside = build.LogicalAnd(build.GreaterEqual(indices, 0), build.Less(indices, _per_lane(sizes, rank)))
            moved = build.SelectV2(is_inside, moved, -1)
        return build.constant(np.concatenate(list(tables.values())), part.values[0].dtype), moved


def _array(value: Value) -> Array:
    assert value.tensor is not None
    return value.tensor.numpy()


def _per_lane(constants: Sequence[Array | int], rank: int) -> Array:
    """Constants that each broadcast against a lane of this rank, as one that does against the stacked lanes."""
    stacked = np.stack(np.broadcast_arrays(*constants))
    return stacked.reshape(len(constants), *[1] * (rank + 1 - stacked.ndim), *stacked.shape[1:])

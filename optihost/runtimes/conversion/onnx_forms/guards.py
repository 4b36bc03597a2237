"""Makes ONNX Runtime's kernels for whole layers answer as TensorFlow does on an empty request, and on one with a NaN.

It works on tf2onnx's graph, so that it also covers the layers that tf2onnx has recognized by itself.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optihost.runtimes.conversion.onnx_forms.making import Maker, graphs

_RECURRENT = ("LSTM", "GRU", "RNN")
_X, _LENGTHS, _HIDDEN, _CELL = 0, 4, 5, 6
"""The inputs of a recurrent op."""


def add(whole: Any) -> None:
    for graph in list(graphs(whole)):
        for node in [each for each in graph.get_nodes() if each.type in (*_RECURRENT, "Attention")]:
            guard = _Guard(graph, node)
            Maker(graph).replace(node, guard.attention() if node.type == "Attention" else guard.recurrent())


class _Guard:
    def __init__(self, graph: Any, node: Any) -> None:
        self._graph, self._node, self._make = graph, node, Maker(graph)
        self._inputs = {index: name for index, name in enumerate(node.input) if name}

    def attention(self) -> list[str]:
        """The kernel refuses an empty batch or sequence."""
        [y] = self._run({0: (3, [0, 1]), 1: (3, [0, 1]), 2: (3, [0, 1]), 3: (4, [0, 2, 3])})
        return [self._cut(y, 0, {0: 0, 1: 1})]

    def recurrent(self) -> list[str]:
        """The kernel ends the process on an empty input, and its activations make a number of a NaN."""
        y, *ends = self._run({_X: (3, [0, 1]), _LENGTHS: (1, [0]), _HIDDEN: (3, [1]), _CELL: (3, [1])})
        by_step, at_end = self._nans()
        return [
            self._make("Add", self._cut(y, _X, {0: 0, 2: 1}), by_step),
            *(self._make("Add", self._cut(each, _X, {1: 1}), at_end) for each in ends),
        ]

    def _run(self, sizes: Mapping[int, tuple[int, list[int]]]) -> list[str]:
        """The op's outputs. `sizes` has the rank of some inputs, and the axes that get a row of zeros if they are empty."""
        node = self._node
        inputs = [
            self._filled(name, *sizes[index]) if name and index in sizes else name
            for index, name in enumerate(node.input)
        ]
        copy = self._graph.make_node(
            node.type, inputs, node.attr, len(node.output), domain=node.domain, infer_shape_dtype=False
        )
        for name, dtype in zip(copy.output, node.output_dtypes, strict=True):
            self._graph.set_dtype(name, dtype)
        return list(copy.output)

    def _may_be_empty(self, name: str, axis: int) -> bool:
        shape = self._graph.get_shape(name)
        return shape is None or shape[axis] <= 0

    def _filled(self, name: str, rank: int, axes: list[int]) -> str:
        least = [int(axis in axes and self._may_be_empty(name, axis)) for axis in range(rank)]
        if not any(least):
            return name
        lacking = self._make("Less", self._make("Shape", name), self._make.constant(least))
        margins = self._make("Concat", self._make.constant([0] * rank), self._make.cast(lacking, np.int64), axis=0)
        return self._make("Pad", name, margins)

    def _cut(self, result: str, given: int, axes: Mapping[int, int]) -> str:
        """Without what `_filled` has added. `axes` has the axis of input `given` for each one of the result."""
        if not any(self._may_be_empty(self._inputs[given], axis) for axis in axes.values()):
            return result
        ends = self._make("Gather", self._make("Shape", self._inputs[given]), self._make.constant(list(axes.values())))
        return self._make("Slice", result, self._make.constant([0] * len(axes)), ends, self._make.constant(list(axes)))

    def _nans(self) -> tuple[str, str]:
        """What to add to a recurrent op's steps and to its final states: NaN once a row has read one, and else 0."""
        x, axis = self._inputs[_X], self._make.constant(0)
        steps = self._make.unsqueezed(self._nan_or_zero(x), [1])  # (steps, directions, batch, units)
        if _LENGTHS in self._inputs:
            count = self._make("Gather", self._make("Shape", x), axis)
            times = self._make.unsqueezed(self._make("Range", axis, count, self._make.constant(1)), [1, 2, 3])
            lengths = self._make.unsqueezed(self._make.cast(self._inputs[_LENGTHS], np.int64), [1])
            steps = self._make("Where", self._make("Less", times, lengths), steps, self._zero())
        direction = self._node.get_attr_value("direction", b"forward")
        reverses = {b"forward": [0], b"reverse": [1], b"bidirectional": [0, 1]}[direction]
        by_step = self._make("Concat", *(self._make("CumSum", steps, axis, reverse=each) for each in reverses), axis=1)
        at_end = self._make.builder.make_reduce_sum({"data": steps, "axes": [0], "keepdims": 0})
        for state in [self._nan_or_zero(self._inputs[each]) for each in (_HIDDEN, _CELL) if each in self._inputs]:
            by_step, at_end = self._make("Add", by_step, state), self._make("Add", at_end, state)
        return by_step, at_end

    def _nan_or_zero(self, name: str) -> str:
        """For each row along the last of three axes."""
        total = self._make.builder.make_reduce_sum({"data": self._make("Abs", name), "axes": [2]})
        return self._make("Where", self._make("IsNaN", total), total, self._zero())

    def _zero(self) -> str:
        return self._make.constant(0, self._make.kind(self._inputs[_X]))

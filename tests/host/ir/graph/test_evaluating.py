"""Evaluating many cases at once gives what evaluating each does."""

import numpy as np
import pytest

from optihost import Graph


@pytest.mark.parametrize("op", ["Mul", "Sub", "RealDiv", "Maximum"])
def test_cases_of_mixed_shapes(op):
    graph = Graph.parse(f"x = Placeholder(dtype=float32)\ny = {op}(x, x)")
    random, half = np.random.default_rng(0), np.array(0.5, np.float32)
    shapes = [((3,), (3,)), ((2, 4), (2, 4)), ((2, 1), (3,)), ((), ()), ((0,), (0,)), ((3,), (4,)), ((5,), (5,))]
    cases = [[np.asarray(random.normal(size=shape), np.float32) for shape in pair] for pair in shapes]
    cases += [[case[0], half] for case in cases] + [[half, case[0]] for case in cases]
    together = graph.evaluate_all(graph["y"], cases)
    assert [index for index, result in enumerate(together) if result is None] == [5]
    for case, result in zip(cases, together, strict=True):
        np.testing.assert_equal(result, graph.evaluate(graph["y"], case))
        assert result is None or result[0].shape == np.broadcast_shapes(case[0].shape, case[1].shape)

"""Long runs of scales and shifts, which folding must get through in one pass."""

from collections.abc import Callable, Sequence

import numpy as np

from optihost import Graph

Shape = tuple[Graph, list[str]]


def _run(size: int, before: Sequence[str], after: Sequence[str]) -> Shape:
    """A product with so many steps on each side that has ops to take in turn."""
    random, graph = np.random.default_rng(0), Graph.parse("x = Placeholder(dtype=float32, shape=<?, 8>)")
    build, value = graph.builder(), graph["x"].output
    for ops in (before, ["MatMul"], after):
        for index in range(1 if "MatMul" in ops else size if ops else 0):
            op = ops[index % len(ops)]
            constant = random.uniform(0.99, 1.01, (8, 8) if op == "MatMul" else 8).astype(np.float32)
            value = build.node(op, value, constant).output
    build.Tanh(value, name="y")
    return Graph(graph.to_bytes()), ["y"]


SHAPES: dict[str, Callable[[int], Shape]] = {
    "scales_and_shifts": lambda size: _run(size, [], ["Mul", "AddV2"]),
    "scales_before_a_product": lambda size: _run(size, ["Mul"], []),
    "batch_norms_in_a_row": lambda size: _run(size, ["Sub", "Mul", "AddV2"], []),
}

"""Running graphs in TensorFlow, with its own optimization off, and asserting on what they compute."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optihost import api
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import terminal_nodes
from optihost.pipeline.task import Task
from optihost.runtimes import as_array
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.survey import tensor_name
from optihost.testing.graphs import alone, as_graph
from optihost.verification import Verification
from optihost.verification.reference import Reference
from optihost.verification.results import difference, is_inexact

__tracebackhide__ = True


def run(
    graph: Any,
    feeds: Mapping[str, Any],
    outputs: Sequence[str] | None = None,
    targets: Sequence[str] = (),
    **config: Any,
) -> list[Any]:
    """The values of `outputs`, by default the terminal nodes, from a new session. `targets` run first, one by one.

    `config` are fields of a ConfigProto. TensorFlow's own errors pass through, so that a test can expect them.
    """
    tf = runtime.tensorflow()
    if outputs is None:
        outputs = [node.name for node in terminal_nodes(as_graph(graph)) if node.outputs]
    if hasattr(graph, "SerializeToString"):
        graph = graph.SerializeToString()
    data = graph if isinstance(graph, bytes) else as_graph(graph).to_bytes()
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(runtime.plain_calls(tf.compat.v1.GraphDef.FromString(data)), name="")
    with contextlib.closing(runtime.session(imported, **config)) as session:
        for target in targets:
            session.run(target)
        fetches = list(map(tensor_name, [outputs] if isinstance(outputs, str) else outputs))
        results: list[Any] = session.run(fetches, {tensor_name(name): value for name, value in feeds.items()})
    return results


def assert_close(expected: Any, actual: Any, tolerance: float = 0.0) -> None:
    """Assert that two arrays, or two lists of them, agree in type, shape, NaN, infinity and, to `tolerance`, value.

    `tolerance` is a fraction of the largest expected value, and only for floats. At 0, even the signs of zeros count.
    """
    sides = [side if isinstance(side, list | tuple) else [side] for side in (expected, actual)]
    if len(sides[0]) != len(sides[1]):
        raise AssertionError(f"there are {len(sides[1])} values, not {len(sides[0])}")
    for index, (want, got) in enumerate(zip(map(as_array, sides[0]), map(as_array, sides[1]), strict=True)):
        problem = difference(want, got, tolerance if is_inexact(want) else 0.0)[1]
        if not problem and not tolerance and is_inexact(want):
            zeros = want == 0
            signs = [np.signbit(side[zeros].astype(np.complex128).real) for side in (want, got)]
            problem = "" if np.array_equal(*signs) else "a zero has the other sign"
        if problem:
            raise AssertionError(f"value {index}: {problem}")


def assert_equivalent(
    original: Any, other: Any, /, feeds: Mapping[str, Any] | None = None, **options: Any
) -> Verification:
    """Assert that two graphs compute the same, on `feeds` or on seeded inputs. The keywords are those of `verify`."""
    original, other = as_graph(original), as_graph(other)
    if feeds is not None:
        options = {"inputs": list(feeds)} | options | {"verify_inputs": feeds}
    verification = Reference(original, Task.of(options), timed=False).compare(other)
    if verification.failures or not verification.checked:
        report = "\n".join(verification.lines())
        raise AssertionError(f"{report}\n\nbefore:\n{original.to_text()}\n\nafter:\n{other.to_text()}")
    return verification


def check(graph: Any, optimizer: Any, /, feeds: Mapping[str, Any] | None = None, **options: Any) -> Graph:
    """Run one optimizer, assert that the numbers are still the same, and return the optimized graph."""
    options = alone(optimizer, ({} if feeds is None else {"inputs": list(feeds)}) | options)
    original = as_graph(graph, options)
    optimized = api.optimize(original.to_bytes(), **options).graph
    assert_equivalent(original, optimized, feeds, **options)
    return optimized

"""Making graphs, running one optimizer on them, and asserting on their structure. None of it needs TensorFlow."""

import collections
import contextlib
import difflib
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from optihost import api
from optihost.errors import InputError, suggest
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ops import signatures
from optihost.pipeline.options import Options
from optihost.pipeline.plan import Catalog, Plan

__tracebackhide__ = True


def parse(text: str, /, **constants: Any) -> Graph:
    """A graph from the text form. Each keyword adds a Const of that name."""
    return Graph.parse(text, **constants)


def build(function: Callable[..., Any], /, **inputs: Any) -> Graph:
    """A graph from a function of a `Builder` and the inputs: `build(lambda op, x: op.Neg(x), x=(2, 3))`.

    An input is a shape, for float32, or an array to take the type and the shape from. The function returns the value
    to name "y", or a dict of values by name.
    """
    graph = Graph()
    builder = graph.builder()
    values = {}
    for name, given in inputs.items():
        is_array = isinstance(given, np.ndarray | np.generic)
        dtype, shape = (DType.of(given.dtype), given.shape) if is_array else (DType.float32, given)
        values[name] = builder.node("Placeholder", name=name, dtype=dtype, shape=shape).output
    results = function(builder, **values)
    named: set[Node] = {value.node for value in values.values()}
    for name, result in results.items() if isinstance(results, dict) else [("y", results)]:
        value = result.output if isinstance(result, Node) else result
        if not isinstance(value, Value):
            raise TypeError(f"the function must return a Value or a dict of them, not {type(value).__name__}")
        node = value.node if len(value.node.outputs) == 1 and value.node not in named else builder.Identity(value).node
        graph.update(node, name=name)
        named.add(node)
    return Graph(graph.to_bytes())


def as_graph(graph: Any, options: dict[str, Any] | None = None) -> Graph:
    """Text in the text form, a Graph, a Result, a GraphDef, bytes or a `Path`. `options` may declare custom ops."""
    if isinstance(graph, Graph | api.Result):
        return graph if isinstance(graph, Graph) else graph.graph
    custom_ops = Plan(Options._of(options)).custom_ops() if options else []
    return Graph.parse(graph, custom_ops) if isinstance(graph, str) else Graph.load(graph, custom_ops)


def alone(optimizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options that run this optimizer whatever its conditions are, after any `passes` and with no others."""
    names, plugins = [], []
    if isinstance(optimizer, str):
        with contextlib.suppress(InputError):
            names = [Catalog()[optimizer].name]
    if not names:
        names, plugins = [each.name for each in Catalog([optimizer]).given if each.is_optimizer], [optimizer]
    given = Options._of(options)
    passes = list(given.passes or ())
    passes += [name for name in names if name not in passes]
    return options | {"plugins": [*given.plugins, *plugins], "passes": passes}


def optimize(graph: Any, optimizer: Any, /, **options: Any) -> Graph:
    """Run one optimizer (a name, or any kind of plugin) and no other. The keywords are those of `optihost.optimize`."""
    options = alone(optimizer, options)
    return api.optimize(as_graph(graph, options).to_bytes(), **options).graph


def assert_ops(graph: Any, /, **counts: int) -> None:
    """Assert how many nodes these ops have, function bodies included: `assert_ops(graph, Neg=0, Mul=1)`."""
    graph = as_graph(graph)
    present = graph.op_counts()
    for op in counts:
        if op not in present and graph.signature(op) is None:  # or a misspelled Op=0 would always hold
            raise InputError(f"there is no op {op!r}.{suggest(op, signatures.table())}")
    if wrong := [f"{present.get(op, 0)} {op}, not {n}" for op, n in counts.items() if present.get(op, 0) != n]:
        raise AssertionError(f"the graph has {'; '.join(wrong)}:\n{graph.to_text()}")


def assert_graph(graph: Any, expected: Any, /) -> None:
    """Assert that two graphs have the same ops, attributes, constants, devices and edges.

    The order of nodes does not matter. Nor do names, but for those of placeholders and of nodes that nothing uses.
    """
    graph = as_graph(graph)
    if isinstance(expected, str):
        expected = Graph.parse(expected, graph._custom_ops)
    expected = as_graph(expected)
    if _fingerprints(graph) != _fingerprints(expected):
        old, new = (each.to_text().splitlines() for each in (expected, graph))
        changes = "\n".join(difflib.unified_diff(old, new, "expected", "actual", lineterm="", n=100))
        raise AssertionError(f"the graphs differ:\n{changes or 'in a large constant or in how they are wired'}")


def _fingerprints(graph: Graph) -> collections.Counter[str]:
    """A hash for each node, of itself and all that it is computed from."""
    seen: dict[Node, str] = {}
    for function in graph.functions.values():
        seen |= {value.node: f"argument {index} {value.dtype}" for index, value in enumerate(function.arguments)}

    def edges(values: list[Value]) -> list[tuple[str, int]]:
        return [(seen.get(value.node, "a loop's back edge"), value.port) for value in values]

    for node in graph.nodes():
        is_end = node.op.startswith("Placeholder") or not (node.users or node.control_users)
        parts = [
            node.function.name if node.function else node.name if is_end else "",
            node.op,
            node.device,
            sorted((name, repr(value)) for name, value in node.attrs.items()),
            _content(node),
            edges(node.inputs),
            sorted(seen.get(other, "") for other in node.control_inputs),
        ]
        seen[node] = hashlib.sha256(repr(parts).encode()).hexdigest()
    ends = [
        repr([f.name, edges(f.results), sorted(seen[n] for n in f.control_results)]) for f in graph.functions.values()
    ]
    return collections.Counter([*seen.values(), *ends])


def _content(node: Node) -> Any:
    if node.tensor is None or node.tensor.dtype in HANDLES:
        return None
    array = node.tensor.numpy()
    return array.shape, array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()

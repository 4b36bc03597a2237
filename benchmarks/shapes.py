"""Graphs of any size in the shapes that make graph algorithms quadratic. Each runs from `x` to `y`."""

from typing import Any

import optihost

FLOAT = 1


def _add(nodes: Any, name: str, op: str, *inputs: str, **attrs: Any) -> str:
    node = nodes.add(name=name, op=op, input=inputs)
    node.attr["dtype" if op in ("Const", "Placeholder") else "T"].type = FLOAT
    if "value" in attrs:
        node.attr["value"].tensor.dtype = FLOAT
        node.attr["value"].tensor.float_val.append(attrs["value"])
    if "count" in attrs:
        node.attr["N"].i = attrs["count"]
    if op == "CheckNumerics":
        node.attr["message"].s = b"check"
    return name


def _start() -> Any:
    graph = optihost.GraphDef(versions={"producer": 1994})
    _add(graph.node, "x", "Placeholder")
    graph.node[0].attr["shape"].shape.dim.add(size=8)
    return graph


def _finish(graph: Any, last: str) -> bytes:
    _add(graph.node, "y", "Identity", last)
    return bytes(graph.SerializeToString())


def chain(size: int) -> bytes:
    """Blocks of ten nodes, each with a fold, an Identity, a duplicate and a dead node."""
    graph, last = _start(), "x"
    for index in range(size // 10):
        nodes, p = graph.node, f"model/block_{index}/"
        a, b = _add(nodes, p + "a", "Const", value=2 + index % 97 / 1000), _add(nodes, p + "b", "Const", value=0.5)
        scale, copy = _add(nodes, p + "scale", "Mul", a, b), _add(nodes, p + "in", "Identity", last)
        left, right = _add(nodes, p + "left", "Tanh", copy), _add(nodes, p + "right", "Tanh", copy)
        _add(nodes, p + "dead", "Exp", left)
        change = _add(nodes, p + "change", "Sub", _add(nodes, p + "scaled", "Mul", left, scale), right)
        last = _add(nodes, p + "out", "AddV2", change, copy)
    return _finish(graph, last)


def fan_out(size: int) -> bytes:
    """One Identity that half of all nodes read, and one AddN that reads the other half."""
    graph = _start()
    hub = last = _add(graph.node, "hub", "Identity", "x")
    terms = []
    for index in range(size // 2):
        last = _add(graph.node, f"step_{index}", "Sub", last, hub)
        terms.append(_add(graph.node, f"copy_{index}", "Identity", last))
    return _finish(graph, _add(graph.node, "sum", "AddN", *terms, count=len(terms)))


def dense_control(size: int) -> bytes:
    """A chain in which each node also depends on the eight before it."""
    graph, names = _start(), ["x"]
    for index in range(size):
        op = ("CheckNumerics", "Tanh", "Identity")[index % 3]
        names.append(_add(graph.node, f"n{index}", op, names[-1], *(f"^{name}" for name in names[-9:-1])))
    return _finish(graph, names[-1])


def functions(size: int) -> bytes:
    """A chain of calls, each to its own function of a hundred nodes."""
    graph, last = _start(), "x"
    for index in range(size // 100):
        function = graph.library.function.add()
        function.signature.name = f"function_{index}"
        function.signature.input_arg.add(name="a", type=FLOAT)
        function.signature.output_arg.add(name="b", type=FLOAT)
        value = "a"
        for step in range(49):
            copy = _add(function.node_def, f"copy_{step}", "Identity", value)
            value = _add(function.node_def, f"step_{step}", "Sin" if index >> step & 1 else "Tanh", f"{copy}:output:0")
            value += ":y:0"
        function.ret["b"] = value
        last = graph.node.add(name=f"call_{index}", op=function.signature.name, input=[last]).name
    return _finish(graph, last)


SHAPES = {shape.__name__: shape for shape in (chain, fan_out, dense_control, functions)}

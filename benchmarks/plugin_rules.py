"""A plugin's rewrites, each beside the loop over the protobuf that one would write without optihost."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import optihost
from optihost import Array, Builder, Graph, Node, Value
from optihost.kernels import Batch, Ints, Tables, add_node, code_of, input_of, kernel, replace
from optihost.patterns import const, op, rule, var

NODES = 100_000
SIGMOID = code_of("Sigmoid")


def chain(scales: bool) -> bytes:
    """Every fourth node is a Tanh, or else a Mul by a constant of its own."""
    graph, random = optihost.GraphDef(), np.random.default_rng(0)
    graph.node.add(name="n0", op="Placeholder").attr["dtype"].type = 1
    for index in range(1, NODES):
        name, inputs = ("Neg", "Tanh", "Exp", "Sin")[index % 4], [f"n{index - 1}"]
        if scales and name == "Tanh":
            name, inputs = "Mul", [*inputs, f"c{index}"]
            attrs = graph.node.add(name=inputs[1], op="Const").attr
            attrs["dtype"].type = attrs["value"].tensor.dtype = 1
            attrs["value"].tensor.tensor_shape.dim.add(size=16)
            attrs["value"].tensor.tensor_content = random.random(16, np.float32).tobytes()
        graph.node.add(name=f"n{index}", op=name, input=inputs).attr["T"].type = 1
    data: bytes = graph.SerializeToString()
    return data


@rule(op.Tanh(var.x), same_values=False)
def swap(build: Builder, x: Value) -> Value:
    return build.Sigmoid(x)


@rule(op.Tanh(var.x), same_values=False)
def swap_by_name(build: Builder, root: Node, x: Value) -> Value | None:
    return build.Sigmoid(x) if root.name else None


@rule(var.x * const.scale, same_values=False)
def halve(x: Value, scale: Array) -> Value:
    return x * (scale / 2)


@kernel
def ask_for_sigmoids(t: Tables, batch: Batch, rows: Ints) -> None:
    for node in rows:
        replace(batch, node, add_node(batch, SIGMOID, input_of(t, node, 0)))


class OwnKernel:
    def optihost_optimize(self, graph: Graph) -> None:
        graph.run_kernel(ask_for_sigmoids, graph.rows("Tanh"), same_values=False)


def swap_by_hand(node: Any) -> None:
    if node.op == "Tanh":
        node.op = "Sigmoid"


def halve_by_hand(node: Any) -> None:
    if node.op == "Const":
        tensor = node.attr["value"].tensor
        tensor.tensor_content = (np.frombuffer(tensor.tensor_content, np.float32) / 2).tobytes()


CASES: dict[str, tuple[Any, Callable[[Any], None]]] = {
    "rule": (swap, swap_by_hand),
    "rule_with_constants": (halve, halve_by_hand),
    "rule_that_reads_names": (swap_by_name, swap_by_hand),
    "own_kernel": (OwnKernel(), swap_by_hand),
}


def compare(name: str, rounds: int) -> dict[str, float]:
    """Median CPU seconds."""
    plugin, edit = CASES[name]
    data = chain(scales=plugin is halve)

    def by_hand() -> bytes:
        graph = optihost.GraphDef.FromString(data)
        for node in graph.node:
            edit(node)
        edited: bytes = graph.SerializeToString()
        return edited

    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds):
        results = []
        for side, call in enumerate((lambda: optihost.optimize(data, passes=[], plugins=[plugin]).to_bytes(), by_hand)):
            start = time.process_time()
            results.append(call())
            times[side].append(time.process_time() - start)
    ours, theirs = (Graph(each) for each in results)
    tensors = [[node.inputs[1].tensor for node in graph.nodes("Mul")] for graph in (ours, theirs)]
    if ours.op_counts() != theirs.op_counts() or tensors[0] != tensors[1]:
        raise SystemExit(f"{name}: the plugin and the loop disagree")
    mine, loop = map(median, times)
    return {"optihost (s)": mine, "loop (s)": loop, "times as long": mine / loop}

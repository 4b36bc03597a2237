"""Tests a rewrite from one line of text: the graph going in, the expression coming out, and the numbers in TensorFlow.

A case reads "x: float32<?, 3>; n = Neg(x); y = Neg(n)". The inputs get awkward values, and open sizes are 4.
"""

import re

import numpy as np
from support import check, lines

import optihost

AWKWARD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 6.0, -6.0, 1.0, -1.0, 0.5, -0.5, 2.5, 2049.0, 3e38, -3e38, 1e-10]


def graph_of(case):
    """A function is written "def f(a: float32):; r = Neg(a); return r", after all top-level nodes."""
    top, keyword, functions = case.partition("def ")
    top = re.sub(r"(\w+): (\w+)(<[^>]*>)", r"\1 = Placeholder(dtype=\2, shape=\3)", top)
    top = re.sub(r"(\w+): (\w+)", r"\1 = Placeholder(dtype=\2)", top)
    lines = [part.strip() for part in re.split("[;\n]", top)]
    for part in map(str.strip, re.split("[;\n]", keyword + functions)):
        lines.append(part if part.startswith("def ") else f"    {part}")
    return optihost.Graph.parse("\n".join(lines))


def feeds_for(graph, *, tame=False, seed=0):
    random, feeds = np.random.default_rng(seed), {}
    for node in graph.nodes("Placeholder"):
        dtype, declared = node.output.dtype, node.output.declared_shape
        shape = [4 if size is None else size for size in ((4, 4) if declared is None else declared)]
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            pool = np.array(
                [0, 1, 2, 7] if tame else [0, 1, 7, -7 if limits.min else 9, limits.min, limits.max], dtype.numpy
            )
        elif dtype.name == "bool":
            pool = np.array([False, True])
        else:
            pool = np.array([*random.uniform(0.5, 2, 8)] + ([] if tame else AWKWARD))
        with np.errstate(all="ignore"):
            values = np.resize(random.permutation(pool), shape).astype(dtype.numpy)
            feeds[node.name] = (
                values + 1j * random.normal(size=shape).astype(np.float32) if values.dtype.kind == "c" else values
            )
    return feeds


def expression(value):
    """What gives a value, as nested calls with the attributes that the text form shows."""
    node = value.node
    if node.op == "Placeholder":
        return node.name
    if node.tensor is not None:
        return str(node.tensor.numpy().tolist())
    if node.op == "Identity":
        return expression(node.inputs[0])
    [line] = [line for line in lines(node.graph) if line.startswith(f"{node.name} = ")]
    attrs = re.findall(r'\w+=(?:"[^"]*"|[^,)]+)', line)
    call = f"{node.op}({', '.join([*map(expression, node.inputs), *attrs])})"
    return f"{call}:{value.port}" if value.port else call


def optimized(case, name, *, tolerance=0.0, may_grow=False, **options):
    """The expression for `y` after one optimizer, which must keep the numbers and may not add nodes."""
    graph = graph_of(case)
    outputs = [name for name in ("y", "z") if name in graph]
    feeds = [feeds_for(graph, tame=bool(tolerance), seed=seed) for seed in range(2)]
    result = check(graph, feeds, outputs, tolerance=tolerance, passes=[name, "merge_duplicates", "prune"], **options)
    assert may_grow or len(result) <= len(graph)
    return expression(result["y"].output)


def is_left_alone(case, name, **options):
    graph = graph_of(case)
    outputs = [name for name in ("y", "z") if name in graph]
    result = optihost.optimize(graph.to_bytes(), outputs=outputs, passes=[name], **options)
    return lines(result.graph) == lines(graph)

"""Tests a rewrite from one line of text: the graph going in, the expression coming out, and the numbers in TensorFlow.

A case reads "x: float32<?, 3>; n = Neg(x); y = Neg(n)". The inputs get awkward values, and open sizes are 4.
"""

import importlib.util
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

import optihost
from support import ROOT, check, lines

AWKWARD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 6.0, -6.0, 1.0, -1.0, 0.5, -0.5, 2.5, 2049.0, 3e38, -3e38, 1e-10]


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
    graph = optihost.Graph.parse(case)
    outputs = [name for name in ("y", "z") if name in graph]
    feeds = [feeds_for(graph, tame=bool(tolerance), seed=seed) for seed in range(2)]
    result = check(graph, feeds, outputs, tolerance=tolerance, passes=[name, "merge_duplicates", "prune"], **options)
    assert may_grow or len(result) <= len(graph)
    return expression(result["y"].output)


def is_left_alone(case, name, **options):
    graph = optihost.Graph.parse(case)
    outputs = [name for name in ("y", "z") if name in graph]
    result = optihost.optimize(graph.to_bytes(), outputs=outputs, passes=[name], **options)
    return lines(result.graph) == lines(graph)


@dataclass(frozen=True)
class Case:
    """For one rule, a graph where it fires and a near miss where it must not."""

    passes: str
    """The optimizers to run, with commas."""
    fires: str | Callable
    """A graph in the text form, with the outputs y and perhaps z. Or a function that returns a model."""
    miss: tuple[str, str] | str | Callable | dict
    """What keeps the rule from firing: (old, new) to replace in the text, another graph, or other options."""
    options: Mapping = field(default_factory=dict)
    """Keywords of `optimize`."""


INPUTS = (
    "x: float32<3, 4>; a: float32<3, 4>; b: float32<3, 4>; i: int32<4>; j: int32<4>; p: bool<3, 4>; q: bool<3, 4>; "
)
SHARED = "; z = Tanh(n)"


def table(optimizer, **cases):
    """A miss that starts with a semicolon is added to the graph."""
    found = {}
    for rule, (text, miss) in cases.items():
        other = INPUTS + text + miss if isinstance(miss, str) else miss
        found[f"{optimizer}.{rule}"] = Case(optimizer, INPUTS + text, other, {"target": "tensorflow"})
    return found


def cases_of(folder):
    """The dict `CASES`, from a rule's name to its `Case`, in the rule_cases.py of one folder of tests/optimizers/."""
    spec = importlib.util.spec_from_file_location("rule_cases", ROOT / "tests/optimizers" / folder / "rule_cases.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES


FOLDERS = sorted({path.parent.name for path in ROOT.glob("optimizers/*/__init__.py")} - {"reading"})
"""Those that hold optimizers."""

"""Compiling all kernels ahead of time: for `optihost.warmup`, and when the package is built."""

import compileall
import importlib.util
import os

from optihost.api import demo_model, optimize
from optihost.ir.graph.graph import Graph
from optihost.kernels import Batch, Tables, input_of, jit, replace
from optihost.patterns.bulk import MANY
from optihost.pipeline.plugins import BUILTIN_MODULE

# What the demo model lacks: a dead node, control edges, an idle check, a v1 branch, a v1 loop, a size that is read
# twice, a call with a result that nothing reads, and a plain call.
_CONTROL_FLOW = """
x = Placeholder(dtype=float32)
dead = Exp(x)
checked = CheckNumerics(x, message="")
branch = Switch(checked, true, ^x)
taken = Neg(branch:1)
joined = Merge(taken, branch)
enter = Enter(joined, frame_name="loop")
head = Merge(enter, next)
limit = Const(9.0, ^head)
below = Less(head, limit)
go = LoopCond(below)
turn = Switch(head, go)
pivot = Identity(turn:1)
body = Exp(pivot, ^limit)
next = NextIteration(body)
y = Exit(turn)
rows = Placeholder(dtype=float32, shape=<?, 2>)
sums = Sum(rows, 1)
all_sizes = Shape(rows)
size = Slice(all_sizes, [0], [1])
same_size = Shape(sums)
z = ConcatV2(size, same_size, 0)
called = f(x)
plain = g(x)
pair = Placeholder(dtype=float32, shape=<2>)
idle = AddV2(pair, pair, ^checked)
w = Sin(plain, ^idle)
def g(a: float32):
    r = Cos(a)
    return r
def f(a: float32):
    r = Tanh(a)
    unread = Sin(a)
    return r, unread
"""
# Enough matches of one rule for it to be replayed.
_ALIKE = "n0 = Placeholder(dtype=float32)\n" + "".join(
    f"n{each + 1} = Maximum(n{each}, n{each})\n" for each in range(2 * MANY)
)


def warmup() -> None:
    """Load the kernels, compile any that the installation lacks, and use them from now on for graphs of any size.

    It also byte-compiles optihost's sources. Only an editable install needs it.
    """
    _write_bytecode()
    jit.prefer_compiled()
    run_every_kernel()


def run_every_kernel() -> None:
    """Call each kernel with the kinds of arguments that it really gets. The build ships what this compiles."""
    optimize(demo_model())
    optimize(Graph.parse(_CONTROL_FLOW), outputs=["y", "z", "called:0", "w"])
    for region in Graph.parse(_CONTROL_FLOW).partition(["Exp"]):
        region.outline()
    optimize(Graph.parse(_ALIKE), outputs=[f"n{2 * MANY}"])
    graph = Graph.parse(_ALIKE)
    graph.run_kernel(_take_first_input, graph["n1"].row)


def _take_first_input(t: Tables, batch: Batch, node: int) -> None:
    replace(batch, node, input_of(t, node, 0))


def _write_bytecode() -> None:
    """Under PYTHONDONTWRITEBYTECODE, an editable install would otherwise compile its Python sources in every run."""
    for spec in filter(None, map(importlib.util.find_spec, ("optihost", BUILTIN_MODULE))):
        for folder in spec.submodule_search_locations or ():
            if os.access(folder, os.W_OK):
                compileall.compile_dir(folder, quiet=2)

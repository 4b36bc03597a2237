"""Factor each dense layer into two thin ones, within an error budget. `tune` keeps that if the model gets faster."""

from dataclasses import dataclass

import numpy as np

import optihost
from optihost.patterns import const, op, var, variable

DENSE = op.MatMul(var.x, variable.w | const.w, transpose_a=False, transpose_b=False, T=optihost.DType.float32)


@dataclass(frozen=True)
class Options:
    error: float = 0.01  # the share of each layer's weights, by their norm, that may be lost


def optihost_describe() -> optihost.Optimizer:
    return optihost.Optimizer(default=False, options=Options, tolerance=0.05)


def optihost_alternatives() -> list[optihost.Alternative]:
    return [optihost.Alternative("factored dense layers", enable=["factor_dense"], lossy=True)]


def optihost_optimize(graph: optihost.Graph, model: optihost.ModelEditor, options: Options) -> None:
    written, factored = {each for each in graph.variables.values() if each.is_written}, set()
    for match in DENSE.find(graph):
        w, root, build = match["w"], match.root, graph.builder(match.root)
        u, s, v = np.linalg.svd(np.asarray(w), full_matrices=False)
        rank = max(1, np.sum(np.cumsum(s[::-1] ** 2) > options.error**2 * np.sum(s**2)))
        old = {w} if isinstance(w, optihost.Variable) else set()
        if rank * sum(w.shape) < np.prod(w.shape) and not old & written:  # the factors would not follow a write
            name = w.name if old else root.name
            left = model.add_variable(f"{name}/left", u[:, :rank] * np.sqrt(s[:rank]), beside=root)
            right = model.add_variable(f"{name}/right", np.sqrt(s[:rank, None]) * v[:rank], beside=root)
            graph.replace(root, build.MatMul(build.MatMul(match["x"], left), right), same_values=False)
            factored |= old
    for unread in [each for each in factored if not each.is_read]:  # another layer may share one
        model.remove_variable(unread)

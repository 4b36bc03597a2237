"""Merge each LoRA adapter into the weights that it adapts, and remove the adapter's variables."""

import numpy as np

import optihost
from optihost.patterns import const, op, scalar, variable

# Where freezing has made constants of them, folding leaves a product that is much larger than its factors.
A, B = variable.a | const.a, variable.b | const.b
PRODUCT = op.MatMul(A, B, transpose_a=False, transpose_b=False)
ADAPTED = (variable.w | const.w) + (scalar.scale * PRODUCT | PRODUCT)


def optihost_optimize(graph: optihost.Graph, model: optihost.ModelEditor) -> None:
    replaced: set[optihost.Variable] = set()
    for match in ADAPTED.find(graph):
        w, a, b = weights = match["w"], match["a"], match["b"]
        scale = 1.0 if match["scale"] is None else match["scale"]
        merged = np.asarray(w) + scale * (np.asarray(a) @ np.asarray(b))
        name = w.name if isinstance(w, optihost.Variable) else match.root.name
        graph.replace(match.root, model.add_variable(f"{name}/merged", merged, beside=match.root))
        replaced.update(each for each in weights if isinstance(each, optihost.Variable))
    for old in replaced:
        if not old.is_read:  # another layer may share it
            model.remove_variable(old)

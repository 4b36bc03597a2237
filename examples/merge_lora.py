"""Merge each LoRA adapter into the weights that it adapts, and remove the adapter's variables."""

import numpy as np

import optihost
from optihost.patterns import const, op, scalar, variable

# Where freezing has made constants of them, folding leaves a product that is much larger than its factors.
A, B = variable.a | const.a, variable.b | const.b
FLAT = op.MatMul(op.Reshape(A, const.rows) | A, B, transpose_a=False, transpose_b=False)
PRODUCT = FLAT | op.Reshape(FLAT, const.shape) | op.BatchMatMulV2(A, B, adj_x=False, adj_y=False)
ADAPTED = (variable.w | const.w) + (scalar.scale * PRODUCT | PRODUCT)


def reshaped(weights: optihost.Variable | optihost.Array, shape: optihost.Array | None) -> optihost.Array:
    return np.asarray(weights) if shape is None else np.asarray(weights).reshape(shape)


def optihost_optimize(graph: optihost.Graph, model: optihost.ModelEditor) -> None:
    written = {each for each in graph.variables.values() if each.is_written}
    replaced: set[optihost.Variable] = set()
    numbers: dict[tuple[str, int], int] = {}  # the same weights may have several adapters, each in several functions
    for match in ADAPTED.find(graph):
        w, a, b = weights = match["w"], match["a"], match["b"]
        variables = {each for each in weights if isinstance(each, optihost.Variable)}
        if variables & written:  # the model trains or swaps this adapter, and merged weights would not follow
            continue
        scale = 1.0 if match["scale"] is None else match["scale"]
        product = reshaped(reshaped(a, match["rows"]) @ np.asarray(b), match["shape"])
        merged = np.asarray(w) + scale * product
        name = w.name if isinstance(w, optihost.Variable) else match.root.name
        number = numbers.setdefault((name, hash(merged.tobytes())), len(numbers))
        graph.replace(match.root, model.add_variable(f"{name}/merged_{number}", merged, beside=match.root))
        replaced |= variables
    for old in replaced:
        if not old.is_read:  # another layer may share it
            model.remove_variable(old)

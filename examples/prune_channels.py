"""Remove the dead channels between two dense layers or convolutions. The smaller model can still be fine-tuned."""

import numpy as np

import optihost
from optihost.patterns import Pattern, op, var


def layer(x: Pattern, weights: Pattern) -> Pattern:
    return op.MatMul(x, weights, transpose_a=False, transpose_b=False) | op.Conv2D(x, weights, data_format="NHWC")


BIAS = op.Squeeze(op.Reshape(var.bias, var.shape)) | var.bias  # Keras reshapes that of a convolution, and back
TWO_LAYERS = layer(op.Relu(op.BiasAdd(layer(var.x, var.first), BIAS)), var.second)


def is_own(value: optihost.Value) -> bool:  # not so if another layer shares these weights, or the model writes them
    return len(value.users) == 1 and (len(value.variable.users) == 1 if value.variable else value.tensor is not None)


def optihost_optimize(graph: optihost.Graph, model: optihost.ModelEditor) -> None:
    matches = TWO_LAYERS.find(graph)
    shapes = model.shapes(match[name] for match in matches for name in ("x", "first"))
    for match in matches:
        values = match["first"], match["bias"], match["second"]
        if not all(map(is_own, values)) or (shapes[match["x"]] or (0,))[-1:] != (shapes[values[0]] or ())[-2:-1]:
            continue  # a convolution in groups has fewer input channels than x, and its groups must stay equal
        first, bias, second = (np.asarray(value.variable or value.constant) for value in values)
        if bias.shape != second.shape[-2:-1]:
            continue
        fires = first.reshape(-1, len(bias)).any(axis=0) | (bias > 0)
        alive = fires & np.moveaxis(second, -2, 0).reshape(len(bias), -1).any(axis=1)
        if alive.any() and not alive.all():
            for value, kept in zip(values, (first[..., alive], bias[alive], second[..., alive, :]), strict=True):
                if value.variable:
                    model.resize_variable(value.variable, kept)
                else:
                    graph.update(value.node, tensor=kept)
            if match["shape"]:  # it has the old number of channels
                graph.replace(match["bias"].users[0].users[0], match["bias"], same_values=False)

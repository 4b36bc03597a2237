"""Remove the dead channels between two dense layers or convolutions. The smaller model can still be fine-tuned."""

import numpy as np

import optihost
from optihost.patterns import Pattern, op, var


def layer(x: Pattern, weights: Pattern) -> Pattern:
    return op.MatMul(x, weights, transpose_a=False, transpose_b=False) | op.Conv2D(x, weights, data_format="NHWC")


BIAS = op.Squeeze(op.Reshape(var.bias, var.shape)) | var.bias  # Keras reshapes that of a convolution, and back
TWO_LAYERS = layer(op.Relu(op.BiasAdd(layer(var._, var.first), BIAS)), var.second)


def own_weights(value: optihost.Value) -> optihost.Array | None:
    if len(value.users) > 1 or (value.variable and len(value.variable.users) > 1):
        return None  # another layer shares them
    return value.variable.numpy() if value.variable else value.constant


def optihost_optimize(graph: optihost.Graph, model: optihost.ModelEditor) -> None:
    for match in TWO_LAYERS.find(graph):
        values = match["first"], match["bias"], match["second"]
        first, bias, second = map(own_weights, values)
        if first is None or bias is None or second is None or bias.shape != second.shape[-2:-1]:
            continue
        fires = first.reshape(-1, len(bias)).any(axis=0) | (bias > 0)
        alive = fires & np.moveaxis(second, -2, 0).reshape(len(bias), -1).any(axis=1)
        if alive.all() or not alive.any():
            continue
        for value, kept in zip(values, (first[..., alive], bias[alive], second[..., alive, :]), strict=True):
            if value.variable:
                model.resize_variable(value.variable, kept)
            else:
                graph.update(value.node, tensor=kept)
        if match["shape"]:  # it has the old number of channels
            graph.replace(match["bias"].users[0].users[0], match["bias"], same_values=False)

"""Rounding a convolution's weights shifts the mean of each output channel. This takes that shift out of its bias."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.numpy_helper import from_array, to_array

from optihost.runtimes import Arrays


def input_means(model: Any, convolutions: Collection[str], feeds: Sequence[Arrays]) -> Arrays:
    """For each convolution, the mean of each of its input channels."""
    model, names = copy.deepcopy(model), []
    for node in [each for each in model.graph.node if each.name in convolutions]:
        names.append(node.name)
        model.graph.node.append(onnx.helper.make_node("GlobalAveragePool", node.input[:1], [f"{node.name}/mean"]))
        model.graph.output.add(name=f"{node.name}/mean")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    results = [session.run([f"{name}/mean" for name in names], each) for each in feeds]
    return {name: np.concatenate(each).mean(0).ravel() for name, *each in zip(names, *results, strict=True)}


def separate(graph: Any, convolutions: Collection[str]) -> Arrays:
    """Give each convolution of a float graph a bias of its own. Returns their exact weights."""
    constants, weights = {each.name: each for each in graph.initializer}, {}
    for node in graph.node:
        if node.name in convolutions and all(name in constants for name in node.input[1:]):
            weights[node.name] = kernel = to_array(constants[node.input[1]])
            bias = to_array(constants[node.input[2]]) if len(node.input) > 2 else np.zeros(len(kernel), np.float32)
            graph.initializer.append(from_array(bias, f"{node.name}/own_bias"))
            node.input[2:] = [graph.initializer[-1].name]
    return weights


def correct(graph: Any, exact: Arrays, means: Arrays) -> None:
    """In the quantized graph, where each weight and bias is a DequantizeLinear of integers and their scales."""
    constants, makers = {each.name: each for each in graph.initializer}, {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.name not in exact:
            continue
        (levels, scales), (bias, steps) = (
            [constants[each] for each in makers[name].input[:2]] for name in node.input[1:]
        )
        kernel = exact[node.name].reshape(*exact[node.name].shape[:2], -1)
        errors = (to_array(levels).reshape(kernel.shape) * to_array(scales).reshape(-1, 1, 1) - kernel).sum(2)
        by_group = means[node.name].reshape(-1, 1, kernel.shape[1])
        shifts = (errors.reshape(len(by_group), -1, kernel.shape[1]) * by_group).sum(2).ravel()
        corrected = to_array(bias) - np.rint(np.nan_to_num(shifts / to_array(steps)), dtype=np.float64)
        limits = np.iinfo(np.int32)
        bias.CopyFrom(from_array(corrected.clip(limits.min, limits.max).astype(np.int32), bias.name))

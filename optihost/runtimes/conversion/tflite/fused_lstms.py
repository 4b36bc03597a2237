"""Repairs what the converter gets wrong in a fused LSTM."""

import copy
from typing import Any

import numpy as np

from optihost.runtimes.conversion.tflite.files import LiteFile, shape_of

_STATES = (18, 19)
"""Their places among the op's inputs."""


def repaired(content: bytes) -> bytes:
    file = LiteFile(content)
    states: list[Any] = []
    for lstm in (each for each in file.operators() if each.op == "UNIDIRECTIONAL_SEQUENCE_LSTM"):
        lstm.stored.builtinOptions.cellClip = 0.0  # it is 10, which the cell may pass in a long sequence
        lstm.stored.inputs = list(lstm.stored.inputs)
        for at in _STATES:
            states.append(lstm.inputs[at])
            lstm.graph.tensors.append(copy.copy(states[-1]))
            lstm.stored.inputs[at] = len(lstm.graph.tensors) - 1
    # The converter takes a state for a constant, and so for one tensor with any other zeros of its shape.
    read = {tensor for each in file.operators() for tensor in each.inputs}
    read |= {graph.tensors[index] for graph in file.model.subgraphs for index in graph.outputs}
    for tensor in dict.fromkeys(states):
        tensor.isVariable = False
        if tensor in read:
            tensor.buffer = file.add_buffer(np.zeros(shape_of(tensor), np.float32))
    return file.to_bytes()

"""How far a quantization-aware model's own rounding moves its answers, found by running it with finer steps.

A runtime that computes in integers ends some values one step off. Its answers then differ by about as much.
"""

from collections.abc import Sequence

import numpy as np

from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.requests import Request
from optihost.verification.results import difference, is_inexact

_QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize")
_WRITTEN_OUT = "_is_quantizer"
"""Marks the Floor of a quantizer that has been written as arithmetic."""
_FINEST = 16
_MARGIN = 4
"""Rounding moves a value by half a step at most. Each of two runtimes may be a whole step off, in opposite ways."""


def has_quantizers(original: Subject) -> bool:
    graph = original.meta.graph_def
    bodies = (graph.node, *(each.node_def for each in graph.library.function))
    return any(node.op.startswith(_QUANTIZERS) or _WRITTEN_OUT in node.attr for body in bodies for node in body)


def measure(original: Subject, requests: Sequence[Request]) -> dict[tuple[str | None, str], float]:
    """For each signature's output, the difference to allow in an element, or for integers the share that may differ."""
    if original.index is None or not has_quantizers(original):
        return {}
    finer = original.index.copy()
    for node in finer.nodes(*(op for op in finer.op_counts() if op.startswith(_QUANTIZERS))):
        if "num_bits" in node.attrs:
            finer.update(node, attrs={"num_bits": _FINEST})
    for node in finer.nodes("Floor"):
        if node.attrs.get(_WRITTEN_OUT):
            finer.update(node, op="Sub", inputs=[node.inputs[0], finer.builder(node).constant(np.float32(0.5))])
    endpoints = list({id(each.endpoint): each.endpoint for each in requests}.values())
    allowed: dict[tuple[str | None, str], float] = {}
    with (
        loaders.start(loaders.SESSION, original, endpoints) as coarse,
        loaders.start(loaders.SESSION, original.with_graph(finer), endpoints) as fine,
    ):
        for request in requests:
            try:
                want, got = (call(request.endpoint, request.values) for call in (coarse, fine))
            except Refusal:
                continue
            for key, array in want.items():
                move = difference(array, got[key], 0.0, np.ones(()) if is_inexact(array) else None)[0] or 0.0
                place = request.endpoint.signature, key
                allowed[place] = max(allowed.get(place, 0.0), _MARGIN * move)
    return allowed

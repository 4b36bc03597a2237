"""Recognises well-known layers, however an exporter spells them: `composites.find(graph, composites.LayerNorm)`."""

from optihost.composites.activations import Gelu, Swish
from optihost.composites.attention import Attention, Mask
from optihost.composites.base import Composite, find
from optihost.composites.gates import Gate, Part
from optihost.composites.loops import Collection, Loop, State
from optihost.composites.norms import LayerNorm, RMSNorm
from optihost.composites.products import Dense, Tail
from optihost.composites.recurrent import Gru, Lstm

__all__ = [
    "Attention",
    "Collection",
    "Composite",
    "Dense",
    "Gate",
    "Gelu",
    "Gru",
    "LayerNorm",
    "Loop",
    "Lstm",
    "Mask",
    "Part",
    "RMSNorm",
    "State",
    "Swish",
    "Tail",
    "find",
]

"""Recognises well-known layers, however an exporter spells them: `composites.find(graph, composites.LayerNorm)`."""

from optihost.composites.activations import Gelu, Swish
from optihost.composites.attention import Attention, Mask
from optihost.composites.base import Composite, find
from optihost.composites.norms import LayerNorm, RMSNorm
from optihost.composites.products import Dense

__all__ = ["Attention", "Composite", "Dense", "Gelu", "LayerNorm", "Mask", "RMSNorm", "Swish", "find"]

"""Recognises well-known layers, however an exporter spells them: `composites.find(graph, composites.LayerNorm)`."""

from optihost.composites.base import Composite, find

__all__ = ["Composite", "find"]

"""Protects what a meta graph's signatures, objects and collections name now, and no longer what they once named."""

import dataclasses
from collections.abc import Iterable

from optihost.ir.graph.interface import release
from optihost.models.freezing.reach import Reach
from optihost.models.meta_graph import MetaGraph


def rebind(meta: MetaGraph) -> None:
    release(meta.graph)
    meta.derive_interface(meta.interface.trainable)
    meta.interface.bind(meta.graph)


def prune(meta: MetaGraph, held: Iterable[str] = ()) -> None:
    """Remove the top-level nodes and the functions that neither the model nor the `held` nodes need."""
    open_reach(meta, held).remove_the_rest()
    rebind(meta)


def open_reach(meta: MetaGraph, held: Iterable[str] = ()) -> Reach:
    """What the model and the `held` nodes need. Until the next `rebind`, the object graph's functions may change."""
    rebind(meta)
    interface = meta.interface
    dataclasses.replace(interface, functions=()).bind(meta.graph)
    return Reach(meta.graph, [*interface.inputs, *interface.outputs, *interface.preserve, *held], interface.functions)

"""Whether a replacement leaves the same tensors with a gradient. TensorFlow gives None where no path leads to one."""

import heapq

from optihost.io.formats.dtypes import FLOATS, HANDLES, DType
from optihost.ir.store.store import Store
from optihost.kernels import tables as c
from optihost.ops.traits import Trait

_CARRIES_GRADIENT = FLOATS | HANDLES | {DType.complex64, DType.complex128}
_NO_GRADIENT = Trait.MEASURES | Trait.STOPS_GRADIENT
_OLD, _NEW, _BOTH = 1, 2, 3
_MAX_EDGES = 4096

Output = tuple[int, int]


def same_sources(store: Store, old: Output, new: Output) -> bool:
    """Whether gradients flow from these two values to the same arguments, placeholders and variables.

    It walks upstream from both at once, and ends where the two walks have met. If that takes too long, it says no.
    """
    nodes = store.view.nodes
    sides: dict[Output, int] = {}
    pending: list[tuple[int, Output]] = []
    unmatched: set[Output] = set()  # reached from one side only, and either still to be followed or a source

    def reach(value: Output, side: int) -> None:
        before = sides.get(value, 0)
        if before | side != before and _has_gradient(store, value):
            sides[value] = before | side
            (unmatched.discard if sides[value] == _BOTH else unmatched.add)(value)
            heapq.heappush(pending, (-nodes[value[0], c.RANK], value))

    reach(old, _OLD)
    reach(new, _NEW)
    edges = 0
    while unmatched and pending and edges < _MAX_EDGES:
        _, value = heapq.heappop(pending)
        if not store.form_of(value[0]).traits & c.ENTRY and (inputs := _float_inputs(store, value[0])):
            unmatched.discard(value)
            edges += len(inputs)
            for source in inputs:
                reach(source, sides[value])
    return not unmatched


def _float_inputs(store: Store, node: int) -> list[Output]:
    """Where a node's gradient goes. Empty for a source, and for whatever has state that it may go to."""
    form = store.form_of(node)
    if not form.traits & c.PURE or store.view.nodes[node, c.FED]:
        return []
    return [
        value for value in store.sources(node) if store.form_of(value[0]).output_type(value[1]) in _CARRIES_GRADIENT
    ]


def _has_gradient(store: Store, value: Output) -> bool:
    node, port = value
    form = store.form_of(node)
    if form.output_type(port) not in _CARRIES_GRADIENT:
        return False
    if not form.traits & c.PURE or store.view.nodes[node, c.FED]:
        return True
    stops = (
        form.signature is not None and not form.traits & c.OWN_GRADIENT and bool(form.signature.traits & _NO_GRADIENT)
    )
    return not stops and bool(_float_inputs(store, node))

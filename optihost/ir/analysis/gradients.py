"""Whether a replacement leaves the same tensors with a gradient. TensorFlow gives None where no path leads to one."""

import heapq
from collections.abc import Sequence

from optihost.io.formats.dtypes import FLOATS, HANDLES, DType
from optihost.ir.analysis.closure import closure
from optihost.ir.store.forms import Form
from optihost.ir.store.store import Store
from optihost.kernels import tables as c
from optihost.ops.traits import Trait

_CARRIES_GRADIENT = FLOATS | HANDLES | {DType.complex64, DType.complex128}
_NO_GRADIENT = Trait.MEASURES | Trait.STOPS_GRADIENT
_OLD, _NEW, _BOTH = 1, 2, 3
_MAX_EDGES, _EDGES_PER_INPUT = 4096, 64

Output = tuple[int, int]


def survive(store: Store, node: int, form: Form, inputs: Sequence[Output]) -> bool:
    """Whether a pure node's gradients flow to the same sources once it has this form and these inputs."""
    old = store.form_of(node)
    ports = [port for port in range(old.output_count or 0) if old.output_type(port) in _CARRIES_GRADIENT]
    if not ports or (form.op == old.op and list(inputs) == store.sources(node)):
        return True
    return bool(form.traits & c.PURE) and same_sources(store, (node, ports[0]), [] if _stops(form) else inputs)


def same_sources(store: Store, old: Output, new: Sequence[Output]) -> bool:
    """Whether gradients flow from the old value and from the new ones to the same arguments, placeholders and variables.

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
    for value in new:
        reach(value, _NEW)
    edges, limit = 0, _MAX_EDGES + _EDGES_PER_INPUT * nodes[old[0], c.INPUTS]
    while unmatched and pending and edges < limit:
        _, value = heapq.heappop(pending)
        if not store.form_of(value[0]).traits & c.ENTRY and (inputs := _float_inputs(store, value[0])):
            unmatched.discard(value)
            edges += len(inputs)
            for source in inputs:
                reach(source, sides[value])
    return not unmatched


def have_no_sources(store: Store, rows: Sequence[int]) -> list[bool]:
    """For the first output of each node, whether its gradient flows nowhere, as that of a constant does."""
    free: set[Output] = set()

    def onward(value: Output) -> list[Output]:
        return [each for each in _float_inputs(store, value[0]) if each not in free and _has_gradient(store, each)]

    def is_free(value: Output) -> bool:
        reached = closure([value], onward) if _has_gradient(store, value) else ()
        if not all(_float_inputs(store, node) for node, _ in reached):
            return False
        free.update(reached)
        return True

    return [is_free((row, 0)) for row in rows]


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
    return not _stops(form) and bool(_float_inputs(store, node))


def _stops(form: Form) -> bool:
    signature = form.signature
    return signature is not None and not form.traits & c.OWN_GRADIENT and bool(signature.traits & _NO_GRADIENT)

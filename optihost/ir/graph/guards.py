"""The guards that every edit passes first. Each is asked of the old graph and of the new nodes beside it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.analysis import gradients
from optihost.ir.analysis.effects import acts
from optihost.ir.analysis.needs import NeededInputs
from optihost.ir.analysis.validity import attribute_fault
from optihost.ir.graph.wiring import Output
from optihost.kernels import links
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


def allow_values(
    graph: "Graph", node: int, values: Sequence[tuple[int, Output]], after: Sequence[int], same_values: bool
) -> bool:
    """Whether each (port, value) may stand for that output of a node, and the nodes `after` for its side effects."""
    reads = [*(value for _, value in values), *((row, c.CONTROL) for row in after)]
    flows_alike = (gradients.same_sources(graph._store, (node, port), [value]) for port, value in values)
    if same_values and _binds_gradients(graph, node) and not all(flows_alike):
        return False
    return allow_reads(graph, node, reads, same_values)


def allow_node(
    graph: "Graph", node: int, form: int, inputs: Sequence[Output], after: Sequence[int], same_values: bool
) -> bool:
    """Whether a node may take this form, these inputs and these further control inputs."""
    store = graph._store
    old, new = store.form_of(node), store.forms[form]
    # What was wrong with a node already is no reason to leave the rest of it as it is.
    if not allow_form(graph, form) and (new.op != old.op or allow_form(graph, store.view.nodes[node, c.FORM])):
        return False
    if same_values and _binds_gradients(graph, node) and not gradients.survive(store, node, new, inputs):
        return False
    return allow_reads(graph, node, [*inputs, *((row, c.CONTROL) for row in after)], same_values)


def allow_form(graph: "Graph", form: int) -> bool:
    """Whether an optimizer that is held to a profile may write such a node. Any other is told of a fault after its pass."""
    store, counter = graph._store, graph._counter
    if counter.profile is None or (built := store.forms[form]) in counter.allowed:
        return True
    if is_allowed := counter.profile.allows(built.op, built.attrs) and not attribute_fault(built):
        counter.allowed.add(built)
    return is_allowed or built.op in store.functions


def allow_reads(graph: "Graph", node: int, reads: Sequence[Output], same_values: bool) -> bool:
    """Whether what comes after a node may depend on these: their new nodes are allowed, and each output keeps its needs."""
    store, counter = graph._store, graph._counter
    if counter.disallowed and _needs_disallowed(graph, [row for row, _ in reads]):
        return False
    # A call needs all of its arguments in any case. A plugin that changes values may mean to add an input.
    if store.view.nodes[node, c.SCOPE] or not counter.keeps_needs or not (same_values or counter.profile):
        return True
    known = counter.needed_inputs
    if known is None or known.store is not store or known.values_version != store.values_version:
        known = counter.needed_inputs = NeededInputs(store)
    return known.allow(node, reads, graph._editor.first_new)


def allow_dropping(graph: "Graph", edges: Array) -> Array:
    """Which of these control edges may go together. A side effect keeps a user, and a node in a v1 loop an input."""
    tables, allowed = graph._store.tables, np.ones(len(edges), bool)
    sources, targets = tables.edges[edges, c.SOURCE], tables.edges[edges, c.TARGET]
    before, after = tables.nodes[sources], tables.nodes[targets]
    is_effect = acts(tables.forms[before[:, c.FORM], c.TRAITS]) & (before[:, c.FLAGS] & (c.KEPT | c.ARGUMENT) == 0)
    needs_user = is_effect & (before[:, c.USES] == 0)
    needs_input = (after[:, c.DEPTH] != 0) & (after[:, c.INPUTS] == 0)
    view, going = graph._store.view, set(edges.tolist()) if needs_user.any() or needs_input.any() else set()
    for ends, needs, first, following in (
        (sources, needs_user, c.FIRST_USE, c.NEXT_USE),
        (targets, needs_input, c.FIRST_CONTROL, c.NEXT),
    ):
        for row in set(ends[needs].tolist()):
            edge = view.nodes[row, first]
            while edge in going:
                edge = view.edges[edge, following]
            if edge == c.NONE:
                allowed &= ends != row
    return allowed


def _binds_gradients(graph: "Graph", node: int) -> bool:
    return graph._counter.keeps_gradients and links.is_pure(graph._store.view, node)


def _needs_disallowed(graph: "Graph", rows: list[int]) -> bool:
    nodes, counter = graph._store.view.nodes, graph._counter
    counter.disallowed = disallowed = {row for row in counter.disallowed if not nodes[row, c.FLAGS] & c.DEAD}
    return bool(disallowed) and not disallowed.isdisjoint(graph._editor.built_for(rows, min(disallowed)))

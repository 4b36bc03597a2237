"""The edits of `Graph` that take many nodes or edges at once, and make them in a kernel."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from optihost.errors import EditError
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.analysis import gradients
from optihost.ir.graph import guards
from optihost.kernels import editing
from optihost.kernels import tables as c

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


def replace_all(graph: "Graph", rows: Array, by: Array, ports: Array | int, rule: str) -> Array:
    if not len(rows):
        return np.zeros(0, bool)
    replacements, ports = graph._rows(np.full(rows.shape, by)), np.full(rows.shape, ports, np.int32)
    if ports[ports != c.ALL_PORTS].min(initial=0) < 0:
        raise EditError("a port is an output's number, or ALL_PORTS")
    allowed: Array = ports == c.ALL_PORTS
    if np.count_nonzero(allowed) < len(rows):
        allowed = _allowed_bypasses(graph, rows, replacements, ports)
    rows, replacements, ports = rows[allowed], replacements[allowed], ports[allowed]
    allowed[allowed] = _in_batches(
        graph, rule, rows, lambda part: graph._editor.replace_all(rows[part], replacements[part], ports[part])
    )
    return allowed


def _allowed_bypasses(graph: "Graph", rows: Array, replacements: Array, ports: Array) -> Array:
    """The guards' verdicts. They are not asked about equal nodes, nor about the own input of a node that needs none."""
    store, allowed = graph._store, np.ones(len(rows), bool)
    table, edges = store.nodes[rows], store.tables.edges
    is_own = np.zeros(len(rows), bool)
    for index in range(2):
        edge = np.minimum(table[:, c.FIRST_INPUT] + index, len(edges) - 1)
        is_own |= (
            (table[:, c.INPUTS] > index) & (edges[edge, c.SOURCE] == replacements) & (edges[edge, c.PORT] == ports)
        )
    if graph._counter.keeps_gradients:
        is_own &= store.tables.forms[table[:, c.FORM], c.OP] == store.word("Identity")
    for index in np.flatnonzero(~is_own & (ports != c.ALL_PORTS)).tolist():
        value = (int(replacements[index]), int(ports[index]))
        allowed[index] = guards.allow_values(graph, int(rows[index]), [(0, value)], (), True)
    return allowed


def replace_by_constants(graph: "Graph", rows: Array, tensors: Sequence[Tensor], rule: str) -> Array:
    store = graph._store
    if len(rows) != len(tensors):
        raise EditError(f"there are {len(rows)} rows, but {len(tensors)} tensors")
    forms = {dtype: store.constant_form(dtype) for dtype in dict.fromkeys(t.dtype for t in tensors)}
    stored = {key: store.tensor_row(tensor) for key, tensor in {id(each): each for each in tensors}.items()}
    columns = np.array([[forms[t.dtype] for t in tensors], [stored[id(t)] for t in tensors]], np.int32)
    allowed = np.ones(len(rows), bool)
    if graph._counter.keeps_gradients:
        allowed[:] = gradients.have_no_sources(store, rows.tolist())
        rows, columns = rows[allowed], np.ascontiguousarray(columns[:, allowed])
    allowed[allowed] = _in_batches(
        graph, rule, rows, lambda part: graph._editor.make_constants(rows[part], *columns[:, part])
    )
    return allowed


def dissolve(graph: "Graph", rows: Array, rule: str) -> Array:
    if not len(rows):
        return np.zeros(0, bool)
    done = _in_batches(graph, rule, rows, lambda part: graph._editor.dissolve_all(rows[part]))
    # The kernel goes by ops alone. What is known of a node's inputs may show that it is no check after all.
    pending = rows[~done].tolist()
    while pending and graph._counter.allowance():
        row = pending.pop()
        if (inputs := graph._editor.dissolve_unless_check(row, graph._can_raise)) is not None:
            graph._count(rule, [row])
            pending += inputs
    gone: Array = graph._store.nodes[rows, c.FLAGS] & c.DEAD != 0
    return gone


def delete(graph: "Graph", rows: Array, rule: str) -> None:
    for row in rows[graph._store.nodes[rows, c.FLAGS] & (c.KEPT | c.ARGUMENT | c.RESULT) != 0][:1].tolist():
        raise EditError(f"{graph._store.describe(row)} must be preserved")
    # Users go first, so that any number of these deletions leaves a graph.
    rows = rows[np.argsort(-graph._store.nodes[rows, c.RANK], kind="stable")]
    allowed = graph._counter.allowance(len(rows))
    if allowed < len(rows):
        others = np.setdiff1d(graph.order, rows[:allowed])
        rows = rows[~graph.reachable(others)[rows]]
    graph._editor.delete_all(rows)
    graph._count(rule, rows)


def drop_controls(graph: "Graph", edges: Array, rule: str, guarded: bool) -> None:
    table, edges = graph._store.edges, np.ascontiguousarray(edges, np.int32)
    if len(edges) and not (edges.min() >= 0 and edges.max() < len(table) and (table[edges, c.PORT] == c.CONTROL).all()):
        raise EditError("these are not all rows of control edges")
    if guarded and len(edges):
        edges = edges[guards.allow_dropping(graph, edges)]
    edges = edges[: graph._counter.allowance(len(edges))]
    if len(edges):
        editing.drop_controls(graph._store.tables, edges)
        graph._count(rule, table[edges, c.TARGET])
        graph._editor.collect()


def _in_batches(graph: "Graph", rule: str, rows: Array, edit: Callable[[slice], Array]) -> Array:
    """Run an edit over all rows, or under a limit over as many as it takes to reach that limit."""
    done, start = np.zeros(len(rows), bool), 0
    while start < len(rows) and (allowed := graph._counter.allowance(len(rows) - start)):
        part = slice(start, start + allowed)
        done[part] = edit(part)
        graph._count(rule, rows[part][done[part]])
        start += allowed
    return done

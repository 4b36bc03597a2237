"""Single changes to rows, from Python. They keep the tables consistent, and leave what is safe to the editor."""

from collections.abc import Sequence
from typing import TypeAlias

from optihost.errors import EditError
from optihost.ir.store.store import Store
from optihost.kernels import editing, links, single
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE

Output: TypeAlias = tuple[int, int]
"""A node's row and a port."""

_FEW_INPUTS = 16


def fresh_name(store: Store, base: str, scope: int) -> int:
    """A string that no live node of the scope has as its name."""
    name = base
    while True:
        string = store.intern(name.encode(), scope)
        if links.named(store.view, string) == NONE:
            return string
        store.name_counts[scope, base] = count = store.name_counts.get((scope, base), 0) + 1
        name = f"{base}_{count}"


def add_node(store: Store, name: str, form: int, scope: int, inputs: Sequence[Output], like: int = NONE) -> int:
    """A node under a fresh name, placed like another."""
    if store.view.counts[c.NODE_COUNT] == len(store.view.nodes):
        store.reserve(nodes=1)
    _put_spare_inputs(store, inputs)
    store.put_spare_bytes(data := name.encode())
    node = store.bound(single.add_node)(len(data), form, scope, len(inputs), like)
    if node == single.NAME_TAKEN:
        return add_node(store, store.text(fresh_name(store, name, scope)), form, scope, inputs, like)
    if node == single.UNUSABLE_INPUT:
        for source, _ in inputs:
            _require_usable(store, source, name, scope)
    view = store.view
    if like != NONE and view.nodes[like, c.FIRST_COLOCATION] != NONE:
        group = [view.edges[edge, c.SOURCE] for edge in store.listed(like, c.FIRST_COLOCATION)]
        set_list(store, node, c.COLOCATION, [other for other in group if other not in (NONE, like)])
    return node


def _put_spare_inputs(store: Store, inputs: Sequence[Output]) -> None:
    first = store.view.counts[c.EDGE_COUNT]
    if first + len(inputs) > len(store.view.edges):
        store.reserve(edges=len(inputs))
    edges = store.view.edges
    for edge, (source, port) in enumerate(inputs, first):
        edges[edge, c.SOURCE], edges[edge, c.PORT] = source, port


def require_usable(store: Store, source: int, user: int) -> None:
    nodes = store.view.nodes
    if nodes[source, c.FLAGS] & c.DEAD or nodes[source, c.SCOPE] != nodes[user, c.SCOPE]:
        _require_usable(store, source, store.name(user), nodes[user, c.SCOPE])


def _require_usable(store: Store, source: int, user: str, scope: int) -> None:
    if store.view.nodes[source, c.FLAGS] & c.DEAD:
        raise EditError(f"{store.describe(source)} has been removed, so {user!r} cannot use it")
    if store.view.nodes[source, c.SCOPE] != scope:
        place = f" in function {store.scope_names[scope]!r}" if scope else ""
        raise EditError(f"node {user!r}{place} cannot use {store.describe(source)}, which is in another scope")


def set_inputs(store: Store, node: int, inputs: Sequence[Output]) -> None:
    _put_spare_inputs(store, inputs)
    if not store.bound(single.set_inputs)(node, len(inputs)):
        for source, _ in inputs:
            require_usable(store, source, node)


def set_list(store: Store, node: int, port: int, sources: Sequence[int]) -> None:
    """Set a node's control inputs (for CONTROL) or its colocations (for COLOCATION)."""
    for source in sources:
        require_usable(store, source, node)
    store.reserve(edges=len(sources))
    view = store.view
    editing.clear_list(view, node, c.FIRST_CONTROL if port == c.CONTROL else c.FIRST_COLOCATION)
    edge = NONE
    for source in dict.fromkeys(sources):
        edge = links.new_edge(view, node, port, edge)
        links.attach(view, edge, source, port)


def controls(store: Store, node: int) -> list[int]:
    return [store.view.edges[edge, c.SOURCE] for edge in store.listed(node, c.FIRST_CONTROL)]


def data_uses(store: Store, node: int) -> dict[int, list[int]]:
    """The data edges that leave a node, by port."""
    uses: dict[int, list[int]] = {}
    for edge in store.listed(node, c.FIRST_USE):
        if (port := store.view.edges[edge, c.PORT]) >= 0:
            uses.setdefault(port, []).append(edge)
    return uses


def move_uses(store: Store, uses: Sequence[int], source: int, port: int) -> None:
    view = store.view
    for edge in uses:
        links.detach(view, edge)
        links.attach(view, edge, source, port)


def redirect(store: Store, uses: Sequence[int], source: int, port: int) -> None:
    """`move_uses`, and bring the users' flags up to date. Where they cannot change, a user's other inputs are not read."""
    nodes, edges = store.view.nodes, store.view.edges

    def inherited(row: int, output: int) -> tuple[int, ...]:
        form = store.form_of(row)
        return form.output_type(output), form.traits & c.REFERENCE, nodes[row, c.DEPTH], nodes[row, c.FLAGS] & c.STALE

    new, is_guarded = inherited(source, port), nodes[source, c.FLAGS] & c.GUARDED
    changed = {
        user: None
        for edge in uses
        if nodes[user := edges[edge, c.TARGET], c.INPUTS] <= _FEW_INPUTS
        or inherited(edges[edge, c.SOURCE], edges[edge, c.PORT]) != new
        or is_guarded & ~nodes[user, c.FLAGS]
    }
    move_uses(store, uses, source, port)
    for user in changed:
        rederive(store, user)


def identity_form(store: Store, source: int, port: int) -> int:
    dtype = store.form_of(source).output_type(port)
    if not dtype:
        raise EditError(f"the type of {store.describe(source)} is unknown. Declare its op with optihost_ops.")
    return store.form_row("Identity", {"T": dtype})


def control_source(store: Store, source: int, port: int) -> int:
    """A node that runs exactly when this output is live and computed, for a control edge to come from.

    A control edge from a call, an If or a Case does not depend on its results once TensorFlow has lowered it.
    """
    traits = links.traits_of(store.view, source)
    is_result = traits & c.CALLS and store.form_of(source).output_type(max(port, 0))
    if port < 0 or not (traits & c.SWITCH or is_result):
        return source
    name = f"{store.name(source)}/{'result' if is_result else 'branch'}_{port}"
    return add_node(
        store, name, identity_form(store, source, port), store.view.nodes[source, c.SCOPE], [(source, port)]
    )


def rederive(store: Store, node: int) -> None:
    """Update a changed node's flags. If it has become guarded, so has everything downstream."""
    nodes, edges = store.view.nodes, store.view.edges
    before = nodes[node, c.FLAGS]
    store.bound(single.derive_node)(node)
    pending = [node] if nodes[node, c.FLAGS] & ~before & c.GUARDED else []
    while pending:
        for edge in store.listed(pending.pop(), c.FIRST_USE):
            user = edges[edge, c.TARGET]
            if edges[edge, c.PORT] >= 0 and not nodes[user, c.FLAGS] & c.GUARDED:
                nodes[user, c.FLAGS] |= c.GUARDED
                pending.append(user)

"""What a node or a function does besides computing its outputs."""

import enum
from collections import Counter
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.calls import decode
from optihost.ir.store.store import Store
from optihost.kernels import tables as c

_STATEFUL_WITHOUT_MEMORY = ("Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2", "Timestamp", "SaveV2", "RestoreV2")


class Effect(enum.IntEnum):
    """How much a node or a function does besides computing its outputs. The levels are integers, in this order."""

    NONE = 0
    """It only computes, so it may be removed if it is unused, and merged with an equal one."""
    READS = 1
    """It reads state or draws numbers. It may be removed if it is unused, because nobody can tell whether it ran."""
    ACTS = 2
    """It has a side effect, is a check, or is not understood."""


def acts(traits: Any) -> Any:
    """Whether an op with these TRAITS can be noticed other than by its outputs. Takes a number or an array."""
    return (traits & (c.PURE | c.HARMLESS | c.ENTRY | c.ROUTES) == 0) | (traits & c.SPECIAL != 0)


def is_stateful(store: Store, node: int) -> bool:
    signature = store.signature(store.form_of(node).op)
    return signature is None or signature.is_stateful


def has_memory(store: Store, node: int) -> bool:
    form = store.form_of(node)
    if not is_stateful(store, node) or form.op in _STATEFUL_WITHOUT_MEMORY or decode(store, node):
        return False
    if "seed" in form.attrs:
        return bool(form.attrs["seed"] or form.attrs.get("seed2"))
    if "shared_name" in form.attrs:
        return not form.attrs["shared_name"]
    return all(run.dtype is not DType.resource for run in form.inputs or ())


def _feeding_only(store: Store, rows: list[int]) -> list[int]:
    """These nodes, and those whose values go to no others."""
    lost = Counter[int]()
    for row in rows:
        for source, _ in store.sources(row):
            lost[source] += 1
            if lost[source] == store.view.nodes[source, c.USES]:
                rows.append(source)
    return rows


def _computing(store: Store, rows: Array, known: Set[int] = frozenset()) -> set[int]:
    """These nodes, and all that their values are computed from, up to the `known` ones."""
    nodes, edges, found = store.view.nodes, store.view.edges, set(pending := rows.tolist())
    for row in pending:
        for edge in range(first := nodes[row, c.FIRST_INPUT], first + nodes[row, c.INPUTS]):
            if (source := edges[edge, c.SOURCE]) not in found and source not in known:
                found.add(source)
                pending.append(source)
    return found


def own_levels(store: Store, can_raise: Callable[[int], bool]) -> Array:
    """The `Effect` of each row of a settled store. It is kept until the next edit, so do not write to it."""
    kept = store.derived(_place_for_levels)
    if not kept or len(kept[0]) != len(store.nodes):
        kept[:] = [_own_levels(store, can_raise)]
    return kept[0]


def _place_for_levels(store: Store) -> list[Array]:
    return []


def _own_levels(store: Store, can_raise: Callable[[int], bool]) -> Array:
    nodes, edges = store.nodes, store.edges
    # Each look at a column of a large table reads all of the table, so the flags are copied out.
    flags, traits = nodes[:, c.FLAGS].copy(), store.tables.forms[:, c.TRAITS].take(nodes[:, c.FORM])
    in_function, is_opaque = nodes[:, c.SCOPE] != 0, flags & c.OPAQUE != 0
    has_control_users = in_function & (flags & c.KEPT != 0)
    sources = edges[edges[:, c.PORT] == c.CONTROL, c.SOURCE]
    has_control_users[sources[sources != c.NONE]] = True
    # What runs only to feed a control input counts as one too.
    relays = np.flatnonzero(has_control_users & (traits & c.PURE != 0) & (flags & c.DEAD == 0))
    has_control_users[_feeding_only(store, relays[nodes[relays, c.USES] == 0].tolist())] = True
    exits = np.flatnonzero((traits & c.EXIT != 0) & (flags & c.DEAD == 0))
    is_read = (nodes[exits, c.USES] > 0) | (flags[exits] & c.KEPT != 0)
    if len(unread := exits[has_control_users[exits] & ~is_read]):
        has_control_users[list(_computing(store, unread, _computing(store, exits[is_read])))] = True
    is_variable = traits & c.REFERENCE != 0
    is_variable[is_variable] = nodes[is_variable, c.INPUTS] == 0
    levels = np.zeros(len(nodes), np.int8)
    levels[(traits & c.HARMLESS != 0) | is_variable | (is_opaque & (traits & c.ENTRY == 0))] = Effect.READS
    levels[acts(traits) & ~is_variable & (flags & c.RESULT == 0)] = Effect.ACTS
    suspects = np.flatnonzero((traits & c.FALLIBLE != 0) & has_control_users & (flags & c.DEAD == 0))
    levels[[row for row in suspects.tolist() if can_raise(row)]] = Effect.ACTS
    levels[is_opaque & in_function] = Effect.ACTS
    return levels

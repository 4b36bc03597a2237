"""Direct changes to a node, for `Graph.update`. Each keeps the graph writable, and takes the caller's word for the rest."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from optihost.errors import EditError
from optihost.io.formats.tensors import Tensor
from optihost.ir.analysis.closure import closure
from optihost.ir.graph import wiring
from optihost.ir.graph.wiring import Output
from optihost.ir.store.store import Store
from optihost.kernels import editing, links
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE

_VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")


class State(NamedTuple):
    computation: tuple[Any, ...]
    other_fields: tuple[Any, ...]


def state(store: Store, node: int) -> State:
    """Enough of a node to tell whether an update changed it."""
    nodes, edges = store.view.nodes, store.view.edges
    lists = [
        () if nodes[node, head] == NONE else [edges[edge, c.SOURCE] for edge in store.listed(node, head)]
        for head in (c.FIRST_CONTROL, c.FIRST_COLOCATION)
    ]
    return State(
        (nodes[node, c.FORM], nodes[node, c.TENSOR], store.sources(node)),
        (nodes[node, c.NAME], nodes[node, c.DEVICE], nodes[node, c.HINTS], *lists),
    )


def void_hints(store: Store, node: int) -> None:
    """Note that a node's values have changed, so that neither inferred shapes nor `_output_shapes` outlive them."""
    store.view.nodes[node, c.FLAGS] |= c.STALE
    store.values_version += 1


def forget_released(store: Store) -> None:
    """An update removes no other node, because the caller may be about to use the inputs that it took away."""
    nodes, counts = store.view.nodes, store.view.counts
    while (node := counts[c.WORK]) != NONE:
        counts[c.WORK] = nodes[node, c.NEXT_WORK]
        nodes[node, c.FLAGS] &= ~c.QUEUED


def rename(store: Store, node: int, name: str) -> None:
    if name == store.name(node):
        return
    if store.view.nodes[node, c.FLAGS] & (c.KEPT | c.ARGUMENT | c.RESULT):
        raise EditError(f"{store.describe(node)} must keep its name")
    if not _VALID_NAME.fullmatch(name):
        raise EditError(f"TensorFlow does not accept {name!r} as a node's name")
    string = store.intern(name.encode(), store.view.nodes[node, c.SCOPE])
    if links.named(store.view, string) != NONE:
        raise EditError(f"there already is a node named {name!r}")
    store.view.nodes[node, c.NAME], store.view.strings[string, c.OWNER] = string, node


def set_form(store: Store, node: int, op: str, changes: Mapping[str, Any]) -> None:
    old = store.form_of(node)
    attrs = dict(changes)
    if "_output_shapes" in attrs:
        if attrs.pop("_output_shapes") is not None:
            raise EditError("_output_shapes can only be removed")
        store.view.nodes[node, c.HINTS] = c.EMPTY
    if "_class" in changes:
        if attrs.pop("_class") is not None:
            raise EditError("set _class through `colocation`")
        editing.clear_list(store.view, node, c.FIRST_COLOCATION)
    tensor = store.view.nodes[node, c.TENSOR]
    value = None
    if op == "Const":
        value, attrs["value"] = attrs.get("value", old.proto.attr.get("value")), None
    elif tensor != NONE:
        attrs.setdefault("value", store.tensor(tensor))
    row = store.changed_form(store.view.nodes[node, c.FORM], op, attrs)
    nodes = store.view.nodes
    nodes[node, c.FORM] = row
    if op != "Const" or ("value" in changes and value is None):
        nodes[node, c.TENSOR] = NONE
    if op != old.op or store.forms[row].output_count != old.output_count:
        nodes[node, c.REST] = c.EMPTY  # its full type lists the old outputs
    if store.forms[row].output_count != old.output_count:
        nodes[node, c.HINTS] = c.EMPTY
    if value is not None:
        value = Tensor.from_proto(value.tensor) if hasattr(value, "tensor") else value
        set_tensor(store, node, value if isinstance(value, Tensor) else Tensor(value))
    if nodes[node, c.SCOPE] and (old.outputs is None) != (store.forms[row].outputs is None):
        _relabel(store, node, old)


def _relabel(store: Store, node: int, old: Any) -> None:
    """In a function, the outputs of an unknown op go by label, and those of a known one by number."""
    new = store.form_of(node)
    for port, uses in wiring.data_uses(store, node).items():
        if new.outputs is None:
            wiring.move_uses(store, uses, node, c.LABELLED + store.intern(old.output_label(port).encode(), c.TEXT_KIND))
            continue
        labels = [new.output_label(index) for index in range(new.output_count or 0)]
        label = store.text(port - c.LABELLED)
        if label not in labels and len(labels) != 1:
            raise EditError(f"{new.op} has no output {label!r}, which a user of {store.describe(node)} reads")
        wiring.move_uses(store, uses, node, labels.index(label) if label in labels else 0)


def set_tensor(store: Store, node: int, tensor: Tensor) -> None:
    form = store.form_of(node)
    if form.op != "Const":
        raise EditError(f"{store.describe(node)} is a {form.op}, and only a Const has a tensor")
    row = store.tensor_row(tensor)
    if form.attrs.get("dtype") is not tensor.dtype:
        retyped = store.form_row("Const", {**form.proto.attr, "dtype": tensor.dtype})
        store.view.nodes[node, c.FORM] = retyped
    store.view.nodes[node, c.TENSOR] = row


def reroute(store: Store, old: Output, new: Output) -> bool:
    """Move the uses of `old` to `new`, except those by the new nodes that `new` is built from."""
    wiring.require_usable(store, new[0], old[0])

    def new_sources(node: int) -> list[int]:
        return [source for source, _ in store.sources(node) if source >= store.settled_rows and source != old[0]]

    upstream = closure([new[0]], new_sources) if new[0] != old[0] else ()
    edges = store.view.edges
    uses = [edge for edge in store.uses(*old) if edges[edge, c.TARGET] not in upstream]
    wiring.redirect(store, uses, *new)
    return bool(uses) and old != new

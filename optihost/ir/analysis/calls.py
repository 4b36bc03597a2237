"""Which functions a node runs and with which of its inputs, and which function calls which."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from optihost.io.formats.attrs import FunctionRef
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.store.forms import Form
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Store
from optihost.kernels import tables as c
from optihost.ops.signatures import Argument, Run

Kind: TypeAlias = Literal["call", "if", "case", "while", "region"]

_KINDS: dict[str, tuple[Kind, tuple[str, ...]]] = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("call", ("f",))),
    **dict.fromkeys(("If", "StatelessIf"), ("if", ("then_branch", "else_branch"))),
    **dict.fromkeys(("Case", "StatelessCase"), ("case", ("branches",))),
    **dict.fromkeys(("While", "StatelessWhile"), ("while", ("body", "cond"))),
}

XLA_MARKS = ("_XlaMustCompile", "_XlaCompile", "jit_compile")
UNIT_MARKS = (*XLA_MARKS, "_noinline", "_tf_data_function", "api_implements", "_implements", "_reference")
"""These have a function compiled, swapped for another implementation or run by tf.data, all as one unit."""


class Callees(NamedTuple):
    kind: Kind
    names: tuple[str, ...]
    """The functions whose results are the node's outputs."""
    condition: str | None
    skipped: int
    """How many leading inputs choose the function and are not passed to it."""

    @property
    def functions(self) -> tuple[str, ...]:
        return self.names if self.condition is None else (*self.names, self.condition)

    def branch(self, selector: float) -> int:
        return branch_taken(self.kind, len(self.names), selector)


def branch_taken(kind: Kind, count: int, selector: float) -> int:
    """The position of the branch that an If or a Case takes for a scalar selector."""
    if kind == "if":
        return int(not selector)
    return int(selector) if 0 <= selector < count else count - 1


def decode(store: Store, node: int) -> Callees | None:
    """None for a node that is no call, branch or loop, and for one that does not fit its functions."""
    row, decoded = store.view.nodes[node, c.FORM], store.decoded_calls
    if row not in decoded:
        decoded[row] = _decode(store, store.forms[row])
    callees: Callees | None = decoded[row]
    return callees if store.view.forms[row, c.INPUT_COUNT] == store.view.nodes[node, c.INPUTS] else None


def _decode(store: Store, form: Form) -> Callees | None:
    if not form.functions or form.inputs is None or form.outputs is None:
        return None
    callees = _named(store, form)
    if callees is None or sorted(callees.functions) != sorted(form.functions):
        return None
    given, taken = _types(form.inputs), _types(form.outputs)
    if callees.kind == "while" and given != taken:
        return None
    for index, name in enumerate(callees.functions):
        signature = store.functions[name].signature if name in store.functions else None
        if signature is None or signature.attr_types or not _fits(signature.inputs, given[callees.skipped :]):
            return None
        if not (_fits(signature.outputs, taken) if index < len(callees.names) else len(signature.outputs) == 1):
            return None
    return callees


def _named(store: Store, form: Form) -> Callees | None:
    if form.op in store.functions:
        return Callees("call", (form.op,), None, 0)
    holder = store.custom_ops[form.op].region if form.op in store.custom_ops else None
    kind, attrs = ("region", (holder,)) if holder else _KINDS.get(form.op, (None, ()))
    values: list[Any] = [form.attrs.get(name) for name in attrs]
    values = list(values[0]) if kind == "case" and isinstance(values[0], tuple) else values
    if kind is None or not values or not all(isinstance(value, FunctionRef) for value in values):
        return None
    names = tuple(value.name for value in values)
    if kind == "while":
        return Callees(kind, names[:1], names[1], 0)
    return Callees(kind, names, None, int(kind in ("if", "case")))


def _types(runs: Sequence[Run]) -> list[DType]:
    return [run.dtype for run in runs for _ in range(run.length)]


def _fits(ends: Sequence[Argument], types: list[DType]) -> bool:
    return [end.dtype for end in ends] == types and not any(end.is_ref for end in ends)


class CallIndex:
    """The call graph of a settled store, by names and rows. "" stands for the top level."""

    def __init__(self, store: Store) -> None:
        order = store.order
        is_call = store.tables.forms[store.nodes[order, c.FORM], c.TRAITS] & c.CALLS != 0
        self.rows: Array = order[is_call] if len(order) else np.zeros(0, np.int32)
        self.callers: dict[str, list[int]] = {name: [] for name in store.functions}
        called: dict[str, dict[str, None]] = {name: {} for name in ("", *store.functions)}
        places = store.nodes[self.rows][:, [c.SCOPE, c.FORM]].tolist()
        for row, (scope, form) in zip(self.rows.tolist(), places, strict=True):
            for name in dict.fromkeys(store.forms[form].functions):
                if name in self.callers:
                    self.callers[name].append(row)
                    called[store.scope_names[scope]][name] = None
        self.callees = {name: tuple(names) for name, names in called.items()}
        self.order, self.recursive = _callers_first(self.callees)


def call_index(store: Store) -> CallIndex:
    settle(store)
    return store.derived(CallIndex)


def _callers_first(callees: Mapping[str, Sequence[str]]) -> tuple[tuple[str, ...], frozenset[str]]:
    """All functions with callers before their callees, and the recursive ones, for which there is no such order."""
    callers: dict[str, list[str]] = {name: [] for name in callees}
    for name, called in callees.items():
        for callee in called:
            callers[callee].append(name)
    first = _sorted_up_to_cycles(callers, callees)
    placed = set(first)
    last = [name for name in _sorted_up_to_cycles(callees, callers) if name not in placed]
    placed.update(last)
    recursive = [name for name in callees if name not in placed]
    return tuple(name for name in (*first, *recursive, *reversed(last)) if name), frozenset(recursive)


def _sorted_up_to_cycles(before: Mapping[str, Sequence[str]], after: Mapping[str, Sequence[str]]) -> list[str]:
    """A topological order of the names that no cycle comes before."""
    waiting = {name: len(others) for name, others in before.items()}
    order = [name for name, count in waiting.items() if not count]
    for name in order:
        for other in after[name]:
            waiting[other] -= 1
            if not waiting[other]:
                order.append(other)
    return order

"""How often a loop runs, where it counts up to a limit that inference knows."""

from collections.abc import Callable
from typing import NamedTuple

from optihost.ir.analysis.closure import closure
from optihost.ir.store.store import Store
from optihost.kernels import tables as c
from optihost.ops.facts import Fact
from optihost.ops.sizes import single

Output = tuple[int, int]
Facts = Callable[[int, int], Fact]


class Bound(NamedTuple):
    """A loop goes on only while `counter` is below `limit`."""

    counter: int
    limit: int


def origin(store: Store, value: Output) -> int:
    """The node that a value comes from, past copies and Switches."""
    while store.form_of(value[0]).op in ("Identity", "Switch") and (sources := store.sources(value[0])):
        value = sources[0]
    return value[0]


def bounds(store: Store, fact: Facts, condition: Output) -> list[Bound]:
    """The comparisons with a known number that must all hold for a condition to."""

    def parts(node: int) -> list[int]:
        is_both = store.form_of(node).op == "LogicalAnd"
        return [origin(store, source) for source in store.sources(node)] if is_both else []

    found = []
    for node in closure([origin(store, condition)], parts):
        if store.form_of(node).op == "Less" and len(operands := store.sources(node)) == 2:
            limit = single(fact(*operands[1]))
            found += [Bound(origin(store, operands[0]), limit)] if isinstance(limit, int) else []
    return found


def step(store: Store, fact: Facts, counter: int, following: Output) -> int | None:
    """The positive number that a counter's next value adds to it."""
    node = origin(store, following)
    operands = store.sources(node)
    if store.form_of(node).op not in ("Add", "AddV2") or len(operands) != 2 or origin(store, operands[0]) != counter:
        return None
    amount = single(fact(*operands[1]))
    return amount if isinstance(amount, int) and amount > 0 else None


def count(start: Fact, limit: int, amount: int | None) -> int | None:
    first = single(start)
    return max(-((first - limit) // amount), 0) if amount and isinstance(first, int) else None


def of_v1_loop(store: Store, fact: Facts, loop_cond: int) -> tuple[int | None, list[int]]:
    """How often a v1 loop runs, if that is known, and the nodes inside it."""
    nodes, edges = store.view.nodes, store.view.edges
    counts = []
    for counter, limit in (bound for value in store.sources(loop_cond) for bound in bounds(store, fact, value)):
        ends = {store.form_of(source).op: source for source, _ in store.sources(counter)}
        if ends.keys() == {"Enter", "NextIteration"} and (following := store.sources(ends["NextIteration"])):
            counts.append(count(fact(ends["Enter"], 0), limit, step(store, fact, counter, following[0])))

    def users(node: int) -> list[int]:
        found = (edges[edge, c.TARGET] for edge in store.listed(node, c.FIRST_USE))
        return [user for user in found if nodes[user, c.DEPTH] >= nodes[loop_cond, c.DEPTH]]

    return min((each for each in counts if each is not None), default=None), list(closure([loop_cond], users))

"""What one run costs, without running it: arithmetic, bytes moved and peak memory, through calls and loops."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.analysis import rules
from optihost.ir.analysis.assumed import AssumedRun
from optihost.ir.analysis.calls import Callees, decode
from optihost.ir.analysis.effects import acts
from optihost.ir.analysis.inference import MAX_CALL_DEPTH
from optihost.ir.graph import trips
from optihost.ir.graph.frames import Frame
from optihost.ir.store.settle import scope_rows
from optihost.ir.store.store import Store
from optihost.kernels import tables as c
from optihost.ops import work
from optihost.ops.facts import Fact
from optihost.ops.sizes import single
from optihost.ops.traits import Trait

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph
    from optihost.ir.graph.handles import Node, Value

_FLOPS, _MOVED, _ALLOCATED, _WEIGHTS, _IS_VIEW, _IS_GUESS = range(6)
_MAX_BODIES = 10_000  # functions that each call the next with two shapes would take exponential time


class NodeCost(NamedTuple):
    """What a node does in one run of the model, however often it runs in it."""

    flops: int
    bytes: int


class _Body(NamedTuple):
    """One run of the top level, or of a function for some arguments."""

    rows: Array
    figures: Array
    """For each of `rows`: its flops and bytes moved."""
    calls: list[tuple[int, "_Body", float]]
    """The position of each call in `rows`, a body that it runs, and how often."""
    total: Array
    peak: float


class Cost:
    """An estimate of what one run takes, from the shapes alone.

    It follows calls, multiplies a loop's body by its iterations, and takes the costliest branch of an If. A size or a
    number of iterations that is unknown counts as 1. `optihost inspect`, the summary and the reports show this cost for
    the default signature or the outputs, in the shapes of any `--verify-inputs`, and call it rough unless it is exact.
    """

    def __init__(self, graph: "Graph", needed: Array, shapes: Mapping[int, Sequence[int]], batch: int) -> None:
        store = graph._store
        walk = _Walk(graph, AssumedRun(store, shapes, batch), needed)
        top = walk.body("", None)
        own, with_calls = np.zeros((2, len(store.nodes), 2))
        runs = {id(top): 1.0}
        for body in reversed(walk.finished):
            times = runs.get(id(body), 0.0)
            own[body.rows] += times * body.figures
            for position, callee, repeats in body.calls:
                runs[id(callee)] = runs.get(id(callee), 0.0) + times * repeats
                with_calls[body.rows[position]] += times * repeats * callee.total
        self._store, self._with_calls = store, with_calls + own
        self.row_flops: Array = own[:, _FLOPS]
        """For each row, the node's own arithmetic in all of its runs. A call has none, so these sum to `flops`."""
        self.row_bytes: Array = own[:, _MOVED]
        self.flops: int = _whole(top.total[_FLOPS])
        """Arithmetic operations. As in TensorFlow's profiler, a multiplication and an addition count as two."""
        self.bytes: int = _whole(top.total[_MOVED])
        """The bytes that kernels read and write. A reshape moves nothing, and a lookup only the rows that it takes."""
        self.peak_bytes: int = _whole(top.peak)
        """The most that inputs and intermediate tensors hold at once, if the nodes run one by one in the graph's order.

        Tensor lists and a kernel's scratch space are not counted.
        """
        self.weight_bytes: int = _whole(walk.weights.sum())
        """The constants and variables that the run uses."""
        self.is_exact: bool = not (walk.has_guessed or walk.run.has_guessed)
        """Whether every size but the batch, every branch, every trip count and every op was known."""

    def of(self, node: "Node") -> NodeCost:
        """A node's `NodeCost`, with what it calls. One that does not run, or is newer than this estimate, costs nothing."""
        return (
            NodeCost(*map(_whole, self._with_calls[node.row])) if node.row < len(self._with_calls) else NodeCost(0, 0)
        )

    def by_op(self) -> dict[str, NodeCost]:
        """The `NodeCost` of each op that costs anything, with the most arithmetic first."""
        forms, found = self._store.nodes[: len(self.row_flops), c.FORM], dict[str, NodeCost]()
        sums = (np.bincount(forms, column) for column in (self.row_flops, self.row_bytes))
        for form, flops, moved in zip(self._store.forms, *sums, strict=False):
            if flops or moved:
                before = found.get(form.op, NodeCost(0, 0))
                found[form.op] = NodeCost(before.flops + _whole(flops), before.bytes + _whole(moved))
        return dict(sorted(found.items(), key=lambda item: item[1], reverse=True))

    def to_dict(self) -> dict[str, int | bool]:
        return {name: getattr(self, name) for name in ("flops", "bytes", "peak_bytes", "weight_bytes", "is_exact")}


def running_nodes(graph: "Graph", outputs: Iterable[str] | None) -> Array:
    """A mask over rows: the nodes that run to compute these outputs."""
    nodes, order = graph.tables.nodes, graph.order
    top = order[nodes[order, c.SCOPE] == 0]
    roots = top[nodes[top, c.FLAGS] & c.FETCHED != 0]
    if outputs is not None:
        roots = np.array([graph[name.partition(":")[0]].row for name in outputs], np.int32)
    # In a function, TensorFlow runs what the results need and whatever has an effect.
    is_end = nodes[order, c.FLAGS] & (c.ARGUMENT | c.RESULT | c.KEPT) != 0
    is_end |= acts(graph.tables.forms[nodes[order, c.FORM], c.TRAITS])
    roots = np.concatenate([roots if len(roots) else top, order[is_end & (nodes[order, c.SCOPE] != 0)]])
    runs: Array = graph.reachable(roots, past_feeds=False)
    runs[top] |= graph.reachable(roots)[top] & (nodes[top, c.FED] != 0)
    return runs


def _whole(figure: float) -> int:
    return round(figure) if figure < 2.0**100 else 2**100


class _Walk:
    def __init__(self, graph: "Graph", run: AssumedRun, needed: Array) -> None:
        self._graph, self._store, self.run, self._needed = graph, graph._store, run, needed
        self._by_kind: dict[int, Sequence[float]] = {}
        self._bodies: dict[tuple[str, tuple[Fact, ...]], _Body] = {}
        self._active: list[str] = []
        self.finished: list[_Body] = []  # callees before their callers
        self.weights = np.zeros(len(self._store.nodes))
        self.has_guessed = False

    def body(self, name: str, arguments: Sequence[Fact] | None) -> _Body:
        store = self._store
        rows = scope_rows(store, store.functions[name].number if name else 0)
        rows = rows[self._needed[rows]]
        self.run.enter(name, arguments)
        figures, times = self._figures(rows), self._repeats(rows)
        self.weights[rows] = figures[:, _WEIGHTS]
        own = figures[:, : _MOVED + 1] * times[:, None]
        total, calls, inside = own.sum(0), [], np.zeros(len(rows))
        self._active.append(name)
        for position in np.flatnonzero(store.tables.forms[store.nodes[rows, c.FORM], c.TRAITS] & c.CALLS).tolist():
            for callee, repeats in self._called(int(rows[position])):
                calls.append((position, callee, repeats * times[position]))
                total += callee.total * repeats * times[position]
                inside[position] = max(inside[position], callee.peak)
        self._active.pop()
        self.finished.append(_Body(rows, own, calls, total, _peak(store, rows, figures, inside)))
        return self.finished[-1]

    def _figures(self, rows: Array) -> Array:
        kinds, firsts, inverse = np.unique(self.run.kinds(rows), return_index=True, return_inverse=True)
        for kind, row in zip(kinds.tolist(), rows[firsts].tolist(), strict=True):
            if kind not in self._by_kind:
                self._by_kind[kind] = self._measure(row)
        table = np.array([self._by_kind[kind] for kind in kinds.tolist()], float).reshape(-1, _IS_GUESS + 1)
        self.has_guessed |= bool(table[:, _IS_GUESS].any())
        figures: Array = table[inverse]
        return figures

    def _measure(self, node: int) -> Sequence[float]:
        store = self._store
        form = store.form_of(node)
        outputs = [self.run.output(node, port) for port in range(len(rules.output_types(form)))]
        size = sum(map(work.bytes_of, outputs))
        traits = form.signature.traits if form.signature else Trait(0)
        if form.op == "Const" or Trait.VARIABLE in traits:
            return 0, 0, 0, sum(work.bytes_of(fact.content or fact) for fact in outputs), False, False
        if form.op in ("_Arg", "_Retval", "NoOp", "ReadVariableOp"):
            return 0, 0, 0, 0, False, False
        is_input = form.traits & c.ENTRY and form.op != "PlaceholderWithDefault"
        if is_input or form.traits & c.CALLS or store.view.nodes[node, c.FED]:
            return 0, 0, size, 0, False, False
        if form.traits & (c.ROUTES | c.ENTRY) or traits & (Trait.IDENTITY | Trait.RESHAPE) or form.op == "IdentityN":
            return 0, 0, 0, 0, True, False
        inputs = self.run.inputs(node)
        custom = store.custom_ops.get(form.op)
        flops, moved, is_known = work.of(form.op, traits, form.attrs, inputs, outputs, custom.cost if custom else None)
        return flops, moved, size, 0, False, not is_known or form.signature is None

    def _repeats(self, rows: Array) -> Array:
        """How often each node runs because of the v1 loops around it."""
        store, times = self._store, np.ones(len(self._store.nodes) if self._store.nodes[rows, c.DEPTH].any() else 0)
        traits = store.tables.forms[store.nodes[rows, c.FORM], c.TRAITS]
        routes = [(row, store.form_of(row).op) for row in rows[traits & c.ROUTES != 0].tolist()]
        # Both sides of a v1 conditional are counted.
        self.has_guessed |= any(op == "Switch" and not store.view.nodes[row, c.DEPTH] for row, op in routes)
        if not len(times):
            return np.ones(len(rows))
        for frame in filter(None, (Frame.of(self._graph.node(row)) for row, op in routes if op == "LoopCond")):
            counts = []
            for merge, limit in trips.limits(frame.condition.inputs[0], self._number):
                if ends := frame.cycles.get(merge):
                    first, following = self._number(ends[0].output), ends[1].inputs[0]
                    counts.append(trips.count(merge, first, following, limit, self._number))
            inside = self._graph.downstream([frame.condition], set(frame.nodes).__contains__)
            times[[node.row for node in inside]] *= self._or_once(_least(counts))
        repeats: Array = times[rows]
        return repeats

    def _or_once(self, count: int | None) -> int:
        self.has_guessed |= count is None
        return 1 if count is None else count

    def _called(self, node: int) -> list[tuple[_Body, float]]:
        """The bodies that a node runs, and how often."""
        callees, inputs = decode(self._store, node), self.run.inputs(node)
        is_endless = callees is not None and any(name in self._active for name in callees.functions)
        if callees is None or is_endless or len(self._active) > MAX_CALL_DEPTH or len(self._bodies) > _MAX_BODIES:
            self.has_guessed = True
            return []
        if callees.condition is not None:
            variables = self.run.loop_variables(callees.names[0], inputs)
            count = self._or_once(self._trips(callees, callees.condition, inputs, variables))
            body, condition = (self._function(name, variables) for name in callees.functions)
            return [(body, count), (condition, count + 1)]
        names = callees.names
        if callees.skipped and isinstance(selector := single(inputs[0]), int):
            names = (names[callees.branch(selector)],)
        self.has_guessed |= len(names) > 1
        bodies = [self._function(name, inputs[callees.skipped :]) for name in names]
        return [(max(bodies, key=lambda body: body.total.tolist()), 1)]

    def _function(self, name: str, arguments: Sequence[Fact]) -> _Body:
        key = (name, tuple(arguments))
        if key not in self._bodies:
            self._bodies[key] = self.body(name, arguments)
        return self._bodies[key]

    def _trips(self, loop: Callees, name: str, initial: list[Fact], variables: list[Fact]) -> int | None:
        condition, body = self._graph.functions[name], self._graph.functions[loop.names[0]]
        self.run.enter(name, variables)
        limits = trips.limits(condition.results[0], self._number)
        self.run.enter(body.name, variables)
        return _least(
            trips.count(current.node, _integer(first), following, limit, self._number)
            for tested, first, current, following in zip(
                condition.arguments, initial, body.arguments, body.results, strict=False
            )
            for counter, limit in limits
            if counter == tested.node
        )

    def _number(self, value: "Value") -> int | None:
        return _integer(self.run.output(value.node.row, value.port))


def _integer(fact: Fact) -> int | None:
    return number if isinstance(number := single(fact), int) else None


def _least(counts: Iterable[int | None]) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def _peak(store: Store, rows: Array, figures: Array, inside: Array) -> float:
    """The most bytes that are live at once. A node's outputs live until the last use of them or of a view of them."""
    if not len(rows):
        return 0.0
    nodes, count = store.nodes[rows], len(rows)
    by_row = np.argsort(rows)
    inputs = nodes[:, c.INPUTS]
    users, starts = np.repeat(np.arange(count), inputs), np.cumsum(inputs) - inputs
    sources = store.edges[nodes[users, c.FIRST_INPUT] + np.arange(len(users)) - starts[users], c.SOURCE]
    sources_at = by_row[np.minimum(np.searchsorted(rows, sources, sorter=by_row), count - 1)]
    is_inside = rows[sources_at] == sources
    owners = np.arange(count)
    views = np.flatnonzero((figures[:, _IS_VIEW] != 0) & (inputs > 0))
    views = views[is_inside[starts[views]] & (sources_at[starts[views]] < views)]
    owners[views] = sources_at[starts[views]]
    for _ in range(math.ceil(math.log2(count + 1))):
        owners = owners[owners]
    last = np.arange(count)
    np.maximum.at(last, owners[sources_at[is_inside]], users[is_inside])
    last[owners[nodes[:, c.FLAGS] & c.FETCHED != 0]] = count - 1
    allocated = figures[:, _ALLOCATED]
    live = np.cumsum(allocated - np.bincount(last + 1, allocated, count + 1)[:count])
    # A function's results are part of its own peak.
    return float((live + np.maximum(inside - allocated, 0)).max())

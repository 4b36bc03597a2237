"""Runs a sweep in a kernel, which does again what a rule has done at a node that reads the same.

The result is that of calling the rule at each node. Python tries whatever no trace covers, and records new traces.
"""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.recipes import MAX_OLD_NODES, RecipeBook, extended, make_room
from optihost.kernels import jit, memo
from optihost.kernels import replaying as k
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.patterns.candidates import Prefilter
from optihost.patterns.layers import Layers
from optihost.patterns.matching import Captures
from optihost.patterns.purity import Reading
from optihost.patterns.rules import Rule
from optihost.patterns.traces import Recorder, Trace

MANY = 24
"""With fewer candidates for each rule, recording takes longer than it saves."""
_CALLS_FOR_A_TRACE = 4
"""Recording a try takes as long as this many plain ones."""
_SLOWDOWN = 1
"""What going by way of the kernel adds to a try that is not replayed, as a share of a short one."""
_FREE_RECORDINGS = 4
"""Past these, a rule earns recordings by its replays, and otherwise gets one now and then."""
_MAX_TRACES = 64
"""For one rule. They are tried in turn."""
_LOG_ROWS = 2048
_WINDOW = 4096
"""How many of the next candidates are searched for alike layers."""
_MAX_GROUPS = 4
"""How often a root's constants are computed for a group, which it may then turn out not to fit."""


class Try(Protocol):
    def __call__(self, rule: Rule, node: Node, recorder: Recorder | None = None) -> list[Node] | None: ...


def repeatable(graph: Graph, rules: Sequence[Rule], rows: Array, hits: Array, context: Captures) -> dict[int, Reading]:
    """By their columns, the rules that need not be called for each candidate. Empty if that would save too little."""
    # A rule with several roots edits nodes that the kernel is not told of.
    if len(rows) < MANY or any(len(rule._patterns) > 1 for rule in rules):
        return {}
    counts, readings, saved = np.count_nonzero(hits, axis=0), {}, 0
    for column in np.flatnonzero(counts >= MANY).tolist():
        if (reading := Reading(rules[column], context)).is_repeatable:
            groups = _count_groups(graph, rows[hits[:, column] != 0], reading.reads_facts)
            if (gain := counts[column] - _CALLS_FOR_A_TRACE * groups) > 0:
                readings[column], saved = reading, saved + gain
    return readings if saved >= MANY + _SLOWDOWN * (counts.sum() - saved) else {}


def _count_groups(graph: Graph, rows: Array, by_facts: bool) -> int:
    """A guess at how many traces these candidates take."""
    kinds = graph._store.nodes[rows, c.FORM].astype(np.int64)
    if by_facts and graph._inference.is_current:
        kinds = kinds << 32 | graph._inference.state_of_all()[rows, memo.QUESTION] + 1
    return len(set(kinds.tolist()))


class BulkSweep:
    def __init__(
        self, graph: Graph, rules: Sequence[Rule], prefilter: Prefilter, context: Captures, try_rule: Try
    ) -> None:
        self._graph, self._rules, self._prefilter, self._context, self._try = graph, rules, prefilter, context, try_rule
        self._readings: dict[int, Reading] = {}
        self._histories: list[frozenset[Hashable] | None] = [None, frozenset()]
        self._asks, self._recordings, self._replays = Counter[int](), Counter[int](), Counter[int]()
        self._groups: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by column and root
        self._apart: set[int] = set()  # the columns of the rules that take constants one at a time
        self._bound: tuple[tuple[int, ...], Callable[[], int]] | None = None
        self._adopt(
            k.Sweep(
                pending=np.zeros(0, np.int32),
                hits=np.zeros((0, len(rules)), np.uint8),
                marks=np.zeros((0, k.MARK_COLUMNS), np.int32),
                users=np.zeros(k.MAX_FOLLOW_UPS, np.int32),
                log=np.empty((_LOG_ROWS, k.LOG_COLUMNS + MAX_OLD_NODES), np.int32),
                counts=np.zeros(k.SWEEP_COUNTS, np.int64),
            )
        )
        self._sweep.counts[[k.FIRED, k.USER_COUNT, k.UNFILTERED]] = NONE
        self._forget_traces()

    def _adopt(self, sweep: k.Sweep) -> None:
        self._sweep, self._view = sweep, jit.views(sweep)

    def _forget_traces(self) -> None:
        self._basis, self._book = self._present_basis(), RecipeBook()
        self._traces: list[tuple[int, Trace]] = []
        self._known: dict[Hashable, int] = {}
        self._sweep.marks[:, k.FIRST_ENTRY] = 0
        self._tables = k.Traces(
            latest=np.full(len(self._rules), NONE, np.int32),
            traces=np.zeros((0, k.TRACE_COLUMNS), np.int32),
            slots=np.zeros((0, k.SLOT_COLUMNS), np.int32),
            results=np.zeros((0, k.RESULT_COLUMNS), np.int32),
            own=np.zeros(1, np.int32),
        )

    def _present_basis(self) -> tuple[Any, ...]:
        """What traces rest on. Settling lets go of the tensors that no node has, which a recipe may name."""
        graph, store = self._graph, self._graph._store
        return store, store.settled_version, graph._inference.numbering, len(graph._counter.untrusted)

    def run(self, rows: Array, hits: Array, readings: dict[int, Reading]) -> None:
        counter, self._readings = self._graph._counter, readings
        self._grow(0)
        self._sweep.marks[[site[1] for site in counter.sites], k.LAST_TURN] = NONE
        if counter.history:
            self._sweep.marks[:, k.HISTORY] = k.UNREAD
        self._work_through(rows, hits)
        store, places = self._graph._store, self._sweep.marks[:, k.POSTPONED]
        rows = np.flatnonzero(places).astype(np.int32)
        rows = rows[np.argsort(places[rows])]
        if len(rows := rows[store.nodes[rows, c.FLAGS] & c.DEAD == 0]):
            self._work_through(rows, self._prefilter.hits(store, rows))

    def _work_through(self, rows: Array, hits: Array) -> None:
        listed = np.flatnonzero(hits.any(axis=1))[::-1]
        self._grow(len(listed))
        self._sweep.pending[: len(listed)], self._sweep.hits[: len(listed)] = rows[listed], hits[listed]
        counts = self._view.counts
        counts[k.HEIGHT] = counts[k.FLOOR] = len(listed)
        for row in rows[listed].tolist() if self._graph._counter.history else ():
            self._read_history(row)
        while True:
            status = self._replay()
            if counts[k.LOGGED] and counts[k.FIRED] == NONE:
                self._count()
            if status == k.FINISHED:
                return
            if status == k.ASKS:
                self._ask(counts[k.ASKED_RULE], Node(self._graph, self._view.pending[counts[k.HEIGHT] - 1]))
            elif status == k.NEEDS_NUMBERS:
                self._prefilter.read_numbers(self._graph._store)
            elif status == k.NEEDS_EDGES_TO_COLLECT:
                self._graph._editor.collect()
            else:
                make_room(self._graph._store)

    def _grow(self, height: int) -> None:
        sweep, nodes = self._sweep, len(self._graph._store.view.nodes)
        if len(sweep.marks) < nodes:
            more = np.zeros((nodes - len(sweep.marks), k.MARK_COLUMNS), np.int32)
            more[:, k.HISTORY] = k.NO_HISTORY
            sweep = sweep._replace(marks=np.concatenate([sweep.marks, more]))
        if len(sweep.pending) <= (needed := height + k.MAX_FOLLOW_UPS):
            hits = np.resize(sweep.hits, (2 * needed, len(self._rules)))
            sweep = sweep._replace(pending=np.resize(sweep.pending, 2 * needed), hits=hits)
        if sweep is not self._sweep:
            self._adopt(sweep)

    def _replay(self) -> int:
        graph, store, counts = self._graph, self._graph._store, self._view.counts
        self._grow(counts[k.HEIGHT])
        counts[k.ALLOWED], counts[k.FACTS_HOLD] = graph._counter.allowance(_LOG_ROWS), graph._inference.is_current
        arguments = (store.tables, self._sweep, self._tables, self._book.tables, graph._inference.state_of_all())
        arguments += (store.spare_controls, *self._prefilter.arguments(store))  # type: ignore[assignment]
        key = tuple(map(id, arguments))
        if self._bound is None or self._bound[0] != key:
            self._bound = key, k.replay._bound(len(store.nodes), *arguments)
            self._arguments = arguments  # so that no other object can get one of these ids
        return self._bound[1]()

    def _read_history(self, row: int) -> int:
        history = self._graph._counter.history
        number = self._history_number(history.get(self._graph._place(row), frozenset())) if history else k.NO_HISTORY
        self._view.marks[row, k.HISTORY] = number
        return number

    def _history_number(self, rules: frozenset[Hashable]) -> int:
        if rules not in self._histories:
            self._histories.append(rules)
        return self._histories.index(rules)

    def _ask(self, column: int, node: Node) -> None:
        """Try a rule in Python."""
        graph, rule, reading = self._graph, self._rules[column], self._readings.get(column)
        first_new, history = graph._store.view.counts[c.NODE_COUNT], self._read_history(node.row)
        self._asks[column] += 1
        # A rule may get its matches only from what others have built.
        if not reading and self._asks[column] == MANY and (late := Reading(rule, self._context)).is_repeatable:
            reading = self._readings[column] = late
        recorder = None
        if reading and self._is_worth_recording(column):
            self._recordings[column] += 1
            others = None if column in self._apart else functools.partial(self._next_roots, column, node.row)
            with Recorder(rule, node, reading.counts_uses, others) as recorder:
                users = self._try(rule, node, recorder)
            if recorder.layers:
                self._groups[column].update(recorder.layers.roots.tolist())
            if recorder.is_apart or (recorder.layers and recorder.trace and not recorder.own_tensors):
                self._apart.add(column)
        else:
            users = self._try(rule, node)
        if not reading and not all(each.still_holds() for each in self._readings.values()):
            self._readings = {column: each for column, each in self._readings.items() if each.still_holds()}
            self._forget_traces()
        if self._basis != self._present_basis():
            self._forget_traces()
        elif recorder and (trace := recorder.trace) and trace.fires == (users is not None):
            number = self._keep(column, trace, history)
            if number is not None and recorder.layers and recorder.own_tensors:
                self._enter(number, recorder.layers, recorder.own_tensors)
        if users is not None:
            self._grow(0)
            if reading and graph._inference.is_current and node.is_alive:
                graph._inference.fact(node.row, 0)  # the kernel cannot infer it, and the next match may well read it
            for row in (node.row, *range(first_new, graph._store.view.counts[c.NODE_COUNT])):
                self._read_history(row)
            self._view.counts[k.USER_COUNT] = len(users)
            for index, user in enumerate(users):
                self._view.users[index] = user.row

    def _is_worth_recording(self, column: int) -> bool:
        asks, recordings = self._asks[column], self._recordings[column]
        return recordings < _FREE_RECORDINGS + self._replays[column] + asks // 32

    def _next_roots(self, column: int, first: int) -> Array:
        """A root, and the candidates after it whose constants have not been computed too often already."""
        height, groups = self._view.counts[k.HEIGHT], self._groups[column]
        part = slice(max(height - _WINDOW, 0), height)
        rows = self._sweep.pending[part][self._sweep.hits[part, column] != 0][::-1]
        rows = rows[self._graph._store.nodes[rows, c.FLAGS] & c.DEAD == 0]
        return np.array(
            list(dict.fromkeys([first, *(row for row in rows.tolist() if groups[row] < _MAX_GROUPS)])), np.int32
        )

    def _enter(self, trace: int, layers: Layers, tensors: dict[int, list[int]]) -> None:
        """Give each root of a group its own tensors for a trace."""
        marks, words, start = self._view.marks, list[int](), len(self._tables.own)
        for root, member in zip(layers.roots.tolist(), layers.member_of.tolist(), strict=True):
            if member in tensors:
                following, marks[root, k.FIRST_ENTRY] = marks[root, k.FIRST_ENTRY], start + len(words)
                words += (following, trace, *tensors[member])
        self._tables = self._tables._replace(own=np.concatenate([self._tables.own, np.array(words, np.int32)]))

    def _keep(self, column: int, trace: Trace, history: int) -> int | None:
        """The trace's number, unless the rule has too many."""
        rule, old = self._rules[column], self._tables
        if (column, trace, history) in self._known or sum(each == column for each, _ in self._traces) == _MAX_TRACES:
            return self._known.get((column, trace, history))
        self._known[column, trace, history] = len(self._traces)
        row = [0] * k.TRACE_COLUMNS
        row[k.EARLIER_TRACE], row[k.OLD_HISTORY] = old.latest[column], history
        row[k.FIRST_SLOT], row[k.SLOTS] = len(old.slots), len(trace.slots)
        row[k.READS_FACTS] = any(slot[k.SLOT_OUTCOME] != NONE for slot in trace.slots)
        row[k.HAS_OWN_TENSORS] = any(slot[k.SLOT_TENSOR] == k.OWN_TENSOR for slot in trace.slots)
        row[k.CHANGES_VALUES] = not rule._same_values or rule.name in self._graph._counter.untrusted
        row[k.ONLY_FIRST], row[k.NEW_HISTORY] = trace.site is not None, NONE
        if trace.bypass:
            row[k.ACTION], (row[k.BYPASS_SLOT], row[k.BYPASS_PORT]) = k.BYPASS, trace.bypass
        if trace.recipe:
            row[k.ACTION], row[k.FIRST_STEP] = k.BUILD, self._book.add(trace.recipe)
            row[k.STEPS], row[k.WRAPS] = len(trace.recipe.steps), trace.recipe.wraps
        if trace.growth is not None:
            barred = (self._histories[history] or frozenset()) | {rule._key}
            row[k.GROWTH], row[k.NEW_HISTORY] = trace.growth, self._history_number(barred)
        old.latest[column] = len(self._traces)
        self._traces.append((column, trace))
        self._tables = old._replace(
            traces=extended(old.traces, [row]),
            slots=extended(old.slots, trace.slots),
            results=extended(old.results, trace.results),
        )
        return len(self._traces) - 1

    def _count(self) -> None:
        """Enter what the kernel has done in the books that a try in Python keeps."""
        graph, log = self._graph, self._sweep.log[: self._view.counts[k.LOGGED]]
        self._view.counts[k.LOGGED], numbers = 0, log[:, k.LOGGED_TRACE].tolist()
        for number in dict.fromkeys(numbers):
            self._note_replays(number, log[log[:, k.LOGGED_TRACE] == number])
        names = [self._rules[column].name if trace.fires else None for column, trace in self._traces]
        fired = [
            (name, root)
            for number, root in zip(numbers, log[:, k.LOG_COLUMNS].tolist(), strict=True)
            if (name := names[number])
        ]
        for name, run in itertools.groupby(fired, operator.itemgetter(0)):
            graph._count(name, [root for _, root in run])
            graph._editor.end_edit()

    def _note_replays(self, number: int, log: Array) -> None:
        graph, store, counter = self._graph, self._graph._store, self._graph._counter
        (column, trace), roots = self._traces[number], log[:, k.LOG_COLUMNS].tolist()
        rule = self._rules[column]
        self._replays[column] += len(log)
        if counter.tallies is not None:
            for reason, root in itertools.product(trace.reasons, roots):
                counter.tallies[rule.name].decline(reason, graph._place(root))
        if trace.fires and self._tables.traces[number, k.CHANGES_VALUES]:
            store.values_version += 1
            counter.has_changed_values = True
        if trace.site:
            ops, read = trace.site
            for found in log[:, k.LOG_COLUMNS : k.LOG_COLUMNS + len(trace.slots)].tolist():
                counter.sites.add((rule, found[0], ops, frozenset([(found[slot], port) for slot, port in read])))
        if trace.recipe and trace.recipe.numbered:
            for root in roots:
                trace.recipe.note_names(store, root)
        if trace.growth is not None:
            rows = np.append(log[:, k.LOG_COLUMNS], log[:, [k.LOGGED_FIRST_NEW]] + np.arange(len(trace.results)))
            histories = self._sweep.marks[rows, k.HISTORY]
            is_barred = (histories > k.NO_HISTORY) & (store.nodes[rows, c.FLAGS] & c.DEAD == 0)
            for row, history in zip(rows[is_barred].tolist(), histories[is_barred].tolist(), strict=True):
                counter.history[graph._place(row)] = self._histories[history] or frozenset()

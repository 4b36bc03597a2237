"""Spells patterns out as the programs that the prefilter kernel runs."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array, single_number
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.store.store import Store
from optihost.kernels import prefilter as k
from optihost.kernels.tables import NODE_COUNT, NONE, TENSOR_COUNT, Tables
from optihost.ops.safety import may_commute
from optihost.patterns.numbers import is_number
from optihost.patterns.syntax import Constant, Either, Op, Pattern, Rest, Scalar, Var

_MAX_PROGRAMS = 64
"""For one part of a pattern. Past that, its inputs are left for Python to match."""


class _Tree(NamedTuple):
    """One way to match a pattern: no alternatives are left in it, and each operand has its place."""

    pattern: Pattern
    swapped: bool = False
    inputs: tuple[tuple[int, "_Tree"], ...] = ()
    is_whole: bool = True
    """Whether it has every node of the match, so that the kernel can tell which users are outside."""


class _ByForm(NamedTuple):
    """The arguments of the kernel that depend on a store's forms."""

    suits: Array
    starts: Array
    programs: Array


@dataclass
class _Known:
    """What a prefilter has found out about one store. Forms and tensors are only added, so each is seen once."""

    by_form: _ByForm
    numbers: Array
    found: Array
    single: "_Single | None" = None


class _Single(NamedTuple):
    """The kernel, bound to arrays for one row. It holds while the tables and the other arguments are the same objects."""

    tables: Tables
    row: memoryview
    hits: memoryview
    call: Callable[[], bool]


def root_parts(pattern: Pattern) -> list[Op]:
    """The op patterns of which one must match at the root."""
    if isinstance(pattern := pattern._outline(), Either):
        return [part for choice in pattern.choices for part in root_parts(choice)]
    if not isinstance(pattern, Op):
        raise TypeError("a rule's pattern must start with an op")
    return [pattern]


def root_ops(pattern: Pattern) -> frozenset[str]:
    return frozenset().union(*(part.ops for part in root_parts(pattern)))


def candidates(pattern: Pattern, graph: Graph, shared: bool) -> list[Node]:
    """The nodes where a pattern may match, in order."""
    rows = graph.rows(*root_ops(pattern), *graph._store.custom_ops)
    if len(rows):
        rows = rows[_prefilter_of(pattern, shared).hits(graph._store, rows)[:, 0] != 0]
    return [Node(graph, row) for row in rows.tolist()]


@functools.lru_cache(maxsize=256)
def _prefilter_of(pattern: Pattern, shared: bool) -> "Prefilter":
    return Prefilter([(pattern, shared)])


class Prefilter:
    def __init__(self, patterns: Sequence[tuple[Pattern, bool]]) -> None:
        """With each pattern comes whether nodes that it does not match may use its inner nodes."""
        self._parts: list[Op] = []
        self._columns: dict[int, int] = {}
        self._steps: list[list[int]] = []
        self._numbers: dict[tuple[float | None, float], int] = {}  # by what is wanted and the tolerance
        programs = []
        for rule, (pattern, shared) in enumerate(patterns):
            for tree in _trees(pattern):
                first = len(self._steps)
                self._emit(tree, NONE, 0, first, {}, shared or not tree.is_whole)
                programs.append((first, len(self._steps) - first, rule, *_needs(self._steps[first:])))
        self._rule_count = len(patterns)
        self._programs = np.array(programs, np.int32).reshape(-1, k.PROGRAM_COLUMNS)
        self._step_table = np.array(self._steps, np.int32).reshape(-1, k.STEP_COLUMNS)
        self._longest = max((program[k.STEP_COUNT] for program in programs), default=0)
        self._parts_of: dict[str, list[int]] = {}
        for column, part in enumerate(self._parts):
            for op in part.ops:
                self._parts_of.setdefault(op, []).append(column)
        self._known: weakref.WeakKeyDictionary[Store, _Known] = weakref.WeakKeyDictionary()

    def _emit(
        self, tree: _Tree, parent: int, position: int, first: int, seen: dict[tuple[bool, str], int], shared: bool
    ) -> None:
        pattern, index = tree.pattern, len(self._steps) - first
        step = [parent, position, NONE, NONE, NONE, NONE, 0, NONE]
        names = [(True, pattern._node_name or "_"), (False, pattern.name if type(pattern) is Var else "_")]
        for name in names:
            if name[1] != "_" and seen.setdefault(name, index) != index:
                step[k.SAME_AS] = seen[name]
        if isinstance(pattern, Constant):
            step[k.DEMANDS] = k.CONSTANT
            if isinstance(pattern, Scalar):
                wanted = None if pattern.wanted is None else float(pattern.wanted)
                step[k.NUMBER] = self._numbers.setdefault((wanted, pattern.tolerance), len(self._numbers))
        elif isinstance(pattern, Op):
            if self._columns.setdefault(id(pattern), len(self._parts)) == len(self._parts):
                self._parts.append(pattern)
            step[k.PART], step[k.WANTED_PORT] = self._columns[id(pattern)], pattern.port
            step[k.ARITY] = NONE if any(isinstance(part, Rest) for part in pattern.inputs) else len(pattern.inputs)
            step[k.DEMANDS] = k.SWAPPED * tree.swapped | k.PRIVATE * (index > 0 and not (shared or pattern._is_shared))
        self._steps.append(step)
        for place, child in tree.inputs:
            self._emit(child, index, place, first, seen, shared)

    def _by_form(self, store: Store, known: _ByForm | None) -> _ByForm:
        """Which parts each form could be, and which programs start there."""
        suits, done = np.zeros((len(store.forms), len(self._parts)), np.uint8), 0 if known is None else len(known.suits)
        if known is not None:
            suits[:done] = known.suits
        cells, parts_of, custom_ops = suits.data, self._parts_of, store.custom_ops
        for row, form in enumerate(store.forms[done:], done):
            columns: Sequence[int] = parts_of.get(form.op, ())
            if custom_ops and form.op in custom_ops and form.signature:
                traits = form.signature.traits
                columns = [
                    *columns,
                    *(i for i, part in enumerate(self._parts) if any(traits & t for t in part._traits)),
                ]
            for column in columns:
                cells[row, column] = self._parts[column]._admits(form)
        forms, programs = np.nonzero(suits[:, self._step_table[self._programs[:, k.FIRST_STEP], k.PART]])
        starts = np.searchsorted(forms, np.arange(len(suits) + 1)).astype(np.int32)
        return _ByForm(suits, starts, self._programs[programs])

    def _known_of(self, store: Store) -> _Known:
        if (known := self._known.get(store)) is None:
            numbers = np.zeros((1, len(self._numbers) or 1), np.uint8)
            known = self._known[store] = _Known(self._by_form(store, None), numbers, np.empty(self._longest, np.int32))
        elif len(known.by_form.suits) != len(store.forms):
            known.by_form, known.single = self._by_form(store, known.by_form), None
        if self._numbers and (count := store.view.counts[TENSOR_COUNT]) > len(known.numbers):
            known.numbers = np.concatenate([known.numbers, np.zeros((count, len(self._numbers)), np.uint8)])
            known.single = None
        return known

    def read_numbers(self, store: Store) -> None:
        """Fill in the rows of the tensors that the kernel has asked about."""
        numbers = self._known[store].numbers
        asked = np.flatnonzero(numbers[:, 0] == k.WANTED)
        numbers[asked] = k.UNFIT
        for row in asked.tolist():
            tensor = store.tensor(row)
            if (number := single_number(tensor)) is not None:
                for (wanted, tolerance), column in self._numbers.items():
                    # Adding 0.0 leaves the sign of a zero for Python to match.
                    if wanted is None or is_number(number + 0.0, tensor.dtype, wanted + 0.0, tolerance):
                        numbers[row, column] = k.FIT

    def arguments(self, store: Store) -> tuple[Array, ...]:
        """What the kernel takes after the hits."""
        known = self._known_of(store)
        return *known.by_form, known.numbers, self._step_table, known.found

    def hits(self, store: Store, rows: Array) -> Array:
        """For each row and each pattern, whether the pattern may match there."""
        while True:
            hits = np.zeros((len(rows), self._rule_count), np.uint8)
            if k.find_matches(store.tables, rows, 0, len(rows), hits, *self.arguments(store)):
                self.read_numbers(store)
            else:
                return hits

    def hits_at(self, store: Store, row: int) -> bytes:
        """One row of `hits`. It is asked for after every rewrite, and so spares describing the arrays to the kernel."""
        known = self._known_of(store)
        if (single := known.single) is None or single.tables is not store.tables:
            rows, hits = np.zeros(1, np.int32), np.zeros((1, self._rule_count), np.uint8)
            arguments = (store.tables, rows, 0, 1, hits, *self.arguments(store))
            call = k.find_matches._bound(store.view.counts[NODE_COUNT], *arguments)
            single = known.single = _Single(store.tables, rows.data, hits[0].data, call)
        single.row[0] = row
        while True:
            single.hits[:] = bytes(self._rule_count)
            if not single.call():
                return bytes(single.hits)
            self.read_numbers(store)


def _needs(steps: list[list[int]]) -> list[int]:
    """What a program needs of its root's first two inputs."""
    needs = [NONE, NONE]
    for step in steps:
        if step[k.PARENT] == 0 and step[k.INPUT] in (0, 1):
            needs[step[k.INPUT]] = k.ANY_CONSTANT if step[k.DEMANDS] & k.CONSTANT else step[k.PART]
    return needs


def _trees(pattern: Pattern) -> list[_Tree]:
    if (outline := pattern._outline()) is not pattern:
        return [tree._replace(is_whole=False) for tree in _trees(outline)]
    if isinstance(pattern, Either):
        return [tree for choice in pattern.choices for tree in _trees(choice)]
    if not isinstance(pattern, Op):
        return [_Tree(pattern)]
    placed = list(_placed(pattern))
    options = [[(place, tree) for tree in _trees(part)] for place, part in placed]
    commutes = any(map(may_commute, pattern.ops))
    if math.prod(map(len, options)) * (1 + commutes) > _MAX_PROGRAMS:
        return [_Tree(pattern, is_whole=False)]
    trees = [
        _Tree(pattern, False, inputs, all(child.is_whole for _, child in inputs))
        for inputs in itertools.product(*options)
    ]
    for tree in trees[:] if commutes and placed else ():
        trees.append(tree._replace(swapped=True, inputs=tuple((1 - place % 2, child) for place, child in tree.inputs)))
    return trees


def _placed(pattern: Op) -> Iterator[tuple[int, Pattern]]:
    """The parts with their input positions: from the start before a run of other inputs, and from the end after it."""
    offset = 0
    for index, part in enumerate(pattern.inputs):
        if isinstance(part, Rest):
            offset = len(pattern.inputs)
        else:
            yield index - offset, part

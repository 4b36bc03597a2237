"""Spells patterns out as the programs that the prefilter kernel runs."""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optihost.formats.tensors import Array
from optihost.graph.graph import Graph
from optihost.graph.handles import Node
from optihost.kernels import prefilter as k
from optihost.kernels.tables import NONE
from optihost.ops.safety import may_commute
from optihost.patterns.syntax import Constant, Either, Op, Pattern, Rest, Var
from optihost.store.store import Store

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
        programs = []
        for rule, (pattern, shared) in enumerate(patterns):
            for tree in _trees(pattern):
                first = len(self._steps)
                self._emit(tree, NONE, 0, first, {}, shared or not tree.is_whole)
                programs.append((first, len(self._steps) - first, rule))
        self._rule_count = len(patterns)
        self._programs = np.array(programs, np.int32).reshape(-1, 3)
        self._step_table = np.array(self._steps, np.int32).reshape(-1, k.STEP_COLUMNS)
        self._longest = max((count for _, count, _ in programs), default=0)
        self._parts_of: dict[str, list[int]] = {}
        for column, part in enumerate(self._parts):
            for op in part.ops:
                self._parts_of.setdefault(op, []).append(column)
        self._known: weakref.WeakKeyDictionary[Store, _ByForm] = weakref.WeakKeyDictionary()

    def _emit(
        self, tree: _Tree, parent: int, position: int, first: int, seen: dict[tuple[bool, str], int], shared: bool
    ) -> None:
        pattern, index = tree.pattern, len(self._steps) - first
        step = [parent, position, NONE, NONE, NONE, NONE, 0]
        names = [(True, pattern._node_name or "_"), (False, pattern.name if type(pattern) is Var else "_")]
        for name in names:
            if name[1] != "_" and seen.setdefault(name, index) != index:
                step[k.SAME_AS] = seen[name]
        if isinstance(pattern, Constant):
            step[k.DEMANDS] = k.CONSTANT
        elif isinstance(pattern, Op):
            if self._columns.setdefault(id(pattern), len(self._parts)) == len(self._parts):
                self._parts.append(pattern)
            step[k.PART], step[k.WANTED_PORT] = self._columns[id(pattern)], pattern.port
            step[k.ARITY] = NONE if any(isinstance(part, Rest) for part in pattern.inputs) else len(pattern.inputs)
            step[k.DEMANDS] = k.SWAPPED * tree.swapped | k.PRIVATE * (index > 0 and not (shared or pattern._is_shared))
        self._steps.append(step)
        for place, child in tree.inputs:
            self._emit(child, index, place, first, seen, shared)

    def _by_form(self, store: Store) -> _ByForm:
        """Which parts each form could be, and which programs start there. Forms are only added, so each is seen once."""
        known = self._known.get(store)
        if known is not None and len(known.suits) == len(store.forms):
            return known
        suits, done = np.zeros((len(store.forms), len(self._parts)), np.uint8), 0 if known is None else len(known.suits)
        if known is not None:
            suits[:done] = known.suits
        cells = suits.data
        for row, form in enumerate(store.forms[done:], done):
            columns = self._parts_of.get(form.op, [])
            if form.op in store.custom_ops and form.signature:
                traits = form.signature.traits
                columns = columns + [i for i, part in enumerate(self._parts) if any(traits & t for t in part._traits)]
            for column in columns:
                cells[row, column] = self._parts[column]._admits(form)
        forms, programs = np.nonzero(suits[:, self._step_table[self._programs[:, k.FIRST_STEP], k.PART]])
        starts = np.searchsorted(forms, np.arange(len(suits) + 1)).astype(np.int32)
        self._known[store] = known = _ByForm(suits, starts, self._programs[programs])
        return known

    def hits(self, store: Store, rows: Array) -> Array:
        """For each row and each pattern, whether the pattern may match there."""
        hits = np.zeros((len(rows), self._rule_count), np.uint8)
        found = np.empty(self._longest, np.int32)
        k.find_matches(store.tables, rows, *self._by_form(store), self._step_table, found, hits)
        return hits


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

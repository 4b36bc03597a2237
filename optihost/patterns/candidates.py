"""Spells patterns out as the programs that the prefilter kernel runs."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optihost.formats.tensors import Array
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


def root_ops(pattern: Pattern) -> frozenset[str]:
    if isinstance(pattern, Either):
        return frozenset().union(*map(root_ops, pattern.choices))
    if not isinstance(pattern, Op):
        raise TypeError("a rule's pattern must start with an op")
    return frozenset(pattern.ops)


class Prefilter:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._parts: list[Op] = []
        self._columns: dict[int, int] = {}
        self._steps: list[list[int]] = []
        programs = []
        for rule, pattern in enumerate(patterns):
            for tree in _trees(pattern):
                first = len(self._steps)
                self._emit(tree, NONE, 0, first, {})
                programs.append((first, len(self._steps) - first, rule))
        self._rule_count = len(patterns)
        self._programs = np.array(programs, np.int32).reshape(-1, 3)
        self._step_table = np.array(self._steps, np.int32).reshape(-1, k.STEP_COLUMNS)
        self._longest = max((count for _, count, _ in programs), default=0)
        self._parts_of: dict[str, list[int]] = {}
        for column, part in enumerate(self._parts):
            for op in part.ops:
                self._parts_of.setdefault(op, []).append(column)
        self._suits: weakref.WeakKeyDictionary[Store, Array] = weakref.WeakKeyDictionary()

    def _emit(self, tree: _Tree, parent: int, position: int, first: int, seen: dict[tuple[bool, str], int]) -> None:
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
            step[k.DEMANDS] = k.SWAPPED * tree.swapped | k.ONE_USER * (index > 0 and not pattern.is_shared)
        self._steps.append(step)
        for place, child in tree.inputs:
            self._emit(child, index, place, first, seen)

    def _suits_of(self, store: Store) -> Array:
        """Which parts each form could be. Forms are only ever added, so each is looked at once."""
        known = self._suits.get(store)
        if known is not None and len(known) == len(store.forms):
            return known
        suits, done = np.zeros((len(store.forms), len(self._parts)), np.uint8), 0 if known is None else len(known)
        if known is not None:
            suits[:done] = known
        cells = suits.data
        for row, form in enumerate(store.forms[done:], done):
            for column in self._parts_of.get(form.op, ()):
                cells[row, column] = self._parts[column].admits(form)
        self._suits[store] = suits
        return suits

    def hits(self, store: Store, rows: Array) -> Array:
        """For each row and each pattern, whether the pattern may match there."""
        hits = np.zeros((len(rows), self._rule_count), np.uint8)
        found = np.empty(self._longest, np.int32)
        k.find_matches(store.tables, rows, self._suits_of(store), self._programs, self._step_table, found, hits)
        return hits


def _trees(pattern: Pattern) -> list[_Tree]:
    if isinstance(pattern, Either):
        return [tree for choice in pattern.choices for tree in _trees(choice)]
    if not isinstance(pattern, Op):
        return [_Tree(pattern)]
    placed = list(_placed(pattern))
    options = [[(place, tree) for tree in _trees(part)] for place, part in placed]
    commutes = any(map(may_commute, pattern.ops))
    if np.prod([len(choices) for choices in options], dtype=float) * (1 + commutes) > _MAX_PROGRAMS:
        return [_Tree(pattern)]
    trees = [_Tree(pattern, False, inputs) for inputs in itertools.product(*options)]
    if commutes and placed:
        trees += [_Tree(pattern, True, tuple((1 - place % 2, child) for place, child in tree.inputs)) for tree in trees]
    return trees


def _placed(pattern: Op) -> Iterator[tuple[int, Pattern]]:
    """The parts with their input positions: from the start before a run of other inputs, and from the end after it."""
    offset = 0
    for index, part in enumerate(pattern.inputs):
        if isinstance(part, Rest):
            offset = len(pattern.inputs)
        else:
            yield index - offset, part

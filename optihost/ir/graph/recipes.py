"""Notes what a builder has built beside one node, as a recipe that a kernel can follow at others."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.wiring import Output
from optihost.ir.store.store import Store
from optihost.kernels import building as k
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE

MAX_OLD_NODES = 32
"""How many nodes of the graph one recipe may name."""
_MAX_GOING = 8


class Recipe(NamedTuple):
    steps: tuple[tuple[int, ...], ...]
    """Rows for the kernel, whose operands are counted from the recipe's first."""
    operands: tuple[tuple[int, int], ...]
    wraps: bool
    numbered: tuple[tuple[str, int], ...]
    """The endings that several of its names have, each with the last number that it got."""

    def note_names(self, store: Store, root: int) -> None:
        """Have the builder count on from the numbers that the kernel has given."""
        for ending, number in self.numbered:
            store.name_counts[store.view.nodes[root, c.SCOPE], store.name(root) + ending] = number


class NotingBuilder(Builder):
    def __init__(self, beside: Node) -> None:
        super().__init__(beside.graph, beside.row, beside._cell(c.SCOPE))
        self._inputs: dict[int, list[Output]] = {}
        self._copies: dict[int, tuple[int, bool]] = {}
        self._is_plain = True

    def _add(self, form: int, inputs: Sequence[Value], name: str | None, after: Sequence[Node]) -> Node:
        node = super()._add(form, inputs, name, after)
        self._inputs[node.row] = [(value.node.row, value.port) for value in inputs]
        self._is_plain &= name is None and node._cell(c.FIRST_CONTROL) == NONE and node.is_pure
        self._is_plain &= not node._form.traits & (c.ROUTES | c.CALLS)
        return node

    def copy(
        self, node: Node, inputs: Sequence[Any], /, *, name: str | None = None, after: Sequence[Node] = (), **attrs: Any
    ) -> Node:
        copied = super().copy(node, inputs, name=name, after=after, **attrs)
        self._copies[copied.row] = (node.row, not attrs)
        self._is_plain &= node._cell(c.TENSOR) == NONE
        return copied

    def recipe(self, result: Output, places: Mapping[int, int], count: int) -> Recipe | None:
        """How to build `result` again from `count` old nodes, whose `places` go by row. None if a kernel cannot."""
        store, new = self.graph._store, range(self._first_row, self.graph._store.view.counts[c.NODE_COUNT])
        reads = [each for inputs in self._inputs.values() for each in inputs]
        wraps = (self._like, 0) in reads
        places = {**places, **{row: count + index for index, row in enumerate(new)}}
        if not self._is_plain or list(new) != list(self._inputs) or result != (new.stop - 1 - wraps, 0):
            return None
        if len(new) > k.MAX_STEPS or len(reads) > k.MAX_OPERANDS or store.form_of(result[0]).output_count != 1:
            return None
        if not all(row in places for row, _ in (*reads, *self._copies.values())):
            return None
        if not {row for row, _ in reads}.issuperset(new[: -1 - wraps]):
            return None
        steps, first, seen = [], 0, Counter[str]()
        for row, inputs in self._inputs.items():
            ending = f"/{store.form_of(row).op.lstrip('_')}"
            suffix = f"{ending}_{seen[ending]}" if seen[ending] else ending
            original, copies_rest = self._copies.get(row, (NONE, False))
            step = [0] * k.STEP_COLUMNS
            step[k.NEW_FORM], step[k.FIRST_OPERAND], step[k.OPERANDS] = (
                Node(self.graph, row)._cell(c.FORM),
                first,
                len(inputs),
            )
            step[k.SUFFIX], step[k.IS_NUMBERED] = store.intern(suffix.encode(), c.TEXT_KIND), seen[ending] > 0
            step[k.COPY_OF], step[k.COPIES_REST] = places.get(original, NONE), copies_rest
            if len(suffix.encode()) > k.NAME_BYTES - k.MAX_PREFIX:
                return None
            steps.append(tuple(step))
            first += len(inputs)
            seen[ending] += 1
        numbered = tuple((ending, times - 1) for ending, times in seen.items() if times > 1)
        return Recipe(tuple(steps), tuple((places[row], port) for row, port in reads), wraps, numbered)


class RecipeBook:
    """Recipes, in the tables that a kernel reads."""

    def __init__(self) -> None:
        self.tables = k.Recipes(
            steps=np.zeros((0, k.STEP_COLUMNS), np.int32),
            operands=np.zeros((0, k.OPERAND_COLUMNS), np.int32),
            found=np.zeros(MAX_OLD_NODES + k.MAX_STEPS, np.int32),
            tensors=np.zeros(k.MAX_STEPS, np.int32),
            going=np.zeros(_MAX_GOING, np.int32),
        )

    def add(self, recipe: Recipe) -> int:
        """Returns its first step."""
        old = self.tables
        steps = extended(old.steps, recipe.steps)
        steps[len(old.steps) :, k.FIRST_OPERAND] += len(old.operands)
        self.tables = old._replace(steps=steps, operands=extended(old.operands, recipe.operands))
        return len(old.steps)


def extended(table: Array, rows: Sequence[Sequence[int]]) -> Array:
    return np.concatenate([table, np.array(rows, np.int32).reshape(-1, table.shape[1])])


def make_room(store: Store) -> None:
    """For the kernel to follow one more recipe, and to clear up after it."""
    store.reserve(nodes=k.MAX_STEPS, edges=2 * k.MAX_OPERANDS, strings=k.MAX_STEPS, pool=k.MAX_STEPS * k.NAME_BYTES)

"""Records one try of a rule at one node: all that it read, and what came of it."""

from collections.abc import Hashable
from typing import NamedTuple

from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.recipes import MAX_OLD_NODES, NotingBuilder, Recipe
from optihost.ir.graph.wiring import Output
from optihost.kernels import memo
from optihost.kernels import replaying as k
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.facts import Fact
from optihost.patterns import supervision
from optihost.patterns.matching import matched_nodes
from optihost.patterns.rules import Proposal, Rule


class Trace(NamedTuple):
    """Equal traces are equal tuples."""

    slots: tuple[tuple[int, ...], ...]
    reasons: tuple[str, ...] = ()
    """Why a plugin's function declined."""
    bypass: tuple[int, int] | None = None
    """The slot and the port that take the root's place."""
    recipe: Recipe | None = None
    results: tuple[tuple[int, int, int], ...] = ()
    growth: int | None = None
    """None if it builds only constants."""
    site: tuple[Hashable, frozenset[tuple[int, int]]] | None = None
    """For `supervision`: the matched ops, and what they read, by slot."""


class Recorder:
    """Watches a try, within its `with` block. Afterwards `trace` is None unless it can be done again from that."""

    def __init__(self, rule: Rule, root: Node, counts_uses: bool) -> None:
        self._rule, self._root, self._counts_uses = rule, root, counts_uses
        self.trace: Trace | None = None
        self._has_proposed = False

    def __enter__(self) -> "Recorder":
        graph = self._root.graph
        self._outer = graph._rows_read, graph._facts_read
        self._rows: list[int] = []
        self._facts: list[tuple[int, int, Fact]] = []
        self._tensors: list[int] = []
        graph._rows_read, graph._facts_read, graph._tensors_read = self._rows, self._facts, self._tensors
        self._first_new, self._before = graph._store.view.counts[c.NODE_COUNT], self._activity()
        self._tally = None if graph._counter.tallies is None else graph._counter.tallies[self._rule.name]
        if self._tally:
            self._declined, self._tally.declined = self._tally.declined, {}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        graph = self._root.graph
        is_idle = self._activity() == self._before and graph._store.view.counts[c.NODE_COUNT] == self._first_new
        if kind is None and is_idle and not self._has_proposed and self._lay_out():
            self.trace = Trace(self._slots(), self._reasons())
        (graph._rows_read, graph._facts_read), graph._tensors_read = self._outer, None
        if self._tally:
            for reason, places in self._tally.declined.items():
                self._declined.setdefault(reason, {}).update(places)
            self._tally.declined = self._declined

    def _activity(self) -> tuple[int, ...]:
        store = self._root.graph._store
        return store.surveys, store.version, store.values_version

    def _reasons(self) -> tuple[str, ...]:
        return tuple(self._tally.declined) if self._tally else ()

    def see(self, proposal: Proposal) -> None:
        """Note a proposal before it is put in place. A second one means that the editor has refused the first."""
        is_first, self._has_proposed = not self._has_proposed, True
        is_fresh = is_first and proposal.build._first_row == self._first_new and self._activity() == self._before
        self.trace = self._rewrite(proposal) if is_fresh else None

    def _rewrite(self, proposal: Proposal) -> Trace | None:
        rule, root, build, graph = self._rule, self._root, proposal.build, self._root.graph
        counter, [result] = graph._counter, proposal.results
        result = result.outputs[0] if isinstance(result, Node) and result._form.output_count == 1 else result
        # Whether gradients survive depends on more of the graph than a trace holds.
        if (counter.keeps_gradients and rule._same_values) or (self._tally and self._tally.stopped):
            return None
        if not isinstance(result, Value) or not isinstance(build, NotingBuilder):
            return None
        output, sources = (result.node.row, result.port), {value.node.row for value in root.inputs}
        new = [Node(graph, row) for row in range(self._first_new, graph._store.view.counts[c.NODE_COUNT])]
        reads = [each for node in new for each in graph._sources(node.row) if each[0] < self._first_new]
        site = supervision.site_of(proposal) if self._tally and rule._same_values else None
        checks_shape = counter.warn is not None and rule._same_values and not counter.has_changed_values
        if checks_shape or self._facts:
            if not graph._inference.is_current:
                return None
            for each in (*reads, *((node.row, 0) for node in new), *([(root.row, 0), output] if checks_shape else [])):
                graph._fact(*each)
        if not self._lay_out() or not self._are_upstream(reads if new else [output]):
            return None
        recipe = build.recipe(output, self._places, len(self._edges)) if new else None
        if new and recipe is None:
            return None
        built, replaced = sum(node.op != "Const" for node in new), {node.row for node in matched_nodes(proposal.found)}
        may_go = {row for row in sources - replaced if built >= len(replaced) and Node(graph, row).op != "Const"}
        return Trace(
            self._slots(may_go, reads),
            self._reasons(),
            None if new else (self._places[output[0]], output[1]),
            recipe,
            self._results(new),
            built - len(replaced) - rule._same_values if built else None,
            site and (site[0], frozenset((self._places[row], port) for row, port in site[1])),
        )

    def _lay_out(self) -> bool:
        """Arrange the old nodes that were read as a tree. False if they are too many, or not all behind the root."""
        store, root = self._root.graph._store, self._root.row
        read = {row for row in (root, *self._rows, *(fact[0] for fact in self._facts)) if row < self._first_new}
        self._edges, self._places = [(NONE, 0, root, 0)], {root: 0}
        for place, (_, _, row, _) in enumerate(self._edges):
            if store.form_of(row).output_count is None or len(self._edges) > MAX_OLD_NODES:
                return False
            if self._places[row] == place and read.issuperset(source for source, _ in store.sources(row)):
                for index, (source, port) in enumerate(store.sources(row)):
                    self._places.setdefault(source, len(self._edges))
                    self._edges.append((place, index, source, port))
        return len(read) == len(self._places)

    def _are_upstream(self, reads: list[Output]) -> bool:
        """Whether the root has always needed these values, so that no output can come to need a further input."""
        graph, needed = self._root.graph, {0}
        for place, (parent, *_) in enumerate(self._edges[1:], 1):
            node = Node(graph, self._edges[parent][2])
            if parent in needed and node.is_pure and not node._form.traits & (c.ROUTES | c.CALLS):
                needed.add(place)
        return {self._edges[place][2:] for place in needed - {0}}.issuperset(reads)

    def _slots(
        self, may_go: set[int] | None = None, new_uses: list[Output] | None = None
    ) -> tuple[tuple[int, ...], ...]:
        graph, slots = self._root.graph, []
        nodes, with_facts = graph._store.view.nodes, {fact[0] for fact in self._facts}
        for place, (parent, index, row, port) in enumerate(self._edges):
            slot = [0] * k.SLOT_COLUMNS
            slot[k.PARENT], slot[k.INPUT], slot[k.SLOT_PORT], slot[k.SAME_AS] = parent, index, port, self._places[row]
            slot[k.SLOT_FORM], slot[k.SLOT_FLAGS] = nodes[row, c.FORM], nodes[row, c.FLAGS] & k.COMPARED_FLAGS
            slot[k.SLOT_FED], slot[k.SLOT_INPUTS] = nodes[row, c.FED], nodes[row, c.INPUTS]
            # Matching only asks whether the root is used, and whether an inner node is used outside the match.
            inside = sum(edge[2] == row for edge in self._edges[1:])
            slot[k.MOST_USES] = 2**31 - 1 if self._counts_uses else inside + 1
            uses = nodes[row, c.USES] - sum(source == row for source, _ in new_uses or ())
            slot[k.SLOT_USES] = min(uses, slot[k.MOST_USES])
            is_unread = nodes[row, c.TENSOR] != NONE and row not in self._tensors
            slot[k.SLOT_TENSOR] = k.ANY_TENSOR if is_unread else nodes[row, c.TENSOR]
            slot[k.SLOT_OUTCOME] = graph._inference.state[row, memo.OUTCOME] if row in with_facts else NONE
            slot[k.MAY_GO] = row in (may_go or ()) and self._places[row] == place
            slots.append(tuple(slot))
        return tuple(slots)

    def _results(self, new: list[Node]) -> tuple[tuple[int, int, int], ...]:
        """The facts of new nodes are handed on, which spares inferring them, unless one has sizes of its own."""
        inference = self._root.graph._inference
        if not self._facts or not all(inference.is_shared(node.row) for node in new):
            return tuple((node._cell(c.TENSOR), NONE, NONE) for node in new)
        state = inference.state
        return tuple(
            (node._cell(c.TENSOR), state[node.row, memo.OUTCOME], state[node.row, memo.QUESTION]) for node in new
        )

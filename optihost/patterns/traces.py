"""Records one try of a rule at one node: all that it read, and what came of it."""

import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.recipes import MAX_OLD_NODES, NotingBuilder, Recipe
from optihost.ir.graph.wiring import Output
from optihost.kernels import memo
from optihost.kernels import replaying as k
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.facts import TRACKED, Fact
from optihost.patterns import supervision
from optihost.patterns.layers import Layers, find_layers
from optihost.patterns.matching import Captures, matched_nodes
from optihost.patterns.rules import Proposal, Rule
from optihost.patterns.together import Each, EachBuilder, NotTogether, is_plain_capture


class Trace(NamedTuple):
    """Equal traces are equal tuples."""

    slots: tuple[tuple[int, ...], ...]
    reasons: tuple[str, ...] = ()
    """Why a plugin's function declined."""
    bypass: tuple[int, int] | None = None
    """The slot and the port that take the root's place."""
    recipe: Recipe | None = None
    results: tuple[tuple[int, ...], ...] = ()
    growth: int | None = None
    """None if it builds only constants."""
    site: tuple[Hashable, frozenset[tuple[int, int]]] | None = None
    """For `supervision`: the matched ops, and what they read, by slot."""

    @property
    def fires(self) -> bool:
        return bool(self.bypass or self.recipe)


class Recorder:
    """Watches a try, within its `with` block. Afterwards `trace` is None unless it can be done again from that."""

    def __init__(self, rule: Rule, root: Node, counts_uses: bool, others: Callable[[], Array] | None) -> None:
        """`others` gives the roots, this one first, whose constants may be computed in the same call."""
        self._rule, self._root, self._counts_uses = rule, root, counts_uses
        self.trace: Trace | None = None
        self.layers: Layers | None = None
        self.own_tensors: dict[int, list[int]] = {}
        """For each member of `layers` that the trace holds for, its tensor for each slot and each step."""
        self.is_apart = False
        """Whether the function has turned out to need its constants one at a time."""
        self._others, self._has_proposed = others, False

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
            self.trace = self._share(Trace(self._slots(), self._reasons()))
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

    def builder(self) -> Builder:
        self._build = EachBuilder(self._root)
        return self._build

    def call(self, found: Captures, context: Captures) -> Any:
        """Call the rule's function for a match. The first call is for the other layers too, if there are any."""
        rule, root, store, build = self._rule, self._root, self._root.graph._store, self._build
        others, self._others = self._others, None
        self.layers = self._find_layers(found, others) if others else None
        if self.layers:
            name_counts = store.name_counts.copy()
            with contextlib.suppress(NotTogether, Exception):  # an error of its own is raised by the plain call
                result = rule._call({**found, **self.layers.captures}, context, build, root)
                is_whole = (
                    result is None or type(result) is Each or isinstance(result, Value | Node | supervision.Declined)
                )
                if is_whole and not self.layers.group.has_failed:
                    return result
            build.discard()
            store.name_counts, self.layers, self.is_apart = name_counts, None, True
        return rule._call(found, context, build, root)

    def _find_layers(self, found: Captures, others: Callable[[], Array]) -> Layers | None:
        rule, graph, captured = self._rule, self._root.graph, {}
        names = [name for name in rule._parameters if type(found.get(name)) is np.ndarray]
        if not names or not self._lay_out():
            return None
        graph._rows_read = graph._tensors_read = None
        for name in (name for name in names if is_plain_capture(rule.pattern, name)):
            rows = [row for row in self._tensors if graph._value(row, 0).constant is found[name]]
            if len(rows) == 1:
                captured[name] = self._places[rows[0]]
        self._layer_edges = self._edges
        layers = find_layers(graph, self._edges, captured, others()) if captured else None
        graph._rows_read, graph._tensors_read = self._rows, self._tensors
        return layers

    def see(self, proposal: Proposal) -> None:
        """Note a proposal before it is put in place. A second one means that the editor has refused the first."""
        is_first, self._has_proposed = not self._has_proposed, True
        is_fresh = is_first and proposal.build._first_row == self._first_new and self._activity() == self._before
        trace = self._rewrite(proposal) if is_fresh else None
        self.trace = trace and self._share(trace)

    def _share(self, trace: Trace) -> Trace:
        """Leave open the tensors that a call has taken and made for many layers, unless anything else has read them."""
        if (layers := self.layers) is None:
            return trace
        build, given = self._build, [self._layer_edges[place][2] for place in layers.places]
        has_values = self._facts and any(Node(build.graph, row).output.dtype in TRACKED for row in build.constants)
        if has_values or any(self._tensors.count(row) != (row in given) for row in (*given, *build.constants)):
            return trace
        slots, results = [list(each) for each in trace.slots], [list(each) for each in trace.results]
        places = [[place for place, edge in enumerate(self._edges) if edge[2] == row] for row in given]
        fixed = [*(slot[k.SLOT_TENSOR] for slot in slots), *(result[k.RESULT_TENSOR] for result in results)]
        for member, tensors in zip(layers.group.members, layers.tensors[layers.group.members].tolist(), strict=True):
            own = fixed.copy()
            for same, tensor in zip(places, tensors, strict=True):
                for place in same:
                    own[place] = tensor
            made = {row: build.tensor_of(row, member) for row in build.constants}
            for row, tensor in made.items():
                own[len(slots) + row - self._first_new] = tensor
            if NONE not in made.values():
                self.own_tensors[member] = own
        for place in itertools.chain(*places):
            slots[place][k.SLOT_TENSOR] = k.OWN_TENSOR
        for row in build.constants:
            results[row - self._first_new][k.RESULT_TENSOR] = k.OWN_TENSOR
        return trace._replace(slots=tuple(map(tuple, slots)), results=tuple(map(tuple, results)))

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

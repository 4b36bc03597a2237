"""`Partition`: the largest regions of supported nodes that can each become one node, and why the others stay outside."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optihost.errors import EditError
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Node
from optihost.ir.graph.outlining import can_move
from optihost.ir.graph.regions import Region, is_plain_constant
from optihost.kernels import partition as kernels
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

Supported: TypeAlias = Collection[str] | Trait | Callable[[Node], object]

_MASK_BITS = 62
_REPORTED = ("", ":partition")  # a place in the optimizer's history that no node has
_LISTED_REGIONS = 20
_SMALL_CONSTANT = 128  # bytes: each region gets a copy of one that is no larger


class Partition(Sequence[Region]):
    """A list of regions, in topological order. They stay valid as any of them are replaced or outlined, in any order.

    - Each is connected, and as large as it can be without making a cycle when it becomes one node.
    - It lies within one function, one branch, one loop and one device. Functions that are handled as a whole are not
      searched.
    - Replacing it never makes a fetched output depend on an input or a side effect that it did not depend on before.
    - It has no Identity or Reshape at its boundary, and has at least `min_size` nodes.
    - It includes the constants that only it uses, and any small ones that it reads.
    """

    def __init__(self, graph: "Graph", supported: Supported, min_size: int) -> None:
        self._graph, self._store, self._order = graph, graph._store, graph.order
        self._reasons = [""]
        self._why = np.zeros(len(self._store.nodes), np.int32)  # for each node outside, its place in the reasons
        self._work = self._working_rows()
        self._exclude_unsupported(supported)
        self._exclude_fixed()
        regions = self._join(self._classes())
        self._peel(regions, min_size)
        self._regions = self._collect(regions)
        counter = graph._counter
        # An optimizer that runs in rounds finds nothing in its last, and that must not replace what it found before.
        if counter.figure and (self._regions or _REPORTED not in counter.history):
            counter.history[_REPORTED] = frozenset()
            self._report(counter.figure)

    def __len__(self) -> int:
        return len(self._regions)

    def __getitem__(self, index: Any) -> Any:
        return self._regions[index]

    def __iter__(self) -> Iterator[Region]:
        return iter(self._regions)

    def why_outside(self, node: Node) -> str | None:
        """Why a node is in no region. None for a member, and for a node that does no work, such as a constant."""
        return self._reasons[self._why[node.row]] or None if node.row < len(self._why) else None

    def _working_rows(self) -> Array:
        """The nodes that could be members, in order. Functions that are compiled or held as a whole have none."""
        graph, store, calls = self._graph, self._store, self._graph.call_graph
        units = [name for name, function in graph.functions.items() if function.is_unit]
        units += [
            name
            for node in calls.nodes
            if (call := node.call) is None or call.is_unit
            for name in node.called_functions
        ]
        closed = [graph.functions[name].scope for name in calls.reachable(units)]
        rows = graph.rows()
        table = store.nodes[rows]
        is_entry = store.tables.forms[table[:, c.FORM], c.TRAITS] & c.ENTRY != 0
        working: Array = rows[(table[:, c.TENSOR] == NONE) & ~is_entry & ~np.isin(table[:, c.SCOPE], closed)]
        return working

    def _candidates(self) -> Array:
        rows: Array = self._work[self._why[self._work] == 0]
        return rows

    def _exclude(self, rows: Array | list[int], reason: str) -> None:
        self._reasons.append(reason)
        self._why[rows] = len(self._reasons) - 1

    def _by_form(self, rows: Array, test: Callable[[Node], object]) -> Array:
        """The rows that pass a test of their op and attributes."""
        _, firsts, inverse = np.unique(self._store.nodes[rows, c.FORM], return_index=True, return_inverse=True)
        passed: Array = rows[
            np.array([bool(test(Node(self._graph, row))) for row in rows[firsts].tolist()], bool)[inverse]
        ]
        return passed

    def _exclude_unsupported(self, supported: Supported) -> None:
        if isinstance(supported, str):
            raise EditError(f"give the supported ops as a list or a set, such as [{supported!r}]")
        if isinstance(supported, Trait):
            self._exclude(self._by_form(self._work, lambda node: not node.has(supported)), "not supported")
        elif callable(supported):
            refused: dict[str, list[int]] = {}
            for row in self._work.tolist():
                answer = supported(Node(self._graph, row))
                if isinstance(answer, str) or not answer:
                    refused.setdefault(str(answer or "not supported"), []).append(row)
            for reason, rows in refused.items():
                self._exclude(rows, reason)
        else:
            self._exclude(self._by_form(self._work, lambda node: node.op not in supported), "not supported")

    def _exclude_fixed(self) -> None:
        store = self._store
        for traits, reason in (
            (c.ROUTES, "v1 control flow"),
            (c.UNKNOWN, "an unknown op"),
            (c.REFERENCE, "a v1 variable"),
        ):
            rows = self._candidates()
            self._exclude(rows[store.tables.forms[store.nodes[rows, c.FORM], c.TRAITS] & traits != 0], reason)
        rows = self._candidates()
        self._exclude(rows[store.nodes[rows, c.FLAGS] & c.OPAQUE != 0], "fed, preserved or reading shared memory")
        immovable = self._by_form(self._candidates(), lambda node: not node.is_pure and not can_move(node))
        self._exclude(immovable, "tied to its place by its state")

    def _classes(self) -> Array:
        """A number for each candidate, equal for those that may share a region, and 0 for other nodes."""
        graph, store, rows = self._graph, self._store, self._candidates()
        table = store.nodes[rows]
        devices = table[:, c.DEVICE].copy()
        for index in np.flatnonzero(table[:, c.FIRST_COLOCATION] != NONE).tolist():
            devices[index] = store.intern(Node(graph, int(rows[index])).placement.encode(), c.TEXT_KIND)
        # Scopes need no column, because no edge joins two.
        columns = [devices, table[:, c.DEPTH], *(masks[rows] for masks in self._needs())]
        if len(graph.rows(*ops_with(Trait.SWITCH | Trait.ENTER))):
            columns.append(graph.branches.contexts[rows])
        numbers = np.zeros(len(rows), np.int64)
        for column in columns:
            values, inverse = np.unique(column, return_inverse=True)
            numbers = np.unique(numbers * len(values) + inverse, return_inverse=True)[1] if len(values) > 1 else numbers
        classes = np.zeros(len(store.nodes), np.int32)
        classes[rows] = numbers + 1
        return classes

    def _needs(self) -> Iterator[Array]:
        """Masks that tell which outputs need each node. Those that need the same inputs and effects count as one.

        An output can be fetched with only its own inputs fed, and without causing another's effects. That must stay so.
        """
        store, order = self._store, self._order
        table = store.nodes[order]
        is_top, is_entry = table[:, c.SCOPE] == 0, store.tables.forms[table[:, c.FORM], c.TRAITS] & c.ENTRY != 0
        is_input = is_entry | (table[:, c.FED] != 0)
        roots = order[
            is_top & ~is_input & ((table[:, c.FLAGS] & c.KEPT != 0) | (table[:, c.FIRST_USE] == NONE))
        ].tolist()
        if len(roots) < 2:
            return
        sources = order[is_top & (is_input | (self._graph.effects.levels[order] != 0))]
        groups: dict[bytes, list[int]] = {}
        for start, masks in enumerate(self._spread([[root] for root in roots])):
            needed = masks[sources]
            for bit, root in enumerate(roots[start * _MASK_BITS :][:_MASK_BITS]):
                groups.setdefault(np.packbits(needed >> bit & 1).tobytes(), []).append(root)
        yield from self._spread(list(groups.values()))

    def _spread(self, groups: list[list[int]]) -> Iterator[Array]:
        for start in range(0, len(groups), _MASK_BITS):
            masks = np.zeros(len(self._store.nodes), np.int64)
            for bit, rows in enumerate(groups[start : start + _MASK_BITS]):
                masks[rows] = 1 << bit
            kernels.spread_upstream(self._store.tables, self._order, masks, False)
            yield masks

    def _join(self, classes: Array) -> Array:
        """For each node the row of some node of its region, or NONE."""
        tables, order, count = self._store.tables, self._order, len(classes)
        stages, parents = np.zeros(count, np.int32), np.arange(count, dtype=np.int32)
        kernels.join_stages(tables, order, classes, stages, parents)
        # Within a stage, the nodes outside lead to regions, but no region leads to anything.
        sets = np.full((count, kernels.SET_COLUMNS), NONE, np.int32)
        sets[order[np.argsort(2 * stages[order] + (classes[order] != 0), kind="stable")], kernels.LABEL_OF] = range(
            len(order)
        )
        links, seen = np.full(len(self._store.edges), NONE, np.int32), np.empty(len(order) + 1, np.int32)
        kernels.join_neighbours(tables, order, classes, parents, sets, links, seen)
        return np.where(classes != 0, parents, NONE).astype(np.int32)

    def _peel(self, regions: Array, min_size: int) -> None:
        idle = self._by_form(
            self._candidates(),
            lambda node: node.has(Trait.IDENTITY | Trait.RESHAPE) or node.op in ("NoOp", "IdentityN"),
        )
        kernels.peel_rims(self._store.tables, idle, regions)
        self._exclude(idle[regions[idle] == NONE], "idle at the rim of a region")
        rows = self._candidates()
        small = rows[np.bincount(regions[rows], minlength=1)[regions[rows]] < min_size]
        self._exclude(small, f"in a region of fewer than {min_size} nodes")
        regions[small] = NONE

    def _collect(self, regions: Array) -> list[Region]:
        """Each region gets the constants that only it uses, and a share of the small ones."""
        store, rows = self._store, self._candidates()
        if not len(rows):
            return []
        edges = store.edges[(store.edges[:, c.SOURCE] != NONE) & (store.edges[:, c.PORT] != c.COLOCATION)]
        edges = edges[is_plain_constant(store.nodes)[edges[:, c.SOURCE]]]
        pairs = np.unique(edges[:, c.SOURCE].astype(np.int64) << 32 | regions[edges[:, c.TARGET]] + 1)
        constants, homes = (pairs >> 32).astype(np.int32), (pairs & 0xFFFFFFFF).astype(np.int32) - 1
        is_private = (np.bincount(constants)[constants] == 1) & (store.nodes[constants, c.FLAGS] & c.KEPT == 0)
        is_small = store.tables.tensors[store.nodes[constants, c.TENSOR], c.BYTES] <= _SMALL_CONSTANT
        taken = (homes != NONE) & (is_private | is_small)
        members, homes = np.concatenate([rows, constants[taken]]), np.concatenate([regions[rows], homes[taken]])
        by_home = np.argsort(homes, kind="stable")
        groups = np.split(members[by_home], np.flatnonzero(np.diff(homes[by_home])) + 1)
        groups.sort(key=lambda group: store.view.nodes[group[0], c.RANK])
        return [Region._found(self._graph, group) for group in groups]

    def _report(self, figure: Callable[[str, Any], None]) -> None:
        """Show the largest regions, their share of the arithmetic, and the ops outside with their reasons."""
        store, flops = self._store, self._graph.cost().row_flops

        def share(rows: Array) -> str:
            return f"{flops[rows].sum() / total:.1%}" if total else ""

        total, inside = flops.sum(), self._candidates()
        figure(
            "Partition",
            {"regions": len(self), "nodes inside": len(inside), "nodes outside": len(self._work) - len(inside)}
            | ({"arithmetic inside": share(inside)} if total else {}),
        )
        largest = sorted(self, key=lambda region: (-flops[region._working].sum(), -len(region)))[:_LISTED_REGIONS]
        listed = [
            {"up to": store.name(int(each._working[-1])), "nodes": len(each), "inputs": len(each._inputs())}
            | {"outputs": len(each._outputs), "arithmetic": share(each._working)}
            for each in largest
        ]
        figure("Largest regions", listed)
        rows = self._work[self._why[self._work] != 0]
        keys = store.tables.forms[store.nodes[rows, c.FORM], c.OP].astype(np.int64) << 32 | self._why[rows]
        kinds, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        work = np.bincount(inverse, flops[rows], len(kinds))
        outside = [
            {"op": store.text(key >> 32), "nodes": count, "arithmetic": f"{done / total:.1%}" if total else ""}
            | {"why": self._reasons[key & 0xFFFFFFFF]}
            for done, count, key in zip(work.tolist(), counts.tolist(), kinds.tolist(), strict=True)
        ]
        ranks = sorted(range(len(outside)), key=lambda index: (-work[index], -counts[index], *outside[index].values()))
        figure("Outside the regions", [outside[index] for index in ranks])

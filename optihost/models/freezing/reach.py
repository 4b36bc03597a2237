"""The part of a graph that some roots can run."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.analysis.effects import acts
from optihost.ir.graph.calls import Call, Family
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import hold, split_name
from optihost.kernels import tables as c


class Reach:
    """The top-level nodes that the named ones need, and the whole of each function that those or `entries` can call."""

    def __init__(self, graph: Graph, names: Iterable[str], entries: Iterable[str] = ()) -> None:
        self.graph, self.entries = graph, list(dict.fromkeys(entries))
        self.roots = [graph[name] for name in dict.fromkeys(split_name(name)[0] for name in names)]
        library, call_graph = graph.functions, graph.call_graph
        self.mask: Array = graph.reachable(np.array([node.row for node in self.roots], np.int32))
        companions = library.companions()
        top = [name for node in call_graph.nodes if self.mask[node.row] for name in node.called_functions]
        started = [name for name in dict.fromkeys([*top, *self.entries, *companions[""]]) if name in library]
        reached = call_graph.reachable(started, companions=True)
        self.callees = {"": started} | {name: [*call_graph.callees[name], *companions[name]] for name in reached}
        """For each function that is reached, and "" for the top level, those that it may start."""
        self.mask |= np.isin(graph.tables.nodes[: len(self.mask), c.SCOPE], [library[name].scope for name in reached])
        self.hidden = set(companions[""])
        """Functions whose callers do not all pass arguments in a known way."""
        families, alternatives = self.families(name for name in reached if companions[name]), {}
        for name in (name for name in reached if companions[name]):
            others = [library[other] for other in companions[name]]
            if "api_implements" in library[name].attrs and set(families[name].functions).issuperset(others):
                alternatives[name] = others
            else:
                self.hidden.update([name], companions[name])
        self.calls: dict[Node, Call] = {}
        """The known calls. Their callees include the other implementations that TensorFlow may call instead."""
        for node in (node for node in call_graph.nodes if self.mask[node.row]):
            if (call := node.call) and call.kind != "region":
                others = [other for function in call.callees for other in alternatives.get(function.name, ())]
                self.calls[node] = dataclasses.replace(call, callees=(*call.callees, *others)) if others else call
                self.callees[scope_of(node)] += [other.name for other in others]
            else:
                self.hidden.update(name for name in node.called_functions if name in library)

    def families(self, names: Iterable[str]) -> dict[str, Family]:
        """The family of each of these functions, and of its other members."""
        found, call_graph = dict[str, Family](), self.graph.call_graph
        for name in names:
            if name not in found:
                family = call_graph.family(self.graph.functions[name])
                found |= {function.name: family for function in family.functions}
        return found

    def rows(self) -> Array:
        order = self.graph.order
        reached: Array = order[self.mask[order]]
        return reached

    def nodes(self, *ops: str) -> list[Node]:
        rows = self.graph.rows(*ops)
        return [Node(self.graph, row) for row in rows[self.mask[rows]].tolist()]

    def where(self, traits: int) -> list[Node]:
        rows, tables = self.rows(), self.graph.tables
        chosen = tables.forms[tables.nodes[rows, c.FORM], c.TRAITS] & traits != 0
        return [Node(self.graph, row) for row in rows[chosen].tolist()]

    def effects(self) -> list[Node]:
        """The nodes, other than known calls, whose running could be noticed."""
        rows, tables = self.rows(), self.graph.tables
        is_acting = acts(tables.forms[tables.nodes[rows, c.FORM], c.TRAITS])
        is_acting &= tables.nodes[rows, c.FLAGS] & (c.ARGUMENT | c.RESULT) == 0
        return [node for node in map(self.graph.node, rows[is_acting].tolist()) if node not in self.calls]

    def remove_the_rest(self) -> None:
        """Delete all else. The roots are then held, so that no edit removes one as unused."""
        graph = self.graph
        order = graph.order
        is_top = graph.tables.nodes[order, c.SCOPE] == 0
        hold(graph, self.roots)
        graph.delete(order[~self.mask[order] & is_top])
        graph.functions.remove(graph.functions.keys() - self.callees.keys())

    def dominators(self) -> dict[str, set[str]]:
        """For each function, itself and those that every way to it leads through."""
        callers: dict[str, list[str]] = {name: [] for name in self.callees}
        for name, callees in self.callees.items():
            for callee in callees:
                callers[callee].append(name)
        found = {name: set(callers) if name else {""} for name in callers}
        changed = True
        while changed:
            changed = False
            for name in filter(None, callers):
                common = set.intersection(*(found[caller] for caller in callers[name])) | {name}
                changed |= common != found[name]
                found[name] = common
        return found


def scope_of(node: Node) -> str:
    """The name of its function, or "" for the top level."""
    return "" if node.function is None else node.function.name

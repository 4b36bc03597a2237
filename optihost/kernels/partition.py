"""Grouping nodes into regions that can each be contracted to one node, all at once, without making a cycle.

Each node has a class. Only nodes of one class share a region, and class 0 joins none. Regions are kept as disjoint sets
in `parents`. Constants that depend on nothing have class 0, and no path leads through them.
"""

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import first_wait, is_fed, next_wait, traits_of
from optihost.kernels.order import is_back_edge
from optihost.kernels.tables import *

# For each set, at its root: its label in a weak topological order, its list of leaving edges, and two search marks.
LABEL_OF, _HEAD, _TAIL, _SEEN, _IS_INDIRECT = range(5)
SET_COLUMNS = 5

_FREE_STEPS = 256
"""How many edges each search may look at before it draws on the budget that all searches share."""


@helper
def _find(parents: Ints, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def spread_upstream(t: Tables, order: Ints, masks: Ints, by_value: bool) -> None:
    """Give each node the bits of all nodes that need it, around loops too.

    With `by_value`, only of those that are computed from it, whichever way the branches go.
    """
    changed = True
    while changed:
        changed = False
        for rank in range(len(order) - 1, -1, -1):
            node = order[rank]
            edge = first_wait(t, node) if masks[node] else NONE
            if by_value and traits_of(t, node) & SWITCH and t.nodes[node, INPUTS] == 2:
                predicate = t.nodes[node, FIRST_INPUT] + 1
                is_loop = traits_of(t, t.edges[predicate, SOURCE]) & ~SHARES == ROUTES
                edge = edge if is_loop or edge == NONE else predicate
            while edge != NONE and not (by_value and t.edges[edge, PORT] < 0):
                source = t.edges[edge, SOURCE]
                if masks[node] & ~masks[source]:
                    masks[source] |= masks[node]
                    changed = changed or is_back_edge(t, source, node)
                edge = next_wait(t, node, edge)


@kernel
def join_stages(t: Tables, order: Ints, classes: Ints, stages: Ints, parents: Ints) -> None:
    """Join neighbours of one class and stage. A node's stage is the most regions that any path to it has left.

    A path that leaves a region comes to a later stage, so none returns. `stages` starts as zeros.
    """
    for node in order:
        for joins in range(2):
            edge = first_wait(t, node)
            while edge != NONE:
                source = t.edges[edge, SOURCE]
                is_inside = classes[source] == classes[node] and not is_fed(t, source, t.edges[edge, PORT])
                if joins and is_inside and classes[node] and stages[source] == stages[node]:
                    parents[_find(parents, node)] = _find(parents, source)
                elif not joins and not is_back_edge(t, source, node):
                    stages[node] = max(stages[node], stages[source] + (classes[source] != 0 and not is_inside))
                edge = next_wait(t, node, edge)
    for node in order:
        parents[node] = _find(parents, node)


@helper
def _append(sets: Ints, links: Ints, root: int, head: int, tail: int) -> None:
    if sets[root, _HEAD] == NONE:
        sets[root, _HEAD] = head
    else:
        links[sets[root, _TAIL]] = head
    sets[root, _TAIL] = tail


@helper
def _latest_partner(t: Tables, root: int, classes: Ints, parents: Ints, sets: Ints, links: Ints) -> int:
    """The highest label among a set's successors of its own class, or NONE. Drops the edges that no longer leave it."""
    latest, edge = NONE, sets[root, _HEAD]
    sets[root, _HEAD] = NONE
    while edge != NONE:
        following, target = links[edge], _find(parents, t.edges[edge, TARGET])
        if target != root:
            links[edge] = NONE
            _append(sets, links, root, edge, edge)
            if classes[target] == classes[root]:
                latest = max(latest, sets[target, LABEL_OF])
        edge = following
    return latest


@helper
def _search(t: Tables, limit: int, stamp: int, steps: int, parents: Ints, sets: Ints, links: Ints, seen: Ints) -> int:
    """List in `seen` the sets up to the label `limit` that `seen[0]` leads to, and mark those reached through others.

    The list ends with NONE. Returns how many of `steps` are left, which is negative if they did not suffice.
    """
    index, count = 0, 1
    while index < count and steps >= 0:
        edge = sets[seen[index], _HEAD]
        while edge != NONE:
            target = _find(parents, t.edges[edge, TARGET])
            if target != seen[index] and sets[target, LABEL_OF] <= limit:
                if sets[target, _SEEN] != stamp:
                    sets[target, _SEEN], seen[count] = stamp, target
                    count += 1
                if index:
                    sets[target, _IS_INDIRECT] = stamp
            steps, edge = steps - 1, links[edge]
        index += 1
    seen[count] = NONE
    return steps


@helper
def _absorb(stamp: int, classes: Ints, parents: Ints, sets: Ints, links: Ints, seen: Ints) -> bool:
    """Join to `seen[0]` the sets of its class that only its own edges lead to. Returns whether there were any."""
    root, label, index = seen[0], NONE, 1
    while seen[index] != NONE:
        other = seen[index]
        if classes[other] == classes[root] and sets[other, _IS_INDIRECT] != stamp:
            parents[other], label = root, max(label, sets[other, LABEL_OF])
            if sets[other, _HEAD] != NONE:
                _append(sets, links, root, sets[other, _HEAD], sets[other, _TAIL])
        index += 1
    for position in range(index):
        sets[seen[position], LABEL_OF] = max(sets[seen[position], LABEL_OF], label)
    return label != NONE


@kernel
def join_neighbours(t: Tables, order: Ints, classes: Ints, parents: Ints, sets: Ints, links: Ints, seen: Ints) -> None:
    """Join neighbouring regions for as long as that makes no cycle, and leave each node's root in `parents`.

    `sets` has labels that no edge lowers, and is otherwise NONE. `links` is NONE for each edge, and `seen` is scratch
    longer than `order`. The searches share a budget that is linear in the graph. One that exceeds it joins nothing.
    """
    for node in order:
        edge = first_wait(t, node)
        while edge != NONE:
            source = t.edges[edge, SOURCE]
            if parents[source] != parents[node] and not is_back_edge(t, source, node):
                _append(sets, links, parents[source], edge, edge)
            edge = next_wait(t, node, edge)
    budget, stamp, changed = 32 * t.counts[EDGE_COUNT], 0, True
    while changed:
        changed = False
        for root in order:
            while classes[root] and parents[root] == root:
                limit = _latest_partner(t, root, classes, parents, sets, links)
                if limit == NONE:
                    break
                stamp, seen[0] = stamp + 1, root
                left = _search(t, limit, stamp, budget + _FREE_STEPS, parents, sets, links, seen)
                budget = max(min(budget, left), 0)
                if left < 0 or not _absorb(stamp, classes, parents, sets, links, seen):
                    break
                changed = budget > 0
    for node in order:
        parents[node] = _find(parents, node)


@kernel
def peel_rims(t: Tables, idle: Ints, regions: Ints) -> None:
    """Take out of their regions those of the rows `idle`, which are in order, that no member comes before, or after.

    `regions` has each node's region, or NONE.
    """
    for node in idle:
        edge = first_wait(t, node)
        while edge != NONE and regions[t.edges[edge, SOURCE]] != regions[node]:
            edge = next_wait(t, node, edge)
        if edge == NONE:
            regions[node] = NONE
    for index in range(len(idle) - 1, -1, -1):
        node = idle[index]
        edge = t.nodes[node, FIRST_USE]
        while edge != NONE and (t.edges[edge, PORT] == COLOCATION or regions[t.edges[edge, TARGET]] != regions[node]):
            edge = t.edges[edge, NEXT_USE]
        if edge == NONE:
            regions[node] = NONE

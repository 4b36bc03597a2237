"""Moves a transpose through the ops that do not care about the order of axes, where that leaves fewer nodes.

A region is a connected set of such ops. Computing it in another layout takes a transpose at each of its borders,
and those cancel or merge with the transposes that are there already.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from optihost import Graph, Node, Trait, closure

from ..reading.operands import SMALL, rounds_by_position
from ._permutations import (
    Permutation,
    compose,
    has_no_layout,
    ignores_axis_order,
    invert,
    is_identity,
    operands,
    other_inputs,
    permutation,
    plain_permutation,
    untransposed,
)


def _can_join(node: Node, rank: int, exact: bool) -> bool:
    if not ignores_axis_order(node, rank) or (exact and rounds_by_position(node)):
        return False
    return all(each.constant is not None or each.fact.rank == rank or has_no_layout(each) for each in operands(node))


def _regions(start: Node, can_join: Callable[[Node], bool]) -> Iterator[Collection[Node]]:
    """The whole region of a node, the part of it that follows the node, and the node alone, each once."""
    whole = closure([start], lambda node: filter(can_join, (*node.users, *(value.node for value in operands(node)))))
    yield whole
    following = closure([start], lambda node: filter(can_join, node.users))
    if len(following) < len(whole):
        yield following
    if len(following) > 1:
        yield [start]


def _pays(region: Collection[Node], perm: Permutation, absorbs: Callable[[Node], bool]) -> bool:
    """Whether the region coming before `perm` leaves fewer nodes, or as many but fewer transposes, and copies no weights."""
    rank, inverse = len(perm), invert(perm)
    added: list[Permutation] = []
    removed: dict[Node, Permutation] = {}
    copies = 0
    uses = Counter(value.node for node in region for value in node.inputs)
    readers = Counter(value for node in region for value in dict.fromkeys(operands(node)))
    for value, count in readers.items():
        source = value.node
        if source in region or has_no_layout(value):
            continue
        if value.tensor is not None and value.constant is not None:
            if not source.is_private:
                if value.tensor.stored_bytes > 4 * SMALL:
                    return False
                copies += count
        elif (before := plain_permutation(source, rank)) is not None:
            added.append(compose(before, inverse))
            # Even one that moves nothing stays, with its constant, where it checks an unknown rank.
            copies += 2 * (is_identity(added[-1]) and source.inputs[0].fact.rank != rank)
            removed |= {source: before} if uses[source] == source.use_count else {}
        elif not (absorbs(source) and source.use_count == 1):
            added.append(inverse)
    for node in region:
        # A transpose that has only control users goes anyway, so removing it is no gain.
        outside = [user for user in node.users if user not in region and (user.use_count or user.op != "Transpose")]
        merged = {user: after for user in outside if (after := plain_permutation(user, rank)) is not None}
        if node.is_preserved or len(merged) < len(outside):
            added.append(perm)
        removed |= merged
        for user, after in merged.items():
            added.append(compose(perm, after))
            copies += user.is_preserved and is_identity(added[-1])  # an Identity keeps its name
        if not node.has(Trait.ELEMENTWISE):
            copies += node.inputs[len(operands(node))].node.use_count > 1
    added = [each for each in added if not is_identity(each)]
    constants = Counter((node.inputs[1].node, order) for node, order in removed.items())
    staying = {order for (constant, order), count in constants.items() if constant.use_count > count}
    freed = sum(constant.use_count == count for (constant, _), count in constants.items())
    gained = len(added) - len(removed)
    return (gained + copies + len(set(added) - staying) - freed, gained) < (0, 0)


def _sink(graph: Graph, node: Node, perm: Permutation) -> None:
    """Compute one node in the other layout, and transpose its result. Each such step is right by itself."""
    build, values = graph.builder(node), operands(node)
    moved = {value: untransposed(build, value, perm) for value in dict.fromkeys(values)}
    copy = build.copy(node, [*(moved[value] for value in values), *other_inputs(node, perm)])
    graph.replace(node, build.Transpose(copy.output, list(perm)))
    build.discard()


def _plans(
    transposes: list[Node], absorbs: Callable[[Node], bool], exact: bool
) -> list[tuple[list[Node], Permutation]]:
    """The regions for which another layout pays."""
    plans: list[tuple[list[Node], Permutation]] = []
    tried: set[tuple[Node, Permutation]] = set()
    taken: set[Node] = set()
    can_join = functools.cache(functools.partial(_can_join, exact=exact))
    for transpose in transposes:
        if (order := permutation(transpose)) is None or is_identity(order):
            continue
        for start, perm in [*((user, order) for user in transpose.users), (transpose.inputs[0].node, invert(order))]:
            if (start, perm) in tried or start in taken or not can_join(start, rank=len(perm)):
                continue
            for region in _regions(start, functools.partial(can_join, rank=len(perm))):
                tried.update((node, perm) for node in region)
                if taken.isdisjoint(region) and _pays(region, perm, absorbs):
                    plans.append((sorted(region, key=lambda node: node.position), perm))
                    # A plan counts on the transposes at its borders, so the regions beyond them wait for the next round.
                    before = {value.node for node in region for value in node.inputs if value.node.op == "Transpose"}
                    after = {user for node in region for user in node.users if user.op == "Transpose"}
                    taken.update(region, (each.inputs[0].node for each in before), *(each.users for each in after))
                    break
    return plans


def move_transposes(graph: Graph, absorbs: Callable[[Node], bool], *, exact: bool) -> bool:
    """Change the layout of each region for which that pays. Returns whether there was one.

    The caller then merges the transposes that are left in a row, and those after a node that `absorbs` one.
    """
    moved = False
    # Regions are shared between transposes, so the search is one turn.
    for rows in graph.worklist("regions", [tuple(graph.rows("Transpose").tolist())]):
        for nodes, perm in _plans(list(map(graph.node, rows)), absorbs, exact):
            with graph.rewrite("move_transpose", nodes[0]) as allowed:
                if allowed:
                    for node in nodes:
                        _sink(graph, node, perm)
                    moved = True
    return moved

"""Moves a transpose through the ops that do not care about the order of axes, where that leaves fewer nodes.

A region is a connected set of such ops. Computing it in another layout takes a transpose at each of its borders,
and those cancel or merge with the transposes that are there already.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from optihost import Builder, Graph, Node, Value

from ..algebra._elementwise import BINARY, UNARY, rounds_by_position
from ..algebra._operands import SMALL, axis_of, is_plain, is_private

Permutation: TypeAlias = tuple[int, ...]

_PADS = ("Pad", "PadV2", "MirrorPad")
_MOVABLE = frozenset({*UNARY, *BINARY, *_PADS, "SelectV2", "ConcatV2"})
_MAX_REGION = 512
_MAX_BROADCAST_RANK = 5
"""TensorFlow's kernels broadcast over at most this many runs of axes, and another order of axes can make more runs."""


def permutation(node: Node) -> Permutation | None:
    """The permutation of a Transpose, if it is constant and valid."""
    perm = node.inputs[1].constant if is_plain(node, "Transpose", "ConjugateTranspose") else None
    if perm is None or perm.ndim != 1 or sorted(order := perm.tolist()) != list(range(len(perm))):
        return None
    return tuple(order)


def compose(first: Permutation, second: Permutation) -> Permutation:
    return tuple(first[axis] for axis in second)


def is_identity(perm: Permutation) -> bool:
    return perm == tuple(range(len(perm)))


def invert(perm: Permutation) -> Permutation:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def _plain_permutation(node: Node, rank: int) -> Permutation | None:
    perm = permutation(node) if node.op == "Transpose" else None
    return perm if perm is not None and len(perm) == rank else None


def _operands(node: Node) -> list[Value]:
    """The inputs that are laid out like the result."""
    op = node.op
    return node.inputs[: 1 if op in _PADS else -1 if op == "ConcatV2" else None]


def _has_no_layout(value: Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def _is_movable(node: Node, rank: int, exact: bool) -> bool:
    if node.op not in _MOVABLE or not is_plain(node, node.op) or not node.use_count or node.output.fact.rank != rank:
        return False
    if exact and rounds_by_position(node):
        return False
    if node.op in _PADS:
        paddings = node.inputs[1].constant
        return paddings is not None and paddings.shape == (rank, 2)
    if node.op == "ConcatV2":
        return axis_of(node.inputs[-1], rank) is not None and all(part.fact.rank == rank for part in _operands(node))
    if node.op not in UNARY and (rank > _MAX_BROADCAST_RANK or not node.attrs.get("incompatible_shape_error", True)):
        return False
    return all(each.constant is not None or each.fact.rank == rank or _has_no_layout(each) for each in node.inputs)


def _grow(start: Node, rank: int, exact: bool, *, backwards: bool) -> dict[Node, None]:
    region, pending = {start: None}, [start]
    while pending and len(region) < _MAX_REGION:
        node = pending.pop()
        sources = [value.node for value in _operands(node)] if backwards else []
        for other in (*(user for user in node.users if node.output in _operands(user)), *sources):
            if other not in region and _is_movable(other, rank, exact):
                region[other] = None
                pending.append(other)
    return region


def _regions(whole: dict[Node, None], start: Node, rank: int, exact: bool) -> Iterator[dict[Node, None]]:
    """A region, the part of it that follows `start`, and `start` alone, each once."""
    yield whole
    if len(whole) > 1:
        following = _grow(start, rank, exact, backwards=False)
        if following != whole:
            yield following
        if len(following) > 1:
            yield {start: None}


def _pays(region: dict[Node, None], perm: Permutation, absorbs: Callable[[Node], bool]) -> bool:
    """Whether the region coming before `perm` leaves fewer nodes, or as many but fewer transposes, and copies no weights."""
    rank, inverse = len(perm), invert(perm)
    added: list[Permutation] = []
    removed: dict[Node, None] = {}
    copies = 0

    def is_inside(node: Node) -> bool:
        return not node.is_preserved and all(user in region for user in node.users)

    for value in dict.fromkeys(value for node in region for value in _operands(node)):
        source = value.node
        if source in region or _has_no_layout(value):
            continue
        if value.constant is not None:
            if not is_private(source):
                if value.tensor is None or value.tensor.stored_bytes > 4 * SMALL:
                    return False
                copies += sum(user in region for user in source.users)
        elif (before := _plain_permutation(source, rank)) is not None:
            added.append(compose(before, inverse))
            # Even one that moves nothing stays, with its constant, where it checks an unknown rank.
            copies += 2 * (is_identity(added[-1]) and source.inputs[0].fact.rank != rank)
            removed |= {source: None} if is_inside(source) else {}
        elif not (absorbs(source) and source.use_count == 1):
            added.append(inverse)
    for node in region:
        outside = [user for user in node.users if user not in region]
        merged = {user: after for user in outside if (after := _plain_permutation(user, rank)) is not None}
        if node.is_preserved or len(merged) < len(outside):
            added.append(perm)
        for user, after in merged.items():
            added.append(compose(perm, after))
            removed[user] = None
            copies += user.is_preserved and is_identity(added[-1])  # an Identity keeps its name
        if node.op in (*_PADS, "ConcatV2"):
            copies += node.inputs[-1 if node.op == "ConcatV2" else 1].node.use_count > 1
    added = [each for each in added if not is_identity(each)]
    constants = {node.inputs[1].node: _plain_permutation(node, rank) for node in removed}
    freed = [constant for constant in constants if constant.use_count == sum(u in removed for u in constant.users)]
    staying = {order for constant, order in constants.items() if constant not in freed}
    gained = len(added) - len(removed)
    return (gained + copies + len(set(added) - staying) - len(freed), gained) < (0, 0)


def _untransposed(build: Builder, value: Value, perm: Permutation) -> Value:
    """What gives `value` when it is transposed by `perm`."""
    rank, order = len(perm), invert(perm)
    if _has_no_layout(value):
        return value
    if (array := value.constant) is not None:
        return build.constant(array.reshape((1,) * (rank - array.ndim) + array.shape).transpose(order), value.dtype)
    if (before := _plain_permutation(value.node, rank)) is not None:
        value, order = value.node.inputs[0], compose(before, order)
    return value if is_identity(order) and value.fact.rank == rank else build.Transpose(value, list(order))


def _sink(graph: Graph, node: Node, perm: Permutation) -> None:
    """Compute one node in the other layout, and transpose its result. Each such step is right by itself."""
    build, operands = graph.builder(node), _operands(node)
    moved = {value: _untransposed(build, value, perm) for value in dict.fromkeys(operands)}
    others = node.inputs[len(operands) :]
    if others and (setting := others[0].constant) is not None:
        changed = setting[list(invert(perm))] if node.op in _PADS else np.array(perm[int(setting)], setting.dtype)
        others[0] = build.constant(changed)
    twin = build.copy(node, [*(moved[value] for value in operands), *others])
    graph.replace(node, build.Transpose(twin.output, list(perm)))
    build.discard()


def move_transposes(graph: Graph, absorbs: Callable[[Node], bool], *, exact: bool) -> bool:
    """Change the layout of each region for which that pays. Returns whether there was one.

    The caller then merges the transposes that are left in a row, and those after a node that `absorbs` one.
    """
    plans: list[tuple[list[Node], Permutation]] = []
    tried: set[tuple[Node, Permutation]] = set()
    taken: set[Node] = set()
    for transpose in graph.nodes("Transpose"):
        neighbours = [(user, True) for user in transpose.users] + [(transpose.inputs[0].node, False)]
        for start, is_after in neighbours:
            if start.op not in _MOVABLE or (order := permutation(transpose)) is None or is_identity(order):
                continue
            perm = order if is_after else invert(order)
            if (start, perm) in tried or start in taken or not _is_movable(start, len(perm), exact):
                continue
            whole = _grow(start, len(perm), exact, backwards=True)
            tried.update((node, perm) for node in whole)
            for region in _regions(whole, start, len(perm), exact):
                if taken.isdisjoint(region) and _pays(region, perm, absorbs):
                    plans.append((list(region), perm))
                    # A plan counts on the transposes at its borders, so the regions beyond them wait for the next round.
                    borders = {other for node in region for other in (*node.users, *(v.node for v in node.inputs))}
                    transposes = [other for other in borders if other.op == "Transpose"]
                    taken.update(region, *((*other.users, other.inputs[0].node) for other in transposes))
                    break
    ranks = {row: rank for rank, row in enumerate(graph.order.tolist())} if plans else {}
    moved = False
    for nodes, perm in plans:
        with graph.rewrite("move_transpose", nodes[0]) as allowed:
            for node in sorted(nodes, key=lambda node: ranks[node.row]) if allowed else ():
                _sink(graph, node, perm)
                moved = True
    return moved

"""Chooses the nodes that compute in a half type so that the fewest tensors need a cast: a minimum cut."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
_HALF, _FULL = object(), object()


def half_side(
    tensors: Iterable[Collection[T | None]],
    half: Collection[T],
    free: Collection[T],
    needs: Iterable[tuple[T, T | None]] = (),
) -> set[T]:
    """Which of the `free` nodes join those that are `half`. All other nodes are float32.

    Each tensor is given as its producer and its users, and takes one cast unless they all agree. Of the choices with the
    fewest casts, this is the one with the fewest half nodes. The first of each pair in `needs` joins only with the second.
    """
    capacity: dict[object, dict[object, float]] = defaultdict(lambda: defaultdict(float))
    for index, nodes in enumerate(tensors):
        ends = dict.fromkeys(_HALF if node in half else node if node in free else _FULL for node in nodes)
        # A flow through a tensor must pass from its entry to its exit, where there is capacity for one unit.
        capacity[index, "entry"][index, "exit"] = 1
        for end in ends:
            capacity[end][index, "entry"] = capacity[(index, "exit")][end] = float("inf")
    for node, other in needs:
        if other not in half:
            capacity[node][other if other in free else _FULL] = float("inf")
    reached: set[object] = {_HALF}
    for start in list(capacity[_HALF]):
        while start not in reached and _augment(capacity, start, reached):
            pass
    return {node for node in free if node in reached}


def _augment(capacity: dict[object, dict[object, float]], start: object, reached: set[object]) -> bool:
    """Send one unit from `start` to the float32 side. If there is no way, all that the search saw has been `reached`."""
    came_from, queue = {start: start}, [start]
    for here in queue:
        for there, left in capacity[here].items():
            if left > 0 and there not in came_from and there not in reached:
                came_from[there] = here
                queue.append(there)
        if _FULL in came_from:
            there = _FULL
            while there != start:
                here = came_from[there]
                capacity[here][there] -= 1
                capacity[there][here] += 1
                there = here
            return True
    reached.update(queue)
    return False

"""Puts optimizers in order: by phase and number, and then as their `before`, `after` and `requires` ask."""

import graphlib
import heapq
import itertools
from collections.abc import Iterable, Sequence

from optihost.errors import InputError
from optihost.hooks import Phase
from optihost.pipeline.plugins import Plugin

_PHASES = list(Phase)


def in_order(plugins: Iterable[Plugin]) -> list[Plugin]:
    """By phase and number alone."""
    return sorted(plugins, key=lambda plugin: (_PHASES.index(plugin.phase), plugin.description.order))


def arrange(plugins: Sequence[Plugin]) -> dict[Plugin, Phase]:
    """The plugins in the order in which they run, each with the phase that it runs in.

    A plugin moves, into another phase if need be, only as far as its own wishes demand. The built-ins do not move.
    """
    ranked = in_order(plugins)
    if not any(each.description.before or each.description.after or each.description.requires for each in ranked):
        return {plugin: plugin.phase for plugin in ranked}
    earlier = _predecessors(ranked)
    try:
        possible = list(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError as error:
        names = [plugin.name for plugin in error.args[1]]
        shown = [name for name, plugin in zip(names, error.args[1], strict=True) if not plugin.is_builtin]
        raise InputError(
            f"no order suits the before=, after= and requires= of {', '.join(map(repr, dict.fromkeys(shown)))}"
        ) from None
    rank = {plugin: index for index, plugin in enumerate(ranked)}
    place = dict(rank)
    for plugin in reversed(possible):
        for other in earlier[plugin]:
            if plugin.name in other.description.before:
                place[other] = min(place[other], place[plugin])
    sorter = graphlib.TopologicalSorter(earlier)
    sorter.prepare()
    ready: list[tuple[int, int]] = []
    arranged, phase = {}, 0
    while sorter.is_active():
        for plugin in sorter.get_ready():
            heapq.heappush(ready, (place[plugin], rank[plugin]))
        slot, index = heapq.heappop(ready)
        phase = max(phase, _PHASES.index(ranked[slot].phase))
        arranged[ranked[index]] = _PHASES[phase]
        sorter.done(ranked[index])
    return arranged


def _predecessors(ranked: Sequence[Plugin]) -> dict[Plugin, list[Plugin]]:
    """For each plugin, those that must run before it. A name that takes no part in the run asks for nothing."""
    by_name = {plugin.name: plugin for plugin in ranked}
    earlier: dict[Plugin, list[Plugin]] = {plugin: [] for plugin in ranked}
    for first, second in itertools.pairwise(plugin for plugin in ranked if plugin.is_builtin):
        earlier[second].append(first)
    for plugin in ranked:
        described = plugin.description
        follows = [*described.after, *(name for name in described.requires if name not in described.before)]
        earlier[plugin] += [by_name[name] for name in follows if name in by_name]
        for name in described.before:
            if name in by_name:
                earlier[by_name[name]].append(plugin)
    return earlier

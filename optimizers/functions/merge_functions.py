"""Keep one of the internal functions that differ only in the names of their nodes and arguments.

Functions stay apart if a kernel in them remembers something between calls, as a seeded random op does. This runs
after simplification, which knows more about a function's arguments while it has fewer callers.

Before:
    x = Placeholder(dtype=float32)
    first = PartitionedCall(x, f=&f)
    y = PartitionedCall(first, f=&g)
    def f(a: float32):
        r = Tanh(a)
        return r
    def g(b: float32):
        s = Tanh(b)
        return s
After:
    x = Placeholder(dtype=float32)
    first = PartitionedCall(x, f=&g)
    y = PartitionedCall(first, f=&g)
    def g(b: float32):
        s = Tanh(b)
        return s
"""

from optihost import Effect, Family, Graph, Item, Preference


def optihost_optimize(graph: Graph, item: Item) -> None:
    library = graph.functions
    if len(library) < 2:
        return
    order = graph.order
    effects = graph.effects
    stateful = filter(effects.of, map(graph.node, order[effects.levels[order] != Effect.NONE].tolist()))
    unique = {function for node in stateful if (function := node.function) and (node.has_memory or not node.is_movable)}
    shared = [family for family in graph.call_graph.families() if _may_share(family, item)]
    firsts = library.equal(each.name for family in shared for each in family.functions if each not in unique)
    merged = library.redirect({name: first for name, first in firsts.items() if first != name}, rule="equal_function")
    library.remove(merged, rule="merged_function")


def _may_share(family: Family, item: Item) -> bool:
    # The gradient of a loop or a branch rewrites its functions under one fixed name, so two nodes cannot share them.
    needs_own_bodies = item.trainable or item.profile.wants(Preference.UNSHARED_BODIES)
    return all(call.kind == "call" for call in family.calls) or not needs_own_bodies

"""Replace calls by the bodies of their functions, where that does not make the model larger.

A function is inlined if it then leaves the library and its copies are no more than it and its calls were, or if it is
tiny. Side effects keep their order. If and While stay functional. These stay whole: recursive and generic functions,
those marked for XLA, tf.data or another implementation, those with unknown ops, and, in a model that can still be
trained, those with a gradient of their own. A function that holds a seeded random op is never copied twice. For a
reader that wants no calls, the marks for XLA go, and so does every function that can.

Before:
    x = Placeholder(dtype=float32)
    call = PartitionedCall(x, f=&f)
    y = Exp(call)
    def f(a: float32):
        r = Tanh(a)
        return r
After:
    x = Placeholder(dtype=float32)
    r = Tanh(x)
    y = Exp(r)
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from optihost import Array, Effect, Function, Graph, Inliner, InputError, Item, Node, Preference
from optihost.kernels import FORM, NONE, SCOPE

from ..reading.cpu import WITHOUT_XLA_MARKS
from ..reading.operands import SMALL_CONSTANT


@dataclass(frozen=True)
class Options:
    all: bool = False
    """Inline every call that can be, even if the model grows."""
    tiny: int = 1
    """Always inline a function of at most this many nodes, unless it holds weights or calls another."""
    max_nodes: int = 1_000_000
    """Refuse the model if `all`, `tiny` or the target would add more nodes than this."""


class _Bodies:
    """What each function holds, counted for all of them at once. Everything goes by `Function.scope`."""

    def __init__(self, graph: Graph) -> None:
        self._graph, scopes = graph, graph.tables.nodes[:, SCOPE]
        rows, constants = (rows[scopes[rows] != 0] for rows in (graph.rows(), graph.rows("Const")))
        self.sizes = self._count(rows)
        self.work = self.sizes - self._count(graph.rows("Identity", "NoOp"))
        self.constants = self._count(constants)
        self.calls = self._count([node.row for node in graph.call_graph.nodes])
        tensors = zip(constants, (graph.node(row).tensor for row in constants), strict=True)
        self.weights = self._count([row for row, tensor in tensors if tensor and tensor.stored_bytes > SMALL_CONSTANT])
        stateful = rows[graph.effects.levels[rows] != Effect.NONE]
        self.memories = self._count([row for row in stateful if graph.node(row).has_memory])
        forms = graph.tables.nodes[rows, FORM]
        examples = np.full(len(graph.tables.forms), NONE)
        examples[forms] = rows
        kinds = map(graph.node, examples[examples != NONE])
        overriding = [node.row for node in kinds if "_gradient_op_type" in node.attrs and not _is_call(node)]
        self.gradients = self._count(rows[np.isin(forms, graph.tables.nodes[overriding, FORM])])

    def _count(self, rows: Array | list[int]) -> Counter[int]:
        return Counter(dict(enumerate(np.bincount(self._graph.tables.nodes[rows, SCOPE]).tolist())))

    def is_tiny(self, scope: int, limit: int) -> bool:
        return self.work[scope] <= limit and not self.calls[scope] and not self.weights[scope]

    def shrinks(self, scope: int, calls: list[Node]) -> bool:
        """Whether copies for all calls are no more nodes than the function and those calls."""
        size, constants = self.work[scope], self.constants[scope]
        if self.weights[scope] or (self.calls[scope] and size > 1):
            return len(calls) == 1  # with more calls, its callees could no longer be inlined themselves
        hosts = len({call.function for call in calls})  # equal constants merge within each
        return (size - constants) * len(calls) + constants * hosts <= size + len(calls)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    library, wants_none = graph.functions, item.profile.wants(Preference.INLINED_CALLS)
    if not library or not any(map(_is_call, graph.call_graph.nodes)):
        return
    if wants_none:
        _unmark(graph)
    call_graph, companions, bodies, inliner = graph.call_graph, library.companions(), _Bodies(graph), Inliner(graph)
    users = {name: call_graph.callers(name) for name in library}
    needed = {name for others in companions.values() for name in others}
    candidates = [library[name] for name in call_graph.order if name not in call_graph.recursive]
    if item.trainable:
        candidates = [each for each in candidates if not companions[each.name] and not bodies.gradients[each.scope]]
    if options.all:
        movable = [each for each in candidates if any(map(inliner.can_inline, users[each.name]))]
        _check_growth(movable, bodies, users, options.max_nodes)
    elif wants_none:
        free = [each for each in candidates if each.name not in needed and not bodies.memories[each.scope]]
        movable = [each for each in free if all(map(inliner.can_inline, users[each.name]))]
        _check_growth(movable, bodies, users, options.max_nodes)
    gone, growth, waiting = set[str](), 0, dict[Node, str]()

    def inline_waiting() -> None:
        gone.difference_update(waiting[call] for call in inliner.inline_all(list(waiting)))
        waiting.clear()

    # Callers come first, so that each body is copied as it was, and straight to where it ends up.
    for function in candidates:
        name, scope = function.name, function.scope
        is_tiny = bodies.is_tiny(scope, options.tiny)
        if name in needed and not (is_tiny or options.all):
            continue  # a SavedModel's functions are large and must stay, so it pays not to read them
        named_by = [node for node in users[name] if not node.function or node.function.name not in gone]
        calls = list(filter(inliner.can_inline, named_by))
        disappears = len(calls) == len(named_by) and name not in needed
        if not calls or (bodies.memories[scope] and not (disappears and len(calls) == 1)):
            continue
        if not options.all and not (disappears and bodies.shrinks(scope, calls)):
            if not is_tiny and not (wants_none and disappears):
                continue
            growth = _checked(growth + (bodies.work[scope] - 1) * len(calls), options.max_nodes, name)
        if disappears:
            gone.add(name)
        if not bodies.calls[scope]:  # no later decision depends on its copies, so they can be made in a batch
            waiting.update(dict.fromkeys(calls, name))
            continue
        inline_waiting()
        for call in calls:
            if (copies := inliner.inline(call)) is None:
                gone.discard(name)
            for node in copies or ():
                for callee in dict.fromkeys(node.called_functions):
                    users.get(callee, []).append(node)
    inline_waiting()
    library.remove(gone, rule="inlined_function")


def _is_call(node: Node) -> bool:
    return (call := node.call) is not None and call.kind == "call"


def _unmark(graph: Graph) -> None:
    """Take off the marks that have XLA compile a function as a whole."""
    for node in graph.call_graph.nodes:
        if (call := node.call) and call.kind == "call" and (call.is_unit or call.callees[0].is_unit):
            with graph.edit("xla_mark", node) as edit:
                edit.change(node, attrs=WITHOUT_XLA_MARKS)
                edit.mark(call.callees[0], WITHOUT_XLA_MARKS)


def _check_growth(functions: list[Function], bodies: _Bodies, users: dict[str, list[Node]], limit: int) -> None:
    """Count before copying anything: calls that double at each level need more memory than there is."""
    copies: dict[Function | None, int] = {}
    growth = 0
    for function in functions:
        copies[function] = sum(copies.get(node.function, 1) for node in users[function.name] if _is_call(node))
        growth = _checked(growth + (copies[function] - 1) * max(bodies.sizes[function.scope], 1), limit, function.name)


def _checked(growth: int, limit: int, name: str) -> int:
    if growth > limit:
        raise InputError(
            f"inlining {name!r} would add more than {limit:,} nodes. "
            "Inline less, or raise the limit with --set inline_functions.max_nodes=N."
        )
    return growth

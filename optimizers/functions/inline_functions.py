"""Replace calls by the bodies of their functions, where that does not make the model larger.

A function is inlined if it then leaves the library and its copies are no more than it and its calls were, or if it is
tiny. Side effects keep their order. If and While stay functional. These stay whole: recursive and generic functions,
those marked for XLA, tf.data or another implementation, those with unknown ops, and, in a model that can still be
trained, those with a gradient of their own. A function that holds a seeded random op is never copied twice.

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

from dataclasses import dataclass

from optihost import Graph, InputError, Item, Node

from ..schedule import scheduled
from ._calls import PLAIN_CALLS, SMALL_CONSTANT, callees, callers_first, is_unit, users_by_function
from ._inlining import Body, Inliner


@dataclass(frozen=True)
class Options:
    all: bool = False
    """Inline every call that can be, even if the model grows."""
    tiny: int = 1
    """Always inline a function of at most this many nodes, unless it holds weights or calls another."""
    max_nodes: int = 1_000_000
    """Refuse the model if `all` or `tiny` would add more nodes than this."""


optihost_describe = scheduled(__name__, options=Options)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    library = graph.functions
    if not library:
        return
    users, companions = users_by_function(graph), library.companions()
    if not any(_is_call(node) for nodes in users.values() for node in nodes):
        return
    pinned = {name for others in companions.values() for name in others}
    order, recursive = callers_first(library.calls())
    candidates = [
        name
        for name in order
        if name not in recursive and any(map(_is_call, users[name])) and not (item.trainable and companions[name])
    ]
    if not options.all:
        # A SavedModel's functions are large and must stay, so it pays not to read them.
        candidates = [name for name in candidates if name not in pinned or library[name].size <= 4 * options.tiny]
    bodies = {name: body for name in candidates if _may_inline(body := Body(library[name]), item)}
    if options.all:
        _check_growth(bodies, users, options.max_nodes)
    inliner, gone, growth = Inliner(graph), set[str](), 0
    # Callers come first, so that each body is copied as it was, and straight to where it ends up.
    for name, body in bodies.items():
        named_by = [node for node in users[name] if not node.function or node.function.name not in gone]
        calls = [node for node in named_by if _is_call(node) and _is_open(node) and body.fits(node)]
        disappears = len(calls) == len(named_by) and name not in pinned
        if not calls or (body.has_memory and not (disappears and len(calls) == 1)):
            continue
        if not options.all and not (disappears and _shrinks(body, calls)):
            if not _is_tiny(body, options.tiny):
                continue
            growth += (_size(body) - 1) * len(calls)
            _check(growth, options.max_nodes, name)
        for call in calls:
            with graph.rewrite("inline_call", call) as allowed:
                disappears &= allowed
                for node in inliner.inline(call, body) if allowed else ():
                    for callee in dict.fromkeys(node.called_functions):
                        users.get(callee, []).append(node)
        if disappears:
            gone.add(name)
    library.remove(gone, rule="inlined_function")


def _is_call(node: Node) -> bool:
    return node.op in PLAIN_CALLS or node.op in node.graph.functions


def _is_open(call: Node) -> bool:
    """Whether a call, and the function that it is in, may be changed."""
    return bool(callees(call)) and not (call.function and is_unit(call.function))


def _may_inline(body: Body, item: Item) -> bool:
    if item.trainable and any("_gradient_op_type" in node.attrs and not _is_call(node) for node in body.nodes):
        return False
    return body.is_movable()


def _size(body: Body) -> int:
    return sum(node.op not in ("Identity", "NoOp") for node in body.nodes)


def _holds_weights(body: Body) -> bool:
    return any(node.tensor is not None and node.tensor.stored_bytes > SMALL_CONSTANT for node in body.nodes)


def _makes_calls(body: Body) -> bool:
    return any(node.called_functions for node in body.impure)


def _is_tiny(body: Body, limit: int) -> bool:
    return _size(body) <= limit and not _makes_calls(body) and not _holds_weights(body)


def _shrinks(body: Body, calls: list[Node]) -> bool:
    """Whether copies for all calls are no more nodes than the function and those calls."""
    if len(calls) == 1:
        return True
    size = _size(body)
    if _holds_weights(body) or (_makes_calls(body) and size > 1):
        return False  # with more calls, its callees could no longer be inlined themselves
    constants = sum(node.op == "Const" for node in body.nodes)
    scopes = len({call.function for call in calls})  # equal constants merge within each
    return (size - constants) * len(calls) + constants * scopes <= size + len(calls)


def _check_growth(bodies: dict[str, Body], users: dict[str, list[Node]], limit: int) -> None:
    """Count before copying anything: calls that double at each level need more memory than there is."""
    copies: dict[str, int] = {}
    growth = 0
    for name, body in bodies.items():
        hosts = [node.function for node in users[name] if _is_call(node)]
        copies[name] = sum(copies.get(host.name, 1) if host else 1 for host in hosts)
        growth += (copies[name] - 1) * max(len(body.nodes), 1)
        _check(growth, limit, name)


def _check(growth: int, limit: int, name: str) -> None:
    if growth > limit:
        raise InputError(
            f"inlining {name!r} would add more than {limit:,} nodes. "
            "Inline less, or raise the limit with --set inline_functions.max_nodes=N."
        )

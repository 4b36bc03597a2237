"""When each node of a graph with Switch and Merge runs.

A context stands for the runs in which a tensor is live. Contexts form a tree under ALWAYS: a Switch narrows one into
two, and a Merge or an Exit widens them again. Equal contexts are live together, and a child implies its parent.
"""

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import first_wait, is_fed, next_wait, traits_of
from optihost.kernels.tables import *

ALWAYS = 0

# For each node: its context, that of a Switch's first output, and the last context that it is the predicate of.
CONTEXT, OUTPUT_CONTEXT, _DECIDES = range(3)
# For each context. _BRANCH is NONE if nothing is known about it but that it implies its parent.
_PARENT, LEVEL, _BRANCH, _PREDICATE, _PREDICATE_PORT, _SIBLING = range(6)
MAX_STEPS = 64  # past this many levels a context is taken not to imply another, which keeps the time linear


@helper
def implies(contexts: Ints, inner: int, outer: int) -> bool:
    steps = contexts[inner, LEVEL] - contexts[outer, LEVEL]
    if outer == ALWAYS or not 0 < steps <= MAX_STEPS:
        return outer in (ALWAYS, inner)
    for _ in range(steps):
        inner = contexts[inner, _PARENT]
    return inner == outer


@helper
def _carried(t: Tables, state: Ints, edge: int) -> int:
    source, port = t.edges[edge, SOURCE], t.edges[edge, PORT]
    context: int = state[source, CONTEXT]
    if 0 <= port <= 1 and state[source, OUTPUT_CONTEXT]:
        context = state[source, OUTPUT_CONTEXT] + port
    return context


@helper
def _add(contexts: Ints, parent: int, branch: int) -> int:
    contexts[ALWAYS, _SIBLING] += 1  # the root has no sibling, and counts the others there
    new: int = contexts[ALWAYS, _SIBLING]
    contexts[new, _PARENT], contexts[new, LEVEL], contexts[new, _BRANCH] = parent, contexts[parent, LEVEL] + 1, branch
    return new


@helper
def _narrow(t: Tables, state: Ints, contexts: Ints, switch: int) -> int:
    """The context of a Switch's first output. That of its second is the next."""
    edge = t.nodes[switch, FIRST_INPUT] + 1
    predicate, port, parent = t.edges[edge, SOURCE], t.edges[edge, PORT], state[switch, CONTEXT]
    known: int = state[predicate, _DECIDES]
    for _ in range(MAX_STEPS):
        if known and contexts[known, _PARENT] == parent and contexts[known, _PREDICATE_PORT] == port:
            return known
        known = contexts[known, _SIBLING] if known else 0
    for branch in range(2):
        known = _add(contexts, parent, branch)
        contexts[known, _PREDICATE], contexts[known, _PREDICATE_PORT] = predicate, port
    contexts[known - 1, _SIBLING], state[predicate, _DECIDES] = state[predicate, _DECIDES], known - 1
    return known - 1


@helper
def _merged(t: Tables, state: Ints, contexts: Ints, merge: int) -> int:
    first = t.nodes[merge, FIRST_INPUT]
    if t.nodes[merge, INPUTS] == 2:
        one, other = _carried(t, state, first), _carried(t, state, first + 1)
        if traits_of(t, t.edges[first + 1, SOURCE]) & NEXT_ITERATION:
            return one
        if traits_of(t, t.edges[first, SOURCE]) & NEXT_ITERATION:
            return other
        if abs(one - other) == 1 and contexts[max(one, other), _BRANCH] == 1:
            parent: int = contexts[one, _PARENT]
            return parent
    return _add(contexts, ALWAYS, NONE)


@helper
def _is_once(t: Tables, node: int) -> bool:
    """Whether a node's output is there for one iteration only, which its context does not say."""
    traits = traits_of(t, node)
    return traits & NEXT_ITERATION != 0 or traits & (ENTER | MERGEABLE) == ENTER


@helper
def _is_trigger(t: Tables, node: int) -> bool:
    return traits_of(t, node) & ROUTES != 0 and t.nodes[node, INPUTS] == 0


@helper
def _joined(t: Tables, state: Ints, contexts: Ints, node: int, edge: int) -> int:
    """The context in which a node's inputs, from `edge` on, are all live."""
    context, is_exact = ALWAYS, True
    while edge != NONE:
        given, source = _carried(t, state, edge), t.edges[edge, SOURCE]
        is_many_way = traits_of(t, source) & SWITCH != 0 and not state[source, OUTPUT_CONTEXT]
        if is_many_way or _is_once(t, source):
            is_exact = False
        if implies(contexts, given, context):
            context = given
        elif not implies(contexts, context, given):
            is_exact = False
        edge = next_wait(t, node, edge)
    return context if is_exact else _add(contexts, context, NONE)


@helper
def _called(t: Tables, state: Ints, contexts: Ints, call: int, context: int) -> int:
    """TensorFlow may inline a call. A result is then live without the data inputs that it does not need."""
    by_control = _joined(t, state, contexts, call, t.nodes[call, FIRST_CONTROL])
    first = t.nodes[call, FIRST_INPUT]
    for edge in range(first, first + t.nodes[call, INPUTS]):
        if context != by_control and context != _carried(t, state, edge):
            return _add(contexts, by_control, NONE)
    return context


@kernel
def find_contexts(t: Tables, order: Ints, two_way: Ints, state: Ints, contexts: Ints) -> None:
    """Fill `state` and `contexts`, which start as zeros. `two_way` is set for the Switches with a boolean predicate."""
    contexts[ALWAYS, _BRANCH] = NONE
    for node in order:
        traits = traits_of(t, node)
        if not t.nodes[node, FLAGS] & GUARDED:
            continue
        if t.nodes[node, FED] or traits & COMMUNICATES or _is_trigger(t, node):
            context = _add(contexts, ALWAYS, NONE)
        elif traits & MERGE:
            context = _merged(t, state, contexts, node)
        else:
            context = _joined(t, state, contexts, node, first_wait(t, node))
            if traits & CALLS:
                context = _called(t, state, contexts, node, context)
            if traits & EXIT:
                leaves = (
                    contexts[context, _BRANCH] == 0 and traits_of(t, contexts[context, _PREDICATE]) & ~SHARES == ROUTES
                )
                context = contexts[context, _PARENT] if leaves else _add(contexts, ALWAYS, NONE)
        state[node, CONTEXT] = context
        if two_way[node] and not t.nodes[node, FED] and t.nodes[node, INPUTS] == 2:
            state[node, OUTPUT_CONTEXT] = _narrow(t, state, contexts, node)


@kernel
def spread_downstream(t: Tables, order: Ints, levels: Ints, stack: Ints) -> None:
    """Raise each node's level to the highest upstream of it, around loops too. `stack` is scratch as long as `order`."""
    for root in order:
        level, stack[0] = levels[root], root
        depth = 1 if level else 0
        while depth:
            depth -= 1
            node = stack[depth]
            edge = t.nodes[node, FIRST_USE]
            while edge != NONE:
                user, port = t.edges[edge, TARGET], t.edges[edge, PORT]
                if port >= CONTROL and levels[user] < level and not is_fed(t, node, port):
                    levels[user], stack[depth] = level, user
                    depth += 1
                edge = t.edges[edge, NEXT_USE]


@kernel
def find_idle(t: Tables, rows: Ints, state: Ints, contexts: Ints, effects: Ints, idle: Ints) -> int:
    """List in `idle` the control edges into `rows` that neither order an effect nor decide whether a node runs.

    `effects` is zero for each node that has only computing upstream of it. Returns the number of edges.
    """
    nodes, count = t.nodes, 0
    for node in rows:
        if traits_of(t, node) & MERGE or nodes[node, FLAGS] & OPAQUE or _is_trigger(t, node):
            continue
        by_data, first = ALWAYS, nodes[node, FIRST_INPUT]
        inputs = 0 if traits_of(t, node) & CALLS else nodes[node, INPUTS]  # they hold back only a part of a call
        for edge in range(first, first + inputs):
            if contexts[_carried(t, state, edge), LEVEL] > contexts[by_data, LEVEL]:
                by_data = _carried(t, state, edge)
        # The control input of the narrowest context stays if the node needs it to be dead, or to be in its loop.
        pivot = edge = nodes[node, FIRST_CONTROL]
        while edge != NONE:
            if contexts[_carried(t, state, edge), LEVEL] > contexts[_carried(t, state, pivot), LEVEL]:
                pivot = edge
            edge = t.edges[edge, NEXT]
        by_pivot = _carried(t, state, pivot)
        if implies(contexts, by_data, by_pivot) and (inputs or not nodes[node, DEPTH]):
            pivot = NONE
        edge = nodes[node, FIRST_CONTROL]
        while edge != NONE:
            source, given = t.edges[edge, SOURCE], _carried(t, state, edge)
            is_implied = implies(contexts, by_data, given) or implies(contexts, by_pivot, given)
            if edge != pivot and is_implied and not effects[source] and not _is_once(t, source):
                idle[count] = edge
                count += 1
            edge = t.edges[edge, NEXT]
    return count

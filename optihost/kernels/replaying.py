"""Sweeps a graph with rules, by doing again what they did at earlier nodes.

A *trace* is one recorded try of a rule: all that it read, as a tree of *slots* from the root up, and what came of it. This
kernel visits nodes in the same order as patterns/sweep.py, and stops for Python only where no trace fits.
"""

from typing import NamedTuple

from optihost.kernels.building import Recipes, build_in_place, has_room, is_plain_root
from optihost.kernels.editing import DONE, bypass, collect_released
from optihost.kernels.jit import helper, kernel
from optihost.kernels.memo import INFERRED_FORM, OUTCOME, QUESTION
from optihost.kernels.prefilter import mark_matches
from optihost.kernels.tables import *


class Sweep(NamedTuple):
    pending: Ints  # a stack of nodes
    hits: Ints  # for each of those, the rules that are still to be tried
    marks: Ints  # a row for each node
    users: Ints  # of the node that has just been rewritten, in order
    log: Ints  # a row for each replay that Python has not yet counted
    counts: Ints


class Traces(NamedTuple):
    latest: Ints  # for each rule, its last trace or NONE
    traces: Ints
    slots: Ints
    results: Ints  # for each step of the recipes: its tensor, and what inference made of it
    own: Ints  # lists of entries, each with the tensors that one node has for a trace


MAX_FOLLOW_UPS = 8
"""How many users of a rewritten node are tried at once, and how often one node is. Any more wait for the next round."""
WIDE = 32
"""A user with more inputs is tried again once, at the end, and not each time that one of them is rewritten."""

# counts
HEIGHT = 0  # of the stack
FLOOR, TURN = 1, 2  # a turn is a node from below the FLOOR, with all that follows from it
FIRED = 3  # the trace whose rewrite has yet to be cleared up after, or NONE
USER_COUNT = 4  # NONE unless the top node has just been rewritten
UNFILTERED = 5  # from where on the stack lacks its hits, or NONE
LOGGED, POSTPONED_COUNT, ASKED_RULE = range(6, 9)
ALLOWED = 9  # how many more rewrites may be made
FACTS_HOLD = 10
SWEEP_COUNTS = 11

# marks
LAST_TURN, REWRITES = range(2)
POSTPONED = 2  # its place among the wide users, from 1
HISTORY = 3  # a number for the rules that must not fire there
FIRST_ENTRY = 4  # in `own`, or 0
MARK_COLUMNS = 5
UNREAD, NO_HISTORY = range(2)

# log. After these columns come the nodes of the trace's slots
LOGGED_TRACE, LOGGED_FIRST_NEW = range(2)
LOG_COLUMNS = 2

# traces
EARLIER_TRACE, FIRST_SLOT, SLOTS, OLD_HISTORY, READS_FACTS = range(5)
ONLY_FIRST = 5  # whether Python must look at a root that has been rewritten before
ACTION = 6
FIRST_STEP, STEPS, WRAPS = range(7, 10)
BYPASS_SLOT, BYPASS_PORT, CHANGES_VALUES = range(10, 13)
NEW_HISTORY = 13  # for a rewrite that does not shrink the graph. NONE if it builds only constants
GROWTH = 14  # it shrinks the graph if more than this many of the root's inputs go
HAS_OWN_TENSORS = 15  # whether it fits only the nodes that have an entry for it
TRACE_COLUMNS = 16
DECLINE, BYPASS, BUILD = range(3)

# slots
PARENT, INPUT, SLOT_PORT = range(3)  # the edge that leads to it
SAME_AS = 3  # the first slot that has this node
SLOT_FORM, SLOT_FLAGS, SLOT_FED, SLOT_INPUTS = range(4, 8)
SLOT_USES, MOST_USES = 8, 9  # any more uses count as MOST_USES
SLOT_TENSOR = 10  # a row, NONE, ANY_TENSOR or OWN_TENSOR
SLOT_OUTCOME = 11  # NONE if its facts were not read
MAY_GO = 12  # whether it counts against GROWTH
SLOT_COLUMNS = 13
ANY_TENSOR, OWN_TENSOR = -2, -3
COMPARED_FLAGS = KEPT | FETCHED | ARGUMENT | SEALED | MALFORMED | OPAQUE | GUARDED

# results
RESULT_TENSOR, RESULT_OUTCOME, RESULT_QUESTION = range(3)
RESULT_COLUMNS = 3

# An entry in `own`. After these words comes a tensor for each slot, and then one for each step
NEXT_ENTRY, ENTRY_TRACE = range(2)
ENTRY_HEAD = 2

# Why a sweep stopped.
FINISHED, ASKS, NEEDS_ROOM, NEEDS_NUMBERS, NEEDS_EDGES_TO_COLLECT = range(5)


@helper
def _entry_of(s: Sweep, known: Traces, trace: int, node: int) -> int:
    entry: int = s.marks[node, FIRST_ENTRY] if known.traces[trace, HAS_OWN_TENSORS] else 0
    while entry and known.own[entry + ENTRY_TRACE] != trace:
        entry = known.own[entry + NEXT_ENTRY]
    return entry


@helper
def _fits(t: Tables, s: Sweep, known: Traces, trace: int, state: Ints, found: Ints) -> bool:
    """Whether a trace's slots describe the root in `found[0]`. If so, `found` has the node of each."""
    nodes, slots, node, entry = t.nodes, known.slots, found[0], _entry_of(s, known, trace, found[0])
    if known.traces[trace, HAS_OWN_TENSORS] and not entry:
        return False
    t.counts[STAMP] += 1
    for index in range(known.traces[trace, SLOTS]):
        slot = known.traces[trace, FIRST_SLOT] + index
        if index:
            edge = nodes[found[slots[slot, PARENT]], FIRST_INPUT] + slots[slot, INPUT]
            found[index] = node = t.edges[edge, SOURCE]
            if t.edges[edge, PORT] != slots[slot, SLOT_PORT]:
                return False
        if nodes[node, MARK] != t.counts[STAMP]:
            nodes[node, MARK], nodes[node, VIA] = t.counts[STAMP], index
        form, tensor, outcome = nodes[node, FORM], nodes[node, TENSOR], slots[slot, SLOT_OUTCOME]
        wanted = known.own[entry + ENTRY_HEAD + index] if entry else slots[slot, SLOT_TENSOR]
        if (
            form != slots[slot, SLOT_FORM]
            or nodes[node, VIA] != slots[slot, SAME_AS]
            or nodes[node, FLAGS] & COMPARED_FLAGS != slots[slot, SLOT_FLAGS]
            or nodes[node, FED] != slots[slot, SLOT_FED]
            or nodes[node, INPUTS] != slots[slot, SLOT_INPUTS]
            or min(nodes[node, USES], slots[slot, MOST_USES]) != slots[slot, SLOT_USES]
            or (tensor == NONE if wanted == ANY_TENSOR else tensor != wanted)
            or (outcome != NONE and (state[node, INFERRED_FORM] != form or state[node, OUTCOME] != outcome))
        ):
            return False
    return True


@helper
def _find_trace(t: Tables, s: Sweep, known: Traces, rule: int, state: Ints, found: Ints) -> int:
    traces = known.traces
    trace: int = known.latest[rule]
    while trace != NONE:
        is_open = traces[trace, OLD_HISTORY] == s.marks[found[0], HISTORY]
        is_open = is_open and traces[trace, READS_FACTS] <= s.counts[FACTS_HOLD]
        if is_open and _fits(t, s, known, trace, state, found):
            break
        trace = traces[trace, EARLIER_TRACE]
    return trace


@helper
def _list_users(t: Tables, node: int, users: Ints) -> int:
    """Sort a node's users into `users`, if they are few. Returns their number."""
    count, edge = 0, t.nodes[node, FIRST_USE] if t.nodes[node, USES] <= MAX_FOLLOW_UPS else NONE
    while edge != NONE:
        user, at = t.edges[edge, TARGET], 0
        while at < count and t.nodes[users[at], RANK] < t.nodes[user, RANK]:
            at += 1
        if t.edges[edge, PORT] >= 0 and (at == count or users[at] != user):
            for later in range(count - at):
                users[count - later] = users[count - later - 1]
            users[at] = user
            count += 1
        edge = t.edges[edge, NEXT_USE]
    return count


@helper
def _fire(t: Tables, s: Sweep, known: Traces, r: Recipes, trace: int, state: Ints, control_edges: Ints) -> bool:
    """Make a trace's rewrite at the nodes in `found`, unless it takes the editor."""
    nodes, traces, counts, root = t.nodes, known.traces, s.counts, r.found[0]
    if not counts[ALLOWED] or not is_plain_root(t, root) or (traces[trace, ONLY_FIRST] and s.marks[root, LAST_TURN]):
        return False
    users, first_new, first_string = _list_users(t, root, s.users), t.counts[NODE_COUNT], t.counts[STRING_COUNT]
    first, steps, result = traces[trace, FIRST_STEP], traces[trace, STEPS], root
    entry = _entry_of(s, known, trace, root)
    for index in range(steps):
        own = entry + ENTRY_HEAD + traces[trace, SLOTS] + index
        r.tensors[index] = known.own[own] if entry else known.results[first + index, RESULT_TENSOR]
    if traces[trace, ACTION] == BYPASS:
        result = r.found[traces[trace, BYPASS_SLOT]]
        if bypass(t, root, result, traces[trace, BYPASS_PORT], control_edges) != DONE:
            return False
    elif not build_in_place(t, r, first, steps, traces[trace, SLOTS], traces[trace, WRAPS]):
        return False
    for index in range(steps):
        node = first_new + index
        s.marks[node, HISTORY] = NO_HISTORY if nodes[node, NAME] >= first_string else UNREAD
        if nodes[node, FLAGS] & DEAD:  # the root has become this one
            node = root
        if known.results[first + index, RESULT_OUTCOME] != NONE and state[node, INFERRED_FORM] != nodes[node, FORM]:
            state[node, OUTCOME] = known.results[first + index, RESULT_OUTCOME]
            state[node, QUESTION] = known.results[first + index, RESULT_QUESTION]
            state[node, INFERRED_FORM] = nodes[node, FORM]
    if traces[trace, CHANGES_VALUES]:
        nodes[root, FLAGS] |= STALE
        nodes[result, FLAGS] |= STALE
        counts[FACTS_HOLD] = 0
    counts[FIRED], counts[USER_COUNT], counts[ALLOWED] = trace, users, counts[ALLOWED] - 1
    return True


@helper
def _write_history(t: Tables, s: Sweep, known: Traces, trace: int, found: Ints) -> None:
    """Keep a rule that has not made the graph smaller from its own result."""
    traces, growth, entry = known.traces, known.traces[trace, GROWTH], s.counts[LOGGED] - 1
    for index in range(traces[trace, SLOTS]):
        if known.slots[traces[trace, FIRST_SLOT] + index, MAY_GO] and t.nodes[found[index], FLAGS] & DEAD:
            growth -= 1
    history = traces[trace, OLD_HISTORY] if growth < 0 else traces[trace, NEW_HISTORY]
    if traces[trace, NEW_HISTORY] != NONE and history != NO_HISTORY:
        s.marks[found[0], HISTORY] = history
        for node in range(s.log[entry, LOGGED_FIRST_NEW], t.counts[NODE_COUNT]):
            if t.nodes[node, TENSOR] == NONE:
                s.marks[node, HISTORY] = history


@helper
def _push_follow_ups(t: Tables, s: Sweep) -> None:
    """Put the users of the rewritten top node under it."""
    counts, marks, users = s.counts, s.marks, s.counts[USER_COUNT]
    height = counts[UNFILTERED] = counts[HEIGHT] - 1
    node = s.pending[height]
    marks[node, REWRITES] = marks[node, REWRITES] + 1 if marks[node, LAST_TURN] == counts[TURN] else 1
    marks[node, LAST_TURN] = counts[TURN]
    for index in range(users):
        if t.nodes[s.users[index], INPUTS] > WIDE and not marks[s.users[index], POSTPONED]:
            counts[POSTPONED_COUNT] += 1
            marks[s.users[index], POSTPONED] = counts[POSTPONED_COUNT]
    for index in range(users + 1):
        each = s.users[users - 1 - index] if index < users else node
        if not t.nodes[each, FLAGS] & DEAD and (index == users or not marks[each, POSTPONED]):
            s.pending[height] = each
            height += 1
    counts[HEIGHT], counts[USER_COUNT] = height, NONE


@helper
def _next_rule(t: Tables, s: Sweep, top: int, rules: int) -> int:
    node = s.pending[top]
    is_spent = s.marks[node, LAST_TURN] == s.counts[TURN] and s.marks[node, REWRITES] == MAX_FOLLOW_UPS
    if not is_spent and not t.nodes[node, FLAGS] & DEAD:
        for rule in range(rules):
            if s.hits[top, rule]:
                return rule
    return NONE


@kernel
def replay(
    t: Tables,
    s: Sweep,
    known: Traces,
    r: Recipes,
    state: Ints,
    control_edges: Ints,
    suits: Ints,
    starts: Ints,
    programs: Ints,
    numbers: Ints,
    steps: Ints,
    matched: Ints,
) -> int:
    """Go on until the stack is empty, or Python is needed. For ASKS, it is to try the ASKED_RULE at the top node.

    `state` is inference's, with a row for each row of the node table. The last six arguments are the prefilter's.
    """
    counts, rules = s.counts, len(known.latest)
    while True:
        if counts[FIRED] != NONE:
            if collect_released(t, control_edges) != DONE:
                return NEEDS_EDGES_TO_COLLECT
            _write_history(t, s, known, counts[FIRED], r.found)
            counts[FIRED] = NONE
        if counts[USER_COUNT] != NONE:
            _push_follow_ups(t, s)
        if counts[UNFILTERED] != NONE:
            first, last = counts[UNFILTERED], counts[HEIGHT]
            for index in range(first, last):
                for rule in range(rules):
                    s.hits[index, rule] = 0
            if mark_matches(t, s.pending, first, last, s.hits, suits, starts, programs, numbers, steps, matched):
                return NEEDS_NUMBERS
            counts[UNFILTERED] = NONE
        top = counts[HEIGHT] - 1
        if top < 0:
            return FINISHED
        if top < counts[FLOOR]:
            counts[FLOOR], counts[TURN] = top, counts[TURN] + 1
        rule = _next_rule(t, s, top, rules)
        if rule == NONE:
            counts[HEIGHT] = top
            continue
        if not has_room(t) or counts[LOGGED] == len(s.log) or top + MAX_FOLLOW_UPS >= len(s.pending):
            return NEEDS_ROOM
        r.found[0], s.hits[top, rule], counts[ASKED_RULE] = s.pending[top], 0, rule
        trace = _find_trace(t, s, known, rule, state, r.found)
        if trace == NONE:
            return ASKS
        entry = counts[LOGGED]
        s.log[entry, LOGGED_TRACE], s.log[entry, LOGGED_FIRST_NEW] = trace, t.counts[NODE_COUNT]
        for index in range(known.traces[trace, SLOTS]):
            s.log[entry, LOG_COLUMNS + index] = r.found[index]
        if known.traces[trace, ACTION] != DECLINE and not _fire(t, s, known, r, trace, state, control_edges):
            return ASKS
        counts[LOGGED] += 1

"""Builds nodes from a recipe, and turns an old node into the last of them, just as the builder and the editor do.

Only the plain case is here. Where a control edge, a colocation or a taken name needs care, nothing is changed, and the
caller goes to the editor.
"""

from typing import NamedTuple

from optihost.kernels.dependencies import SEARCH_EDGES, begin_search, covers, matters, note, search
from optihost.kernels.editing import clear_inputs, count_uses, disconnect
from optihost.kernels.jit import helper
from optihost.kernels.links import attach, detach, is_pure, named, new_edge, new_node, traits_of
from optihost.kernels.order import derive
from optihost.kernels.strings import copy_bytes, intern
from optihost.kernels.tables import *


class Recipes(NamedTuple):
    steps: Ints  # a row for each node to build. A recipe is a run of them
    operands: Ints  # a row for each of their inputs
    found: Ints  # for the edit in hand: the root, the other old nodes that the recipe names, and then the new ones
    tensors: Ints  # for the edit in hand: the tensor of each step, or NONE
    going: Ints  # scratch


# steps
NEW_FORM, FIRST_OPERAND, OPERANDS = range(3)
SUFFIX = 3  # a string: what its name adds to the root's
IS_NUMBERED = 4  # whether that ends in a number, because an earlier step has the same op
COPY_OF = 5  # a place in `found`, whose device it takes. Else NONE
COPIES_REST = 6
STEP_COLUMNS = 7

# operands
PLACE, OUTPUT = range(2)  # a place in `found`, and a port
OPERAND_COLUMNS = 2

MAX_STEPS, MAX_OPERANDS = 32, 128
"""In one recipe."""
MAX_PREFIX = 200
"""How much of a root's name the builder keeps."""
NAME_BYTES = 2 * MAX_PREFIX


@helper
def has_room(t: Tables) -> bool:
    """For any one recipe."""
    return bool(
        t.counts[NODE_COUNT] + MAX_STEPS <= len(t.nodes)
        and t.counts[EDGE_COUNT] + 2 * MAX_OPERANDS <= len(t.edges)
        and t.counts[STRING_COUNT] + MAX_STEPS <= len(t.strings)
        and t.counts[POOL_COUNT] + MAX_STEPS * NAME_BYTES <= len(t.pool)
    )


@helper
def is_plain_root(t: Tables, node: int) -> bool:
    nodes = t.nodes
    if nodes[node, FLAGS] & (DEAD | KEPT | OPAQUE | ARGUMENT | RESULT) or nodes[node, FORWARD] != NONE:
        return False
    is_single = t.forms[nodes[node, FORM], OUTPUT_COUNT] == 1
    return bool(is_single and nodes[node, USES] and traits_of(t, node) & (PURE | ROUTES | CALLS) == PURE)


@helper
def _name_after(t: Tables, root: int, suffix: int, is_numbered: int) -> int:
    """A name for a new node, or NONE if the builder might choose another."""
    strings, at, count = t.strings, t.counts[POOL_COUNT], t.counts[STRING_COUNT]
    size = strings[t.nodes[root, NAME], SIZE]
    copy_bytes(t.pool, at, t.pool, strings[t.nodes[root, NAME], START], size)
    copy_bytes(t.pool, at + size, t.pool, strings[suffix, START], strings[suffix, SIZE])
    name = intern(t, t.pool, at, at + size + strings[suffix, SIZE], t.nodes[root, SCOPE])
    return NONE if name < count and (is_numbered or named(t, name) != NONE) else name


@helper
def _add(t: Tables, r: Recipes, step: int, tensor: int) -> int:
    nodes, steps, root = t.nodes, r.steps, r.found[0]
    name = _name_after(t, root, steps[step, SUFFIX], steps[step, IS_NUMBERED])
    if name == NONE or (nodes[root, DEPTH] and not steps[step, OPERANDS]):  # in a v1 loop it would need a pivot
        return NONE
    node = new_node(t, name, steps[step, NEW_FORM], nodes[root, SCOPE])
    nodes[node, TENSOR], nodes[node, DEVICE] = tensor, nodes[root, DEVICE]
    if steps[step, OPERANDS]:
        nodes[node, FIRST_INPUT], nodes[node, INPUTS] = t.counts[EDGE_COUNT], steps[step, OPERANDS]
    for operand in range(steps[step, FIRST_OPERAND], steps[step, FIRST_OPERAND] + steps[step, OPERANDS]):
        port = r.operands[operand, OUTPUT]
        attach(t, new_edge(t, node, port, NONE), r.found[r.operands[operand, PLACE]], port)
    if steps[step, COPY_OF] != NONE:
        original = r.found[steps[step, COPY_OF]]
        if nodes[original, DEVICE] != EMPTY:
            nodes[node, DEVICE] = nodes[original, DEVICE]
        if steps[step, COPIES_REST]:
            nodes[node, REST] = nodes[original, REST]
    derive(t, node)
    return node


@helper
def _needs_no_control(t: Tables, root: int, result: int, going: Ints) -> bool:
    """Whether `result` runs after all that matters behind `root`, and behind the pure nodes that go with it."""
    nodes, edges = t.nodes, t.edges
    if not nodes[root, FLAGS] & GUARDED:
        return not nodes[result, FLAGS] & GUARDED
    begin_search(t)
    for edge in range(nodes[result, FIRST_INPUT], nodes[result, FIRST_INPUT] + nodes[result, INPUTS]):
        note(t, edges[edge, SOURCE], edges[edge, PORT])
    search(t, SEARCH_EDGES)
    going[0], index, count = root, 0, 1
    while index < count:
        node = going[index]
        index += 1
        if nodes[node, FIRST_CONTROL] != NONE:
            return False
        for edge in range(nodes[node, FIRST_INPUT], nodes[node, FIRST_INPUT] + nodes[node, INPUTS]):
            source = edges[edge, SOURCE]
            if matters(t, edge) and not covers(t, source, edges[edge, PORT]):
                is_last = nodes[source, FIRST_USE] == edge and edges[edge, NEXT_USE] == NONE
                if not is_last or not is_pure(t, source) or nodes[source, FLAGS] & KEPT or count == len(going):
                    return False
                going[count] = source
                count += 1
    return count == 1 or not count_uses(t, root, CONTROL, 1)


@helper
def _absorb(t: Tables, root: int, result: int) -> None:
    nodes, edges = t.nodes, t.edges
    if t.forms[nodes[root, FORM], OP] != t.forms[nodes[result, FORM], OP]:
        nodes[root, REST] = EMPTY
    nodes[root, FORM], nodes[root, TENSOR] = nodes[result, FORM], nodes[result, TENSOR]
    nodes[root, DEVICE] = nodes[result, DEVICE]
    clear_inputs(t, root)
    nodes[root, FIRST_INPUT], nodes[root, INPUTS] = t.counts[EDGE_COUNT], nodes[result, INPUTS]
    for edge in range(nodes[result, FIRST_INPUT], nodes[result, FIRST_INPUT] + nodes[result, INPUTS]):
        attach(t, new_edge(t, root, edges[edge, PORT], NONE), edges[edge, SOURCE], edges[edge, PORT])
    derive(t, root)
    disconnect(t, result)


@helper
def build_in_place(t: Tables, r: Recipes, first: int, count: int, old: int, wraps: int) -> bool:
    """Follow `count` steps from `first` on, for the `old` nodes in `found`. The caller then collects what is unused.

    If the recipe `wraps` the root, its last step is a copy of that, which the others come to read in its place.
    """
    root, first_edge, built = r.found[0], t.counts[EDGE_COUNT], 0
    if t.nodes[root, FIRST_COLOCATION] != NONE or t.strings[t.nodes[root, NAME], SIZE] > MAX_PREFIX:
        return False
    while built < count:
        r.found[old + built] = _add(t, r, first + built, r.tensors[built])
        if r.found[old + built] == NONE:
            break
        built += 1
    if built == count:
        for edge in range(first_edge, t.counts[EDGE_COUNT]):
            if t.edges[edge, SOURCE] == root:
                detach(t, edge)
                attach(t, edge, r.found[old + count - 1], 0)
        result = r.found[old + count - 1 - wraps]
        if _needs_no_control(t, root, result, r.going):
            _absorb(t, root, result)
            return True
    for index in range(built):
        disconnect(t, r.found[old + built - 1 - index])
    return False

"""What a plugin's kernel may read and ask for in `Graph.run_kernel`, and the kernel that carries its requests out.

A *value* is what `input_of` has returned, or `add_node` or `add_number` since the last `replace`. Compiled code checks no
index, so these helpers take any integer, and answer NONE or NaN for one that is no node or no input.
"""

import math
import zlib
from typing import NamedTuple

from optihost.kernels.building import Recipes, build_in_place, has_room, is_plain_root
from optihost.kernels.dependencies import SEARCH_EDGES, begin_search, covers, expect, search
from optihost.kernels.editing import DONE, bypass, collect_released
from optihost.kernels.jit import helper, kernel
from optihost.kernels.tables import *


class Batch(NamedTuple):
    """What a kernel needs besides the tables to read ops, attributes and constants, and to ask for nodes. Pass it on."""

    ops: Ints  # for each form, its op's code or NONE
    attribute_spans: Ints  # for each attribute of a form, its code and a span of `elements`
    first_attributes: Ints  # for each form, its first row there
    constants: Ints  # for each tensor, its rank or NONE, and a span of `elements`
    elements: Ints
    requests: Ints
    numbers: Ints  # one for each request
    counts: Ints  # of the requests, also of those that did not fit


# attribute_spans and constants
KEY, FIRST_ELEMENT, ELEMENTS = range(3)

# requests. WHAT is an op's code, or one of the kinds below
WHAT, FIRST_VALUE = range(2)
REQUEST_COLUMNS = 5
A_NUMBER, AN_ATTRIBUTE, A_REPLACEMENT = -2, -3, -4
FIRST_NEW = -2  # the value of request n is this less n
FIRST_OLD = 1 << 30  # the value of an input is this plus its edge, so that a node's row cannot pass for a value

# plans: what `follow_plans` does for each replacement. After these columns come its old nodes, the root first
GROUP, PLAN_COLUMNS = 0, 1
# groups
FIRST_STEP, STEPS, OLD_NODES, FIRST_PORT_ROW = range(4)
GROUP_COLUMNS = 4

NAMES: dict[int, str] = {}
"""What `code_of` has been asked about."""
_UNKNOWN = math.nan


def code_of(name: str) -> int:
    """The number by which a kernel names an op, an attribute, or an attribute's text. Keep it in a global."""
    code = zlib.crc32(name.encode()) >> 1
    if NAMES.setdefault(code, name) != name:
        raise ValueError(f"{name!r} would get the same code as {NAMES[code]!r}")
    return code


@helper
def _is_node(t: Tables, node: int) -> bool:
    return bool(0 <= node < t.counts[NODE_COUNT])


@helper
def op_of(t: Tables, batch: Batch, node: int) -> int:
    """The code of a node's op. NONE for an opaque node, and for an op that `code_of` has not been given."""
    code: int = NONE if not _is_node(t, node) or t.nodes[node, FLAGS] & OPAQUE else batch.ops[t.nodes[node, FORM]]
    return code


@helper
def input_of(t: Tables, node: int, index: int) -> int:
    """The value that a node reads at a position. NONE if it has no such input."""
    if not _is_node(t, node) or not 0 <= index < t.nodes[node, INPUTS]:
        return NONE
    value: int = FIRST_OLD + t.nodes[node, FIRST_INPUT] + index
    return value


@helper
def node_of(t: Tables, value: int) -> int:
    """The node that gives an input. NONE for any other value."""
    node: int = t.edges[value - FIRST_OLD, SOURCE] if 0 <= value - FIRST_OLD < t.counts[EDGE_COUNT] else NONE
    return node


@helper
def is_same(t: Tables, one: int, other: int) -> bool:
    """Whether two inputs are the same output of the same node."""
    if node_of(t, one) == NONE or node_of(t, one) != node_of(t, other):
        return False
    return bool(t.edges[one - FIRST_OLD, PORT] == t.edges[other - FIRST_OLD, PORT])


@helper
def constant_rank(t: Tables, batch: Batch, value: int) -> int:
    """The rank of an input that is a constant of at most 32 real numbers or bools, and cannot be fed. Else NONE."""
    node = node_of(t, value)
    if node == NONE or t.nodes[node, TENSOR] == NONE or t.nodes[node, FLAGS] & OPAQUE:
        return NONE
    rank: int = batch.constants[t.nodes[node, TENSOR], KEY]
    return rank


@helper
def constant_element(t: Tables, batch: Batch, value: int, index: int) -> float:
    """An element of such a constant, in row-major order. NaN past its end, and for any other input."""
    if constant_rank(t, batch, value) == NONE:
        return _UNKNOWN
    tensor = t.nodes[node_of(t, value), TENSOR]
    if not 0 <= index < batch.constants[tensor, ELEMENTS]:
        return _UNKNOWN
    element: float = batch.elements[batch.constants[tensor, FIRST_ELEMENT] + index]
    return element


@helper
def attribute_of(t: Tables, batch: Batch, node: int, name: int, index: int = 0) -> float:
    """A node's attribute, or an element of a list: a number, a bool, a `DType`, or the code of a text. Else NaN."""
    if not _is_node(t, node):
        return _UNKNOWN
    spans, form = batch.attribute_spans, t.nodes[node, FORM]
    for row in range(batch.first_attributes[form], batch.first_attributes[form + 1]):
        if spans[row, KEY] == name and 0 <= index < spans[row, ELEMENTS]:
            element: float = batch.elements[spans[row, FIRST_ELEMENT] + index]
            return element
    return _UNKNOWN


@helper
def _ask(batch: Batch, what: int, first: int, second: int, third: int, fourth: int, number: float) -> int:
    row: int = batch.counts[0]
    batch.counts[0] += 1
    if row < len(batch.requests):
        requests = batch.requests
        requests[row, WHAT], requests[row, FIRST_VALUE], requests[row, FIRST_VALUE + 1] = what, first, second
        requests[row, FIRST_VALUE + 2], requests[row, FIRST_VALUE + 3], batch.numbers[row] = third, fourth, number
    return FIRST_NEW - row


@helper
def add_node(batch: Batch, op: int, first: int, second: int = NONE, third: int = NONE, fourth: int = NONE) -> int:
    """Ask for a node that reads these values, and return its first output. Its types are filled in as by a `Builder`."""
    return _ask(batch, op, first, second, third, fourth, 0.0)


@helper
def add_number(batch: Batch, number: float) -> int:
    """Ask for a scalar constant, of the type that its user needs. Where any would do, only a whole number is an int32."""
    return _ask(batch, A_NUMBER, NONE, NONE, NONE, NONE, number)


@helper
def set_attribute(batch: Batch, new: int, name: int, number: float) -> None:
    """Give what `add_node` has returned an attribute, written as `attribute_of` gives it. Repeat this for a list."""
    _ask(batch, AN_ATTRIBUTE, new, name, NONE, NONE, number)


@helper
def replace(batch: Batch, node: int, value: int) -> None:
    """Ask that a value stand for a node's first output. The nodes asked for since the last `replace` are built beside it."""
    _ask(batch, A_REPLACEMENT, value, node, NONE, NONE, 0.0)


@helper
def _are_upstream(t: Tables, found: Ints, ports: Ints, first: int, count: int) -> bool:
    """Whether the root has always needed these values. Then there is no cycle, and no output needs a further input."""
    begin_search(t)
    expect(t, found[0])
    search(t, SEARCH_EDGES)
    for index in range(1, count):
        if found[index] == found[0] or not covers(t, found[index], ports[first + index]):
            return False
    return True


@kernel
def follow_plans(
    t: Tables,
    r: Recipes,
    plans: Ints,
    tensors: Ints,
    groups: Ints,
    ports: Ints,
    control_edges: Ints,
    stale: int,
    start: int,
    end: int,
) -> int:
    """Make the replacements from `start` up to `end`. Returns where it stopped, because that one takes the editor.

    `tensors` has a row for each plan and a column for each step. `stale` is set in the flags of what is replaced.
    """
    for index in range(start, end):
        group, root = plans[index, GROUP], plans[index, PLAN_COLUMNS]
        old, steps, first_port = groups[group, OLD_NODES], groups[group, STEPS], groups[group, FIRST_PORT_ROW]
        if not old or not has_room(t) or t.counts[WORK] != NONE or not is_plain_root(t, root):
            return index
        for place in range(old):
            r.found[place] = plans[index, PLAN_COLUMNS + place]
        for step in range(steps):
            r.tensors[step] = tensors[index, step]
        if not _are_upstream(t, r.found, ports, first_port, old):
            return index
        if steps:
            if not build_in_place(t, r, groups[group, FIRST_STEP], steps, old, 0):
                return index
        elif bypass(t, root, r.found[1], ports[first_port + 1], control_edges) == DONE:
            t.nodes[r.found[1], FLAGS] |= stale
        else:
            return index
        t.nodes[root, FLAGS] |= stale
        collect_released(t, control_edges)
    return end

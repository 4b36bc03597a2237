"""Finds the nodes where patterns might match: all that ops, attributes and edges can tell, so that Python sees few others.

A pattern is spelled out as programs, one for each choice of alternatives and operand orders. A program is rows of steps.
Its first step is the root, and each other one is an input of an earlier step.
"""

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import traits_of
from optihost.kernels.tables import *

# programs
FIRST_STEP, STEP_COUNT, RULE = range(3)
FIRST_NEED, SECOND_NEED = 3, 4  # of the root's first two inputs: a column in `suits`, ANY_CONSTANT or NONE
PROGRAM_COLUMNS = 5
ANY_CONSTANT = -2

# steps
PARENT = 0  # counted from the program's first step
INPUT = 1  # negative from the end
PART = 2  # its column in `suits`, or NONE for any op
WANTED_PORT = 3  # or NONE
ARITY = 4  # or NONE
SAME_AS = 5  # an earlier step that must be the same node, or NONE
DEMANDS = 6
NUMBER = 7  # for a constant that must be one number throughout: its column in `numbers`. Else NONE
STEP_COLUMNS = 8

# DEMANDS
CONSTANT, SWAPPED, PRIVATE = 1, 2, 4

# numbers: whether a tensor may be the number that a step wants
UNSEEN, WANTED, UNFIT, FIT = range(4)


@helper
def _is_private(t: Tables, node: int, steps: Ints, first: int, count: int, found: Ints) -> bool:
    """Whether each user of a node is one of the ops that a program has found."""
    edge = t.nodes[node, FIRST_USE]
    while edge != NONE and t.nodes[node, USES] > 1:
        is_inside = t.edges[edge, PORT] < 0
        for index in range(count):
            if found[index] == t.edges[edge, TARGET] and steps[first + index, PART] != NONE:
                is_inside = True
        if not is_inside:
            return False
        edge = t.edges[edge, NEXT_USE]
    return True


@helper
def _runs_through(
    t: Tables, suits: Ints, numbers: Ints, steps: Ints, first: int, count: int, root: int, found: Ints
) -> bool:
    nodes = t.nodes
    for index in range(count):
        step, node = first + index, root
        if index:
            parent, position = found[steps[step, PARENT]], steps[step, INPUT]
            if position < 0:
                position += nodes[parent, INPUTS]
            if not 0 <= position < nodes[parent, INPUTS]:
                return False
            edge = nodes[parent, FIRST_INPUT] + position
            node = t.edges[edge, SOURCE]
            if steps[step, WANTED_PORT] != NONE and steps[step, WANTED_PORT] != t.edges[edge, PORT]:
                return False
        demands = steps[step, DEMANDS]
        if (
            (steps[step, PART] != NONE and not suits[nodes[node, FORM], steps[step, PART]])
            or (demands & CONSTANT and nodes[node, TENSOR] == NONE)
            or (steps[step, ARITY] != NONE and steps[step, ARITY] != nodes[node, INPUTS])
            or (steps[step, SAME_AS] != NONE and found[steps[step, SAME_AS]] != node)
            or (demands & SWAPPED and not traits_of(t, node) & COMMUTATIVE)
        ):
            return False
        if steps[step, NUMBER] != NONE and numbers[nodes[node, TENSOR], steps[step, NUMBER]] == UNFIT:
            return False
        found[index] = node
    for index in range(count):
        if steps[first + index, DEMANDS] & PRIVATE and not _is_private(t, found[index], steps, first, count, found):
            return False
    return True


@helper
def _input_or_self(t: Tables, node: int, position: int) -> int:
    source: int = t.edges[t.nodes[node, FIRST_INPUT] + position, SOURCE] if position < t.nodes[node, INPUTS] else node
    return source


@helper
def _meets(suits: Ints, need: int, form: int, tensor: int) -> bool:
    return bool(suits[form, need]) if need >= 0 else need == NONE or tensor != NONE


@helper
def _ask_for_numbers(t: Tables, numbers: Ints, steps: Ints, first: int, count: int, found: Ints) -> bool:
    """Mark as WANTED the tensors of a match that have to be numbers and are still UNSEEN. Returns whether there was one."""
    asks = False
    for index in range(count):
        if steps[first + index, NUMBER] != NONE and numbers[t.nodes[found[index], TENSOR], 0] == UNSEEN:
            numbers[t.nodes[found[index], TENSOR], 0], asks = WANTED, True
    return asks


@helper
def mark_matches(
    t: Tables,
    rows: Ints,
    start: int,
    end: int,
    hits: Ints,
    suits: Ints,
    starts: Ints,
    programs: Ints,
    numbers: Ints,
    steps: Ints,
    found: Ints,
) -> bool:
    """Set `hits[i, rule]` where one of a rule's programs runs through at `rows[i]`, for each i from `start` up to `end`.

    `suits[form, part]` says whether a form's op and attributes are those of a part. The `programs` whose root suits a form
    are those from `starts[form]` up to `starts[form + 1]`. `found` is scratch for one program.
    Returns whether a hit rests on a tensor that is WANTED. The caller then fills in its row of `numbers` and asks again.
    """
    asks = False
    for index in range(start, end):
        node = rows[index]
        form = t.nodes[node, FORM]
        # Most programs fail at one of the first two inputs, which are read only once for all of them.
        left, right = _input_or_self(t, node, 0), _input_or_self(t, node, 1)
        left_form, left_tensor = t.nodes[left, FORM], t.nodes[left, TENSOR]
        right_form, right_tensor = t.nodes[right, FORM], t.nodes[right, TENSOR]
        for program in range(starts[form], starts[form + 1]):
            if not _meets(suits, programs[program, FIRST_NEED], left_form, left_tensor):
                continue
            if not _meets(suits, programs[program, SECOND_NEED], right_form, right_tensor):
                continue
            first, rule = programs[program, FIRST_STEP], programs[program, RULE]
            if not hits[index, rule]:
                count = programs[program, STEP_COUNT]
                if _runs_through(t, suits, numbers, steps, first, count, node, found):
                    hits[index, rule] = 1
                    asks |= _ask_for_numbers(t, numbers, steps, first, count, found)
    return asks


find_matches = kernel(mark_matches)
"""For a call from Python."""

"""Shape inference as table lookups.

A rule's answer depends only on a node's form and the facts of its inputs, and real graphs ask the same few questions
over and over. So this kernel sweeps the graph with the answers that it has, and stops for Python only at a new question.
"""

from typing import NamedTuple

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import output_type
from optihost.kernels.order import is_back_edge
from optihost.kernels.strings import mix
from optihost.kernels.tables import *


class Memo(NamedTuple):
    state: Ints  # a row for each node
    questions: Ints
    slots: Ints  # a hash table over questions
    words: Ints  # the questions' keys, and the outcomes: each is a count and then that many facts
    constants: Ints  # the outcome for each row of tensors
    scalars: Ints  # for each form that is elementwise within one float type, the fact of such a scalar. Else NONE
    counts: Ints


# state
OUTCOME, QUESTION, INFERRED_FORM = range(3)
STATE_COLUMNS = 3

# questions
KEY, KEY_HASH, ANSWER = range(3)
QUESTION_COLUMNS = 3
UNANSWERED, PER_NODE = -1, -2  # PER_NODE: the answer has unknown sizes, and each node's are its own

# counts
QUESTION_COUNT, WORD_COUNT = range(2)
CURSOR = 2  # the index of the row at which a sweep goes on
COUNTS = 3

KEY_HEAD = 4  # a key is the input count, the form, the fed ports, the flags, and then each input's fact
NO_FACT = 0

COMPARED_INPUTS = 5
LIKENESS_COLUMNS = 3 + COMPARED_INPUTS
_ANY_FLOATS = -2
_FLOAT_TYPES = 1 << 1 | 1 << 2 | 1 << 14 | 1 << 19  # a bit for each one's DataType number

# Why a sweep stopped.
SWEPT, ASKS, NEEDS_CONTEXT, MEMO_FULL = range(4)


@helper
def fact_of(m: Memo, node: int, port: int) -> int:
    outcome = m.state[node, OUTCOME]
    fact: int = m.words[outcome + 1 + port] if port < m.words[outcome] else NO_FACT
    return fact


@helper
def _question(t: Tables, m: Memo, node: int) -> int:
    """The row for what a node asks, added if it is new."""
    nodes, edges, words = t.nodes, t.edges, m.words
    key, inputs, first = m.counts[WORD_COUNT], nodes[node, INPUTS], nodes[node, FIRST_INPUT]
    words[key], words[key + 1], words[key + 2] = inputs, nodes[node, FORM], nodes[node, FED]
    words[key + 3] = nodes[node, FLAGS] & (OPAQUE | MALFORMED | SEALED)
    code = nodes[node, FORM]
    for index in range(inputs):
        words[key + KEY_HEAD + index] = fact = fact_of(m, edges[first + index, SOURCE], edges[first + index, PORT])
        code = mix(code, fact)
    code = mix(code, inputs)
    slot = code & (len(m.slots) - 1)
    while m.slots[slot] != NONE:
        row: int = m.slots[slot]
        if m.questions[row, KEY_HASH] == code:
            other, index = m.questions[row, KEY], 0
            while index < KEY_HEAD + inputs and words[other + index] == words[key + index]:
                index += 1
            if index == KEY_HEAD + inputs:
                return row
        slot = (slot + 1) & (len(m.slots) - 1)
    row = m.counts[QUESTION_COUNT]
    m.slots[slot] = row
    m.questions[row, KEY], m.questions[row, KEY_HASH], m.questions[row, ANSWER] = key, code, UNANSWERED
    m.counts[QUESTION_COUNT] += 1
    m.counts[WORD_COUNT] += KEY_HEAD + inputs
    return int(row)


@helper
def _closes_loop(t: Tables, node: int) -> bool:
    first = t.nodes[node, FIRST_INPUT]
    for edge in range(first, first + t.nodes[node, INPUTS]):  # noqa: SIM110
        if is_back_edge(t, t.edges[edge, SOURCE], node):
            return True
    return False


@helper
def _plain_answer(t: Tables, m: Memo, node: int) -> int:
    """Elementwise arithmetic on scalars and tensors of one shape gives that shape, which needs no rule. Else UNANSWERED."""
    scalar = m.scalars[t.nodes[node, FORM]]
    if scalar == NONE or t.nodes[node, FLAGS] & OPAQUE:
        return UNANSWERED
    answer, first = UNANSWERED, t.nodes[node, FIRST_INPUT]
    for edge in range(first, first + t.nodes[node, INPUTS]):
        outcome = m.state[t.edges[edge, SOURCE], OUTCOME]
        if m.words[outcome] != 1 or t.edges[edge, PORT] or m.words[outcome + 1] == NO_FACT:
            return UNANSWERED
        if answer == UNANSWERED or m.words[answer + 1] == scalar:
            answer = outcome
        elif outcome != answer and m.words[outcome + 1] != scalar:
            return UNANSWERED
    return answer


@helper
def advance(t: Tables, m: Memo, rows: Ints) -> tuple[int, int, int]:
    """Set the OUTCOME of `rows` from the CURSOR on. Returns why it stopped, at which index, and the open question."""
    nodes, state = t.nodes, m.state
    for index in range(m.counts[CURSOR], len(rows)):
        node = rows[index]
        form, flags = nodes[node, FORM], nodes[node, FLAGS]
        state[node, INFERRED_FORM] = form
        if flags & (ARGUMENT | RESULT):
            continue
        if nodes[node, TENSOR] != NONE and not flags & OPAQUE:
            state[node, OUTCOME], state[node, QUESTION] = m.constants[nodes[node, TENSOR]], NONE
            continue
        traits = t.forms[form, TRAITS]
        if traits & CALLS or (traits & MERGE and _closes_loop(t, node)):
            state[node, QUESTION] = NONE
            return NEEDS_CONTEXT, index, NONE
        needed = m.counts[WORD_COUNT] + KEY_HEAD + nodes[node, INPUTS]
        if m.counts[QUESTION_COUNT] == len(m.questions) or needed > len(m.words):
            return MEMO_FULL, index, NONE
        question = _question(t, m, node)
        if m.questions[question, ANSWER] == UNANSWERED:
            m.questions[question, ANSWER] = _plain_answer(t, m, node)
        answer = m.questions[question, ANSWER]
        if answer >= 0:
            state[node, OUTCOME], state[node, QUESTION] = answer, question
        elif answer == UNANSWERED or state[node, QUESTION] != question:
            return ASKS, index, question
    return SWEPT, len(rows), NONE


@kernel
def sweep(t: Tables, m: Memo, rows: Ints) -> tuple[int, int, int]:
    """`advance`, compiled."""
    return advance(t, m, rows)


@kernel
def describe_nodes(t: Tables, m: Memo, rows: Ints, ignores_floats: bool, keys: Ints) -> None:
    """Fill a row of `keys` for each of `rows`, so that equal keys mean equal forms, facts, scopes and constant inputs.

    A node that is like no other gets a negative first number. With `ignores_floats`, float constants count as equal,
    and the other keys name no node, so that they mean the same after an edit.
    """
    nodes = t.nodes
    for index in range(len(rows)):
        node = rows[index]
        question, inputs = m.state[node, QUESTION], nodes[node, INPUTS]
        is_alone = question == NONE or inputs > COMPARED_INPUTS or nodes[node, FLAGS] & (OPAQUE | DEAD) != 0
        keys[index, 0] = -1 - node if is_alone else question
        keys[index, 1], keys[index, 2] = m.state[node, OUTCOME], nodes[node, SCOPE]
        for position in range(COMPARED_INPUTS):
            tensor = NONE
            if position < inputs:
                source = t.edges[nodes[node, FIRST_INPUT] + position, SOURCE]
                if nodes[source, TENSOR] != NONE and not nodes[source, FLAGS] & OPAQUE:
                    tensor = nodes[source, TENSOR]
                    if ignores_floats and _FLOAT_TYPES >> min(output_type(t, source, 0), 62) & 1:
                        tensor = _ANY_FLOATS
                    elif t.tensors[tensor, INLINE] == NONE:
                        # Whether equal large tensors share a row depends on the graph's history, so they go by node.
                        tensor = _ANY_FLOATS - 1 - source
                        if ignores_floats:
                            keys[index, 0] = -1 - node
            keys[index, 3 + position] = tensor


@kernel
def rehash_questions(questions: Ints, count: int, slots: Ints) -> None:
    """Fill `slots`, which is all NONE."""
    for row in range(count):
        slot = questions[row, KEY_HASH] & (len(slots) - 1)
        while slots[slot] != NONE:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = row

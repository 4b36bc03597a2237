"""From rows to protobuf bytes. Written back to front, so that each length is known when its turn comes."""

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import first_wait, next_wait, output_run
from optihost.kernels.scan import (
    ATTR_TAG,
    CARET,
    CLASS_WORD,
    COLON,
    DEVICE_TAG,
    HINTS_WORD,
    INPUT_TAG,
    KEY_TAG,
    LIST_STRING_TAG,
    LIST_TAG,
    LOC_WORD,
    NAME_TAG,
    VALUE_TAG,
    VALUE_WORD,
    WORDS_END,
    ZERO,
)
from optihost.kernels.strings import copy_bytes
from optihost.kernels.tables import *

NODE_OVERHEAD, EDGE_OVERHEAD = 96, 32
"""The most bytes that tags, lengths and numbers add to a node's own strings, and to an edge's."""

RESULT_PREFIX = "return:"
"""A result's node is named by this and its output's name. No real node has a colon in its name."""

_PREFIX_SIZE = len(RESULT_PREFIX)
_GRAPH_NODE_TAG, _FUNCTION_NODE_TAG, _FUNCTION_RESULT_TAG = 0x0A, 0x1A, 0x22


@helper
def _put_header(out: Ints, at: int, tag: int, size: int) -> int:
    width = 1
    while size >> (7 * width):
        width += 1
    at -= width + 1
    out[at] = tag
    for index in range(width):
        out[at + 1 + index] = (size >> (7 * index)) & 0x7F | (0x80 if index + 1 < width else 0)
    return at


@helper
def _put_string(t: Tables, out: Ints, at: int, string: int, skip: int) -> int:
    size: int = t.strings[string, SIZE] - skip
    copy_bytes(out, at - size, t.pool, t.strings[string, START] + skip, size)
    return at - size


@helper
def _put_field(t: Tables, out: Ints, at: int, tag: int, string: int, skip: int) -> int:
    return _put_header(out, _put_string(t, out, at, string, skip), tag, t.strings[string, SIZE] - skip)


@helper
def _put_number(out: Ints, at: int, number: int) -> int:
    """A colon and a number."""
    while True:
        at -= 1
        out[at] = ZERO + number % 10
        number //= 10
        if number == 0:
            out[at - 1] = COLON
            return at - 1


@helper
def _put_input(t: Tables, out: Ints, end: int, tag: int, edge: int) -> int:
    source, port = t.edges[edge, SOURCE], t.edges[edge, PORT]
    at, label = end, NONE
    if port >= LABELLED:
        label = port - LABELLED
    elif port >= 0 and t.nodes[source, SCOPE] and not t.nodes[source, FLAGS] & ARGUMENT:
        run = output_run(t, t.nodes[source, FORM], port)
        at, label = _put_number(out, at, t.runs[run, FIRST_INDEX] + port - t.runs[run, FIRST_PORT]), t.runs[run, LABEL]
    elif port > 0:
        at = _put_number(out, at, port)
    if label != NONE:
        at = _put_string(t, out, at, label, 0) - 1
        out[at] = COLON
    at = _put_string(t, out, at, t.nodes[source, NAME], 0)
    if port == CONTROL:
        at -= 1
        out[at] = CARET
    return _put_header(out, at, tag, end - at)


@helper
def _put_attr(out: Ints, at: int, words: Ints, word: int, word_end: int, value_size: int) -> int:
    """What stands before an attribute's value."""
    start = _put_header(out, at, VALUE_TAG, value_size) - (word_end - word)
    copy_bytes(out, start, words, word, word_end - word)
    start = _put_header(out, start, KEY_TAG, word_end - word)
    return _put_header(out, start, ATTR_TAG, at - start + value_size)


@helper
def _last(t: Tables, edge: int) -> int:
    while edge != NONE and t.edges[edge, NEXT] != NONE:
        edge = t.edges[edge, NEXT]
    return edge


@helper
def _colocation_name(t: Tables, edge: int) -> int:
    source = t.edges[edge, SOURCE]
    name: int = t.edges[edge, LOOSE_NAME] if source == NONE else t.nodes[source, NAME]
    return name


@helper
def _put_colocation(t: Tables, out: Ints, end: int, words: Ints, node: int) -> int:
    at, edge = end, _last(t, t.nodes[node, FIRST_COLOCATION])
    while edge != NONE:
        start = _put_string(t, out, at, _colocation_name(t, edge), 0) - (WORDS_END - LOC_WORD)
        copy_bytes(out, start, words, LOC_WORD, WORDS_END - LOC_WORD)
        at = _put_header(out, start, LIST_STRING_TAG, at - start)
        edge = t.edges[edge, PREVIOUS]
    at = _put_header(out, at, LIST_TAG, end - at)
    return _put_attr(out, at, words, CLASS_WORD, HINTS_WORD, end - at)


@kernel
def measure_edges(t: Tables, rows: Ints) -> int:
    """At least as many bytes as the inputs and colocations of `rows` will take."""
    nodes, edges, strings = t.nodes, t.edges, t.strings
    longest_label = total = 0
    for run in range(t.counts[RUN_COUNT]):
        longest_label = max(longest_label, strings[t.runs[run, LABEL], SIZE])
    for node in rows:
        edge = first_wait(t, node)
        while edge != NONE:
            port = edges[edge, PORT]
            total += strings[nodes[edges[edge, SOURCE], NAME], SIZE] + EDGE_OVERHEAD
            total += strings[port - LABELLED, SIZE] if port >= LABELLED else longest_label
            edge = next_wait(t, node, edge)
        edge = nodes[node, FIRST_COLOCATION]
        while edge != NONE:
            total += strings[_colocation_name(t, edge), SIZE] + EDGE_OVERHEAD
            edge = edges[edge, NEXT]
    return total


@kernel
def write_nodes(t: Tables, words: Ints, rows: Ints, out: Ints, at: int, gaps: Ints) -> tuple[int, int]:
    """Encode `rows`, all of one scope, so that they end at `out[at]`. Returns where they start, and the number of gaps.

    Large tensors are left out: each row of `gaps` gets a position in `out` and the tensor for it, last one first.
    """
    nodes, gap_count = t.nodes, 0
    for index in range(len(rows) - 1, -1, -1):
        node, end, outside = rows[index], at, 0
        first = nodes[node, FIRST_INPUT]
        if nodes[node, FLAGS] & ARGUMENT:
            continue
        if nodes[node, FLAGS] & RESULT:
            at = _put_field(t, out, _put_input(t, out, at, VALUE_TAG, first), KEY_TAG, nodes[node, NAME], _PREFIX_SIZE)
            at = _put_header(out, at, _FUNCTION_RESULT_TAG, end - at)
            continue
        if nodes[node, REST] != EMPTY:
            at = _put_string(t, out, at, nodes[node, REST], 0)
        if nodes[node, HINTS] != EMPTY:
            at = _put_string(t, out, at, nodes[node, HINTS], 0)
        if nodes[node, FIRST_COLOCATION] != NONE:
            at = _put_colocation(t, out, at, words, node)
        tensor = nodes[node, TENSOR]
        if tensor != NONE:
            if t.tensors[tensor, INLINE] == NONE:
                gaps[gap_count, 0], gaps[gap_count, 1] = at, tensor
                gap_count += 1
                outside = t.tensors[tensor, BYTES]
            else:
                at = _put_string(t, out, at, t.tensors[tensor, INLINE], 0)
            at = _put_attr(out, at, words, VALUE_WORD, CLASS_WORD, t.tensors[tensor, BYTES])
        encoding, op_bytes = t.forms[nodes[node, FORM], ENCODING], t.forms[nodes[node, FORM], OP_BYTES]
        at = _put_string(t, out, at, encoding, op_bytes)
        if nodes[node, DEVICE] != EMPTY:
            at = _put_field(t, out, at, DEVICE_TAG, nodes[node, DEVICE], 0)
        edge = _last(t, nodes[node, FIRST_CONTROL])
        while edge != NONE:
            at = _put_input(t, out, at, INPUT_TAG, edge)
            edge = t.edges[edge, PREVIOUS]
        for edge in range(first + nodes[node, INPUTS] - 1, first - 1, -1):
            at = _put_input(t, out, at, INPUT_TAG, edge)
        at -= op_bytes
        copy_bytes(out, at, t.pool, t.strings[encoding, START], op_bytes)
        at = _put_field(t, out, at, NAME_TAG, nodes[node, NAME], 0)
        at = _put_header(out, at, _FUNCTION_NODE_TAG if nodes[node, SCOPE] else _GRAPH_NODE_TAG, end - at + outside)
    return at, gap_count

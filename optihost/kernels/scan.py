"""From protobuf bytes to rows. Every read is checked against the end of its message."""

from optihost.kernels.jit import helper, kernel
from optihost.kernels.links import attach, named, new_edge, new_node
from optihost.kernels.strings import copy_bytes, find_byte, intern, lookup, same_bytes
from optihost.kernels.tables import *

# How a scan ends. The protobuf library decides whether UNUSUAL bytes are broken or only need writing out plainly.
SCANNED, NO_ROOM, UNUSUAL, DUPLICATE_NAME, DATA_AFTER_CONTROL, DANGLING, NO_SUCH_OUTPUT = range(7)

# A row of the table of fields.
TAG, FIELD_START, PAYLOAD, END = range(4)
FIELD_COLUMNS = 4

NAME_TAG, OP_TAG, INPUT_TAG, DEVICE_TAG, ATTR_TAG = 0x0A, 0x12, 0x1A, 0x22, 0x2A
KEY_TAG, VALUE_TAG = 0x0A, 0x12  # of a map's entry
LIST_TAG, LIST_STRING_TAG, TENSOR_TAG = 0x0A, 0x12, 0x42  # of an attribute's value
COLON, CARET, ZERO, NINE = 58, 94, 48, 57

WORDS = b"Const" + b"value" + b"_class" + b"_output_shapes" + b"loc:@"
"""What the scanner and the writer have to spell. They get it as an array, and these are its offsets."""
CONST_WORD, VALUE_WORD, CLASS_WORD, HINTS_WORD, LOC_WORD, WORDS_END = 0, 5, 10, 16, 30, 35


@helper
def read_field(data: Ints, at: int, end: int) -> tuple[int, int, int]:
    """The tag, the payload's start and the end of the field at `at`. The tag is 0 if no valid field is there."""
    if at + 1 < end and data[at] < 0x80 and data[at] & 7 == 2 and data[at + 1] < 0x80:
        stop = at + 2 + int(data[at + 1])
        return (int(data[at]) if stop <= end and data[at] > 7 else 0), at + 2, stop
    tag, at = _read_small(data, at, end)
    if tag < 8:
        return 0, end, end
    stop = end + 1
    if tag & 7 == 2:
        size, at = _read_small(data, at, end)
        if size >= 0:
            stop = at + size
    elif tag & 7 == 0:
        for last in range(at, min(at + 10, end)):
            if data[last] < 0x80:
                stop = last + 1
                break
    elif tag & 7 == 1:
        stop = at + 8
    elif tag & 7 == 5:
        stop = at + 4
    return (tag if stop <= end else 0), at, stop


@helper
def _read_small(data: Ints, at: int, end: int) -> tuple[int, int]:
    """A varint of at most 32 bits, or NONE, and the position after it."""
    value, scale = 0, 1
    for last in range(at, min(at + 5, end)):
        value += (data[last] & 0x7F) * scale
        scale *= 128
        if data[last] < 0x80:
            return (value if value <= 0xFFFFFFFF else NONE), last + 1
    return NONE, end


@helper
def _list_message(data: Ints, at: int, end: int, fields: Ints) -> tuple[int, int]:
    """Fill rows of `fields` from a message. Returns how many, or NONE for bad bytes, and where it stopped."""
    count = 0
    while at < end and count < len(fields):
        tag, payload, stop = read_field(data, at, end)
        if tag == 0:
            return NONE, at
        fields[count, TAG] = tag
        fields[count, FIELD_START] = at
        fields[count, PAYLOAD] = payload
        fields[count, END] = stop
        count += 1
        at = stop
    return count, at


@kernel
def list_fields(data: Ints, messages: Ints, index: int, at: int, fields: Ints) -> tuple[int, int, int]:
    """Fill rows of `fields` from `messages`, which are such rows too, from position `at` in the one at `index` on.

    Returns how many rows it filled, or NONE for bad bytes, and the message and the position where it stopped.
    """
    count = 0
    while index < len(messages) and count < len(fields):
        filled, at = _list_message(data, max(at, messages[index, PAYLOAD]), messages[index, END], fields[count:])
        if filled == NONE:
            return NONE, index, at
        count += filled
        index += int(at == messages[index, END])
    return count, index, at


@kernel
def scan_nodes(
    t: Tables, data: Ints, words: Ints, spans: Ints, scopes: Ints, first: int, fields: Ints
) -> tuple[int, int, int, int]:
    """Add a row for each NodeDef in `spans` from `first` on. Edges get names, and `link_nodes` gives them sources.

    `spans` are rows of fields, `scopes` has each node's scope, and `fields` is scratch for one node's attributes.
    Returns how it ended and at which span. Then come, for NO_ROOM, the bytes and the rows that this node may need,
    and for other faults the node's name.
    """
    for index in range(first, len(spans)):
        start, end = spans[index, PAYLOAD], spans[index, END]
        status, detail, rows = _scan_node(t, data, words, start, end, scopes[index], fields)
        if status != SCANNED:
            return status, index, detail, rows
    return SCANNED, len(spans), 0, 0


@helper
def _is_word(data: Ints, start: int, end: int, words: Ints, word: int, word_end: int) -> bool:
    return end - start == word_end - word and same_bytes(data, start, words, word, end - start)


@helper
def _scan_node(
    t: Tables, data: Ints, words: Ints, start: int, end: int, scope: int, attrs: Ints
) -> tuple[int, int, int]:
    name = name_end = op = op_payload = op_end = device = device_end = NONE
    attr_count = rest = large = 0
    rows = 8
    at = start
    while at < end:
        tag, payload, stop = read_field(data, at, end)
        if tag == ATTR_TAG:
            key_tag, key, key_end = read_field(data, payload, stop)
            value_tag, value, value_end = read_field(data, key_end, stop)
            if key_tag != KEY_TAG or value_tag != VALUE_TAG or value_end != stop:
                return UNUSUAL, 0, 0
            if attr_count < len(attrs):
                attrs[attr_count, TAG] = key  # an entry's key ends where its value's tag starts
                attrs[attr_count, FIELD_START] = at
                attrs[attr_count, PAYLOAD] = key_end
                attrs[attr_count, END] = stop
            attr_count += 1
            is_tensor = value < stop and data[value] == TENSOR_TAG
            if (
                stop - value > INLINE_LIMIT
                and is_tensor
                and _is_word(data, key, key_end, words, VALUE_WORD, CLASS_WORD)
            ):
                large = stop - value
            elif _is_word(data, key, key_end, words, CLASS_WORD, HINTS_WORD):
                rows += stop - value
        elif tag == NAME_TAG and name == NONE:
            name, name_end = payload, stop
        elif tag == OP_TAG and op == NONE:
            op, op_payload, op_end = at, payload, stop
        elif tag == DEVICE_TAG and device == NONE:
            device, device_end = payload, stop
        elif tag == 0 or tag == NAME_TAG or tag == OP_TAG or tag == DEVICE_TAG:  # noqa: SIM109
            return UNUSUAL, 0, 0
        elif tag == INPUT_TAG:
            rows += 2
        else:
            rest += stop - at
        at = stop
    if name == NONE or op == NONE:
        return UNUSUAL, 0, 0
    is_const = _is_word(data, op_payload, op_end, words, CONST_WORD, VALUE_WORD)
    size = end - start - (large if is_const else 0)
    if attr_count > len(attrs) or not _has_room(t, size, rows):
        return NO_ROOM, size, max(rows, attr_count)
    if not _sort_attrs(data, attrs, attr_count):
        return UNUSUAL, 0, 0
    name = intern(t, data, name, name_end, scope)
    if named(t, name) != NONE:
        return DUPLICATE_NAME, name, 0
    node = new_node(t, name, NONE, scope)
    if device_end > device:
        t.nodes[node, DEVICE] = intern(t, data, device, device_end, TEXT_KIND)
    if not _scan_inputs(t, data, start, end, node, rest):
        return DATA_AFTER_CONTROL, name, 0
    kept = 0
    for index in range(attr_count):
        if not _take_apart(t, data, words, node, is_const, attrs, index):
            attrs[kept, FIELD_START], attrs[kept, END] = attrs[index, FIELD_START], attrs[index, END]
            kept += 1
    base = t.counts[POOL_COUNT]
    copy_bytes(t.pool, base, data, op, op_end - op)
    filled = base + op_end - op
    for index in range(kept):
        copy_bytes(t.pool, filled, data, attrs[index, FIELD_START], attrs[index, END] - attrs[index, FIELD_START])
        filled += attrs[index, END] - attrs[index, FIELD_START]
    t.nodes[node, FORM] = form_row(t, intern(t, t.pool, base, filled, FORM_KIND), op_end - op)
    return SCANNED, 0, 0


@helper
def _has_room(t: Tables, size: int, rows: int) -> bool:
    counts = t.counts
    return bool(
        counts[NODE_COUNT] < len(t.nodes)
        and counts[FORM_COUNT] < len(t.forms)
        and counts[TENSOR_COUNT] < len(t.tensors)
        and counts[EDGE_COUNT] + rows <= len(t.edges)
        and counts[STRING_COUNT] + rows <= len(t.strings)
        and counts[POOL_COUNT] + size <= len(t.pool)
    )


@helper
def form_row(t: Tables, encoding: int, op_bytes: int) -> int:
    """The form for an encoded op and attributes. Python fills in the rest of a new row."""
    form: int = t.strings[encoding, OWNER]
    if form == NONE:
        form = t.counts[FORM_COUNT]
        t.counts[FORM_COUNT] += 1
        t.strings[encoding, OWNER] = form
        t.forms[form, ENCODING] = encoding
        t.forms[form, OP_BYTES] = op_bytes
    return form


@helper
def tensor_row(t: Tables, inline: int, offset: int, size: int) -> int:
    """The row for a constant's value: small and in the string `inline`, or else large and at `offset`."""
    row: int = NONE if inline == NONE else t.strings[inline, OWNER]
    if row == NONE:
        row = t.counts[TENSOR_COUNT]
        t.counts[TENSOR_COUNT] += 1
        t.tensors[row, INLINE] = inline
        t.tensors[row, OFFSET] = offset
        t.tensors[row, BYTES] = size
        if inline != NONE:
            t.strings[inline, OWNER] = row
    return row


@helper
def _compare_keys(data: Ints, attrs: Ints, one: int, other: int) -> int:
    at, other_at = attrs[one, TAG], attrs[other, TAG]
    size, other_size = attrs[one, PAYLOAD] - at, attrs[other, PAYLOAD] - other_at
    for offset in range(min(size, other_size)):
        if data[at + offset] != data[other_at + offset]:
            return 1 if data[at + offset] > data[other_at + offset] else -1
    return int(size - other_size)


@helper
def _sort_attrs(data: Ints, attrs: Ints, count: int) -> bool:
    """Shell sort by key, since writers put maps in any order. False if a key repeats."""
    gap = 1
    while gap * 9 < count:
        gap = gap * 3 + 1
    while gap:
        for index in range(gap, count):
            while index >= gap:
                order = _compare_keys(data, attrs, index - gap, index)
                if order == 0:
                    return False
                if order < 0:
                    break
                for column in range(FIELD_COLUMNS):
                    attrs[index, column], attrs[index - gap, column] = attrs[index - gap, column], attrs[index, column]
                index -= gap
        gap //= 3
    return True


@helper
def _take_apart(t: Tables, data: Ints, words: Ints, node: int, is_const: bool, attrs: Ints, index: int) -> bool:
    """Store the attributes that differ from node to node outside the form. False for any other attribute."""
    key, key_end, end = attrs[index, TAG], attrs[index, PAYLOAD], attrs[index, END]
    if _is_word(data, key, key_end, words, HINTS_WORD, LOC_WORD):
        t.nodes[node, HINTS] = intern(t, data, attrs[index, FIELD_START], end, FIELDS_KIND)
        return True
    if is_const and _is_word(data, key, key_end, words, VALUE_WORD, CLASS_WORD):
        value = read_field(data, key_end, end)[1]
        if value == end or data[value] != TENSOR_TAG:
            return False
        inline = intern(t, data, value, end, TENSOR_KIND) if end - value <= INLINE_LIMIT else NONE
        t.nodes[node, TENSOR] = tensor_row(t, inline, value, end - value)
        return True
    if _is_word(data, key, key_end, words, CLASS_WORD, HINTS_WORD):
        return _scan_colocation(t, data, words, node, read_field(data, key_end, end)[1], end)
    return False


@helper
def _scan_colocation(t: Tables, data: Ints, words: Ints, node: int, value: int, end: int) -> bool:
    tag, first, stop = read_field(data, value, end)
    if tag != LIST_TAG or stop != end or first == end:
        return False
    at = first
    while at < end:
        tag, payload, at = read_field(data, at, end)
        if tag != LIST_STRING_TAG or not _is_word(data, payload, min(at, payload + 5), words, LOC_WORD, WORDS_END):
            return False
    at, last = first, NONE
    while at < end:
        tag, payload, at = read_field(data, at, end)
        last = new_edge(t, node, COLOCATION, last)
        t.edges[last, LOOSE_NAME] = intern(t, data, payload + 5, at, t.nodes[node, SCOPE])
    return True


@helper
def _split_number(data: Ints, start: int, end: int) -> tuple[int, int]:
    """For "name:12", where the name ends and 12. Without such an ending, `end` and NONE."""
    digits = end
    while digits > start and ZERO <= data[digits - 1] <= NINE:
        digits -= 1
    if digits == end or digits < start + 2 or data[digits - 1] != COLON:
        return end, NONE
    number = 0
    for at in range(digits, end):
        number = min(number * 10 + (data[at] & 15), LABELLED - 1)
    return digits - 1, number


@helper
def _scan_inputs(t: Tables, data: Ints, start: int, end: int, node: int, rest: int) -> bool:
    """Make a node's edges, and gather the `rest` bytes of fields that have no column. False for a misplaced input."""
    nodes = t.nodes
    scope = nodes[node, SCOPE]
    nodes[node, FIRST_INPUT] = t.counts[EDGE_COUNT]
    last_control, at = NONE, start
    while at < end:
        tag, payload, at = read_field(data, at, end)
        if tag != INPUT_TAG:
            continue
        if payload < at and data[payload] == CARET:
            last_control = new_edge(t, node, CONTROL, last_control)
            t.edges[last_control, LOOSE_NAME] = intern(t, data, payload + 1, at, scope)
            continue
        if last_control != NONE:
            return False
        if scope == 0:
            name_end, port = _split_number(data, payload, at)
            port = max(port, 0)
        else:
            name_end = find_byte(data, payload, at, COLON)
            port = LABELLED + intern(t, data, min(name_end + 1, at), at, TEXT_KIND)
        t.edges[new_edge(t, node, port, NONE), LOOSE_NAME] = intern(t, data, payload, name_end, scope)
        nodes[node, INPUTS] += 1
    if rest:
        base = filled = t.counts[POOL_COUNT]
        at = start
        while at < end:
            tag, payload, stop = read_field(data, at, end)
            if tag > ATTR_TAG or tag & 7 != 2:
                copy_bytes(t.pool, filled, data, at, stop - at)
                filled += stop - at
            at = stop
        nodes[node, REST] = intern(t, t.pool, base, filled, FIELDS_KIND)
    return True


@kernel
def link_nodes(t: Tables, first_edge: int) -> tuple[int, int]:
    """Give the edges from `first_edge` on their sources and port numbers. Returns how it ended, and at which edge.

    The user of a whole list of outputs, which only generic functions have, is flagged SEALED.
    """
    edges = t.edges
    for edge in range(first_edge, t.counts[EDGE_COUNT]):
        source, port = named(t, edges[edge, LOOSE_NAME]), edges[edge, PORT]
        if source == NONE:
            if port == COLOCATION:
                continue  # a group may be named after a node that is gone
            return DANGLING, edge
        outputs = t.forms[t.nodes[source, FORM], OUTPUT_COUNT]
        if port >= LABELLED:
            port = _number_port(t, edge, source, port - LABELLED)
            if port == NONE:
                return NO_SUCH_OUTPUT, edge
        elif outputs != NONE and port >= outputs:
            return NO_SUCH_OUTPUT, edge
        attach(t, edge, source, port)
    return SCANNED, 0


@helper
def _number_port(t: Tables, edge: int, source: int, label: int) -> int:
    is_argument = t.nodes[source, FLAGS] & ARGUMENT != 0
    if label == EMPTY:
        return 0 if is_argument else NONE
    start = t.strings[label, START]
    name_end, index = _split_number(t.pool, start, start + t.strings[label, SIZE])
    form = t.nodes[source, FORM]
    if index == NONE or is_argument:
        t.nodes[t.edges[edge, TARGET], FLAGS] |= SEALED
        return LABELLED + label
    if t.forms[form, OUTPUT_COUNT] == NONE:
        return LABELLED + label
    name = lookup(t, t.pool, start, name_end, TEXT_KIND)
    runs = t.runs
    low = t.forms[form, FIRST_OUTPUT_RUN]
    high = low + t.forms[form, OUTPUT_RUNS]
    while low < high:
        middle = (low + high) // 2
        run = runs[middle, BY_LABEL]
        offset = index - runs[run, FIRST_INDEX]
        if runs[run, LABEL] == name and 0 <= offset < runs[run, LENGTH]:
            return int(runs[run, FIRST_PORT] + offset)
        if runs[run, LABEL] < name or (runs[run, LABEL] == name and offset > 0):
            low = middle + 1
        else:
            high = middle
    return NONE
